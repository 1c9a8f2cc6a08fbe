"""Links in front of a real Chroma server, which behave as distributed Chroma and a bad network may.

Every link returns rows in a random order and enforces Chroma Cloud's quotas. A test can also have it drop,
delay, repeat or hold any request, and can let time pass on the server's clock.
"""

import itertools
import json
import random
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx
import pytest

_FAILED = 500, b"The link failed."


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: Any
    body: dict

    @property
    def verb(self):
        return self.path.rpartition("/")[2]

    @property
    def is_write(self):
        return self.method != "GET" and self.verb not in ("get", "query")


class Network:
    """What the links to one server share. With `counts_values`, each value of an `$in` is a predicate."""

    def __init__(self, upstream, seed=0):
        self.chance, self.counts_values = random.Random(seed), False
        self.seconds_ahead = 0
        self.under_way, self.refused = [], []
        self._stack = ExitStack()
        self._client = self._stack.enter_context(httpx.Client(base_url=upstream, trust_env=False, timeout=60))

    def link(self, tls=None):
        link = Link(self, tls)
        threading.Thread(target=link.serve_forever, args=(0.01,), daemon=True).start()
        self._stack.callback(link.server_close)
        self._stack.callback(link.shutdown)
        return link

    def pass_time(self, seconds=10):
        self.seconds_ahead += seconds

    def deliver(self):
        """Let the delayed and repeated requests arrive, in any order."""
        self.chance.shuffle(self.under_way)
        while self.under_way:
            self.send(self.under_way.pop())

    def send(self, request):
        """The server's status and body."""
        if excess := next(_excesses(request, self.counts_values), None):
            self.refused.append(excess)
            return 422, json.dumps({"error": "ChromaError", "message": f"Quota exceeded: {excess}"}).encode()
        body = request.body | {"limit": None, "offset": None} if request.verb == "get" else request.body
        response = self._client.request(request.method, request.path, json=body or None)
        if request.verb != "get" or not response.is_success:
            return response.status_code, response.content
        found, start = response.json(), request.body.get("offset") or 0
        order = self.chance.sample(range(len(found["ids"])), len(found["ids"]))
        order = order[start : start + request.body["limit"]]
        lists = {name: [found[name][at] for at in order] for name in ("ids", *request.body["include"])}
        return 200, json.dumps(found | lists).encode()

    def drop(self, request):
        return _FAILED

    def lose_answer(self, request):
        self.send(request)
        return _FAILED

    def delay(self, request):
        """The client gives up, and the request arrives at the next `deliver`."""
        self.under_way.append(request)
        return _FAILED

    def repeat(self, request):
        """The request arrives now, and again at the next `deliver`."""
        self.under_way.append(request)
        return self.send(request)

    def close(self):
        self._stack.close()


class Link(ThreadingHTTPServer):
    """One client's way to the server. `answer` may give a request's status and body in the server's place."""

    def __init__(self, network, tls):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.network, self.requests, self.answer = network, [], lambda request: None
        self.url = f"{'https://localhost' if tls else 'http://127.0.0.1'}:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    @contextmanager
    def at_request(self, number, fault, among=lambda request: True):
        """Hand the request with this number to `fault`. Yields a list, which then holds that request."""
        count, met = itertools.count(), []

        def answer(request):
            if among(request) and next(count) == number:
                met.append(request)
                return fault(request)
            return None

        self.answer = answer
        try:
            yield met
        finally:
            self.answer = lambda request: None


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        link.requests.append(
            request := Request(self.command, self.path, self.headers, json.loads(body or "{}"))
        )
        status, content = link.answer(request) or link.network.send(request)
        with suppress(ConnectionError):
            self.send_response_only(status)
            self.send_header("date", formatdate(time.time() + link.network.seconds_ahead, usegmt=True))
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = relay


def _excesses(request, counts_values):
    """The quotas that a request exceeds. A list in the metadata counts as one value."""
    body = request.body
    ids, records = body.get("ids") or (), [each or {} for each in body.get("metadatas") or ()]
    label = body.get("metadata") or body.get("new_metadata") or {}
    vectors = body.get("embeddings") or body.get("query_embeddings") or ()
    for name, sizes, most in (
        ("records", [len(ids), body.get("n_results", 0), body.get("limit", 0)], 300),
        ("reads without a limit", [request.verb == "get" and not body.get("limit")], 0),
        ("bytes of an id", map(_size, ids), 128),
        ("bytes of a name", [_size(body.get("name", ""))], 128),
        ("dimensions", map(len, vectors), 4096),
        ("keys", map(len, [label, *records]), 32),
        ("bytes of a key", (_size(key) for each in (label, *records) for key in each), 36),
        ("bytes of a value", (_size(value) for each in records for value in each.values()), 4096),
        ("bytes of a collection's value", map(_size, label.values()), 256),
        ("predicates", [_predicates(body.get("where") or {}, counts_values)], 8),
    ):
        if max(sizes, default=0) > most:
            yield name


def _size(value):
    return sum(map(_size, value)) if isinstance(value, list) else len(str(value).encode())


def _predicates(where, counts_values):
    if nested := where.get("$and") or where.get("$or"):
        return sum(_predicates(each, counts_values) for each in nested)
    return sum(len(test["$in"]) if counts_values and "$in" in test else 1 for test in where.values())


@pytest.fixture
def network(chroma_server):
    """A test fails if a request exceeded a quota, other than by the values of an `$in`."""
    made = Network(chroma_server.url)
    yield made
    made.close()
    assert set(made.refused) <= ({"predicates"} if made.counts_values else set())
