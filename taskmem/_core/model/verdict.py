"""`Verdict`, and the conversion of a bool, a score or a tuple to one."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from numbers import Real
from typing import Any, TypeAlias

from taskmem._core.errors import InputError

# Four stars of five are a success and two a failure, as are 7 and 4 of 10.
_GOOD, _POOR = 0.7, 0.4


@dataclass(frozen=True, slots=True)
class Verdict:
    """A judgement of a step or a run. Each field may be None; a higher score is better.

    `out_of` is the best possible score. Without it, a score is from 0 to 1, and -1 is a failure too.
    """

    correctness: bool | None = None
    score: float | None = None
    comment: str | None = None
    out_of: float | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        correctness, score, comment = _scalar(self.correctness), _scalar(self.score), _scalar(self.comment)
        if correctness is not None and not (isinstance(correctness, Real) and correctness in (0, 1)):
            raise InputError(f"correctness must be True, False or None, not this {_name(correctness)}.")
        if score is not None and not isinstance(score, Real):
            raise InputError(f"score must be a number or None, not a {_name(score)}.")
        if comment is not None and not isinstance(comment, str):
            raise InputError(f"comment must be text or None, not a {_name(comment)}.")
        if self.out_of is not None and not (isinstance(self.out_of, Real) and 0 <= self.out_of < inf):
            raise InputError(f"out_of must be the best possible score, such as 5, not {self.out_of!r:.40}.")
        object.__setattr__(self, "correctness", None if correctness is None else bool(correctness))
        object.__setattr__(self, "score", None if score is None else float(score))
        object.__setattr__(self, "comment", comment or None)


VerdictLike: TypeAlias = Verdict | tuple[bool | None, float | None, str | None] | bool | float


def as_verdict(value: Any) -> Verdict | None:
    """Convert a bool, a score, a tuple or a dict to a `Verdict`. Return None if all its fields are empty."""
    value = _scalar(value)
    if value is None:
        return None
    if isinstance(value, Verdict):
        verdict = value
    elif isinstance(value, bool):
        verdict = Verdict(correctness=value)
    elif isinstance(value, Real):
        verdict = Verdict(score=float(value))
    elif isinstance(value, tuple | list) and len(value) == 3:
        verdict = Verdict(*value)
    elif isinstance(value, Mapping) and set(value) <= {"correctness", "score", "comment", "out_of"}:
        verdict = Verdict(**value)
    else:
        raise InputError(
            f"This {_name(value)} is not a verdict. "
            "Give a Verdict, a (correctness, score, comment) tuple, a bool or a number."
        )
    return None if verdict == Verdict() else verdict


def given_verdict(value: Any) -> Verdict | None:
    """Convert as `as_verdict` does, but refuse a score such as 4 that has no scale and no correctness."""
    verdict = as_verdict(value)
    if verdict is None or verdict.correctness is not None or verdict.score is None or verdict.out_of:
        return verdict
    if not _is_unit(verdict.score):
        raise InputError(
            f"A score alone must be from 0 to 1, and this one is {verdict.score:g}. Name the best possible "
            f"score, as in Verdict(score={verdict.score:g}, out_of=...), or give a correctness as well."
        )
    return verdict


def succeeded(verdict: Verdict | None) -> bool | None:
    """Return True for success and False for failure. Return None if undecided, as with a middling score."""
    if verdict is None:
        return None
    if verdict.correctness is not None or verdict.score is None:
        return verdict.correctness
    score, best = verdict.score, verdict.out_of
    if best == 0:  # A score of an earlier release, whose scale nobody stated and no other score showed.
        return False if score <= 0 else None
    if best is None or best == 1:
        return score > 0.5 if _is_unit(score) and score != 0.5 else None
    return True if score >= _GOOD * best else False if score <= _POOR * best else None


def ending_of(outcome: Verdict | None, last: Verdict | None) -> Verdict | None:
    """Return a run's outcome or, if that is undecided, the `last` step's verdict."""
    return last if succeeded(outcome) is None and succeeded(last) is not None else outcome


def _is_unit(score: float) -> bool:
    return 0 <= score <= 1 or score == -1


def _scalar(value: Any) -> Any:
    """Convert a numpy or torch scalar to a Python value, and NaN or infinity to None."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return None if isinstance(value, int | float) and not abs(value) <= sys.float_info.max else value


def _name(value: Any) -> str:
    return type(value).__name__
