"""Manifests, and the lists that they name (sections 1 and 5)."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

ID = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
FEATURES = {"int8", "skips", "edge", "unnest"}


class Refused(Exception):
    """The folder breaks the rule numbered `rule`."""

    def __init__(self, rule, message):
        super().__init__(f"{message} (rule {rule})")
        self.rule = rule


def require(condition, rule, message):
    if not condition:
        raise Refused(rule, message)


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
    path = folder / entry["path"]
    require(path.resolve().is_relative_to(folder.resolve()), "1.2", f"A link leads {path} outside its folder")
    return path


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
