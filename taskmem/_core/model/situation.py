"""What an agent faced before it acted: the part of a history that recall matches on."""

from collections.abc import Sequence
from dataclasses import dataclass

from taskmem._core.model.messages import AssistantMessage, StateMessage, render
from taskmem._core.text.strings import clip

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
    """What a recall matches on: the fields of `Context`, and the `observation` since the last action."""

    task: str
    request: str
    observation: str
    previous: str
    trail: tuple[str, ...]
    after_tool: bool
    wording: str = ""
    """A longer clip of the observation, for matching by words."""


def context_before(messages: Sequence[StateMessage], position: int, task: str) -> Context:
    """Return the context of the action at `position`, looking back at most 400 messages."""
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
    """Cut the middle out of a long text. No mark is left, since that would make all cut texts look alike."""
    if len(text) <= limit:
        return text
    tail = limit // 3
    return f"{text[: limit - tail - 1]} {text[-tail:]}"
