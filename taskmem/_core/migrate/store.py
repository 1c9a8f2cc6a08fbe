"""Copies a store of format 1 or 2 into rows, and then deletes its old tables.

The old tables stay as they are until a mark says that the copy is whole. The copy depends only on them, so
it can be stopped and begun again, and several clients of a server can make it at once.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from taskmem._core.errors import StoreError, TaskMemError
from taskmem._core.migrate.records import Upgrade, current_fields
from taskmem._core.migrate.rules import upgrade_rules
from taskmem._core.model.protocols import Vector
from taskmem._core.runtime.batching import batches
from taskmem._core.runtime.log import logger, warn
from taskmem._core.runtime.loops import block_on
from taskmem._core.storage.commit import commit, put_originals
from taskmem._core.storage.embedding import Embedding, has_outdated_vectors, index_name
from taskmem._core.storage.nearest import index_waiting
from taskmem._core.storage.packing import mark_row
from taskmem._core.storage.reader import Reader
from taskmem._core.storage.rows import Row, Tags
from taskmem._core.storage.schema import (
    FORMAT,
    KINDS,
    MANIFEST,
    Stored,
    StoredManifest,
    StoredNote,
    StoredRule,
    StoredStep,
    adapter,
)
from taskmem._core.storage.transaction import PAGE, Put, Transaction
from taskmem._core.storage.vectors import TRAIL_DIMENSIONS

_COPIED = mark_row("migrated", 1)
_OF_EMBEDDER = ("embedder", "dimension", "prefix", "signature", "settings")
_Searched = StoredStep | StoredNote | StoredRule


class OldRecord(NamedTuple):
    id: str
    fields: Mapping[str, Any] | None
    """Its JSON, or None if it is damaged."""
    vector: Vector | None
    tags: Tags


class OldStore(Protocol):
    manifest: Mapping[str, Any]

    def shut_out_earlier_releases(self) -> None: ...

    def pages(self, label: str) -> Iterator[Sequence[OldRecord]]:
        """Every record of one kind, as the release that wrote it would read it."""

    def delete(self) -> None:
        """Delete the old tables. From then on the store has today's format."""


class _CopiedError(Exception):
    """Another client has finished the copy, and may be deleting the old tables."""


def migrate_store(old: OldStore, reader: Reader, embedding: Embedding) -> None:
    """It needs the write lock. It calls no model, apart from an embedder that runs in this process."""
    with suppress(_CopiedError):
        _stop_if_copied(reader)
        embedding.check(old.manifest)
        logger.info("Migrating the store to format {}", FORMAT)
        try:
            old.shut_out_earlier_releases()
            _Copy(old, reader, embedding).run()
        except StoreError:
            _stop_if_copied(reader)
            raise
        reader.store.put([_COPIED])
    old.delete()


def _stop_if_copied(reader: Reader) -> None:
    if reader.store.get([_COPIED.id]):
        raise _CopiedError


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
        for label in KINDS:
            for page in self._old.pages(label):
                for record in filter(None, (_parsed(label, each) for each in page)):
                    self._upgrade.survey(record)
        if "embedder" in self._manifest:
            self._manifest["index"] = index_name(self._manifest)
        manifest = StoredManifest(id=MANIFEST, values={**self._manifest, "format": FORMAT})
        put_originals(self._reader, [Put(manifest)])
        for label in KINDS:
            for page in self._old.pages(label):
                self._copy(label, page)
        for ids in batches(self._begin().ids(StoredRule, {}), PAGE):
            upgrade_rules(ids, tx := self._begin())
            commit(self._reader, tx)
        if self._is_outdated and self._can_embed:
            (tx := self._begin()).set_manifest(prefix="")
            commit(self._reader, tx)

    def _begin(self) -> Transaction:
        _stop_if_copied(self._reader)
        return Transaction(self._reader.view())

    def _copy(self, label: str, page: Sequence[OldRecord]) -> None:
        """A damaged record gets a damaged row, so that `check` names it and `forget` removes it."""
        done = self._begin().get(KINDS[label], [each.id for each in page])
        records, vectors, stale, damaged = [], {}, [], []
        for each in page:
            if (before := _parsed(label, each)) is None:
                damaged.append(Row(f"{each.id}/0/damaged", label, b"?", each.tags))
            elif (record := self._upgrade.upgraded(before)).id not in done:
                records.append(record)
                if isinstance(record, _Searched) and isinstance(before, _Searched):
                    vectors[record.id] = self._placeholder() if each.vector is None else each.vector
                    if self._is_outdated or each.vector is None or record.situation != before.situation:
                        stale.append(record)
        vectors |= self._embedded(stale)
        index = self._manifest.get("index", "")
        put_originals(self._reader, [Put(r, {index: vectors[r.id]} if vectors else {}) for r in records])
        if damaged:
            self._reader.store.put(damaged)
        index_waiting(self._reader.view())

    def _embedded(self, records: Sequence[_Searched]) -> dict[str, Vector]:
        """New vectors by id, or none if the embedder is a service or cannot be loaded."""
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
        """Format 1 had no vectors for rules."""
        vector: Vector = np.eye(1, self._manifest["dimension"] + TRAIL_DIMENSIONS, dtype=np.float32)[0]
        return vector


def _parsed(label: str, old: OldRecord) -> Stored | None:
    try:
        record: Stored = adapter(KINDS[label]).validate_python(current_fields(label, old.fields or {}))
    except (TypeError, ValueError):
        return None
    return record
