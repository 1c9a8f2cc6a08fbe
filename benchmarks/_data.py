"""What the benchmarks share: reading the public data, and embedding each text only once."""

import asyncio
import gzip
import json
import sqlite3
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from taskmem import SentenceTransformerEmbed

AT_ONCE = 32

Row = dict[str, Any]
_In = TypeVar("_In")
_Out = TypeVar("_Out")


class CachedEmbed:
    """Embeds each text once in a run and, given a file, once for all runs."""

    def __init__(self, embedder: SentenceTransformerEmbed, cache: Path | None) -> None:
        self.model, self.readable = embedder.model, embedder.readable
        self._embedder = embedder
        self._db = sqlite3.connect(cache or ":memory:", isolation_level=None)
        self._db.execute("pragma synchronous = off")
        self._db.execute(
            "create table if not exists vectors (model, text, vector, primary key (model, text))"
        )

    async def load(self) -> "CachedEmbed":
        """`readable` needs the model's tokenizer, even if every vector is cached."""
        await self._embedder.embed(["load"])
        return self

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        if fresh := [text for text in texts if self._find(text) is None]:
            for text, vector in zip(fresh, await self._embedder.embed(fresh), strict=True):
                self._db.execute(
                    "replace into vectors values (?, ?, ?)", (self.model, text, vector.tobytes())
                )
        return np.array([self._find(text) for text in texts], np.float32)

    def _find(self, text: str) -> NDArray[np.float32] | None:
        query = "select vector from vectors where model = ? and text = ?"
        row = self._db.execute(query, (self.model, text)).fetchone()
        return None if row is None else np.frombuffer(row[0], np.float32)


def read(data: Path, name: str) -> list[Row]:
    path = next(data.rglob(f"{name}.jsonl.gz"), None)
    if path is None:
        raise SystemExit(f"{data} has no {name}.jsonl.gz. docs/benchmarks.md says where the data comes from.")
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def owner_of(episode: Row) -> object:
    """Sibling tasks share a customer, so a split by task would leak their records."""
    return episode["meta"].get("customer") or episode["task_id"]


async def each(work: Callable[[_In], Awaitable[_Out]], items: Iterable[_In]) -> list[_Out]:
    slots = asyncio.Semaphore(AT_ONCE)

    async def run(item: _In) -> _Out:
        async with slots:
            return await work(item)

    return await asyncio.gather(*map(run, items))
