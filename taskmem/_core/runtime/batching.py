"""Work in batches: a long list in pieces, and the jobs of many threads in one call."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from taskmem._core.runtime.threads import Abandoned, pause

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
        """Return the job's result. `run` gets a batch, and sets each job's future or raises for them all."""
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
