"""Tests advice without executing anything: an LLM redoes a step of stored runs, and grades the answers."""

from collections.abc import Sequence
from typing import Any

from taskmem._core.errors import ModelError
from taskmem._core.learn.transcript import Case as Case
from taskmem._core.learn.transcript import Transcriber
from taskmem._core.learn.transcript import cases_of as cases_of
from taskmem._core.model.messages import SystemMessage, UserMessage
from taskmem._core.model.protocols import ChatClient
from taskmem._core.runtime.loops import own_work
from taskmem._core.runtime.tracing import traced
from taskmem._core.text.frame import long_excerpt, phrase
from taskmem._core.text.replies import json_in, without_reasoning
from taskmem._core.text.strings import clip
from taskmem.prompts import _fill

_INSTRUCTION_CHARS, _ANSWER_CHARS, _RULE_CHARS = 20_000, 1500, 2000
_CASE_TOKENS = 1500


class Replay:
    """Asks an LLM to redo one step of each of some judged runs, and to grade the answers.

    The runs' text takes at most half of `window`, the token limit of a request.
    """

    def __init__(self, chat: ChatClient, cases: Sequence[Case], window: int, zh: bool) -> None:
        self._chat, self._cases, self._zh = chat, cases, zh
        self._tokens = min(window // (2 * len(cases)), _CASE_TOKENS)
        self._transcriber = Transcriber(zh)

    async def decide(self, advice: Sequence[Sequence[str]]) -> list[str]:
        """Return the action that the LLM would take in each run, given that run's list in `advice`.

        The LLM is not shown how the runs were judged.
        """
        shared = [item for item in advice[0] if all(item in each for each in advice)]
        newest = max(self._cases, key=lambda case: case.run.episode.created)
        instructions = clip(self._transcriber.masked(newest.instructions, newest), _INSTRUCTION_CHARS)
        task = _fill("replay", self._zh, instructions=instructions, advice="\n".join(_bullets(shared)))
        shown = []
        for case, items in zip(self._cases, advice, strict=True):
            own = _bullets([item for item in items if item not in shared])
            heading = [phrase("heading_own_advice", self._zh)] if own else []
            shown.append([self._transcriber.run(case, self._tokens, case.step), *heading, *own])
        return [long_excerpt(str(each), _ANSWER_CHARS) for each in await self._ask("replay", task, shown)]

    async def judge(self, answers: Sequence[Sequence[str]]) -> list[list[bool | None]]:
        """Have the LLM grade each run's `answers` against the verdicts that the run really got.

        Each answer gets True if right, False if wrong, or None if the verdicts don't say.
        """
        shown, letters = [], []
        for at, (case, own) in enumerate(zip(self._cases, answers, strict=True)):
            # Every second case has its answers in reverse, so that their order does not tell whose they are.
            letters.append("ABCD"[: len(own)][:: -1 if at % 2 else 1])
            listed = (f"{letter}: {answer}" for letter, answer in zip(letters[-1], own, strict=True))
            shown.append([self.judged(case), *sorted(listed)])
        found = await self._ask("replay_judge", _fill("replay_judge", self._zh), shown)
        marks = [each if isinstance(each, dict) else {} for each in found]
        return [
            [{"right": True, "wrong": False}.get(str(said.get(letter)).lower()) for letter in own]
            for said, own in zip(marks, letters, strict=True)
        ]

    def judged(self, case: Case) -> str:
        """Return the whole run as text, with its verdicts."""
        return self._transcriber.run(case, self._tokens // 2)

    async def _ask(self, purpose: str, task: str, cases: Sequence[Sequence[str]]) -> list[Any]:
        """Send the LLM the instruction `task` and numbered runs (`cases`). Return its answer for each."""
        numbered = {str(number): lines for number, lines in enumerate(cases, 1)}
        texts = ("\n".join([phrase("heading_case", self._zh, number=n), *numbered[n]]) for n in numbered)
        with own_work(), traced(purpose, model=getattr(self._chat, "model", None)) as span:
            answer = await self._chat.create([SystemMessage(task), UserMessage("\n\n".join(texts))])
            span.note(input_tokens=answer.prompt_tokens, output_tokens=answer.completion_tokens)
        data = json_in(without_reasoning(answer.content))
        if not isinstance(data, dict) or numbered.keys() - data.keys():
            raise ModelError("The model did not answer for every replayed run. Use a larger model.")
        return [data[number] for number in numbered]


def _bullets(items: Sequence[str]) -> list[str]:
    return [f"- {long_excerpt(item, _RULE_CHARS)}" for item in items]
