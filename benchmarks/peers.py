"""Other formats, each stored and read in the fastest way that was found for it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from contenders import FILES, Contender, Reader
from workloads import Workload, padded

os.environ |= {"HF_HUB_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1", "TRANSFORMERS_VERBOSITY": "error"}
os.environ |= {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
TAKE_BYTES = 8 << 20
"""Lance and Vortex are asked for several batches at once, which spreads the cost of a call."""


def rows_of(workload: Workload, start: int, stop: int) -> Iterator[bytes]:
    return (row.tobytes() for row in workload.column(workload.steps(), start, stop))


def tables_of(workload: Workload, kind: pa.DataType) -> Iterator[pa.Table]:
    """One table for each file, of binary values or of lists."""
    values = pa.array(workload.steps().reshape(-1))
    for start, stop in workload.pieces(FILES):
        offsets = workload.bounds[start : stop + 1] * workload.step_bytes
        if kind == pa.binary():
            buffers = [None, pa.py_buffer(offsets.astype(np.int32)), values.buffers()[1]]
            yield pa.table({"x": pa.Array.from_buffers(kind, stop - start, buffers)})
        else:
            yield pa.table({"x": pa.ListArray.from_arrays(offsets // 2, values)})


def from_buffers(workload: Workload, rows: Sequence[Any]) -> np.ndarray:
    """One batch from each row's bytes, with one copy."""
    count = len(rows)
    if workload.padded:
        sizes = [memoryview(row).nbytes for row in rows]
        zeros = memoryview(bytes(max(sizes)))
        rows = [part for row, size in zip(rows, sizes, strict=True) for part in (row, zeros[size:])]
    return np.frombuffer(bytearray().join(rows), workload.dtype).reshape(count, -1, *workload.step_shape)


def from_arrow(workload: Workload, column: pa.Array) -> np.ndarray:
    """One batch from binary values or lists, with no copy unless it needs padding."""
    offsets = np.frombuffer(column.buffers()[1], np.int32, len(column) + 1, 4 * column.offset)
    offsets = offsets * (1 if column.type == pa.binary() else 2) // workload.step_bytes
    values = np.frombuffer(column.buffers()[-1], workload.dtype, offsets[-1] * workload.step_bytes // 2)
    steps = values.reshape(-1, *workload.step_shape)
    if workload.padded:
        return padded(steps, offsets[:-1], np.diff(offsets))
    return steps[offsets[0] :].reshape(len(column), -1, *workload.step_shape)


def batched(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    # In a generator, since LitData starts again whenever its iterator is asked for an iterator.
    iterator = (item for item in items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def together(workload: Workload) -> int:
    return max(1, TAKE_BYTES * workload.rows // (workload.bytes * workload.batch))


class HuggingFace(Contender):
    """Memory-mapped Arrow files, indexed a batch at a time in the Arrow format. A true shuffle."""

    name, modules = "Hugging Face datasets", ("datasets",)

    def write(self, workload: Workload, folder: Path) -> None:
        import datasets

        table = pa.concat_tables(tables_of(workload, pa.binary()))
        datasets.Dataset(table, fingerprint="bench").save_to_disk(folder, num_shards=FILES)

    def open(self, workload: Workload) -> Reader:
        import datasets

        dataset = datasets.load_from_disk(self.folder(workload)).with_format("arrow")

        def batch(at: np.ndarray) -> np.ndarray:
            column = dataset[at.tolist()]["x"]
            if workload.padded:
                return from_buffers(workload, [value.as_buffer() for value in column])
            return from_arrow(workload, column.combine_chunks())

        return lambda *share: map(batch, workload.shuffled(*share))


class ArrowBuffers(HuggingFace):
    """The same files, past the library's indexing: each value is copied from the mapped table under it."""

    name, stored_as = "Hugging Face, raw Arrow buffers", HuggingFace.name

    def open(self, workload: Workload) -> Reader:
        import datasets

        column = datasets.load_from_disk(self.folder(workload)).data.column("x")
        return lambda *share: (
            from_buffers(workload, [column[number].as_buffer() for number in at.tolist()])
            for at in workload.shuffled(*share)
        )


class LitData(Contender):
    """It shuffles chunks, and rows within a chunk. Rows are plain bytes."""

    name, modules = "LitData", ("litdata",)

    def write(self, workload: Workload, folder: Path) -> None:
        from litdata.streaming import Cache

        cache = Cache(str(folder), chunk_bytes=workload.bytes // FILES)
        for number, row in enumerate(rows_of(workload, 0, workload.rows)):
            cache[number] = row
        cache.done()
        cache.merge()

    def open(self, workload: Workload) -> Reader:
        from litdata import StreamingDataset

        folder = str(self.folder(workload))
        dataset = StreamingDataset(folder, shuffle=True, drop_last=False)

        def read(epoch: int, worker: int, workers: int) -> Iterator[np.ndarray]:
            dataset.set_epoch(epoch + 1)
            return (from_buffers(workload, rows) for rows in batched(dataset, workload.batch))

        return read


class Lance(Contender):
    """`take`, for several batches at once. A true shuffle."""

    name, modules = "Lance", ("lance",)

    def write(self, workload: Workload, folder: Path) -> None:
        import lance

        table = pa.concat_tables(tables_of(workload, pa.binary()))
        lance.write_dataset(table, folder, max_rows_per_file=-(-workload.rows // FILES))

    def open(self, workload: Workload) -> Reader:
        import lance

        dataset = lance.dataset(self.folder(workload))

        def read(*share: int) -> Iterator[np.ndarray]:
            for some in batched(workload.shuffled(*share), together(workload)):
                column = dataset.take(pa.array(np.concatenate(some)))["x"]
                column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
                for at in range(0, len(column), workload.batch):
                    yield from_arrow(workload, column[at : at + workload.batch])

        return read


class SortedTake(Contender):
    """A reader of one file that takes rows in ascending order only. They are put back in order with one more copy."""

    def take_from(self, file: str) -> Callable[[np.ndarray], pa.ChunkedArray]:
        raise NotImplementedError

    def open(self, workload: Workload) -> Reader:
        take = self.take_from(str(self.folder(workload) / "rows"))

        def read(*share: int) -> Iterator[np.ndarray]:
            for some in batched(workload.shuffled(*share), together(workload)):
                rows, places = np.unique(np.concatenate(some), return_inverse=True)
                values = [value.as_buffer() for value in take(rows)]
                for at in range(0, len(places), workload.batch):
                    yield from_buffers(
                        workload, [values[one] for one in places[at : at + workload.batch].tolist()]
                    )

        return read


class LanceFile(SortedTake):
    """The file reader that lies under a Lance dataset. A true shuffle."""

    name, modules = "Lance, file reader", ("lance.file",)

    def write(self, workload: Workload, folder: Path) -> None:
        from lance.file import LanceFileWriter

        with LanceFileWriter(str(folder / "rows")) as writer:
            for table in tables_of(workload, pa.binary()):
                writer.write_batch(table)

    def take_from(self, file: str) -> Callable[[np.ndarray], pa.ChunkedArray]:
        from lance.file import LanceFileReader

        reader = LanceFileReader(file)
        return lambda rows: reader.take_rows(rows.tolist()).to_table()["x"]


class Vortex(SortedTake):
    """A mapped file, scanned with `indices`. A true shuffle."""

    name, modules = "Vortex", ("vortex",)

    def write(self, workload: Workload, folder: Path) -> None:
        import vortex

        vortex.io.write(pa.concat_tables(tables_of(workload, pa.binary())), str(folder / "rows"))

    def take_from(self, file: str) -> Callable[[np.ndarray], pa.ChunkedArray]:
        import vortex

        opened = vortex.open(file, memory_map=True)
        return lambda rows: (
            opened.scan(indices=vortex.array(pa.array(rows, pa.uint64()))).read_all().to_arrow_table()["x"]
        )


class ArrayRecord(Contender):
    """One record a group and no read-ahead, as its own data source asks for random access. A true shuffle."""

    name, modules = "ArrayRecord", ("array_record.python.array_record_module",)

    def write(self, workload: Workload, folder: Path) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        writer = ArrayRecordWriter(str(folder / "rows"), "group_size:1,uncompressed")
        for row in rows_of(workload, 0, workload.rows):
            writer.write(row)
        writer.close()

    def open(self, workload: Workload) -> Reader:
        from array_record.python.array_record_module import ArrayRecordReader

        file, options = str(self.folder(workload) / "rows"), "readahead_buffer_size:0"
        reader = ArrayRecordReader(file, options, file_reader_buffer_size=32768)
        return lambda *share: (
            from_buffers(workload, reader.read(at.tolist())) for at in workload.shuffled(*share)
        )


class TensorDict(Contender):
    """Memory-mapped tensors, indexed a batch at a time on torch's threads. A true shuffle, of rows of one size."""

    name, modules = "tensordict", ("tensordict",)

    def takes(self, workload: Workload) -> bool:
        return not workload.ragged

    def write(self, workload: Workload, folder: Path) -> None:
        import tensordict
        import torch

        rows = torch.from_numpy(np.array(workload.column(workload.steps(), 0, workload.rows)))
        tensordict.TensorDict({"x": rows}, [workload.rows]).memmap(folder)

    def open(self, workload: Workload) -> Reader:
        import tensordict
        import torch

        data = tensordict.load_memmap(self.folder(workload))
        return lambda *share: (data[torch.from_numpy(at)]["x"].numpy() for at in workload.shuffled(*share))


class Mosaic(Contender):
    """`LocalDataset`, which skips the download and locking machinery of `StreamingDataset`. A true shuffle."""

    name, modules = "MosaicML MDS", ("streaming",)

    def write(self, workload: Workload, folder: Path) -> None:
        from streaming import MDSWriter

        with MDSWriter(out=str(folder), columns={"x": "bytes"}, size_limit=workload.bytes // FILES) as writer:
            for row in rows_of(workload, 0, workload.rows):
                writer.write({"x": row})

    def open(self, workload: Workload) -> Reader:
        from streaming import LocalDataset

        get = LocalDataset(str(self.folder(workload))).get_item
        return lambda *share: (
            from_buffers(workload, [get(number)["x"] for number in at.tolist()])
            for at in workload.shuffled(*share)
        )


class WebDataset(Contender):
    """Tar files of raw bytes. It shuffles files, and rows in a buffer of 1,000."""

    name, modules = "WebDataset", ("webdataset",)

    def write(self, workload: Workload, folder: Path) -> None:
        import webdataset

        for start, stop in workload.pieces(FILES):
            # A whole-number time, or each row gets an extended header that is slow to parse.
            with webdataset.TarWriter(str(folder / f"{start}.tar"), encoder=False, mtime=1) as writer:
                for number, row in enumerate(rows_of(workload, start, stop), start):
                    writer.write({"__key__": str(number), "x": row})

    def open(self, workload: Workload) -> Reader:
        import webdataset

        files = sorted(map(str, self.folder(workload).iterdir()))
        samples = webdataset.WebDataset(files, shardshuffle=FILES).shuffle(1000)
        return lambda *_: (
            from_buffers(workload, [sample["x"] for sample in some])
            for some in batched(samples, workload.batch)
        )


class Parquet(Contender):
    """Lists of float16 with pyarrow's defaults, which compress. It is not shuffled."""

    name = "Parquet, pyarrow's defaults"

    def write(self, workload: Workload, folder: Path) -> None:
        for number, table in enumerate(tables_of(workload, pa.list_(pa.float16()))):
            pq.write_table(table, folder / f"{number}.parquet")

    def open(self, workload: Workload) -> Reader:
        files = sorted(self.folder(workload).iterdir())
        return lambda epoch, worker, workers: (
            from_arrow(workload, batch["x"])
            for file in files[worker::workers]
            for batch in pq.ParquetFile(file).iter_batches(workload.batch)
        )


PEERS = [TensorDict(), HuggingFace(), ArrowBuffers(), Vortex(), ArrayRecord(), LitData(), Lance(), LanceFile()]
PEERS += [Mosaic(), WebDataset(), Parquet()]
