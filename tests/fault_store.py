"""Stores that fail on purpose, and the disks that a kill or a power cut would leave at each storage call."""

import os
import re
import stat
import threading
from pathlib import Path

from featcache.format.errors import StorageError
from featcache.format.storage.local import LocalStore
from featcache.format.storage.store import Upload

CHANGES = ("create", "put", "delete", "clear", "write", "finish")
LOOKS = ("read", "read_into", "stat", "names")


class InterceptedStore(LocalStore):
    """Hands every storage call to `around(verb, path, call)`, one call at a time."""

    def __init__(self, folder, around):
        super().__init__(folder)
        self.around, self.lock = around, threading.RLock()
        for verb in {*CHANGES, *LOOKS} - {"write", "finish"}:
            setattr(self, verb, self._intercepted(verb, getattr(self, verb)))

    def _intercepted(self, verb, method):
        return lambda path, *args, **options: self.call(verb, path, lambda: method(path, *args, **options))

    def call(self, verb, path, call):
        with self.lock:
            return self.around(verb, path, call)

    def upload(self, path):
        return _InterceptedUpload(self, path, super().upload(path))


class _InterceptedUpload(Upload):
    def __init__(self, store, path, upload):
        self.store, self.path, self.upload = store, path, upload

    def write(self, parts):
        self.store.call("write", self.path, lambda: self.upload.write(parts))

    def finish(self):
        self.store.call("finish", self.path, self.upload.finish)

    def abort(self):
        self.upload.abort()


def failing(folder, step, *, after):
    """A store that fails from its `step`th change on, like a full disk. With `after`, that one takes effect."""
    changes = []

    def around(verb, path, call):
        if verb in CHANGES:
            changes.append(path)
        if verb not in CHANGES or len(changes) <= step:
            return call()
        if after and len(changes) == step + 1:
            call()
        raise StorageError(f"Cannot {verb} {path}: injected failure.")

    return InterceptedStore(folder, around)


def lying(folder, *, raises):
    """A store in which each create that succeeds reports an error, or that the file was there already."""

    def around(verb, path, call):
        result = call()
        if verb == "create" and result and raises:
            raise StorageError(f"Cannot create {path}: the reply was lost.")
        return False if verb == "create" else result

    return InterceptedStore(folder, around)


class Crashes:
    """Watches an operation on `store`, and keeps each disk that a stop before a storage call or an fsync leaves.

    A disk is a dict of contents by path. After a kill it has all that was written. After a power cut, files
    have only what was fsynced; and folders have either all their entries, or only those that were fsynced.
    """

    def __init__(self, folder, monkeypatch):
        self.folder, self.store = Path(folder), InterceptedStore(folder, self._around)
        self.disks, self.changes, self._synced, self._held, self._seen = {}, 0, {}, {}, set()
        for path in [self.folder, *self.folder.rglob("*")]:
            self._note_synced(os.open(path, os.O_RDONLY))
        fsync = os.fsync

        def watched_fsync(descriptor):
            with self.store.lock:
                self.stop("fsync")
                fsync(descriptor)
                self._note_synced(os.open(self._path_of(os.fstat(descriptor).st_ino), os.O_RDONLY))

        monkeypatch.setattr(os, "fsync", watched_fsync)

    def stop(self, where):
        files = {str(path.relative_to(self.folder)): path for path in self.folder.rglob("*") if path.is_file()}
        disks = {
            "a kill": {name: path.read_bytes() for name, path in files.items()},
            "a power cut that keeps names": {
                n: self._synced.get(p.stat().st_ino, b"") for n, p in files.items()
            },
            "a power cut": self.durable(),
        }
        for cause, disk in disks.items():
            # Disks differ if files come, go or are empty. Temporary files and heartbeats would only repeat them.
            shape = frozenset(
                (name, bool(content))
                for name, content in disk.items()
                if not re.search(r"\.tmp$|/members/", name)
            )
            if shape not in self._seen:
                self._seen.add(shape)
                self.disks[f"{cause} before {where} ({len(self.disks)})"] = disk

    def durable(self):
        def under(inode, prefix):
            for name, (child, is_folder) in self._synced.get(inode, {}).items():
                if is_folder:
                    yield from under(child, f"{prefix}{name}/")
                else:
                    yield prefix + name, self._synced.get(child, b"")

        return dict(under(self.folder.stat().st_ino, ""))

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)

    def _around(self, verb, path, call):
        self.stop(f"{verb} {path}")
        self.changes += verb in CHANGES
        return call()

    def _path_of(self, inode):
        paths = [self.folder.parent, self.folder, *self.folder.rglob("*")]
        return next(path for path in paths if path.stat().st_ino == inode)

    def _hold(self, descriptor):
        """An open file keeps its inode's number from being used again."""
        status = os.fstat(descriptor)
        if self._held.setdefault(status.st_ino, descriptor) != descriptor:
            os.close(descriptor)
        return status

    def _note_synced(self, descriptor):
        status = self._hold(descriptor)
        descriptor = self._held[status.st_ino]
        if stat.S_ISDIR(status.st_mode):
            with os.scandir(descriptor) as entries:
                names = [entry.name for entry in entries]
            found = {name: self._hold(os.open(name, os.O_RDONLY, dir_fd=descriptor)) for name in names}
            self._synced[status.st_ino] = {n: (s.st_ino, stat.S_ISDIR(s.st_mode)) for n, s in found.items()}
        else:
            self._synced[status.st_ino] = os.pread(descriptor, status.st_size, 0)


def restored(disk, folder):
    for name, content in disk.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
