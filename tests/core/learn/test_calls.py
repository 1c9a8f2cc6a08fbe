"""A distiller's call that is cut short never keeps a later one from being made."""

import asyncio

import anyio
import pytest

from taskmem import TaskMemWarning
from taskmem._core.learn.calls import Calls
from taskmem._core.runtime.backlog import Backlog


async def is_made(calls):
    made = []

    async def work():
        made.append(True)

    await calls.start("scope", work, wait=True)
    return bool(made)


def test_a_call_that_is_cancelled_before_it_starts():
    async def main():
        calls = Calls(Backlog(), 5)
        asyncio.create_task(calls.start("scope", anyio.sleep_forever, wait=True))  # noqa: RUF006
        for _ in range(2):  # The first lets it ask for the call's task, the second has that task made.
            await asyncio.sleep(0)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0.01)
        return await is_made(calls)

    assert asyncio.run(main())


def test_a_call_on_a_loop_that_was_left():
    calls, loop = Calls(Backlog(), 0.05), asyncio.new_event_loop()
    with pytest.warns(TaskMemWarning, match="late"):
        loop.run_until_complete(calls.start("scope", anyio.sleep_forever, wait=True))
    assert asyncio.run(is_made(calls))
    for task in asyncio.all_tasks(loop):
        task.cancel()
    loop.run_until_complete(asyncio.sleep(0.01))
    loop.close()


async def test_closing_ends_a_call_in_flight():
    backlog, ended = Backlog(), anyio.Event()
    calls = Calls(backlog, 0.05)

    async def hang():
        try:
            await anyio.sleep_forever()
        finally:
            ended.set()

    with pytest.warns(TaskMemWarning, match="late"):
        await calls.start("scope", hang, wait=True)
    await backlog.close()
    await ended.wait()
    assert await is_made(calls)


async def test_nobody_waits_for_a_call_that_is_already_late():
    backlog, answer = Backlog(), anyio.Event()
    calls = Calls(backlog, 0.01)
    with pytest.warns(TaskMemWarning, match="late"):
        await calls.start("scope", answer.wait, wait=True)
    with anyio.CancelScope() as scope:
        scope.cancel()  # Any wait would end in a cancellation.
        assert not await calls.start("scope", answer.wait, wait=True)
    assert not scope.cancelled_caught
    await backlog.close()
