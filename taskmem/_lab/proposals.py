"""Chooses the next policy that an evolution tries: by an LLM's diagnosis of failures, or else by chance."""

import json
from collections.abc import Iterable, Mapping, Sequence
from random import Random
from typing import Any

from taskmem._core.errors import InputError, ModelError
from taskmem._core.model.messages import SystemMessage, UserMessage
from taskmem._core.model.policy import FORMS, Policy
from taskmem._core.model.protocols import ChatClient
from taskmem._core.text.json_reply import json_in
from taskmem._core.text.phrases import long_excerpt, phrase
from taskmem._core.text.reasoning import without_reasoning
from taskmem._lab.fitness import Fitness
from taskmem._lab.front import Candidate, pareto_ranks
from taskmem.prompts import _fill

SETTINGS = {"guidance": "encode", "form": "encode", "budget": "retrieve", "top_k": "retrieve"}
"""All that an evolution changes, each with its part of the policy."""
_DRAWN = {"form": FORMS, "budget": (500, 1000, 2000, 3000, 4500), "top_k": (0, 1, 3, 6, 10)}
_FAILURES, _FAILURE_CHARS = 10, 5000


def settings_of(policy: Policy) -> dict[str, Any]:
    return {name: getattr(getattr(policy, part), name) for name, part in SETTINGS.items()}


def with_settings(policy: Policy, values: Mapping[str, Any]) -> Policy:
    for name in SETTINGS.keys() & values.keys():
        policy = policy.replace(**{SETTINGS[name]: {name: values[name]}})
    return policy


def changes(old: Policy, new: Policy) -> dict[str, tuple[Any, Any]]:
    """By its dotted name, each setting that differs, with its old and its new value."""
    before, after = settings_of(old), settings_of(new)
    return {f"{part}.{n}": (before[n], after[n]) for n, part in SETTINGS.items() if before[n] != after[n]}


def drawn(policy: Policy, random: Random, *, has_distiller: bool) -> Policy:
    """The policy with settings drawn at random. Only a distiller has a use for the form."""
    names: Iterable[str] = _DRAWN if has_distiller else ("budget", "top_k")
    return with_settings(policy, {name: random.choice(_DRAWN[name]) for name in names})


async def diagnosed(
    chat: ChatClient, tried: Sequence[Candidate], parent: Candidate, fitness: Fitness, zh: bool
) -> tuple[Policy, str]:
    """The LLM's change to the parent's policy, with its diagnosis of the parent's failures."""
    rows = [
        {"name": each.name, "rank": rank, "success": round(each.success, 3), "tokens": round(each.tokens)}
        | settings_of(each.policy)
        for each, rank in zip(tried, pareto_ranks(tried), strict=True)
    ]
    failures = (long_excerpt(each, _FAILURE_CHARS) for each in fitness.failures[:_FAILURES])
    shown = [
        "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "\n".join([phrase("heading_playbook", zh), *(f"- {long_excerpt(r, 1000)}" for r in fitness.rules)]),
        *(f"{phrase('heading_case', zh, number=n)}\n{text}" for n, text in enumerate(failures, 1)),
    ]
    task = _fill("evolve", zh, parent=parent.name, forms=", ".join(FORMS))
    answer = await chat.create([SystemMessage(task), UserMessage("\n\n".join(shown))])
    data = json_in(without_reasoning(answer.content))
    try:
        return with_settings(parent.policy, data["settings"]), long_excerpt(str(data["diagnosis"]), 1000)
    except (InputError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"its proposal cannot be used: {error}") from error
