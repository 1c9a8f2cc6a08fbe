"""Items of a log that hold a message inside an event, or a tool's result inside its call."""

from collections.abc import Iterator, Mapping
from typing import Any

from taskmem._core.history.parts import call_id, is_result, kind_of, typed
from taskmem._core.history.values import first, items_in
from taskmem._transcripts.fields import decoded, mapping, word

_HOLDERS = ("content", "message", "data", "payload", "info")
_NO_CALLS = ("parts", "content", "text", "value", "message", "output", "invalid_tool_calls")
_RESULTS = ("result", "output", "response", "observation", "tool_result", "tool_output", "error")


def is_event(item: Any) -> bool:
    """Whether an item holds a message in one of its fields. An event of Google's ADK may hold none."""
    is_adk = bool(word(item, "author") and first(item, "invocation_id", "invocationId"))
    return is_adk or _holder(item) is not None


def messages_in(item: Any) -> Iterator[Any]:
    """The item's message, followed by the results that its calls hold."""
    if not isinstance(item, dict) or word(item, "role") == "tool":
        yield item
        return
    if name := _holder(item):
        if item.get("partial") is True:
            return  # A piece of a streamed reply, which a later event repeats whole.
        named = {"name": item["author"]} if word(item[name], "role") == "model" and "author" in item else {}
        item = {**item, name: None, **named, **item[name]}
    elif is_event(item) and not first(item, "content", "text", "parts"):
        return
    for name in ("parts", "content"):
        if isinstance(item.get(name), list):
            item = {**item, name: [_flat_part(part) for part in item[name]]}
    name = next((name for name in item if name not in _NO_CALLS and _lists_calls(item[name])), None)
    calls = (
        [{"name": word(call, "tool") or None, **mapping(call)} for call in decoded(item[name])]
        if name
        else []
    )
    yield {**item, name: None, "tool_calls": calls} if calls else item
    for call in calls:
        if (result := first({**mapping(call.get("function")), **call}, *_RESULTS)) is not None:
            yield _result(call, result)


def _holder(item: Any) -> str | None:
    held = ((name, mapping(mapping(item).get(name))) for name in _HOLDERS)
    return next((name for name, inner in held if "role" in inner or items_in(inner.get("parts"))), None)


def _lists_calls(value: Any) -> bool:
    """Whether a field, whatever its name, lists calls. A list of the tools on offer has no arguments."""
    head = next(iter(items_in(decoded(value))), None)
    call = mapping(mapping(head).get("function")) or mapping(head)
    is_named = any(word(call, name) for name in ("name", "tool", "toolName", "tool_name", "function_name"))
    return is_named and not call.keys().isdisjoint(("arguments", "args", "input"))


def _flat_part(part: Any) -> Any:
    """OpenCode and the AI SDK keep a call with its result one level below the part."""
    if kind_of(part) not in ("tool", "tool_invocation"):
        return part
    inner = mapping(first(part, "toolInvocation", "state"))
    return {"name": word(part, "tool") or None, "call_id": part.get("callID"), **inner, "type": "tool_call"}


def _result(call: Mapping[str, Any], result: Any) -> dict[str, Any]:
    """A result as a tool's message. Gemini CLI keeps it as a list of parts, one of which answers the call."""
    held = next((body for kind, body in map(typed, items_in(result)) if is_result(kind)), {"content": result})
    stated = {name: call[name] for name in ("error", "is_error", "isError", "status") if name in call}
    worked = {"is_error": False} if call.get("status") == "success" else {}
    return {**worked, **stated, **mapping(held), "role": "tool", "tool_call_id": call_id(call)}
