"""Checks that a store's records can be read and that what they point at exists."""

import functools
from collections import Counter
from collections.abc import Sequence

from taskmem._core.errors import StoreError
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.database import Database
from taskmem._core.storage.rows import SEARCHED, TABLES, Row, Store, Table
from taskmem._core.storage.schema import KINDS, Stored, StoredEpisode, from_row
from taskmem._core.storage.transaction import PAGE, Transaction


def audit(store: Store, unreadable: set[str]) -> tuple[Counter[str], list[str]]:
    """A locked store's records by kind, and a line for each fault besides the `unreadable` records."""
    counts: Counter[str] = Counter()
    faults: list[str] = []
    steps = set(store.ids("steps", {}))
    for table in TABLES:
        ids = [id for id in store.ids(table, {}) if id not in unreadable]
        for page in batches(ids, PAGE):
            for row in store.get(table, page):
                if (record := _read(table, row)) is None:
                    faults.append(f"Record {row.id} in the {table} is damaged.")
                    continue
                counts[record.label] += 1
                if isinstance(record, StoredEpisode) and (lost := set(record.steps) - steps):
                    faults.append(f"Episode {record.episode_id} lacks {len(lost)} of its steps.")
    return counts, faults


async def missed_by_index(db: Database, scope: Scope, *, mend: bool) -> int:
    """Count the records that a search of Chroma's approximate index would miss, and have them found."""

    def listed(_: Transaction) -> list[tuple[Table, list[str]]]:
        return [(table, db.store.ids(table, scope.owned)) for table in SEARCHED]

    def look(table: Table, ids: Sequence[str], _: Transaction) -> list[str]:
        return db.store.missed(table, ids)

    def mark(table: Table, ids: Sequence[str], _: Transaction) -> None:
        db.store.mend(table, ids)

    count = 0
    for table, ids in await db.read(listed):
        missed = [
            id for page in batches(ids, PAGE) for id in await db.read(functools.partial(look, table, page))
        ]
        if missed and mend:
            await db.write(functools.partial(mark, table, missed), alone=True)
        count += len(missed)
    return count


def _read(table: Table, row: Row) -> Stored | None:
    kind = KINDS.get(str(row.tags.get("kind")) if table == "ledger" else table.removesuffix("s"))
    try:
        return from_row(kind, row) if kind else None
    except StoreError:
        return None
