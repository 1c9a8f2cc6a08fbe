"""Gives each score of formats 1 and 2 an explicit scale.

Those releases guessed the scale from a project's highest score, so a 4 among scores up to 5 was 4 out of 5.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

from taskmem._core.model.verdict import Verdict
from taskmem._core.storage.schema import Judgement, StoredEpisode, StoredStep

# Earlier releases took a score of up to 1.5 for one from 0 to 1 with a bonus, and read scales of 5 and more.
_UNIT_LIMIT, _LEAST_SCALE, _STARS, _MOST_STARS = 1.5, 3.5, 5.0, 10
_UNKNOWN_SCALE = 0.0
_Group = tuple[str | None, str, float | None]
"""The scores that shared a scale: one project's verdicts, or its outcomes, with the same `out_of`."""


class Scores:
    """Infers the scale of old scores, such as 4 out of 5, from all the scores of a project.

    Call `survey` with every step and run, and then `settled` with each.
    """

    def __init__(self) -> None:
        self._groups: dict[_Group, list[float]] = defaultdict(list)
        self._surveyed: set[tuple[float, float | None, float | None]] = set()

    def survey(self, record: StoredStep | StoredEpisode) -> None:
        for each in _judgements(record):
            if each.verdict.correctness is None and each.verdict.score is not None:
                self._groups[_group(record, each.verdict)].append(each.verdict.score)
                self._surveyed.add((each.at, each.verdict.score, each.verdict.out_of))

    def settled(self, record: StoredStep | StoredEpisode) -> tuple[Judgement, ...]:
        """Return a step's verdicts or a run's outcomes, with a scale on each score that `survey` saw."""
        return tuple(
            replace(each, verdict=_settled(each.verdict, self._scales.get(_group(record, each.verdict))))
            if (each.at, each.verdict.score, each.verdict.out_of) in self._surveyed
            else each
            for each in _judgements(record)
        )

    @cached_property
    def _scales(self) -> dict[_Group, tuple[float, bool]]:
        """The inferred top of the scale for each set of old scores, and whether that top is an outlier.

        In 0.2, 0.9, 7 the 7 is an outlier, since most of the scores are from 0 to 1.
        """
        scales = {}
        for group, scores in self._groups.items():
            top, stated = max(scores), group[2]
            if stated is None and top > _UNIT_LIMIT:
                best = max(top, _STARS) if top >= _LEAST_SCALE else _UNKNOWN_SCALE
                scales[group] = (best, _has_stray(scores, best))
            elif stated is not None and _has_stray(scores, stated):
                scales[group] = (stated, True)
        return scales


def _judgements(record: StoredStep | StoredEpisode) -> tuple[Judgement, ...]:
    return record.verdicts if isinstance(record, StoredStep) else record.outcomes


def _group(record: StoredStep | StoredEpisode, verdict: Verdict) -> _Group:
    return record.scope.project, record.kind_name, verdict.out_of


def _has_stray(scores: list[float], best: float) -> bool:
    """Whether these scores are really on a 0 to 1 scale, so that the apparent top, `best`, is an outlier.

    Most must be at most 1, and must not look like low star ratings: 1 may be one star, but 0.9 is not.
    """
    are_ratings = best <= _MOST_STARS and not any(0 < score < 1 for score in scores)
    return best != 1 and 2 * sum(score <= 1 for score in scores) > len(scores) and not are_ratings


def _settled(verdict: Verdict, scale: tuple[float, bool] | None) -> Verdict:
    """Return an old verdict with `out_of` or `correctness` set, so that its score keeps its old meaning.

    `scale` is the top of the inferred scale and whether that top is an outlier, or None if none was inferred.
    """
    if verdict.correctness is not None or (score := verdict.score) is None:
        return verdict
    best, is_stray = scale or (verdict.out_of, False)
    if best is not None and not (is_stray and score <= 1):
        return replace(verdict, out_of=best)
    is_unreadable = -1 < score < 0 or 1 < score <= _UNIT_LIMIT
    return replace(verdict, out_of=None, correctness=score > 0 if is_unreadable else None)
