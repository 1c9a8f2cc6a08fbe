"""What a write does to each record, in a form that can be applied on top of other writes.

Many runs take and judge the same step at once, so a change to a step, note or rule holds only the
fields that differ: a list as what left and what joined it. Any other change
replaces its record, and so claims it: of two writes with one claim, the second is done again.
"""

import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, TypeAlias

import numpy as np

from taskmem._core.model.protocols import Vector
from taskmem._core.storage.rows import Row, Table
from taskmem._core.storage.schema import KINDS, Credited, Stored, StoredStep, adapter, from_row, to_row

Key: TypeAlias = tuple[Table, str]

_LISTS = frozenset({"verdicts", "ends", "outcomes", "labels"})


@dataclass(eq=False, slots=True)
class Change:
    label: str
    id: str
    verb: Literal["put", "edit", "delete"]
    scope: str = ""
    claims: Sequence[str] = ()
    data: bytes = b""
    """The payload of a record that is put, or an edit as JSON."""
    vector: Vector | None = None
    result: tuple[bytes, Stored | None] | None = field(default=None, repr=False)
    """What it was last found to make of which stored payload."""

    @property
    def kind(self) -> type[Stored]:
        return KINDS[self.label]

    def applied_to(self, record: Stored | None) -> Stored | None:
        if self.verb == "put":
            return from_row(self.kind, Row(self.id, self.data, {}))
        if self.verb == "delete" or record is None:
            return None
        fields = _fields(record)
        for name, edit in json.loads(self.data).items():
            if name in fields:  # The journal of an earlier format may edit fields that are gone.
                fields[name] = _edited(name, fields[name], edit)
        edited: Stored = adapter(self.kind).validate_python(fields)
        return edited


def change_to(record: Stored, before: Stored | None, vector: Vector | None) -> Change:
    """`before` matters only for a step, note or rule."""
    if not isinstance(record, Credited) or not isinstance(before, Credited):
        # What is written about an episode stands only if the episode is still as its writer saw it.
        episode = record.tags().get("episode") if record.label != "state" else None
        claims = [record.id, *([episode] if isinstance(episode, str) else [])]
        return Change(
            record.label, record.id, "put", record.scope.key, claims, to_row(record).payload, vector
        )
    old, new = _fields(before), _fields(record)
    edits = {
        name: _edit(name, old[name], value)
        for name, value in new.items()
        if _items(value) != _items(old[name])
    }
    claims = [] if isinstance(record, StoredStep) else [record.id]
    return Change(
        record.label, record.id, "edit", record.scope.key, claims, json.dumps(edits).encode(), vector
    )


def pack(head: Sequence[Any], changes: Iterable[Change]) -> bytes:
    """A journal row's payload: compressed JSON, then the records and vectors that it lists."""
    listed, blobs = [], []
    for each in changes:
        halves = b"" if each.vector is None else each.vector.astype("<f2").tobytes()
        edit, payload = (each.data.decode(), b"") if each.verb == "edit" else ("", each.data)
        listed.append(
            [each.label, each.id, each.verb, each.scope, each.claims, edit, len(payload), len(halves)]
        )
        blobs += [payload, halves]
    return zlib.compress(json.dumps([head, listed]).encode(), 1) + b"".join(blobs)


def unpack(payload: bytes) -> tuple[list[Any], list[Change]]:
    reader = zlib.decompressobj()
    head, listed = json.loads(reader.decompress(payload))
    changes, blobs, at = [], reader.unused_data, 0
    for label, id, verb, scope, claims, edit, size, cut in listed:
        vector = np.frombuffer(blobs, "<f2", cut // 2, at + size).astype(np.float32) if cut else None
        changes.append(Change(label, id, verb, scope, claims, edit.encode() or blobs[at : at + size], vector))
        at += size + cut
    return head, changes


def _fields(record: Stored) -> dict[str, Any]:
    return dict(adapter(type(record)).dump_python(record, mode="json"))


def _items(value: Any) -> Any:
    """A mapping as a list, since its order counts."""
    return [list(pair) for pair in value.items()] if isinstance(value, dict) else value


def _edit(name: str, old: Any, new: Any) -> list[Any]:
    if name in _LISTS:
        was, now = _items(old), _items(new)
        # What stays must stay in order, so an item that moves leaves and joins again.
        remaining = iter(was)
        kept = next((at for at, item in enumerate(now) if item not in remaining), len(now))
        edit = ["swap", [item for item in was if item not in now[:kept]], now[kept:]]
        if _items(_edited(name, old, edit)) == now:
            return edit
    return ["set", new]


def _edited(name: str, value: Any, edit: Sequence[Any]) -> Any:
    if edit[0] != "swap":
        return edit[1]
    items = [item for item in _items(value) if item not in edit[1] and item not in edit[2]] + edit[2]
    if name != "verdicts":
        return dict(items) if isinstance(value, dict) else items
    items.sort(key=lambda judgement: judgement["at"])  # A verdict that two gave at once is kept once.
    return [[*same][-1] for _, same in groupby(items, key=lambda judgement: judgement["verdict"])]
