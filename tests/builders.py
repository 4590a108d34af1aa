"""Builds in processes of their own, which a test steers by events: run as a script, this file is such a process."""

import json
import os
import signal
import subprocess
import sys


class Builder:
    """Builds `support.row` for `keys`. Other options are those of `build`, but for these:

    `salt` goes into each row. At `pause_at`, a batch's number from 0, encode waits for `resume`.
    `freeze_at` is the start of a path: the process stops itself, threads and all, just before it creates one.
    `elsewhere` hides its process id from the others, as another host would. `most_bytes` limits its files.
    """

    def __init__(self, path, keys, *, env=None, stderr=subprocess.PIPE, **options):
        settings = json.dumps(
            {"path": str(path), "keys": keys, "batch_size": 4, "commit_seconds": 0, "recheck": 0} | options
        )
        self.process = subprocess.Popen(
            [sys.executable, __file__, settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            env=os.environ | (env or {}),
        )
        self.encoded, self.report, self.errors = [], None, ""

    def until(self, event):
        """Follow the process until it says `event`, or with None until it ends."""
        for line in self.process.stdout:
            said, value = json.loads(line)
            if said == "encoded":
                self.encoded += value
            if said == "report":
                self.report = value
            if said == event:
                break
        else:
            self.errors = self.process.stderr.read() if self.process.stderr else ""
            assert event is None, f"The builder ended before {event!r}:\n{self.errors}"
        if event == "frozen":
            os.waitpid(self.process.pid, os.WUNTRACED)
        return self

    def resume(self):
        self.process.send_signal(signal.SIGCONT)
        self.process.stdin.write("\n")
        self.process.stdin.flush()
        return self

    def end(self, sent=None):
        """Wait for the exit, after sending a signal if one is given, and return the status."""
        if sent:
            self.process.send_signal(sent)
        self.until(None)
        return self.process.wait()

    def finish(self):
        assert self.end() == 0, self.errors
        return self.report


def _say(event, value=None):
    os.write(1, json.dumps([event, value]).encode() + b"\n")


def _build(path, keys, salt=0, pause_at=None, freeze_at=None, elsewhere=False, most_bytes=None, **options):
    import resource

    from support import COLUMNS, row, todo

    import featcache as fc
    from featcache.format.storage.local import LocalStore
    from featcache.readers.state import heartbeats

    class Freezing(LocalStore):
        def create(self, path, content, **options):
            nonlocal freeze_at
            if freeze_at and path.startswith(freeze_at):
                freeze_at = None
                _say("frozen")
                signal.raise_signal(signal.SIGSTOP)
            return super().create(path, content, **options)

    batches = []

    def encode(items):
        if len(batches) == pause_at:
            _say("paused")
            sys.stdin.readline()
        batches.append([item["id"] for item in items])
        _say("encoded", batches[-1])
        return [row(key, salt) for key in batches[-1]]

    if elsewhere:
        heartbeats._host = lambda: f"host {os.getpid()}"
    if most_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    # A test runner in the background hands down SIGINT as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    identity = (
        {"rates": {8000, 16000}, "layers": {"last", "first", "middle"}} if options.pop("sets", 0) else None
    )
    store = Freezing(path) if freeze_at else path
    cache = fc.Cache(store, key="id", columns=COLUMNS, partition_by="domain", identity=identity)
    done = cache.build(todo(keys), encode, **options)
    rows = len(done.snapshot) if done.snapshot else None
    _say("report", {"encoded": done.encoded, "reused": done.reused, "failed": done.failed, "rows": rows})


class _WithoutPandas:
    """pyarrow imports pandas if it can, which would double the time that a process takes to start."""

    @staticmethod
    def find_spec(name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


if __name__ == "__main__":
    sys.meta_path.insert(0, _WithoutPandas)
    _build(**json.loads(sys.argv[1]))
