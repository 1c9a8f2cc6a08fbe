"""Lets requests skip memory after the store or the embedder has timed out, so that they don't all wait."""

import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from taskmem._core.runtime.backlog import Backlog
from taskmem._core.runtime.loops import finished

T = TypeVar("T")

_SLOW_SECONDS = 0.3
_PROBE_SECONDS = 0.2
_PROBE_AGAIN_SECONDS = 5.0
_WRITE_SECONDS = 2.0


class Outage:
    """A circuit breaker: while memory is down, one request at a time tries it, and the rest skip it."""

    def __init__(self) -> None:
        self._on = False
        self._next_probe = 0.0
        self._overdue: Sequence[Future[None]] = ()

    async def within(
        self, backlog: Backlog, seconds: float, work: Callable[[], Awaitable[T]], *, ends_it: bool
    ) -> T:
        """Await `work` for up to `seconds`, or raise TimeoutError. With `ends_it`, success ends an outage."""
        began, probing = time.monotonic(), self._on
        if probing and began < self._next_probe:
            raise TimeoutError("it has not answered an earlier request yet")
        if probing:
            self._next_probe, seconds = began + _PROBE_AGAIN_SECONDS, min(seconds, _PROBE_SECONDS)

        async def watched() -> T:
            try:
                result = await work()
            finally:
                self._next_probe = 0.0 if probing else self._next_probe
            self._on = self._on and not ends_it
            return result

        try:
            return await backlog.within(seconds, watched)
        except Exception as error:
            self._on |= isinstance(error, TimeoutError) or time.monotonic() - began > _SLOW_SECONDS
            raise

    async def wait_for(self, writes: Sequence[Future[None]]) -> None:
        """Wait briefly for these store writes, unless memory is down or an earlier write is still overdue."""
        healthy = not self._on and all(write.done() for write in self._overdue)
        if healthy and not await finished(writes, _WRITE_SECONDS):
            self._overdue = writes
