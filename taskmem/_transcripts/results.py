"""Gives each call of a run its result, and refuses a run whose results were not found."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import ROLES
from taskmem._core.history.parts import typed
from taskmem._core.history.values import first
from taskmem._core.model.messages import AssistantMessage, StateMessage, ToolCall, ToolMessage, pair_results
from taskmem._transcripts import text_calls
from taskmem._transcripts.fields import decoded, mapping, word

_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation")
"""The provider runs these tools itself, and may return nothing of what they gave."""
_TOOL_PARTS = ("tool_use", "tool_result", "tool_call", "function_call", "function_response")
_UNREAD = re.compile(
    r"^\[(?:\w+_)?tool(?:_(?:call|use|invocation|execution|response|output)\w*)?\]$", re.MULTILINE
)
"""Parsing leaves such a placeholder for an item or a part of a type that it does not know."""
_CURE = "Give each result as a tool message or as its call's `result`, or give --as-is to do without."
_INTERRUPTED = "a call that the user interrupted is stored without a result."


@dataclass
class Turn:
    """A reply of the agent, the results of its calls, and what else came before the next reply."""

    reply: AssistantMessage
    results: list[ToolMessage] = field(default_factory=list)
    rest: list[StateMessage] = field(default_factory=list)

    def unanswered(self) -> list[ToolCall]:
        answered = set(pair_results(self.reply.tool_calls, self.results))
        calls = enumerate(self.reply.tool_calls)
        return [call for number, call in calls if number not in answered and call.name not in _HOSTED]


def with_results(messages: Sequence[StateMessage], *, as_is: bool) -> tuple[list[StateMessage], list[str]]:
    """The messages with each result after its call, and notes for the summary. `as_is` refuses nothing."""
    turns = turns_of(messages)
    for turn in turns:
        _read_text(turn)
    whole = messages_in(turns)
    if as_is:
        return whole, []
    for text in (message.content for message in whole if message.role != "tool"):
        if _is_serialised(text):
            raise InputError(
                "a message's text is itself a serialised message. Export it as a JSON object instead of as "
                "text, or give --as-is if those are its real words."
            )
        if unread := _UNREAD.search(text):
            raise InputError(f"its items of the type {unread[0][:80]} cannot be read. {_CURE}")
    # The last turn may still be waiting for its results.
    lacking = [turn for turn in turns_of(whole)[:-1] if turn.unanswered()]
    has_results = any(message.role == "tool" for message in whole)
    for turn in lacking:
        if not (has_results and any(message.role == "user" for message in turn.rest)):
            name = turn.unanswered()[0].name[:64]
            raise InputError(f"call {name}: no result was found, though the run goes on. {_CURE}")
    return whole, [_INTERRUPTED] * len(lacking)


def turns_of(messages: Sequence[StateMessage]) -> list[Turn]:
    """The first turn only holds what precedes any reply. A result that came late goes back to its call."""
    turns = [Turn(AssistantMessage())]
    waiting: dict[str, Turn] = {}
    for message in messages:
        turn = turns[-1]
        if isinstance(message, AssistantMessage):
            turns.append(Turn(message))
            waiting.update({call.id: turns[-1] for call in message.tool_calls if call.id})
        elif not isinstance(message, ToolMessage) or not (waiting or turn.reply.tool_calls):
            turn.rest.append(message)
        elif len((turn := waiting.pop(message.tool_call_id, turn)).results) < len(turn.reply.tool_calls):
            turn.results.append(message)
        elif not any(known.content == message.content for known in turn.results):
            turn.rest.append(message)  # Some logs keep a result in its call, and repeat it as a message.
    return turns


def messages_in(turns: Sequence[Turn]) -> list[StateMessage]:
    return [one for turn in turns for one in (turn.reply, *turn.results, *turn.rest)][1:]


def _read_text(turn: Turn) -> None:
    """Find the calls and results of a turn that has them only as text."""
    answer = next((one for one in turn.rest[:1] if one.role != "system"), None)
    if not turn.reply.tool_calls:
        turn.reply = text_calls.with_calls(turn.reply, answer.content if answer else "")
    if answer and turn.reply.tool_calls and not turn.results:
        turn.results = text_calls.results_in(answer.content, turn.reply)
        del turn.rest[: bool(turn.results)]


def _is_serialised(text: str) -> bool:
    """Whether the whole text spells a message, or a list of messages or their parts, in JSON or Python."""
    value: Any = decoded(text)
    if isinstance(value, str) and text.startswith(("{'", "[{'")) and len(text) < 1_000_000:
        try:
            value = ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return False
    for item in map(mapping, value if isinstance(value, list) else [value]):
        has_role = word(item, "role") in ROLES or word(item, "type") in ("human", "ai")
        is_part = isinstance(value, list) and typed(item)[0] in _TOOL_PARTS
        if is_part or (has_role and first(item, "content", "parts", "tool_calls")):
            return True
    return False
