"""How a step was judged: the one answer for every stage and edge."""

from taskmem._core.model.policy import Policy
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.storage.schema import StoredStep


def verdict_of(step: StoredStep) -> Verdict | None:
    """The step's newest verdict, unless the call has had another kind of result since."""
    return step.verdicts[-1].verdict if step.verdicts and step.verdicts[-1].at >= step.changed else None


def outcome_of(step: StoredStep) -> Verdict | None:
    """Episodes that shared a step and ended differently say nothing about it, unless it was all of each."""
    outcomes = list(step.outcomes.values())
    if step.concluded:
        outcomes = outcomes[-1:]
    return outcomes[-1] if len({succeeded(outcome) for outcome in outcomes}) == 1 else None


def judgement_of(step: StoredStep) -> Verdict | None:
    """The step's own verdict, or else the outcome of a run that had no other step."""
    return verdict_of(step) or (outcome_of(step) if step.concluded else None)


def judged_at(step: StoredStep) -> float:
    return step.verdicts[-1].at if step.verdicts else step.concluded or step.created


def went_well(step: StoredStep) -> bool | None:
    """What the step's verdict says, or else the outcome of its runs."""
    own = succeeded(verdict_of(step))
    return succeeded(outcome_of(step)) if own is None else own


def is_admitted(step: StoredStep, policy: Policy) -> bool:
    """Every step is stored, since its verdict may come later. Only the admitted ones are recalled."""
    if policy.store.admit == "judged":
        return bool(step.verdicts or step.outcomes)
    return policy.store.admit == "all" or went_well(step) is True
