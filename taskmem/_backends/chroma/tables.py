"""A store's tables on any Chroma engine."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from taskmem._backends.chroma import codec
from taskmem._backends.chroma.codec import Entry
from taskmem._backends.chroma.engine import QUOTA_RECORDS, Engine, Filter, Metadata, Verb
from taskmem._backends.chroma.layout import Layout
from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Where
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.rows import SEARCHED, USES, DamagedError, Row, Table

_BATCH_CHARACTERS = 200_000
_PREDICATES = 8
_CANDIDATES = 48
_TWIN = 0.001


class Record(NamedTuple):
    id: str
    halves: bytes
    metadata: Metadata


class Tables:
    def __init__(self, engine: Engine, layout: Layout) -> None:
        self.engine, self.layout = engine, layout

    def entries(self, table: Table, ids: Iterable[str]) -> dict[str, Entry]:
        """The stored rows among `ids`."""
        found = {}
        for id, record in self.records(table, ids):
            entry = self.decode(id, record)
            # On a server, a writer may have replaced the record and its parts between our two reads.
            for _, newer in self.records(table, [] if entry else [id]):
                entry = self.decode(id, newer)
                if not entry:
                    raise DamagedError(
                        f"Record {id} in {self.engine.location} is damaged. Run: taskmem check"
                    )
            if entry:
                found[id] = entry
        return found

    def records(self, table: Table, ids: Iterable[str]) -> Iterator[tuple[str, Metadata]]:
        for batch in batches(dict.fromkeys(ids), QUOTA_RECORDS):
            if collection := self.layout.find(table):
                yield from self.engine.get(collection.id, batch).items()

    def readable(self, table: Table, ids: Sequence[str]) -> dict[str, Entry]:
        """Like `entries`, without the damaged: one bad record must not end recall for all its neighbours."""
        try:
            return self.entries(table, ids)
        except DamagedError:
            return {
                id: entry for id, record in self.records(table, ids) if (entry := self.decode(id, record))
            }

    def ids(self, table: Table, where: Where, limit: int | None = None) -> list[str]:
        if not (collection := self.layout.find(table)) or not all(where.values()):
            return []
        found: dict[str, None] = {}
        for each in _filters(where):
            some = self.engine.ids(collection.id, each, limit, 0) if limit else None
            found |= dict.fromkeys(all_ids(self.engine, collection.id, each) if some is None else some)
        return list(found)

    def missed(self, table: Table, ids: Sequence[str]) -> list[str]:
        """The rows that the index leaves out of the answer to their own vector, for ones that are farther."""
        halves = {
            id: codec.halves_of(each) for id, each in self.records(table, ids) if codec.MISSED not in each
        }
        vectors = {id: codec.unpack(each) for id, each in halves.items() if each}
        if not vectors:
            return []
        answers = self.engine.distances(self.layout.make(table).id, list(vectors.values()), _CANDIDATES)
        # One whose twins fill the answer is not missed: a search has no way to prefer it.
        return [
            id
            for id, near in zip(vectors, answers, strict=True)
            if id not in near and (len(near) < _CANDIDATES or max(near.values()) > _TWIN)
        ]

    def mend(self, table: Table, ids: Sequence[str]) -> None:
        """Mark rows to be searched exactly. Indexing them again would cut the links to others."""
        self.layout.revise()
        marks = [Record(id, b"", {codec.MISSED: record["scope"]}) for id, record in self.records(table, ids)]
        write_records(self.engine, "update", self.layout.make(table).id, marks)

    def put(self, table: Table, rows: Sequence[Row]) -> dict[str, Entry]:
        """Write rows, and return them as stored."""
        if not (latest := {row.id: row for row in rows}):
            return {}
        old, edition = self.readable(table, list(latest)), self.layout.revise()
        stored: dict[str, Entry] = {}
        moved: list[Record] = []
        kept: list[Record] = []
        for id, row in latest.items():
            before = old.get(id)
            halves = _halves(table, row, before)
            stored[id], metadata, parts = codec.encode(row, halves, before)
            self._put_parts(parts)
            if halves and not (before and before.is_found_like(stored[id])):
                metadata = {**metadata, codec.EDITION: edition}
            (kept if before and before.halves == halves else moved).append(Record(id, halves, metadata))
        # Indexing one row again is cheaper than a second write, but cuts links that a search needs.
        if moved and len(kept) == 1 and table not in SEARCHED:
            moved, kept = kept + moved, []
        write_records(self.engine, "upsert", self.layout.make(table).id, moved)
        write_records(self.engine, "update", self.layout.make(table).id, kept)
        self._delete_parts(part for id in old for part in old[id].parts if part not in stored[id].parts)
        return stored

    def delete(self, table: Table, ids: Sequence[str]) -> None:
        """Parts go first, so that a repeat still finds what is left of them."""
        self.layout.revise()
        for batch in batches(ids, self.engine.write_batch):
            if (found := dict(self.records(table, batch))) and (collection := self.layout.find(table)):
                self._delete_parts(part for record in found.values() for part in _parts_of(record))
                self.engine.delete(collection.id, list(found))

    def reindex(self, vectors: Mapping[Table, Mapping[str, ArrayLike]], manifest: Mapping[str, Any]) -> None:
        """Copy the searched tables with new vectors, then switch to the copies and manifest in one write."""
        layout, current = self.layout, self.layout.generation
        layout.drop(SEARCHED, current - 1)  # What a reindex that was killed may have left.
        layout.drop(SEARCHED, current + 1)
        live_parts = {
            part for _, record in self.records("ledger", self.ids("ledger", {})) for part in _parts_of(record)
        }
        for table in SEARCHED:
            for batch in batches(self.ids(table, {}), QUOTA_RECORDS):
                entries, records = Tables.entries(self, table, batch), []
                for id in batch:
                    entry, metadata, parts = codec.encode(
                        entries[id].row, codec.pack(vectors[table][id]), None
                    )
                    records.append(Record(id, entry.halves, metadata))
                    live_parts.update(parts)
                    self._put_parts(parts)
                write_records(self.engine, "upsert", layout.make(table, current + 1).id, records)
        layout.generation = current + 1
        layout.commit(manifest)
        layout.drop(SEARCHED, current)
        if spilled := layout.find("parts"):
            self._delete_parts(set(all_ids(self.engine, spilled.id, None)) - live_parts)

    def decode(self, id: str, record: Metadata) -> Entry | None:
        parts: dict[str, Metadata] = {}
        for batch in batches(_parts_of(record), 50):
            if collection := self.layout.find("parts"):
                parts |= self.engine.get(collection.id, batch)
        try:
            return codec.decode(id, record, parts)
        except (KeyError, ValueError):
            return None

    def _put_parts(self, parts: Mapping[str, Metadata]) -> None:
        if records := [Record(id, b"", values) for id, values in parts.items()]:
            write_records(self.engine, "upsert", self.layout.make("parts").id, records)

    def _delete_parts(self, parts: Iterable[str]) -> None:
        for batch in batches(parts, self.engine.write_batch):
            if collection := self.layout.find("parts"):
                self.engine.delete(collection.id, batch)


def all_ids(engine: Engine, collection: str, where: Filter, start: int = 0) -> list[str]:
    ids: list[str] = []
    while len(page := engine.ids(collection, where, engine.id_page, start + len(ids))) == engine.id_page:
        ids += page
    return ids + page


def write_records(engine: Engine, verb: Verb, collection: str, records: Sequence[Record]) -> None:
    for batch in _small_batches(records, engine.write_batch):
        vectors = [codec.indexed(each.id, each.halves) for each in batch] if verb == "upsert" else None
        engine.write(
            verb, collection, [each.id for each in batch], vectors, [each.metadata for each in batch]
        )


def _filters(where: Where) -> Iterator[Filter]:
    """One filter, or for many USES several, since a filter may have only a few terms."""
    terms = [{tag: {"$in": list(values)}} for tag, values in where.items() if tag != USES]
    for used in batches([*where[USES], codec.ANY], _PREDICATES - len(terms)) if USES in where else [[]]:
        either = [{USES: {"$contains": id}} for id in used]
        yield _joined("$and", [*terms, *filter(None, [_joined("$or", either)])])


def _joined(operator: str, terms: Sequence[Filter]) -> Filter:
    return {operator: terms} if len(terms) > 1 else next(iter(terms), None)


def _halves(table: Table, row: Row, before: Entry | None) -> bytes:
    if table not in SEARCHED:
        return b""
    if row.vector is None and before:
        return before.halves
    if row.vector is None or not row.vector.size or not np.isfinite(row.vector).all():
        raise StoreError(f"Row {row.id} cannot be added to the {table} without a vector of finite numbers.")
    return codec.pack(row.vector)


def _parts_of(record: Metadata) -> tuple[str, ...]:
    try:
        return codec.part_ids(record)
    except (KeyError, ValueError):  # A damaged record can still be deleted.
        return ()


def _small_batches(records: Sequence[Record], limit: int) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += sum(len(value) for value in record.metadata.values() if isinstance(value, str))
        if len(batch) == limit or size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
