"""Stand-ins for the chat model and the embedder, so that tests need no key, no download and no waiting."""

import inspect
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeAlias

from anyio.lowlevel import checkpoint

from taskmem._backends.instant_embed import InstantEmbed
from taskmem._core.errors import InputError
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import ChatStreamChunk, LLMChatResponse, StateMessage

__all__ = ["InstantEmbed", "ScriptedChat"]

_Answer: TypeAlias = str | LLMChatResponse | BaseException
_Reply: TypeAlias = _Answer | Callable[[list[StateMessage]], _Answer | Awaitable[_Answer]]


class ScriptedChat:
    """A chat client that gives the replies it was handed, in order, and then repeats the last.

    A reply is text, an `LLMChatResponse`, an exception to raise, or a function (sync or async) from the
    messages to one of those. `calls` holds the messages of each call so far.
    """

    def __init__(self, replies: _Reply | Iterable[_Reply], *, model: str = "scripted") -> None:
        listed = replies if isinstance(replies, Iterable) and not isinstance(replies, str) else [replies]
        self._replies = list[Any](listed)
        if not self._replies:
            raise InputError("ScriptedChat needs at least one reply.")
        self.model = model
        self.calls: list[list[StateMessage]] = []
        self._lock = threading.Lock()

    async def create(self, messages: Iterable[Any], **options: Any) -> LLMChatResponse:
        """Return the next reply, or raise it if it is an exception."""
        parsed = parse(messages, verbatim=True)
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
        """Yield the next reply, a word at a time and then whole."""
        response = await self.create(messages, **options)
        for word in re.findall(r"\S+\s*|\s+", response.content):
            yield ChatStreamChunk(word)
        yield response
