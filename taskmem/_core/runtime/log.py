"""Logging, off by default, and warnings for the faults that users must see regardless."""

import warnings

from loguru import logger

from taskmem._core.errors import TaskMemWarning
from taskmem._core.text.redact import redact
from taskmem._core.text.strings import clip, printable

__all__ = ["describe", "logger", "warn"]

# This module loads lazily, so the user may already have called logger.enable("taskmem").
_CHOICES = getattr(getattr(logger, "_core", None), "activation_list", ())
if not any(name == "taskmem." for name, _ in _CHOICES):
    logger.disable("taskmem")


def describe(error: BaseException) -> str:
    """Return an error's type and message as one short line, with secrets redacted."""
    detail = clip(" ".join(printable(redact(str(error))).split()), 240)
    return f"{type(error).__name__}: {detail}" if detail else type(error).__name__


def warn(message: str, error: BaseException | None = None) -> None:
    """Issue a TaskMemWarning, and log it. The log omits the error's text, which may quote a user."""
    logger.opt(depth=1).warning("{}{}", message, f" ({type(error).__name__})" if error else "")
    warnings.warn(f"{message} ({describe(error)})" if error else message, TaskMemWarning, stacklevel=2)
