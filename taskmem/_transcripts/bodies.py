"""Finds the messages in a model's request and response, whichever provider or framework wrote them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import as_list, parse, role_of
from taskmem._core.history.values import first
from taskmem._core.model.messages import StateMessage
from taskmem._transcripts import events, speakers, swe_agent
from taskmem._transcripts.fields import decoded, mapping, word

LISTS = (
    "messages",
    "traj",
    "history",
    "conversations",
    "conversation",
    "trajectory",
    "contents",
    "chat_history",
)
_ITEM_ENDINGS = ("_call", "_call_output", "reasoning", "item_reference")
_SYSTEMS = ("system", "instructions", "systemInstruction", "system_instruction", "system_prompt")
_ASKED = ("messages", "contents", "input", "prompt", "prompts", "question", "query", "task", "new_message")
_ANSWERS = ("choices", "candidates", "generations", "output", "message", "messages", "completion", "response")
_TEXTS = ("content", "text", "answer", "result")
_CUT_OFF = re.compile(
    r'\s*(?:\[+\s*\{\s*"|\{\s*"(?:messages|model|id|role|content|choices|generations)"\s*:)'
)
_DEPTH = 8


def is_message(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) == 2 and value[0] in ("system", "user", "human", "assistant", "ai")
    if not isinstance(value, dict) or any(isinstance(value.get(name), list) for name in LISTS):
        return False
    if "role" in value or speakers.recognises(value) or events.is_event(value):
        return True
    try:
        return word(value, "type").endswith(_ITEM_ENDINGS) or role_of(value) is not None
    except InputError:
        return True  # It has a role, though an unknown one; parsing will say so.


def messages_of(items: list[Any], agent: str | None = None) -> list[StateMessage]:
    """A list from a file as our messages."""
    shaped: list[Any] = []
    for item in (message for given in as_list(items) for message in events.messages_in(given)):
        if word(item, "object") == "response":  # mini-swe-agent keeps a whole response as one message.
            shaped += answered(item)
        else:
            shaped.append(tuple(item) if isinstance(item, list) else item)
    return parse(speakers.with_roles(swe_agent.with_calls(shaped), agent))


def opened(given: Any) -> Any:
    """The value that a string spells, also if it was encoded twice. JSON that was cut short is refused."""
    if isinstance(given, str) and given.startswith('"') and given.endswith('"'):
        given = next(iter(inner), given) if isinstance(inner := decoded(f"[{given}]"), list) else given
    if isinstance(value := decoded(given), str) and _CUT_OFF.match(value):
        raise InputError("its JSON is cut off, as by a limit on an attribute's length. Raise that limit.")
    return value


def system_of(request: Mapping[str, Any]) -> list[Any]:
    system = first(request, *_SYSTEMS) or first(mapping(request.get("config")), *_SYSTEMS)
    return [{"role": "system", "content": mapping(system).get("parts") or system}] if system else []


def asked(given: Any, depth: int = _DEPTH) -> list[Any]:
    """The messages of a request; none if we see none."""
    value = opened(given)
    if isinstance(value, str):
        return [{"role": "user", "content": value}] if value.strip() else []
    if is_message(value):
        return [value]
    if isinstance(value, list) and depth:
        if any(map(is_message, value)):
            return value
        return asked(value[0], depth - 1) if len(value) == 1 else []
    if isinstance(value, dict) and depth:
        names = (*_ASKED, "kwargs", "args", *(value if len(value) == 1 else ()))
        found = next((items for name in names if (items := asked(value.get(name), depth - 1))), [])
        has_own = found and word(found[0], "role") in ("system", "developer")
        return [*([] if has_own else system_of(value)), *found] if found else []
    return []


def answered(given: Any, depth: int = _DEPTH) -> list[Any]:
    """The messages of a response; none if we see none. Of several choices it takes the first."""
    value = opened(given)
    if isinstance(value, str):
        return [{"role": "assistant", "content": value}] if value.strip() else []
    if isinstance(value, list) and depth:
        return value if any(map(is_message, value)) else answered(value[0], depth - 1) if value else []
    if not isinstance(value, dict) or not depth:
        return []
    if value.keys().isdisjoint(("role", "type", "kwargs", *_ANSWERS)) and first(value, "parts", "tool_calls"):
        return [{**value, "role": "assistant"}]
    if is_message(value):
        return [value]
    for name in (*_ANSWERS, *_TEXTS):
        inner = value.get(name)
        if isinstance(inner, str) and inner.strip() and (name in _TEXTS or not answered(inner, depth - 1)):
            return [{"role": "assistant", "content": inner}]  # A reply in JSON is still a reply.
        if found := answered(inner, depth - 1):
            return found
    return []


def as_said(role: str, given: Any) -> list[Any]:
    """A value in which we saw no messages, such as a form or a structured reply, as one message."""
    value = opened(given)
    if not value or not mapping(value).keys().isdisjoint(("usage", "model", "usage_metadata", *_ANSWERS[:3])):
        return []
    return [
        {"role": role, "content": value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}
    ]
