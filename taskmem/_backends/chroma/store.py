"""The store that taskmem ships with."""

import json
import os
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from taskmem._backends.chroma import codec
from taskmem._core.protocols import Embedder, Row, Table, Vector, Where

_LOCK = threading.RLock()


class ChromaDB:
    """A Chroma store: in a folder, on a server, or, given neither, in memory."""

    def __init__(
        self,
        collection_name: str = "taskmem",
        persist_directory: str | os.PathLike[str] | None = None,
        embedding: Embedder | None = None,
        top_k: int | None = None,
        *,
        url: str | None = None,
    ) -> None:
        self.embedding, self.top_k = embedding, top_k
        self._folder = persist_directory and Path(persist_directory).expanduser().resolve()
        self._name = collection_name if self._folder else uuid.uuid4().hex
        self.location = str(self._folder or url or "memory")
        self._tables: dict[str, Any] = {}
        self._client: Any = None

    @contextmanager
    def lock(self, *, write: bool) -> Iterator[None]:
        with _LOCK:
            if self._client is None:
                import chromadb

                settings = chromadb.Settings(anonymized_telemetry=False)
                if self._folder:
                    self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    self._client = chromadb.PersistentClient(self._folder, settings)
                else:
                    self._client = chromadb.EphemeralClient(settings)
                for table in ("steps", "notes", "ledger"):
                    self._tables[table] = self._client.get_or_create_collection(
                        f"{self._name}.{table}",
                        configuration={"hnsw": {"space": "ip"}},
                        embedding_function=None,
                    )
            yield

    def manifest(self) -> Mapping[str, Any]:
        found = self._client.get_collection(f"{self._name}.ledger").metadata or {}
        return dict(json.loads(found.get("manifest", "{}")))

    def set_manifest(self, manifest: Mapping[str, Any]) -> None:
        self._tables["ledger"].modify(metadata={"manifest": json.dumps(dict(manifest))})

    def get(self, table: Table, ids: Sequence[str]) -> list[Row]:
        if not ids:
            return []
        found = self._tables[table].get(ids=list(dict.fromkeys(ids)), include=["metadatas"])
        return codec.decode(found["ids"], found["metadatas"])

    def ids(self, table: Table, where: Where) -> list[str]:
        if not all(where.values()):
            return []
        terms = [{key: {"$in": list(values)}} for key, values in where.items()]
        clause = {"$and": terms} if len(terms) > 1 else terms[0] if terms else None
        return list(self._tables[table].get(where=clause, include=[])["ids"])

    def search(
        self, table: Table, vector: Vector, scopes: Sequence[str], limit: int
    ) -> list[tuple[Row, float]]:
        found = self._tables[table].query(
            [vector],
            n_results=limit,
            where={"scope": {"$in": list(scopes)}},
            include=["metadatas", "distances"],
        )
        rows = codec.decode(found["ids"][0], found["metadatas"][0])
        return [(row, 1 - distance) for row, distance in zip(rows, found["distances"][0], strict=True)]

    def put(self, table: Table, rows: Sequence[Row]) -> None:
        for row in rows:
            vector = np.random.default_rng().random(2) if table == "ledger" else row.vector
            if vector is None:
                self._tables[table].update([row.id], metadatas=[codec.encode(row)])
            else:
                self._tables[table].upsert([row.id], [vector], [codec.encode(row)])

    def delete(self, table: Table, ids: Sequence[str]) -> None:
        if ids:
            self._tables[table].delete(list(dict.fromkeys(ids)))

    def close(self) -> None:
        with _LOCK:
            if self._folder and self._client is not None:
                self._client.close()
                self._client = None
