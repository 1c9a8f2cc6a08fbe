"""Tables that nobody else can write, and that may therefore remember what they have read.

A filtered Chroma query costs as much as the collection is large, and is approximate. Here a scope of ordinary
size is searched exactly in memory, and a large one through the unfiltered index, which costs about the same
at any size.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from taskmem._backends.chroma import codec
from taskmem._backends.chroma.codec import Entry
from taskmem._backends.chroma.engine import Engine
from taskmem._backends.chroma.tables import Tables
from taskmem._core.errors import StoreError
from taskmem._core.protocols import Row, Table, Vector

EXACT_ROWS = 8000
_ROW_BYTES = 24 << 20
_SCOPE_BYTES = 128 << 20
_WIDEST_QUERY = 4096


class _Scope:
    """The ids of a scope's rows and, while they are few, their vectors."""

    def __init__(self, ids: Iterable[str] = (), *, exact: bool) -> None:
        self.ids = dict.fromkeys(ids)
        self.order: list[str] = []
        self.matrix: Vector | None = np.empty((0, 0), np.float32) if exact else None

    @property
    def size(self) -> int:
        return 300 + 100 * len(self.ids) + (0 if self.matrix is None else self.matrix.nbytes)

    def add(self, id: str, halves: bytes) -> None:
        self.ids[id] = None
        count = len(self.order)
        if self.matrix is None or count >= EXACT_ROWS:
            self.matrix, self.order = None, []
            return
        if count == len(self.matrix):
            self.matrix = np.resize(self.matrix, (count + count // 4 + 8, len(halves) // 2))
        self.matrix[count] = np.frombuffer(halves, "<f2")
        self.order.append(id)

    def remove(self, ids: Iterable[str]) -> None:
        gone = {id for id in ids if id in self.ids}
        for id in gone:
            del self.ids[id]
        if gone and self.matrix is not None:
            kept = [at for at, id in enumerate(self.order) if id not in gone]
            self.matrix, self.order = self.matrix[kept], [self.order[at] for at in kept]

    def nearest(self, vector: Vector, limit: int) -> list[tuple[float, str]]:
        """Negated similarities with ids, best first; equal ones in the order of their ids."""
        if self.matrix is None or not self.order:
            return []
        if self.matrix.shape[1] != len(vector):
            raise StoreError(
                f"The store's vectors have {self.matrix.shape[1]} dimensions, not {len(vector)}."
            )
        # einsum stays on this thread and treats every row alike, so equal vectors score exactly the same.
        scores = -np.einsum("ij,j->i", self.matrix[: len(self.order)], vector)
        cut = np.partition(scores, limit - 1)[limit - 1] if len(scores) > limit else np.inf
        near = np.flatnonzero(scores <= cut)
        return sorted(zip(scores[near].tolist(), (self.order[at] for at in near.tolist()), strict=True))[
            :limit
        ]


class CachedTables(Tables):
    """Readers may run side by side; a writer runs alone. After a failed write, `forget` must be called."""

    def __init__(self, engine: Engine, name: str) -> None:
        super().__init__(engine, name)
        self._mutex, self._loading = threading.Lock(), threading.Lock()
        self.forget()

    def forget(self) -> None:
        self._rows: OrderedDict[tuple[Table, str], Entry | None] = OrderedDict()
        self._row_bytes = 0
        self._scopes: OrderedDict[tuple[Table, str], _Scope] = OrderedDict()
        self._scope_bytes = 0

    def entries(self, table: Table, ids: Iterable[str]) -> dict[str, Entry]:
        wanted = list(ids)
        with self._mutex:
            known = {id: self._rows[table, id] for id in wanted if (table, id) in self._rows}
            for id in known:
                self._rows.move_to_end((table, id))
        if missing := [id for id in wanted if id not in known]:
            read = dict.fromkeys(missing) | super().entries(table, missing)
            self._remember(table, read)
            known |= read
        return {id: entry for id, entry in known.items() if entry}

    def put(self, table: Table, rows: Sequence[Row]) -> dict[str, Entry]:
        old = self.entries(table, (row.id for row in rows))
        stored = super().put(table, rows)
        self._remember(table, stored)
        for id, entry in stored.items():
            key, before = entry.row.tags.get("scope", ""), old.get(id)
            was = before.row.tags.get("scope", "") if before else ""
            if before and (was, before.halves) == (key, entry.halves):
                continue
            if before and (scope := self._scopes.get((table, was))):
                scope.remove([id])
            if scope := self._scopes.get((table, key)):
                self._scope_bytes -= scope.size
                scope.add(id, entry.halves)
                self._scope_bytes += scope.size
        return stored

    def delete(self, table: Table, ids: Sequence[str]) -> None:
        super().delete(table, ids)
        self._remember(table, dict.fromkeys(ids))
        gone = set(ids)
        for (held, _), scope in self._scopes.items():
            if held == table:
                scope.remove(scope.ids.keys() & gone)
        self._scope_bytes = sum(scope.size for scope in self._scopes.values())

    def reindex(self, vectors: Mapping[Table, Mapping[str, ArrayLike]], manifest: Mapping[str, Any]) -> None:
        super().reindex(vectors, manifest)
        self.forget()

    def _candidates(self, table: Table, vector: Vector, scopes: Sequence[str], limit: int) -> list[str]:
        loaded = {key: self._scope(table, key) for key in scopes}
        exact = sorted(hit for scope in loaded.values() for hit in scope.nearest(vector, limit))
        found = [id for _, id in exact[:limit]]
        large = {key: scope.ids for key, scope in loaded.items() if scope.matrix is None and scope.ids}
        count = wanted = limit + 8
        while large and count <= _WIDEST_QUERY:
            near = self.engine.query(self.layout.make(table).id, vector, count * 2, None)
            ours = [id for id in near if any(id in ids for ids in large.values())]
            if len(ours) >= wanted:
                return found + ours[:wanted]
            count *= 4
        return found + (super()._candidates(table, vector, list(large), limit) if large else [])

    def _scope(self, table: Table, key: str) -> _Scope:
        with self._mutex:
            if scope := self._scopes.get((table, key)):
                self._scopes.move_to_end((table, key))
                return scope
        with self._loading:
            if scope := self._scopes.get((table, key)):
                return scope
            ids = self.ids(table, {"scope": [key]})
            scope = _Scope(exact=True) if len(ids) <= EXACT_ROWS else _Scope(ids, exact=False)
            for id, record in self.records(table, [] if scope.ids else ids):
                if halves := codec.halves_of(record):
                    scope.add(id, halves)
            with self._mutex:
                self._scopes[table, key] = scope
                self._scope_bytes += scope.size
                while self._scope_bytes > _SCOPE_BYTES and len(self._scopes) > 8:
                    self._scope_bytes -= self._scopes.popitem(last=False)[1].size
            return scope

    def _remember(self, table: Table, entries: Mapping[str, Entry | None]) -> None:
        with self._mutex:
            for id, entry in entries.items():
                if (table, id) in self._rows:
                    self._row_bytes -= _size(self._rows.pop((table, id)))
                self._rows[table, id] = entry
                self._row_bytes += _size(entry)
            while self._row_bytes > _ROW_BYTES:
                self._row_bytes -= _size(self._rows.popitem(last=False)[1])


def _size(entry: Entry | None) -> int:
    return 800 + len(entry.row.payload) + len(entry.halves) if entry else 250
