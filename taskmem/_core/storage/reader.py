"""Keeps a process's view of a store up to date, with one request that asks what has been written lately."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from taskmem._core.runtime.batching import Grouped
from taskmem._core.storage.packing import MARK, read_mark
from taskmem._core.storage.rows import Row, Store
from taskmem._core.storage.view import BATCH, View

IN_TIME_SECONDS = 1.0
"""A row that took longer than this to reach a server is announced again by its writer."""
# How far back before its last look a reader asks: the time that a row may take, and what clocks may differ by.
_OVERLAP_SECONDS = IN_TIME_SECONDS + 2.0
_MOST_NEW_ROWS = 3000


class Reader:
    """One for each open store. Every method needs the store's lock."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._view: View | None = None
        self._state: tuple[str, object] = ("", None)
        self._looked = self._time = 0.0
        self._recent: set[str] = set()
        self._looks: Grouped[None] = Grouped()
        self._mutex = threading.Lock()

    @property
    def time(self) -> float:
        """The latest time in any fact that this process has read or written."""
        self._time = max(self._time, self._view.time if self._view else 0.0)
        return self._time

    def view(self, *, fresh: bool = True) -> View:
        """The store with every acknowledged write. Without `fresh`, a server is taken as it was last seen."""
        state, view = self.store.state(), self._view
        if view and state == self._state and (state[1] is not None or not fresh):
            return view
        current: View = self._looks.submit(None, self._look)  # Threads that ask at once share the request.
        return current

    def wrote(self, view: View, rows: Sequence[Row]) -> None:
        """Take rows that this process has just stored, so that it need not ask for them."""
        view.take(rows)
        with self._mutex:
            if view is self._view:
                self._recent.update(row.id for row in rows if self.store.shared)

    def note_own_writes(self, view: View) -> None:
        """Call at the end of a write: nobody else can have written to a folder meanwhile."""
        if view is self._view and self._state[0] and not self.store.shared:
            self._state, self._looked = self.store.state(), self.store.clock()

    def distrust(self) -> None:
        """A write that raised may have been stored anyway, so nothing that is known can be relied on."""
        self._view = None

    def _look(self, asked: Sequence[tuple[None, "Future[Any]"]]) -> None:
        state, now, view = self.store.state(), self.store.clock(), self._view
        is_same_store = state[0] == self._state[0] and now >= self._looked - IN_TIME_SECONDS
        if view is None or not is_same_store or not self._catch_up(view):
            view = View(self.store, self.time)
        with self._mutex:
            self._view, self._state, self._looked = view, state, now
        for _, answer in asked:
            answer.set_result(view)

    def _catch_up(self, view: View) -> bool:
        """False if so much has been written that starting anew is cheaper."""
        most = min(self.store.page, _MOST_NEW_ROWS)
        ids = self.store.written_since(self._looked - _OVERLAP_SECONDS, most)
        with self._mutex:
            new, self._recent = [name for name in ids if name not in self._recent], set(ids)
        if len(ids) >= most:
            return False
        rows = self.store.get(new) if new else []
        view.take(rows)
        return not any(row.kind == MARK and read_mark(row.id)[0].startswith(BATCH) for row in rows)
