"""The records that are searched and served: steps, notes and rules."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from taskmem._core.model.records import CheckResult, NoteKind, Provenance, Status
from taskmem._core.model.situation import Context, Situation, situation_of
from taskmem._core.model.tags import joined_labels, label_of
from taskmem._core.storage.rows import USES, Tags
from taskmem._core.storage.schema.base import Judgement, Message, Stored, StoredVerdict, episode_row
from taskmem._core.storage.schema.ledger import StoredEpisode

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
    label = "step"
    groups = (("results", "latest", "changed", "failed"), ("pending",))
    lists = ("verdicts", "episodes")
    judgements = "verdicts"
    derived = ("outcomes", "concluded", "labels")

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
    pending: bool = False
    """The critic was due, and has not answered yet."""
    episodes: tuple[str, ...] = ()
    """The latest episodes that took it, and the latest of those with an outcome."""

    outcomes: dict[str, StoredVerdict] = field(default_factory=dict)
    """By episode, how those ended, the newest last. The fields from here on are read from the episodes."""
    concluded: float = 0.0
    """When the newest of `outcomes` came, if the step was the whole of each of those episodes."""
    labels: tuple[str, ...] = ()
    """Hashes of its episodes' tags."""

    def tags(self) -> Tags:
        failed_in = week_of(self.scope.key, self.changed or self.created) if self.failed else ""
        is_commented = any(each.verdict.comment for each in self.verdicts)
        return {"pending": "1" * self.pending, "failed_in": failed_in, "commented": "1" * is_commented}

    def sharers(self) -> tuple[str, ...]:
        """Where very many have taken it, it does not know them all."""
        names = (
            dict.fromkeys((self.episode_id, *self.episodes)) if len(self.episodes) < EPISODES_A_STEP else ()
        )
        return tuple(episode_row(self.scope, name) for name in names)

    @functools.cached_property
    def episode_rows(self) -> tuple[str, ...]:
        """The rows of the episodes that it names."""
        judges = (name for each in self.verdicts for name in each.episodes[-1:])
        names = dict.fromkeys((self.episode_id, *self.episodes, *judges))
        return tuple(episode_row(self.scope, name) for name in names)

    def in_runs(self, episodes: Sequence[StoredEpisode]) -> "StoredStep":
        """The step with what these of its episodes say of it."""
        own = [each for each in episodes if self.id in each.steps]
        ended = sorted((each for each in own if each.outcomes), key=lambda each: each.outcomes[-1].at)
        is_whole = bool(ended) and all(len(each.steps) == 1 for each in ended)
        found: dict[str, Any] = {
            "outcomes": {each.episode_id: each.outcome for each in ended[-EPISODES_A_STEP:]},
            "concluded": ended[-1].outcomes[-1].at if is_whole else 0.0,
            "labels": joined_labels(*(label_of(each.labels) for each in own)),
        }
        return (
            self
            if all(getattr(self, name) == value for name, value in found.items())
            else replace(self, **found)
        )

    @functools.cached_property
    def situation(self) -> Situation:
        return situation_of(self.context, self.lead)


@dataclass(frozen=True, kw_only=True)
class StoredNote(Credited):
    label = "note"

    text: str
    kind: NoteKind = "fact"
    pinned: bool = False
    importance: float = 0.5
    provenance: Provenance = field(default_factory=Provenance)
    updated: float = 0.0
    replaced_by: str | None = None

    def tags(self) -> Tags:
        return {"pinned": "1" * self.pinned}

    @property
    def is_extracted(self) -> bool:
        """Whether a model took it from the conversation that is its source."""
        return (self.provenance.rules_version or "").startswith("extract")

    @functools.cached_property
    def situation(self) -> Situation:
        return situation_of_text(self.text)


@dataclass(frozen=True, kw_only=True)
class StoredRule(Credited):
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
    check: CheckResult = "unchecked"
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

    def own_keys(self) -> tuple[str, ...]:
        """A distiller that drops a learned rule must not take a review with it that it has not seen."""
        return (self.id, f"{self.id}.reviewed") if self.reviewed else (self.id,)

    def lead_over(self, before: Stored | None) -> int:
        """A review wins over all that the distiller writes meanwhile."""
        return 1000 if isinstance(before, StoredRule) and self.reviewed != before.reviewed else 1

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
