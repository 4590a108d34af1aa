"""`fc.Shards`: a stream as named parts, and the marks that show a shard to be unchanged without reading it."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from featcache.format.errors import CacheError, SchemaError, brief, some
from featcache.writers.sources.item_hash import by_status, item_hash

MOST_SHARDS = 1_000_000
EMPTY = "The stream is empty. Check the path or filter that made it. A generator can be read only once."
PINNED = re.compile(r"hf://[^@]+@[0-9a-f]{40}/")
"""A file of one commit on the Hugging Face Hub, which never changes."""


class Shards:
    """A stream in parts that can each be read alone, for `fc.cached`.

    Processes and workers share the shards, and a job that was killed reads only those that it had not finished.

    Args:
        names: What tells the shards apart, in their order: texts, paths, integers, or tuples of those. A name is
            stored as text in the key column `shard`. A shard whose name is a file's path is not read again while
            that file is unchanged, unless `read` opens other files too.
        read: A function that gets a name and yields the shard's items, in the same order each time.
    """

    def __init__(self, names: Iterable[Any], read: Callable[[Any], Iterable[Any]]) -> None:
        if isinstance(names, str | bytes | os.PathLike | Set) or not isinstance(names, Iterable):
            raise CacheError(
                f"names is {brief(names)}. Give a list of the shards' names in a fixed order, such as "
                "sorted(glob.glob(pattern))."
            )
        if not callable(read):
            raise CacheError(f"read is {brief(read)}. Give a function that yields the items of one shard.")
        self.names = list(itertools.islice(names, MOST_SHARDS + 1))
        self.read = read
        if not self.names:
            raise SchemaError("The stream has no shards. Check the path or pattern that listed them.")
        if len(self.names) > MOST_SHARDS:
            raise CacheError(f"The stream has over {MOST_SHARDS:,} shards. Put more items in each.")
        self._texts = list(map(_text, self.names))
        if repeated := [name for name, times in Counter(self._texts).items() if times > 1]:
            raise SchemaError(f"Some shards are named more than once ({some(repeated)}). Remove the repeats.")

    def __iter__(self) -> Any:
        """All items in order, as a run without a cache would get them."""
        return itertools.chain.from_iterable(map(self.read, self.names))

    def __repr__(self) -> str:
        return f"Shards([{some(self._texts)}])"


@dataclass(frozen=True)
class ShardedStream:
    """A stream of any kind, as the build reads it. Each list has an entry for each shard."""

    names: list[str]
    """The values of the key column `shard`."""
    read: Callable[[Any], Iterable[Any]]
    arguments: list[Any]
    """What `read` is given."""
    sources: list[Any]
    """The files that hold the shard's items, or None if those are not known."""
    code: list[Any]
    """The functions and settings that turn a shard's files into items."""
    items_name_shard: bool = False
    """Whether each item holds its shard's path, only to say where the item came from."""
    stamps: list[Any] | None = None
    """The values that the user gave as `stamp`, which take the place of `sources`."""
    trusted: bool = False
    """Whether the user has said, with `stamp=False`, that no shard ever changes."""

    @staticmethod
    def of(shards: Shards) -> ShardedStream:
        sources = [name if any(map(_is_stored, _flattened(name))) else None for name in shards.names]
        return ShardedStream(shards._texts, shards.read, shards.names, sources, [shards.read])

    def marks(self) -> list[str | None]:
        """For each shard a hash of its stamp, or of its files' sizes and times. None where it has neither."""
        sources = self.stamps or self.sources
        return [None if each is None else item_hash(_as_paths(each), by_status).decode() for each in sources]

    def marked_paths(self, shard: int) -> list[str]:
        """The local files and folders from which a shard's mark is made, unless the user's stamp is the mark."""
        names = [] if self.stamps else _flattened(self.sources[shard])
        return [os.path.realpath(name) for name in names if _is_local(name)]


def _text(name: Any) -> str:
    if isinstance(name, tuple):
        return str(tuple(map(_text, name)))
    if isinstance(name, str | os.PathLike | Integral):
        text = os.fsdecode(name) if isinstance(name, os.PathLike) else str(name)
        return text.encode(errors="backslashreplace").decode()
    raise CacheError(
        f"A shard's name is {brief(name)}. Give texts, paths or integers, and let read open the shard, as in "
        "fc.Shards(range(len(parts)), parts.__getitem__)."
    )


def _flattened(name: Any) -> list[Any]:
    return [part for each in name for part in _flattened(each)] if isinstance(name, list | tuple) else [name]


def _is_stored(name: Any) -> bool:
    return _is_local(name) or (isinstance(name, str) and bool(PINNED.match(name)))


def _is_local(name: Any) -> bool:
    """A `Path` may name a folder, and a text only a file."""
    if isinstance(name, os.PathLike):
        return os.path.exists(name)
    return isinstance(name, str) and os.path.isfile(name)


def _as_paths(source: Any) -> Any:
    """`item_hash` looks a text up as a file only if the text has a slash or is in the working directory."""
    if isinstance(source, list | tuple):
        return list(map(_as_paths, source))
    return os.path.join(os.curdir, source) if isinstance(source, str) and _is_local(source) else source
