"""The core's `Index`, in a Chroma collection of its own."""

from collections.abc import Mapping, Sequence

from taskmem._backends.chroma import codec
from taskmem._backends.chroma.engine import QUOTA_RECORDS
from taskmem._backends.chroma.layout import Layout
from taskmem._core.model.protocols import Vector
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.rows import record_of

_GROUP = "group"
_CANDIDATES = 48
_TWIN = 0.001


class ChromaIndex:
    def __init__(self, layout: Layout, name: str) -> None:
        self._layout, self._engine, self._suffix = layout, layout.engine, f"index.{name}"

    def put(self, vectors: Mapping[str, Vector]) -> None:
        """Indexing a vector twice would cut the links to others in Chroma's graph."""
        collection = self._layout.make(self._suffix).id
        for some in batches(vectors, QUOTA_RECORDS):
            held = self._engine.get(collection, some)
            for ids in batches((name for name in some if name not in held), self._engine.write_batch):
                nudged = [codec.indexed(name, vectors[name]) for name in ids]
                self._engine.write("upsert", collection, ids, nudged, [{_GROUP: record_of(n)} for n in ids])

    def delete(self, ids: Sequence[str]) -> None:
        if found := self._layout.find(self._suffix):
            for some in batches(ids, QUOTA_RECORDS):
                self._engine.delete(found.id, some)

    def nearest(self, vector: Vector, limit: int, groups: Sequence[str] = ()) -> list[str]:
        found, where = self._layout.find(self._suffix), {_GROUP: {"$in": list(groups)}} if groups else None
        return self._engine.query(found.id, vector, limit, where) if found else []

    def missed(self, vectors: Mapping[str, Vector]) -> list[str]:
        if not (vectors and (found := self._layout.find(self._suffix))):
            return [*vectors]
        held = {name for some in batches(vectors, QUOTA_RECORDS) for name in self._engine.get(found.id, some)}
        answers = self._engine.distances(found.id, [*vectors.values()], _CANDIDATES)
        # One whose twins fill the answer is not missed: a search has no way to prefer it.
        return [
            name
            for name, near in zip(vectors, answers, strict=True)
            if name not in near
            and (name not in held or len(near) < _CANDIDATES or max(near.values()) > _TWIN)
        ]

    def drop(self) -> None:
        self._layout.drop(self._suffix)
