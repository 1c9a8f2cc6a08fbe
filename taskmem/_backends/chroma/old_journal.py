"""Reads the journal of format 2: the writes that release 0.2.0 had not yet folded into its tables."""

import json
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from taskmem._core.runtime.log import warn
from taskmem._core.storage.schema import DICTIONARY, Judgement, adapter


class Change(NamedTuple):
    label: str
    id: str
    verb: str
    """"put", "edit" or "delete"."""
    data: bytes
    """The payload of a record that is put, or an edit as JSON."""
    halves: bytes
    """The new vector as 16-bit floats, if there is one."""
    claims: Sequence[str]


def counted_changes(rows: Sequence[tuple[str, bytes]]) -> Iterator[Change]:
    """The changes that took effect, given the kind and payload of each row of a round in order of arrival.

    A write did not count after a "hold" or the "close", or if it claimed a record that a row which it had
    not seen had claimed. Its writer then sent it again.
    """
    read = [(kind, *_unpacked(payload)) for kind, payload in rows]
    if any(seen > place for place, (_, seen, _) in enumerate(read)):  # The server has not kept their order.
        read.sort(key=lambda row: (row[0] == "close", row[1]))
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


def fields_in(payload: bytes) -> dict[str, Any] | None:
    """A record's JSON, or None if it is damaged."""
    try:
        return dict(json.loads(zlib.decompressobj(wbits=-15, zdict=DICTIONARY).decompress(payload)))
    except (zlib.error, TypeError, ValueError):
        return None


def edited(fields: dict[str, Any], edits: bytes) -> dict[str, Any]:
    """An edit sets a field, swaps the items of a list, or adds to a count. Counts are no longer stored."""
    fields = dict(fields)
    for name, (verb, *values) in json.loads(edits).items():
        if verb == "set":
            fields[name] = values[0]
        elif verb == "swap" and (items := _swapped(name, fields.pop(name, []), *values)):
            fields[name] = dict(items) if isinstance(items[0], list) else items
    return fields


def _swapped(name: str, value: Any, left: list[Any], joined: list[Any]) -> list[Any]:
    if name == "verdicts":  # A payload leaves out defaults, and an edit spells them out.
        judgements = adapter(list[Judgement])
        value = judgements.dump_python(judgements.validate_python(value), mode="json")
    items = [*map(list, value.items())] if isinstance(value, dict) else value
    items = [item for item in items if item not in left and item not in joined] + joined
    if name != "verdicts":
        return items
    items.sort(key=lambda judgement: judgement["at"])
    return [[*same][-1] for _, same in groupby(items, key=lambda judgement: judgement["verdict"])]


def _unpacked(payload: bytes) -> tuple[int, list[Change]]:
    """How many rows of its round the writer had seen, and its changes."""
    reader = zlib.decompressobj()
    try:
        (seen, _), listed = json.loads(reader.decompress(payload))
    except (ValueError, zlib.error):
        warn("A row of the old store's journal is damaged, and its write is left out.")
        return 0, []
    changes, blobs, at = [], reader.unused_data, 0
    for label, id, verb, _, claims, edit, size, cut in listed:
        data, halves = edit.encode() or blobs[at : at + size], blobs[at + size : at + size + cut]
        changes.append(Change(label, id, verb, data, halves, claims))
        at += size + cut
    return seen, changes
