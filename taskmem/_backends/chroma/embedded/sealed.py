"""Chroma over a folder, which detects damaged vector indexes and rebuilds them from the stored records."""

from pathlib import Path
from typing import Any

from taskmem._backends.chroma.embedded.engine import LocalEngine
from taskmem._backends.chroma.embedded.seal import Seal
from taskmem._backends.chroma.engine import WRITES, Collection, Metadata
from taskmem._backends.chroma.rows import OF, decoded, is_store, nudged
from taskmem._core.model.protocols import Vector
from taskmem._core.runtime.log import logger
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.transaction import unpacked
from taskmem._core.storage.view import vectors_in_rows

EVERY_STORE = "*"


class SealedEngine(LocalEngine):
    def __init__(self, folder: Path, lock: int) -> None:
        self.seal = Seal(folder)
        self.rebuilt: list[str] = []
        super().__init__(str(folder), [lock])

    def admit(self, store: str) -> None:
        """Load the named store's collections (EVERY_STORE for all), and rebuild any damaged vector index."""
        # By name, a store's rows come before its indexes, which are rebuilt from them.
        for found in sorted(self.collections(), key=lambda each: each.name):
            is_part = found.name.startswith(f"{store}.") and not is_store(found)
            if "taskmem" not in found.metadata or not (is_part or store in (found.name, EVERY_STORE)):
                continue
            if self.seal.admit(found.id):
                self.load(found.id)  # Loading may flush the index.
                self.seal.renew(found.id)
            # The migration reads the tables of formats 1 and 2 without their indexes.
            elif is_store(found) or found.metadata["taskmem"] != 1:
                logger.warning("Rebuilding the index of {}", found.name)
                self._refill(found)
                self.rebuilt.append(found.name)
                self.seal.renew(found.id, rebuilt=True)

    def create(self, name: str, metadata: Metadata, hnsw: Metadata | None) -> Collection | None:
        if made := super().create(name, metadata, hnsw):
            self.seal.admit(made.id)
            self.seal.tune()
        return made

    def drop(self, name: str) -> None:
        super().drop(name)
        self.seal.delete_dropped_indexes()

    def request(self, collection: str, verb: str, **body: Any) -> Any:
        answer = super().request(collection, verb, **body)
        if verb in WRITES:
            self.seal.renew(collection)
        return answer

    def _refill(self, collection: Collection) -> None:
        """Rebuild a collection's vector index after its damaged files were deleted.

        Vectors that Chroma has restored from its own write log are skipped, so that none is indexed twice.
        """
        every = [*self.select_all(collection.id, None)]
        replayed: dict[str, float] | None = None
        for ids in batches(every, 128):
            vectors = self._vectors_for(collection, ids)
            self.delete(collection.id, [id for id in ids if id not in vectors])
            if vectors and replayed is None:
                (replayed,) = self.query(collection.id, [*vectors.values()][:1], len(every))
            if missing := [id for id in vectors if id not in (replayed or ())]:
                self.write("upsert", collection.id, missing, [vectors[id] for id in missing], None)

    def _vectors_for(self, collection: Collection, ids: list[str]) -> dict[str, Vector]:
        """Return the vector for each of these index ids, read from the backup that is stored with its record.

        The ids of deleted records are left out.
        """
        store, is_index, index = collection.name.rpartition(".index.")
        if not (is_index and (root := self.find(store))):
            return {id: nudged(id) for id in ids}
        entries = {id.split("/")[1]: id for id in ids}
        rows = decoded(self.select_all(root.id, {OF: {"$in": [*entries]}}, whole=True))
        copies = vectors_in_rows(rows, index)
        return {entries[record]: nudged(entries[record], unpacked(copy)) for record, copy in copies.items()}
