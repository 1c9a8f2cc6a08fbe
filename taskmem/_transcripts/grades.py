"""Reads whether an imported run succeeded: from its own fields, a trace's scores, or a file of grades."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from taskmem._core.errors import InputError
from taskmem._core.history.parse import first
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._transcripts.fields import decoded, field, headed, heading, id_of, mapping, word
from taskmem._transcripts.found import Options, Skipped
from taskmem._transcripts.values import COLLECTIONS, NO_COLUMNS, values

_TRUTHS = ("success", "resolved", "is_correct", "correct", "passed", "pass", "succeeded", "successful")
_GRADES = (
    *("reward", "reward_info.reward", "score", "correctness", "is_success", "is_resolved", "solved"),
    *("grade", "rating", "stars", "outcome", "verdict", "thumbs"),
)
_SCALES = ("out_of", "max_score", "max_rating")
_COMMENTS = ("comment", "comments", "feedback", "critique", "correction")
# The names of a trace's scores on which higher is surely better, the most telling first.
_GOOD_SCORES = (
    *(*_TRUTHS, *_GRADES, "accuracy", "exact_match", "task_success", "task_completion", "answer_correctness"),
    *("user_feedback", "user_score", "user_rating", "feedback", "thumbs_up", "helpfulness", "quality"),
)
_LIKE_A_SCORE = re.compile(
    r"(?:^|_)(?:scores?|rewards?|grade[ds]?|ratings?|stars|success(?:ful)?|(?:in)?correct(?:ed|ness)?|passed"
    r"|failed|failure|wrong|accuracy|quality|thumbs|utility|won|liked|helpful(?:ness)?|csat)(?:_|$)"
)
_LIKE_A_TRUTH = ("label", "result", "status", "eval", "evaluation", "judgement", "judgment", "judge")
_NO_GRADES = ("request", "response", "body", "request_body", "response_body", "usage")
_YES = re.compile(
    "true|yes|y|t|pass|passed|success|succeeded|correct|right|good|ok|up|thumbs[ _-]up|positive|resolved"
    "|[👍✓✔✅是对]|正确|wahr|vrai|verdadero|verdadeiro|vero|истина"
)
_NO = re.compile(
    "false|no|n|f|fail|failed|failure|incorrect|wrong|bad|down|thumbs[ _-]down|negative|unresolved"
    "|[👎✗✘❌否错]|错误|falsch|faux|falso|ложь"
)
_BLANK = {"", "null", "none", "nan", "n/a", "na", "-", "#n/a"}
# Three digits after a comma may be thousands, so that spelling is refused.
_NUMBER = re.compile(
    r"([+-]?(?:\d+,(?:\d{1,2}|\d{4,})|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?))"
    r" ?(?:(%)|(stars?)|(?:/|of|out of) ?(\d+))?"
)
_SCALE = re.compile(r"\((?:[01] ?(?:[-–]|to)|out of|/) ?([1-9]\d{0,2})\)")
_IDS = ("trace_id", "run_id", "episode_id", "id", "instance_id", "session_id", "conversation_id")
_OR_ANOTHER = "or name another field with --outcome-field, or give --no-outcome."


class UnclearGradeError(InputError):
    """A file's grades are ambiguous. The import skips the rest of the file, and suggests an option to set."""


class Score(NamedTuple):
    """One of several named grades on a run. `trusted` says that higher is better, whatever the name."""

    name: str
    value: Any
    comment: str = ""
    trusted: bool = False


class _Rating(Verdict):
    """A score from a field named `rating`, where a 1 by itself may be the best mark or the worst."""


def grade_fields(options: Options) -> set[str]:
    """Return the names, in snake case, of the fields that may hold a run's grade, its scale or a comment."""
    grades = [options.outcome.removeprefix("not:")] if options.outcome else (*_TRUTHS, *_GRADES, *_SCALES)
    names = (*grades, *([options.comment] if options.comment else _COMMENTS))
    return set() if options.outcome == "" else {heading(name.partition(".")[0]) for name in names}


def outcome_of(given: Mapping[str, Any], options: Options) -> Verdict | None:
    """Return the outcome that a row of an imported file gives its run, or None if it gives none.

    It is read from the field that --outcome-field names, or else from usual ones such as `success` and
    `score`.
    """
    if options.outcome == "":
        return None
    row = headed(given)
    if not (options.comment or options.outcome) and _is_grade(row.get("feedback")):
        row.setdefault("thumbs", row.pop("feedback"))  # "feedback": "good" is a grade, and no comment.
    if options.outcome:
        name = options.outcome.removeprefix("not:")
        verdict = _turned(_grade(field(row, name), name, _stated_scale(name, given, options)), options)
    else:
        verdict = _by_usual_names(row, given, options)
        if not options.graded and row.keys().isdisjoint((*_TRUTHS, *_GRADES, "reward_info")):
            _refuse_look_alikes(given)
    remarks = [field(row, options.comment)] if options.comment else [row.get(name) for name in _COMMENTS]
    said = (one.strip() for one in remarks if isinstance(one, str) and one.strip().lower() not in _BLANK)
    verdict = replace(verdict, comment="\n".join(dict.fromkeys(said)) or verdict.comment)
    return None if verdict == Verdict() else verdict


def _by_usual_names(row: Mapping[str, Any], given: Mapping[str, Any], options: Options) -> Verdict:
    """Return a run's outcome from fields with usual names: yes-or-no ones such as `passed`, and a score.

    The run failed if any of them says so, since `success` may only mean that nothing crashed. `given` is the
    row as the file has it, and `row` is the same with its keys in snake case.
    """
    truths = [truth for name in _TRUTHS if (truth := _truth(name, row.get(name))) is not None]
    cells = {name: field(row, name) if "." in name else row.get(name) for name in _GRADES}
    # Beside a plain yes or no, a field that is no grade is ignored.
    verdicts = [
        _grade(cell, name, _stated_scale(name, given, options))
        for name, cell in cells.items()
        if cell is not None and (not truths or name == "reward" or _is_grade(cell))
    ]
    verdict = next((found for found in verdicts if found != Verdict()), Verdict())
    is_poor = bool(truths and verdict.out_of) and succeeded(verdict) is False
    has_failed = is_poor or False in (*truths, *(found.correctness for found in verdicts))
    if truths or has_failed:
        return Verdict(not has_failed, verdict.score, verdict.comment, out_of=verdict.out_of)
    return verdict


def _stated_scale(name: str, row: Mapping[str, Any], options: Options) -> float | None:
    """Return the best possible score for the grade in the field `name`, or None if nothing states it.

    It comes from a column title such as `Rating (1-5)`, a field such as `max_score`, or --out-of.
    """
    headings = (_SCALE.search(str(key)[:200]) for key in row if heading(key) == heading(name))
    fields = (_grade(value, key).score for key, value in row.items() if heading(key) in _SCALES)
    return next(filter(None, (*(found and int(found[1]) for found in headings), *fields)), options.out_of)


def scored(scores: Sequence[Score], options: Options) -> Verdict | None:
    """Return a run's outcome from its named scores, such as `accuracy` and `toxicity`.

    The score that --outcome-field names decides, or else the first of those known to measure success. If
    there is no such score, the verdict only lists the scores in its comment.
    """
    if options.outcome == "" or not scores:
        return None
    usual = (*_GOOD_SCORES, *(heading(score.name) for score in scores if score.trusted))
    for name in [heading(options.outcome.removeprefix("not:"))] if options.outcome else usual:
        same = [score for score in scores if heading(score.name) == name]
        if given := [_grade(score.value, name, options.out_of) for score in same if _is_grade(score.value)]:
            comment = " ".join(dict.fromkeys(filter(None, (score.comment for score in same))))
            verdict = given[0] if len(set(given)) == 1 else _mean(given)
            return replace(_turned(verdict, options), comment=comment)
    said = (f"{score.name} {score.value}: {score.comment}".removesuffix(": ") for score in scores)
    return Verdict(comment="\n".join(said))


def _mean(grades: Sequence[Verdict]) -> Verdict:
    """Average grades on the first scale that any of them states. A pass is the top score, and a fail 0."""
    best = next((one.out_of for one in grades if one.out_of), None)

    def on_that_scale(one: Verdict) -> float:
        if one.score is None:
            return bool(one.correctness) * (best or 1)
        return one.score * best / one.out_of if best and one.out_of else one.score

    return Verdict(score=fmean(map(on_that_scale, grades)), out_of=best)


def score_in(row: Mapping[str, Any]) -> Score | None:
    """Return the score in a row of Langfuse's scores or LangSmith's feedback, or None for another row."""
    name = word(row, "key") or word(row, "name")
    if not name or row.keys().isdisjoint(("value", "score", "string_value")):
        return None
    is_word = word(row, "data_type").upper() in ("CATEGORICAL", "BOOLEAN")
    cells = (row.get("string_value") if is_word else None, row.get("score"), row.get("value"))
    return Score(name, next((cell for cell in cells if cell not in (None, "")), None), word(row, "comment"))


def _grade(given: Any, name: str, out_of: float | None = None) -> Verdict:
    """Read a word such as `pass` as correctness, or a number as a score. `out_of` is the default scale."""
    if isinstance(given := decoded(given), dict):
        inner = {key: value for key, value in headed(given).items() if not isinstance(value, dict)}
        if found := outcome_of({"score": inner.get("value"), **inner}, Options(out_of=out_of, graded=True)):
            return found
    text = unicodedata.normalize("NFKC", str(given)[:400]).strip().lower()
    text = text.replace("\u2212", "-").rstrip("\ufe0f")
    if text in _BLANK:
        return Verdict()
    if (is_good := bool(_YES.fullmatch(text))) or _NO.fullmatch(text):
        return Verdict(score=float(is_good)) if name == "reward" else Verdict(is_good)
    if not (number := _NUMBER.fullmatch(text)):
        cure = f"Write it like 1.0, or null; {_OR_ANOTHER}"
        raise InputError(f"{name} is not a plain number, nor true or false. {cure}")
    score = float(number[1].replace(",", "."))
    best = 100 if number[2] else int(number[4] or 0) or out_of
    best = best or (5 if number[3] or heading(name) == "stars" else None)
    if best and score > best:
        raise InputError(f"{name} is above {best:g}, the best score. Give its true scale with --out-of.")
    return (_Rating if heading(name).endswith("rating") and not best else Verdict)(score=score, out_of=best)


def _truth(name: str, given: Any) -> bool | None:
    if str(given).strip().lower() in _BLANK:
        return None
    if _is_grade(given) and (verdict := _grade(given, name)).score in (None, 0, 1):
        return verdict.correctness if verdict.score is None else bool(verdict.score)
    raise InputError(f"{name} is neither true nor false. Write true, false or null; {_OR_ANOTHER}")


def _is_grade(given: Any) -> bool:
    try:
        verdict = _grade(given, "")
    except InputError:
        return False
    return verdict.correctness is not None or verdict.score is not None


def _turned(verdict: Verdict, options: Options) -> Verdict:
    """Return the verdict, or its opposite if `--outcome-field not:NAME` says that higher is worse."""
    if not (options.outcome or "").startswith("not:"):
        return verdict
    if verdict.score is not None and not (verdict.out_of or 0 <= verdict.score <= 1):
        raise UnclearGradeError(
            f"--outcome-field {options.outcome} cannot turn {verdict.score:g} round without its scale, so "
            "the file is not read further. Give the highest possible score, as in --out-of 5."
        )
    correctness = None if verdict.correctness is None else not verdict.correctness
    score = None if verdict.score is None else round((verdict.out_of or 1) - verdict.score, 9)
    return Verdict(correctness, score, verdict.comment, out_of=verdict.out_of)


def _refuse_look_alikes(row: Mapping[str, Any]) -> None:
    """Raise UnclearGradeError for a field that may be a grade, such as `toxicity_score` or `eval.passed`."""
    objects = {name: mapping(one) for name, one in row.items() if heading(name) not in _NO_GRADES}
    inner = {f"{name}.{key}": value for name, one in objects.items() for key, value in one.items()}
    for name, value in {**row, **inner}.items():
        words = heading(name).replace(".", "_")
        is_scored = _LIKE_A_SCORE.search(words)
        is_candidate = is_scored or words.rpartition("_")[2] in (*_LIKE_A_TRUTH, "ok", "approved", "accepted")
        is_candidate = is_candidate and not isinstance(value, dict) and _is_grade(value)
        if is_candidate and (is_scored or _grade(value, "").score in (None, 0, 1)):
            raise UnclearGradeError(
                f"{name!r} looks like a grade, so the file is not read further. If true or higher is better, "
                f"give --outcome-field {name!r}; if worse, --outcome-field 'not:{name}'; else --no-outcome."
            )


def is_bare(verdict: Verdict) -> bool:
    """Return whether a verdict has a score, but neither a scale nor a correctness."""
    return verdict.score is not None and verdict.correctness is None and not verdict.out_of


def scale_of(verdicts: Iterable[Verdict]) -> int | None:
    """Infer the top of a file's scale from its scores that state none: 5, 10, or None for scores from 0 to 1.

    Raise UnclearGradeError if the scale is in doubt, as when the only scores are 1 and 3.
    """
    bare = list(filter(is_bare, verdicts))
    scores = {verdict.score or 0 for verdict in bare}
    only_lowest_rating = scores == {1} and any(isinstance(verdict, _Rating) for verdict in bare)
    if all(0 <= score <= 1 or score == -1 for score in scores) and not only_lowest_rating:
        return None
    if max(scores) in (5, 10) and min(scores) >= 1:
        return int(max(scores))
    raise UnclearGradeError(
        f"its scores run from {min(scores):g} to {max(scores):g} on a scale that it does not state, so they "
        "are not stored. Give the best possible score, as in --out-of 5, or give --no-outcome."
    )


def on_scale(verdict: Verdict, best: int | None) -> Verdict:
    return Verdict(None, verdict.score, verdict.comment, out_of=best) if is_bare(verdict) else verdict


def read_grades(pieces: Iterator[str], options: Options) -> dict[str, Verdict]:
    """Return the outcomes in a `--grades` file, by the id of their run."""
    grades: dict[str, Verdict | None] = {}
    scores: dict[str, list[Score]] = {}

    def id_in(row: dict[str, Any]) -> Any:
        return first(row, *_IDS) if (named := field(row, options.id)) is None else named

    for line, value in values(pieces, lambda row: len(row) > 1 and id_in(row) is not None):
        try:
            if isinstance(value, Skipped) and value.bad:
                no_ids = "it has no column of ids. Name one with --id-field."
                raise InputError(no_ids if value == NO_COLUMNS else value.reason)
            gathered = first(mapping(value), *COLLECTIONS, "grades", "scores")
            for given in map(mapping, gathered if isinstance(gathered, list) else [value]):
                if (name := id_of(id_in(row := headed(given)))) is None:
                    grades.update(_grades_by_key(given, options))
                elif ("trace_id" in row or "run_id" in row) and (score := score_in(row)):
                    scores.setdefault(name, []).append(score)
                else:
                    grades[name] = outcome_of(given, options) or grades.get(name)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    grades.update({name: scored(listed, options) for name, listed in scores.items()})
    best = scale_of(filter(None, grades.values()))
    return {name: on_scale(verdict, best) for name, verdict in grades.items() if verdict}


def _grades_by_key(given: Mapping[str, Any], options: Options) -> Iterator[tuple[str, Verdict | None]]:
    """Yield the ids and outcomes in SWE-bench's report, or in an object whose keys are ids."""
    is_report = isinstance(given.get("resolved_ids"), list)
    for key, value in given.items():
        if is_report and key in ("resolved_ids", "unresolved_ids") and isinstance(value, list):
            yield from ((str(name), Verdict(key == "resolved_ids")) for name in value)
        elif not is_report and isinstance(value, dict):
            yield key.strip(), outcome_of(value, options)
        elif not is_report:
            yield key.strip(), _grade(value, f"the grade of {key!r:.40}", options.out_of)
