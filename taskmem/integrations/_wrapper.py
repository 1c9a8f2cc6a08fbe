"""`with_memory`: a client of the openai or the anthropic SDK, with memory."""

import functools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from taskmem._core.errors import InputError
from taskmem._core.history.inject import Placement
from taskmem.integrations._learner import learning_with
from taskmem.integrations._sdk import AsyncClient, SyncClient
from taskmem.integrations._turns.link import DEADLINE, Extraction, MemoryLike, link_to, memory_at

if TYPE_CHECKING:
    import anthropic
    import openai

    from taskmem._condense.condenser import Condenser

    # Type checkers learn from these that a wrapped client has both its SDK's methods and ours.
    class WithMemory(SyncClient, openai.OpenAI): ...

    class AsyncWithMemory(AsyncClient, openai.AsyncOpenAI): ...

    class AnthropicWithMemory(SyncClient, anthropic.Anthropic): ...

    class AsyncAnthropicWithMemory(AsyncClient, anthropic.AsyncAnthropic): ...


class _Options(TypedDict, total=False):
    learn_with: str | None
    project: str | None
    share: bool
    placement: Placement
    budget: int | None
    deadline: float
    condenser: "Condenser | None"
    extract: Extraction | None
    tags: Mapping[str, str] | None


@overload
def with_memory(
    client: "openai.OpenAI", memory: MemoryLike, user_id: str | None = None, **options: Unpack[_Options]
) -> "WithMemory": ...
@overload
def with_memory(
    client: "openai.AsyncOpenAI", memory: MemoryLike, user_id: str | None = None, **options: Unpack[_Options]
) -> "AsyncWithMemory": ...
@overload
def with_memory(
    client: "anthropic.Anthropic", memory: MemoryLike, user_id: str | None = None, **options: Unpack[_Options]
) -> "AnthropicWithMemory": ...
@overload
def with_memory(
    client: "anthropic.AsyncAnthropic",
    memory: MemoryLike,
    user_id: str | None = None,
    **options: Unpack[_Options],
) -> "AsyncAnthropicWithMemory": ...
def with_memory(
    client: Any,
    memory: MemoryLike,
    user_id: str | None = None,
    *,
    learn_with: str | None = None,
    project: str | None = None,
    share: bool = False,
    placement: Placement = "end",
    budget: int | None = None,
    deadline: float = DEADLINE,
    condenser: "Condenser | None" = None,
    extract: Extraction | None = None,
    tags: Mapping[str, str] | None = None,
) -> Any:
    """Return a copy of a client whose Chat Completions, Responses and Messages calls have memory.

    The copy also has `feedback(episode_id, outcome)`, `flush(timeout)` and `memory`.

    Args:
        client: A sync or async client of the openai or the anthropic SDK. It is left as it is.
        memory: A `TaskMem`, a folder or a URL.
        user_id: Whose records these are. Without it, each request's `user` says so.
        learn_with: A model that this client can reach. It becomes the memory's `chat_client` here.
        project: Keeps this project's records apart from the user's others.
        share: Steps go to the project, for all its users to learn from. Notes stay with their user.
        placement: Where the advice goes: at the "end" of the conversation, or in the "system" prompt.
        budget: The most tokens of advice, if not the policy's.
        deadline: Seconds to wait for recall before the request goes without it.
        condenser: Keeps each request within the model's context window.
        extract: Take notes on what the user says, in the "background" or "inline" with the reply.
        tags: Stored with each run, such as its agent, model or prompt version.
    """
    kind = _subclass(client.__class__)
    awaited, opened = issubclass(kind, AsyncClient), memory_at(memory)
    link = link_to(
        opened if learn_with is None else learning_with(opened, learn_with, client, awaited=awaited),
        user_id,
        opened=opened,
        project=project,
        share=share,
        placement=placement,
        budget=budget,
        deadline=deadline,
        condenser=condenser,
        extract=extract,
        tags=tags,
        on_callers_loop=awaited,
    )
    pattern: Any = object.__new__(kind)  # The SDK's own `copy` then builds a client of this class.
    vars(pattern).update(vars(client), _link=link)
    return pattern.copy()


@functools.cache
def _subclass(kind: type) -> type:
    """Return a subclass of the client's class that has memory. It keeps the name, which the SDK sends."""
    if issubclass(kind, SyncClient | AsyncClient):
        return kind
    for base in kind.__mro__:
        sdk = base.__module__.partition(".")[0]
        if sdk in ("openai", "anthropic") and base.__name__ in ("SyncAPIClient", "AsyncAPIClient"):
            ours: type = SyncClient if base.__name__ == "SyncAPIClient" else AsyncClient
            return type(kind.__name__, (ours, kind), {"__module__": __name__, "_sdk": sys.modules[sdk]})
    raise InputError(
        f"with_memory takes a client of the openai or the anthropic SDK, such as OpenAI() or "
        f"AsyncAnthropic(), not a {kind.__name__}."
    )
