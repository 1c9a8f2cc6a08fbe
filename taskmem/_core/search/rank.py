"""Finds the steps near a situation, and orders those that are relevant to it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from math import log1p
from typing import NamedTuple

from taskmem._core.model.actions import is_command, kind_of
from taskmem._core.model.messages import render
from taskmem._core.model.policy import Policy, Retrieve
from taskmem._core.model.protocols import Vector
from taskmem._core.model.scope import Scope
from taskmem._core.model.situation import Situation
from taskmem._core.model.tags import has_label
from taskmem._core.search.rarity import rare_cosines
from taskmem._core.search.rejected import Rejections
from taskmem._core.search.similarity import Candidate, Match, match
from taskmem._core.search.why import OTHER_TAGS, RETIRED, Stop, Why
from taskmem._core.storage.masking import Masker
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.schema import Credited, StoredStep
from taskmem._core.storage.standing import (
    is_admitted,
    is_retired,
    judged_at,
    runs_of,
    standing,
    usefulness,
    went_well,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.keywords import keywords, overlap
from taskmem._core.text.sketch import from_text, sketch

# An LLM that guides the choice is shown this many times `top_k` steps.
_SHORTLIST = 3
_KEYWORD_POOL = 200
_WIDEST_POOL = 280
WIDER_POOLS = (1000, 4000)
"""How far a search goes on where it may serve only some of what it finds."""
_TIE = 0.08
_DIRECTNESS = 0.2
# Enough to put a judged step ahead of an equally near one, too little to outweigh nearness.
_VERDICT_BONUS = 0.01
_OUTCOME_BONUS = 0.003


@dataclass(frozen=True)
class Query:
    scope: Scope
    situation: Situation
    vector: Vector
    seen: int
    """A sketch of what the run observed before this situation."""
    taken: Collection[str]
    """The steps of the asking history, which the agent can see."""
    policy: Policy
    tools: Collection[str] | None = None
    """The tools on offer, if known."""
    label: str = ""
    """Stands for the tags that a run must have."""
    rejected: Rejections = field(default_factory=Rejections)
    why: Why | None = None
    masker: Masker = field(kw_only=True)

    @property
    def count(self) -> int:
        settings = self.policy.retrieve
        return settings.top_k * (_SHORTLIST if settings.strategy == "llm" else 1)

    def may_serve(self, step: StoredStep) -> bool:
        return not self.stop(step)

    def stop(self, step: StoredStep) -> Stop | None:
        if step.id in self.taken and not step.verdicts:
            return Stop("duplicate", "It is a step of this very conversation.")
        if not is_admitted(step, self.policy):
            retired = is_retired(step, self.policy.manage)
            return RETIRED if retired else Stop("status", "The policy's store.admit leaves it out.")
        return None if has_label(step.labels, self.label) else OTHER_TAGS

    def passes(self, item: Credited, stop: Stop | None) -> bool:
        """Whether nothing stops the item. An explanation notes it either way."""
        if self.why is not None:
            self.why.note(item, stop)
        return not stop

    def can_do(self, tools: Collection[str]) -> bool:
        return self.tools is None or all(tool in self.tools for tool in tools)


class Near(NamedTuple):
    step: StoredStep
    situation: Situation
    nearness: float


class Shared(IntEnum):
    """What a step's situation has word for word in common with the asking one. Each includes those above."""

    NOTHING = 0
    OBSERVATION = 1
    TASK = 2
    """The task, and all that the asking run has seen: tasks that open alike may turn out to differ."""
    HISTORY = 3
    """The step's run had seen nothing more."""


class Ranked(NamedTuple):
    step: StoredStep
    relevance: float
    fit: float
    """How alike the two situations are."""
    score: float
    """The fit, with what the step's record adds."""
    shared: Shared


def nearest(tx: Transaction, query: Query) -> list[Near]:
    """The candidates. There are more of them where look-alikes may be hiding a better step."""
    settings = query.policy.retrieve
    limit = max(settings.candidates, 2 * query.count)
    if settings.strategy == "keyword":  # The index knows only vectors, so words get more to choose from.
        limit = max(limit, _KEYWORD_POOL)
    for wanted in (limit, max(limit, _WIDEST_POOL), *(WIDER_POOLS if query.label else ())):
        hits = tx.search(StoredStep, query.vector, query.scope.recalls, wanted)
        near = [Near(step, step.situation, nearness) for step, nearness in hits if query.may_serve(step)]
        if len(hits) < wanted or hits[-1][1] < settings.floor:
            break
        if (len(near) >= limit or not query.label) and (wanted > _WIDEST_POOL or not _crowded(query, near)):
            break
    if query.why is not None:
        for step, nearness in hits[:_WIDEST_POOL]:
            query.why.note(step, query.stop(step), nearness=nearness)
    return near[: max(limit, _WIDEST_POOL)]


def rank(query: Query, near: Sequence[Near]) -> list[Ranked]:
    """All the candidates, best first."""
    settings = query.policy.retrieve
    matches = _matches(query.situation, near, settings)
    history = [0.0] * len(near)
    if settings.history_weight and settings.strategy != "semantic" and query.seen:
        theirs = [from_text(each.step.seen) | sketch(each.situation.observation) for each in near]
        ours = query.seen | sketch(query.situation.observation)
        pairs = zip(near, theirs, rare_cosines(ours, theirs), strict=True)
        history = [alike - _unfounded(each.step, seen, ours) for each, seen, alike in pairs]
    ranked = []
    for each, found, alike in zip(near, matches, history, strict=True):
        fit, shared = found.score + settings.history_weight * alike, _shared(query, each)
        # A won run that has seen exactly what this one has is the one to follow, whatever the records say.
        retraces = shared == Shared.HISTORY and standing(each.step) == "run_succeeded"
        score = fit + _merit(each.step, settings) + retraces
        ranked.append(Ranked(each.step, found.relevance, fit, score, shared))
    return sorted(ranked, key=lambda each: (-round(each.score, 3), -judged_at(each.step), each.step.id))


def _shared(query: Query, near: Near) -> Shared:
    if near.situation.observation != query.situation.observation:
        return Shared.NOTHING
    seen = from_text(near.step.seen)
    if near.situation.task != query.situation.task or query.seen & ~seen:
        return Shared.OBSERVATION
    return Shared.HISTORY if seen == query.seen else Shared.TASK


def _unfounded(step: StoredStep, theirs: int, ours: int) -> float:
    """A command echoes what its run had seen. This is the share of those cues that the asking run lacks."""
    cues = sketch(step.action.content) & theirs if is_command(step.action) else 0
    return (cues & ~ours).bit_count() / (cues.bit_count() + 1)


def _crowded(query: Query, near: Sequence[Near]) -> bool:
    if len(near) < query.count:
        return True
    signs = [went_well(each.step) for each in near]
    # Where the candidates all but tie, only what the run has seen tells its next command.
    ties = near[0].nearness - near[-1].nearness < _TIE
    if False in signs and signs.count(True) < query.count:
        return True
    if query.seen:
        return ties and any(is_command(each.step.action) for each in near)
    return ties and any(tools_of(each.step) for each in near)  # First calls hide what such runs did later.


def _matches(query: Situation, near: Sequence[Near], settings: Retrieve) -> list[Match]:
    if settings.strategy == "keyword":
        return [_by_words(query, each.situation) for each in near]
    candidates = [
        Candidate(situation, nearness, tools_of(step), render(step.action), _vote(step))
        for step, situation, nearness in near
    ]
    matches = match(query, candidates, settings)
    if settings.strategy == "semantic":
        return [Match(found.relevance, each.nearness) for found, each in zip(matches, near, strict=True)]
    return matches


def _vote(step: StoredStep) -> str:
    """Calls of one tool support each other, unless they went badly. Commands differ in their objects."""
    return step.id if went_well(step) is False or is_command(step.action) else kind_of(step.action)


def _by_words(query: Situation, situation: Situation) -> Match:
    observed = overlap(keywords(query.observation), keywords(situation.observation))
    asked = overlap(keywords(query.request), keywords(situation.request))
    shared = (2 * observed + asked) / 3
    # Rewordings share far fewer words than meaning; the root lets one floor serve every strategy.
    return Match(shared**0.5, shared)


def _merit(step: StoredStep, settings: Retrieve) -> float:
    """Of two commands that led to a win, the one with fewer steps left is less likely to be a detour.

    Failures of the runs that were served a step say little against it if a critic judged it right.
    """
    useful = max(usefulness(step), 0.0) if standing(step) == "right" else usefulness(step)
    judged = _VERDICT_BONUS if step.verdicts else _OUTCOME_BONUS * any(run.won for run in runs_of(step))
    left = min((run.role.left for run in runs_of(step) if run.won and is_command(step.action)), default=0)
    judged -= _DIRECTNESS * log1p(left)
    return judged + settings.usefulness_weight * useful
