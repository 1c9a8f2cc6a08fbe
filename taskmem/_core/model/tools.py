"""Tool calls: which tools a request offers, what a result says, and which call repaired a failed one.

This is the one place that reads a tool's result.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from itertools import islice, takewhile
from typing import Any, Literal, TypeAlias

from taskmem._core.errors import InputError
from taskmem._core.model.messages import StateMessage, ToolCall, ToolMessage
from taskmem._core.text.words import NEGATION, words

_NAME = re.compile(r"(?<![\w.-])[A-Za-z][A-Za-z0-9_]{0,80}+(?:[.-][A-Za-z0-9_]{1,40}+){0,3}", re.ASCII)
_JOINED = re.compile(r"[a-z0-9](?:_|(?=[A-Z]))")
_CLAUSE_END = re.compile(
    r"[.,;:!?()—，。；：]|\b(?:but|then|first|before|until|unless|without)\b", re.IGNORECASE
)
_CUE = re.compile(
    r"(?:\b(?:(call|invok)(?:e|s|ed|ing)?|us(?:e|ed|ing)|try|run|with|via) (?:the )?"
    r"|(调用)|使用)[ `'\"]{0,2}$",
    re.IGNORECASE,
)
_CALLED_A_TOOL = re.compile(r"[ `'\"()]{0,4}(?:tool\b|工具)")
_WITHDRAWN = re.compile(
    r"[`'\"()]{0,3} (?:(?:is|was|has been) (?:gone|removed|deprecated|retired|renamed|replaced|wrong|not|no )"
    r"|failed|fails|no longer|does not|doesn't)"
)
_VERBS = re.compile(
    r"(?:add|book|calculate|cancel|check|create|delete|edit|escalate|exchange|fetch|find|get|issue|list|look"
    r"|modify|query|read|refund|remove|search|send|set|submit|transfer|update|verify|write)(?:up)?(?![a-z])"
)
_FIELD = re.compile(r"_(?:ids?|reason|amount|date|time|type|name|number|term|status|code|url|path)$")
_RUNS_CODE = re.compile(r"bash|shell|exec|terminal|python|sql|code|command|patch|editor", re.IGNORECASE)
_LOOK_BACK = 60
_HOLDERS = ("function", "custom", "toolSpec", "tools", "function_declarations", "functionDeclarations")


def tool_names(tools: Iterable[Any] | None) -> frozenset[str] | None:
    """Return the names of a request's tools, given as names, schemas, functions or a framework's objects."""
    if tools is None:
        return None
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise InputError("tools must be a list of the request's tool schemas, or of their names.")
    found = _names_in(list(tools))
    if not all(isinstance(name, str) for name in found):
        raise InputError("One of the tools has no name. Pass the request's tool schemas, or their names.")
    return frozenset(found)


def _names_in(tool: Any) -> list[Any]:
    if isinstance(tool, list):
        return [name for each in tool for name in _names_in(each)]
    if isinstance(tool, Mapping):  # A tool that the provider hosts has only a type.
        inner = [value for key, value in tool.items() if key in _HOLDERS]
        return _names_in(inner) or [tool.get("name") or tool.get("type")]
    return [tool if isinstance(tool, str) else getattr(tool, "name", None) or getattr(tool, "__name__", None)]


def advised_tools(text: str, known: Collection[str]) -> tuple[str, ...]:
    """Return the tools that a piece of advice tells the agent to call, but not those it warns against.

    A name outside `known` counts if the text uses it like a tool. If a known tool runs code, the text must
    call the name a "tool", since it could be a function or a table.
    """
    advised = []
    runs_code = any(map(_RUNS_CODE.search, known))
    for found in _NAME.finditer(text):
        name, joined = found[0], _JOINED.search(found[0])
        if name not in known and not joined:
            continue
        before, after = text[max(found.start() - _LOOK_BACK, 0) : found.start()], found.end()
        cue = _CUE.search(before)
        if _CALLED_A_TOOL.match(text, after):
            is_tool = True
        elif name in known:  # A tool may be named by an ordinary word, such as "search".
            is_tool = bool(not name.isalpha() or joined or cue or text[after : after + 1] in ("(", "`"))
        else:
            is_action = _VERBS.match(name) and not _FIELD.search(name)
            is_tool = bool(cue and not runs_code and (cue[1] or cue[2] or is_action))
        if is_tool and not (NEGATION.search(_CLAUSE_END.split(before)[-1]) or _WITHDRAWN.match(text, after)):
            advised.append(name)
    return tuple(dict.fromkeys(advised))


ResultKind: TypeAlias = Literal["worked", "faulty", "unavailable", "refused"]
ResultReader: TypeAlias = Callable[[ToolMessage], ResultKind]

# A tool states how a call went in its first or last lines. What lies between is data, such as a file.
_END_LINES = 4
_LINE_CHARS = 400
_JSON_CHARS = 100_000
_TIMED_OUT_EXIT_CODE = 124
_REPAIR_WITHIN = 6
# A repair may change this many words of a call, or half of a longer one's.
_FEW_WORDS = 6
# `which pytest` and `pytest --help` look like repairs such as `npx jest`, but only ask about a program.
_ASKS_ABOUT = frozenset(("which", "whereis", "type", "help", "version"))

_REFUSAL = re.compile(
    r"\W{0,3}(?:\w{1,12}: )?(?:(?:the )?(?:user|operator|human|reviewer) (?:has )?"
    r"(?:declined|denied|rejected|refused|(cancell?ed|aborted)"
    r"|(?:does|did)(?: not|n['’]t) (?:want|approve|allow))"
    r"|[\w '`\"./-]{0,80}(?:declined|denied|rejected|refused|not approved|(cancell?ed|interrupted|aborted))"
    r" by (?:the |a )?(?:user|operator|human)|用户(?:已)?(?:拒绝|(取消)))",
    re.IGNORECASE,
)
_EXIT_CODE = re.compile(
    r"[\W_]{0,3}(?:error: )?(?:(?:the )?(?:process|command)\b.{0,300}?)?"
    r"(?:exit(?:ed with)?(?:[ _](?:exit )?(?:code|status))|return_?code)\W{0,3}?(-?\d{1,10})(?![\d.]\d)",
    re.IGNORECASE,
)
_HTTP_STATUS = re.compile(
    r"\W{0,3}(?:[\w.]{0,80}error:? )?"
    r"(?:(?:[\w.]{0,80}HTTP(?:/[\d.]{1,3})?(?: ?error| status)?|status(?: code)?|error code|error)"
    r":? ([45]\d\d)\b|([45]\d\d) (?:Client|Server) Error)",
    re.IGNORECASE,
)
_OUTAGE = re.compile(
    r"timed out|timeout ?(?:error|exception|exceeded|after)|(?:read|connect|gateway) ?time-?out"
    r"|error: ?time-?out(?:\W*$| of \d| while | waiting )"
    r"|deadline exceeded|connection ?(?:refused|reset|error)|(?:service|temporarily) unavailable|bad gateway"
    r"|too many requests|rate[ _]?limit(?:ed|error| exceeded| reached)|\bE(?:TIMEDOUT|CONNREFUSED|CONNRESET)"
    r"|超时|服务不可用",
    re.IGNORECASE,
)
# These count only where the format has no flag for errors, as in OpenAI's tool messages.
_OPENS_AS_ERROR = re.compile(
    r"[\w.]{0,80}(?:Error|Exception)(?::|\s*$)|Traceback \(most recent call last\)|<tool_use_error>"
    r"|(?i:\[error\]|(?:error|fatal|failed|failure) ?(?::|- |\d|$)|(?:failed to|an error occurred) "
    r"|error (?:executing|calling|invoking|code)\b)|npm (?:ERR!|error )"
    r"|(?:错误|异常|\w{0,6}(?:失败|出错))(?:[:：，。]|$)"
)
_SHELL_COMPLAINT = re.compile(
    r"[\w./-]{1,80}: (?:error: |command not found"
    r"|.{0,300}(?:not found|No such file or directory|Permission denied)$)"
)
_RAISED = re.compile(r"[\w.]{0,80}(?:Error|Exception)\b")
_TAG = re.compile(r"</?\w{1,40}>")
_EXIT_FIELDS = ("exit_code", "exitCode", "returncode", "return_code")
_STATUS_FIELDS = ("status_code", "statusCode", "http_status", "status")


def read_result(result: ToolMessage) -> ResultKind:
    """Say how a tool call went, by what its result states.

    "worked" is the default. "faulty" means that the call itself was at fault, "unavailable" that the service
    was down or too slow, and "refused" that a person declined the call. An exit code, an HTTP status, a
    timeout or a refusal overrides `is_error=False`. The word "error" counts only where `is_error` is None.
    """
    body = _json_object(result.content)
    lines = _end_lines(_message_in(body) if body else result.content)
    first, last = (lines[0], lines[-1]) if lines else ("", "")
    exit_code = _number_in(body, _EXIT_FIELDS, _EXIT_CODE, lines)
    stating = [first, last] if _RAISED.match(last) else [first]
    status = _number_in(body, _STATUS_FIELDS, _HTTP_STATUS, stating) or 0
    has_failed = bool(result.is_error or exit_code or 400 <= status < 500)
    if not has_failed and exit_code is None and result.is_error is None:
        has_failed = _reports_error(body) if body else _reads_as_error(first, last, lines)
    # Users also cancel orders, so a cancellation is a refusal only if the call failed or a tool is named.
    if (refusal := _REFUSAL.match(first)) and (has_failed or not refusal.lastindex or "tool" in words(first)):
        return "refused"
    if exit_code == _TIMED_OUT_EXIT_CODE or status in (408, 429) or 500 <= status < 600:
        return "unavailable"
    # A result of one line that tells of a timeout states it. A longer one may only quote a log.
    is_statement = has_failed or (len(lines) == 1 and exit_code is None and len(first) < _LINE_CHARS // 2)
    if is_statement and (_OUTAGE.search(first) or _OUTAGE.search(last)):
        return "unavailable"
    return "faulty" if has_failed else "worked"


def has_fault(messages: Iterable[StateMessage], read: ResultReader = read_result) -> bool:
    """Whether one of the messages is the result of a call that was itself at fault."""
    return any(isinstance(message, ToolMessage) and read(message) == "faulty" for message in messages)


def error_line(result: ToolMessage) -> str:
    """Return the line of a failed call's result that says what went wrong, such as a traceback's last."""
    body = _json_object(result.content)
    text = _message_in(body) or str(body.get("output") or result.content)
    ends = _end_lines(text) or [""]
    lines = [line for line in ends if not (_EXIT_CODE.match(line) or _TAG.fullmatch(line))] or ends
    is_traceback = lines[0].startswith("Traceback")
    return lines[0] if _OPENS_AS_ERROR.match(lines[0]) and not is_traceback else lines[-1]


def repair_of(failed: ToolCall, error: str, later: Iterable[tuple[ToolCall, ResultKind]]) -> ToolCall | None:
    """Return the call among the `later` ones of the run that repaired `failed`, or None.

    A repair is the failed call with a small change, such as another flag, or with the value that `error` asks
    for. It must be the next call that works, or else `error` must name something that it changed. If the same
    call works later, as a test does after an edit, the call was never at fault and has no repair.
    A command that only looks into the failure, such as `which pytest` or `cat test_a.py`, repairs nothing.
    """
    tried, named, before = call_words(failed), set(words(error)), _last_command(failed)
    allowed = takewhile(lambda pair: pair[1] != "refused", islice(later, _REPAIR_WITHIN))
    worked, is_next = [call for call, kind in allowed if kind == "worked"], True
    if any((call.name, argument_values(call)) == (failed.name, argument_values(failed)) for call in worked):
        return None
    for call in worked:
        used, after = call_words(call), _last_command(call)
        if before and after and (added := set(after) - tried) and added <= _ASKS_ABOUT:
            continue
        if before and after and _is_other_program(before, after, named):
            is_next = False
            continue
        is_same_tool = call.name == failed.name or {*words(call.name), *words(failed.name)} & named
        changed = tried ^ used
        is_small = 2 * len(tried & used) > len(tried) and len(changed) <= max(_FEW_WORDS, len(tried) // 2)
        is_asked_for = is_next and used - tried and used - tried <= named
        if is_same_tool and (is_asked_for or (is_small and (is_next or changed & named))):
            return call
        is_next = False
    return None


def _last_command(call: ToolCall) -> list[str]:
    """Return the words of a shell call's last command, program first. Any other call has none."""
    given = _json_object(call.arguments)
    line = given.get("command") or given.get("cmd") or ""
    return words(str(line[-1] if isinstance(line, list) else line).rpartition("&&")[2])


def _is_other_program(before: list[str], after: list[str], named: set[str]) -> bool:
    """Whether the shell command `after` runs a different program from the failed command `before`.

    False if the error message, whose words are `named`, mentions either program.
    """
    is_replaced = after[0] not in before and not any(word.startswith(before[0]) for word in after)
    return is_replaced and named.isdisjoint((before[0], after[0]))


@lru_cache(maxsize=2048)
def call_words(call: ToolCall) -> frozenset[str]:
    """The words in the values of a call's arguments."""
    return frozenset(words(" ".join(argument_values(call))))


def argument_values(call: ToolCall) -> list[str]:
    """The value of each of a call's arguments, as text."""
    given = _json_object(call.arguments)
    return [str(value) for value in given.values()] if given else [call.arguments]


def _json_object(text: str) -> dict[str, Any]:
    if len(text) > _JSON_CHARS or not text.lstrip().startswith("{"):
        return {}
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def _message_in(body: dict[str, Any]) -> str:
    return next((str(body[name]) for name in ("error", "stderr", "message") if body.get(name)), "")


def _end_lines(text: str) -> list[str]:
    reach = _END_LINES * _LINE_CHARS
    ends = text if len(text) <= 2 * reach else f"{text[:reach]}\n{text[-reach:]}"
    lines = [line.strip()[:_LINE_CHARS] for line in ends.splitlines() if line.strip()]
    return lines if len(lines) <= 2 * _END_LINES else lines[:_END_LINES] + lines[-_END_LINES:]


def _number_in(
    body: dict[str, Any], fields: Iterable[str], pattern: re.Pattern[str], lines: Iterable[str]
) -> int | None:
    """Return the integer in one of `body`'s `fields`, or in the first of `lines` that `pattern` matches."""
    given = (body[name] for name in fields if type(body.get(name)) is int)
    stated = (int(found[found.lastindex or 0]) for found in map(pattern.match, lines) if found)
    return next(given, next(stated, None))


def _reports_error(body: dict[str, Any]) -> bool:
    """Whether a JSON result says that its call failed. A count such as `"errors": 3` is only data."""
    return (
        (isinstance(body.get("error"), str | dict) and bool(body["error"]))
        or any(body.get(name) is True for name in ("error", "is_error", "isError"))
        or any(body.get(name) is False for name in ("ok", "success"))
        or body.get("status") == "error"
    )


def _reads_as_error(first: str, last: str, lines: Iterable[str]) -> bool:
    """Whether a text result opens with an error, or ends with a shell's complaint or a traceback."""
    ends_in_traceback = _RAISED.match(last) and any(line.startswith('File "') for line in lines)
    return bool(_OPENS_AS_ERROR.match(first) or _SHELL_COMPLAINT.match(last) or ends_in_traceback)
