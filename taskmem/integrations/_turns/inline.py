"""Takes a model's inline notes out of a reply or a stream, wherever the APIs put its text."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from taskmem._core.history.parse import get
from taskmem._extract.drafts import Draft
from taskmem._extract.inline import NoteStripper
from taskmem.integrations._turns.apis import Json
from taskmem.integrations._turns.events import data_of, write_event

# With these, the reply has a fixed form, or its text also comes back in a way that cannot be stripped.
_CONSTRAINTS = (
    *("grammar", "json_schema", "structured_outputs", "guided_json", "guided_choice", "guided_regex"),
    *("guided_grammar", "logprobs", "top_logprobs", "audio", "background"),
)
_ANSWER_TYPES = (None, "message", "text", "output_text", "response.output_text.done")
_ANSWER_FIELDS = ("choices", "message", "output", "content", "text", "output_text")
_CALL = re.compile(rb'"(?:arguments|tool_use)"|_call"(?!:)|"tool_calls": ?\[\s*\{')
_THOUGHT = re.compile(rb'(?:thinking|reasoning\w{0,9})": ?"[^"]|\.reasoning')


class Unanswered(Exception):
    """The model wrote notes in place of an answer. Nothing of its reply has been passed on."""


def takes_notes(request: Json) -> bool:
    """Whether a request leaves the model free to end its reply with notes."""
    forms = [request.get("response_format"), request.get("output_format")]
    forms += [get(request.get(name), "format") for name in ("text", "output_config")]
    choice = request.get("tool_choice")
    forced = (get(choice, "type") or choice) not in (None, "auto", "none")
    structured = any(form and get(form, "type") != "text" for form in forms)
    return not (structured or forced or any(request.get(name) for name in _CONSTRAINTS))


class InlineNotes:
    """Edits one reply. Each choice or text part has a stripper of its own."""

    def __init__(self, new_stripper: Callable[[], NoteStripper]) -> None:
        self._strippers = defaultdict[Any, NoteStripper](new_stripper)
        self._chunk: Json = {}
        self._held, self._flowing = [b""], False

    @property
    def drafts(self) -> list[Draft]:
        return next(filter(None, (stripper.drafts for stripper in self._strippers.values())), [])

    def strip_body(self, body: bytes) -> bytes:
        with suppress(Exception):  # What is no reply is for the exchange to report.
            self._strip_whole(value := json.loads(body))
            body = json.dumps(value).encode()
        self._has_answer(body, at_end=True)
        return body

    def strip_event(self, event: bytes) -> Iterator[bytes]:
        """The events to pass on: none until the answer begins, then b"" first. b"" also ends the stream."""
        data = data_of(event)
        if not event or data == b"[DONE]":
            self._held += map(write_event, self._unfinished())
        with suppress(Exception):
            self._held += map(write_event, self._strip_deltas(value := json.loads(data)))
            self._strip_whole([value, *map(value.get, ("response", "item", "part"))])
            event = event if value == json.loads(data) else write_event(value)
        self._held.append(event)
        if not self._flowing:  # A caller shows thinking as it comes, so that cannot wait for the answer.
            self._flowing = bool(_THOUGHT.search(event)) or self._has_answer(event, at_end=not event)
        while self._flowing and self._held:
            yield self._held.pop(0)

    def _has_answer(self, latest: bytes, *, at_end: bool) -> bool:
        """Whether words or a call have come. A reply that ends with neither passes, unless it had notes."""
        if _CALL.search(latest) or any(stripper.answered for stripper in self._strippers.values()):
            return True
        if at_end and any(stripper.noted for stripper in self._strippers.values()):
            raise Unanswered
        return at_end

    def _strip_whole(self, value: Any) -> None:
        """Edit the answer's whole texts, and leave calls, results and reasoning alone."""
        for holder in value if isinstance(value, list) else [value]:
            is_answer = isinstance(holder, dict) and holder.get("type") in _ANSWER_TYPES
            for name in _ANSWER_FIELDS if is_answer else ():
                if isinstance(text := holder.get(name), str):
                    stripper = self._strippers[object()]
                    holder[name] = stripper.feed(text) + stripper.finish()
                else:
                    self._strip_whole(text)

    def _strip_deltas(self, event: Json) -> Iterator[Json]:
        """Edit an event's pieces of text. If it ends a text, give an event with what was held back."""
        for choice in event.get("choices") or ():
            self._chunk, delta = event, choice.get("delta") or {}
            stripper = self._strippers[choice.get("index") or 0]
            if isinstance(delta.get("content"), str):
                delta["content"] = stripper.feed(delta["content"])
            if choice.get("finish_reason") and (rest := stripper.finish()):
                choice["delta"] = {**delta, "content": (delta.get("content") or "") + rest}
        kind = event.get("type")
        stripper = self._strippers[event.get("item_id"), event.get("content_index"), event.get("index")]
        if kind == "response.output_text.delta":
            event["delta"] = stripper.feed(event["delta"])
        elif kind == "response.output_text.done" and (rest := stripper.finish()):
            at = {name: value for name, value in event.items() if name != "text"}
            yield {**at, "type": "response.output_text.delta", "delta": rest}
        elif get(event.get("delta"), "type") == "text_delta":
            event["delta"]["text"] = stripper.feed(event["delta"]["text"])
        elif kind == "content_block_stop" and (rest := stripper.finish()):
            yield {**event, "type": "content_block_delta", "delta": {"type": "text_delta", "text": rest}}

    def _unfinished(self) -> Iterator[Json]:
        """Chunks with what is held back, for a chat stream that gave no reason for ending."""
        for index, stripper in self._strippers.items():
            if isinstance(index, int) and (rest := stripper.finish()):
                choice = {"index": index, "delta": {"content": rest}, "finish_reason": None}
                yield {**self._chunk, "choices": [choice]}
