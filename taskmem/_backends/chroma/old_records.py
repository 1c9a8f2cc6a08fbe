"""Reads a store that an earlier release wrote (format 1 or 2), so that it can be migrated.

The collections `NAME.steps.N`, `NAME.notes.N` and `NAME.rules.N` held the records with vectors, and `NAME`
all others. What did not fit one of Chroma's records went into `NAME.parts`. Format 2 first wrote each change
to a journal, `NAME.journal.N`, in numbered batches called rounds, so the latest changes may be only there.
"""

import binascii
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from taskmem._backends.chroma.engine import Metadata
from taskmem._backends.chroma.rows import Layout, joined_base64
from taskmem._core.errors import StoreError
from taskmem._core.migrate.records import current_fields
from taskmem._core.model.protocols import Vector
from taskmem._core.runtime.log import warn
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.rows import Tags
from taskmem._core.storage.schema import DICTIONARY, KINDS, Judgement, Stored, adapter
from taskmem._core.storage.transaction import unpacked

_SEARCHED = ("step", "note", "rule")
_ROUNDS_A_COLLECTION = 64


class OldRecord(NamedTuple):
    id: str
    record: Stored | None
    """None if it is damaged."""
    vector: Vector | None
    tags: Tags


class _Change(NamedTuple):
    label: str
    id: str
    round: int
    verb: str
    """One of "put", "edit" and "delete"."""
    data: bytes
    """The compressed record of a put, or the JSON of an edit."""
    vector: bytes
    """The new vector as 16-bit floats, if there is one."""
    claims: Sequence[str]


class OldStore:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._engine, self._root = layout, layout.engine, layout.make("")
        label = self._root.metadata
        try:
            self._generation, self._round = int(label["generation"]), int(label.get("round", 0))
            self.manifest = json.loads("".join(label[f"m{n}"] for n in range(label.get("m", 0))) or "{}")
        except (KeyError, TypeError, ValueError):
            raise StoreError(
                f"The metadata of the collection '{self._root.name}' is damaged, so the store cannot be "
                "migrated. It was left untouched. Restore a backup, or import an export into a new store."
            ) from None

    def pages(self) -> Iterator[tuple[str, list[OldRecord]]]:
        """Yield the old store's records in batches of one kind, such as `("step", [...])`."""
        for label in KINDS:
            places = dict.fromkeys(
                self.ids_in_root([label]), self._root.id
            )  # Format 1's rules are there too.
            if label in _SEARCHED and (table := self._layout.find(f"{label}s.{self._generation}")):
                places |= dict.fromkeys(self._engine.select_all(table.id, None), table.id)
            for ids in batches({**places, **self._journal[label]}, 128):
                stored: dict[str, Metadata] = {}
                for collection in {places[id] for id in ids if id in places}:
                    stored |= self._engine.get(collection, [id for id in ids if places.get(id) == collection])
                yield label, [*filter(None, (self._record(label, id, stored.get(id)) for id in ids))]

    def ids_in_root(self, kinds: Sequence[str]) -> list[str]:
        """Return the ids of the old-format records of these kinds in the store's main Chroma collection.

        Records that are already migrated, whose ids contain a slash, are left out.
        """
        found = self._engine.select_all(self._root.id, {"kind": {"$in": list(kinds)}})
        return [id for id in found if "/" not in id]

    def drop_tables(self) -> None:
        """Drop all the old store's Chroma collections except the main one."""
        tables = [f"{label}s.{self._generation + n}" for label in _SEARCHED for n in (-1, 0, 1)]
        journals = [f"journal.{self._round // _ROUNDS_A_COLLECTION + n}" for n in (-2, -1, 0, 1)]
        for suffix in (*tables, *journals, "parts"):
            self._layout.drop(suffix)

    @cached_property
    def _journal(self) -> dict[str, dict[str, list[_Change]]]:
        """The changes in the old store's write-ahead journal, by kind of record and then by record id.

        They come from the journal's current batch of entries and, if that batch is finished, the next batch.
        """
        changes: dict[str, dict[str, list[_Change]]] = defaultdict(lambda: defaultdict(list))
        for number in (self._round, self._round + 1):
            found = self._layout.find(suffix := f"journal.{number // _ROUNDS_A_COLLECTION}")
            records = self._engine.select_all(found.id, {"round": str(number)}, whole=True) if found else {}
            entries = [(each.get("kind", ""), self._decoded(each, suffix)[1]) for each in records.values()]
            for change in _effective_changes(entries, number):
                changes[change.label][change.id].append(change)
            if not any(kind == "close" for kind, _ in entries):
                break
        return changes

    def _record(self, label: str, id: str, stored: Metadata | None) -> OldRecord | None:
        """Return a record with the journal's later changes applied, or None if the journal deleted it."""
        exists, stored = stored is not None, stored or {}
        vector, payload = self._decoded(stored, "parts")
        fields = _fields_in(payload)
        for change in self._journal[label].get(id, ()):
            if change.round > int(stored.get("round", -1)):
                vector = change.vector or vector
                if change.verb != "edit":
                    exists, fields = change.verb == "put", _fields_in(change.data)
                elif fields:
                    _edit(fields, change.data)
        try:
            record = adapter(KINDS[label]).validate_python(current_fields(label, fields))
        except (TypeError, ValueError):
            record = None
        tags = {name: stored[name] for name in ("scope", "owner") if name in stored}
        return OldRecord(id, record, unpacked(vector) if vector else None, tags) if exists else None

    def _decoded(self, record: Metadata, parts_in: str) -> tuple[bytes, bytes]:
        """Return an old record's vector bytes and compressed content. Both are empty if it is damaged.

        `parts_in` names the collection that holds the rest of a long record.
        """
        try:
            cut, size, count, stem = record["_"].split(" ")
            ids = [f"{stem}.{number}" for number in range(int(count))]
            parts = self._engine.get(held.id, ids) if ids and (held := self._layout.find(parts_in)) else {}
            pieces = [record, *(parts[id] for id in ids)]
            data = binascii.a2b_base64("".join(joined_base64(piece, "_") for piece in pieces))
            return (data[: int(cut)], data[int(cut) :]) if len(data) == int(size) else (b"", b"")
        except (KeyError, ValueError):
            return b"", b""


def _effective_changes(entries: Sequence[tuple[str, bytes]], round: int) -> Iterator[_Change]:
    """Yield the changes that took effect in batch number `round` of an old store's write-ahead journal.

    `entries` are (kind, payload) pairs in order of arrival. A write is skipped if it arrived after the batch
    was frozen (by a "hold" or "close" entry), or if it conflicts with a concurrent write. Nothing is lost,
    since clients sent such writes again.
    """
    read = [(kind, *_read_entry(payload, round)) for kind, payload in entries]
    if any(seen > place for place, (_, seen, _) in enumerate(read)):  # The server has not kept their order.
        read.sort(key=lambda entry: (entry[0] == "close", entry[1]))
    claimed: dict[str, int] = {}
    is_held = False
    for place, (kind, seen, changes) in enumerate(read):
        if (is_held := is_held or kind == "hold") and kind == "write":
            continue
        claims = [claim for change in changes for claim in change.claims]
        if all(claimed.get(claim, -1) < seen for claim in claims):
            claimed.update(dict.fromkeys(claims, place))
            yield from changes
        if kind == "close":
            return


def _read_entry(payload: bytes, round: int) -> tuple[int, list[_Change]]:
    """Decode one entry of an old store's write-ahead journal, from the batch numbered `round`.

    Return how many entries of that batch its writer had seen, and the changes that it makes to records.
    """
    reader = zlib.decompressobj()
    try:
        (seen, _), listed = json.loads(reader.decompress(payload))
    except (ValueError, zlib.error):
        warn("A row of the old store's journal is damaged, and its write is left out.")
        return 0, []
    changes, blobs, at = [], reader.unused_data, 0
    for label, id, verb, _, claims, edit, size, cut in listed:
        data, vector = edit.encode() or blobs[at : at + size], blobs[at + size : at + size + cut]
        changes.append(_Change(label, id, round, verb, data, vector, claims))
        at += size + cut
    return seen, changes


def _fields_in(payload: bytes) -> dict[str, Any]:
    """Return a compressed record's fields, or none if it is damaged."""
    try:
        return dict(json.loads(zlib.decompressobj(wbits=-15, zdict=DICTIONARY).decompress(payload)))
    except (zlib.error, TypeError, ValueError):
        return {}


def _edit(fields: dict[str, Any], edits: bytes) -> None:
    """Apply an old journal's JSON edits to a record's `fields`, in place.

    "set" replaces a field, and "swap" removes and adds list items. Edits of counters are ignored, since
    counts are no longer stored.
    """
    for name, (verb, *values) in json.loads(edits).items():
        if verb == "set":
            fields[name] = values[0]
        elif verb == "swap" and (items := _swapped(name, fields.pop(name, []), *values)):
            fields[name] = dict(items) if isinstance(items[0], list) else items


def _swapped(name: str, value: Any, removed: list[Any], added: list[Any]) -> list[Any]:
    if name == "verdicts":  # A stored record leaves out default values, and an edit spells them out.
        judgements = adapter(list[Judgement])
        value = judgements.dump_python(judgements.validate_python(value), mode="json")
    items: list[Any] = [*map(list, value.items())] if isinstance(value, dict) else value
    items = [item for item in items if item not in removed and item not in added] + added
    if name != "verdicts":
        return items
    items.sort(key=lambda judgement: judgement["at"])
    return [[*same][-1] for _, same in groupby(items, key=lambda judgement: judgement["verdict"])]
