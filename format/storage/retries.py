"""For how long, and with what pauses, a failing request is repeated."""

from __future__ import annotations

import random
import time
from typing import Any

from featcache.format.errors import CacheError, brief

FIRST_CONTACT_SECONDS = 3
FIRST_PAUSE = 0.05
LONGEST_PAUSE = 10

# Its own generator, so that a retry does not disturb the seeded one that training uses.
_jitter = random.SystemRandom()


def may_pass(status: int) -> bool:
    """Whether an HTTP status says that the same request could succeed later."""
    return status in (408, 429) or (status >= 500 and status != 501)


class Retries:
    """The patience with one server. Set `reached` once it has answered."""

    def __init__(self, seconds: Any) -> None:
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise CacheError(f"retry_seconds is {brief(seconds)}. Give a number of seconds.")
        self._seconds, self.reached = float(seconds), False

    @property
    def seconds(self) -> float:
        # A server that has never answered is more likely mistyped than busy.
        return self._seconds if self.reached else min(self._seconds, FIRST_CONTACT_SECONDS)

    def start(self) -> Backoff:
        return Backoff(self)


class Backoff:
    """One request's pauses. Time counts from its first failure, since an upload may be slow and yet sound."""

    def __init__(self, retries: Retries) -> None:
        self._retries, self._pause = retries, FIRST_PAUSE
        self._first_failure: float | None = None

    def __call__(self, asked: float = 0) -> bool:
        """After a failure: pause, for the seconds `asked` by the server if any, and say whether to try again."""
        now = time.monotonic()
        self._first_failure = self._first_failure or now
        left = self._retries.seconds - (now - self._first_failure)
        if left <= 0:
            return False
        time.sleep(min(asked, left) + _jitter.uniform(self._pause / 2, self._pause))
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        return True
