"""What the wrapper does behind the reply's back: deadlines, bounds, exit, and blocking access."""

import asyncio
import contextvars
import subprocess
import sys
import threading

import anyio
import openai
import pytest
from fixtures import exchange, user
from proxies import serve  # noqa: F401
from upstream import LESSON, QUESTION, has_block, stored, teach, until

from taskmem import (
    ChromaDB,
    Condenser,
    InputError,
    LLMChatResponse,
    StoreError,
    TaskMem,
    TaskMemWarning,
    blocking,
    with_memory,
)
from taskmem._core.runtime import backlog
from taskmem._memory import service_of
from taskmem.integrations._turns import outage
from taskmem.integrations._turns.advice import Advice
from taskmem.integrations._turns.link import Link
from taskmem.testing import InstantEmbed, ScriptedChat

ASK = {"model": "m", "messages": [user(QUESTION)]}


@pytest.fixture
def sdk(llm):
    with openai.OpenAI(**llm.client_kwargs) as client:
        yield client


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


async def passing(gate):
    while not gate.is_set():
        await anyio.sleep(0.01)


async def test_a_slow_critic_holds_up_neither_replies_nor_storing_nor_feedback(sdk, make_memory, gate):
    async def critic(_):
        return gate.wait()  # It even blocks its event loop.

    memory = make_memory(eval_func=critic)
    client = with_memory(sdk, memory)
    client.chat.completions.create(**ASK)
    reply = client.chat.completions.create(model="m", messages=[*exchange(QUESTION, "OK."), user("Thanks")])
    await memory.feedback(reply.id, True)
    assert [step.verdict for step in await stored(memory)] == [None, None]
    assert client.flush(0.05) is False
    gate.set()
    assert client.flush() is True
    assert all(step.verdict.correctness for step in await stored(memory))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_async_critic_runs_on_its_callers_loop_and_may_use_the_client(llm, backend):
    async def main():
        go = anyio.Event()

        async def critic(_):
            await go.wait()
            return True, 1.0, (await client.chat.completions.create(**ASK)).choices[0].message.content

        async with TaskMem(vectorstore=ChromaDB(embedding=InstantEmbed()), eval_func=critic) as memory:
            async with with_memory(openai.AsyncOpenAI(**llm.client_kwargs), memory) as client:
                llm.script("Refunded.", "Fine.")
                await client.chat.completions.create(**ASK)
                assert not await client.flush(0.05)
                go.set()
            return [(step.action, step.verdict.comment) for step in await stored(memory)]

    assert anyio.run(main, backend=backend) == [("Refunded.", "Fine.")]


def test_work_outlives_the_event_loop_that_began_it(llm, sdk, gate):
    async def critic(_):
        await passing(gate)
        return True

    memory = TaskMem(vectorstore=ChromaDB(embedding=InstantEmbed()), eval_func=critic)

    async def main():
        async with openai.AsyncOpenAI(**llm.client_kwargs) as client:
            reply = await with_memory(client, memory).chat.completions.create(**ASK)
            await memory.episode(reply.id)

    asyncio.run(main())
    gate.set()
    assert with_memory(sdk, memory).flush()
    assert [step.verdict.correctness for step in blocking(memory).records()] == [True]


async def test_a_late_recall_is_skipped_and_still_fills_the_cache(sdk, llm, make_memory, gate, monkeypatch):
    async def slowly(_):
        await passing(gate)
        return f"- {LESSON} [1]"

    distiller = ScriptedChat(slowly)
    memory = make_memory(chat_client=distiller)
    await teach(memory)
    find = Advice.find  # It now waits for the distiller, so it is late on any machine.
    monkeypatch.setattr(Advice, "find", lambda *given, **asked: find(*given, **asked | {"wait": None}))
    llm.default = 500  # No new step, so the evidence stays the same.
    with pytest.warns(TaskMemWarning, match="goes without it"), pytest.raises(openai.InternalServerError):
        with_memory(sdk, memory, deadline=0.05).chat.completions.create(**ASK)
    assert llm.requests[-1]["messages"] == ASK["messages"]
    until(lambda: distiller.calls)
    gate.set()
    until(lambda: not service_of(memory).parts.backlog._late)
    llm.script("OK.")
    with_memory(sdk, memory).chat.completions.create(**ASK)
    assert has_block(llm.requests[-1]) and len(distiller.calls) == 1


async def test_late_recalls_are_bounded(gate):
    work, running = backlog.Backlog(), set()

    async def hang():
        running.add(token := object())
        try:
            await passing(gate)
        finally:
            running.remove(token)

    for _ in range(backlog.MOST_LATE + 5):
        with pytest.raises(TimeoutError):
            await work.within(0.002, hang)
    await anyio.wait_all_tasks_blocked()
    assert len(running) == backlog.MOST_LATE
    await work.close()
    await anyio.wait_all_tasks_blocked()
    assert not running


async def test_a_broken_store_costs_the_agent_nothing(sdk, llm, memory, monkeypatch):
    def broken(**_):
        raise StoreError("The disk is full.")

    monkeypatch.setattr(service_of(memory).parts.db.store, "lock", broken)
    client = with_memory(sdk, memory)
    with pytest.warns(TaskMemWarning) as caught:
        assert client.chat.completions.create(**ASK).choices[0].message.content == "OK."
        assert client.flush()
    assert llm.requests[-1]["messages"] == ASK["messages"]
    assert [str(each.message).count("disk is full") for each in caught] == [1, 1]
    assert client.chat.completions.create(**ASK) and client.flush()  # Warnings are errors again here.


async def test_pending_work_is_bounded_and_judging_resumes(sdk, make_memory, gate, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_PENDING", 2)
    memory = make_memory(eval_func=lambda _: gate.wait())
    client = with_memory(sdk, memory)
    with pytest.warns(TaskMemWarning, match="left for judge_pending"):
        for n in range(4):
            reply = client.chat.completions.create(model="m", messages=[user(f"question {n}")])
            await memory.episode(reply.id)
    assert service_of(memory).parts.backlog.pending <= 3
    gate.set()
    assert client.flush()
    assert sum(step.verdict is None for step in await stored(memory)) >= 2

    restarted = with_memory(sdk, make_memory(eval_func=lambda _: True))
    restarted.chat.completions.create(**ASK)
    assert restarted.flush() and all(step.verdict for step in await stored(memory))


PROGRAM = """
import asyncio, sys, openai, taskmem
from taskmem.integrations._turns import outage
from taskmem.testing import InstantEmbed

async def critic(_):
    await asyncio.sleep(0.3)
    return True

store = taskmem.ChromaDB(persist_directory=sys.argv[1], embedding=InstantEmbed())
memory = taskmem.TaskMem(vectorstore=store, eval_func=critic)
for kind in openai.OpenAI, openai.AsyncOpenAI:
    client = taskmem.with_memory(kind(base_url=sys.argv[2], api_key="k"), memory)
    reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": kind.__name__}])
asyncio.run(reply)
"""


def test_exit_finishes_storing_and_judging(llm, sdk, tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path, llm.url], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    with with_memory(sdk, tmp_path) as client, client.memory as memory:
        assert {step.task: step.verdict.correctness for step in memory.records()} == {
            "OpenAI": True,
            "AsyncOpenAI": True,
        }


async def test_blocking_access_has_the_same_methods(memory):
    with blocking(memory) as waiting:
        ann = waiting.scoped("ann")
        recorded = ann.add_messages(exchange(QUESTION, "Refunded."))
        ann.feedback(recorded.episode_id, (False, 0.0, LESSON))
        assert LESSON in ann.retrieval_update([user(QUESTION)])[0]["content"]
        assert [step.id for step in waiting.records()] == recorded.step_ids
        assert waiting.policy is memory.policy and "recall" in dir(waiting)
        with pytest.raises(InputError):
            ann.add_messages([])


async def test_no_call_made_for_memory_is_advised_or_recorded(sdk, llm, make_memory):
    class Wrapped:
        async def create(self, _messages):
            return LLMChatResponse(client.chat.completions.create(**ASK).choices[0].message.content)

    memory = make_memory(chat_client=Wrapped(), eval_func=lambda _: not client.chat.completions.create(**ASK))
    client = with_memory(sdk, memory)
    await memory.remember(LESSON, pinned=True)
    await memory.add_messages(exchange(QUESTION, "Refunded."), outcome=False)
    await memory.recall(QUESTION)
    await Condenser(Wrapped(), 600).condense(exchange("word " * 99, "word " * 99) * 5)
    assert client.flush() and await memory.count() == 1 and len(llm.requests) >= 3
    assert not any(map(has_block, llm.requests))
    assert {request.headers["X-TaskMem-Memory"] for request in llm.requests} == {"off"}


async def test_a_critic_sees_its_callers_context_variables(sdk, make_memory):
    tenant, seen = contextvars.ContextVar("tenant"), []
    memory = make_memory(eval_func=lambda _: seen.append(tenant.get()))
    tenant.set("first")
    blocking(memory).add_messages(exchange("Hi", "Hello."))
    tenant.set("second")
    client = with_memory(sdk, memory)
    client.chat.completions.create(**ASK)
    assert client.flush() and seen == ["first", "second"]


async def test_feedback_is_learned_from_in_the_background(sdk, make_memory, gate):
    async def slowly(_):
        await passing(gate)
        return f"- {LESSON}"

    memory = make_memory(chat_client=ScriptedChat(slowly))
    client = with_memory(sdk, memory)
    client.feedback(client.chat.completions.create(**ASK, user="ann").id, (False, 0.0, LESSON))
    assert not client.flush(0.01)
    gate.set()
    assert client.flush() and [rule.text for rule in await stored(memory, "rule")] == [LESSON]


@pytest.mark.parametrize("edge", ["wrapper", "proxy"])
async def test_a_request_is_answered_with_quotes_while_its_unread_runs_are_learned(
    sdk,
    llm,
    make_memory,
    serve,  # noqa: F811
    gate,
    edge,
):
    rule = "Before any refund, see the receipt."

    async def slowly(_):
        await passing(gate)
        return f"- {rule} [1]"

    memory = make_memory(chat_client=ScriptedChat(slowly))
    await teach(memory)
    wrapped = with_memory(sdk, memory, deadline=99)
    client = wrapped if edge == "wrapper" else serve(Link(memory=memory, deadline=99)).sdk
    client.chat.completions.create(**ASK)
    assert LESSON in str(llm.requests[-1]) and rule not in str(llm.requests[-1])
    gate.set()
    assert wrapped.flush()
    client.chat.completions.create(model="m", messages=[user(f"{QUESTION}, please")])
    assert rule in str(llm.requests[-1])


@pytest.mark.filterwarnings("ignore::taskmem.TaskMemWarning")
async def test_an_outage_is_waited_for_once_and_ends_with_the_first_recall(
    sdk, llm, memory, gate, monkeypatch
):
    await teach(memory)
    waits, within, read = [], backlog.Backlog.within, service_of(memory).parts.db.read

    async def impatient(self, seconds, work):
        waits.append(seconds)
        return await within(self, 30 if gate.is_set() else 0.01, work)

    async def hung(work):
        await passing(gate)
        return await read(work)

    monkeypatch.setattr(outage, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(outage, "_PROBE_AGAIN_SECONDS", 999)
    monkeypatch.setattr(backlog.Backlog, "within", impatient)
    monkeypatch.setattr(service_of(memory).parts.db, "read", hung)
    for _ in range(4):
        with_memory(sdk, memory, deadline=99).chat.completions.create(**ASK)
    assert len(waits) == 2 and waits[0] > 9 > 0.3 > waits[1]
    gate.set()
    until(lambda: not service_of(memory).parts.backlog._late)
    with_memory(sdk, memory, deadline=99).chat.completions.create(**ASK)
    assert waits[2] > 9 and has_block(llm.requests[-1])
