"""What it means to try a policy, and how that is done with the user's agent."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from statistics import fmean, median
from typing import Any, Protocol, TypeVar

import numpy as np

from taskmem._core.errors import InputError
from taskmem._core.model.policy import Policy
from taskmem._core.model.protocols import Embedder, Vector
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.strings import digest
from taskmem._lab.evaluate import arm_of
from taskmem._lab.runner import Agent, Score, Trial, isolated_memory, run_tasks
from taskmem._lab.settings import NEED_AN_LLM
from taskmem._lab.tasks import Task

_Case = TypeVar("_Case")


@dataclass(frozen=True)
class Fitness:
    """A policy's results on some cases: the mean of their tokens, and the median of their seconds."""

    results: Sequence[bool]
    tokens: float
    latency: float
    coverage: float | None = None
    """In a replay, how many pieces of a case's advice bear on what its run went on to do."""

    @property
    def success(self) -> float:
        return fmean(self.results)


class Arena(Protocol):
    inputs: str
    """A hash of the cases, so that a search resumes only on its own."""
    fixed: frozenset[str]
    """The settings that these cases cannot test, which therefore stay as they are."""
    meaning: str
    """What success is here, in plain words."""

    async def measure(self, policy: Policy, *, held_out: bool) -> Fitness: ...

    async def aclose(self) -> None: ...


class SharedEmbed:
    """Every candidate embeds the same texts, so they share one cache."""

    def __init__(self, embedder: Embedder) -> None:
        self.model = embedder.model
        self.readable = getattr(embedder, "readable", None)
        self._embedder = embedder
        self._known: Memo[str, Vector] = Memo(200_000)

    async def embed(self, texts: Sequence[str], /) -> list[Vector]:
        found = {text: vector for text in texts if (vector := self._known.get(text)) is not None}
        if fresh := [text for text in dict.fromkeys(texts) if text not in found]:
            vectors = np.asarray(await self._embedder.embed(fresh), np.float32)
            found |= {text: self._known.put(text, row) for text, row in zip(fresh, vectors, strict=True)}
        return [found[text] for text in texts]


def split(
    cases: Iterable[_Case], task_of: Callable[[_Case], str], shares: Sequence[float], seed: int
) -> list[list[_Case]]:
    """Seeded parts of these shares of the tasks. The cases of one task stay together, and all in order."""
    cases = list(cases)
    tasks = sorted({task_of(case) for case in cases})
    Random(seed).shuffle(tasks)
    edges = [round(sum(shares[:count]) * len(tasks)) for count in range(len(shares) + 1)]
    parts = [set(tasks[start:end]) for start, end in pairwise(edges)]
    return [[case for case in cases if task_of(case) in part] for part in parts]


class AgentArena:
    """Each policy starts from an empty store, and learns as the agent works through the tasks."""

    meaning = (
        "Success is the share of tasks that the agent got right. Tokens, a task, are the advice, what the "
        "agent reports, and what writing rules took."
    )

    def __init__(
        self,
        agent: Agent,
        tasks: Sequence[Task],
        seed: int,
        score: Score | None,
        concurrency: int,
        options: dict[str, Any],
    ) -> None:
        self._search, self._held_out = split(tasks, lambda task: task.question, (2 / 3, 1 / 3), seed)
        if not self._search or not self._held_out:
            raise InputError("Evolution needs at least two different tasks, and dozens to be of use.")
        self._agent, self._score, self._concurrency, self._options = agent, score, concurrency, options
        chat = options.get("chat_client")
        functions = (agent, score, options.get("eval_func"))
        names = [*map(_source, functions)]
        names += [str(getattr(chat, "model", bool(chat))), str(options.get("user_summary_prompt"))]
        self.inputs = digest(*names, *(text for task in tasks for text in (task.question, str(task.answer))))
        self.fixed = frozenset() if chat else NEED_AN_LLM

    async def measure(self, policy: Policy, *, held_out: bool) -> Fitness:
        how: dict[str, Any] = {"score": self._score, "concurrency": self._concurrency}
        async with isolated_memory(policy=policy, **self._options) as memory:
            trials, trained = await run_tasks(self._agent, self._search, memory, **how), list[Trial]()
            if held_out:
                trained, trials = (
                    trials,
                    await run_tasks(self._agent, self._held_out, memory, label="held-out", **how),
                )
        arm = arm_of(trials, trained)
        if not any(trial.recalls for trial in trials):
            raise InputError("The agent never called recall or retrieval_update, so no policy can matter.")
        seconds = median(trial.latency for trial in trials)
        return Fitness([trial.success for trial in trials], arm.injected_tokens + arm.tokens, seconds)

    async def aclose(self) -> None:
        """Each measurement closes its own store."""


def _source(function: Any) -> str:
    """A search starts anew when one of its functions is edited."""
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return str(getattr(function, "__qualname__", ""))
