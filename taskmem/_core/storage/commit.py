"""Stores a transaction's new rows together, and deletes the rows that they replace."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace

from taskmem._core.errors import StoreError
from taskmem._core.runtime.batching import batches
from taskmem._core.runtime.log import logger
from taskmem._core.storage.nearest import index_waiting, is_indexing_due
from taskmem._core.storage.packing import mark_row
from taskmem._core.storage.planner import Planner, original_rows
from taskmem._core.storage.reader import IN_TIME_SECONDS, Reader
from taskmem._core.storage.rows import ROWS_A_CALL, Row, record_of
from taskmem._core.storage.schema import (
    StoredSweep,
)
from taskmem._core.storage.transaction import Put, Transaction
from taskmem._core.storage.view import BATCH, View

_CALL_BYTES = 3_000_000
_ABANDONED_SECONDS = 86_400


def commit(reader: Reader, tx: Transaction) -> None:
    """Store all of a transaction's changes or none, then delete the rows that they replace.

    Hold the write lock.
    """
    view, write = tx.view, Planner(tx).plan()
    has_raced = view.marks_seen != tx.marks_seen
    sweep, began = None, view.store.clock()
    if tx.is_removal and write.garbage:
        sweep = _new_sweep(tx.now(), write.garbage, vectors=write.unindexed)
        write.rows += original_rows(Put(sweep))
    try:
        _put_together(reader, view, write.rows)
        if sweep:
            _sweep(view, sweep, sweep.rows)
    except BaseException:
        reader.distrust()
        raise
    try:
        if not sweep:
            _delete(view, write.garbage, write.unindexed, is_private=False)
        reader.announce_late_rows()
        is_slow = view.store.clock() - began > IN_TIME_SECONDS
        if view.store.shared and (tx.is_removal or is_slow or has_raced):
            # A removal may have raced with a write. Deriving the records again finds the rows that it covers.
            (view := reader.view()).held({record_of(row.id) for row in write.rows if row.data})
        delete_dead_rows(view)
        if is_indexing_due(write.rows):
            index_waiting(view)
        reader.note_own_writes(view)
    except StoreError as error:  # The write is stored, and a later one tidies up.
        logger.debug("The store was not tidied after a write: {}", error)
        reader.distrust()


def put_originals(reader: Reader, puts: Sequence[Put]) -> None:
    """Store migrated records with version 0, so that any write or removal overrides them.

    The same records give the same rows, so this can be repeated. A record's body goes last, so a record that
    exists is whole.
    """
    rows = [row for put in puts for row in original_rows(put)]
    for call in _calls(rows) if rows else ():
        reader.put(reader.view(fresh=False), call)


def finish_sweeps(tx: Transaction) -> None:
    """Delete the rows that interrupted removals and unfinished writes have left.

    Any process may, at any time.
    """
    for sweep in [*tx.all(StoredSweep, {})]:
        if sweep.batch and tx.view.marks([sweep.batch])[sweep.batch]:
            _sweep(tx.view, sweep, ())
        elif not (sweep.batch and tx.view.store.shared and sweep.created > tx.now() - _ABANDONED_SECONDS):
            _sweep(tx.view, sweep, sweep.rows)


def _sweep(view: View, sweep: StoredSweep, rows: Sequence[str]) -> None:
    _delete(view, rows, sweep.vectors, is_private=True)
    _delete(view, [row.id for row in view.held([sweep.id])[sweep.id].rows], (), is_private=False)


def delete_dead_rows(view: View) -> None:
    """Delete the removed rows that reads have come across, such as those of a write that arrived after a
    forget.
    """
    names = [view.with_dead_rows.pop() for _ in range(len(view.with_dead_rows))]
    _delete(view, [row for held in view.held(names).values() for row in held.dead], (), is_private=True)


def _new_sweep(
    now: float, rows: Sequence[str], *, vectors: Sequence[tuple[str, str]] = (), batch: str = ""
) -> StoredSweep:
    name = f"z{secrets.token_hex(8)}"
    return StoredSweep(id=name, created=now, rows=tuple(rows), vectors=tuple(vectors), batch=batch)


def _put_together(reader: Reader, view: View, rows: Sequence[Row]) -> None:
    """Store rows so that readers see all of them or none, even where they need several requests.

    In that case each row carries the name of a batch, and counts only once the last request has stored the
    batch's mark. The first request lists the rows in a sweep record, by which they are deleted if the last
    never comes.
    """
    if len([*_calls(rows)]) < 2:
        return reader.put(view, rows) if rows else None
    batch = f"{BATCH}{secrets.token_hex(8)}"
    marks = [row for row in rows if not row.data]
    facts = [replace(row, batch=batch) for row in rows if row.data]
    listed = original_rows(Put(_new_sweep(view.time, [row.id for row in facts], batch=batch)))
    # A removal takes effect with the last call, or with the last few if it has very many marks.
    for call in (*_calls([*listed, *facts]), *_calls([mark_row(batch, 1), *marks])):
        reader.put(view, call)
    view.take(facts)  # A search in another thread may have passed over them before they counted.
    return _delete(view, [row.id for row in listed], (), is_private=False)


def _calls(rows: Sequence[Row]) -> Iterator[list[Row]]:
    call: list[Row] = []
    size = 0
    for row in rows:
        if len(call) == ROWS_A_CALL or size > _CALL_BYTES:
            yield call
            call, size = [], 0
        call.append(row)
        size += len(row.data)
    yield call


def _delete(view: View, rows: Sequence[str], vectors: Sequence[Sequence[str]], *, is_private: bool) -> None:
    for index in {index for index, _ in vectors}:
        view.store.index(index).delete([name for of, name in vectors if of == index])
    for some in batches(rows, ROWS_A_CALL):
        view.store.delete(some, is_private=is_private)
        view.drop_rows(some)
