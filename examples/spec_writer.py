"""Add rows to a featcache cache without featcache, from SPEC.md alone. Numbers in comments are its rules.

    python examples/spec_writer.py FOLDER     # commits ten rows, for `featcache merge FOLDER`

pyarrow writes the Parquet. A tensor is a NumPy array of the declared dtype; for bfloat16 and the float8 types,
which NumPy lacks, unsigned integers that hold the bits will do. Only local file systems are handled.
"""

import inspect
import json
import math
import os
import secrets
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
import zstandard

# The options that make tensor chunks direct (3.6). With `{}`, pyarrow's defaults, files are valid but slower to read.
DIRECT = {"compression": "none", "use_dictionary": False, "data_page_size": 2**31 - 1}
# pyarrow 18 has neither this option nor the limit that it lifts.
if "max_rows_per_page" in inspect.signature(pq.write_table).parameters:
    DIRECT["max_rows_per_page"] = 2**31 - 1

# For each dtype that NumPy lacks: its width, and the mask and pattern of the bits that mean NaN or infinity (2.4).
NARROW_FLOATS = {
    "bfloat16": ("uint16", 0x7F80, 0x7F80),
    "float8_e4m3fn": ("uint8", 0x7F, 0x7F),
    "float8_e4m3fnuz": ("uint8", 0xFF, 0x80),
    "float8_e5m2": ("uint8", 0x7C, 0x7C),
    "float8_e5m2fnuz": ("uint8", 0xFF, 0x80),
}


class Writer:
    """Commits rows to the cache in `folder`. Make it before reading any source, since it fixes the rows' base (6.1).

    `columns` is as in cache.json. The cache is created if there is none, and must otherwise be declared alike.
    """

    def __init__(self, folder, *, columns, key, identity, partition_by=(), name="spec_writer"):
        self.folder, self.name = Path(folder), name
        declared = {
            "columns": columns,
            "key": list(key),
            "partition_by": list(partition_by),
            "identity": identity,
        }
        fresh = {"format": "featcache", "format_version": 1, "uuid": str(uuid.uuid4()), "metadata": None}
        if any(column.get("tensor", {}).get("encoding") == "int8" for column in columns):  # 3.9
            fresh["features"] = ["int8"]
        if any(map(is_foreign, self.folder.glob("[!.]*"))) and not (self.folder / "cache.json").exists():
            raise ValueError(f"{folder} is not a cache, and holds other files.")
        publish(self.folder / "cache.json", fresh | declared)
        self.cache = understood(self.folder / "cache.json")
        for field, value in declared.items():
            if self.cache[field] != value:  # 2.8
                raise ValueError(f"{folder} has the {field} {self.cache[field]!r}, not {value!r}.")
        self.base = max(
            (int(path.stem) for path in self.folder.glob(f"versions/{'[0-9]' * 10}.json")), default=0
        )
        if self.base:
            understood(self.folder / f"versions/{self.base:010}.json")

    def commit(self, rows, *, options=DIRECT, group_rows=1024):
        """Store `rows`, dicts that may also have a `_stamp`, and return the commit's id. All count, or none does."""
        partitions = {}
        for row in rows:  # 3.1
            partitions.setdefault(tuple(row[name] for name in self.cache["partition_by"]), []).append(row)
        tables = {values: self.table(part) for values, part in partitions.items()}
        files = [self.store(table, values, options, group_rows) for values, table in tables.items()]
        commit = new_id()
        if not publish(
            self.folder / f"commits/{commit}.json", {"kind": "writer", "writer": self.name, "files": files}
        ):
            raise FileExistsError(f"The commit id {commit} is taken.")
        return commit

    def table(self, rows):
        """The rows with the columns of section 3, in its order."""
        scalars, sizes, tensors, records = {}, {}, {}, []
        axes = [{} for _ in rows]
        for column in self.cache["columns"]:
            name, tensor = column["name"], column.get("tensor")
            values = [row[name] for row in rows]
            if tensor is None:
                scalars[name] = pa.array(values, arrow_type(column["type"]))
                if name in self.cache["key"] and scalars[name].null_count:  # 2.2
                    raise ValueError(f"The key column {name} holds a null.")
                records.append([scalar_record(value) for value in scalars[name]])
                continue
            raws = [raw_bytes(name, tensor, value, known) for value, known in zip(values, axes, strict=True)]
            if tensor["encoding"] == "int8":
                raws = [None if value is None else int8_bytes(tensor["dtype"], value) for value in values]
            records.append(list(map(tensor_record, values, raws)))
            if tensor["encoding"] == "zstd":
                raws = [None if raw is None else zstandard.compress(raw) for raw in raws]
            if tensor["nullable"] or tensor["encoding"] == "zstd":
                sizes[f"_size_{name}"] = pa.array(
                    [None if raw is None else len(raw) for raw in raws], pa.int64()
                )
            tensors[name] = tensor_column(tensor, raws)

        declared = {column["name"]: column["tensor"] for column in self.cache["columns"] if "tensor" in column}
        named = [axis for tensor in declared.values() for axis in tensor["shape"] if isinstance(axis, str)]
        digests = [xxhash.xxh3_128_digest(b"".join(row)) for row in zip(*records, strict=True)]
        columns = {
            **scalars,
            **{axis: pa.array([known.get(axis) for known in axes], pa.int64()) for axis in named},
            **sizes,
            "_stamp": pa.array([row.get("_stamp") for row in rows], pa.string()),
            "_base": pa.array([self.base] * len(rows), pa.int64()),
            "_writer": pa.array([self.name] * len(rows), pa.string()),
            "_digest": pa.array(digests, pa.binary(16)),
            **tensors,
        }
        required = {"_digest", *(name for name, tensor in declared.items() if not tensor["nullable"])}
        schema = pa.schema(pa.field(name, array.type, name not in required) for name, array in columns.items())
        return pa.table(columns, schema=schema)

    def store(self, table, partition, options, group_rows):
        """Write one durable data file, and return its entry for the commit (6.2)."""
        sink = pa.BufferOutputStream()
        # Keys are never floats, so their statistics are safe (3.5).
        pq.write_table(table, sink, row_group_size=group_rows, write_statistics=self.cache["key"], **options)
        content, path = sink.getvalue(), f"data/{new_id()}.parquet"
        if not create(self.folder / path, content.to_pybytes()):
            raise FileExistsError(f"{path} is taken.")
        footer = pq.read_metadata(pa.BufferReader(content))
        return {
            "path": path,
            "size": content.size,
            "checksum": xxhash.xxh3_128_hexdigest(content),
            "rows": len(table),
            "groups": [footer.row_group(group).num_rows for group in range(footer.num_row_groups)],
            "partition": dict(zip(self.cache["partition_by"], partition, strict=True)),
        }


def is_foreign(path):
    """Whether this is more than what another creator of the cache may have made first (2.9)."""
    if path.name in ("commits", "data", "lists", "versions") and path.is_dir():
        return any(path.iterdir())
    return path.name not in ("README.md", "lost+found")


def arrow_type(declared):
    """2.2"""
    if isinstance(declared, str):
        return pa.type_for_alias(declared)
    if "timestamp" in declared:
        return pa.timestamp(declared["timestamp"], "UTC" if declared["utc"] else None)
    if "list" in declared:
        return pa.list_(arrow_type(declared["list"]))
    return pa.struct((field["name"], arrow_type(field["type"])) for field in declared["struct"])


def raw_bytes(name, tensor, value, axes):
    """Check a value against its declaration (2.3 to 2.5) and the row's named `axes`, which it adds to."""
    if value is None:
        if not tensor["nullable"]:
            raise ValueError(f"{name} is not nullable.")
        return None
    bits, mask, pattern = NARROW_FLOATS.get(tensor["dtype"], (None, 0, 0))
    if value.dtype.name not in (tensor["dtype"], bits):
        raise ValueError(f"{name} is {tensor['dtype']}, not {value.dtype}.")
    pairs = zip(tensor["shape"], value.shape, strict=False)
    sizes = tuple(axes.setdefault(axis, size) if isinstance(axis, str) else axis for axis, size in pairs)
    if value.ndim != len(tensor["shape"]) or value.shape != sizes:
        raise ValueError(f"{name} has the shape {value.shape}, not {tensor['shape']} with {axes}.")
    if tensor["finite"] and np.any(value.view(bits) & mask == pattern if bits else ~np.isfinite(value)):
        raise ValueError(f"{name} holds NaN or infinity.")
    value = value.view(bits) if bits else value
    return value.astype(value.dtype.newbyteorder("<")).tobytes()


def int8_bytes(dtype, value):
    """3.10 and 3.12"""
    greatest = {"float16": 512.0, "bfloat16": 2.0**121, "float32": 129 * 2.0**114}[dtype]
    numbers = (value.view("u2").astype("u4") << 16).view("f4") if dtype == "bfloat16" else value.astype("f4")
    stored = b""
    for line in np.ndindex(numbers.shape[:-1]):
        for first in range(0, numbers.shape[-1], 32):
            block = numbers[line][first : first + 32]
            fraction, exponent = math.frexp(abs(block).max() / np.float32(127))
            nearest = math.ldexp(round(fraction * 256), exponent - 8)  # A bfloat16 has 8 significant bits.
            scale = np.array([min(max(nearest, 2.0**-125), greatest)], "<f4")
            stored += scale.tobytes()[2:] + np.rint(block / scale).clip(-127, 127).astype("i1").tobytes()
    return stored


def tensor_column(tensor, stored):
    """3.2"""
    if tensor["encoding"] != "list":
        return pa.array(stored, pa.binary())
    dtype = np.dtype(tensor["dtype"]).newbyteorder("<")
    fixed = not tensor["nullable"] and not any(isinstance(axis, str) for axis in tensor["shape"])
    element = pa.field("element", pa.from_numpy_dtype(dtype), nullable=False)
    kind = pa.list_(element, int(np.prod(tensor["shape"])) if fixed else -1)
    return pa.array([None if raw is None else np.frombuffer(raw, dtype) for raw in stored], kind)


def count(number):
    return number.to_bytes(8, "little")


def tensor_record(value, raw):
    """4.2"""
    return b"\0" if raw is None else b"\1" + b"".join(map(count, value.shape)) + xxhash.xxh3_128_digest(raw)


def scalar_record(scalar):
    """4.2"""
    kind = scalar.type
    if not scalar.is_valid:
        return b"\0"
    if pa.types.is_list(kind):
        return b"\1" + count(len(scalar)) + b"".join(map(scalar_record, scalar.values))
    if pa.types.is_struct(kind):
        return b"\1" + b"".join(map(scalar_record, scalar.values()))
    if kind in (pa.string(), pa.binary()):
        return b"\1" + count(scalar.as_buffer().size) + scalar.as_buffer().to_pybytes()
    if pa.types.is_temporal(kind):
        return b"\1" + scalar.value.to_bytes(kind.byte_width, "little", signed=True)
    return (
        b"\1" + np.array(scalar.as_py(), pa.array([], kind).to_numpy(False).dtype.newbyteorder("<")).tobytes()
    )


def new_id():
    """1.3"""
    return f"{time.time_ns() // 1000:016}-{secrets.token_hex(8)}"


def understood(path):
    """The manifest at `path`, unless it is of a later format (14.2)."""
    manifest = json.loads(path.read_bytes())
    if manifest.get("format_version", 1) > 1 or set(manifest.get("features", [])) - {"int8", "skips"}:
        raise ValueError(f"{path} needs a newer writer.")
    return manifest


def publish(path, fields):
    """1.5"""
    manifest = fields | {"nonce": secrets.token_hex(16), "time": time.time()}
    return create(path, json.dumps(manifest, allow_nan=False).encode())


def create(path, content):
    """Create-if-absent (7.1 and 7.2). True if the file at `path` is this one."""
    new_folders = [folder for folder in path.absolute().parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}")
    try:
        with open(temporary, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(temporary, path)
        except OSError:
            if not path.exists():
                raise
    finally:
        temporary.unlink(missing_ok=True)
    for folder in [path.parent, *(new.parent for new in new_folders)]:
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    return path.read_bytes() == content


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    frames = {"dtype": "float16", "shape": ["T", 4], "nullable": False, "finite": True, "encoding": "list"}
    declaration = [{"name": "id", "type": "int64"}, {"name": "frames", "tensor": frames}]
    writer = Writer(sys.argv[1], columns=declaration, key=["id"], identity={"encoder": "example"})
    print(writer.commit({"id": n, "frames": np.full((n, 4), n, np.float16)} for n in range(10)))
