"""The calls that the store makes on Chroma, embedded or over HTTP."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector

Metadata: TypeAlias = Mapping[str, Any]
Filter: TypeAlias = Mapping[str, Any] | None
Verb: TypeAlias = Literal["add", "upsert", "update"]

QUOTA_RECORDS = 300
"""The most that distributed Chroma reads or writes in one call."""


class IndexDamageError(StoreError):
    """Chroma cannot use a vector index. The records are not affected."""


class QuotaError(StoreError):
    """A server refused a request as too large."""


class Collection(NamedTuple):
    id: str
    name: str
    metadata: Metadata


class Engine(Protocol):
    """Collections are named by id once found. Every fault is a StoreError."""

    location: str
    is_remote: bool
    write_batch: int
    """The most records for a write that need not be stored all at once."""
    page: int
    """The most records that a read returns."""

    def find(self, name: str) -> Collection | None: ...

    def create(self, name: str, metadata: Metadata, hnsw: Metadata | None) -> Collection | None:
        """None if the name is taken."""

    def relabel(self, collection: str, metadata: Metadata) -> None: ...

    def drop(self, name: str) -> None: ...

    def get(self, collection: str, ids: Sequence[str]) -> dict[str, Metadata]: ...

    def select(
        self, collection: str, where: Filter, limit: int, offset: int, whole: bool
    ) -> dict[str, Metadata]:
        """By id, up to `limit` matching records: with `whole` their metadata, and otherwise nothing."""

    def query(self, collection: str, vector: Vector, limit: int, where: Filter) -> list[str]: ...

    def distances(self, collection: str, vectors: Sequence[Vector], limit: int) -> list[dict[str, float]]:
        """For each vector, the nearest that the index finds."""

    def write(
        self,
        verb: Verb,
        collection: str,
        ids: Sequence[str],
        vectors: Sequence[Vector] | None,
        metadatas: Sequence[Metadata] | None,
    ) -> None: ...

    def delete(self, collection: str, ids: Sequence[str]) -> None: ...

    def close(self) -> None: ...


def replay_log(engine: Engine, collection: str) -> None:
    """Make the first read, on which Chroma indexes its whole log, even what it has indexed already."""
    engine.get(collection, ["-"])


def blames_index(message: str) -> bool:
    """Whether an error of Chroma's is about a vector index. It has no codes that tell."""
    return any(
        sign in message.lower() for sign in ("hnsw", "pickle", "error finding id", "getting embedding")
    )
