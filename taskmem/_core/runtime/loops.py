"""Runs work on another event loop, and waits for it from any loop or thread.

anyio's portals block the calling thread to start a task, and tie the task to its caller. Work that
outlives a request may do neither, so this is the one module that speaks to asyncio and trio directly.
"""

import asyncio
import contextvars
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeVar

import anyio
from anyio.lowlevel import current_token

from taskmem._core.errors import InputError

T = TypeVar("T")
Loop = Any
"""An asyncio loop or a trio token."""

inside_memory = contextvars.ContextVar("inside_memory", default=False)
"""True while taskmem or a critic is at work. A wrapped client then neither advises nor records its calls."""
MEMORY_HEADER = "x-taskmem-memory"
"""The HTTP header that, with the value `off`, tells the proxy to neither advise nor record a request."""

_loops: dict[str, Future[Loop]] = {}
_tasks: set[asyncio.Task[None]] = set()  # asyncio itself holds tasks only weakly.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loops.clear)


def current_loop() -> Loop:
    return current_token().native_token


def background(name: Literal["memory", "critics"] = "memory") -> Loop:
    """Return the named event loop, starting it in a thread of its own on first use.

    Critics (the code that judges steps) get a separate loop, since a user's critic may block.
    """
    mine: Future[Loop] = Future()

    async def serve() -> None:
        mine.set_result(current_loop())
        await anyio.sleep_forever()

    if (started := _loops.setdefault(name, mine)) is mine:
        threading.Thread(target=anyio.run, args=(serve,), name=f"taskmem-{name}", daemon=True).start()
    return started.result()


@contextmanager
def own_work() -> Iterator[None]:
    """Mark the code inside the `with` as taskmem's own, whose LLM calls get no advice and are not stored.

    The threads and tasks that it starts inherit the mark.
    """
    token = inside_memory.set(True)
    try:
        yield
    finally:
        inside_memory.reset(token)


async def in_thread(work: Callable[[], T]) -> T:
    """Run `work` in a thread, without waiting for room in the application's pool of threads."""
    return await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))


def spawn(loop: Loop, work: Callable[[], Awaitable[T]], *, own: bool = True) -> Future[T]:
    """Start `work` on the event loop `loop`, with the caller's context variables, and return its future.

    `own` marks the work as taskmem's own, whose LLM calls get no advice and are not stored. Cancelling the
    future cancels the work, and so does the end of the loop.
    """
    result: Future[T] = Future()
    context = contextvars.copy_context()
    if own:
        context.run(inside_memory.set, True)
    if sniffio := sys.modules.get("sniffio"):  # The caller's loop may be of the other kind.
        context.run(sniffio.current_async_library_cvar.set, None)

    async def run() -> None:
        with anyio.CancelScope() as scope, suppress(InvalidStateError):
            result.add_done_callback(lambda _: result.cancelled() and _call_soon(loop, scope.cancel))
            try:
                result.set_result(await work())
            except Exception as error:  # noqa: BLE001 - whoever reads the future raises it
                result.set_exception(error)
            finally:
                result.cancel()

    def start() -> None:
        if isinstance(loop, asyncio.AbstractEventLoop):
            task = loop.create_task(run(), context=context)
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)
            task.add_done_callback(lambda _: result.cancel())
            return
        try:
            sys.modules["trio"].lowlevel.spawn_system_task(run, context=context)
        except RuntimeError:
            result.cancel()

    if not _call_soon(loop, start):
        result.cancel()
    return result


def block_on(work: Callable[[], Awaitable[T]]) -> T:
    """Run async `work` on a background event loop and block for its result, even inside another loop."""
    if threading.current_thread().name == "taskmem-memory":
        raise InputError("A blocking call cannot be made from within another. Await the TaskMem itself.")
    result = spawn(background(), work, own=False)
    try:
        return result.result()
    finally:
        result.cancel()  # After Ctrl-C.


async def finished(futures: Iterable[Future[Any]], timeout: float | None = None) -> bool:
    """Wait for the futures, and return whether all were done in time."""
    loop = current_loop()

    def wake(done: anyio.Event) -> Callable[[Future[Any]], object]:
        return lambda _: _call_soon(loop, done.set)

    waited = list(futures)
    with anyio.move_on_after(timeout):
        for future in waited:
            if not future.done():
                done = anyio.Event()
                future.add_done_callback(wake(done))
                await done.wait()
    return all(future.done() for future in waited)


def is_stopped(loop: Loop) -> bool:
    """Whether `loop` is an asyncio loop that is not running, as after `run_until_complete` has returned."""
    return isinstance(loop, asyncio.AbstractEventLoop) and not loop.is_running()


def _call_soon(loop: Loop, callback: Callable[[], object]) -> bool:
    try:
        (loop.call_soon_threadsafe if hasattr(loop, "call_soon_threadsafe") else loop.run_sync_soon)(callback)
    except RuntimeError:  # The loop has ended.
        return False
    return True
