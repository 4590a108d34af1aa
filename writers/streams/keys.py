"""A stream's key list: the keys of its rows and skips, and a *placeholder* for each shard that is not sealed.

No row ever has a placeholder's key, so no program can merge the cache or take it for complete while one is wanted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.format.manifests.commits import Failure, publish_commit
from featcache.format.manifests.skips import REASON
from featcache.format.manifests.state import key_rows
from featcache.format.manifests.versions import Version, advance
from featcache.format.memory.rows import Ints
from featcache.sql.ledger.key_order import distinct
from featcache.writers.intake.work_list import WorkList
from featcache.writers.streams.parts import KEY, KEYS_ONLY
from featcache.writers.streams.survey import SkippedItem, Survey, index_rows
from featcache.writers.upkeep.wanted_keys import declared

PLACEHOLDER = -1
"""The `item` of a placeholder."""


def keys_at(shards: Sequence[str] | pa.Array, items: Ints | list[int] | int, parts: Ints | int = 0) -> pa.Table:
    numbers = [np.full(len(shards), each, np.int64) for each in (items, parts)]
    return pa.table([shards, *numbers], schema=KEYS_ONLY.key_fields)


def declare_keys(survey: Survey, *, prune: bool = False, token: str | None = None, force: bool = False) -> bool:
    """Want what `survey` holds, and end the stream's other rows. False if the key list has changed since the survey.

    With `prune`, the rows of shards that the stream does not name end too. With `force` or a new `token`, all rows
    of the stream's own shards end.
    """
    forcing = force or token is not None
    index = survey.held.index.select(KEY)
    wanted = [
        index.take(np.sort(index_rows(survey.items))),
        skip_table(survey.skips).select(KEY),
        keys_at([survey.names[shard] for shard in survey.unsealed], PLACEHOLDER),
    ]
    names = pa.array(survey.names, pa.string())
    unchanged = False

    def change(head: Version) -> Version:
        nonlocal unchanged
        unchanged = head.keys == survey.held.head.keys
        if not unchanged:
            return head
        listed = (rows.filter(rows["_wanted"]).select(KEY) for rows in key_rows(survey.header, head))
        tables = list(wanted)
        for keys in [index, *listed] if forcing or not prune else []:
            ours = pc.is_in(keys["shard"], names)
            # A force has to name the old rows to end them, and must not name those of other shards.
            tables.append(keys.filter(ours if forcing else pc.invert(ours)))
        work = WorkList(survey.header, distinct(pa.concat_tables(tables)), None)
        # The same keys may have to end other rows than when they were last declared.
        blank = replace(head, work_list=None)
        following = declared(blank, work, prune=not forcing, token=token, force=force)
        return head if following is blank else following

    advance(survey.header, change)
    return unchanged


def skip_table(skips: Sequence[SkippedItem]) -> pa.Table:
    keys = keys_at([skip.shard for skip in skips], [skip.item for skip in skips])
    return keys.append_column(REASON, pa.array([skip.reason for skip in skips], REASON.type))


def unpublished_skips(survey: Survey) -> list[SkippedItem]:
    """The seals' skips that the cache does not list yet."""
    if not (survey.skips and survey.held.settled):
        return survey.skips
    listed = survey.held.source.skipped
    known = set(zip(*(listed[name].to_pylist() for name in ("shard", "item", REASON.name)), strict=True))
    return [skip for skip in survey.skips if (skip.shard, skip.item, skip.reason) not in known]


def commit_skips(survey: Survey, writer: str, base: int) -> None:
    failures = [Failure((skip.shard, skip.item, 0), skip.reason, base, skip=True) for skip in survey.skips]
    publish_commit(survey.header, "build", writer, [], failures)
