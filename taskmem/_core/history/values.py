"""Reads fields of the caller's dicts and objects, and writes them as JSON within our limits on size."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from taskmem._core.errors import InputError

MAX_MESSAGE_CHARS = 20_000_000
MAX_DEPTH = 100

_SEALED = r'"encrypted_(?:content|index|stdout)": "[^"\\]*+"'
_ENCRYPTED = re.compile(f", {_SEALED}|{_SEALED}(?:, )?")


def get(item: Any, name: str) -> Any:
    """Return a field of a dict or of an object, or None."""
    if type(item) is dict or isinstance(item, Mapping):
        return item.get(name)
    return getattr(item, name, None)


def first(item: Any, *names: str) -> Any:
    """Return the first of these fields of a dict or an object that is not None."""
    for name in names:
        if (value := item.get(name) if type(item) is dict else get(item, name)) is not None:
            return value
    return None


def items_in(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def fields_of(item: Any) -> Mapping[Any, Any]:
    """Return a dict itself, or the attributes of an object."""
    return item if type(item) is dict or isinstance(item, Mapping) else getattr(item, "__dict__", {})


def readable(arguments: str) -> str:
    """Return a call's arguments in one JSON spelling, with letters unescaped. Other text stays as it is."""
    return _respell(arguments) if len(arguments) < 4096 else _respell.__wrapped__(arguments)


@functools.lru_cache(maxsize=4096)  # A run's calls are read again at every step.
def _respell(arguments: str) -> str:
    try:
        value = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments
    return as_json(value) if isinstance(value, dict | list) else arguments


def as_json(value: Any) -> str:
    """Return a value as JSON, without fields such as `encrypted_content` that only a provider can read."""
    _check_depth(value)
    try:
        text = sized(json.dumps(value, ensure_ascii=False, default=_plain))
    except (TypeError, RecursionError) as error:
        raise InputError(f"its content cannot be written as JSON ({error}). Pass it as text.") from None
    return _ENCRYPTED.sub("", text) if '"encrypted_' in text else text


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    # An object without its own text would only give a repr with an address, which differs each run.
    has_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    return str(value) if has_text and not isinstance(value, bytes) else f"[{type(value).__name__}]"


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return
    raise InputError(f"its content is nested past the limit of {MAX_DEPTH} levels. Flatten it.")


def sized(text: str) -> str:
    """Return the text, or raise InputError if it is past the limit of a message."""
    if len(text) > MAX_MESSAGE_CHARS:
        limit = f"the limit of {MAX_MESSAGE_CHARS:,} a message"
        raise InputError(f"{len(text):,} characters are past {limit}. Shorten it.")
    return text
