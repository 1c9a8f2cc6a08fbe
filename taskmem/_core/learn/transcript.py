"""Writes a stored run as text for an LLM: a line per message, no personal values, within a token limit."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from taskmem._core.model.messages import StateMessage, ToolMessage
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.personal.values import Values, masked
from taskmem._core.storage.masking import Masker, values_in_run
from taskmem._core.storage.runs import Run, verdict_of
from taskmem._core.storage.schema import StoredPrompt
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.frame import long_excerpt, phrase
from taskmem._core.text.strings import clip, estimate_tokens

# The lengths, in characters, to which a tool result is clipped in turn until its run fits.
_CLIPS = (20_000, 6000, 3000, 1500, 800, 400, 200)
# How many times that length each kind of text keeps. The task, corrections and the end matter most.
_RESULT, _ACTION, _USER, _VERDICT = 1, 2, 6, 10
_PLAIN_STRING = re.compile(r'(?<=[{\[,:])"([^"\\,:{}\[\]]{1,80})"(?=[}\],:])')
_LEAST_REPEATED = 3


class Case(NamedTuple):
    """A run to show to a model, with its system prompt and the personal values to hide."""

    run: Run
    instructions: str
    values: Values

    @property
    def step(self) -> int:
        """The index of the step to redo when testing advice: the first judged wrong, or else the last."""
        verdicts = [succeeded(verdict_of(step)) for step in self.run.steps]
        return verdicts.index(False) if False in verdicts else len(verdicts) - 1


def cases_of(tx: Transaction, runs: Sequence[Run], masker: Masker) -> list[Case]:
    """Return each run with its system prompt and the personal values, such as emails, that must be hidden."""
    prompts = tx.get(StoredPrompt, (run.episode.prompt for run in runs if run.episode.prompt))
    texts = {name: "\n".join(each.content for each in prompt.messages) for name, prompt in prompts.items()}
    values = [values_in_run(tx, run.episode) if masker.hides(run.episode.scope) else {} for run in runs]
    return [Case(run, texts.get(run.episode.prompt, ""), own) for run, own in zip(runs, values, strict=True)]


class _Line(NamedTuple):
    phrase: str
    text: str
    weight: int
    step: int
    is_json: bool = False


class Transcriber:
    """Writes runs as text for one LLM request.

    Personal values become numbered placeholders, so that two cards can be told apart as `<card_1>` and
    `<card_2>`.
    """

    def __init__(self, zh: bool) -> None:
        self._zh = zh
        self._labels: dict[str, str] = {}
        self._used = Counter[str]()

    def masked(self, text: str, case: Case) -> str:
        return masked(text, case.values, label=self._label)

    def unnumbered(self, text: str) -> str:
        """Remove the numbers from the text's placeholders: `<card_2>` becomes `<card>`."""
        numbered = re.compile(r"<(\w{1,60})_\d+>")
        return numbered.sub(lambda found: f"<{found[1]}>" if found[1] in self._used else found[0], text)

    def run(self, case: Case, tokens: int, until: int | None = None) -> str:
        """Return a run as text, clipping tool results and then dropping lines to fit about `tokens`.

        With `until`, the text ends before the step of that index, and shows no verdict.
        """
        lines = [
            line._replace(text=self.masked(clip(line.text, _CLIPS[0]), case))
            for line in _lines(case.run, self._zh)
            if until is None or (line.step <= until and line.weight != _VERDICT)
        ]
        for limit in _CLIPS:
            if sum(min(len(line.text), limit * line.weight) for line in lines) <= 4 * tokens:
                text = "\n".join(self._clipped(line, limit) for line in lines)
                if estimate_tokens(text) <= tokens:
                    return text
        texts = [self._clipped(line, _CLIPS[-1]) for line in lines]
        kept = set[int]()
        for at in sorted(range(len(lines)), key=lambda at: _priority(lines[at])):
            if (size := estimate_tokens(texts[at])) <= tokens or not kept or at == len(lines) - 1:
                kept.add(at)
                tokens -= size
        gap = phrase("run_gap", self._zh)
        return "\n".join(text if at in kept else gap for at, text in enumerate(texts) if {at, at - 1} & kept)

    def _clipped(self, line: _Line, limit: int) -> str:
        text = _PLAIN_STRING.sub(r"\1", line.text) if line.is_json else line.text
        return phrase(line.phrase, self._zh, text=long_excerpt(text, limit * line.weight)).rstrip()

    def _label(self, value: str, kind: str) -> str:
        if value not in self._labels:
            self._used[kind] += 1
            self._labels[value] = f"{kind}_{self._used[kind]}"
        return self._labels[value]


def _priority(line: _Line) -> tuple[bool, bool, int]:
    """Return the sort key that decides which lines of an overlong transcript are kept.

    The task comes first, then verdicts, user messages and errors, then the rest; later lines before earlier.
    """
    is_task = line.phrase == "run_user" and line.step == 0
    return not is_task, line.weight <= _ACTION and line.phrase != "result_faulty", -line.step


def _lines(run: Run, zh: bool) -> Iterator[_Line]:
    records: list[dict[str, Any]] = []

    def received(messages: Sequence[StateMessage], step: int) -> Iterator[_Line]:
        for message in messages:
            if isinstance(message, ToolMessage):
                text, is_json = _compact(message.content, records, zh), _parsed(message.content) is not None
                yield _Line(f"result_{run.read_result(message)}", text, _RESULT, step, is_json)
            elif message.content:
                yield _Line(f"run_{message.role}", message.content, _USER, step)

    yield from received(run.steps[0].lead, 0)
    for at, step in enumerate(run.steps):
        calls = (f"{each.call.name}({_minified(each.call.arguments)})" for each in run.calls(at))
        weight = _USER if succeeded(verdict := verdict_of(step)) is False else _ACTION
        yield _Line("run_agent", " ".join([step.action.content, *calls]).strip(), weight, at + 1)
        yield from received([each for each in run.after(at) if each.role == "tool"], at + 1)
        if verdict:
            yield _verdict_line(verdict, "step", at + 1)
        yield from received([each for each in run.after(at) if each.role != "tool"], at + 1)
    yield _verdict_line(run.episode.outcome, "run", len(run.steps) + 1)


def _verdict_line(verdict: Verdict | None, of: str, step: int) -> _Line:
    if verdict is None:
        return _Line("run_unjudged", "", _VERDICT, step)
    word = {True: "right", False: "wrong", None: "undecided"}[succeeded(verdict)]
    out_of = f"/{verdict.out_of:g}" if verdict.out_of else ""
    is_scored = verdict.score is not None and verdict.correctness is None
    score = f"({verdict.score:g}{out_of}) " if is_scored else ""
    return _Line(f"{of}_{word}", score + (verdict.comment or ""), _VERDICT, step)


def _compact(result: str, records: list[dict[str, Any]], zh: bool) -> str:
    """Shorten a JSON tool result by removing its spaces.

    If it mostly repeats one of `records`, the earlier results, keep only its first and changed fields.
    """
    if not isinstance(data := _parsed(result), dict):
        return _minified(result)
    alike = (earlier for earlier in records[-20:] if earlier.keys() <= data.keys())
    differences = [{key: value for key, value in data.items() if each.get(key) != value} for each in alike]
    records.append(data)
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
