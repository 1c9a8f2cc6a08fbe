"""Rows as Chroma records that fit distributed Chroma's quotas."""

import binascii
from collections.abc import Mapping, Sequence
from typing import Any

from taskmem._core.protocols import Row

Metadata = Mapping[str, Any]
VALUE_BYTES = 4000


def encode(row: Row) -> dict[str, Any]:
    text = binascii.b2a_base64(row.payload, newline=False).decode()
    parts = {f"_{n}": text[at : at + VALUE_BYTES] for n, at in enumerate(range(0, len(text), VALUE_BYTES))}
    return {**row.tags, **parts, "_n": len(parts)}


def decode(ids: Sequence[str], metadatas: Sequence[Metadata]) -> list[Row]:
    return [
        Row(
            id,
            binascii.a2b_base64("".join(metadata[f"_{n}"] for n in range(metadata["_n"]))),
            {key: value for key, value in metadata.items() if not key.startswith("_")},
        )
        for id, metadata in zip(ids, metadatas, strict=True)
    ]
