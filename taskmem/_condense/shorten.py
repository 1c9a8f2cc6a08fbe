"""Clips the long texts inside messages of any shape, leaving ids, signatures and JSON valid."""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

from taskmem._core.history.inject import with_fields
from taskmem._core.history.parse import get
from taskmem._core.text.frame import OPEN
from taskmem._core.text.strings import clip

FEWEST_CHARS = 130
"""The least that leaves room for a mark."""

_TEXTS = ("content", "text", "output")
_ARGUMENTS = ("arguments", "args", "input", "response")
_NESTED = (
    *("tool_calls", "function", "function_call", "custom", "kwargs", "data"),
    *("parts", "function_response", "functionCall", "functionResponse"),
)


def largest(low: int, high: int, fits: Callable[[int], bool]) -> int:
    """A large number in the range that fits, or `low` if none does."""
    return low + bisect_left(range(low + 1, high + 1), True, key=lambda number: not fits(number))


def shorten(items: Sequence[Any], chars: int) -> list[Any]:
    """The items with no text longer than `chars`. Those that need no change are the caller's own."""
    return [_item(item, chars) for item in items]


def _item(item: Any, chars: int) -> Any:
    if isinstance(item, tuple):
        return (item[0], _text(item[1], chars))
    changes = {}
    for names, change in ((_TEXTS, _text), (_ARGUMENTS, _arguments), (_NESTED, _nested)):
        for name in names:
            # LangChain's `text` is a property that is computed from the content.
            value = None if isinstance(getattr(type(item), name, None), property) else get(item, name)
            if value and (changed := change(value, chars)) != value:
                changes[name] = changed
    return with_fields(item, changes) if changes else item


def _nested(value: Any, chars: int) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_item(part, chars) for part in value)
    return value if isinstance(value, str | bytes) else _item(value, chars)


def _text(value: Any, chars: int) -> Any:
    if isinstance(value, str):
        words, tag, block = value.partition(OPEN)
        # A block of ours has its own budget; a tool's output that merely quotes the tag has none.
        return clip(words, chars) + tag + block if len(block) < 20_000 else clip(value, chars)
    if isinstance(value, list | tuple) and all(isinstance(part, str) or get(part, "type") for part in value):
        return type(value)(_text(p, chars) if isinstance(p, str) else _item(p, chars) for p in value)
    if isinstance(value, list | dict) and not get(value, "type") and len(text := _json(value)) > chars:
        return clip(text, chars)
    return value


def _arguments(value: Any, chars: int) -> Any:
    if isinstance(value, str):
        try:
            loaded = json.loads(value) if len(value) > chars else None
        except (ValueError, RecursionError):
            loaded = None
        return _json(_arguments(loaded, chars)) if isinstance(loaded, dict) else clip(value, chars)
    if not isinstance(value, dict):
        return value
    return {
        name: field
        if len(text := field if isinstance(field, str) else _json(field)) <= chars
        else clip(text, chars)
        for name, field in value.items()
    }


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda other: f"[{type(other).__name__}]")
