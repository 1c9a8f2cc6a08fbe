"""Allows one rule-learning LLM call at a time per scope (a user or project), and pauses after a failure."""

import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar
from weakref import WeakSet

import anyio

from taskmem._core.errors import RemovedError
from taskmem._core.runtime.backlog import Backlog
from taskmem._core.runtime.log import warn
from taskmem._core.runtime.loops import Loop, current_loop, finished, is_stopped

T = TypeVar("T")

GIVE_UP_SECONDS = 900.0
_MOST_AT_ONCE = 8
# After a failure the distiller is left alone for this many seconds, and twice as long after each further one.
_FIRST_REST, _LONGEST_REST = 30.0, 3600.0


class Calls:
    """Tracks the rule-learning LLM calls in progress, at most one for each scope (a user or project).

    A call that outlasts `timeout` goes on in the background until the memory is closed.
    """

    def __init__(self, backlog: Backlog, timeout: float) -> None:
        self._backlog, self._timeout = backlog, timeout
        self._running: dict[str, tuple[Loop, Future[None]]] = {}
        self._late = WeakSet[Future[None]]()
        self._rest, self._rests_until = 0.0, 0.0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._rests_until

    async def start(self, key: str, work: Callable[[], Awaitable[object]], *, wait: bool) -> bool:
        """Start `work`, an LLM call, in the background, unless user or project `key` has one running.

        With `wait`, return True if the running call ends within the timeout. Otherwise return False.
        """
        if self.is_resting or (not wait and len(self._running) >= _MOST_AT_ONCE):
            return False
        done: Future[None] = Future()
        if (running := self._claim(key, done)) is not done:
            return wait and running not in self._late and await finished([running], self._timeout)

        async def call() -> None:
            try:
                await self.watched(work)
            except Exception as error:  # noqa: BLE001 - memory never takes the agent down
                warn(f"The distiller failed, so runs are quoted. It pauses for {self._rest:g} s.", error)
            finally:
                self._end(key, done)

        if not wait:  # As a follow-up it outlives the caller's loop, and `flush` waits for it.
            if not self._backlog.follow(None, call, current_loop(), "Learning"):
                self._end(key, done)
            return False
        try:
            await self._backlog.within(self._timeout, call, lambda: self._end(key, done))
        except TimeoutError:
            self._late.add(done)
            late = TimeoutError(f"no answer within encode.distill_timeout, {self._timeout:g} s")
            warn("The distiller is late, so runs are quoted until it has answered.", late)
            return False
        return True

    async def alone(self, key: str, work: Callable[[], Awaitable[T]]) -> T | None:
        """Run `work`, an LLM call that learns rules for user or project `key`, and return its result.

        If `key` already has such a call in progress, wait for that call instead and return None.
        """
        done: Future[None] = Future()
        if (running := self._claim(key, done)) is not done:
            await finished([running], GIVE_UP_SECONDS)
            return None
        try:
            return await self.watched(work)
        finally:
            self._end(key, done)

    async def watched(self, work: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `work`, an LLM call. If it fails, pause new LLM calls for a while."""
        try:
            with anyio.fail_after(max(self._timeout, GIVE_UP_SECONDS)):
                result = await work()
        except RemovedError:
            raise
        except Exception:
            self._rest = min(2 * self._rest or _FIRST_REST, _LONGEST_REST)
            self._rests_until = time.monotonic() + self._rest
            raise
        self._rest = self._rests_until = 0.0
        return result

    def _claim(self, key: str, done: Future[None]) -> Future[None]:
        """Return the future of user or project `key`'s running LLM call. If none, `done` becomes it."""
        for name, (loop, stranded) in self._running.copy().items():
            if is_stopped(loop):  # Its call will never end.
                self._end(name, stranded)
        return self._running.setdefault(key, (current_loop(), done))[1]

    def _end(self, key: str, done: Future[None]) -> None:
        with suppress(InvalidStateError):  # It was given up as stranded.
            done.set_result(None)
            del self._running[key]
