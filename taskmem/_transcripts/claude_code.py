"""Reads Claude Code's transcripts and its `stream-json` output, which have one entry a line."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import first, own_words, parse_item, role_of
from taskmem._core.model.messages import AssistantMessage, StateMessage, ToolMessage, UserMessage
from taskmem._transcripts.fields import mapping, word
from taskmem._transcripts.found import Run

_MARKS = ("sessionId", "session_id", "parentUuid", "leafUuid", "messageId", "isSidechain")
_NOT_SPOKEN = ("isMeta", "isCompactSummary", "isVisibleInTranscriptOnly", "isApiErrorMessage", "isSynthetic")


def sidechain_of(entry: Mapping[str, Any]) -> str:
    """Return the id of the subagent that an entry belongs to, or "" for the main conversation."""
    if _flag(entry, "isSidechain"):
        return word(entry, "agentId") or "sidechain"
    return word(entry, "parent_tool_use_id")


def is_scripted(entry: Mapping[str, Any]) -> bool:
    """Return whether a program wrote a user's message, as with `claude -p`, the Agent SDK or a schedule.

    Claude Code's versions record this in different fields, so the most direct field that is present decides.
    """
    entry = _as_turn(entry)
    origin = word(entry, "turnOrigin") or word(entry.get("origin"), "kind")
    if origin not in ("", "sdk"):
        return origin not in ("human", "user")
    source, program = origin or word(entry, "promptSource"), word(entry, "entrypoint")
    # The editor's extension and the desktop app send what a person types through the SDK.
    is_relayed = source == "sdk" and program.startswith(("claude-vscode", "claude-desktop"))
    if is_relayed or _flag(entry, "feedbackTyped"):
        return False
    return (source or program).startswith(("sdk", "system"))


class Conversation:
    """Builds a conversation's messages from its log entries, merging the entries that make up one reply."""

    def __init__(self) -> None:
        self.messages: list[StateMessage] = []
        self._seen: set[str] = set()
        self._reply = ("", 0)

    def feed(self, entry: Mapping[str, Any]) -> None:
        entry = _as_turn(entry)
        if not _spoken(entry) or word(entry, "uuid") in self._seen:
            return
        message = entry.get("message")
        if not isinstance(message, dict):
            raise InputError("this Claude Code entry has no message.")
        for found in parse_item({**message, "role": _role(entry)}):
            if isinstance(found, AssistantMessage):
                self._add_reply(word(message, "id"), found)
            elif isinstance(found, ToolMessage) and first(entry.get("toolUseResult"), "hiddenRunFailure"):
                self.messages.append(replace(found, is_error=True))  # As in `make lint | tail`.
            elif not isinstance(found, UserMessage):
                self.messages.append(found)
            elif words := own_words(found.content):
                self.messages.append(UserMessage(words))
        if feedback := word(entry, "userFeedback"):  # What the user typed on refusing a call.
            self.messages.append(UserMessage(feedback))
        if uuid := word(entry, "uuid"):
            self._seen.add(uuid)

    def _add_reply(self, reply_id: str, part: AssistantMessage) -> None:
        if not part.content.strip() and not part.tool_calls:
            return
        last_id, position = self._reply
        if reply_id and reply_id == last_id and isinstance(turn := self.messages[position], AssistantMessage):
            words = "\n".join(filter(None, (turn.content, part.content)))
            self.messages[position] = AssistantMessage(words, (*turn.tool_calls, *part.tool_calls), turn.name)
        else:
            self._reply = (reply_id, len(self.messages))
            self.messages.append(part)


class Log:
    """Collects the conversations in a Claude Code log: each session's main one, and one for each subagent."""

    def __init__(self) -> None:
        self._conversations: dict[tuple[str, str], tuple[int, Conversation]] = {}
        self._session = ""

    def take(self, line: int, entry: Mapping[str, Any]) -> bool:
        """Add a log entry to its conversation, or return False if Claude Code did not write the entry."""
        if not _is_entry(entry):
            return False
        if _spoken(_as_turn(entry)):
            self._session = word(entry, "sessionId") or word(entry, "session_id") or self._session
            key = (self._session, sidechain_of(entry))
            self._conversations.setdefault(key, (line, Conversation()))[1].feed(entry)
        return True

    def runs(self) -> Iterator[tuple[int, Run]]:
        for (session, agent), (line, conversation) in self._conversations.items():
            name = f"{session}/{agent}" if agent else session
            yield line, Run(conversation.messages, name if session else None)


def _is_entry(entry: Mapping[str, Any]) -> bool:
    kind = word(entry, "type")
    if kind in ("user", "assistant") and isinstance(entry.get("message"), dict):
        return True
    # Claude Code keeps a turn's words under `message`, so a turn that has them elsewhere is not its own.
    is_turn = kind != "system" and role_of({"type": kind}) is not None
    foreign = ("role", "messages", "steps", *(("content", "text", "data") if is_turn else ()))
    return bool(kind) and entry.keys().isdisjoint(foreign) and not entry.keys().isdisjoint(_MARKS)


def _as_turn(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert the log entry of a prompt that was queued while the agent worked into a user's message.

    Any other entry is returned unchanged.
    """
    queued = mapping(entry.get("attachment"))
    if queued.get("type") != "queued_command" or queued.get("commandMode", "prompt") != "prompt":
        return entry
    marks = {name: queued[name] for name in ("origin", "isMeta") if name in queued}
    return {**entry, **marks, "type": "user", "message": {"content": queued.get("prompt")}}


def _spoken(entry: Mapping[str, Any]) -> bool:
    """Return whether the user, the model or a tool wrote an entry, and not Claude Code itself."""
    injected = word(entry.get("origin"), "kind") not in ("", "human", "user")
    made_up = word(entry.get("message"), "model") == "<synthetic>"
    hidden = injected or made_up or any(_flag(entry, name) for name in _NOT_SPOKEN)
    # An entry of another type, such as `api-request-blob`, may hold a copy of a turn.
    is_turn = word(entry, "type") in ("user", "assistant", "")
    return is_turn and _role(entry) in ("user", "assistant") and not hidden


def _role(entry: Mapping[str, Any]) -> str:
    return word(entry.get("message"), "role") or word(entry, "type")


def _flag(entry: Mapping[str, Any], name: str) -> bool:
    return str(entry.get(name)).lower() in ("true", "1")
