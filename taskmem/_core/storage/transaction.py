"""Typed access to a view of the store. Changes wait in memory until they are committed together."""

import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector, Where
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.changes import Change, Key, change_to
from taskmem._core.storage.rounds import View, matches
from taskmem._core.storage.schema import Credited, S, Stored, StoredState

PAGE = 250
MOST_DIMENSIONS = 30_000


class Transaction:
    """Every read but `search` sees the changes made so far, also by earlier work in the same commit."""

    def __init__(self, view: View, parent: "Transaction | None" = None) -> None:
        self.view = view
        self._parent = parent
        self._read: dict[tuple[type[Stored], str], Stored | None] = parent._read if parent else {}
        self._changed: dict[Key, Stored | type[Stored]] = {}
        """A record, or the kind of one that is deleted."""
        self._vectors: dict[Key, Vector] = {}
        self._time = view.time

    def now(self) -> float:
        """The time, but later than every write so far: a clock can step back, or lag another machine's."""
        if self._parent:
            return self._parent.now()
        self._time = max(time.time(), self._time + 1e-6)
        return self._time

    def get(self, kind: type[S], ids: Iterable[str]) -> dict[str, S]:
        """The records that exist, by id, in the order asked for."""
        wanted = list(ids)
        self._load(kind, wanted)
        return {id: record for id in wanted if isinstance(record := self._current(kind, id), kind)}

    def one(self, kind: type[S], record_id: str) -> S | None:
        return self.get(kind, [record_id]).get(record_id)

    def ids(self, kind: type[Stored], where: Where, limit: int | None = None) -> list[str]:
        """The ids of matching records, oldest first, or of any `limit` of them."""
        changed = {**self._parent._changed, **self._changed} if self._parent else self._changed
        fits = {
            key[1]: isinstance(record, kind) and matches(record, where)
            for key, record in changed.items()
            if key[0] == kind.table
        }
        stored = self.view.ids(kind, where, limit and limit + len(fits))
        return [name for name in dict.fromkeys((*stored, *fits)) if fits.get(name, True)][:limit]

    def all(self, kind: type[S], where: Where) -> Iterator[S]:
        """Every matching record as changed so far, a page in memory at a time."""
        for page in batches(self.ids(kind, where), PAGE):
            stored = self.view.get(kind, page)
            for id in page:
                if isinstance(record := self._change((kind.table, id)) or stored.get(id), kind):
                    yield record

    def search(
        self, kind: type[S], vector: Vector, scopes: Sequence[str], limit: int
    ) -> list[tuple[S, float]]:
        return self.view.search(kind, vector, scopes, limit)

    def put(self, record: Stored, vector: Vector | None = None) -> None:
        """Add or replace a record. A new step, note or rule needs its vector."""
        if vector is not None:
            # What the journal takes, the tables must take later.
            if not (0 < vector.size <= MOST_DIMENSIONS and np.isfinite(vector).all()):
                raise StoreError(
                    f"A vector must have 1 to {MOST_DIMENSIONS:,} finite numbers. Use another embedder."
                )
            self._vectors[record.table, record.id] = vector
        if isinstance(record, Credited) and record.scrubbed:
            before = self.one(type(record), record.id)
            if before and record.scrubbed > before.scrubbed:
                self._delete_sent([record.id])
        current = self._current(type(record), record.id)
        if vector is not None or not (record is current or record == current):
            self.rewrite(record)

    def rewrite(self, record: Stored) -> None:
        """Store a record even if it is unchanged, so that its row gets the tags of the present format."""
        self._changed[record.table, record.id] = record

    def delete(self, kind: type[Stored], ids: Iterable[str]) -> None:
        if (ids := list(ids)) and issubclass(kind, Credited):
            self._delete_sent(ids)
        self._changed.update({(kind.table, record_id): kind for record_id in ids})

    def nested(self) -> "Transaction":
        """A transaction whose changes reach this one only through `keep`."""
        return Transaction(self.view, self)

    def keep(self, part: "Transaction") -> None:
        self._changed.update(part._changed)
        self._vectors.update(part._vectors)

    @property
    def dimensions(self) -> set[int]:
        """The sizes of the vectors that were put."""
        return {vector.size for vector in self._vectors.values()}

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def changes(self) -> list[Change]:
        credited = [record for record in self._changed.values() if isinstance(record, Credited)]
        for kind in {type(record) for record in credited}:
            self._load(kind, [record.id for record in credited if type(record) is kind])
        changes = []
        for key, record in self._changed.items():
            if isinstance(record, type):
                changes.append(Change(record.label, key[1], "delete", claims=[key[1]]))
                continue
            before, vector = self._read.get((type(record), record.id)), self._vectors.get(key)
            if isinstance(record, Credited) and before is None and vector is None:
                raise StoreError(f"The new {record.label} {record.id} has no vector.")
            changes.append(change_to(record, before, vector))
        return changes

    def _delete_sent(self, ids: Sequence[str]) -> None:
        """Advice that was sent holds the text of its record, so it goes when that goes or loses text."""
        for page in batches(ids, PAGE):
            self.delete(StoredState, self.view.ids(StoredState, {"about": page}))

    def _load(self, kind: type[Stored], ids: Iterable[str]) -> None:
        if unread := [id for id in dict.fromkeys(ids) if (kind, id) not in self._read]:
            found = self.view.get(kind, unread)
            self._read.update({(kind, id): found.get(id) for id in unread})

    def _change(self, key: Key) -> Stored | type[Stored] | None:
        return self._changed.get(key) or (self._parent._change(key) if self._parent else None)

    def _current(self, kind: type[Stored], id: str) -> Stored | type[Stored] | None:
        return self._change((kind.table, id)) or self._read.get((kind, id))
