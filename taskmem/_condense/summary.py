"""Has an LLM fold turns into the summary, in pieces that fit it."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import anyio
from anyio import to_thread

from taskmem._condense.shorten import largest
from taskmem._condense.turns import MESSAGE_TOKENS, SUMMARY_CLOSE, SUMMARY_OPEN
from taskmem._core.errors import ModelError
from taskmem._core.history.history import name_results
from taskmem._core.model.messages import (
    AssistantMessage,
    StateMessage,
    SystemMessage,
    ToolMessage,
    UserMessage,
    render,
)
from taskmem._core.model.protocols import ChatClient, TokenCounter
from taskmem._core.runtime.log import warn
from taskmem._core.runtime.loops import own_work
from taskmem._core.text.defuse import defuse
from taskmem._core.text.frame import split_block
from taskmem._core.text.overflow import share_that_fits
from taskmem._core.text.phrases import phrase
from taskmem._core.text.reasoning import without_reasoning
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import clip
from taskmem.prompts import _fill

_HAN = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_HAN}]|[^\s{_HAN}]+")
_OUR_TAGS = re.compile(r"<[\s/]{0,8}(?:summary|log|earlier)\b[^<>]{0,40}>?", re.IGNORECASE)
_MOST_CHARS_A_TOKEN = 12
_REPLY_CHARS = 50_000

SMALLEST_WINDOW = 500
"""Less would not hold the summariser's instruction, a summary and a message."""


@dataclass(frozen=True)
class Written:
    """A summary, the LLM calls that it took, and how many of the turns it covers."""

    text: str
    calls: int
    covered: int


@dataclass(frozen=True)
class Summariser:
    chat: ChatClient
    count: TokenCounter
    words: int
    timeout: float
    zh: bool

    def framed(self, text: str, lost: int = 0) -> str:
        """The content of the summary's message. `lost` messages went without being summarised."""
        mark = phrase("summary_lost", self.zh, count=lost) if lost else ""
        return "\n".join(
            filter(None, [SUMMARY_OPEN, phrase("summary_frame", self.zh), text, mark, SUMMARY_CLOSE])
        )

    def within(self, text: str, lost: int, room: int) -> str:
        """The text cut to the word limit, and further until its message takes at most `room` tokens."""

        def fits(words: int) -> bool:
            return self.count(self.framed(_trim(text, words), lost)) + MESSAGE_TOKENS <= room

        return _trim(text, self.words if fits(self.words) else largest(0, self.words, fits))

    async def fold(
        self, summary: str, task: str, turns: Sequence[Sequence[StateMessage]], *, window: int, room: int
    ) -> Written:
        """Fold turns into a summary of `room` tokens. A failure leaves the later turns uncovered.

        If the summariser finds a piece too long, the rest goes in pieces of half that size.
        """
        waiting = deque(await to_thread.run_sync(self._lines, turns, window))
        calls = 0
        while waiting:
            room = min(room, window // 4)
            opening = self._opening(max(min(self.words, room // 2), min(self.words, 20)), window)
            heading = self._clipped(_one_line(task), window // 10)
            request, taken = self._request(opening, heading, summary, waiting, window - room)
            calls += 1
            try:
                summary = self.within(await self._ask(request), 0, room)
            except Exception as error:  # noqa: BLE001 - the agent goes on with a truncated history
                if window <= SMALLEST_WINDOW or share_that_fits(str(error)) is None:
                    warn("The summariser failed, so older messages were dropped with a mark instead.", error)
                    return Written(summary, calls, waiting[0][0])
                window = max(min(window, self._tokens(request) + room) // 2, SMALLEST_WINDOW)
                continue
            for _ in range(taken):
                waiting.popleft()
        return Written(summary, calls, len(turns))

    async def _ask(self, request: list[StateMessage]) -> str:
        with anyio.fail_after(self.timeout), own_work():
            response = await self.chat.create(request)
        reply = safe(without_reasoning(response.content)[:_REPLY_CHARS])
        # Small models loop, and a repeated line says nothing new.
        lines = dict.fromkeys(_one_line(line) for line in reply.splitlines())
        if not (text := "\n".join(filter(None, lines))):
            raise ModelError("its answer was empty")
        return text

    def _opening(self, words: int, window: int) -> list[StateMessage]:
        """The instruction and, where there is room, a worked example: small models need one."""
        instruction = SystemMessage(_fill("condense", self.zh, words=words))
        log, answer = _fill("condense_example", self.zh).split("\n=>\n")
        example = [UserMessage(_fill("condense_case", self.zh, log=log)), AssistantMessage(answer)]
        return [instruction, *example] if 8 * self._tokens(example) <= window else [instruction]

    def _tokens(self, messages: Sequence[StateMessage]) -> int:
        return sum(self.count(message.content) + MESSAGE_TOKENS for message in messages)

    def _request(
        self,
        opening: Sequence[StateMessage],
        task: str,
        summary: str,
        waiting: deque[tuple[int, str, int]],
        size: int,
    ) -> tuple[list[StateMessage], int]:
        """The next piece, and how many waiting lines it has: those that fit, or else the first clipped."""

        def case(log: str) -> str:
            earlier = _fill("condense_earlier", self.zh, summary=summary) + "\n\n" if summary else ""
            heading = phrase("summary_task", self.zh, text=task) + "\n\n" if task else ""
            return heading + earlier + _fill("condense_case", self.zh, log=log)

        taken = self._tokens([*opening, UserMessage(case(""))])
        left = max(size - taken, size // 8)
        _, first, tokens = waiting[0]
        lines = [first if tokens <= left else self._clipped(first, left)]
        for _, line, more in islice(waiting, 1, None):
            if (tokens := tokens + more) > left:
                break
            lines.append(line)
        return [*opening, UserMessage(case("\n".join(lines)))], len(lines)

    def _lines(self, turns: Sequence[Sequence[StateMessage]], window: int) -> list[tuple[int, str, int]]:
        """Each message as one line, so that it cannot pose as another, with its turn and its tokens."""
        lines = []
        for number, turn in enumerate(turns):
            for message in name_results(turn):
                if text := _one_line(clip(safe(spoken(message)), _MOST_CHARS_A_TOKEN * window)):
                    line = f"{self._label(message)} {text}"
                    lines.append((number, line, self.count(line) + 1))
        return lines

    def _label(self, message: StateMessage) -> str:
        if isinstance(message, ToolMessage):
            kind = "summary_error" if message.is_error else "summary_result"
            return phrase(kind, self.zh, name=_one_line(safe(message.name))[:80] or "tool")
        return phrase(f"summary_{message.role}", self.zh)

    def _clipped(self, text: str, tokens: int) -> str:
        longest = min(len(text), _MOST_CHARS_A_TOKEN * tokens)
        return clip(text, largest(0, longest, lambda chars: self.count(clip(text, chars)) < tokens))


def spoken(message: StateMessage) -> str:
    """A message as text, without our block or the model's reasoning."""
    if message.role == "assistant":
        return render(replace(message, content=without_reasoning(message.content)))
    return split_block(message.content)[0]


def _one_line(text: str) -> str:
    return _OUR_TAGS.sub("", defuse(text)).strip()


def _trim(text: str, words: int) -> str:
    """At most `words` words. Long lines give way first, so the last line, on what remains, survives."""
    lines = [(line, [word.end() for word in _WORD.finditer(line)]) for line in text.splitlines()]
    if sum(len(ends) for _, ends in lines) <= words:
        return text
    if len(lines) > (most := max(words // 8, 1)):
        lines = lines[: most - most // 3] + lines[len(lines) - most // 3 :]
    each = largest(0, words, lambda cap: sum(min(len(ends), cap) for _, ends in lines) <= words)
    return "\n".join(
        line if len(ends) <= each else line[: ends[each - 1]] + "…" for line, ends in lines if each
    )
