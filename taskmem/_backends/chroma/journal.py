"""The journal's rows in Chroma, which lists records in the order of their arrival."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from taskmem._backends.chroma import codec
from taskmem._backends.chroma.engine import QUOTA_RECORDS, Engine, Metadata
from taskmem._backends.chroma.layout import Layout
from taskmem._backends.chroma.tables import Record, all_ids, write_records
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.rows import Row, closes

Rounds: TypeAlias = Mapping[int, tuple[Row, ...]]

_NUMBER = "_r"


def read(engine: Engine, layout: Layout, known: Rounds) -> Rounds:
    """The first round that is not folded and, if it is closed, the next. Only new rows are asked for."""
    rounds = {}
    for number in (layout.round, layout.round + 1):
        rows = rounds[number] = _tail(engine, layout, number, known.get(number, ()))
        if not any(map(closes, rows)):
            break
    return rounds


def only_grew(before: Rounds, after: Rounds) -> bool:
    """Whether writes have only joined an open round. Any change to the tables or the label ends the round."""
    return before.keys() == after.keys() and all(
        0 < len(before[number]) <= len(rows) < len(before[number]) + QUOTA_RECORDS - 1  # Read in one request.
        and rows[0] is before[number][0]
        and all(row.tags.get("kind") == "write" for row in rows)
        for number, rows in after.items()
    )


def append(engine: Engine, layout: Layout, number: int, rows: Sequence[Row]) -> None:
    """A row's parts go first, so a write that is cut short shows nothing."""
    records = []
    for row in rows:
        _, record, parts = codec.encode(row, b"", None)
        records += [Record(id, b"", {**part, _NUMBER: number}) for id, part in parts.items()]
        records.append(Record(row.id, b"", {**record, "round": str(number), _NUMBER: number}))
    write_records(engine, "upsert", layout.make("journal", number).id, records)


def drop(engine: Engine, layout: Layout) -> None:
    """Delete the rounds that are folded, with any rows that reached them late."""
    layout.drop_old_journal()
    if found := layout.find("journal", last := layout.round - 1):
        for ids in batches(all_ids(engine, found.id, {_NUMBER: {"$lte": last}}), QUOTA_RECORDS):
            engine.delete(found.id, ids)


def _tail(engine: Engine, layout: Layout, number: int, known: tuple[Row, ...]) -> tuple[Row, ...]:
    if not (found := layout.find("journal", number, again=True)):
        return ()
    start, records = max(len(known) - 1, 0), dict[str, Metadata]()
    while True:
        records |= (page := engine.page(found.id, {"round": str(number)}, start + len(records)))
        if len(page) < engine.id_page:
            break
    if known and next(iter(records), None) != known[-1].id:  # As after a restore from a backup.
        return _tail(engine, layout, number, ())
    new = list(records.items())[bool(known) :]
    return (*known, *(_row(engine, found.id, id, record) for id, record in new))


def _row(engine: Engine, collection: str, id: str, record: Metadata) -> Row:
    """A damaged row keeps its place, and has no payload."""
    try:
        parts: dict[str, Metadata] = {}
        for ids in batches(codec.part_ids(record), 50):
            parts |= engine.get(collection, ids)
        return codec.decode(id, record, parts).row
    except (KeyError, ValueError):
        return Row(id, b"", record)
