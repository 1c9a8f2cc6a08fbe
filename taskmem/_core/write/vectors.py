"""Gives vectors to the records of a write, whose texts are known only once the write has run."""

from taskmem._core.model.messages import Situation
from taskmem._core.model.protocols import Vector
from taskmem._core.storage.database import Database, T, Work
from taskmem._core.storage.schema import Stored, StoredNote, StoredRule, StoredStep
from taskmem._core.storage.transaction import Transaction

Searched = StoredStep | StoredNote | StoredRule


class _NeedsVectors(Exception):
    """Discards a write's changes. Its arguments are the situations to embed."""


def with_new_text(tx: Transaction) -> list[Searched]:
    """Return the steps, notes and rules that this write has added or reworded, and so need a vector."""
    changed = [put.record for put in tx.changed.values() if put and isinstance(put.record, Searched)]
    before = tx.at_start().get(Stored, [record.id for record in changed])
    return [each for each in changed if getattr(before.get(each.id), "situation", None) != each.situation]


async def write_embedded(db: Database, work: Work[T]) -> T:
    """Like `db.write`, but `work` need not give vectors. It runs again once its new texts are embedded."""
    vectors: dict[Situation, Vector] = {}

    def attempt(tx: Transaction) -> T:
        result, records = work(tx), with_new_text(tx)
        if lacking := {record.situation: None for record in records if record.situation not in vectors}:
            raise _NeedsVectors(*lacking)
        for record in records:
            tx.put(record, vectors[record.situation])
        return result

    while True:
        try:
            return await db.write(attempt)
        except _NeedsVectors as needs:
            situations = needs.args
        vectors.update(zip(situations, await db.vectors(situations), strict=True))
