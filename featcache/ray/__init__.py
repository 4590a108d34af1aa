"""The Ray adapter. Actors run the ordinary build, and read tasks the ordinary gather."""

from __future__ import annotations

import functools
import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from featcache._as_plan import plan_of
from featcache._cache import Cache, Report
from featcache._plan import Plan
from featcache._snapshot import Snapshot, open
from featcache.format.errors import CacheError, brief, import_extra, log, whole_number
from featcache.format.manifests.header import HEADER, CacheHeader
from featcache.format.manifests.state import read_state
from featcache.format.schema import Names
from featcache.format.storage.locations import Location, Options
from featcache.writers.encode.options import BuildOptions, Encode
from featcache.writers.intake.work_list import read_work_list

if TYPE_CHECKING:
    import ray
    import ray.data
else:
    ray = import_extra("ray", "ray")

__all__ = ["build", "read"]

MOST_FRUITLESS_DEATHS = 3
DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.WorkerCrashedError,
)


def build(
    cache: Cache,
    todo: Any,
    encoder: Callable[[], Encode],
    *,
    workers: int = 1,
    num_gpus: float = 0,
    actor_options: Mapping[str, Any] | None = None,
    **options: Unpack[BuildOptions],
) -> Report:
    """Run `cache.build` in several Ray actors, and return one report for them all.

    An actor that dies is replaced, and costs only the rows that it had not committed. Tensors go from the actors
    straight to storage, and never through the driver.

    Args:
        cache: The cache to build. It must be in a bucket, or on a file system that all nodes share.
        todo: The work list, in any form that `Cache.build` takes.
        encoder: A class, or another function without arguments, that returns the `encode` of `Cache.build`. Each
            actor calls it once, when it first has work, so this is the place to load the model.
        workers: The number of actors.
        num_gpus: The GPUs that each actor reserves. It may be a fraction.
        actor_options: More of Ray's options for each actor, such as `{"num_cpus": 8}`.
        **options: The other arguments of `Cache.build`, such as `batch_size`. `wait=False` is refused.
    """
    if not isinstance(cache, Cache):
        raise CacheError(f"cache is {brief(cache)}. Give an fc.Cache.")
    if not callable(encoder):
        raise CacheError(f"encoder is {brief(encoder)}. Give a class whose instances encode a list of items.")
    if not options.get("wait", True):
        raise CacheError(
            "featcache.ray.build always waits, to take over from actors that die. Leave out wait=."
        )
    if options.get("force") is True:
        # With force=True, each actor and each replacement would end the rows that the others had written.
        options["force"] = secrets.token_hex(8)
    header = cache._header
    workers = whole_number(workers, "workers", 1)
    table = read_work_list(header, todo, options.get("keep_together")).table
    before = _rows_by_commit(header)
    actors = ray.remote(_Builder).options(**{"num_cpus": 1, "num_gpus": num_gpus, **(actor_options or {})})
    arguments = [cache, ray.put(table), encoder, options]
    failed, unnamed, skipped, version = _supervise(header, actors, workers, arguments)
    encoded = sum(rows for commit, rows in _rows_by_commit(header).items() if commit not in before)
    snapshot = None if version is None else open(header.store, version=version)  # type: ignore[arg-type]
    return Report(encoded, max(0, len(table) - encoded - failed - skipped), failed, unnamed, snapshot, skipped)


def read(
    source: Plan | Snapshot | Location,
    *,
    columns: Names = None,
    where: str | None = None,
    storage_options: Options = None,
    follow_links: bool = False,
) -> ray.data.Dataset:
    """A Ray Dataset with one row for each example. Its tasks read the tensors from storage themselves.

    Ray does not keep rows in order, so the column `_position` gives each one's place in the plan. Ray also lacks
    some types. bfloat16 and float8 arrive as float32, a null tensor as an empty one, and a list of tensors as one
    padded tensor with `<name>_lengths`.

    Args:
        source: A plan, a snapshot, or the path or URL of either.
        columns: For a snapshot, the columns to read. By default all are read.
        where: For a snapshot, a SQL condition that chooses the rows.
        storage_options: Settings for the bucket, if `source` is a URL.
        follow_links: Read files that are symbolic links to places outside the cache's or plan's folder.
    """
    import_extra("pandas", "ray")
    from featcache.ray._datasource import PlanSource

    plan = plan_of(source, {"columns": columns, "where": where}, storage_options, follow_links)
    dataset: ray.data.Dataset = ray.data.read_datasource(PlanSource(plan._examples))
    return dataset


ActorResult = tuple[int, int, int, int | None]
"""The numbers of failed, unnamed and skipped keys, and the complete version if there is one."""


class _NoEncoder(BaseException):
    """Carries an error from loading the encoder. It is no `Exception`, so that the build does not blame keys for it."""


class _Builder:
    def ready(self) -> None:
        """Returns once the cluster has room for this actor."""

    def run(self, cache: Cache, todo: Any, encoder: Callable[[], Encode], options: BuildOptions) -> ActorResult:
        if not cache._header.store.has(HEADER):
            raise CacheError(
                f"An actor cannot see {cache.path}. Put the cache on a file system that all nodes share, or a bucket."
            )

        @functools.cache
        def loaded() -> Encode:
            try:
                if not callable(encode := encoder()):
                    raise CacheError(f"{brief(encode)} cannot be called. Give its class __call__(self, items).")
            except Exception as error:
                raise _NoEncoder(error) from None
            return encode

        try:
            report = cache.build(todo, lambda items: loaded()(items), **options)
        except _NoEncoder as failure:
            raise failure.args[0] from None
        version = report.snapshot.version if report.snapshot else None
        return report.failed, report.unnamed, report.skipped, version


def _supervise(header: CacheHeader, actors: Any, workers: int, arguments: list[Any]) -> ActorResult:
    """Keep `workers` actors at work until the build is over. An actor that never found room is not waited for."""
    calls: dict[Any, tuple[int, Any, bool]] = {}
    deaths = Counter[tuple[int, int]]()
    outcome: ActorResult | None = None

    def start(slot: int) -> None:
        actor = actors.remote()
        calls[actor.ready.remote()] = slot, actor, False

    try:
        for slot in range(workers):
            start(slot)
        while awaited := [call for call, (_, _, running) in calls.items() if running or outcome is None]:
            (call,), _ = ray.wait(awaited)
            slot, actor, running = calls[call]
            try:
                result = ray.get(call)
            except DEATHS as error:
                if outcome is None:
                    deaths[at := (slot, sum(_rows_by_commit(header).values()))] += 1
                    if deaths[at] >= MOST_FRUITLESS_DEATHS:
                        raise CacheError(
                            f"Actors building {header.url} keep dying without committing a row. See Ray's logs for "
                            "a crash in the encoder or a lack of memory; what was committed is intact."
                        ) from error
                    log.warning("An actor building %s died, and is replaced.", header.url)
                    start(slot)
            else:
                if not running:
                    calls[actor.run.remote(*arguments)] = slot, actor, True
                outcome = result or outcome
            del calls[call]
            if not any(other is actor for _, other, _ in calls.values()):
                ray.kill(actor)
    finally:
        for _, actor, _ in calls.values():
            ray.kill(actor)
    assert outcome is not None
    return outcome


def _rows_by_commit(header: CacheHeader) -> Counter[str | None]:
    state = read_state(header, strict=False)
    rows = Counter[str | None]()
    for file in (*state.merged, *state.unmerged):
        rows[file.commit] += file.rows
    return rows
