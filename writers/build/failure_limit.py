"""How much may fail in a build, so that a dead GPU or mount is not taken for a corpus of bad items."""

from __future__ import annotations

import math
import numbers

from featcache.format.errors import CacheError, brief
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
    limit = f"over the limit of {most:,}" if failed > most else "and none was stored"
    return CacheError(
        f"The build of {url} stopped, since {failed:,} of its {keys:,} keys failed, {limit}. {why}. Correct that "
        "and build again: finished rows are kept, and these keys are tried again. If so many items are really "
        "bad, raise max_failed, which is a number of keys or a share of them."
    )


class FailureLimit:
    """Counts the failures of one process, to stop it early. The round's leader counts those of all."""

    def __init__(self, work: WorkList, settings: Settings) -> None:
        self._work, self._settings, self.most = work, settings, most_failed(settings, len(work))
        self._failed = self._in_a_row = 0
        self._held: list[Failure] = []
        self.last_cause: str | None = None

    def count(self, finished: EncodedRows, fresh: bool) -> None:
        """Keys that have failed in an earlier build are expected to fail again, and do not count as a run."""
        errors = [failure for failure in finished.failures if not failure.skip]
        self._failed += len(errors)
        self._in_a_row = 0 if len(finished) else self._in_a_row + fresh * len(finished.causes)
        self.last_cause = finished.causes[-1] if finished.causes else self.last_cause
        if self._settings.on_error != "skip":
            return
        # Failures are published once this process has shown that it still works. Otherwise the other processes
        # would give up on the keys that a dead GPU had touched, and skip them.
        if len(finished):
            finished.failures += self.release().failures
        else:
            self._held += errors
            finished.failures = [failure for failure in finished.failures if failure.skip]

    def release(self) -> EncodedRows:
        held, self._held = self._held, []
        return EncodedRows(failures=held)

    def check(self) -> None:
        url, skips = self._work.header.url, self._settings.on_error == "skip"
        if self._failed > self.most:
            raise too_many(url, self._failed, len(self._work), self.most, self.last_cause)
        if self._settings.max_failed is None and self._in_a_row >= MOST_FAILURES_IN_A_ROW:
            what = "groups" if self._work.keep_together else "keys"
            remedy = "give max_failed, which lifts this rule" if skips else "the next build goes on past them"
            raise CacheError(
                f"The build of {url} stopped, since {self._in_a_row:,} {what} in a row failed; the last with "
                f"{brief(self.last_cause, 400)}. Correct that, then build again. If these {what} are really bad, "
                f"{remedy}."
            )
