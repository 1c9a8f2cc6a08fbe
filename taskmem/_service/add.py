"""Carries out `add_messages`: checks the arguments, embeds and stores the new steps, and has them judged."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.history import History
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import Recall
from taskmem._core.model.scope import Scope, check_name, checked_tags
from taskmem._core.model.verdict import Verdict, VerdictLike, given_verdict
from taskmem._core.write.credit import Served, is_held_out, served_of
from taskmem._core.write.steps import Add, Added, MissingVectors, apply_add, plan_add
from taskmem._service.parts import Parts


async def store_add(parts: Parts, add: Add, *, judge_now: bool) -> Added:
    """Embed and store the new steps of one `add_messages` call.

    With `judge_now`, the critic judges a new last step at the same time.
    """
    plan = await parts.db.read(lambda tx: plan_add(tx, add))
    vectors = await _embed(parts, add.history, plan.new_steps)

    async def apply(verdict: Verdict | None) -> Added:
        while True:
            try:
                return await parts.db.write(
                    lambda tx: apply_add(tx, replace(add, verdict=verdict), vectors), planned=True
                )
            except MissingVectors as missing:  # A step of the plan was forgotten since.
                vectors.update(await _embed(parts, add.history, missing.steps))

    if judge_now and parts.judge and plan.due:
        return await parts.judge.judge_while_storing(add.history, plan.due, apply)
    return await apply(add.verdict)


def checked_add(
    parts: Parts,
    scope: Scope,
    history: History,
    recalled: History,
    *,
    use_critic: bool,
    verdict: VerdictLike | None = None,
    outcome: VerdictLike | None = None,
    episode_id: str | None = None,
    served: Served | Recall | Iterable[Any] | None = None,
    response_id: str | None = None,
    tags: object = None,
) -> Add:
    """Check the arguments of `add_messages`, and return them with the advice that the run was given.

    That advice is looked up by `recalled`: the same messages as `history`, with the step ids they had at
    recall. The ids differ only when a user shares the run with their project.
    """
    if response_id is not None:
        check_name("response_id", response_id)
    if not history.messages:
        raise InputError("messages is empty. Pass the history, with at least one assistant turn.")
    if verdict is not None and not history.actions:
        raise InputError("The verdict has no step to judge. Pass a history with an assistant turn.")
    recent = parts.recent.served_to(recalled, episode_id)
    held_out = is_held_out(parts.policy.retrieve.holdout, history, episode_id)
    given = served_of((history.served or recent) if served is None else served)
    if served is None:  # A block in the history names its rules, but not their version.
        given = given._replace(versions=recent.versions)
    if history.advice and not given.tokens:
        given = given._replace(tokens=sum(map(parts.count_tokens, history.advice)))
    return Add(
        scope=scope,
        history=history,
        episode_id=episode_id,
        verdict=given_verdict(verdict),
        outcome=given_verdict(outcome),
        served=given,
        served_is_guess=served is None and not history.served,
        held_out=held_out if recent.held_out is None else recent.held_out,
        response_id=response_id,
        tags=checked_tags(tags),
        judge_steps=parts.policy.encode.judge if use_critic and parts.judge else "none",
        read_result=parts.read_result,
    )


async def _embed(parts: Parts, history: History, steps: Sequence[int]) -> dict[int, Vector]:
    return dict(zip(steps, await parts.db.vectors([history.situation(n) for n in steps]), strict=True))
