"""Reads a scope a page at a time, and decides what upkeep would merge and forget."""

import functools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from taskmem._core.credit import is_retired, usefulness
from taskmem._core.database import Database
from taskmem._core.merging import likeness
from taskmem._core.newer import judged_at
from taskmem._core.policy import Policy
from taskmem._core.protocols import Where
from taskmem._core.retrieve import is_admitted, went_well
from taskmem._core.scope import Scope
from taskmem._core.stored import Credited, S, StoredEpisode, StoredNote, StoredRule, StoredState, StoredStep
from taskmem._core.transaction import PAGE, Transaction

_DAY = 86_400
_STATE_DAYS = 30
_RUNNING_SECONDS = 3600


class Entry(NamedTuple):
    """What upkeep keeps in memory of a step or a note."""

    id: str
    likeness: str
    judged: tuple[bool, float]
    """The greatest among duplicates is their heir."""
    worth: tuple[float, float]
    """The least goes first under the size cap."""


@dataclass
class Plan:
    """`doomed` maps each id to "merged", "retired", "expired" or "over_cap"."""

    doomed: dict[str, str] = field(default_factory=dict)
    heirs: dict[str, str] = field(default_factory=dict)
    states: dict[str, int] = field(default_factory=dict)
    episodes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The rows of the episodes that list each step."""
    prompts: dict[str, str] = field(default_factory=dict)
    """The prompt of each episode row that was seen."""
    judged: dict[str, float] = field(default_factory=dict)
    """When each step that was seen last got a verdict."""
    items: int = 0


async def survey(db: Database, scope: Scope, policy: Policy) -> Plan:
    plan, now = Plan(), time.time()
    taken: dict[str, float] = {}
    running: set[str] = set()
    async for episode in paged(db, StoredEpisode, scope.owned):
        plan.prompts[episode.id] = episode.prompt
        for step_id in episode.steps:
            plan.episodes[step_id].append(episode.id)
            taken[step_id] = max(taken.get(step_id, 0.0), episode.updated)
        # A run that may go on is found again through the ids of its steps, so those must not change.
        if len(episode.steps) > 1 and not episode.outcomes and episode.updated > now - _RUNNING_SECONDS:
            running.update(episode.steps)

    entries: list[Entry] = []
    pinned = 0

    def weigh(item: StoredStep | StoredNote, judged: tuple[bool, float], active: float, busy: bool) -> None:
        plan.items += 1
        plan.states[item.id] = state_of(item)
        if is_retired(item, policy.manage):
            plan.doomed[item.id] = "retired"
        elif _expired(item, active, now, policy):
            plan.doomed[item.id] = "expired"
        else:
            key = "" if busy else likeness(item, policy.manage.merge)
            entries.append(Entry(item.id, key, judged, (_worth(item, policy), active)))

    async for step in paged(db, StoredStep, scope.owned):
        at = plan.judged[step.id] = judged_at(step)
        weigh(
            step,
            (bool(step.verdicts), at),
            max(at, taken.get(step.id, 0.0)),
            step.pending or step.id in running,
        )
    async for note in paged(db, StoredNote, scope.owned):
        if note.pinned and not note.replaced_by:
            pinned, plan.items = pinned + 1, plan.items + 1
        else:
            weigh(note, (True, note.updated), note.updated, busy=False)

    kept = _merge(plan, entries)
    if policy.store.max_items is not None:
        excess = max(len(kept) + pinned - policy.store.max_items, 0)
        plan.doomed |= {entry.id: "over_cap" for entry in sorted(kept, key=lambda each: each.worth)[:excess]}
    return plan


async def stale_rules(db: Database, scope: Scope, policy: Policy, plan: Plan) -> list[str]:
    """Cached rules whose steps are gone or were judged anew, and the scope's own that have expired.

    Any scope's rule dies with its steps. A retired rule stays, or it would be distilled again.
    """
    stale, now = [], time.time()
    unseen: dict[str, list[str]] = defaultdict(list)
    async for rule in paged(db, StoredRule, {}):
        outdated = not rule.trials and any(plan.judged.get(s, 0.0) > rule.created for s in rule.evidence)
        expired = _expired(rule, rule.created, now, policy) and not is_retired(rule, policy.manage)
        own = scope.owns(rule.scope)
        if not plan.doomed.keys().isdisjoint(rule.evidence) or (own and (outdated or expired)):
            stale.append(rule.id)
        elif own:
            for step in rule.evidence:
                if step not in plan.judged:
                    unseen[step].append(rule.id)
    # Such a step is new, or of a wider scope, or went in an upkeep that was cut short.
    async for found in _pages(db, StoredStep, list(unseen)):
        del unseen[found.id]
    return list(dict.fromkeys([*stale, *(name for names in unseen.values() for name in names)]))


async def stale_states(db: Database, scope: Scope) -> list[str]:
    oldest = time.time() - _STATE_DAYS * _DAY
    return [state.id async for state in paged(db, StoredState, scope.owned) if state.created < oldest]


async def paged(db: Database, kind: type[S], where: Where) -> AsyncIterator[S]:
    """Every matching record. The lock is let go between pages, so that agents carry on."""
    async for record in _pages(db, kind, await db.read(lambda tx: tx.ids(kind, where))):
        yield record


async def _pages(db: Database, kind: type[S], ids: Sequence[str]) -> AsyncIterator[S]:
    def load(page: Sequence[str], tx: Transaction) -> list[S]:
        return list(tx.get(kind, page).values())

    for start in range(0, len(ids), PAGE):
        for record in await db.read(functools.partial(load, ids[start : start + PAGE])):
            yield record


def state_of(item: StoredStep | StoredNote) -> int:
    """Changes when anything happens to the item that could change what upkeep makes of it."""
    if isinstance(item, StoredNote):
        return hash((item.wins, item.updated, item.pinned))
    return hash((item.wins, judged_at(item), item.ends, len(item.results), *item.outcomes.items()))


def _merge(plan: Plan, entries: Sequence[Entry]) -> list[Entry]:
    """Enter the duplicates in the plan, and return the rest. An heir is worth what the best of them was."""
    kept: dict[str, Entry] = {}
    episodes: dict[str, set[str]] = {}
    for entry in sorted(entries, key=lambda each: each.judged, reverse=True):
        key, own = entry.likeness, plan.episodes.get(entry.id, ())
        # A step that an episode repeats is part of what happened in it.
        if key in kept and episodes[key].isdisjoint(own):
            plan.doomed[entry.id], plan.heirs[entry.id] = "merged", kept[key].id
            kept[key] = kept[key]._replace(worth=max(kept[key].worth, entry.worth))
            episodes[key].update(own)
        else:
            key = key if key and key not in kept else entry.id
            kept[key], episodes[key] = entry, set(own)
    return list(kept.values())


def _expired(item: Credited, active: float, now: float, policy: Policy) -> bool:
    days = policy.manage.max_age_days
    return days is not None and active < now - days * _DAY and usefulness(item) <= 0


def _worth(item: StoredStep | StoredNote, policy: Policy) -> float:
    """Measured usefulness, plus up to a half for what suggests usefulness before any trial."""
    if isinstance(item, StoredNote):
        return -2.0 if item.replaced_by else usefulness(item) + item.importance / 2
    if not is_admitted(item, policy):
        return -1.0
    return usefulness(item) + (0.25 if item.verdicts else 0.125 * (went_well(item) is True))
