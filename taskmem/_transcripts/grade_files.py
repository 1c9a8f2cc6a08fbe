"""Reads a file that holds only grades, each under the id of its run."""

from collections.abc import Iterator, Mapping
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.values import first
from taskmem._core.model.verdict import Verdict
from taskmem._transcripts.fields import field, headed, id_of, mapping
from taskmem._transcripts.found import Options, Skipped
from taskmem._transcripts.grades import Score, grade, outcome_of, score_in, scored
from taskmem._transcripts.scales import on_scale, scale_of
from taskmem._transcripts.tables import NO_COLUMNS, records
from taskmem._transcripts.values import COLLECTIONS

_IDS = ("trace_id", "run_id", "episode_id", "id", "instance_id", "session_id", "conversation_id")
_NO_IDS = "it has no column of ids. Name one with --id-field."


def read_grades(pieces: Iterator[str], options: Options) -> dict[str, Verdict]:
    """The grades by id, from rows, named scores, or one object that maps ids to grades."""
    grades: dict[str, Verdict | None] = {}
    scores: dict[str, list[Score]] = {}

    def id_in(row: dict[str, Any]) -> Any:
        return first({**row, "": field(row, options.id or "")}, "", *_IDS)

    for line, value in records(pieces, lambda row: len(row) > 1 and id_in(row) is not None):
        try:
            if isinstance(value, Skipped) and value.bad:
                raise InputError(_NO_IDS if value == NO_COLUMNS else value.reason)
            gathered = first(mapping(value), *COLLECTIONS, "grades", "scores")
            for given in map(mapping, gathered if isinstance(gathered, list) else [value]):
                if (name := id_of(id_in(row := headed(given)))) is None:
                    grades.update(_by_id(given, options))
                elif ("trace_id" in row or "run_id" in row) and (score := score_in(row)):
                    scores.setdefault(name, []).append(score)
                else:
                    grades[name] = outcome_of(given, options)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    grades.update({name: scored(listed, options) for name, listed in scores.items()})
    best = scale_of(filter(None, grades.values()))
    return {name: on_scale(verdict, best) for name, verdict in grades.items() if verdict}


def _by_id(given: Mapping[str, Any], options: Options) -> dict[str, Verdict | None]:
    if isinstance(given.get("resolved_ids"), list):  # SWE-bench's report.
        lists = ((won, given.get(key)) for won, key in ((False, "unresolved_ids"), (True, "resolved_ids")))
        return {str(name): Verdict(won) for won, names in lists if isinstance(names, list) for name in names}
    return {
        name.strip(): outcome_of(one, options)
        if isinstance(one, dict)
        else grade(one, f"the grade of {name!r:.40}", options.out_of)
        for name, one in given.items()
    }
