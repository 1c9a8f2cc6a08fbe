"""Tells an action that changes something from one that only looks, and from talk."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.model.messages import StateMessage, ToolCall, calls_of
from taskmem._core.text.keywords import keywords
from taskmem._core.text.words import words

_LOOKS = frozenset(
    """browse calculate cat check count describe diff examine fetch find get glob grep head inspect list look
    lookup ls pwd query read retrieve search select show stat status tail think view""".split()  # noqa: SIM905
)
# These come before a noun that could pass for a look, as in `update_status` or `create_view`.
_CHANGES = frozenset({"add", "create", "delete", "drop", "remove", "send", "set", "update"})
_CAMEL = re.compile("(?<=[a-z])(?=[A-Z])")
_FIRST_VALUE = re.compile(r'\{\s*"\w{1,40}"\s*:\s*"\s*(\w{1,20})\s')
_COMMAND_WORDS = 12
_HOLDERS = ("function", "custom", "toolSpec", "tools", "function_declarations", "functionDeclarations")


@lru_cache(maxsize=4096)
def is_write(call: ToolCall) -> bool:
    """A guess from the verb in the tool's name or, for a shell or a database, at the start of its command."""
    name = words(_CAMEL.sub(" ", call.name.rpartition("__")[2]).replace("_", " "))  # After an MCP prefix.
    command = _FIRST_VALUE.match(call.arguments)
    looks = not _LOOKS.isdisjoint(name[:2]) or (command and command[1].lower() in _LOOKS)
    return not (looks and _CHANGES.isdisjoint(name[:1]))


def writes(action: StateMessage) -> bool:
    return any(map(is_write, calls_of(action)))


def is_command(action: StateMessage) -> bool:
    """Whether a turn in words is a terse order to an environment, and no sentence to a person."""
    text = action.content.strip()
    return not calls_of(action) and text[-1:] not in ".!?。！？" and len(text.split()) <= _COMMAND_WORDS


def kind_of(action: StateMessage) -> str:
    """What two actions share if they are the same move: the tool, or the whole command."""
    calls = calls_of(action)
    return calls[0].name if calls else action.content.strip().casefold() if is_command(action) else ""


def objects_of(action: StateMessage) -> frozenset[str]:
    """The words of a command after its verb."""
    return keywords(action.content.strip().partition(" ")[2]) if is_command(action) else frozenset()


def tool_names(tools: Iterable[Any] | None) -> frozenset[str] | None:
    """A hosted tool has only a type, and a framework's tool is an object with a name."""
    if tools is None:
        return None
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise InputError("tools must be a list of the request's tool schemas, or of their names.")

    def names(tool: Any) -> Iterable[Any]:
        if not isinstance(tool, Mapping):
            return [
                tool
                if isinstance(tool, str)
                else getattr(tool, "name", None) or getattr(tool, "__name__", None)
            ]
        inner = (
            value if isinstance(value, list) else [value] for key, value in tool.items() if key in _HOLDERS
        )
        return [name for held in inner for each in held for name in names(each)] or [
            tool.get("name") or tool.get("type")
        ]

    found = [name for tool in tools for name in names(tool)]
    if not all(isinstance(name, str) for name in found):
        raise InputError("One of the tools has no name. Pass the request's tool schemas, or their names.")
    return frozenset(found)
