"""How much may fail in a build, so that a dead GPU or mount is not taken for a corpus of bad items."""

from __future__ import annotations

import math
import numbers
from typing import Any

from featcache.format.errors import CacheError, brief, count, some
from featcache.format.manifests.commits import Failure
from featcache.writers.encode.encoder import EncodedRows
from featcache.writers.encode.options import Settings
from featcache.writers.intake.work_list import WorkList

MOST_FAILURES_IN_A_ROW = 64
USUAL_SHARE = 0.01
USUAL_COUNT = 20


def most_failed(settings: Settings, keys: int) -> int:
    """`max_failed` as a number of keys."""
    if (given := settings.max_failed) is None:
        usual = max(int(USUAL_SHARE * keys), min(USUAL_COUNT, keys // 2))
        return usual if settings.on_error == "skip" else keys
    return int(given) if isinstance(given, numbers.Integral) else math.floor(round(given * keys, 6))


def too_many(url: str, failed: int, keys: int, most: int, reason: str | None) -> CacheError:
    why = f"The last raised {brief(reason, 400)}" if reason else "`featcache status --failed` says why"
    limit = f"over the limit of {most:,}" if failed > most else "and none could be encoded"
    return CacheError(
        f"The build of {url} stopped, since {failed:,} of its {keys:,} keys failed, {limit}. {why}. Correct that "
        "and build again: finished rows are kept, and these keys are tried again. If so many items are really "
        "bad, raise max_failed, which is a number of keys or a share of them."
    )


class FailureLimit:
    """Counts the failures of one process, to stop it early. The round's leader counts those of all."""

    def __init__(self, work: WorkList, settings: Settings) -> None:
        self._work = work
        self._settings = settings
        self.most = most_failed(settings, len(work))
        self._failed: set[tuple[Any, ...]] = set()
        self._in_a_row = 0
        self._passing: list[Failure] = []
        self._unexplained = False
        self.last_cause: str | None = None

    def count(self, finished: EncodedRows) -> None:
        """Keys that have failed in an earlier build are expected to fail again, and do not count as a run."""
        self._failed.update(each.key for each in [*finished.failures, *finished.doubts] if not each.skip)
        if len(finished):
            self._in_a_row = 0
        elif finished.fresh:
            self._in_a_row += len(finished.causes)
        if finished.causes:
            self.last_cause = finished.causes[-1]
        self._passing += finished.passing
        self._unexplained |= bool(finished.doubts) and not finished.fresh

    def check_doubts(self) -> None:
        """After a round: raise if another round would leave the same keys neither encoded nor skipped."""
        url = self._work.header.url
        if self._passing:
            keys = some([each.key[0] if len(each.key) == 1 else each.key for each in self._passing])
            raise CacheError(
                f"The build of {url} stopped, since {count(len(self._passing), 'key')} ({keys}) kept failing, the "
                f"last with {brief(self._passing[-1].error, 400)}. A time-out or a fault of a service or mount "
                "does not show that an item is bad, so none was skipped. The other rows are committed. Build again "
                "later, or catch that error and raise fc.Skip to leave such items out."
            )
        if self._unexplained:
            raise too_many(url, len(self._failed), len(self._work), self.most, self.last_cause)

    def check(self) -> None:
        url = self._work.header.url
        skips = self._settings.on_error == "skip"
        if len(self._failed) > self.most:
            raise too_many(url, len(self._failed), len(self._work), self.most, self.last_cause)
        if self._settings.max_failed is None and self._in_a_row >= MOST_FAILURES_IN_A_ROW:
            what = "groups" if self._work.keep_together else "keys"
            remedy = "give max_failed, which lifts this rule" if skips else "the next build goes on past them"
            raise CacheError(
                f"The build of {url} stopped, since {self._in_a_row:,} {what} in a row failed; the last with "
                f"{brief(self.last_cause, 400)}. Correct that, then build again. If these {what} are really bad, "
                f"{remedy}."
            )
