"""obstore's compiled library and our request threads, both usable in a forked child.

obstore keeps one Tokio runtime for good in a static variable. A forked child inherits the runtime without its
threads, and would wait for them for ever. So a child loads a second copy of the library, whose statics are new.
"""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

from featcache.format.errors import import_extra
from featcache.format.storage.store import T

LIBRARY = "obstore._obstore"
REQUESTS = 32
LARGE_UPLOADS = 4


class _Process:
    """All that must not cross a fork: threads, locks and connections."""

    def __init__(self, parent: _Process | None = None) -> None:
        # The parent's clients are kept alive, since dropping one would use the parent's runtime.
        self._parent = parent and (parent, list(parent._clients.values()))
        self._inherited = parent is not None and LIBRARY in sys.modules
        self._clients: weakref.WeakKeyDictionary[object, dict[object, Any]] = weakref.WeakKeyDictionary()
        self._library: ModuleType | None = None
        self._lock = threading.RLock()
        self.requests = ThreadPoolExecutor(REQUESTS, "featcache-request")
        self.large_uploads = threading.Semaphore(LARGE_UPLOADS)
        self.ledger = threading.Lock()

    def library(self) -> ModuleType:
        with self._lock:
            if self._library is None:
                import_extra("obstore", "cloud")
                self._library = _copy_of(sys.modules[LIBRARY]) if self._inherited else sys.modules[LIBRARY]
            return self._library

    def client(self, owner: object, connect: Callable[[], T], purpose: object = None) -> T:
        """The client that `owner` has in this process for some purpose. It is never pickled."""
        with self._lock:
            clients = self._clients.setdefault(owner, {})
            if purpose not in clients:
                clients[purpose] = connect()
            client: T = clients[purpose]
            return client


_process = _Process()


def process() -> _Process:
    return _process


def _forked() -> None:
    global _process
    _process = _Process(_process)


os.register_at_fork(after_in_child=_forked)


def _copy_of(library: ModuleType) -> ModuleType:
    if hasattr(os, "memfd_create"):
        # The copy is in memory, since clusters often forbid running code from their temporary folder. Its descriptor
        # stays open, because the dynamic loader knows a library by its path, and a grandchild needs a new path.
        return _load(library, f"/proc/self/fd/{os.memfd_create('obstore')}")
    with tempfile.TemporaryDirectory() as folder:
        return _load(library, f"{folder}/obstore.so")


def _load(library: ModuleType, path: str) -> ModuleType:
    shutil.copyfile(str(library.__file__), path)
    loader = ExtensionFileLoader(LIBRARY, path)
    spec = importlib.util.spec_from_loader(LIBRARY, loader)
    assert spec is not None
    # Loading registers submodules, and other users of obstore must keep the ones that match their library.
    registered = {name: module for name, module in sys.modules.copy().items() if name.startswith("obstore.")}
    copy = importlib.util.module_from_spec(spec)
    loader.exec_module(copy)
    sys.modules.update(registered)
    return copy
