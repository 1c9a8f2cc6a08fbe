"""The request for lessons from one whole run, and the lessons that its reply holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from taskmem._core.advice.check_rules import Grounds, Source
from taskmem._core.advice.parse_rules import Draft
from taskmem._core.advice.wording import score_of
from taskmem._core.model.actions import writes
from taskmem._core.model.messages import AssistantMessage, StateMessage, SystemMessage, UserMessage, render
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.storage.evidence import action_of
from taskmem._core.storage.masking import Mask, message_with, verdict_with, with_texts
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.runs import Move, roles_in
from taskmem._core.storage.schema import StoredEpisode
from taskmem._core.storage.standing import verdict_of
from taskmem._core.text.phrases import long_excerpt, phrase
from taskmem._core.text.strings import clip
from taskmem._core.text.words import words
from taskmem.prompts import _fill

# The most characters of one message, tried in turn until the run fits.
_DETAIL = (6000, 3000, 1500, 800, 400, 200, 100)
_CHECKED_CHARS = 8000
_END_STEPS = 3
_DECISIVE = re.compile(r"(?:decisive step|关键步骤)\W{0,6}(\d{1,3})?", re.IGNORECASE)


@dataclass(frozen=True)
class Run:
    moves: Sequence[Move]
    outcome: Verdict
    instructions: str = ""
    episode: StoredEpisode | None = None

    @property
    def won(self) -> bool | None:
        return succeeded(self.outcome)


def masked_run(run: Run, mask: Mask | None) -> Run:
    if mask is None:
        return run
    moves = [
        Move(
            with_texts(move.step, mask),
            tuple(message_with(message, mask) for message in move.after),
            mask(move.error),
            move.repair and with_texts(move.repair, mask),
            move.retried,
        )
        for move in run.moves
    ]
    return Run(moves, verdict_with(run.outcome, mask), mask(run.instructions))


def run_request(
    run: Run, other: Run | None, guidance: str, zh: bool, form: str, room: int
) -> list[StateMessage]:
    """The messages that ask for lessons. `other` is the nearest run that ended the other way."""
    parts = []
    if run.instructions:
        parts.append(phrase("run_instructions", zh, text=long_excerpt(run.instructions, room // 4)))
    if other:
        parts.append(_transcript(other, "run_other", room // 5, zh))
    parts.append(_transcript(run, "run_this", room - sum(map(len, parts)), zh))
    return [
        SystemMessage(_fill("learn", zh, form=phrase(f"form_{form}", zh), guidance=guidance).strip()),
        UserMessage(f"{_fill('learn_example', zh)}\n\n{phrase('ask_lessons', zh)}"),
        AssistantMessage(_fill("learn_answer", zh)),
        UserMessage("\n\n".join([*parts, phrase("ask_lessons", zh)])),
    ]


def run_sources(run: Run, other: Run | None) -> tuple[list[Source], str]:
    """The run's steps as a lesson may cite them, and the text that the model saw besides."""
    right = [action_of(move.step) for move in other.moves] if other and other.won else []
    done = {action_of(move.step) for move in run.moves}
    remedy = f"{run.outcome.comment or ''}. {' '.join(each for each in right if each not in done)}"
    sources = []
    for move, role in zip(run.moves, roles_in(run.moves, run.won), strict=True):
        step = move.step
        said = (*step.lead, step.action, *move.after)
        text = " ".join(clip(render(message), _CHECKED_CHARS) for message in said)
        is_suspect = role.kind == "suspect" or (run.won is False and writes(step.action))
        failed = is_suspect and not move.error and action_of(step) not in right
        situation = f"{step.context.task} {step.context.request} {step.context.previous}"
        sources.append(Source(step.id, text, situation, step.action, failed, remedy))
    others = (
        clip(render(m), _CHECKED_CHARS)
        for move in (other.moves if other else ())
        for m in (*move.step.lead, move.step.action, *move.after)
    )
    return sources, " ".join([run.instructions, run.outcome.comment or "", *others]) + " outcome"


def run_lessons(
    reply: str, drafts: Sequence[Draft], run: Run, grounds: Grounds
) -> dict[str, tuple[str, ...]]:
    """The lessons that the run bears out, each with the id of the step that it is about."""
    named = _DECISIVE.search(reply)
    decisive = int(named[1]) - 1 if named and named[1] and 0 < int(named[1]) <= len(run.moves) else None
    roles = roles_in(run.moves, run.won)
    lessons = {}
    for draft in drafts:
        if _DECISIVE.match(draft.text) or not (places := grounds.sources(draft.text, draft.cited)):
            continue
        if not draft.cited:
            said = set(words(draft.text))
            calling = [
                at
                for at, move in enumerate(run.moves)
                if said.intersection(map(str.lower, tools_of(move.step)))
            ]
            suspects = [at for at in calling or range(len(roles)) if roles[at].kind == "suspect"]
            places = [decisive] if decisive is not None else (suspects or calling or places)[:1]
        lessons[draft.text] = tuple(run.moves[at].step.id for at in places)
    return lessons


def _transcript(run: Run, heading: str, room: int, zh: bool) -> str:
    """The run in as much detail as fits. One that is too long keeps its task, its writes and its end."""
    ending = {True: "run_won", False: "run_lost", None: "run_undecided"}[run.won]
    outcome = phrase(ending, zh) + score_of(run.outcome, zh)
    if run.outcome.comment:
        outcome += " " + long_excerpt(run.outcome.comment, max(room // 6, 200))
    room -= len(outcome)
    for detail in _DETAIL:
        steps = [_step(at, move, detail, heading == "run_this", zh) for at, move in enumerate(run.moves)]
        if sum(len(step) + 1 for step in steps) <= room:
            break
    last = len(steps) - 1

    def worth(at: int) -> tuple[bool, bool, bool, int]:
        move = run.moves[at]
        return at in (0, last), at > last - _END_STEPS, writes(move.step.action) or bool(move.error), -at

    kept = set()
    for at in sorted(range(len(steps)), key=worth, reverse=True):
        if len(steps[at]) < room or at in (0, last):
            kept.add(at)
            room -= len(steps[at]) + 1
    lines = [steps[at] if at in kept else "…" for at in range(len(steps)) if at in kept or at - 1 in kept]
    return "\n".join([phrase(heading, zh), *lines, outcome])


def _step(at: int, move: Move, detail: int, numbered: bool, zh: bool) -> str:
    """A message a line. Stored text holds no line break, so it cannot start a step of its own."""

    def line(message: StateMessage, limit: int) -> str:
        label = "run_user" if message.role == "user" else "result"
        return phrase(label, zh, text=long_excerpt(message.content, limit))

    step = move.step
    before = [
        line(message, max(detail, 600)) for message in step.lead if at == 0 and message.role != "system"
    ]
    action = long_excerpt(render(step.action), detail * (4 if writes(step.action) else 1))
    lines = [*before, f"[{at + 1}] " * numbered + phrase("run_agent", zh, text=action)]
    lines += [line(message, detail) for message in move.after if message.role != "system"]
    if (verdict := verdict_of(step)) and (verdict.comment or succeeded(verdict) is False):
        lines.append(
            phrase("comment", zh, text=long_excerpt(verdict.comment or phrase("wrong", zh), 4 * detail))
        )
    return "\n".join(lines)
