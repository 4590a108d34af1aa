"""The ways in which people have kept features before: dicts, HDF5 files and raw arrays."""

import os
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from test_import import column, here, npz, same, small_batches, write  # noqa: F401

import featcache as fc

FEATURES = {
    "spk1/a.wav": np.ones((2, 4), "f2"),
    "spk1/b.wav": np.zeros((3, 4), "f2"),
    "spk2/c": np.ones((1, 4), "f2"),
}


def hdf5(path="in/a.h5", **datasets):
    with pytest.importorskip("h5py").File(path, "a") as file:
        file.update(datasets)
    return path


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "pt", "old.pt", "h5"])
def test_a_dict_gives_a_row_for_each_entry(suffix, caplog, small_batches):  # noqa: F811
    path = f"in/a.{suffix}"
    if suffix == "npz":
        write(path, npz(**FEATURES))
    elif suffix == "safetensors":
        pytest.importorskip("safetensors.numpy").save_file(FEATURES, path, {"model": "m"})
    elif suffix == "h5":
        hdf5(**FEATURES)
    else:
        torch = pytest.importorskip("torch")
        saved = {key: torch.from_numpy(value) for key, value in FEATURES.items()}
        torch.save(saved, path, _use_new_zipfile_serialization=suffix == "pt")
    snapshot = fc.convert(path, "out", format="dict")
    assert len(snapshot) == 3 and not caplog.text
    for key, value in FEATURES.items():
        same(snapshot.get(key)["value"], value)
    with pytest.raises(fc.SchemaError, match='format="dict"'):
        fc.convert(path, "unsaid")


def test_a_dict_of_dicts_gives_columns_and_may_have_whole_numbers_for_keys():
    torch = pytest.importorskip("torch")
    torch.save({n: {"x": torch.full((2,), n), "label": "ab"[n % 2]} for n in (7, 2)}, "in/a.pt")
    row = fc.convert("in", "out", format="dict").get(7)
    assert (row["x"].tolist(), row["label"]) == ([7, 7], "b")
    torch.save(torch.ones(2), "in/b.pt")
    with pytest.raises(fc.SchemaError, match="b.pt does not hold a dict"):
        fc.convert("in", "other", format="dict")


def test_hdf5_gives_a_row_for_each_dataset_at_the_top(caplog):
    snapshot = fc.convert(hdf5(a=np.ones((2, 3), ">f4"), b=np.zeros((0, 3), "f4")), "out")
    same(snapshot.get("a")["value"], np.ones((2, 3), "f4"))
    assert column(snapshot, "value_len") == [2, 0] and not caplog.text


def test_hdf5_gives_a_row_for_each_group_with_its_attributes(caplog):
    with pytest.importorskip("h5py").File("in/a.hdf5", "w") as file:
        file.attrs["model"] = "vit"
        for n, key in enumerate(["db/1.jpg", "2.jpg"]):
            group = file.create_group(key)
            group.create_dataset("x", data=np.full((n + 1, 2), n, "f2"), compression="gzip")
            group.update({"text": "é", "obs/n": n})
            group.attrs.update({"score": 0.5, "tags": ["a", "b"], "fixed": np.bytes_(b"z")})
    snapshot = fc.convert("in", "out")
    row = snapshot.get("2.jpg")
    same(row.pop("x"), np.ones((2, 2), "f2"))
    assert row.items() >= {"text": "é", "obs.n": 1, "score": 0.5, "fixed": "z"}.items() and row["tags"] == [
        "a",
        "b",
    ]
    assert snapshot.get("db/1.jpg")["obs.n"] == 0 and snapshot.metadata["hdf5"] == {"model": "vit"}
    assert not caplog.text


def test_hdf5_datasets_may_be_columns(small_batches):  # noqa: F811
    h5py = pytest.importorskip("h5py")
    x, tokens = np.arange(40, dtype="f4").reshape(5, 8), np.empty(5, h5py.vlen_dtype("i2"))
    tokens[:] = [np.arange(n, dtype="i2") for n in range(5)]
    path = hdf5(x=x, y=np.arange(5), id=np.array(list("abcde"), "S1"), tokens=tokens)
    with pytest.raises(fc.SchemaError, match='format="columns"'):
        fc.convert(path, "out")
    row = fc.convert(path, "out", format="columns", key="id").get("d")
    same(row["x"], x[3]), same(row["tokens"], tokens[3])
    assert row["y"] == 3
    with pytest.raises(fc.SchemaError, match="do not share a first axis"):
        fc.convert(hdf5(z=np.ones(4)), "other", format="columns")


def test_hdf5_that_reaches_outside_or_is_cut_short_is_refused():
    h5py = pytest.importorskip("h5py")
    with pytest.raises(fc.SchemaError, match="'b' in .* lies in another file"):
        fc.convert(hdf5(b=h5py.ExternalLink("other.h5", "/x")), "out")
    os.truncate(hdf5("in/b.h5", a=np.ones(9000)), 9000)
    with pytest.raises(fc.CorruptError, match="b.h5 cannot be read"):
        fc.convert("in/b.h5", "out")
    assert not os.path.exists("out")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.uint16])
def test_a_raw_array_is_cut_by_its_shape(dtype, small_batches):  # noqa: F811
    array = np.arange(120).reshape(10, 3, 4).astype(dtype)
    path = write("in/a.bin", array.tobytes())
    for rows in 10, -1:
        same(fc.convert(path, f"out{rows}", dtype=dtype, shape=(rows, 3, 4)).take(range(10))["value"], array)
    for options in {"shape": (9, 3, 4)}, {"shape": (-1, 7, 4)}, {"shape": (12,)}, {}:
        with pytest.raises(fc.SchemaError, match="shape=.-1, 1024."):
            fc.convert(path, "wrong", dtype=dtype, **options)


def test_a_stream_of_tokens_keeps_its_last_short_row(caplog):
    path = write("in/train.bin", np.arange(10, dtype="u2").tobytes())
    for source in path, "in":
        with pytest.raises(fc.CacheError, match='dtype="uint16"'):
            fc.convert(source, "out")
    snapshot = fc.convert(path, "out", dtype="uint16", shape=[-1, 4])
    assert [snapshot.get(n)["value"].tolist() for n in range(3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert "only 2 of 4" in caplog.text
    with pytest.raises(fc.IdentityError, match="options"):
        fc.convert(path, "out", dtype="int16", shape=[-1, 4])


@pytest.mark.parametrize(
    ("format", "files"),
    [
        ("Kaldi", ["feats.ark", "feats.scp"]),
        ("TFRecord", ["a.tfrecord-00000-of-00001"]),
        ("MDS", ["index.json", "shard.00000.mds.zstd"]),
        ("LitData", ["chunk-0-0.bin", "index.json"]),
        ("Zarr", ["x/.zarray", "x/0.0", ".zgroup"]),
        ("Zarr", ["zarr.json", "c/0/0"]),
    ],
)
def test_a_format_with_a_reader_of_its_own_is_named(format, files):
    paths = [write(f"in/{name}", "{}") for name in files]
    for source in "in", paths:
        with pytest.raises(fc.CacheError, match=f"{format} format.*fc.cached"):
            fc.convert(source, "out")


def test_sound_files_that_cannot_be_read_are_not_called_damaged():
    torch = pytest.importorskip("torch")
    write("in/plain.pt", pickle.dumps({"x": 1}, protocol=2))
    torch.save({"x": np.ones(2)}, "in/numpy.pt")
    with zipfile.ZipFile("in/mixed.npz", "w") as archive:
        archive.writestr("about.json", "{}")
    hdf5("in/latin.h5", name=np.bytes_(b"caf\xe9"))
    for name in os.listdir("in"):
        with pytest.raises(fc.SchemaError, match=name):
            fc.convert(f"in/{name}", "out")


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "pt"])
def test_parallel_arrays_give_a_row_for_each_index(suffix, small_batches):  # noqa: F811
    arrays = {"id": np.arange(9) * 2, "x": np.arange(72, dtype="f4").reshape(9, 2, 4), "rate": np.array(50)}
    if suffix == "npz":
        write("in/a.npz", npz(**arrays, other=np.ones(2), turned=np.asfortranarray(arrays["x"])))
    elif suffix == "safetensors":
        pytest.importorskip("safetensors.numpy").save_file(arrays | {"other": np.ones(2)}, "in/a.safetensors")
    else:
        torch = pytest.importorskip("torch")
        torch.save({name: torch.from_numpy(a) for name, a in arrays.items()} | {"other": [1, 2]}, "in/a.pt")
    with pytest.raises(fc.SchemaError, match='format="columns".*format="tensors"'):
        fc.convert(f"in/a.{suffix}", "out")
    with pytest.raises(fc.SchemaError, match="do not share a first axis.*rename="):
        fc.convert("in", "out", format="columns")
    row = fc.convert("in", "out", format="columns", key="id", rename={"other": None}).get(14)
    same(row["x"], arrays["x"][7]), same(row.get("turned", row["x"]), arrays["x"][7])
    assert row["rate"] == 50


def test_a_list_of_episodes_in_one_file_gives_a_row_for_each():
    torch = pytest.importorskip("torch")
    episodes = [(torch.ones(3 + n, 4), torch.full((3 + n,), n)) for n in range(3)]
    torch.save({"identity": {"views": ["a"]}, "episodes": episodes, "names": ["p", "q", "r"]}, "in/a.pt")
    with pytest.raises(fc.SchemaError, match='format="columns"'):
        fc.convert("in", "out")
    snapshot = fc.convert("in", "out", format="columns", key="names")
    assert snapshot.get("q")["episodes.1"].tolist() == [1] * 4 and snapshot.metadata["identity"] == {
        "views": ["a"]
    }
    torch.save([{"x": x, "y": n} for n, (x, _) in enumerate(episodes)], "list.pt")
    assert fc.convert("list.pt", "list", format="columns", key="y").get(2)["x"].shape == (5, 4)


def test_one_hdf5_file_for_each_slide_gives_a_row_for_each_file_or_keeps_the_file_of_each_patch():
    for n in 1, 2:
        hdf5(f"in/slide_{n}.h5", features=np.full((n, 8), n, "f4"), coords=np.ones((n, 2), "i8"))
    same(fc.convert("in", "slides").get("slide_2")["features"], np.full((2, 8), 2, "f4"))
    patches = fc.convert("in", "patches", format="columns")
    assert column(patches, "source_file") == ["slide_1.h5", "slide_2.h5", "slide_2.h5"]
    hdf5("slide_3.h5", features=np.ones((4, 8), "f4"), coords=np.ones((4, 2), "i8"))
    assert len(fc.convert("slide_3.h5", "slides", identity={})) == 3


SLIDE = {"features": np.ones((3, 8), "f4"), "coords": np.ones((3, 2), "f4")}


@pytest.mark.parametrize(
    ("source", "datasets"),
    [
        ("in", SLIDE),
        ("in/a.h5", SLIDE),
        ("in", {"features": SLIDE["features"]}),
        ("in", {"image": np.ones((3, 8)), "text": np.ones((5, 8))}),
        ("in", {"slide/features": SLIDE["features"]}),
        ("in/a.h5", {"action": np.ones((3, 2)), "state": np.ones((3, 2)), "seen/image": np.ones((3, 4))}),
    ],
)
def test_a_single_slide_or_episode_is_not_cut_into_rows_unasked(source, datasets):
    hdf5(**datasets)
    with pytest.raises(fc.SchemaError, match='format="tensors".*format="hdf5"'):
        fc.convert(source, "out")
    row = fc.convert(source, "out", format="tensors").get("a")
    for name, values in datasets.items():
        same(row[name.replace("/", ".")], values)


def test_slides_that_are_numbered_are_not_cut_into_rows_unasked():
    hdf5("in/a.h5", **SLIDE), hdf5("in/b.h5", **SLIDE)
    with pytest.raises(fc.SchemaError, match='format="tensors"'):
        fc.convert("in", "out", key="index")
    assert len(fc.convert("in", "out", key="index", format="hdf5")) == 4


def test_a_folder_with_one_hdf5_file_of_many_datasets_gives_a_row_for_each():
    hdf5(**{f"clip{n}": np.ones((2, 1 + n)) for n in range(33)})
    assert len(fc.convert("in", "out")) == 33


@pytest.mark.parametrize(("chunks", "runs"), [((4, 2), [(0, 6), (12, 16)]), (None, [(0, 7)])])
def test_hdf5_rows_that_were_never_written_stop_the_import_and_others_keep_their_numbers(chunks, runs):
    with pytest.importorskip("h5py").File("in/a.h5", "w") as file:
        features = file.create_dataset("x", (20, 4), "f4", chunks=chunks)
        for first, last in runs:
            features[first:last] = np.arange(first, last)[:, None] + 1
    written = [n for run in runs for n in range(*run)]
    with pytest.raises(
        fc.SchemaError, match=f'{20 - len(written)} of the 20 rows .* never written.*"skip".*"fill"'
    ):
        fc.convert("in", "out", format="columns")
    snapshot = fc.convert("in", "out", format="columns", on_missing="skip", index={"n": range(20)})
    assert column(snapshot, "index") == column(snapshot, "n") == written
    assert [snapshot.get(n)["x"][0] - 1 for n in written] == written
    assert len(fc.convert("in", "filled", format="columns", on_missing="fill")) == 20


def test_an_hdf5_file_that_was_left_empty_is_no_row():
    hdf5("in/1.h5", x=np.ones((2, 4), "f4"))
    with pytest.importorskip("h5py").File("in/0.h5", "w") as file:
        file.create_dataset("x", (3, 4), "f4")
    with pytest.raises(fc.SchemaError, match="'/x' in .*0.h5 were never written"):
        fc.convert("in", "out")
    assert list(fc.convert("in", "out", on_missing="skip").keys()) == ["1"]
