import functools
import itertools
import json
import logging
import multiprocessing
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import featcache as fc
from featcache.torch import Dataset, Examples

READ = []


def read(name):
    READ.append(Path(name).name)
    yield from map(json.loads, Path(name).read_text().splitlines())


class Corpus:
    """Shards of numbers, one on each line."""

    def __init__(self, folder, sizes=(20, 0, 7, 33)):
        self.folder, self.shards, self._next = folder, {}, itertools.count(1)
        for size in sizes:
            self.add(size)

    def fresh(self, size):
        return list(itertools.islice(self._next, size))

    def add(self, size):
        # Names in descending order, so that the stream's order is not that of the keys.
        self.write(name := str(self.folder / f"{10_000 - next(self._next)}.jsonl"), self.fresh(size))
        return name

    def write(self, name, numbers):
        self.shards[name] = numbers
        Path(name).write_text("".join(f"{number}\n" for number in numbers))

    @property
    def numbers(self):
        return [number for numbers in self.shards.values() for number in numbers]

    def stream(self):
        return fc.Shards(self.shards, read)


class Encoder:
    """With `several`, the item n gives n % 3 rows. It raises when it meets `fatal`."""

    def __init__(self, several=False, fatal=None, scale=1):
        self.several, self.fatal, self.scale, self.seen = several, fatal, scale, []

    def rows(self, number):
        parts = range(number % 3 if self.several else 1)
        return [
            {"n": 10 * number + at, "x": np.full((1 + (number + at) % 4, 2), self.scale * number, "f")}
            for at in parts
        ]

    def __call__(self, numbers):
        if self.fatal in numbers:
            raise KeyboardInterrupt
        self.seen += numbers
        rows = list(map(self.rows, numbers))
        return rows if self.several else [each[0] for each in rows]

    def uncached(self, numbers, limit=None):
        rows, total = [], 0
        for row in (row for number in numbers for row in self.rows(number)):
            if limit and total >= (limit[1] if isinstance(limit, tuple) else limit):
                break
            rows.append((row["n"], row["x"].tolist()))
            total += len(row["x"]) if isinstance(limit, tuple) else 1
        return rows


COLUMNS = {"x": fc.Tensor("float32", ["T", 2])}


def cached(stream, encode, path, **options):
    READ.clear()
    return fc.cached(
        stream, encode, path, **{"collate_fn": list, "batch_size": 4, "columns": COLUMNS} | options
    )


def rows(snapshot):
    return [(int(row["n"]), row["x"].tolist()) for row in Examples(snapshot)]


def column(snapshot, name):
    return [np.asarray(row[name]).tolist() for row in Examples(snapshot)]


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache"


def test_a_stream_is_encoded_once_and_new_shards_extend_it(corpus, path):
    assert rows(cached(corpus.stream(), Encoder(), path)) == Encoder().uncached(corpus.numbers)
    version = fc.open(path).version
    again = Encoder()
    assert len(cached(corpus.stream(), again, path, recheck=0)) == 60
    assert (again.seen, READ, fc.open(path).version) == ([], [], version)
    name = corpus.add(5)
    assert rows(cached(corpus.stream(), again, path, recheck=0)) == again.uncached(corpus.numbers)
    assert (again.seen, set(READ)) == (corpus.shards[name], {Path(name).name})
    assert len(fc.open(path)) == 65


def test_after_a_kill_only_unsealed_shards_are_read_and_only_missing_rows_encoded(corpus, path):
    last, numbers = list(corpus.shards.items())[-1]
    with pytest.raises(KeyboardInterrupt):
        cached(corpus.stream(), Encoder(fatal=numbers[13]), path)
    with pytest.raises(fc.IncompleteError):
        fc.open(path)
    with pytest.raises(fc.IncompleteError):
        fc.Cache(path).merge()
    assert len(fc.open(path, partial=True)) == 27 + 12
    assert rows(cached(corpus.stream(), again := Encoder(), path, recheck=0)) == again.uncached(corpus.numbers)
    assert (again.seen, set(READ)) == (numbers[12:], {Path(last).name})


def test_edits_cost_only_their_items_and_another_stream_is_refused(corpus, path):
    cached(corpus.stream(), Encoder(), path)
    name, numbers = list(corpus.shards.items())[-1]
    corpus.write(name, [901, *numbers[:10], 902, *numbers[11:-2]])
    again = Encoder()
    assert rows(cached(corpus.stream(), again, path, recheck=0)) == again.uncached(corpus.numbers)
    assert again.seen == [901, 902]
    version = fc.open(path).version
    with pytest.raises(fc.IdentityError, match="is stale"):
        cached(corpus.stream(), Encoder(scale=2), path)
    with pytest.raises(fc.IdentityError, match="another stream"):
        cached(fc.Shards(corpus.shards, lambda name: (n + 1000 for n in read(name))), again, path, recheck=0)
    assert fc.open(path).version == version
    forced = cached(corpus.stream(), other := Encoder(scale=2), path, force="twice")
    assert rows(forced) == other.uncached(corpus.numbers)
    cached(corpus.stream(), again := Encoder(scale=2), path, force="twice", recheck=0)
    assert again.seen == []


def test_a_shard_without_a_file_is_compared_by_reading_unless_stamp_says_otherwise(path):
    data = {"a": [*range(300)], "b": [*range(300, 310)]}
    stream, old = fc.Shards(data, data.get), Encoder().uncached(range(310))
    cached(stream, Encoder(), path, stamp={"etag": [1, 1]}, batch_size=64)
    data["a"][250] = 999
    assert rows(cached(stream, Encoder(), path, stamp=False)) == old
    assert column(cached(stream, Encoder(), path), "n")[250] == 9990


def test_the_files_that_items_name_are_compared_too(tmp_path, path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
    (listing := tmp_path / "listing").write_text(f"{tmp_path}/a.txt\n{tmp_path}/b.txt")

    def texts():
        stream = fc.Shards([listing], lambda name: name.read_text().split())
        return column(
            fc.cached(stream, lambda b: [Path(n).read_text() for n in b], path, recheck=0), "features"
        )

    assert texts() == ["a", "b"]
    (tmp_path / "b.txt").write_text("c")
    assert texts() == ["a", "c"]


@pytest.mark.parametrize("own_labels", [True, False])
def test_a_second_file_that_read_opens_is_compared_too(tmp_path, path, own_labels):
    names = [tmp_path / "a", tmp_path / "b"]
    for name in names:
        name.write_text("0\n1\n")
        name.with_suffix(".labels").write_text("[5, 6]")

    def labels():
        # Labels that the shards share are opened only for the first.
        load = functools.cache(lambda name: json.loads(name.with_suffix(".labels").read_text()))
        stream = fc.Shards(names, lambda name: (load(name if own_labels else names[1])[n] for n in read(name)))
        return column(fc.cached(stream, None, path, recheck=0), "features")

    assert labels() == [5, 6, 5, 6]
    (tmp_path / "b.labels").write_text("[5, 7]")
    assert labels() == [5, 6 if own_labels else 7, 5, 7]


@pytest.mark.parametrize(("several", "limits"), [(False, (10, 23, 5)), (True, (("T", 30), ("T", 101), 7))])
def test_a_limit_stops_an_endless_generator_and_a_higher_one_encodes_the_rest(path, several, limits):
    seen = []
    for limit in limits:
        snapshot = cached(itertools.count(), encode := Encoder(several), path, limit=limit, recheck=0)
        assert rows(snapshot) == encode.uncached(itertools.count(), limit)
        seen.append(encode.seen)
    assert seen[2] == []
    assert seen[1][0] > 9
    if not several:
        assert seen[1] == [*range(10, 23)]
        assert len(fc.open(path)) == 23


def test_rows_are_given_to_items_by_the_column_item_or_else_by_encoding_each_alone(tmp_path, caplog):
    def tokens(batch, named):
        mask = torch.arange(3) < batch[:, None] % 3
        result = {"x": (10.0 * batch[:, None] + torch.arange(3))[mask][:, None]}
        return result | {"item": mask.nonzero()[:, 0]} if named else result

    for named in (True, False):
        snapshot = fc.cached(iter(range(40)), lambda b, named=named: tokens(b, named), tmp_path / str(named))
        assert column(snapshot, "x") == [[10 * n + at] for n in range(40) for at in range(n % 3)]
        assert column(snapshot, "item") == [n for n in range(40) for _ in range(n % 3)]
        assert ("encoded alone" in caplog.text) != named


def test_a_cache_is_made_when_the_first_items_give_no_rows(path):
    snapshot = fc.cached(iter(range(200)), lambda b: {"n": b[b > 190]}, path)
    assert column(snapshot, "n") == [*range(191, 200)]


def test_shards_of_one_item_show_which_axes_vary(path):
    snapshot = fc.cached(fc.Shards(range(1, 4), lambda size: [{"x": np.ones(size)}]), None, path)
    assert column(snapshot, "x") == [[1], [1, 1], [1, 1, 1]]


def test_prune_drops_a_shard_that_was_given_up(corpus, path, caplog):
    with pytest.raises(KeyboardInterrupt):
        cached(corpus.stream(), Encoder(fatal=corpus.numbers[-1]), path)
    corpus.shards.popitem()
    assert rows(cached(corpus.stream(), Encoder(), path)) == Encoder().uncached(corpus.numbers)
    assert "prune=True" in caplog.text
    cached(corpus.stream(), Encoder(), path, prune=True)
    assert len(fc.open(path)) == 27


def test_bad_items_are_skipped_and_can_be_tried_again(corpus, path, caplog):
    first, last = corpus.numbers[0], corpus.numbers[-1]

    def encode(numbers):
        if last in numbers:
            raise ValueError("bad")
        if first in numbers:
            raise fc.Skip("too short")
        return Encoder()(numbers)

    with pytest.raises(ValueError, match="bad"):
        cached(corpus.stream(), encode, path)
    snapshot = cached(corpus.stream(), encode, path, on_error="skip")
    assert rows(snapshot) == Encoder().uncached(corpus.numbers[1:-1])
    assert sorted(snapshot.skipped["_reason"].to_pylist()) == ["ValueError: bad", "too short"]
    assert snapshot.skipped == fc.open(path).skipped
    assert "has skipped 2 of 60 keys" in caplog.text
    snapshot = cached(corpus.stream(), again := Encoder(), path, retry=True, recheck=0)
    assert (len(snapshot), again.seen, len(fc.open(path).skipped)) == (60, [first, last], 0)


def test_rows_that_were_deleted_or_lost_are_made_again(corpus, path):
    expected, name = Encoder(True).uncached(corpus.numbers), next(iter(corpus.shards))
    cached(corpus.stream(), Encoder(True), path)
    fc.Cache(path).delete([(name, 0, 0)])
    assert rows(cached(corpus.stream(), Encoder(True), path)) == expected
    Path(fc.open(path).files[0]).unlink()
    assert rows(cached(corpus.stream(), Encoder(True), path)) == expected


def test_what_a_second_call_would_refuse_the_first_refuses(path):
    dropout = torch.nn.Dropout()
    with pytest.raises(fc.IdentityError, match="training mode"):
        fc.cached(iter(torch.ones(9, 4)), dropout, path)
    with pytest.raises(fc.IdentityError, match="stream is random"):
        fc.cached(fc.Shards([0], lambda _: (random.random() for _ in range(9))), None, path)
    assert not path.exists() or not list(path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 0}, "limit is 0"),
        ({"limit": ("tokens", 5)}, "limit names 'tokens'"),
        ({"key": "id"}, "Leave out key="),
        ({"views": 2}, "views does not apply"),
        ({"stamp": "text"}, "a value for each of its 1 shard"),
        ({"keep_together": "a"}, "keep_together does not apply"),
    ],
)
def test_options_that_do_not_fit_a_stream_are_refused(path, options, message):
    with pytest.raises(fc.CacheError, match=message):
        fc.cached(iter(range(9)), None, path, **options)
    assert not (path / "cache.json").exists()


def test_a_generator_that_is_used_up_or_fails_never_passes_for_a_short_one(path):
    def failing():
        yield from range(300)
        raise OSError("cut")

    with pytest.raises(OSError, match="cut"):
        fc.cached(failing(), None, path)
    stream = iter(range(400))
    assert len(fc.cached(stream, None, path)) == 400
    with pytest.raises(fc.SchemaError, match="only once"):
        fc.cached(stream, None, path)
    assert len(fc.open(path)) == 400


def test_a_generator_that_a_call_has_read_ahead_in_is_refused(tmp_path):
    stream = (number for number in itertools.count())
    assert column(fc.cached(stream, None, tmp_path / "train", limit=3), "features") == [0, 1, 2]
    with pytest.raises(fc.CacheError, match="Make a new generator"):
        fc.cached(stream, None, tmp_path / "validation", limit=3)


def test_batches_of_a_cache_are_not_taken_for_items(tmp_path):
    parent = fc.cached(range(9), None, tmp_path / "parent")
    with pytest.raises(fc.CacheError, match="Give its snapshot or plan"):
        fc.cached(Dataset(parent, batch_size=3), None, tmp_path / "child")


class Reusing(torch.utils.data.IterableDataset):
    def __iter__(self):
        buffer = torch.zeros(2)
        for number in range(50):
            yield {"x": buffer.fill_(number), "size": number % 7}


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"concurrency": 3, "budget": ("size", 20)}])
def test_a_torch_stream_that_reuses_its_buffer(path, options, forking):
    snapshot = fc.cached(Reusing(), lambda batch: batch["x"] * 2, path, **options)
    assert column(snapshot, "features") == [[2 * n] * 2 for n in range(50)]


def build(names, path, limit, fatal, results):
    def encode(numbers):
        if fatal in numbers and (path / "cache.json").exists() and any((path / "commits").iterdir()):
            os.kill(os.getpid(), signal.SIGKILL)
        return Encoder()(numbers)

    snapshot = cached(fc.Shards(names, read), encode, path, limit=limit, commit_seconds=0, recheck=0)
    results.put(rows(snapshot))


@pytest.mark.full
def test_several_processes_go_on_after_a_killed_one_and_stop_at_the_same_row(tmp_path, path):
    limit = ("T", 900)
    corpus, context = Corpus(tmp_path, [150] * 4), multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    names = list(corpus.shards)
    (killed := context.Process(target=build, args=(names, path, limit, corpus.numbers[170], results))).start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    processes = [context.Process(target=build, args=(names, path, limit, None, results)) for _ in range(2)]
    for process in processes:
        process.start()
    expected = Encoder().uncached(corpus.numbers, limit)
    assert rows(cached(corpus.stream(), Encoder(), path, limit=limit, num_workers=0)) == expected
    for process in processes:
        process.join()
        assert process.exitcode == 0
        assert results.get() == expected
    assert sorted(rows(fc.open(path))) == sorted(expected)


def change(corpus, draw):
    name = draw.choice(list(corpus.shards))
    numbers, at = list(corpus.shards[name]), draw.randrange(len(corpus.shards[name]) + 1)
    match draw.choice(["edit", "insert", "remove", "append", "shuffle", "touch", "add", "drop", "reorder"]):
        case "edit":
            numbers[at : at + 1] = corpus.fresh(1)
        case "insert":
            numbers[at:at] = corpus.fresh(2)
        case "remove":
            del numbers[at : at + 3]
        case "append":
            numbers += corpus.fresh(3)
        case "shuffle":
            draw.shuffle(numbers)
        case "add":
            corpus.add(draw.randrange(12))
        case "drop" if len(corpus.shards) > 3:
            del corpus.shards[name]
            return
        case "reorder":
            del corpus.shards[name]
    corpus.write(name, numbers)


@pytest.mark.full
@pytest.mark.parametrize("seed", [0, 3])
def test_any_history_of_edits_kills_and_limits_gives_what_no_cache_would(tmp_path, path, seed, caplog):
    caplog.set_level(logging.ERROR)
    draw, corpus, several = random.Random(seed), Corpus(tmp_path, (12, 9, 14)), bool(seed % 2)
    cached(corpus.stream(), Encoder(several), path, limit=5)
    held = set()
    for _ in range(8):
        for _ in range(draw.randrange(3)):
            change(corpus, draw)
        limit = draw.choice([None, None, draw.randrange(1, 40), ("T", draw.randrange(1, 90))])
        held &= set(corpus.numbers)
        if draw.random() < 0.4:
            fatal = draw.choice([number for number in corpus.numbers if number not in held] or [None])
            try:
                cached(corpus.stream(), Encoder(several, fatal), path, limit=limit, recheck=0)
            except KeyboardInterrupt:
                with pytest.raises(fc.IncompleteError):
                    fc.open(path)
                change(corpus, draw)
        snapshot = cached(corpus.stream(), encode := Encoder(several), path, limit=limit, recheck=0)
        assert rows(snapshot) == encode.uncached(corpus.numbers, limit)
        assert held.isdisjoint(encode.seen)
        # Under a limit, a shard is read only as far as it is stored, so a row that moves past there is lost.
        held = {number for number in corpus.numbers if encode.rows(number)} if limit is None else set()
