"""Checks of the arguments that users give to chat clients and embedders. Each raises InputError."""

import os
from collections.abc import Mapping
from typing import Any

from taskmem._core.errors import InputError


def check_model(model: object, kind: str = "a chat model") -> str:
    """Return a chat or embedding model's name or folder as a string, or raise InputError if it is neither."""
    if not isinstance(model, str | os.PathLike) or not str(model).strip():
        raise InputError(f"model must be the name of {kind}, not {model!r}.")
    return str(model)


def check_positive(**numbers: object) -> None:
    for name, value in numbers.items():
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{name} must be a positive whole number, not {value!r}.")


def settings(name: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a copy of an optional dict of keyword arguments, such as `client_kwargs`."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"{name} must be a dict, not a {type(given).__name__}.")
    return dict(given or {})
