"""`taskmem serve`: an HTTP server that shares a store's folder, through the part of Chroma's API that we use.

Chroma's own server has no authentication. This one answers only programs of the operating-system user who
started it, and callers who send its token.
"""

import json
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from taskmem._backends.chroma.embedded.folder import FolderStore, Gate
from taskmem._backends.chroma.embedded.seal import Seal
from taskmem._backends.chroma.embedded.sealed import EVERY_STORE
from taskmem._backends.chroma.engine import READS, WRITES, Engine
from taskmem._core.errors import InputError, StoreError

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
_CONNECTIONS = [table for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if table.exists()]
"""Linux's lists of connections and their users. On other systems, every caller needs the token."""
Answer = tuple[int, Any]


def serve(path: Path, port: int, timeout: float, announce: Callable[[str], None]) -> None:
    """Serve the stores in a folder over HTTP until SIGINT or SIGTERM. Call `announce(url)` once ready."""
    try:
        server = _Server(("127.0.0.1", port), _Handler)
    except OSError as error:
        raise InputError(f"Port {port} cannot be used: {error.strerror}. Name another with --port.") from None
    given = os.environ.get("TASKMEM_STORE_TOKEN", "").strip()
    server.token, server.requests = given or secrets.token_urlsafe(), Gate()
    server.store = store = FolderStore(path, EVERY_STORE, timeout)
    store.folder.url = url = f"http://127.0.0.1:{server.server_port}"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with closing(store), server:
        with store.session(write=True):
            Seal(path).tune()
        with suppress(KeyboardInterrupt):
            announce(url if given or _CONNECTIONS else f"{url}?token={server.token}")
            server.serve_forever()
        with server.requests.enter(alone=True):  # A later request must not open the folder again.
            server.has_stopped = True
        with suppress(StoreError), store.session(write=True):  # After a fault, closing alone would not wipe.
            pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    allow_reuse_address = os.name == "posix"  # On Windows it would let two servers share a port.
    has_stopped = False
    token: str
    store: FolderStore
    requests: Gate


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(OSError):  # The client has gone, or the server has stopped.
            self._is_own_user = _is_own_user(self.connection)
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
        if status in (400, 403, 413):  # The request's body may be unread.
            self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_: Any) -> None:
        pass

    def _is_allowed(self) -> bool:
        """Whether the request has the server's token, or comes from the user who runs the server.

        A request from a web page always needs the token, since the browser runs as that same user.
        """
        headers, host = self.headers, urlsplit(f"//{self.headers.get('host', '')}").hostname
        is_web_page = (
            host not in ("localhost", "127.0.0.1") or "origin" in headers or "sec-fetch-site" in headers
        )
        token = headers.get("x-chroma-token") or headers.get("authorization", "").removeprefix("Bearer ")
        has_token = secrets.compare_digest(token.encode(), self.server.token.encode())
        return has_token or (self._is_own_user and not is_web_page)

    def _answer(self) -> Answer:
        if not self._is_allowed():
            return 403, _REFUSAL
        if not 0 <= (size := int(self.headers.get("content-length", 0))) <= _MOST_BYTES:
            return 413, f"A request may have {_MOST_BYTES:,} bytes."
        body, path = json.loads(self.rfile.read(size) or "{}") or {}, self.path.partition("?")[0]
        if path in _FIXED:
            return 200, _FIXED[path]
        if not path.startswith(f"{_DATABASE}/collections"):
            return 404, "taskmem serve has only the default tenant and database."
        name, _, verb = path.removeprefix(f"{_DATABASE}/collections")[1:].partition("/")
        with self.server.requests.enter(alone=False):
            if self.server.has_stopped:
                raise ConnectionAbortedError
            with self.server.store.session(write=self.command != "GET" and verb not in READS) as layout:
                if verb:
                    return _on_records(layout.engine, name, verb, body)
                return _on_collection(layout.engine, self.command, unquote(name), body)


def _on_collection(engine: Engine, method: str, name: str, body: dict[str, Any]) -> Answer:
    if method == "PUT":
        engine.relabel(name, body["new_metadata"])
        return 200, {}
    if method == "POST":
        found = engine.create(body["name"], body["metadata"], (body.get("configuration") or {}).get("hnsw"))
    elif (found := engine.find(name)) and method == "DELETE":
        engine.drop(name)
    if not found:
        return (409, "The collection exists.") if method == "POST" else (404, "There is no such collection.")
    place = {"tenant": "default_tenant", "database": "default_database"}
    return 200, {**found._asdict(), **place, "configuration_json": {}}


def _on_records(engine: Engine, collection: str, verb: str, body: dict[str, Any]) -> Answer:
    if verb not in (*READS, *WRITES):
        return 404, f"taskmem serve does not offer {verb!r:.40}."
    if verb in WRITES and not body.get("ids"):
        return 400, "A write must name the ids of its records."
    given = {key: value for key, value in body.items() if value is not None}
    for key in given.keys() & {"embeddings", "query_embeddings"}:
        given[key] = [*np.array(given[key], np.float32)]
    if verb in READS:
        given["include"] = [name for name in body["include"] if name in ("metadatas", "distances")]
    return 200, engine.request(collection, verb, **given)


def _is_own_user(connection: socket.socket) -> bool:
    """Whether the other end of a loopback connection belongs to this process's user, or to root."""
    theirs, ours = (
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (connection.getpeername(), connection.getsockname())
    )
    for table in _CONNECTIONS:
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, state, *_, user = line.split()[:8]
            # Only an established connection, state 01, shows its real user. A closed one shows root.
            if local.endswith(theirs) and remote.endswith(ours) and state == "01":
                return int(user) in (0, os.getuid())
    return False
