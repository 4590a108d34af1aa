"""Temporary folders that live as long as any process on this host uses them, and do not outlive a kill."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
import weakref
from typing import Any

from featcache.format.errors import PlanError, StorageError

PREFIX = "featcache-scratch-"


class Scratch:
    """Each holder keeps a shared lock on the folder; whoever can lock it alone removes it. Pickles by path."""

    def __init__(self, path: str | None = None) -> None:
        if path is None:
            _sweep()
            descriptor, path = _create()
        else:
            try:
                descriptor = _hold(path)
            except FileNotFoundError:
                raise PlanError(
                    "This plan was made by a process that has ended, or on another machine. "
                    "Use plan.save(path) there and fc.Plan.load(path) here."
                ) from None
        self.path: str = path
        self.close = weakref.finalize(self, _release, descriptor, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, (self.path,)


def no_room(error: OSError) -> StorageError:
    return StorageError(
        f"Cannot write temporary files in {tempfile.gettempdir()}: {error.strerror}. "
        "Set TMPDIR to a local folder with more room."
    )


def _hold(path: str) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    # Where the file system has no locks, nobody can take the exclusive one either.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def _create() -> tuple[int, str]:
    try:
        # Locked before it gets the name that other processes sweep.
        unnamed = tempfile.mkdtemp(prefix="featcache-new-")
        descriptor = _hold(unnamed)
        path = os.path.join(os.path.dirname(unnamed), PREFIX + secrets.token_hex(8))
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


def _sweep() -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(tempfile.gettempdir()):
            if name.startswith(PREFIX):
                _remove_if_unused(os.path.join(tempfile.gettempdir(), name))
