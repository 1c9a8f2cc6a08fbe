"""What it means to try a policy, and how that is done with the user's agent."""

import inspect
import json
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
from taskmem._core.model.records import Rule
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.strings import digest
from taskmem._lab.evaluate import arm_of
from taskmem._lab.runner import Agent, Score, Trial, isolated_memory, run_tasks
from taskmem._lab.tasks import Task

_Case = TypeVar("_Case")


@dataclass(frozen=True)
class Fitness:
    """A policy's results on some cases: the mean of their tokens, and the median of their seconds."""

    results: Sequence[bool]
    tokens: float
    latency: float
    failures: Sequence[str] = ()
    """Each failed case in words, for a diagnosis."""
    rules: Sequence[str] = ()
    """The playbook that was learned."""

    @property
    def success(self) -> float:
        return fmean(self.results)


class Arena(Protocol):
    inputs: str
    """A hash of the cases, so that a search resumes only on its own."""
    meaning: str
    """What success is here, in plain words."""

    async def measure(self, policy: Policy, *, held_out: bool) -> Fitness: ...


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


def failure(case: str, served: Iterable[Rule], answer: str) -> str:
    """A failed case, with the examples that it was served and what the agent made of it."""
    examples = [rule.text for rule in served if rule.id[0] == "s"]
    return json.dumps({"case": case, "examples": examples, "answer": answer}, ensure_ascii=False)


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
        sources = map(_source, (agent, score, options.get("eval_func")))
        self.inputs = digest(*sources, *(f"{task.question}{task.answer}" for task in tasks))

    async def measure(self, policy: Policy, *, held_out: bool) -> Fitness:
        how: dict[str, Any] = {"score": self._score, "concurrency": self._concurrency}
        async with isolated_memory(policy=policy, **self._options) as memory:
            trials, trained = await run_tasks(self._agent, self._search, memory, **how), list[Trial]()
            if held_out:
                trained, trials = (
                    trials,
                    await run_tasks(self._agent, self._held_out, memory, label="held-out", **how),
                )
            rules = [rule.text for rule in await memory.playbook.show()]
        arm = arm_of(trials, trained)
        if not any(trial.recalls for trial in trials):
            raise InputError("The agent never called recall or retrieval_update, so no policy can matter.")
        seconds = median(trial.latency for trial in trials)
        failures = [
            failure(
                f"{each.question}\n{each.comment}", each.recalls[0].rules if each.recalls else (), each.answer
            )
            for each in reversed(trials)  # The first tasks fail because nothing has been learned yet.
            if not each.success
        ]
        results = [trial.success for trial in trials]
        return Fitness(results, arm.injected_tokens + arm.tokens, seconds, failures, rules)


def _source(function: Any) -> str:
    """A search starts anew when one of its functions is edited."""
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return str(getattr(function, "__qualname__", ""))
