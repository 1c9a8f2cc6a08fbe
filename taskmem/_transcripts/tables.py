"""Streams the rows of a CSV or TSV file as objects, however a spreadsheet saved it."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice, zip_longest
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.values import MAX_MESSAGE_CHARS
from taskmem._transcripts.fields import heading
from taskmem._transcripts.files import UNDECODED
from taskmem._transcripts.found import Skipped
from taskmem._transcripts.values import NOT_UTF8, values

NO_COLUMNS = Skipped(
    "no conversation was recognised. For a table, name its columns with --request-field and --reply-field."
)
_HEAD_CHARS = 1 << 16
_SEPARATORS = ",;\t|"
_JSON = re.compile(r'[\s\ufeff\0]*(?:\{|\[\s*[\[\]{"]|\Z)')
_JSON_LINE = re.compile(r"^[ \t]*[\[{]", re.MULTILINE)


def records(pieces: Iterator[str], is_header: Callable[[dict[str, Any]], bool]) -> Iterator[tuple[int, Any]]:
    """A text's JSON values, as `values` gives them, or its rows if a header is among its first lines."""
    pieces, head = _peeked(pieces, _HEAD_CHARS)
    if _JSON.match(head):
        return values(pieces)
    for line, text in enumerate(head.split("\n")[:50], 1):
        if text.strip() and _JSON.match(text):
            break
        for separator in _SEPARATORS:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            if is_header(dict.fromkeys(map(heading, names), "")):
                return _rows(_lines(pieces), line, separator, names)
    tabular = any(separator in head for separator in _SEPARATORS) and not _JSON_LINE.search(head)
    return iter([(1, NO_COLUMNS)]) if tabular else values(pieces)


def _peeked(pieces: Iterator[str], size: int) -> tuple[Iterator[str], str]:
    """The same pieces, and about `size` characters from their start. A fault still comes in its place."""
    head: list[str] = []
    try:
        while size > 0 and (piece := next(pieces, None)) is not None:
            head.append(piece)
            size -= len(piece)
    except InputError as error:
        pieces = _failing(error)
    return chain(head, pieces), "".join(head)[:_HEAD_CHARS]


def _failing(error: InputError) -> Iterator[str]:
    yield ""
    raise error


def _rows(lines: Iterator[str], start: int, separator: str, names: list[str]) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_MESSAGE_CHARS)
    reader = csv.reader(islice(lines, start, None), delimiter=separator, skipinitialspace=True, strict=True)
    headings = [heading(name) for name in names]
    if repeated := [name for name, count in Counter(headings).items() if name and count > 1]:
        yield start, Skipped(f"two columns are named {repeated[0]!r}. Rename one.")
        return
    while True:
        line = start + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            end = start + reader.line_num
            lost = f"the lines from here to {end}" if end > line else "this row"
            cure = 'Quote a cell that holds ", and double each ".'
            yield line, Skipped(f"{lost} cannot be read: {error}. {cure}")
            continue
        except InputError as error:
            yield line, Skipped(str(error))
            return
        filled = sum(bool(cell.strip()) for cell in cells)
        if any(UNDECODED in cell for cell in cells):
            yield line, Skipped(NOT_UTF8)
        elif any(cell.strip() for cell in cells[len(names) :]):
            cure = f"Put a cell that holds {separator!r} in quotes."
            yield line, Skipped(f"it has more cells than the header. {cure}")
        elif filled == 1 and len(names) > 2:
            yield line, Skipped("the row has only one cell.", bad=False)
        elif filled and [heading(cell) for cell in cells[: len(names)]] != headings:
            named = zip_longest(names, cells, fillvalue="")
            yield line, {name: cell for name, cell in named if name}


def _lines(pieces: Iterator[str]) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for piece in pieces:
        *ended, rest = piece.split("\n")
        for end in ended:
            yield "".join([*held, end, "\n"])
            held, size = [], 0
        held.append(rest)
        if (size := size + len(rest)) > MAX_MESSAGE_CHARS:
            raise InputError(f"this line is past the limit of {MAX_MESSAGE_CHARS:,} characters. Split it.")
    if last := "".join(held):
        yield last
