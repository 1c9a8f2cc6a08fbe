"""Reads and changes whole records. The changes wait in memory until `commit` stores them together."""

import time
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import is_
from typing import Any, cast

import numpy as np

from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector, Where
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.nearest import nearest
from taskmem._core.storage.packing import oldest_first
from taskmem._core.storage.rows import USES, record_of
from taskmem._core.storage.schema import (
    MANIFEST,
    Credited,
    S,
    Stored,
    StoredEpisode,
    StoredManifest,
    StoredState,
    StoredStep,
    StoredSweep,
    tags_of,
)
from taskmem._core.storage.view import Held, View

PAGE = 250
MOST_DIMENSIONS = 4096
# A listing by scope or owner of more records than this goes by the rows' ids, without reading the records.
_MOST_CHECKED = 2000
_WATCHED = frozenset({"rejected_in", "first_in", "stale_in", "failed_in"})
OWN_INDEX = ""
"""A placeholder for the name of the store's vector index, which is not known until the first vector is
stored.
"""


@dataclass(frozen=True)
class Put:
    """A record that a transaction will store. It is void if a key in `needs` is removed before it arrives."""

    record: Stored
    vectors: Mapping[str, Vector | None] = field(default_factory=dict)
    """The record's new vectors, by the name of their index. None removes the vector."""
    needs: Sequence[str] = ()
    is_forced: bool = False


class Transaction:
    """One piece of work on the store. Every read except `search` sees the changes made so far."""

    def __init__(self, view: View, parent: "Transaction | None" = None) -> None:
        self.view, self._parent = view, parent
        self._read: dict[str, Held] = parent._read if parent else {}
        self.marks_seen: int = parent.marks_seen if parent else view.marks_seen
        self.changed: dict[str, Put | None] = {}
        """By a record's id, what it becomes, or None if it is deleted."""
        self.removed_keys: list[str] = []
        self.unshared: set[str] = set()
        """Deleted steps that go only because their last episode went. Another may take them meanwhile."""
        self.is_removal = False

    def now(self) -> float:
        """Return the present time, made later than every write that was read, since a clock can lag or step
        back.
        """
        self.view.time = now = max(time.time(), self.view.time + 1e-6)
        return now

    @property
    def manifest(self) -> Mapping[str, Any]:
        """What the store records about itself, such as its format and its embedder."""
        record = self.one(StoredManifest, MANIFEST)
        return record.values if record else {}

    def set_manifest(self, **values: Any) -> None:
        """Change these values of the manifest. None removes one."""
        merged = {name: value for name, value in {**self.manifest, **values}.items() if value is not None}
        if merged != self.manifest:
            self.put(StoredManifest(id=MANIFEST, values=merged))

    def get(self, kind: type[S], ids: Iterable[str]) -> dict[str, S]:
        """Return those of these records that exist, by id, in the order given.

        A damaged one is warned of and skipped.
        """
        found = {name: record for name in self.held(ids) if isinstance(record := self._current(name), kind)}
        return self._with_runs(found) if kind is StoredStep else found

    def held(self, ids: Iterable[str]) -> dict[str, Held]:
        """Return these records with their rows, as they were when this transaction first read them."""
        wanted = list(ids)
        if unread := [name for name in wanted if name not in self._read]:
            self._read |= self.view.held(unread)
        return {name: self._read[name] for name in wanted}

    def one(self, kind: type[S], record_id: str) -> S | None:
        return self.get(kind, [record_id]).get(record_id)

    def ids(self, kind: type[Stored], where: Where) -> list[str]:
        """Return the ids of the records of this kind whose tags match `where`, oldest first."""
        names = self._candidates(kind, where)
        doubtful = set(names)
        if len(names) > _MOST_CHECKED and where.keys() <= {"scope", "owner"}:
            swept = {record_of(row) for sweep in self.all(StoredSweep, {}) for row in sweep.rows}
            doubtful &= {*swept, *self._changes()}
        fitting = {record.id for record in self._matching(kind, where, sorted(doubtful))}
        return [name for name in names if name in fitting or name not in doubtful]

    def all(self, kind: type[S], where: Where) -> Iterator[S]:
        """Yield every record of this kind whose tags match `where`, oldest first.

        They are read a page at a time.
        """
        return self._matching(kind, where, self._candidates(kind, where))

    def latest(self, kind: type[S], where: Where, count: int) -> list[S]:
        """Return the newest `count` records that match `where`, oldest first. Older ones are not read."""
        return self._first(kind, where, self._candidates(kind, where)[::-1], count)[::-1]

    def some(self, kind: type[S], where: Where, count: int) -> list[S]:
        """Return any `count` records that match `where`.

        The cost does not grow with the number that match.
        """
        rows = self.view.store.ids([kind.label], where, PAGE)
        found = self._first(kind, where, [*dict.fromkeys((*oldest_first(rows), *self._changes()))], count)
        return self.latest(kind, where, count) if len(found) < count and len(rows) == PAGE else found

    def search(
        self, kind: type[S], vector: Vector, scopes: Sequence[str], limit: int
    ) -> list[tuple[S, float]]:
        """Return the records of these scopes that are nearest to `vector`, best first, each with its inner
        product.
        """
        hits = nearest(self.view, kind, vector, scopes, limit)
        found = self.get(kind, hits)
        return [(found[name], nearness) for name, nearness in hits.items() if name in found]

    def put(self, record: Stored, vector: Vector | None = None, *, needs: Sequence[str] = ()) -> None:
        """Add or replace a record. A new step, note or rule needs its vector.

        The change is void if something under one of the keys in `needs` is removed before it arrives.
        """
        before = self.one(type(record), record.id)
        if (
            isinstance(record, Credited)
            and isinstance(before, Credited)
            and record.scrubbed > before.scrubbed
        ):
            self.is_removal = True
            self._delete_sent([record.id])
        earlier = self._changes().get(record.id) or Put(record)
        self.changed[record.id] = replace(earlier, record=record, needs=(*earlier.needs, *needs))
        if vector is not None:
            self.put_vector(record, OWN_INDEX, vector)
            if before and (upcoming := self.manifest.get("next_index")):  # That one is of the old text.
                self.put_vector(record, upcoming, None)

    def put_vector(self, record: Stored, index: str, vector: Vector | None) -> None:
        if vector is not None and not (0 < vector.size <= MOST_DIMENSIONS and np.isfinite(vector).all()):
            raise StoreError(
                f"A vector must have 1 to {MOST_DIMENSIONS:,} finite numbers. Use a smaller embedder."
            )
        earlier = self._changes().get(record.id) or Put(record)
        self.changed[record.id] = replace(earlier, vectors={**earlier.vectors, index: vector})

    def rewrite(self, record: Stored) -> None:
        """Replace all of a record's rows with new ones, even if the record has not changed."""
        self.put(record)
        self.changed[record.id] = replace(cast(Put, self.changed[record.id]), is_forced=True)

    def delete(self, kind: type[Stored], ids: Iterable[str]) -> None:
        if (ids := list(ids)) and issubclass(kind, Credited):
            self._delete_sent(ids)
        self.changed.update(dict.fromkeys(ids))

    def remove(self, keys: Iterable[str] = ()) -> None:
        """Mark this transaction as a removal, so that the text it deletes or replaces is also wiped from the
        files.

        Each of `keys` names a record, run, scope or user. All rows under it become void, also those of writes
        that began earlier and arrive later.
        """
        self.is_removal = True
        self.removed_keys += keys

    def removed_since(self, keys: Iterable[str], time: float) -> bool:
        """Whether anything under one of these keys was removed after `time`, by the store's clock."""
        soon = self.view.store.clock() + 5  # A mark from a clock that is far ahead says nothing.
        return any(time < stamp / 1e6 < soon for stamp in self.view.marks(keys).values())

    def nested(self) -> "Transaction":
        """Return a child transaction. Its changes are dropped unless it is passed to `keep`."""
        return Transaction(self.view, self)

    def at_start(self) -> "Transaction":
        """Return a transaction that shows the store without this one's changes."""
        return self._parent or Transaction(self.view)

    def keep(self, part: "Transaction") -> None:
        self.changed.update(part.changed)
        self.removed_keys += part.removed_keys
        self.unshared |= part.unshared
        self.is_removal |= part.is_removal

    def _delete_sent(self, ids: Sequence[str]) -> None:
        """Delete the saved copies of advice that quote these steps, rules or notes."""
        for page in batches(ids, PAGE):
            self.delete(StoredState, self.ids(StoredState, {"about": page}))

    def _changes(self) -> Mapping[str, Put | None]:
        if self._parent is None or not (inherited := self._parent._changes()):
            return self.changed
        return ChainMap(self.changed, cast(dict[str, Put | None], inherited))

    def _current(self, name: str) -> Stored | None:
        if name in self.changed:
            return put.record if (put := self.changed[name]) else None
        return self._parent._current(name) if self._parent else self._read[name].record

    def _candidates(self, kind: type[Stored], where: Where) -> list[str]:
        if len(where) == 1 and (tag := next(iter(where))) in _WATCHED:
            stored = self.view.watched(kind, tag, where[tag])
        else:
            stored = self.view.candidates(kind, where)
        own = (name for name, put in self._changes().items() if put and isinstance(put.record, kind))
        return [*dict.fromkeys((*stored, *own))]

    def _matching(self, kind: type[S], where: Where, names: Sequence[str]) -> Iterator[S]:
        for page in batches(names, PAGE):
            was_read = self._read.keys() & page
            yield from (each for each in self.get(kind, page).values() if _has_tags(each, where))
            for name in set(page) - was_read - self.changed.keys() if len(names) > PAGE else ():
                self._read.pop(name, None)

    def _first(self, kind: type[S], where: Where, names: Sequence[str], count: int) -> list[S]:
        found: list[S] = []
        for page in batches(names, max(count, 1)):
            if len(found := [*found, *self._matching(kind, where, page)]) >= count:
                break
        return found[:count]

    def _with_runs(self, steps: Mapping[str, Any]) -> dict[str, Any]:
        """Fill in each step's outcomes and tags from the runs that took it.

        The result is cached until they change.
        """
        episodes = self.get(StoredEpisode, {row for step in steps.values() for row in step.episode_rows})
        found = {}
        for name, step in steps.items():
            own = [episodes[row] for row in step.episode_rows if row in episodes]
            kept = self.view.joined_steps.get(name)
            if not (kept and kept[0] is step and len(own) == len(kept[1]) and all(map(is_, own, kept[1]))):
                kept = self.view.joined_steps.put(name, (step, own, step.in_runs(own)))
            found[name] = kept[2]
        return found


def _has_tags(record: Stored, where: Where) -> bool:
    tags = tags_of(record) if where else {}
    return all(
        not set(tags.get(name, ())).isdisjoint(values) if name == USES else tags.get(name) in values
        for name, values in where.items()
    )
