"""The records that are searched and served: steps, notes and rules."""

import functools
from dataclasses import dataclass, field

from taskmem._core.model.records import NoteKind, Provenance, Status
from taskmem._core.model.situation import Context, Situation, situation_of
from taskmem._core.storage.rows import USES, Tags
from taskmem._core.storage.schema.base import Judgement, Message, Stored, StoredVerdict

# An opening such as "Hi" is shared by any number of episodes; its record remembers the latest.
EPISODES_A_STEP = 16
VERDICTS_A_STEP = 16


@dataclass(frozen=True, kw_only=True)
class Credited(Stored):
    """A record that can be served, and so credited or blamed."""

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
    failed: bool = False
    """Whether its newest result is the call's own fault."""
    verdicts: tuple[Judgement, ...] = ()
    outcomes: dict[str, StoredVerdict] = field(default_factory=dict)
    """A copy of the outcomes of its latest episodes, so that recall need not read them."""
    concluded: float = 0.0
    """When the newest of `outcomes` came, if the step was the whole of each of those episodes."""
    ends: tuple[str, ...] = ()
    """Episodes whose last step this was at some add: how a history without an id finds its episode."""
    labels: tuple[str, ...] = ()
    """Hashes of its episodes' tags, so that recall need not read them."""
    pending: bool = False
    """The critic was due, and has not answered yet."""

    def tags(self) -> Tags:
        failed_in = week_of(self.scope.key, self.changed or self.created) if self.failed else ""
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
    """The steps that it rests on, in the latest of the runs for it."""
    status: Status = "learned"
    episode_id: str = ""
    """Only in format 2: the run that a lesson was drawn from. The migration reads it, and clears it."""
    updated: float = 0.0
    """When the distiller last changed it."""
    merged: tuple[str, ...] = ()
    """The ids of the rules that were merged into it. The runs for them are runs for it."""
    judged: bool = True
    tentative: bool = False
    general: bool = False
    """It holds for every kind of task, so it is served first where the playbook does not fit."""
    stale: bool = False
    """A run behind it has been removed, so the distiller's next call words it anew."""
    flagged: bool = False
    run_labels: tuple[str, ...] = ()
    """Hashes of the tags of the runs for it."""
    tools: tuple[str, ...] = ()
    """The tools that it tells the agent to call."""
    masked: bool = False
    """Its distiller saw no personal value that is hidden from its readers."""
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
    advice: str = ""
    """For a quote, the hash by which the same advice from another run is known."""
    labels: dict[str, str] = field(default_factory=dict)
    """The tags of its run."""
    reach: str = ""
    """The key of the scope in which a rejection holds, which is its reviewer's."""

    def tags(self) -> Tags:
        is_first = self.status == "approved" or (self.general and self.status == "learned")
        first, stale = (self.scope.key if flag else "" for flag in (is_first, self.stale))
        return {"rejected_in": self.reach, "first_in": first, "stale_in": stale, USES: self.source_ids}

    @property
    def ids(self) -> tuple[str, ...]:
        """Every id by which an episode may name it."""
        return (self.id, *self.merged)

    @functools.cached_property
    def situation(self) -> Situation:
        return situation_of_text(self.text)


def week_of(scope_key: str, at: float) -> str:
    """Errors are tagged by week, so that finding the latest does not read them all."""
    return f"{scope_key} {at // (7 * 86_400):.0f}"


def situation_of_text(text: str) -> Situation:
    return situation_of(Context(task=text, request=text), ())
