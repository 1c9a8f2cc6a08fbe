"""Embeds a store's steps, notes and rules again, while others go on using it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskmem._core.model.situation import Situation
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.database import Database
from taskmem._core.storage.embedding import Embedding
from taskmem._core.storage.rows import SEARCHED, Table
from taskmem._core.storage.schema import FORMAT, KINDS, from_row, situation_of_text
from taskmem._core.storage.transaction import PAGE, Transaction


class Converting(Embedding):
    """An embedder that need not be the store's."""

    def check(self, manifest: Mapping[str, Any]) -> None:
        pass


async def reindex(db: Database, progress: Callable[[int, int], object] | None = None) -> int:
    """Returns how many records there are. The store is locked only to read a page, and for the switch."""
    await db.vectors([situation_of_text("dimension")])
    store, identity = db.store, {"format": FORMAT, **db.embedding.described()}
    vectors: dict[Table, dict[str, NDArray[np.float16]]] = {table: {} for table in SEARCHED}

    def finish(_: Transaction) -> tuple[dict[Table, list[str]], int]:
        stored = {table: store.ids(table, {}) for table in SEARCHED}
        missing = {table: [id for id in ids if id not in vectors[table]] for table, ids in stored.items()}
        if not any(missing.values()):
            store.reindex(vectors, {**store.manifest(), **identity})
        return missing, sum(map(len, stored.values()))

    def situations(table: Table, ids: Sequence[str], _: Transaction) -> dict[str, Situation]:
        kind: Any = KINDS[table.removesuffix("s")]
        return {row.id: from_row(kind, row).situation for row in store.get(table, ids)}

    while True:  # Each round embeds what was added during the one before.
        missing, total = await db.write(finish, alone=True)
        if not any(missing.values()):
            return total
        for table, ids in missing.items():
            for page in batches(ids, PAGE):
                stored = await db.read(functools.partial(situations, table, page))
                for id, vector in zip(stored, await db.vectors([*stored.values()]), strict=True):
                    vectors[table][id] = vector.astype(np.float16)
                if progress:
                    progress(min(total, sum(map(len, vectors.values()))), total)
