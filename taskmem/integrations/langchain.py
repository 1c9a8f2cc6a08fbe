"""Memory for LangChain and LangGraph agents: `create_agent(model, middleware=[MemoryMiddleware(...)])`."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any

from taskmem._core.errors import missing_extra
from taskmem._core.history.parse import get
from taskmem._core.runtime.loops import block_on
from taskmem.integrations._turns.attached import Attached
from taskmem.integrations._turns.turn import Turn

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain_core.runnables import ensure_config
except ImportError as error:
    raise missing_extra("langchain", "MemoryMiddleware") from error

__all__ = ["MemoryMiddleware"]

_WITHHELD = ("content_filter", "content_filtered", "guardrail_intervened", "refusal", "SAFETY")


class MemoryMiddleware(Attached, AgentMiddleware):
    """Recalls before each model call and records after it, in the background.

    The agent's state never holds our text. The arguments are those of `with_memory`. Without `user_id`, the
    user is the `user_id` of each call's context, or else of its `configurable`. `user_id` may also be a
    function from the context to the user.
    """

    def wrap_model_call(self, request: ModelRequest, handler: Callable[..., ModelResponse]) -> ModelResponse:
        """Add advice to a model call of LangChain's `invoke` or `stream`, and record the reply."""
        if (turn := block_on(lambda: self._turn(request, awaited=False))) is None:
            return handler(request)
        with closing(turn):
            while True:
                try:
                    response = handler(block_on(lambda: _advised(turn, request)))
                    return block_on(partial(_finish, turn, response))
                except Exception as error:
                    if not turn.can_retry(str(error)):
                        raise

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[..., Awaitable[ModelResponse]]
    ) -> ModelResponse:
        """Add advice to a model call of LangChain's `ainvoke` or `astream`, and record the reply."""
        if (turn := await self._turn(request, awaited=True)) is None:
            return await handler(request)
        with closing(turn):
            while True:
                try:
                    return await _finish(turn, await handler(await _advised(turn, request)))
                except Exception as error:
                    if not turn.can_retry(str(error)):
                        raise

    async def _turn(self, request: ModelRequest, *, awaited: bool) -> Turn | None:
        context, configured = get(request.runtime, "context"), ensure_config().get("configurable", {})
        if context is None or (not self._user_of and get(context, "user_id") is None):
            context = configured
        system = [request.system_message] if request.system_message else []
        tools = [tool if isinstance(tool, dict) else tool.name for tool in request.tools]
        return await self._begin(context, [*system, *request.messages], tools, awaited=awaited)


async def _advised(turn: Turn, request: ModelRequest) -> ModelRequest:
    messages: list[Any] = list(await turn.prompt())
    system = messages.pop(0) if request.system_message else None
    return request.override(system_message=system, messages=messages)


async def _finish(turn: Turn, response: ModelResponse) -> ModelResponse:
    said = response.result[0].response_metadata if response.result else {}
    endings = (said.get(name) for name in ("finish_reason", "stop_reason", "stopReason"))
    if response.result and not any(ending in _WITHHELD for ending in endings):
        turn.finish(response.result, response.result[0].id)
        await turn.saved()
    return response
