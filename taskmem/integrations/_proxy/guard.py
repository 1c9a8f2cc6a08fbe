"""Decides which requests the proxy answers at all."""

import base64
import hmac
import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from typing import cast
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from taskmem._core.text.strings import clean

HEALTH = "/health"
KEY_HEADERS = (b"authorization", b"api-key", b"x-api-key", b"x-goog-api-key")
_MAX_MEMORY_BODY = 2**20


class Refused(Exception):
    """An error of the proxy's own. Its `response` has the shape that both providers' clients read."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        error = {"message": clean(message), "type": "taskmem_error", "param": None, "code": code}
        self.response = JSONResponse({"type": "error", "error": error}, status, headers)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """Middleware that refuses requests with a wrong access token, from other sites, or with too large a body.

    It removes the proxy's token from the headers, so that the token is never sent to the model provider.
    """

    def __init__(self, app: ASGIApp, token: str | None, max_body: int) -> None:
        self._app, self._token, self._max_body = app, token, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == HEALTH:
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        try:
            self._check(request.headers)
            unread = [await self._read(request)]
            kept = [(name, value) for name, value in scope["headers"] if not self._is_token(name, value)]
            await self._app({**scope, "headers": kept}, replay, send)
        except* Refused as refused:
            await cast("Refused", refused.exceptions[0]).response(scope, receive, send)
        except* ClientDisconnect:
            pass

    def _check(self, headers: Headers) -> None:
        host = headers.get("host", "")
        foreign = headers.get("origin") not in (None, f"http://{host}", f"https://{host}")
        if foreign or headers.get("sec-fetch-site") not in (None, "none", "same-origin"):
            raise Refused(
                403, "web_page", "Web pages cannot call this proxy. Paste the address in a new tab."
            )
        if self._token is None:
            # A page can point its own name at 127.0.0.1, and is then of the same origin.
            with suppress(ValueError):
                if is_loopback(urlsplit(f"//{host}").hostname or ""):
                    return
            raise Refused(403, "host", "Address this proxy as localhost, or start it with --token.")
        if not any(self._is_token(name, value) for name, value in headers.raw):
            message = "Give this proxy's token in X-TaskMem-Token, as the API key, or as the password."
            raise Refused(401, "token", message, {"WWW-Authenticate": 'Basic realm="taskmem"'})

    def _is_token(self, name: bytes, value: bytes) -> bool:
        if self._token is None or name not in (b"x-taskmem-token", *KEY_HEADERS):
            return False
        if name == b"authorization":
            scheme, _, value = value.partition(b" ")
            if scheme.lower() == b"basic":  # How a browser gives it, as the password.
                with suppress(ValueError):
                    value = base64.b64decode(value).partition(b":")[2]
        return hmac.compare_digest(value.strip(), self._token.encode())

    async def _read(self, request: Request) -> bytes:
        body, most, cure = bytearray(), self._max_body, "See --max-body."
        if request.scope["path"].startswith("/memory/") and most > _MAX_MEMORY_BODY:
            most, cure = _MAX_MEMORY_BODY, "Shorten it."
        too_large = Refused(413, "body_too_large", f"The body is past the limit of {most:,} bytes. {cure}")
        if (length := request.headers.get("content-length", "")).isdecimal() and int(length) > most:
            raise too_large
        async for piece in request.stream():
            body += piece
            if len(body) > most:
                raise too_large
        return bytes(body)
