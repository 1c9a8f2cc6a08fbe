"""Reads messages in any accepted shape, without importing the frameworks that define them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history import parts
from taskmem._core.history.harness import without_billing_line, without_harness
from taskmem._core.history.parts import kind_of
from taskmem._core.history.values import MAX_DEPTH as MAX_DEPTH
from taskmem._core.history.values import MAX_MESSAGE_CHARS as MAX_MESSAGE_CHARS
from taskmem._core.history.values import fields_of, first, items_in, sized
from taskmem._core.history.values import get as get
from taskmem._core.model.messages import (
    AssistantMessage,
    StateMessage,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    render,
)

MAX_MESSAGES = 50_000
MAX_PARTS = 200_000

ROLES = {
    name: role
    for role, names in {
        "system": ("system", "developer"),
        "user": ("user", "human", "customer"),
        "assistant": ("assistant", "ai", "model", "agent", "bot", "chatbot"),
        "tool": ("tool", "function", "tool_result", "toolresult", "ipython"),
    }.items()
    for name in names
}
CONTENTS = ("content", "parts", "text", "message", "contents", "value")
_CALL_LISTS = ("tool_calls", "toolCalls", "function_calls", "invalid_tool_calls")
_CALL_FIELDS = ("_call", "_calls", "tool_use", "tool_uses", "tool_invocations")
_PLAIN_FIELDS = {"role", "content", "tool_call_id", "tool_calls", "name"}
_HELD = (str, list, tuple, dict)
_UNSPOKEN_ITEMS = {
    *("reasoning", "item_reference", "compaction", "compaction_trigger", "mcp_list_tools"),
    *("additional_tools", "configuration_update", "current_time_reminder", "reasoning_deadline"),
}
# Fields that never hold what was said, by the end of their name.
_BESIDE = (
    *("role", "type", "kind", "id", "name", "status", "phase", "model", "reason", "usage", "extra", "kwargs"),
    *("metadata", "meta", "time", "timestamp", "date", "_at", "annotations", "fields", "options", "control"),
    *("reasoning", "reasoning_content", "reasoning_details", "thinking", "thinking_blocks", "raw_data"),
    *("source", "speaker", "sender", "author", "results", "instructions", "signature"),
)
_WITHOUT_HARNESS: dict[str, Callable[[str], str]] = {"user": without_harness, "system": without_billing_line}
_SHAPES = "Pass taskmem's messages, or those of OpenAI, Anthropic, Gemini, Bedrock or LangChain."


class _UserActed(UserMessage):
    """A user's message with tool calls. `parse` stores their results as the user's messages too."""


def parse(messages: Iterable[Any], *, verbatim: bool = False) -> list[StateMessage]:
    """Convert a list of messages in any accepted shape to taskmem's message classes.

    Text that a harness such as Claude Code added to a user's message is left out, unless `verbatim` is set
    or the user's messages hold nothing else.
    """
    items = as_list(messages)
    parsed: list[StateMessage] = []
    joined: dict[int, list[ToolCall]] = {}
    turn, acting, room, unknown = None, None, MAX_PARTS, 0
    for position, item in enumerate(items):
        try:
            if (room := room - _count_parts(item, room)) < 0:
                raise InputError(f"the history is past the limit of {MAX_PARTS:,} parts. Join or split them.")
            found = _read(item, verbatim)
        except InputError as error:
            raise InputError(f"messages[{position}]: {error}") from None
        if turn is not None and found and isinstance(found[0], AssistantMessage) and continues_turn(item):
            joined.setdefault(turn, []).extend(found[0].tool_calls)
            del found[0]
        for message in found:
            if isinstance(message, ToolMessage) and acting is not None:
                message = UserMessage(f"[result for {acting or 'the user'}] {message.content}", acting)
            elif isinstance(message, UserMessage | AssistantMessage):
                acting = message.name if isinstance(message, _UserActed) else None
            if message.role == "system" and role_of(item) is None:
                unknown += 1  # A placeholder, which does not end a turn.
            else:
                turn = len(parsed) if message.role == "assistant" else None
            parsed.append(_public(message))
    if not (verbatim or any(m.role == "user" for m in parsed)) and "user" in map(role_of, items):
        return parse(items, verbatim=True)
    if unknown and unknown == len(parsed):
        kind = parsed[0].content
        raise InputError(f"items of the type {kind} are no messages, as they have no role. {_SHAPES}")
    for position, calls in joined.items():
        whole = parsed[position]
        assert isinstance(whole, AssistantMessage)
        parsed[position] = replace(whole, tool_calls=(*whole.tool_calls, *calls))
    return parsed


def as_list(messages: Iterable[Any]) -> list[Any]:
    """Return a copy of the caller's list. Raise InputError if it is no list, or is too long."""
    single = isinstance(messages, str | bytes | Mapping) or hasattr(messages, "content")
    if single or not isinstance(messages, Iterable):
        example = 'For example: [{"role": "user", "content": "..."}].'
        raise InputError(f"messages must be a list, not {type(messages).__name__}. {example}")
    items = list(messages)
    if len(items) > MAX_MESSAGES:
        raise InputError(f"{len(items):,} messages are past the limit of {MAX_MESSAGES:,}. Split the run.")
    return items


def continues_turn(item: Any) -> bool:
    """Return whether an item is a call of the Responses API, which belongs to the reply before it."""
    kind = kind_of(item)
    return (kind.endswith("_call") or kind == "program") and get(item, "role") is None


def parse_item(item: Any) -> list[StateMessage]:
    """Convert one list item, with any harness's text. Reasoning gives no message, and results one each."""
    return [_public(message) for message in _read(item, verbatim=True)]


def unwrap(item: Any) -> tuple[Any, str]:
    """Return the object with an item's fields, and its type. LangChain's serialised messages nest them."""
    if isinstance(item, dict) and "role" not in item:
        if isinstance(item.get("kwargs"), dict) and items_in(item.get("id")):
            return item["kwargs"], str(item["id"][-1])
        if isinstance(item.get("data"), dict):
            return item["data"], kind_of(item)
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
        return {"role": item[0], "content": item[1]}, ""
    return item, kind_of(item)


def role_of(item: Any) -> str | None:
    """Return "system", "user", "assistant" or "tool", or None for an item that names no role."""
    body, kind = unwrap(item)
    named = None if kind in _UNSPOKEN_ITEMS else get(body, "role")
    if named is None and get(body, "parts") is not None:  # Gemini's default, and Pydantic AI's two kinds.
        return "assistant" if get(body, "kind") == "response" else ROLES.get(kind, "user")
    if named is None:
        kind = kind.lower().replace("_", "").removesuffix("chunk").removesuffix("message")
        return None if kind in ("agent", "model", "toolresult") else ROLES.get(kind)
    if not isinstance(named, str) or (role := ROLES.get(named.strip().lower())) is None:
        raise InputError(f"the role {str(named)[:40]!r} is unknown. Use system, user, assistant or tool.")
    return role


def _public(message: StateMessage) -> StateMessage:
    return UserMessage(message.content, message.name) if isinstance(message, _UserActed) else message


def _count_parts(item: Any, room: int) -> int:
    """Count an item's parts and calls, and the parts inside those unless the count is past `room`."""
    if type(item) is dict and type(item.get("content")) is str:
        return len(items_in(item.get("tool_calls")))
    body, _ = unwrap(item)
    held = items_in(first(body, "content", "parts", "output"))
    count = len(held) + len(items_in(get(body, "tool_calls")))
    return count if count > room else count + sum(len(items_in(get(part, "content"))) for part in held)


def _read(item: Any, verbatim: bool) -> list[StateMessage]:
    if type(item) is dict and item.keys() <= _PLAIN_FIELDS and (common := _read_common(item)):
        return [common]
    body, kind = unwrap(item)
    if kind in _UNSPOKEN_ITEMS or kind.startswith("mcp_approval"):
        return []
    if (role := role_of(item)) is None:
        return _response_item(body, kind)
    content = get(body, "content")
    if not content:
        if isinstance(inner := get(body, "message"), dict) and not inner.keys().isdisjoint(CONTENTS):
            body = {**body, "message": None, **inner} if isinstance(body, dict) else inner  # Cursor.
        held = (value for name in CONTENTS if isinstance(value := get(body, name), _HELD) and value)
        content = next(held, content)
    if role == "tool" and not any(parts.is_result(parts.typed(part)[0]) for part in items_in(content)):
        return [_result(body, content)]
    return _turn(role, body, content, str if verbatim else _WITHOUT_HARNESS.get(role, str))


def _read_common(item: dict[str, Any]) -> StateMessage | None:
    """Read a plain message of Chat Completions, or return None. This is three times as fast as `_turn`."""
    role, calls, name = item.get("role"), item.get("tool_calls") or [], item.get("name") or ""
    text = "" if item.get("content") is None else item["content"]
    if type(text) is not str or type(calls) is not list or type(name) is not str:
        return None
    if role == "tool":
        return ToolMessage(sized(text), str(item.get("tool_call_id") or ""), name)
    if role == "assistant" and not name:
        return AssistantMessage(sized(text), tuple(map(parts.call_in, calls)))
    is_bare = role == "user" and not name and not calls and without_harness(sized(text)) == text
    return UserMessage(text) if is_bare else None


def _result(body: Any, content: Any) -> ToolMessage:
    """Read a tool's message whose content is one result."""
    if content is not get(body, "content"):
        body = {**fields_of(body), "content": content}
    result = parts.result_in(body)
    if parts.output_of(body) is None and not result.content:
        _refuse_unread(body)
    return result


def _turn(role: str, body: Any, content: Any, spoken: Callable[[str], str]) -> list[StateMessage]:
    """Read a message and any tool results in it. `spoken` removes a harness's words from each text."""
    said: list[str] = []
    calls = _listed_calls(body)
    listed = {call.id for call in calls}
    prompts: list[StateMessage] = []
    results: list[StateMessage] = []
    blocks = [parts.typed(part) for part in _blocks(body, content)]
    for kind, block in blocks:
        if parts.is_call(kind):
            call = parts.call_in(block, "code_execution" if kind == "executable_code" else _tool_named(kind))
            # LangChain repeats in tool_calls what the blocks hold.
            calls += [] if listed and (call.id in listed or not call.id or "" in listed) else [call]
            results += _hosted_result(block, call)
        elif parts.is_result(kind):
            results.append(parts.result_in(block))
        elif get(block, "toolCallId") and get(block, "state"):  # The AI SDK keeps a call with its result.
            calls.append(call := parts.call_in(block, str(get(block, "type")).removeprefix("tool-")))
            results += _hosted_result(block, call)
        elif (words := parts.words_in(kind, block)) is None:
            said.append(f"[{kind}]")
        elif kind == "system_prompt":
            prompts.append(SystemMessage(words))
        elif words:
            said.append(words)
    if not blocks and (words := parts.text_of(content)):
        said.append(words)
    text = sized("\n".join(filter(None, map(spoken, said))))
    text = text or parts.text_of(get(body, "refusal") or get(get(body, "audio"), "transcript"))
    if not (text or calls or results or prompts):
        if role != "system" and not said:  # A system turn may carry nothing but settings.
            _refuse_unread(body)
        if said or (blocks and all(kind in parts.UNSPOKEN for kind, _ in blocks)):
            return []
    if role == "system":
        return [SystemMessage(text)]
    name = name[:200].strip() if isinstance(name := get(body, "name"), str) else ""
    if role == "assistant":
        return [AssistantMessage(text, tuple(calls), name), *results]
    if calls:
        done = (f"[{name or 'the user'} called] {render(AssistantMessage('', (call,)))}" for call in calls)
        return [_UserActed("\n".join(filter(None, (text, *done))), name), *results]
    return [*prompts, *results, *([UserMessage(text, name)] if text or not (results or prompts) else [])]


def _blocks(body: Any, content: Any) -> Sequence[Any]:
    """Return a message's content as a list of parts, which is empty if the content is text or data."""
    if content is None or isinstance(content, str):
        return ()
    if isinstance(content, list | tuple):
        return content if content is get(body, "parts") or any(map(parts.is_part, content)) else ()
    return [content] if parts.is_part(content) and parts.words_in(*parts.typed(content)) is not None else ()


def _listed_calls(body: Any) -> list[ToolCall]:
    calls: list[Any] = []
    for name in _CALL_LISTS:
        if (listed := get(body, name)) and not items_in(listed):
            raise InputError(f"{name} must be a list, not {type(listed).__name__}.")
        calls += listed or ()
    for holder in (body, get(body, "additional_kwargs")):
        if not calls and holder:
            single = first(holder, "function_call", "functionCall", "tool_call")
            calls = [single] if single else list(items_in(get(holder, "tool_calls")))
    if not calls and type(body) is dict:
        for name, value in body.items():
            is_nested = value and isinstance(value, list | dict)
            if is_nested and parts.snake(str(name)[:80]).endswith(_CALL_FIELDS):
                raise InputError(f"its calls under {name!r:.40} cannot be read. List them under tool_calls.")
    return [parts.call_in(call) for call in calls]


def _refuse_unread(body: Any) -> None:
    """Raise InputError if a message that seems empty has its text in a field that we don't know."""
    stated = "content" in fields_of(body)
    for name, value in fields_of(body).items():
        if name in CONTENTS or parts.snake(str(name)[:80]).endswith(_BESIDE) or not isinstance(value, _HELD):
            continue
        # Beside content that is said to be empty, a single word is a label.
        if value and not (stated and (not isinstance(value, str) or (value.isascii() and " " not in value))):
            raise InputError(f"its text under {name!r:.40} cannot be read. Give the text as content.")


def _response_item(item: Any, kind: str) -> list[StateMessage]:
    """Read an item without a role: a call, a result, or an unknown type, which becomes a placeholder."""
    if kind.endswith("_output") or (parts.is_result(kind) and parts.call_id(item)):
        return [parts.result_in(item)]
    if parts.is_call(kind) or kind == "program":
        call = parts.call_in(item, _tool_named(kind))
        return [AssistantMessage("", (call,)), *_hosted_result(item, call)]
    if kind and kind != "message":
        return [SystemMessage(f"[{kind}]")]
    if {name for name, value in fields_of(item).items() if value is not None} == {"id"}:
        return []  # A reference to an item that the provider holds.
    raise InputError(f"this {type(item).__name__} is not a message, as it has no role. {_SHAPES}")


def _tool_named(kind: str) -> str:
    """Return the name of a provider's own tool by its call's type: `web_search_call` gives `web_search`."""
    return "" if kind in ("tool_call", "tool_use", "function_call") else kind.removesuffix("_call")


def _hosted_result(item: Any, call: ToolCall) -> list[StateMessage]:
    """Return the result inside a call, where a provider's own tools put it, or an empty list."""
    result = parts.result_in(item)
    if not result.content and not result.is_error:
        return []
    text = "[image]" if call.name == "image_generation" and not result.is_error else result.content
    return [ToolMessage(text or "[failed]", call.id, is_error=result.is_error)]
