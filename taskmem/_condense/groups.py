"""Splits a history into groups of messages that must stay or go together, and counts their tokens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.inject import content_of
from taskmem._core.history.parse import (
    continues_turn,
    get,
    is_call,
    is_result,
    items_in,
    kind_of,
    own_words,
    parse_item,
    role_of,
    typed,
    unwrap,
    words_in,
)
from taskmem._core.model.messages import StateMessage, ToolMessage, calls_of, render
from taskmem._core.model.protocols import TokenCounter
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.frame import split_block
from taskmem._core.text.strings import digest

SUMMARY_OPEN = '<summary source="taskmem">'
SUMMARY_CLOSE = "</summary>"
MESSAGE_TOKENS = 4
"""What a chat template puts around a message or a call."""


@dataclass
class Group:
    """A message and what must be kept or dropped with it: its reasoning, its tool results and its advice.

    `items` are the caller's objects from position `start` on, and `messages` is their parsed form.
    """

    start: int
    items: list[Any] = field(default_factory=list)
    messages: list[StateMessage] = field(default_factory=list)
    tokens: int = 0
    chain: str = ""
    """A hash of the history up to and including this group."""

    @cached_property
    def user_words(self) -> str:
        said = (own_words(message.content) for message in self.messages if message.role == "user")
        return "\n".join(filter(None, said)) if self.summary is None else ""

    @property
    def summary(self) -> str | None:
        """The summary's text if this message is a summary that the condenser wrote earlier, or else None."""
        said = split_block(self.messages[0].content)[0] if self.roles[:1] == ["user"] else ""
        is_ours = said.startswith(SUMMARY_OPEN) and said.endswith(SUMMARY_CLOSE)
        return "\n".join(said.splitlines()[2:-1]) if is_ours else None

    @property
    def roles(self) -> list[str]:
        return [message.role for message in self.messages]

    @property
    def is_system(self) -> bool:
        return set(self.roles) == {"system"}

    @property
    def is_opaque(self) -> bool:
        """Whether these messages hold content of an unknown type, which cannot be read or summarised."""
        return any(_is_unknown(item, parse_item(item)) or _has_unknown_part(item) for item in self.items)

    @property
    def changes_settings(self) -> bool:
        """Whether these messages change a setting, such as adding a tool, which a summary could not do."""
        return any(
            kind_of(item) in ("additional_tools", "configuration_update", "mcp_list_tools")
            or (role_of(item) == "system" and (_has_unknown_part(item) or not content_of(item)))
            for item in self.items
        )

    @property
    def has_compaction(self) -> bool:
        """Whether these messages hold a provider's own summary, which stands for all that came before it."""
        parts = (part for item in self.items for part in (item, *items_in(content_of(item))))
        compactions = (part for part in parts if kind_of(part) == "compaction")
        return any(get(part, "content") or get(part, "encrypted_content") for part in compactions)


class Scales:
    """Counts tokens. A history is sent again at every step, so the count of each message is kept."""

    def __init__(self, count: TokenCounter, max_tokens: int) -> None:
        self.count = count
        # The size of an image is not in its message. Models with small windows take small images.
        self._image_tokens = min(1500, max_tokens // 20)
        self._known: Memo[StateMessage, tuple[int, str]] = Memo(16_000_000)

    def tools(self, tools: Any) -> int:
        text = tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False, default=_schema)
        return self.count(text) if tools else 0

    def items(self, items: Sequence[Any]) -> int:
        return sum(self.item(item, parse_item(item)) for item in items)

    def item(self, item: Any, messages: Sequence[StateMessage]) -> int:
        """Count the tokens of one entry in a history, with any reasoning or provider's summary in it.

        `messages` is the entry's parsed form.
        """
        body, kind = unwrap(item)
        parts = items_in(get(body, "content") or get(body, "summary"))
        name = "text" if kind == "reasoning" else "thinking"
        unspoken = (get(part, "content" if kind_of(part) == "compaction" else name) for part in parts)
        spoken = sum(self.message(message)[0] for message in messages)
        return spoken + sum(self.count(text) for text in unspoken if isinstance(text, str))

    def message(self, message: StateMessage) -> tuple[int, str]:
        """Return a message's token count, and a hash of its role and text that ignores taskmem's advice.

        The hash is empty if the message holds nothing but advice.
        """
        if known := self._known.get(message):
            return known
        text = render(message)
        media = sum(text.count(f"[{name}]") for name in ("image", "audio", "video", "file", "document"))
        tokens = self.count(text) + MESSAGE_TOKENS * (1 + len(calls_of(message))) + media * self._image_tokens
        own = split_block(text)[0] if message.role != "assistant" else text
        identity = digest(message.role, own) if own or not text else ""
        return self._known.put(message, (tokens, identity), len(text) + 200)


def read_groups(items: Sequence[Any], scales: Scales, chain: str = "") -> list[Group]:
    """Split a history into groups that are kept or summarised whole, such as a tool call and its results.

    Each group gets a hash of the history so far, seeded with `chain`. The first group holds the leading
    system messages, if any. They may change between requests, so they are not hashed.
    """
    groups = [Group(0, chain=chain)]
    callers: dict[str, int] = {}
    previous = ""
    for position, item in enumerate(items):
        try:
            read = parse_item(item)
        except InputError as error:
            raise InputError(f"messages[{position}]: {error}") from None
        messages = [] if _is_unknown(item, read) else read
        if messages and isinstance(messages[0], ToolMessage):
            ids = [message.tool_call_id for message in messages if isinstance(message, ToolMessage)]
            start = min(callers.get(name, position - 1) for name in ids)
            while len(groups) > 2 and groups[-1].start > start:  # What lies between goes with the call.
                _join_last_two(groups)
            if len(groups) == 1:
                groups.append(Group(position))
        elif _starts_group(item, messages, previous if len(groups) > 1 else "opening", scales):
            if len(groups) > 1 and not groups[-1].messages:  # Items that opened no reply ended the last one.
                _join_last_two(groups)
            groups.append(Group(position))
        previous = messages[-1].role if messages else ""
        groups[-1].items.append(item)
        groups[-1].messages += messages
        groups[-1].tokens += scales.item(item, read)
        for call in (call for message in messages for call in calls_of(message)):
            callers[call.id] = callers[""] = position  # Logs reuse ids, so the latest call counts.
    if len(groups) > 2 and groups[-1].is_system and not groups[-1].changes_settings:
        _join_last_two(groups)  # A closing system message comments on the group before it.
    for group in groups[1:]:
        identities = (scales.message(message)[1] for message in group.messages)
        chain = group.chain = digest(chain, *filter(None, identities))
    return groups


def _starts_group(item: Any, messages: list[StateMessage], previous: str, scales: Scales) -> bool:
    """Whether a history's entry can be summarised apart from the entry before it. It is never a tool result.

    `previous` is the role of the entry before: "opening" for the leading system messages, and "" for
    reasoning, which stays with the reply that follows.
    """
    if not messages:
        return bool(previous) and get(item, "type") != "mcp_approval_response"
    if messages[0].role == "system":
        return previous != "opening"
    if messages[0].role == "user":
        return bool(scales.message(messages[0])[1])
    return bool(previous) and not (previous == "assistant" and continues_turn(item))


def _join_last_two(groups: list[Group]) -> None:
    later = groups.pop()
    groups[-1].items += later.items
    groups[-1].messages += later.messages
    groups[-1].tokens += later.tokens


def _is_unknown(item: Any, read: Sequence[StateMessage]) -> bool:
    """Whether taskmem doesn't know a history entry's type, and so parsed it (`read`) as a system message."""
    return bool(read) and read[0].role == "system" and role_of(item) is None


def _has_unknown_part(item: Any) -> bool:
    parts = map(typed, items_in(content_of(item)))
    return any(words_in(kind, part) is None for kind, part in parts if not (is_call(kind) or is_result(kind)))


def _schema(tool: Any) -> Any:
    """Return a pydantic model or a LangChain or Agents SDK tool as JSON, for counting its tokens."""
    if isinstance(tool, type) and hasattr(tool, "model_json_schema"):
        return tool.model_json_schema()
    if hasattr(tool, "args") or hasattr(tool, "params_json_schema"):
        return [getattr(tool, name, "") for name in ("name", "description", "args", "params_json_schema")]
    if hasattr(tool, "model_dump"):
        return tool.model_dump(mode="json", exclude_none=True)
    raise InputError(f"tools must be JSON schemas, as a provider is sent them, not a {type(tool).__name__}.")
