"""Codex rollouts: Responses items in envelopes, among events that repeat them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.harness import own_words
from taskmem._core.history.parse import parse, parse_item
from taskmem._core.history.parts import text_of
from taskmem._core.history.values import items_in
from taskmem._core.model.messages import ToolMessage
from taskmem._transcripts.fields import decoded, mapping, word
from taskmem._transcripts.found import Run, Skipped

_EXIT = re.compile(r"^(?:Exit code:|Process exited with code) (-?\d+)$", re.MULTILINE)
_GOAL = re.compile(r"\s*<(?:codex_internal|goal)_context\b[^<]*+<objective>([^<]++)</objective>")
# Codex gives each piece of context a part of its own, wrapped whole in a tag such as <recommended_plugins>.
_INJECTED = re.compile(r"\s*+<([a-z]++_[a-z_]++)[ >].*</\1>\s*+", re.DOTALL)


def recognises(entry: Mapping[str, Any]) -> bool:
    return (bool(word(entry, "type")) and "payload" in entry) or _opens_early_log(entry)


def _opens_early_log(entry: Mapping[str, Any]) -> bool:
    """Early versions wrote a header, state markers and bare items."""
    return "record_type" in entry or {"id", "timestamp"} <= set(entry) <= {
        "id",
        "timestamp",
        "instructions",
        "git",
    }


class Log:
    """The sessions of one file. `bare` says that items without an envelope belong to it."""

    def __init__(self) -> None:
        self._sessions: list[tuple[int, str | None, list[Any]]] = []
        self._goal = ""
        self.bare = False

    def feed(self, line: int, entry: Mapping[str, Any]) -> None:
        kind, payload = word(entry, "type"), entry.get("payload")
        if _opens_early_log(entry):
            self.bare = True
            kind, payload = "" if "record_type" in entry else "session_meta", entry
        elif "payload" not in entry:
            kind, payload = "response_item", entry
        if kind == "session_meta" or not self._sessions:
            name = word(payload, "id") if kind == "session_meta" else ""
            # A resumed session repeats its header, and a fork's is followed by its parent's.
            if not self._sessions or (self._sessions[-1][2] and self._sessions[-1][1] != name):
                self._sessions.append((line, name or None, []))
                self._goal = ""
        if kind == "response_item":
            if not isinstance(payload, dict):
                raise InputError("this Codex entry has no payload.")
            items = self._sessions[-1][2]
            goal = _GOAL.match(text_of(payload.get("content"))) if payload.get("role") == "user" else None
            if goal and (stated := goal[1].strip()) != self._goal:  # It is repeated at every turn.
                items.append({"role": "user", "content": stated})
                self._goal = stated
            items += _items(payload)

    def runs(self) -> Iterator[tuple[int, Run | Skipped]]:
        for line, name, items in self._sessions:
            try:
                yield line, Run(parse(items), name)
            except InputError as error:
                yield line, Skipped(str(error))


def _items(item: Mapping[str, Any]) -> list[Any]:
    kind = word(item, "type")
    if kind.endswith("_output"):
        return [_result(item)]
    if not kind.endswith("_call") and "role" not in item:
        return []  # Reasoning, snapshots and whatever later versions add.
    messages = parse_item(item)  # A fault shows here, where its line is known.
    if item.get("role") != "user":
        return [item]
    parts = items_in(item.get("content"))
    typed = [part for part in parts if not _INJECTED.fullmatch(word(part, "text"))]
    messages = parse_item({"role": "user", "content": typed}) if parts else messages
    return [{"role": "user", "content": words} for one in messages if (words := own_words(one.content))]


def _result(item: Mapping[str, Any]) -> ToolMessage:
    output = item.get("output", item.get("tools"))
    wrapped = mapping(decoded(output))
    code = mapping(wrapped.get("metadata")).get("exit_code")
    if code is not None and "output" in wrapped:
        output = wrapped["output"]
    elif isinstance(output, str) and (stated := _EXIT.search(output[:300])):
        code = stated[1]
    text = parse_item({"role": "tool", "content": output})[0].content
    return ToolMessage(text, word(item, "call_id"), is_error=str(code) not in ("None", "0"))
