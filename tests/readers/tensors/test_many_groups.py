"""Files that are opened together give what they give one by one: the same rows, or the same error."""

import datetime
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import featcache as fc
from featcache.format.memory import kernel
from featcache.format.parquet.file_reader import FileReader
from featcache.format.parquet.footer import footer_size, parse_footer
from featcache.format.parquet.joined_chunks import Projection
from featcache.readers.tensors import many_groups
from featcache.writers.intake import output

pytestmark = pytest.mark.skipif(kernel.compiled is None, reason="the C extension is not in use")
FILES, ROWS = 12, 11
SCALARS = {
    "id": (int, lambda k: k),
    "a.b": (str, lambda k: "xyz"[k % 3] * (k % 4) or None),
    "score": (pa.float32(), lambda k: k / 4 if k % 3 else None),
    "flag": (bool, lambda k: k % 5 == 1),
    "raw": (bytes, lambda k: bytes(k % 3)),
    "tags": (pa.list_(pa.string()), lambda k: [str(k)] * (k % 3)),
    "box": (pa.struct([("w", pa.int8()), ("h", pa.string())]), lambda k: {"w": k % 100, "h": str(k)}),
    "when": (pa.timestamp("us", "UTC"), lambda k: datetime.datetime.fromtimestamp(k, datetime.UTC)),
}
TENSORS = {
    "fixed": (fc.Tensor("float16", [3]), lambda k: np.full(3, k, np.float16)),
    "ragged": (fc.Tensor("int32", ["T", 2]), lambda k: np.full((k % 4, 2), k, np.int32)),
    "bytes": (fc.Tensor("uint8", ["T"], encoding="bytes"), lambda k: np.full(k % 4, k, np.uint8)),
    "zipped": (fc.Tensor("int16", [9], encoding="zstd"), lambda k: np.full(9, k, np.int16)),
    "maybe": (fc.Tensor("int64", [2], nullable=True), lambda k: np.full(2, k) if k % 3 else None),
}
COLUMNS = SCALARS | TENSORS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Every third file has several row groups."""
    cache = fc.Cache(tmp_path / "cache", key="id", columns={name: kind for name, (kind, _) in COLUMNS.items()})
    for file in range(FILES):
        with monkeypatch.context() as patch, cache.writer() as writer:
            if file % 3 == 0:
                patch.setattr(output, "MOST_GROUP_ROWS", 4)
            keys = range(file * ROWS, (file + 1) * ROWS)
            writer.add_batch([{name: value(k) for name, (_, value) in COLUMNS.items()} for k in keys])
    cache.merge()
    return tmp_path / "cache"


@pytest.fixture
def opened_alone(monkeypatch):
    paths, real = [], FileReader.__init__

    def noted(reader, store, schema, file):
        paths.append(file.path)
        real(reader, store, schema, file)

    monkeypatch.setattr(FileReader, "__init__", noted)
    return paths


def outcome(folder, columns):
    try:
        (batch,) = fc.open(folder).plan(columns=columns).batches(batch_size=1000, shuffle="full", collate=list)
    except fc.CorruptError as error:
        return error.path
    return [{name: np.asarray(example[name]).tolist() for name in columns} for example in batch]


@pytest.mark.parametrize("io", ["mmap", "pread"])
@pytest.mark.parametrize(("chunks", "size"), [(65_536, 16 << 20), (60, 16 << 20), (65_536, 5000)])
def test_every_kind_of_column_is_read_with_no_file_opened_alone(
    folder, opened_alone, monkeypatch, io, chunks, size
):
    monkeypatch.setenv("FEATCACHE_IO", io)
    monkeypatch.setattr(many_groups, "MOST_CHUNKS", chunks)
    monkeypatch.setattr(many_groups, "MOST_BYTES", size)
    found = sorted(outcome(folder, list(COLUMNS)[::-1]), key=lambda example: example["id"])
    keys = range(FILES * ROWS)
    assert found == [
        {name: np.asarray(value(k)).tolist() for name, (_, value) in COLUMNS.items()} for k in keys
    ]
    assert opened_alone == []


def test_groups_that_come_into_use_in_any_order_keep_their_rows(folder):
    source, rng = fc.open(folder)._source, np.random.default_rng(0)
    table, groups = source.scalars(["id"]), len(source.open_files.file_of)
    assert groups > FILES
    expected = pa.concat_tables(table.scan())["id"].to_numpy()
    for count in 1, 12, 2, 20, 0, 500:
        index = rng.integers(len(expected), size=count)
        assert table.take(index)["id"].to_pylist() == expected[index].tolist()
        table.mapped(rng.random(groups) < 0.1)


def test_text_that_a_dictionary_hides_is_decoded_in_bounded_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(many_groups, "MOST_BYTES", 1 << 20)
    cache = fc.Cache(tmp_path, key="id", columns={"id": int, "prompt": str})
    for file in range(FILES):
        with cache.writer() as writer:
            writer.add_batch([{"id": file * 100 + k, "prompt": "x" * 4000} for k in range(100)])
    files = cache.merge()._source.open_files
    pieces = list(many_groups.scalars(files, pa.schema([("prompt", pa.string())]), np.arange(FILES)))
    assert sum(map(len, pieces)) == FILES * 100
    assert max(piece.nbytes for piece in pieces) <= 1 << 20


def footer_of(data):
    return data[-8 - footer_size(data[-8:], len(data)) : -8]


@pytest.mark.parametrize("name", ["score", "flag", "a.b", "T", "footer"])
def test_a_flipped_bit_gives_what_it_gives_in_a_file_opened_alone(folder, monkeypatch, name):
    """No checksum covers a page's header. One that claims a row too many must not move the later files' rows."""
    path = Path(fc.open(folder).files[4])
    sound, columns = path.read_bytes(), ["id", "ragged" if name in ("T", "footer") else name]
    footer = parse_footer(footer_of(sound), len(sound))
    start = len(sound) - 28 if name == "footer" else footer.chunks[0][footer.leaves[name][0]].start
    found = []
    for at in range(start, start + 28):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 8]) + sound[at + 1 :])
        found.append(outcome(folder, columns))
        with monkeypatch.context() as patch:
            patch.setattr(many_groups, "FEWEST_GROUPS", 1000)
            assert found[-1] == outcome(folder, columns)
    assert str(path) in found


@pytest.mark.parametrize("column", ["id", "fixed", "ragged"])
@pytest.mark.parametrize("harm", ["gone", "empty", "cut", "swapped", "linked"])
def test_the_one_bad_file_among_many_is_named(folder, monkeypatch, tmp_path, column, harm):
    monkeypatch.setattr(many_groups, "MOST_CHUNKS", 60)
    other, path = map(Path, fc.open(folder).files[7:9])
    sound = path.read_bytes()
    path.unlink()
    if harm == "linked":
        (tmp_path / "outside").write_bytes(sound)
        os.symlink(tmp_path / "outside", path)
    elif harm != "gone":
        path.write_bytes({"empty": b"", "cut": sound[:-1], "swapped": other.read_bytes()[-len(sound) :]}[harm])
    assert outcome(folder, [column]) == str(path)


def test_the_kernel_takes_a_footer_as_python_does_or_not_at_all(folder):
    snapshot, rng = fc.open(folder), np.random.default_rng(0)
    data, stored = Path(snapshot.files[0]).read_bytes(), snapshot._source.header.schema.stored
    sound, projection = footer_of(data), Projection(stored, stored.names)
    expected = parse_footer(sound, len(data))
    footers = [sound, b"\x1c" * 10_000, *(sound[:cut] for cut in range(0, len(sound), 7))]
    for at in rng.integers(len(sound), size=500).tolist():
        footers.append(sound[:at] + rng.bytes(rng.integers(1, 3)) + sound[at + 1 :])
    taken = []
    for footer in footers:
        numbers = np.array([[len(footer)], [len(data) - len(sound) - 8], [len(expected.rows)]])
        try:
            chunks = projection.chunks(np.frombuffer(footer, np.uint8).copy(), *numbers)
            parsed = parse_footer(footer, len(data) - len(sound) + len(footer))
        except ValueError:
            continue
        taken.append(footer)
        assert chunks["rows"][:, 0].tolist() == parsed.rows
        assert chunks[["start", "size", "num_values"]].tolist() == [
            [chunk[:3] for chunk in group] for group in parsed.chunks
        ]
        direct = np.array([[chunk.direct for chunk in group] for group in parsed.chunks])
        assert (chunks["direct"] <= direct).all()
    assert taken[0] is sound and 100 < len(taken) < 500
