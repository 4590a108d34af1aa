"""Streaming from a real S3 server with 20 ms added to each request, and what each operation asks of a bucket.

    python benchmarks/object_storage.py [--megabytes 1536] [--rounds 3]

It needs the tests' dependencies and SeaweedFS, which `make test-all` installs. It fails if a target is missed.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import obstore

import featcache as fc
from featcache.format.storage.locations import open_store

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from fault_proxy import Proxy
from object_servers import BUCKET, options_for, seaweed_server

LATENCY = 0.02
OF_RANGED_GETS, OF_UNCHECKED = 0.85, 0.9
SHAPE = (32, 768)
BATCH = 64
FILES = 24
PLAIN_THREADS = 32
PLAIN_BYTES = 8 << 20
BLOCK_BYTES = 2 << 20
"""The size of a block of this shuffle, and so of featcache's requests."""
COUNTED_COMMITS = 40
COUNTED_ROWS = 5_000

_proxy: Proxy


def _start_proxy(upstream: str) -> str:
    global _proxy
    _proxy = Proxy(upstream, LATENCY)
    return _proxy.endpoint


def _take_log() -> list[Any]:
    log, _proxy.log = _proxy.log, []
    return log


def fill(url: str, options: dict[str, Any], megabytes: int) -> fc.Snapshot:
    cache = fc.Cache(
        url, key="id", columns={"id": int, "x": fc.Tensor("uint16", SHAPE)}, storage_options=options
    )
    rows, noise = max(BATCH, megabytes * 10**6 // (2 * SHAPE[0] * SHAPE[1]) // FILES), np.random.default_rng(0)
    with cache.writer() as writer:
        for file in range(FILES):
            values = noise.integers(1 << 16, size=(rows, *SHAPE), dtype=np.uint16)
            values[:, 0, 0] = keys = np.arange(file * rows, (file + 1) * rows)
            writer.add_batch({"id": keys, "x": values})
            writer.commit()
    return cache.merge()


def plain_gets(options: dict[str, Any], sizes: dict[str, int], piece: int) -> None:
    client = obstore.store.S3Store(
        BUCKET, config=options, client_options={"allow_http": True, "timeout": "10min"}
    )

    def get(part: tuple[str, int]) -> int:
        return len(obstore.get_range(client, part[0], start=part[1], length=piece))

    with ThreadPoolExecutor(PLAIN_THREADS) as threads:
        parts = [(path, start) for path, size in sizes.items() for start in range(0, size, piece)]
        assert sum(threads.map(get, parts)) == sum(sizes.values())


def epoch(url: str, options: dict[str, Any], number: int, checksums: bool = True) -> None:
    """From `fc.open` to the last batch, with every row checked."""
    plan = fc.open(url, storage_options=options).plan()
    batches = plan.batches(batch_size=BATCH, shuffle="blocks", checksums=checksums)
    seen = np.zeros(len(plan), np.int64)
    batches.set_epoch(number)
    for batch in batches:
        seen[batch["id"]] += batch["x"][:, 0, 0] == batch["id"].astype(np.uint16)
    assert (seen == 1).all()


def streaming(
    direct: str, slow: str, log: Callable[[], list[Any]], megabytes: int, rounds: int
) -> dict[str, Any]:
    url, options = f"s3://{BUCKET}/stream", options_for(slow)
    fill(url, options_for(direct), megabytes)
    sizes = {f"stream/{entry.path}": entry.size for entry in open_store(url, options).entries("data")}
    total = sum(sizes.values())

    def run(job: Callable[..., None], *arguments: Any) -> dict[str, float]:
        log()
        began = time.perf_counter()
        job(*arguments)
        seconds, data = time.perf_counter() - began, [request for request in log() if "/data/" in request.path]
        fetched = sum(request.reply_bytes for request in data) / total
        return {
            "MB/s": round(total / seconds / 1e6),
            "data requests": len(data),
            "times the bytes": round(fetched, 3),
        }

    passes: dict[str, list[dict[str, float]]] = defaultdict(list)
    for number in range(rounds):
        passes["whole GETs"].append(run(plain_gets, options, sizes, max(sizes.values())))
        passes["ranged GETs"].append(run(plain_gets, options, sizes, PLAIN_BYTES))
        passes["ranged GETs of 2 MiB"].append(run(plain_gets, options, sizes, BLOCK_BYTES))
        passes["blocks"].append(run(epoch, url, options, number))
        passes["blocks, unchecked"].append(run(epoch, url, options, number, False))
    found = {
        name: {k: statistics.median(one[k] for one in some) for k in some[0]} for name, some in passes.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        cached = options | {"disk_cache": folder, "disk_cache_size": 2 * total}
        found |= {f"disk cache, epoch {number + 1}": run(epoch, url, cached, number) for number in range(2)}
    return found


def costs(slow: str, log: Callable[[], list[Any]]) -> dict[str, Any]:
    """Requests by operation, and the bytes of manifests. Neither depends on the machine."""
    url, options, requests = f"s3://{BUCKET}/costs", options_for(slow), {}

    def counted(name: str, job: Callable[[], Any], times: int = 1) -> Any:
        log()
        result = job()
        kinds = Counter("LIST" if "list-type" in request.path else request.method for request in log())
        requests[name] = {kind: round(number / times, 2) for kind, number in sorted(kinds.items())}
        return result

    def commits() -> None:
        with cache.writer() as writer:
            for some in np.split(keys, COUNTED_COMMITS):
                writer.add_batch({"id": some, "x": some.view(np.uint8).reshape(-1, 8)})
                writer.commit()

    declared = {"key": "id", "columns": {"id": int, "x": fc.Tensor("uint8", [8])}, "storage_options": options}
    cache = counted("create", functools.partial(fc.Cache, url, **declared))
    cache.expect({"id": (keys := np.arange(COUNTED_COMMITS * COUNTED_ROWS))})
    counted("a commit", commits, COUNTED_COMMITS)
    counted("merge, for each commit", cache.merge, COUNTED_COMMITS)
    counted("open", functools.partial(fc.open, url, storage_options=options))
    store = open_store(url, options)
    head = json.loads(manifest := store.read(f"versions/{max(store.names('versions'))}"))
    sizes = {
        "a commit of one file": round(statistics.mean(entry.size for entry in store.entries("commits"))),
        "a version": len(manifest),
        "file list, for each file": round(head["snapshot"]["files"]["size"] / COUNTED_COMMITS),
        "key list, for each row": round(head["keys"]["size"] / len(keys), 2),
        "key index, for each row": round(head["snapshot"]["index"]["size"] / len(keys), 2),
    }
    return {"requests": requests, "bytes": sizes}


def measure(megabytes: int, rounds: int) -> dict[str, Any]:
    # The proxy has a process of its own, so that it does not compete with the reader for the interpreter.
    with seaweed_server() as direct, ProcessPoolExecutor(1, get_context("spawn")) as proxy:
        slow = proxy.submit(_start_proxy, direct).result()

        def log() -> list[Any]:
            return proxy.submit(_take_log).result()

        return {"streaming": streaming(direct, slow, log, megabytes, rounds), **costs(slow, log)}


def _in_words(value: float | dict[str, float]) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{number:g} {unit}" for unit, number in value.items())
    return f"{value:g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=1536)
    parser.add_argument("--rounds", type=int, default=3)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FEATCACHE_DISK_"))]:
        del os.environ[name]
    found = measure(**vars(parser.parse_args()))
    for title, lines in found.items():
        print(title, *(f"  {name:<26}{_in_words(value)}" for name, value in lines.items()), sep="\n")
    speeds = {name: figures["MB/s"] for name, figures in found["streaming"].items()}
    again = found["streaming"]["disk cache, epoch 2"]["data requests"]
    missed = again > 0
    for other, target in (("ranged GETs", OF_RANGED_GETS), ("blocks, unchecked", OF_UNCHECKED)):
        ratio = speeds["blocks"] / speeds[other]
        missed |= ratio < target
        print(f"blocks / {other}: {ratio:.2f} (target {target} or more{', missed' if ratio < target else ''})")
    print(f"data requests in a second epoch from the disk cache: {again} (target 0)")
    sys.exit(missed)


if __name__ == "__main__":
    main()
