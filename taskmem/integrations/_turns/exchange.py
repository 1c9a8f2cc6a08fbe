"""A turn over HTTP. The wrapper and the proxy each send the request, and leave the rest to `Exchange`."""

import json
import re
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from itertools import chain
from typing import Any, Self

from taskmem._core.errors import InputError
from taskmem._core.history.inject import in_system_prompt
from taskmem._core.history.values import get
from taskmem._core.runtime.backlog import report
from taskmem._core.runtime.loops import MEMORY_HEADER, block_on
from taskmem._core.text.overflow import STATUSES
from taskmem._extract.inline import InlineNotes, allows_notes, inline_instruction
from taskmem._memory import service_of
from taskmem.integrations._turns.apis import Api, Chat, Json, Messages, Reply
from taskmem.integrations._turns.caller import caller_of
from taskmem.integrations._turns.link import Link
from taskmem.integrations._turns.turn import UNREAD, Turn

_BLANK_LINE = re.compile(rb"\r?\n\r?\n|\r\r")
_DATA = re.compile(rb"(?:^|(?<=\r))data: ?([^\r\n]*)", re.MULTILINE)
_ERROR = re.compile(rb"^(?:error:|event: ?error\b)", re.MULTILINE)


class Splitter:
    """Cuts a stream of server-sent events into whole events, without changing a byte."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, piece: bytes) -> Iterator[bytes]:
        searched = max(len(self._buffer) - 3, 0)
        self._buffer += piece
        while found := _BLANK_LINE.search(self._buffer, searched):
            event, searched = bytes(self._buffer[: found.end()]), 0
            del self._buffer[: found.end()]
            yield event

    def end(self) -> Iterator[bytes]:
        """Yield whatever follows the last blank line, even if that is nothing."""
        yield bytes(self._buffer)


class Exchange:
    """Send `request`, pass the reply through `read_body` or `read_stream`, and close `turn` in any case."""

    def __init__(self, turn: Turn, api: Api, request: Json, items: Sequence[Any]) -> None:
        self.request = self._original = request
        self.turn, self._api, self._items, self._faulty = turn, api, items, False
        self._notes = InlineNotes() if turn.extraction == "inline" and allows_notes(request) else None

    @classmethod
    async def begin(cls, link: Link, api: Api, headers: Mapping[str, str], request: Any) -> Self | None:
        """Return an exchange whose `request` is ready to send, or None if the request must go as it is."""
        if headers.get(MEMORY_HEADER) == "off":
            return None
        try:
            if not isinstance(request, dict):
                raise InputError("its body is no JSON object, or is in an encoding that taskmem lacks")
            items = api.items(request)
        except InputError as error:
            report(UNREAD, error)
            return None
        # In the other APIs `metadata` is the caller's own, and a `user_id` there may mean anything.
        named = {"user": get(request.get("metadata"), "user_id")} if isinstance(api, Messages) else request
        turn = await Turn.begin(
            link, caller_of(headers, named), items, request.get("tools"), api.thread(request)
        )
        if turn is None:
            return None
        exchange = cls(turn, api, request, items)
        await exchange._prepare()
        return exchange

    async def retry(self, response: Any) -> bool:
        """Change `request` if that may cure this error response. Return whether it is worth sending again."""
        before = self.request
        with self._faults():
            if response.status_code in STATUSES and self.turn.can_retry(response.text):
                await self._prepare()
        return self.request != before

    def read_body(self, body: bytes) -> bytes:
        """Record a successful reply. Return its body as the caller should see it, without inline notes."""
        with self._faults():
            value = json.loads(body)
            if self._notes:
                self._notes.strip_body(value)
                body = json.dumps(value).encode()
            self._finish(self._api.read_body(value))
        self.turn.close()
        return body

    def read_stream(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the events as the caller should see them. The reply is recorded when the last is read."""
        splitter = Splitter()
        events = chain(chain.from_iterable(map(splitter.feed, pieces)), splitter.end())
        for event in map(self._read_event, events):
            self.wait()
            yield event

    async def aread_stream(self, pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        """`read_stream`, for async code."""
        splitter = Splitter()
        async with aclosing(pieces):
            async for piece in pieces:
                for event in map(self._read_event, splitter.feed(piece)):
                    await self.turn.saved()
                    yield event
        for event in map(self._read_event, splitter.end()):
            await self.turn.saved()
            yield event

    def wait(self) -> None:
        """`turn.saved`, for sync code."""
        if self.turn.saving:
            block_on(self.turn.saved)

    async def _prepare(self) -> None:
        instruction = inline_instruction(service_of(self.turn.link.memory).parts.zh) if self._notes else ""
        items = await self.turn.prompt(room_for=instruction)
        with self._faults():
            items = in_system_prompt(items, instruction) if instruction else items
            self.request = (
                self._original if items == self._items else self._api.with_items(self._original, items)
            )

    def _read_event(self, event: bytes) -> bytes:
        """Take in one event. Return the bytes to pass on, which differ only where notes are stripped."""
        # Servers may follow an error with [DONE], which does not make the reply whole.
        self._faulty = self._faulty or _ERROR.search(event) is not None
        data = b"\n".join(_DATA.findall(event)).strip()
        with self._faults():
            values = [json.loads(data)] if data.startswith(b"{") else []
            if self._notes and values:
                values = self._notes.strip_event(values[0])
                event = event if values == [json.loads(data)] else b"".join(map(_written, values))
            elif self._notes and (data == b"[DONE]" or not event):
                values = self._notes.last_chunks()
                event = b"".join(map(_written, values)) + event
            for value in values:
                self._finish(self._api.read_event(value))
            if data == b"[DONE]" and isinstance(self._api, Chat):
                self._finish(self._api.read_done())
        return event

    def _finish(self, reply: Reply | None) -> None:
        if reply and not self._faulty:
            notes = self._notes.written if self._notes else ""
            self.turn.finish(reply.items, reply.id, notes)
            if notes and not self.turn.finished:
                report("The model wrote notes in place of an answer. Use extract='background' with it.")

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - an upstream may answer anything
            if not self._faulty:
                report("Memory cannot read this exchange, so it is passed on and not stored.", error)
            self._faulty = True


def _written(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
