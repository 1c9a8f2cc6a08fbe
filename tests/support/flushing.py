"""Waiting for the work that a proxy or an adapter does in the background."""

import openai

from taskmem import with_memory

# Only `flush` is called on it, so it sends no request.
_IDLE = openai.AsyncOpenAI(api_key="unused")


async def flush(memory, seconds):
    """Return whether the memory's background work ends in time. Any wrapped client waits for all of it."""
    return await with_memory(_IDLE, memory).flush(seconds)
