"""The records that are searched and served: steps, notes and rules."""

import functools
from dataclasses import dataclass, field
from typing import Literal

from taskmem._core.model.failures import error_in, names_in_error
from taskmem._core.model.messages import render
from taskmem._core.model.records import NoteKind, Provenance, Status
from taskmem._core.model.situation import Context, Situation, situation_of
from taskmem._core.storage.rows import USES, Tags
from taskmem._core.storage.schema.base import Judgement, Message, Stored, StoredVerdict, episode_row

# An opening such as "Hi" is shared by any number of episodes; its record remembers the latest.
EPISODES_A_STEP = 16
VERDICTS_A_STEP = 16


@dataclass(frozen=True)
class Role:
    """The part that a step played in one episode that has an outcome."""

    kind: Literal["step", "detour", "return", "suspect"] = "step"
    """In a won run, a detour led nowhere and a return ended one. A suspect may be why a run was lost."""
    left: int = 0
    """How many steps the episode took after it, detours aside."""
    then: str = ""
    """What followed a detour or a suspect, if that was no tool result."""


@dataclass(frozen=True)
class Gist:
    """Hashes of what a step advised, and of the request that it answered."""

    advice: str
    request: str


@dataclass(frozen=True, kw_only=True)
class Credited(Stored):
    """A record that can be served, and so credited or blamed."""

    trials: int = 0
    wins: int = 0
    streak: int = 0
    """How many of the latest trials failed in a row."""
    since: float = 0.0
    """When its verdict last changed sides. Episodes that began earlier were served the opposite advice."""
    scrubbed: float = 0.0
    """When forgotten text was last taken out of it. Earlier quotes of it may hold that text."""


@dataclass(frozen=True, kw_only=True)
class StoredStep(Credited):
    table = "steps"
    label = "step"

    episode_id: str
    """The episode that first took the step. Others may share it."""
    parent: str = ""
    context: Context
    lead: tuple[Message, ...] = ()
    action: Message
    results: tuple[Message, ...] = ()
    latest: tuple[Message, ...] = ()
    """The newest results, once the call has turned from failing to working or back."""
    changed: float = 0.0
    """When it last turned. Verdicts from before then were about another result."""
    seen: str = ""
    """A sketch of what its run had observed before `lead`."""
    verdicts: tuple[Judgement, ...] = ()
    outcomes: dict[str, StoredVerdict] = field(default_factory=dict)
    """A copy of the outcomes of its latest episodes, so that recall need not read them."""
    roles: dict[str, Role] = field(default_factory=dict)
    """Its part in each of those episodes."""
    concluded: float = 0.0
    """When the newest of `outcomes` came, if the step was the whole of each of those episodes."""
    ends: tuple[str, ...] = ()
    """Episodes whose last step this was at some add: how a history without an id finds its episode."""
    labels: tuple[str, ...] = ()
    """Hashes of its episodes' tags, so that recall need not read them."""
    pending: bool = False
    """The critic was due, and has not answered yet."""

    def tags(self) -> Tags:
        error = error_in(self.latest or self.results)
        names_something = error and names_in_error(error, render(self.action))
        failed_in = week_of(self.scope.key, self.changed or self.created) if names_something else ""
        said = (
            *(each.verdict for each in self.verdicts),
            *(self.outcomes.values() if self.concluded else ()),
        )
        commented = {"commented": "1"} if any(verdict.comment for verdict in said) else {}
        return {"pending": str(int(self.pending)), "failed_in": failed_in, **commented}

    @functools.cached_property
    def situation(self) -> Situation:
        return situation_of(self.context, self.lead)


@dataclass(frozen=True, kw_only=True)
class StoredNote(Credited):
    table = "notes"
    label = "note"

    text: str
    kind: NoteKind = "fact"
    pinned: bool = False
    importance: float = 0.5
    provenance: Provenance = field(default_factory=Provenance)
    updated: float = 0.0
    replaced_by: str | None = None

    def tags(self) -> Tags:
        return {"pinned": str(self.pinned)}

    @property
    def is_extracted(self) -> bool:
        """Whether a model took it from the conversation that is its source."""
        return (self.provenance.rules_version or "").startswith("extract")

    @functools.cached_property
    def situation(self) -> Situation:
        return situation_of_text(self.text)


@dataclass(frozen=True, kw_only=True)
class StoredRule(Credited):
    table = "rules"
    label = "rule"

    text: str
    source_ids: tuple[str, ...]
    evidence: tuple[str, ...]
    """Every step that the distiller saw. The rule dies with any of them."""
    status: Status = "learned"
    episode_id: str = ""
    """For a lesson, the run that it was drawn from, in the lesson's own scope."""
    steering: str = ""
    """A hash of the guidance, language and form that it was written under."""
    asked: str = ""
    """A sketch of what the user said in that run."""
    tools: tuple[str, ...] = ()
    """The tools that it is about."""
    masked: bool = False
    """Its distiller saw placeholders, and no personal value."""
    reviewed: float = 0.0
    """When a person last decided on it. The fields from here on are set by a review."""
    imported: bool = False
    """The decision came from a playbook, so another playbook may change it."""
    quoted: bool = False
    """It stands for the quote of its first source."""
    reworded: bool = False
    """Its text is a person's own."""
    earlier: tuple[str, ...] = ()
    """Other wordings of the same advice."""
    gists: tuple[Gist, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)
    """The tags of its run."""
    reach: str = ""
    """The key of the scope in which a rejection holds, its reviewer's, or a rewording, its own."""
    recent: dict[str, str] = field(default_factory=dict)
    """By episode's row, what failed in the latest runs that it was served in: "step", "run" or nothing."""

    def tags(self) -> Tags:
        run = {"episode": episode_row(self.scope, self.episode_id)} if self.episode_id else {}
        sought = {"sought_in": self.scope.key} if self.episode_id or self.reviewed else {}
        return {**run, **sought, "holds_in": self.reach, USES: self.evidence}

    @functools.cached_property
    def situation(self) -> Situation:
        return situation_of_text(self.text)


def week_of(scope_key: str, at: float) -> str:
    """Errors are tagged by week, so that finding the latest does not read them all."""
    return f"{scope_key} {at // (7 * 86_400):.0f}"


def situation_of_text(text: str) -> Situation:
    return situation_of(Context(task=text, request=text), ())
