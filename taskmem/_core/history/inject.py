"""Builds and edits messages in the shape that the caller uses, without changing the originals."""

import copy
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from taskmem._core.errors import InputError
from taskmem._core.history.parse import CONTENTS, get, is_part, items_in, kind_of, parse_item, role_of, unwrap
from taskmem._core.model.messages import StateMessage, SystemMessage, UserMessage

Placement = Literal["system", "end"]

_ANTHROPIC_BLOCKS = {"tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use"}
# Gateways that speak Chat Completions carry thinking blocks beside the content.
_THINKING_FIELDS = ("content", "thinking_blocks", "reasoning_details")


def check_placement(placement: str) -> None:
    if placement not in ("system", "end"):
        raise InputError(f"placement must be 'system' or 'end', not {placement!r}.")


def in_system_prompt(items: Sequence[Any], text: str) -> list[Any]:
    """Return a new list with `text` after its system prompt, or as the system prompt if it has none."""
    if items and role_of(items[0]) == "system":
        return [append_text(items[0], text), *items[1:]]
    return [new_message("system", text, items), *items]


def lacks_system_role(items: Sequence[Any]) -> bool:
    """Return whether the messages are for an API that takes its system prompt as a separate argument.

    Anthropic is recognised by content blocks such as `tool_use`, and Gemini and Bedrock by content parts that
    have no `type`.
    """
    return any(
        (is_part(part) and not kind_of(part))
        or kind_of(part) in _ANTHROPIC_BLOCKS
        or get(part, "source")
        or get(part, "cache_control")
        for item in items
        if (get(item, "role") or get(item, "parts")) and role_of(item) != "tool"
        for part in items_in(content_of(item))
    )


def check_editable(items: Sequence[Any]) -> None:
    """Raise InputError for Pydantic AI's messages, to which we cannot add text."""
    if any(get(item, "kind") in ("request", "response") for item in items):
        raise InputError(
            "Text cannot be added to Pydantic AI's messages here. Give the agent a MemoryCapability, "
            "from taskmem.integrations.pydantic_ai, or put the text of recall() into its instructions."
        )


def new_message(role: Literal["system", "user"], text: str, like: Sequence[Any]) -> Any:
    """Return a new message with this role and text, in the same format as the messages in `like`."""
    model = next((item for item in like if role_of(item) == "user"), like[0] if like else None)
    name = "system" if role == "system" else "human"
    class_name = f"{name.title()}Message"
    if isinstance(model, StateMessage):
        return SystemMessage(text) if role == "system" else UserMessage(text)
    if any(base.__module__.startswith("langchain_core.") for base in type(model).__mro__):
        return getattr(sys.modules["langchain_core.messages"], class_name)(content=text)
    if isinstance(model, tuple):
        return (role, text)
    if role_of(model) != "user" or type(model).__module__.startswith("openai."):  # That SDK takes dicts too.
        return {"role": role, "content": text}
    field, content = _content_field(model), content_of(model)
    if isinstance(model, dict) and "role" not in model and field == "content":  # LangChain's, serialised.
        if "kwargs" in model:
            return {**model, "id": [*model["id"][:-1], class_name], "kwargs": {"content": text}}
        fields = {"type": name, "content": text}
        return {"type": name, "data": fields} if "data" in model else fields
    needs_parts = field == "parts" or not all(map(kind_of, items_in(content)))
    made = {"role": role, field: [text_part(text, content)] if needs_parts else text}
    if isinstance(model, Mapping):
        return made
    return with_fields(model, made) if field == "parts" else _like(model, made)


def text_part(text: str, like: Sequence[Any]) -> Any:
    """Return a content part such as `{"type": "text", "text": text}`, shaped as the parts in `like` are."""
    if any(kind_of(part).startswith("input_") for part in like):
        return {"type": "input_text", "text": text}
    if not like or any(map(kind_of, like)):
        return {"type": "text", "text": text}
    if isinstance(like[0], str):
        return text
    return {"text": text} if isinstance(like[0], Mapping) else _like(like[0], {"text": text})


def _like(model: Any, fields: Mapping[str, Any]) -> Any:
    """Return a new object of the same class as `model`, with these fields."""
    try:
        return type(model)(**fields)
    except (TypeError, ValueError):
        kind = type(model).__name__
        raise InputError(f"A {kind} cannot be made from a text. Pass the messages as dicts.") from None


def append_text(item: Any, text: str) -> Any:
    """Return a copy of a message with `text` after its content."""
    content = content_of(item)
    if isinstance(content, list | tuple):
        return with_content(item, [*content, text_part(text, content)])
    words = content if isinstance(content, str) else parse_item(item)[0].content
    return with_content(item, f"{words}\n\n{text}" if words else text)


def content_of(item: Any) -> Any:
    """Return a message's content, as text or a list of parts; for a Responses API tool result, `output`."""
    return get(unwrap(item)[0], _content_field(item))


def with_content(item: Any, content: Any) -> Any:
    """Return a copy of a message with other content."""
    body, _ = unwrap(item)
    if isinstance(item, tuple):
        return (item[0], content)
    if body is not item:
        return {**item, "kwargs" if "kwargs" in item else "data": {**body, "content": content}}
    return with_fields(item, {_content_field(item): content})


def _content_field(item: Any) -> str:
    names = CONTENTS if role_of(item) else ("output",)
    return next((name for name in names if get(unwrap(item)[0], name) is not None), names[0])


def with_fields(item: Any, changes: Mapping[str, Any]) -> Any:
    """Return a copy of a dict or an object with some fields changed."""
    if isinstance(item, Mapping):
        return {**item, **changes}
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return dataclasses.replace(item, **changes)
    if hasattr(item, "model_copy"):
        return item.model_copy(update=changes)
    changed = copy.copy(item)
    for name, value in changes.items():
        setattr(changed, name, value)
    return changed


def signatures_of(item: Any) -> list[str]:
    """Return the signatures of a message's thinking blocks. Editing an earlier message invalidates them."""
    body, _ = unwrap(item)
    lists = (parts for name in _THINKING_FIELDS if isinstance(parts := get(body, name), list))
    return [signature for parts in lists for part in parts if (signature := _signature(part))]


def without_thinking(item: Any) -> Any:
    """Return a message without its signed thinking blocks, or None if it held nothing else."""
    if not signatures_of(item):
        return item
    for name in _THINKING_FIELDS:
        if isinstance(parts := get(unwrap(item)[0], name), list):
            kept = [part for part in parts if not _signature(part)]
            item = with_content(item, kept) if name == "content" else with_fields(item, {name: kept})
    body, _ = unwrap(item)
    return item if get(body, "content") or get(body, "tool_calls") else None


def _signature(part: Any) -> str:
    kind = str(get(part, "type"))
    if "thinking" not in kind and "reasoning" not in kind:
        return ""
    holders = (part, get(part, "extras"), get(part, "reasoning_content"))  # LangChain nests it.
    signed = (get(holder, "signature") for holder in holders)
    return str(next(filter(None, signed), get(part, "data") if kind == "redacted_thinking" else ""))
