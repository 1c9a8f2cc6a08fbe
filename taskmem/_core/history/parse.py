"""Converts the messages of OpenAI, Anthropic, Gemini, LangChain and others, without importing their SDKs."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.model.messages import (
    AssistantMessage,
    StateMessage,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    render,
)
from taskmem._core.text.frame import OPEN, split_block

MAX_MESSAGE_CHARS = 20_000_000
MAX_DEPTH = 100

_SEALED = r'"encrypted_(?:content|index|stdout)": "[^"\\]*+"'
_ENCRYPTED = re.compile(f", {_SEALED}|{_SEALED}(?:, )?")


def get(item: Any, name: str) -> Any:
    """Return a field of a dict or of an object, or None."""
    if type(item) is dict or isinstance(item, Mapping):
        return item.get(name)
    return getattr(item, name, None)


def first(item: Any, *names: str) -> Any:
    """Return the first of these fields of a dict or an object that is not None."""
    for name in names:
        if (value := item.get(name) if type(item) is dict else get(item, name)) is not None:
            return value
    return None


def items_in(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def fields_of(item: Any) -> Mapping[Any, Any]:
    """Return a dict itself, or the attributes of an object."""
    return item if type(item) is dict or isinstance(item, Mapping) else getattr(item, "__dict__", {})


def readable(arguments: str) -> str:
    """Return a tool call's JSON arguments with uniform spacing and non-ASCII letters unescaped.

    Text that is not a JSON object or array is returned unchanged, and empty text gives `{}`.
    """
    return _respell(arguments) if len(arguments) < 4096 else _respell.__wrapped__(arguments)


@functools.lru_cache(maxsize=4096)  # A run's calls are read again at every step.
def _respell(arguments: str) -> str:
    try:
        value = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments
    return as_json(value) if isinstance(value, dict | list) else arguments


def as_json(value: Any) -> str:
    """Return a value as JSON, without fields such as `encrypted_content` that only a provider can read."""
    _check_depth(value)
    try:
        text = sized(json.dumps(value, ensure_ascii=False, default=_plain))
    except (TypeError, RecursionError) as error:
        raise InputError(f"its content cannot be written as JSON ({error}). Pass it as text.") from None
    return _ENCRYPTED.sub("", text) if '"encrypted_' in text else text


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    # An object without its own text would only give a repr with an address, which differs each run.
    has_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    return str(value) if has_text and not isinstance(value, bytes) else f"[{type(value).__name__}]"


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return
    raise InputError(f"its content is nested past the limit of {MAX_DEPTH} levels. Flatten it.")


def sized(text: str) -> str:
    """Return the text unchanged, or raise InputError if it is longer than `MAX_MESSAGE_CHARS`."""
    if len(text) > MAX_MESSAGE_CHARS:
        limit = f"the limit of {MAX_MESSAGE_CHARS:,} a message"
        raise InputError(f"{len(text):,} characters are past {limit}. Shorten it.")
    return text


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
    """Return the kind and the body of one part of a message: `{"toolUse": x}` gives `("tool_use", x)`."""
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
    """Whether a value is a content part of a message, such as text or an image, and not arbitrary data."""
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
    """Return the text of a part of a message, a placeholder such as `[image]`, or None if unrecognised."""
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
    """Return a message's content as text, with media as placeholders like `[image]` and data as JSON."""
    if isinstance(content, str):
        return sized(content)
    if content is None:
        return ""
    if not isinstance(content, list | tuple) or not all(map(is_part, content)):
        return as_json(content)
    texts = (as_json(part) if (text := _flat_words(part)) is None else text for part in content)
    return sized("\n".join(filter(None, texts)))


def _flat_words(part: Any) -> str | None:
    """Return a content part's text. Return None if it is unknown or nests parts, to avoid recursion."""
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
    """Return a tool result's output, unwrapped from the objects that Gemini and the AI SDK put around it."""
    output = first(item, *_OUTPUTS)
    if isinstance(output, dict) and get(item, "content") is None:
        if set(output) == {"type", "value"}:
            return output["value"]
        if get(item, "response") is output and set(output) in ({"output"}, {"result"}, {"content"}):
            return next(iter(output.values()))
    return output


def result_in(item: Any) -> ToolMessage:
    """Convert a tool's result in any provider's format to a `ToolMessage`, noting any reported error."""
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
    """Return whether a tool's output is one of a provider's error objects, such as `{"type": "error_text"}`.

    A `status` in the data that the tool itself returned does not count.
    """
    kind = kind_of(output)
    stated = kind.endswith("tool_result_error") or kind in ("error_text", "error_json", "timeout")
    return stated or (kind.endswith(("execution_result", "exit")) and _failed(output))


# Each name is spelled out, since an unclosed tag costs one pass over the text for each different name.
_HARNESS_TAGS = (
    r"system[-_]reminder|system_instruction|(?:local-)?command-(?:name|message|args|stdout|stderr|caveat)"
    r"|bash-(?:input|stdout|stderr)|ide_(?:opened_file|selection|diagnostics)|teammate-message"
    r"|(?:user-prompt-submit|session-start|(?:pre|post)-tool-use|stop)-hook|user_shell_command|turn_aborted"
    r"|(?:task|agent|subagent|bash)[-_]notification|(?:environment|codex_internal|goal)_context"
    r"|environment_details|recommended_plugins"
)
# Any application might use these names, so they count only in a text that holds nothing else.
_COMMON_TAGS = (
    r"tick|skill|timestamp|user_(?:instructions|action|info)|additional_data|cursor_commands"
    r"|(?:attached|image|open_and_recently_viewed)_files"
)
_ELEMENT = r"<({})(?: [^<>]{{0,300}})?>(?:[^<]++|<(?!/?\1[ >]))*+</\1>"
_HARNESS_ELEMENT = re.compile(_ELEMENT.format(_HARNESS_TAGS))
_ANY_ELEMENT = re.compile(_ELEMENT.format(f"{_HARNESS_TAGS}|{_COMMON_TAGS}"))
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header: .*\n?")
_NOTICE = re.compile(
    r"\[Request interrupted|Caveat: The messages below|This session is being continued from a previous"
    r"|Base directory for this skill:|# AGENTS\.md instructions"
    r"|(?:Stop|SubagentStop|SessionStart|UserPromptSubmit|P\w+ToolUse)\S{0,40} hook \w+"
)
_SKILL = re.compile(r"<command-(?:name|args)>([^<]*)</command-")
_EDITOR = re.compile(r"# (?:Context from my IDE|Files mentioned|Selected text|In app browser|Diff comments)")
_REQUEST = re.compile(r"^## My request(?: for \w+)?:\s*", re.MULTILINE)


def own_words(text: str) -> str:
    """Return only what the user typed, without text added by taskmem or a program such as Claude Code."""
    return without_harness(split_block(text)[0]).strip()


def without_harness(text: str) -> str:
    """Remove what a program such as Claude Code added to a user's message, like `<system-reminder>` elements.

    taskmem's advice block at the end of the message is kept.
    """
    # A skill's call opens with this tag and is the task. Built-in commands, which open otherwise, are not.
    skill = " ".join(_SKILL.findall(text)) if text.startswith("<command-message>") else ""
    bare = skill + _HARNESS_ELEMENT.sub(_if_quoted, text)
    before, opening, block = bare.partition(OPEN)
    words = _request_in(before.strip())
    if bare == text and words == before.strip():
        return text
    return "\n\n".join(filter(None, (words, opening + block)))


def without_billing_line(prompt: str) -> str:
    """Return a system prompt without Claude Code's billing header, which differs in each conversation."""
    return _BILLING_LINE.sub("", prompt)


def _request_in(text: str) -> str:
    """Return the user's request without the context that Cursor or Codex puts before it, such as open files.

    Return "" if the text is only a program's notice, such as "[Request interrupted by user]".
    """
    context, opened, query = text.partition("<user_query>")  # Cursor puts the request last, in this tag.
    if opened and "</user_query>" in query and (not context or _ANY_ELEMENT.search(context)):
        return query.rpartition("</user_query>")[0].strip()
    if _EDITOR.match(text) or _REQUEST.match(text):  # Codex's editor lists what is open before the request.
        return _REQUEST.split(text, maxsplit=1)[-1]
    return "" if _NOTICE.match(text) or not _ANY_ELEMENT.sub("", text).strip() else text


def _if_quoted(element: re.Match[str]) -> str:
    """Return the replacement for a matched element such as `<system-reminder>`: usually "", to remove it.

    In the middle of a line the user is quoting the element, so it is returned unchanged.
    """
    text, (start, end) = element.string, element.span()
    return "" if text[start - 1 : start] in "\n>" or text[end : end + 1] in "\r\n<" else element[0]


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
    """A message in which the user, not the agent, called tools. The results count as user messages too."""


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
    """Return the caller's messages as a new list. Raise InputError for a single message, or for too many."""
    single = isinstance(messages, str | bytes | Mapping) or hasattr(messages, "content")
    if single or not isinstance(messages, Iterable):
        example = 'For example: [{"role": "user", "content": "..."}].'
        raise InputError(f"messages must be a list, not {type(messages).__name__}. {example}")
    items = list(messages)
    if len(items) > MAX_MESSAGES:
        raise InputError(f"{len(items):,} messages are past the limit of {MAX_MESSAGES:,}. Split the run.")
    return items


def continues_turn(item: Any) -> bool:
    """Return whether an item is a Responses API tool call, which is merged into the reply before it."""
    kind = kind_of(item)
    return (kind.endswith("_call") or kind == "program") and get(item, "role") is None


def parse_item(item: Any) -> list[StateMessage]:
    """Convert one of the caller's messages, verbatim, to a list of taskmem's messages.

    The list is empty for an item of pure reasoning, and has a separate message for each tool result.
    """
    return [_public(message) for message in _read(item, verbatim=True)]


def unwrap(item: Any) -> tuple[Any, str]:
    """Return the object that holds a message's role and content, and the message's type name.

    That is usually the message itself, but LangChain's serialised messages nest it in `kwargs` or `data`.
    """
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
    """Count a message's content parts and tool calls. Skip nested parts if already over `room`."""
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
    if role == "tool" and not any(is_result(typed(part)[0]) for part in items_in(content)):
        return [_result(body, content)]
    return _turn(role, body, content, str if verbatim else _WITHOUT_HARNESS.get(role, str))


def _read_common(item: dict[str, Any]) -> StateMessage | None:
    """Convert a simple Chat Completions message to taskmem's class by a fast path; None for any other."""
    role, calls, name = item.get("role"), item.get("tool_calls") or [], item.get("name") or ""
    text = "" if item.get("content") is None else item["content"]
    if type(text) is not str or type(calls) is not list or type(name) is not str:
        return None
    if role == "tool":
        return ToolMessage(sized(text), str(item.get("tool_call_id") or ""), name)
    if role == "assistant" and not name:
        return AssistantMessage(sized(text), tuple(map(call_in, calls)))
    is_bare = role == "user" and not name and not calls and without_harness(sized(text)) == text
    return UserMessage(text) if is_bare else None


def _result(body: Any, content: Any) -> ToolMessage:
    """Convert a message with the role "tool", given as its fields (`body`) and output, to a `ToolMessage`."""
    if content is not get(body, "content"):
        body = {**fields_of(body), "content": content}
    result = result_in(body)
    if output_of(body) is None and not result.content:
        _refuse_unread(body)
    return result


def _turn(role: str, body: Any, content: Any, spoken: Callable[[str], str]) -> list[StateMessage]:
    """Convert a message in any provider's format to taskmem's, with an extra message for each tool result.

    `spoken` is applied to each piece of text, to remove what a program such as Claude Code added.
    """
    said: list[str] = []
    calls = _listed_calls(body)
    listed = {call.id for call in calls}
    prompts: list[StateMessage] = []
    results: list[StateMessage] = []
    blocks = [typed(part) for part in _blocks(body, content)]
    for kind, block in blocks:
        if is_call(kind):
            call = call_in(block, "code_execution" if kind == "executable_code" else _tool_named(kind))
            # LangChain repeats in tool_calls what the blocks hold.
            calls += [] if listed and (call.id in listed or not call.id or "" in listed) else [call]
            results += _hosted_result(block, call)
        elif is_result(kind):
            results.append(result_in(block))
        elif get(block, "toolCallId") and get(block, "state"):  # The AI SDK keeps a call with its result.
            calls.append(call := call_in(block, str(get(block, "type")).removeprefix("tool-")))
            results += _hosted_result(block, call)
        elif (words := words_in(kind, block)) is None:
            said.append(f"[{kind}]")
        elif kind == "system_prompt":
            prompts.append(SystemMessage(words))
        elif words:
            said.append(words)
    if not blocks and (words := text_of(content)):
        said.append(words)
    text = sized("\n".join(filter(None, map(spoken, said))))
    text = text or text_of(get(body, "refusal") or get(get(body, "audio"), "transcript"))
    if not (text or calls or results or prompts):
        if role != "system" and not said:  # A system turn may carry nothing but settings.
            _refuse_unread(body)
        if said or (blocks and all(kind in UNSPOKEN for kind, _ in blocks)):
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
        return content if content is get(body, "parts") or any(map(is_part, content)) else ()
    return [content] if is_part(content) and words_in(*typed(content)) is not None else ()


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
            if is_nested and snake(str(name)[:80]).endswith(_CALL_FIELDS):
                raise InputError(f"its calls under {name!r:.40} cannot be read. List them under tool_calls.")
    return [call_in(call) for call in calls]


def _refuse_unread(body: Any) -> None:
    """Raise InputError if a message that seems empty has its text in a field that we don't know."""
    stated = "content" in fields_of(body)
    for name, value in fields_of(body).items():
        if name in CONTENTS or snake(str(name)[:80]).endswith(_BESIDE) or not isinstance(value, _HELD):
            continue
        # Beside content that is said to be empty, a single word is a label.
        if value and not (stated and (not isinstance(value, str) or (value.isascii() and " " not in value))):
            raise InputError(f"its text under {name!r:.40} cannot be read. Give the text as content.")


def _response_item(item: Any, kind: str) -> list[StateMessage]:
    """Convert a Responses API item that has no role: a tool call or a tool result.

    An item of an unknown type becomes a system message that only names the type, as in `[some_type]`.
    """
    if kind.endswith("_output") or (is_result(kind) and call_id(item)):
        return [result_in(item)]
    if is_call(kind) or kind == "program":
        call = call_in(item, _tool_named(kind))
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
    """Return `[result]` for a call that holds its own result, as a provider's web search does, or `[]`."""
    result = result_in(item)
    if not result.content and not result.is_error:
        return []
    text = "[image]" if call.name == "image_generation" and not result.is_error else result.content
    return [ToolMessage(text or "[failed]", call.id, is_error=result.is_error)]
