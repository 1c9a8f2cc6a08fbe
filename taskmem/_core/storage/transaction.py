"""Finds records by id, tag or vector, and changes them. Changes wait in memory until `commit`.

Vectors are stored with their records, and copied to Chroma's index in batches. A search compares the query
directly with the vectors that are not indexed yet, and with all those of a user or project that has few.
"""

import time
import zlib
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import is_
from typing import Any, cast

import numpy as np

from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector, Where
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.rows import USES, Row, record_of
from taskmem._core.storage.schema import (
    MANIFEST,
    SEARCHED,
    S,
    Stored,
    StoredEpisode,
    StoredItem,
    StoredManifest,
    StoredState,
    StoredStep,
    StoredSweep,
    tags_of,
)
from taskmem._core.storage.view import EXACT_RECORDS, UNINDEXED, Loaded, ScopeVectors, View, oldest_first

READ_AT_ONCE = 1000
"""The most vectors that one search loads into memory.

Until a scope is fully loaded, the index is used too.
"""
_INDEXED_TOGETHER = 32
# The index's vectors are nudged, so it is asked for a few more than are wanted.
_SPARE = 8


def nearest(
    view: View, kind: type[Stored], vector: Vector, keys: Sequence[str], limit: int
) -> dict[str, float]:
    """Return the ids and inner products of the `limit` records nearest to `vector`, best first.

    `keys` name the scopes (users or projects) to search.
    """
    if limit < 1 or not (index := view.manifest.get("index")):
        return {}
    vector = np.ascontiguousarray(vector, np.float32)
    scopes = {key: view.scopes.get(index, kind.kind_name, key) for key in keys}
    _list_records(view, kind, {key: s for key, s in scopes.items() if not s.listed and s.searches < 2})
    for key, scope in scopes.items():
        with scope.lock:
            scope.searches += 1
            _read(view, index, key, scope, [scope.unread.pop() for _ in scope.unread[:READ_AT_ONCE]])
    found = _exact(view, scopes, vector, limit)
    if large := [key for key, scope in scopes.items() if scope.unread or not scope.listed]:
        found |= _approximate(view, index, kind, large, vector, limit)
    return dict(sorted(found.items(), key=lambda hit: (-hit[1], hit[0]))[:limit])


def index_id(record: Stored, version: str) -> str:
    return f"{record.kind_name} {record.scope.key}/{record.id}/{version}"


def index_entries(held: Iterable[Loaded]) -> dict[str, dict[str, Vector]]:
    """Return the ids and vectors that each index should hold for these records, by the index's name."""
    entries: dict[str, dict[str, Vector]] = defaultdict(dict)
    for each in held:
        for index, (version, halves) in each.vectors.items():
            if each.record:
                entries[index][index_id(each.record, version)] = unpacked(halves)
    return entries


def is_indexing_due(rows: Sequence[Row]) -> bool:
    """Whether to copy all not yet indexed vectors into Chroma's index after writing these rows.

    True for about one new vector in 32, chosen by hash, so that processes need no shared counter.
    """
    new = [row.id for row in rows if UNINDEXED in row.tags]
    return len(new) >= _INDEXED_TOGETHER or any(zlib.crc32(n.encode()) % _INDEXED_TOGETHER == 0 for n in new)


def index_waiting(view: View) -> None:
    """Add the stored vectors that Chroma's index lacks to the index. Safe to repeat or run concurrently."""
    view.take(rows := view.store.find([kind.kind_name for kind in SEARCHED], {UNINDEXED: ["waiting"]}))
    held, manifest = view.held({record_of(row.id) for row in rows}), view.manifest
    for index, vectors in index_entries(held.values()).items():
        if index in (manifest.get("index"), manifest.get("next_index")):
            view.store.index(index).put(vectors)
    counted = {name for each in held.values() for ids in each.live for name in ids}
    view.store.retag([row for row in rows if row.id in counted], UNINDEXED, None)


def unpacked(halves: bytes) -> Vector:
    return np.frombuffer(halves, "<f2").astype(np.float32)


def _list_records(view: View, kind: type[Stored], scopes: Mapping[str, ScopeVectors]) -> None:
    """List, for each user or project in `scopes`, the records whose vectors are to be searched in memory.

    That is all its records if they are few, or else only those missing from Chroma's index. "Few" is a lower
    number on the first search, since the process may never search again.
    """
    if not scopes:
        return
    store, where, few = view.store, {"scope": [*scopes]}, min(view.store.page, READ_AT_ONCE)
    is_first = any(scope.searches == 0 for scope in scopes.values())
    rows = store.ids([kind.kind_name], where, few)
    is_listed = len(rows) < few
    if not (is_listed or is_first):
        if len(scopes) > 1:
            for key, scope in scopes.items():
                _list_records(view, kind, {key: scope})
            return
        # A record has two rows or so.
        is_listed = not store.exceeds(kind.kind_name, where, 2 * EXACT_RECORDS)
        rows = store.ids([kind.kind_name], where) if is_listed else []
    elif not is_listed:
        rows = store.ids([kind.kind_name], {UNINDEXED: ["waiting", "missed"]})
        if len(rows) > READ_AT_ONCE:  # All of these must be read now, so only the scopes' own are taken.
            rows = store.ids([kind.kind_name], {UNINDEXED: ["waiting", "missed"], **where})
    for key, scope in scopes.items():
        with scope.lock:
            if is_listed:
                scope.unread, scope.listed = [*oldest_first(rows), *scope.unread], True
            else:
                _read(view, view.manifest["index"], key, scope, oldest_first(rows))


def _read(view: View, index: str, key: str, scope: ScopeVectors, names: Sequence[str]) -> None:
    """Load the named records' vectors into the in-memory set `scope`, and drop those of deleted records."""
    try:
        found = view.held(names) if names else {}
    except BaseException:
        scope.unread += names
        raise
    for name, held in found.items():
        if held.record and held.record.scope.key == key and index in held.vectors:
            scope.put(name, held.vectors[index][1])
        else:
            scope.remove([name])


def _exact(view: View, scopes: Mapping[str, ScopeVectors], vector: Vector, limit: int) -> dict[str, float]:
    """Search the vectors that are held in memory, and return the best record ids with their inner products.

    If a hit's record has been deleted, its vector is dropped and the search repeated.
    """
    while True:
        hits = []
        for key, scope in scopes.items():
            with scope.lock:
                hits += [(score, name, key) for score, name in scope.nearest(vector, limit)]
        best = sorted(hits)[:limit]
        held = view.held(name for _, name, _ in best)
        gone = [(n, key) for _, n, key in best if not ((r := held[n].record) and r.scope.key == key)]
        if not gone:
            return {name: round(-score, 6) for score, name, _ in best}
        for name, key in gone:
            with scopes[key].lock:
                scopes[key].remove([name])


def _approximate(
    view: View, index: str, kind: type[Stored], keys: Sequence[str], vector: Vector, limit: int
) -> dict[str, float]:
    """Search Chroma's index within the users or projects `keys`, and return record ids with inner products.

    An unfiltered search is tried first, since one with a filter is much slower.
    """
    groups, wanted = [f"{kind.kind_name} {key}" for key in keys], limit + _SPARE
    searched = view.store.index(index)
    for count in (2 * wanted, 16 * wanted):
        near = searched.nearest(vector, count)
        own = [name for name in near if record_of(name) in groups]
        if len(own) >= limit or len(near) < count:
            break
    if len(own) < limit and len(near) >= min(count, view.store.page):
        own = searched.nearest(vector, wanted, groups)
    held = view.held(name.split("/")[1] for name in own[:wanted])
    found = {
        name: each.vectors[index][1] for name, each in held.items() if each.record and index in each.vectors
    }
    # Judged from the stored copies, so that the result does not depend on how the candidates were found.
    matrix = unpacked(b"".join(found.values())).reshape(len(found), len(vector))
    scores = np.einsum("ij,j->i", matrix, vector).tolist()
    return {name: round(score, 6) for name, score in zip(found, scores, strict=True)}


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
    """A record that a transaction will store, with its new vectors.

    The write has no effect if anything named in `needs`, such as the record's run, is removed meanwhile.
    """

    record: Stored
    vectors: Mapping[str, Vector | None] = field(default_factory=dict)
    """The record's new vectors, by the name of their index. None removes the vector."""
    needs: Sequence[str] = ()
    is_forced: bool = False


class Transaction:
    """A set of reads and changes on the store. Every read except `search` sees the changes made so far."""

    def __init__(self, view: View, parent: "Transaction | None" = None) -> None:
        self.view, self._parent = view, parent
        self._read: dict[str, Loaded] = parent._read if parent else {}
        self.marks_seen: int = parent.marks_seen if parent else view.marks_seen
        self.changed: dict[str, Put | None] = {}
        """By a record's id, what it becomes, or None if it is deleted."""
        self.removed_keys: list[str] = []
        self.unshared: set[str] = set()
        """Deleted steps that go only because their last episode went. Another may take them meanwhile."""
        self.is_removal = False

    def now(self) -> float:
        """Return the present time, moved past every write that was read, since clocks can run behind."""
        self.view.time = now = max(time.time(), self.view.time + 1e-6)
        return now

    @property
    def manifest(self) -> Mapping[str, Any]:
        """What the store records about itself, such as its format and its embedder."""
        record = self.one(StoredManifest, MANIFEST)
        return record.values if record else {}

    def set_manifest(self, **values: Any) -> None:
        """Set entries of the store's own metadata, such as `format=3`. None removes an entry."""
        merged = {name: value for name, value in {**self.manifest, **values}.items() if value is not None}
        if merged != self.manifest:
            self.put(StoredManifest(id=MANIFEST, values=merged))

    def get(self, kind: type[S], ids: Iterable[str]) -> dict[str, S]:
        """Return the records of this kind with these ids, by id, in the order given.

        Missing records are left out. So are damaged ones, with a warning.
        """
        found = {name: record for name in self.held(ids) if isinstance(record := self._current(name), kind)}
        return self._with_runs(found) if kind is StoredStep else found

    def held(self, ids: Iterable[str]) -> dict[str, Loaded]:
        """Return the records with these ids and their database rows, without this transaction's changes."""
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
        """Yield all records of this kind whose tags match `where`, oldest first, reading in batches."""
        return self._matching(kind, where, self._candidates(kind, where))

    def latest(self, kind: type[S], where: Where, count: int) -> list[S]:
        """Return the newest `count` records that match `where`, oldest first. Older ones are not read."""
        return self._first(kind, where, self._candidates(kind, where)[::-1], count)[::-1]

    def some(self, kind: type[S], where: Where, count: int) -> list[S]:
        """Return any `count` records whose tags match `where`, at the same cost however many match."""
        rows = self.view.store.ids([kind.kind_name], where, PAGE)
        found = self._first(kind, where, [*dict.fromkeys((*oldest_first(rows), *self._changes()))], count)
        return self.latest(kind, where, count) if len(found) < count and len(rows) == PAGE else found

    def search(
        self, kind: type[S], vector: Vector, scopes: Sequence[str], limit: int
    ) -> list[tuple[S, float]]:
        """Return the `limit` records nearest to `vector`, best first, each with its inner product.

        `scopes` are the keys of the users or projects to search.
        """
        hits = nearest(self.view, kind, vector, scopes, limit)
        found = self.get(kind, hits)
        return [(found[name], nearness) for name, nearness in hits.items() if name in found]

    def put(self, record: Stored, vector: Vector | None = None, *, needs: Sequence[str] = ()) -> None:
        """Add or replace a record. A new step, note or rule needs its vector.

        `needs` names what the change depends on, such as a run's record id. If one of those is removed
        meanwhile, the change has no effect.
        """
        before = self.one(type(record), record.id)
        if (
            isinstance(record, StoredItem)
            and isinstance(before, StoredItem)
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
        """Save a record afresh in place of all its stored database rows, even if it has not changed."""
        self.put(record)
        self.changed[record.id] = replace(cast(Put, self.changed[record.id]), is_forced=True)

    def delete(self, kind: type[Stored], ids: Iterable[str]) -> None:
        if (ids := list(ids)) and issubclass(kind, StoredItem):
            self._delete_sent(ids)
        self.changed.update(dict.fromkeys(ids))

    def remove(self, keys: Iterable[str] = ()) -> None:
        """Remove the records, runs, projects or users named by `keys`, with everything that belongs to them.

        Writes to them that are still under way are cancelled too. Any text that this transaction deletes or
        replaces is also wiped from the disk.
        """
        self.is_removal = True
        self.removed_keys += keys

    def removed_since(self, keys: Iterable[str], time: float) -> bool:
        """Whether any record, run, project or user in `keys` was removed after `time` (the store's clock)."""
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
        """Fill in each step's outcomes and tags from the runs that took the step, using a cache."""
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
