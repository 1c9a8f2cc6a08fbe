"""Settles the scale of a file's scores before any is stored: 1 is the best of 1 and the worst of 5."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace

from taskmem._core.model.verdict import Verdict
from taskmem._transcripts.found import Found, Run
from taskmem._transcripts.grades import Rating, UnclearGradeError

_FULL_MARKS = (5, 10)
_HELD_IN_MEMORY = 16_000_000


def with_scale(found: Iterable[Found]) -> Iterator[Found]:
    """The same items. From the first score without a scale on, they wait for the end of the file."""
    bare: set[Verdict] = set()
    with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY) as waiting:
        count = 0
        for line, item in found:
            if isinstance(item, Run):
                given = filter(is_bare, (item.outcome, *item.verdicts.values()))
                bare.update(replace(verdict, comment=None) for verdict in given if verdict)
            if bare:
                pickle.dump((line, item), waiting)
                count += 1
            else:
                yield line, item
        best = scale_of(bare)
        notes = [f"the scores are read as out of {best}. If they are not, give --out-of."] if best else []
        waiting.seek(0)
        for _ in range(count):
            line, item = pickle.load(waiting)
            if isinstance(item, Run):
                verdicts = {step: on_scale(verdict, best) for step, verdict in item.verdicts.items()}
                outcome = item.outcome and on_scale(item.outcome, best)
                item = replace(item, outcome=outcome, verdicts=verdicts, notes=(*item.notes, *notes))
            yield line, item


def is_bare(verdict: Verdict | None) -> bool:
    """Whether a verdict consists of a score whose scale nobody has stated."""
    return bool(verdict and verdict.score is not None and verdict.correctness is None and not verdict.out_of)


def scale_of(verdicts: Iterable[Verdict]) -> int | None:
    """The full mark that a file's bare scores show, or None if they lie from 0 to 1. In doubt it asks."""
    bare = list(filter(is_bare, verdicts))
    scores = {verdict.score or 0 for verdict in bare}
    only_lowest_rating = scores == {1} and any(isinstance(verdict, Rating) for verdict in bare)
    if all(0 <= score <= 1 or score == -1 for score in scores) and not only_lowest_rating:
        return None
    if max(scores) in _FULL_MARKS and min(scores) >= 1:
        return int(max(scores))
    span = f"from {min(scores):g} to {max(scores):g}" if len(scores) > 1 else f"of {min(scores):g}"
    raise UnclearGradeError(
        f"it has scores {span} on a scale that it does not state, so they are not stored. "
        "Give the best possible score, as in --out-of 5, or give --no-outcome."
    )


def on_scale(verdict: Verdict, best: int | None) -> Verdict:
    return Verdict(None, verdict.score, verdict.comment, out_of=best) if is_bare(verdict) else verdict
