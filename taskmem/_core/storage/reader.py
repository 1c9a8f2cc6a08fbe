"""Keeps a process's cache of the store up to date, by asking which rows have been written lately."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from cachetools import TTLCache

from taskmem._core.runtime.batching import Grouped
from taskmem._core.storage.packing import is_mark, read_mark
from taskmem._core.storage.rows import ROWS_A_CALL, Row, Store, record_of
from taskmem._core.storage.view import BATCH, View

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
    """Owns the cache of one open store. Hold the store's lock to call any method."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._view: View | None = None
        self._state: tuple[str, object] = ("", None)
        self._looked = self._time = 0.0
        self._looks: Grouped[None] = Grouped()
        self._unconfirmed: TTLCache[str, None] = TTLCache(ROWS_A_CALL, UNDER_WAY_SECONDS)

    @property
    def time(self) -> float:
        """The latest time in any fact that this process has read or written."""
        self._time = max(self._time, self._view.time if self._view else 0.0)
        return self._time

    def view(self, *, fresh: bool = True) -> View:
        """Return the cache, updated with every acknowledged write.

        Without `fresh`, a server is not asked for news.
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
        """If rows of a failed write have reached the server after all, make other clients notice them."""
        if arrived := [row.id for row in self.store.get([*self._unconfirmed])]:
            self.store.announce(arrived)
        for name in arrived:
            self._unconfirmed.pop(name, None)

    def note_own_writes(self, view: View) -> None:
        """Record that the cache is current after a write to a folder, whose lock kept other writers out."""
        if view is self._view and self._state[0] and not self.store.shared:
            self._state, self._looked = self.store.state(), self.store.clock()

    def distrust(self) -> None:
        """Throw the cache away.

        Call it when a write has raised an error, since its rows may be stored anyway.
        """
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
    """Update the cache with these recently written rows, and return True.

    Return False if a write of several requests has just ended: its first rows may be older, so the cache must
    be rebuilt.
    """
    new = [name for name in ids if name not in view.recent]
    if any(read_mark(name)[0].startswith(BATCH) for name in filter(is_mark, new)):
        return False
    view.refresh(new)
    if new and any(map(is_mark, ids)):  # This finds the rows of writes that raced with a removal.
        view.held(record_of(name) for name in ids if not is_mark(name))
    return True
