"""Reads a run's outcome, id and user from its row, and from the named scores that tracing tools attach."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from taskmem._core.errors import InputError
from taskmem._core.model.verdict import Verdict, as_verdict, succeeded
from taskmem._transcripts.fields import decoded, field, headed, heading, id_of, mapping, word
from taskmem._transcripts.found import Options, Run
from taskmem._transcripts.speakers import as_agent

_TRUTHS = ("success", "resolved", "is_correct", "correct", "passed", "pass", "succeeded", "successful")
_GRADES = (
    *("reward", "reward_info.reward", "score", "correctness", "is_success", "is_resolved", "solved"),
    *("grade", "rating", "stars", "outcome", "verdict", "thumbs"),
)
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
    r" ?(?:(%)|stars?|(?:/|of|out of) ?(\d+))?"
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


def finished(
    run: Run, row: Mapping[str, Any], options: Options, scores: Sequence[Score] | None = None
) -> Run:
    """The run with what its row and the options say of it. Named `scores` take the row's place."""
    notes = list(run.notes)
    if scores is None or (options.outcome and field(row, options.outcome.removeprefix("not:")) is not None):
        outcome = outcome_of(row, options)
    elif (outcome := scored(scores, options)) and outcome.correctness is None and outcome.score is None:
        names = ", ".join(sorted({repr(score.name[:40]) for score in scores})[:5])
        notes.append(
            f"the scores {names} are kept as a comment. To grade by one, give --outcome-field [not:]NAME."
        )
    # With a file of grades, the field that is named may be that file's alone.
    own_id = not options.graded or field(row, options.id or "") is not None
    return replace(
        run,
        messages=as_agent(run.messages, options.agent) if options.agent else run.messages,
        id=_named(row, options.id, "id") if options.id and own_id else run.id,
        user=_named(row, options.user, "user") if options.user else None,
        outcome=outcome,
        notes=tuple(notes),
    )


def outcome_of(given: Mapping[str, Any], options: Options) -> Verdict | None:
    """The outcome in the field that the options name, or else in the fields that usually hold one."""
    if options.outcome == "":
        return None
    row = headed(given)
    # "feedback": "good" is a grade, and no comment.
    feedback = None if options.comment or options.outcome else row.get("feedback")
    if isinstance(feedback, str | int | float) and _is_grade(feedback):
        row.setdefault("thumbs", row.pop("feedback"))
    remarks = [field(row, options.comment)] if options.comment else [row.get(name) for name in _COMMENTS]
    if options.outcome:
        name = options.outcome.removeprefix("not:")
        verdict = _turned(_on_its_scale(grade(field(row, name), name), heading(name), given), options)
    else:
        verdict = _by_usual_names(row, given)
        if not options.graded and row.keys().isdisjoint((*_TRUTHS, *_GRADES, "reward_info")):
            _refuse_look_alikes(given)
    said = (one.strip() for one in remarks if isinstance(one, str) and one.strip().lower() not in _BLANK)
    return as_verdict(replace(verdict, comment="\n".join(dict.fromkeys(said)) or verdict.comment))


def _by_usual_names(row: Mapping[str, Any], given: Mapping[str, Any]) -> Verdict:
    """The first truth with the first grade. `success` may only mean "no crash", so any failure counts."""
    truths = [(name, row[name]) for name in _TRUTHS if name in row]
    graded = [(name, value) for name in _GRADES if (value := _usual(row, name)) is not None]
    correctness = next((truth for pair in truths if (truth := _truth(*pair)) is not None), None)
    # Beside a plain yes or no, another field need not be a grade.
    usable = (pair for pair in graded if correctness is None or pair[0] == "reward" or _is_grade(pair[1]))
    verdicts = (_on_its_scale(grade(value, name), name, given) for name, value in usable)
    verdict = next((found for found in verdicts if found != Verdict()), Verdict())
    denied = any(_is_grade(v) and grade(v, name) in (Verdict(False), Verdict(score=0)) for name, v in truths)
    is_poor = bool(verdict.out_of) and succeeded(verdict) is False
    has_one_star = _is_grade(stars := row.get("stars")) and grade(stars, "stars").score == 1
    if (
        denied
        or (correctness and (is_poor or has_one_star))
        or any(_is_grade(v) and grade(v, name).correctness is False for name, v in graded)
    ):
        correctness = False
    return verdict if correctness is None else replace(verdict, correctness=correctness)


def _on_its_scale(verdict: Verdict, name: str, given: Mapping[str, Any]) -> Verdict:
    """A column such as `Rating (1-5)` says that 1 is no full mark."""
    stated = (found for key in given if (found := _SCALE.search(str(key)[:200])) and heading(key) == name)
    if verdict.score is None or verdict.out_of or not (scale := next(stated, None)):
        return verdict
    return replace(verdict, out_of=int(scale[1]))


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
        if given := [grade(score.value, name) for score in same if _is_grade(score.value)]:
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


def grade(given: Any, name: str) -> Verdict:
    """A word such as `pass` as correctness, or a number as a score. A blank says neither."""
    if isinstance(given := decoded(given), dict):
        inner = {key: value for key, value in headed(given).items() if not isinstance(value, dict)}
        if found := outcome_of({"score": inner.get("value"), **inner}, Options()):
            return found
    text = unicodedata.normalize("NFKC", str(given)[:400]).strip().lower()
    text = text.replace("\u2212", "-").rstrip("\ufe0f")
    if text in _BLANK:
        return Verdict()
    if (said := _WORDS.get(text.replace(" ", "_").replace("-", "_"))) is not None:
        return Verdict(score=float(said)) if name == "reward" else Verdict(said)
    if number := _NUMBER.fullmatch(text):
        best = 100 if number[2] else int(number[3] or 0)
        return Verdict(score=float(number[1].replace(",", ".")), out_of=best or None)
    raise InputError(
        f"{name} is not a plain number, nor true or false. Write it like 1.0, or null; {_OR_ANOTHER}"
    )


def _usual(row: Mapping[str, Any], name: str) -> Any:
    outer, _, inner = name.partition(".")
    return mapping(decoded(row.get(outer))).get(inner) if inner else row.get(outer)


def _truth(name: str, given: Any) -> bool | None:
    verdict = grade(given, name) if _is_grade(given) else None
    if verdict and verdict.score in (None, 0, 1):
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
            "the file is not read further. Write each like 2/5, from 0 to 1, or as true or false."
        )
    correctness = None if verdict.correctness is None else not verdict.correctness
    score = None if verdict.score is None else round((verdict.out_of or 1) - verdict.score, 9)
    return replace(verdict, correctness=correctness, score=score)


def _refuse_look_alikes(row: Mapping[str, Any]) -> None:
    for path, value in _leaves(row):
        like_score = any(_LIKE_A_SCORE.search(heading(name)) for name in path)
        like_truth = _LIKE_A_TRUTH.search(heading(path[-1]))
        if (
            (like_score or like_truth)
            and _is_grade(value)
            and (like_score or grade(value, "").score in (None, 0, 1))
        ):
            name = ".".join(path)[:80]
            raise UnclearGradeError(
                f"{name!r} looks like a grade, so the file is not read further. If true or higher is better, "
                f"give --outcome-field {name!r}; if worse, --outcome-field 'not:{name}'; else --no-outcome."
            )


def _leaves(row: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in row.items():
        if isinstance(value, dict) and heading(name) not in _NO_GRADES:
            yield from (((name, inner), one) for inner, one in value.items() if not isinstance(one, list))
        elif not isinstance(value, list | dict):
            yield (name,), value


def _named(row: Mapping[str, Any], name: str, label: str) -> str:
    if (found := id_of(field(row, name), label)) is None:
        raise InputError(f"it has no {name!r}, which --{label}-field names.")
    return found
