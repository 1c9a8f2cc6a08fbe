"""Finds a preamble or footer that all similar requests carry, so that it does not make them seem alike."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from taskmem._core.model.situation import Situation
from taskmem._core.text.keywords import keywords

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
    """Return the situation with the `shared` sentences taken out of its texts."""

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
