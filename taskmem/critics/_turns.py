"""A history as the critics see it: the agent's turns, each with the results of its calls."""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from taskmem._core.model.messages import AssistantMessage, StateMessage, ToolCall, ToolMessage, pair_results
from taskmem._core.model.verdict import Verdict

AsyncCritic: TypeAlias = Callable[[Iterable[Any]], Coroutine[Any, Any, Verdict | None]]


@dataclass(frozen=True, slots=True)
class Exchange:
    """A tool call and, once it has come, its result."""

    call: ToolCall
    result: ToolMessage | None


def turn_positions(messages: Sequence[StateMessage]) -> list[int]:
    """Where the agent's turns are. The last is the one to judge."""
    return [position for position, message in enumerate(messages) if message.role == "assistant"]


def exchanges(messages: Sequence[StateMessage], position: int) -> list[Exchange]:
    """The calls of the turn at this position."""
    turn, results = messages[position], []
    assert isinstance(turn, AssistantMessage)
    for later in range(position + 1, len(messages)):
        if isinstance(message := messages[later], AssistantMessage):
            break
        if isinstance(message, ToolMessage):
            results.append(message)
    answers = dict(zip(pair_results(turn.tool_calls, results), results, strict=True))
    return [Exchange(call, answers.get(number)) for number, call in enumerate(turn.tool_calls)]
