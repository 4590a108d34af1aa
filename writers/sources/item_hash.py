"""The hash of an item, with the files that it names. Stamps hold it, so the bytes that are hashed must never change.

It follows the values and not their containers: a tuple hashes as a list, a tensor as an array, and a dict as the
same dict in another order or with further fields that are None.
"""

from __future__ import annotations

import array
import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
import stat
import sys
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
import xxhash

from featcache.format.errors import SchemaError
from featcache.writers.identity.as_json import is_a
from featcache.writers.identity.weights import dense, tensor_bytes

LONGEST_PATH = 1024
MOST_DEPTH = 64
MOST_FOLDER_FILES = 4096
EXIF_ORIENTATION = 274
FileHash = Callable[[str, os.stat_result], bytes]


class Unhashable(SchemaError):
    """No item of this kind can be stamped, so this is no fault of one item."""


def may_be_path(text: str) -> bool:
    """Whether the text has a slash or is a name in the working directory, and is therefore looked up as a file."""
    if len(text) > LONGEST_PATH or "\n" in text:
        return False
    return "://" not in text if "/" in text else text in names_here()


def names_here() -> frozenset[str]:
    """The names in the working directory. On a network, asking it about each text of a corpus would take hours."""
    try:
        status = os.stat(".")
        return _names(".", (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size))
    except OSError:
        return frozenset()


@functools.lru_cache(1)
def _names(folder: str, status: tuple[int, ...]) -> frozenset[str]:
    return frozenset(os.listdir(folder))


@functools.lru_cache(64)
def _files_of_leaf(folder: str, status: bytes) -> list[str]:
    """The files of a folder that can be one item's, such as a video's frames. A dataset's root has none."""
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        entries = list(itertools.islice(listing, MOST_FOLDER_FILES + 1))
        if len(entries) <= MOST_FOLDER_FILES and not any(entry.is_dir() for entry in entries):
            return [entry.path for entry in entries]
    return []


def by_content(path: str, status: os.stat_result) -> bytes:
    return _content(path, by_status(path, status))


def by_status(path: str, status: os.stat_result) -> bytes:
    """The time of the last change counts too, since a copy can keep the modification time of its original."""
    return b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(4096)
def _content(path: str, status: bytes) -> bytes:
    """Cached, because many items may name one large file."""
    state = xxhash.xxh3_128()
    with contextlib.suppress(PermissionError), open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 20):
            state.update(chunk)
    return state.digest()


def item_hash(item: Any, files: FileHash | None = by_content) -> bytes:
    """32 hexadecimal digits. `files` says what stands for a file that the item names."""
    hasher = _Hasher(files)
    hasher.add(item)
    return hasher.state.hexdigest().encode()


def values_hash(values: Mapping[str, Any]) -> bytes:
    """The hash of the values that a user gave as an item's stamp. A `Path` stands for its file, wherever that lies."""
    hasher = _Hasher(by_content)
    hasher.names_files = False
    hasher.add(values)
    return hasher.state.hexdigest().encode()


class _Hasher:
    __slots__ = ("_files", "_open", "names_files", "state")

    def __init__(self, files: FileHash | None) -> None:
        self.state = xxhash.xxh3_128()
        self._files = files
        self.names_files = True
        self._open: list[int] = []
        """The ids of the objects that hold the value being added."""

    def add(self, value: Any) -> None:
        kind: type = type(value)
        _adder(kind)(self, value)

    def _tagged(self, tag: bytes, content: Any) -> None:
        self.state.update(b"%b%d:" % (tag, len(content)))
        self.state.update(content)

    def constant(self, value: Any) -> None:
        self.state.update(b"c%a;" % (value,))

    def integer(self, value: int) -> None:
        self.state.update(b"i%x;" % value)

    def number(self, value: float) -> None:
        self.state.update(b"f%b;" % float(value).hex().encode())

    def binary(self, value: Any) -> None:
        self._tagged(b"b", data := bytes(value))
        # HDF5 gives text as bytes.
        if self._files and len(data) <= LONGEST_PATH and may_be_path(text := os.fsdecode(data)):
            self._file(text, any_folder=False)

    def text(self, value: str) -> None:
        self._tagged(b"s", value.encode(errors="surrogatepass"))
        if self._files and may_be_path(value):
            self._file(value, any_folder=False)

    def path(self, value: os.PathLike[Any]) -> None:
        text = os.fsdecode(value)
        self._tagged(b"s", text.encode(errors="surrogatepass") if self.names_files else b"")
        self._file(text, any_folder=True)

    def _file(self, path: str, *, any_folder: bool) -> None:
        """Text stands only for a small folder that is named with a slash, since a label may be a folder's name too."""
        if not self._files:
            return
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return
        names: list[str] = []
        if stat.S_ISREG(status.st_mode):
            self._tagged(b"F", self._files(path, status))
        elif stat.S_ISDIR(status.st_mode) and any_folder:
            names = [os.path.join(at, name) for at, _, files in os.walk(path) for name in files]
        elif stat.S_ISDIR(status.st_mode) and "/" in path.strip("./"):
            names = _files_of_leaf(path, by_status(path, status))
        for name in sorted(names):
            self._tagged(b"n", os.fsencode(name[len(path) :]))
            self._file(name, any_folder=False)

    def sequence(self, values: Any) -> None:
        if len(values) > 8 and len(kinds := set(map(type, values))) == 1 and kinds <= {int, float}:
            with contextlib.suppress(OverflowError):
                code = "q" if int in kinds else "d"
                return self._tagged(code.encode(), array.array(code, values))
        self.state.update(b"l%d:" % len(values))
        for value in values:
            self.add(value)
        return None

    def mapping(self, fields: Mapping[Any, Any]) -> None:
        self.state.update(b"{")
        for name, value in sorted(fields.items(), key=_order):
            if value is not None:
                self.state.update(b"k%b;" % _order((name,)).encode(errors="surrogatepass"))
                self.add(value)
        self.state.update(b"}")

    def members(self, values: Set[Any]) -> None:
        self._tagged(b"S", b"".join(sorted(item_hash(value, self._files) for value in values)))

    def ndarray(self, value: np.ndarray[Any, Any]) -> None:
        if value.dtype.kind in "biufc":
            self.state.update(array_tag(value.dtype, value.shape))
            self.state.update(value if value.flags.c_contiguous else value.copy())  # type: ignore[arg-type]
        elif value.dtype.kind in "OSTU" or value.dtype.names:
            self.add(value.tolist())
        else:
            self.state.update(array_tag(value.dtype, value.shape) + value.tobytes())

    def masked(self, value: Any) -> None:
        self.sequence([value.filled(0), np.ma.getmaskarray(value)])

    def scalar(self, value: np.generic) -> None:
        self.ndarray(np.asarray(value))

    def tensor(self, value: Any) -> None:
        try:
            plain = value.numpy()
        except (RuntimeError, TypeError):
            if (parts := dense(value, "An item's tensor")) is not value:
                return self.add(parts)
            self.state.update(array_tag(str(value.dtype).removeprefix("torch."), tuple(value.shape)))
            for chunk in tensor_bytes(value):
                self.state.update(chunk)
            return None
        return self.ndarray(plain)

    def image(self, value: Any) -> None:
        # The pixels are those of one frame, and an encoder may turn the image as its EXIF data says.
        frames = getattr(value, "filename", None) if getattr(value, "is_animated", False) else None
        colours = [value.getpalette(), value.info.get("transparency")]
        self.sequence(
            [value.mode, value.size, value.tobytes(), colours, value.getexif().get(EXIF_ORIENTATION), frames]
        )

    def other(self, value: Any) -> None:
        if id(value) in self._open:
            return self.state.update(b"^")
        if len(self._open) > MOST_DEPTH:
            raise Unhashable(f"An item holds objects more than {MOST_DEPTH} levels deep. {_REMEDY}")
        self._open.append(id(value))
        self.add(_parts(value))
        self._open.pop()
        return None


_REMEDY = (
    "Say what changes when an item does, as in stamp='text', or pass stamp=False if the data never changes."
)


def _parts(value: Any) -> Any:
    """What defines an object of any other class."""
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        # Without its module, which is another in a spawned worker if it is the script.
        return getattr(value, "__qualname__", None) or value.__name__
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if is_a(value, "pandas", "Series") or is_a(value, "pandas", "DataFrame"):
        return value.to_dict()
    # Hugging Face's decoders of audio and video keep the file that they were made from.
    if encoded := getattr(value, "_hf_encoded", None):
        return encoded
    try:
        reduced = value.__reduce_ex__(4)
    except Exception as error:
        raise Unhashable(
            f"An item holds a {type(value).__name__}, which cannot be hashed. {_REMEDY}"
        ) from error
    if isinstance(reduced, str):
        return reduced
    return [type(value), *reduced[1:3], *(items and list(items) for items in reduced[3:5])]


def _order(field: tuple[Any, ...]) -> str:
    name = field[0]
    return repr(name) if type(name) in (str, int) else item_hash(name, None).decode()


@functools.lru_cache(1024)
def array_tag(dtype: Any, shape: tuple[int, ...]) -> bytes:
    name = dtype if isinstance(dtype, str) else dtype.name if dtype.isnative else dtype.str
    return b"a%b%a:" % (name.encode(), shape)


@functools.lru_cache(256)
def _adder(kind: type) -> Callable[[_Hasher, Any], None]:
    def loaded(module: str, name: str) -> Any:
        return getattr(sys.modules.get(module), name, ())

    adders: list[tuple[Any, Callable[[_Hasher, Any], None]]] = [
        ((bool, type(None)), _Hasher.constant),
        (int, _Hasher.integer),
        (float, _Hasher.number),
        (str, _Hasher.text),
        ((bytes, bytearray, memoryview), _Hasher.binary),
        ((list, tuple), _Hasher.sequence),
        (loaded("torch", "Tensor"), _Hasher.tensor),
        (loaded("numpy.ma", "MaskedArray"), _Hasher.masked),
        (np.ndarray, _Hasher.ndarray),
        (np.generic, _Hasher.scalar),
        (Mapping, _Hasher.mapping),
        (Set, _Hasher.members),
        (os.PathLike, _Hasher.path),
        (loaded("PIL.Image", "Image"), _Hasher.image),
    ]
    return next((adder for kinds, adder in adders if issubclass(kind, kinds)), _Hasher.other)
