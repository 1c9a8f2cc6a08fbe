"""Judges the candidates that the index found: is each relevant at all, and which fits best?"""

from collections.abc import Sequence
from functools import lru_cache
from math import exp, hypot, log
from typing import NamedTuple

from taskmem._core.keywords import keywords, overlap, shapes, unspaced
from taskmem._core.policy import Retrieve
from taskmem._core.situation import Situation, ends
from taskmem._core.vectors import content_cosine, weighted_texts

_TERM_CHARS = 400
_PREVIOUS_WEIGHT = 0.5
_OPENING_KEYWORDS = 0.125
_CUE_BASELINE = 0.75
_NAME_WEIGHT = 0.75
_NAME_RELEVANCE = 0.25
_UNSPACED_SCALE = 1.5
_VOTE_TEMPERATURE = 0.06


class Candidate(NamedTuple):
    situation: Situation
    nearness: float
    """The inner product of its vector with the query's."""
    tools: tuple[str, ...] = ()
    action: str = ""


class Match(NamedTuple):
    relevance: float
    """From 0 to 1, like a cosine. The floors for steps and for notes apply to it."""
    score: float
    """What candidates are ordered by, on about the same scale."""


class _Profile(NamedTuple):
    """What comparisons need of a situation, worked out once."""

    task: frozenset[str]
    request: frozenset[str]
    observation: frozenset[str]
    previous: frozenset[str]
    unspaced: frozenset[str]
    """The keywords of the task and request that are in a script without spaces."""
    calls: tuple[str, ...]
    """The last two turns that called tools."""
    opening: bool
    """One text is all there is: a first message, a plain query or a note."""
    observed: float
    """How much of the vector's content is the observation, from 0 to 1."""


def match(query: Situation, candidates: Sequence[Candidate], settings: Retrieve) -> list[Match]:
    """One match for each candidate, in their order."""
    ours = _profile(query)
    said = ours.request | ours.previous
    undone = ours.request - keywords(" ".join(query.trail))
    keyword_weight = settings.keyword_weight * (_OPENING_KEYWORDS if ours.opening else 1)
    scale = 1 + settings.keyword_weight * (2 + _PREVIOUS_WEIGHT) + settings.trail_weight
    relevances, scores = [], []
    for candidate in candidates:
        theirs = _profile(candidate.situation)
        content = content_cosine(candidate.nearness, query.trail, candidate.situation.trail)
        score = candidate.nearness + keyword_weight * _shared_words(ours, theirs)
        score += settings.trail_weight * (ours.calls == theirs.calls)
        asked = 0.0
        if candidate.tools:
            name = keywords(candidate.tools[0])
            asked = len(name & undone) / max(len(name), 1)
            score += settings.action_weight * (_cued(candidate, said) + _NAME_WEIGHT * asked)
        relevances.append(_relevance(ours, theirs, content, asked))
        scores.append(score / scale)
    support = _support([candidate.tools[:1] for candidate in candidates], scores)
    return [
        Match(relevance, score + settings.vote_weight * backing)
        for relevance, score, backing in zip(relevances, scores, support, strict=True)
    ]


def _relevance(ours: _Profile, theirs: _Profile, content: float, asked: float) -> float:
    """The cosine of what two situations say, corrected to mean the same at any point of an episode."""
    if ours.opening != theirs.opening:
        content /= max(1 - (theirs if ours.opening else ours).observed ** 2, 0.36) ** 0.25
    elif not ours.opening and ours.calls[-1:] != theirs.calls[-1:] and ours.task.isdisjoint(theirs.task) and ours.request.isdisjoint(theirs.request):
        content -= ours.observed * theirs.observed * overlap(ours.observation, theirs.observation) * 0.75
    content += _NAME_RELEVANCE * asked * (1 - content)
    return min(1.0, max(0.0, content, _UNSPACED_SCALE * overlap(ours.unspaced, theirs.unspaced)))


def _shared_words(ours: _Profile, theirs: _Profile) -> float:
    return (
        overlap(ours.observation, theirs.observation)
        + overlap(ours.request, theirs.request)
        + _PREVIOUS_WEIGHT * overlap(ours.previous, theirs.previous)
    )


def _cued(candidate: Candidate, said: frozenset[str]) -> float:
    """A call echoes some words of the talk that led to it. Are those words here too? Below 0 if few are."""
    theirs, action = _profile(candidate.situation), _terms(candidate.action)
    cues = (action & theirs.request) | (action & theirs.previous)
    return (len(cues & said) + 0.5) / (len(cues) + 1) - _CUE_BASELINE


def _support(kinds: Sequence[tuple[str, ...]], scores: Sequence[float]) -> list[float]:
    """A soft vote: 0 for a lone kind of action, more the more candidates nearly as good as its best share it."""
    groups: dict[tuple[str, ...], list[float]] = {}
    for kind, score in zip(kinds, scores, strict=True):
        groups.setdefault(kind, []).append(score / _VOTE_TEMPERATURE)
    votes = {}
    for kind, group in groups.items():
        best = max(group)
        votes[kind] = _VOTE_TEMPERATURE * log(sum([exp(score - best) for score in group]))
    return [votes[kind] for kind in kinds]


@lru_cache(maxsize=1024)
def _profile(situation: Situation) -> _Profile:
    weights = list(weighted_texts(situation).values())
    task, request = _terms(situation.task), _terms(situation.request)
    return _Profile(
        task=task,
        request=request,
        observation=_terms(situation.observation),
        previous=_terms(situation.previous),
        unspaced=frozenset() if situation.request.isascii() else unspaced(request),
        calls=tuple(filter(None, situation.trail))[-2:],
        opening=len(weights) == 1,
        observed=weights[0] / hypot(*weights),
    )


@lru_cache(maxsize=2048)
def _terms(text: str) -> frozenset[str]:
    text = ends(text, _TERM_CHARS)
    return keywords(text) | shapes(text)
