"""Embeds a store's steps, notes and rules again, while others go on using it."""

import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.database import Database
from taskmem._core.storage.embedding import Embedding
from taskmem._core.storage.schema import FORMAT, SEARCHED, situation_of_text
from taskmem._core.storage.transaction import PAGE, Transaction, index_waiting


class Converting(Embedding):
    """The embedder used to reindex a store. It skips the usual check that it matches the store's embedder."""

    def check(self, manifest: Mapping[str, Any]) -> None:
        pass

    def local(self, manifest: Mapping[str, Any]) -> None:
        """Return no embedder for a format migration to use, since the reindex replaces all vectors anyway."""


async def reindex(db: Database, progress: Callable[[int, int], object] | None = None) -> int:
    """Embed every step, note and rule again, and return how many there are.

    The old vectors serve searches until the new ones are ready, and are then dropped.
    """
    await db.vectors([situation_of_text("dimension")])
    index, identity = secrets.token_hex(4), db.embedding.described()

    def begin(tx: Transaction) -> None:
        for abandoned in filter(None, map(tx.manifest.get, ("next_index", "last_index"))):
            tx.view.store.index(abandoned).drop()
        tx.set_manifest(next_index=index)

    def switch(tx: Transaction) -> str | None:
        if tx.manifest.get("next_index") != index:
            raise StoreError("Another reindex has begun on this store, and has taken over.")
        index_waiting(tx.view)
        old: str | None = tx.manifest.get("index")
        tx.set_manifest(**identity, format=FORMAT, index=index, next_index=None, last_index=old)
        return old

    await db.write(begin)
    await _embed_lacking(db, index, progress)
    if old := await db.write(switch):
        await db.write(lambda tx: tx.view.store.index(old).drop())
    # Records that were added during the first pass have only an old vector.
    return await _embed_lacking(db, index, None)


async def _embed_lacking(db: Database, index: str, progress: Callable[[int, int], object] | None) -> int:
    listed = await db.read(lambda tx: [name for kind in SEARCHED for name in tx.ids(kind, {})])
    done = 0
    for page in batches(listed, PAGE // 2):
        lacking = await db.read(functools.partial(_lacking, page, index))
        vectors = await db.vectors([record.situation for record in lacking])
        new = {record.id: (record, vector) for record, vector in zip(lacking, vectors, strict=True)}
        await db.write(functools.partial(_store, page, index, new))
        if progress:
            progress(done := done + len(page), len(listed))
    return len(listed)


def _lacking(page: Sequence[str], index: str, tx: Transaction) -> list[Any]:
    held = tx.view.held(page).values()
    return [each.record for each in held if each.record and index not in each.vectors]


def _store(page: Sequence[str], index: str, new: Mapping[str, tuple[Any, Vector]], tx: Transaction) -> None:
    """Store the `new` vectors of the records with the ids in `page`, unless their text has changed since.

    If the store already searches the new `index`, also drop these records' old vectors.
    """
    is_switched = tx.manifest.get("index") == index
    for name, held in tx.view.held(page).items():
        record: Any = held.record
        if record and name in new and record.situation == new[name][0].situation:
            tx.put_vector(record, index, new[name][1])
        if record and is_switched and held.vectors.keys() - {index}:
            tx.rewrite(record)
