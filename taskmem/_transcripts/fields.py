"""Reads the fields of a log's rows, however people and spreadsheets spell their names and values."""

import functools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import snake
from taskmem._core.model.scope import check_name


@functools.lru_cache(maxsize=4096)
def heading(name: str) -> str:
    """Return a field's name in one spelling: `Is Correct?` and `isCorrect (y/n)` give `is_correct`."""
    return re.sub(r"[\s_]+", "_", snake(re.sub(r"\([^()]*\)|[?:*\ufeff]", "", name[:200]))).strip("_")


def headed(row: Any) -> dict[str, Any]:
    """Return a dict with snake-case keys (`Is Correct?` gives `is_correct`), or `{}` for a non-dict."""
    return {heading(key): value for key, value in mapping(row).items() if isinstance(key, str)}


def field(row: Any, path: str | None) -> Any:
    """Return a row's value at `path`, such as `metadata.user_id`, or None. `User ID` matches `user_id`."""
    fields, names = headed(decoded(row)), path.split(".") if path else []
    for cut in range(len(names), 0, -1):
        if (name := heading(".".join(names[:cut]))) in fields:
            return field(fields[name], ".".join(names[cut:])) if names[cut:] else fields[name]
    return None


def id_of(given: Any, label: str = "id") -> str | None:
    """Return a text or a number as an id, or None if it is blank. A spreadsheet's `7.0` gives `7`."""
    if isinstance(given, int | float | str):
        given = re.sub(r"^(\d+)\.0$", r"\1", str(given).strip())
    if given is None or given == "":
        return None
    check_name(label, given)
    return str(given)


def listed(given: Any, name: str) -> list[Any]:
    """Return the value of the field `name` as a list, parsing JSON text. None gives `[]`.

    Raise InputError if the value is anything else.
    """
    given = decoded(given)
    if given is not None and not isinstance(given, list):
        raise InputError(f"{name} must be a list, not {type(given).__name__}.")
    return given or []


def decoded(given: Any) -> Any:
    """Parse a string that holds a JSON object or array. Return any other value as it is."""
    if isinstance(given, str) and given.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            return json.loads(given)
    return given


def mapping(given: Any) -> Mapping[str, Any]:
    return given if isinstance(given, dict) else {}


def word(row: Any, name: str) -> str:
    """Return a field of a dict if it is a string, and otherwise an empty string."""
    given = mapping(row).get(name)
    return given if isinstance(given, str) else ""


def time_of(given: Any) -> float:
    """Return a number or an ISO date as a float to sort by, or 0 for anything else."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(given)
    with suppress(ValueError):
        moment = datetime.fromisoformat(str(given).strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return 0.0
