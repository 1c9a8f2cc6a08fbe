"""The one vector under which a situation is stored and searched for.

It has two parts: what the situation says, as a weighted sum of its texts' embeddings, and how the agent
got there, as a hash of the tools called. Stored vectors depend on every constant here, so these are not
part of the policy, and changing one means re-indexing.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from taskmem._core.model.protocols import Vector
from taskmem._core.model.situation import Situation, start_and_end
from taskmem._core.storage.gauge import Gauge, signs
from taskmem._core.text.keywords import fragments, keywords
from taskmem._core.text.languages import has_english

Embed = Callable[[Sequence[str]], Awaitable[Mapping[str, Vector]]]
"""A function from texts to their unit-length embeddings, by text."""

TRAIL_DIMENSIONS = 64
_TRAIL_SHARE = 0.15
_REQUEST_WEIGHT = 0.5
_TASK_WEIGHT = 0.25
# Embedding is most of a step's cost, and the ends of a tool result say what kind of result it is.
_RESULT_CHARS = 256
# Two wordings of a request share fewer words than meaning, so their words count for this much more.
_KEYWORD_GAIN = 1.25
_LEAST_OWN = 0.02
# Up to this share of a batch's requests in another language is no reason to change the embedder.
_STRAY = 0.1
_COURTESY_CHARS = 100
_COURTESIES = keywords(
    "yes yeah yep ok okay sure fine good great right correct sounds thanks thank much go ahead proceed "
    "continue confirm done hi hello hey help need status result success successful true false null none "
    "what which why how recommend suggest think advise best option idea else more next now tell explain mean "
    "one any other all try again 推荐 建议 "
    "谢谢 对 行 嗯 继续 确认 成功 完成"
)


async def vectorise(
    situations: Sequence[Situation], embed: Embed, gauge: Gauge | None, query: bool = False
) -> list[Vector]:
    """Return a vector for each situation: its embedding, followed by `TRAIL_DIMENSIONS` numbers for the tools
    called.

    A vector to store has length 1. With `query` it is scaled so that its inner products match the default
    model's.
    """
    parts = [weighted_texts(situation) for situation in situations]
    embedded = await embed([text for weights in parts for text in weights])
    trust = {text: await gauge.trust(text, vector) if gauge else 1.0 for text, vector in embedded.items()}
    legible = {text: _legible(text, vector, trust[text]) for text, vector in embedded.items()}
    vectors = []
    for situation, texts in zip(situations, parts, strict=True):
        rows = np.array([legible[text] for text in texts])
        weights = np.array(list(texts.values()), np.float32)
        content = _content(rows, weights / weights.sum(), gauge.common(texts) if gauge else None, query)
        if query and gauge:
            gains = [_KEYWORD_GAIN + trust[text] * (gauge.gain - _KEYWORD_GAIN) for text in texts]
            content *= np.average(gains, weights=weights)
        trail = _trail_vector(situation.trail)
        vectors.append(np.concatenate([(1 - _TRAIL_SHARE) ** 0.5 * content, _TRAIL_SHARE**0.5 * trail]))
    requests = {situation.request for situation in situations}
    unread = [request for request in requests if not trust.get(request, 1) and not has_english(request)]
    if gauge and len(unread) > _STRAY * len(requests):
        gauge.tell()
    return vectors


def weighted_texts(situation: Situation) -> dict[str, float]:
    """Return the texts to embed for a situation (observation, request and task), each with its weight."""
    observation = situation.observation
    if situation.after_tool:
        observation = start_and_end(observation, _RESULT_CHARS)
    weights: dict[str, float] = {}
    for text, weight in (
        (observation, 1.0),
        (situation.request, _REQUEST_WEIGHT),
        (situation.task, _TASK_WEIGHT),
    ):
        weights[text] = weights.get(text, 0.0) + weight * substance(text)
    return weights


def content_cosine(nearness: float, one: tuple[str, ...], other: tuple[str, ...]) -> float:
    """Return how alike the texts of two situations are, from the inner product of their vectors.

    `one` and `other` are the tools that each had called. Their share of the inner product is taken out.
    """
    return (nearness - _TRAIL_SHARE * float(_trail_vector(one) @ _trail_vector(other))) / (1 - _TRAIL_SHARE)


def substance(text: str) -> float:
    """Return how much a text says, from 0.1 to 1. "Yes, thanks" gets 0.1, as any conversation may hold it."""
    if len(text) > _COURTESY_CHARS:
        return 1.0
    return min(1.0, max(0.1, len(keywords(text) - _COURTESIES) / 2))


def _content(rows: Vector, weights: Vector, common: Vector | None, query: bool) -> Vector:
    """Return the weighted sum of embeddings.

    For a query, first remove `common`, the directions that all texts share.
    """
    if common is not None:
        shared = rows @ common.T @ common
        own = min(1.0, float(weights @ np.linalg.norm(rows - shared, axis=1)))
        if own > _LEAST_OWN:
            # A plain sum would add up what the texts share, and so dilute what they say.
            said = _unit(weights @ (rows - shared))
            return said / own if query else _unit(own * said + (1 - own**2) ** 0.5 * _unit(weights @ shared))
    return _unit(weights @ rows)


def _legible(text: str, embedding: Vector, trust: float) -> Vector:
    """Mix a hash of the text's words into its embedding, as far as the model cannot read its language.

    A model gives all unreadable texts much the same vector, and the hash tells them apart.
    """
    if trust == 1 or not (pieces := fragments(text)):
        return embedding
    return _unit(trust * embedding + (1 - trust) * _hashed(pieces, len(embedding)))


@lru_cache(maxsize=2048)
def _trail_vector(trail: tuple[str, ...]) -> Vector:
    calls = ["", *filter(None, trail)]
    latest = _feature(f"turn {trail[-1:]}") + _feature(f"turns {trail[-2:]}") + _feature(f"call {calls[-1]}")
    return _unit(latest + _feature(*sorted(set(calls))))


@lru_cache(maxsize=2048)
def _feature(*terms: str) -> Vector:
    return _hashed(dict.fromkeys(terms, 1.0), TRAIL_DIMENSIONS)


def _hashed(terms: Mapping[str, float], dimension: int) -> Vector:
    """Return a unit vector for a weighted set of terms. Two such vectors are as alike as their sets."""
    return _unit(np.array(list(terms.values()), np.float32) @ signs(terms, dimension))


def _unit(vector: Vector) -> Vector:
    return (vector / max(float(vector @ vector) ** 0.5, 1e-12)).astype(np.float32, copy=False)
