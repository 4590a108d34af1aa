"""Temporary folders that live as long as any process on this host uses them, and do not outlive a kill."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import socket
import tempfile
import weakref
from pathlib import Path

from featcache.format.errors import StorageError

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
MORE_FILES = "Raise the limit on open files (`ulimit -n`), then try again."
SHORTAGES = {
    errno.EMFILE: MORE_FILES,
    errno.ENFILE: MORE_FILES,
    errno.ENOMEM: "Free some memory, then try again.",
}
"""The remedies for failures that are no fault of the storage."""


class Scratch:
    """A temporary folder. This process and its forks hold a shared lock on it, and it is removed when none does."""

    def __init__(self) -> None:
        prefix = _prefix()
        _sweep(prefix)
        descriptor, self.path = _create(prefix)
        self.close = weakref.finalize(self, _release, descriptor, self.path)


def no_room(error: OSError) -> StorageError:
    remedy = SHORTAGES.get(error.errno or 0, "Set TMPDIR to a local folder with more room.")
    return StorageError(f"Cannot write temporary files in {tempfile.gettempdir()}: {error.strerror}. {remedy}")


def _prefix() -> str:
    """The start of the names of this host's folders.

    On NFS other hosts' locks are not seen, so their folders are spared.
    """
    host = socket.gethostname()
    with contextlib.suppress(OSError):
        # Machines that were made from one image can have one name.
        host += BOOT_ID.read_text()
    return f"featcache-scratch.{hashlib.sha256(os.fsencode(host)).hexdigest()[:12]}."


def _hold(path: str) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    # Where the file system has no locks, no other process can lock the folder to remove it either.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def _create(prefix: str) -> tuple[int, str]:
    try:
        # The folder is locked before it gets a name that other processes sweep.
        unnamed = tempfile.mkdtemp(prefix="featcache-new-")
        descriptor = _hold(unnamed)
        path = os.path.join(os.path.dirname(unnamed), prefix + secrets.token_hex(8))
        os.rename(unnamed, path)
    except OSError as error:
        raise no_room(error) from error
    return descriptor, path


def _release(descriptor: int, path: str) -> None:
    os.close(descriptor)
    _remove_if_unused(path)


def _remove_if_unused(path: str) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path, ignore_errors=True)
        finally:
            os.close(descriptor)


def _sweep(prefix: str) -> None:
    """Remove the folders that killed processes of this host have left."""
    with contextlib.suppress(OSError):
        for name in os.listdir(tempfile.gettempdir()):
            if name.startswith(prefix):
                _remove_if_unused(os.path.join(tempfile.gettempdir(), name))
