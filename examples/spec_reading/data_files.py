"""The rows of a data file, with direct chunks read as byte ranges (section 3)."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
import zstandard

from .declaration import DTYPES
from .digests import count, records, tensor_record
from .manifests import Refused, intact, locate, require
from .tensors import content_size, elements


def thrift(stream, kind=12):
    """One value in Thrift's compact protocol, a struct as a dict by field id. pyarrow hides `encoding_stats`."""

    def varint():
        byte = stream.read(1)[0]
        return byte if byte < 128 else byte - 128 + (varint() << 7)

    if kind in (1, 2, 3, 7, 8):  # A bool in a list, a byte, a double, or binary.
        return stream.read(varint() if kind == 8 else 8 if kind == 7 else 1)
    if kind in (4, 5, 6):
        number = varint()
        return (number >> 1) ^ -(number & 1)
    if kind in (9, 10):
        size, item = divmod(stream.read(1)[0], 16)
        return [thrift(stream, item) for _ in range(varint() if size == 15 else size)]
    fields, field = {}, 0
    while header := stream.read(1)[0]:
        step, item = divmod(header, 16)
        field = field + step if step else thrift(stream, 4)
        fields[field] = item == 1 if item in (1, 2) else thrift(stream, item)
    return fields


def direct_end(chunk):
    """Where a column chunk ends if it is direct (3.6), or else None. The numbers are those of parquet.thrift."""
    codec, size, start, dictionary, pages = chunk[4], chunk[7], chunk[9], chunk.get(11), chunk.get(13, [])
    one_plain_page = [(page[1], page[2], page[3]) for page in pages] in ([(0, 0, 1)], [(3, 0, 1)])
    return start + size if codec == 0 and not dictionary and one_plain_page else None


class DataFile:
    def __init__(self, cache, entry):
        self.cache, self.entry, self.path = cache, entry, locate(cache.folder, entry, "data")
        require(intact(self.path, entry), "5.7", f"{self.path} is absent or has another size")
        try:
            self.parquet = pq.ParquetFile(self.path)
        except (pa.ArrowException, OSError) as error:
            raise Refused("5.7", f"{self.path} is not Parquet: {error}") from None
        with open(self.path, "rb") as file:
            file.seek(-8, io.SEEK_END)
            file.seek(-8 - int.from_bytes(file.read(4), "little"), io.SEEK_END)
            groups = thrift(io.BytesIO(file.read()))[4]
        require([group[3] for group in groups] == entry["groups"], "5.7", f"{self.path} has other row groups")
        # For each row group, the end of each direct chunk by the name of its column.
        self.ends = [{chunk[3][3][0].decode(): direct_end(chunk[3]) for chunk in group[1]} for group in groups]
        absent = {*cache.beside, *cache.tensors} - set(self.parquet.schema_arrow.names)
        require(not absent, "5.7", f"{self.path} lacks the columns {absent}")

    def rows(self, group):
        """The rows of a row group of a snapshot's file, with all their columns, each checked against its digest."""
        table = self.parquet.read_row_group(group, self.cache.beside)
        rows, parts = table.to_pylist(), []
        partition, ranges = json.loads(self.entry["partition"]), json.loads(self.entry["ranges"])
        alike = all(
            row[name] == partition[name] for row in rows for name in self.cache.manifest["partition_by"]
        )
        require(alike, "3.1", f"{self.path} has rows outside the partition {partition}")
        for name, (least, greatest) in ranges.items():
            inside = all(row[name] is None or least <= row[name] <= greatest for row in rows)
            require(inside, "6.2", f"{self.path} has values of {name} outside their range")
        for column in self.cache.manifest["columns"]:
            name = column["name"]
            if "tensor" in column:
                found = list(self.tensors(group, name, rows))
                for row, (content, shape) in zip(rows, found, strict=True):
                    row[name] = None if content is None else elements(column["tensor"], content, shape)
                parts.append([tensor_record(content, shape) for content, shape in found])
            else:
                parts.append(records(table[name], column["type"]))
        for row, *record in zip(rows, *parts, strict=True):
            digest = xxhash.xxh3_128_digest(b"".join(record))
            require(digest == row["_digest"], "4.1", f"{self.cache.key(row)} in {self.path} has another digest")
        return rows

    def tensors(self, group, name, rows):
        """For each row, the bytes of a tensor after any decompression, and its shape."""
        tensor = self.cache.tensors[name]
        dtype = DTYPES[tensor["dtype"]]
        shapes = [[row[axis] if isinstance(axis, str) else axis for axis in tensor["shape"]] for row in rows]
        sizes = [None if None in shape else content_size(tensor, shape) for shape in shapes]
        stored_sizes = [row.get(f"_size_{name}", size) for row, size in zip(rows, sizes, strict=True)]
        if end := self.ends[group][name]:
            stored = self.ranges(end, stored_sizes, 0 if tensor["encoding"] == "list" else 4)
        else:
            values = self.parquet.read_row_group(group, [name])[name]
            stored = [as_bytes(value, dtype) if value.is_valid else None for value in values]
        for value, shape, size, stored_size in zip(stored, shapes, sizes, stored_sizes, strict=True):
            require(value is not None or tensor["nullable"], "2.5", f"{name} is null in {self.path}")
            wrong = f"A value of {name} in {self.path} does not have the shape {shape}"
            require(stored_size == (None if value is None else len(value)), "3.3", wrong)
            if value is not None and tensor["encoding"] == "zstd":
                try:
                    value = zstandard.ZstdDecompressor().stream_reader(value).read((size or 0) + 1)
                except zstandard.ZstdError as error:
                    raise Refused("3.2", f"{name} in {self.path} is not Zstandard: {error}") from None
            require(value is None or len(value) == size, "3.3", wrong)
            yield value, shape

    def ranges(self, end, sizes, prefix):
        """The values of a direct chunk (3.7), each read as a range of the file."""
        start = end - sum(prefix + size for size in sizes if size is not None)
        require(start >= 0, "3.3", f"The sizes in {self.path} exceed the file")
        with open(self.path, "rb") as file:
            file.seek(start)
            for size in sizes:
                if size is not None and prefix:
                    require(file.read(4) == count(size)[:4], "3.3", f"A value in {self.path} has another size")
                yield None if size is None else file.read(size)


def as_bytes(scalar, dtype):
    if isinstance(scalar, pa.ListScalar):
        return scalar.values.to_numpy().astype(dtype).tobytes()
    return scalar.as_py()
