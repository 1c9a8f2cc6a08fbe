"""A loopback provider that applies the rules which OpenAI, Anthropic and chat templates state for requests.

It serves Chat Completions, Responses and Messages, streamed or not, and plays a script of tool calls.

- Cache: a request is written whole, and a later one reads the longest earlier request that it begins with.
  A token costs 0.1 when read and 1.25 when written.
- Thinking: a block is bound to the system prompt, the tools, the messages and the thinking before it.
- Turns: no user turn straight after tool results, and no text beside results.
"""

import hashlib
import itertools
import json
import threading
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, Self

from taskmem._core.text.strings import estimate_tokens

Json = dict[str, Any]
Call = tuple[str, Json]

READ, WRITE = 0.1, 1.25
UNBOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


class Refused(Exception):
    pass


class Served(NamedTuple):
    request: Json
    extends_last: bool
    cost: float


class Provider:
    """`calls[n]` is the reply after `n` results; once they run out, the reply is in words."""

    def __init__(self, calls: Sequence[Call] = ()) -> None:
        self.reset(calls)
        self._ids = itertools.count(1)
        handler = type("Handler", (_Handler,), {"provider": self})
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self, calls: Sequence[Call]) -> None:
        self.calls, self.served, self.refused = calls, list[Served](), list[str]()
        self._cache: list[list[str]] = []

    @property
    def hits(self) -> int:
        return sum(each.extends_last for each in self.served)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path: str, request: Json) -> tuple[Json, list[Json]]:
        """The reply, whole and as events."""
        blocks = list(_blocks(request))
        units, last = [], ""
        for (role, block), (before, earlier) in zip(blocks, [("", {}), *blocks], strict=False):
            if role == "user" and not _is_result(role, block) and _is_result(before, earlier):
                raise Refused("A user's text cannot follow tool results.")
            if block.get("type") == "thinking":
                # Thinking may be dropped from the start, so the first block may have had any before it.
                chained, alone, _ = block["signature"].split(".")
                if (chained if last else alone) != _sign(units, last or None):
                    raise Refused(UNBOUND)
                last = block["signature"]
            units.append(json.dumps([role, block], sort_keys=True))
        cached = max((len(known) for known in self._cache if units[: len(known)] == known), default=0)
        cost = sum((READ if at < cached else WRITE) * estimate_tokens(unit) for at, unit in enumerate(units))
        extends = bool(self._cache) and units[: len(self._cache[-1])] == self._cache[-1]
        self.served.append(Served(request, extends, cost))
        self._cache.append(units)
        results, name = sum(_is_result(*each) for each in blocks), f"id{next(self._ids)}"
        call = self.calls[results] if results < len(self.calls) else None
        if path.endswith("messages"):
            return _message(name, call, f"{_sign(units, last)}.{_sign(units, None)}.{name}")
        return _response(name, call) if path.endswith("responses") else _completion(name, call)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    provider: Provider

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, kind = 200, "application/json"
        try:
            whole, events = self.provider.answer(self.path.partition("?")[0], request)
            body = json.dumps(whole)
            if request.get("stream"):
                names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
                body = "".join(
                    f"{name}data: {json.dumps(e)}\n\n" for name, e in zip(names, events, strict=True)
                )
                kind = "text/event-stream"
        except Refused as refusal:
            self.provider.refused.append(str(refusal))
            status, body = 400, json.dumps({"type": "error", "error": {"message": str(refusal)}})
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: Any) -> None:
        pass


def _blocks(request: Json) -> Iterator[tuple[str, Json]]:
    """What the model reads, in order. Cache markers are no part of it, and text is a block of text."""
    yield "tools", {"tools": request.get("tools")}
    system = {"role": "system", "content": request.get("system") or request.get("instructions") or []}
    for item in (system, *(request.get("messages") or request["input"])):
        content = item.get("content") or []
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            yield item["role"], {name: value for name, value in block.items() if name != "cache_control"}
        if rest := {name: value for name, value in item.items() if name not in ("role", "content") and value}:
            yield f"{item.get('role')} fields", rest


def _is_result(role: str, block: Json) -> bool:
    return role == "tool fields" or block.get("type") in ("tool_result", "function_call_output")


def _sign(units: Sequence[str], thinking: str | None) -> str:
    plain = [unit for unit in units if '"type": "thinking"' not in unit]
    return hashlib.sha256(json.dumps([plain, thinking]).encode()).hexdigest()[:16]


def _message(name: str, call: Call | None, signature: str) -> tuple[Json, list[Json]]:
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": signature}
    block = {"type": "text", "text": "Done."}
    start, delta = {**block, "text": ""}, {"type": "text_delta", "text": "Done."}
    if call:
        block = {"type": "tool_use", "id": f"toolu_{name}", "name": call[0], "input": call[1]}
        start, delta = (
            {**block, "input": {}},
            {"type": "input_json_delta", "partial_json": json.dumps(call[1])},
        )
    head = {"id": name, "type": "message", "role": "assistant", "model": "m"}
    usage, ending = (
        {"input_tokens": 9, "output_tokens": 3},
        {"stop_reason": "tool_use" if call else "end_turn"},
    )
    events = [
        ("message_start", {"message": {**head, "content": [], "usage": usage}}),
        ("content_block_start", {"index": 0, "content_block": {**thinking, "thinking": "", "signature": ""}}),
        ("content_block_delta", {"index": 0, "delta": {"type": "thinking_delta", "thinking": "Hm."}}),
        ("content_block_delta", {"index": 0, "delta": {"type": "signature_delta", "signature": signature}}),
        ("content_block_stop", {"index": 0}),
        ("content_block_start", {"index": 1, "content_block": start}),
        ("content_block_delta", {"index": 1, "delta": delta}),
        ("content_block_stop", {"index": 1}),
        ("message_delta", {"delta": ending, "usage": usage}),
        ("message_stop", {}),
    ]
    whole = {**head, **ending, "content": [thinking, block], "usage": usage}
    return whole, [{"type": kind, **event} for kind, event in events]


def _response(name: str, call: Call | None) -> tuple[Json, list[Json]]:
    part = {"type": "output_text", "text": "Done.", "annotations": []}
    item = {"type": "message", "role": "assistant", "content": [part]}
    if call:
        item = {"type": "function_call", "call_id": name, "name": call[0], "arguments": json.dumps(call[1])}
    whole = {"id": name, "object": "response", "created_at": 1, "model": "m", "status": "completed"}
    whole["output"] = [{"id": f"item_{name}", **item}]
    return whole, [{"type": "response.completed", "response": whole}]


def _completion(name: str, call: Call | None) -> tuple[Json, list[Json]]:
    message: Json = {"role": "assistant", "content": None if call else "Done."}
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        message["tool_calls"] = [{"index": 0, "id": f"call_{name}", "type": "function", "function": function}]
    head, choice = {"id": name, "created": 1, "model": "m"}, {"index": 0, "finish_reason": "stop"}
    chunk = {**head, "object": "chat.completion.chunk", "choices": [{**choice, "delta": message}]}
    return {**head, "object": "chat.completion", "choices": [{**choice, "message": message}]}, [chunk]
