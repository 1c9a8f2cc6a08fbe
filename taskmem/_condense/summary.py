"""Has an LLM merge messages into the summary, in pieces that fit its window."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import anyio
from anyio import to_thread

from taskmem._condense.groups import MESSAGE_TOKENS, SUMMARY_CLOSE, SUMMARY_OPEN, Group, Scales
from taskmem._condense.shorten import largest
from taskmem._core.errors import ModelError
from taskmem._core.history.history import name_results
from taskmem._core.model.messages import AssistantMessage, StateMessage, SystemMessage, UserMessage, render
from taskmem._core.model.protocols import ChatClient
from taskmem._core.runtime.log import warn
from taskmem._core.runtime.loops import own_work
from taskmem._core.text.frame import defuse, phrase, split_block
from taskmem._core.text.redact import safe
from taskmem._core.text.replies import share_that_fits, without_reasoning
from taskmem._core.text.strings import clip
from taskmem.prompts import _fill

SMALLEST_WINDOW = 500
"""Less would not hold the summariser's instruction, a summary and a message."""
MOST_CHARS_A_TOKEN = 12

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")
_OUR_TAGS = re.compile(r"<[\s/]{0,8}(?:summary|log|earlier)\b[^<>]{0,40}>?", re.IGNORECASE)


@dataclass(frozen=True)
class Summariser:
    chat: ChatClient
    scales: Scales
    words: int
    timeout: float
    zh: bool

    def framed(self, summary: str, lost: int) -> str:
        """Return the summary wrapped in its tags and introduction, as the text of a message for the model.

        If `lost` messages were dropped without being summarised, a line says how many.
        """
        mark = phrase("summary_lost", self.zh, count=lost) if lost else ""
        lines = [SUMMARY_OPEN, phrase("summary_frame", self.zh), summary, mark, SUMMARY_CLOSE]
        return "\n".join(filter(None, lines))

    def tokens(self, summary: str, lost: int) -> int:
        return self.scales.count(self.framed(summary, lost)) + MESSAGE_TOKENS

    def trimmed(self, summary: str, lost: int, room: int) -> str:
        """Cut a summary to the word limit, and further until its message takes at most `room` tokens."""
        return _trim(summary, largest(0, self.words, lambda n: self.tokens(_trim(summary, n), lost) <= room))

    async def merge(
        self, summary: str, task: str, groups: Sequence[Group], window: int, room: int
    ) -> tuple[str, int, int]:
        """Have the LLM add these groups of messages to `summary`, in requests of at most `window` tokens.

        Return the new summary (at most `room` tokens), the number of LLM calls, and how many groups it
        covers. If the LLM finds a request too long, the size is halved. Another failure leaves the rest
        uncovered.
        """
        waiting, calls = deque(await to_thread.run_sync(self._lines, groups, window)), 0
        while waiting:
            room = min(room, window // 4)
            request, taken = self._request(summary, task, waiting, window, room)
            calls += 1
            try:
                summary = self.trimmed(await self._ask(request), 0, room)
            except Exception as error:  # noqa: BLE001 - the agent goes on with a truncated history
                if window <= SMALLEST_WINDOW or share_that_fits(str(error)) is None:
                    warn("The summariser failed, so older messages were dropped with a mark instead.", error)
                    return summary, calls, waiting[0][0]
                window = max(min(window, self.scales.items(request) + room) // 2, SMALLEST_WINDOW)
            else:
                for _ in range(taken):
                    waiting.popleft()
        return summary, calls, len(groups)

    async def _ask(self, request: list[StateMessage]) -> str:
        with anyio.fail_after(self.timeout), own_work():
            response = await self.chat.create(request)
        reply = safe(without_reasoning(response.content)[:50_000])
        lines = dict.fromkeys(filter(None, map(_one_line, reply.splitlines())))  # Small models repeat lines.
        if not lines:
            raise ModelError("its answer was empty")
        return "\n".join(lines)

    def _request(
        self, summary: str, task: str, waiting: deque[tuple[int, str]], window: int, room: int
    ) -> tuple[list[StateMessage], int]:
        """Return the next prompt for the summarising LLM, and how many of the `waiting` messages fit in it.

        If even the first is too long, it is clipped.
        """
        zh, words = self.zh, min(self.words, max(room // 2, 20))
        request: list[StateMessage] = [SystemMessage(_fill("condense", zh, words=words))]
        log, answer = _fill("condense_example", zh).split("\n=>\n")
        example = [UserMessage(_fill("condense_case", zh, log=log)), AssistantMessage(answer)]
        if 8 * self.scales.items(example) <= window:  # Small models need an example.
            request += example
        task = task and phrase("summary_task", zh, text=self._clipped(_one_line(task), window // 10)) + "\n\n"
        head = task + (summary and _fill("condense_earlier", zh, summary=summary) + "\n\n")
        empty = [*request, UserMessage(head + _fill("condense_case", zh, log=""))]
        left = max(window - room - self.scales.items(empty), window // 10)
        lines: list[str] = []
        for _, line in waiting:
            if (tokens := self.scales.count(line) + 1) > left:
                lines = lines or [self._clipped(line, left)]
                break
            lines.append(line)
            left -= tokens
        return [*request, UserMessage(head + _fill("condense_case", zh, log="\n".join(lines)))], len(lines)

    def _lines(self, groups: Sequence[Group], window: int) -> list[tuple[int, str]]:
        """Return each message as (the index of its group, one line of text) for the summarising LLM.

        Keeping a message on one line stops its text from posing as several messages.
        """
        lines = []
        for number, group in enumerate(groups):
            for message in name_results(group.messages):
                result = "error" if getattr(message, "is_error", None) else "result"
                tool = _one_line(safe(getattr(message, "name", "")))[:80] or "tool"
                label = phrase(f"summary_{message.role.replace('tool', result)}", self.zh, name=tool)
                if text := _one_line(clip(safe(spoken(message)), MOST_CHARS_A_TOKEN * window)):
                    lines.append((number, f"{label} {text}"))
        return lines

    def _clipped(self, text: str, tokens: int) -> str:
        longest = min(len(text), MOST_CHARS_A_TOKEN * tokens)
        return clip(text, largest(0, longest, lambda chars: self.scales.count(clip(text, chars)) < tokens))


def spoken(message: StateMessage) -> str:
    """Return a message as text, without taskmem's advice or the model's reasoning."""
    if message.role == "assistant":
        return render(replace(message, content=without_reasoning(message.content)))
    return split_block(message.content)[0]


def _one_line(text: str) -> str:
    return _OUR_TAGS.sub("", defuse(text)).strip()


def _trim(text: str, words: int) -> str:
    """Cut a summary to `words` words, long lines first, to spare its last line: what is left to do."""
    lines = [(line, [word.end() for word in _WORD.finditer(line)]) for line in text.splitlines()]
    if sum(len(ends) for _, ends in lines) <= words:
        return text
    if len(lines) > (most := max(words // 8, 1)):
        lines = lines[: most - most // 3] + lines[len(lines) - most // 3 :]
    each = largest(0, words, lambda cap: sum(min(len(ends), cap) for _, ends in lines) <= words)
    return "\n".join(
        line if len(ends) <= each else line[: ends[each - 1]] + "…" for line, ends in lines if each
    )
