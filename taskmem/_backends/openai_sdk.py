"""What the OpenAI and Anthropic clients share: an SDK client for each event loop, and helpful errors."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import anyio.to_thread
from anyio.lowlevel import current_token

from taskmem._backends.arguments import settings
from taskmem._core.errors import InputError, ModelError, TaskMemError
from taskmem._core.runtime.log import describe
from taskmem._core.runtime.loops import MEMORY_HEADER, inside_memory

_CURES = {
    401: "Check OPENAI_API_KEY, or api_key in client_kwargs.",
    403: "Check that the key may use this model.",
    404: "Check the model's name, and that the base URL ends in /v1.",
    429: "Check the account's rate limit and quota.",
    0: "Check that OPENAI_BASE_URL, or base_url in client_kwargs, is a running OpenAI-compatible server.",
}


class Clients:
    """Keeps one SDK client for each event loop, since a connection works only on the loop that opened it."""

    def __init__(self, options: Mapping[str, Any] | None, http: Mapping[str, Any] | None = None) -> None:
        self._options, self._http = settings("client_kwargs", options), settings("http_client_kwargs", http)
        self._by_loop: dict[Any, Any] = {}
        self._lock = threading.Lock()

    async def current(self) -> Any:
        """Return the running event loop's SDK client. Imports are slow, so a thread creates it."""
        loop = current_token().native_token
        return self._by_loop.get(loop) or await anyio.to_thread.run_sync(self._connect, loop)

    async def aclose(self) -> None:
        with self._lock:
            client = self._by_loop.pop(current_token().native_token, None)
        if client and "http_client" not in self._options:  # The caller closes an HTTP client of its own.
            await client.close()

    def _connect(self, loop: Any) -> Any:
        with self._lock:
            self._by_loop = {other: client for other, client in self._by_loop.items() if not _ended(other)}
            try:
                return self._by_loop.get(loop) or self._by_loop.setdefault(loop, self._new_client())
            except (TypeError, ValueError) as error:
                raise InputError(f"The SDK's client refuses these settings ({describe(error)}).") from error

    def _new_client(self) -> Any:
        import openai

        key = self._options.get("api_key") or os.environ.get("OPENAI_API_KEY")
        if not (key or self._options.get("base_url") or os.environ.get("OPENAI_BASE_URL")):
            raise ModelError("There is no key. Set OPENAI_API_KEY, or OPENAI_BASE_URL for a local server.")
        # The SDK's default HTTP client would close itself, when collected, on whichever loop is then running.
        http = self._options.get("http_client") or openai.DefaultAsyncHttpxClient(**self._http)
        # A local server needs no key, but the SDK insists on one.
        options: dict[str, Any] = {**self._options, "api_key": key or "unused", "http_client": http}
        client = openai.AsyncOpenAI(**options)
        _ = client.chat.completions, client.embeddings  # The SDK imports these on first use.
        return client


def own_headers(request: dict[str, Any]) -> dict[str, Any]:
    """Return an LLM request's arguments, with an extra header if taskmem itself is making the request.

    The header tells a taskmem proxy to pass the request on without adding advice or recording it.
    """
    headers = {MEMORY_HEADER: "off", **(request.get("extra_headers") or {})}
    return request | {"extra_headers": headers} if inside_memory.get() else request


@contextmanager
def model_errors(model: str, cures: Mapping[int, str] = _CURES) -> Iterator[None]:
    """Turn any error inside the `with` into a ModelError that names `model` and suggests a fix.

    `cures` maps an HTTP status to the suggestion. The key 0 covers all other errors.
    """
    try:
        yield
    except TaskMemError:
        raise
    except Exception as error:  # Bad JSON and broken streams are not among the SDK's own errors.
        status = getattr(error, "status_code", 0)
        cure = {**_CURES, **cures}.get(status, cures[0])
        if status in (400, 422) or isinstance(error, TypeError):
            cure = "Check the request's length and settings."
        raise ModelError(f"The request to {model} failed ({describe(error)}). {cure}") from error


def not_an_answer(model: str, lacking: str) -> ModelError:
    """Return the error for a response with status 200 that holds nothing usable."""
    return ModelError(f"The response from {model} has no {lacking}. {_CURES[0]}")


def _ended(loop: Any) -> bool:
    if hasattr(loop, "is_closed"):
        return bool(loop.is_closed())
    try:
        loop.run_sync_soon(int)  # Trio's only public way to ask.
    except sys.modules["trio"].RunFinishedError:
        return True
    return False
