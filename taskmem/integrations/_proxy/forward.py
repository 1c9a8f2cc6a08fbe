"""Relays the `/v1` routes to the upstream, with memory on those that hold a conversation."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable
from contextlib import aclosing, suppress
from typing import Any

import anyio
import httpx2
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from taskmem._core.errors import InputError
from taskmem._core.runtime.backlog import report
from taskmem._core.runtime.loops import in_thread
from taskmem._extract.inline import Unanswered
from taskmem.integrations._proxy.guard import KEY_HEADERS, Refused
from taskmem.integrations._turns.apis import api_for
from taskmem.integrations._turns.caller import EPISODE_HEADER
from taskmem.integrations._turns.exchange import Exchange
from taskmem.integrations._turns.link import Link

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

RawHeaders = list[tuple[bytes, bytes]]

_ONE_HOP = (
    b"connection",
    b"keep-alive",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
    b"content-length",
)
_NOT_SENT = (b"host", b"accept-encoding", b"expect", b"cookie", b"proxy-", b"x-taskmem-")
# The upstream's leave for web pages to call it must not become ours.
_NOT_RETURNED = (b"content-encoding", b"date", b"server", b"alt-svc", b"set-cookie", b"access-control-")
# A page that the upstream serves would otherwise run with this proxy's origin.
_SANDBOX = (b"content-security-policy", b"sandbox")
_FORM_TYPES = ("text/plain", "application/x-www-form-urlencoded", "multipart/form-data")
_OTHER_CONVERSATION = re.compile(r"(?:completions|responses|interactions|[gG]enerateContent|converse[\w-]*)$")
_CONNECT_SECONDS = 10.0
_MOST_PARTS = 1_000_000
"""Decoding JSON cannot be interrupted. No model's window holds a request with more parts than this."""


def upstream_url(given: str) -> httpx2.URL:
    """Return the base URL of the model provider. A URL without a path gets `/v1` appended."""
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(given)
        if url.scheme in ("http", "https") and url.host and not url.userinfo:
            return url.copy_with(path=url.path.rstrip("/") or "/v1")
    raise InputError("--upstream must be a URL such as http://127.0.0.1:8080/v1, with no password in it.")


def text_headers(raw: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Decode headers as UTF-8, so that a user's name is the same in a header as in a body."""
    return {name.decode("latin-1"): value.decode(errors="surrogateescape") for name, value in raw}


class Forwarder:
    """The ASGI application that passes requests on to the model provider, and its responses back.

    `key` is the provider's API key, which is added to requests that have none.
    """

    def __init__(self, link: Link, upstream: str, key: str | None, timeout: float, max_body: int) -> None:
        self._link, self._base, self._key, self._max_body = link, upstream_url(upstream), key, max_body
        self._timeout = httpx2.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS))
        # Many servers drop an idle connection after 5 s, perhaps just as a request is sent on it.
        self.client = httpx2.AsyncClient(limits=httpx2.Limits(max_connections=None, keepalive_expiry=4))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = await request.body()
        async with anyio.create_task_group() as group:

            async def cancel_on_hang_up() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                group.cancel_scope.cancel()

            group.start_soon(cancel_on_hang_up)
            await self._serve(request, body, send)
            group.cancel_scope.cancel()

    async def _serve(self, request: Request, body: bytes, send: Send) -> None:
        route = request.path_params["route"]
        if {".", ".."} & set(route.replace("\\", "/").split("/")):
            raise Refused(400, "path", "A path may not lead out of /v1.")
        api = api_for(route) if request.method == "POST" else None
        if api and request.headers.get("content-type", "").lower().startswith(_FORM_TYPES):
            raise Refused(415, "content_type", "Send the request with Content-Type: application/json.")
        if api is None and request.method == "POST" and _OTHER_CONVERSATION.search(route):
            report("A request goes without memory, which only Chat Completions, Responses and Messages get.")
        headers = text_headers(request.headers.raw)
        encoding = headers.get("content-encoding", "")
        asked = await in_thread(lambda: _decoded(body, encoding, self._max_body)) if api else None
        exchange = await Exchange.begin(self._link, api, headers, asked) if api else None

        response = None
        try:
            while True:
                edited = None
                if exchange and exchange.request is not asked:
                    edited = await in_thread(lambda: json.dumps(exchange.request).encode())
                response = await self.client.send(self._outgoing(request, body, edited), stream=True)
                if exchange and response.is_error:
                    await response.aread()
                    if await exchange.retry(response):
                        continue
                try:
                    return await _relay(response, exchange, send)
                except Unanswered as unanswered:
                    assert exchange is not None
                    await exchange.retry(unanswered)
        except httpx2.RequestError as error:
            # Only the kind of error is told: its text may quote a header, and so the caller's key.
            late = isinstance(error, httpx2.TimeoutException)
            message = f"The upstream at {self._base.netloc.decode()} failed ({type(error).__name__})."
            report(message)
            raise Refused(504 if late else 502, "upstream", f"{message} Check that it is running.") from None
        finally:
            if exchange:
                exchange.turn.close()
            if response is not None:
                with anyio.CancelScope(shield=True):
                    await response.aclose()

    def _outgoing(self, request: Request, body: bytes, edited: bytes | None) -> httpx2.Request:
        headers = _without(request.headers.raw, (*_NOT_SENT, b"content-encoding") if edited else _NOT_SENT)
        if self._key and not any(name in KEY_HEADERS for name, _ in headers):
            headers.append(_key_header(request, self._key))
        base, route = self._base.raw_path.partition(b"?")[0], request.scope["raw_path"].split(b"/", 2)[2]
        # Anthropic's clients put /v1 after the base URL that they are given, which may end in it already.
        path = base + b"/" + (route.removeprefix(b"v1/") if base.endswith(b"/v1") else route)
        query = b"&".join(filter(None, (self._base.query, request.scope["query_string"])))
        url = self._base.copy_with(raw_path=b"?".join(filter(None, (path, query))))
        # Built without the client, whose cookie jar would be shared by all callers.
        content, extensions = edited or body, {"timeout": self._timeout.as_dict()}
        return httpx2.Request(request.method, url, headers=headers, content=content, extensions=extensions)


def _decoded(body: bytes, encoding: str, most: int) -> Any:
    """Return the JSON value in a body with this Content-Encoding, or None if we can read none."""
    with suppress(ValueError, RecursionError, OSError, EOFError, zlib.error, zstd.ZstdError):
        match encoding.strip().lower():
            case "gzip" | "x-gzip":
                body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(most + 1)
            case "zstd":
                body = zstd.ZstdFile(io.BytesIO(body)).read(most + 1)
            case "deflate":
                body = zlib.decompressobj().decompress(body, most + 1)
        if len(body) > most:
            raise Refused(413, "body_too_large", f"The body unpacks to over {most:,} bytes. See --max-body.")
        if len(body) > _MOST_PARTS and sum(map(body.count, b",[{")) > _MOST_PARTS:
            message = f"The body has over {_MOST_PARTS:,} commas and opening brackets. Send fewer parts."
            raise Refused(413, "too_many_parts", message)
        return json.loads(body)
    return None


async def _relay(response: httpx2.Response, exchange: Exchange | None, send: Send) -> None:
    headers = [*_without(response.headers.raw, _NOT_RETURNED), _SANDBOX]
    if exchange:
        headers.append((EPISODE_HEADER.encode(), exchange.turn.episode_id.encode()))
    start = {"type": "http.response.start", "status": response.status_code, "headers": headers}
    reader = exchange if response.is_success else None
    if exchange and not _is_stream(response, exchange):
        body = await response.aread()
        if reader:
            body = reader.read_body(body)
            await reader.turn.saved()
        await send({**start, "headers": [*headers, (b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})
        return
    pieces = reader.aread_stream(response.aiter_bytes()) if reader else response.aiter_bytes()
    if reader and reader.notes:
        await anext(pieces)
    await send(start)
    try:
        async with aclosing(pieces):
            async for piece in pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
    except httpx2.RequestError as error:
        # Left unfinished, the response is cut off for the client too, and cannot pass for a whole one.
        report(f"The upstream's stream broke off ({type(error).__name__}).")
    else:
        await send({"type": "http.response.body", "body": b""})


def _is_stream(response: httpx2.Response, exchange: Exchange) -> bool:
    """Return whether a response is a stream. Some servers label their events as plain text."""
    kind = response.headers.get("content-type", "").lower()
    asked = bool(exchange.request.get("stream")) and response.is_success
    return "text/event-stream" in kind or (asked and "application/json" not in kind)


def _key_header(request: Request, key: str) -> tuple[bytes, bytes]:
    """Return the header for the provider's API key, in the client's style: Anthropic, Azure or OpenAI."""
    if "anthropic-version" in request.headers:
        return b"x-api-key", key.encode()
    if "api-version" in request.query_params:
        return b"api-key", key.encode()
    return b"authorization", f"Bearer {key}".encode()


def _without(headers: RawHeaders, prefixes: tuple[bytes, ...]) -> RawHeaders:
    kept = ((name.lower(), value) for name, value in headers if name.lower() not in _ONE_HOP)
    return [(name, value) for name, value in kept if not name.startswith(prefixes)]
