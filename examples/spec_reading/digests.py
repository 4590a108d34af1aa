"""The records that digests are made of (section 4)."""

import pyarrow as pa
import xxhash


def count(number):
    return int(number).to_bytes(8, "little")


def records(array, declared):
    """The record (4.2) of each value of an Arrow array."""
    if isinstance(array, pa.ChunkedArray):
        return [record for chunk in array.chunks for record in records(chunk, declared)]
    valid = array.drop_null()
    if declared in ("string", "binary"):
        bodies = [count(len(value)) + value for value in valid.cast(pa.large_binary()).to_pylist()]
    elif isinstance(declared, str) or "timestamp" in declared:
        if pa.types.is_temporal(valid.type):
            valid = valid.view(pa.int32() if declared == "date32" else pa.int64())
        numbers = valid.to_numpy(zero_copy_only=False)
        bodies = [row.tobytes() for row in numbers.astype(numbers.dtype.newbyteorder("<"))[:, None]]
    elif "list" in declared:
        bodies = [count(len(items)) + b"".join(records(items.values, declared["list"])) for items in valid]
    else:
        fields = [records(valid.field(field["name"]), field["type"]) for field in declared["struct"]]
        bodies = [b"".join(row) for row in zip(*fields, strict=True)]
    remaining = iter(bodies)
    return [b"\1" + next(remaining) if there else b"\0" for there in array.is_valid().to_pylist()]


def tensor_record(content, shape):
    """`content` is the raw bytes, or for int8 the stored ones."""
    if content is None:
        return b"\0"
    return b"\1" + b"".join(map(count, shape)) + xxhash.xxh3_128_digest(content)
