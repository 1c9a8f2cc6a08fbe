"""Runs work in threads, so that cancelling the caller does not have to wait for the thread."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from anyio import CapacityLimiter, to_thread

from taskmem._core.runtime.loops import finished

T = TypeVar("T")

_caller_left: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("left", default=None)


class Abandoned(BaseException):
    """Raised in a waiting worker thread when the async call that started the thread has been cancelled."""


async def in_abandonable_thread(work: Callable[[], T], limiter: CapacityLimiter, *, daemon: bool) -> T:
    """Run `work` in a thread. If the caller is cancelled, the thread is left to stop at its next `pause()`.

    Unless `daemon` is set, the program waits for the thread at exit, since exiting during a call to embedded
    Chroma crashes.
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


_Job = TypeVar("_Job")


def batches(items: Iterable[_Job], size: int) -> Iterator[list[_Job]]:
    listed = list(items)
    return (listed[at : at + size] for at in range(0, len(listed), size))


class Grouped(Generic[_Job]):
    """Batches the jobs of many threads. One thread at a time takes all waiting jobs and does them."""

    def __init__(self) -> None:
        self._waiting: list[tuple[_Job, Future[Any]]] = []
        self._turn = threading.Lock()

    def submit(self, job: _Job, run: Callable[[Sequence[tuple[_Job, Future[Any]]]], None]) -> Any:
        """Queue `job`, wait until some thread has done it as part of a batch, and return its result.

        `run` gets the batch as (job, future) pairs, and must set each future or raise to fail them all.
        """
        result: Future[Any] = Future()
        self._waiting.append((job, result))
        while not result.done():
            if self._turn.acquire(timeout=0.05):  # A job that is done need not wait for later batches.
                try:
                    self._take_turn(result, run)
                finally:
                    self._turn.release()
            else:
                try:
                    pause(0)
                except Abandoned:
                    result.cancel()
                    raise
        return result.result()

    def _take_turn(self, own: Future[Any], run: Callable[[Sequence[tuple[_Job, Future[Any]]]], None]) -> None:
        if own.done():
            return
        batch = [self._waiting.pop(0) for _ in range(len(self._waiting))]
        batch = [pair for pair in batch if pair[1].running() or pair[1].set_running_or_notify_cancel()]
        try:
            run(batch)
        except BaseException as error:
            unsettled = [pair for pair in batch if not pair[1].done()]
            if isinstance(error, Abandoned):  # Only this thread's caller has cancelled; the rest go on.
                self._waiting[:0] = [pair for pair in unsettled if pair[1] is not own]
                raise
            for _, waiting in unsettled:
                waiting.set_exception(error)
