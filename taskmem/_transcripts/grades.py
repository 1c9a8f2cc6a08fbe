"""Reads a run's outcome from its row, or from the named scores that tracing tools attach."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from taskmem._core.errors import InputError
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._transcripts.fields import decoded, field, headed, heading, mapping, word
from taskmem._transcripts.found import Options

_TRUTHS = ("success", "resolved", "is_correct", "correct", "passed", "pass", "succeeded", "successful")
_GRADES = (
    *("reward", "reward_info.reward", "score", "correctness", "is_success", "is_resolved", "solved"),
    *("grade", "rating", "stars", "outcome", "verdict", "thumbs"),
)
_SCALES = ("out_of", "max_score", "max_rating")
_COMMENTS = ("comment", "comments", "feedback", "critique", "correction")
# Of a trace's named scores, those on which higher is surely better, the most telling first.
_GOOD_SCORES = (
    *(*_TRUTHS, *_GRADES, "accuracy", "exact_match", "task_success", "task_completion", "answer_correctness"),
    *("user_feedback", "user_score", "user_rating", "feedback", "thumbs_up", "helpfulness", "quality"),
)
_LIKE_A_SCORE = re.compile(
    r"(?:^|_)(?:scores?|rewards?|grade[ds]?|ratings?|stars|success(?:ful)?|(?:in)?correct(?:ed|ness)?|passed"
    r"|failed|failure|wrong|accuracy|quality|thumbs|utility|won|liked|helpful(?:ness)?|csat)(?:_|$)"
)
_LIKE_A_TRUTH = re.compile(
    r"(?:^|_)(?:label|result|status|eval|evaluation|judge?ment|judge|ok|approved|accepted)$"
)
_NO_GRADES = ("request", "response", "body", "request_body", "response_body", "usage")
_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "t", "pass", "passed", "success", "succeeded", "correct"), True),
    **dict.fromkeys(
        ("right", "good", "ok", "up", "thumbs_up", "positive", "resolved", "👍", "✓", "✔", "✅"), True
    ),
    **dict.fromkeys(("wahr", "vrai", "verdadero", "verdadeiro", "vero", "истина", "是", "对", "正确"), True),
    **dict.fromkeys(
        ("false", "no", "n", "f", "fail", "failed", "failure", "incorrect", "wrong", "bad"), False
    ),
    **dict.fromkeys(("down", "thumbs_down", "negative", "unresolved", "👎", "✗", "✘", "❌"), False),
    **dict.fromkeys(("falsch", "faux", "falso", "ложь", "否", "错", "错误"), False),
}
_OR_ANOTHER = "or name another field with --outcome-field, or give --no-outcome."
_BLANK = {"", "null", "none", "nan", "n/a", "na", "-", "#n/a"}
# Three digits after a comma may be thousands, so that spelling is refused.
_NUMBER = re.compile(
    r"([+-]?(?:\d+,(?:\d{1,2}|\d{4,})|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?))"
    r" ?(?:(%)|(stars?)|(?:/|of|out of) ?(\d+))?"
)
_SCALE = re.compile(r"\((?:[01] ?(?:[-–]|to)|out of|/) ?([1-9]\d{0,2})\)")


class UnclearGradeError(InputError):
    """A file's rows may be graded by a field that we do not know. None of them should be stored unjudged."""


class Score(NamedTuple):
    """One of several grades on a run. `trusted` says that higher is better, whatever its name."""

    name: str
    value: Any
    comment: str = ""
    trusted: bool = False


class Rating(Verdict):
    """A score from a field named `rating`, where a 1 by itself may be the best mark or the worst."""


def grade_fields(options: Options) -> set[str]:
    """The headings of the fields that `outcome_of` reads."""
    if options.outcome == "":
        return set()
    grades = [options.outcome.removeprefix("not:")] if options.outcome else (*_TRUTHS, *_GRADES, *_SCALES)
    names = (*grades, *([options.comment] if options.comment else _COMMENTS))
    return {heading(name.partition(".")[0]) for name in names}


def outcome_of(given: Mapping[str, Any], options: Options) -> Verdict | None:
    """The outcome in the field that the options name, or else in the fields that usually hold one."""
    if options.outcome == "":
        return None
    row = headed(given)
    # "feedback": "good" is a grade, and no comment.
    feedback = None if options.comment or options.outcome else row.get("feedback")
    if _is_grade(feedback):
        row.setdefault("thumbs", row.pop("feedback"))
    remarks = [field(row, options.comment)] if options.comment else [row.get(name) for name in _COMMENTS]
    if options.outcome:
        name = options.outcome.removeprefix("not:")
        verdict = _turned(grade(field(row, name), name, _scale(name, given, options)), options)
    else:
        verdict = _by_usual_names(row, given, options)
        if not options.graded and row.keys().isdisjoint((*_TRUTHS, *_GRADES, "reward_info")):
            _refuse_look_alikes(given)
    said = (one.strip() for one in remarks if isinstance(one, str) and one.strip().lower() not in _BLANK)
    verdict = replace(verdict, comment="\n".join(dict.fromkeys(said)) or verdict.comment)
    return None if verdict == Verdict() else verdict


def _by_usual_names(row: Mapping[str, Any], given: Mapping[str, Any], options: Options) -> Verdict:
    """The first truth with the first grade. `success` may only mean "no crash", so any failure counts."""
    truths = [truth for name in _TRUTHS if (truth := _truth(name, row.get(name))) is not None]
    values = {name: field(row, name) if "." in name else row.get(name) for name in _GRADES}
    # Beside a plain yes or no, another field need not be a grade.
    verdicts = [
        grade(value, name, _scale(name, given, options))
        for name, value in values.items()
        if value is not None and (not truths or name == "reward" or _is_grade(value))
    ]
    verdict = next((found for found in verdicts if found != Verdict()), Verdict())
    is_poor = bool(truths and verdict.out_of) and succeeded(verdict) is False
    if is_poor or False in (*truths, *(found.correctness for found in verdicts)):
        return Verdict(False, verdict.score, verdict.comment, out_of=verdict.out_of)
    return Verdict(True, verdict.score, verdict.comment, out_of=verdict.out_of) if truths else verdict


def _scale(name: str, row: Mapping[str, Any], options: Options) -> float | None:
    """The best score by a heading such as `Rating (1-5)`, a field such as `max_score`, or the option."""
    headings = (_SCALE.search(str(key)[:200]) for key in row if heading(key) == heading(name))
    fields = (grade(value, key).score for key, value in row.items() if heading(key) in _SCALES)
    return next(filter(None, (*(found and int(found[1]) for found in headings), *fields)), options.out_of)


def scored(scores: Sequence[Score], options: Options) -> Verdict | None:
    """The outcome by the most telling score. If none is known to mean success, all become a comment."""
    if options.outcome == "" or not scores:
        return None
    names = [heading(score.name) for score in scores]
    wanted = [heading(options.outcome.removeprefix("not:"))] if options.outcome else _GOOD_SCORES
    trusted = (
        name for name, score in zip(names, scores, strict=True) if score.trusted and not options.outcome
    )
    for name in (*wanted, *trusted):
        same = [score for own, score in zip(names, scores, strict=True) if own == name]
        if given := [grade(score.value, name, options.out_of) for score in same if _is_grade(score.value)]:
            comment = " ".join(dict.fromkeys(filter(None, (score.comment for score in same))))
            numbers = [float(one.correctness if one.score is None else one.score) for one in given]  # type: ignore[arg-type]
            mean = Verdict(score=fmean(numbers), out_of=given[0].out_of)
            verdict = given[0] if len(set(given)) == 1 else mean
            return replace(_turned(verdict, options), comment=comment)
    said = (f"{score.name} {score.value}: {score.comment}".removesuffix(": ") for score in scores)
    return Verdict(comment="\n".join(said))


def score_in(row: Mapping[str, Any]) -> Score | None:
    """A score of Langfuse, or feedback of LangSmith, from its row with headings for keys."""
    name = word(row, "key") or word(row, "name")
    if not name or row.keys().isdisjoint(("value", "score", "string_value")):
        return None
    kind = word(row, "data_type").upper()
    names = ("string_value",) * (kind in ("CATEGORICAL", "BOOLEAN")) + ("score", "value")
    return Score(
        name, next((row[n] for n in names if row.get(n) not in (None, "")), None), word(row, "comment")
    )


def grade(given: Any, name: str, out_of: float | None = None) -> Verdict:
    """A word such as `pass` as correctness, or a number as a score. `out_of` is for one that has no scale."""
    if isinstance(given := decoded(given), dict):
        inner = {key: value for key, value in headed(given).items() if not isinstance(value, dict)}
        if found := outcome_of({"score": inner.get("value"), **inner}, Options(out_of=out_of, graded=True)):
            return found
    text = unicodedata.normalize("NFKC", str(given)[:400]).strip().lower()
    text = text.replace("\u2212", "-").rstrip("\ufe0f")
    if text in _BLANK:
        return Verdict()
    if (said := _WORDS.get(text.replace(" ", "_").replace("-", "_"))) is not None:
        return Verdict(score=float(said)) if name == "reward" else Verdict(said)
    if number := _NUMBER.fullmatch(text):
        score = float(number[1].replace(",", "."))
        best = 100 if number[2] else int(number[4] or 0) or out_of
        best = best or (5 if number[3] or heading(name) == "stars" else None)
        if best and score > best:
            raise InputError(f"{name} is above {best:g}, the best score. Give its true scale with --out-of.")
        kind = Rating if heading(name).endswith("rating") and not best else Verdict
        return kind(score=score, out_of=best)
    raise InputError(
        f"{name} is not a plain number, nor true or false. Write it like 1.0, or null; {_OR_ANOTHER}"
    )


def _truth(name: str, given: Any) -> bool | None:
    if _is_grade(given) and (verdict := grade(given, name)).score in (None, 0, 1):
        return verdict.correctness if verdict.score is None else bool(verdict.score)
    if str(given).strip().lower() in _BLANK:
        return None
    raise InputError(f"{name} is neither true nor false. Write true, false or null; {_OR_ANOTHER}")


def _is_grade(given: Any) -> bool:
    try:
        verdict = grade(given, "")
    except InputError:
        return False
    return verdict.correctness is not None or verdict.score is not None


def _turned(verdict: Verdict, options: Options) -> Verdict:
    """The verdict, or its opposite if the user has said that the field marks failures."""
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
    """Ask about a field such as `toxicity_score` or `eval.passed`, which may be a grade."""
    objects = {name: one for name, one in row.items() if heading(name) not in _NO_GRADES and mapping(one)}
    inner = {f"{name}.{key}": value for name, one in objects.items() for key, value in one.items()}
    for name, value in {**row, **inner}.items():
        words = heading(name).replace(".", "_")
        is_scored, is_judged = _LIKE_A_SCORE.search(words), _LIKE_A_TRUTH.search(words)
        is_candidate = (is_scored or is_judged) and not isinstance(value, dict) and _is_grade(value)
        if is_candidate and (is_scored or grade(value, "").score in (None, 0, 1)):
            raise UnclearGradeError(
                f"{name!r} looks like a grade, so the file is not read further. If true or higher is better, "
                f"give --outcome-field {name!r}; if worse, --outcome-field 'not:{name}'; else --no-outcome."
            )
