"""Finds the messages in a log's lists, requests and responses, in shapes beyond those that `parse` reads.

These shapes name a speaker in place of a role, hold a message inside an event, keep a tool's result inside
its call, or write a shell command as text.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import (
    ROLES,
    as_list,
    call_id,
    first,
    is_result,
    items_in,
    kind_of,
    parse,
    role_of,
    typed,
)
from taskmem._core.model.messages import StateMessage
from taskmem._transcripts.fields import decoded, mapping, word
from taskmem._transcripts.results import calls_in

LISTS = (
    *("messages", "traj", "history", "conversations", "conversation"),
    *("trajectory", "contents", "chat_history"),
)
"""The fields under which a row may list its messages."""

_SPEAKERS = ("speaker", "source", "sender", "author", "from", "agent", "agent_name")
_SAID = ("content", "text", "message", "utterance", "parts")
# ShareGPT gives a call a turn of its own, under one of these speakers.
_CALLERS = ("function_call", "function-call", "tool_call")
_ROLES = {
    **ROLES,
    **dict.fromkeys(("user_proxy", "client"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "gemini", *_CALLERS), "assistant"),
    **dict.fromkeys(("environment", "env", "observation", "tool_response"), "tool"),
    **dict.fromkeys(("function_response", "function-response"), "tool"),
}
# AutoGen's events that repeat another, or that nobody heard.
_UNHEARD = ("ToolCallSummaryMessage", "ThoughtEvent", "ModelClientStreamingChunkEvent", "SelectSpeakerEvent")
_NO_CALLS = ("parts", "content", "text", "value", "message", "output", "invalid_tool_calls")
_RESULTS = ("result", "output", "response", "observation", "tool_result", "tool_output", "error")
_FENCE = re.compile(r"```(mswea_bash_command|bash)[ \t]*\n")

_SYSTEMS = ("system", "instructions", "systemInstruction", "system_instruction", "system_prompt")
_ASKED = ("messages", "contents", "input", "prompt", "prompts", "question", "query", "task", "new_message")
_ANSWERS = ("choices", "candidates", "generations", "output", "message", "messages", "completion", "response")
_TEXTS = ("content", "text", "answer", "result")
_JSON_BODY = re.compile(
    r'\s*(?:\[+\s*\{\s*"|\{\s*"(?:messages|model|id|role|content|choices|generations)"\s*:)'
)
_DEPTH = 8


def is_message(value: Any) -> bool:
    """Return whether a value is one message, even if it has an unknown role."""
    if isinstance(value, list):
        return len(value) == 2 and value[0] in ("system", "user", "human", "assistant", "ai")
    if not isinstance(value, dict) or any(isinstance(value.get(name), list) for name in LISTS):
        return False
    if "role" in value or names_speaker(value) or _holder(value) or _is_adk_event(value):
        return True
    try:
        is_item = word(value, "type").endswith(("_call", "_call_output", "reasoning", "item_reference"))
        return is_item or role_of(value) is not None
    except InputError:
        return True


def names_speaker(item: Any) -> bool:
    """Return whether a message has a field such as `speaker` or `from` in place of `role`."""
    if not any(word(item, name) for name in _SPEAKERS) or "role" in item:
        return False
    return any(name in item for name in _SAID) or {"from", "value"} <= set(item)


def party_of(item: Any) -> str:
    """Return the role of an unparsed message, such as "user". An unknown speaker gives "assistant"."""
    speaker = _speaker(item)
    return _ROLES.get((speaker or word(item, "type")).lower(), "assistant" if speaker else "tool")


def messages_of(items: Sequence[Any], agent: str | None = None) -> list[StateMessage]:
    """Parse a log's list of messages into taskmem's message classes.

    Raise InputError if a speaker's role is unclear, unless `agent` names the speaker who is the agent.
    """
    flat = _with_commands([message for item in as_list(items) for message in _unpacked(item)])
    speakers = [_speaker(item) for item in flat]
    roles = {_ROLES.get(speaker.lower()) for speaker in speakers}
    names = list(dict.fromkeys(name for name in speakers if name and name.lower() not in _ROLES))
    # Beside a user, named speakers are agents. But one name beside a user and an assistant may be anything.
    if names and not agent and ("user" not in roles or ("assistant" in roles and len(names) == 1)):
        raise InputError(
            f"the role {names[0][:40]!r} is unknown. Use system, user, assistant or tool, "
            "or say with --agent NAME which speaker is the agent."
        )
    return parse([_with_role(item) for item in flat if word(item, "type") not in _UNHEARD])


def _speaker(item: Any) -> str:
    names = (word(item, name) for name in (_SPEAKERS if names_speaker(item) else ("role",)))
    return next(filter(None, names), "").strip()


def _with_role(item: Any) -> Any:
    """Return a logged message with a standard `role`, and ShareGPT's or AutoGen's calls as `tool_calls`."""
    if not (speaker := _speaker(item)):
        return tuple(item) if isinstance(item, list) else item
    known, kind, content = _ROLES.get(speaker.lower()), word(item, "type"), item.get("content")
    turn = {**item, "role": known or "assistant", **({} if known else {"name": speaker})}
    if speaker.lower() in _CALLERS and (calls := calls_in(item.get("value", content))):
        return {"role": "assistant", "tool_calls": calls}
    if kind == "ToolCallRequestEvent" and items_in(content):
        return {**turn, "content": "", "tool_calls": content}
    if kind == "ToolCallExecutionEvent" and items_in(content):
        return {"role": "tool", "content": [{**mapping(one), "type": "tool_result"} for one in content]}
    return {"content": item["utterance"], **turn} if "utterance" in item else turn


def _unpacked(item: Any) -> Iterator[Any]:
    """Yield a logged message, unwrapped from any event, then each result stored inside its tool calls."""
    if word(item, "object") == "response":  # mini-swe-agent keeps a whole response as one message.
        yield from answered(item)
        return
    if not isinstance(item, dict) or word(item, "role") == "tool":
        yield item
        return
    if name := _holder(item):
        if item.get("partial") is True:
            return  # A later event repeats this piece of a streamed reply.
        named = {"name": item["author"]} if word(item[name], "role") == "model" and "author" in item else {}
        item = {**item, name: None, **named, **item[name]}
    elif _is_adk_event(item) and not first(item, "content", "text", "parts"):
        return
    for name in ("parts", "content"):
        if isinstance(item.get(name), list):
            item = {**item, name: [_flat_part(part) for part in item[name]]}
    name = next((name for name in item if name not in _NO_CALLS and _lists_calls(item[name])), "")
    calls = [{"name": word(call, "tool") or None, **mapping(call)} for call in decoded(item.get(name)) or ()]
    yield {**item, name: None, "tool_calls": calls} if calls else item
    for call in calls:
        if (result := first({**mapping(call.get("function")), **call}, *_RESULTS)) is not None:
            yield _result(call, result)


def _is_adk_event(item: Any) -> bool:
    return bool(word(item, "author") and first(item, "invocation_id", "invocationId"))


def _holder(event: Mapping[str, Any]) -> str | None:
    """Return the key, such as `payload`, under which a logged event wraps a message, or None."""
    held = ((name, mapping(event.get(name))) for name in ("content", "message", "data", "payload", "info"))
    return next((name for name, inner in held if "role" in inner or items_in(inner.get("parts"))), None)


def _lists_calls(value: Any) -> bool:
    """Return whether a field lists tool calls. Unlike the tools on offer, calls have arguments."""
    head = mapping(next(iter(items_in(decoded(value))), None))
    call = mapping(head.get("function")) or head
    is_named = any(word(call, name) for name in ("name", "tool", "toolName", "tool_name", "function_name"))
    return is_named and not call.keys().isdisjoint(("arguments", "args", "input"))


def _flat_part(part: Any) -> Any:
    """Flatten a message part if OpenCode or the AI SDK nested a tool call and its result in it."""
    if kind_of(part) not in ("tool", "tool_invocation"):
        return part
    inner = mapping(first(part, "toolInvocation", "state"))
    return {"name": word(part, "tool") or None, "call_id": part.get("callID"), **inner, "type": "tool_call"}


def _result(call: Mapping[str, Any], result: Any) -> dict[str, Any]:
    """Return a tool message for a `result` that a log stored inside its tool `call`."""
    held = next((body for kind, body in map(typed, items_in(result)) if is_result(kind)), {"content": result})
    stated = {name: call[name] for name in ("error", "is_error", "isError", "status") if name in call}
    worked = {"is_error": False} if call.get("status") == "success" else {}
    return {**worked, **stated, **mapping(held), "role": "tool", "tool_call_id": call_id(call)}


def _with_commands(items: list[Any]) -> list[Any]:
    """Turn SWE-agent's shell commands into calls, and their output into results. Drop its demonstrations."""
    kept = [item for item in items if not mapping(item).get("is_demo") and word(item, "role") != "exit"]
    for position, item in enumerate(kept):
        if word(item, "role") != "assistant" or item.get("tool_calls"):
            continue
        after = kept[position + 1] if position + 1 < len(kept) else None
        words, command = word(item, "content"), ""
        # Any chat may show a block of bash. It was a command only if a return code came back.
        has_run = word(after, "content").lstrip().startswith("<returncode>")
        if "thought" in item and word(item, "action"):
            words, command = word(item, "thought"), item["action"]
        elif (fence := _FENCE.search(words)) and (has_run or fence[1] != "bash"):
            command, _, rest = words[fence.end() :].partition("\n```")
            words = words[: fence.start()] + rest
        if command.strip():
            call = {"name": "bash", "arguments": {"command": command.strip()}}
            kept[position] = {"role": "assistant", "content": words.strip(), "tool_calls": [call]}
            if word(after, "role") == "user":
                kept[position + 1] = {**mapping(after), "role": "tool"}
    return kept


def opened(given: Any) -> Any:
    """Parse a string of JSON, even if it was encoded twice. Raise InputError if the JSON is cut off."""
    if isinstance(given, str) and given.startswith('"') and given.endswith('"'):
        given = next(iter(inner), given) if isinstance(inner := decoded(f"[{given}]"), list) else given
    if isinstance(value := decoded(given), str) and _JSON_BODY.match(value):
        raise InputError("its JSON is cut off, as by a limit on an attribute's length. Raise that limit.")
    return value


def system_of(request: Mapping[str, Any]) -> list[Any]:
    """Return the system prompt that a request keeps beside its messages, as a list of one message or none."""
    system = first(request, *_SYSTEMS) or first(mapping(request.get("config")), *_SYSTEMS)
    return [{"role": "system", "content": mapping(system).get("parts") or system}] if system else []


def asked(request: Any, depth: int = _DEPTH) -> list[Any]:
    """Return the unparsed messages in a request to a model, or an empty list if none is found."""
    value = opened(request)
    if isinstance(value, str):
        return [{"role": "user", "content": value}] if value.strip() else []
    if is_message(value):
        return [value]
    if any(map(is_message, items_in(value))):
        return list(value)
    if isinstance(value, list) and len(value) == 1 and depth:
        return asked(value[0], depth - 1)
    if isinstance(value, dict) and depth:
        for name in (*_ASKED, "kwargs", "args", *(value if len(value) == 1 else ())):
            if found := asked(value.get(name), depth - 1):
                has_prompt = word(found[0], "role") in ("system", "developer")
                return found if has_prompt else [*system_of(value), *found]
    return []


def answered(response: Any, depth: int = _DEPTH) -> list[Any]:
    """Return the unparsed messages in a model's response, or in its first choice if it has several."""
    value = opened(response)
    if isinstance(value, str):
        return [{"role": "assistant", "content": value}] if value.strip() else []
    if isinstance(value, list) and value and depth:
        return value if any(map(is_message, value)) else answered(value[0], depth - 1)
    if not isinstance(value, dict) or not depth:
        return []
    if value.keys().isdisjoint(("role", "type", "kwargs", *_ANSWERS)) and first(value, "parts", "tool_calls"):
        return [{**value, "role": "assistant"}]
    if is_message(value):
        return [value]
    for name in (*_ANSWERS, *_TEXTS):
        is_text = bool(word(value, name).strip())
        found = [] if is_text and name in _TEXTS else answered(value.get(name), depth - 1)
        if found or is_text:  # A reply whose text is JSON is still a reply.
            return found or [{"role": "assistant", "content": value[name]}]
    return []


def as_message(role: str, given: Any) -> list[Any]:
    """Wrap text, or data such as a form, in a list of one message from `role`.

    An empty value gives `[]`, and so does an API's request or response body, known by keys such as `usage`.
    """
    value = opened(given)
    if not value or not mapping(value).keys().isdisjoint(("usage", "model", "usage_metadata", *_ANSWERS[:3])):
        return []
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return [{"role": role, "content": text}]
