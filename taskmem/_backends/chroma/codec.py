"""Rows as Chroma records that fit distributed Chroma's quotas.

A record's metadata holds the row's data in base64, its verdict as plain values, and the tags to find it by.
Chroma reads all the matches of each term of a filter, so each tag's value begins with the row's kind.
"""

import binascii
import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from taskmem._backends.chroma.engine import Metadata
from taskmem._core.model.protocols import Vector
from taskmem._core.storage.rows import Row, record_of

OF, KIND, AT, PART = "of", "kind", "at", "part"
"""A row's record, its kind, when it was put, and the one of PARTS parts by which a long listing is split."""
PARTS = 4096
_BATCH, _DATA = "batch", "data"
_NOT_TAGS = frozenset({OF, KIND, AT, PART, _BATCH, "correctness", "score", "out_of", "comment"})
_VALUE_CHARS = 4000
_NUDGE = 0.5


def encode(row: Row, time: float) -> Metadata:
    record = record_of(row.id)
    text = binascii.b2a_base64(row.data, newline=False).decode()
    data = {
        f"{_DATA}{n}": text[at : at + _VALUE_CHARS] for n, at in enumerate(range(0, len(text), _VALUE_CHARS))
    }
    tags = {
        name: tagged(row.kind, [value])[0] if isinstance(value, str) else tagged(row.kind, value)
        for name, value in row.tags.items()
    }
    part = f"{row.kind} {zlib.crc32(record.encode()) % PARTS}"
    batch = {_BATCH: row.batch} if row.batch else {}
    return {
        OF: record,
        KIND: row.kind,
        AT: milliseconds(time),
        PART: part,
        **batch,
        **tags,
        **row.plain,
        **data,
    }


def decode(id: str, record: Metadata) -> Row:
    """A damaged record gives a row whose data does not match its id."""
    kind, values = str(record.get(KIND, "")), list[str]()
    while isinstance(value := record.get(f"{_DATA}{len(values)}"), str):
        values.append(value)
    try:
        data = binascii.a2b_base64("".join(values))
    except ValueError:
        data = b""
    tags: dict[str, Any] = {
        name: value[len(kind) + 1 :]
        for name, value in record.items()
        if name not in _NOT_TAGS and isinstance(value, str) and not name.startswith(_DATA)
    }
    return Row(id, kind, data, tags, record.get(_BATCH, ""))


def tagged(kind: str, values: Sequence[str]) -> list[str]:
    return [f"{kind} {value}" for value in values]


def milliseconds(time: float) -> int:
    return int(time * 1000)


def indexed(id: str, vector: Vector | None = None) -> Vector:
    """The vector for Chroma's index. Look-alikes crowd each other out of its graph, so each is nudged.

    The nudge is at a right angle to the vector, so the nearer a query is, the less it changes the score.
    Chroma wants a vector for every record, so a row, which has none, gets the nudge alone.
    """
    vector = np.zeros(4, np.float32) if vector is None else vector
    noise = (
        np.frombuffer(hashlib.shake_128(id.encode()).digest(len(vector)), np.int8).astype(np.float32) + 0.5
    )
    noise -= (noise @ vector) * vector
    return np.asarray(vector + _NUDGE * noise / max(float(np.linalg.norm(noise)), 1e-6), np.float32)
