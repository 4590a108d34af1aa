"""A cache's versions, its missing keys and its snapshots (sections 5 to 8)."""

import bisect
import functools
import itertools
import math
import re
from pathlib import Path

import xxhash

from .data_files import DataFile
from .declaration import check_declaration
from .digests import count, records
from .manifests import ID, intact, locate, read_list, read_manifest, require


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
        """The snapshot of a complete version, by default the head, or the one that version `number` made."""
        version = self.version(self.head() if number is None else number)
        keys = version["keys"] and version["keys"]["path"]
        complete = version["snapshot"] and version["snapshot"]["keys"] == keys
        asked_for = version["snapshot"] and version["snapshot"]["version"] == number
        require(complete or asked_for, "5.3", f"Version {version['version']} of {self.folder} is not complete")
        # An old version's key list may have been trimmed (5.10).
        has_keys = complete and keys and locate(self.folder, version["keys"], "lists").exists()
        return Snapshot(self, version["snapshot"], version["keys"] if has_keys else None)

    def lists_of(self, snapshot):
        """A snapshot's file list and index, as tables. If they were trimmed, they are part of its heir's (5.10)."""
        heir = snapshot
        if not all(locate(self.folder, snapshot[name], "lists").exists() for name in ("files", "index")):
            for number in range(snapshot["version"] + 1, self.head() + 1):
                later = self.version(number)["snapshot"]
                if later and later.get("extends", math.inf) <= heir["version"]:  # 5.9
                    heir = later
        files, index = read_list(self.folder, heir["files"]), read_list(self.folder, heir["index"])
        if heir is snapshot:
            return files, index
        n = snapshot["files"]["rows"]
        return files[:n], index.filter(index["_file"].to_numpy() < n)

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
        files, self.index = cache.lists_of(entry)
        self.files = [DataFile(cache, file) for file in files.to_pylist()]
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
        index, key = self.index, self.cache.key
        entries = index.to_pylist()
        firsts = [0, *itertools.accumulate(file.entry["rows"] for file in self.files)]
        addresses = [firsts[entry["_file"]] + entry["_row"] for entry in entries]
        found = sorted((key(row), row["_digest"], address) for address, row in enumerate(self))
        listed = [
            (key(entry), entry["_digest"], address) for entry, address in zip(entries, addresses, strict=True)
        ]
        require(found == listed, "5.5", "The index does not match the rows")
        require(len({key(entry) for entry in entries}) == len(entries), "5.5", "A key occurs twice")
        if self.skipped and self.keys:
            wanted = [key(row) for row in self.cache.listed(self.keys) if row["_wanted"]]
            accounted = sorted([*map(key, entries), *self.skipped])
            require(
                accounted == wanted, "5.8", "The rows and the skipped keys are not the wanted keys, once each"
            )
        parts = [records(index[name], self.cache.types[name]) for name in self.cache.manifest["key"]]
        content = b"".join(itertools.chain(*zip(*parts, records(index["_digest"], "binary"), strict=True)))
        for field, data in [("content", content), ("order", b"".join(map(count, addresses)))]:
            require(xxhash.xxh3_128_hexdigest(data) == self.entry[field], "5.5", f"The {field} hash is another")
