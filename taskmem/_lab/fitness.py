"""Measures how well a policy does: with the user's agent, or with an LLM that replays recorded runs."""

import inspect
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import Any, TypeAlias, TypeVar

import numpy as np

from taskmem._backends.chroma.store import ChromaDB
from taskmem._backends.instant_embed import InstantEmbed
from taskmem._core.errors import InputError
from taskmem._core.history.history import read_history
from taskmem._core.history.parse import parse
from taskmem._core.learn.replay import Case, Replay, cases_of
from taskmem._core.model.policy import Keep, Policy
from taskmem._core.model.protocols import Embedder
from taskmem._core.model.records import Episode, Recall
from taskmem._core.model.scope import Scope
from taskmem._core.model.verdict import succeeded
from taskmem._core.runtime.log import warn
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.masking import Masker
from taskmem._core.storage.runs import runs_of
from taskmem._core.storage.schema import StoredEpisode
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import digest
from taskmem._core.write.bulk import Finished
from taskmem._lab.evaluate import arm_of
from taskmem._lab.runner import Runner, Task
from taskmem._memory import TaskMem, service_of
from taskmem._transcripts import chat
from taskmem._transcripts.files import files_under, named_like_json, text_in
from taskmem._transcripts.found import Run, Skipped
from taskmem._transcripts.read import read

_Item = TypeVar("_Item")
_Path: TypeAlias = str | os.PathLike[str]
Episodes: TypeAlias = TaskMem | _Path | Iterable[_Path | Episode | Mapping[str, Any] | Sequence[Any]]

_NEWEST_RUNS, _MOST_LEARNED, _MOST_REPLAYED = 2000, 300, 60
_RUNS_A_CALL, _RUNS_A_WRITE = 15, 50


@dataclass(frozen=True)
class Fitness:
    """How a policy did: whether each case succeeded, the mean tokens, and the median seconds of a case.

    `failures` describes each failed case and `rules` is the playbook that was learned. An LLM diagnoses both.
    """

    results: Sequence[bool]
    tokens: float
    latency: float
    failures: Sequence[str] = ()
    rules: Sequence[str] = ()


class SharedEmbed:
    """An embedder that keeps every vector it has made, since all candidate policies embed the same texts."""

    def __init__(self, embedder: Embedder) -> None:
        self.model, self.readable = embedder.model, getattr(embedder, "readable", None)
        self._embedder, self._known = embedder, dict[str, Any]()

    async def embed(self, texts: Sequence[str], /) -> list[Any]:
        if fresh := [text for text in dict.fromkeys(texts) if text not in self._known]:
            self._known.update(zip(fresh, np.asarray(await self._embedder.embed(fresh), "f"), strict=True))
        return [self._known[text] for text in texts]


class AgentArena:
    """Measures a policy by running the user's agent on its tasks, starting from an empty store.

    `inputs` is a hash of the tasks and of the user's functions, and `options` are arguments of `TaskMem`.
    """

    meaning = (
        "Success is the share of tasks that the agent got right. Tokens, a task, are the advice, what the "
        "agent reports, and what writing rules took."
    )

    def __init__(
        self, runner: Runner, tasks: Sequence[Task], seed: int, embedding: Embedder, options: dict[str, Any]
    ) -> None:
        self._search, self._held_out = split([(task.question, task) for task in tasks], [2 / 3], seed)
        if not self._search or not self._held_out:
            raise InputError("Evolution needs at least two different tasks, and dozens to be of use.")
        self._runner, self._embedding, self._options = runner, embedding, options
        self.inputs = digest(
            *map(_source, (runner.agent, runner.score, options.get("eval_func"))), str(tasks)
        )

    async def measure(self, policy: Policy, *, held_out: bool) -> Fitness:
        store = ChromaDB(embedding=self._embedding)
        async with TaskMem(vectorstore=store, policy=policy, **self._options) as memory:
            trained = await self._runner.run(self._search if held_out else (), memory, "train")
            trials = await self._runner.run(self._held_out if held_out else self._search, memory)
            rules = [rule.text for rule in await memory.playbook.show()]
        arm = arm_of(trials, trained)
        if not any(trial.recalls for trial in trials):
            raise InputError("The agent never called recall or retrieval_update, so no policy can matter.")
        # The latest come first, since the first tasks fail only because nothing has been learned yet.
        failed = [trial for trial in reversed(trials) if not trial.success]
        failures = [_failure(f"{t.question}\n{t.comment}", t.recalls[:1], t.answer) for t in failed]
        results, seconds = [trial.success for trial in trials], median(trial.latency for trial in trials)
        return Fitness(results, arm.injected_tokens + arm.tokens, seconds, failures, rules)


class ReplayArena:
    """Measures a policy on recorded runs, without running the agent.

    Memory learns from half of the runs. An LLM then redoes a step of other runs with memory's advice, and is
    judged against their verdicts. `inputs` is a hash of the runs, and `options` are arguments of `TaskMem`,
    with a `chat_client`.
    """

    meaning = (
        "Success is how often the LLM, given the advice, decided a recorded run as its verdicts say is "
        "right. Tokens are those of the advice."
    )

    def __init__(self, runs: Iterable[Run], seed: int, embedding: Embedder, options: dict[str, Any]) -> None:
        by_task = []
        for number, run in enumerate(runs):
            if (history := read_history(run.messages, Scope(), Keep().max_message_chars)).actions:
                finished = Finished(history, str(number), run.outcome, run.verdicts)
                by_task.append((run.task or history.task(len(history.messages)), finished))
        learned, *replayed = split(by_task, [0.5, 0.75], seed)
        self._learned = learned[-_MOST_LEARNED:]
        self._search, self._held_out = ([*filter(_is_judged, part)][-_MOST_REPLAYED:] for part in replayed)
        if not (self._learned and self._search and self._held_out):
            raise InputError(
                f"{len(by_task)} runs are too few. Give judged runs of four tasks, or many more."
            )
        self.inputs = digest(*(f"{run.history.digests[-1]}{run.outcome}{run.verdicts}" for _, run in by_task))
        self._embedding, self._options, self._stores = embedding, options, dict[object, ChromaDB]()

    async def measure(self, policy: Policy, *, held_out: bool) -> Fitness:
        memory = TaskMem(vectorstore=await self._store_for(policy), policy=policy, **self._options)
        recalls, seconds, results, failures = list[Recall](), [], [], []
        for runs in batches(self._held_out if held_out else self._search, _RUNS_A_CALL):
            cases = await _cases(runs, policy)
            for run, case in zip(runs, cases, strict=True):
                started = time.perf_counter()
                recalls.append(await memory.recall(run.history.messages[: run.history.actions[case.step]]))
                seconds.append(time.perf_counter() - started)
            parts, advice = service_of(memory).parts, recalls[-len(runs) :]
            replay = Replay(self._options["chat_client"], cases, policy.encode.window, parts.zh)
            answers = await replay.decide([[rule.text for rule in recall.rules] for recall in advice])
            marks = await replay.judge([[answer] for answer in answers])
            for case, recall, answer, (is_right,) in zip(cases, advice, answers, marks, strict=True):
                results.append(is_right is True)
                if is_right is False:
                    failures.append(_failure(replay.judged(case), [recall], answer))
        rules = [rule.text for rule in await memory.playbook.show()]
        return Fitness(results, fmean(recall.tokens for recall in recalls), median(seconds), failures, rules)

    async def _store_for(self, policy: Policy) -> ChromaDB:
        """Return a store with the playbook that this policy learns. A change of `top_k` reuses the store."""
        if (key := (policy.encode, policy.retrieve.budget)) not in self._stores:
            self._stores[key] = ChromaDB(embedding=self._embedding)
            async with TaskMem(vectorstore=self._stores[key], policy=policy, **self._options) as memory:
                for runs in batches(self._learned, _RUNS_A_WRITE):
                    await service_of(memory).add_runs(runs)
                await memory.learn()
        return self._stores[key]


def split(items: Sequence[tuple[str, _Item]], cuts: Sequence[float], seed: int) -> list[list[_Item]]:
    """Divide (task, item) pairs into lists of items at random, keeping each task's items together.

    The cuts [0.5, 0.75] give three lists, with a half, a quarter and a quarter of the tasks.
    """
    tasks = sorted({task for task, _ in items})
    Random(seed).shuffle(tasks)
    part_of = {task: sum(at >= round(cut * len(tasks)) for cut in cuts) for at, task in enumerate(tasks)}
    return [[item for task, item in items if part_of[task] == part] for part in range(len(cuts) + 1)]


async def load_runs(episodes: Episodes) -> list[Run]:
    """Return the runs to replay: a memory's newest, or those in files, `Episode`s, rows and message lists."""
    if isinstance(episodes, TaskMem):
        newest = episodes.records("episode", limit=_NEWEST_RUNS, newest_first=True)
        episodes = [episode async for episode in newest][::-1]
    if isinstance(episodes, Iterable) and not isinstance(episodes, str | Mapping):
        return [run for item in episodes for run in _runs_in(item)]
    return [*_runs_in(episodes)]


def _runs_in(item: object) -> Iterator[Run]:
    if isinstance(item, Episode):
        verdicts = {number: step.verdict for number, step in enumerate(item.steps) if step.verdict}
        yield Run(item.messages, outcome=item.outcome, verdicts=verdicts)
    elif isinstance(item, Mapping):
        yield from chat.read(item)
    elif isinstance(item, list | tuple):
        yield Run(parse(item))
    elif not isinstance(item, str | os.PathLike):
        raise InputError("episodes must be a TaskMem, or files, episodes, rows or lists of messages.")
    elif (path := Path(item).expanduser()).is_dir():
        yield from (run for file in filter(named_like_json, files_under(path)) for run in _runs_in(file))
    else:
        for line, found in read(text_in(path)):
            if isinstance(found, Run):
                yield found
            elif not isinstance(found, Skipped):
                raise InputError(f"{path} is an export. Import it into a store, and evolve on the store.")
            elif found.bad:
                warn(f"Left out {path}:{line}: {found.reason}")


def _is_judged(run: Finished) -> bool:
    return any(succeeded(verdict) is not None for verdict in (run.outcome, *run.verdicts.values()))


async def _cases(runs: Sequence[Finished], policy: Policy) -> list[Case]:
    """Turn recorded runs into cases, each a step for an LLM to redo and be judged on.

    Each run is put in a temporary store by itself, so that it gets no other run's verdicts.
    """
    cases: list[Case] = []
    async with TaskMem(vectorstore=ChromaDB(embedding=InstantEmbed(8))) as scratch:
        service = service_of(scratch)

        def load(tx: Transaction) -> list[Case]:
            stored = runs_of(tx, tx.all(StoredEpisode, {}), service.parts.read_result)
            return cases_of(tx, stored, Masker(policy.retrieve.mask, Scope()))

        for run in runs:
            await service.add_runs([run])
            cases += await service.read(load)
            await scratch.clear()
    return cases


def _failure(case: str, recalls: Iterable[Recall], answer: str) -> str:
    """Return JSON that shows an LLM a failed task, the past steps quoted as advice, and the answer given."""
    quotes = [rule.text for recall in recalls for rule in recall.rules if rule.id.startswith("s")]
    return json.dumps({"case": case, "examples": quotes, "answer": answer}, ensure_ascii=False)


def _source(function: Any) -> str:
    """Return a function's source code, or its name if there is none."""
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return str(getattr(function, "__qualname__", ""))
