"""Codex rollouts: Responses items in envelopes, among events that repeat them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.harness import own_words
from taskmem._core.history.parse import parse_item
from taskmem._core.history.parts import text_of
from taskmem._core.history.values import items_in
from taskmem._transcripts.fields import decoded, mapping, word

_OPENERS = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_GOAL = re.compile(r"\s*<(?:codex_internal|goal)_context\b[^<]*+<objective>([^<]++)</objective>")
# Codex gives each piece of context a part of its own, wrapped whole in a tag such as <recommended_plugins>.
_INJECTED = re.compile(r"\s*+<([a-z]++_[a-z_]++)[ >].*</\1>\s*+", re.DOTALL)


class Log:
    """The sessions of one file."""

    def __init__(self) -> None:
        self._sessions: list[tuple[int, str | None, list[Any]]] = []
        self._goal = ""
        self._is_early = False

    def take(self, line: int, entry: Mapping[str, Any]) -> bool:
        """Take in the entry if it is Codex's. Early versions wrote a header, state markers and bare items."""
        if "payload" in entry and (word(entry, "type") in _OPENERS or self._sessions):
            self._feed(line, word(entry, "type"), entry["payload"])
        elif {"id", "timestamp"} <= entry.keys() <= {"id", "timestamp", "instructions", "git"}:
            self._is_early = True
            self._feed(line, "session_meta", entry)
        elif self._is_early and not entry.keys().isdisjoint(("type", "role", "record_type")):
            self._feed(line, "response_item", entry)
        else:
            return False
        return True

    def _feed(self, line: int, kind: str, payload: Any) -> None:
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

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each session as a row with an id and messages."""
        return ((line, {"id": name, "messages": items}) for line, name, items in self._sessions)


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


def _result(item: Mapping[str, Any]) -> dict[str, Any]:
    """Early versions wrap a command's output in JSON. It is given in the form that later ones use."""
    output = item.get("output", item.get("tools"))
    wrapped = mapping(decoded(output))
    if "output" in wrapped and (code := mapping(wrapped.get("metadata")).get("exit_code")) is not None:
        output = f"Exit code: {code}\n{text_of(wrapped['output'])}"
    return {"role": "tool", "content": output, "tool_call_id": word(item, "call_id")}
