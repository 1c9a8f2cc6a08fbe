"""A model at an OpenAI-compatible endpoint, as the agent and as the distiller."""

import asyncio
import hashlib
import json
import os
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from openai import AsyncOpenAI

from .advisors import open_advisor
from .attempt import Advisor, Attempt, save
from .study import Study, read_json, write_json
from .world import Message

MAX_TURNS = 30


class Endpoint:
    """Each reply is kept in `folder` under its request's hash, so no request is paid for twice."""

    def __init__(self, model: str, folder: Path) -> None:
        self._model, self._folder = model, folder
        self.client = AsyncOpenAI(api_key=os.environ.get("OPENAI_API_KEY") or "none", timeout=3600)

    async def reply(self, messages: list[Message], tools: list[dict[str, Any]]) -> Message:
        request = {"model": self._model, "messages": messages} | ({"tools": tools} if tools else {})
        path = (
            self._folder / f"{hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()}.json"
        )
        if not path.exists():
            response = await self.client.chat.completions.create(**request)
            write_json(path, response.choices[0].message.model_dump())
        return read_json(path)

    async def ask(self, messages: list[Message]) -> str:
        return (await self.reply(messages, []))["content"] or ""


async def play(study: Study, arm: str, numbers: list[int], endpoint: Endpoint, jobs: int) -> None:
    """Play each task in a conversation of its own, `jobs` at a time."""
    waiting = iter(numbers)

    async def work(advisor: Advisor) -> None:
        for number in waiting:
            attempt = Attempt(study.world, study.world.tasks[number], advisor)
            reply = await _converse(attempt, endpoint, study.world.tools)
            save(study, arm, await attempt.finish(reply))

    async with AsyncExitStack() as stack:
        advisor = await open_advisor(study, arm, stack)
        async with asyncio.TaskGroup() as group:
            for _ in range(jobs):
                group.create_task(work(advisor))
    print(f"{study.name} {arm}: played {len(numbers)} tasks")


async def _converse(attempt: Attempt, endpoint: Endpoint, tools: list[dict[str, Any]]) -> str:
    """Let the model work, and return its closing words."""
    for _ in range(MAX_TURNS):
        await attempt.advise()
        reply = await endpoint.reply(attempt.shown, tools)
        if not reply["tool_calls"]:
            return reply["content"] or ""
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in reply["tool_calls"]]
        await attempt.act(calls, reply["content"])
    return f"Stopped after {MAX_TURNS} turns."
