"""One attempt at one task. The desk, the endpoint and the scripted runs all play through this."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from itertools import zip_longest

from .study import Run, Study, write_json
from .world import Message, Task, World

Advisor = Callable[[Task, list[Message]], Awaitable[list[Message]]]
"""Returns a history with advice added to it."""


async def no_advice(task: Task, history: list[Message]) -> list[Message]:
    return history


class Attempt:
    """Call `advise` before each of the agent's turns, then `act` or `finish` with that turn."""

    def __init__(self, world: World, task: Task, advisor: Advisor = no_advice) -> None:
        self.task, self._advisor = task, advisor
        self._workspace = world.start(task)
        self.messages, self.shown = world.opening(task), world.opening(task)
        self._advice: list[str] = []

    async def advise(self) -> str:
        """Bring the advice in `shown` up to date, and return the text that this added."""
        before = self.shown
        self.shown = await self._advisor(self.task, before)
        added = (
            (new.get("content") or "").removeprefix(old.get("content") or "").strip()
            for old, new in zip_longest(before, self.shown, fillvalue={})
        )
        self._advice.append("\n\n".join(filter(None, added)))
        return self._advice[-1]

    async def act(self, calls: list[tuple[str, str]], words: str | None = None) -> list[str]:
        """Run a turn's calls in order, and return their results. Each is a tool's name and its JSON."""
        requests = [
            {"id": f"c{len(self.messages)}_{place}", "type": "function", "function": function}
            for place, function in enumerate({"name": name, "arguments": given} for name, given in calls)
        ]
        self._append({"role": "assistant", "content": words, "tool_calls": requests})
        results = [await asyncio.to_thread(self._call, *call) for call in calls]
        for request, result in zip(requests, results, strict=True):
            self._append({"role": "tool", "tool_call_id": request["id"], "content": result})
        return results

    async def finish(self, reply: str) -> Run:
        self._append({"role": "assistant", "content": reply})
        comment = await asyncio.to_thread(self._workspace.finish, reply)
        return Run(self.task.number, comment is None, comment, self.messages, self.shown, self._advice)

    def _call(self, name: str, given: str) -> str:
        try:
            arguments = json.loads(given)
        except ValueError as error:
            return f"Error: the arguments are not JSON: {error}"
        if not isinstance(arguments, dict):
            return "Error: the arguments must be a JSON object"
        return self._workspace.call(name, arguments)

    def _append(self, message: Message) -> None:
        self.messages.append(message)
        self.shown.append(dict(message))


def save(study: Study, arm: str, run: Run) -> None:
    write_json(study.run_file(arm, run.number), asdict(run))
