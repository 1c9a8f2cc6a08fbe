"""This process's cache of the store's records and vectors, and the code that keeps it up to date.

A record is built from its database rows, and cached until it gets another. One request to the store finds all
the rows that other processes have added.
"""

import base64
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cachetools import TLRUCache, TTLCache

from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector, Where
from taskmem._core.runtime.log import warn
from taskmem._core.runtime.memo import Memo
from taskmem._core.runtime.threads import Grouped
from taskmem._core.storage.facts import (
    MARK,
    VECTOR,
    Fact,
    Facts,
    Statement,
    derived,
    is_mark,
    joined,
    read_mark,
    statements,
)
from taskmem._core.storage.rows import ROWS_A_CALL, Row, Store, record_of
from taskmem._core.storage.schema import (
    ALL_KINDS,
    MANIFEST,
    Stored,
    StoredManifest,
    is_episode_row,
    verdicts_key,
)

EXACT_RECORDS = 8000
"""A scope with more records than this is searched through Chroma's index, and not in memory."""
_SCOPE_BYTES = 128 << 20
_SMALL_BYTES = 256 << 10
_IDLE_SECONDS = 120


class ScopeVectors:
    """The vectors of one user's or project's records, held in memory for exact search.

    If there are very many, it holds only those that are missing from Chroma's index.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.searches = 0
        self.listed = False
        """Whether every record of the scope is held or among `unread`."""
        self.unread: list[str] = []
        self._order: list[str] = []
        self._places: dict[str, int] = {}
        self._matrix: Vector = np.empty((0, 0), np.float32)

    def __len__(self) -> int:
        return len(self._order)

    @property
    def size(self) -> int:
        return 600 + 100 * (len(self) + len(self.unread)) + self._matrix.nbytes

    def put(self, id: str, halves: bytes) -> None:
        if (at := self._places.setdefault(id, len(self))) == len(self):
            self._order.append(id)
        if at == len(self._matrix):
            self._matrix = np.resize(self._matrix, (at + at // 4 + 8, len(halves) // 2))
        self._matrix[at] = np.frombuffer(halves, "<f2")

    def remove(self, ids: Iterable[str]) -> None:
        for id in ids:
            if (at := self._places.pop(id, None)) is not None and (last := self._order.pop()) != id:
                self._order[at], self._places[last], self._matrix[at] = last, at, self._matrix[len(self)]

    def nearest(self, vector: Vector, limit: int) -> list[tuple[float, str]]:
        """Return the `limit` records nearest to `vector`, best first, as `(-inner_product, id)` pairs."""
        if not self._order:
            return []
        if (dimensions := self._matrix.shape[1]) != len(vector):
            raise StoreError(f"The store's vectors have {dimensions} dimensions, not {len(vector)}.")
        # einsum stays on this thread and treats every row alike, so equal vectors score exactly the same.
        scores = -np.einsum("ij,j->i", self._matrix[: len(self)], vector)
        cut = np.partition(scores, limit - 1)[limit - 1] if len(scores) > limit else np.inf
        near = np.flatnonzero(scores <= cut).tolist()
        return sorted(zip(scores[near].tolist(), (self._order[at] for at in near), strict=True))[:limit]


class KeptScopes:
    """A size-limited cache of the vectors of the users and projects that were searched most recently.

    A small set of vectors is quick to load again, so it is dropped once idle. Otherwise those of past users
    would pile up.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._index = ""
        self._kept: TLRUCache[tuple[str, str], ScopeVectors] = TLRUCache(
            _SCOPE_BYTES,
            ttu=lambda _, scope, now: now + (_IDLE_SECONDS if scope.size < _SMALL_BYTES else math.inf),
            getsizeof=lambda scope: min(scope.size, _SCOPE_BYTES // 4),
        )

    def get(self, index: str, kind: str, key: str) -> ScopeVectors:
        with self._mutex:
            if index != self._index:
                self._index = index
                self._kept.clear()
            try:
                scope = self._kept[kind, key]
            except KeyError:
                scope = ScopeVectors()
            if len(scope) + len(scope.unread) > 2 * EXACT_RECORDS:
                scope = ScopeVectors()
            self._kept[kind, key] = scope  # Its idle time starts anew, and its size is counted again.
            return scope

    def note(self, kind: str, key: str, record_id: str) -> None:
        """Note that a record of the user or project `key` changed, so the next search reloads its vector."""
        with self._mutex:
            if (scope := self._kept.get((kind, key))) is not None:
                scope.unread.append(record_id)


UNINDEXED = "unindexed"
"""The tag of a row whose vector is not in the index: "waiting" if it is still to be added, "missed" if the
index lost it.
"""
BATCH = "batch-"
"""The prefix of the name of a write that takes several requests."""
_KEPT_BYTES = 192 << 20


@dataclass(frozen=True, slots=True)
class Loaded:
    """A record together with its stored rows. `record` is None if it is absent, removed or damaged."""

    record: Stored | None = None
    rows: Sequence[Row] = ()
    live: Sequence[Sequence[str]] = ()
    """The row ids of each statement that is in force."""
    dead: Sequence[str] = ()
    """The ids of the rows that have been removed, but not deleted yet."""
    is_damaged: bool = False
    vectors: Mapping[str, tuple[str, bytes]] = field(default_factory=dict)
    """By the name of an index, the version of the record's vector and its bytes as 16-bit floats."""

    def statements(self) -> list[Statement]:
        live = {name for ids in self.live for name in ids}
        return [*statements(row for row in self.rows if row.id in live)]

    def facts(self) -> dict[str, Fact]:
        return joined(each.facts or {} for each in self.statements())


ABSENT = Loaded()


@dataclass(slots=True)
class _Entry:
    """The cached database rows of one record.

    The entry is created before they are fetched, so that a row which is written meanwhile is not missed.
    """

    rows: dict[str, Row] = field(default_factory=dict)
    is_whole: bool = False
    held: Loaded | None = None
    marks_seen: int = 0

    @property
    def size(self) -> int:
        """An estimate of this cache entry's memory use in bytes, including the decompressed record."""
        return 300 + sum(1500 + 5 * len(row.data) for row in self.rows.values())


class View:
    """A cache of the store's records and their immutable database rows, shared by all threads."""

    def __init__(self, store: Store, time: float = 0.0) -> None:
        self.store = store
        self.time = time
        """The latest time in any fact that this process has read or written."""
        self.scopes = KeptScopes()
        self.with_dead_rows: set[str] = set()
        self.recent: set[str] = set()
        """The ids of the rows that were written lately, and have been taken."""
        self.joined_steps: Memo[str, Any] = Memo(40_000)
        self._mutex = threading.Lock()
        self._entries: Memo[str, _Entry] = Memo(_KEPT_BYTES)
        self._filters: Memo[tuple[str, str, str], _Entry] = Memo(20_000)
        self._marks: dict[str, int] = {}
        self._replaced_marks: list[tuple[str, int]] = []
        self._expected: set[str] = set()
        self._reported: set[str] = set()
        first = store.find([MARK, StoredManifest.kind_name], {}, store.page)
        self._has_all_marks = len(first) < store.page
        if self._has_all_marks:
            self._entries.put(MANIFEST, _Entry(is_whole=True))
            self.take(first)

    @property
    def manifest(self) -> Mapping[str, Any]:
        record = self.held([MANIFEST])[MANIFEST].record
        return record.values if isinstance(record, StoredManifest) else {}

    @property
    def marks_seen(self) -> int:
        """How many new removals this cache has learned of.

        When the number rises, cached records are rebuilt.
        """
        return len(self._replaced_marks)

    def take(self, rows: Iterable[Row]) -> None:
        """Add rows that were just written or fetched to the cache."""
        with self._mutex:
            for row in rows:
                if row.kind == MARK:
                    self._note_mark(*read_mark(row.id))
                    continue
                name = record_of(row.id)
                if (entry := self._entries.get(name)) and row.id not in entry.rows:
                    entry.rows[row.id], entry.held = row, None
                    self._keep(name, entry)
                for tag, value in row.tags.items():
                    if isinstance(value, str) and (found := self._filters.get((row.kind, tag, value))):
                        found.rows[row.id] = Row(row.id, row.kind)
                self.scopes.note(row.kind, str(row.tags.get("scope")), name)

    def refresh(self, row_ids: Sequence[str]) -> None:
        """Reload the records that other processes have changed, given the ids of their new database rows."""
        entries = {record_of(name): _Entry() for name in row_ids if not is_mark(name)}
        with self._mutex:
            for name, entry in entries.items():
                self._keep(name, entry)
            for name in filter(is_mark, row_ids):
                self._note_mark(*read_mark(name))
        self.take(self._fetch(entries))

    def drop_rows(self, ids: Iterable[str]) -> None:
        """Remove from the cache the database rows with these ids, which this process has deleted."""
        with self._mutex:
            for row_id in ids:
                if (entry := self._entries.get(record_of(row_id))) and entry.rows.pop(row_id, None):
                    entry.held = None

    def held(self, ids: Iterable[str]) -> dict[str, Loaded]:
        """Return the records with these ids, each with its database rows. Only uncached ones are fetched."""
        with self._mutex:
            entries = {name: self._entry(name) for name in ids}
            seen = self.marks_seen
            known = {name: e.held for name, e in entries.items() if e.held and e.marks_seen == seen}
        if len(known) == len(entries):
            return known
        self._fetch({name: entry for name, entry in entries.items() if not entry.is_whole})
        with self._mutex:
            rows = {name: [*entry.rows.values()] for name, entry in entries.items() if name not in known}
            seen = self.marks_seen
        said = {name: [*statements(own)] for name, own in rows.items()}
        keys = {key for own in said.values() for each in own for key in each.mark_keys()}
        marks = self.marks(keys)
        known |= {name: self._derive(name, rows[name], said[name], marks) for name in rows}
        with self._mutex:
            for name in rows:
                if [*entries[name].rows.values()] == rows[name]:
                    entries[name].held, entries[name].marks_seen = known[name], seen
        return {name: known[name] for name in entries}

    def expect(self, ids: Iterable[str]) -> None:
        """Note that the records with these ids will be needed soon, so the next fetch brings them too."""
        with self._mutex:
            self._expected.update(name for name in ids if not self._entry(name).is_whole)

    def marks(self, keys: Iterable[str], seen: int | None = None) -> dict[str, int]:
        """Return when each key (a record, run, user or project) was last removed, or 0 if it never was.

        Times are in microseconds. `seen` is an earlier value of `marks_seen`: removals that the cache learned
        of after that are ignored.
        """
        keys = [*keys]
        if not self._has_all_marks and (unknown := [key for key in keys if key not in self._marks]):
            # A forget marks an episode and its verdicts together. If the second mark were read later than
            # the first, a writer could restate a verdict as though it had been given after the forget.
            paired = (verdicts_key(key) for key in unknown if is_episode_row(key))
            unknown = [*dict.fromkeys((*unknown, *(key for key in paired if key not in self._marks)))]
            found = dict(sorted(read_mark(row.id) for row in self.store.rows_of([f"!{k}" for k in unknown])))
            with self._mutex:
                self._marks |= {key: max(found.get(key, 0), self._marks.get(key, 0)) for key in unknown}
        with self._mutex:
            earlier = {} if seen is None else dict(reversed(self._replaced_marks[seen:]))
            return {key: earlier.get(key, self._marks.get(key, 0)) for key in keys}

    def candidates(self, kind: type[Stored], where: Where) -> list[str]:
        """Return the ids of the records whose tags match `where`, or once did, oldest first.

        The caller must check each record's current tags.
        """
        return oldest_first(self.store.ids([kind.kind_name], where)) if all(where.values()) else []

    def watched(self, kind: type[Stored], tag: str, values: Sequence[str]) -> list[str]:
        """Return the ids of the records whose `tag` has, or once had, one of these values, oldest first.

        The store is asked only once, and the cached answer is updated as records are written. Use it for
        filters that every request for advice needs.
        """
        with self._mutex:
            keys = {value: (kind.kind_name, tag, value) for value in values}
            entries = {v: self._filters.get(k) or self._filters.put(k, _Entry()) for v, k in keys.items()}
        if unknown := [value for value, entry in entries.items() if not entry.is_whole]:
            ids = self.store.ids([kind.kind_name], {tag: unknown})
            if ids and len(unknown) > 1:  # The ids don't say which value they have.
                return oldest_first(name for each in values for name in self._watched_rows(kind, tag, each))
            with self._mutex:
                for value in unknown:
                    entries[value].rows |= {name: Row(name, kind.kind_name) for name in ids}
                    entries[value].is_whole = True
        with self._mutex:
            return oldest_first([name for entry in entries.values() for name in entry.rows])

    def _watched_rows(self, kind: type[Stored], tag: str, value: str) -> list[str]:
        self.watched(kind, tag, [value])
        with self._mutex:
            entry = self._filters.get((kind.kind_name, tag, value))
            return [*entry.rows] if entry else []

    def _entry(self, name: str) -> _Entry:
        return self._entries.get(name) or self._keep(name, _Entry())

    def _keep(self, name: str, entry: _Entry) -> _Entry:
        return self._entries.put(name, entry, entry.size)

    def _fetch(self, entries: Mapping[str, _Entry]) -> list[Row]:
        if not entries:
            return []
        with self._mutex:
            entries, self._expected = (
                {**{name: self._entry(name) for name in self._expected}, **entries},
                set(),
            )
        rows = self.store.rows_of([*entries])
        with self._mutex:
            for row in rows:
                if entry := entries.get(record_of(row.id)):
                    entry.rows[row.id] = row
            for name, entry in entries.items():
                entry.is_whole = True
                if entry.rows and self._entries.get(name) is entry:
                    self._keep(name, entry)
        return rows

    def _derive(
        self, name: str, rows: Sequence[Row], said: Sequence[Statement], marks: Mapping[str, int]
    ) -> Loaded:
        if not rows:
            return ABSENT
        dead = [each for each in said if each.is_removed(marks)]
        live = [each for each in said if each not in dead and (not each.batch or marks[each.batch])]
        facts = joined(each.facts or {} for each in live)
        self.time = max(self.time, *(fact.stamp[1] / 1e6 for fact in facts.values()), 0.0)
        if dead:
            self.with_dead_rows.add(name)
        record, is_damaged = None, any(each.facts is None for each in live)
        try:
            record = None if is_damaged else derived(ALL_KINDS[rows[0].kind], facts)
        except (KeyError, TypeError, ValueError):
            is_damaged = True
        if is_damaged and name not in self._reported:
            self._reported.add(name)
            warn(
                f"The {rows[0].kind} {name} is damaged, and is left out. To remove it: taskmem forget {name}"
            )
        ids = [row_id for each in dead for row_id in each.rows]
        return Loaded(record, rows, [each.rows for each in live], ids, is_damaged, vectors_in(facts))

    def _note_mark(self, key: str, stamp: int) -> None:
        if stamp > self._marks.get(key, 0):
            if self._has_all_marks or key in self._marks:
                self._replaced_marks.append((key, self._marks.get(key, 0)))
            self._marks[key] = stamp


def vectors_in_rows(rows: Iterable[Row], index: str) -> dict[str, bytes]:
    """Extract from database rows each record's vector for the named index, as bytes by record id.

    Records that are marked as removed are included.
    """
    parts: dict[str, list[Facts]] = {}
    for each in statements(rows):
        parts.setdefault(record_of(each.rows[0]), []).append(each.facts or {})
    found = {name: vectors_in(joined(own)) for name, own in parts.items()}
    return {name: vectors[index][1] for name, vectors in found.items() if index in vectors}


def vectors_in(facts: Facts) -> dict[str, tuple[str, bytes]]:
    return {
        name.removeprefix(VECTOR): (f"{fact.stamp[1]:x}", base64.b64decode(fact.value))
        for name, fact in facts.items()
        if name.startswith(VECTOR) and fact.value
    }


def oldest_first(row_ids: Iterable[str]) -> list[str]:
    """Return the ids of the records that these rows belong to, the oldest record first."""
    made = {name: (len(at), at) for name, at, *_ in (f"{each}/".split("/") for each in sorted(row_ids))}
    return sorted(made, key=lambda name: (made[name], name))


IN_TIME_SECONDS = 1.0
"""If a row takes longer than this to reach a server, its writer renews its time of writing, so that readers
notice it.
"""
UNDER_WAY_SECONDS = 3600
"""For how long a write that raised an error is watched for, in case it reaches the server after all."""
# A reader asks this far back before its last look: the time that a row may take, and what clocks differ by.
_OVERLAP_SECONDS = IN_TIME_SECONDS + 2.0
_MOST_NEW_ROWS = 3000


class Reader:
    """Keeps the cache of one open store up to date. Hold the store's lock to call any method."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._view: View | None = None
        self._state: tuple[str, object] = ("", None)
        self._looked = self._time = 0.0
        self._looks: Grouped[None] = Grouped()
        self._unconfirmed: TTLCache[str, None] = TTLCache(ROWS_A_CALL, UNDER_WAY_SECONDS)

    @property
    def time(self) -> float:
        """The latest timestamp, in seconds, of any stored write that this process has read or made."""
        self._time = max(self._time, self._view.time if self._view else 0.0)
        return self._time

    def view(self, *, fresh: bool = True) -> View:
        """Return the cache of the store's records, updated with every write that has completed.

        If `fresh` is False, a server is not asked for other clients' latest writes.
        """
        state, view = self.store.state(), self._view
        if view and state == self._state and (state[1] is not None or not fresh):
            return view
        current: View = self._looks.submit(None, self._look)  # Threads that ask at once share the request.
        return current

    def put(self, view: View, rows: Sequence[Row]) -> None:
        """Store rows, and add them to the cache so that they need not be fetched."""
        try:
            self.store.put(rows)
        except BaseException:
            self._unconfirmed.update({row.id: None for row in rows if self.store.shared})
            raise
        view.take(rows)
        if len(view.recent) > _MOST_NEW_ROWS:  # A folder's only user never looks, which would renew them.
            view.recent.clear()
        view.recent.update(row.id for row in rows)

    def announce_late_rows(self) -> None:
        """Check whether writes that raised an error reached the server after all, and if so date them to now.

        Other clients poll only for recent writes, and would otherwise miss them.
        """
        if arrived := [row.id for row in self.store.get([*self._unconfirmed])]:
            self.store.announce(arrived)
        for name in arrived:
            self._unconfirmed.pop(name, None)

    def note_own_writes(self, view: View) -> None:
        """Record that the cache is current after a write to a folder, whose lock kept other writers out."""
        if view is self._view and self._state[0] and not self.store.shared:
            self._state, self._looked = self.store.state(), self.store.clock()

    def distrust(self) -> None:
        """Throw the cache away. Call this after a failed write, whose rows may be stored anyway."""
        self._view = None

    def _look(self, asked: Sequence[tuple[None, "Future[Any]"]]) -> None:
        state, now, view = self.store.state(), self.store.clock(), self._view
        is_same_store = state[0] == self._state[0] and now >= self._looked - IN_TIME_SECONDS
        most, ids = min(self.store.page, _MOST_NEW_ROWS), list[str]()
        if view and is_same_store:
            ids = self.store.written_since(self._looked - _OVERLAP_SECONDS, most)
        if view is None or not is_same_store or len(ids) >= most or not _catch_up(view, ids):
            view = View(self.store, self.time)
        view.recent = set(ids)
        self._view, self._state, self._looked = view, state, now
        for _, answer in asked:
            answer.set_result(view)


def _catch_up(view: View, ids: Sequence[str]) -> bool:
    """Update the cache with the recently written database rows that have these ids, and return True.

    Return False if a write that took several requests has just ended. The cache must then be rebuilt, since
    that write's first rows may be too old to be among `ids`.
    """
    new = [name for name in ids if name not in view.recent]
    if any(read_mark(name)[0].startswith(BATCH) for name in filter(is_mark, new)):
        return False
    view.refresh(new)
    if new and any(map(is_mark, ids)):  # This finds the rows of writes that raced with a removal.
        view.held(record_of(name) for name in ids if not is_mark(name))
    return True
