"""A turn over HTTP. The wrapper and the proxy each do the sending, and leave the rest to this."""

import json
import operator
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
from taskmem._extract.inline import NoteStripper, inline_instruction
from taskmem._memory import service_of
from taskmem.integrations._turns.apis import Api, Chat, Json, Messages, Reply
from taskmem.integrations._turns.caller import caller_of
from taskmem.integrations._turns.events import Splitter, data_of, is_error
from taskmem.integrations._turns.inline import InlineNotes, Unanswered, takes_notes
from taskmem.integrations._turns.link import Link
from taskmem.integrations._turns.turn import UNREAD, Turn


class Exchange:
    """Send `request`, pass the reply through `read_body` or `read_stream`, and `close` however it ends.

    Nothing is raised but `Unanswered`: by the body or, with `notes`, by a stream's first, empty event.
    """

    def __init__(self, turn: Turn, api: Api, request: Json, items: Sequence[Any]) -> None:
        self.request = self._original = request
        self.turn, self._api = turn, api
        self._sent = self._items = items
        self._shortened = self._unbound = self._faulty = False
        inline = turn.extraction == "inline" and takes_notes(request)
        self.notes = InlineNotes(lambda: NoteStripper(turn.messages, turn.advice.notes)) if inline else None

    @classmethod
    async def begin(cls, link: Link, api: Api, headers: Mapping[str, str], request: Any) -> Self | None:
        """An exchange whose `request` is ready to send. None if memory stays out of this one."""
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
        caller = caller_of(headers, named)
        turn = await Turn.begin(link, caller, items, request.get("tools"), api.thread(request))
        if turn is None:
            return None
        exchange = cls(turn, api, request, items)
        await exchange._prepare()
        return exchange

    async def retry(self, failure: Any) -> bool:
        """After an error response or `Unanswered`, whether `request` is now one that is worth another try.

        Each cure is tried once.
        """
        before, turn, tools = self.request, self.turn, self._original.get("tools")
        with self._faults():
            if isinstance(failure, Unanswered):
                report("The model wrote notes alone, so it was asked again. Use extract='background'.")
                self.notes = None
            elif failure.status_code not in STATUSES:
                return False
            elif not self._unbound and turn.unbinds(failure.text):
                self._unbound = True
            elif not self._shortened and turn.shortens(failure.text, self._sent, tools):
                self._shortened = True
            else:
                return False
            await self._prepare()
        return self.request != before

    def read_body(self, body: bytes) -> bytes:
        """The whole body of a successful reply, as the caller should see it."""
        body = self.notes.strip_body(body) if self.notes else body
        with self._faults():
            self._finish(self._api.read_body(json.loads(body)))
        self.close()
        return body

    def read_stream(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """The events as the caller should see them. Each is read only when it is asked for, so a caller
        that stops early has not finished the reply, however much of it has arrived."""
        splitter = Splitter()
        for event in self._read_events(
            chain(chain.from_iterable(map(splitter.feed, pieces)), splitter.end())
        ):
            self.wait()
            yield event

    async def aread_stream(self, pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        """`read_stream` for a stream that is awaited."""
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
        """`turn.saved`, for sync code."""
        if self.turn.saving:
            block_on(self.turn.saved)

    def close(self) -> None:
        self.turn.abandon()

    async def _prepare(self) -> None:
        instruction = inline_instruction(service_of(self.turn.link.memory).parts.zh) if self.notes else ""
        self._sent = await self.turn.prompt(self._original.get("tools"), room_for=instruction)
        if instruction:
            self._sent = in_system_prompt(self._sent, instruction)
        same = len(self._sent) == len(self._items) and all(map(operator.is_, self._sent, self._items))
        self.request = self._original
        with self._faults():
            self.request = self._original if same else self._api.with_items(self._original, self._sent)

    def _read_events(self, events: Iterator[bytes]) -> Iterator[bytes]:
        for event in chain.from_iterable(map(self.notes.strip_event, events)) if self.notes else events:
            # Servers may follow an error with [DONE], which does not make the reply whole.
            self._faulty = self._faulty or is_error(event)
            with self._faults():
                if (data := data_of(event)) == b"[DONE]" and isinstance(self._api, Chat):
                    self._finish(self._api.read_done())
                elif data.startswith(b"{"):
                    self._finish(self._api.read_event(json.loads(data)))
            yield event

    def _finish(self, reply: Reply | None) -> None:
        if reply and not self._faulty:
            self.turn.finish(reply.items, reply.id, self.notes.drafts if self.notes else ())

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - an upstream may answer anything
            if not self._faulty:
                report("Memory cannot read this exchange, so it is passed on and not stored.", error)
            self._faulty = True
