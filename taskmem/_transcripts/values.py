"""Splits a stream of text into JSON values or the rows of a table, and carries on after a broken one."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import MAX_MESSAGE_CHARS
from taskmem._transcripts.fields import heading
from taskmem._transcripts.files import UNDECODED
from taskmem._transcripts.found import Skipped

MAX_RECORD_CHARS = 64_000_000
MAX_RECORD_VALUES = 4_000_000
COLLECTIONS = (
    *("episodes", "simulations", "trajectories", "samples", "data"),
    *("rows", "results", "items", "traces", "runs"),
)
"""The keys under which a JSON document may list its runs or its grades."""
NO_COLUMNS = Skipped(
    "no conversation was recognised. For a table, name its columns with --request-field and --reply-field."
)

_NOT_UTF8 = Skipped("it is not valid UTF-8. Save the file as UTF-8, or give --encoding.")
# Besides white space: commas, the byte order marks of joined files, and the padding that a crash leaves.
_BETWEEN = re.compile("^[\\s,\ufeff\0\x1a]*")
_JSON = re.compile(r'[\s\ufeff\0]*(?:\{|\[\s*[\[\]{"]|\Z)')
_JSON_LINE = re.compile(r"^[ \t]*[\[{]", re.MULTILINE)
_KEY = re.compile(r'"([^"\\]*+)"\s*:')
_FIRST_WINDOW = 1 << 13
_SEPARATORS = ",;\t|"
_DECODER = json.JSONDecoder()
_TOO_LARGE = object()


@dataclass(frozen=True, slots=True)
class ArrayEdge:
    """Marks the start or end of a top-level JSON array. `spoilt` marks the end of a broken one-line array."""

    spoilt: bool = False


class _Text:
    """A position in text that arrives in pieces. `fault` says why the text ended early, if it did."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._held, self._at = pieces, "", 0
        self.line, self.column = 1, 0
        self.fault: str | None = None

    def peek(self, size: int) -> str:
        missing, more = self._at + size - len(self._held), []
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
        """Move to the next character that can start a value and return it, or return "" at the end."""
        while ahead := self.peek(256):
            rest = _BETWEEN.sub("", ahead)
            self.advance(len(ahead) - len(rest))
            if rest:
                return rest[0]
        return ""

    def read_line(self) -> str:
        """Consume and return the next line. A line longer than about `MAX_MESSAGE_CHARS` is truncated."""
        line, parts = self.line, []
        while line == self.line and (ahead := self.peek(4096)):
            part = ahead[: ahead.find("\n") + 1 or None]
            if self.column <= MAX_MESSAGE_CHARS:
                parts.append(part)
            self.advance(len(part))
        return "".join(parts)


def values(
    pieces: Iterator[str], is_header: Callable[[dict[str, Any]], bool] | None = None
) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value of a text after its line number, with a `Skipped` in place of a broken one.

    The items of a top-level array come one at a time, between two `ArrayEdge`s. If `is_header` accepts
    one of the first 50 lines as the header of a table, the table's rows are yielded as dicts.
    """
    text = _Text(pieces)
    head = text.peek(1 << 16)
    may_be_table = is_header is not None and not _JSON.match(head)
    if is_header and (header := _header_in(head, is_header)):
        yield from _rows(text, *header)
    elif may_be_table and any(mark in head for mark in _SEPARATORS) and not _JSON_LINE.search(head):
        yield 1, NO_COLUMNS
    else:
        while start := text.skip_space():
            if start == "[":
                yield from _items(text)
            else:
                found = _value(text)
                yield from _listed_runs(text) if found[1] is _TOO_LARGE else [found]
    if text.fault:
        yield text.line, Skipped(text.fault)


def _items(text: _Text) -> Iterator[tuple[int, Any]]:
    """Yield (line number, item) for each item of a JSON array, between two `ArrayEdge`s.

    If the array is on one line, as in JSON Lines, a broken item ends it, and the rest of the line is skipped.
    """
    opened = last = text.line
    yield opened, ArrayEdge()
    text.advance(1)
    text.skip_space()
    inline = text.line == opened
    while (start := text.skip_space()) != "]":
        if not start or (inline and start == "[" and text.column == 0):
            yield last, Skipped("the array is cut off: it has no closing ].")
            yield last, ArrayEdge(spoilt=inline and last == opened)
            return
        line, value = _value(text)
        if value is _TOO_LARGE:
            line, value = _refused(text, _past_limits())
        yield line, value
        if isinstance(value, Skipped) and (line == opened or not text.skip_space()):
            yield line, ArrayEdge(spoilt=line == opened)
            return
        last = text.line
    text.advance(1)
    yield text.line, ArrayEdge()


def _listed_runs(text: _Text) -> Iterator[tuple[int, Any]]:
    """Yield the runs of an object that is too large to read at once, such as `{"samples": [...]}`."""
    line, column, is_indented, has_runs = text.line, text.column, text.peek(2) == "{\n", False
    text.advance(1)
    while text.skip_space() == '"' and (key := _KEY.match(text.peek(1024))):
        text.advance(key.end())
        if text.skip_space() == "[" and key[1] in (*COLLECTIONS, "resourceSpans", "batches"):
            has_runs = True
            for found in _items(text):
                yield found
                if found[1] == ArrayEdge(spoilt=True):
                    return
        elif (found := _value(text, any_type=True))[1] is _TOO_LARGE:
            break
        elif isinstance(found[1], Skipped):
            yield found
            return
    if has_runs and text.peek(1) == "}":
        text.advance(1)
    else:
        yield line, Skipped(_past_limits())
        text.column = column
        _pass_value(text, is_indented=is_indented)


def _past_limits() -> str:
    limits = f"{MAX_RECORD_CHARS:,} characters or {MAX_RECORD_VALUES:,} values"
    return f"it is past the limit of {limits}. Split it."


def _value(text: _Text, *, any_type: bool = False) -> tuple[int, Any]:
    """Read the next JSON value and return (line number, value), with a `Skipped` for a broken value.

    A value past the size limits is left unread, and gives `_TOO_LARGE`. Only objects and arrays are accepted,
    unless `any_type` is set. Parsing is tried on a growing window of text, so the work stays linear.
    """
    line, size = text.line, _FIRST_WINDOW
    while True:
        window, is_last_try = text.peek(size), size >= MAX_RECORD_CHARS
        # A value takes far more memory than its text, so the values are counted before any is made.
        while len(window) > MAX_RECORD_VALUES and sum(map(window.count, ",[{")) > MAX_RECORD_VALUES:
            size, is_last_try = len(window) * 7 // 8, True
            window = window[:size]
        try:
            value, end = _DECODER.raw_decode(window)
        except json.JSONDecodeError as error:
            ran_out = error.pos > len(window) - 16 or error.msg.startswith("Unterminated")
            if not ran_out or len(window) < size:
                return _syntax_fault(text, error)
        except (RecursionError, ValueError):
            return _refused(text, "it is nested too deeply, or holds a number with too many digits.")
        else:
            if not (any_type or isinstance(value, dict | list)):
                return _refused(text, "this is not a JSON object or array.")
            text.advance(end)
            undecoded = window.find(UNDECODED, 0, end)
            return (line, value) if undecoded < 0 else (line + window.count("\n", 0, undecoded), _NOT_UTF8)
        if is_last_try:
            return line, _TOO_LARGE
        size = min(size * 4, MAX_RECORD_CHARS)


def _syntax_fault(text: _Text, error: json.JSONDecodeError) -> tuple[int, Skipped]:
    """Move past a value with a syntax error, and return the line of the error and its description."""
    first, column = text.line, error.colno + (text.column if error.lineno == 1 else 0)
    line = first + error.lineno - 1
    _pass_value(text, is_indented=error.lineno > 1)
    # A line that was cut off may show its error only in the next value.
    is_in_next_value = line >= text.line and error.lineno > 1 and text.column == 0
    if error.pos == len(error.doc) or is_in_next_value or error.msg.startswith("Unterminated"):
        return max(first, text.line - (text.column == 0)), Skipped("the JSON is cut off.")
    if error.doc[error.pos] == "\n":
        return line, Skipped("the JSON is cut off, or has a line break inside a string.")
    return line, Skipped(f"this is not valid JSON: {error.msg.removesuffix(' at')} at column {column}.")


def _refused(text: _Text, reason: str) -> tuple[int, Skipped]:
    line = text.line
    _pass_value(text, is_indented=text.peek(2) in ("{\n", "[\n"))
    return line, Skipped(reason)


def _pass_value(text: _Text, *, is_indented: bool) -> None:
    """Move past the line of a broken value and, if it is pretty-printed, past its other lines."""
    depth = text.column
    text.read_line()
    while is_indented and (ahead := text.peek(1024)):
        rest = ahead.lstrip(" \t")
        indent = len(ahead) - len(rest)
        if not (indent > depth or rest[:1] in '"\n' or (indent == depth and rest[:1] in "}]")):
            return
        text.read_line()


def _header_in(head: str, is_header: Callable[[dict[str, Any]], bool]) -> tuple[int, str, list[str]] | None:
    """Find a table's header in a file's first 50 lines: return its line number, separator and column names.

    Return None if `is_header` accepts no line, or if JSON comes first.
    """
    for line, text in enumerate([] if _JSON.match(head) else head.split("\n")[:50], 1):
        if text.strip() and _JSON.match(text):
            break
        for separator in _SEPARATORS:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            if is_header(dict.fromkeys(map(heading, cells), "")):
                return line, separator, [cell.strip() for cell in cells]
    return None


def _rows(text: _Text, start: int, separator: str, names: list[str]) -> Iterator[tuple[int, Any]]:
    """Yield the rows below the header on line `start`. Blank rows and repeated headers are left out."""
    headings = [heading(name) for name in names]
    if repeated := [name for name, count in Counter(headings).items() if name and count > 1]:
        yield start, Skipped(f"two columns are named {repeated[0]!r}. Rename one.")
        return
    for _ in range(start):
        text.read_line()
    csv.field_size_limit(MAX_MESSAGE_CHARS)
    reader = csv.reader(iter(text.read_line, ""), delimiter=separator, skipinitialspace=True, strict=True)
    while text.peek(1):
        line = text.line
        try:
            cells = next(reader)
        except csv.Error as error:
            end = start + reader.line_num
            lost = f"the lines from here to {end}" if end > line else "this row"
            cure = 'Quote a cell that holds ", and double each ".'
            yield line, Skipped(f"{lost} cannot be read: {error}. {cure}")
            continue
        filled = sum(bool(cell.strip()) for cell in cells)
        if sum(map(len, cells)) + len(cells) > MAX_MESSAGE_CHARS:
            yield line, Skipped(f"this row is past the limit of {MAX_MESSAGE_CHARS:,} characters. Split it.")
        elif any(UNDECODED in cell for cell in cells):
            yield line, _NOT_UTF8
        elif any(cell.strip() for cell in cells[len(names) :]):
            yield line, Skipped(f"it has more cells than the header. Quote a cell that holds {separator!r}.")
        elif filled == 1 and len(names) > 2:
            yield line, Skipped("the row has only one cell.", bad=False)
        elif filled and [heading(cell) for cell in cells[: len(names)]] != headings:
            yield line, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}
