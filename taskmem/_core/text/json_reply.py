"""Finds the JSON in a model's reply, wherever it starts and however loosely it is written."""

import re
from typing import Any

import json_repair

# A citation such as [1] or a piece of code in a bullet is no JSON reply.
_START = re.compile(r"""^(?![ \t]*(?:[-*•–+]\s|\d+[.)]\s))[^`{\[\n]*(\{\s*["']|\[\s*[{"])""", re.MULTILINE)
_BULLET = re.compile(r"^[ \t]*(?:[-*•–+]|\d+[.)])\s", re.MULTILINE)
_UNFINISHED = "\ue000"


def json_in(reply: str) -> Any:
    """Return the JSON value in a reply, or None. If the reply was cut off, its last item is dropped."""
    if (start := _START.search(reply)) is None or _BULLET.search(reply, 0, start.start()):
        return None
    text = reply[start.start(1) :]
    try:
        return _finished(json_repair.loads(text + _UNFINISHED))
    except (ValueError, RecursionError):
        return []


def _finished(value: Any) -> Any:
    """Drop the item in which the reply was cut off, since half a sentence would pass for a whole one."""
    if isinstance(value, list):
        return [_finished(item) for item in value if not _is_unfinished(item)]
    if isinstance(value, dict):
        return {} if _is_unfinished(value) else {key: _finished(item) for key, item in value.items()}
    return value


def _is_unfinished(value: Any) -> bool:
    texts = value.values() if isinstance(value, dict) else [value]
    return any(isinstance(text, str) and _UNFINISHED in text for text in texts)
