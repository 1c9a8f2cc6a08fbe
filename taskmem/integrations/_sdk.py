"""The classes that add memory to a client of the openai or the anthropic SDK.

A wrapped client is a copy of the caller's, of a subclass that steps in at two places: where the SDK has a
request ready, and where it has a successful response. The helpers that the SDKs build on those need no code.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from taskmem._core.model.verdict import VerdictLike
from taskmem._core.runtime.loops import MEMORY_HEADER, block_on, inside_memory
from taskmem._extract.inline import Unanswered
from taskmem._memory import TaskMem
from taskmem.integrations._blocking import Blocking
from taskmem.integrations._turns.apis import api_for
from taskmem.integrations._turns.attached import BlockingFeedback
from taskmem.integrations._turns.caller import CALLER_HEADERS, EPISODE_HEADER, Caller
from taskmem.integrations._turns.exchange import Exchange
from taskmem.integrations._turns.link import FLUSH_SECONDS, Link

if TYPE_CHECKING:
    _Client = Any
else:
    _Client = object

_current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


class _Wrapped(_Client):  # type: ignore[misc]
    _link: Link
    _sdk: Any
    """The module of the client's SDK."""

    def copy(self, **options: Any) -> Self:
        """Return a client with other options and the same memory."""
        copied: Self = super().copy(**options)
        copied._link = self._link
        return copied

    with_options = copy

    def _opening(self, options: Any) -> Callable[[], Awaitable[Exchange | None]] | None:
        """Return an async function that looks up advice for this SDK request, by calling `Exchange.begin`.

        Return None if the request gets no memory: it is not a chat request, or taskmem itself made it.
        """
        api = api_for(options.url) if options.method.lower() == "post" else None
        if api is None or inside_memory.get():
            return None
        given = {**self._custom_headers, **(options.headers or {})}
        headers = {name.lower(): value for name, value in given.items() if isinstance(value, str)}
        if not isinstance(options.json_data, dict):  # The exchange says that it cannot read this.
            return lambda: Exchange.begin(self._link, api, headers, None)
        merged = {**options.json_data, **(options.extra_json or {})}
        request = {name: value for name, value in merged.items() if not isinstance(value, self._sdk.Omit)}
        if request.get("stream") and any(kind.__name__ == "BaseBedrockClient" for kind in type(self).__mro__):
            headers["x-taskmem-extract"] = "off"  # Notes could not be taken out of its binary frames.
        return lambda: Exchange.begin(self._link, api, headers, request)

    def _sending(self, options: Any, exchange: Exchange) -> Any:
        """Return the SDK's request options with the advice in the body, and without taskmem's own headers."""
        given = options.headers or {}
        ours = (name for name in (*self._custom_headers, *given) if name.lower() in CALLER_HEADERS)
        headers = {**given, **dict.fromkeys(ours, self._sdk.Omit())}
        changes = {"json_data": exchange.request, "extra_json": None, "headers": headers}
        return options.model_copy(update=changes)


class SyncClient(BlockingFeedback, _Wrapped):
    """The methods that `with_memory` adds to a sync client, or overrides."""

    @property
    def memory(self) -> Blocking:
        """The memory, limited to this client's user and project. Its methods need no `await`."""
        return Blocking(self._link.own(Caller()))

    def close(self) -> None:
        """Finish pending work, then close the connections, which the original client shares."""
        block_on(self._link.backlog.close)
        super().close()

    def request(self, cast_to: Any, options: Any, **rest: Any) -> Any:
        if hasattr(self, "_copy_and_prepare"):  # Anthropic's SDK leaves iterators in a body until then.
            options = self._copy_and_prepare(options)
        opening = self._opening(options)
        with _taking(opening and block_on(opening)) as exchange:
            while exchange:
                try:
                    return super().request(cast_to, self._sending(options, exchange), **rest)
                except (self._sdk.APIStatusError, Unanswered) as error:
                    if not block_on(partial(exchange.retry, getattr(error, "response", error))):
                        raise
            return super().request(cast_to, _passing(options), **rest)

    def _process_response(self, *, response: Any, **rest: Any) -> Any:
        if (exchange := _current.get()) and not _is_stream(response, rest):
            _pass_body(response, exchange, response.read())
            exchange.wait()
        elif exchange and _follow(response, exchange):
            events = exchange.read_stream(response.iter_bytes())
            response.iter_bytes = lambda chunk_size=None: events
            if exchange.notes:
                next(events)
        return super()._process_response(response=response, **rest)


class AsyncClient(_Wrapped):
    """The methods that `with_memory` adds to an async client, or overrides."""

    @property
    def memory(self) -> TaskMem:
        """The memory, limited to this client's user and project."""
        return self._link.own(Caller())

    async def feedback(self, episode_id: str, outcome: VerdictLike) -> None:
        """Give a run its outcome. Name the run by its id, or by the id of any of its replies."""
        await self._link.feedback(episode_id, outcome, Caller())

    async def flush(self, timeout: float | None = FLUSH_SECONDS) -> bool:
        """Wait for recording, judging and learning, and return whether they finished within `timeout`."""
        return await self._link.backlog.flush(timeout)

    async def close(self) -> None:
        """Finish pending work, then close the connections, which the original client shares."""
        await self._link.backlog.close()
        await super().close()

    async def request(self, cast_to: Any, options: Any, **rest: Any) -> Any:
        if hasattr(self, "_copy_and_prepare"):
            options = await self._copy_and_prepare(options)
        opening = self._opening(options)
        with _taking(opening and await opening()) as exchange:
            while exchange:
                try:
                    return await super().request(cast_to, self._sending(options, exchange), **rest)
                except (self._sdk.APIStatusError, Unanswered) as error:
                    if not await exchange.retry(getattr(error, "response", error)):
                        raise
            return await super().request(cast_to, _passing(options), **rest)

    async def _process_response(self, *, response: Any, **rest: Any) -> Any:
        if (exchange := _current.get()) and not _is_stream(response, rest):
            _pass_body(response, exchange, await response.aread())
            await exchange.turn.saved()
        elif exchange and _follow(response, exchange):
            events = exchange.aread_stream(response.aiter_bytes())
            response.aiter_bytes = lambda chunk_size=None: events
            if exchange.notes:
                await anext(events)
        return await super()._process_response(response=response, **rest)


@contextmanager
def _taking(exchange: Exchange | None) -> Iterator[Exchange | None]:
    """Mark `exchange` (a request with advice) as in progress for `_process_response`. Close it on error."""
    token = _current.set(exchange)
    try:
        yield exchange
    except BaseException:
        if exchange:
            exchange.turn.close()
        raise
    finally:
        _current.reset(token)


def _passing(options: Any) -> Any:
    """Return the SDK's options for a request that gets no advice.

    If taskmem itself made the request, a header is added that tells a taskmem proxy to add none either.
    """
    headers = {**(options.headers or {}), MEMORY_HEADER: "off"}
    return options.model_copy(update={"headers": headers}) if inside_memory.get() else options


def _is_stream(response: Any, arguments: dict[str, Any]) -> bool:
    return bool(arguments["stream"]) or "text/event-stream" in response.headers.get("content-type", "")


def _pass_body(response: Any, exchange: Exchange, body: bytes) -> None:
    response.headers[EPISODE_HEADER] = exchange.turn.episode_id
    response._content = exchange.read_body(body)


def _follow(response: Any, exchange: Exchange) -> bool:
    """Put the run's id in a streamed response's headers, and end memory's work on it when it is closed.

    Return whether taskmem can read the stream, which it cannot if the stream is Bedrock's binary frames.
    """
    shut, async_shut = response.close, response.aclose

    def close() -> None:
        exchange.turn.close()
        shut()

    async def aclose() -> None:
        exchange.turn.close()
        await async_shut()

    response.close, response.aclose = close, aclose
    response.headers[EPISODE_HEADER] = exchange.turn.episode_id
    return "amazon.eventstream" not in response.headers.get("content-type", "")
