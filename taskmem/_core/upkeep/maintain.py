"""Merges duplicate steps, forgets old records and holds the size cap, in small writes."""

import re
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from anyio import to_thread

from taskmem._core.model.messages import observation_of, render
from taskmem._core.model.policy import Manage, Policy
from taskmem._core.model.records import Maintained
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.database import Database
from taskmem._core.storage.lookup import counted, counts_of
from taskmem._core.storage.runs import is_admitted, judged_at, went_well
from taskmem._core.storage.schema import (
    EPISODES_A_STEP,
    VERDICTS_A_STEP,
    S,
    StoredEpisode,
    StoredNote,
    StoredState,
    StoredStep,
)
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._core.storage.versions import note_version
from taskmem._core.text.note_identity import essential_words
from taskmem._core.text.strings import digest
from taskmem._core.text.words import NEGATION, keywords
from taskmem._core.upkeep.erase import remove_note, replace_steps

_BATCH = 100
_HOUR, _DAY = 3600, 86_400
_STATE_DAYS = 30


@dataclass(slots=True)
class _Item:
    """A summary of one step or note, for planning a cleanup. `fate` says whether it stays, or why it goes."""

    id: str
    state: int
    wins: int
    worth: tuple[float, float]
    """The least goes first under the size cap."""
    likeness: str = ""
    """A key that duplicate steps share. Of those, the one with the greatest `judged` survives."""
    judged: tuple[bool, float] = (False, 0.0)
    fate: Literal["kept", "pinned", "merged", "expired", "over_cap"] = "kept"
    survivor: str | None = None


def is_due(settings: Manage, new_ids: Sequence[str]) -> bool:
    """Whether these new steps should trigger automatic cleanup, as about one in `settings.every` does.

    The hash of the step's id decides, so no counter has to be stored.
    """
    every = settings.every
    return every is not None and any(zlib.crc32(name.encode()) % every == 0 for name in new_ids)


async def maintain(db: Database, scope: Scope, policy: Policy, dry_run: bool) -> Maintained:
    """Merge duplicate steps, forget old records and enforce the size cap in a scope (a user or project).

    The work is split into small writes, and the store is consistent after each.
    """
    items, oldest = await plan_upkeep(db, scope, policy), time.time() - _STATE_DAYS * _DAY
    states = [s.id async for page in _pages(db, StoredState, scope) for s in page if s.created < oldest]
    doomed = [item for item in items.values() if item.fate not in ("kept", "pinned")]
    if not dry_run:
        # Duplicates go first, in writes of their own, since the cap may take the step that they join.
        parts = [*batches((item for item in doomed if item.survivor), _BATCH)]
        parts += batches((item for item in doomed if not item.survivor), _BATCH)
        gone = {name for part in parts for name in await db.write(partial(_remove, items, part))}
        doomed = [item for item in doomed if item.id in gone]
        for page in batches(states, _BATCH):
            await db.write(partial(Transaction.delete, kind=StoredState, ids=page))
    doomed.sort(key=lambda item: item.worth)
    return Maintained(
        merged={item.id: item.survivor for item in doomed if item.survivor},
        expired=[item.id for item in doomed if item.fate == "expired"],
        over_cap=[item.id for item in doomed if item.fate == "over_cap"],
        caches=len(states),
        kept=len(items) - len(doomed),
        dry_run=dry_run,
    )


async def plan_upkeep(db: Database, scope: Scope, policy: Policy) -> dict[str, _Item]:
    """Decide which of the scope's steps and notes to keep, merge or remove, and return the decisions by id.

    Records are read in batches, so that agents can write in between.
    """
    taken, served = defaultdict[str, list[StoredEpisode]](list), defaultdict[str, list[StoredEpisode]](list)
    async for page in _pages(db, StoredEpisode, scope):
        for episode in (replace(each, tail=(), personal=None) for each in page):
            for name in episode.steps:
                taken[name].append(episode)
            for name in {*episode.served, *episode.sources, *episode.cited}:
                served[name].append(episode)

    def weigh(records: Sequence[StoredStep | StoredNote]) -> dict[str, _Item]:
        return {r.id: _weigh(r, taken.get(r.id, ()), served.get(r.id, ()), policy) for r in records}

    items: dict[str, _Item] = {}
    for pages in (_pages(db, StoredStep, scope), _pages(db, StoredNote, scope)):
        async for records in pages:
            items |= await to_thread.run_sync(weigh, records)
    await to_thread.run_sync(_mark_duplicates, [item for item in items.values() if item.likeness], taken)
    if (cap := policy.store.max_items) is not None:
        kept = sorted((item for item in items.values() if item.fate == "kept"), key=lambda item: item.worth)
        pinned = sum(item.fate == "pinned" for item in items.values())
        for item in kept[: max(len(kept) + pinned - cap, 0)]:
            item.fate = "over_cap"
    return items


def _weigh(
    record: StoredStep | StoredNote,
    runs: Sequence[StoredEpisode],
    served: Sequence[StoredEpisode],
    policy: Policy,
) -> _Item:
    """Work out how much a step or note is worth keeping, and whether it has expired or may be merged.

    `runs` are the runs that took the step, and `served` those that were given the record as advice.
    """
    counts, now = counted(served, [record]), time.time()
    usefulness = counts.usefulness(record)
    # Up to a half is added to the measured usefulness for what suggests it before any trial.
    if isinstance(record, StoredNote):
        active, worth = record.updated, -2.0 if record.replaced_by else usefulness + record.importance / 2
    else:
        active = max([judged_at(record), *(run.updated for run in runs)])
        promise = 0.25 if record.verdicts else 0.125 if went_well(record) else 0.0
        worth = usefulness + promise if is_admitted(record, policy) else -1.0
    item = _Item(record.id, _state_of(record), counts.wins[record.id], (worth, active))
    # A run that may go on is found again through the ids of its steps, so those must not be merged.
    may_go_on = any(len(run.steps) > 1 and not run.outcomes and run.updated > now - _HOUR for run in runs)
    days, merge = policy.manage.max_age_days, policy.manage.merge
    if isinstance(record, StoredNote) and record.pinned and not record.replaced_by:
        item.fate = "pinned"
    elif days is not None and active < now - days * _DAY and usefulness <= 0:
        item.fate = "expired"
    elif isinstance(record, StoredStep) and merge != "off" and not (record.pending or may_go_on):
        item.likeness = _likeness(record, merge)
        item.judged = bool(record.verdicts), judged_at(record)
    return item


def _mark_duplicates(items: Sequence[_Item], taken: Mapping[str, Sequence[StoredEpisode]]) -> None:
    """Plan to merge each set of duplicate steps into one. Two steps of the same run are never merged."""
    groups: dict[str, tuple[_Item, set[str]]] = {}
    for item in sorted(items, key=lambda each: each.judged, reverse=True):
        own = {run.id for run in taken.get(item.id, ())}
        survivor, runs = groups.setdefault(item.likeness, (item, own))
        if survivor is not item and runs.isdisjoint(own):
            item.fate, item.survivor = "merged", survivor.id
            survivor.worth = max(survivor.worth, item.worth)
            survivor.wins += item.wins  # It inherits these, so they must not look like new wins later.
            runs |= own


def _remove(items: Mapping[str, _Item], doomed: Sequence[_Item], tx: Transaction) -> list[str]:
    """Remove the steps and notes that a cleanup chose (`doomed`), and return the ids removed.

    A record is spared if it has since changed, or has since been given as advice to a run that succeeded.
    """
    names = [name for item in doomed for name in (item.id, item.survivor) if name]
    steps, notes = tx.get(StoredStep, names), tx.get(StoredNote, names)
    records: dict[str, StoredStep | StoredNote] = {**steps, **notes}
    wins = counts_of(tx, records.values()).wins
    gone = {
        item.id: item.survivor
        for item in doomed
        if item.id in records and _state_of(records[item.id]) == item.state
        if (item.survivor in steps if item.survivor else wins[item.id] <= item.wins)
    }
    survivors = set(filter(None, gone.values()))
    for survivor in survivors:
        tx.put(_merged(steps[survivor], [steps[name] for name in gone if gone[name] == survivor]))
    for name in notes.keys() & gone:
        remove_note(tx, notes[name])
    replace_steps(tx, {name: gone[name] for name in gone if name in steps})
    for step in tx.get(StoredStep, survivors).values():  # The merge is no reason to spare it from the cap.
        items[step.id].state = _state_of(step)
    note_version(tx, "removal")
    return [*gone]


def _merged(survivor: StoredStep, others: Sequence[StoredStep]) -> StoredStep:
    """Return `survivor` with the verdicts and runs of its duplicates."""
    group = [*others, survivor]
    verdicts = sorted({each: None for step in group for each in step.verdicts}, key=lambda each: each.at)
    ended = [name for step in sorted(group, key=judged_at) for name in step.outcomes][-EPISODES_A_STEP:]
    latest = [name for step in group for name in step.episodes][-EPISODES_A_STEP:]
    episodes = tuple(dict.fromkeys((*ended, *latest)))
    return replace(survivor, verdicts=tuple(verdicts[-VERDICTS_A_STEP:]), episodes=episodes)


def _state_of(record: StoredStep | StoredNote) -> int:
    """Return a hash that changes when the record is judged, taken again, updated or pinned."""
    if isinstance(record, StoredNote):
        return hash((record.updated, record.pinned))
    return hash((record.verdicts[-1:], record.episodes, len(record.results), *record.outcomes.items()))


def _likeness(step: StoredStep, merge: str) -> str:
    """Return a key that duplicate steps share. Comparing pairs would take too long in a large store."""
    context = step.context
    asked = [context.task, context.request, context.previous, observation_of(context, step.lead)]
    done = [render(message).strip() for message in (step.action, *step.results)]
    if merge == "same":  # One sign or inner capital can be all that tells a right command from a wrong one.
        exact = (re.sub(r"(?<=\w)[.!。！]$", "", text[:1].lower() + text[1:]) for text in done)
        return digest(step.scope.namespace, repr(context.trail), *map(_words, asked), *exact)
    # Similar steps that were judged differently both stay, since what little differs decided the verdict.
    return digest(step.scope.namespace, repr(context.trail), repr(went_well(step)), *map(_gist, asked + done))


def _words(text: str) -> str:
    """Return a text's words and symbols, without courtesies or the punctuation that ends a clause."""
    symbols = re.findall(r"[^\w。，！？]", "".join(word.rstrip(".,!?") for word in text.split()))
    return " ".join([*essential_words(text), *symbols])


def _gist(text: str) -> str:
    words = sorted(keywords.__wrapped__(text))  # Whole results would fill the cache that recall relies on.
    return " ".join([*words, "!" * len(NEGATION.findall(text))]) if words else _words(text)


async def _pages(db: Database, kind: type[S], scope: Scope) -> AsyncIterator[list[S]]:
    for page in batches(await db.read(lambda tx: tx.ids(kind, scope.owned)), PAGE):
        yield [*(await db.read(partial(Transaction.get, kind=kind, ids=page))).values()]
