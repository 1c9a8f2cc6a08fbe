"""Typed access to a view of the store. Changes wait in memory until they are committed together."""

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
"""Stands for the name of the store's index, which a new store gets only with its first vectors."""


@dataclass(frozen=True)
class Put:
    record: Stored
    vectors: Mapping[str, Vector | None] = field(default_factory=dict)
    """By the name of an index. None removes a vector."""
    needs: Sequence[str] = ()
    is_forced: bool = False


class Transaction:
    """Every read but `search` sees the changes made so far, also by earlier work in the same commit."""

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
        """The time, but later than every write that has been read: a clock can step back, or lag."""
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
        """The records that exist, by id, in the order asked for. A damaged one is named and left out."""
        found = {name: record for name in self.held(ids) if isinstance(record := self._current(name), kind)}
        return self._with_runs(found) if kind is StoredStep else found

    def held(self, ids: Iterable[str]) -> dict[str, Held]:
        """These records as they were first read. Other threads bring the view up to date meanwhile."""
        wanted = list(ids)
        if unread := [name for name in wanted if name not in self._read]:
            self._read |= self.view.held(unread)
        return {name: self._read[name] for name in wanted}

    def one(self, kind: type[S], record_id: str) -> S | None:
        return self.get(kind, [record_id]).get(record_id)

    def ids(self, kind: type[Stored], where: Where) -> list[str]:
        """The ids of matching records, oldest first."""
        names = self._candidates(kind, where)
        doubtful = set(names)
        if len(names) > _MOST_CHECKED and where.keys() <= {"scope", "owner"}:
            swept = {record_of(row) for sweep in self.all(StoredSweep, {}) for row in sweep.rows}
            doubtful &= {*swept, *self._changes()}
        fitting = {record.id for record in self._matching(kind, where, sorted(doubtful))}
        return [name for name in names if name in fitting or name not in doubtful]

    def all(self, kind: type[S], where: Where) -> Iterator[S]:
        """Every matching record, oldest first, a page in memory at a time."""
        return self._matching(kind, where, self._candidates(kind, where))

    def latest(self, kind: type[S], where: Where, count: int) -> list[S]:
        """The newest `count` of the matching records, oldest first. Older ones are not read."""
        return self._first(kind, where, self._candidates(kind, where)[::-1], count)[::-1]

    def some(self, kind: type[S], where: Where, count: int) -> list[S]:
        """Any `count` of the matching records. It costs the same however many there are."""
        rows = self.view.store.ids([kind.label], where, PAGE)
        found = self._first(kind, where, [*dict.fromkeys((*oldest_first(rows), *self._changes()))], count)
        return self.latest(kind, where, count) if len(found) < count and len(rows) == PAGE else found

    def search(
        self, kind: type[S], vector: Vector, scopes: Sequence[str], limit: int
    ) -> list[tuple[S, float]]:
        """The nearest records of these scopes with their inner products, best first."""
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
        """Store all of a record's facts again in place of its rows, even if it is unchanged."""
        self.put(record)
        self.changed[record.id] = replace(cast(Put, self.changed[record.id]), is_forced=True)

    def delete(self, kind: type[Stored], ids: Iterable[str]) -> None:
        if (ids := list(ids)) and issubclass(kind, Credited):
            self._delete_sent(ids)
        self.changed.update(dict.fromkeys(ids))

    def remove(self, keys: Iterable[str] = ()) -> None:
        """Make this a removal: what it deletes or replaces leaves the files, whatever is interrupted.

        Every row under one of the `keys` is void from then on, unless its writer knew of this removal.
        """
        self.is_removal = True
        self.removed_keys += keys

    def removed_since(self, keys: Iterable[str], time: float) -> bool:
        """Whether a removal under one of these keys came after a time by the store's clock."""
        soon = self.view.store.clock() + 5  # A mark from a clock that is far ahead says nothing.
        return any(time < stamp / 1e6 < soon for stamp in self.view.marks(keys).values())

    def nested(self) -> "Transaction":
        """A transaction whose changes reach this one only through `keep`."""
        return Transaction(self.view, self)

    def at_start(self) -> "Transaction":
        """The store without this transaction's own changes."""
        return self._parent or Transaction(self.view)

    def keep(self, part: "Transaction") -> None:
        self.changed.update(part.changed)
        self.removed_keys += part.removed_keys
        self.unshared |= part.unshared
        self.is_removal |= part.is_removal

    def _delete_sent(self, ids: Sequence[str]) -> None:
        """Advice that was sent holds the text of its record, so it goes when that goes or loses text."""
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
        """Each step with what its episodes say of it. The result is kept while they stay the same."""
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
