"""One event loop, in a thread of its own, for users' `async` functions."""

from __future__ import annotations

import concurrent.futures
import functools
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from featcache.format.memory.device import callers_device
from featcache.writers.signals import SIGNAL_SECONDS

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

OTHER_LOOP = (
    "featcache runs async functions in an event loop of its own. Make a session or a client that belongs to a loop "
    "inside the async function, on its first call."
)
_starting = threading.Lock()


def awaited(result: Any) -> Any:
    """`result`, or if it is awaitable, its outcome. This works even while the caller's own event loop is running."""
    if not inspect.isawaitable(result):
        return result
    import asyncio

    with _starting:
        loop = _loop(os.getpid())
    torch = sys.modules.get("torch")
    outcome = _outcome(result, callers_device(), torch is not None and torch.is_grad_enabled())
    future = asyncio.run_coroutine_threadsafe(outcome, loop)
    try:
        while not future.done():
            concurrent.futures.wait([future], SIGNAL_SECONDS)
        value, error = future.result()
    finally:
        future.cancel()
    if error is None:
        return value
    if isinstance(error, RuntimeError) and any(words in str(error) for words in ("loop", "inside a task")):
        error.add_note(OTHER_LOOP)
    raise error


async def _outcome(
    result: Awaitable[Any], adopt_device: Callable[[], None], gradients: bool
) -> tuple[Any, BaseException | None]:
    # The device and the gradient mode are not restored afterwards, since other calls overlap in this thread.
    adopt_device()
    if torch := sys.modules.get("torch"):
        torch.set_grad_enabled(gradients)
    try:
        return await result, None
    except BaseException as error:
        # KeyboardInterrupt and SystemExit would otherwise end the loop.
        return None, error


@functools.cache
def _loop(process: int) -> AbstractEventLoop:
    """The one loop of a process. It never ends, since clients and semaphores stay bound to their first loop."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="featcache-async", daemon=True).start()
    return loop
