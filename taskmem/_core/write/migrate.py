"""Brings a format-1 store up to date. It calls no model, and each of its writes can be repeated."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from taskmem._core.model.situation import seen_before
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.database import Database
from taskmem._core.storage.journal import Journal
from taskmem._core.storage.public import public_episode
from taskmem._core.storage.rows import DamagedError, Store
from taskmem._core.storage.schema import (
    FORMAT,
    KINDS,
    Stored,
    StoredEpisode,
    StoredRule,
    StoredStep,
    from_row,
)
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._core.storage.vectors import TRAIL_DIMENSIONS
from taskmem._core.text.sketch import as_text
from taskmem._core.write.outcomes import with_outcome
from taskmem._core.write.ratings import rate_stored


def migrate(store: Store, journal: Journal) -> None:
    """The format changes first, so that an earlier release never meets a store that is half migrated."""
    manifest = {name: value for name, value in store.manifest().items() if name != "migrating"}
    store.set_manifest({**manifest, "format": FORMAT, "migrating": True})
    # Rules of format 1 are not searched for, so any vector serves them.
    vector = np.eye(1, manifest.get("dimension", 0) + TRAIL_DIMENSIONS, dtype=np.float32)[0]

    def move_rule(tx: Transaction, id: str) -> None:
        for row in store.get("ledger", [id]):
            tx.put(from_row(StoredRule, row), vector)

    def retag(kind: type[Stored]) -> Callable[[Transaction, str], None]:
        def work(tx: Transaction, id: str) -> None:
            for record in tx.get(kind, [id]).values():
                tx.rewrite(record)
                if isinstance(record, StoredEpisode):
                    complete(tx, record)

        return work

    _in_pages(journal, rules := store.ids("ledger", {"kind": ["rule"]}), move_rule)
    store.delete("ledger", rules)
    for kind in (kind for kind in KINDS.values() if kind is not StoredRule):
        where = {"kind": [kind.label]} if kind.table == "ledger" else {}
        _in_pages(journal, store.ids(kind.table, where), retag(kind))
    _in_pages(journal, [""], lambda tx, _: rate_stored(tx))
    store.set_manifest({**manifest, "format": FORMAT})


async def complete_all(db: Database) -> None:
    """The same for records that came from a format-1 export."""

    def work(ids: Sequence[str], tx: Transaction) -> None:
        for episode in tx.get(StoredEpisode, ids).values():
            complete(tx, episode)

    ids = await db.read(lambda tx: tx.ids(StoredEpisode, {}))
    for page in batches(ids, PAGE):
        await db.write(functools.partial(work, page))
    await db.write(rate_stored, alone=True)


def complete(tx: Transaction, episode: StoredEpisode) -> None:
    """Give the steps of a format-1 episode what follows from its history and its outcome."""
    messages, name = public_episode(tx, episode).messages, episode.episode_id
    places = (at for at, message in enumerate(messages) if message.role == "assistant")
    steps = tx.get(StoredStep, episode.steps).values()
    for step, at in zip(steps, places, strict=False):
        if not step.seen:
            tx.put(replace(step, seen=as_text(seen_before(messages, at))))
    if episode.outcomes and any(name in step.outcomes and name not in step.roles for step in steps):
        with_outcome(tx, episode, None, episode.outcomes[-1].at)


def _in_pages(journal: Journal, ids: Sequence[str], work: Callable[[Transaction, str], None]) -> None:
    """A damaged record is left for `taskmem check` to name, and must not keep the store from opening."""
    for page in batches(ids, PAGE):
        with journal.alone() as tx:
            for id in page:
                try:
                    work(part := tx.nested(), id)
                except DamagedError:
                    continue
                tx.keep(part)
