"""The options of `taskmem import`, and what reading a file yields: runs, exported records, skipped parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from taskmem._core.model.messages import StateMessage
from taskmem._core.model.verdict import Verdict


@dataclass(frozen=True, slots=True)
class Options:
    """The options of `taskmem import`.

    Those from `messages` to `user` each name the field of the file that holds that value. An `outcome` of ""
    stands for `--no-outcome`.
    """

    messages: str | None = None
    request: str | None = None
    reply: str | None = None
    outcome: str | None = None
    comment: str | None = None
    id: str | None = None
    user: str | None = None
    agent: str | None = None
    out_of: float | None = None
    as_is: bool = False
    graded: bool = False
    """Whether the grades come from elsewhere, so that a field which looks like a grade stops nothing."""


@dataclass(frozen=True, slots=True)
class Run:
    """One conversation, with the id, the outcome, the task id and the user that its file gave it."""

    messages: Sequence[StateMessage]
    id: str | None = None
    outcome: Verdict | None = None
    task: str | None = None
    user: str | None = None
    notes: Sequence[str] = ()
    """Remarks for the import's summary, such as that a part of the run was left out."""
    verdicts: Mapping[int, Verdict] = field(default_factory=dict)
    """The grades of single replies, by the number of their step."""


@dataclass(frozen=True, slots=True)
class Exported:
    """The header or one record of a file that `taskmem export` wrote."""

    record: Any
    is_header: bool = False


@dataclass(frozen=True, slots=True)
class Skipped:
    """A part of an imported file that was left out, as broken (`bad` is True) or as irrelevant."""

    reason: str
    bad: bool = True


Found: TypeAlias = tuple[int, Run | Exported | Skipped]
"""An item of a file, after the number of the line where it starts."""
