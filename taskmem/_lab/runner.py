"""Runs the user's agent over tasks on one memory, and meters what each task costs."""

import inspect
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import anyio

from taskmem._backends.chroma.store import ChromaDB
from taskmem._core.errors import InputError
from taskmem._core.model.messages import AssistantMessage, LLMChatResponse, StateMessage, UserMessage, render
from taskmem._core.model.protocols import ChatClient, Embedder
from taskmem._core.model.records import Recall
from taskmem._core.model.verdict import Verdict, VerdictLike, as_verdict, succeeded
from taskmem._core.runtime.log import describe
from taskmem._core.text.tokens import estimate_tokens
from taskmem._lab.tasks import Task
from taskmem._memory import TaskMem, service_of, with_service
from taskmem._service.service import Meter
from taskmem.critics import expected_answer

Agent: TypeAlias = Callable[
    [str, TaskMem], Awaitable[str | LLMChatResponse | Verdict | bool | Mapping[str, Any]]
]
Score: TypeAlias = Callable[[str, Any], VerdictLike | Awaitable[VerdictLike]]


@dataclass
class Trial:
    """One task run once. `tokens` and `llm_calls` add what memory's LLM used to what the agent reported.

    `memory_tokens` and `memory_calls` are memory's part of those.
    """

    question: str
    answer: str = ""
    success: bool = False
    comment: str = ""
    error: str | None = None
    latency: float = 0.0
    injected_tokens: int = 0
    tokens: int = 0
    llm_calls: int = 0
    memory_tokens: int = 0
    memory_calls: int = 0
    recalls: list[Recall] = field(default_factory=list, repr=False)


_TRIAL: ContextVar[Trial] = ContextVar("trial")


class _MeteredChat:
    def __init__(self, chat: ChatClient) -> None:
        self._chat = chat
        self.model = getattr(chat, "model", type(chat).__qualname__)

    async def create(self, messages: Sequence[StateMessage], /) -> LLMChatResponse:
        trial = _TRIAL.get(None) or Trial("")
        trial.llm_calls += 1
        trial.memory_calls += 1
        response = await self._chat.create(messages)
        used = response.prompt_tokens or sum(estimate_tokens(render(m)) for m in messages)
        used += response.completion_tokens or estimate_tokens(response.content)
        trial.tokens += used
        trial.memory_tokens += used
        return response


def isolated_memory(embedding: Embedder | None = None, **options: Any) -> TaskMem:
    """A memory in a store of its own, whose LLM calls are charged to the running trial."""
    if chat := options.get("chat_client"):
        options["chat_client"] = _MeteredChat(chat)
    return TaskMem(vectorstore=ChromaDB(embedding=embedding), **options)


def check_whole(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")


async def run_tasks(
    agent: Agent,
    tasks: Sequence[Task],
    memory: TaskMem,
    *,
    score: Score | None = None,
    concurrency: int = 4,
    label: str = "task",
    on_done: Callable[[], object] = lambda: None,
) -> list[Trial]:
    """One trial for each task. Tasks start in order, and memory learns each outcome as it comes."""
    trials = [Trial(task.question) for task in tasks]
    waiting = iter(enumerate(tasks))

    async def work() -> None:
        for number, task in waiting:
            _TRIAL.set(trials[number])
            meter = Meter(f"{label}-{number}", trials[number].recalls)
            metered = with_service(memory, replace(service_of(memory), meter=meter))
            await _attempt(agent, task, metered, trials[number], meter, score)
            on_done()

    try:
        async with anyio.create_task_group() as group:
            for _ in range(concurrency):
                group.start_soon(work)
    except ExceptionGroup as faults:
        raise faults.exceptions[0] from None
    return trials


async def _attempt(
    agent: Agent, task: Task, memory: TaskMem, trial: Trial, meter: Meter, score: Score | None
) -> None:
    started = time.perf_counter()
    try:
        reply = await agent(task.question, memory)
    except Exception as error:  # noqa: BLE001 - a crash of the agent is a failed task
        trial.error = describe(error)
        return
    finally:
        trial.latency = time.perf_counter() - started
        trial.injected_tokens = sum(recall.tokens for recall in trial.recalls)
    if task.unscored and isinstance(reply, bool):
        reply = Verdict(reply)
    if (given := _take_reply(trial, reply)) is None:
        if task.unscored:
            raise InputError(f"{task.unscored} Or have the agent return its outcome: a bool or a Verdict.")
        given = (score or _exact)(trial.answer, task.answer)
    verdict = as_verdict(await given if inspect.isawaitable(given) else given)
    if verdict is None or succeeded(verdict) is None:
        raise InputError(
            "A score or an outcome must say right or wrong: give a bool, or a Verdict with a correctness."
        )
    trial.success, trial.comment = bool(succeeded(verdict)), verdict.comment or ""
    await service_of(memory).parts.backlog.stored()  # The wrapper adds in the background.
    if not meter.added and trial.answer:  # An agent that stores nothing itself has its answer stored for it.
        served = [item.id for recall in trial.recalls for item in (*recall.rules, *recall.notes)]
        await memory.add_messages(
            [UserMessage(trial.question), AssistantMessage(trial.answer)], served=served
        )
    for episode_id, service in [*meter.added.items()]:
        # An outcome that the agent gave itself stays, with any lessons from it, unless this one says more.
        told = (await service.episode(episode_id)).outcome
        if verdict.comment or succeeded(told) != trial.success:
            await service.feedback(episode_id, verdict)


def _take_reply(trial: Trial, reply: Any) -> Any:
    """Note the answer and its cost. Returns the outcome, if the agent reports one."""
    if isinstance(reply, LLMChatResponse):
        used = (reply.prompt_tokens or 0) + (reply.completion_tokens or 0)
        reply = {"answer": reply.content, "tokens": used, "llm_calls": 1}
    elif isinstance(reply, Verdict):
        reply = {"outcome": reply}
    elif isinstance(reply, str | int | float):
        reply = {"answer": reply}
    if not isinstance(reply, Mapping) or ("answer" not in reply and reply.get("outcome") is None):
        raise InputError(
            f"The agent returned a {type(reply).__name__}. Return its answer as text or an LLMChatResponse, "
            "its outcome as a Verdict, or a dict with answer or outcome, tokens and llm_calls."
        )
    trial.answer = str(reply.get("answer", ""))
    trial.tokens += int(reply.get("tokens") or 0)
    trial.llm_calls += int(reply.get("llm_calls") or 0)
    return reply.get("outcome")


async def _exact(answer: str, expected: Any) -> bool:
    """Right or wrong only: a deployed agent is not told the answers, so by default memory is not either."""
    verdict = await expected_answer(str(expected), match="exact")([AssistantMessage(answer)])
    return bool(succeeded(verdict))
