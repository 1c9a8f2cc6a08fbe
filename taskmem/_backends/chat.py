"""What the chat clients share: reading the caller's messages, and turning a model's text into a response."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, ClassVar, Self, TypeAlias

from taskmem._backends.arguments import check_model, settings
from taskmem._backends.openai_sdk import Clients
from taskmem._core.errors import InputError, ModelError
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import ChatStreamChunk, LLMChatResponse, StateMessage, UserMessage, calls_of
from taskmem._core.text.replies import without_reasoning
from taskmem._core.text.strings import clean

Messages: TypeAlias = Iterable[Any] | str
Events: TypeAlias = AsyncIterator[ChatStreamChunk | LLMChatResponse]


class ApiChatClient:
    """The base of the OpenAI and Anthropic clients. Each of those adds `create_on_stream`."""

    _connections: ClassVar[type[Clients]] = Clients
    create_on_stream: Callable[..., Events]

    def __init__(
        self,
        model: str,
        stream: bool = False,
        client_kwargs: Mapping[str, Any] | None = None,
        inference_kwargs: Mapping[str, Any] | None = None,
        http_client_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.stream = check_model(model), stream
        self._inference = settings("inference_kwargs", inference_kwargs)
        self._clients = self._connections(client_kwargs, http_client_kwargs)

    async def create(self, messages: Messages, **options: Any) -> LLMChatResponse:
        """Return the model's whole answer. `options` override `inference_kwargs` for this call."""
        *_, response = [event async for event in self.create_on_stream(messages, **options)]
        assert isinstance(response, LLMChatResponse)
        return response

    async def aclose(self) -> None:
        """Close this event loop's connections. A later call opens new ones."""
        await self._clients.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def parsed(messages: Messages) -> list[StateMessage]:
    """Convert a caller's chat messages into taskmem's message classes. A string becomes one user message."""
    if found := [UserMessage(messages)] if isinstance(messages, str) else parse(messages, verbatim=True):
        return [*found]
    raise InputError("A chat model needs at least one message.")


def text_with_calls(message: StateMessage) -> str:
    """Return a message's text followed by its tool calls, each as a line such as `search({"q": 1})`."""
    calls = (f"{call.name}({call.arguments})" for call in calls_of(message))
    return clean("\n".join(filter(None, [message.content, *calls])))


def response_of(model: str, text: str, finish_reason: str | None, *tokens: int | None) -> LLMChatResponse:
    """Build a response from a model's text, minus `<think>` blocks. Raise ModelError if nothing is left."""
    if content := without_reasoning(text):
        return LLMChatResponse(content, finish_reason, *tokens)
    if finish_reason == "length":
        raise ModelError(f"{model} reached its token limit before it began to answer. Raise the limit.")
    raise ModelError(f"{model} gave no text (finish reason: {finish_reason}). Try again, or another model.")
