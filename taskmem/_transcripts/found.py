"""What reading a file gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from taskmem._core.model.messages import StateMessage
from taskmem._core.model.verdict import Verdict
from taskmem._transcripts.fields import word


@dataclass(frozen=True, slots=True)
class Options:
    """The fields that a user has named in place of the usual ones. An `outcome` of "" reads none."""

    messages: str | None = None
    request: str | None = None
    reply: str | None = None
    outcome: str | None = None
    comment: str | None = None
    id: str | None = None
    user: str | None = None
    agent: str | None = None
    """The speaker whose turns are the agent's."""
    out_of: float | None = None
    """The best possible score, for scores whose file does not state it."""
    as_is: bool = False
    """Whether to keep runs with calls that have no result, or with text that is a serialised message."""
    graded: bool = False
    """Whether the grades come in a file of their own, so that no field of a run need be one."""


@dataclass(frozen=True, slots=True)
class Run:
    """One conversation, with the id, the outcome, the task id and the user that its file gave it."""

    messages: Sequence[StateMessage]
    id: str | None = None
    outcome: Verdict | None = None
    task: str | None = None
    user: str | None = None
    notes: Sequence[str] = ()
    """What of its file was not used, for the import's summary."""
    verdicts: Mapping[int, Verdict] = field(default_factory=dict)
    """The grades of single replies, by the number of their step."""


@dataclass(frozen=True, slots=True)
class Exported:
    """One line of a file that `taskmem export` wrote."""

    record: Any

    @property
    def is_header(self) -> bool:
        return word(self.record, "format") == "taskmem"

    @property
    def is_end(self) -> bool:
        return word(self.record, "record") == "end"


@dataclass(frozen=True, slots=True)
class Skipped:
    """Something that was left out. `bad` marks a fault, as opposed to there being nothing to store."""

    reason: str
    bad: bool = True


Found: TypeAlias = tuple[int, Run | Exported | Skipped]
"""An item of a file with the line where it starts."""
