"""Who may read and change a record."""

import json
from dataclasses import dataclass
from functools import cached_property

from taskmem._core.errors import InputError
from taskmem._core.model.protocols import Where
from taskmem._core.text.strings import clean, digest

ANONYMOUS = "(anonymous)"
"""The user of wrapper and proxy traffic that names none."""


@dataclass(frozen=True)
class Scope:
    """A user, a project, both, or neither, which is the root."""

    user: str | None = None
    project: str | None = None
    author: str | None = None
    """The user who gave a project its record. It changes nothing about who may read it."""

    @cached_property
    def key(self) -> str:
        """The tag on this scope's rows."""
        return "root" if self.is_root else digest(json.dumps([self.user, self.project]))[:16]

    @cached_property
    def namespace(self) -> str:
        """What ids are derived from. Two authors never share a record, so each can be erased alone."""
        return digest(self.key, self.author)[:16] if self.author else self.key

    @property
    def owner(self) -> str | None:
        """The user that a record came from, if that is known."""
        return self.user or self.author

    @property
    def shared(self) -> "Scope":
        """Where the runs go that this view gives to its project."""
        if self.project is None:
            raise InputError("Sharing gives a run to a project. Name one: scoped(project=...), or --project.")
        return Scope(None, self.project, None if self.owner == ANONYMOUS else self.owner)

    @property
    def readers(self) -> "Scope":
        """This scope without its author. What is learned from several authors' runs belongs to it."""
        return Scope(self.user, self.project)

    @property
    def is_root(self) -> bool:
        return self.user is None and self.project is None

    @property
    def wider(self) -> tuple["Scope", ...]:
        """The scopes whose records a recall may use, narrowest first."""
        return tuple(dict.fromkeys((self, Scope(self.user), Scope(project=self.project), Scope())))

    @cached_property
    def recalls(self) -> tuple[str, ...]:
        """The keys of those scopes."""
        return tuple(scope.key for scope in self.wider)

    @property
    def listed(self) -> Where:
        return {} if self.is_root else {"scope": self.recalls}

    @property
    def owned(self) -> Where:
        return {} if self.is_root else {"scope": [self.key]}

    def sees(self, other: "Scope") -> bool:
        return self.is_root or other.key in self.recalls

    def owns(self, other: "Scope") -> bool:
        is_author = other.author is not None and (other.author, other.project) == (self.user, self.project)
        return self.is_root or other.key == self.key or is_author

    def narrowed(self, user: str | None, project: str | None) -> "Scope":
        """This scope with a user or a project added. A view cannot switch to someone else."""
        for label, given, held in (("user", user, self.user), ("project", project, self.project)):
            if given is not None:
                check_name(label, given)
                if held not in (None, given):
                    raise InputError(f"This view already has a {label}. Call scoped() on the root memory.")
        return Scope(user or self.user, project or self.project)


def check_name(label: str, name: object) -> None:
    """Refuse what cannot serve as the name of a user, a project or an episode."""
    if not isinstance(name, str) or not name.strip() or len(name) > 512 or clean(name) != name:
        raise InputError(f"{label} must be text of 1 to 512 characters without NUL, not {name!r:.60}.")
