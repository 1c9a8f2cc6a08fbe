"""A folder's engine, which keeps the seal in step with the index files and rebuilds what the seal disowns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from taskmem._backends.chroma import codec
from taskmem._backends.chroma.embedded.forks import start_engine
from taskmem._backends.chroma.embedded.seal import Seal
from taskmem._backends.chroma.engine import Collection, Metadata, Verb, replay_log
from taskmem._backends.chroma.listing import by_offset
from taskmem._core.model.protocols import Vector
from taskmem._core.runtime.batching import batches
from taskmem._core.runtime.log import logger
from taskmem._core.storage.nearest import unpacked
from taskmem._core.storage.view import vectors_in_rows


class SealedEngine:
    """An Engine. What it does not define goes straight to Chroma."""

    def __init__(self, folder: Path, lock: int) -> None:
        self.seal = Seal(folder)
        self.seal.prepare()
        self.rebuilt: list[str] = []
        self._engine = start_engine(str(folder), [lock])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def admit(self, collection: Collection) -> None:
        """Make a collection safe to use, rebuilding its index in place from the records if need be."""
        sound = self.seal.admit(collection.id)
        if sound:
            replay_log(self._engine, collection.id)  # It may flush, so it comes before the seal is renewed.
        elif collection.metadata["taskmem"] == 1 and "generation" not in collection.metadata:
            return  # A table of format 1 or 2. The migration reads it without its index, and drops it.
        else:
            logger.warning("Rebuilding the index of {}", collection.name)
            self._refill(collection)
            self.rebuilt.append(collection.name)
        self.seal.renew(collection.id, rebuilt=not sound)

    def create(self, name: str, metadata: Metadata, hnsw: Metadata | None) -> Collection | None:
        if made := self._engine.create(name, metadata, hnsw):
            self.seal.admit(made.id)
            self.seal.tune()
        return made

    def drop(self, name: str) -> None:
        if found := self._engine.find(name):
            self.seal.locate(found.id)
            self._engine.drop(name)
            self.seal.forget(found.id)

    def write(
        self,
        verb: Verb,
        collection: str,
        ids: Sequence[str],
        vectors: Sequence[Vector] | None,
        metadatas: Sequence[Metadata] | None,
    ) -> None:
        self._engine.write(verb, collection, ids, vectors, metadatas)
        self.seal.renew(collection)

    def delete(self, collection: str, ids: Sequence[str]) -> None:
        self._engine.delete(collection, ids)
        self.seal.renew(collection)

    def _refill(self, collection: Collection) -> None:
        """Index what Chroma's log did not bring back. Indexing a record twice can cut others' links."""
        every = [*by_offset(self._engine, collection.id, None, 0, False)]
        store, is_index, index = collection.name.rpartition(".index.")
        root = self._engine.find(store) if is_index else None
        size = 0
        replayed: set[str] | None = None
        for ids in batches(every, 128):
            copies = self._copies(root, index, ids) if root else {}
            if root and not (size := max(size, *map(len, copies.values()), 0)):
                self._engine.delete(collection.id, ids)
                continue
            # An entry whose record has gone gets a blank.
            blank = np.zeros(size, np.float32) if root else None
            vectors = {id: codec.indexed(id, copies.get(id, blank)) for id in ids}
            if replayed is None:
                replayed = set(self._engine.query(collection.id, vectors[ids[0]], len(every), None))
            if missing := [id for id in ids if id not in replayed]:
                self._engine.write("upsert", collection.id, missing, [vectors[id] for id in missing], None)

    def _copies(self, root: Collection, index: str, ids: Sequence[str]) -> dict[str, Vector]:
        """The vectors of these entries of an index, from their records' rows."""
        entries = {id.split("/")[1]: id for id in ids}
        where = {codec.OF: {"$in": [*entries]}}
        rows = [codec.decode(*each) for each in by_offset(self._engine, root.id, where, 0, True).items()]
        return {entries[name]: unpacked(halves) for name, halves in vectors_in_rows(rows, index).items()}
