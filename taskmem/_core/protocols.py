"""What a custom chat client, embedder, critic or store must offer."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from taskmem._core.messages import LLMChatResponse, StateMessage
from taskmem._core.verdict import VerdictLike

Vector: TypeAlias = NDArray[np.float32]
Critic: TypeAlias = Callable[[list[StateMessage]], VerdictLike | Awaitable[VerdictLike | None] | None]
TokenCounter: TypeAlias = Callable[[str], int]
Table: TypeAlias = Literal["steps", "notes", "ledger"]
Where: TypeAlias = Mapping[str, Sequence[str]]
"""Rows match if, for every key, their tag of that name is one of the values."""


class ChatClient(Protocol):
    """A chat model. An attribute `model`, if there is one, keeps its cached rules apart from others'."""

    async def create(self, messages: Sequence[StateMessage], /) -> LLMChatResponse:
        """The model's whole answer to the messages."""


class Embedder(Protocol):
    """An embedding model. It may also offer `readable(text)`: the share of a text that it can read."""

    @property
    def model(self) -> str:
        """The name by which a store remembers it."""

    async def embed(self, texts: Sequence[str], /) -> ArrayLike:
        """One vector for each text."""


@dataclass(frozen=True, slots=True)
class Row:
    """What a store keeps: opaque bytes, a few short tags to filter on, and a unit vector to search by.

    Every row has the tag `scope`. Ledger rows have no vector, and neither has a row that was read back
    or that replaces a stored one and keeps its vector.
    """

    id: str
    payload: bytes
    tags: Mapping[str, str]
    vector: Vector | None = field(default=None, compare=False)


class Store(Protocol):
    """Three tables of rows. Calls come from worker threads, and only inside `lock`.

    A store may also have the attributes `embedding` and `top_k`, which a memory then adopts.
    """

    def lock(self, *, write: bool) -> AbstractContextManager[object]:
        """Give a current view of the store; with `write`, keep every other writer out meanwhile."""

    def manifest(self) -> Mapping[str, Any]:
        """What `set_manifest` was last given; empty for a new store."""

    def set_manifest(self, manifest: Mapping[str, Any]) -> None:
        """Keep a few JSON values about the store as a whole."""

    def get(self, table: Table, ids: Sequence[str]) -> list[Row]:
        """The rows that exist among `ids`, in any order."""

    def ids(self, table: Table, where: Where) -> list[str]:
        """The ids of all matching rows, oldest first."""

    def search(
        self, table: Table, vector: Vector, scopes: Sequence[str], limit: int
    ) -> list[tuple[Row, float]]:
        """The nearest rows of these scopes with their inner products, best first."""

    def put(self, table: Table, rows: Sequence[Row]) -> None:
        """Add or replace rows, durably. A replacement has the same tag names as before."""

    def delete(self, table: Table, ids: Sequence[str]) -> None:
        """Remove rows; unknown ids are ignored."""

    def close(self) -> None:
        """Let go of files and connections. Called outside `lock`; a later `lock` opens them again."""
