"""Says whether a stored step was judged right or wrong, from its verdicts and its runs' outcomes."""

from taskmem._core.model.policy import Policy
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.storage.schema import StoredStep


def verdict_of(step: StoredStep) -> Verdict | None:
    """Return the step's newest verdict, or None if its call has since turned from failing to working, or
    back.
    """
    return step.verdicts[-1].verdict if step.verdicts and step.verdicts[-1].at >= step.changed else None


def critics_verdict(step: StoredStep) -> Verdict | None:
    """Return `verdict_of(step)`, unless that is a user's rating from an imported log."""
    return None if step.verdicts and step.verdicts[-1].is_rating else verdict_of(step)


def outcome_of(step: StoredStep) -> Verdict | None:
    """Return how the runs that took this step ended, or None if some succeeded and others failed.

    If the step was the only one in each run, the newest outcome decides.
    """
    outcomes = list(step.outcomes.values())
    if step.concluded:
        outcomes = outcomes[-1:]
    return outcomes[-1] if len({succeeded(outcome) for outcome in outcomes}) == 1 else None


def judgement_of(step: StoredStep) -> Verdict | None:
    """Return the step's own verdict, or else the outcome of a run that had no other step."""
    return verdict_of(step) or (outcome_of(step) if step.concluded else None)


def judged_at(step: StoredStep) -> float:
    return step.verdicts[-1].at if step.verdicts else step.concluded or step.created


def went_well(step: StoredStep) -> bool | None:
    """Whether the step was right, by its verdict or else its runs' outcome. None if neither decides."""
    own = succeeded(verdict_of(step))
    return succeeded(outcome_of(step)) if own is None else own


def is_admitted(step: StoredStep, policy: Policy) -> bool:
    """Whether the policy's `store.admit` lets the step be recalled.

    All steps are stored, as a verdict may come later.
    """
    if policy.store.admit == "judged":
        return bool(step.verdicts or step.outcomes)
    return policy.store.admit == "all" or went_well(step) is True
