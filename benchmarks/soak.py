"""Finish one build, and then a run of upkeep, under random SIGKILLs. Check every row after each.

python benchmarks/soak.py [--keys 100000] [--kills 200] [--changes 70] [--seed 0] [--folder DIR]
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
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
CHANGES = ("add", "absorb", "add", "delete", "replace", "compact", "gc")
FEW = 50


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


def faults_in(path, snapshot, wanted):
    """As pyarrow reads the snapshot's files."""
    table = pq.read_table(snapshot.files, columns=list(COLUMNS))
    ids, stored = table["id"].to_numpy(), table["vector"].combine_chunks().flatten().to_numpy().reshape(-1, 16)
    return Counter(
        {
            "missing": len(np.setdiff1d(wanted, ids)),
            "unwanted": len(np.setdiff1d(ids, wanted)),
            "duplicated": len(ids) - len(np.unique(ids)),
            "wrong": int(((stored != vectors(ids)).any(axis=1) | (table["odd"].to_numpy() != ids % 2)).sum()),
            "damaged files": len(fc.Cache(path).verify(deep=True).damage),
        }
    )


def show(faults):
    print(", ".join(f"{name}: {number}" for name, number in faults.items()))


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
    faults = faults_in(folder / "cache", snapshot, np.arange(keys))
    twice = log.stat().st_size // 8 - keys
    print(f"{keys:,} keys, {team.killed} SIGKILLs, {snapshot.version} versions, {seconds:.0f} s")
    show(faults)
    print(f"encoded again: {twice:,} rows, {twice / keys:.1%} of the keys, {twice / team.killed:.0f} a kill")
    return not any(faults.values())


class Fused(LocalStore):
    """Kills its process at its `fuse`th change to the cache's data, lists, commits or versions."""

    def __init__(self, folder, fuse):
        super().__init__(folder)
        self.fuse = fuse

    def burn(self, path):
        self.fuse -= not path.startswith("work/")
        if self.fuse <= 0:
            signal.raise_signal(signal.SIGKILL)

    def upload(self, path):
        self.burn(path)
        return super().upload(path)

    def create(self, path, content, **options):
        self.burn(path)
        return super().create(path, content, **options)

    def delete(self, path):
        self.burn(path)
        super().delete(path)


def build(cache, ids, **options):
    def encode(items):
        ids = np.array([item["id"] for item in items], np.int64)
        if is_bad(ids).any():
            raise fc.Skip("bad")
        return {"odd": ids % 2 == 1, "vector": vectors(ids)}

    cache.build({"id": ids}, encode, **options)


def is_bad(ids):
    return (ids < 0) & (-ids % 10 == 7)


def change(folder, name, ids, fuse):
    logging.disable()
    cache = fc.Cache(Fused(folder / "cache", fuse))
    if name == "absorb":
        build(other := fc.Cache(folder / f"other{ids[0]}", key="id", columns=COLUMNS, partition_by="odd"), ids)
        cache.absorb(other)
    elif name == "delete":
        cache.delete(ids.tolist())
    elif name == "compact":
        cache.compact(order_by=f"rand({ids[0]}, id)")
    elif name == "gc":
        cache.gc(dry_run=False, retention_days=0)
    else:
        build(cache, ids, force=str(ids[0]) if name == "replace" else False)


def upkeep(folder, keys, changes, chance):
    """Each change is killed at a random step, and run again until it ends."""
    context, path, began = multiprocessing.get_context("forkserver"), folder / "cache", time.monotonic()
    wanted, skipped, faults, kills, plans = np.arange(keys), [], Counter(), 0, {}
    for step in range(changes):
        # New keys are negative. Those that end in a 7 are skipped.
        name, new = CHANGES[step % len(CHANGES)], -np.arange(1 + step * FEW, 1 + (step + 1) * FEW)
        ids = new if name in ("add", "absorb") else np.array(chance.sample(wanted[wanted >= 0].tolist(), FEW))
        before, last = wanted, fc.open(path).version
        if name in ("add", "absorb"):
            wanted, skipped = np.append(wanted, new[~is_bad(new)]), [*skipped, *new[is_bad(new)]]
        elif name == "delete":
            wanted = np.setdiff1d(wanted, ids)
        for fuse in itertools.count(chance.randint(1, 6), 4):
            (process := context.Process(target=change, args=(folder, name, ids, fuse))).start()
            process.join()
            if not process.exitcode:
                break
            assert process.exitcode == -signal.SIGKILL, f"A process failed to {name}."
            kills += 1
            complete = fc.open(path, version="complete")
            same = np.array_equal(complete.keys(), np.sort(before))
            faults.update(faults_in(path, complete, before if same else wanted))
        faults.update(faults_in(path, fc.open(path), wanted))
        if name != "gc" and chance.random() < 0.2:
            fc.open(path, version=last).plan().save(plan := folder / f"plan{step}")
            plans[plan] = before
    faults["wrong skips"] = len(np.setxor1d(fc.open(path).skipped["id"], skipped))
    for plan, expected in plans.items():
        batches = list(fc.Plan.load(plan).batches(batch_size=10_000))
        ids, stored = (np.concatenate([batch[name] for batch in batches]) for name in ("id", "vector"))
        sound = np.array_equal(np.sort(ids), np.sort(expected)) and np.array_equal(stored, vectors(ids))
        faults["wrong plans"] += not sound
    kinds, seconds = ", ".join(dict.fromkeys(CHANGES)), time.monotonic() - began
    print(f"Then {changes} changes ({kinds}), {kills} SIGKILLs, {len(plans)} saved plans, {seconds:.0f} s")
    show(faults)
    return not any(faults.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keys", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--changes", type=int, default=70)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to build; by default the temporary folder")
    options = parser.parse_args()
    os.environ["FEATCACHE_PROGRESS"] = "0"
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder, chance = Path(scratch), random.Random(options.seed)
        built = soak(folder, options.keys, options.kills, chance)
        raise SystemExit(not (built and upkeep(folder, options.keys, options.changes, chance)))
