"""How a step or a piece of advice has done: the one answer for every stage and edge."""

from collections.abc import Callable
from functools import wraps
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from taskmem._core.model.failures import error_in
from taskmem._core.model.policy import Manage, Policy
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.storage.schema import (
    Credited,
    Role,
    StoredNote,
    StoredRule,
    StoredStep,
)

Standing: TypeAlias = Literal[
    "right", "disputed", "wrong", "failed", "commented", "run_succeeded", "detour", "run_failed", "unjudged"
]
"""`disputed` was judged right in a run that it seems to have lost. `failed` met an error or a refusal."""

_WENT_WELL: dict[Standing, bool] = {
    "right": True,
    "disputed": True,
    "run_succeeded": True,
    "wrong": False,
    "failed": False,
    "run_failed": False,
}
_PLAIN = Role()
T = TypeVar("T")


class InRun(NamedTuple):
    episode_id: str
    won: bool | None
    comment: str
    role: Role


def once(work_out: Callable[[StoredStep], T]) -> Callable[[StoredStep], T]:
    """Steps never change, and a recall asks the same of each many times, so the step keeps the answer."""
    name = work_out.__name__

    @wraps(work_out)
    def known(step: StoredStep) -> T:
        if name not in (kept := vars(step)):
            kept[name] = work_out(step)
        answer: T = kept[name]
        return answer

    return known


def judgement_of(step: StoredStep) -> Verdict | None:
    """An episode's outcome says little about one step, unless that step was all of it."""
    return verdict_of(step) or (outcome_of(step) if step.concluded else None)


def verdict_of(step: StoredStep) -> Verdict | None:
    return step.verdicts[-1].verdict if step.verdicts and step.verdicts[-1].at >= step.changed else None


def outcome_of(step: StoredStep) -> Verdict | None:
    """Episodes that shared a step and ended differently say nothing about it, unless it was all of each."""
    outcomes = list(step.outcomes.values())
    if step.concluded:
        outcomes = outcomes[-1:]
    return outcomes[-1] if len({succeeded(outcome) for outcome in outcomes}) == 1 else None


def is_admitted(step: StoredStep, policy: Policy) -> bool:
    """Every step is stored, since its verdict may come later. Only the admitted ones are recalled."""
    if is_retired(step, policy.manage):
        return False
    if policy.store.admit == "judged":
        return bool(step.verdicts or step.outcomes)
    return policy.store.admit == "all" or went_well(step) is True


@once
def standing(step: StoredStep) -> Standing:
    """A step's own verdict outranks its result, and that outranks how its episodes ended."""
    own, runs = succeeded(judgement_of(step)), runs_of(step)
    if own is not None:
        harmful = all(run.won is False and (run.comment or run.role.kind == "suspect") for run in runs)
        return "wrong" if not own else "disputed" if runs and harmful else "right"
    if error_in(step.latest or step.results):
        return "failed"
    if verdict_of(step):
        return "commented"
    if won := [run.role for run in runs if run.won]:
        if any(role.kind != "detour" for role in won) or step.latest:
            return "run_succeeded"
        return "failed" if any(role.then for role in won) else "detour"
    return "run_failed" if any(run.won is False for run in runs) else "unjudged"


@once
def went_well(step: StoredStep) -> bool | None:
    judged = standing(step)
    return succeeded(outcome_of(step)) if judged == "commented" else _WENT_WELL.get(judged)


@once
def runs_of(step: StoredStep) -> list[InRun]:
    """The step's latest episodes that have an outcome, oldest first."""
    return [
        InRun(name, succeeded(outcome), outcome.comment or "", step.roles.get(name, _PLAIN))
        for name, outcome in step.outcomes.items()
    ]


def judged_at(step: StoredStep) -> float:
    return step.verdicts[-1].at if step.verdicts else step.concluded or step.created


_RETIRE_WIN_RATE = 0.2
_BAD_LUCK = 0.001
WATCHED_RUNS = 10
_FLAGGED_AFTER, _FLAGGED_SHARE = 5, 0.75


def usefulness(item: Credited) -> float:
    """From -1 to 1: the share of wins, drawn towards 0 while there are few trials."""
    return (2 * item.wins - item.trials) / (item.trials + 2)


def is_flagged(rule: StoredRule) -> bool:
    """Whether an approved rule keeps preceding a failed step or run."""
    latest = [*rule.recent.values()][-WATCHED_RUNS:]
    return sum(map(bool, latest)) >= max(_FLAGGED_AFTER, _FLAGGED_SHARE * len(latest))


def is_retired(item: Credited, settings: Manage) -> bool:
    """Whether an item has hardly ever worked, or has failed more often in a row than luck explains.

    Runs fail for many reasons, so outcomes never retire a note, an approved rule or a right step.
    """
    if isinstance(item, StoredNote) or (isinstance(item, StoredRule) and item.status == "approved"):
        return False
    if isinstance(item, StoredStep) and went_well(item):
        return False
    if settings.retire_after is None or item.trials < settings.retire_after:
        return False
    if item.wins <= _RETIRE_WIN_RATE * item.trials:
        return True
    earlier = max(item.trials - item.streak, item.wins)
    failure_rate = (earlier - item.wins + 1) / (earlier + 2)
    return item.streak >= settings.retire_after and failure_rate**item.streak < _BAD_LUCK
