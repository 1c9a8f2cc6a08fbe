"""Checks that a store's records can be read, that what they point at exists, and that searches find them."""

import functools
from collections import Counter
from collections.abc import Sequence

from taskmem._core.model.scope import Scope
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.commit import finish_sweeps
from taskmem._core.storage.database import Database
from taskmem._core.storage.rows import record_of
from taskmem._core.storage.schema import ALL_KINDS, SEARCHED, Stored, StoredEpisode
from taskmem._core.storage.transaction import PAGE, Transaction, index_entries, index_waiting
from taskmem._core.storage.view import UNINDEXED


async def audit(db: Database, scope: Scope) -> tuple[Counter[str], list[str]]:
    """Check the store for damage. Return the number of records of each kind, and a message for each fault.

    Any removal that was interrupted is completed first.
    """
    counts: Counter[str] = Counter()
    faults: list[str] = []

    def examine(kind: type[Stored], ids: Sequence[str], tx: Transaction) -> None:
        held, index = tx.view.held(ids), tx.manifest.get("index")
        episodes = [each.record for each in held.values() if isinstance(each.record, StoredEpisode)]
        steps = tx.view.held({name for episode in episodes for name in episode.steps})
        for name, each in held.items():
            counts[kind.kind_name] += each.record is not None
            if each.is_damaged:
                faults.append(f"The {kind.kind_name} {name} is damaged. To remove it: taskmem forget {name}")
            elif each.record and kind in SEARCHED and index not in each.vectors:
                faults.append(f"The {kind.kind_name} {name} has no vector. Run: taskmem reindex")
        faults.extend(
            f"Episode {episode.episode_id} lacks its step {name}. To go on without it: taskmem forget {name}"
            for episode in episodes
            for name in episode.steps
            if not (steps[name].record or steps[name].is_damaged)
        )

    await db.write(finish_sweeps)
    for kind in ALL_KINDS.values():
        for page in batches(await db.read(functools.partial(_listed, kind, scope)), PAGE):
            await db.write(functools.partial(examine, kind, page))
    return counts, faults


async def missed_by_index(db: Database, scope: Scope, *, mend: bool) -> int:
    """Return how many records a search of Chroma's approximate index would miss.

    With `mend`, they are tagged so that searches compare them directly. Inserting them into the index again
    could make their neighbours unreachable.
    """

    def look(ids: Sequence[str], tx: Transaction) -> int:
        store, index = tx.view.store, tx.manifest.get("index", "")
        held = tx.view.held(name for name in ids if name not in exact)
        missed = store.index(index).missed(index_entries(held.values()).get(index, {}))
        if mend:
            store.retag([held[name.split("/")[1]].rows[-1] for name in missed], UNINDEXED, "missed")
        return len(missed)

    run, count, kinds = db.write if mend else db.read, 0, [kind.kind_name for kind in SEARCHED]
    if mend:
        await db.write(lambda tx: index_waiting(tx.view))
    rows = await db.read(lambda tx: tx.view.store.ids(kinds, {UNINDEXED: ["waiting", "missed"]}))
    exact = {*map(record_of, rows)}
    for kind in SEARCHED:
        for page in batches(await db.read(functools.partial(_listed, kind, scope)), PAGE):
            count += await run(functools.partial(look, page))
    return count


def _listed(kind: type[Stored], scope: Scope, tx: Transaction) -> list[str]:
    return tx.view.candidates(kind, scope.owned)
