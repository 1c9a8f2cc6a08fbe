"""Clips the long texts inside messages of any shape, leaving ids, signatures and JSON valid."""

import json
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from taskmem._core.history.inject import with_fields
from taskmem._core.history.parse import get
from taskmem._core.text.frame import OPEN
from taskmem._core.text.strings import clip

_ARGUMENTS = ("arguments", "args", "input", "response")
_FIELDS = (
    *("content", "text", "output", "parts", "kwargs", "data", "tool_calls", "function", "custom"),
    *("function_call", "function_response", "functionCall", "functionResponse", *_ARGUMENTS),
)


def largest(low: int, high: int, fits: Callable[[int], bool]) -> int:
    """Return the largest number from `low` to `high` for which `fits` is true, or `low` if there is none."""
    return low + bisect_left(range(low + 1, high + 1), True, key=lambda number: not fits(number))


def shorten(value: Any, chars: int) -> Any:
    """Return a copy of a message, a content part or a list of them, with each text clipped to `chars`."""
    if isinstance(value, str):
        words, tag, block = value.partition(OPEN)
        # A block of ours has its own budget; a tool's output that merely quotes the tag has none.
        return clip(words, chars) + tag + block if len(block) < 20_000 else clip(value, chars)
    if isinstance(value, list | tuple):
        return type(value)(shorten(part, chars) for part in value)
    changes = {}
    for name in _FIELDS:
        # LangChain's `text` is a property that is computed from the content.
        old = None if isinstance(getattr(type(value), name, None), property) else get(value, name)
        if old and (new := _shorten_field(name, old, chars)) != old:
            changes[name] = new
    return with_fields(value, changes) if changes else value


def _shorten_field(name: str, value: Any, chars: int) -> Any:
    if name in _ARGUMENTS and isinstance(value, str) and len(value) > chars:
        with suppress(ValueError, RecursionError):
            return json.dumps(_shorten_field(name, json.loads(value), chars), ensure_ascii=False)
    if name in _ARGUMENTS and isinstance(value, dict):
        return {key: _clipped_data(field, chars) for key, field in value.items()}
    parts = value if isinstance(value, list) else [value]
    if name in ("content", "output") and not all(isinstance(one, str) or get(one, "type") for one in parts):
        return _clipped_data(value, chars)
    is_encoded_file = name == "data" and isinstance(value, str)
    return value if is_encoded_file else shorten(value, chars)


def _clipped_data(value: Any, chars: int) -> Any:
    """Return a tool's own data as it is, or as clipped JSON text if that is longer than `chars`."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return value if len(text) <= chars else clip(text, chars)
