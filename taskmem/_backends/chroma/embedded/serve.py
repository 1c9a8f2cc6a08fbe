"""`taskmem serve`: the part of Chroma's HTTP API that a store uses, over a folder's own engine.

Chroma's own server has no authentication, so with that any user of the machine could reach the store.
"""

import contextlib
import json
import os
import secrets
import signal
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from taskmem._backends.chroma.embedded import access
from taskmem._backends.chroma.embedded.folder import Lent, folder_at
from taskmem._backends.chroma.engine import Collection
from taskmem._core.errors import InputError, StoreError

_HOST = "127.0.0.1"
_TENANT = "/api/v2/tenants/default_tenant"
_DATABASE = f"{_TENANT}/databases/default_database"
_FIXED = {
    "/api/v2/heartbeat": {"nanosecond heartbeat": 0},
    "/api/v2/auth/identity": {"user_id": "", "tenant": "default_tenant", "databases": ["default_database"]},
    _TENANT: {"name": "default_tenant"},
    _DATABASE: {"id": "0", "name": "default_database", "tenant": "default_tenant"},
}
_MOST_BYTES = 64_000_000
_REFUSAL = (
    "taskmem serve answers the programs of its own user, at localhost or 127.0.0.1, and no web pages. "
    "Others must send the TASKMEM_STORE_TOKEN that it was started with"
)
Answer = tuple[int, Any]


def serve(path: Path, port: int, timeout: float, announce: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM. Where users cannot be told apart, the announced URL has a token."""
    try:
        server = _Server((_HOST, port), _Handler)
    except OSError as error:
        raise InputError(f"Port {port} cannot be used: {error.strerror}. Name another with --port.") from None
    given, url = os.environ.get("TASKMEM_STORE_TOKEN", "").strip(), f"http://{_HOST}:{server.server_port}"
    server.token = given or secrets.token_urlsafe()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with folder_at(path).lend(url, timeout) as server.lent, server, contextlib.suppress(KeyboardInterrupt):
        announce(url if given or access.can_tell_users() else f"{url}?token={server.token}")
        server.serve_forever()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    allow_reuse_address = os.name == "posix"  # On Windows it would let two servers share a port.
    token: str
    lent: Lent


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The client has gone.
            self._is_own_user = access.is_own_user(self.connection)
            super().handle()

    def do_GET(self) -> None:
        try:
            status, answer = self._answer()
        except StoreError as error:
            status, answer = 500, str(error)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            status, answer = 400, f"The request is not understood: {error!r:.200}"
        data = (json.dumps(answer) if status == 200 else answer).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json" if status == 200 else "text/plain")
        self.send_header("content-length", str(len(data)))
        if status in (400, 403, 413):  # Its body may be unread.
            self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_: Any) -> None:
        pass

    def _answer(self) -> Answer:
        is_trusted = self._is_own_user and not access.is_from_a_web_page(self.headers)
        if not (is_trusted or access.has_token(self.headers, self.server.token)):
            return 403, _REFUSAL
        if not 0 <= (size := int(self.headers.get("content-length", 0))) <= _MOST_BYTES:
            return 413, f"A request may have {_MOST_BYTES:,} bytes."
        body, path = json.loads(self.rfile.read(size) or "{}"), self.path.partition("?")[0]
        if path in _FIXED:
            return 200, _FIXED[path]
        if not path.startswith(f"{_DATABASE}/collections"):
            return 404, "taskmem serve has only the default tenant and database."
        name, _, verb = path.removeprefix(f"{_DATABASE}/collections")[1:].partition("/")
        with self.server.lent(self.command != "GET" and verb not in ("get", "query")) as engine:
            if verb:
                return _on_records(engine, name, verb, body or {})
            return _on_collection(engine, self.command, unquote(name), body or {})


def _on_collection(engine: Any, method: str, name: str, body: dict[str, Any]) -> Answer:
    if method == "POST":
        made = engine.create(body["name"], body["metadata"], (body.get("configuration") or {}).get("hnsw"))
        return (200, _described(made)) if made else (409, "The collection exists.")
    if method == "PUT":
        engine.relabel(name, body["new_metadata"])
        return 200, {}
    if not (found := engine.find(name)):
        return 404, "There is no such collection."
    if method == "DELETE":
        engine.drop(name)
    return 200, _described(found)


def _on_records(engine: Any, collection: str, verb: str, body: dict[str, Any]) -> Answer:
    ids, where = body.get("ids"), body.get("where")
    given = body.get("embeddings") or body.get("query_embeddings") or ()
    vectors = [*np.array(given, np.float32)]
    if verb == "get":
        limits = (body.get("limit"), body.get("offset") or 0, "metadatas" in body["include"])
        found = engine.select(collection, where, *limits) if ids is None else engine.get(collection, ids)
        return 200, {"ids": [*found], "metadatas": [*found.values()]}
    if verb == "query" and where:
        return 200, {"ids": [engine.query(collection, each, body["n_results"], where) for each in vectors]}
    if verb == "query":
        hits = engine.distances(collection, vectors, body["n_results"])
        return 200, {"ids": [[*each] for each in hits], "distances": [[*each.values()] for each in hits]}
    if verb == "delete":
        engine.delete(collection, [*body["ids"]])
    elif verb in ("add", "upsert", "update"):
        engine.write(verb, collection, ids, vectors or None, body.get("metadatas"))
    else:
        return 404, f"taskmem serve does not offer {verb!r:.40}."
    return 200, {}


def _described(collection: Collection) -> dict[str, Any]:
    place = {"tenant": "default_tenant", "database": "default_database"}
    return {**collection._asdict(), **place, "configuration_json": {}}
