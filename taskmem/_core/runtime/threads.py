"""Runs work in threads, so that cancelling the caller does not have to wait for the thread."""

import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from anyio import CapacityLimiter, to_thread

from taskmem._core.runtime.loops import finished

T = TypeVar("T")

_caller_left: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("left", default=None)


class Abandoned(BaseException):
    """Ends a thread's wait, because the call that it works for was cancelled."""


async def in_abandonable_thread(work: Callable[[], T], limiter: CapacityLimiter, *, daemon: bool) -> T:
    """Run `work` in a thread. Cancelling returns at once, and ends the thread at its next `pause`.

    Exit waits for the thread unless it is a `daemon`, since exiting during a call of embedded Chroma crashes.
    """
    left, running = threading.Event(), threading.Lock()

    def run() -> T:
        with running:
            _caller_left.set(left)
            pause(0)
            return work()

    try:
        if not daemon:
            return await to_thread.run_sync(run, abandon_on_cancel=True, limiter=limiter)
        async with limiter:
            return await in_daemon_thread(run)
    finally:
        left.set()
        if running.locked() and not daemon:  # anyio's threads are daemons, so exit waits for this one.
            threading.Thread(target=running.acquire, name="taskmem", daemon=False).start()


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Run `work` in a new thread that does not hold up exit. Use it for work that may never return."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # noqa: BLE001 - the caller raises it
            result.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="taskmem", daemon=True).start()
    await finished([result])
    return result.result()


def pause(seconds: float) -> None:
    """Sleep, or raise `Abandoned` as soon as the call that this thread works for is cancelled."""
    if (left := _caller_left.get()) is None:
        time.sleep(seconds)
    elif left.wait(seconds):
        raise Abandoned
