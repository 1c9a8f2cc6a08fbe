"""Upkeep: carries out a plan in small writes, each of which leaves a sound store."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Sequence

from taskmem._core.model.policy import Manage, Policy
from taskmem._core.model.records import Maintained
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.counts import counts_of
from taskmem._core.storage.database import Database
from taskmem._core.storage.schema import (
    StoredNote,
    StoredState,
    StoredStep,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.versions import note_version
from taskmem._core.upkeep.forget import remove_note, replace_steps
from taskmem._core.upkeep.merge import merge_notes, merge_steps
from taskmem._core.upkeep.plan import Plan, plan_upkeep, stale_states, state_of

_BATCH = 100


async def maintain(db: Database, scope: Scope, policy: Policy, dry_run: bool) -> Maintained:
    """Merge, forget and hold the size cap in the scope's own records."""
    plan = await plan_upkeep(db, scope, policy)
    states = await stale_states(db, scope)
    if not dry_run:
        done = set()
        for batch in batches(plan.doomed, _BATCH):
            done |= await db.write(functools.partial(_remove, plan, batch))
        plan.doomed = {name: reason for name, reason in plan.doomed.items() if name in done}
        for batch in batches(states, _BATCH):
            await db.write(functools.partial(_delete, batch))
    why: dict[str, list[str]] = defaultdict(list)
    for name, reason in plan.doomed.items():
        why[reason].append(name)
    return Maintained(
        merged={name: plan.survivors[name] for name in why["merged"]},
        expired=why["expired"],
        over_cap=why["over_cap"],
        caches=len(states),
        kept=plan.items - len(plan.doomed),
        dry_run=dry_run,
    )


def is_due(settings: Manage, new_ids: Sequence[str]) -> bool:
    """True for one new step in `every`, by its hash: no counter has to outlive a short process."""
    every = settings.every
    return every is not None and any(zlib.crc32(name.encode()) % every == 0 for name in new_ids)


def _remove(plan: Plan, ids: Sequence[str], tx: Transaction) -> set[str]:
    """Remove the items that have not changed or won since the plan."""
    wanted = [*ids, *(plan.survivors[name] for name in ids if name in plan.survivors)]
    steps = tx.get(StoredStep, [name for name in wanted if name[0] == "s"])
    notes = tx.get(StoredNote, [name for name in wanted if name[0] == "n"])
    items: dict[str, StoredStep | StoredNote] = {**steps, **notes}
    counts = counts_of(tx, items.values())
    gone = [
        name
        for name in ids
        if name in items
        and (name in plan.survivors or counts.wins[name] <= plan.wins.get(name, 0))
        and state_of(items[name]) == plan.states[name]
        and plan.survivors.get(name, name) in items
    ]
    groups: dict[str, list[str]] = defaultdict(list)
    for name in gone:
        if name in plan.survivors:
            groups[plan.survivors[name]].append(name)
    for survivor, others in groups.items():
        if survivor in steps:
            merge_steps(tx, steps[survivor], [steps[name] for name in others])
        else:
            merge_notes(tx, notes[survivor], [notes[name] for name in others])
    for name in notes.keys() & gone:
        remove_note(tx, notes[name])
    replace_steps(tx, {name: plan.survivors.get(name) for name in gone if name in steps})
    for name in groups:
        plan.states[name] = state_of(tx.one(type(items[name]), name) or items[name])
    note_version(tx, "removal")
    return set(gone)


def _delete(ids: Sequence[str], tx: Transaction) -> None:
    tx.delete(StoredState, tx.get(StoredState, ids))
