"""Reads the fields that several formats share, as people and spreadsheets spell them."""

import functools
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parts import snake
from taskmem._core.model.scope import check_name


@functools.lru_cache(maxsize=4096)
def heading(name: str) -> str:
    """`Is Correct?`, `isCorrect` and `IS_CORRECT` as `is_correct`. A remark in brackets is left out."""
    return re.sub(r"[\s_]+", "_", snake(re.sub(r"\([^()]*\)|[?:*\ufeff]", "", name[:200]))).strip("_")


def headed(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with each key as a `heading`."""
    return {heading(key): value for key, value in row.items() if isinstance(key, str)}


def field(row: Any, path: str) -> Any:
    """The field that a user has named, or None. Dots lead into objects."""
    if not path:
        return None
    fields, names = headed(mapping(decoded(row))), path.split(".")
    for cut in range(len(names), 0, -1):
        if (name := heading(".".join(names[:cut]))) in fields:
            return field(fields[name], ".".join(names[cut:])) if names[cut:] else fields[name]
    return None


def id_of(given: Any, label: str = "id") -> str | None:
    """An episode id from text or a number; None if it is blank. Spreadsheets may save 7 as `7.0`."""
    if isinstance(given, int | float | str):
        given = re.sub(r"^(\d+)\.0$", r"\1", str(given).strip())
    if given is None or given == "":
        return None
    check_name(label, given)
    return str(given)


def listed(given: Any, name: str) -> list[Any]:
    """A field that holds a list. Data set exports often keep it as JSON in a string."""
    given = decoded(given)
    if given is not None and not isinstance(given, list):
        raise InputError(f"{name} must be a list, not {type(given).__name__}.")
    return given or []


def decoded(given: Any) -> Any:
    """The object or array that a string spells; anything else as it is."""
    if isinstance(given, str) and given.lstrip()[:1] in ("{", "["):
        try:
            return json.loads(given)
        except (ValueError, RecursionError):
            pass
    return given


def mapping(given: Any) -> Mapping[str, Any]:
    return given if isinstance(given, dict) else {}


def word(row: Any, name: str) -> str:
    """A field that should be text; empty if it is anything else."""
    given = mapping(row).get(name)
    return given if isinstance(given, str) else ""


def time_of(given: Any) -> float:
    """A number that orders the records of one file; 0 if it is no number and no ISO date."""
    try:
        return float(given)
    except (TypeError, ValueError, OverflowError):
        try:
            moment = datetime.fromisoformat(str(given).strip())
        except ValueError:
            return 0.0
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
