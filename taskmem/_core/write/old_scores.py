"""Settles what the scores of formats 1 and 2 meant. Those releases read a score by the highest around it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal, TypeAlias

from taskmem._core.model.scope import Scope
from taskmem._core.model.verdict import Verdict
from taskmem._core.storage.schema import Judgement, StoredEpisode, StoredStep

Judged: TypeAlias = Literal["verdict", "outcome"]
Scales: TypeAlias = Mapping[str, tuple[float, bool]]
"""By `_group`, the best possible score, and whether that was a stray one among scores from 0 to 1."""

# Earlier releases took a score of up to 1.5 for one from 0 to 1 with a bonus, and read scales of 5 and more.
_UNIT_LIMIT, _LEAST_SCALE, _STARS, _MOST_STARS = 1.5, 3.5, 5.0, 10
_UNKNOWN_SCALE = 0.0


def scales_of(records: Iterable[StoredStep | StoredEpisode]) -> Scales:
    """The scales of those groups of scores that do not yet state what they mean."""
    groups: dict[tuple[str, float | None], list[float]] = defaultdict(list)
    for record in records:
        judged, judgements = _judgements(record)
        for verdict in (each.verdict for each in judgements):
            if verdict.correctness is None and verdict.score is not None:
                groups[_group(record.scope, judged, verdict), verdict.out_of].append(verdict.score)
    scales = {}
    for (group, stated), scores in groups.items():
        top = max(scores)
        if stated is None and top > _UNIT_LIMIT:
            best = max(top, _STARS) if top >= _LEAST_SCALE else _UNKNOWN_SCALE
            scales[group] = (best, _has_stray(scores, best))
        elif stated is not None and _has_stray(scores, stated):
            scales[group] = (stated, True)
    return scales


def settled_step(step: StoredStep, scales: Scales) -> StoredStep:
    outcomes = {name: _settled(each, step.scope, "outcome", scales) for name, each in step.outcomes.items()}
    return replace(step, verdicts=_all_settled(step, scales), outcomes=outcomes)


def settled_episode(episode: StoredEpisode, scales: Scales) -> StoredEpisode:
    return replace(episode, outcomes=_all_settled(episode, scales))


def _judgements(record: StoredStep | StoredEpisode) -> tuple[Judged, tuple[Judgement, ...]]:
    return ("verdict", record.verdicts) if isinstance(record, StoredStep) else ("outcome", record.outcomes)


def _group(scope: Scope, judged: Judged, verdict: Verdict) -> str:
    """Names the scores that were read together: a project's on steps, or on runs, with the same `out_of`."""
    return f"{Scope(project=scope.project).key} {judged} {verdict.out_of and float(verdict.out_of)}"


def _has_stray(scores: list[float], best: float) -> bool:
    """Whether most scores are from 0 to 1, and cannot be low ratings: 1 may be one star, but 0.9 is not."""
    are_ratings = best <= _MOST_STARS and not any(0 < score < 1 for score in scores)
    return best != 1 and 2 * sum(score <= 1 for score in scores) > len(scores) and not are_ratings


def _all_settled(record: StoredStep | StoredEpisode, scales: Scales) -> tuple[Judgement, ...]:
    judged, judgements = _judgements(record)
    return tuple(
        replace(each, verdict=_settled(each.verdict, record.scope, judged, scales)) for each in judgements
    )


def _settled(verdict: Verdict, scope: Scope, judged: Judged, scales: Scales) -> Verdict:
    """The verdict with what its score meant stated in it, so that no other score can change that again."""
    if verdict.correctness is not None or (score := verdict.score) is None:
        return verdict
    best, is_stray = scales.get(_group(scope, judged, verdict), (verdict.out_of, False))
    if best is not None and not (is_stray and score <= 1):
        return replace(verdict, out_of=best)
    is_unreadable = -1 < score < 0 or 1 < score <= _UNIT_LIMIT
    return replace(verdict, out_of=None, correctness=score > 0 if is_unreadable else None)
