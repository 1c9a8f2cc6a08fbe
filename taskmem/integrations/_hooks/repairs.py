"""Follows a session's tool calls, to find a shell command that failed and the one that replaced it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from taskmem._core.model.messages import ToolCall, ToolMessage
from taskmem._core.model.results import ResultKind, error_line, read_result, repair_of
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import clip
from taskmem._transcripts.fields import decoded, mapping, word

REMEMBERED = 24
"""How many of a session's latest calls are kept between its events."""

_SHELLS = ("Bash", "PowerShell")
_LONGEST_COMMAND = 400
"""A longer one is a script written for the occasion."""
_LONGEST_ERROR = 160


@dataclass
class Attempt:
    """A tool call, redacted. `command` is empty unless it ran a shell command, and `result` until it ends."""

    call: ToolCall
    command: str
    reply: str
    """The id of the model's reply that made the call."""
    result: ResultKind | None = None
    error: str = ""

    @classmethod
    def of(cls, call: ToolCall, reply: str) -> "Attempt":
        command = safe(word(decoded(call.arguments), "command")).strip() if call.name in _SHELLS else ""
        if 0 < len(command) <= _LONGEST_COMMAND:
            return cls(ToolCall(call.name, json.dumps({"command": command}), call.id), command, reply)
        return cls(ToolCall(call.name, clip(safe(call.arguments), _LONGEST_COMMAND), call.id), "", reply)

    def finish(self, result: ToolMessage, entry: Mapping[str, Any]) -> None:
        """Take the call's result. The fields of its entry in the transcript outrank its text."""
        run = mapping(entry.get("toolUseResult"))
        if entry.get("toolDenialKind") or run.get("interrupted") or run.get("backgroundTaskId"):
            # Nobody saw the call end. It may have been the repair, so no later call is taken for one.
            self.result = "refused"
        else:
            self.result = read_result(result)
        if self.result == "faulty":
            self.error = clip(error_line(ToolMessage(safe(result.content))), _LONGEST_ERROR)


def repaired_by(latest: Attempt, attempts: Sequence[Attempt]) -> Iterator[Attempt]:
    """The commands among `attempts` that failed by their own fault, and that `latest` has just repaired."""
    for at, failed in enumerate(attempts):
        if failed.result == "faulty" and failed.command and latest.command:
            # A call in the same reply was made before the model saw the error.
            later = [
                (one.call, one.result) for one in attempts[at:] if one.result and one.reply != failed.reply
            ]
            if repair_of(failed.call, failed.error, later) is latest.call:
                yield failed
