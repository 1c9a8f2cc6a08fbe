"""Searches for a better policy, and adopts it only if it wins on tasks that the search never saw."""

import os
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Any

from tqdm import tqdm

from taskmem._backends.choose import embedder_for
from taskmem._core.errors import InputError, ModelError
from taskmem._core.model.policy import Policy, policy_for, sibling
from taskmem._core.model.protocols import ChatClient, Embedder
from taskmem._core.runtime.log import warn
from taskmem._core.text.strings import digest
from taskmem._lab.fitness import AgentArena, Arena, Fitness, SharedEmbed
from taskmem._lab.front import Candidate, Ledger, pareto_front, read_ledger, write_ledger
from taskmem._lab.proposals import changes, diagnosed, drawn, settings_of, with_settings
from taskmem._lab.recorded import Episodes, load_recordings
from taskmem._lab.replay import ReplayArena
from taskmem._lab.runner import Agent, Score, check_whole
from taskmem._lab.statistics import paired_interval
from taskmem._lab.tasks import Tasks, load_tasks
from taskmem._memory import TaskMem, service_of

_FEWER_TOKENS = 0.9
_HARMLESS = -0.02
"""A cheaper policy must rule out a greater loss of success than this."""


@dataclass(frozen=True)
class Evolution:
    """What a search found. `policy` is the one now in force. Print it for a table.

    `winner` and `incumbent` carry their held-out figures, and `interval` bounds the winner's gain in
    success there at 95%. `candidates` and `front` carry the figures of the search. `measure` says what the
    figures mean, `reason` why the winner was adopted or not, and `changes` has each setting in which it
    differs, with the old and the new value.
    """

    adopted: bool
    policy: Policy
    winner: Candidate
    incumbent: Candidate
    interval: tuple[float, float]
    measure: str
    reason: str
    changes: dict[str, tuple[Any, Any]]
    front: list[Candidate] = field(repr=False)
    candidates: list[Candidate] = field(repr=False)

    def __str__(self) -> str:
        def row(each: Candidate, remark: str = "") -> str:
            return f"  {each.name:14}{each.success:>8.1%}{each.tokens:>8.0f}  {remark}".rstrip()

        lines = [
            textwrap.fill(self.measure, 100),
            f"{f'Best of {len(self.candidates)}':16}{'success':>8}{'tokens':>8}",
            *(row(candidate, candidate.change) for candidate in self.front),
            "Held out",
            row(self.incumbent),
        ]
        if self.changes:
            low, high = (f"{100 * bound:+.1f}" for bound in self.interval)
            gain = f"{100 * (self.winner.success - self.incumbent.success):+.1f} points ({low} to {high})"
            lines += [row(self.winner, gain), f"What {self.winner.name} changes"]
            lines += [f"  {name}: {old!r} -> {new!r}" for name, (old, new) in self.changes.items()]
            lines += [textwrap.fill(f"Why: {self.winner.diagnosis}", 100)] * bool(self.winner.diagnosis)
        finding = f"Adopted {self.winner.name}" if self.adopted else "Kept the incumbent"
        return "\n".join([*lines, f"{finding}: {self.reason}."])


async def evolve(
    agent: Agent | None = None,
    tasks: Tasks | None = None,
    *,
    episodes: Episodes | None = None,
    out: str | os.PathLike[str] = "policy.json",
    policy: Policy | str | os.PathLike[str] | None = None,
    budget: int = 8,
    seed: int = 0,
    question: str = "question",
    answer: str = "answer",
    score: Score | None = None,
    concurrency: int = 4,
    progress: bool = True,
    embedding: Embedder | None = None,
    **memory_options: Any,
) -> Evolution:
    """Try policies on isolated stores, and save one that beats the incumbent.

    Give `agent` and `tasks` as to `evaluate`, whose other arguments mean the same here, or `episodes`.
    The `chat_client` diagnoses failures, and proposes each next policy. Without one, chance does.

    Args:
        episodes: A memory, files, or rows with `messages`: the `chat_client` decides them again.
        out: The policy file. The search is kept beside it, and resumes on the same inputs and seed.
        policy: The incumbent. By default the one in `out`, or else the default policy.
        budget: How many candidates are tried in all, those of a resumed search included.
        seed: Decides the split of the tasks and the policies that are drawn.
    """
    check_whole("budget", budget, 1)
    check_whole("concurrency", concurrency, 1)
    check_whole("seed", seed, 0)
    if "path" in memory_options or "vectorstore" in memory_options:
        raise InputError("evolve makes its own isolated stores. To learn from a memory, pass episodes=.")
    file = Path(out).expanduser()
    saved = Policy.load(file) if file.exists() else None
    incumbent = (saved or Policy()) if policy is None else policy_for(policy)
    if guidance := memory_options.pop("user_summary_prompt", None):
        incumbent = incumbent.replace(encode={"guidance": guidance})
    chat, zh = memory_options.get("chat_client"), bool(memory_options.get("zh_mode"))
    if embedding is None and isinstance(episodes, TaskMem):
        embedding = await service_of(episodes).embedder()
    embed = SharedEmbed(embedding or embedder_for(None, zh))
    arena: Arena
    if agent is not None and tasks is not None and episodes is None:
        options = {**memory_options, "embedding": embed}
        loaded = load_tasks(tasks, question, answer, matched=score is None)
        arena = AgentArena(agent, loaded, seed, score, concurrency, options)
    elif agent is None and tasks is None and episodes is not None:
        if chat is None:
            raise InputError("Replaying episodes needs an LLM. Pass chat_client=, or --model.")
        arena = ReplayArena(await load_recordings(episodes), seed, embed, memory_options)
    else:
        raise InputError("Give either an agent and its tasks, or episodes= to replay.")

    # Figures that were measured under other fixed settings, or with another model, would not be comparable.
    fixed = with_settings(incumbent, settings_of(Policy()))
    model = str(getattr(chat, "model", bool(chat)))
    inputs = digest(arena.inputs, arena.meaning, embed.model, model, str(seed), str(zh), str(fixed))
    search = _Search(arena, incumbent, file, inputs, chat, zh)
    with tqdm(total=budget, unit="policy", disable=None if progress else True, leave=False) as bar:
        bar.update(min(len(search.ledger.candidates), budget))
        await search.run(budget, seed, bar.update)
    return await search.decide(saved)


class _Search:
    def __init__(
        self, arena: Arena, incumbent: Policy, file: Path, inputs: str, chat: ChatClient | None, zh: bool
    ) -> None:
        self._arena, self._incumbent, self._file, self._chat, self._zh = arena, incumbent, file, chat, zh
        known = read_ledger(file)
        self.ledger = known if known and known.inputs == inputs else Ledger(inputs)
        self._measured: dict[Policy, Fitness] = {}
        """Failures hold users' words, so they are kept here and not in the ledger's file."""

    async def run(self, budget: int, seed: int, on_done: Callable[[], object]) -> None:
        write_ledger(self._file, self.ledger)  # A folder that cannot be written to is found before the work.
        tried = self.ledger.candidates
        while len(tried) < budget or all(each.policy != self._incumbent for each in tried):
            candidate = await self._next(Random(f"{seed}:{len(tried)}"))
            tried.append(_scored(candidate, await self._fitness(candidate.policy)))
            write_ledger(self._file, self.ledger)
            on_done()

    async def decide(self, saved: Policy | None) -> Evolution:
        """Only one candidate meets the held-out tasks: trying several there would make them a search too."""
        candidates = [
            replace(each, change=", ".join(changes(self._incumbent, each.policy)))
            for each in self.ledger.candidates
        ]
        front = pareto_front(sorted(candidates, key=lambda each: bool(each.change)))
        theirs = await self._measure(self._incumbent, held_out=True)
        ours = await self._measure(front[0].policy, held_out=True) if front[0].change else theirs
        adopted, reason = _judged(ours, theirs) if front[0].change else (False, "no candidate did better")
        winner = _scored(front[0], ours)
        if adopted:
            self.ledger.adopted = winner
            write_ledger(self._file, self.ledger)
            if saved != winner.policy:
                (saved or self._incumbent).save(sibling(self._file, "previous"))
                winner.policy.save(self._file)
        gain = paired_interval(ours.results, theirs.results)
        return Evolution(
            adopted=adopted,
            policy=winner.policy if adopted else self._incumbent,
            winner=winner,
            incumbent=_scored(Candidate(name="incumbent", policy=self._incumbent), theirs),
            interval=(gain.low, gain.high),
            measure=self._arena.meaning,
            reason=reason,
            changes=changes(self._incumbent, winner.policy),
            front=front,
            candidates=candidates,
        )

    async def _next(self, random: Random) -> Candidate:
        """The incumbent, and then always a change to the most successful candidate of the Pareto front."""
        tried = self.ledger.candidates
        if all(each.policy != self._incumbent for each in tried):
            return Candidate(name=f"incumbent-{len(tried)}" if tried else "incumbent", policy=self._incumbent)
        name, parent = f"try-{len(tried) + 1}", pareto_front(tried)[0]
        if self._chat:
            try:
                fitness = await self._fitness(parent.policy)
                policy, diagnosis = await diagnosed(self._chat, tried, parent, fitness, self._zh)
                if all(each.policy != policy for each in tried):
                    return Candidate(name=name, policy=policy, diagnosis=diagnosis)
            except ModelError as error:
                warn("The LLM proposed no policy, so one is drawn at random.", error)
        return Candidate(name=name, policy=drawn(parent.policy, random, has_distiller=bool(self._chat)))

    async def _fitness(self, policy: Policy) -> Fitness:
        if policy not in self._measured:
            self._measured[policy] = await self._measure(policy, held_out=False)
        return self._measured[policy]

    async def _measure(self, policy: Policy, *, held_out: bool) -> Fitness:
        return await self._arena.measure(policy.replace(retrieve={"holdout": 0.0}), held_out=held_out)


def _scored(candidate: Candidate, found: Fitness) -> Candidate:
    return replace(candidate, success=found.success, tokens=found.tokens, latency=found.latency)


def _judged(ours: Fitness, theirs: Fitness) -> tuple[bool, str]:
    """Whether to adopt, and why. Being shorter counts only once the advice is shown to be no worse."""
    gain = paired_interval(ours.results, theirs.results, level=0.8)
    if gain.low > 0:
        return True, "it has more success on the held-out tasks than luck is likely to give"
    if gain.mean < 0 or not ours.success:
        return False, "the winner has less success on the held-out tasks, or none"
    if ours.tokens >= _FEWER_TOKENS * theirs.tokens:
        return False, "the winner's gain on the held-out tasks may be luck, and it saves few tokens or none"
    if gain.low < _HARMLESS:
        return False, "the winner is cheaper, but the held-out tasks are too few to show that it is no worse"
    return (
        True,
        f"it does as well on the held-out tasks with {1 - ours.tokens / theirs.tokens:.0%} fewer tokens",
    )
