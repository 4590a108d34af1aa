"""Merge what eight workers wrote for a video predictor, although one of them was killed.

    python examples/merge_workers.py                            the whole story
    python examples/merge_workers.py work 3                     or a step at a time: work, inspect, merge

Worker n owns the cases with case_id % 8 = n, and writes seven chunks for each. The workers have a loop of their
own, so this uses `expect`, `writer` and `merge` in place of `build`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import featcache as fc

WORKERS = 8
CHUNKS = 7
FRAMES_A_CHUNK = 3
PAIRS_A_CHUNK = 3
BLOCKS = ["block_0", "block_1", "block_2"]
COLUMNS = {"case_id": int, "chunk": int, "latent": fc.Tensor("float16", [FRAMES_A_CHUNK, 4, 8, 8])}
COLUMNS |= dict.fromkeys(BLOCKS, fc.Tensor("float16", [16, 32]))


def declare(out, cases):
    cache = fc.Cache(out / "chunks", key=("case_id", "chunk"), columns=COLUMNS, identity={"teacher": "seeded"})
    keys = [{"case_id": case, "chunk": chunk} for case in range(cases) for chunk in range(CHUNKS)]
    cache.expect(keys, keep_together="case_id")
    return cache


def work(cache, worker, die_after=None):
    """Write what is missing of this worker's cases. Any process can take over the cases of a dead one."""
    mine = [key for key in cache.missing().to_pylist() if key["case_id"] % WORKERS == worker]
    with cache.writer(name=f"worker-{worker}") as writer:
        for done, key in enumerate(mine, 1):
            writer.add(teacher(**key))
            writer.commit()
            if done == die_after:
                os.kill(os.getpid(), signal.SIGKILL)


def inspect(cache):
    """Whole cases only. It writes nothing, and a plan for training refuses this view."""
    view = fc.open(cache.path, partial=True)
    cases = fc.query("SELECT DISTINCT case_id FROM chunks", tables={"chunks": view})
    print(f"inspection: {len(cases)} whole cases, {len(view)} chunks; {cache.status().missing} are missing")


def merge(cache, out):
    # Missing keys, unexpected keys and duplicates that differ are errors. Identical duplicates are dropped.
    snapshot = cache.merge()
    # A row from the wrong worker breaks this rule. Drop it with cache.delete, and run its owner again.
    options = {"tables": {"chunks": snapshot}, "require": f"writer = 'worker-' || (case_id % {WORKERS})"}
    everything = fc.plan("SELECT *, _writer AS writer FROM chunks ORDER BY case_id, chunk", **options)
    # Chunk 0 is no training row, but the others refer to it. References copy no tensors.
    training = fc.plan(
        """SELECT case_id, chunk, latent, _writer AS writer, $frames * chunk AS context_frames,
                  chunk - 1 AS previous_chunk, range(chunk) AS earlier_chunks
           FROM chunks WHERE chunk > 0 ORDER BY case_id, chunk""",
        fetch={"previous": fc.Fetch("chunks", "latent", on=("case_id", "previous_chunk"))}
        | {f"{name}_history": fc.Fetch("chunks", name, on=("case_id", "earlier_chunks")) for name in BLOCKS},
        params={"frames": FRAMES_A_CHUNK},
        **options,
    )
    # Saved plans never change, so replacing the summary that names them switches all outputs at once.
    summary = {"cases": len(everything) // CHUNKS, "chunks": len(everything), "training_rows": len(training)}
    summary["training_pairs"] = PAIRS_A_CHUNK * len(training)
    for name, plan in {"all": everything, "training": training}.items():
        summary[name] = f"plans/{name}-{snapshot.version}"
        plan.save(out / summary[name])
    (out / "summary.new").write_text(json.dumps(summary, indent=2))
    (out / "summary.new").replace(out / "summary.json")
    print(f"merged: {summary}")


def teacher(case_id, chunk):
    """Stands for the model whose outputs are stored."""
    rng = np.random.default_rng([case_id, chunk])
    tensors = {name: rng.normal(size=COLUMNS[name].shape).astype("f2") for name in ["latent", *BLOCKS]}
    return {"case_id": case_id, "chunk": chunk, **tensors}


def story(cache, args):
    command = [sys.executable, __file__, f"--out={args.out}", f"--cases={args.cases}", "work"]
    workers = [subprocess.Popen([*command, str(n), *["--die-after=4"] * (n == 3)]) for n in range(WORKERS)]
    dead = [n for n, worker in enumerate(workers) if worker.wait()]
    print(f"workers that died: {dead}")
    inspect(cache)
    try:
        cache.merge()
    except fc.IncompleteError as error:
        print(f"refused: {error}")
    for worker in dead:
        work(cache, worker)
    merge(cache, args.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", nargs="?", choices=["story", "work", "inspect", "merge"], default="story")
    parser.add_argument("worker", nargs="?", type=int, choices=range(WORKERS), default=0)
    parser.add_argument("--out", type=Path, default=Path("caches/merge_workers"))
    parser.add_argument("--cases", type=int, default=32)
    parser.add_argument("--die-after", type=int, metavar="CHUNKS", help="kill this worker after so many")
    args = parser.parse_intermixed_args()
    cache = declare(args.out, args.cases)
    match args.step:
        case "story":
            story(cache, args)
        case "work":
            work(cache, args.worker, args.die_after)
        case "inspect":
            inspect(cache)
        case "merge":
            merge(cache, args.out)
