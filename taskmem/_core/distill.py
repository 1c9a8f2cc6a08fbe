"""The distiller's request, and the rules that its reply holds."""

import functools
from collections.abc import Sequence

from taskmem._core.drafts import drafts_in
from taskmem._core.evidence import comment_of, excerpt, long_excerpt, phrase, standing
from taskmem._core.grounding import Grounds
from taskmem._core.messages import AssistantMessage, LLMChatResponse, StateMessage, SystemMessage, UserMessage
from taskmem._core.policy import Encode
from taskmem._core.records import Step
from taskmem._core.redact import redact
from taskmem._core.reply import without_reasoning
from taskmem._core.text import clean, clip
from taskmem.prompts import _fill

_STEP_CHARS = 520
_EVIDENCE_CHARS = 10_000
_GUIDANCE_CHARS = 8000
_REPLY_CHARS = 20_000
_RULE_CHARS = 700


def request_for(steps: Sequence[Step], guidance: str, zh: bool, encode: Encode) -> list[StateMessage]:
    """The messages that ask for rules. Only the last depends on the steps, so prompt caches hold."""
    form, _, answer = _fill(f"distill_{encode.form}", zh).partition("\n\n")
    guidance = clip(clean(guidance), _GUIDANCE_CHARS)
    room = min(_STEP_CHARS, _EVIDENCE_CHARS // max(len(steps), 1))
    evidence = (_show(number, step, steps, room, zh) for number, step in enumerate(steps, 1))
    return [
        SystemMessage(_fill("distill", zh, form=form, guidance=guidance).strip()),
        UserMessage(_fill("distill_example", zh)),
        AssistantMessage(answer),
        UserMessage("\n\n".join(evidence)),
    ]


def read_rules(response: LLMChatResponse, steps: Sequence[Step]) -> list[tuple[str, tuple[str, ...]]]:
    """The reply's rules that the steps bear out, each with the ids of its sources."""
    reply = without_reasoning(clean(response.content))
    cut_off = (
        response.finish_reason in ("length", "max_tokens", "content_filter") or len(reply) > _REPLY_CHARS
    )
    grounds = Grounds(steps, _example())
    rules: dict[str, tuple[str, ...]] = {}
    for draft in drafts_in(redact(reply[:_REPLY_CHARS]), [step.id for step in steps], cut_off=cut_off):
        if sources := grounds.sources(draft.text, draft.cited):
            text = clip(draft.text, _RULE_CHARS)
            rules[text] = tuple(dict.fromkeys(rules.get(text, ()) + sources))
    return list(rules.items())[: 2 * len(steps) + 4]


def _show(number: int, step: Step, steps: Sequence[Step], room: int, zh: bool) -> str:
    """One step, a field a line. Stored text holds no line break, so it cannot start a field or a step."""
    fields = {
        "task": "" if step.task == step.observation else step.task,
        "situation": step.observation,
        "comment": comment_of(step),
        "action": step.action,
        "result": step.result,
    }
    limits = _shares({name: len(text) for name, text in fields.items()}, room)
    shown = {
        name: (long_excerpt if name == "comment" else excerpt)(text, limits[name])
        for name, text in fields.items()
        if text.strip()
    }
    lines = {name: phrase(name, zh, text=text) for name, text in shown.items()}
    judged = standing(step, steps)
    lines["verdict"] = phrase(judged, zh)
    if step.verdict and step.verdict.correctness is None and step.verdict.score is not None:
        lines["verdict"] += " " + phrase("score", zh, score=f"{step.verdict.score:g}")
    # A small model copies what it reads first, so a correction goes before the action that it corrects.
    order = ("verdict", "comment", "action", "result") if judged == "wrong" else _AS_IT_HAPPENED
    return "\n".join(
        [f"[{number}]", *(lines[name] for name in ("task", "situation", *order) if name in lines)]
    )


_AS_IT_HAPPENED = ("action", "result", "verdict", "comment")
_WEIGHTS = {"task": 2, "situation": 3, "comment": 6, "action": 4, "result": 2}


def _shares(lengths: dict[str, int], room: int) -> dict[str, int]:
    """Characters for each field: by weight, with what short fields leave going to the long ones."""
    limits: dict[str, int] = {}
    weight = sum(_WEIGHTS.values())
    for name in sorted(lengths, key=lambda name: lengths[name] / _WEIGHTS[name]):
        limits[name] = max(room * _WEIGHTS[name] // weight, 2)
        room -= min(lengths[name], limits[name])
        weight -= _WEIGHTS[name]
    return limits


@functools.cache
def _example() -> tuple[str, ...]:
    """The lines of the worked examples that a model may echo, in every form and language."""
    forms = Encode.__dataclass_fields__["form"].metadata["choices"]
    answers = (_fill(f"distill_{form}", zh).partition("\n\n")[2] for form in forms for zh in (False, True))
    return tuple(line for answer in answers for line in answer.splitlines())
