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
"""The kind of a row that says that something was removed, or that a write of several calls has ended."""
_ROW_BYTES = 48_000


class Statement(NamedTuple):
    """What one write said about a record. It is one row, or several if it is very long."""

    rows: tuple[str, ...]
    facts: Facts | None
    """None if its rows are damaged."""
    seen: Mapping[str, int] = {}
    """For each key under which it can be removed, the stamp of the last removal that its writer knew of."""
    batch: str = ""


def packed(record: Stored, facts: Facts, seen: Mapping[str, int]) -> dict[str, bytes]:
    """The data of a statement's rows, by their ids. An id also says when the record was made.

    No two writes use the same id, so a request to delete a row can arrive late without harm. Only a
    migration's facts, whose number is 0, give the same ids each time, so that repeating it adds no rows.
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
    """The statements in a record's rows, in the order of their ids. One that lacks a row has no facts."""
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
    """The ids of the records that have these rows, in the order in which the records were made."""
    made = {name: (len(at), at) for name, at, *_ in (f"{each}/".split("/") for each in sorted(row_ids))}
    return sorted(made, key=lambda name: (made[name], name))


def mark_row(key: str, stamp: int) -> Row:
    return Row(f"!{key}/{stamp}", MARK)


def is_mark(row_id: str) -> bool:
    return row_id.startswith("!")


def read_mark(row_id: str) -> tuple[str, int]:
    """A mark's key and its stamp."""
    return record_of(row_id)[1:], int(row_id.rpartition("/")[2])


def _checksum(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
