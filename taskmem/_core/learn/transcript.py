"""A run as the distiller reads it: masked, on lines that stored text cannot forge, and cut to its room."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from taskmem._core.model.messages import StateMessage, ToolMessage
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.personal.values import Values, masked
from taskmem._core.storage.runs import Run
from taskmem._core.storage.standing import verdict_of
from taskmem._core.text.phrases import long_excerpt, phrase
from taskmem._core.text.strings import clip
from taskmem._core.text.tokens import estimate_tokens

# The lengths, in characters, to which a tool result is clipped in turn until its run fits.
_CLIPS = (20_000, 6000, 3000, 1500, 800, 400, 200)
# How many times that length each kind of text keeps. The task, corrections and the end matter most.
_RESULT, _ACTION, _USER, _VERDICT = 1, 2, 6, 10
_PLAIN_STRING = re.compile(r'(?<=[{\[,:])"([^"\\,:{}\[\]]{1,80})"(?=[}\],:])')
_LEAST_REPEATED = 3
_VERDICT_WORDS = {True: "right", False: "wrong", None: "undecided"}


class Placeholders:
    """Numbers the personal values of one request, so that `<card_1>` and `<card_2>` are different cards."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self._used = Counter[str]()

    def label(self, value: str, kind: str) -> str:
        if value not in self._labels:
            self._used[kind] += 1
            self._labels[value] = f"{kind}_{self._used[kind]}"
        return self._labels[value]

    def unnumbered(self, text: str) -> str:
        """The text with `<card>` for `<card_2>`, since the number means nothing outside the request."""
        return re.sub(
            r"<(\w{1,60})_\d+>", lambda found: f"<{found[1]}>" if found[1] in self._used else found[0], text
        )


class _Line(NamedTuple):
    phrase: str
    text: str
    weight: int
    step: int
    """The number of the step that it belongs to."""
    is_json: bool = False


def transcript(
    run: Run, values: Values, placeholders: Placeholders, tokens: int, zh: bool, until: int | None = None
) -> str:
    """The run in about `tokens` tokens. Results are clipped first, and then ordinary steps are left out.

    With `until`, it ends before the step of that index, and shows no verdict.
    """
    lines = [
        line._replace(text=masked(clip(line.text, _CLIPS[0]), values, label=placeholders.label))
        for line in _lines(run, zh)
        if until is None or (line.step <= until and line.weight != _VERDICT)
    ]

    def shown(line: _Line, limit: int) -> str:
        text = _PLAIN_STRING.sub(r"\1", line.text) if line.is_json else line.text
        return phrase(line.phrase, zh, text=long_excerpt(text, limit * line.weight)).rstrip()

    for limit in _CLIPS:
        size = sum(min(len(line.text), limit * line.weight) for line in lines)
        if (
            size <= 4 * tokens
            and estimate_tokens(text := "\n".join(shown(e, limit) for e in lines)) <= tokens
        ):
            return text
    texts = [shown(line, _CLIPS[-1]) for line in lines]
    kept, left = set[int](), tokens
    for at in sorted(range(len(lines)), key=lambda at: _priority(lines[at], len(run.steps))):
        if (size := estimate_tokens(texts[at])) <= left or not kept or at == len(lines) - 1:
            kept.add(at)
            left -= size
    gap = phrase("run_gap", zh)
    return "\n".join(text if at in kept else gap for at, text in enumerate(texts) if {at, at - 1} & kept)


def verdict_line(verdict: Verdict | None, of: str) -> tuple[str, str]:
    """The name of the phrase for a verdict on a "step" or a "run", and its text."""
    if verdict is None:
        return "run_unjudged", ""
    out_of = f"/{verdict.out_of:g}" if verdict.out_of else ""
    score = (
        f"({verdict.score:g}{out_of}) " if verdict.score is not None and verdict.correctness is None else ""
    )
    return f"{of}_{_VERDICT_WORDS[succeeded(verdict)]}", score + (verdict.comment or "")


def _priority(line: _Line, steps: int) -> tuple[int, int]:
    """The task, then verdicts, what the user said and errors, then the other lines from the end backwards."""
    is_task = line.phrase == "run_user" and line.step == 0
    matters = line.weight > _ACTION or line.phrase == "result_faulty"
    return (0 if is_task else 1 if matters else 2), steps - line.step


def _lines(run: Run, zh: bool) -> Iterator[_Line]:
    records: list[dict[str, Any]] = []

    def heard(message: StateMessage, step: int) -> Iterator[_Line]:
        if isinstance(message, ToolMessage):
            text, is_json = _compact(message.content, records, zh), _parsed(message.content) is not None
            yield _Line(f"result_{run.read_result(message)}", text, _RESULT, step, is_json)
        elif message.content:
            yield _Line(f"run_{message.role}", message.content, _USER, step)

    for message in run.steps[0].lead:
        yield from heard(message, 0)
    for at, step in enumerate(run.steps):
        calls = (f"{each.call.name}({_minified(each.call.arguments)})" for each in run.calls(at))
        weight = _USER if succeeded(verdict_of(step)) is False else _ACTION
        yield _Line("run_agent", " ".join([step.action.content, *calls]).strip(), weight, at + 1)
        after = run.after(at)
        for message in (each for each in after if each.role == "tool"):
            yield from heard(message, at + 1)
        if verdict := verdict_of(step):
            yield _Line(*verdict_line(verdict, "step"), _VERDICT, at + 1)
        for message in (each for each in after if each.role != "tool"):
            yield from heard(message, at + 1)
    yield _Line(*verdict_line(run.episode.outcome, "run"), _VERDICT, len(run.steps) + 1)


def _compact(result: str, records: list[dict[str, Any]], zh: bool) -> str:
    """A JSON result without spaces. A record that mostly repeats an earlier one shows what differs."""
    if not isinstance(data := _parsed(result), dict):
        return _minified(result)
    differences = [
        {name: value for name, value in data.items() if earlier.get(name) != value}
        for earlier in records
        if earlier.keys() <= data.keys()
    ]
    records.append(data)
    del records[:-20]
    changed = min(differences, key=len, default=data)
    if len(data) - len(changed) < max(_LEAST_REPEATED, len(changed)):
        return _dumped(data)
    return phrase("run_repeated", zh, text=_dumped({**dict([*data.items()][:1]), **changed}))


def _minified(text: str) -> str:
    return text if (data := _parsed(text)) is None else _dumped(data)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _dumped(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":"))
