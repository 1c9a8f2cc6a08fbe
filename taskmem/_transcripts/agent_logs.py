"""Gathers the lines of Codex's and Gemini CLI's logs into one dict for each session, for `chat.read`."""

import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import first, items_in, own_words, parse_item, text_of
from taskmem._transcripts.fields import decoded, mapping, word

_CODEX_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_CODEX_GOAL = re.compile(r"\s*<(?:codex_internal|goal)_context\b[^<]*+<objective>([^<]++)</objective>")
# Codex gives each piece of context a part of its own, wrapped whole in a tag such as <recommended_plugins>.
_CODEX_CONTEXT = re.compile(r"\s*+<([a-z]++_[a-z_]++)[ >].*</\1>\s*+", re.DOTALL)
# Gemini CLI's other types, such as `info` and `error`, are notices of the program.
_GEMINI_ROLES = {"user": "user", "gemini": "assistant"}


class CodexLog:
    """Collects the sessions in a Codex log file.

    `rows` holds a pair for each session: the number of its first line, and a dict of its id and messages.
    """

    def __init__(self) -> None:
        self.rows: list[tuple[int, dict[str, Any]]] = []
        self._goal, self._is_early = "", False

    def take(self, line: int, entry: Mapping[str, Any]) -> bool:
        """Add a log entry to its session, or return False if Codex did not write the entry."""
        kind, payload = word(entry, "type"), entry.get("payload")
        # The earliest versions wrote a bare header and bare items, with no `payload` around them.
        if {"id", "timestamp"} <= entry.keys() <= {"id", "timestamp", "instructions", "git"}:
            kind, payload, self._is_early = "session_meta", entry, True
        elif self._is_early and "payload" not in entry and entry.keys() & {"type", "role", "record_type"}:
            kind, payload = "response_item", entry
        elif "payload" not in entry or not (kind in _CODEX_TYPES or self.rows):
            return False
        name = (word(payload, "id") or None) if kind == "session_meta" else None
        latest = self.rows[-1][1] if self.rows else None
        # A resumed session repeats its header, and a fork's header is followed by its parent's.
        if latest is None or (kind == "session_meta" and latest["messages"] and latest["id"] != name):
            self.rows.append((line, {"id": name, "messages": []}))
            self._goal = ""
        if kind == "response_item":
            self.rows[-1][1]["messages"] += list(self._messages(payload))
        return True

    def _messages(self, item: Any) -> Iterator[Any]:
        if not isinstance(item, dict):
            raise InputError("this Codex entry has no payload.")
        if word(item, "type").endswith("_output"):
            output = item.get("output", item.get("tools"))
            wrapped = mapping(decoded(output))  # Some versions wrap a command's output in JSON.
            if "output" in wrapped and (code := first(wrapped.get("metadata"), "exit_code")) is not None:
                output = f"Exit code: {code}\n{text_of(wrapped['output'])}"
            yield {"role": "tool", "content": output, "tool_call_id": word(item, "call_id")}
        elif item.get("role") == "user":
            goal = _CODEX_GOAL.match(text_of(item.get("content")))
            if goal and goal[1].strip() != self._goal:  # Codex repeats its goal at every turn.
                self._goal = goal[1].strip()
                yield {"role": "user", "content": self._goal}
            parts = items_in(item.get("content"))
            typed = [part for part in parts if not _CODEX_CONTEXT.fullmatch(word(part, "text"))]
            said = parse_item({"role": "user", "content": typed} if parts else item)
            yield from ({"role": "user", "content": text} for one in said if (text := own_words(one.content)))
        elif "role" in item or word(item, "type").endswith("_call"):
            parse_item(item)  # A bad item is refused here, where its line is known.
            yield item


class GeminiLog:
    """Collects Gemini CLI's saved chats: each a JSON document, or a header and a line for each change."""

    def __init__(self) -> None:
        self._chats: list[tuple[int, Mapping[str, Any], dict[str, Any]]] = []

    def take(self, line: int, entry: Mapping[str, Any]) -> bool:
        """Start or update a chat from a log entry. Return False if Gemini CLI did not write the entry."""
        listed = items_in(mapping(entry.get("$set", entry)).get("messages"))
        is_chat = "projectHash" in entry or any(word(message, "type") == "gemini" for message in listed)
        if is_chat and "$set" not in entry:
            self._chats.append((line, entry, {}))
        if not self._chats or not (is_chat or any(name == "type" or name[:1] == "$" for name in entry)):
            return False
        messages = self._chats[-1][2]
        if listed:
            messages.clear()
        elif "$rewindTo" in entry:
            kept = len(list(takewhile(lambda name: name != entry["$rewindTo"], messages)))
            while len(messages) > kept:
                messages.popitem()
        for message in listed or [entry]:  # A message is written again, under its id, whenever it changes.
            messages[word(message, "id") or str(len(messages))] = message
        return True

    @property
    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for line, header, messages in self._chats:
            spoken = (one for one in messages.values() if word(one, "type") in _GEMINI_ROLES)
            said = [{**one, "role": _GEMINI_ROLES[one["type"]]} for one in spoken]
            yield line, {"id": header.get("sessionId"), **header, "messages": said}
