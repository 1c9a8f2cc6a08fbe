"""Chooses the few steps to learn from among those nearest to a situation."""

from collections.abc import Collection, Sequence

from taskmem._core.credit import is_retired, usefulness
from taskmem._core.keywords import keywords
from taskmem._core.messages import render
from taskmem._core.policy import Policy
from taskmem._core.protocols import Vector
from taskmem._core.scope import Scope
from taskmem._core.similarity import Candidate, match
from taskmem._core.situation import Situation
from taskmem._core.stored import StoredStep
from taskmem._core.transaction import Transaction
from taskmem._core.verdict import succeeded
from taskmem._core.views import outcome_of, tools_of, verdict_of

_DUPLICATE_OVERLAP = 0.8
_COMPARED_CHARS = 1000
# Enough to put a judged step ahead of an equally near one, too little to outweigh nearness.
_VERDICT_BONUS = 0.01
_OUTCOME_BONUS = 0.003


def find_steps(
    tx: Transaction, scope: Scope, query: Situation, vector: Vector, taken: Collection[str], policy: Policy
) -> list[StoredStep]:
    """The steps to serve, best first. `taken` are those of the asking history, which the agent can see."""
    settings = policy.retrieve
    limit = max(settings.candidates, 2 * settings.top_k)
    near = [
        (step, nearness)
        for step, nearness in tx.search(StoredStep, vector, scope.recalls, limit)
        if (step.id not in taken or step.verdicts) and not is_retired(step, policy.manage)
    ]
    matches = match(query, [Candidate(s.situation, nearness, tools_of(s), render(s.action)) for s, nearness in near], settings)
    scored = [
        (found.score + _evidence(step) + settings.usefulness_weight * usefulness(step), step)
        for (step, _), found in zip(near, matches, strict=True)
        if found.relevance >= settings.floor
    ]
    scored.sort(key=lambda pair: (-round(pair[0], 3), -_judged_at(pair[1]), pair[1].id))
    return _choose([step for _, step in scored], settings.top_k)


def went_well(step: StoredStep) -> bool | None:
    """A step's own verdict outranks its episode's outcome."""
    own = succeeded(verdict_of(step))
    return succeeded(outcome_of(step)) if own is None else own


def is_duplicate(one: StoredStep, other: StoredStep) -> bool:
    """Whether the agent did nearly the same in nearly the same situation."""
    return (
        tools_of(one) == tools_of(other)
        and _alike(one.situation.observation, other.situation.observation)
        and _alike(render(one.action), render(other.action))
    )


def _choose(ranked: Sequence[StoredStep], top_k: int) -> list[StoredStep]:
    """The best distinct steps, with a success and a failure among them where both exist."""
    chosen: list[StoredStep] = []
    for step in ranked:
        if len(chosen) < top_k and _adds_to(step, chosen):
            chosen.append(step)
    if top_k < 2 or not {True, False} <= {went_well(step) for step in ranked}:
        return chosen
    for wanted in (True, False):
        signs = [went_well(step) for step in chosen]
        missing = next((s for s in ranked if went_well(s) is wanted and _adds_to(s, chosen)), None)
        if wanted not in signs and missing:
            spare = [at for at, sign in enumerate(signs) if sign is None or signs.count(sign) > 1]
            chosen = [*chosen[: spare[-1]], *chosen[spare[-1] + 1 :], missing]
    return sorted(chosen, key=ranked.index)


def _adds_to(step: StoredStep, chosen: Sequence[StoredStep]) -> bool:
    """Look-alikes that were judged differently both stay: what little differs is the lesson."""
    sign = went_well(step)
    return not any(sign in (None, went_well(other)) and is_duplicate(step, other) for other in chosen)


def _alike(one: str, other: str) -> bool:
    ours, theirs = keywords(one[:_COMPARED_CHARS]), keywords(other[:_COMPARED_CHARS])
    return len(ours & theirs) >= _DUPLICATE_OVERLAP * len(ours | theirs) if ours or theirs else one == other


def _evidence(step: StoredStep) -> float:
    return _VERDICT_BONUS if step.verdicts else _OUTCOME_BONUS * (went_well(step) is True)


def _judged_at(step: StoredStep) -> float:
    return step.verdicts[-1].at if step.verdicts else step.created
