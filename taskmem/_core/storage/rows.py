"""What the core needs of a store: rows that never change, and an index that can be made again from them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from taskmem._core.model.protocols import Vector, Where

Tags: TypeAlias = Mapping[str, str | Sequence[str]]
USES = "uses"
"""The one tag that holds a list: the ids that a record depends on. A filter matches any one of them."""
ANY = "*"
"""Stands in USES for a list that is too long to store. Every filter on USES matches it."""
ROWS_A_CALL = 300
"""The most rows that one `put` stores together. It is distributed Chroma's quota."""


@dataclass(frozen=True, slots=True)
class Row:
    """Some facts about one record. The id is the record's, a slash, and a name that holds a checksum."""

    id: str
    kind: str
    data: bytes = b""
    tags: Tags = field(default_factory=dict)
    batch: str = ""
    """For a write that took several calls, its name. The row counts only once that write has ended."""
    plain: Mapping[str, str | float | bool] = field(default_factory=dict)
    """A copy of its verdict for those who read the store with Chroma's own client. It is not read back."""


def record_of(row_id: str) -> str:
    return row_id.partition("/")[0]


class Index(Protocol):
    """An approximate index of vectors. An id begins with the name of its group and a slash."""

    def put(self, vectors: Mapping[str, Vector]) -> None:
        """Add the vectors that it does not hold yet."""

    def delete(self, ids: Sequence[str]) -> None: ...

    def nearest(self, vector: Vector, limit: int, groups: Sequence[str] = ()) -> list[str]:
        """The ids of the nearest vectors, best first: in these groups or, much faster, in all."""

    def missed(self, vectors: Mapping[str, Vector]) -> list[str]:
        """Those of the ids that a search for their own vector does not find."""

    def drop(self) -> None: ...


class Store(Protocol):
    """Calls come from worker threads, and only inside `lock`. Rows come back in any order."""

    @property
    def shared(self) -> bool:
        """Whether other processes can write while this one holds the lock, as on a server."""

    @property
    def page(self) -> int:
        """The most rows that one call returns."""

    def lock(self, *, write: bool) -> AbstractContextManager[object]:
        """Open the store. In a folder, `write` shuts out all other readers and writers meanwhile."""

    def state(self) -> tuple[str, object]:
        """A name that changes when the store is replaced, and a value that changes with every write.

        The value is None where the store cannot know of others' writes.
        """

    def has_earlier_format(self) -> bool:
        """Whether an earlier release wrote it, and its migration has not ended."""

    def clock(self) -> float:
        """The time by which `written_since` goes. Clients agree on it to a second. It needs no lock."""

    def find(self, kinds: Sequence[str], where: Where, most: int | None = None) -> list[Row]:
        """The rows of these kinds that have one of the given values for each tag, or any `most` of them."""

    def ids(self, kinds: Sequence[str], where: Where, most: int | None = None) -> list[str]:
        """The ids of the rows that `find` would return."""

    def exceeds(self, kind: str, where: Where, count: int) -> bool:
        """Whether more than `count` rows match."""

    def rows_of(self, records: Sequence[str]) -> list[Row]:
        """All the rows of these records."""

    def get(self, ids: Sequence[str]) -> list[Row]:
        """The rows that exist among these."""

    def written_since(self, time: float, most: int) -> list[str]:
        """The ids of the rows that were put after this time, or of any `most` of them."""

    def put(self, rows: Sequence[Row]) -> None:
        """Store up to ROWS_A_CALL rows durably, all or none. Storing a row again changes nothing."""

    def announce(self, ids: Sequence[str]) -> None:
        """Have `written_since` return those of these rows that exist, as if they had just been put."""

    def retag(self, rows: Sequence[Row], tag: str, value: str | None) -> None:
        """Set or remove a tag that only helps to find rows, and says nothing about their record."""

    def delete(self, ids: Sequence[str], *, is_private: bool = False) -> None:
        """Remove rows. With `is_private`, their text must also leave the files at the next `wipe`."""

    def index(self, name: str) -> Index: ...

    def wipe(self) -> None:
        """Take deleted private text out of a folder's files. Called outside `lock`."""

    def close(self) -> None:
        """Let go of files and connections. Called outside `lock`; a later `lock` opens them again."""
