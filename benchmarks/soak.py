"""Finish one build under random SIGKILLs and a changing number of processes, then check every row.

python benchmarks/soak.py [--keys 100000] [--kills 200] [--seed 0] [--folder DIR]
"""

import argparse
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import featcache as fc
from featcache.format.storage.local import LocalStore

COLUMNS = {"id": int, "odd": bool, "vector": fc.Tensor("float32", [16])}
TEAMS = (1, 2, 3, 4, 6, 8)
LEADER_KILLS = 3
"""So many kills hit a process that is changing the version: at the start, and again at the end."""


def vectors(ids):
    return (ids[:, None] * 16 + np.arange(16)).astype(np.float32)


class Mined(LocalStore):
    """While mines are left, kills its process before it begins a list, or at the latest before its version."""

    def __init__(self, folder, mines):
        super().__init__(folder)
        self.mines = mines

    def step_on(self, mined):
        if mined and self.mines.value > 0:
            self.mines.value -= 1
            signal.raise_signal(signal.SIGKILL)

    def upload(self, path):
        self.step_on(path.startswith("lists/") and random.random() < 0.3)
        return super().upload(path)

    def create(self, path, content, **options):
        self.step_on(path.startswith("versions/"))
        return super().create(path, content, **options)


def work(folder, keys, allowed, mines):
    log = os.open(folder / "encoded", os.O_WRONLY | os.O_APPEND)

    def encode(items):
        # Held back, so that the build cannot end before the kills do, however slow the killer is.
        time.sleep(0.01)
        while os.fstat(log).st_size // 8 >= allowed.value:
            time.sleep(0.01)
        ids = np.array([item["id"] for item in items], np.int64)
        os.write(log, ids.tobytes())
        return {"odd": ids % 2 == 1, "vector": vectors(ids)}

    cache = fc.Cache(Mined(folder / "cache", mines), key="id", columns=COLUMNS, partition_by="odd")
    report = cache.build(pa.table({"id": np.arange(keys)}), encode, batch_size=50, commit_seconds=0.1)
    assert len(report.snapshot) == keys


class Team:
    def __init__(self, folder, keys):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["featcache._cache", "duckdb"])
        # Without locks, which a killed process would take with it.
        self.allowed, self.mines = self.context.RawValue("q", 0), self.context.RawValue("q", LEADER_KILLS)
        self.arguments = folder, keys, self.allowed, self.mines
        self.members, self.killed, self.finished = [], 0, 0

    def fill(self, size):
        """Count those that have ended, and start others in their place."""
        for member in [member for member in self.members if member.exitcode is not None]:
            assert member.exitcode in (0, -signal.SIGKILL), "A process failed."
            self.killed += member.exitcode != 0
            self.finished += member.exitcode == 0
            self.members.remove(member)
        while len(self.members) < size and not self.finished:
            self.members.append(self.context.Process(target=work, args=self.arguments, daemon=True))
            self.members[-1].start()


def soak(folder, keys, kills, chance):
    (log := folder / "encoded").touch()
    team, began, size = Team(folder, keys), time.monotonic(), 4
    seen, read = np.zeros(keys, bool), 0
    while team.killed < kills - LEADER_KILLS:
        # The kills are spread evenly over the keys, whatever was lost and is being encoded again.
        while (left := keys * (team.killed + 1) // (kills + 1) - np.count_nonzero(seen)) > 0:
            team.allowed.value = read + left + keys // kills
            team.fill(size)
            time.sleep(0.01)
            more = np.fromfile(log, np.int64, offset=8 * read)
            seen[more], read = True, read + len(more)
        time.sleep(chance.uniform(0, 0.05))
        team.fill(size)
        (victim := chance.choice(team.members)).kill()
        victim.join()
        size = chance.choice(TEAMS) if chance.random() < 0.2 else size
        team.fill(size)
    team.mines.value, team.allowed.value = kills - team.killed, 1 << 62
    while team.members:
        team.fill(4)
        time.sleep(0.05)
    seconds = time.monotonic() - began

    snapshot = fc.open(folder / "cache")
    table = pq.read_table(snapshot.files, columns=list(COLUMNS))
    ids, stored = table["id"].to_numpy(), table["vector"].combine_chunks().flatten().to_numpy().reshape(-1, 16)
    faults = {
        "missing": len(np.setdiff1d(np.arange(keys), ids)),
        "duplicated": len(ids) - len(np.unique(ids)),
        "wrong": int(((stored != vectors(ids)).any(axis=1) | (table["odd"].to_numpy() != ids % 2)).sum()),
        "damaged files": len(fc.Cache(folder / "cache").verify(deep=True).damage),
    }
    twice = log.stat().st_size // 8 - keys
    print(f"{keys:,} keys, {team.killed} SIGKILLs, {snapshot.version} versions, {seconds:.0f} s")
    print(", ".join(f"{name}: {number}" for name, number in faults.items()))
    print(f"encoded again: {twice:,} rows, {twice / keys:.1%} of the keys, {twice / team.killed:.0f} a kill")
    return not any(faults.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keys", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to build; by default the temporary folder")
    options = parser.parse_args()
    os.environ["FEATCACHE_PROGRESS"] = "0"
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        raise SystemExit(not soak(Path(scratch), options.keys, options.kills, random.Random(options.seed)))
