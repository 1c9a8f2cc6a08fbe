"""Finds the stored steps most like the agent's situation, and ranks them by meaning and by shared words."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import fsum, log, sqrt
from typing import NamedTuple

from taskmem._core.model.messages import Situation
from taskmem._core.model.policy import Policy, Retrieve
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import Reason
from taskmem._core.model.scope import Scope, has_label
from taskmem._core.model.tools import ResultReader
from taskmem._core.storage.embedding import content_cosine
from taskmem._core.storage.masking import Masker
from taskmem._core.storage.runs import is_admitted, judged_at
from taskmem._core.storage.schema import StoredItem, StoredStep
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.words import keywords, overlap, term_counts


class Stop(NamedTuple):
    """The reason why a step, rule or note is left out of the advice."""

    reason: Reason
    detail: str


def stop_for_tools(missing: Iterable[str]) -> Stop | None:
    names = ", ".join(missing)
    return Stop("tool", f"It calls for {names}, which the request does not offer.") if names else None


NOT_APPROVED = Stop("status", 'It is not approved, and retrieve.serve is "approved".')
OTHER_TAGS = Stop("tags", "Its run does not have the tags that were asked for.")


@dataclass
class Entry:
    item: StoredItem
    stop: Stop | None = None
    scores: dict[str, float] = field(default_factory=dict)


class Why(dict[str, Entry]):
    """The steps, rules and notes that one recall considered, by id, each with any reason to leave it out."""

    def note(self, item: StoredItem, stop: Stop | None = None, **scores: float) -> None:
        entry = self.setdefault(item.id, Entry(item))
        entry.stop = stop
        entry.scores.update(scores)


_BREAK = re.compile(r"\n|(?<=[.!?:])\s|(?<=[。！？：])")
_LEAST_CHARS = 40
_LEAST_REQUESTS = 2
_MOST = 0.9


def shared_by_all(query: Situation, stored: Sequence[Situation]) -> frozenset[str]:
    """Return the sentences of the query's request that nearly all of the stored requests contain too."""
    ours = _sentences(query.request)
    others = {each.request for each in stored} - {query.request} if len(ours) > 1 else set()
    if len(others) < _LEAST_REQUESTS:
        return frozenset()
    shared = {line for line in ours if sum(line in other for other in others) >= _MOST * len(others)}
    rest = " ".join(line for line in ours if line not in shared)
    return frozenset(shared if sum(map(len, shared)) >= _LEAST_CHARS and len(keywords(rest)) > 1 else ())


def without(situation: Situation, shared: frozenset[str]) -> Situation:
    """Return the agent's situation (the text to search by) without the boilerplate sentences `shared`."""

    def rest(text: str) -> str:
        lines = _sentences(text)
        return text if shared.isdisjoint(lines) else " ".join(x for x in lines if x not in shared) or text

    return replace(
        situation,
        task=rest(situation.task),
        request=rest(situation.request),
        observation=rest(situation.observation),
        wording=rest(situation.wording),
    )


@lru_cache(maxsize=1024)
def _sentences(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, _BREAK.split(text))))


# An LLM that guides the choice is shown this many times `top_k` steps.
_SHORTLIST = 3
# Where the nearest steps cannot be served, as when nobody judged them, a search goes on to this many.
_WIDER_POOL = 280
# One vector blurs a request of more terms than this, so its words get the wider pool to choose from.
_LONG_REQUEST = 50
_TAGGED_POOLS = (1000, 4000)
# BM25's usual constants: how soon a term's repeats stop counting, and how much a long text is discounted.
_K1, _B = 1.5, 0.75
# What a point of BM25 is worth in cosine, at a `keyword_weight` of 1.
_BM25_POINT = 0.1


@dataclass(frozen=True, kw_only=True)
class Query:
    """The context of one recall: who asks, under which policy, and what limits the advice they may get."""

    scope: Scope
    policy: Policy
    masker: Masker
    read_result: ResultReader
    instructions: str
    """The `instructions_id` of the asking run."""
    taken: Collection[str]
    """The ids of the steps in the asking run's own history."""
    tools: Collection[str] | None = None
    """The tools on offer, if known."""
    label: str = ""
    """A hash of the tags that a run must have to give advice; empty if any run may."""
    why: Why | None = None

    @property
    def count(self) -> int:
        settings = self.policy.retrieve
        return settings.top_k * (_SHORTLIST if settings.strategy == "llm" else 1)

    def stop(self, step: StoredStep) -> Stop | None:
        """Return why a step must not be served however similar it is, or None if it may be."""
        if step.id in self.taken and not (step.verdicts or step.outcomes):
            return Stop("duplicate", "It is a step of this very conversation.")
        if not is_admitted(step, self.policy):
            return Stop("status", "The policy's store.admit leaves it out.")
        return None if has_label(step.labels, self.label) else OTHER_TAGS

    def passes(self, item: StoredItem, stop: Stop | None, **scores: float) -> bool:
        """Return True if `stop`, the reason to leave `item` out of the advice, is None.

        If the caller asked for an explanation, also record the reason and the scores.
        """
        if self.why is not None:
            self.why.note(item, stop, **scores)
        return not stop


class Near(NamedTuple):
    step: StoredStep
    situation: Situation
    nearness: float
    """The inner product of its vector with the query's."""


class Ranked(NamedTuple):
    step: StoredStep
    relevance: float
    """How alike the step's situation is, from 0 to 1. It must reach `retrieve.floor`."""
    score: float
    """What the steps are ordered by: a weighted mean of meaning and wording, of about 1 at most."""


def nearest(tx: Transaction, query: Query, situation: Situation, vector: Vector) -> list[Near]:
    """Return the stored steps nearest to the situation. If too few of them are judged, more are fetched."""
    settings = query.policy.retrieve
    limit = max(settings.candidates, 2 * query.count)
    is_long = not situation.after_tool and _terms(situation).total() > _LONG_REQUEST
    if settings.strategy == "keyword" or (settings.strategy != "semantic" and is_long):
        limit = max(limit, _WIDER_POOL)
    for wanted in (limit, max(limit, _WIDER_POOL), *(_TAGGED_POOLS if query.label else ())):
        hits = tx.search(StoredStep, vector, query.scope.recalls, wanted)
        near = [
            Near(step, step.situation, nearness)
            for step, nearness in hits
            if has_label(step.labels, query.label)
        ]
        judged = sum(bool(each.step.verdicts or each.step.outcomes or each.step.failed) for each in near)
        if len(hits) < wanted or hits[-1][1] < settings.floor or judged >= 2 * query.count:
            break
    if query.why is not None:
        for step, nearness in hits[:_WIDER_POOL]:
            stop = query.stop(step) or Stop("limit", "Nearer steps filled the shortlist.")
            query.why.note(step, stop, nearness=nearness)
    return near[: max(limit, _WIDER_POOL)]


def rank(situation: Situation, near: Sequence[Near], settings: Retrieve) -> list[Ranked]:
    """Sort stored steps by similarity to the query, best first. In a tie, the later-judged step wins.

    The score is cosine plus BM25. BM25 grows with the number of shared terms, so meaning decides between
    short texts, and wording between long ones, which an embedding blurs or cuts off.
    """
    points = _bm25(_terms(situation), [_terms(each.situation) for each in near])
    best = max(points, default=0.0)
    weight = 0.0 if settings.strategy == "semantic" else _BM25_POINT * settings.keyword_weight
    ranked = []
    for each, wording in zip(near, points, strict=True):
        if settings.strategy == "keyword":
            # Rewordings share far fewer words than meaning; the root lets one floor serve every strategy.
            relevance = sqrt(overlap(_keywords(situation), _keywords(each.situation)))
            score = wording / (best or 1.0)
        else:
            cosine = content_cosine(each.nearness, situation.trail, each.situation.trail)
            relevance = min(1.0, max(0.0, cosine))
            score = (each.nearness + weight * wording) / (1 + weight * best)
        ranked.append(Ranked(each.step, relevance, score))
    return sorted(ranked, key=lambda each: (-round(each.score, 3), -judged_at(each.step), each.step.id))


def _keywords(situation: Situation) -> frozenset[str]:
    return keywords(situation.request) | keywords(situation.observation)


def _terms(situation: Situation) -> Counter[str]:
    if situation.after_tool:
        return term_counts(f"{situation.request}\n{situation.observation}")
    return term_counts(situation.wording or situation.observation)


def _bm25(ours: Counter[str], theirs: Sequence[Counter[str]]) -> list[float]:
    """Return each candidate's BM25 score, given the term counts of the query (`ours`) and the candidates.

    A term weighs more the fewer of the candidates have it.
    """
    shared = [ours.keys() & terms.keys() for terms in theirs]
    having = Counter(term for terms in shared for term in terms)
    weight = {term: ours[term] * log((len(theirs) + 1) / (count + 0.5)) for term, count in having.items()}
    all_terms = sum(terms.total() for terms in theirs) or 1
    scores = []
    for terms, common in zip(theirs, shared, strict=True):
        damping = _K1 * (1 - _B + _B * terms.total() * len(theirs) / all_terms)
        scores.append(fsum(weight[term] * terms[term] / (terms[term] + damping) for term in common))
    return scores
