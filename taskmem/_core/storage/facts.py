"""Splits a record into facts, and puts the record together again from any set of them.

A fact is a name and a value, such as a step's result or one of its verdicts. Each fact has a stamp: a version
number, one above the highest that its writer had read for the record, and then the writer's clock. Of two
facts with the same name the higher stamp wins, so facts can arrive in any order and any number of times.
"""

import hashlib
import json
import secrets
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from pydantic_core import from_json

from taskmem._core.storage.rows import Row, record_of
from taskmem._core.storage.schema import ALL_KINDS, DICTIONARY, S, Stored, adapter

BODY = "body"
"""The name of the fact that holds all of a record's fields except its `groups` and `lists`.

A record without this fact does not exist.
"""
VECTOR = "vector "
"""The prefix of the name of a fact that holds a record's vector. The name of the index follows it."""

Stamp: TypeAlias = tuple[int, int]
"""A fact's version number, and the time of writing in microseconds."""


class Fact(NamedTuple):
    stamp: Stamp
    value: Any
    """The value as JSON. For an item of a list it is `[position, item]`, or None once the item was removed.
    """


Facts: TypeAlias = Mapping[str, Fact]


def joined(parts: Iterable[Facts]) -> dict[str, Fact]:
    """Merge several sets of a record's field values (facts), keeping the newest version of each."""
    facts: dict[str, Fact] = {}
    for part in parts:
        for name, fact in part.items():
            if name not in facts or fact.stamp >= facts[name].stamp:
                facts[name] = fact
    return facts


def derived(kind: type[S], facts: Facts) -> S | None:
    """Build a record of this kind from its stored field values (`facts`).

    Return None if the main fields (BODY) are missing. Raise ValueError if a value is invalid.
    """
    if BODY not in facts:
        return None
    values: dict[str, Any] = {}
    for name in _groups(kind.kind_name):
        values |= facts[name].value if name in facts else {}
    for field in kind.lists:
        items = [facts[name].value for name in _listed(field, facts)]
        if field == kind.judgements:
            items = _given_once(items)
        if items:
            listed = [item for _, item in items]
            values[field] = dict(listed) if field in kind.mappings else listed
    record: S = adapter(kind).validate_python(values)
    return record


def _given_once(judgements: Iterable[Any]) -> list[Any]:
    """Merge equal verdicts that two writers stored at the same time into one, which names both their runs."""
    found: dict[tuple[int, str], Any] = {}
    for place, item in judgements:
        if twin := found.get(key := (place, str(item["verdict"]))):
            item = {
                **item,
                "episodes": [*dict.fromkeys((*twin.get("episodes", ()), *item.get("episodes", ())))],
            }
        found[key] = item
    return [(place, item) for (place, _), item in found.items()]


def differences(record: Stored, before: Stored | None, known: Facts) -> dict[str, Any]:
    """Return the field values and list items that must be written to turn the record `before` into `record`.

    `known` maps storage names to the stored values of `before`. The result uses the same kind of names.
    """
    kind = type(record)

    def differs(names: Iterable[str]) -> bool:
        return before is None or any(getattr(record, name) != getattr(before, name) for name in names)

    groups = {name: members for name, members in _groups(kind.kind_name).items() if differs(members)}
    lists = [field for field in kind.lists if differs([field])]
    wanted = {*lists, *(field for members in groups.values() for field in members)}
    dumped = adapter(kind).dump_python(record, mode="json", include=wanted, exclude_defaults=True)
    changed: dict[str, Any] = {}
    for name, members in groups.items():
        value = {field: dumped[field] for field in members if field in dumped}
        if value != (known[name].value if name in known else {}):
            changed[name] = value
    for field in lists:
        changed |= _list_differences(field, dumped.get(field, ()), known)
    return changed


def _list_differences(field: str, items: Any, known: Facts) -> dict[str, Any]:
    """Return the writes that change a record's list `field` from its stored value (in `known`) to `items`.

    Each list item is stored separately as `[position, item]`, or as None once removed. The first new or moved
    item, and every item after it, gets a new position.
    """
    was, now = _listed(field, known), dict(_named(field, items))
    changed: dict[str, Any] = {name: None for name in was if name not in now}
    place = known[was[-1]].value[0] if was else 0
    remaining = iter(was)
    for name, item in now.items():
        is_in_order = name in remaining
        if not is_in_order:
            changed[name] = [place := place + 1, item]
        elif item != known[name].value[1]:
            changed[name] = [known[name].value[0], item]
    return changed


def _listed(field: str, facts: Facts) -> list[str]:
    """Return the names under which the items of a record's list `field` are stored, in the list's order."""
    start = f"{field} "
    names = [name for name, fact in facts.items() if name.startswith(start) and fact.value is not None]
    return sorted(names, key=lambda name: (facts[name].value[0], facts[name].stamp, name))


def _named(field: str, items: Any) -> Iterator[tuple[str, Any]]:
    """Yield `(name, item)` for each item of a record's list `field`, with the name to store the item under.

    The name holds a hash of the item, so it reveals no text after the item is removed.
    """
    is_mapping, seen = isinstance(items, dict), Counter[bytes]()
    for item in map(list, items.items()) if is_mapping else items:
        text = json.dumps(item[0] if is_mapping else item).encode()
        seen[text] += 1
        yield f"{field} {zlib.crc32(text, seen[text]):x}{zlib.adler32(text):x}", item


@cache
def _groups(label: str) -> dict[str, tuple[str, ...]]:
    """Return which fields of a kind of record, such as "step", are stored together, by each group's name.

    List fields are left out, since each of their items is stored separately.
    """
    kind = ALL_KINDS[label]
    named = {*kind.lists, *kind.derived, *(field for group in kind.groups for field in group)}
    body = tuple(each.name for each in fields(kind) if each.name not in named)
    return {BODY: body, **{group[0]: group for group in kind.groups}}


MARK = "mark"
"""The kind of a row with no data, which says either "everything under this key is removed" or "this write of
several requests is complete".
"""
JOINT = "&"
"""A prefix for removal keys that take effect only once all of them are marked.

A step that three runs share has three such keys, and so stays until the last run is forgotten.
"""
_ROW_BYTES = 48_000


class Statement(NamedTuple):
    """The field values that one write stored for one record, and the ids of their database rows."""

    rows: tuple[str, ...]
    facts: Facts | None
    """The facts, or None if the rows fail their checksum."""
    seen: Mapping[str, int] = {}
    """For each key that can remove the statement, the time of that key's latest mark when it was written."""
    batch: str = ""

    def mark_keys(self) -> list[str]:
        """Return the keys of the markers that tell whether this write was completed, or later removed."""
        return [key.removeprefix(JOINT) for key in (*self.seen, self.batch) if key]

    def is_removed(self, marks: Mapping[str, int]) -> bool:
        """Whether this write's record, run, user or project was removed after the writer read the store.

        `marks` gives the time of the latest removal of each. A write that several runs share is removed only
        once all of them are.
        """
        newer = {key: marks.get(key.removeprefix(JOINT), 0) > stamp for key, stamp in self.seen.items()}
        joint = [newer.pop(key) for key in self.seen if key.startswith(JOINT)]
        return any(newer.values()) or (bool(joint) and all(joint))


def packed(record: Stored, facts: Facts, seen: Mapping[str, int]) -> dict[str, bytes]:
    """Compress a record's field values (`facts`) into one or more database rows. Return their bytes by id.

    `seen` is stored too: when the record, its run and its user were last removed, as far as the writer knew.
    Every write gets fresh row ids, so a delayed delete request cannot hit newer data. Only a migration reuses
    its ids, so that repeating the migration adds no rows.
    """
    by_stamp: dict[Stamp, dict[str, object]] = defaultdict(dict)
    for name, fact in sorted(facts.items()):
        by_stamp[fact.stamp][name] = fact.value
    listed = [[*stamp, values] for stamp, values in by_stamp.items()]
    packer = zlib.compressobj(wbits=-15, zdict=DICTIONARY)
    text = json.dumps([seen, listed], ensure_ascii=False, separators=(",", ":"))
    data = packer.compress(text.encode()) + packer.flush()
    salt = secrets.token_hex(4) if any(number for number, _ in by_stamp) else ""
    stem = f"{record.id}/{max(round(record.created * 1e6), 0):x}/{_checksum(data)}{salt}"
    parts = [data[at : at + _ROW_BYTES] for at in range(0, len(data), _ROW_BYTES)]
    return {stem if len(parts) == 1 else f"{stem}/{n}-{len(parts)}": part for n, part in enumerate(parts)}


def statements(rows: Iterable[Row]) -> Iterator[Statement]:
    """Decode a record's database rows, and yield what each write stored.

    A write whose rows have not all arrived is yielded with no values.
    """
    parts: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        parts["/".join(row.id.split("/")[:3])].append(row)
    for stem, own in sorted(parts.items()):
        own.sort(key=lambda row: (len(row.id), row.id))
        ids, data = tuple(row.id for row in own), b"".join(row.data for row in own)
        if ids[0] != stem and not ids[0].endswith(f"-{len(ids)}"):
            yield Statement(ids, {}, batch=own[0].batch)
        elif f"/{_checksum(data)}" not in stem:
            yield Statement(ids, None, batch=own[0].batch)
        else:
            seen, listed = from_json(zlib.decompressobj(wbits=-15, zdict=DICTIONARY).decompress(data))
            facts = {name: Fact((n, at), value) for n, at, values in listed for name, value in values.items()}
            yield Statement(ids, facts, seen, own[0].batch)


def mark_row(key: str, stamp: int) -> Row:
    return Row(f"!{key}/{stamp}", MARK)


def is_mark(row_id: str) -> bool:
    return row_id.startswith("!")


def read_mark(row_id: str) -> tuple[str, int]:
    """Return the key and the time in microseconds from the id of a tombstone or other marker, `!KEY/TIME`."""
    return record_of(row_id)[1:], int(row_id.rpartition("/")[2])


def _checksum(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
