"""Server-sent events, cut apart without changing a byte."""

import json
import re
from collections.abc import Iterator
from typing import Any

_BLANK_LINE = re.compile(rb"\r?\n\r?\n|\r\r")
_DATA = re.compile(rb"(?:^|(?<=\r))data: ?([^\r\n]*)", re.MULTILINE)
_ERROR = re.compile(rb"^(?:error:|event: ?error\b)", re.MULTILINE)


class Splitter:
    """Takes a stream in whatever pieces it arrives, and gives it back an event at a time."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, piece: bytes) -> Iterator[bytes]:
        searched = max(len(self._buffer) - 3, 0)
        self._buffer += piece
        while found := _BLANK_LINE.search(self._buffer, searched):
            event = bytes(self._buffer[: found.end()])
            del self._buffer[: found.end()]
            searched = 0
            yield event

    def end(self) -> Iterator[bytes]:
        """A last event that no blank line ended, and then an empty one."""
        if self._buffer:
            yield bytes(self._buffer)
        yield b""


def data_of(event: bytes) -> bytes:
    return b"\n".join(_DATA.findall(event)).strip()


def is_error(event: bytes) -> bool:
    """Whether the event reports an error outside its data: by its name, or in a field of its own."""
    return _ERROR.search(event) is not None


def write_event(value: dict[str, Any]) -> bytes:
    name = f"event: {value['type']}\n" if "type" in value else ""
    return f"{name}data: {json.dumps(value)}\n\n".encode()
