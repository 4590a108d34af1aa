"""Absorbing commits into a version, so that the state is read from a few files however many there were."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import pyarrow as pa

from featcache.format.manifests.commits import commit_ids, commit_path, failure_fields
from featcache.format.manifests.file_list import FileList
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.lists import write_list
from featcache.format.manifests.state import State, state_at
from featcache.format.manifests.versions import Version, advance, read_head, read_names, successor, write_names
from featcache.format.parquet.data_file import DataFile
from featcache.format.storage.store import new_id

FOLD_COMMITS = 256
FOLD_SHARE = 16
"""A fold rewrites the list of pending files, so it waits for at least one new commit for every 16 of them."""


def absorbing(
    state: State, pending: list[DataFile], failures: pa.Table = (), *, also: Collection[str] = ()
) -> dict[str, Any]:
    """The fields of a version that absorbs the state's commits, and the unreadable commits named in `also`.

    The manifests that earlier versions absorbed are deleted. The manifests absorbed now stay, in case the new version
    gets damaged.
    """
    header = state.header
    store = header.store
    earlier = read_names(header, state.head.absorbed).intersection(state.listed)
    for _ in store.each(store.delete, map(commit_path, earlier)):
        pass
    return {
        "absorbed": write_names(header, earlier | {commit.id for commit in state.commits} | set(also)),
        "pending": FileList.of(pending).write(store) if pending else None,
        "failures": write_list(store, failure_fields(header.schema), [failures]) if len(failures) else None,
    }


def fold_if_due(header: CacheHeader, folder: str) -> None:
    """Absorb the waiting commits if they are many. A build calls this after each of its commits.

    The first process to see that a fold is due claims it with a file in `folder`.
    """
    listed = commit_ids(header)
    if len(listed) < FOLD_COMMITS:
        return
    head = read_head(header)
    due = max(FOLD_COMMITS, head.pending.rows // FOLD_SHARE if head.pending else 0)
    times = len(set(listed) - read_names(header, head.absorbed)) // due
    # A claim whose holder has died lapses when twice as many commits wait, since `times` is in its name.
    claim = f"{folder}/fold-{head.version}-{times}"
    if not times or not header.store.publish(claim, new_id().encode(), durable=False):
        return

    def change(head: Version) -> Version:
        state = state_at(header, head, strict=False)
        if len(state.commits) < FOLD_COMMITS:
            return head
        return successor(head, "fold", **absorbing(state, state.unmerged, state.failures))

    advance(header, change)
