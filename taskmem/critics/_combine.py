"""Several critics as one."""

from collections.abc import Iterable
from typing import Any

import anyio

from taskmem._core.errors import InputError
from taskmem._core.history.parse import parse
from taskmem._core.model.protocols import Critic
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.runtime.log import warn
from taskmem._core.write.critic import call_critic
from taskmem.critics._turns import AsyncCritic


def combine(*critics: Critic) -> AsyncCritic:
    """Runs critics, sync or async, at once. Any that says wrong decides; those that say nothing are skipped.

    The score is the lowest, and the comments are joined. If a critic fails and none says wrong, its
    error is raised, which leaves the step unjudged: it might have been the one to object.
    """
    if not critics or not all(map(callable, critics)):
        raise InputError("combine takes one or more critics: combine(tool_errors(), llm_judge(chat)).")

    async def critic(messages: Iterable[Any]) -> Verdict | None:
        history = parse(messages)
        answers: list[Verdict | None] = [None] * len(critics)
        faults: list[Exception] = []

        async def ask(number: int) -> None:
            try:
                answers[number] = await call_critic(critics[number], list(history))
            except Exception as error:  # noqa: BLE001 - a critic is the user's code
                faults.append(error)

        async with anyio.create_task_group() as group:
            for number in range(len(critics)):
                group.start_soon(ask, number)
        verdicts = [verdict for verdict in answers if verdict]
        wrong = [verdict for verdict in verdicts if succeeded(verdict) is False]
        if faults and not wrong:
            raise faults[0]
        for fault in faults:
            warn("One of the combined critics failed; another judged the step wrong.", fault)
        if wrong:  # Praise from the others would only blur the lesson.
            return _merged(False, wrong)
        return _merged(True if any(map(succeeded, verdicts)) else None, verdicts) if verdicts else None

    return critic


def _merged(correctness: bool | None, verdicts: list[Verdict]) -> Verdict:
    score = min((verdict.score for verdict in verdicts if verdict.score is not None), default=None)
    comments = dict.fromkeys(verdict.comment for verdict in verdicts if verdict.comment)
    return Verdict(correctness, score, " ".join(comments))
