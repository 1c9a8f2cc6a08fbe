"""Waiting for the work that a proxy or an adapter does in the background."""

import httpx2
import openai

from taskmem import with_memory

# Only `flush` is called on it, and its transport reaches no network.
_IDLE = openai.AsyncOpenAI(
    api_key="unused",
    http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: httpx2.Response(400))),
)


async def flush(memory, seconds):
    """Return whether the memory's background work ends in time. Any wrapped client waits for all of it."""
    return await with_memory(_IDLE, memory).flush(seconds)
