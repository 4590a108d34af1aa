"""Read a featcache cache or saved plan without featcache, from SPEC.md alone. Numbers in quotes are its rules.

    python examples/spec_reader.py FOLDER     # checks a cache or a plan, and prints its first rows or missing keys

Tensors come as NumPy arrays; bfloat16 and the float8 types, which NumPy lacks, as unsigned integers that hold the
bits. It is written to be read rather than to be fast, and handles local folders only.
"""

import bisect
import functools
import io
import itertools
import json
import math
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
import zstandard

ID = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
LIST_DTYPES = ["float16", "float32", "float64", "int32", "int64", "uint32", "uint64"]
# For each dtype, the NumPy type that holds its bytes.
DTYPES = {name: np.dtype(name).newbyteorder("<") for name in [*LIST_DTYPES, *INTEGERS, "bool"]}
DTYPES |= {f"float8_{name}": np.dtype("u1") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")}
DTYPES["bfloat16"] = np.dtype("<u2")
FEATURES = {"int8", "skips"}


class Refused(Exception):
    """The folder breaks the rule numbered `rule`."""

    def __init__(self, rule, message):
        super().__init__(f"{message} (rule {rule})")
        self.rule = rule


def require(condition, rule, message):
    if not condition:
        raise Refused(rule, message)


# Manifests and lists


def read_manifest(path, *fields):
    def no_constant(name):
        raise ValueError(f"{name} is not a JSON number")

    try:
        manifest = json.loads(path.read_bytes().decode(), parse_constant=no_constant)
    except ValueError as error:
        raise Refused("1.5", f"{path} is not JSON: {error}") from None
    require(isinstance(manifest, dict), "1.5", f"{path} is not an object")
    require(manifest.get("format_version", 1) == 1, "14.2", f"{path} has a later format version")
    require(set(manifest.get("features", [])) <= FEATURES, "14.2", f"{path} has unknown features")
    require(set(fields) <= set(manifest), "15", f"{path} lacks one of {fields}")
    return manifest


def locate(folder, entry, top):
    require(
        re.fullmatch(rf"{top}(/{ID})+\.parquet", entry["path"]), "1.2", f"{entry['path']} is not under {top}/"
    )
    return folder / entry["path"]


def intact(path, entry):
    return path.is_file() and path.stat().st_size == entry["size"]


def read_list(folder, entry, top="lists"):
    """The table that `entry` names; an empty one for null."""
    if entry is None:
        return pa.table({})
    path = locate(folder, entry, top)
    require(intact(path, entry), "5.7", f"{path} is absent or has another size")
    require(
        xxhash.xxh3_128_hexdigest(path.read_bytes()) == entry["checksum"], "5.7", f"{path} has another checksum"
    )
    table = pq.read_table(pa.BufferReader(path.read_bytes()))
    require(len(table) == entry["rows"], "5.7", f"{path} has another number of rows")
    return table


def check_declaration(cache):
    require(cache["format"] == "featcache", "15", "cache.json is of another format")
    names, axes, types = [], set(), {}
    for column in cache["columns"]:
        names.append(column["name"])
        if tensor := column.get("tensor"):
            encodings = ["bytes", "zstd"] + ["list"] * (tensor["dtype"] in LIST_DTYPES)
            if tensor["dtype"] in ("float32", "float16", "bfloat16") and tensor["encoding"] == "int8":
                allowed = tensor["shape"] and tensor["finite"] and "int8" in cache.get("features", [])
                require(allowed, "3.9", f"{column} needs an axis, finite values and the feature int8")
                encodings.append("int8")
            require(
                tensor["dtype"] in DTYPES and tensor["encoding"] in encodings, "2.4", f"{column} is not allowed"
            )
            require(
                all(isinstance(a, str) or a >= 1 for a in tensor["shape"]), "2.3", f"{column} has an empty axis"
            )
            axes |= {axis for axis in tensor["shape"] if isinstance(axis, str)}
        else:
            types[column["name"]] = column["type"]
    names += axes
    require(
        all(name.isprintable() and name[:1] not in ("", "_") for name in names), "2.6", f"Bad name in {names}"
    )
    require(len({name.lower() for name in names}) == len(names), "2.6", f"A name occurs twice in {names}")
    for field, other in [("key", "binary"), ("partition_by", "bool")]:
        allowed = [*INTEGERS, "string", other]
        require(all(types.get(name) in allowed for name in cache[field]), "2.7", f"{field} has a bad column")
    require(cache["key"], "2.7", "There is no key")


# Digests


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


# Tensors


def content_size(tensor, shape):
    """3.2 and 3.10"""
    if tensor["encoding"] == "int8":
        return math.prod(shape[:-1]) * (shape[-1] + 2 * math.ceil(shape[-1] / 32))
    return math.prod(shape) * DTYPES[tensor["dtype"]].itemsize


def elements(tensor, content, shape):
    if tensor["encoding"] != "int8":
        return np.frombuffer(content, DTYPES[tensor["dtype"]]).reshape(shape)
    stream, products = io.BytesIO(content), []
    for _ in range(math.prod(shape[:-1])):  # 3.10
        for first in range(0, shape[-1], 32):
            scale = np.frombuffer(b"\0\0" + stream.read(2), "<f4")  # A bfloat16 is the upper half of a float32.
            products += list(scale * np.frombuffer(stream.read(min(32, shape[-1] - first)), np.int8))
    exact = np.array(products, "<f4").reshape(shape)
    if tensor["dtype"] != "bfloat16":  # 3.11
        return exact.astype(DTYPES[tensor["dtype"]])
    upper, lower = np.divmod(exact.view("<u4"), 0x10000)
    return (upper + ((lower > 0x8000) | ((lower == 0x8000) & (upper % 2 == 1)))).astype("<u2")


# Data files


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


# Caches


class Cache:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.manifest = read_manifest(
            self.folder / "cache.json", "format", "uuid", "columns", "key", "partition_by"
        )
        check_declaration(self.manifest)
        self.types = {column["name"]: column["type"] for column in self.manifest["columns"] if "type" in column}
        self.tensors = {
            column["name"]: column["tensor"] for column in self.manifest["columns"] if "tensor" in column
        }
        axes = {
            axis: None for tensor in self.tensors.values() for axis in tensor["shape"] if isinstance(axis, str)
        }
        sized = [
            name for name, tensor in self.tensors.items() if tensor["nullable"] or tensor["encoding"] == "zstd"
        ]
        # The columns of a data file that lie beside the tensors.
        self.beside = [
            *self.types,
            *axes,
            *(f"_size_{name}" for name in sized),
            "_stamp",
            "_base",
            "_writer",
            "_digest",
        ]

    def key(self, row):
        return tuple(row[name] for name in self.manifest["key"])

    def ids(self, folder, pattern):
        """The sorted names of the manifests in a folder, which need not exist."""
        return sorted(
            path.stem for path in self.folder.glob(f"{folder}/*.json") if re.fullmatch(pattern, path.stem)
        )

    def head(self):
        return max(map(int, self.ids("versions", "[0-9]{10}")), default=0)

    def version(self, number):
        fields = ["version", "closed", "keys", "snapshot", "pending", "absorbed", "condemned"]
        if number == 0:
            return dict.fromkeys(fields) | {"version": 0, "closed": False}
        path = self.folder / f"versions/{number:010}.json"
        require(path.exists(), "5.7", f"{path} is absent")
        version = read_manifest(path, *fields)
        require(version["version"] == number, "5.1", f"{path} holds version {version['version']}")
        declared = "skips" in version.get("features", []) or not (version["snapshot"] or {}).get("skipped")
        require(declared, "5.8", f"{path} lists skipped keys, and does not declare the feature skips")
        return version

    def listed(self, entry):
        return read_list(self.folder, entry).to_pylist()

    def snapshot(self, number=None):
        """The rows of a complete version, by default the head."""
        version = self.version(self.head() if number is None else number)
        keys = version["keys"] and version["keys"]["path"]
        complete = version["snapshot"] and version["snapshot"]["keys"] == keys
        require(complete, "5.3", f"Version {version['version']} of {self.folder} is not complete")
        return Snapshot(self, version["snapshot"], version["keys"])

    def state(self):
        """The head, and each commit that is not merged (7.5). Of an absorbed one, only `files` is left."""
        while True:
            version = self.version(self.head())
            absorbed = {row["name"] for row in self.listed(version["absorbed"])}
            commits = {}
            for entry in self.listed(version["pending"]):
                commits.setdefault(entry["commit"], {"files": []})["files"].append(entry)
            try:
                for name in set(self.ids("commits", ID)) - absorbed:
                    commits[name] = read_manifest(self.folder / f"commits/{name}.json", "kind", "files")
            except FileNotFoundError:
                continue
            if self.head() == version["version"]:
                return version, commits

    def skips(self, version, commits):
        """The key and `_base` of every skip (8.7)."""
        rows = self.listed((version["snapshot"] or {}).get("skipped"))
        rows += [row for row in self.listed(version.get("failures")) if row.get("_skip")]
        yield from ((self.key(row), row["_base"]) for row in rows)
        binary = [self.types[name] == "binary" for name in self.manifest["key"]]
        for failure in itertools.chain(*(commit.get("failures", []) for commit in commits.values())):
            if failure.get("skip"):  # 6.3
                values = zip(failure["key"], binary, strict=True)
                yield (
                    tuple(bytes.fromhex(value) if hexed else value for value, hexed in values),
                    failure["base"],
                )

    def missing(self):
        """The sorted keys that a merge would lack (8.3), as tuples."""
        version, commits = self.state()
        condemned = {row["name"] for row in self.listed(version["condemned"])}
        entries = {self.key(row): row for row in self.listed(version["keys"])}

        def sound(file):
            return intact(locate(self.folder, file, "data"), file) and file["path"] not in condemned

        stored = []  # Each row, and whether its file is sound.
        if snapshot := version["snapshot"]:
            sounds = [sound(file) for file in self.listed(snapshot["files"])]
            stored += [(row, sounds[row["_file"]]) for row in self.listed(snapshot["index"])]
        for files in (commit["files"] for commit in commits.values()):
            if all(map(sound, files)):  # 6.4
                for file in files:
                    table = DataFile(self, file).parquet.read([*self.manifest["key"], "_base", "_stamp"])
                    stored += [(row, True) for row in table.to_pylist()]

        needed, live = {key for key, entry in entries.items() if entry["_wanted"]}, set()
        for row, is_sound in stored:  # 8.1
            entry = entries.get(self.key(row), {"_wanted": False, "_since": 0, "_stamp": None})
            stale = entry["_wanted"] and len({row["_stamp"], entry["_stamp"]} - {None}) == 2
            if row["_base"] >= entry["_since"] and not stale and (entry["_wanted"] or not version["closed"]):
                (live if is_sound else needed).add(self.key(row))
        skipped = {
            key
            for key, base in self.skips(version, commits)
            if key in entries and entries[key]["_wanted"] and base >= entries[key]["_since"]
        }
        return sorted(needed - live - skipped)  # Python orders text by code point, as UTF-8 orders its bytes.


class Snapshot:
    """A sequence of rows in storage order, so that `snapshot[address]` is a row."""

    def __init__(self, cache, entry, keys):
        self.cache, self.entry, self.keys = cache, entry, keys
        # The reason for each wanted key that has no row (5.8).
        self.skipped = {cache.key(row): row["_reason"] for row in cache.listed(entry.get("skipped"))}
        self.files = [DataFile(cache, file) for file in cache.listed(entry["files"])]
        self.groups = [(file, group) for file in self.files for group in range(len(file.ends))]
        self.starts = [0, *itertools.accumulate(file.entry["groups"][group] for file, group in self.groups)]
        self.group = functools.lru_cache(16)(DataFile.rows)

    def __len__(self):
        return self.starts[-1]

    def __getitem__(self, address):
        if not 0 <= address < len(self):
            raise IndexError(address)
        place = bisect.bisect_right(self.starts, address) - 1
        return self.group(*self.groups[place])[address - self.starts[place]]

    def check(self):
        """Read every row, and check that the index, `content` and `order` describe just these (5.5)."""
        index, key = read_list(self.cache.folder, self.entry["index"]), self.cache.key
        entries = index.to_pylist()
        firsts = [0, *itertools.accumulate(file.entry["rows"] for file in self.files)]
        addresses = [firsts[entry["_file"]] + entry["_row"] for entry in entries]
        found = sorted((key(row), row["_digest"], address) for address, row in enumerate(self))
        listed = [
            (key(entry), entry["_digest"], address) for entry, address in zip(entries, addresses, strict=True)
        ]
        require(found == listed, "5.5", "The index does not match the rows")
        require(len({key(entry) for entry in entries}) == len(entries), "5.5", "A key occurs twice")
        if self.skipped:
            wanted = [key(row) for row in self.cache.listed(self.keys) if row["_wanted"]]
            accounted = sorted([*map(key, entries), *self.skipped])
            require(
                accounted == wanted, "5.8", "The rows and the skipped keys are not the wanted keys, once each"
            )
        parts = [records(index[name], self.cache.types[name]) for name in self.cache.manifest["key"]]
        content = b"".join(itertools.chain(*zip(*parts, records(index["_digest"], "binary"), strict=True)))
        for field, data in [("content", content), ("order", b"".join(map(count, addresses)))]:
            require(xxhash.xxh3_128_hexdigest(data) == self.entry[field], "5.5", f"The {field} hash is another")


# Plans


class Plan:
    """A sequence of examples, so that `plan[position]` is a dict of columns and fetched tensors."""

    def __init__(self, folder):
        folder = Path(folder)
        self.manifest = read_manifest(
            folder / "plan.json", "format", "examples", "sources", "fetches", "stages"
        )
        require(self.manifest["format"] == "featcache-plan", "15", "plan.json is of another format")
        self.examples = read_list(folder, self.manifest["examples"], "examples")
        require(
            sum(stage["rows"] for stage in self.manifest["stages"]) == len(self), "11.6", "Stages do not add up"
        )
        self.sources = []
        for source in self.manifest["sources"]:
            cache = Cache(folder / source["path"])
            require(cache.manifest["uuid"] == source["uuid"], "11.2", f"{cache.folder} is another cache")
            snapshot = cache.snapshot(source["version"])
            same = all(snapshot.entry[field] == source[field] for field in ("content", "order"))
            require(same, "11.2", f"Version {source['version']} of {cache.folder} is another snapshot")
            self.sources.append(snapshot)

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, position):
        if not 0 <= position < len(self):
            raise IndexError(position)
        [row] = self.examples.slice(position, 1).to_pylist()
        example = {column["name"]: row[column["name"]] for column in self.manifest["columns"]}
        for fetch in self.manifest["fetches"]:
            reference = [
                row[f"{field}:{fetch['name']}"] for field in ["_row", *["_start", "_stop"] * fetch["spanned"]]
            ]
            if reference[0] is None or not fetch["listed"]:
                value = self.fetch(fetch, *reference)
            else:
                value = [self.fetch(fetch, *item) for item in zip(*reference, strict=True)]
                if fetch["concat"]:
                    value = np.concatenate(
                        [item for item in value if item is not None] or [self.nothing(fetch)]
                    )
            example[fetch["name"]] = value
        return example

    def fetch(self, fetch, row, start=None, stop=None):
        """11.3 and 11.4"""
        if row is None:
            return None
        for part in fetch["parts"]:
            snapshot = self.sources[part["source"]]
            if 0 <= row < len(snapshot):
                break
            row -= len(snapshot)
        else:
            raise Refused("11.3", f"A _row of {fetch['name']} is out of range")
        value = snapshot[row][part["column"]]
        if value is None:
            return None
        if value.ndim:
            start, stop = start or 0, len(value) if stop is None else stop
            require(0 <= start <= stop <= len(value), "11.3", f"A span of {fetch['name']} is out of range")
            value = value[start : stop : part["stride"]]
        return convert(value, snapshot.cache.tensors[part["column"]]["dtype"], fetch["dtype"])

    def nothing(self, fetch):
        """What joining no values gives (11.4)."""
        part = fetch["parts"][0]
        shape = self.sources[part["source"]].cache.tensors[part["column"]]["shape"]
        return np.empty(
            [0, *(0 if isinstance(axis, str) else axis for axis in shape[1:])], DTYPES[fetch["dtype"]]
        )

    def epoch(self, *, batch_size, seed=0, epoch=0, shuffle=True, rank=0, ranks=1, drop=False):
        """The positions that `rank` takes at each step (12.3 and 12.4), with the full shuffle or none."""
        first, batch = 0, batch_size * ranks
        for segment, n in enumerate(stage["rows"] for stage in self.manifest["stages"] if stage["rows"]):
            k = order_key(seed, epoch, 0, segment)
            for start in range(0, n - n % batch if drop else n, batch):
                slots = range(start, min(start + batch, n))
                share, extra = divmod(len(slots), ranks)
                mine = slots[rank * share + min(rank, extra) :][: share + (rank < extra)] or [
                    slots[rank % len(slots)]
                ]
                yield [first + (permute(slot, n, k) if shuffle else slot) for slot in mine]
            first += n


def convert(value, stored, wanted):
    if stored == wanted:
        return value
    if stored == "bfloat16":
        value, stored = (value.astype("<u4") << 16).view("<f4"), "float32"
    if wanted == "bfloat16" and stored == DTYPES[stored].name:
        return (value.astype("<f4").view("<u4") >> 16).astype("<u2")
    if stored != DTYPES[stored].name or wanted != DTYPES[wanted].name:
        raise NotImplementedError(f"This example does not convert {stored} to {wanted}.")
    return value.astype(DTYPES[wanted])


# Order

G, A, B, WORD = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 2**64


def order_key(*values):
    """12.1"""
    k = 0
    for value in values:
        k = ((k + G) ^ value) % WORD
        k = (k ^ k >> 30) * A % WORD
        k = (k ^ k >> 27) * B % WORD
        k ^= k >> 31
    return k


def permute(i, n, k):
    """12.2"""

    def f(x, r, m):
        x = (x + k + r * G) * A % WORD
        x = (x ^ x >> 32) * B % WORD
        return (x >> 32) * m >> 32

    w = math.isqrt(n - 1) + 1
    h = -(-n // w)
    while True:
        high, low = divmod(i, w)
        for r in range(0, 8, 2):
            low = (low + f(high, r, w)) % w
            high = (high + f(low, r + 1, h)) % h
        i = high * w + low
        if i < n:
            return i


def main(folder):
    if (Path(folder) / "plan.json").exists():
        rows = Plan(folder)
    elif missing := Cache(folder).missing():
        sys.exit(f"{len(missing)} keys are missing, such as {missing[:5]}")
    else:
        rows = Cache(folder).snapshot()
        rows.check()
    print(len(rows), "rows")
    for row in itertools.islice(rows, 5):
        print({name: getattr(value, "shape", value) for name, value in row.items() if not name.startswith("_")})


if __name__ == "__main__":
    try:
        main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
    except (Refused, FileNotFoundError) as refusal:
        sys.exit(str(refusal))
