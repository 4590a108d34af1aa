"""What a dataset tells its workers, which may outlive an epoch: where a pass starts, and in which stream."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from collections import deque
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import IO, Any

from featcache.format.errors import PlanError
from featcache.format.memory.mapped_table import for_workers
from featcache.format.storage.scratch import no_room
from featcache.readers.batches.cursor import Cursor
from featcache.readers.torch.tensors import torch

EPOCH, STEP, MOVES, READER, FIRST_BYTE, BYTES = range(6)
"""The last two say where the newest stream lies in the file. Its size is 0 for the first, and -1 without a file."""


class Shared:
    """A few numbers in shared memory; and where epochs have streams of their own, a file of their pickles."""

    def __init__(self, cursor: Cursor, moves: int) -> None:
        self.numbers = torch.zeros(6, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self.owner = os.getpid()
        # It has no name, so nobody else can read the storage options in a pickle, and a kill leaves nothing behind.
        self._file = self._holding(tempfile.TemporaryFile()) if cursor.epochs.vary(cursor.stream) else None  # noqa: SIM115
        self._place = [0, 0]
        self._posted = deque([(cursor.stream, cursor.finished)], 2)
        """The last but one stays alive too, since a slow worker may not have opened its scratch files yet."""
        self.publish(cursor, moves)

    def publish(self, cursor: Cursor, moves: int) -> None:
        stream, finished = self._posted[-1]
        if (stream is not cursor.stream or finished is not cursor.finished) and self.owner == os.getpid():
            self._place = self._post(cursor)
            self._posted.append((cursor.stream, cursor.finished))
        self.numbers.numpy()[:] = cursor.epoch, cursor.step * cursor.resuming, moves, 0, *self._place

    def follow(self, cursor: Cursor) -> None:
        """In a worker, give the cursor the stream that was published last."""
        start, size = place = self.numbers[FIRST_BYTE:].tolist()
        if place == self._place:
            return
        if self._file is None:
            raise PlanError(
                "These persistent workers were started before the Dataset's steps were laid out anew, for a restored "
                "position or a process group. Make the DataLoader again, or use featcache.torch.Loader."
            )
        stream, cursor.finished = pickle.loads(os.pread(self._file.fileno(), size, start))
        own = cursor.stream.options
        cursor.stream = stream.under(replace(stream.options, transform=own.transform, collate=own.collate))
        self._place = place

    def _post(self, cursor: Cursor) -> list[int]:
        if self._file is None:
            return [self._place[0] + 1, -1]
        stream, start = cursor.stream, sum(self._place)
        stream.prepare()
        # Forked workers have the user's functions already, and those need not be fit to pickle.
        bare = stream.under(replace(stream.options, transform=None, collate=None))
        with for_workers():
            content = pickle.dumps((bare, cursor.finished))
        try:
            self._file.seek(start)
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise no_room(error) from error
        return [start, len(content)]

    def _holding(self, file: IO[bytes]) -> IO[bytes]:
        weakref.finalize(self, file.close)
        return file

    def __getstate__(self) -> dict[str, Any]:
        """Only on the way to a new process does it stay shared."""
        file = DupFd(self._file.fileno()) if self._file and get_spawning_popen() else None
        return vars(self) | {"_file": file, "_posted": deque([(None, None)], 2)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _file=state["_file"] and self._holding(open(state["_file"].detach(), "rb")))  # noqa: SIM115
