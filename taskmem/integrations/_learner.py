"""`learn_with`: a chat client that sends memory's own calls through the application's SDK client."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from anyio import CapacityLimiter, to_thread

from taskmem._backends.anthropic_chat import AnthropicChatClient
from taskmem._backends.openai_chat import OpenAIChatClient
from taskmem._backends.openai_sdk import Clients
from taskmem._core.runtime.loops import own_work
from taskmem._memory import TaskMem, service_of, with_service


class _Borrowed(Clients):
    """A connection pool for taskmem's chat client that sends every call through the application's SDK client.

    The application, not taskmem, closes that client.
    """

    def __init__(self, create: Callable[..., Awaitable[Any]]) -> None:
        super().__init__(None)
        route = SimpleNamespace(create=create)
        self._client = SimpleNamespace(messages=route, chat=SimpleNamespace(completions=route))

    async def current(self) -> Any:
        return self._client


def learning_with(memory: TaskMem, model: str, client: Any, *, awaited: bool) -> TaskMem:
    """Return a copy of the memory that makes its own LLM calls to `model` through the SDK `client`."""
    is_openai = hasattr(client, "chat")

    async def create(**request: Any) -> Any:
        route = client.chat.completions if is_openai else client.messages
        with own_work():  # The client may be one that has memory already.
            if awaited:
                return await route.create(**request)
            return await to_thread.run_sync(
                lambda: route.create(**request), abandon_on_cancel=True, limiter=CapacityLimiter(1)
            )

    chat = OpenAIChatClient(model) if is_openai else AnthropicChatClient(model)
    chat._clients = _Borrowed(create)
    service = service_of(memory)
    return with_service(memory, replace(service, parts=replace(service.parts, chat=chat)))
