"""A span of time by which records are selected."""

from datetime import datetime
from math import inf
from typing import NamedTuple

from taskmem._core.errors import InputError


class Period(NamedTuple):
    """Seconds since the Unix epoch. `since` is in the period, and `before` is not."""

    since: float = -inf
    before: float = inf

    def holds(self, time: float) -> bool:
        return self.since <= time < self.before


ALL_TIME = Period()


def period_of(since: str | None, before: str | None) -> Period:
    """The period between two dates or times in ISO format. A date stands for its start, in local time."""
    period = Period(-inf if since is None else _seconds(since), inf if before is None else _seconds(before))
    if period.since >= period.before:
        raise InputError(f"Nothing is both since {since} and before {before}. Give a later --before.")
    return period


def _seconds(text: str) -> float:
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError, OSError):
        raise InputError(
            f"{text!r:.60} is no date. Give one such as 2026-03-01, or a time such as 2026-03-01T14:30."
        ) from None
