"""`fc.plan`: what its SQL can say, what is refused, and what it reports."""

import itertools
import math

import numpy as np
import pytest
from support import length, row, todo

import featcache as fc
from featcache.format.memory.mapped_table import CHUNK_ROWS
from featcache.readers.check import statistics
from featcache.sql.plans import references
from featcache.writers.intake import output


def filled(path, key, columns, rows):
    cache = fc.Cache(path, key=key, columns=columns)
    with cache.writer() as writer:
        writer.add_batch(rows)
    return cache.merge()


def scalars(plan):
    return fc.query("SELECT * EXCLUDE (_position) FROM p ORDER BY _position", tables={"p": plan}).to_pylist()


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    """Every token is unique, and sentences lie in many row groups."""
    tokens = {key: np.arange(100 * key, 100 * key + key % 19, dtype=np.uint16) for key in range(1, 41)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(output, "MOST_GROUP_ROWS", 3)
        columns = {"id": int, "tokens": fc.Tensor("uint16", ["T"])}
        rows = [{"id": key, "tokens": value} for key, value in tokens.items()]
        return filled(tmp_path_factory.mktemp("sentences"), "id", columns, rows), tokens


def test_next_token_windows_cover_every_pair_exactly_once(sentences):
    snapshot, tokens = sentences
    plan = fc.plan(
        """SELECT id, start, stop, start + 1 AS first, stop + 1 AS last
           FROM s, windows(greatest(T - 1, 0), 5, 5, tail := true)""",
        tables={"s": snapshot},
        fetch={
            "inputs": fc.Fetch("s", "tokens", span=("start", "stop"), dtype="int64", pad=7),
            "labels": fc.Fetch("s", "tokens", span=("first", "last"), dtype="int64", pad=-100),
        },
    )
    pairs = []
    for batch in plan.batches(batch_size=7, shuffle="full"):
        mask = np.arange(batch["inputs"].shape[1]) < batch["inputs_shape"]
        assert (batch["inputs"][~mask] == 7).all() and (batch["labels"][~mask] == -100).all()
        pairs += zip(batch["inputs"][mask].tolist(), batch["labels"][mask].tolist(), strict=True)
    assert sorted(pairs) == [pair for value in tokens.values() for pair in itertools.pairwise(value.tolist())]


def test_windows_on_a_subset_equal_plain_slicing_and_unused_keys_are_reported(sentences):
    snapshot, tokens = sentences
    plan = fc.plan(
        "SELECT id, tokens, start, stop FROM s JOIN chosen USING (id), windows(T, 6, 4) ORDER BY id, start",
        tables={"s": snapshot, "chosen": {"id": list(range(0, 50, 2))}},
        fetch={"tokens": fc.Fetch("s", "tokens", span=("start", "stop"), stride=2)},
    )
    even = [value.tolist() for key, value in tokens.items() if key % 2 == 0]
    assert [e["tokens"].tolist() for e in plan] == [
        v[a : a + 6 : 2] for v in even for a in range(0, len(v) - 5, 4)
    ]
    assert plan.unused["s"]["id"].to_pylist() == [key for key in tokens if key % 2 or key % 19 < 6]


def test_packed_rows_are_the_documents_end_to_end_with_their_boundaries(sentences):
    snapshot, tokens = sentences
    fetch = {"tokens": fc.Fetch("s", "tokens", on="ids", span=("starts", "stops"), concat=True)}
    (batch,) = fc.plan("FROM pack(s, id, T, 16)", tables={"s": snapshot}, fetch=fetch).batches(batch_size=99)
    stream = np.concatenate(list(tokens.values()))
    np.testing.assert_array_equal(batch["tokens"], stream[: len(stream) // 16 * 16].reshape(-1, 16))
    for packed, lengths in zip(batch["tokens"], batch["tokens_lengths"], strict=True):
        assert lengths[lengths > 0].tolist() == np.unique(packed // 100, return_counts=True)[1].tolist()


def test_previous_chunks_and_histories_equal_a_plain_computation(tmp_path):
    chunks = {(case, n): np.full((2, 3), 10 * case + n, np.float32) for n in range(7) for case in range(3)}
    rows = [{"case": case, "chunk": n, "x": x} for (case, n), x in chunks.items()]
    columns = {"case": int, "chunk": int, "x": fc.Tensor("float32", [2, 3])}
    plan = fc.plan(
        """SELECT "case", chunk, chunk - 1 AS before, range(chunk) AS earlier, lag(x) OVER w AS lagged,
                  list(x) OVER (w ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS listed
           FROM c WINDOW w AS (PARTITION BY "case" ORDER BY chunk) QUALIFY chunk > 0 ORDER BY 1, 2""",
        tables={"c": filled(tmp_path, ("case", "chunk"), columns, rows)},
        fetch={
            "previous": fc.Fetch("c", "x", on=("case", "before")),
            "history": fc.Fetch("c", "x", on=("case", "earlier")),
        },
    )
    for example, (case, n) in zip(plan, sorted(key for key in chunks if key[1]), strict=True):
        for name in "previous", "lagged":
            np.testing.assert_array_equal(example[name], chunks[case, n - 1])
        for name in "history", "listed":
            np.testing.assert_array_equal(example[name], [chunks[case, earlier] for earlier in range(n)])
    assert plan.unused["c"].to_pylist() == [{"case": case, "chunk": 6} for case in range(3)]


def stage_rows(stage):
    return [
        {
            "at": -at,
            "id": (stage * 13 + at * 7) % 50,
            "ref": 50 + at if at % 2 else None,
            "family": "ab"[at % 2],
        }
        | {"caption": "calm" if at % 2 else None}
        for at in range(5 + stage)
    ]


def stage_plan(snapshot, rows):
    return fc.plan(
        'SELECT id, ref, family, caption FROM d ORDER BY "at" DESC',
        tables={"d": rows, "c": snapshot},
        fetch={"codes": fc.Fetch("c", "frames"), "voice": fc.Fetch("c", "frames", on="ref")},
        require=["ref IS DISTINCT FROM id", "family = 'a' OR length(caption) > 0"],
    )


def test_ten_stages_keep_their_exact_order(snapshot):
    plan = fc.stages({f"S{stage}": stage_plan(snapshot, stage_rows(stage)[::-1]) for stage in range(10)})
    given = [(f"S{stage}", one) for stage in range(10) for one in stage_rows(stage)]
    for example, (stage, one) in zip(plan, given, strict=True):
        assert (example["_stage"], example["id"], example["caption"]) == (stage, one["id"], one["caption"])
        np.testing.assert_array_equal(example["codes"], row(one["id"])["frames"])
        np.testing.assert_array_equal(example["voice"], one["ref"] and row(one["ref"])["frames"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"ref": 21},
            r"'ref IS DISTINCT FROM id' is false or NULL for 1 of 5 examples:\n  example 3: id=21, ref=21",
        ),
        ({"caption": None}, r"(?s)length\(caption\).* 1 of 5 examples.*caption=None"),
        ({"ref": 999}, "'voice' has 1 reference to keys that 'c' .* lacks: 999"),
        ({"id": -1}, "'codes' has 1 reference .* lacks: -1"),
    ],
)
def test_each_broken_rule_of_a_stage_is_refused(snapshot, change, message):
    rows = stage_rows(0)
    rows[3] |= change
    with pytest.raises(fc.PlanError, match=message):
        stage_plan(snapshot, rows)


def frames(**options):
    return {"fetch": {"x": fc.Fetch("c", "frames", **options)}}


@pytest.mark.parametrize(
    ("sql", "options", "message"),
    [
        ("SELECT id + 90 AS id FROM c", frames(), r"90 references .* lacks: 101, 102, 103, 104, 105, \.\.\."),
        ("SELECT id FROM c", frames(span=(0, 2)), "6 spans out of range: 0 to 2 of 1 in 0, 0 to 2 of 1 in 20"),
        ("SELECT 1 AS id, NULL AS stop", frames(span=(0, "stop")), "0 to None of 8"),
        ("SELECT 1 AS id, 2 AS a", frames(span=("a", 1)), "2 to 1 of 8"),
        ("SELECT 1 AS id, 0.5 AS a", frames(span=("a", 1)), "given double for a span"),
        ("SELECT '007' AS id", frames(), "given string for the key"),
        ("SELECT [1, 2] AS id, [1] AS n", frames(span=(0, "n")), "differ in length"),
        ("SELECT T FROM c", frames(), "needs 'id', which the query does not select"),
        ("SELECT id, T FROM c", frames(on=("id", "T")), "Name a column for each"),
        ("SELECT id FROM c", frames(concat=True), "no lists to join"),
        ("SELECT id FROM c", frames(dtype="float16"), "cannot hold every float32"),
        ("SELECT id FROM c", frames(pad=1e300), "float32 cannot hold"),
        ("SELECT id FROM c", frames(stride=0), "stride"),
        ("SELECT id, 1 AS x_shape FROM c", frames(), "both the column 'x_shape' and the shapes"),
        ("SELECT id, pooled AS x FROM c", frames(), "selects 'pooled'"),
        ("SELECT id FROM c", {"fetch": {"x": fc.Fetch("c", "frame")}}, "Did you mean 'frames'"),
        ("SELECT id, T AS ID FROM c", {}, "2 columns named 'id'"),
        ("SELECT lenght FROM c", {}, r"(?s)lenght.*'c' are: 'id', 'domain', 'pooled', 'frames', 'T'"),
        ("SELECT list_sum(frames) FROM c", {}, "not computed with"),
        ("SELECT unnest(frames) FROM c", {}, "not computed with"),
        ("SELECT {a: frames} AS x FROM c", {}, "nests tensors"),
        ("SELECT frames FROM c UNION ALL SELECT pooled FROM c", {}, "mixes those of several|not computed with"),
        ("SELECT id FROM c ORDER BY random()", {}, "another plan"),
        ("FROM c USING SAMPLE 5", {}, "SAMPLE"),
        ("SELECT current_date AS d", {}, "another plan"),
        ("FROM query('SELECT random()')", {}, "cannot check"),
        ("CREATE TABLE t AS SELECT 1", {}, "one SELECT"),
        ("SELECT INTERVAL 1 DAY AS i", {}, "cannot hold 'i'"),
        ("SELECT id FROM c", {"require": "T > 0"}, r"available are: 'id'\.$"),
    ],
)
def test_what_could_fail_in_training_is_refused_when_the_plan_is_made(snapshot, sql, options, message):
    with pytest.raises(fc.PlanError, match=message):
        fc.plan(sql, tables={"c": snapshot}, **options)


def test_joining_tensors_that_differ_after_their_first_axis_is_refused(tmp_path):
    rows = [{"id": key, "x": np.zeros((1, 2 + key // 2), np.int32)} for key in range(3)]
    tables = {"c": filled(tmp_path, "id", {"id": int, "x": fc.Tensor("int32", ["H", "W"])}, rows)}
    with pytest.raises(fc.PlanError, match=r"differ after their first axis, in 1 example \(at 1\)"):
        fc.plan(
            "FROM (VALUES ([0, 1]), ([1, NULL, 2]), ([2])) t(id)",
            tables=tables,
            fetch={"x": fc.Fetch("c", "x", concat=True)},
        )


def test_a_partial_view_needs_permission_and_cannot_be_saved(cache, tmp_path):
    cache.expect([{"id": 1}, {"id": 2}])
    with cache.writer() as writer:
        writer.add(row(2))
    tables = {"c": fc.open(cache.path, partial=True)}
    with pytest.raises(fc.PlanError, match="allow_partial"):
        fc.plan("FROM c", tables=tables)
    plan = fc.plan("FROM c", tables=tables, allow_partial=True)
    assert [example["id"] for example in plan] == [2]
    with pytest.raises(fc.PlanError, match="partial view"):
        plan.save(tmp_path / "plan")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT domain.upper() AS d FROM c",
        "SELECT c.DOMAIN AS d FROM c",
        "SELECT b FROM c t(a, b)",
        "SELECT b FROM query_table('c') t(a, b)",
        "SELECT #2 AS d FROM c",
        "SELECT struct_extract(r, 'dom' || 'ain') AS d FROM c r",
        "SELECT r.struct_extract('dom' || 'ain') AS d FROM c r",
        "SELECT COLUMNS('^dom') FROM c",
        "SELECT count(*) AS n FROM c NATURAL JOIN s",
        "SELECT count(*) AS n FROM c JOIN s USING (domain)",
        "SELECT column_name FROM (DESCRIBE c)",
        "SELECT column_name FROM information_schema.columns WHERE table_name = 'c' ORDER BY 1",
    ],
)
def test_loading_only_the_named_columns_never_changes_a_result(snapshot, sql):
    tables = {"c": snapshot, "s": {"domain": ["read"]}}
    everything = fc.plan(sql, tables=tables, require="EXISTS (FROM c)")
    assert len(everything) and fc.plan(sql, tables=tables).fingerprint == everything.fingerprint


def test_values_keep_their_meaning(snapshot):
    sql = "SELECT sum(id) AS n, 0.3 AS a, [0.3, 1.1] AS b, {x: 0.7} AS c, NULL AS d, $v AS v FROM c"
    plan = fc.plan(sql, tables={"c": snapshot}, params={"v": np.int64(3), "unused": 1})
    assert plan[0] == {"n": 5050, "a": 0.3, "b": [0.3, 1.1], "c": {"x": 0.7}, "d": None, "v": 3, "_position": 0}


def test_a_plan_may_be_empty(snapshot, tmp_path):
    plan = fc.plan(
        "SELECT *, [id] AS ids FROM c WHERE false", tables={"c": snapshot}, **frames(on="ids", span=(0, 1))
    )
    fc.stages({"a": plan}).save(tmp_path)
    assert list(plan) == list(fc.Plan.load(tmp_path)) == scalars(plan) == []
    assert len(plan.unused["c"]) == 101


def test_odd_characters_stay_text(tmp_path):
    odd, folder = "a\"b'; --$x {*}", tmp_path / "it's [a] *dir? x=1 é"
    columns = {odd: str, f"{odd}x": fc.Tensor("int32", [f"{odd}T"], nullable=True)}
    snapshot = filled(
        folder / "c", odd, columns, [{odd: key, f"{odd}x": [1, 2, len(key)]} for key in (odd, "")]
    )
    (folder / "side's.csv").write_text('"{0}",n\n"{0}",1\n'.format(odd.replace('"', '""')))
    name, tables = '"' + odd.replace('"', '""') + '"', {odd: snapshot, "s": folder / "side's.csv"}
    sql = f"FROM {name} JOIN s USING ({name}) WHERE {name} = $v"
    fetch = {f"{odd}y": fc.Fetch(odd, f"{odd}x", span=("n", 3))}
    fc.plan(sql, tables=tables, fetch=fetch, require=f"{name} = $v", params={"v": odd}).save(folder / "p")
    (example,) = fc.Plan.load(folder / "p")
    assert (example[f"{odd}x"].tolist(), example[f"{odd}y"].tolist()) == ([1, 2, len(odd)], [2, len(odd)])
    assert fc.query(sql, tables=tables, params={"v": odd})[odd].to_pylist() == [odd]
    assert [example[odd] for example in snapshot.plan(order_by=odd, where=f"{name} <> ''")] == [odd]


@pytest.mark.parametrize(
    "text", ["clip,n\n1.10,1\n007,2\n", "\ufeffLabels\r\n\r\nCLIP;n\r\n1.10;1\r\n\r\n007;2\r\n"]
)
def test_keys_in_a_side_file_are_read_as_the_cache_declares_them(tmp_path, text):
    snapshot = filled(tmp_path / "c", "clip", {"clip": str}, {"clip": ["007", "1.1", "1.10", "7"]})
    (tmp_path / "s.csv").write_bytes(text.encode())
    plan = fc.plan(
        "SELECT c.clip, n FROM c JOIN s USING (clip) ORDER BY n",
        tables={"c": snapshot, "s": tmp_path / "s.csv"},
    )
    assert scalars(plan) == [{"clip": "1.10", "n": 1}, {"clip": "007", "n": 2}]


@pytest.mark.parametrize("run", [fc.plan, fc.query])
@pytest.mark.parametrize(
    ("rows", "cause"), [("a,1\nb,about 2\n", "holds 'about 2' at row 1"), ("", "has no values")]
)
def test_a_column_that_is_text_by_accident_is_named(tmp_path, run, rows, cause):
    (tmp_path / "s.csv").write_text("name,weight\n" + rows)
    with pytest.raises(fc.PlanError, match=f"Column 'weight' of 's' is text because it {cause}"):
        run("SELECT name, weight * 2 AS w FROM s", tables={"s": tmp_path / "s.csv"})


def test_a_result_of_several_chunks_is_fetched_checked_and_mixed_whole(snapshot, tmp_path):
    rows = CHUNK_ROWS + 1001
    sql = f"""SELECT i, CASE WHEN i % 5 > 0 THEN i % 101 END AS id, range(i % 3) AS ids, 1 AS n,
              CASE WHEN i > {CHUNK_ROWS} THEN i::VARCHAR END AS late FROM range({rows}) t(i)"""
    fetch = {"x": fc.Fetch("c", "pooled"), "y": fc.Fetch("c", "frames", on="ids", span=(0, "n"), concat=True)}
    plan = fc.plan(sql, tables={"c": snapshot}, fetch=fetch)
    fc.mix({"a": (plan, 1)}, rows=rows).save(tmp_path)
    mixture, edges = fc.Plan.load(tmp_path), [0, 1, *range(CHUNK_ROWS - 3, CHUNK_ROWS + 3), rows - 1]
    for example in [*plan.__getitems__(edges), *mixture.__getitems__(edges)]:
        i = example["i"]
        assert example["late"] == (str(i) if i > CHUNK_ROWS else None)
        np.testing.assert_array_equal(example["x"], row(i % 101)["pooled"] if i % 5 else None)
        assert example["y"].tolist() == [row(key)["frames"][0].tolist() for key in range(i % 3)]
    assert fc.query("SELECT count(DISTINCT i) FROM p", tables={"p": mixture})[0].to_pylist() == [rows]
    with pytest.raises(fc.PlanError, match=r"2 references .* lacks: 101, 102\."):
        fc.plan(
            f"SELECT range - {rows - 103} AS k, greatest(k, 0) AS id FROM range({rows})",
            tables={"c": snapshot},
            **frames(),
        )


def test_steps_are_a_table(snapshot):
    batches = snapshot.plan(columns=["id", "T"]).batches(batch_size=8, shuffle="full")
    found = fc.query("SELECT id FROM s WHERE _step = 4", tables={"s": batches.table(3, 6)})
    assert found["id"].to_pylist() == batches[4]["id"].tolist()


def assert_stats(found, values):
    values = np.asarray(values, np.float64)
    assert found.pop("count") == len(values)
    for name, value in found.items():
        assert (value.shape, value.dtype) == (values.shape[1:], np.float64)
        np.testing.assert_allclose(value, getattr(np, name)(values, axis=0), rtol=1e-9)


def test_stats_are_those_of_the_selected_values(snapshot, monkeypatch):
    monkeypatch.setattr(statistics, "PIECE_BYTES", 300)
    keys = [key for key in range(101) if length(key) > 3 and key % 3 == 0]
    sql = "SELECT *, nullif(id, 3) + 1e9 AS far, [id, NULL, id] AS ids FROM c WHERE T > 3 AND domain = 'read'"
    plan = fc.plan(sql, tables={"c": snapshot}, **frames(on="ids", span=(1, 4), stride=2))
    assert_stats(plan.stats("frames"), np.concatenate([row(key)["frames"] for key in keys]))
    assert_stats(plan.stats("x"), np.concatenate([row(key)["frames"][1:4:2] for key in keys * 2]))
    assert_stats(plan.stats("pooled"), [row(key)["pooled"] for key in keys])
    assert_stats(plan.stats("far"), [key + 1e9 for key in keys if key != 3])
    for name, message in ("domain", "need numbers"), ("frame", "Did you mean"):
        with pytest.raises(fc.PlanError, match=message):
            plan.stats(name)


def test_stats_take_fixed_axes_as_features_wherever_they_stand(tmp_path):
    values = [np.arange(2 * n * 3, dtype=np.float32).reshape(2, n, 3) * math.e for n in (4, 0, 1)]
    rows = [{"id": key, "x": x} for key, x in enumerate([*values, None])]
    snapshot = filled(tmp_path, "id", {"id": int, "x": fc.Tensor("float32", [2, "T", 3], nullable=True)}, rows)
    assert_stats(snapshot.plan().stats("x"), np.concatenate(values, axis=1).swapaxes(0, 1))
    with pytest.raises(fc.PlanError, match="no values"):
        snapshot.plan(where="x IS NULL").stats("x")


def test_tensors_of_the_same_rows_are_looked_up_once(snapshot, monkeypatch):
    look_ups, original = [], references._looked_up
    monkeypatch.setattr(references, "_looked_up", lambda *given: look_ups.append(1) or original(*given))
    same = ", ".join(f"pooled AS p{n}" for n in range(30))
    plan = fc.plan(
        f"SELECT {same}, frames, lag(pooled) OVER (ORDER BY id) AS before FROM c", tables={"c": snapshot}
    )
    assert len(look_ups) == 2
    assert (plan[7]["p29"][0], plan[7]["frames"][0, 0], plan[7]["before"][0]) == (7, 700, 6)


def test_sql_sees_the_keys_that_a_build_skipped(cache):
    def encode(items):
        if any(item["id"] == 2 for item in items):
            raise fc.Skip("too short")
        return [row(item["id"]) for item in items]

    tables, sql = {"c": cache.build(todo(4), encode).snapshot}, "SELECT id, _reason FROM C_Skipped"
    assert fc.query(sql, tables=tables).to_pylist() == [{"id": 2, "_reason": "too short"}]
    tables["c_skipped"] = {"id": [9], "_reason": ["mine"]}
    assert fc.query(sql, tables=tables).to_pylist() == [{"id": 9, "_reason": "mine"}]


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        (
            lambda c: c.plan(where="domains = 'read'"),
            "Did you mean 'domain'?\nThe columns available are: 'id', ",
        ),
        (lambda c: c.plan(order_by="domains"), "Did you mean 'domain'?"),
        (lambda c: fc.plan("SELECT c.domains FROM c", tables={"c": c}), "Did you mean 'domain'?"),
        (lambda c: fc.plan("SELECT id FROM clip", tables={"clips": c}), "Did you mean"),
        (lambda c: fc.plan("SELECT id FROM d", tables={"c": c}), "available in 'c' are: 'id', "),
        (lambda c: fc.plan("SELECT id FROM c", tables={"c": c}, require="ids > 0"), "Did you mean 'id'?"),
        (lambda c: fc.plan("SELECT frames + 1 FROM c", tables={"c": c}), "'+(TENSOR, "),
    ],
)
def test_a_mistake_in_sql_gets_the_nearest_name_and_none_of_featcaches_own(snapshot, mistake, hint):
    with pytest.raises(fc.PlanError) as caught:
        mistake(snapshot)
    message = str(caught.value)
    assert hint in message and message.count("Did you mean") < 2 and len(message.splitlines()) < 8
    assert not [name for name in ('"_', "'_", "'rows'", "pg_", "Candidate") if name in message]


def test_an_unsigned_128_bit_number_does_not_come_back_negative():
    assert fc.query("SELECT 5::UHUGEINT AS n", tables={})["n"].to_pylist() == [5]
    with pytest.raises(fc.PlanError, match="Cast it to VARCHAR"):
        fc.query("SELECT md5_number('b') AS n", tables={})
