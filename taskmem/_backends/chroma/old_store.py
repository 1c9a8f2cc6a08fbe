"""Migrates a store of format 1 or 2: copies its records into the current format, then deletes the old ones.

The old records stay untouched until a stored marker says that the copy is complete. So the migration can be
stopped and begun again, and several clients of a server can run it at once.
"""

from collections.abc import Sequence

import numpy as np

from taskmem._backends.chroma.old_records import OldRecord, OldStore
from taskmem._backends.chroma.rows import LABEL, ChromaStore
from taskmem._core.errors import StoreError, TaskMemError
from taskmem._core.migrate.records import Upgrade
from taskmem._core.migrate.rules import upgrade_rules
from taskmem._core.model.protocols import Vector
from taskmem._core.runtime.log import logger, warn
from taskmem._core.runtime.loops import block_on
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.commit import commit, put_originals
from taskmem._core.storage.embedding import TRAIL_DIMENSIONS, Embedding, has_outdated_vectors, index_name
from taskmem._core.storage.facts import mark_row
from taskmem._core.storage.rows import Row
from taskmem._core.storage.schema import (
    FORMAT,
    GONE_KINDS,
    KINDS,
    MANIFEST,
    StoredManifest,
    StoredNote,
    StoredRule,
    StoredStep,
)
from taskmem._core.storage.transaction import PAGE, Put, Transaction, index_waiting
from taskmem._core.storage.view import Reader

_COPIED = mark_row("migrated", 1)
_OF_EMBEDDER = ("embedder", "dimension", "prefix", "signature", "settings")
_Searched = StoredStep | StoredNote | StoredRule


def migrate(reader: Reader, embedding: Embedding) -> None:
    """Convert a store of an earlier format to the current one, in place. Hold the store's write lock.

    No LLM or paid API is called. Vectors are renewed only if the embedder runs in this process.
    """
    store = reader.store
    assert isinstance(store, ChromaStore)
    layout = store.layout
    root = layout.find("", afresh=True)
    if not (root and store.has_earlier_format()):  # Another client has migrated it meanwhile.
        return
    old = OldStore(layout)
    try:
        if not store.get([_COPIED.id]):
            embedding.check(old.manifest)
            logger.info("Migrating the store to format {}", FORMAT)
            layout.engine.relabel(
                root.id, {**root.metadata, "taskmem": FORMAT}
            )  # Old releases now refuse it.
            _Copy(old, reader, embedding).run()
            store.put([_COPIED])
    except StoreError:
        if not store.get([_COPIED.id]):  # Otherwise another client has finished, and is deleting old records.
            raise
    old.drop_tables()
    ids = ["-"]  # Even with no record to delete, the text of the dropped tables must leave the files.
    while ids:  # A listing skips records while another client deletes some.
        store.delete(ids, is_private=True)
        ids = old.ids_in_root([*KINDS, *GONE_KINDS])
    layout.engine.relabel(root.id, LABEL)
    layout.find("", afresh=True)


class _Copy:
    def __init__(self, old: OldStore, reader: Reader, embedding: Embedding) -> None:
        self._old, self._reader, self._embedding = old, reader, embedding
        self._upgrade = Upgrade()
        self._manifest = {
            name: value for name in _OF_EMBEDDER if (value := old.manifest.get(name)) is not None
        }
        self._is_outdated = has_outdated_vectors(self._manifest)
        self._can_embed = True

    def run(self) -> None:
        for _, page in self._old.pages():
            for record in filter(None, (each.record for each in page)):
                self._upgrade.survey(record)
        if "embedder" in self._manifest:
            self._manifest["index"] = index_name(self._manifest)
        manifest = StoredManifest(id=MANIFEST, values={**self._manifest, "format": FORMAT})
        put_originals(self._reader, [Put(manifest)])
        for label, page in self._old.pages():
            self._copy(label, page)
        for ids in batches(self._begin().ids(StoredRule, {}), PAGE):
            upgrade_rules(ids, tx := self._begin())
            commit(self._reader, tx)
        if self._is_outdated and self._can_embed:
            (tx := self._begin()).set_manifest(prefix="")
            commit(self._reader, tx)

    def _begin(self) -> Transaction:
        if self._reader.store.get([_COPIED.id]):
            raise StoreError("Another client has finished the migration.")
        return Transaction(self._reader.view())

    def _copy(self, label: str, page: Sequence[OldRecord]) -> None:
        """Store a batch of old records, all of the kind `label`, in the current format.

        An unreadable record is stored as a placeholder that fails its checksum, so that `taskmem check`
        reports it and `taskmem forget` can remove it.
        """
        done = self._begin().get(KINDS[label], [each.id for each in page])
        records, vectors, outdated, damaged = [], {}, [], []
        for id, before, vector, tags in page:
            if before is None:
                damaged.append(Row(f"{id}/0/damaged", label, b"?", tags))
            elif (record := self._upgrade.upgraded(before)).id not in done:
                records.append(record)
                if isinstance(record, _Searched) and isinstance(before, _Searched):
                    vectors[record.id] = self._placeholder() if vector is None else vector
                    if self._is_outdated or vector is None or record.situation != before.situation:
                        outdated.append(record)
        vectors |= self._embedded(outdated)
        index = self._manifest.get("index", "")
        put_originals(self._reader, [Put(r, {index: vectors[r.id]} if vectors else {}) for r in records])
        if damaged:
            self._reader.store.put(damaged)
        index_waiting(self._reader.view())

    def _embedded(self, records: Sequence[_Searched]) -> dict[str, Vector]:
        """Return new vectors for these records by id, or {} if no local embedder can be used."""
        if not (records and self._can_embed):
            return {}
        situations = [record.situation for record in records]
        try:
            if embedder := self._embedding.local(self._manifest):
                vectors = block_on(lambda: self._embedding.vectors(embedder, situations, False))
                return {record.id: vector for record, vector in zip(records, vectors, strict=True)}
        except TaskMemError as error:
            warn(f"The migration keeps the old vectors. To renew them, run `taskmem reindex`. {error}")
        self._can_embed = False
        return {}

    def _placeholder(self) -> Vector:
        """Return a stand-in vector for a rule of format 1, which had none."""
        vector: Vector = np.eye(1, self._manifest["dimension"] + TRAIL_DIMENSIONS, dtype=np.float32)[0]
        return vector
