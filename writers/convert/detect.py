"""Which format a source is in and which of its files hold rows, and the signs that a detected format is wrong."""

from __future__ import annotations

import json
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from featcache.format.errors import SHOWN, CacheError, SchemaError, brief, choices, count, some
from featcache.writers.convert.column_types import ColumnType
from featcache.writers.convert.source_files import FORMATS, SourceFiles
from featcache.writers.importers import hdf5
from featcache.writers.importers.interface import (
    GO_ON,
    INDEX,
    NAME,
    VALUE,
    ReadOptions,
    decoding,
)
from featcache.writers.importers.megatron import MAGIC, partner
from featcache.writers.importers.npy import RAW_REMEDY
from featcache.writers.tables.folders import hive_columns, shard_gaps, table_format_notes
from featcache.writers.tables.inputs import Input, beside

_ONLY_BY_NAME = ("dict", "columns", "raw")
"""The formats that are never detected."""
_MAGIC = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x93NUMPY": "array",
    b"\x89HDF": "hdf5",
}
_FOREIGN = {
    "Kaldi": r".*\.(scp|ark(\.gz)?)",
    "TFRecord": r".*\.tfrec(ords?)?(-\d+-of-\d+)?(\.gz)?",
    "Mosaic MDS": r".*\.mds(\.\w+)?",
    "LitData": r"chunk-\d+-\d+(\.\w+)?\.bin",
    "Zarr": r".*\.zarr\.zip|zarr\.json|\.zarray|\.zgroup",
}
"""The names of files that only their format's own library reads."""
_SAVED_DATASET = ("state.json", "dataset_info.json", "dataset_dict.json")
MANY_COLUMNS = 8
FEW_ROWS = 32
"""An HDF5 file with no more groups and datasets than this may be one slide or episode."""
LONG = 1_000
"""HDF5 datasets that share a length of at least this, and of at least their number, may be columns."""
_OTHER_READINGS = {
    "webdataset": " A sample's name ends at the first dot, so files with more dots in their names become one sample. "
    "If they are separate samples, replace those dots and make the archive again.",
    "tensors": ' If each entry of a file is a row, give format="dict"; if each is a column, format="columns".',
    "hdf5": ' If each dataset is a row, give format="dict"; if each is a column, format="columns"; and if each file '
    'is a row, format="tensors".',
}


def detect(
    inputs: Sequence[Input], format: str | None, options: ReadOptions, key: tuple[str, ...], earlier: Any
) -> SourceFiles:
    """`earlier` is the format of the import that created the cache. It is used again if any file suits it."""
    if format is not None and format not in list(FORMATS):
        raise CacheError(f"{brief(format)} is not a format that can be imported. {choices(format, FORMATS)}")
    notes = table_format_notes(inputs)
    format = format or ("raw" if options.dtype or options.shape else "array" if options.offsets else None)
    if format is None and earlier in list(FORMATS) and any(_fits(file, earlier) for file in inputs):
        format = earlier
    if format == "array" and options.offsets and not any(_fits(file, format) for file in inputs):
        raise SchemaError(
            'Only a .npy file says what it holds. Give the dtype of any other, as in dtype="uint16".'
        )
    if format is None:
        _refuse_foreign([file for file in inputs if not file.found])
    if format in (None, "megatron"):
        pairs = (partner(f) if not f.found and f.base.lower().endswith(".bin") else f for f in inputs)
        inputs = list({file.location: file for file in pairs}.values())
    saved = _saved_datasets(inputs) if format in (None, "arrow") else []
    name = "arrow" if saved else format or _format_of(inputs)
    for option in options.given().keys() - FORMATS[name].options:
        users = " and ".join(other for other in FORMATS if option in FORMATS[other].options)
        raise CacheError(f"{option} is an option for {users} files, but the source is {name}. Leave it out.")
    files = saved or [file for file in inputs if not file.found or _fits(file, name)]
    if not files:
        raise CacheError(
            f"The source has no {', '.join(FORMATS[name].suffixes)} files, only "
            f"{some([file.name for file in inputs])}. Check the path and the format."
        )
    if format is None and name == "hdf5" and key != (INDEX,) and _repeat_names(files):
        name = "tensors"
    read = {each.location for file in files for each in (file, *FORMATS[name].companions(file))}
    others = [f for f in inputs if f.location not in read and not (saved and f.base in _SAVED_DATASET)]
    splits = bool(saved) and any(file.base == "dataset_dict.json" for file in inputs)
    notes += _gap_notes(files, name, options.on_missing)
    left_out = [file.name for file in others if not _is_litter(file)]
    return SourceFiles(name, files, _labels(files, name, splits), left_out, options, notes)


def _refuse_foreign(files: Sequence[Input]) -> None:
    for format, pattern in _FOREIGN.items():
        if found := next((file for file in files if re.fullmatch(pattern, file.base)), None):
            raise CacheError(
                f"{found.location} is in the {format} format, which featcache does not import. Read it with its own "
                'library, and give the items to fc.cached. The manual\'s page "Import and export" has the program.'
            )


def _repeat_names(files: Sequence[Input]) -> bool:
    """Whether HDF5 files hold the same names, as with one file for each slide. Those names then cannot be keys."""
    if len(files) < 2:
        return False
    names = []
    for file in files[:2]:
        with decoding(file.location):
            names.append(hdf5.row_names(file))
    return not names[0].isdisjoint(names[1])


def _gap_notes(files: Sequence[Input], name: str, on_missing: str) -> list[str]:
    """Raises if a shard is known to be missing. A single file that the user names is not checked."""
    if len(files) == 1 and not files[0].found:
        return []
    gaps = shard_gaps(files, numbered=name != "tensors")
    if on_missing == "error" and (known := [gap.text for gap in gaps if gap.certain]):
        raise CacheError(f"The source {known[0]}. Fetch what is missing. {GO_ON}")
    notes = [f"The source {gap.text}. Importing again adds any that arrive." for gap in gaps[: 2 * SHOWN]]
    if len(gaps) > len(notes):
        notes.append(f"So do {len(gaps) - len(notes):,} more series of shards.")
    return notes


def _is_litter(file: Input) -> bool:
    return file.base in ("_SUCCESS", ".DS_Store", ".gitattributes") or bool(re.match(r"\..*\.crc$", file.base))


def _fits(file: Input, name: str) -> bool:
    fits = file.base.lower().endswith(FORMATS[name].suffixes) and not (file.found and file.base[0] == ".")
    # Other tools keep an .idx beside each tar.
    return fits and (name != "megatron" or not file.found or file.read(len(MAGIC)) == MAGIC)


def _format_of(inputs: Sequence[Input]) -> str:
    if len(inputs) == 1 and not inputs[0].found and _fits(inputs[0], "array"):
        return "array"
    found: dict[str, list[str]] = {}
    usual = [name for name in FORMATS if name not in _ONLY_BY_NAME]
    for file in inputs:
        with decoding(file.location):
            name = next((name for name in usual if _fits(file, name)), None if file.found else "")
            if name is not None:
                found.setdefault(name or _sniff(file), []).append(file.name)
    if len(found) == 1:
        return next(iter(found))
    if not found:
        _refuse_foreign(inputs)
        raw = any(_fits(file, "raw") for file in inputs)
        raise CacheError(
            f"None of the source's files ({some([file.name for file in inputs])}) is of a kind that can be "
            f"imported. Name the files themselves, and give their format: {', '.join(FORMATS)}."
            + (f" {RAW_REMEDY}" if raw else "")
        )
    kinds = "; ".join(
        f"{name}: {count(len(files), 'file')}, {brief(files[0])}" for name, files in found.items()
    )
    raise CacheError(
        f"The source holds several formats ({kinds}). Give the format to import, or name its files. If a table "
        "describes the rows of the other files, give it as index=."
    )


def _sniff(file: Input) -> str:
    head = file.read(512)
    if head[257:262] == b"ustar":
        return "webdataset"
    text = "jsonl" if file.base.lower().endswith((".json", ".json.gz")) or head.lstrip()[:1] == b"{" else "csv"
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), text)


def _saved_datasets(inputs: Sequence[Input]) -> list[Input]:
    """The files of `save_to_disk`. Other Arrow files beside them are leftovers of `map`, `filter` or older splits."""
    files = []
    splits = {}
    for listing in (file for file in inputs if file.found and file.base == "dataset_dict.json"):
        with decoding(listing.location):
            splits[posixpath.dirname(listing.name)] = json.loads(listing.read())["splits"]
    for state in (file for file in inputs if file.found and file.base == "state.json"):
        parent, split = posixpath.split(posixpath.dirname(state.name))
        if split and split not in splits.get(parent, [split]):
            continue
        with decoding(state.location):
            if b'"_data_files"' in (content := state.read()):
                names = [entry["filename"] for entry in json.loads(content)["_data_files"]]
                files += [beside(state, posixpath.basename(name)) for name in names]
    return files


def _labels(files: Sequence[Input], name: str, splits: bool) -> list[dict[str, str | None]]:
    if name == "tensors":
        return [{}] * len(files)
    if splits:
        return [{"split": posixpath.dirname(file.name)} for file in files]
    return [hive_columns(file) for file in files]


def other_readings(format: str) -> str:
    """A sentence to add to a message, where the files could have been meant in another way."""
    return _OTHER_READINGS.get(format, "")


def refuse_folded_rows(
    source: SourceFiles, fields: Mapping[str, ColumnType], rows: int, key: tuple[str, ...]
) -> None:
    """Raises if some columns look like rows, or the rows like columns. Naming the format overrides these signs."""
    format = source.name
    named_file = len(source.files) == 1 and not source.files[0].found
    once = [name for name, field in fields.items() if field.present == 1 and name != NAME]
    if format == "webdataset":
        members = {name.partition("/")[0] for name in once}
        numbered = {name.partition("/")[0] for name in fields if re.match(r"\d[^/]*\.", name)}
        dotted = sorted(member for member in members | numbered if "." in member)
        suffixes = Counter(member.rpartition(".")[2] for member in dotted)
        suspects = [member for member in dotted if suffixes[member.rpartition(".")[2]] > 1]
    elif format == "tensors":
        # A list of tuples or dicts of tensors is more often a list of examples than a part of one.
        listed = [name for name in fields if re.search(r"\.[1-9]\d*\.", name)]
        # The columns of one row seldom have one dtype and rank. The entries of a dict of features always do.
        alike = len(once) >= MANY_COLUMNS and len({fields[name].arrays for name in once} - {None}) == 1
        suspects = listed or (once if alike or (named_file and len(once) > 1) else [])
    elif format == "hdf5":
        if _rows_may_be_columns(source, fields.get(VALUE), rows, key):
            raise _folded(format, rows, "named after groups or datasets that may be columns")
        suspects = once if len(once) >= max(2, len(fields) - 1) else []
    else:
        suspects = []
    if suspects:
        raise _folded(format, rows, f"with columns like {some(suspects)}")


def _rows_may_be_columns(
    source: SourceFiles, datasets: ColumnType | None, rows: int, key: tuple[str, ...]
) -> bool:
    """`datasets` describes those HDF5 rows that are datasets and not groups, if there are any."""
    in_folder = source.files[0].found
    # Where several files must have different names for their rows, those names are keys.
    few = rows <= FEW_ROWS * len(source.files) and (len(source.files) == 1 or key == (INDEX,))
    if datasets is None:
        return few and in_folder and rows == len(source.files)
    shortest, longest = datasets.sizes.get(0, (0, 1))
    if shortest == longest >= max(LONG, rows):
        return True
    parallel = shortest == longest and any(low < high for low, high in datasets.sizes.values())
    return few and (in_folder or parallel or datasets.present < rows)


def _folded(format: str, rows: int, how: str) -> SchemaError:
    return SchemaError(
        f"The source gives {count(rows, 'row')} {how}.{other_readings(format)} If that is right as it is, give "
        f'format="{format}".'
    )
