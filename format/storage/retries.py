"""For how long, and with what pauses, a failing request is repeated."""

from __future__ import annotations

import random
import time
from typing import Any

from featcache.format.errors import CacheError, brief

FIRST_CONTACT_SECONDS = 3
FIRST_PAUSE = 0.05
LONGEST_PAUSE = 10

# A generator of its own, so that a retry does not disturb the seeded generator that training uses.
_jitter = random.SystemRandom()


def may_pass(status: int) -> bool:
    """Whether an HTTP status says that the same request could succeed later."""
    return status in (408, 429) or (status >= 500 and status != 501)


class Retries:
    """How long to keep trying one server. Set `reached` once the server has answered."""

    def __init__(self, seconds: Any) -> None:
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise CacheError(f"retry_seconds is {brief(seconds)}. Give a number of seconds.")
        self._seconds = float(seconds)
        self.reached = False

    @property
    def seconds(self) -> float:
        # A server that has never answered is more likely mistyped than busy.
        return self._seconds if self.reached else min(self._seconds, FIRST_CONTACT_SECONDS)

    def start(self) -> Backoff:
        return Backoff(self)


class Backoff:
    """The pauses between one request's tries. Time counts from the first failure, since a sound upload may be slow."""

    def __init__(self, retries: Retries) -> None:
        self._retries = retries
        self._pause = FIRST_PAUSE
        self._first_failure: float | None = None

    def __call__(self, asked: float = 0) -> bool:
        """After a failure, pause and say whether to try again. The pause includes any seconds `asked` by the server."""
        now = time.monotonic()
        self._first_failure = self._first_failure or now
        left = self._retries.seconds - (now - self._first_failure)
        if left <= 0:
            return False
        time.sleep(min(asked, left) + _jitter.uniform(self._pause / 2, self._pause))
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        return True
