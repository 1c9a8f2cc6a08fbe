"""The interface that the core needs of a database: immutable rows, and a vector index built from them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from taskmem._core.model.protocols import Vector, Where

Tags: TypeAlias = Mapping[str, str | Sequence[str]]
USES = "uses"
"""The name of the one tag whose value is a list: the ids of the records that a record refers to.

A filter on this tag matches a row whose list holds any of the wanted ids.
"""
ANY = "*"
"""Stored as the USES list of a row whose real list is too long. Every filter on USES matches such a row."""
ROWS_A_CALL = 300
"""The most rows that one `Store.put` may store. Distributed Chroma allows no more in one write."""


@dataclass(frozen=True, slots=True)
class Row:
    """One row in Chroma, which holds some fields of one record, such as a step's new result.

    Its id has the form `RECORD_ID/CREATION_TIME/CHECKSUM`.
    """

    id: str
    kind: str
    data: bytes = b""
    tags: Tags = field(default_factory=dict)
    batch: str = ""
    """If the row belongs to a write of several requests, that write's name.

    Readers ignore the row until the write's last request has arrived.
    """
    plain: Mapping[str, str | float | bool] = field(default_factory=dict)
    """The verdict's fields as plain metadata, for people who use Chroma's own client. We never read them."""


def record_of(row_id: str) -> str:
    return row_id.partition("/")[0]


class Index(Protocol):
    """An approximate nearest-neighbour index of vectors.

    Its ids have the form `GROUP/RECORD_ID/VERSION`. A group is one kind of record, such as steps, of one user
    or project.
    """

    def put(self, vectors: Mapping[str, Vector]) -> None:
        """Add these vectors under their ids, skipping ids that the index has already."""

    def delete(self, ids: Sequence[str]) -> None: ...

    def nearest(self, vector: Vector, limit: int, groups: Sequence[str] = ()) -> list[str]:
        """Return the ids of the `limit` vectors nearest to `vector`, best first.

        `groups` keeps only ids whose part before the first slash is listed, which is much slower.
        """

    def missed(self, vectors: Mapping[str, Vector]) -> list[str]:
        """Return the ids that the index has lost: a search for their own vector does not find them."""

    def drop(self) -> None: ...


class Store(Protocol):
    """A database of `Row` objects, each an immutable piece of a record. Results come in any order.

    Call its methods from worker threads, inside `with store.lock(...)`.
    """

    @property
    def shared(self) -> bool:
        """Whether other processes can write while this one holds the lock, as on a server."""

    @property
    def page(self) -> int:
        """The largest number of rows that a single request to the database returns."""

    def lock(self, *, write: bool) -> AbstractContextManager[object]:
        """Open the store for the length of a `with` block.

        In a folder, `write` keeps all other readers and writers out meanwhile.
        """

    def state(self) -> tuple[str, object]:
        """Return the store's identity, and a value that changes with every write.

        The identity changes when the store is replaced, as by a backup. The value is None for a server, where
        others can write unnoticed.
        """

    def has_earlier_format(self) -> bool:
        """Whether an earlier release wrote the store, and it has not been fully migrated yet."""

    def clock(self) -> float:
        """Return the current time by the store's clock, on which all its clients agree to within a second."""

    def find(self, kinds: Sequence[str], where: Where, most: int | None = None) -> list[Row]:
        """Return the rows of these kinds whose tags match `where`, or any `most` of them.

        For example, `{"scope": ["a", "b"], "pinned": ["1"]}` matches the pinned rows of two scopes.
        """

    def ids(self, kinds: Sequence[str], where: Where, most: int | None = None) -> list[str]:
        """Return only the ids of the rows of these kinds whose tags match `where`, up to `most` of them."""

    def exceeds(self, kind: str, where: Where, count: int) -> bool:
        """Whether more than `count` rows of this kind have tags that match `where`."""

    def rows_of(self, records: Sequence[str]) -> list[Row]:
        """Return all the database rows that make up the records with these ids."""

    def get(self, ids: Sequence[str]) -> list[Row]:
        """Return the rows with these ids, leaving out ids that are not stored."""

    def written_since(self, time: float, most: int) -> list[str]:
        """Return the ids of up to `most` rows that were stored after `time`, in no particular order."""

    def put(self, rows: Sequence[Row]) -> None:
        """Store up to 300 database rows durably, all or none. Storing a row again changes nothing."""

    def announce(self, ids: Sequence[str]) -> None:
        """Set these rows' time of writing to now, so that `written_since` shows them to other clients."""

    def retag(self, rows: Sequence[Row], tag: str, value: str | None) -> None:
        """Set a bookkeeping tag, such as "not indexed yet", on database rows. None removes the tag."""

    def delete(self, ids: Sequence[str], *, is_private: bool = False) -> None:
        """Delete these database rows. With `is_private`, the next `wipe` also erases them from disk."""

    def index(self, name: str) -> Index: ...

    def wipe(self) -> None:
        """Erase from the store's files the text of rows deleted with `is_private`. Call it outside `lock`."""

    def close(self) -> None:
        """Let go of files and connections. Called outside `lock`; a later `lock` opens them again."""
