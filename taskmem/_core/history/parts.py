"""Reads the parts of a message: its text, media, tool calls and tool results, in any provider's spelling."""

import functools
import re
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.values import as_json, fields_of, first, get, items_in, readable, sized
from taskmem._core.model.messages import ToolCall, ToolMessage

UNSPOKEN = {
    *("thinking", "redacted_thinking", "reasoning", "reasoning_content", "thought", "compaction"),
    *("cache_point", "step_start", "source_url", "source_document"),
}
_CALLS = ("tool_use", "_call", "executable_code")
_RESULTS = (
    *("tool_result", "call_response", "function_response"),
    *("tool_return", "execution_result", "retry_prompt"),
)
_MEDIA = {name: name for name in ("image", "audio", "video", "file", "document")} | {"screenshot": "image"}
_PAYLOADS = ("image_url", "source", "data", "base64", "url", "file_id", "file_data", "file_url", "format")
_CALL_IDS = ("call_id", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "callId")
_ARGUMENTS = ("arguments", "args", "input", "parameters", "action", "actions", "operation", "queries", "code")
_OUTPUTS = ("content", "output", "outputs", "result", "results", "response", "tools")
# Gemini and Bedrock give a part no type: its one field names it.
_KEYED = {
    *("text", "function_call", "function_response", "tool_use", "tool_result", "inline_data", "file_data"),
    *("executable_code", "code_execution_result", "reasoning_content", "cache_point", "guard_content"),
    *("citations_content", "json", "image", "audio", "video", "document"),
}


@functools.lru_cache(maxsize=1024)
def snake(name: str) -> str:
    """Return a name in snake case: `toolUse`, `tool-use` and `TOOL_USE` all give `tool_use`."""
    return re.sub("(?<=[a-z])(?=[A-Z])|[ -]", "_", name.strip()).lower()


def kind_of(item: Any) -> str:
    """Return the `type` of a message or a part in snake case, or "" if it has none."""
    kind = first(item, "type", "part_kind")
    return snake(kind[:80]) if isinstance(kind, str) else ""


def typed(part: Any) -> tuple[str, Any]:
    """Return a part's kind and the object with its fields: `{"toolUse": x}` gives `("tool_use", x)`."""
    if isinstance(part, str) or not (fields_of(part) or kind_of(part)):
        return "text", part if isinstance(part, str) else as_json(part) if part else ""
    if kind := kind_of(part):
        return kind, part
    if get(part, "thought") is True:
        return "thought", part
    given = {snake(k[:80]): v for k, v in fields_of(part).items() if v is not None and isinstance(k, str)}
    kind = next((name for name in given if name in _KEYED), "")
    if not kind:
        return next((name for name in given if name != "thought_signature"), "thought"), part
    return kind, given[kind]


def is_part(value: Any) -> bool:
    """Return whether a value is a part of a message, and not a record of the caller's own data."""
    if isinstance(value, str) or kind_of(value):
        return True
    given = [snake(str(name)[:80]) for name, field in fields_of(value).items() if field is not None]
    own = [name for name in given if not name.startswith(("thought", "media_", "video_metadata", "part_"))]
    return bool(given) and len(own) <= 1 and _KEYED.issuperset(own)


def is_call(kind: str) -> bool:
    return kind.endswith(_CALLS)


def is_result(kind: str) -> bool:
    return kind.endswith(_RESULTS)


def words_in(kind: str, part: Any) -> str | None:
    """Return a part's text, a placeholder such as `[image]`, or None if its kind is unknown."""
    if kind in UNSPOKEN:
        return ""
    if kind == "text" and isinstance(part, str):
        return part
    if kind == "json":
        return as_json(get(part, "value") if kind_of(part) == "json" else part)
    if kind in ("guard_content", "citations_content", "user_prompt", "system_prompt"):
        return text_of(first(part, "content") or [get(part, "text")])
    words = kind.split("_")
    spoken = "text" in words or kind == "refusal"
    text = first(part, "text", "refusal", "content", "value") if spoken else get(part, "text")
    # A tool's own data may have a `type` too, and must not lose its other fields.
    if isinstance(text, str) and (spoken or not isinstance(part, dict) or len(part) == 2):
        return text
    if kind in ("inline_data", "file_data", "blob", "uri"):
        stated = str(first(part, "modality", "mime_type", "mimeType")).partition("/")[0]
        return f"[{_MEDIA.get(stated, 'file')}]"
    medium = next((_MEDIA[word] for word in words if word in _MEDIA), None)
    return f"[{medium}]" if medium and first(part, kind, *_PAYLOADS) is not None else None


def text_of(content: Any) -> str:
    """Return the content of a result or a prompt as text. Data other than text or media becomes JSON."""
    if isinstance(content, str):
        return sized(content)
    if content is None:
        return ""
    if not isinstance(content, list | tuple) or not all(map(is_part, content)):
        return as_json(content)
    texts = (as_json(part) if (text := _flat_words(part)) is None else text for part in content)
    return sized("\n".join(filter(None, texts)))


def _flat_words(part: Any) -> str | None:
    """Return what `words_in` does, but None for a part that holds parts, so that nesting cannot recurse."""
    kind, body = typed(part)
    return None if kind.endswith(("_content", "_prompt")) else words_in(kind, body)


def call_in(call: Any, default_name: str = "") -> ToolCall:
    """Read a tool call in any provider's shape. Raise InputError if it has no name."""
    function = first(call, "function", "custom", "functionCall") or call
    name = function if isinstance(function, str) else None
    if name or isinstance(function, list):
        function = call
    name = name or first(function, "name", "toolName", "tool_name", "function_name") or default_name
    if not isinstance(name, str) or not name:
        raise InputError("a tool call has no name. Give each call the name of its tool.")
    if isinstance(space := get(call, "namespace"), str) and space:
        name = f"{space}.{name}"
    given = first(function, *_ARGUMENTS)
    arguments = "" if given is None else sized(given) if isinstance(given, str) else as_json(given)
    return ToolCall(name, readable(arguments), call_id(call))


def call_id(item: Any) -> str:
    return str(first(item, *_CALL_IDS) or get(item, "id") or "")


def output_of(item: Any) -> Any:
    """Return a result's output, unwrapped from the objects that Gemini and the AI SDK put around it."""
    output = first(item, *_OUTPUTS)
    if isinstance(output, dict) and get(item, "content") is None:
        if set(output) == {"type", "value"}:
            return output["value"]
        if get(item, "response") is output and set(output) in ({"output"}, {"result"}, {"content"}):
            return next(iter(output.values()))
    return output


def result_in(item: Any) -> ToolMessage:
    """Read a tool's result from a message, a part or a Responses item, and whether it reports an error."""
    output, error = output_of(item), first(item, "error", "errorText")
    text = text_of([output] if kind_of(output).endswith("_screenshot") else output)
    if error and error is not True:
        said = text_of(first(error, "message") or error)
        text = text if said in text else "\n".join(filter(None, (text, said)))
    held = (first(item, *_OUTPUTS), *(get(chunk, "outcome") for chunk in items_in(output)[:1000]))
    failed = bool(error) or _failed(item) or _failed(get(item, "extra")) or any(map(_reports_failure, held))
    failed = failed or bool(get(get(item, "response"), "error"))
    name = first(item, "name", "toolName", "tool_name", "function")
    answered = get(item, "tool_call_id") or next(iter(items_in(get(item, "tool_call_ids"))), "")
    if not answered and (get(item, "role") is None or "error" in fields_of(item)) and kind_of(item) != "tool":
        answered = call_id(item)  # A message's own `id` is not its call's, except in tau2's results.
    is_error = True if failed else False if first(item, "is_error", "isError") is False else None
    return ToolMessage(text, str(answered), name if isinstance(name, str) else "", is_error)


def _failed(item: Any) -> bool:
    state = first(item, "status", "outcome")
    return (
        first(item, "is_error", "isError") is True
        or state in ("error", "failed", "OUTCOME_FAILED", "OUTCOME_DEADLINE_EXCEEDED")
        or first(item, "exit_code", "return_code", "returncode") not in (None, 0)
        or kind_of(item) == "retry_prompt"
    )


def _reports_failure(output: Any) -> bool:
    """Return whether a provider's typed output reports an error. A status in a tool's own data does not."""
    kind = kind_of(output)
    stated = kind.endswith("tool_result_error") or kind in ("error_text", "error_json", "timeout")
    return stated or (kind.endswith(("execution_result", "exit")) and _failed(output))
