"""An import is the start of a cache: an encoder continues it, and later imports add to it."""

import json
import os
import shutil

import numpy as np
import pytest
from support import run
from test_import import column, here, npy, parquet, same, stored, tar, write  # noqa: F401

import featcache as fc
from featcache.writers.importers import interface

MODEL = {"model": "v1"}
COLUMNS = {"id": str, "x": fc.Tensor("float32", ["T"])}


def features(n, shift=0):
    return np.arange(1 + n % 3, dtype="f4") + 10 * n + shift


def shard(number, keys, shift=0):
    return write(f"in/{number}.tar", tar(*((f"k{n}.x.npy", npy(features(n, shift))) for n in keys)))


def items(count):
    return [{"key": f"k{n}", "n": n} for n in range(count)]


class Encoder:
    def __init__(self, shift=0):
        self.shift, self.seen = shift, set()

    def __call__(self, batch):
        self.seen |= {item["n"] for item in batch}
        return {"x": [features(item["n"], self.shift) for item in batch]}


def continued(encoder, count):
    return fc.cached(items(count), encoder, "out", key="key", identity=MODEL, collate_fn=list)


def test_the_real_encoder_continues_an_import_once_the_old_rows_match_it():
    shard(0, range(20)), shard(1, range(20, 40))
    fc.convert("in", "out", identity=MODEL)
    with pytest.raises(fc.IdentityError):
        continued(Encoder(shift=500), 44)
    snapshot = continued(encoder := Encoder(), 44)
    assert {40, 41, 42, 43} <= encoder.seen and len(encoder.seen) < 30
    assert [snapshot.get(key)["source_file"] for key in ("k0", "k39", "k43")] == ["0.tar", "1.tar", None]
    for n in range(44):
        same(snapshot.get(f"k{n}")["x"], features(n))
    assert fc.convert("in", "out", identity=MODEL).version == fc.open("out").version
    with pytest.raises(fc.IdentityError, match="another identity"):
        fc.convert("in", "out", identity={"model": "v2"})


def test_a_whole_declaration_is_the_one_that_a_build_gives_and_rows_still_name_their_file():
    shard(0, [0, 1]), shard(1, [2])
    snapshot = fc.convert("in", "out", key="id", rename={"key": "id"}, columns=COLUMNS, identity=MODEL)
    assert column(snapshot, "_writer") == ["import:0.tar", "import:0.tar", "import:1.tar"]
    cache = fc.Cache("out", key="id", columns=COLUMNS, identity=MODEL)
    assert cache.build([{"id": f"k{n}", "n": n} for n in range(5)], Encoder()).encoded == 2


def test_numbered_files_can_become_a_datasets_index_and_a_bare_array_takes_the_declared_name():
    for n in 0, 2, 10:
        write(f"in/{n}.npy", npy(features(n)))
    with pytest.raises(fc.SchemaError, match="2.npy is called 2, but would get the number 1"):
        fc.convert("in", "out", key="index", identity=MODEL)
    snapshot = fc.convert("in", "out", rename={"key": "index"}, columns={"index": int, "x": COLUMNS["x"]})
    assert list(snapshot.columns) == ["index", "x"]
    same(snapshot.get(10)["x"], features(10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"x": fc.Tensor("float32", [1])}}, r"'k1' .* has shape \[2\].*0.tar"),
        ({"columns": {"x": fc.Tensor("float16", ["T"])}}, "is float32, but is declared as float16"),
        ({"columns": {"label": int}}, "declares 'label', which the source lacks"),
        ({"rename": {"xx": "y"}}, "Did you mean 'x'"),
        ({"rename": {"x": "key"}}, "'key', which is taken"),
        ({"key": "id"}, "add rename={'key': 'id'}"),
        ({"columns": {"key": int}}, "'k0', which is not a value of type int64"),
    ],
)
def test_a_declaration_that_does_not_fit_is_refused_before_anything_is_written(options, message):
    with pytest.raises(fc.SchemaError, match=message):
        fc.convert(shard(0, range(3)), "out", **options)
    assert not os.path.exists("out")


def test_importing_again_reads_and_adds_only_the_new_files(monkeypatch):
    shard(0, range(3)), shard(2, range(6, 9))
    before = fc.convert("in", "out", key="index").files
    shard(1, range(3, 6))
    opened, original = set(), interface.Input.open
    monkeypatch.setattr(interface.Input, "open", lambda file: opened.add(file.name) or original(file))
    snapshot = fc.convert("in", "out", key="index")
    assert opened == {"1.tar"} and set(before) < set(snapshot.files)
    assert [snapshot.get(n)["key"] for n in range(9)] == [f"k{n}" for n in (0, 1, 2, 6, 7, 8, 3, 4, 5)]


def test_new_files_alone_need_the_identity_and_never_replace_a_row():
    fc.convert(shard(0, range(3)), "out", identity=MODEL)
    with pytest.raises(fc.IdentityError, match="lacks 1 file .*identity="):
        fc.convert(shard(1, [3]), "out")
    assert len(fc.convert("in/1.tar", "out", identity=MODEL)) == 4
    version = fc.open("out").version
    with pytest.raises(fc.IdentityError, match="other rows than .*2.tar gives for the keys 'k3'"):
        fc.convert(shard(2, [3, 4], shift=1), "out", identity=MODEL)
    with pytest.raises(fc.SchemaError, match="columns that .* lacks .'cls'"):
        fc.convert(write("in/3.tar", tar(("k9.cls", b"1"))), "out", identity=MODEL)
    write("elsewhere/4.tar", tar())
    with pytest.raises(fc.IdentityError, match="was imported as '0.tar', and is now 'in/0.tar'"):
        fc.convert(["in/0.tar", "elsewhere"], "out", identity=MODEL)
    assert fc.open("out").version == version


@pytest.mark.parametrize("notes", ["kept", "lost"])
def test_importing_again_never_brings_back_a_row_that_was_deleted_or_found_out_of_date(notes):
    def imported(source, **options):
        if notes == "lost":
            shutil.rmtree("out/notes")
        return sorted(fc.convert(source, "out", **options).keys())

    shard(0, range(4))
    fc.convert("in", "out", identity=MODEL)
    cache = fc.Cache("out")
    cache.delete(["k0"])
    assert imported("in") == ["k1", "k2", "k3"]
    with pytest.raises(ZeroDivisionError):
        cache.build(items(2)[1:], lambda batch: 1 / 0, force=True)
    assert imported(shard(1, [4]), identity=MODEL) == ["k2", "k3", "k4"]
    for _ in range(2):
        assert sorted(fc.convert("in", "out").keys()) == ["k2", "k3", "k4"]
    assert cache.missing()["key"].to_pylist() == ["k1"]


def test_without_its_notes_an_import_restores_lost_rows_that_no_build_found_out_of_date():
    fc.convert(shard(0, range(2)), "out", identity=MODEL)
    lost = fc.open("out").files[0]
    fc.Cache("out").build(items(3), Encoder())
    shutil.rmtree("out/notes")
    os.remove(lost)
    fc.Cache("out").repair()
    same(fc.convert("in", "out", identity=MODEL).get("k1")["x"], features(1))


def test_a_new_file_may_give_a_deleted_key_another_row():
    fc.convert(shard(0, range(2)), "out")
    fc.Cache("out").delete(["k0", "k1"])
    shard(1, [1], shift=5)
    snapshot = fc.convert("in", "out")
    assert list(snapshot.keys()) == ["k1"]
    same(snapshot.get("k1")["x"], features(1, shift=5))


def test_without_its_notes_an_import_knows_its_source_by_the_rows():
    """So it is with a copy, and with an import of an earlier release."""
    for n in range(2):
        write(f"in/{n}.csv", f"id,score\n00{n},{n}.5\n")
    fc.convert("in", "first").copy("out")
    with pytest.raises(fc.IdentityError, match="different source"):
        fc.convert("in/1.csv", "out")
    write("in/2.csv", "id,score\n12,3\n")
    assert stored(fc.convert("in", "out"))["id"] == ["000", "001", "12"]
    shutil.rmtree("out/notes")
    write("in/0.csv", "id,score\n000,9.5\n")
    with pytest.raises(fc.IdentityError, match="other rows than .*0.csv"):
        fc.convert("in", "out")


def test_a_shard_of_a_stated_total_that_is_missing_stops_the_import_until_it_is_skipped_or_arrives():
    for n in 0, 2:
        write(f"in/t-0000{n}-of-00003.parquet", parquet(id=[n]))
    with pytest.raises(fc.CacheError, match='t-00001-of-00003.*on_missing="skip"'):
        fc.convert("in", "out", key="id")
    assert len(fc.convert("in/t-00002-of-00003.parquet", "one")) == 1
    assert len(fc.convert("in", "out", key="id", on_missing="skip")) == 2
    write("in/t-00001-of-00003.parquet", parquet(id=[1]))
    assert len(fc.convert("in", "out", key="id")) == 3


def index(rows, path="in/index.jsonl"):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def described(keys):
    return [{"id": f"clip/{n}", "member": f"k{n}.x.npy", "tags": ["a"] * n} for n in keys]


def test_an_index_gives_the_keys_and_more_columns_in_any_order_and_may_grow():
    shard(0, [0, 1]), shard(1, [2])
    with pytest.raises(fc.CacheError, match="several formats.*index="):
        fc.convert(os.path.dirname(index(described([2, 0, 1]))), "out")
    row = fc.convert("in", "out", index="in/index.jsonl", key="id").get("clip/2")
    assert row["tags"] == ["a", "a"] and "key" not in row
    same(row["x"], features(2))
    shard(2, [3])
    assert len(fc.convert("in", "out", index=index(described(range(4))), key="id")) == 4
    with pytest.raises(fc.IdentityError, match="0.tar was imported .* other rows in its index"):
        fc.convert("in", "out", index=index([each | {"tags": ["b"]} for each in described(range(4))]), key="id")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (described([0]), "The index lacks 1 row of the source: 'k1'"),
        (described(range(3)), 'lists 1 row that the source lacks.*on_missing="skip"'),
        ([{"id": "a"}, {"id": "b"}], "No column of the index holds.*index_on="),
        ([{"id": "k0", "pair": "k1"}, {"id": "k1", "pair": "k0"}], "'id', 'pair' of the index each hold"),
    ],
)
def test_an_index_that_does_not_match_row_for_row_is_refused(rows, message):
    with pytest.raises(fc.SchemaError, match=message):
        fc.convert(shard(0, [0, 1]), "out", index=rows, key="id")


def test_an_index_can_be_matched_by_file_and_name_or_by_position():
    for number in 0, 1:
        write(f"in/{number}.tar", tar(("000.cls", b"%d" % number)))
    rows = {"id": ["b", "a"], "tar": ["1.tar", "0.tar"], "at": [0, 0]}
    assert fc.convert("in", "named", index=rows, index_on=["tar", "at"], key="id").get("b")["cls"] == 1
    assert fc.convert("in", "placed", index=rows, index_on="position", key="id").get("b")["cls"] == 0


@pytest.mark.parametrize("save", [np.ndarray.tobytes, lambda bounds: bounds.astype("u4").tobytes()])
def test_offsets_cut_a_file_of_tokens(save, monkeypatch):
    monkeypatch.setattr(interface, "BATCH_BYTES", 8)
    write("in/a.bin", np.arange(10, dtype="u2").tobytes())
    write("in/a.idx", save(np.array([0, 3, 3, 9, 10])))
    with pytest.raises(fc.SchemaError, match="not a Megatron index.*offsets="):
        fc.convert("in/a.bin", "out")
    snapshot = fc.convert("in", "out", dtype="uint16", offsets=".idx", index={"id": list("abcd")}, key="id")
    assert [snapshot.get(key)["value"].tolist() for key in "abcd"] == [[0, 1, 2], [], [3, 4, 5, 6, 7, 8], [9]]
    with pytest.raises(fc.SchemaError, match="must rise from 0 to 5"):
        fc.convert("in/a.bin", "wrong", dtype="int32", offsets="in/a.idx")
    with pytest.raises(fc.SchemaError, match="index has 1 row, but the source has 4"):
        fc.convert("in", "wrong", dtype="uint16", offsets=".idx", index={"id": ["a"]})


def test_the_command_takes_the_same_options():
    frames = np.arange(12, dtype="f2").reshape(6, 2)
    write("in/frames.npy", npy(frames)), write("in/ends.npy", npy(np.array([0, 4, 6])))
    index([{"name": "a", "junk": 0, "split": "x"}, {"name": "b", "junk": 1, "split": "y"}])
    run(
        "import in out --offsets in/ends.npy --index in/index.jsonl --rename name=id --rename junk= --key id "
        """--identity '{"model": "v1"}' --columns 'x=float16[T,2]' --partition-by split --metadata '{"pad": 0}'"""
    )
    columns = {"id": str, "split": str, "x": fc.Tensor("float16", ["T", 2])}
    snapshot = fc.Cache("out", key="id", columns=columns, partition_by="split", identity=MODEL).merge()
    same(snapshot.get("b")["x"], frames[4:])
    assert snapshot.metadata["pad"] == 0
