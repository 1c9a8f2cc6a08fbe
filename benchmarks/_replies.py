"""A chat endpoint whose replies are kept on disk by request, so that a slow run resumes.

The peer's interpreter imports this too, so it needs nothing but openai.
"""

import asyncio
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from openai import AsyncOpenAI

Messages = list[dict[str, str]]


class Replies:
    """Greedy completions from one model. Equal requests share one reply."""

    def __init__(self, base_url: str, model: str, cache: str, jobs: int) -> None:
        self.model = model
        self._client = AsyncOpenAI(
            base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY") or "none", timeout=3600
        )
        self._cache = Path(cache).expanduser()
        self._cache.mkdir(parents=True, exist_ok=True)
        self._slots = asyncio.Semaphore(jobs)
        self._tasks: dict[str, asyncio.Task[dict[str, Any]]] = {}

    async def ask(self, messages: Messages, **options: Any) -> dict[str, Any]:
        """The reply's `content`, `finish_reason` and `prompt_tokens`."""
        request = {"model": self.model, "messages": messages, "temperature": 0, **options}
        key = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._fetch(request, self._cache / f"{key}.json"))
        return await self._tasks[key]

    async def aclose(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await self._client.close()

    async def _fetch(self, request: dict[str, Any], path: Path) -> dict[str, Any]:
        if not path.exists():
            async with self._slots:
                response = await self._client.chat.completions.create(**request)
            reply = {
                "content": response.choices[0].message.content or "",
                "finish_reason": response.choices[0].finish_reason,
                "prompt_tokens": response.usage.prompt_tokens if response.usage else None,
                "request": request,
            }
            draft = path.with_suffix(f".{os.getpid()}.tmp")
            draft.write_text(json.dumps(reply), encoding="utf-8")
            draft.replace(path)
        return dict(json.loads(path.read_bytes()))
