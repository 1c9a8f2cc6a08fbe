"""The calls that a store makes on Chroma. They are the same for the embedded engine and for a server."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.rows import ROWS_A_CALL

Metadata: TypeAlias = Mapping[str, Any]
Filter: TypeAlias = Mapping[str, Any] | None
READS, WRITES = ("get", "query"), ("add", "upsert", "update", "delete")


class IndexDamageError(StoreError):
    """Chroma cannot use a vector index. The records are not affected."""


class QuotaError(StoreError):
    """A server refused a request as too large."""


class Collection(NamedTuple):
    id: str
    name: str
    metadata: Metadata


class Engine(ABC):
    """A Chroma database. An argument named `collection` is a collection's id. Faults raise StoreError."""

    location: str
    page = ROWS_A_CALL
    """The most records that one read returns."""
    write_batch = ROWS_A_CALL
    """How many records to write at a time, where they need not be stored together."""

    @abstractmethod
    def find(self, name: str) -> Collection | None: ...

    @abstractmethod
    def create(self, name: str, metadata: Metadata, hnsw: Metadata | None) -> Collection | None:
        """Create a collection with the index settings `hnsw`. Return None if the name is taken."""

    @abstractmethod
    def relabel(self, collection: str, metadata: Metadata) -> None: ...

    @abstractmethod
    def drop(self, name: str) -> None: ...

    @abstractmethod
    def request(self, collection: str, verb: str, **body: Any) -> Any:
        """Send Chroma an operation (`verb`) such as "get", with body and answer as in its HTTP API."""

    def get(self, collection: str, ids: Sequence[str]) -> dict[str, Metadata]:
        """Return the metadata of the Chroma records with these ids, by id. Unknown ids are left out."""
        found: dict[str, Metadata] = {}
        for some in batches(ids, ROWS_A_CALL):
            found |= _by_id(self.request(collection, "get", ids=some, limit=len(some), include=["metadatas"]))
        return found

    def select(
        self, collection: str, where: Filter, limit: int, offset: int = 0, *, whole: bool = False
    ) -> dict[str, Metadata]:
        """Return up to `limit` matching records by id. Their metadata is left empty unless `whole` is set."""
        include = ["metadatas"] if whole else []
        return _by_id(
            self.request(collection, "get", where=where, limit=limit, offset=offset, include=include)
        )

    def select_all(self, collection: str, where: Filter, *, whole: bool = False) -> dict[str, Metadata]:
        """Return every Chroma record that matches `where`, by id, with its metadata if `whole` is set.

        Distributed Chroma can return the same record on two pages, so the listing is repeated until it is
        complete. Records may still be missed while another client is deleting.
        """
        found: dict[str, Metadata] = {}
        offset = 0
        while True:
            page = self.select(collection, where, self.page, offset, whole=whole)
            found |= page
            offset += len(page)
            if len(page) < self.page:
                if len(found) >= offset:
                    return found
                offset = 0

    def query(
        self, collection: str, vectors: Sequence[Vector], limit: int, where: Filter = None
    ) -> list[dict[str, float]]:
        """Return, for each vector, the distances to its nearest records by their ids, nearest first."""
        limit, nearest = min(limit, self.page), list[dict[str, float]]()
        for some in batches(vectors, self.page // limit):
            found = self.request(
                collection,
                "query",
                query_embeddings=some,
                n_results=limit,
                where=where,
                include=["distances"],
            )
            for ids, distances in zip(found["ids"], found["distances"], strict=True):
                nearest.append(dict(zip(ids, distances, strict=True)))
        return nearest

    def write(
        self,
        verb: str,
        collection: str,
        ids: Sequence[str],
        vectors: Sequence[Vector] | None,
        metadatas: Sequence[Metadata] | None,
    ) -> None:
        """Add, upsert or update records in one request, which stores all of them or none."""
        self.request(collection, verb, ids=ids, embeddings=vectors, metadatas=metadatas)

    def delete(self, collection: str, ids: Sequence[str]) -> None:
        for some in batches(ids, ROWS_A_CALL):
            self.request(collection, "delete", ids=some)

    def load(self, collection: str) -> None:
        """Read once from a collection, which makes Chroma replay its write log into the vector index.

        Call this before any write to the collection. Otherwise Chroma indexes the written vectors twice,
        which can make other records impossible to find.
        """
        self.get(collection, ["-"])


def blames_index(message: str) -> bool:
    """Whether an error message of Chroma's is about a vector index. Its errors have no code for that."""
    signs = ("hnsw", "pickle", "error finding id", "getting embedding")
    return any(sign in message.lower() for sign in signs)


def _by_id(found: Any) -> dict[str, Metadata]:
    metadatas = found.get("metadatas") or [None] * len(found["ids"])
    return {id: metadata or {} for id, metadata in zip(found["ids"], metadatas, strict=True)}
