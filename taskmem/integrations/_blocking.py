"""A TaskMem for code that cannot await."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self

from taskmem._core.runtime.loops import block_on
from taskmem._memory import TaskMem
from taskmem._service.playbook.view import PlaybookView
from taskmem.integrations._turns.link import MemoryLike, memory_at

_END = object()


class Blocking:
    """Offers each method of a memory or its playbook as a plain call that waits for the result."""

    def __init__(self, memory: Any) -> None:
        self._memory = memory

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._memory, name)
        if isinstance(found, PlaybookView):
            return Blocking(found)
        return _waiting(found) if callable(found) else found

    def __dir__(self) -> list[str]:
        return ["close", *(name for name in dir(self._memory) if not name.startswith("_"))]

    def close(self) -> None:
        """Finish pending work and let go of the store."""
        block_on(self._memory.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def blocking(memory: MemoryLike) -> Blocking:
    """Return the memory, or the one at a path, as an object whose methods need no `await`.

    It works in any thread, also one whose event loop is running, as in a notebook.
    """
    return Blocking(memory_at(memory))


def _waiting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(method):
            return block_on(functools.partial(method, *args, **kwargs))
        result = method(*args, **kwargs)
        if isinstance(result, AsyncIterator):
            return _iterate(result)
        return Blocking(result) if isinstance(result, TaskMem) else result

    return call


def _iterate(items: AsyncIterator[Any]) -> Iterator[Any]:
    while (item := block_on(lambda: anext(items, _END))) is not _END:
        yield item
