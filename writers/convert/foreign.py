"""Sources whose files are not their rows, and the way to bring each of them in."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Sequence

from featcache.format.errors import CacheError
from featcache.writers.importers.inputs import Input

CACHE_REMEDY = (
    "To store its tensors in another way, give its folder alone, with tensor_encoding= (--tensor-encoding) and no "
    "other option. To copy it as it is, use `featcache copy`."
)
_AS_PARQUET = 'pyarrow.parquet.write_table({}, "table.parquet")'
# A file that marks such a table, from its folder; and the code that writes its current rows.
_TABLES = {
    "Lance": (r"_versions/[^/]*\.manifest", _AS_PARQUET.format("lance.dataset(folder).to_table()")),
    "Delta": (r"_delta_log/.*", _AS_PARQUET.format("deltalake.DeltaTable(folder).to_pyarrow_table()")),
    "Iceberg": (
        r"metadata/(v\d+|\d+-[-0-9a-f]+)(\.gz)?\.metadata\.json(\.gz)?",
        _AS_PARQUET.format("catalog.load_table(name).scan().to_arrow()"),
    ),
    "Hudi": (r"\.hoodie/hoodie\.properties", 'spark.read.format("hudi").load(folder).write.parquet("table")'),
    "Paimon": (r"snapshot/snapshot-\d+", 'spark.read.format("paimon").load(folder).write.parquet("table")'),
}
_MARKED_IN = ("_versions", "_delta_log", "metadata", ".hoodie", "snapshot")

# The names of a format's files, and a program that caches them. `{}` stands for the file or folder.
RECIPES = {
    "Kaldi": (
        r"(.*\.scp)|.*\.ark(\.gz)?",
        """\
import kaldiio
table = kaldiio.load_scp({})  # the .scp file that lists the archives
keys = list(table)
encode = lambda batch: {{"features": [table[key] for key in batch]}}
fc.cached(keys, encode, "cache", key={{"key": keys}}, collate_fn=list)""",
    ),
    "TFRecord": (
        r"(.*\.tfrec(ords?)?(-\d+-of-\d+)?(\.gz)?)",
        """\
from tfrecord.reader import tfrecord_loader
records = list(tfrecord_loader({}, None))  # in memory, since TFRecord has no index
fc.cached(records, None, "cache")""",
    ),
    "Mosaic MDS": (
        r"(.*)/[^/]*\.mds(\.\w+)?",
        """\
from streaming import StreamingDataset
data = StreamingDataset(local={}, batch_size=1)
fc.cached(range(data.size), lambda batch: [data[i] for i in batch], "cache", collate_fn=list)""",
    ),
    "LitData": (
        r"(.*)/chunk-\d+-\d+(\.\w+)?\.bin",
        """\
from litdata import StreamingDataset
data = StreamingDataset({})
fc.cached(range(len(data)), lambda batch: [data[i] for i in batch], "cache", collate_fn=list)""",
    ),
    "Zarr": (
        r"(.*\.zarr\.zip)|(.*)/(zarr\.json|\.zarray|\.zgroup)",
        """\
import zarr
array = zarr.open({}, mode="r")  # of a group, take one array: zarr.open(...)["name"]
encode = lambda batch: {{"features": array.oindex[batch]}}
fc.cached(range(array.shape[0]), encode, "cache", collate_fn=list)""",
    ),
}


def refuse_foreign(files: Sequence[Input]) -> None:
    """If `files` are in a format that only its own library reads, raise with the program that caches them."""
    for format, (pattern, program) in RECIPES.items():
        if matches := [match for file in files if (match := re.fullmatch(pattern, file.location))]:
            # The outermost folder, or the file that lists the others.
            paths = [match[1] or match[2] for match in matches if match[1] or format == "Zarr"]
            lines = program.format(repr(min(paths, key=len, default="feats.scp"))).splitlines()
            raise CacheError(
                f"{matches[0][0]} is in the {format} format, which featcache does not import. "
                "Cache it through its own reader:\n\n"
                + "\n".join(f"    {line}" for line in ["import featcache as fc", *lines])
            )


def table_format_notes(inputs: Sequence[Input]) -> list[str]:
    """A table's or a cache's folder also holds replaced and deleted rows. Its files may be named, but not found."""
    notes = []
    for folder, format in dict(_tables_around(inputs)).items():
        if format == "featcache":
            problem = f"{folder} is a cache already, and its files may hold replaced rows. {CACHE_REMEDY}"
        else:
            problem = (
                f"{folder} is a table in the {format} format, whose files may hold replaced and deleted rows. "
                f"Write its current rows as plain Parquet, and import that: {_TABLES[format][1]}"
            )
        if any(file.found for file in inputs if file.location.startswith(f"{folder}/")) or format == "Lance":
            raise CacheError(problem)
        notes.append(problem)
    return notes


def _tables_around(inputs: Sequence[Input]) -> Iterator[tuple[str, str]]:
    """Folders and their formats, from the source's own files and, on a disk, from the folders above them."""
    paths = [file.location for file in inputs if file.found]
    for file in inputs:
        if file.found and file.base == "cache.json" and re.search(rb'"format": ?"featcache"', file.read(4096)):
            yield posixpath.dirname(file.location), "featcache"
    above = set[str]()
    for file in inputs:
        folder = file.location if file.store is None and file.base.endswith((".parquet", ".lance")) else "/"
        while (folder := os.path.dirname(folder)) not in above and folder != "/":
            above.add(folder)
            if os.path.basename(folder) == "data" and os.path.isdir(f"{folder}/../versions"):
                yield from [(os.path.dirname(folder), "featcache")] * os.path.isfile(f"{folder}/../cache.json")
            for name in _MARKED_IN:
                if os.access(marks := f"{folder}/{name}", os.R_OK) and os.path.isdir(marks):
                    paths += [f"{marks}/{mark}" for mark in os.listdir(marks)]
    for format, (mark, _) in _TABLES.items():
        pattern = re.compile(f"(.*)/{mark}")
        yield from ((match[1], format) for match in map(pattern.fullmatch, paths) if match)
