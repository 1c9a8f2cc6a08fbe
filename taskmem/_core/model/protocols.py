"""What a custom chat client, embedder or critic must offer."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from taskmem._core.model.messages import LLMChatResponse, StateMessage
from taskmem._core.model.verdict import VerdictLike

Vector: TypeAlias = NDArray[np.float32]
Critic: TypeAlias = Callable[[list[StateMessage]], VerdictLike | Awaitable[VerdictLike | None] | None]
TokenCounter: TypeAlias = Callable[[str], int]
Where: TypeAlias = Mapping[str, Sequence[str]]
"""A filter on stored rows. `{"scope": ["a", "b"]}` matches those whose tag `scope` is "a" or "b"."""


class ChatClient(Protocol):
    """The interface of a chat model. An optional attribute `model` gives the model's name."""

    async def create(self, messages: Sequence[StateMessage], /) -> LLMChatResponse:
        """The model's whole answer to the messages."""


class Embedder(Protocol):
    """An embedding model. It may also offer `readable(text)`: the share of a text that it can read."""

    @property
    def model(self) -> str:
        """The model's name, which a store records to know what made its vectors."""

    async def embed(self, texts: Sequence[str], /) -> ArrayLike:
        """One vector for each text."""
