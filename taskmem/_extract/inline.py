"""Has the agent's model append notes about the user to its reply, and hides them from the caller."""

import re
from collections import defaultdict
from typing import Any

from taskmem._core.history.parse import get
from taskmem._extract.notes import KIND
from taskmem.prompts import _fill

OPEN = "<taskmem-notes>"
CLOSE = "</taskmem-notes>"

# Lines of notes, the word "none", JSON, or the start of the closing tag in a reply that was cut off.
_NOTES = re.compile(
    rf"(?:\s*+(?:(?:[-*•]|\d\.)? ?\W{{0,3}}(?:kind|类型|{KIND})\b.*"
    r"|[-*•\s]{0,3}(?:none|无)\W?$|[{\[`](?s:.*)|</\S*$))*+\s*+",
    re.IGNORECASE | re.MULTILINE,
)
_BULLETS = re.compile(r"(?:\s*+(?:[-*•]|\d\.).*)*+\s*+")
# With these options the reply has a fixed form, or its text also comes back where it cannot be stripped.
_CONSTRAINTS = (
    *("grammar", "json_schema", "structured_outputs", "guided_json", "guided_choice", "guided_regex"),
    *("guided_grammar", "logprobs", "top_logprobs", "audio", "background"),
)
_ANSWER_TYPES = (None, "message", "text", "output_text", "response.output_text.done")
_ANSWER_FIELDS = ("choices", "message", "output", "content", "text", "output_text")
_CALL = re.compile(rb'"(?:arguments|tool_use)"|_call"(?!:)|"tool_calls": ?\[\s*\{')


class Unanswered(Exception):
    """The model wrote only notes for memory and no answer. None of its reply has reached the caller."""


def inline_instruction(zh: bool) -> str:
    """Return the instruction that asks the agent's model to end its reply with notes about the user.

    It is the same for every request, so prompt caches hold. `zh` selects Chinese.
    """
    return _fill("extract_inline", zh, open=OPEN, close=CLOSE)


def allows_notes(request: dict[str, Any]) -> bool:
    """Return whether the model may append notes for memory: not if the request forces a format or tool."""
    forms = [request.get("response_format"), request.get("output_format")]
    forms += [get(request.get(name), "format") for name in ("text", "output_config")]
    choice = request.get("tool_choice")
    forced = (get(choice, "type") or choice) not in (None, "auto", "none")
    structured = any(form and get(form, "type") != "text" for form in forms)
    return not (structured or forced or any(request.get(name) for name in _CONSTRAINTS))


class NoteStripper:
    """Removes the `<taskmem-notes>` section from a reply's text as it streams in, and keeps it in `written`.

    The result is the same however the text is split into chunks.
    """

    def __init__(self) -> None:
        self.written = self._held = ""
        self.answered = self.noted = False

    def feed(self, chunk: str) -> str:
        """Take the next chunk of a reply, and return the text that can be shown to the caller now.

        Text from `<taskmem-notes>` on, or from what may be the start of that tag, is held back for `finish`.
        """
        held = self._held + chunk
        opens = held.find(OPEN)
        words = held[: opens if opens >= 0 else len(held) - _partial_tag(held)].rstrip()
        self._held, self.answered = held[len(words) :], self.answered or bool(words)
        return words

    def finish(self) -> str:
        """End the reply: move the `<taskmem-notes>` section into `written`, and return any other unsent text.

        Text inside those tags is returned too if it is really part of the answer.
        """
        held, self._held = self._held, ""
        if (partial := _partial_tag(held)) >= len("<taskmem"):
            held = held[:-partial].rstrip()
        visible, *blocks = held.split(OPEN)
        for block in blocks:
            body, closed, after = block.partition(CLOSE)
            rest = _NOTES.sub("", body, count=1)
            # Bullets that name no kind are notes after an answer. Without one, they are the answer.
            if answered := self.answered or bool(visible.strip()):
                rest = _BULLETS.sub("", rest, count=1)
            if answered and rest and rest == body.lstrip() and not visible.endswith("\n"):
                visible += OPEN + block  # The answer only mentions the tag.
            else:
                # Without the closing tag, the last note may be cut off. A line counts only with its newline.
                self.written += body.removesuffix(rest) + ("\n" if closed else "")
                visible = (visible + rest).rstrip() + (after if after.strip() else "")
        self.answered, self.noted = self.answered or bool(visible.strip()), self.noted or bool(blocks)
        return visible


class InlineNotes:
    """Removes the notes that the model wrote for memory from a Chat Completions, Responses or Messages reply.

    Each choice or text part is handled separately.
    """

    def __init__(self) -> None:
        self._strippers = defaultdict[Any, NoteStripper](NoteStripper)
        self._last_chunk: dict[str, Any] = {}

    @property
    def written(self) -> str:
        return next((stripper.written for stripper in self._strippers.values() if stripper.written), "")

    def has_answer(self, latest: bytes, *, at_end: bool) -> bool:
        """Return whether a model's reply can go to the caller: it has text or a tool call, or it has ended.

        `latest` is the newest event or the whole body. Raise `Unanswered` if it held only notes for memory.
        """
        if _CALL.search(latest) or any(stripper.answered for stripper in self._strippers.values()):
            return True
        if at_end and any(stripper.noted for stripper in self._strippers.values()):
            raise Unanswered
        return at_end

    def strip_body(self, value: Any) -> None:
        """Remove `<taskmem-notes>` sections from a reply's answer text, in place.

        Other fields are left alone.
        """
        for holder in value if isinstance(value, list) else [value]:
            is_answer = isinstance(holder, dict) and holder.get("type") in _ANSWER_TYPES
            for name in _ANSWER_FIELDS if is_answer else ():
                if isinstance(text := holder.get(name), str):
                    stripper = self._strippers[object()]
                    holder[name] = stripper.feed(text) + stripper.finish()
                else:
                    self.strip_body(text)

    def strip_event(self, event: dict[str, Any]) -> list[dict[str, Any]]:
        """Remove `<taskmem-notes>` text from one streamed event, and return the events to send instead.

        Answer text that was held back in case it began that tag is sent in an extra event when the text ends.
        """
        self.strip_body([event, *map(event.get, ("response", "item", "part"))])
        for choice in event.get("choices") or ():
            self._last_chunk, delta = event, choice.get("delta") or {}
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
            return [{**at, "type": "response.output_text.delta", "delta": rest}, event]
        elif get(event.get("delta"), "type") == "text_delta":
            event["delta"]["text"] = stripper.feed(event["delta"]["text"])
        elif kind == "content_block_stop" and (rest := stripper.finish()):
            delta = {"type": "text_delta", "text": rest}
            return [{**event, "type": "content_block_delta", "delta": delta}, event]
        return [event]

    def last_chunks(self) -> list[dict[str, Any]]:
        """Return Chat Completions chunks with any answer text held back in case it began `<taskmem-notes>`.

        These are needed when a stream ends without a `finish_reason`.
        """
        return [
            {**self._last_chunk, "choices": [{"index": index, "delta": {"content": rest}}]}
            for index, stripper in self._strippers.items()
            if isinstance(index, int) and (rest := stripper.finish())
        ]


def _partial_tag(text: str) -> int:
    """Return how many characters at the end of the text may be the start of the opening tag."""
    start = text.rfind("<", -len(OPEN))
    return len(text) - start if start >= 0 and OPEN.startswith(text[start:]) else 0
