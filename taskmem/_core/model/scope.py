"""The three ways to select stored records: by user and project, by their run's tags, and by date."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from math import inf
from typing import NamedTuple
from uuid import UUID

from taskmem._core.errors import InputError
from taskmem._core.model.protocols import Where
from taskmem._core.text.strings import clean, digest

ANONYMOUS = "(anonymous)"
"""The user of wrapper and proxy traffic that names none."""


@dataclass(frozen=True)
class Scope:
    """Who owns a record: a user, a project, a user within a project, or nobody (the root scope)."""

    user: str | None = None
    project: str | None = None
    author: str | None = None
    """The user who shared this record with its project. It has no effect on who may read it."""

    @cached_property
    def key(self) -> str:
        """A hash of the user and project, or "root" for neither, which records carry for filtering."""
        return "root" if self.is_root else digest(json.dumps([self.user, self.project]))[:16]

    @cached_property
    def namespace(self) -> str:
        """The text hashed into record ids so that they differ between users and between projects.

        It covers `author`, the user who shared a run, so two users who share one run get separate records.
        """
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
        """This scope without `author` (who shared a run), so that all sharers' runs feed the same rules."""
        return Scope(self.user, self.project)

    @property
    def is_root(self) -> bool:
        return self.user is None and self.project is None

    @property
    def wider(self) -> tuple["Scope", ...]:
        """The scopes that a recall draws on: this one, its user's, its project's, and the global one."""
        return tuple(dict.fromkeys((self, Scope(self.user), Scope(project=self.project), Scope())))

    @cached_property
    def recalls(self) -> tuple[str, ...]:
        """The storage keys that a recall searches: this user in this project, each alone, and neither."""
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
        """Return this scope with a user or project added. Raise InputError if it has a different one."""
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


MOST_TAGS = 32
TAG_CHARS = 256
_LABELS_A_STEP = 64


def checked_tags(tags: object) -> dict[str, str]:
    """Return a caller's tags as strings, sorted by name. Numbers and UUIDs are converted."""
    if not isinstance(tags, Mapping | None):
        raise InputError(f'tags must be a dict of strings, such as {{"agent": "billing"}}, not {tags!r:.60}.')
    if len(given := tags or {}) > MOST_TAGS:
        raise InputError(f"tags is past the limit of {MOST_TAGS}. Keep those that you filter or split by.")
    texts = {name: str(v) if isinstance(v, int | float | UUID) else v for name, v in given.items()}
    for pair in texts.items():
        if not all(isinstance(t, str) and t.strip() and len(t) <= TAG_CHARS and clean(t) == t for t in pair):
            raise InputError(
                f"A tag's name and value must be text of 1 to {TAG_CHARS} characters, not {pair!r:.80}."
            )
    return dict(sorted(texts.items()))


def parse_tags(pairs: Iterable[str]) -> dict[str, str]:
    """Return a dict of tags from strings such as "agent=billing", from a command line or a header."""
    split = [pair.partition("=") for pair in pairs]
    if odd := [name for name, sign, _ in split if not sign]:
        raise InputError(f"Write a tag as NAME=VALUE, such as agent=billing, not {odd[0]!r:.60}.")
    return checked_tags({name.strip(): value.strip() for name, _, value in split})


def label_of(tags: Mapping[str, str]) -> str:
    """Return a run's label, which its steps store for filtering: a hash of each tag, joined by spaces."""
    return " ".join(sorted(digest(*pair)[:10] for pair in tags.items()))


def joined_labels(*labels: str) -> tuple[str, ...]:
    """Return the last 64 distinct labels, where a label is the hashed tags of one run.

    A step stores the label of each run that contains it, and there may be any number of those runs.
    """
    return tuple(dict.fromkeys(filter(None, labels)))[-_LABELS_A_STEP:]


def has_label(labels: Iterable[str], wanted: str) -> bool:
    """Whether one of `labels` has every tag in `wanted`. A label is a run's hashed tags, joined by spaces."""
    return not wanted or any(set(wanted.split()) <= set(label.split()) for label in labels)


class Period(NamedTuple):
    """A range of time in seconds since the Unix epoch, from `since` up to but not including `before`."""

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
