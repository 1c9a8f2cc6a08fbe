"""Embeds the records of a transaction whose texts are known only after the transaction has run."""

from taskmem._core.model.messages import Situation
from taskmem._core.model.protocols import Vector
from taskmem._core.storage.database import Database, T, Work
from taskmem._core.storage.schema import Stored, StoredNote, StoredRule, StoredStep
from taskmem._core.storage.transaction import Transaction

Searched = StoredStep | StoredNote | StoredRule


class _NeedsVectors(Exception):
    """Raised to abort a transaction whose records lack vectors. Its arguments are what must be embedded."""


def with_new_text(tx: Transaction) -> list[Searched]:
    """Return the steps, notes and rules that this write has added or reworded, and so need a vector."""
    changed = [put.record for put in tx.changed.values() if put and isinstance(put.record, Searched)]
    before = tx.at_start().get(Stored, [record.id for record in changed])
    return [each for each in changed if getattr(before.get(each.id), "situation", None) != each.situation]


async def write_embedded(db: Database, work: Work[T]) -> T:
    """Run `work` as a write transaction, and embed the records that it adds or rewords.

    If there are any, the first attempt is discarded, and `work` runs again once they are embedded.
    """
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
