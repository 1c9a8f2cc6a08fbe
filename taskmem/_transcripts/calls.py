"""What a span says was sent to a model or a tool, and what came back, by each convention's names."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import parse, role_of
from taskmem._core.history.parts import call_in, is_result, text_of, typed
from taskmem._core.history.values import first, items_in
from taskmem._core.model.messages import StateMessage, ToolCall, ToolMessage, render
from taskmem._transcripts import bodies
from taskmem._transcripts.fields import decoded, mapping, word
from taskmem._transcripts.spans import Span

_INPUTS = (
    *("inputs", "input", "gen_ai.input.messages", "input.value", "gcp.vertex.agent.llm_request"),
    *("ai.prompt.messages", "gen_ai.prompt", "langfuse.observation.input", "traceloop.entity.input"),
    "llm.prompts",
)
_OUTPUTS = (
    *("outputs", "output", "gen_ai.output.messages", "output.value", "gcp.vertex.agent.llm_response"),
    *("gen_ai.completion", "langfuse.observation.output", "traceloop.entity.output"),
)
_ARGUMENTS = ("gen_ai.tool.call.arguments", "gcp.vertex.agent.tool_call_args", "ai.toolCall.args")
_RESULTS = ("gen_ai.tool.call.result", "gcp.vertex.agent.tool_response", "ai.toolCall.result")
_WRAPPERS = ("message", "message_content", "tool_call")


def sent(span: Span) -> list[StateMessage]:
    """The messages that a span took in."""
    events = [_spoken(event) for event in _events(span) if event["event.name"] != "gen_ai.choice"]
    raw = [span.attributes.get(name) for name in _INPUTS]
    spelled = [*(_unflattened(span, name) for name in ("llm.input_messages", "gen_ai.prompt")), events]
    messages = _read(raw, spelled, bodies.asked, "user")
    system = decoded(span.attributes.get("gen_ai.system_instructions"))
    system = system or word(decoded(first(span.attributes, *_OUTPUTS)), "instructions")
    told = parse([{"role": "system", "content": system}]) if system and messages else []
    return messages if messages and messages[0].role == "system" else [*told, *messages]


def returned(span: Span) -> list[StateMessage]:
    """The messages that a span gave back."""
    events = [_spoken(event) for event in _events(span) if event["event.name"] == "gen_ai.choice"]
    raw = [span.attributes.get(name) for name in _OUTPUTS]
    spelled = [_unflattened(span, name) for name in ("llm.output_messages", "gen_ai.completion")]
    text, calls = (span.attributes.get(f"ai.response.{name}") for name in ("text", "toolCalls"))
    own = [{"role": "assistant", "content": text, "tool_calls": decoded(calls)}] if text or calls else []
    return _read(raw, [*spelled, events[:1], own], bodies.answered, "assistant")


def tool_use(span: Span) -> tuple[ToolCall, ToolMessage]:
    """A tool's span as its call and its result."""
    named = span.attributes
    name = first(named, "gen_ai.tool.name", "tool.name", "ai.toolCall.name", "name", "operation_name")
    call_id = str(first(named, "gen_ai.tool.call.id", "tool_call.id", "tool.id", "ai.toolCall.id") or "")
    # Strands records both as the span's events.
    said = {event["event.name"]: first(event, "content", "message") for event in span.events}
    arguments = first(named | said, *_ARGUMENTS, "tool_arguments", *_INPUTS, "gen_ai.tool.message")
    output = first(named | said, *_RESULTS, "tool_response", *_OUTPUTS, "gen_ai.choice")
    if mapping(decoded(output)).keys() == {"output"}:  # LangSmith wraps what is no object.
        output = decoded(output)["output"]
    message = mapping(decoded(output))
    result = ToolMessage(text_of(output), call_id, is_error=message.get("isError") is True or None)
    with suppress(InputError):  # The output may be a tool's whole message, or any data with a `role`.
        if role_of(message) == "tool" and isinstance(whole := parse([message])[0], ToolMessage):
            result = whole
    if span.error:
        result = replace(result, content=result.content or span.error, is_error=True)
    return call_in({"name": str(name or "tool"), "arguments": arguments, "id": result.tool_call_id}), result


def _read(
    raw: list[Any], spelled: list[list[Any]], find: Callable[[Any], list[Any]], role: str
) -> list[StateMessage]:
    """A span states its messages in several ways. Whole bodies are tried first, and plain text last."""
    raw = [value for value in raw if value]
    fault = None

    def whole(value: Any) -> list[Any]:
        return [] if isinstance(bodies.opened(value), str) else find(value)

    def as_text(value: Any) -> list[Any]:
        return [] if fault else bodies.as_said(role, value)

    ways: Any = ((whole, raw), (list, spelled), (as_text, raw))
    for way, value in ((way, value) for way, given in ways for value in given):
        try:
            messages = bodies.messages_of([mended for item in way(value) for mended in _mended(item)])
        except InputError as error:
            fault = fault or error
        else:
            if any(render(message) for message in messages):
                return messages
    if fault:
        raise fault
    return []


def _mended(item: Any) -> Iterator[Any]:
    """Some producers list the tools on offer as results, or put calls where the text belongs."""
    content = mapping(item).get("content")
    if word(item, "role") == "tool" and word(content, "type") == "function" and "tool_call_id" not in item:
        return
    listed = items_in(decoded(content))
    if listed and all(word(one, "type") == "function" and "id" in one for one in listed):
        yield {"role": "assistant", "tool_calls": listed}
    else:
        yield item


def _unflattened(span: Span, prefix: str) -> list[Any]:
    """The messages that attributes such as `PREFIX.0.tool_calls.1.name` spell out."""
    tree: dict[str, Any] = {}
    for key, value in span.attributes.items():
        if key.startswith(f"{prefix}."):
            *path, last = [
                name for name in key[len(prefix) + 1 :].split(".", 12) if name not in _WRAPPERS
            ] or [""]
            node = tree
            for name in path:
                node = node[name] if isinstance(node.get(name), dict) else node.setdefault(name, {})
                node = node if isinstance(node, dict) else {}
            node[last] = value
    role = "user" if prefix.endswith(("prompt", "input_messages")) else "assistant"
    items = [{"role": role, **mapping(item)} for item in items_in(_with_lists(tree))]
    for item in items:
        if tool := item.get("function_call_name"):
            item["function_call"] = {"name": tool, "arguments": item.get("function_call_arguments_json")}
        parts = items_in(decoded(item.get("content")))
        if item["role"] != "tool" and parts and all(word(part, "type") for part in parts):
            item["content"] = parts
    return items


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(name.isascii() and name.isdigit() and len(name) < 9 for name in node):
        return [_with_lists(node[name]) for name in sorted(node, key=int)]
    return {name: _with_lists(inner) for name, inner in node.items()}


def _events(span: Span) -> list[Mapping[str, Any]]:
    listed = span.events or items_in(decoded(span.attributes.get("events")))
    return [event for event in listed if word(event, "event.name")]


def _spoken(event: Mapping[str, Any]) -> dict[str, Any]:
    """The message of an event such as `gen_ai.user.message`."""
    role = event["event.name"].removeprefix("gen_ai.").removesuffix(".message").replace("choice", "assistant")
    body = mapping(decoded(event.get("message"))) or event
    content = decoded(given := first(body, "content", "message"))
    is_parts = role != "tool" or any(is_result(typed(part)[0]) for part in items_in(content))
    said = content if is_parts and isinstance(content, list) else given
    turn = {"role": role, "content": said, "tool_calls": decoded(body.get("tool_calls"))}
    return {**turn, "tool_call_id": body.get("id")} if role == "tool" else turn
