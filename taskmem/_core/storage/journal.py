"""The one way to write: a write is one row of a journal, so it is stored whole or not at all.

Writers append to its open round without a lock, and readers see the tables with the journal applied.
A full round is closed and folded into the tables. Each row of a table notes the round that it has been given,
so a fold that is cut short is simply done again, by anyone.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal

from taskmem._core.errors import StoreError
from taskmem._core.runtime.batching import batches
from taskmem._core.runtime.log import logger
from taskmem._core.storage.changes import Change, pack
from taskmem._core.storage.rounds import ROUND, Round, View
from taskmem._core.storage.rows import DamagedError, Row, Store
from taskmem._core.storage.schema import KINDS, Stored, to_row
from taskmem._core.storage.transaction import PAGE, Transaction

ROUND_ROWS = 32
SHARED_ROUND_ROWS = 256
"""Closing a round makes the writes in flight start again, so on a server it happens less often."""
_ROUND_BYTES = 1 << 20
_FOLDING_PLACES = 16


class Journal:
    """Every method needs the store's lock."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rounds: dict[int, Round] = {}
        self.time = 0.0
        """When the latest write that this process has seen was made."""
        self.round: int | None = None
        """The latest round that this process has seen."""

    def view(self) -> View:
        listed, time = self._store.journal()
        known = self._rounds
        rounds = [known.get(number, Round(number)).extended(rows) for number, rows in listed.items()]
        self._rounds = {each.number: each for each in rounds}
        view = View(self._store, rounds if rounds[0].closed else rounds[:1], time)
        self.time = max(self.time, view.time)
        self.round = max(self.round or 0, view.rounds[-1].number)
        return view

    def commit(self, tx: Transaction) -> bool:
        """Append a transaction's changes. False if they may not have counted, and the work must be redone."""
        if not (changes := tx.changes()):
            return True
        last = tx.view.rounds[-1]
        self._store.append(last.number, [row := _row("write", len(last.rows), tx.now(), changes)])
        return any(row.id in each.counted for each in self.view().rounds)

    def is_due(self, since: View) -> bool:
        """Whether the write that followed `since` should go on to fold. Of many writers, only a few try."""
        first, last = (rounds := self.view().rounds)[0], rounds[-1]
        if not self._store.shared:
            return self._is_full(first)
        is_large = last.size - since.rounds[-1].size > _ROUND_BYTES // 2
        return self._is_full(first) and (is_large or len(last.rows) % _FOLDING_PLACES == 0)

    def tidy(self) -> None:
        """Fold what is full or closed, and end the hold of upkeep that died. It needs the write lock."""
        for _ in range(2):
            if self._is_full(first := self.view().rounds[0]) or first.held:
                self._fold(first)

    def set_manifest(self, manifest: Mapping[str, Any]) -> None:
        """Other processes look at the manifest again when a round ends, so this ends one."""
        with self.alone() if self._store.shared else nullcontext():
            self._store.set_manifest(manifest)

    @contextmanager
    def alone(self) -> Iterator[Transaction]:
        """A transaction beside which no write counts, with an empty journal before and after it.

        It needs the write lock. Its own changes close its round, so they are seen with the hold's end.
        """
        if (first := self.view().rounds[0]).closed:
            self._fold(first)
        first = self.view().rounds[0]
        if self._store.shared:
            self._store.append(first.number + 1, [_row("hold")])
        if self._store.shared or first.rows:
            self._fold(first)
        tx, changes = Transaction(self.view()), list[Change]()
        try:
            yield tx
            changes = tx.changes()
        finally:
            if changes or self._store.shared:
                own = tx.view.rounds[0]
                self._fold(own, _row("close", len(own.rows), tx.now(), changes))

    def _is_full(self, round: Round) -> bool:
        most = SHARED_ROUND_ROWS if self._store.shared else ROUND_ROWS
        return round.closed or len(round.rows) >= most or round.size > _ROUND_BYTES

    def _fold(self, round: Round, closing: Row | None = None) -> None:
        """Close the first round if need be, write what it changes to the tables, and delete it."""
        if not round.closed:
            self._store.append(round.number, [closing or _row("close")])
        view = self.view()
        first = view.rounds[0]
        if first.number != round.number or (closing and closing.id not in first.counted):
            raise StoreError("This upkeep stalled and lost its turn. Try again.")
        folded = View(self._store, [first], 0.0)
        for kind in KINDS.values():
            ids = list(folded.changed(kind))
            for page in batches(ids, PAGE):
                if records := _readable(folded, kind, page):
                    self._store.put(kind.table, [_stamped(folded, record) for record in records])
            if gone := [id for id in ids if folded.is_deleted(kind.table, id)]:
                self._store.delete(kind.table, gone)
        self._store.retire(max(first.time, self._store.journal()[1]))


def _row(
    kind: Literal["write", "hold", "close"], seen: int = 0, time: float = 0.0, changes: Sequence[Change] = ()
) -> Row:
    """`seen` is how many rows of its round the writer had read."""
    return Row(uuid.uuid4().hex, pack([seen, time], changes), {"kind": kind})


def _readable(view: View, kind: type[Stored], ids: Sequence[str]) -> list[Stored]:
    """A damaged record must not hold up the journal for good."""
    try:
        return list(view.get(kind, ids).values())
    except DamagedError as error:
        if len(ids) > 1:
            return [record for id in ids for record in _readable(view, kind, [id])]
        logger.warning("A change is left out: {}", error)
        return []


def _stamped(view: View, record: Stored) -> Row:
    placing = view.placing(record.table, record.id)
    row = to_row(record, placing.vector if placing else None)
    return replace(row, tags={**row.tags, ROUND: str(view.rounds[0].number)})
