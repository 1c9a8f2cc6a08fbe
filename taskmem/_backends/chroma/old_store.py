"""The collections in which formats 1 and 2 kept a store, as the migration reads and then deletes them.

`NAME.steps.N`, `NAME.notes.N` and `NAME.rules.N` held the records with vectors, and `NAME` all others. What
did not fit one of Chroma's records went into `NAME.parts`, and format 2 wrote through `NAME.journal.N`.
"""

import binascii
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count, takewhile
from typing import Any

from taskmem._backends.chroma.engine import Filter, Metadata
from taskmem._backends.chroma.layout import LABEL
from taskmem._backends.chroma.old_journal import Change, counted_changes, edited, fields_in
from taskmem._backends.chroma.rows import ChromaStore
from taskmem._core.errors import StoreError
from taskmem._core.migrate.store import OldRecord, migrate_store
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.embedding import Embedding
from taskmem._core.storage.nearest import unpacked
from taskmem._core.storage.reader import Reader
from taskmem._core.storage.schema import FORMAT, GONE_KINDS, KINDS

_SEARCHED = ("step", "note", "rule")
_ROUNDS_A_COLLECTION = 64
_PAGE = 128


def migrate(reader: Reader, embedding: Embedding) -> None:
    assert isinstance(reader.store, ChromaStore)
    migrate_store(OldCollections(reader.store), reader, embedding)


class OldCollections:
    """`OldStore` documents the methods."""

    def __init__(self, store: ChromaStore) -> None:
        self._store, self._layout, self._engine = store, store.layout, store.layout.engine
        self._root = self._layout.make("")
        self._read_label(self._root.metadata)

    def shut_out_earlier_releases(self) -> None:
        self._layout.look_again()  # The label that this process knows may be from long ago.
        if "m" not in (label := self._layout.make("").metadata):
            raise StoreError("Another client has migrated the store meanwhile. Try again.")
        self._read_label(label)
        self._engine.relabel(self._root.id, {**label, "taskmem": FORMAT})

    def pages(self, label: str) -> Iterator[Sequence[OldRecord]]:
        table = self._layout.find(f"{label}s.{self._generation}") if label in _SEARCHED else None
        places = dict.fromkeys(self._in_root([label]), self._root.id)  # Format 1 kept its rules there too.
        places |= dict.fromkeys(self._ids(table.id, None), table.id) if table else {}
        changes = self._journal[label]
        for ids in batches({**places, **changes}, _PAGE):
            stored: dict[str, Metadata] = {}
            for collection in {places[id] for id in ids if id in places}:
                stored |= self._engine.get(collection, [id for id in ids if places.get(id) == collection])
            yield [*filter(None, (self._record(id, stored.get(id), changes.get(id, ())) for id in ids))]

    def delete(self) -> None:
        """A reindex or a fold that was killed may have left collections beside those in use."""
        tables = [f"{label}s.{self._generation + n}" for label in _SEARCHED for n in (-1, 0, 1)]
        journals = [f"journal.{self._round // _ROUNDS_A_COLLECTION + n}" for n in (-2, -1, 0, 1)]
        for suffix in (*tables, *journals, "parts"):
            self._layout.drop(suffix)
        ids = ["-"]  # Even with no record to delete, the dropped text must leave the files.
        while ids:  # A listing skips records while another client deletes some.
            self._store.delete(ids, is_private=True)
            ids = self._in_root([*KINDS, *GONE_KINDS])
        self._engine.relabel(self._root.id, LABEL)
        self._layout.look_again()

    def _read_label(self, label: Metadata) -> None:
        try:
            self._generation, self._round = int(label["generation"]), int(label.get("round", 0))
            text = "".join(label[f"m{n}"] for n in range(label.get("m", 0)))
            self.manifest: Metadata = json.loads(text or "{}")
        except (KeyError, TypeError, ValueError):
            raise StoreError(
                f"The metadata of the collection '{self._root.name}' is damaged, so the store cannot be "
                "migrated. It was left untouched. Restore a backup, or import an export into a new store."
            ) from None

    @cached_property
    def _journal(self) -> dict[str, dict[str, list[tuple[int, Change]]]]:
        """By kind and record, the changes with their rounds. The second counts once the first is closed."""
        changes: dict[str, dict[str, list[tuple[int, Change]]]] = defaultdict(lambda: defaultdict(list))
        for number in (self._round, self._round + 1):
            found = self._layout.find(suffix := f"journal.{number // _ROUNDS_A_COLLECTION}")
            records = self._round_in(found.id, number) if found else {}
            rows = [(each.get("kind", ""), self._decoded(each, suffix)[1]) for each in records.values()]
            for change in counted_changes(rows):
                changes[change.label][change.id].append((number, change))
            if not any(kind == "close" for kind, _ in rows):
                break
        return changes

    def _round_in(self, collection: str, number: int) -> dict[str, Metadata]:
        ids = self._ids(collection, {"round": str(number)})
        found = {
            id: r for some in batches(ids, _PAGE) for id, r in self._engine.get(collection, some).items()
        }
        return {id: found[id] for id in ids if id in found}

    def _record(
        self, id: str, stored: Metadata | None, changes: Sequence[tuple[int, Change]]
    ) -> OldRecord | None:
        """A stored record with those of the journal's changes that it has not been given yet."""
        exists, stored = stored is not None, stored or {}
        halves, payload = self._decoded(stored, "parts")
        fields: dict[str, Any] | None = fields_in(payload)
        for change in (change for number, change in changes if number > int(stored.get("round", -1))):
            halves = change.halves or halves
            if change.verb != "edit":
                exists, fields = change.verb == "put", fields_in(change.data)
            elif fields:
                fields = edited(fields, change.data)
        tags = {name: stored[name] for name in ("scope", "owner") if name in stored}
        return OldRecord(id, fields, unpacked(halves) if halves else None, tags) if exists else None

    def _decoded(self, record: Metadata, parts_in: str) -> tuple[bytes, bytes]:
        """A record's vector and its payload. Both are empty if it is damaged."""
        try:
            cut, size, parts, stem = record["_"].split(" ")
            pieces = [record]
            for ids in batches((f"{stem}.{n}" for n in range(int(parts))), 50):
                found = self._engine.get(held.id, ids) if (held := self._layout.find(parts_in)) else {}
                pieces += [found[id] for id in ids]
            data = binascii.a2b_base64("".join(map(_base64_in, pieces)))
            return (data[: int(cut)], data[int(cut) :]) if len(data) == int(size) else (b"", b"")
        except (KeyError, ValueError):
            return b"", b""

    def _in_root(self, kinds: Sequence[str]) -> list[str]:
        """The old records among the new rows, whose ids all have a slash."""
        return [id for id in self._ids(self._root.id, {"kind": {"$in": list(kinds)}}) if "/" not in id]

    def _ids(self, collection: str, where: Filter) -> list[str]:
        """A server that keeps no order repeats records in its pages. They are read until none is missing."""
        found: dict[str, Metadata] = {}
        while True:
            total = 0
            while page := self._engine.select(collection, where, self._engine.page, total, False):
                found |= page
                total += len(page)
            if len(found) >= total:
                return [*found]


def _base64_in(record: Metadata) -> str:
    return "".join(record[key] for key in takewhile(record.__contains__, (f"_{n}" for n in count())))
