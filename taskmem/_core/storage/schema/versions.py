"""The history of a playbook. A version holds only what it changed, so earlier states come from undoing."""

from dataclasses import dataclass

from taskmem._core.model.records import Cause, Change
from taskmem._core.storage.schema.base import Stored
from taskmem._core.storage.schema.served import StoredRule


@dataclass(frozen=True)
class StoredEdit:
    """One version's change to one rule.

    Its texts are blanked if they may reveal a run that has been forgotten.
    """

    id: str
    change: Change
    text: str = ""
    why: str = ""
    before: StoredRule | None = None


@dataclass(frozen=True, kw_only=True)
class StoredVersion(Stored):
    label = "version"

    cause: Cause
    edits: tuple[StoredEdit, ...] = ()
    runs: tuple[str, ...] = ()
    """The record ids of the runs from which this version was learned."""
    taken_back: tuple[str, ...] = ()
    """For a rollback, the record ids of the runs that it set aside."""
