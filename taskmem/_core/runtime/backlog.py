"""Runs a memory's background jobs, such as storing and judging steps. The program waits for them at exit."""

import atexit
import concurrent.futures
import contextvars
import functools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

import anyio

from taskmem._core.errors import RemovedError, TaskMemWarning
from taskmem._core.runtime.log import warn
from taskmem._core.runtime.loops import Loop, background, current_loop, finished, is_stopped, spawn

T = TypeVar("T")
Job = Callable[[], Awaitable[object]]

MOST_PENDING = 1024
MOST_LATE = 16
_WRITES_AT_ONCE = 16
_FOLLOW_UPS_AT_ONCE = 8
# A step that is not stored is lost, while one that is not judged is judged next time.
_CLOSING_WRITE_SECONDS = 60.0
_CLOSING_JUDGE_SECONDS = 10.0

_backlogs: "weakref.WeakSet[Backlog]" = weakref.WeakSet()


def report(message: str, error: BaseException | None = None) -> None:
    """Warn of a fault without ever raising, even in a program that turns warnings into errors."""
    with suppress(TaskMemWarning):
        warn(message, error)


class Backlog:
    """Runs background jobs: writes, which store an agent's steps, and follow-ups, such as judging them.

    A follow-up never delays a write.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._writes: set[Future[None]] = set()
        self._latest: dict[str, Future[None]] = {}
        self._follow_ups: dict[Future[None], tuple[Loop, Future[None]]] = {}
        self._late: set[Future[Any]] = set()
        self._limiters: dict[str, anyio.CapacityLimiter] = {}

    @property
    def pending(self) -> int:
        return len(self._writes) + len(self._follow_ups)

    def write(self, names: Sequence[str], job: Job, *, delay: float = 0) -> Future[None] | None:
        """Start a background `job` that writes to the store. Return its future, or None if overloaded.

        `names` are ids, such as a run's id, by which callers of `stored` can wait for the job. The job starts
        after `delay` seconds, and after the previous job that was given the id `names[0]`.
        """
        if len(self._writes) >= MOST_PENDING:
            report(f"{MOST_PENDING} steps await the store, so this one is left for its run's next turn.")
            return None

        async def run() -> None:
            await anyio.sleep(delay)
            await finished([before] if before else [])
            async with self._limiter("writes", _WRITES_AT_ONCE):
                await _guarded(job, "A step could not be stored.")

        def forget(done: Future[None]) -> None:
            with self._lock:
                self._writes.discard(done)
                for name in names:
                    if self._latest.get(name) is done:
                        del self._latest[name]

        _watch(self)
        with self._lock:
            before = self._latest.get(names[0])
            written = spawn(background(), run)
            self._writes.add(written)
            self._latest.update(dict.fromkeys(names, written))
        written.add_done_callback(forget)
        return written

    def follow(
        self, written: Future[None] | None, job: Job, home: Loop | None = None, what: str = "Judging"
    ) -> bool:
        """Run `job`, such as judging a step, in the background once the future `written` is done.

        Return False if too many jobs are pending. The job runs on the event loop `home`, or restarts on a
        background loop if `home` ends. `what` labels it in warnings, and at most eight per label run at once.
        """
        if len(self._follow_ups) >= MOST_PENDING:
            report(
                f"{what} is skipped: {MOST_PENDING} jobs wait. Unjudged steps are left for judge_pending()."
            )
            return False
        done: Future[None] = Future()
        context = contextvars.copy_context()

        async def run() -> None:
            await finished([written] if written else [])
            async with self._limiter(f"{what} {id(current_loop())}", _FOLLOW_UPS_AT_ONCE):
                await _guarded(job, f"{what} failed.")

        def start(loop: Loop, *, movable: bool) -> None:
            attempt = context.copy().run(spawn, loop, run)
            self._follow_ups[done] = (loop, attempt)
            attempt.add_done_callback(functools.partial(end, movable=movable))

        def end(attempt: Future[None], *, movable: bool) -> None:
            if attempt.cancelled() and movable:
                start(background("critics"), movable=False)
                return
            del self._follow_ups[done]
            if not self._follow_ups:  # The limiters of loops that have ended would pile up.
                self._limiters = {name: kept for name, kept in self._limiters.items() if name == "writes"}
            done.set_result(None)

        _watch(self)
        start(home or background("critics"), movable=home is not None)
        return True

    async def within(
        self, seconds: float, work: Callable[[], Awaitable[T]], ended: Callable[[], object] = lambda: None
    ) -> T:
        """Return the result of `work`, or raise TimeoutError after `seconds`.

        Up to 16 timed-out jobs keep running, to fill caches for the next call. `ended` is called once the
        work is over, even if the work was cancelled before it began.
        """
        result = spawn(current_loop(), work)
        result.add_done_callback(lambda _: ended())
        try:
            await finished([result], max(seconds, 0))
        finally:
            if len(self._late) >= MOST_LATE:
                result.cancel()
            elif not result.done():
                _watch(self)
                self._late.add(result)
                result.add_done_callback(self._late.discard)
        if not result.done() or result.cancelled():
            raise TimeoutError("the deadline passed")
        return result.result()

    async def stored(self, name: str | None = None) -> None:
        """Wait for the pending writes of the run or response with this id or, given None, for all."""
        if name is None:
            await finished(self._writes.copy())
        elif latest := self._latest.get(name):
            await finished([latest])

    async def flush(self, timeout: float | None) -> bool:
        """Wait for all pending jobs, and return whether they finished in time."""
        return await finished([*self._writes.copy(), *self._rescued()], timeout)

    async def close(self) -> None:
        """Cancel timed-out jobs, then wait up to 60 s for writes and 10 s more for jobs such as judging."""
        for pending, seconds in self._closing():
            await finished(pending, seconds)

    def _closing(self) -> list[tuple[list[Future[None]], float]]:
        for late in self._late.copy():
            late.cancel()
        writes = list(self._writes.copy())
        return [(writes, _CLOSING_WRITE_SECONDS), (self._rescued(), _CLOSING_JUDGE_SECONDS)]

    def _rescued(self) -> list[Future[None]]:
        """Return the futures of pending jobs such as judging, restarting any whose event loop has stopped."""
        follow_ups = self._follow_ups.copy()
        for loop, attempt in follow_ups.values():
            if is_stopped(loop):
                attempt.cancel()
        return list(follow_ups)

    def _limiter(self, name: str, size: int) -> anyio.CapacityLimiter:
        return self._limiters.get(name) or self._limiters.setdefault(name, anyio.CapacityLimiter(size))


async def _guarded(job: Job, message: str) -> None:
    try:
        with suppress(RemovedError):
            await job()
    except Exception as error:  # noqa: BLE001 - nobody is left to raise it to
        report(message, error)


def _watch(backlog: Backlog) -> None:
    _backlogs.add(backlog)
    _register_hooks()


@functools.cache
def _register_hooks() -> None:
    # By the time of `atexit`, executors refuse work and threads may not start. Threading's own hooks run
    # earlier, newest first, so the executors must register theirs before ours.
    for executors in ("thread", "process"):
        with suppress(RuntimeError):
            import_module(f"concurrent.futures.{executors}")
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(_finish_all, judging=True)  # type: ignore[attr-defined]
    atexit.register(_finish_all, judging=False)  # For threads that worked on after the main one.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_disown_all)


def _finish_all(*, judging: bool) -> None:
    for backlog in list(_backlogs):
        for pending, seconds in backlog._closing()[: 1 + judging]:
            concurrent.futures.wait(pending, seconds)
        if backlog._writes:
            report(f"The store did not take {len(backlog._writes)} steps before the program ended.")


def _disown_all() -> None:
    for backlog in list(_backlogs):
        backlog._reset()
