"""Which tools a request offers, and which a piece of advice tells the agent to call."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.text.words import NEGATION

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
    """Return the tools that the text tells the agent to call, but not those that it warns against.

    A name that is not among the `known` tools counts where the text treats it as a tool. An agent that runs
    code is also advised on functions and tables, so there the text has to say "tool".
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
