"""Messages as chat models take them, and answers as our callers take them."""

from collections.abc import Iterable
from typing import Any

from taskmem._core.errors import InputError, ModelError
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import (
    LLMChatResponse,
    ToolCall,
    ToolMessage,
    UserMessage,
    calls_of,
    pair_results,
)
from taskmem._core.text.reasoning import without_reasoning
from taskmem._core.text.strings import clean


def chat_messages(messages: Iterable[Any] | str) -> list[dict[str, Any]]:
    """Messages of any accepted shape as Chat Completions dicts, each result with its call's id."""
    parsed = [UserMessage(messages)] if isinstance(messages, str) else parse(messages, verbatim=True)
    if not parsed:
        raise InputError("A chat model needs at least one message.")
    written: list[dict[str, Any]] = []
    waiting: list[ToolCall] = []
    for position, message in enumerate(parsed):
        item: dict[str, Any] = {"role": message.role, "content": clean(message.content)}
        if isinstance(message, ToolMessage):
            [answered] = pair_results(waiting, [message])
            item["tool_call_id"] = message.tool_call_id if answered is None else waiting.pop(answered).id
        elif calls := calls_of(message):
            waiting = [
                ToolCall(call.name, clean(call.arguments), call.id or f"call_{position}_{number}")
                for number, call in enumerate(calls)
            ]
            item["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in waiting
            ]
        written.append(item)
    return written


def answer(
    model: str, text: str, finish_reason: str | None, prompt_tokens: int | None, completion_tokens: int | None
) -> LLMChatResponse:
    """The response for a model's raw text, or an error if only reasoning or nothing is there."""
    if content := without_reasoning(text):
        return LLMChatResponse(content, finish_reason, prompt_tokens, completion_tokens)
    if finish_reason == "length":
        raise ModelError(f"{model} reached its token limit before it began to answer. Raise the limit.")
    raise ModelError(f"{model} gave no text (finish reason: {finish_reason}). Try again, or another model.")
