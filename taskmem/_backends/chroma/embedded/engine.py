"""Embedded Chroma, through the engine's own bindings.

The `chromadb` package around them takes a second to import, reads `.env` from the working directory, and
shares one in-memory database among all its clients. The bindings do none of that.
"""

import json
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from taskmem._backends.chroma.engine import Collection, Filter, IndexDamageError, Metadata, Verb, blames_index
from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector

BINDINGS = "chromadb_rust_bindings"
DATABASE_FILE = "chroma.sqlite3"
_PAUSE_SECONDS = 0.003
_NONE: Metadata = {}
_WHERE = {"tenant": "default_tenant", "database": "default_database"}


class LocalEngine:
    """One engine over a folder, or over nothing but memory."""

    # A write holds the GIL, and with it the caller's event loop, for about a millisecond a record.
    write_batch = 8
    page = 30_000
    is_remote = False

    def __init__(self, folder: str | None) -> None:
        self.location = folder or "memory"
        rust = import_module(BINDINGS)
        sqlite = rust.SqliteDBConfig(
            url=folder and f"{folder}/{DATABASE_FILE}",
            hash_type=rust.MigrationHash.MD5,
            migration_mode=rust.MigrationMode.Apply,
        )
        self._rust: Any = self._guarded(
            rust.Bindings,
            allow_reset=False,
            sqlite_db_config=sqlite,
            persist_path=folder,
            hnsw_cache_size=4096,
        )

    def collections(self) -> list[Collection]:
        return [_collection(found) for found in self._call("list_collections")]

    def find(self, name: str) -> Collection | None:
        # Asking by name raises if there is none, and to raise, the bindings import all of chromadb.
        return next((found for found in self.collections() if found.name == name), None)

    def create(self, name: str, metadata: Metadata, hnsw: Metadata | None) -> Collection | None:
        if self.find(name):
            return None
        configuration = json.dumps({"hnsw": hnsw}) if hnsw else None
        return _collection(self._call("create_collection", name, configuration, None, dict(metadata)))

    def relabel(self, collection: str, metadata: Metadata) -> None:
        self._guarded(self._rust.update_collection, collection, None, dict(metadata), None)

    def drop(self, name: str) -> None:
        self._call("delete_collection", name)

    def get(self, collection: str, ids: Sequence[str]) -> dict[str, Metadata]:
        found = self._call("get", collection, list(ids), include=["metadatas"])
        return {id: metadata or {} for id, metadata in zip(found.ids, found.metadatas, strict=True)}

    def select(
        self, collection: str, where: Filter, limit: int, offset: int, whole: bool
    ) -> dict[str, Metadata]:
        found = self._call(
            "get", collection, None, _json(where), limit, offset, include=["metadatas"] * whole
        )
        return (
            dict(zip(found.ids, found.metadatas, strict=True)) if whole else dict.fromkeys(found.ids, _NONE)
        )

    def distances(self, collection: str, vectors: Sequence[Vector], limit: int) -> list[dict[str, float]]:
        found = self._call("query", collection, None, vectors, limit, None, include=["distances"])
        return [dict(zip(*pair, strict=True)) for pair in zip(found.ids, found.distances, strict=True)]

    def query(self, collection: str, vector: Vector, limit: int, where: Filter) -> list[str]:
        return list(self._call("query", collection, None, [vector], limit, _json(where), include=[]).ids[0])

    def write(
        self,
        verb: Verb,
        collection: str,
        ids: Sequence[str],
        vectors: Sequence[Vector] | None,
        metadatas: Sequence[Metadata] | None,
    ) -> None:
        self._call(verb, collection_id=collection, ids=list(ids), embeddings=vectors, metadatas=metadatas)
        if len(ids) >= self.write_batch:  # More writes are likely to follow, and would take the GIL at once.
            time.sleep(_PAUSE_SECONDS)

    def delete(self, collection: str, ids: Sequence[str]) -> None:
        self._call("delete", collection, list(ids))

    def close(self) -> None:
        self._rust = None

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._guarded(getattr(self._rust, method), *args, **kwargs, **_WHERE)

    def _guarded(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # noqa: BLE001  A Rust panic is no Exception.
            detail = " ".join(str(error).split())[:300]
        finally:
            del call  # A traceback that kept the engine alive would keep its files open after a handover.
        raise (IndexDamageError if blames_index(detail) else StoreError)(
            f"Chroma failed on the store in {self.location}: {detail}. "
            "See that the disk has room and the folder can be written, then run: taskmem check"
        )


def _collection(found: Any) -> Collection:
    return Collection(str(found.id), found.name, found.metadata or {})


def _json(where: Filter) -> str | None:
    return json.dumps(where) if where else None
