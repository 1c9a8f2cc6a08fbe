"""Memory for Pydantic AI agents, on any model: `Agent(model, capabilities=[MemoryCapability(...)])`."""

import json
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any
from uuid import uuid4

from taskmem._core.errors import missing_extra
from taskmem._core.history.inject import signatures_of
from taskmem.integrations._turns.apis import Json
from taskmem.integrations._turns.attached import Attached
from taskmem.integrations._turns.turn import Turn

try:
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.messages import InstructionPart, ModelMessage, ModelResponse
    from pydantic_ai.models import ModelRequestContext
except ImportError as error:
    raise missing_extra("pydantic-ai", "MemoryCapability") from error

__all__ = ["MemoryCapability"]

_turns: ContextVar[list[Turn | None]] = ContextVar("turns")


class MemoryCapability(Attached, AbstractCapability[Any]):
    """Recalls before each model request and records after it, in the background.

    The run's message history never holds our text. The arguments are those of `with_memory`. Without
    `user_id`, the user is the `user_id` of each run's `deps`. `user_id` may also be a function from `deps`
    to the user.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    @classmethod
    def get_serialization_name(cls) -> str | None:
        """Return None: this capability holds a live memory, so an agent's spec cannot name it."""
        return None

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        """Record the model's reply as a step. Pydantic AI calls this around all attempts at one request."""
        attempts: list[Turn | None] = []
        token = _turns.set(attempts)
        try:
            response: ModelResponse = await handler(request_context)
            whole = response.finish_reason not in ("content_filter", "error") and response.state == "complete"
            if whole and attempts and (turn := attempts[-1]):
                # Feedback names a reply by its id, which some providers don't give.
                response.provider_response_id = response.provider_response_id or f"taskmem_{uuid4().hex}"
                turn.finish(list(_items([response])), response.provider_response_id)
                await turn.saved()
            return response
        finally:
            _turns.reset(token)
            _close(attempts)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Add advice to the request, not to the run's history. Pydantic AI calls this before each attempt."""
        attempts, parameters = _turns.get([]), request_context.model_request_parameters
        _close(attempts)
        instructions = parameters.instruction_parts or []
        system = {"role": "system", "content": InstructionPart.join(instructions) or ""}
        items = [system, *_items(request_context.messages)]
        tools = [tool.name for tool in (*parameters.function_tools, *parameters.output_tools)]
        attempts.append(turn := await self._begin(ctx.deps, items, tools, awaited=True))
        if turn is None:
            return request_context
        prompt, *sent = await turn.prompt()
        if added := prompt["content"].removeprefix(system["content"]).strip():
            parts = [*instructions, InstructionPart(added, dynamic=True)]
            parameters = replace(parameters, instruction_parts=parts)
        messages = _edited(request_context.messages, items[1:], sent)
        return replace(request_context, messages=messages, model_request_parameters=parameters)


def _close(attempts: Sequence[Turn | None]) -> None:
    for turn in filter(None, attempts):
        turn.close()


def _items(messages: Sequence[ModelMessage]) -> Iterator[Json]:
    """Yield Pydantic AI's messages as dicts in Anthropic's format.

    Each dict's `at` holds the indexes of the message and of the part that it came from.
    """
    for number, message in enumerate(messages):
        if isinstance(message, ModelResponse):
            blocks = list(filter(None, map(_block, message.parts)))
            yield {"role": "assistant", "content": blocks, "at": (number, None)}
            continue
        for place, part in enumerate(message.parts):
            if item := _request_item(part):
                yield {**item, "at": (number, place)}


def _request_item(part: Any) -> Json | None:
    if part.part_kind in ("system-prompt", "user-prompt"):
        content = [part.content] if isinstance(part.content, str) else part.content
        return {"role": part.part_kind.removesuffix("-prompt"), "content": "\n".join(map(_words, content))}
    if part.part_kind == "tool-return":
        text, failed = part.model_response_str(wrap_if_error=False), part.outcome != "success"
    elif part.part_kind in ("retry-prompt", "retry-feedback"):
        text, failed = part.model_response(), True
    else:
        return None
    if not getattr(part, "tool_name", None):
        return {"role": "user", "content": text}
    return {"role": "tool", "content": text, "tool_call_id": part.tool_call_id, "is_error": failed}


def _block(part: Any) -> Json | None:
    if part.part_kind == "text":
        return {"type": "text", "text": part.content}
    if part.part_kind == "thinking" and _is_bound(part):
        return {"type": "thinking", "thinking": "", "signature": part.signature}
    if part.part_kind in ("tool-call", "builtin-tool-call", "native-tool-call"):
        call = {"id": part.tool_call_id, "name": part.tool_name, "input": part.args_as_json_str()}
        return {"type": "tool_use" if part.part_kind == "tool-call" else "server_tool_use", **call}
    if part.part_kind in ("builtin-tool-return", "native-tool-return"):
        return {"type": "tool_result", "tool_use_id": part.tool_call_id, "content": part.model_response_str()}
    return None


def _is_bound(part: Any) -> bool:
    """Return whether a thinking part is signed by Anthropic, which refuses it once earlier text changes."""
    provider = part.provider_name or ""
    return bool(part.signature) and any(name in provider for name in ("anthropic", "bedrock", "openrouter"))


def _words(content: Any) -> str:
    text = content if isinstance(content, str) else getattr(content, "content", None)
    if isinstance(text, str):
        return text
    if content.kind == "cache-point":
        return ""
    return "[image]" if content.kind == "image-url" or getattr(content, "is_image", False) else "[file]"


def _edited(
    messages: Sequence[ModelMessage], items: Sequence[Json], sent: Sequence[Json]
) -> list[ModelMessage]:
    """Return Pydantic AI's `messages` with advice added and invalid thinking removed.

    `items` are the same messages as dicts before those changes, and `sent` the dicts after them.
    """
    edited: list[Any] = list(messages)
    now = {item["at"]: item for item in sent}
    for item in items:
        (number, place), after = item["at"], now.get(item["at"])
        if after is item:
            continue
        parts = list(edited[number].parts)
        if place is not None and after:
            parts[place] = _extended(parts[place], after["content"][len(item["content"]) :])
        elif not signatures_of(after):
            parts = [part for part in parts if part.part_kind != "thinking" or not _is_bound(part)]
        edited[number] = replace(edited[number], parts=parts)
    return edited


def _extended(part: Any, added: str) -> Any:
    if isinstance(part.content, str):
        return replace(part, content=part.content + added)
    if part.part_kind == "user-prompt":
        return replace(part, content=[*part.content, added.lstrip()])
    if part.part_kind == "tool-return":
        text = part.model_response_str(wrap_if_error=False) + added
        return replace(part, content=[text, *part.files] if part.files else text, tool_kind=None)
    return replace(part, content=json.dumps(part.content, default=str) + added)
