"""`Verdict`, a judgement of a step or a run: parsing one, reading it as success, and resolving conflicts."""

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from taskmem._core.errors import InputError
from taskmem._core.model.messages import StateMessage
from taskmem._core.text.strings import digest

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
    """Convert a caller's bool, score, tuple or dict to a `Verdict`, or None if it is empty.

    Raise InputError for a score such as 4 that comes with neither `out_of` nor `correctness`.
    """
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
    """Return True if a verdict means success, False if failure, and None if neither, as with 3 out of 5."""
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
    """Return a run's `outcome`, or its `last` step's verdict if only the latter is a clear pass or fail."""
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


# Many system prompts state the present date and time, which is no change of the instructions.
_CLOCK = re.compile(
    r"\d{4}[-/年]\d\d?[-/月]\d\d?|\d\d?[/.]\d\d?[/.]\d{4}|\d\d?:\d\d(?::[\d.]{2,9})?(?: ?[AP]M)?"
    r"|(?:[A-Z][a-z]{2,5}day,? )?(?:[A-Z][a-z]{2,8} \d\d?,|\d\d? [A-Z][a-z]{2,8}) \d{4}"
)


class Voice(NamedTuple):
    """The source of one verdict: the run's user and system prompt, and whether the critic gave it."""

    author: str | None
    """The run's user. All unknown users are None or anonymous, and so count as one author."""
    instructions: str
    """The `instructions_id` of the run's system prompt."""
    is_critic: bool = False


def instructions_id(prompt: Sequence[StateMessage]) -> str:
    """Return a hash of a system prompt without its dates and times, or "" if there is no prompt."""
    return _hash_without_clock(" ".join(message.content for message in prompt))


@lru_cache(maxsize=16)  # Every recall of an agent asks about the same long text.
def _hash_without_clock(prompt: str) -> str:
    text = " ".join(_CLOCK.sub("", prompt).split())
    return digest(text)[:12] if text else ""


def may_overturn(dissent: Collection[Voice], support: Collection[Voice]) -> bool:
    """Whether newer verdicts on an action (`dissent`) may override the older, opposite ones (`support`).

    One user alone cannot override what two others confirmed. The application's critic can, and so can a run
    whose system prompt differs from the one that the others shared.
    """
    dissenters = {voice.author for voice in dissent}
    others = [voice for voice in support if voice.author not in dissenters]
    if len(dissenters) > 1 or len({voice.author for voice in others}) < 2:
        return True
    return any(voice.is_critic for voice in dissent) or has_new_instructions(dissent, support)


def has_new_instructions(dissent: Collection[Voice], support: Collection[Voice]) -> bool:
    """Whether a newer verdict (`dissent`) came under another system prompt than the older ones (`support`).

    It counts only if the older runs shared a prompt, since a prompt written for each user always differs.
    """
    old = {voice.instructions for voice in support}
    were_shared = len(old) < max(len({voice.author for voice in support}), 2)
    return were_shared and any(voice.instructions not in old for voice in dissent)
