"""The core's `Store`, on Chroma."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from taskmem._backends.chroma import cached, journal
from taskmem._backends.chroma.cached import CachedTables
from taskmem._backends.chroma.places import InFolder, OnServer, Place
from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector, Where
from taskmem._core.storage.rows import Row, Table, closes


class ChromaStore:
    """`Store` documents the methods."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._held = threading.local()
        self.shared = isinstance(place, OnServer)

    @contextmanager
    def lock(self, *, write: bool, wait: bool = True, fresh: bool = True) -> Iterator[None]:
        if getattr(self._held, "tables", None):
            raise StoreError("This thread already holds the store's lock, which cannot be nested.")
        place = self._place
        reused = place.last_seen() if isinstance(place, OnServer) and not (write or fresh) else None
        with reused or place.session(write=write, wait=wait) as tables:
            self._held.tables, self._held.write = tables, write
            try:
                yield
                if write:
                    self.tables().layout.publish()
            finally:
                self._held.tables = None

    def manifest(self) -> Mapping[str, Any]:
        return self.tables().layout.manifest

    def set_manifest(self, manifest: Mapping[str, Any]) -> None:
        self.tables(write=True).layout.commit(manifest)

    def get(self, table: Table, ids: Sequence[str]) -> list[Row]:
        return [entry.row for entry in self.tables().entries(table, ids).values()]

    def ids(self, table: Table, where: Where, limit: int | None = None) -> list[str]:
        return self.tables().ids(table, where, limit)

    def search(
        self, table: Table, vector: Vector, scopes: Sequence[str], limit: int
    ) -> list[tuple[Row, float]]:
        return self.tables().search(table, np.ascontiguousarray(vector, np.float32), scopes, limit)

    def missed(self, table: Table, ids: Sequence[str]) -> list[str]:
        tables, exact = self.tables(), min(cached.READ_AT_ONCE, cached.EXACT_ROWS)
        uses_index = ids and tables.engine.ids(tables.layout.make(table).id, None, 1, exact)
        return tables.missed(table, ids) if uses_index else []

    def mend(self, table: Table, ids: Sequence[str]) -> None:
        self.tables(write=True).mend(table, ids)

    def put(self, table: Table, rows: Sequence[Row]) -> None:
        self.tables(write=True).put(table, rows)

    def delete(self, table: Table, ids: Sequence[str]) -> None:
        self.tables(write=True).delete(table, ids)

    def reindex(self, vectors: Mapping[Table, Mapping[str, ArrayLike]], manifest: Mapping[str, Any]) -> None:
        self.tables(write=True).reindex(vectors, manifest)

    def journal(self) -> tuple[journal.Rounds, float]:
        return self.tables().rounds, self.tables().layout.time

    def append(self, number: int, rows: Sequence[Row]) -> None:
        tables = self.tables(write=not self.shared)
        if isinstance(self._place, OnServer) and not self._held.write:
            try:
                journal.append(tables.engine, tables.layout, number, rows)
            except StoreError:  # No fault, if it came too late for a round whose collection has gone.
                if self._place.caught_up().layout.round <= number:
                    raise
            self._held.tables = self._place.caught_up()
            return
        journal.append(tables.engine, tables.layout, number, rows)
        if self.shared:
            tables.layout.publish()
            self._held.tables = tables.caught_up()
        elif any(map(closes, rows)):
            tables.rounds = journal.read(tables.engine, tables.layout, tables.rounds)
        else:  # Nobody else can have written.
            tables.rounds = {**tables.rounds, number: (*tables.rounds[number], *rows)}

    def retire(self, time: float) -> None:
        tables = self.tables(write=True)
        first = tables.layout.round + 1
        tables.layout.round, tables.layout.time = first, time
        tables.layout.commit()
        tables.rounds = {first: tables.rounds.get(first, ())}
        journal.drop(tables.engine, tables.layout)

    def wipe(self) -> None:
        if isinstance(self._place, InFolder):
            self._place.wipe()

    def close(self) -> None:
        self._place.close()

    def tables(self, *, write: bool = False) -> CachedTables:
        tables: CachedTables | None = getattr(self._held, "tables", None)
        if not tables or (write and not self._held.write):
            raise StoreError(f"Call this inside `with store.lock(write={write})`, on the same thread.")
        return tables
