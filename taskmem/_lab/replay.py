"""Tries a policy on recorded runs: a playbook is learned from some, and an LLM decides the others again."""

import time
from collections.abc import Sequence
from itertools import chain
from statistics import fmean, median
from typing import Any

from taskmem._backends.chroma.store import ChromaDB
from taskmem._backends.instant_embed import InstantEmbed
from taskmem._core.errors import InputError
from taskmem._core.learn.replay import Case, Replay, cases_of
from taskmem._core.model.policy import Policy
from taskmem._core.model.protocols import Embedder
from taskmem._core.model.scope import Scope
from taskmem._core.model.verdict import succeeded
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.masking import Masker
from taskmem._core.storage.runs import runs_of
from taskmem._core.storage.schema import StoredEpisode, episode_row
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import digest
from taskmem._core.write import bulk
from taskmem._lab.fitness import Fitness, failure, split
from taskmem._lab.recorded import Recording
from taskmem._memory import TaskMem, service_of

_MOST_STORED, _MOST_CASES = 300, 60
_CASES_A_CALL = 15
_RUNS_A_WRITE = 50


class ReplayArena:
    """Half of the tasks are learned from, a quarter guide the search, and a quarter are held out."""

    meaning = (
        "Success is how often the LLM, given the advice, decided a recorded run as its verdicts say is "
        "right. Tokens are those of the advice."
    )

    def __init__(
        self, recordings: Sequence[Recording], seed: int, embedding: Embedder, options: dict[str, Any]
    ) -> None:
        """`options` are arguments of `TaskMem`, with a `chat_client`."""
        stored, *tested = split(recordings, lambda run: run.task, (0.5, 0.25, 0.25), seed)
        self._stored = stored[-_MOST_STORED:]
        self._search, self._held_out = ([*filter(_is_judged, part)][-_MOST_CASES:] for part in tested)
        if not (self._stored and self._search and self._held_out):
            raise InputError(
                f"{len(recordings)} episodes are too few to evolve on. It takes judged episodes of "
                "at least four different tasks, and dozens to be of use."
            )
        self.inputs = digest(*(f"{run.history.digests[-1]}{run.outcome}{run.verdicts}" for run in recordings))
        self._embedding, self._options = embedding, options
        self._learned: dict[object, ChromaDB] = {}

    async def measure(self, policy: Policy, *, held_out: bool) -> Fitness:
        memory = TaskMem(vectorstore=await self._store_for(policy), policy=policy, **self._options)
        recordings = self._held_out if held_out else self._search
        cases, recalls, seconds = await _cases(recordings, policy), [], []
        for recording, case in zip(recordings, cases, strict=True):
            history, started = recording.history, time.perf_counter()
            recalls.append(await memory.recall(history.messages[: history.actions[case.step]]))
            seconds.append(time.perf_counter() - started)
        results, failures, parts = list[bool](), list[str](), service_of(memory).parts
        for places in batches(range(len(cases)), _CASES_A_CALL):
            some = [cases[at] for at in places]
            replay = Replay(self._options["chat_client"], some, policy.encode.window, parts.zh)
            advice = [[rule.text for rule in recalls[at].rules] for at in places]
            answers = await replay.decide(advice)
            marks = [mark for (mark,) in await replay.judge([[each] for each in answers])]
            results += [mark is True for mark in marks]
            failures += [
                failure(replay.judged(case), recalls[at].rules, answer)
                for case, at, answer, mark in zip(some, places, answers, marks, strict=True)
                if mark is False
            ]
        rules = [rule.text for rule in await memory.playbook.show()]
        return Fitness(results, fmean(each.tokens for each in recalls), median(seconds), failures, rules)

    async def _store_for(self, policy: Policy) -> ChromaDB:
        """Policies that ask the same of the distiller share a playbook."""
        if (key := (policy.encode, policy.retrieve.budget)) not in self._learned:
            store = ChromaDB(embedding=self._embedding)
            async with TaskMem(vectorstore=store, policy=policy, **self._options) as memory:
                await _add(memory, self._stored)
                await memory.learn()
            self._learned[key] = store
        return self._learned[key]


def _is_judged(run: Recording) -> bool:
    return any(succeeded(each) is not None for each in chain([run.outcome], run.verdicts.values()))


async def _add(memory: TaskMem, recordings: Sequence[Recording]) -> None:
    runs = [bulk.Finished(run.history, str(n), run.outcome, run.verdicts) for n, run in enumerate(recordings)]
    for some in batches(runs, _RUNS_A_WRITE):
        await service_of(memory).add_runs(some)


async def _cases(recordings: Sequence[Recording], policy: Policy) -> list[Case]:
    """Each recording is stored alone, so that it is read back with no other run's verdicts."""
    cases: list[Case] = []
    async with TaskMem(vectorstore=ChromaDB(embedding=InstantEmbed(8))) as scratch:
        service = service_of(scratch)

        def load(tx: Transaction) -> list[Case]:
            episodes = tx.get(StoredEpisode, [episode_row(Scope(), "0")]).values()
            runs = runs_of(tx, episodes, service.parts.read_result)
            return cases_of(tx, runs, Masker(policy.retrieve.mask, Scope()))

        for recording in recordings:
            await _add(scratch, [recording])
            cases += await service.read(load)
            await scratch.clear()
    return cases
