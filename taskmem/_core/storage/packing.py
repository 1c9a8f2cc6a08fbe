"""Turns facts into rows of compressed JSON, and back."""

import hashlib
import json
import secrets
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from pydantic_core import from_json

from taskmem._core.storage.facts import Fact, Facts, Stamp
from taskmem._core.storage.rows import Row, record_of
from taskmem._core.storage.schema import DICTIONARY, Stored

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
    """The facts that one write stored about one record. They take one row, or several if very long."""

    rows: tuple[str, ...]
    facts: Facts | None
    """The facts, or None if the rows fail their checksum."""
    seen: Mapping[str, int] = {}
    """For each key that can remove the statement, the time of that key's latest mark when it was written."""
    batch: str = ""

    def mark_keys(self) -> list[str]:
        """Return the keys whose marks a reader must look up to tell whether the statement is in force."""
        return [key.removeprefix(JOINT) for key in (*self.seen, self.batch) if key]

    def is_removed(self, marks: Mapping[str, int]) -> bool:
        """Whether the statement is removed: one of its keys has a newer mark than its writer had seen."""
        newer = {key: marks.get(key.removeprefix(JOINT), 0) > stamp for key, stamp in self.seen.items()}
        joint = [newer.pop(key) for key in self.seen if key.startswith(JOINT)]
        return any(newer.values()) or (bool(joint) and all(joint))


def packed(record: Stored, facts: Facts, seen: Mapping[str, int]) -> dict[str, bytes]:
    """Compress facts into the data of one or more rows, and return that by the rows' ids.

    No two writes use the same id, so a request to delete a row can arrive late without harm. The exception is
    a migration's facts, whose version number is 0: they get the same ids each time, so repeating it adds no
    rows.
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
    """Unpack a record's rows into statements. One whose rows have not all arrived has empty facts."""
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


def oldest_first(row_ids: Iterable[str]) -> list[str]:
    """Return the ids of the records that these rows belong to, the oldest record first."""
    made = {name: (len(at), at) for name, at, *_ in (f"{each}/".split("/") for each in sorted(row_ids))}
    return sorted(made, key=lambda name: (made[name], name))


def mark_row(key: str, stamp: int) -> Row:
    return Row(f"!{key}/{stamp}", MARK)


def is_mark(row_id: str) -> bool:
    return row_id.startswith("!")


def read_mark(row_id: str) -> tuple[str, int]:
    """Split the row id of a mark into the key that it marks and its time in microseconds."""
    return record_of(row_id)[1:], int(row_id.rpartition("/")[2])


def _checksum(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
