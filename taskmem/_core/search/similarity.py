"""Judges the candidates that the index found: is each relevant at all, and which fits best?

Relevance asks only whether two situations are about the same thing. The score adds what one summed
vector blurs: the words of each part, the latest calls, and whether a candidate's call suits the query.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import exp, hypot, log
from typing import NamedTuple

from taskmem._core.model.policy import Retrieve
from taskmem._core.model.situation import Situation, start_and_end
from taskmem._core.storage.vectors import content_cosine, weighted_texts
from taskmem._core.text.keywords import keywords, overlap, shapes

_TERM_CHARS = 400
# A lone message is embedded whole and unmixed, which leaves its words less to add.
_OPENING_WORDS = 0.25
# A call that fits the query this well ties with a reply in words, which has no fit to measure.
_NEUTRAL_FIT = 1.05
_VOTE_TEMPERATURE = 0.1

_RESULT_LIFT = 0.3
_SAME_TOPIC = 0.2
_STRANGER_SCALE = 0.7
_NAME_RELEVANCE = 0.4


class Candidate(NamedTuple):
    situation: Situation
    nearness: float
    """The inner product of its vector with the query's."""
    tools: tuple[str, ...] = ()
    action: str = ""
    """What the agent did, as text."""
    kind: str = ""
    """Candidates of one kind vote together."""


class Match(NamedTuple):
    relevance: float
    """From 0 to 1, like a cosine. The floors for steps and for notes apply to it."""
    score: float
    """What candidates are ordered by: their nearness, with bonuses on the same scale."""


class _Profile(NamedTuple):
    """What comparisons need of a situation, worked out once."""

    request: frozenset[str]
    observation: frozenset[str]
    previous: frozenset[str]
    """The terms of the agent's previous turn."""
    talk: frozenset[str]
    """Those, and the request's."""
    calls: tuple[str, ...]
    """The last two turns that called tools."""
    opening: bool
    """One text is all there is: a first message, a plain query or a note."""
    result_share: float
    """How much of the vector's content is a tool result, from 0 to 1."""


def match(query: Situation, candidates: Sequence[Candidate], settings: Retrieve) -> list[Match]:
    """One match for each candidate, in their order."""
    ours = _profile(query)
    undone = ours.request - keywords(" ".join(query.trail))
    relevances, scores = [], []
    for situation, nearness, tools, action, _ in candidates:
        theirs = _profile(situation)
        score = nearness + settings.keyword_weight * _wording(ours, theirs)
        score += settings.trail_weight * _same_calls(ours.calls, theirs.calls)
        name = keywords(tools[0] if tools else "")
        named = len(name & undone) / max(len(name), 1)
        if tools:
            score += settings.action_weight * _fit(ours, theirs, _terms(action), named)
        content = content_cosine(nearness, query.trail, situation.trail)
        relevances.append(_relevance(ours, theirs, content, named))
        scores.append(score)
    votes = _votes([candidate.kind for candidate in candidates], scores)
    return [
        Match(relevance, score + settings.vote_weight * vote)
        for relevance, score, vote in zip(relevances, scores, votes, strict=True)
    ]


def _relevance(ours: _Profile, theirs: _Profile, content: float, named: float) -> float:
    """The cosine of what two situations say, corrected to mean the same at any point of an episode.

    It rises with `named`, the share of the candidate's tool name that the request asks for.
    """
    if ours.opening or theirs.opening:
        # A lone message has nothing to match the tool result that dilutes the other vector.
        content *= 1 + _RESULT_LIFT * max(ours.result_share, theirs.result_share)
    elif ours.calls[-1:] != theirs.calls[-1:] and overlap(ours.request, theirs.request) < _SAME_TOPIC:
        # Another tool and another request: what is alike is most likely the look of the data.
        content *= _STRANGER_SCALE
    return min(1.0, max(0.0, content + _NAME_RELEVANCE * named * (1 - content)))


def _wording(ours: _Profile, theirs: _Profile) -> float:
    requests = overlap(ours.request, theirs.request)
    if ours.opening:
        return _OPENING_WORDS * requests
    observations = overlap(ours.observation, theirs.observation)
    return requests + observations + overlap(ours.previous, theirs.previous) / 2


def _same_calls(ours: tuple[str, ...], theirs: tuple[str, ...]) -> float:
    return ((ours[-1:] == theirs[-1:]) + (ours == theirs)) / 2


def _fit(ours: _Profile, theirs: _Profile, action: frozenset[str], named: float) -> float:
    """A call echoes the words that prompted it. It fits where those words recur, or its tool is asked for.

    A first message names the tool that ends its task, which is seldom the one to start with.
    """
    talk = _share(action & theirs.talk, ours.talk)
    observation = _share(action & theirs.observation, ours.observation)
    return talk + observation / 2 + (0.0 if ours.opening else named) - _NEUTRAL_FIT


def _share(cues: frozenset[str], words: frozenset[str]) -> float:
    """The share of the cues that are among the words, drawn towards a half while there are few."""
    return (len(cues & words) + 0.5) / (len(cues) + 1)


def _votes(kinds: Sequence[str], scores: Sequence[float]) -> list[float]:
    """Raises the best of each kind of action to the soft maximum of its kind's scores.

    The bonus fades for the rest of the kind, so that a common action cannot crowd out a nearer, rarer one.
    """
    best: dict[str, float] = {}
    for kind, score in zip(kinds, scores, strict=True):
        best[kind] = max(score, best.get(kind, score))
    shares = [
        exp((score - best[kind]) / _VOTE_TEMPERATURE) for kind, score in zip(kinds, scores, strict=True)
    ]
    totals = dict.fromkeys(best, 0.0)
    for kind, share in zip(kinds, shares, strict=True):
        totals[kind] += share
    return [share * _VOTE_TEMPERATURE * log(totals[kind]) for kind, share in zip(kinds, shares, strict=True)]


@lru_cache(maxsize=1024)
def _profile(situation: Situation) -> _Profile:
    weights = list(weighted_texts(situation).values())
    request, previous = _terms(situation.request), _terms(situation.previous)
    return _Profile(
        request=request,
        observation=_terms(situation.observation),
        previous=previous,
        talk=request | previous,
        calls=tuple(filter(None, situation.trail))[-2:],
        opening=len(weights) == 1,
        result_share=situation.after_tool * (weights[0] / hypot(*weights)) ** 2,
    )


@lru_cache(maxsize=2048)
def _terms(text: str) -> frozenset[str]:
    text = start_and_end(text, _TERM_CHARS)
    return keywords(text) | shapes(text)
