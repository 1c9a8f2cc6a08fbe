"""The `Index` protocol, on a Chroma collection of its own. The protocol documents the methods."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from taskmem._backends.chroma.layout import Layout
from taskmem._core.model.protocols import Vector
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.rows import record_of

_NUDGE = 0.5
_CANDIDATES = 48
_SAME_DISTANCE = 0.001


def nudged(id: str, vector: Vector | None = None) -> Vector:
    """Return `vector` plus some noise that depends on `id`. Chroma's index loses near-equal vectors.

    The noise is at a right angle to the vector, so it hardly changes the score of a close match.
    A row has no vector, but Chroma demands one, so a row gets the noise alone.
    """
    vector = np.zeros(4, np.float32) if vector is None else vector
    seeded = hashlib.shake_128(id.encode()).digest(len(vector))
    noise = np.frombuffer(seeded, np.int8).astype(np.float32) + 0.5
    noise -= (noise @ vector) * vector
    return np.asarray(vector + _NUDGE * noise / max(float(np.linalg.norm(noise)), 1e-6), np.float32)


class ChromaIndex:
    def __init__(self, layout: Layout, name: str) -> None:
        self._layout, self._engine, self._suffix = layout, layout.engine, f"index.{name}"

    def put(self, vectors: Mapping[str, Vector]) -> None:
        collection = self._layout.make(self._suffix).id
        held = self._engine.get(collection, [*vectors])  # Indexing these again would cut others' links.
        for ids in batches((id for id in vectors if id not in held), self._engine.write_batch):
            groups = [{"group": record_of(id)} for id in ids]
            self._engine.write("upsert", collection, ids, [nudged(id, vectors[id]) for id in ids], groups)

    def delete(self, ids: Sequence[str]) -> None:
        if found := self._layout.find(self._suffix):
            self._engine.delete(found.id, ids)

    def nearest(self, vector: Vector, limit: int, groups: Sequence[str] = ()) -> list[str]:
        found, where = self._layout.find(self._suffix), {"group": {"$in": list(groups)}} if groups else None
        return [*self._engine.query(found.id, [vector], limit, where)[0]] if found else []

    def missed(self, vectors: Mapping[str, Vector]) -> list[str]:
        if not (vectors and (found := self._layout.find(self._suffix))):
            return [*vectors]
        held = self._engine.get(found.id, [*vectors])
        answers = self._engine.query(found.id, [*vectors.values()], _CANDIDATES)
        # A vector is not missed if equal ones fill the answer: a search has no way to prefer it.
        return [
            id
            for id, near in zip(vectors, answers, strict=True)
            if id not in near
            and (id not in held or len(near) < _CANDIDATES or max(near.values()) > _SAME_DISTANCE)
        ]

    def drop(self) -> None:
        self._layout.drop(self._suffix)
