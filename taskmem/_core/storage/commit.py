"""Saves a transaction: writes its changes as new database rows, and deletes the rows that they replace."""

import base64
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector
from taskmem._core.runtime.log import logger
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.facts import BODY, JOINT, VECTOR, Fact, Facts, differences, mark_row, packed
from taskmem._core.storage.rows import ANY, ROWS_A_CALL, USES, Row, Tags, record_of
from taskmem._core.storage.schema import (
    Stored,
    StoredEpisode,
    StoredItem,
    StoredSweep,
    episode_row,
    tags_of,
    verdicts_key,
)
from taskmem._core.storage.transaction import Put, Transaction, index_id, index_waiting, is_indexing_due
from taskmem._core.storage.view import BATCH, IN_TIME_SECONDS, UNINDEXED, Loaded, Reader, View, vectors_in

# A write to a record with more statements than this, beside its verdicts, says all of its facts again in one.
_MOST_STATEMENTS = 6
# That an item has left a list matters only while an older row that has the item may still arrive.
_DEPARTURES_KEPT = 64
_MOST_USED = 120
_COMMENT_BYTES = 4000


@dataclass
class Write:
    """The rows that a commit adds, and the old rows and index entries that it can delete afterwards."""

    rows: list[Row] = field(default_factory=list)
    garbage: list[str] = field(default_factory=list)
    unindexed: list[tuple[str, str]] = field(default_factory=list)


class Planner:
    """Works out which database rows to add and which to delete in order to save one transaction."""

    def __init__(self, tx: Transaction) -> None:
        self._tx, self._view, self._write = tx, tx.view, Write()
        self._held = tx.held(tx.changed)
        self._time = round(tx.now() * 1e6)
        self._marks: dict[str, int] = {}
        self._indexes = {VECTOR + tx.manifest.get(name, "") for name in ("index", "next_index")}

    def plan(self) -> Write:
        puts = [each for each in self._tx.changed.values() if each]
        keys = (key for each in puts for key in (*_all_keys(each.record), *each.needs))
        self._marks = self._view.marks({*keys, *self._tx.removed_keys}, self._tx.marks_seen)
        self._mark(self._tx.removed_keys)
        deleted = {name: self._held[name] for name, put in self._tx.changed.items() if put is None}
        uncovered = [(name, held) for name, held in deleted.items() if not self._is_covered(held)]
        self._mark(
            [k for name, held in uncovered for k in (held.record.own_keys() if held.record else [name])]
        )
        for held in deleted.values():
            self._discard(held, [row.id for row in held.rows], {})
        for put in puts:
            self._state(put, self._held[put.record.id])
        return self._write

    def _is_covered(self, held: Loaded) -> bool:
        """Whether a deleted record needs no tombstone, because its run, user or project has one."""
        if held.record and held.record.id in self._tx.unshared and held.record.sharers():
            return True  # Its episodes have their marks, also those that another client has just removed.
        return held.is_damaged or all(each.is_removed(self._marks) for each in held.statements())

    def _mark(self, keys: Sequence[str]) -> None:
        for key, earlier in self._view.marks(keys).items():
            self._marks[key] = max(round(self._view.store.clock() * 1e6), earlier + 1)
            self._write.rows.append(mark_row(key, self._marks[key]))
            self._write.garbage += [mark_row(key, earlier).id] if earlier else []

    def _state(self, put: Put, held: Loaded) -> None:
        """Plan the database rows that save one changed record. `held` is the record as it was read.

        Usually only the changed fields are written. Sometimes, as when a record has too many rows, the whole
        record is written again and the old rows are deleted.
        """
        record, before, known = put.record, held.record, held.facts()
        if isinstance(record, StoredItem) and before is None and not put.vectors:
            raise StoreError(f"The new {record.kind_name} {record.id} has no vector.")
        values = differences(record, before, known)
        for index, vector in put.vectors.items():
            text = _vector_text(vector)
            if text != (known[VECTOR + index].value if VECTOR + index in known else None):
                values[VECTOR + index] = text
        if not (values or put.is_forced or (before and self._tx.is_removal)):
            return
        number = max((fact.stamp[0] for fact in known.values()), default=0) + record.lead_over(before)
        new = {name: Fact((number, self._time), value) for name, value in values.items()}
        tags, old_tags = tags_of(record), tags_of(before) if before else {}
        seen = {key: self._marks[key] for key in (*record.removal_keys(), *put.needs)}
        is_whole = (
            before is None
            or put.is_forced
            or self._tx.is_removal
            or record.is_one_fact()
            or (record.removal_keys(), record.sharers()) != (before.removal_keys(), before.sharers())
            or any(_gained(name, old_tags, tags) for name in old_tags)
            or len(held.live) >= _MOST_STATEMENTS + len(_verdicts_in(record, known))
        )
        if is_whole:
            facts, replaced = self._worth_keeping({**known, **new}, new), held.statements()
        else:
            facts, replaced = new, []
            tags = {name: value for name in tags if (value := _gained(name, tags, old_tags))} | _whose(tags)
        sharers = self._tx.get(StoredEpisode, record.sharers())
        for group, joint in _groups(record, facts, sharers, apart=bool(known)):
            own = seen | {JOINT + key: self._marks[key] for key in joint}
            if BODY in group or not is_whole:
                self._write.rows += _rows(record, group, own, tags)
            elif same := [each for each in replaced if (each.facts, each.seen) == (group, own)]:
                replaced.remove(same[0])  # The row of a verdict can stay.
            else:
                self._write.rows += _rows(record, group, own, _whose(tags))
        if is_whole:
            self._discard(held, [name for each in replaced for name in each.rows], facts)

    def _worth_keeping(self, facts: Facts, new: Facts) -> Facts:
        departed = sorted((fact.stamp, name) for name, fact in facts.items() if fact.value is None)
        dropped = {name for _, name in departed[:-_DEPARTURES_KEPT]} - new.keys()
        dropped |= {name for name in facts if name.startswith(VECTOR)} - self._indexes
        return {name: fact for name, fact in facts.items() if name not in dropped}

    def _discard(self, held: Loaded, rows: Sequence[str], kept: Facts) -> None:
        self._write.garbage += rows
        versions = {index: version for index, (version, _) in vectors_in(kept).items()}
        for index, (version, _) in held.vectors.items() if held.record else ():
            if versions.get(index) != version and held.record and VECTOR + index in self._indexes:
                self._write.unindexed.append((index, index_id(held.record, version)))


def original_rows(put: Put) -> list[Row]:
    """Return the database rows that store a record at version 0, which any later write or removal overrides.

    The row with the record's main fields comes last, since the record exists as soon as that one does.
    """
    record, rows = put.record, list[Row]()
    vectors = {VECTOR + index: _vector_text(vector) for index, vector in put.vectors.items()}
    stamp, tags = (0, max(round(record.created * 1e6), 0)), tags_of(record)
    facts = {name: Fact(stamp, value) for name, value in (differences(record, None, {}) | vectors).items()}
    for group, joint in reversed(_groups(record, facts, record.sharers(), apart=False)):
        seen = dict.fromkeys((*record.removal_keys(), *(JOINT + key for key in joint)), 0)
        rows += _rows(record, group, seen, tags if BODY in group else _whose(tags))
    return rows


def _groups(
    record: Stored, facts: Facts, sharers: Collection[str], *, apart: bool
) -> list[tuple[Facts, Collection[str]]]:
    """Split a record's field values (`facts`) into one dict per database row to write.

    Each dict is paired with keys for the runs that own it, and its row is removed once all those runs are. A
    row holds at most one verdict, so that Chroma can filter by verdict. With `apart`, verdicts share no row
    with other fields.
    """
    alone = _verdicts_in(record, facts)[0 if apart else 1 :]
    rest = {name: fact for name, fact in facts.items() if name not in alone}
    groups: list[tuple[Facts, Collection[str]]] = [(rest, sharers)] if rest else []
    for name in alone:
        givers = facts[name].value[1].get("episodes", ())
        groups.append(({name: facts[name]}, _verdict_keys(record, givers) or sharers))
    return groups


def _rows(record: Stored, facts: Facts, seen: Mapping[str, int], tags: Tags) -> list[Row]:
    own = dict(tags)
    if len(own.get(USES, ())) > _MOST_USED:
        own[USES] = [ANY]
    if vectors_in(facts):
        own[UNINDEXED] = "waiting"
    plain = next((_plain(facts[name].value[1]["verdict"]) for name in _verdicts_in(record, facts)), {})
    parts = enumerate(packed(record, facts, seen).items())
    return [
        Row(name, record.kind_name, data, own, plain={} if place else plain) for place, (name, data) in parts
    ]


def _all_keys(record: Stored) -> list[str]:
    givers = [name for each in getattr(record, record.judgements, ()) for name in each.episodes]
    return [*record.removal_keys(), *record.sharers(), *_verdict_keys(record, givers)]


def _verdict_keys(record: Stored, episodes: Sequence[str]) -> list[str]:
    return [verdicts_key(episode_row(record.scope, name)) for name in episodes]


def _vector_text(vector: Vector | None) -> str | None:
    return None if vector is None else base64.b64encode(vector.astype("<f2").tobytes()).decode()


def _verdicts_in(record: Stored, facts: Facts) -> list[str]:
    start = f"{record.judgements} "
    return [name for name, fact in facts.items() if name.startswith(start) and fact.value is not None]


def _plain(verdict: Mapping[str, object]) -> dict[str, str | float | bool]:
    plain: dict[str, str | float | bool] = {}
    if isinstance(correctness := verdict.get("correctness"), bool):
        plain["correctness"] = correctness
    for name in ("score", "out_of"):
        if isinstance(number := verdict.get(name), int | float):
            plain[name] = float(number)
    if isinstance(comment := verdict.get("comment"), str):
        plain["comment"] = comment.encode()[:_COMMENT_BYTES].decode(errors="ignore")
    return plain


def _whose(tags: Tags) -> dict[str, str | Sequence[str]]:
    return {name: tags[name] for name in ("scope", "owner")}


def _gained(name: str, tags: Tags, others: Tags) -> str | Sequence[str]:
    """Return the items of the list `tags[name]` that `others[name]` lacks.

    For a string tag, return the string if it differs from the one in `others`, or else "".
    """
    if isinstance(value := tags[name], str):
        return "" if value == others.get(name) else value
    known = set(others.get(name, ()))
    return [each for each in value if each not in known]


_CALL_BYTES = 3_000_000
_ABANDONED_SECONDS = 86_400


def commit(reader: Reader, tx: Transaction) -> None:
    """Store all of a transaction's changes or none, then delete the database rows that they replace.

    The caller must hold the store's write lock.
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
    """Store migrated records at version 0, so that any other write or removal overrides them.

    Repeating the call adds nothing. If it is interrupted, each record is either complete or absent.
    """
    rows = [row for put in puts for row in original_rows(put)]
    for call in _calls(rows) if rows else ():
        reader.put(reader.view(fresh=False), call)


def finish_sweeps(tx: Transaction) -> None:
    """Delete the database rows left behind by interrupted removals and by writes that never completed.

    It is safe for any process to call this at any time.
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
    """Physically delete the database rows that reads have found to belong to removed data.

    An example is a write to a run that reached the store after that run was forgotten.
    """
    names = [view.with_dead_rows.pop() for _ in range(len(view.with_dead_rows))]
    _delete(view, [row for held in view.held(names).values() for row in held.dead], (), is_private=True)


def _new_sweep(
    now: float, rows: Sequence[str], *, vectors: Sequence[tuple[str, str]] = (), batch: str = ""
) -> StoredSweep:
    name = f"z{secrets.token_hex(8)}"
    return StoredSweep(id=name, created=now, rows=tuple(rows), vectors=tuple(vectors), batch=batch)


def _put_together(reader: Reader, view: View, rows: Sequence[Row]) -> None:
    """Store database rows so that readers see all of them or none, even if that takes several requests.

    Readers ignore the rows until the last request stores a "complete" marker. The first request stores a list
    of the rows, so that they can be deleted if the marker never arrives.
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
