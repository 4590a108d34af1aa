"""`fc.cached` returns its dataset's items as they are now, in their order and no others, or it raises."""

import contextlib
import logging
import os
import random
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import featcache as fc
from featcache.torch import Examples
from featcache.writers.cached import item_stamps


class Killed(BaseException):
    pass


class Encoder:
    """Each kind of item holds a number and a label. It remembers the numbers that it has encoded."""

    def __init__(self, most_calls=None, skipped=()):
        self.seen, self.calls_left, self.skipped = [], most_calls, skipped

    def __call__(self, items):
        if self.calls_left == 0:
            raise Killed
        self.calls_left = self.calls_left and self.calls_left - 1
        pairs = [(item["n"], item["label"]) if isinstance(item, dict) else item for item in items]
        numbers = [int(Path(n).read_text() if isinstance(n, str | Path) else n) for n, _ in pairs]
        if set(numbers) & set(self.skipped):
            raise fc.Skip("unwanted")
        self.seen += numbers
        return {"x": np.float32(numbers)[:, None] * [1, -1], "labels": [int(label) for _, label in pairs]}


class Opaque:
    """A dataset that can only be read whole. It counts its reads."""

    def __init__(self, pairs, seconds=0):
        self.pairs, self.seconds, self.reads = list(pairs), seconds, Counter()

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        self.reads[index] += 1
        time.sleep(self.seconds)
        if isinstance(self.pairs[index], Exception):
            raise self.pairs[index]
        return self.pairs[index]


class Folder:
    """As torchvision's folders are."""

    def __init__(self, samples, transform=None):
        self.samples, self.transform, self.opened = samples, transform, []
        self.loader = lambda path: self.opened.append(path) or int(Path(path).read_text())

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, target = self.samples[index]
        return self.transform(self.loader(path)) if self.transform else self.loader(path), target


def files_of(folder, pairs):
    """One file for each place, which is written only if its number has changed."""
    folder.mkdir(exist_ok=True)
    for place, (n, _) in enumerate(pairs):
        if not (file := folder / f"{place}.txt").exists() or file.read_text() != str(n):
            file.write_text(str(n))
    return [(str(folder / f"{place}.txt"), label) for place, (_, label) in enumerate(pairs)]


def tensors(pairs):
    return TensorDataset(*map(torch.tensor, zip(*pairs, strict=True)))


def table(pairs):
    return datasets.Dataset.from_list([{"n": n, "label": label} for n, label in pairs])


KINDS = {
    "list": lambda pairs, _: [{"n": n, "label": label} for n, label in pairs],
    "tensors": lambda pairs, _: tensors(pairs),
    "table": lambda pairs, _: table(pairs[::-1]).select(range(len(pairs))[::-1]),
    "wrapped": lambda pairs, _: ConcatDataset(
        [tensors(pairs[:3]), Subset(tensors(pairs), range(3, len(pairs)))]
    ),
    "folder": lambda pairs, folder: Folder(files_of(folder, pairs)),
    "opaque": lambda pairs, _: Opaque(pairs),
}
PAIRS = [(n, n % 3) for n in range(20)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache"


def call(dataset, path, encoder=None, **options):
    """The pairs that the result holds, in its order, and the numbers that were encoded."""
    encoder = encoder or Encoder()
    snapshot = fc.cached(dataset, encoder, path, **{"collate_fn": list, "recheck": 0} | options)
    return held(snapshot), encoder.seen


def held(snapshot):
    return [(int(example["x"][0]), example["labels"]) for example in snapshot.plan()]


def stored_files(path):
    return {
        file: file.stat().st_size for file in path.rglob("*") if file.is_file() and "work" not in file.parts
    }


def changed(rng, pairs, fresh):
    pairs, at = list(pairs), rng.randrange(len(pairs))
    match rng.choice(["edit", "insert", "remove", "reorder", "relabel", "repeat", "nothing"]):
        case "edit":
            pairs[at] = (next(fresh), pairs[at][1])
        case "insert":
            pairs[at:at] = [(next(fresh), 0) for _ in range(rng.randint(1, 9))]
        case "remove" if len(pairs) > 8:
            del pairs[at : at + 2]
        case "reorder":
            rng.shuffle(pairs)
        case "relabel":
            pairs[at] = (pairs[at][0], pairs[at][1] + 3)
        case "repeat":
            pairs.append(pairs[at])
    return pairs


@pytest.mark.parametrize(
    ("kind", "seed"),
    [pytest.param(kind, seed, marks=[pytest.mark.full] * (seed > 0)) for kind in KINDS for seed in (0, 1)],
)
def test_after_any_changes_and_kills_the_result_is_that_of_a_run_without_a_cache(tmp_path, kind, seed):
    rng, fresh, pairs = random.Random(f"{kind}{seed}"), iter(range(100, 10_000)), PAIRS
    options = {"batch_size": 2, "commit_seconds": 0}
    call(KINDS[kind](pairs, tmp_path / "files"), tmp_path / "cache")
    for _ in range(20 if seed else 5):
        before, pairs = pairs, changed(rng, changed(rng, pairs, fresh), fresh)
        dataset, first = KINDS[kind](pairs, tmp_path / "files"), Encoder(rng.choice([None, 0, 1]))
        try:
            found, seen = call(dataset, tmp_path / "cache", first, **options)
        except Killed:
            found, seen = call(dataset, tmp_path / "cache", **options)
            seen = first.seen + seen
        assert found == pairs
        new = Counter(pairs) - Counter(before)
        assert not Counter(seen) - Counter(n for n, _ in new.elements())
    assert fc.Cache(tmp_path / "cache").verify(deep=True).ok


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.full)])
def test_views_and_a_child_of_them_follow_any_changes_and_kills(tmp_path, seed):
    class Augmented(Opaque):
        def __getitem__(self, index):
            return self.pairs[index][0], self.pairs[index][1] + random.randrange(1000)

    def caches(folder, pairs, most_calls=None):
        options = {"collate_fn": list, "recheck": 0, "batch_size": 4, "commit_seconds": 0}
        counted = Encoder(most_calls)
        keys = {"n": [n for n, _ in pairs]}
        views = fc.cached(Augmented(pairs), counted, folder / "views", key=keys, views=2, **options)
        add = lambda rows: {"y": counted([(row["n"], row["labels"] + 1) for row in rows])["labels"]}  # noqa: E731
        plan = views.join(fc.cached(views, add, folder / "child", **options))
        return [(row["n"], row["view"], row["labels"], row["y"]) for row in plan]

    rng, fresh, pairs = random.Random(seed), iter(range(100, 10_000)), PAIRS[:10]
    for step in range(10 if seed else 3):
        pairs = list(dict(changed(rng, pairs, fresh)).items())
        with contextlib.suppress(Killed):
            caches(tmp_path, pairs, rng.randint(1, 9))
        assert caches(tmp_path, pairs) == caches(tmp_path / str(step), pairs)


@pytest.mark.parametrize("options", [{}, {"key": lambda item: item[0], "budget": None}, {"num_workers": 2}])
def test_a_first_call_reads_each_item_once_and_a_later_one_once_more(path, options, forking):
    dataset = Opaque([(n, 0) for n in range(200)])
    assert call(dataset, path, **options)[0] == dataset.pairs
    assert sum(dataset.reads.values()) <= 200 * (1 + ("key" in options)) + 48
    dataset.reads.clear()
    assert call(dataset, path, **options) == (dataset.pairs, []) and max(dataset.reads.values(), default=1) == 1


def test_after_a_kill_the_missing_items_go_first_and_an_edit_meanwhile_is_still_seen(path):
    dataset, options = Opaque([(n, 0) for n in range(400)]), {"batch_size": 50, "commit_seconds": 0}
    with pytest.raises(Killed):
        call(dataset, path, Encoder(8), **options)
    stored = fc.Cache(path).status().done
    dataset.pairs[1] = (999, 0)
    assert 200 <= stored < 400 and call(dataset, path, **options) == (dataset.pairs, [*range(stored, 400), 999])


def test_processes_that_call_together_share_the_comparison(path, monkeypatch):
    monkeypatch.setattr(item_stamps, "SHARED_SECONDS", 0.05)
    pairs = [(n, 0) for n in range(300)]
    call(pairs, path)
    pairs[7] = (999, 0)
    copies, together = [Opaque(pairs, seconds=0.005) for _ in range(3)], threading.Barrier(3)

    def run(dataset):
        together.wait(60)
        return call(dataset, path)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, copies))
    assert [found for found, _ in results] == [pairs] * 3 and {n for _, seen in results for n in seen} == {999}
    assert sum(len(dataset.reads) for dataset in copies) < 2.5 * 300


def test_a_long_read_says_at_its_start_how_to_avoid_it(path, monkeypatch, caplog):
    monkeypatch.setattr(item_stamps, "LONG_SECONDS", 0.01)
    call(PAIRS, path)
    with caplog.at_level(logging.INFO, "featcache"):
        call(Opaque(PAIRS, seconds=0.002), path)
    assert "stamp=" in caplog.messages[0]


def test_another_dataset_is_refused_with_its_count_and_changes_nothing(path):
    call(PAIRS, path)
    before = stored_files(path)
    with pytest.raises(fc.IdentityError, match=r"15 of the 15 items .* own path.*force="):
        call([(n, 0) for n in range(50, 65)], path)
    assert stored_files(path) == before
    assert call([(n, 0) for n in range(50, 65)], path, force="new")[0] == [(n, 0) for n in range(50, 65)]


def test_many_new_items_in_front_are_no_other_dataset(path):
    call(PAIRS, path)
    longer = [(n, 0) for n in range(50, 90)] + PAIRS
    assert call(longer, path) == (longer, list(range(50, 90)))


def test_moved_rows_are_rechecked_too(path):
    call(PAIRS, path)
    with pytest.raises(fc.IdentityError, match="stale"):
        call(PAIRS[::-1], path, lambda items: Encoder()([(n + 50, label) for n, label in items]), recheck=4)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_random_dataset_is_refused_by_the_first_call(path, workers, forking):
    class Noisy(Opaque):
        def __getitem__(self, index):
            return index + random.random(), 0

    with pytest.raises(fc.IdentityError, match="random.*stamp=False"):
        call(Noisy(PAIRS), path, num_workers=workers)
    assert not path.exists() and len(call(Noisy(PAIRS), path, stamp=False)[0]) == 20


def test_an_item_that_cannot_be_hashed_names_stamp(path):
    items = [{"n": n, "label": 0, "lock": threading.Lock()} for n in range(9)]
    with pytest.raises(fc.SchemaError, match="holds a lock.*stamp="):
        call(items, path, on_error="skip")
    assert len(call(items, path, stamp="n")[0]) == 9


# Files


@pytest.mark.parametrize(
    "make",
    [
        Folder,
        lambda samples: Subset(ConcatDataset([Folder(samples)]), range(20)),
        lambda samples: samples,
        lambda samples: [(Path(name), label) for name, label in samples],
        table,
        Opaque,
    ],
)
def test_an_edited_file_is_encoded_again_and_a_touched_one_is_not(tmp_path, path, make):
    samples = files_of(tmp_path / "files", PAIRS)
    call(make(samples), path)
    status = os.stat(samples[5][0])
    Path(samples[5][0]).write_text("7")
    os.utime(samples[5][0], ns=(status.st_atime_ns, status.st_mtime_ns))
    os.utime(samples[6][0], (1, 1))
    assert call(make(samples), path) == ([*PAIRS[:5], (7, 2), *PAIRS[6:]], [7])


def test_a_folder_is_decoded_only_where_its_files_or_its_transform_have_changed(tmp_path, path):
    samples = files_of(tmp_path / "files", PAIRS)

    def opened(limit):
        dataset = Folder(samples, lambda n: min(n, limit))
        assert call(dataset, path)[0] == [(min(n, limit), label) for n, label in PAIRS]
        # The first item is always read, to see whether the loader opens other files.
        return set(dataset.opened) - {samples[0][0]}

    opened(50)
    os.utime(samples[6][0], (1, 1))
    assert [opened(50), opened(50), len(opened(18)), opened(18)] == [{samples[6][0]}, set(), 19, set()]
    shutil.rmtree(path / "notes")
    assert len(opened(18)) == 19


def test_an_edit_of_a_second_file_that_the_loader_opens_is_seen(tmp_path, path):
    dataset = Folder(files_of(tmp_path / "files", [(0, label) for _, label in PAIRS]))
    files_of(tmp_path / "beside", PAIRS)
    dataset.loader = lambda name: int((tmp_path / "beside" / Path(name).name).read_text())
    call(dataset, path)
    edited = [*PAIRS[:5], (70, PAIRS[5][1]), *PAIRS[6:]]
    files_of(tmp_path / "beside", edited)
    assert call(dataset, path) == (edited, [70])


def test_items_that_move_up_after_a_removal_are_in_the_folder_once(path):
    call(tensors(PAIRS), path)
    left = [*PAIRS[:3], *PAIRS[5:]]
    assert call(tensors(left), path) == (left, [])
    assert sorted(row["x"][0] for row in fc.open(path).plan()) == [n for n, _ in left]
    assert call(tensors(left[:4]), path) == (left[:4], [])
    assert call(tensors(PAIRS), path) == (PAIRS, [n for n, _ in PAIRS[3:5]])


def test_a_change_that_no_mark_shows_is_seen_in_the_rechecked_items(tmp_path, path):
    def shifted(n):
        with pa.OSFile(str(tmp_path / "offset")) as opened_from_c:
            return n + int(opened_from_c.read())

    dataset = Folder(files_of(tmp_path / "files", PAIRS), shifted)
    (tmp_path / "offset").write_text("0")
    call(dataset, path)
    (tmp_path / "offset").write_text("100")
    with pytest.raises(fc.IdentityError, match="20 of the 20 items"):
        call(dataset, path, recheck=1)


@pytest.mark.parametrize("base", [Folder, TensorDataset])
def test_a_subclass_that_reads_in_its_own_way_gets_no_short_cut(tmp_path, path, base):
    labels = tmp_path / "labels"

    class Relabelled(base):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], int(labels.read_text()[index])

    dataset = Relabelled(files_of(tmp_path / "files", PAIRS) if base is Folder else torch.arange(20))
    labels.write_text("0" * 20)
    call(dataset, path)
    labels.write_text("0" * 19 + "1")
    assert call(dataset, path)[1] == [19]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ["a", "b.safetensors", "frames/c"],
        lambda: np.array(["a", "b.safetensors", "frames/c"], "S"),
        lambda: datasets.Dataset.from_dict({"name": [b"a", b"b.safetensors", b"frames/c"]}),
        lambda: datasets.Dataset.from_dict({"n": [0, 1, 2]}).with_transform(
            lambda batch: {
                "text": [Path(["a", "b.safetensors", "frames/c/0"][n]).read_text() for n in batch["n"]]
            }
        ),
    ],
)
def test_a_file_counts_however_the_item_names_or_opens_it(tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "frames/c").mkdir(parents=True)
    names, seen = ["a", "b.safetensors", "frames/c/0"], []

    def encode(items):
        seen.extend(items)
        return {"y": [0] * len(items)}

    for text in ("old", "edited"):
        for name in names:
            Path(name).write_text(f"{text} {name}")
        seen.clear()
        fc.cached(make(), encode, "cache", collate_fn=list, recheck=0)
    assert len(seen) == 3


def test_labels_that_a_folder_keeps_beside_its_samples_count(tmp_path, path):
    class Own:
        def __init__(self, samples):
            self.samples, self.targets, self.loader = samples, [0] * 20, os.path.getsize

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return self.loader(self.samples[index][0]), self.targets[index]

    call(dataset := Own(files_of(tmp_path / "files", PAIRS)), path)
    dataset.targets[5] = 9
    assert call(dataset, path)[0][5] == (1, 9)


@pytest.mark.parametrize("options", [{}, {"stamp": "image"}])
def test_the_file_behind_an_image_column_counts(tmp_path, path, options):
    names = [str(tmp_path / f"{n}.png") for n in range(9)]
    for n, name in enumerate(names):
        Image.new("L", (2, 2), n).save(name)
    images = datasets.Dataset.from_dict({"image": names}).cast_column("image", datasets.Image())

    def greys():
        encode = lambda items: {"grey": [item["image"].getpixel((0, 0)) for item in items]}  # noqa: E731
        return [row["grey"] for row in fc.cached(images, encode, path, collate_fn=list, **options).plan()]

    greys()
    Image.new("L", (2, 2), 99).save(names[7])
    assert greys() == [0, 1, 2, 3, 4, 5, 6, 99, 8]


# stamp=


def test_given_stamps_spare_reading_and_a_path_among_them_stands_for_its_file(tmp_path, path):
    dataset = Opaque(PAIRS)
    stamp = {"file": [Path(name) for name, _ in files_of(tmp_path / "files", PAIRS)], "revision": np.zeros(20)}
    call(dataset, path, stamp=stamp)
    dataset.reads.clear()
    stamp["file"][3].write_text("other")
    stamp["file"][4] = Path(shutil.copy(stamp["file"][4], tmp_path / "moved"))
    stamp["revision"][9] = 1
    assert call(dataset, path, stamp=stamp)[1] == [3, 9] and set(dataset.reads) == {3, 9}
    with pytest.raises(fc.IdentityError, match="stamped by given values.*stamp=False"):
        call(dataset, path)
    with pytest.raises(fc.SchemaError, match="Give a list of 20 values"):
        call(dataset, path, stamp={"revision": [1]})


def test_a_call_that_forgets_the_stamp_goes_on_with_the_same_fields(path):
    items = [{"n": n, "label": 0, "noise": 7} for n in range(20)]
    call(items, path, stamp="n")
    items = [item | {"noise": 1} for item in items]
    items[4]["n"] = 44
    assert call(items, path)[1] == [44]


@pytest.mark.parametrize(("first", "second"), [(None, {"revision": [0] * 20}), ("n", True), (False, None)])
def test_another_way_to_stamp_encodes_nothing_again(path, first, second):
    call(KINDS["list"](PAIRS, None), path, stamp=first)
    assert call(KINDS["list"](PAIRS, None), path, stamp=second) == (PAIRS, [])
    stamp = second if second in (None, True) else {"revision": [1] + [0] * 19}
    assert call(KINDS["list"]([(50, 0), *PAIRS[1:]], None), path, stamp=stamp)[1] == [50]


@pytest.mark.parametrize(
    ("kind", "stamp"),
    [("list", "n"), ("table", "n"), ("opaque", lambda item: item[0]), ("tensors", {"revision": [0] * 20})],
)
def test_a_copied_label_follows_its_item_whatever_the_stamp_names(path, kind, stamp):
    call(KINDS[kind](PAIRS, None), path, stamp=stamp)
    edited = [*PAIRS[:7], (7, 9), *PAIRS[8:]]
    assert call(KINDS[kind](edited, None), path, stamp=stamp) == (edited, [])
    edited = [(n, label + 1) for n, label in edited]
    assert call(KINDS[kind](edited, None), path, stamp=stamp, recheck=4)[0] == edited


def test_a_prediction_that_has_equalled_the_label_so_far_does_not_follow_it(path):
    def predictions():
        encode = lambda rows: {"guess": [row["n"] % 3 for row in rows]}  # noqa: E731
        return [row["guess"] for row in fc.cached(items, encode, path, collate_fn=list, stamp="n").plan()]

    items = KINDS["list"](PAIRS, None)
    before = predictions()
    items[7]["label"] = 9
    assert predictions() == before


def test_rows_from_a_writer_take_on_stamps_and_corrected_labels(path, caplog):
    columns = {"index": int, "x": fc.Tensor("float64", [2]), "labels": int}
    cache = fc.Cache(path, key="index", columns=columns)
    with cache.writer() as writer:
        writer.add_batch({"index": list(range(20))} | Encoder()(PAIRS))
    cache.merge()
    edited = [*PAIRS[:7], (7, 9), *PAIRS[8:]]
    with caplog.at_level(logging.INFO, "featcache"):
        found, seen = call(Opaque(edited), path, recheck=2)
    assert found == edited and len(seen) <= 4 and caplog.text.count("20 rows had no stamp") == 1
    edited[0] = (50, 0)
    assert call(Opaque(edited), path) == (edited, [50])


# Skips


def test_a_skip_lasts_until_its_item_changes(path):
    dataset, options = Opaque(PAIRS), {"on_error": "skip", "batch_size": 1}
    dataset.pairs[3] = OSError("truncated")
    assert len(call(dataset, path, Encoder(skipped=[5]), **options)[0]) == 18
    assert call(dataset, path, Encoder(0), batch_size=1)[1] == []
    dataset.pairs[3], dataset.pairs[5] = (33, 0), (55, 0)
    assert call(dataset, path, **options) == (dataset.pairs, [33, 55])


def test_an_item_that_can_no_longer_be_read_does_not_keep_its_row(path):
    call(dataset := Opaque(PAIRS), path)
    dataset.pairs[3] = OSError("truncated")
    with pytest.raises(OSError, match="item 3 of the dataset"):
        call(dataset, path)
    with pytest.raises(fc.CacheError, match="keys failed"):
        call(Opaque([OSError("no mount")] * 20), path, on_error="skip")
    assert len(fc.open(path)) == 20
    assert call(dataset, path, on_error="skip")[0] == [*PAIRS[:3], *PAIRS[4:]]


# The result


def split(name, pairs):
    return {"dataset": pairs, "key": {"id": [f"{name}{place}" for place in range(len(pairs))]}}


def test_two_splits_in_one_folder_stay_apart(tmp_path, path):
    def cached(name, pairs, **options):
        return fc.cached(
            encode=Encoder(skipped=[52]), path=path, collate_fn=list, **split(name, pairs), **options
        )

    others = [(n, 0) for n in range(50, 60)]
    fingerprint = cached("t", PAIRS).plan().fingerprint
    assert fingerprint == fc.open(path).plan().fingerprint
    valid, train = cached("v", others), cached("t", PAIRS)
    assert (held(train), len(valid), len(fc.open(path))) == (PAIRS, 9, 29)
    assert (len(train.skipped), len(valid.skipped), "v0" in train, len(train.keys())) == (0, 1, False, 20)
    assert train.plan().fingerprint == fingerprint and train.head(11)["id"][-1] == "t10"
    assert fc.query("SELECT count(*) AS n FROM t", tables={"t": train})["n"].to_pylist() == [20]
    assert [example["id"] for example in train.plan(where="labels = 0")] == [f"t{n}" for n in range(0, 20, 3)]
    assert len(train.files) == len(valid.files) == 1
    train.plan().save(tmp_path / "plan")
    assert [example["id"] for example in fc.Plan.load(tmp_path / "plan")] == [f"t{n}" for n in range(20)]
    assert len(train.copy(tmp_path / "copy")) == 20 and not len(fc.open(tmp_path / "copy").skipped)
    with pytest.raises(fc.CacheError, match="also hold others.*prune=True"):
        _ = cached("t", PAIRS[:5]).files
    assert len(cached("t", PAIRS[:5], prune=True).files) == 1 and len(fc.open(path)) == 5


def test_force_takes_over_no_row_of_another_key(path):
    call(path=path, **split("t", PAIRS))
    shifted = lambda items: Encoder()([(n + 50, label) for n, label in items])  # noqa: E731
    snapshot = fc.cached(encode=shifted, path=path, collate_fn=list, force="new", **split("v", PAIRS))
    assert held(snapshot) == [(n + 50, label) for n, label in PAIRS]


def test_an_unfinished_build_of_other_keys_is_no_obstacle(tmp_path, path):
    call(path=path, **split("t", PAIRS[:10]))
    with pytest.raises(Killed):
        call(path=path, encoder=Encoder(0), **split("v", [(50, 0)]))
    fc.cached(encode=Encoder(), path=path, collate_fn=list, **split("t", PAIRS[:10])).plan().save(
        tmp_path / "plan"
    )
    assert call(path=path, **split("t", PAIRS)) == (PAIRS, list(range(10, 20)))


def test_example_i_is_item_i_whatever_order_the_build_took(path):
    items = [{"n": n, "label": 1 + n * 7 % 5} for n in range(30)]
    snapshot = fc.cached(items, Encoder(), path, collate_fn=list, budget=("label", 12))
    for examples in (Examples(snapshot), Examples(fc.open(path))):
        assert [int(example["x"][0]) for example in examples] == list(range(30))


def test_an_edit_costs_its_group_and_a_dataset_may_not_lack_a_part_of_one(path):
    items = [{"n": n, "label": n // 5} for n in range(20)]
    call(items, path, keep_together="label")
    items[6]["n"] = 66
    assert call(items, path, keep_together="label")[1] == [5, 66, 7, 8, 9]
    with pytest.raises(fc.SchemaError, match="without the rest of the same 'label'"):
        call(items[:18], path, keep_together="label")
    assert call(items[:18], path, keep_together="label", prune=True)[1] == [15, 16, 17]


def test_an_encoder_that_carries_state_gets_whole_groups_and_follows_their_order(path):
    items, sums = [{"id": n, "episode": n // 5} for n in range(20)], {}

    def encode(chunks):
        found = []
        for chunk in chunks:
            sums[chunk["episode"]] = chunk["id"] + (sums[chunk["episode"]] if chunk["id"] % 5 else 0)
            found.append(sums[chunk["episode"]])
        return {"sum": found}

    for _ in range(3):
        snapshot = fc.cached(items, encode, path, collate_fn=list, key="id", keep_together="episode")
        assert [row["sum"] for row in snapshot.plan()] == encode(items)["sum"]
        items[11], items[12] = items[12], items[11]


def test_a_cache_that_cannot_be_written_to_is_returned_if_nothing_has_changed(path, monkeypatch):
    call(PAIRS, path, stamp=False)

    def refuse(*_, **__):
        raise fc.StorageError("read-only")

    for name in ("put", "create", "upload", "delete"):
        monkeypatch.setattr(f"featcache.format.storage.local.LocalStore.{name}", refuse)
    assert call(PAIRS, path) == (PAIRS, [])
