"""Groups the caller's messages into turns: the smallest parts that can go without breaking the list."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.harness import own_words
from taskmem._core.history.inject import content_of
from taskmem._core.history.parse import continues_turn, parse_item, role_of, unwrap
from taskmem._core.history.parts import is_call, is_result, kind_of, typed, words_in
from taskmem._core.history.values import get, items_in
from taskmem._core.model.messages import StateMessage, ToolMessage, calls_of, render
from taskmem._core.model.protocols import TokenCounter
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.frame import split_block
from taskmem._core.text.strings import digest

SUMMARY_OPEN = '<summary source="taskmem">'
SUMMARY_CLOSE = "</summary>"

MESSAGE_TOKENS = 4
"""What a chat template puts around a message or a call."""

_SETTINGS = ("additional_tools", "configuration_update", "mcp_list_tools")
"""Items of the Responses API that hold for the rest of a run."""


@dataclass
class Turn:
    """A message with all that providers want beside it: its reasoning, its calls' results, our block."""

    start: int
    items: list[Any] = field(default_factory=list)
    messages: list[StateMessage] = field(default_factory=list)
    tokens: int = 0
    chain: str = ""
    """Identifies the history up to and including this turn."""

    @property
    def request(self) -> str:
        """What the user said, if this turn is the user's."""
        return self.user_words if self.messages and self.messages[0].role == "user" else ""

    @cached_property
    def user_words(self) -> str:
        """What the user says in this turn, if only beside a tool's result."""
        said = (own_words(message.content) for message in self.messages if message.role == "user")
        return "\n".join(filter(None, said)) if self.summary is None else ""

    @property
    def is_system(self) -> bool:
        return {message.role for message in self.messages} == {"system"}

    @property
    def changes_settings(self) -> bool:
        """Whether the turn gives an instruction that no summary could carry, such as adding a tool."""
        return any(
            kind_of(item) in _SETTINGS
            or (role_of(item) == "system" and (_has_unknown_part(item) or not content_of(item)))
            for item in self.items
        )

    @property
    def is_opaque(self) -> bool:
        """Whether the turn holds an item or a part that we cannot read, and so cannot summarise."""
        return any(_is_unknown(item, parse_item(item)) or _has_unknown_part(item) for item in self.items)

    @property
    def compacts(self) -> bool:
        """Whether the turn holds a provider's own summary, which stands for all that came before it."""
        held = (part for item in self.items for part in (item, *items_in(content_of(item))))
        return any(
            kind_of(part) == "compaction" and (get(part, "content") or get(part, "encrypted_content"))
            for part in held
        )

    @property
    def summary(self) -> str | None:
        """The text, if this turn is a summary of ours that the caller has passed back."""
        first = self.messages[0] if self.messages else None
        said = split_block(first.content)[0] if first and first.role == "user" else ""
        ours = said.startswith(SUMMARY_OPEN) and said.endswith(SUMMARY_CLOSE)
        return "\n".join(said.splitlines()[2:-1]) if ours else None


class Scales:
    """Weighs messages. A history is resent at every step, so what is known of each message is kept."""

    def __init__(self, count: TokenCounter, max_tokens: int) -> None:
        self.count = count
        # The size of an image is not in its message. Models with small windows take small images.
        self._medium = min(1500, max_tokens // 20)
        self._known: Memo[StateMessage, tuple[int, str]] = Memo(16_000_000)

    def tools(self, tools: Any) -> int:
        if not tools:
            return 0
        return self.count(
            tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False, default=_schema)
        )

    def items(self, items: Sequence[Any]) -> int:
        return sum(self.item(item, parse_item(item)) for item in items)

    def item(self, item: Any, messages: Sequence[StateMessage]) -> int:
        thought = _reasoning(item)
        return sum(self.message(message)[0] for message in messages) + (self.count(thought) if thought else 0)

    def message(self, message: StateMessage) -> tuple[int, str]:
        """Its tokens, and an identity that our block is no part of."""
        if known := self._known.get(message):
            return known
        text = render(message)
        media = sum(text.count(f"[{name}]") for name in ("image", "audio", "video", "file", "document"))
        tokens = self.count(text) + MESSAGE_TOKENS * (1 + len(calls_of(message))) + media * self._medium
        own = split_block(text)[0] if message.role != "assistant" else text
        identity = digest(message.role, own) if own or not text else ""
        return self._known.put(message, (tokens, identity), len(text) + 200)


def read_turns(items: Sequence[Any], scales: Scales, seed: str) -> list[Turn]:
    """The first turn holds the leading system messages, if any. They are no part of a turn's `chain`."""
    turns = [Turn(0)]
    callers: dict[str, int] = {}
    previous: list[StateMessage] | None = None
    for position, item in enumerate(items):
        read = _parse(item, position)
        messages = [] if _is_unknown(item, read) else read
        if messages and isinstance(messages[0], ToolMessage):
            ids = [message.tool_call_id for message in messages if isinstance(message, ToolMessage)]
            _merge(turns, min(callers.get(name, position) for name in ids), position)
        elif not _joins(item, messages, previous, turns, scales):
            if len(turns) > 1 and not turns[-1].messages:  # No reply follows these items, so they end one.
                _join_last(turns)
            turns.append(Turn(position))
        turn = turns[-1]
        turn.items.append(item)
        turn.messages += messages
        turn.tokens += scales.item(item, read)
        for call in (call for message in messages for call in calls_of(message)):
            callers[call.id] = callers[""] = position  # Logs reuse ids, so the latest call counts.
        previous = messages
    if len(turns) > 2 and turns[-1].is_system and not turns[-1].changes_settings:
        _join_last(turns)  # The newest turn is the one that this comments on.
    turns[0].chain = seed
    for turn in turns[1:]:
        identities = (scales.message(message)[1] for message in turn.messages)
        seed = turn.chain = digest(seed, *filter(None, identities))
    return turns


def _parse(item: Any, position: int) -> list[StateMessage]:
    try:
        return parse_item(item)
    except InputError as error:
        raise InputError(f"messages[{position}]: {error}") from None


def _is_unknown(item: Any, read: Sequence[StateMessage]) -> bool:
    """Whether this is an item of a type that we don't know. The parser gives a placeholder for one."""
    return bool(read) and read[0].role == "system" and role_of(item) is None


def _has_unknown_part(item: Any) -> bool:
    kinds = (typed(part) for part in items_in(content_of(item)))
    return any(
        words_in(kind, part) is None and not (is_call(kind) or is_result(kind)) for kind, part in kinds
    )


def _joins(
    item: Any,
    messages: Sequence[StateMessage],
    previous: Sequence[StateMessage] | None,
    turns: Sequence[Turn],
    scales: Scales,
) -> bool:
    """Whether an item that is no tool result belongs to the turn before it."""
    if not messages:
        return get(item, "type") == "mcp_approval_response" or (previous == [] and len(turns) > 1)
    if messages[0].role == "system":
        return len(turns) == 1
    if messages[0].role == "user":
        return not scales.message(messages[0])[1]  # It holds only our block.
    if previous is None or len(turns) == 1:
        return False
    return not previous or (continues_turn(item) and previous[-1].role == "assistant")


def _merge(turns: list[Turn], call: int, result: int) -> None:
    """Whatever stands between a call and its result goes with them."""
    if len(turns) == 1:
        turns.append(Turn(result))
    while turns[-1].start > call:
        _join_last(turns)


def _join_last(turns: list[Turn]) -> None:
    later = turns.pop()
    turns[-1].items += later.items
    turns[-1].messages += later.messages
    turns[-1].tokens += later.tokens


def _reasoning(item: Any) -> str:
    """Reasoning and a provider's own summary take room when sent back, though no message holds them."""
    body, kind = unwrap(item)
    parts = get(body, "content") or (get(body, "summary") if kind == "reasoning" else None)
    if not isinstance(parts, list):
        return ""
    field = "text" if kind == "reasoning" else "thinking"
    texts = (get(part, "content" if kind_of(part) == "compaction" else field) for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))


def _schema(tool: Any) -> Any:
    """What a provider is sent of a tool that is not yet JSON."""
    if isinstance(tool, type) and hasattr(tool, "model_json_schema"):
        return tool.model_json_schema()
    for names in (("name", "description", "args"), ("name", "description", "params_json_schema")):
        if all(hasattr(tool, name) for name in names):
            return {name: getattr(tool, name) for name in names}
    if hasattr(tool, "model_dump"):
        return tool.model_dump(mode="json", exclude_none=True)
    raise InputError(f"tools must be JSON schemas, as a provider is sent them, not a {type(tool).__name__}.")
