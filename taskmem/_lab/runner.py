"""Reads the tasks of an experiment, runs the user's agent on them, and measures what each task costs."""

import inspect
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import anyio

from taskmem._backends.arguments import check_positive
from taskmem._core.errors import InputError
from taskmem._core.model.messages import AssistantMessage, LLMChatResponse, StateMessage, UserMessage, render
from taskmem._core.model.protocols import ChatClient
from taskmem._core.model.records import Recall
from taskmem._core.model.verdict import Verdict, VerdictLike, as_verdict, succeeded
from taskmem._core.runtime.log import describe
from taskmem._core.text.strings import estimate_tokens
from taskmem._memory import TaskMem, service_of, with_service
from taskmem._service.service import Meter
from taskmem._transcripts.files import text_in
from taskmem._transcripts.found import Skipped
from taskmem._transcripts.values import ArrayEdge, values
from taskmem.critics import expected_answer

Reply: TypeAlias = str | LLMChatResponse | Verdict | bool | Mapping[str, Any]
Agent: TypeAlias = Callable[[str, TaskMem], Awaitable[Reply]]
Score: TypeAlias = Callable[[str, Any], VerdictLike | Awaitable[VerdictLike]]
Tasks: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | tuple[str, Any] | str]


class Task(NamedTuple):
    question: str
    answer: Any = None
    no_answer: str = ""
    """For a task without a right answer, the error to give if the agent reports no outcome either."""


@dataclass
class Trial:
    """The result and the cost of one task.

    `tokens` and `llm_calls` are the agent's own, as it reported them, plus `memory_tokens` and
    `memory_calls`, which memory's LLM used. `injected_tokens` is the size of all the advice for the task.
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


def check_arguments(memory_options: Mapping[str, Any], **counts: object) -> None:
    """Raise InputError if the options name a store, or if one of the counts is not 1 or more."""
    if memory_options.keys() & {"path", "vectorstore"}:
        raise InputError("Experiments use isolated stores. Give past experience as train= or episodes=.")
    check_positive(**counts)


def load_tasks(tasks: Tasks, question: str, answer: str, score: Score | None) -> list[Task]:
    """Read tasks from a JSON Lines file, dicts, pairs or texts. `question` and `answer` name the fields."""
    if isinstance(tasks, str | os.PathLike):
        lines = values(text_in(Path(tasks).expanduser()))
        rows = [(f"{tasks}:{line}", row) for line, row in lines if not isinstance(row, ArrayEdge)]
    elif isinstance(tasks, Iterable):
        rows = [(f"tasks[{position}]", row) for position, row in enumerate(tasks)]
    else:
        raise InputError("Give the tasks as a JSON Lines file, dicts, or (question, answer) pairs.")
    return [_task(place, row, question, answer, score) for place, row in rows]


def _task(place: str, row: Any, question: str, answer: str, score: Score | None) -> Task:
    if isinstance(row, Skipped):  # Leaving a broken line out would silently change the result.
        raise InputError(f"{place}: {row.reason}")
    if isinstance(row, tuple | list) and len(row) == 2:
        row = {question: row[0], answer: row[1]}
    row = row if isinstance(row, Mapping) else {question: row}

    def lacks(name: str, option: str) -> str:
        return f"{place} has no {name!r}. Its fields are {list(row)}; name one with {option}= or --{option}."

    if question not in row:
        raise InputError(lacks(question, "question"))
    if not isinstance(row[question], str) or not row[question].strip():
        raise InputError(f"The question of {place} is blank or not text.")
    if answer not in row:
        return Task(row[question], no_answer=lacks(answer, "answer"))
    if not score and (not isinstance(row[answer], str | Number) or str(row[answer]).strip() in ("", "nan")):
        raise InputError(f"The answer of {place} is blank, or neither text nor a number. Pass a score=.")
    return Task(row[question], row[answer])


@dataclass(frozen=True)
class Runner:
    """Runs an agent on tasks, `concurrency` at a time. `on_done` is called after each task."""

    agent: Agent
    score: Score | None
    concurrency: int
    on_done: Callable[[], object] = lambda: None

    async def run(self, tasks: Sequence[Task], memory: TaskMem, label: str = "task") -> list[Trial]:
        """Run the agent on each task, and return each task's result and cost.

        Memory learns each outcome at once.
        """
        trials = [Trial(task.question) for task in tasks]
        waiting = iter(enumerate(tasks))

        async def work() -> None:
            for number, task in waiting:
                await self._attempt(task, trials[number], memory, f"{label}-{number}")
                self.on_done()

        try:
            async with anyio.create_task_group() as group:
                for _ in range(self.concurrency):
                    group.start_soon(work)
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from None
        return trials

    async def _attempt(self, task: Task, trial: Trial, memory: TaskMem, episode_id: str) -> None:
        meter, parts = Meter(episode_id, trial.recalls), service_of(memory).parts
        parts = replace(parts, chat=parts.chat and _MeteredChat(parts.chat, trial))
        memory = with_service(memory, replace(service_of(memory), parts=parts, meter=meter))
        started = time.perf_counter()
        try:
            reply = await self.agent(task.question, memory)
        except Exception as error:  # noqa: BLE001 - a crash of the agent is a failed task
            trial.error = describe(error)
            return
        finally:
            trial.latency = time.perf_counter() - started
            trial.injected_tokens = sum(recall.tokens for recall in trial.recalls)
        fields = _fields_of(reply, task)
        trial.answer = str(fields.get("answer", ""))
        trial.tokens += int(fields.get("tokens") or 0)
        trial.llm_calls += int(fields.get("llm_calls") or 0)
        verdict = await self._judge(task, trial.answer, fields.get("outcome"))
        trial.success, trial.comment = bool(succeeded(verdict)), verdict.comment or ""
        await parts.backlog.stored()  # An agent that uses the wrapper adds in the background.
        if not meter.added and trial.answer:
            served = [item.id for recall in trial.recalls for item in (*recall.rules, *recall.notes)]
            exchange = [UserMessage(task.question), AssistantMessage(trial.answer)]
            await memory.add_messages(exchange, served=served)
        for name, service in [*meter.added.items()]:
            # An outcome that the agent stored itself stays, unless this one differs or has a comment.
            if verdict.comment or succeeded((await service.episode(name)).outcome) != trial.success:
                await service.feedback(name, verdict)

    async def _judge(self, task: Task, answer: str, outcome: Any) -> Verdict:
        """Return the outcome that the agent reported, or else the score of its answer."""
        if outcome is None and task.no_answer:
            raise InputError(f"{task.no_answer} Or have the agent return its outcome: a bool or a Verdict.")
        if outcome is None:
            outcome = (self.score or _matches)(answer, task.answer)
        verdict = as_verdict(await outcome if inspect.isawaitable(outcome) else outcome)
        if verdict is None or succeeded(verdict) is None:
            raise InputError("A score or an outcome must be a bool, or a Verdict with a correctness.")
        return verdict


@dataclass(frozen=True)
class _MeteredChat:
    """Memory's chat client for one task. It adds each call and its tokens to that task's trial."""

    chat: ChatClient
    trial: Trial

    async def create(self, messages: Sequence[StateMessage], /) -> LLMChatResponse:
        self.trial.llm_calls += 1
        self.trial.memory_calls += 1
        response = await self.chat.create(messages)
        used = response.prompt_tokens or sum(estimate_tokens(render(message)) for message in messages)
        used += response.completion_tokens or estimate_tokens(response.content)
        self.trial.tokens += used
        self.trial.memory_tokens += used
        return response


def _fields_of(reply: Reply, task: Task) -> Mapping[str, Any]:
    """Return an agent's reply as a dict with `answer` or `outcome`, and perhaps `tokens` and `llm_calls`."""
    if isinstance(reply, LLMChatResponse):
        used = (reply.prompt_tokens or 0) + (reply.completion_tokens or 0)
        return {"answer": reply.content, "tokens": used, "llm_calls": 1}
    if isinstance(reply, Verdict) or (isinstance(reply, bool) and task.no_answer):
        return {"outcome": reply}
    if isinstance(reply, str | int | float):
        return {"answer": reply}
    if isinstance(reply, Mapping) and ("answer" in reply or reply.get("outcome") is not None):
        return reply
    raise InputError(
        f"The agent returned a {type(reply).__name__}. Return its answer as text or an LLMChatResponse, "
        "its outcome as a Verdict, or a dict with answer or outcome, tokens and llm_calls."
    )


async def _matches(answer: str, expected: Any) -> bool:
    """The default score: whether an answer equals the expected one, ignoring case and punctuation.

    It gives no comment for memory to learn from, since a deployed agent is not told the right answers.
    """
    return bool(succeeded(await expected_answer(str(expected), match="exact")([AssistantMessage(answer)])))
