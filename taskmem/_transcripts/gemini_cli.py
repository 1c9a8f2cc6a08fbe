"""Gemini CLI's saved chats: one document, or a header and then a line for each change to the chat."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from taskmem._core.history.values import items_in
from taskmem._transcripts.fields import mapping, word

_ROLES = {"user": "user", "gemini": "assistant"}
"""Its other types, such as `info` and `error`, are notices of the program."""


class Log:
    """The chats of one file."""

    def __init__(self) -> None:
        self._chats: list[tuple[int, Mapping[str, Any], dict[str, Any]]] = []

    def take(self, line: int, entry: Mapping[str, Any]) -> bool:
        """Take in the entry if it belongs to such a chat. A message is written again whenever it changes."""
        listed = items_in(mapping(entry.get("$set", entry)).get("messages"))
        if "projectHash" in entry or any(word(message, "type") == "gemini" for message in listed):
            if "$set" not in entry:
                self._chats.append((line, entry, {}))
        elif "type" not in entry and not any(name.startswith("$") for name in entry):
            return False
        if not self._chats:
            return False
        messages = self._chats[-1][2]
        if listed or "$rewindTo" in entry:
            kept = (
                [] if listed else list(takewhile(lambda one: one[0] != entry["$rewindTo"], messages.items()))
            )
            messages.clear()
            messages.update(kept)
        for message in listed or [entry]:
            messages[word(message, "id") or str(len(messages))] = message
        return True

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each chat as a row with an id and messages."""
        for line, header, messages in self._chats:
            said = [
                {**one, "role": role} for one in messages.values() if (role := _ROLES.get(word(one, "type")))
            ]
            yield line, {"id": header.get("sessionId"), **header, "messages": said}
