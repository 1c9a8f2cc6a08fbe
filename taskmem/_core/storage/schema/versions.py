"""The history of a playbook. A version holds only what it changed, so earlier states come from undoing."""

from dataclasses import dataclass

from taskmem._core.model.records import Cause, Change
from taskmem._core.storage.schema.base import Stored
from taskmem._core.storage.schema.served import StoredRule


@dataclass(frozen=True)
class StoredEdit:
    """What one version did to one rule. Its texts are emptied if they may tell of a run that was removed."""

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
    """The rows of the runs that began to teach with this version."""
    taken_back: tuple[str, ...] = ()
    """For a rollback, the rows of the runs that no longer teach."""
