"""Stand-ins for the two models, so that tests need no key, no download and no waiting."""

import inspect
import re
import threading
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from anyio.lowlevel import checkpoint
from numpy.typing import NDArray

from taskmem._core.errors import InputError
from taskmem._core.messages import ChatStreamChunk, LLMChatResponse, StateMessage
from taskmem._core.parse import parse

__all__ = ["InstantEmbed", "ScriptedChat"]

_Answer: TypeAlias = str | LLMChatResponse | BaseException
_Reply: TypeAlias = _Answer | Callable[[list[StateMessage]], _Answer | Awaitable[_Answer]]

_TERM = re.compile(r"([\u3040-\u9fff]+)|[^\W_\u3040-\u9fff]+")


class ScriptedChat:
    """A chat client that gives the replies it was handed, in order, and then repeats the last.

    A reply is text, an `LLMChatResponse`, an exception to raise, or a function (sync or async) from the
    messages to one of those. `calls` holds the messages of each call so far.
    """

    def __init__(self, replies: _Reply | Iterable[_Reply], *, model: str = "scripted") -> None:
        self._replies: list[Any] = (
            list(replies) if isinstance(replies, Iterable) and not isinstance(replies, str) else [replies]
        )
        if not self._replies:
            raise InputError("ScriptedChat needs at least one reply.")
        self.model = model
        self.calls: list[list[StateMessage]] = []
        self._lock = threading.Lock()

    async def create(self, messages: Iterable[Any], **_options: Any) -> LLMChatResponse:
        """The next reply."""
        parsed = parse(messages)
        with self._lock:
            reply = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
            self.calls.append(parsed)
        await checkpoint()
        if callable(reply) and not isinstance(reply, type):
            reply = reply(parsed)
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, BaseException) or (isinstance(reply, type) and issubclass(reply, BaseException)):
            raise reply
        return reply if isinstance(reply, LLMChatResponse) else LLMChatResponse(reply, "stop")

    async def create_on_stream(
        self, messages: Iterable[Any], **options: Any
    ) -> AsyncIterator[ChatStreamChunk | LLMChatResponse]:
        """The next reply, a word at a time and then whole."""
        response = await self.create(messages, **options)
        for word in re.findall(r"\S+\s*|\s+", response.content):
            yield ChatStreamChunk(word)
        yield response


class InstantEmbed:
    """An embedder that hashes words and pairs of Chinese characters: it sees overlap, never meaning.

    Its vectors are the same in every process, and a store made with it reopens without being given it.
    """

    def __init__(self, dimension: int = 384) -> None:
        if not isinstance(dimension, int) or dimension < 1:
            raise InputError(f"dimension must be a positive whole number, not {dimension!r}.")
        self.dimension = dimension
        self.model = f"instant:{dimension}"

    async def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """One unit vector for each text."""
        await checkpoint()
        vectors = np.zeros((len(texts), self.dimension), np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            for term in set(_terms(text)):
                code = zlib.crc32(term.encode())
                # Signs make collisions cancel out, so that long unrelated texts stay far apart.
                vector[code % self.dimension] += 1 if code >> 31 else -1
            if not vector.any():
                vector[0] = 1
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors


def _terms(text: str) -> Iterator[str]:
    for found in _TERM.finditer(text.casefold()):
        if run := found[1]:
            yield from (run[start : start + 2] for start in range(max(len(run) - 1, 1)))
        else:
            yield found[0]
