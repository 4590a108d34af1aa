"""Which format a source is in, which of its files hold rows, and what their paths say about those rows."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from featcache.format.errors import CacheError, brief, choices, count, some
from featcache.writers.convert.foreign import refuse_foreign, table_format_notes
from featcache.writers.convert.shards import shard_notes
from featcache.writers.importers import hdf5
from featcache.writers.importers.arrow_files import ARROW, PARQUET
from featcache.writers.importers.inputs import Input, beside
from featcache.writers.importers.interface import Format, ReadOptions, decoding
from featcache.writers.importers.megatron import MAGIC, MEGATRON, partner
from featcache.writers.importers.npy import ARRAY, RAW, RAW_REMEDY
from featcache.writers.importers.tensor_files import DICT, TENSORS
from featcache.writers.importers.text_files import CSV, JSON_LINES
from featcache.writers.importers.webdataset import WEBDATASET

FORMATS = {
    "webdataset": WEBDATASET,
    "tensors": TENSORS,
    "array": ARRAY,
    "parquet": PARQUET,
    "arrow": ARROW,
    "megatron": MEGATRON,
    "jsonl": JSON_LINES,
    "csv": CSV,
    "hdf5": hdf5.GROUPS,
    "dict": DICT,
    "columns": hdf5.COLUMNS,
    "raw": RAW,
}
_ONLY_BY_NAME = ("dict", "columns", "raw")
"""The formats that are never detected."""
_MAGIC = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x93NUMPY": "array",
    b"\x89HDF": "hdf5",
}
_SAVED_DATASET = ("state.json", "dataset_info.json", "dataset_dict.json")


@dataclass(frozen=True, slots=True)
class SourceFiles:
    name: str
    """The name of its format."""
    files: list[Input]
    labels: list[dict[str, str | None]]
    """For each file, the columns that its path gives to all its rows."""
    left_out: list[str]
    options: ReadOptions
    notes: list[str]

    @property
    def format(self) -> Format:
        return FORMATS[self.name]

    def inputs(self, number: int) -> list[Input]:
        """All that is read for one of `files`."""
        return [self.files[number], *self.format.companions(self.files[number])]


def detect(inputs: Sequence[Input], format: str | None, options: ReadOptions) -> SourceFiles:
    if format is not None and format not in list(FORMATS):
        raise CacheError(f"{brief(format)} is not a format that can be imported. {choices(format, FORMATS)}")
    notes = table_format_notes(inputs)
    format = format or ("raw" if options.dtype or options.shape else None)
    if format is None:
        refuse_foreign([file for file in inputs if not file.found])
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
    read = {each.location for file in files for each in (file, *FORMATS[name].companions(file))}
    others = [f for f in inputs if f.location not in read and not (saved and f.base in _SAVED_DATASET)]
    splits = bool(saved) and any(file.base == "dataset_dict.json" for file in inputs)
    notes += shard_notes(files, others, shards=name != "tensors")
    left_out = [file.name for file in others if not _is_litter(file)]
    return SourceFiles(name, files, _labels(files, name, splits), left_out, options, notes)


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
    if len(found) > 1 and all(file.found for file in inputs if _fits(file, "hdf5")):
        found.pop("hdf5", None)  # Beside other data, HDF5 files are left out with a note, as they always were.
    if len(found) == 1:
        return next(iter(found))
    if not found:
        refuse_foreign(inputs)
        raw = any(_fits(file, "raw") for file in inputs)
        raise CacheError(
            f"None of the source's files ({some([file.name for file in inputs])}) is of a kind that can be "
            f"imported. Name the files themselves, and give their format: {', '.join(FORMATS)}."
            + f" {RAW_REMEDY}"
            * raw
        )
    kinds = "; ".join(
        f"{name}: {count(len(files), 'file')}, {brief(files[0])}" for name, files in found.items()
    )
    raise CacheError(
        f"The source holds several formats ({kinds}). Give the format to import, or name its files."
    )


def _sniff(file: Input) -> str:
    head = file.read(512)
    if head[257:262] == b"ustar":
        return "webdataset"
    text = "jsonl" if file.base.lower().endswith((".json", ".json.gz")) or head.lstrip()[:1] == b"{" else "csv"
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), text)


def _saved_datasets(inputs: Sequence[Input]) -> list[Input]:
    """The files of `save_to_disk`. Other Arrow files beside them are leftovers of `map`, `filter` or older splits."""
    files, splits = [], {}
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
    labels: list[dict[str, str | None]] = []
    for file in files:
        pairs = re.findall(r"([^/=]+)=([^/]*)/", file.name)
        labels.append({unquote(n): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for n, v in pairs})
    # Shards differ by a number or an id. Other differences, such as train and test, must stay visible.
    kinds = {re.sub(r"[^/=]+=[^/]*/|[0-9a-f-]{8,}|[0-9]+", "", file.name) for file in files}
    if len(kinds) > 1 or (name == "megatron" and len(files) > 1):
        return [label | {"source_file": file.name} for label, file in zip(labels, files, strict=True)]
    return labels
