"""`versions/<n>.json`: the numbered log. Each version is a whole state, made from the one before it."""

from __future__ import annotations

import bisect
import contextlib
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pyarrow as pa

from featcache.format.errors import CacheError, IdentityError
from featcache.format.manifests import documents
from featcache.format.manifests.documents import typed
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import ListFile, read_list, write_list
from featcache.format.parquet.glob_guard import guard_all_folders
from featcache.format.schema import DIGEST, Schema

LISTS = ("keys", "pending", "absorbed", "failures", "condemned")
NAME_LIST = pa.schema([("name", pa.string())])
UNTRIMMED_VERSIONS = 32
DAMAGED = "Restore it from a copy. If it is the newest, moving it away goes back to the version before."


@dataclass(frozen=True, slots=True)
class SnapshotRecord:
    """A snapshot: files in which every key occurs once."""

    version: int
    files: ListFile
    index: ListFile
    keys: str | None
    """The path of the key list whose wanted keys the snapshot holds."""
    content: str
    """A hash of its rows, whatever their order."""
    order: str
    """A hash of where each key is in storage order."""
    skipped: ListFile | None = None
    """The list of the wanted keys that were skipped, and so have no row."""
    extends: int | None = None
    """The version of the earliest snapshot since which files have only been added at the end."""

    def includes(self, earlier: SnapshotRecord) -> bool:
        """Whether this snapshot is `earlier`, or has only added files to it."""
        return (self.extends or self.version) <= earlier.version

    def lists(self) -> list[ListFile]:
        return [self.files, self.index, *filter(None, [self.skipped])]


@dataclass(frozen=True, slots=True)
class Parent:
    """A cache from whose rows this one's were made. Nothing is ever read through its `path`."""

    path: str
    uuid: str
    keyed: bool
    """Whether the parent has the same key columns. Each of the child's stamps then holds its parent row's digest."""


@dataclass(frozen=True, slots=True)
class Version:
    """One state of a cache. Version 0 is that of a new cache, and has no file."""

    version: int = 0
    operation: str = "create"
    closed: bool = False
    """Whether keys have been declared, so that a row of any other key is unexpected."""
    keys: ListFile | None = None
    work_list: str | None = None
    """A hash of the last declaration, for as long as repeating that declaration would change nothing."""
    invalidated: int = 0
    """The last version that took rows away or changed groups."""
    forced: dict[str, int] = field(default_factory=dict)
    """For each name that was given as `force`, the version in which it was first used."""
    snapshot: SnapshotRecord | None = None
    """The newest snapshot. The wanted keys may have changed since it was made."""
    pending: ListFile | None = None
    """The files of absorbed commits that are not merged yet."""
    absorbed: ListFile | None = None
    failures: ListFile | None = None
    condemned: ListFile | None = None
    pins: list[int] = field(default_factory=list)
    made_from: list[Parent] = field(default_factory=list)
    unknown: dict[str, Any] = field(default_factory=dict)
    """Fields from a later release, which are carried forward."""

    @property
    def complete(self) -> bool:
        """Whether the snapshot holds exactly the wanted keys, each as a row or a skip."""
        return self.snapshot is not None and self.snapshot.keys == (self.keys and self.keys.path)

    def lists(self) -> list[ListFile]:
        """Every list that this version points to."""
        own = [getattr(self, name) for name in LISTS]
        return [file for file in own if file] + (self.snapshot.lists() if self.snapshot else [])


def key_list_fields(schema: Schema) -> pa.Schema:
    texts = [(name, pa.string()) for name in ("_stamp", "_group", "_partition")]
    return pa.schema([*schema.key_fields, ("_wanted", pa.bool_()), ("_since", pa.int64()), *texts])


def index_fields(schema: Schema) -> pa.Schema:
    numbers = [(name, pa.int64()) for name in ("_base", "_file", "_row")]
    return pa.schema([*schema.key_fields, ("_stamp", pa.string()), DIGEST, *numbers])


def version_path(number: int) -> str:
    return f"versions/{number:010d}.json"


def head_number(header: CacheHeader) -> int:
    if not header.store.listable:
        return _probed_head_number(header)
    # A listing, because NFS remembers for a while that a name was absent.
    found = (re.fullmatch(r"([0-9]{10})\.json", name) for name in header.store.names("versions"))
    return max((int(match[1]) for match in found if match), default=0)


def _probed_head_number(header: CacheHeader) -> int:
    """The head's number where nothing can be listed. Versions have no gaps, so about 2 log2(n) requests find it."""

    def is_absent(number: int) -> bool:
        return not header.store.has(version_path(number))

    beyond = 1
    while beyond < 10**10 and not is_absent(beyond):
        beyond *= 2
    return bisect.bisect_left(range(beyond), True, lo=beyond // 2 + 1, key=is_absent) - 1


def read_head(header: CacheHeader) -> Version:
    return read_version(header, head_number(header))


def read_version(header: CacheHeader, number: int) -> Version:
    if number == 0:
        return Version()
    path = version_path(number)
    try:
        document = documents.load(header.store, path, DAMAGED)
    except FileNotFoundError:
        raise CacheError(
            f"{header.url} has no version {number}. Its newest is {head_number(header)}."
        ) from None
    if document.get("uuid", header.uuid) != header.uuid:
        raise IdentityError(
            f"{header.url}/{path} belongs to another cache than the folder's cache.json. If the cache was replaced "
            "after you opened it, open it again. If one was copied over another, copy it to an empty folder."
        )
    with documents.parsing(header.store, path, DAMAGED):
        if document["version"] != number:
            raise ValueError("it holds another version's number")
        lists: dict[str, Any] = {name: document[name] and ListFile.from_json(document[name]) for name in LISTS}
        known = {*Version.__dataclass_fields__, "features", "nonce", "time", "uuid"}
        return Version(
            version=number,
            operation=typed(document["operation"], str),
            closed=typed(document["closed"], bool),
            work_list=document.get("work_list"),
            invalidated=typed(document["invalidated"], int),
            forced={token: typed(at, int) for token, at in document["forced"].items()},
            snapshot=None if document["snapshot"] is None else _merged(document["snapshot"]),
            pins=[typed(pin, int) for pin in document["pins"]],
            made_from=[_parent(parent) for parent in document.get("made_from", [])],
            unknown={name: value for name, value in document.items() if name not in known},
            **lists,
        )


def _parent(document: Any) -> Parent:
    return Parent(typed(document["path"], str), typed(document["uuid"], str), typed(document["keyed"], bool))


def _merged(document: Any) -> SnapshotRecord:
    files = ListFile.from_json(document["files"])
    index = ListFile.from_json(document["index"])
    hashes = typed(document["content"], str), typed(document["order"], str)
    skipped = None if document.get("skipped") is None else ListFile.from_json(document["skipped"])
    extends = None if document.get("extends") is None else typed(document["extends"], int)
    return SnapshotRecord(
        typed(document["version"], int), files, index, document["keys"], *hashes, skipped, extends
    )


def publish_version(header: CacheHeader, version: Version) -> bool:
    """Try to make `version` the head. False means that another change took its number."""
    document: dict[str, Any] = asdict(version) | {"uuid": header.uuid}
    if version.snapshot and version.snapshot.skipped:
        # A reader that does not know skips would take this snapshot to have a row for every wanted key.
        document["features"] = [documents.SKIPS]
    if not version.made_from:
        del document["made_from"]
    for name in ("skipped", "extends"):
        if version.snapshot and document["snapshot"][name] is None:
            del document["snapshot"][name]
    return header.store.publish(
        version_path(version.version), documents.dump(document.pop("unknown") | document)
    )


def successor(head: Version, operation: str, **changes: Any) -> Version:
    return replace(head, version=head.version + 1, operation=operation, **changes)


def advance(header: CacheHeader, change: Callable[[Version], Version]) -> Version:
    """Publish `change(head)`, computing it again for as long as other changes come first.

    `change` returns the head itself when there is nothing to do.
    """
    while True:
        head = read_head(header)
        try:
            following = change(head)
        except CacheError:
            # What the old head pointed to may have been collected while it was being read.
            if head_number(header) == head.version:
                raise
            continue
        if following is head:
            return head
        if (following.keys, following.snapshot) != (head.keys, head.snapshot):
            guard_all_folders(header.store)
        if publish_version(header, following):
            # Whatever the trim cannot remove is left to gc.
            with contextlib.suppress(CacheError):
                _trim(header, following)
            return following


def _trim(header: CacheHeader, head: Version) -> None:
    """Delete the lists of one old version, where later versions make them needless.

    Each version has lists of all its keys and files, so their total size would grow with the square of the number of
    small builds. A snapshot whose lists are gone is read through its heir's lists (snapshot_lists.py).
    """
    if (number := head.version - UNTRIMMED_VERSIONS) < 1:
        return
    old = read_version(header, number)
    following = read_version(header, number + 1)
    if old.snapshot and old.snapshot.version in head.pins:
        return
    needless = {old.keys}
    if old.snapshot and following.snapshot and following.snapshot.includes(old.snapshot):
        needless |= {old.snapshot.files, old.snapshot.index}
    for listed in filter(None, needless - {*following.lists(), *head.lists()}):
        header.store.delete(listed.path)


def read_names(header: CacheHeader, file: ListFile | None) -> set[str]:
    """The `absorbed` or `condemned` list."""
    return set(read_list(header.store, file, NAME_LIST)["name"].to_pylist()) if file else set()


def write_names(header: CacheHeader, names: set[str]) -> ListFile | None:
    return write_list(header.store, NAME_LIST, [pa.table({"name": sorted(names)})]) if names else None
