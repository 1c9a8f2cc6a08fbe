"""What the core needs of a store: tables of rows, and a journal."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from numpy.typing import ArrayLike

from taskmem._core.errors import StoreError
from taskmem._core.model.protocols import Vector, Where

Table: TypeAlias = Literal["steps", "notes", "rules", "ledger"]
SEARCHED: tuple[Table, ...] = ("steps", "notes", "rules")
"""The tables whose rows have vectors."""
TABLES: tuple[Table, ...] = (*SEARCHED, "ledger")
Tags: TypeAlias = Mapping[str, str | Sequence[str]]
USES = "uses"
"""The one tag that holds a list: the ids that a record depends on. A filter matches any one of them."""


class DamagedError(StoreError):
    """A record cannot be read."""


@dataclass(frozen=True, slots=True)
class Row:
    """What a store keeps: opaque bytes, a few short tags to filter on, and a unit vector to search by.

    Every row has the tag `scope`. Ledger rows have no vector, and neither has a row that was read back
    or that replaces a stored one and keeps its vector.
    """

    id: str
    payload: bytes
    tags: Tags
    vector: Vector | None = field(default=None, compare=False)


def closes(row: Row) -> bool:
    """Whether a row of the journal ends its round."""
    return row.tags.get("kind") == "close"


class Store(Protocol):
    """Calls come from worker threads, and only inside `lock`. Only `append` may write under a read lock."""

    @property
    def shared(self) -> bool:
        """Whether other processes can append to the journal while this one holds the write lock."""

    def lock(self, *, write: bool, wait: bool = True, fresh: bool = True) -> AbstractContextManager[object]:
        """Give a current view of the store; with `write`, the sole right to change its tables.

        A shared store refuses a taken right at once without `wait`, and reuses its last view without `fresh`.
        """

    def manifest(self) -> Mapping[str, Any]:
        """What `set_manifest` was last given; empty for a new store."""

    def set_manifest(self, manifest: Mapping[str, Any]) -> None:
        """Keep a few JSON values about the store as a whole."""

    def get(self, table: Table, ids: Sequence[str]) -> list[Row]:
        """The rows that exist among `ids`, in any order."""

    def ids(self, table: Table, where: Where, limit: int | None = None) -> list[str]:
        """The ids of matching rows, oldest first. A filter on USES may give a few that do not match."""

    def search(
        self, table: Table, vector: Vector, scopes: Sequence[str], limit: int
    ) -> list[tuple[Row, float]]:
        """The nearest rows of these scopes with their inner products, best first."""

    def missed(self, table: Table, ids: Sequence[str]) -> list[str]:
        """The rows that a search for their own vector can miss."""

    def mend(self, table: Table, ids: Sequence[str]) -> None:
        """Have searches find these rows without the index."""

    def put(self, table: Table, rows: Sequence[Row]) -> None:
        """Add or replace rows, durably."""

    def delete(self, table: Table, ids: Sequence[str]) -> None:
        """Remove rows; unknown ids are ignored."""

    def reindex(self, vectors: Mapping[Table, Mapping[str, ArrayLike]], manifest: Mapping[str, Any]) -> None:
        """Give every row of the searched tables a new vector and set the manifest, all or nothing."""

    def journal(self) -> tuple[Mapping[int, Sequence[Row]], float]:
        """The rows of the first round and, if it is closed, of the next; and `retire`'s latest time."""

    def append(self, number: int, rows: Sequence[Row]) -> None:
        """Add rows to a round of the journal, then look at the store afresh."""

    def retire(self, time: float) -> None:
        """Delete the journal's first round, whose last write was at `time`."""

    def wipe(self) -> None:
        """Take the text that removals have deleted out of its files. Called outside `lock`."""

    def close(self) -> None:
        """Let go of files and connections. Called outside `lock`; a later `lock` opens them again."""
