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
    """The user who shared this record with its project. It has no effect on who may read it."""

    @cached_property
    def key(self) -> str:
        """A hash of the user and the project, with which this scope's rows are tagged."""
        return "root" if self.is_root else digest(json.dumps([self.user, self.project]))[:16]

    @cached_property
    def namespace(self) -> str:
        """The text hashed into this scope's ids. It has the author, so no two authors share a record."""
        return digest(self.key, self.author)[:16] if self.author else self.key

    @property
    def owner(self) -> str | None:
        """The user that a record came from, if that is known."""
        return self.user or self.author

    @property
    def shared(self) -> "Scope":
        """The scope for a run that is added with `share=True`: the project, with this user as author."""
        if self.project is None:
            raise InputError("Sharing gives a run to a project. Name one: scoped(project=...), or --project.")
        return Scope(None, self.project, None if self.owner == ANONYMOUS else self.owner)

    @property
    def readers(self) -> "Scope":
        """This scope without its author. Rules learned from several authors' runs are stored there."""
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
        """The keys of the scopes in `wider`."""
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
    """Raise `InputError` unless `name` is valid as a user's name, a project's name or a run's id."""
    if not isinstance(name, str) or not name.strip() or len(name) > 512 or clean(name) != name:
        raise InputError(f"{label} must be text of 1 to 512 characters without NUL, not {name!r:.60}.")
