"""Fitness with no LLM: does the first advice in the block name what a good run really did next?"""

import time
from collections.abc import Sequence
from random import Random
from statistics import fmean, median
from typing import NamedTuple

from taskmem._backends.chroma.store import ChromaDB
from taskmem._core.advice.wording import as_written
from taskmem._core.errors import InputError
from taskmem._core.history.history import History
from taskmem._core.model.messages import StateMessage, calls_of
from taskmem._core.model.policy import Policy
from taskmem._core.model.protocols import Embedder
from taskmem._core.model.records import Recall, Step
from taskmem._core.model.verdict import succeeded
from taskmem._core.text.keywords import keywords, overlap
from taskmem._core.text.strings import digest
from taskmem._core.write import bulk
from taskmem._lab.fitness import Fitness, split
from taskmem._lab.recorded import Recording
from taskmem._lab.settings import NEED_AN_LLM
from taskmem._memory import TaskMem, service_of

_SEARCH_CASES = 300
_HELD_OUT_CASES = 600
_RUNS_A_WRITE = 50
_SAME_ANSWER = 0.75


class Case(NamedTuple):
    """A good step to foresee. In a run without tools, the answer itself is what there is to agree on."""

    history: History
    step: int
    by_wording: bool

    @property
    def action(self) -> StateMessage:
        return self.history.messages[self.history.actions[self.step]]


class ReplayArena:
    """Half of the tasks are stored, a quarter guide the search, and a quarter are held out."""

    # A replay has no playbook or notes, which need their room in a block.
    fixed = NEED_AN_LLM | {"retrieve.budget"}
    meaning = (
        "Success is how often the first advice names what a good recorded run did next. Coverage counts the "
        "advice, warnings and plan steps that bear on the rest of that run. Tokens are those of a block."
    )

    def __init__(self, recordings: Sequence[Recording], seed: int, embedding: Embedder, zh: bool) -> None:
        self._stored, search, held_out = split(recordings, lambda run: run.task, (0.5, 0.25, 0.25), seed)
        self._search = _cases(search, _SEARCH_CASES, seed)
        self._held_out = _cases(held_out, _HELD_OUT_CASES, seed)
        if not (self._stored and self._search and self._held_out):
            raise InputError(
                f"{len(recordings)} episodes are too few to evolve on. It takes good episodes of "
                "at least four different tasks, and dozens to be of use."
            )
        self.inputs = digest(*(f"{run.history.digests[-1]}{run.outcome}{run.verdicts}" for run in recordings))
        self._store, self._zh = ChromaDB(embedding=embedding), zh
        self._is_filled = False

    async def measure(self, policy: Policy, *, held_out: bool) -> Fitness:
        await self._fill()
        memory = TaskMem(vectorstore=self._store, policy=policy, zh_mode=self._zh)
        results, tokens, seconds, coverage = [], [], [], []
        for case in self._held_out if held_out else self._search:
            started = time.perf_counter()
            recall = await memory.recall(case.history.messages[: case.history.actions[case.step]])
            seconds.append(time.perf_counter() - started)
            tokens.append(recall.tokens)
            served = _served(recall)
            advice = next(filter(_is_advice, served), None)
            results.append(advice is not None and _agrees(case, advice))
            coverage.append(_bearing(case, [*served, *(recall.plan if served else ())]))
        return Fitness(results, fmean(tokens), median(seconds), fmean(coverage))

    async def aclose(self) -> None:
        await TaskMem(vectorstore=self._store).aclose()

    async def _fill(self) -> None:
        """Without an LLM a recall writes nothing, so every policy can read the same store."""
        if self._is_filled:
            return
        service = service_of(TaskMem(vectorstore=self._store, zh_mode=self._zh))
        runs = [
            bulk.Finished(r.history, f"run-{n}", r.outcome, r.verdicts) for n, r in enumerate(self._stored)
        ]
        for start in range(0, len(runs), _RUNS_A_WRITE):
            await service.add_runs(runs[start : start + _RUNS_A_WRITE])
        self._is_filled = True


def _cases(recordings: Sequence[Recording], most: int, seed: int) -> list[Case]:
    cases = []
    for run in recordings:
        by_wording = not any(map(calls_of, run.history.messages))
        for step, position in enumerate(run.history.actions):
            good = succeeded(run.verdicts.get(step))
            greeting = position < run.history.first_user < len(run.history.messages)
            if position and not greeting and (succeeded(run.outcome) if good is None else good) is not False:
                cases.append(Case(run.history, step, by_wording))
    return [cases[at] for at in sorted(Random(seed).sample(range(len(cases)), min(most, len(cases))))]


def _is_advice(step: Step) -> bool:
    """A failure is only a warning, unless a critic said what to do instead."""
    said = step.verdict or step.outcome
    return succeeded(said) is not False or bool(said and said.comment)


def _agrees(case: Case, step: Step) -> bool:
    if not _is_advice(step):
        return False
    tools = tuple(call.name for call in calls_of(case.action))[:1]
    words = keywords(case.action.content)
    if (said := step.verdict or step.outcome) and succeeded(said) is False:
        comment = said.comment or ""
        return (
            tools[0] in comment if tools else case.by_wording and bool(words) and words <= keywords(comment)
        )
    if case.by_wording:
        return step.action == case.action.content or overlap(words, keywords(step.action)) >= _SAME_ANSWER
    return step.tools[:1] == tools


def _served(recall: Recall) -> list[Step]:
    """The recalled steps whose rules reached the block whole."""
    lines = {rule.id: as_written(rule.text).splitlines() for rule in recall.rules}
    whole = {name for name in lines if all(line in recall.text for line in lines[name])}
    return [step for step in recall.steps if step.id in whole]


def _bearing(case: Case, steps: Sequence[Step]) -> int:
    """How many different things the steps say, for or against, about what the run did from here on."""
    rest = [case._replace(step=step) for step in range(case.step, len(case.history.actions))]
    tools = {call.name for later in rest for call in calls_of(later.action)}
    told = set()
    for step in steps:
        said = step.verdict or step.outcome
        if tools.intersection(step.tools) or any(_agrees(later, step) for later in rest):
            comment = said.comment if said else None
            told.add((step.tools or (case.by_wording and step.action), succeeded(said) is False, comment))
    return len(told)
