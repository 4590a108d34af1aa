"""Errors that are not an item's fault: a lack of memory, a broken device, and faults that pass."""

from __future__ import annotations

import errno
import random
import re
import socket
import subprocess
import time
import urllib.error
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from featcache.format.memory.device import finish_device_work
from featcache.writers.identity.as_json import is_a

T = TypeVar("T")
FIRST_PAUSE = 0.125
FEW_PAUSES = 6
"""About 8 seconds in all."""
MANY_PAUSES = 8
"""About half a minute, for a service that has answered before."""
RATE_LIMIT_PAUSES = 9
"""About a minute, which is the window of most rate limits."""
LONGEST_ASKED_PAUSE = 120
TOO_LARGE = 413
TOO_MANY_REQUESTS = 429

# Most libraries have no class for these faults, and only say so. cuDNN calls a very large input unsupported.
OUT_OF_MEMORY = re.compile(
    "out of memory|not enough memory|(can't|cannot|failed to) allocate memory|resource_exhausted"
    "|_alloc(ation)?_failed|cudnn_status_not_supported",
    re.IGNORECASE,
)
# The errors after which CUDA serves no more calls of the process.
BROKEN_DEVICE = re.compile(
    r"(cuda|hip)\b.*(device-side assert|illegal (memory access|instruction)|misaligned address|hardware stack error"
    r"|unspecified launch failure|launch timed out|invalid program counter|uncorrectable)",
    re.IGNORECASE,
)
# The clients of services share no base class, but they name their exceptions alike.
PASSING_CLASS = re.compile(
    "Timeout|TimedOut|Connect(ion)?(Error|Closed)|Disconnected|RateLimit|Throttl|ServiceUnavailable"
    "|(Network|Transport|Protocol|ChunkedEncoding|ClientPayload)Error|IncompleteRead"
)
PASSING_TEXT = re.compile(
    r"too many requests|rate limit|service unavailable|bad gateway|internal server error|timed out"
    r"|gateway time-?out|connection (reset|refused)|\b(http|status|error code)\W+(code\W+|error\W+)?(429|5\d\d)\b",
    re.IGNORECASE,
)
PASSING_ERRNOS = {
    *(errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
    *(errno.EMFILE, errno.ENFILE),
}
PASSING_GRPC = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"}
_jitter = random.SystemRandom()


class OnPurpose(Exception):
    """The base of `fc.Skip`, whose text and cause are the user's own and tell of no fault."""


@dataclass(frozen=True, slots=True)
class Fault:
    """An error of the user's code, and what kind it is."""

    error: Exception
    loading: bool
    passing: bool
    out_of_memory: bool
    breaks_device: bool

    @staticmethod
    def of(error: Exception, *, loading: bool = False) -> Fault:
        broken = not loading and _breaks_device(error)
        passing = not broken and is_passing(error)
        return Fault(error, loading, passing, not broken and not passing and _is_out_of_memory(error), broken)

    @property
    def on_purpose(self) -> bool:
        return isinstance(self.error, OnPurpose)

    def release(self) -> None:
        """Drop the tracebacks, whose frames hold the GPU's memory."""
        error: BaseException | None = self.error
        while error is not None and error.__traceback__ is not None:
            error.__traceback__ = None
            error = error.__context__


def _is_out_of_memory(error: Exception) -> bool:
    """Whether a smaller batch may work."""
    if isinstance(error, OnPurpose):
        return False
    if isinstance(error, MemoryError) or is_a(error, "torch", "OutOfMemoryError"):
        return True
    return _status(error) == TOO_LARGE or bool(OUT_OF_MEMORY.search(str(error)))


def _breaks_device(error: Exception) -> bool:
    """Whether this process can no longer use its GPU after `error`."""
    # A service's answer may tell of the service's own GPU.
    if BROKEN_DEVICE.search(str(error)) and _status(error) is None:
        return True
    # A failed assert in a kernel often shows as an error of cuBLAS or cuDNN, and only the next wait names it.
    try:
        finish_device_work()
    except RuntimeError:
        return True
    return False


def is_passing(error: BaseException) -> bool:
    """Whether `error` is a time-out, a cut connection, a lost mount, or a service's answer 429 or 5xx."""
    # A decoder that hangs on a file is no service.
    if isinstance(error, OnPurpose | subprocess.TimeoutExpired):
        return False
    for cause in _causes(error):
        if (status := _status(cause)) is not None:
            return status in (408, TOO_MANY_REQUESTS) or status >= 500
        if _says_passing(cause):
            return True
    return False


def _says_passing(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_passing, error.exceptions))
    if isinstance(error, socket.gaierror) or any(PASSING_CLASS.search(c.__name__) for c in type(error).__mro__):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in PASSING_ERRNOS
    if is_a(error, "grpc", "RpcError") and hasattr(error, "code"):
        return error.code().name in PASSING_GRPC
    # Other classes, such as ValueError, often quote the item, whose text may say anything.
    return type(error) in (Exception, RuntimeError, OSError) and bool(PASSING_TEXT.search(str(error)))


def _causes(error: BaseException) -> Iterator[BaseException]:
    cause: Any = error
    for _ in range(8):
        if not isinstance(cause, BaseException):
            return
        yield cause
        cause = cause.__cause__ or (cause.reason if isinstance(cause, urllib.error.URLError) else None)


def _status(error: BaseException) -> int | None:
    """The HTTP status of a failed request, where urllib, requests, httpx, aiohttp or botocore put it."""
    response = getattr(error, "response", None)
    found = [
        getattr(each, name, None) for each in (error, response) for name in ("status_code", "status", "code")
    ]
    if isinstance(response, Mapping):
        found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)


def pause_after(error: Exception, pauses: int, *, patient: bool) -> float | None:
    """The seconds to wait after `error`, when there have been `pauses` already. None to give up."""
    most = MANY_PAUSES if patient else FEW_PAUSES
    if any(_status(cause) == TOO_MANY_REQUESTS for cause in _causes(error)):
        most = RATE_LIMIT_PAUSES
    if pauses >= most:
        return None
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None)
    asked = str(headers.get("Retry-After", "")) if headers is not None and hasattr(headers, "get") else ""
    least = min(float(asked), LONGEST_ASKED_PAUSE) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked) else 0.0
    # Calls that were refused together must not all come back together.
    return max(least, FIRST_PAUSE * 2.0**pauses * _jitter.uniform(0.75, 1.25))


def patiently(load: Callable[[Any], T], argument: Any) -> T:
    """`load(argument)`, tried again after growing pauses while it raises passing faults."""
    pauses = 0
    while True:
        try:
            return load(argument)
        except Exception as error:
            if not is_passing(error) or (seconds := pause_after(error, pauses, patient=False)) is None:
                raise
        time.sleep(seconds)
        pauses += 1
