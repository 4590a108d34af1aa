import io
import json
import tarfile

import numpy as np
import pytest

import featcache as fc
from featcache.torch import Examples


def column(snapshot, name):
    return [np.asarray(row[name]).tolist() for row in Examples(snapshot)]


def write(file, numbers):
    file.write_text("".join(json.dumps({"n": number}) + "\n" for number in numbers))
    return str(file)


@pytest.mark.full
def test_a_hugging_face_stream_is_split_by_file_only_where_that_keeps_its_items(tmp_path):
    import datasets

    files, read = [write(tmp_path / f"{at}.jsonl", range(7 * at, 7 * at + 7)) for at in range(3)], []

    def doubled(batch):
        read.extend(batch["n"])
        return {"m": [2 * number for number in batch["n"]]}

    def stream(files):
        return datasets.load_dataset(
            "json", data_files=files, streaming=True, split="train", cache_dir=tmp_path / "hf"
        )

    snapshot = fc.cached(stream(files[:2]).map(doubled, batched=True), None, tmp_path / "split")
    assert column(snapshot, "shard") == [files[0]] * 7 + [files[1]] * 7
    read.clear()
    snapshot = fc.cached(stream(files).map(doubled, batched=True), None, tmp_path / "split", recheck=0)
    assert column(snapshot, "m") == [*range(0, 42, 2)]
    assert 7 not in read
    with pytest.raises(fc.IdentityError, match="another stream"):
        fc.cached(stream(files).map(lambda row: {"m": -row["n"]}), None, tmp_path / "split", recheck=0)

    others = [
        stream(files).take(10),
        stream(files).shuffle(seed=1, buffer_size=5),
        stream(files).map(lambda _, at: {"n": at}, with_indices=True),
        stream(files).map(lambda batch: {"n": [sum(batch["n"])]}, batched=True, batch_size=5),
        datasets.Dataset.from_dict({"n": range(9)}).to_iterable_dataset(3).filter(lambda row: row["n"] % 2),
    ]
    for at, other in enumerate(others):
        assert column(fc.cached(other, None, tmp_path / str(at)), "n") == [row["n"] for row in other]


def test_a_webdataset_is_split_by_tar_and_an_edit_costs_one_item(tmp_path, forking):
    webdataset, seen = pytest.importorskip("webdataset"), []

    def tar(number, texts):
        with tarfile.open(tmp_path / f"{number}.tar", "w") as archive:
            for at, text in enumerate(texts):
                (member := tarfile.TarInfo(f"{at}.txt")).size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))

    def encode(batch):
        seen.extend(batch["txt"])
        return {"text": batch["txt"]}

    def texts():
        seen.clear()
        stream = webdataset.WebDataset(f"{tmp_path}/{{0..2}}.tar", shardshuffle=False).decode()
        return "".join(column(fc.cached(stream, encode, tmp_path / "cache", recheck=0, num_workers=2), "text"))

    for number, letters in enumerate(["abc", "", "defghijk"]):
        tar(number, letters)
    assert texts() == "abcdefghijk"
    # A shard that is read again and found unchanged gets a new seal.
    seals = set((tmp_path / "cache" / "seals").iterdir())
    assert texts() == "abcdefghijk"
    assert set((tmp_path / "cache" / "seals").iterdir()) == seals
    tar(2, "deXghijk")
    assert (texts(), seen) == ("abcdeXghijk", ["X"])
