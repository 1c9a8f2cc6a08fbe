"""Asks the LLM for rules, checks them, and stores them with a mark that says the work is done."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from taskmem._core.advice.check_rules import Grounds, Source
from taskmem._core.advice.distill import drafts_of, example_lines, step_rules, step_sources, steps_request
from taskmem._core.advice.lessons import Run, masked_run, run_lessons, run_request, run_sources
from taskmem._core.advice.parse_rules import Draft
from taskmem._core.errors import ModelError
from taskmem._core.model.messages import LLMChatResponse, StateMessage, render
from taskmem._core.model.policy import Policy
from taskmem._core.model.protocols import ChatClient, Vector
from taskmem._core.model.scope import Scope, narrowest
from taskmem._core.model.situation import asked_in
from taskmem._core.runtime.log import logger
from taskmem._core.runtime.loops import own_work
from taskmem._core.runtime.tracing import traced
from taskmem._core.storage.database import Database
from taskmem._core.storage.evidence import Evidence
from taskmem._core.storage.masking import Masker, steps_in
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.schema import (
    StoredDistilled,
    StoredEpisode,
    StoredPrompt,
    StoredRule,
    StoredStep,
    situation_of_text,
)
from taskmem._core.storage.standing import judgement_of
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.overflow import share_that_fits
from taskmem._core.text.redact import safe
from taskmem._core.text.sketch import as_text
from taskmem._core.text.strings import clip, digest, make_id
from taskmem._core.text.tokens import estimate_tokens
from taskmem._core.text.words import words

_MOST_RULES = 8
_GUIDANCE_CHARS = 8000
_LEAST_WINDOW = 700
_STEPS_SEARCHED_FOR_NAMES = 1000


class WindowShrunk(ModelError):
    """The model refused a request as too long. The next one is shorter."""


class Distiller:
    """`steering` identifies what it is told to write. Work done under other steering is done again."""

    def __init__(
        self, db: Database, chat: ChatClient | None, guidance: str, zh: bool, policy: Policy
    ) -> None:
        encode, self._mask = policy.encode, policy.retrieve.mask
        self._db, self._chat, self._zh, self._form = db, chat, zh, encode.form
        self._guidance = clip(guidance, _GUIDANCE_CHARS)
        self._window = encode.window
        self.steering = digest(self._guidance, str(zh), encode.form)[:12]

    def run_mark(self, episode: StoredEpisode) -> str:
        """Identical runs with one outcome share a mark."""
        return "d" + digest(
            episode.scope.key, episode.digest, *episode.steps[-1:], repr(episode.outcome), self.steering
        )

    def step_mark(self, step: StoredStep) -> str:
        model = str(getattr(self._chat, "model", type(self._chat).__qualname__))
        return "d" + digest(step.id, repr(judgement_of(step)), str(step.changed), self.steering, model)

    async def distil_steps(self, steps: Sequence[Evidence]) -> None:
        """Write rules from these steps together, and mark each."""
        steps = sorted(steps, key=lambda each: each.stored.id)  # The request does not depend on the ranking.
        stored = [each.stored for each in steps]
        scope = narrowest(step.scope for step in stored)
        masker = Masker(self._mask, scope)
        await self._db.read(lambda tx: masker.load(tx, steps_in(steps)))
        steps = [*map(masker.evidence, steps)]
        reply = await self._ask(lambda room: steps_request(steps, self._guidance, self._zh, self._form, room))
        drafts = drafts_of(reply, [step.id for step in stored])
        found = step_rules(drafts, steps, await self._grounds(scope, drafts, step_sources(steps)), self._zh)
        marks = {step.id: self.step_mark(step) for step in stored}
        found = {masker.text(text, marks): sources for text, sources in found.items()}
        is_masked = all(masker.hides(step.scope) for step in stored)
        rules = self._rules(digest(*marks.values()), found, stored, scope=scope, masked=is_masked)
        await self._store(
            rules,
            [
                StoredDistilled(
                    id=marks[step.id],
                    scope=step.scope,
                    created=time.time(),
                    episode_id=step.episode_id,
                    step=step.id,
                    rules=tuple(rule.id for rule in rules if step.id in rule.source_ids),
                )
                for step in stored
            ],
        )

    async def distil_run(self, episode: StoredEpisode, run: Run, other: Run | None) -> None:
        """Write a run's lessons, and mark it even if it has none."""
        masker = Masker(self._mask, episode.scope)
        asked = asked_in([message for move in run.moves for message in move.step.lead])
        theirs = other.episode if other else None
        mask, other_mask = await self._db.read(
            lambda tx: (masker.run(tx, episode), masker.run(tx, theirs) if theirs else None)
        )
        run, other = masked_run(run, mask), masked_run(other, other_mask) if other else None
        reply = await self._ask(
            lambda room: run_request(run, other, self._guidance, self._zh, self._form, room)
        )
        steps = [move.step for move in run.moves]
        drafts = drafts_of(reply, [step.id for step in steps])
        grounds = await self._grounds(episode.scope, drafts, *run_sources(run, other))
        mark = self.run_mark(episode)
        own: dict[str, Any] = {"scope": episode.scope, "episode_id": episode.episode_id}
        seen = [*steps, *(move.step for move in (other.moves if other else ()))]
        lessons = run_lessons(reply.content, drafts, run, grounds)
        lessons = {mask(text) if mask else text: sources for text, sources in lessons.items()}
        rules = self._rules(mark, lessons, seen, asked=as_text(asked), masked=bool(mask), **own)
        # A lesson is as old as its run, so that what has happened since can outdate it.
        rules = [replace(rule, created=episode.outcomes[-1].at) for rule in rules]

        def is_unchanged(tx: Transaction) -> bool:
            current = tx.one(StoredEpisode, episode.id)
            return current is not None and self.run_mark(current) == mark

        done = StoredDistilled(id=mark, created=time.time(), rules=tuple(rule.id for rule in rules), **own)
        await self._store(rules, [done], is_unchanged)

    async def _ask(self, request: Callable[[int], list[StateMessage]]) -> LLMChatResponse:
        """`request` builds the messages for a number of characters of evidence."""
        assert self._chat is not None
        window = self._window
        room = 4 * window
        while (size := _tokens(messages := request(room))) > window and room > _LEAST_WINDOW:
            room = int(0.9 * min(room, len(messages[-1].content)) * window / size)
        try:
            with own_work(), traced("distil", model=getattr(self._chat, "model", None)) as span:
                reply = await self._chat.create(messages)
                span.note(input_tokens=reply.prompt_tokens, output_tokens=reply.completion_tokens)
        except Exception as error:
            tried = min(size, window)  # The instructions alone may be more than the window.
            if tried <= _LEAST_WINDOW or share_that_fits(str(error)) is None:
                raise
            self._window = max(min(self._window, tried // 2), _LEAST_WINDOW)
            raise WindowShrunk(f"the request was too long, so the next is shorter: {error}") from error
        if reply.finish_reason in ("length", "max_tokens", "content_filter") and not drafts_of(reply, []):
            raise ModelError("its answer was cut off before the first rule")
        return reply

    async def _grounds(
        self, scope: Scope, drafts: Sequence[Draft], sources: Sequence[Source], background: str = ""
    ) -> Grounds:
        known: set[str] = set()
        grounds = Grounds(sources, example_lines(), background, known.__contains__)
        if strange := {name for draft in drafts for name in grounds.strange_names(draft.text)}:
            said = " ".join(draft.text for draft in drafts if grounds.strange_names(draft.text))
            (near,) = await self._db.vectors([situation_of_text(said)], query=True)
            known.update(await self._db.read(lambda tx: _known_in(tx, scope, near, strange)))
        return grounds

    def _rules(
        self, key: str, found: Mapping[str, tuple[str, ...]], evidence: Sequence[StoredStep], **shared: Any
    ) -> list[StoredRule]:
        tools = {tool.lower(): tool for step in evidence for tool in tools_of(step)}
        rules = []
        for number, (text, sources) in enumerate([*found.items()][:_MOST_RULES]):
            named = [tools[word] for word in words(text) if word in tools and not word.isalpha()]
            called = [tool for step in evidence if step.id in sources for tool in tools_of(step)]
            rules.append(
                StoredRule(
                    id=make_id("r", key, str(number)),
                    created=time.time(),
                    text=safe(text),
                    source_ids=sources,
                    evidence=tuple(dict.fromkeys(step.id for step in evidence)),
                    steering=self.steering,
                    tools=tuple(dict.fromkeys(named or called)),
                    **shared,
                )
            )
        return rules

    async def _store(
        self,
        rules: Sequence[StoredRule],
        marks: Sequence[StoredDistilled],
        is_unchanged: Callable[[Transaction], bool] = lambda _: True,
    ) -> None:
        """Stores nothing if the evidence has gone or changed meanwhile, or another worker was first."""
        vectors = await self._db.vectors([rule.situation for rule in rules])
        evidence = {*(step for rule in rules for step in rule.evidence), *(m.step for m in marks if m.step)}

        def write(tx: Transaction) -> None:
            done = tx.get(StoredDistilled, [mark.id for mark in marks])
            if (
                len(done) == len(marks)
                or len(tx.get(StoredStep, evidence)) < len(evidence)
                or not is_unchanged(tx)
            ):
                return
            stored = tx.get(StoredRule, [rule.id for rule in rules])
            for rule, vector in zip(rules, vectors, strict=True):
                if rule.id not in stored:
                    tx.put(rule, vector)
            for mark in marks:
                tx.put(replace(mark, rules=mark.rules or done.get(mark.id, mark).rules))

        await self._db.write(write)
        logger.debug("Distilled {} rules from {} steps", len(rules), len(evidence))


def _tokens(messages: Sequence[StateMessage]) -> int:
    return sum(estimate_tokens(message.content) for message in messages)


def _known_in(tx: Transaction, scope: Scope, near: Vector, names: Collection[str]) -> set[str]:
    """Those of the names that occur in the scope's system prompts or its nearest steps."""
    steps = tx.search(StoredStep, near, scope.recalls, _STEPS_SEARCHED_FOR_NAMES)
    messages = chain(
        *(prompt.messages for prompt in tx.all(StoredPrompt, {"scope": scope.recalls})),
        *((*step.lead, step.action, *step.results) for step, _ in steps),
    )
    text = " ".join(map(render, messages)).lower()
    return {name for name in names if name in text}
