"""Reads a scope a page at a time, and decides what upkeep would merge and forget."""

import functools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from anyio import to_thread

from taskmem._core.model.policy import Policy
from taskmem._core.model.protocols import Where
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.counts import counted
from taskmem._core.storage.database import Database
from taskmem._core.storage.schema import (
    S,
    StoredEpisode,
    StoredNote,
    StoredState,
    StoredStep,
)
from taskmem._core.storage.standing import is_admitted, judged_at, went_well
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._core.upkeep.merge import likeness

_DAY = 86_400
_STATE_DAYS = 30
_RUNNING_SECONDS = 3600


class Entry(NamedTuple):
    """What upkeep keeps in memory of a step or a note."""

    id: str
    likeness: str
    judged: tuple[bool, float]
    """The greatest among duplicates is their survivor."""
    worth: tuple[float, float]
    """The least goes first under the size cap."""


@dataclass
class Plan:
    """`doomed` maps each id to "merged", "expired" or "over_cap"."""

    doomed: dict[str, str] = field(default_factory=dict)
    survivors: dict[str, str] = field(default_factory=dict)
    states: dict[str, int] = field(default_factory=dict)
    episodes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The rows of the episodes that list each step."""
    wins: dict[str, int] = field(default_factory=dict)
    items: int = 0


async def plan_upkeep(db: Database, scope: Scope, policy: Policy) -> Plan:
    """The work on each page runs in a thread and after the lock is let go, so that agents carry on."""
    planner = _Planner(policy)
    async for episodes in _all(db, StoredEpisode, scope.owned):
        await to_thread.run_sync(planner.see_episodes, episodes)
    async for steps in _all(db, StoredStep, scope.owned):
        await to_thread.run_sync(planner.see_steps, steps)
    async for notes in _all(db, StoredNote, scope.owned):
        await to_thread.run_sync(planner.see_notes, notes)
    return await to_thread.run_sync(planner.finish)


class _Planner:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._plan, self._now = policy, Plan(), time.time()
        self._taken: dict[str, float] = {}
        self._served: dict[str, list[StoredEpisode]] = defaultdict(list)
        self._running: set[str] = set()
        self._entries: list[Entry] = []
        self._pinned = 0

    def see_episodes(self, episodes: Sequence[StoredEpisode]) -> None:
        for episode in episodes:
            brief = replace(episode, steps=(), tail=(), personal=None)
            for item_id in {*episode.served, *episode.sources, *episode.cited}:
                self._served[item_id].append(brief)
            for step_id in episode.steps:
                self._plan.episodes[step_id].append(episode.id)
                self._taken[step_id] = max(self._taken.get(step_id, 0.0), episode.updated)
            # A run that may go on is found again through the ids of its steps, so those must not change.
            recent = episode.updated > self._now - _RUNNING_SECONDS
            if len(episode.steps) > 1 and recent and not episode.outcomes:
                self._running.update(episode.steps)

    def see_steps(self, steps: Sequence[StoredStep]) -> None:
        for step in steps:
            at = judged_at(step)
            active = max(at, self._taken.get(step.id, 0.0))
            self._weigh(step, (bool(step.verdicts), at), active, step.pending or step.id in self._running)

    def see_notes(self, notes: Sequence[StoredNote]) -> None:
        for note in notes:
            if note.pinned and not note.replaced_by:
                self._pinned += 1
            else:
                self._weigh(note, (True, note.updated), note.updated, busy=False)

    def finish(self) -> Plan:
        plan, cap = self._plan, self._policy.store.max_items
        plan.items = len(plan.states) + self._pinned
        kept = sorted(_merge(plan, self._entries), key=lambda entry: entry.worth)
        excess = 0 if cap is None else max(len(kept) + self._pinned - cap, 0)
        plan.doomed |= {entry.id: "over_cap" for entry in kept[:excess]}
        return plan

    def _weigh(
        self, item: StoredStep | StoredNote, judged: tuple[bool, float], active: float, busy: bool
    ) -> None:
        plan, policy = self._plan, self._policy
        plan.states[item.id] = state_of(item)
        counts = counted(self._served.get(item.id, ()), [item])
        plan.wins[item.id], useful = counts.wins[item.id], counts.usefulness(item)
        days = policy.manage.max_age_days
        if days is not None and active < self._now - days * _DAY and useful <= 0:
            plan.doomed[item.id] = "expired"
        else:
            key = "" if busy else likeness(item, policy.manage.merge)
            self._entries.append(Entry(item.id, key, judged, (_worth(item, useful, policy), active)))


async def stale_states(db: Database, scope: Scope) -> list[str]:
    oldest = time.time() - _STATE_DAYS * _DAY
    pages = _all(db, StoredState, scope.owned)
    return [state.id async for page in pages for state in page if state.created < oldest]


async def _all(db: Database, kind: type[S], where: Where) -> AsyncIterator[list[S]]:
    async for page in _pages(db, kind, await db.read(lambda tx: tx.ids(kind, where))):
        yield page


async def _pages(db: Database, kind: type[S], ids: Sequence[str]) -> AsyncIterator[list[S]]:
    def load(page: Sequence[str], tx: Transaction) -> list[S]:
        return list(tx.get(kind, page).values())

    for page in batches(ids, PAGE):
        yield await db.read(functools.partial(load, page))


def state_of(item: StoredStep | StoredNote) -> int:
    """Changes when anything happens to the item that could change what upkeep makes of it."""
    if isinstance(item, StoredNote):
        return hash((item.updated, item.pinned))
    return hash((judged_at(item), item.episodes, len(item.results), *item.outcomes.items()))


def _merge(plan: Plan, entries: Sequence[Entry]) -> list[Entry]:
    """Enter the duplicates in the plan, and return the rest. The survivor gets the best worth."""
    kept: dict[str, Entry] = {}
    episodes: dict[str, set[str]] = {}
    for entry in sorted(entries, key=lambda each: each.judged, reverse=True):
        key, own = entry.likeness, plan.episodes.get(entry.id, ())
        # A step that an episode repeats is part of what happened in it.
        if key in kept and episodes[key].isdisjoint(own):
            plan.doomed[entry.id], plan.survivors[entry.id] = "merged", kept[key].id
            kept[key] = kept[key]._replace(worth=max(kept[key].worth, entry.worth))
            episodes[key].update(own)
        else:
            key = key if key and key not in kept else entry.id
            kept[key], episodes[key] = entry, set(own)
    return list(kept.values())


def _worth(item: StoredStep | StoredNote, usefulness: float, policy: Policy) -> float:
    """Measured usefulness, plus up to a half for what suggests usefulness before any trial."""
    if isinstance(item, StoredNote):
        return -2.0 if item.replaced_by else usefulness + item.importance / 2
    if not is_admitted(item, policy):
        return -1.0
    return usefulness + (0.25 if item.verdicts else 0.125 * (went_well(item) is True))
