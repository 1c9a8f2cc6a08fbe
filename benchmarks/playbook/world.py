"""What the benchmark needs of a world: tasks, a place to work on each, and a grade."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


class UsageError(Exception):
    """A command can't be carried out. The message says what to do instead."""


@dataclass(frozen=True)
class Task:
    """One piece of work. The agent sees only `text`.

    `author` is the customer who asks, if the world has customers. `reasons` are the true rules that decide
    the task, and `details` is what the world needs to grade it.
    """

    number: int
    kind: str
    text: str
    author: str | None
    reasons: list[str]
    details: dict[str, Any]


class Workspace(ABC):
    """A fresh copy of a world, for one attempt at one task."""

    @abstractmethod
    def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Run a tool. A call that goes wrong returns the error as text."""

    @abstractmethod
    def finish(self, reply: str) -> str | None:
        """Grade the attempt and clean up. Return None if it was right, or else the grader's comment."""


class World(ABC):
    """Tasks under rules that are drawn from a seed, so that no model knows them.

    The `stored` tasks are played with no memory and learned from, and the `new` ones are scored. The
    `further` ones are scored after the new ones have been learned from too.
    """

    instructions: str
    tools: list[dict[str, Any]]
    rules: dict[str, str]
    tasks: list[Task]
    stored, new, further = range(60), range(60, 108), range(108, 156)
    has_critic = False
    """Whether the grade is also a critic's verdict on the last step, and not only the run's outcome."""

    @abstractmethod
    def start(self, task: Task) -> Workspace: ...

    def opening(self, task: Task) -> list[Message]:
        return [{"role": "system", "content": self.instructions}, {"role": "user", "content": task.text}]


def tool(name: str, /, **parameters: dict[str, Any]) -> dict[str, Any]:
    """A tool's schema for the Chat Completions API."""
    return {"type": "function", "function": {"name": name, "parameters": record(**parameters)}}


def record(**fields: dict[str, Any]) -> dict[str, Any]:
    """The JSON schema of an object that has all these fields."""
    return {"type": "object", "properties": fields, "required": list(fields)}
