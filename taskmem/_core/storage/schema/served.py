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
    """A step, note or rule: a record that is served as advice, and gets credit for how the run ends."""

    scrubbed: float = 0.0
    """When forgotten or secret text was last removed from the record.

    Quotes made before then must not be reused.
    """


@dataclass(frozen=True, kw_only=True)
class StoredStep(Credited):
    """One action of an agent, with what led up to it and its tool results.

    Runs that begin alike share steps.
    """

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
    """When the call last turned from failing to working, or back. Older verdicts no longer apply."""
    failed: bool = False
    """Whether its newest result is the call's own fault."""
    verdicts: tuple[Judgement, ...] = ()
    pending: bool = False
    """The critic was due, and has not answered yet."""
    episodes: tuple[str, ...] = ()
    """The ids of the latest runs that took the step, and of the latest such runs with an outcome."""

    outcomes: dict[str, StoredVerdict] = field(default_factory=dict)
    """The outcomes of those runs by their ids, the newest last.

    This field and the next two are read from the runs.
    """
    concluded: float = 0.0
    """When the newest of `outcomes` came, if this was the only step of each of those runs. Otherwise 0."""
    labels: tuple[str, ...] = ()
    """Hashes of its episodes' tags."""

    def tags(self) -> Tags:
        failed_in = week_of(self.scope.key, self.changed or self.created) if self.failed else ""
        is_commented = any(each.verdict.comment for each in self.verdicts)
        return {"pending": "1" * self.pending, "failed_in": failed_in, "commented": "1" * is_commented}

    def sharers(self) -> tuple[str, ...]:
        """Return the record ids of the runs that took the step, or none if too many did for it to list them
        all.
        """
        names = (
            dict.fromkeys((self.episode_id, *self.episodes)) if len(self.episodes) < EPISODES_A_STEP else ()
        )
        return tuple(episode_row(self.scope, name) for name in names)

    @functools.cached_property
    def episode_rows(self) -> tuple[str, ...]:
        """The record ids of all the runs that the step names."""
        judges = (name for each in self.verdicts for name in each.episodes[-1:])
        names = dict.fromkeys((self.episode_id, *self.episodes, *judges))
        return tuple(episode_row(self.scope, name) for name in names)

    def in_runs(self, episodes: Sequence[StoredEpisode]) -> "StoredStep":
        """Return the step with its outcomes and tags filled in from these runs."""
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
        """Whether an LLM took the note from a conversation, as opposed to a caller of `remember`."""
        return (self.provenance.rules_version or "").startswith("extract")

    @functools.cached_property
    def situation(self) -> Situation:
        return situation_of_text(self.text)


@dataclass(frozen=True, kw_only=True)
class StoredRule(Credited):
    label = "rule"

    text: str
    source_ids: tuple[str, ...]
    """The ids of the steps that the rule was learned from, in the latest runs that support it."""
    status: Status = "learned"
    episode_id: str = ""
    """Only in format 2: the run that a lesson was drawn from. The migration reads it, and clears it."""
    updated: float = 0.0
    """When the distiller last changed it."""
    merged: tuple[str, ...] = ()
    """The ids of the rules that were merged into this one. Their evidence counts for it."""
    judged: bool = True
    tentative: bool = False
    general: bool = False
    """It holds for every kind of task, so it is served first where the playbook does not fit."""
    stale: bool = False
    """A run behind the rule has been forgotten, so the distiller's next call rewords the rule."""
    flagged: bool = False
    check: CheckResult = "unchecked"
    run_labels: tuple[str, ...] = ()
    """Hashes of the tags of the runs for it."""
    tools: tuple[str, ...] = ()
    """The tools that it tells the agent to call."""
    masked: bool = False
    """The distiller saw only masked runs when it wrote the rule, so the rule can hold no personal value."""
    reviewed: float = 0.0
    """When a person last decided on it. The fields from here on are set by a review."""
    imported: bool = False
    """The review came from an imported playbook file, so a later import may change it."""
    quoted: bool = False
    """The rule is a person's review of a quote, that of the step `source_ids[0]`."""
    reworded: bool = False
    """A person wrote the rule's text."""
    earlier: tuple[str, ...] = ()
    """Other wordings of the same advice."""
    advice: str = ""
    """For a reviewed quote, the `Example.advice` hash, which recognises the same advice from another run."""
    labels: dict[str, str] = field(default_factory=dict)
    """For a reviewed quote, the tags of its run."""
    reach: str = ""
    """For a rejected rule, the key of the reviewer's scope. The rejection applies throughout that scope."""

    def tags(self) -> Tags:
        is_first = self.status == "approved" or (self.general and self.status == "learned")
        first, stale = (self.scope.key if flag else "" for flag in (is_first, self.stale))
        return {"rejected_in": self.reach, "first_in": first, "stale_in": stale, USES: self.source_ids}

    def own_keys(self) -> tuple[str, ...]:
        """A reviewed rule has a second key, so that a distiller which drops the rule at the same time does
        not remove the review.
        """
        return (self.id, f"{self.id}.reviewed") if self.reviewed else (self.id,)

    def lead_over(self, before: Stored | None) -> int:
        """A review raises the version far more than a distiller's edit, so it wins if both come at once."""
        return 1000 if isinstance(before, StoredRule) and self.reviewed != before.reviewed else 1

    @property
    def ids(self) -> tuple[str, ...]:
        """The rule's id, and the ids of the rules merged into it. A stored run may cite any of them."""
        return (self.id, *self.merged)

    @functools.cached_property
    def situation(self) -> Situation:
        return situation_of_text(self.text)


def week_of(scope_key: str, at: float) -> str:
    """Return a tag for a scope and the week of the time `at`.

    Failed steps carry it, so that recent errors are quick to find.
    """
    return f"{scope_key} {at // (7 * 86_400):.0f}"


def situation_of_text(text: str) -> Situation:
    return situation_of(Context(task=text, request=text), ())
