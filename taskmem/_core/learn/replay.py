"""Replays recorded decisions. A model says what it would do with some advice, and that is compared with
what the run's verdicts say. Nothing is executed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from taskmem._core.errors import ModelError
from taskmem._core.learn.transcript import Placeholders, transcript
from taskmem._core.model.messages import SystemMessage, UserMessage
from taskmem._core.model.protocols import ChatClient
from taskmem._core.model.verdict import succeeded
from taskmem._core.personal.values import Values, masked
from taskmem._core.runtime.loops import own_work
from taskmem._core.runtime.tracing import traced
from taskmem._core.storage.masking import Masker, values_in_run
from taskmem._core.storage.runs import Run
from taskmem._core.storage.schema import StoredPrompt
from taskmem._core.storage.standing import verdict_of
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.json_reply import json_in
from taskmem._core.text.phrases import long_excerpt, phrase
from taskmem._core.text.reasoning import without_reasoning
from taskmem._core.text.strings import clip
from taskmem.prompts import _fill

_INSTRUCTION_CHARS = 20_000
_ANSWER_CHARS = 1500
_RULE_CHARS = 2000
_CASE_TOKENS = 1500


@dataclass(frozen=True)
class Case:
    """A judged run, with its system prompt and the personal values that the model must not see."""

    run: Run
    instructions: str
    values: Values

    @property
    def step(self) -> int:
        """The step to decide again: the first that a critic found wrong, or else the last."""
        verdicts = [succeeded(verdict_of(step)) for step in self.run.steps]
        return verdicts.index(False) if False in verdicts else len(verdicts) - 1


def cases_of(tx: Transaction, runs: Sequence[Run], masker: Masker) -> list[Case]:
    prompts = tx.get(StoredPrompt, (run.episode.prompt for run in runs if run.episode.prompt))
    texts = {name: "\n".join(each.content for each in prompt.messages) for name, prompt in prompts.items()}
    return [
        Case(
            run,
            texts.get(run.episode.prompt, ""),
            values_in_run(tx, run.episode) if masker.hides(run.episode.scope) else {},
        )
        for run in runs
    ]


class Replay:
    """The requests on one set of cases, which take at most half of `window` tokens."""

    def __init__(self, chat: ChatClient, cases: Sequence[Case], window: int, zh: bool) -> None:
        self._chat, self._cases, self._zh = chat, cases, zh
        self._tokens = min(window // (2 * len(cases)), _CASE_TOKENS)
        self._placeholders = Placeholders()

    async def decide(self, advice: Sequence[Sequence[str]]) -> list[str]:
        """For each case, what the model would do with its items of advice. It is shown no verdict."""
        shared = [item for item in advice[0] if all(item in each for each in advice)]
        newest = max(self._cases, key=lambda case: case.run.episode.created)
        instructions = masked(newest.instructions, newest.values, label=self._placeholders.label)
        instructions = clip(instructions, _INSTRUCTION_CHARS)
        task = _fill("replay", self._zh, instructions=instructions, advice="\n".join(_bullets(shared)))
        shown = {}
        for number, (case, items) in enumerate(zip(self._cases, advice, strict=True), 1):
            own = _bullets([item for item in items if item not in shared])
            heading = [phrase("heading_own_advice", self._zh)] if own else []
            shown[number] = "\n".join([self._shown(case, self._tokens, case.step), *heading, *own])
        answers = await self._ask("replay", task, shown)
        return [long_excerpt(str(answers[number]), _ANSWER_CHARS) for number in shown]

    async def judge(self, answers: Sequence[Sequence[str]]) -> list[list[bool | None]]:
        """For each case and each of its answers, whether the verdicts bear it out; None if they don't say.

        Every second case has its answers in reverse, so that their order does not tell whose they are.
        """
        shown = {}
        for number, (case, own) in enumerate(zip(self._cases, answers, strict=True), 1):
            listed = (f"{'ABCD'[at]}: {each}" for at, each in enumerate(own[:: 1 if number % 2 else -1]))
            shown[number] = "\n".join([self.judged(case), *listed])
        found = await self._ask("replay_judge", _fill("replay_judge", self._zh), shown)
        results = []
        for number, own in enumerate(answers, 1):
            said = found[number] if isinstance(found[number], dict) else {}
            marks = [
                {"right": True, "wrong": False}.get(str(said.get(n)).lower()) for n in "ABCD"[: len(own)]
            ]
            results.append(marks[:: 1 if number % 2 else -1])
        return results

    def judged(self, case: Case) -> str:
        """The whole run with its verdicts."""
        return self._shown(case, self._tokens // 2, None)

    def _shown(self, case: Case, tokens: int, until: int | None) -> str:
        return transcript(case.run, case.values, self._placeholders, tokens, self._zh, until)

    async def _ask(self, purpose: str, task: str, cases: Mapping[int, str]) -> dict[int, Any]:
        text = "\n\n".join(f"{phrase('heading_case', self._zh, number=n)}\n{t}" for n, t in cases.items())
        with own_work(), traced(purpose, model=getattr(self._chat, "model", None)) as span:
            answer = await self._chat.create([SystemMessage(task), UserMessage(text)])
            span.note(input_tokens=answer.prompt_tokens, output_tokens=answer.completion_tokens)
        data = json_in(without_reasoning(answer.content))
        if not isinstance(data, dict) or any(str(number) not in data for number in cases):
            raise ModelError("The model did not answer for every replayed run. Use a larger model.")
        return {number: data[str(number)] for number in cases}


def _bullets(items: Sequence[str]) -> list[str]:
    return [f"- {long_excerpt(item, _RULE_CHARS)}" for item in items]
