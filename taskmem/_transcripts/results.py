"""Gives each tool call of a run its result, and refuses a run whose results were not found."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import ROLES, call_in, first, typed
from taskmem._core.model.messages import AssistantMessage, StateMessage, ToolCall, ToolMessage, pair_results
from taskmem._transcripts.fields import decoded, mapping, word

# The provider runs these tools itself, and may not return their results.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation")
_TOOL_PARTS = ("tool_use", "tool_result", "tool_call", "function_call", "function_response")
# `parse` leaves a placeholder such as [tool_execution] for a part of a type that it does not know.
_UNREAD = re.compile(r"(?m)^\[(?:\w+_)?tool(?:_(?:call|use|invocation|execution|response|output)\w*)?\]$")
_RESULT = r"(?:(?:tool|function|execution)[ _](?:call[ _])?)?(?:result|response|output|observation)s?"
_CLINE_LABEL = re.compile(r"^\[(\w+)(?: .*)?\] Result:", re.MULTILINE)
_CLINE_ARGUMENT = re.compile(r"^ *<(\w+)>(.*?)(?:</\1>|\Z)", re.DOTALL | re.MULTILINE)
_LABELS = (
    _CLINE_LABEL,
    re.compile(rf"<({_RESULT})(?: [^<>]{{0,200}})?>", re.IGNORECASE),
    re.compile(rf"^\[?({_RESULT})\b[^:\]\n]{{0,80}}(?:\]?:|\])", re.IGNORECASE | re.MULTILINE),
)
_CURE = "Give each result as a tool message or as its call's `result`, or give --as-is to do without."


@dataclass
class Turn:
    """A reply of the agent, the results of its calls, and the other messages before the next reply."""

    reply: AssistantMessage
    results: list[ToolMessage] = field(default_factory=list)
    rest: list[StateMessage] = field(default_factory=list)

    def unanswered(self) -> list[ToolCall]:
        answered = set(pair_results(self.reply.tool_calls, self.results))
        calls = enumerate(self.reply.tool_calls)
        return [call for number, call in calls if number not in answered and call.name not in _HOSTED]


def with_results(messages: Sequence[StateMessage], *, as_is: bool) -> tuple[list[StateMessage], list[str]]:
    """Return the messages with each tool result after its call, and warnings to show after the import.

    Unless `as_is` is set, raise InputError if the run seems to have lost a tool result.
    """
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
    lacking = [turn for turn in turns_of(whole)[:-1] if turn.unanswered()]  # The last may still be waiting.
    has_results = any(message.role == "tool" for message in whole)
    for turn in lacking:
        if not (has_results and any(message.role == "user" for message in turn.rest)):
            name = turn.unanswered()[0].name[:64]
            raise InputError(f"call {name}: no result was found, though the run goes on. {_CURE}")
    return whole, ["a call that the user interrupted is stored without a result."] * len(lacking)


def turns_of(messages: Sequence[StateMessage]) -> list[Turn]:
    """Split messages into one `Turn` for each reply of the agent, putting each tool result with its call.

    The first turn has an empty reply, and holds the messages before the agent first spoke.
    """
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


def calls_in(text: object) -> list[ToolCall]:
    """Return the tool calls in the text of a JSON object or array."""
    calls = found if isinstance(found := decoded(text), list) else [found]
    return [call_in(call) for call in calls if word(mapping(call).get("function", call), "name")]


def _read_text(turn: Turn) -> None:
    """Convert tool use that was logged as plain text into tool calls and results, changing `turn` in place.

    Calls are found in the reply's tags, and results in the next message, after a label like `Observation:`.
    """
    answer = next((one.content for one in turn.rest[:1] if one.role != "system"), "")
    if not turn.reply.tool_calls:
        turn.reply = _with_tagged_calls(turn.reply, answer)
    calls, answer = turn.reply.tool_calls, answer.partition("<environment_details>")[0].strip()
    if calls and not turn.results and (label := next((one for one in _LABELS if one.match(answer)), None)):
        pieces = label.split(answer, maxsplit=len(calls))
        for call, tag, said in zip(calls, pieces[1::2], pieces[2::2], strict=False):
            turn.results.append(ToolMessage(said.strip().removesuffix(f"</{tag}>").strip(), call.id))
        del turn.rest[0]


def _with_tagged_calls(reply: AssistantMessage, answer: str) -> AssistantMessage:
    """Return a reply with the tool calls that its text spells out in tags moved to `tool_calls`.

    The tag is `<tool_call>` or, in Cline's logs, the tool's name, which the next message (`answer`) states.
    """
    words, *tagged = (part.partition("</tool_call>") for part in reply.content.split("<tool_call>"))
    if tagged and all(groups := [calls_in(part[0]) for part in tagged]):
        said = "".join([*words, *(part[2] for part in tagged)]).strip()
        return replace(reply, content=said, tool_calls=tuple(call for group in groups for call in group))
    if (named := _CLINE_LABEL.match(answer)) and (parts := reply.content.partition(f"<{named[1]}>"))[1]:
        arguments = {name: value.strip() for name, value in _CLINE_ARGUMENT.findall(parts[2])}
        call = call_in({"name": named[1], "arguments": arguments})
        return replace(reply, content=parts[0].strip(), tool_calls=(call,))
    return reply


def _is_serialised(text: str) -> bool:
    """Return whether a text is really a JSON or Python dump of chat messages, or of tool calls or results."""
    value: Any = decoded(text)
    if isinstance(value, str) and text.startswith(("{'", "[{'")) and len(text) < 1_000_000:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(text)
    for item in map(mapping, value if isinstance(value, list) else [value]):
        has_role = word(item, "role") in ROLES or word(item, "type") in ("human", "ai")
        is_part = isinstance(value, list) and typed(item)[0] in _TOOL_PARTS
        if is_part or (has_role and first(item, "content", "parts", "tool_calls")):
            return True
    return False
