"""Adds advice to the body of one HTTP request to a model, and records the reply, streamed or not.

The SDK wrapper and the proxy each send the request themselves, and leave the rest to `Exchange`.
"""

import json
import re
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from itertools import chain
from typing import Any, Self

from taskmem._core.errors import InputError
from taskmem._core.history.inject import in_system_prompt
from taskmem._core.history.parse import get
from taskmem._core.runtime.backlog import report
from taskmem._core.runtime.loops import MEMORY_HEADER, block_on
from taskmem._core.text.replies import STATUSES
from taskmem._extract.inline import InlineNotes, Unanswered, allows_notes, inline_instruction
from taskmem._memory import service_of
from taskmem.integrations._turns.apis import Api, Chat, Json, Messages, Reply
from taskmem.integrations._turns.caller import caller_of
from taskmem.integrations._turns.link import Link
from taskmem.integrations._turns.turn import UNREAD, Turn

_BLANK_LINE = re.compile(rb"\r?\n\r?\n|\r\r")
_DATA = re.compile(rb"(?:^|(?<=\r))data: ?([^\r\n]*)", re.MULTILINE)
_ERROR = re.compile(rb"^(?:error:|event: ?error\b)", re.MULTILINE)
_THOUGHT = re.compile(rb'(?:thinking|reasoning\w{0,9})": ?"[^"]|\.reasoning')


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
        """Yield whatever follows the last blank line, and then b"" to mark the end."""
        yield from filter(None, [bytes(self._buffer)])
        yield b""


class Exchange:
    """Adds advice to one HTTP request to a model, and records the model's reply.

    Send `request`, pass the reply through `read_body` or `read_stream`, and always call `turn.close()`.

    With `extract="inline"`, the model is asked to end its reply with notes about the user. If it writes only
    those, reading the reply raises `Unanswered`: pass that to `retry`. A stream raises it at the first event,
    which is empty, so read that event before forwarding anything.
    """

    def __init__(self, turn: Turn, api: Api, request: Json, items: Sequence[Any]) -> None:
        self.request = self._original = request
        self.turn, self._api, self._items, self._faulty = turn, api, items, False
        self.notes = InlineNotes() if turn.extraction == "inline" and allows_notes(request) else None
        self._held, self._flowing = [b""], False

    @classmethod
    async def begin(cls, link: Link, api: Api, headers: Mapping[str, str], request: Any) -> Self | None:
        """Look up advice for a request's body, and return an `Exchange` whose `request` has the advice in it.

        Return None if the request must be sent unchanged, as when memory is switched off or cannot read it.
        """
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

    async def retry(self, failure: Any) -> bool:
        """Rebuild `request` after a failed model call, and return whether it changed and should be resent.

        `failure` is the provider's error response, or `Unanswered` if the reply held only notes for memory.
        """
        before = self.request
        with self._faults():
            if isinstance(failure, Unanswered):
                report("The model wrote notes alone, so it was asked again. Use extract='background'.")
                self.notes = None
                await self._prepare()
            elif failure.status_code in STATUSES and self.turn.can_retry(failure.text):
                await self._prepare()
        return self.request != before

    def read_body(self, body: bytes) -> bytes:
        """Record a successful reply, and return its body without any notes written for memory."""
        if self.notes:
            with self._faults():
                self.notes.strip_body(value := json.loads(body))
                body = json.dumps(value).encode()
            self.notes.has_answer(body, at_end=True)
        with self._faults():
            self._finish(self._api.read_body(json.loads(body)))
        self.turn.close()
        return body

    def read_stream(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """Yield a streamed reply's events without notes written for memory. Record the reply at its end."""
        splitter = Splitter()
        events = chain(chain.from_iterable(map(splitter.feed, pieces)), splitter.end())
        for event in self._read_events(events):
            self.wait()
            yield event

    async def aread_stream(self, pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        """`read_stream`, for async code."""
        splitter = Splitter()
        async with aclosing(pieces):
            async for piece in pieces:
                for event in self._read_events(splitter.feed(piece)):
                    await self.turn.saved()
                    yield event
        for event in self._read_events(splitter.end()):
            await self.turn.saved()
            yield event

    def wait(self) -> None:
        """Block until the advice and steps that the run's next request will need are in the store."""
        if self.turn.saving:
            block_on(self.turn.saved)

    async def _prepare(self) -> None:
        instruction = inline_instruction(service_of(self.turn.link.memory).parts.zh) if self.notes else ""
        items = await self.turn.prompt(room_for=instruction)
        with self._faults():
            items = in_system_prompt(items, instruction) if instruction else items
            self.request = (
                self._original if items == self._items else self._api.with_items(self._original, items)
            )

    def _read_events(self, events: Iterator[bytes]) -> Iterator[bytes]:
        """Yield a model's streamed events, less any notes it wrote for memory, and record the whole reply."""
        for event in self._stripped(events, self.notes) if self.notes else events:
            # Servers may follow an error with [DONE], which does not make the reply whole.
            self._faulty = self._faulty or _ERROR.search(event) is not None
            with self._faults():
                if (data := _data_of(event)) == b"[DONE]" and isinstance(self._api, Chat):
                    self._finish(self._api.read_done())
                elif data.startswith(b"{"):
                    self._finish(self._api.read_event(json.loads(data)))
            yield event

    def _stripped(self, events: Iterator[bytes], notes: InlineNotes) -> Iterator[bytes]:
        """Yield a stream's events without the notes that the model wrote for memory.

        No event is yielded until the model begins to answer or to think.
        """
        for event in events:
            data, edited = _data_of(event), [event]
            with self._faults():
                if data == b"[DONE]" or not event:
                    edited = [*map(_written, notes.last_chunks()), event]
                elif data.startswith(b"{"):
                    values = notes.strip_event(json.loads(data))
                    edited = edited if values == [json.loads(data)] else [*map(_written, values)]
            self._held += edited
            if not self._flowing:  # A caller shows thinking as it comes, so that cannot wait for the answer.
                self._flowing = bool(_THOUGHT.search(event)) or notes.has_answer(event, at_end=not event)
            while self._flowing and self._held:
                yield self._held.pop(0)

    def _finish(self, reply: Reply | None) -> None:
        if reply and not self._faulty:
            notes = self.notes.written if self.notes else ""
            self.turn.finish(reply.items, reply.id, notes)
            if notes and self._flowing and not self.turn.finished:
                report("The model wrote notes in place of an answer. Use extract='background' with it.")

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - an upstream may answer anything
            if not self._faulty:
                report("Memory cannot read this exchange, so it is passed on and not stored.", error)
            self._faulty = True


def _data_of(event: bytes) -> bytes:
    return b"\n".join(_DATA.findall(event)).strip()


def _written(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
