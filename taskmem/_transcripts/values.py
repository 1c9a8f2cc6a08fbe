"""Streams the JSON values of a text and carries on after a broken one.

The text may be JSON Lines, one document, several in a row, or an array, whose items come one at a time.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from taskmem._core.errors import InputError
from taskmem._transcripts.files import UNDECODED
from taskmem._transcripts.found import Skipped

MAX_RECORD_CHARS = 64_000_000
MAX_RECORD_VALUES = 4_000_000
NOT_UTF8 = "it is not valid UTF-8. Save the file as UTF-8, or give --encoding."
COLLECTIONS = (
    *("episodes", "simulations", "trajectories", "samples", "data"),
    *("rows", "results", "items", "traces", "runs"),
)
"""The keys under which a file gathers its runs."""

_FIRST_WINDOW = 1 << 13
# Besides white space: commas, the byte order marks of joined files, and the padding that a crash leaves.
_BETWEEN = re.compile("[\\s,\ufeff\0\x1a]*")
_INDENT = re.compile("[ \t]*")
_KEY = re.compile(r'"([^"\\]*+)"\s*:')
_STREAMED = (*COLLECTIONS, "resourceSpans", "batches")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True, slots=True)
class Edge:
    """The start or the end of a top-level array. `spoilt` marks the end of one that was a bad line."""

    spoilt: bool = False


_TOO_LARGE = object()


def values(pieces: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each value, `Edge` or `Skipped` with its line."""
    text = _Text(pieces)
    while start := text.skip_space():
        if start == "[":
            yield from _items(text)
        elif (found := _value(text, gathering=start == "{"))[1] is _TOO_LARGE:
            yield from _gathered(text)
        else:
            yield found
    if text.fault:
        yield text.line, Skipped(text.fault)


def _items(text: "_Text") -> Iterator[tuple[int, Any]]:
    opened = last = text.line
    yield opened, Edge()
    text.advance(1)
    text.skip_space()
    inline = text.line == opened
    while (start := text.skip_space()) != "]":
        if not start or (inline and start == "[" and text.column == 0):
            yield last, Skipped("the array is cut off: it has no closing ].")
            yield last, Edge(spoilt=inline and last == opened)
            return
        line, value = _value(text)
        yield line, value
        if isinstance(value, Skipped) and (line == opened or not text.skip_space()):
            yield line, Edge(spoilt=line == opened)
            return
        last = text.line
    text.advance(1)
    yield text.line, Edge()


def _gathered(text: "_Text") -> Iterator[tuple[int, Any]]:
    """The items of the collections in an object that is too large to read at once."""
    line, column, laid_out, streamed = text.line, text.column, text.peek(2) == "{\n", False
    text.advance(1)
    while text.skip_space() == '"' and (key := _KEY.match(text.peek(1024))):
        text.advance(key.end())
        if text.skip_space() == "[" and key[1] in _STREAMED:
            for number, item in _items(text):
                yield number, item
                if item == Edge(spoilt=True):
                    return
            streamed = True
        elif (member := _value(text, gathering=True))[1] is _TOO_LARGE:
            break
        elif isinstance(member[1], Skipped):
            yield member
            return
    if text.peek(1) == "}" and streamed:
        text.advance(1)
    else:
        yield line, Skipped(_past_limits())
        text.column = column
        _pass_value(text, laid_out=laid_out)


def _past_limits() -> str:
    return (
        f"it is past the limit of {MAX_RECORD_CHARS:,} characters or {MAX_RECORD_VALUES:,} values. Split it."
    )


def _value(text: "_Text", *, gathering: bool = False) -> tuple[int, Any]:
    """The next value. It is tried in a growing window, so that the work stays linear in its size.

    With `gathering` it may be of any type, and one that is too large is left unread.
    """
    line, size = text.line, _FIRST_WINDOW
    while True:
        window = text.peek(size)
        last = size >= MAX_RECORD_CHARS
        # A value takes far more memory than its text, so they are counted before any is made.
        while len(window) > MAX_RECORD_VALUES and sum(map(window.count, ",[{")) > MAX_RECORD_VALUES:
            window, last = window[: (size := len(window) * 7 // 8)], True
        try:
            value, end = _DECODER.raw_decode(window)
        except json.JSONDecodeError as error:
            ran_out = error.pos > len(window) - 16 or error.msg.startswith("Unterminated")
            if not ran_out or len(window) < size:
                return _syntax_fault(text, window, error)
        except RecursionError:
            return _passed(text, "it is nested too deeply to read. Flatten it.")
        except ValueError:
            return _passed(text, "it holds a number with too many digits. Write it as text.")
        else:
            if window.find(UNDECODED, 0, end) >= 0:
                line += window.count("\n", 0, window.find(UNDECODED))
                value = Skipped(NOT_UTF8)
            elif not isinstance(value, dict | list) and not gathering:
                return _passed(text, "this is not a JSON object or array.")
            text.advance(end)
            return line, value
        if last:
            return (line, _TOO_LARGE) if gathering else _passed(text, _past_limits())
        size = min(size * 4, MAX_RECORD_CHARS)


def _syntax_fault(text: "_Text", window: str, error: json.JSONDecodeError) -> tuple[int, Skipped]:
    first, column = text.line, text.column
    at = first + error.lineno - 1
    _pass_value(text, laid_out=error.lineno > 1)
    if error.msg.startswith("Unterminated"):
        return at, Skipped("the JSON is cut off.")
    if error.pos == len(window) or (at >= text.line and error.lineno > 1 and text.column == 0):
        return max(first, text.line - (text.column == 0)), Skipped("the JSON is cut off.")
    if window[error.pos] == "\n":
        return at, Skipped("the JSON is cut off, or has a line break inside a string.")
    place = error.colno + (column if error.lineno == 1 else 0)
    return at, Skipped(f"this is not valid JSON: {error.msg.removesuffix(' at')} at column {place}.")


def _passed(text: "_Text", reason: str) -> tuple[int, Skipped]:
    line = text.line
    _pass_value(text, laid_out=text.peek(2) in ("{\n", "[\n"))
    return line, Skipped(reason)


def _pass_value(text: "_Text", *, laid_out: bool) -> None:
    """Go past a broken value: its line and, if it is laid out on several, those that belong to it."""
    depth = text.column
    text.skip_line()
    while laid_out and (ahead := text.peek(1024)):
        indent = _span(_INDENT, ahead)
        start = ahead[indent : indent + 1]
        inside = indent > depth or start in '"\n' or (indent == depth and start in "}]")
        if not inside:
            return
        text.skip_line()


def _span(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0


class _Text:
    """A position in text that arrives in pieces. `fault` says why the text ended early, if it did."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._held, self._at = pieces, "", 0
        self.line, self.column = 1, 0
        self.fault: str | None = None

    def peek(self, size: int) -> str:
        if (missing := self._at + size - len(self._held)) > 0:
            more: list[str] = []
            try:
                while missing > 0 and (piece := next(self._pieces, None)) is not None:
                    more.append(piece)
                    missing -= len(piece)
            except InputError as error:
                self.fault = str(error)
            if more:
                self._held, self._at = "".join([self._held[self._at :], *more]), 0
        return self._held[self._at : self._at + size]

    def advance(self, count: int) -> None:
        end = self._at + count
        breaks = self._held.count("\n", self._at, end)
        self.column = end - self._held.rfind("\n", self._at, end) - 1 if breaks else self.column + count
        self.line += breaks
        self._at = end

    def skip_space(self) -> str:
        """Move to the next character that matters and return it; empty at the end."""
        while ahead := self.peek(256):
            self.advance(gap := _span(_BETWEEN, ahead))
            if gap < len(ahead):
                return ahead[gap]
        return ""

    def skip_line(self) -> None:
        while ahead := self.peek(4096):
            end = ahead.find("\n") + 1
            self.advance(end or len(ahead))
            if end:
                return
