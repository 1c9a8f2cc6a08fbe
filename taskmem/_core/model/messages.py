"""taskmem's own message classes, and the summary of an agent's situation that advice is searched by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from taskmem._core.text.strings import clip


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A request to run the tool `name`. `arguments` is text, usually a JSON object."""

    name: str
    arguments: str = "{}"
    id: str = ""


@dataclass(frozen=True, slots=True)
class StateMessage:
    """The base of the four message classes; `role` tells them apart."""

    content: str = ""
    role: Literal["system", "user", "assistant", "tool"] = field(init=False, repr=False, default="user")


@dataclass(frozen=True, slots=True)
class SystemMessage(StateMessage):
    """Instructions for the agent."""

    role: Literal["system"] = field(init=False, repr=False, default="system")


@dataclass(frozen=True, slots=True)
class UserMessage(StateMessage):
    """What a user said. `name` tells several speakers apart."""

    role: Literal["user"] = field(init=False, repr=False, default="user")
    name: str = ""


@dataclass(frozen=True, slots=True)
class AssistantMessage(StateMessage):
    """One message of the agent: words, tool calls or both. `name` tells several agents apart."""

    role: Literal["assistant"] = field(init=False, repr=False, default="assistant")
    tool_calls: Sequence[ToolCall] = ()
    name: str = ""


@dataclass(frozen=True, slots=True)
class ToolMessage(StateMessage):
    """The result of a tool call. `is_error` is None unless its source says whether the call failed."""

    role: Literal["tool"] = field(init=False, repr=False, default="tool")
    tool_call_id: str = ""
    name: str = ""
    is_error: bool | None = None


@dataclass(frozen=True, slots=True)
class LLMChatResponse:
    """A chat model's whole answer, without its reasoning. Token counts are None if it gave none."""

    content: str
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class ChatStreamChunk:
    """A piece of an answer that is still being written."""

    content: str


def calls_of(message: StateMessage) -> Sequence[ToolCall]:
    """The tool calls in a message of any role."""
    return message.tool_calls if isinstance(message, AssistantMessage) else ()


def speaker_of(message: StateMessage) -> str:
    """The name of the user or agent who spoke; empty if the message gave none."""
    return message.name if isinstance(message, UserMessage | AssistantMessage) else ""


def render(message: StateMessage) -> str:
    """A message as plain text: any speaker's name, its words, then each call as `name(arguments)`."""
    lines = [message.content, *(f"{call.name}({call.arguments})" for call in calls_of(message))]
    text = "\n".join(line for line in lines if line)
    return f"{name}: {text}" if (name := speaker_of(message)) else text


def message_with(message: StateMessage, change: Callable[[str], str]) -> StateMessage:
    """Return the message with `change` applied to its content, its user's name and its calls' arguments."""
    if (content := change(message.content)) != message.content:
        message = replace(message, content=content)
    if isinstance(message, UserMessage) and message.name:
        return replace(message, name=change(message.name))
    if isinstance(message, AssistantMessage) and message.tool_calls:
        calls = tuple(replace(call, arguments=change(call.arguments)) for call in message.tool_calls)
        return replace(message, tool_calls=calls)
    return message


def said(messages: Sequence[StateMessage]) -> list[str]:
    """Return each message as plain text, for comparing runs. Call ids differ, so they are left out."""
    return [render(message) for message in messages]


def pair_results(calls: Sequence[ToolCall], results: Sequence[ToolMessage]) -> list[int | None]:
    """For each result, the position of the call that it answers, or None.

    Real logs reuse and omit ids, so a result takes the first unanswered call with its id, and those
    left over are paired in order.
    """
    waiting: dict[str, list[int]] = {}
    for position in reversed(range(len(calls))):
        if calls[position].id:
            waiting.setdefault(calls[position].id, []).append(position)
    by_id = [same.pop() if (same := waiting.get(result.tool_call_id)) else None for result in results]
    rest = iter(sorted(set(range(len(calls))) - set(by_id)))
    return [next(rest, None) if position is None else position for position in by_id]


_TASK_CHARS = 2000
_TEXT_CHARS = 1000
_WORDING_CHARS = 4000
_PREVIOUS_CHARS = 200
_TRAIL_TURNS = 8


@dataclass(frozen=True, slots=True)
class Context:
    """What came before a step: the run's first and latest requests, and the agent's previous action."""

    task: str = ""
    request: str = ""
    previous: str = ""
    trail: tuple[str, ...] = ()
    """For each recent assistant turn, the tools it called joined by "+"; "" for a turn in words."""


@dataclass(frozen=True, slots=True)
class Situation:
    """Where an agent stands before its next action, which a recall compares with stored steps.

    It has the fields of `Context`, and the `observation`: what users and tools said since the last action.
    """

    task: str
    request: str
    observation: str
    previous: str
    trail: tuple[str, ...]
    after_tool: bool
    wording: str = ""
    """A longer clip of the observation, for matching by words."""


def context_before(messages: Sequence[StateMessage], position: int, task: str) -> Context:
    """Return the task, latest request and recent actions before `position`, looking back 400 messages."""
    turns: list[AssistantMessage] = []
    request = None
    for index in range(position - 1, max(position - 400, -1), -1):
        message = messages[index]
        if isinstance(message, AssistantMessage) and len(turns) < _TRAIL_TURNS:
            turns.append(message)
        elif request is None and message.role == "user":
            request = message.content
        if request is not None and len(turns) == _TRAIL_TURNS:
            break
    return Context(
        task=clip(task, _TASK_CHARS),
        request=clip(task if request is None else request, _TEXT_CHARS),
        previous=clip(render(turns[0]), _PREVIOUS_CHARS) if turns else "",
        trail=tuple("+".join(call.name for call in turn.tool_calls) for turn in reversed(turns)),
    )


def observation_of(context: Context, lead: Sequence[StateMessage]) -> str:
    """Return the text of `lead`, the messages since the agent's last action. If empty, return the task."""
    return "\n".join(m.content for m in lead if m.role != "system" and m.content) or context.task


def situation_of(context: Context, lead: Sequence[StateMessage]) -> Situation:
    observation = observation_of(context, lead)
    return Situation(
        task=clip(context.task, _TEXT_CHARS),
        request=context.request,
        observation=clip(observation, _TEXT_CHARS),
        previous=context.previous,
        trail=context.trail,
        after_tool=any(message.role == "tool" for message in lead),
        wording=clip(observation, _WORDING_CHARS),
    )


def start_and_end(text: str, limit: int) -> str:
    """Shorten a text to `limit` characters by dropping its middle.

    No "..." marks the gap, since a shared marker would make all shortened texts look alike.
    """
    if len(text) <= limit:
        return text
    tail = limit // 3
    return f"{text[: limit - tail - 1]} {text[-tail:]}"
