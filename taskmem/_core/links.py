"""Follows links from the best step: on through its episode, and to steps that share a rule or a tool."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from taskmem._core.stored import StoredEpisode, StoredRule, StoredStep, episode_row
from taskmem._core.transaction import Transaction
from taskmem._core.views import tools_of

Fits = Callable[[StoredStep, Sequence[StoredStep]], bool]
"""Whether a step may be served along with some others."""

_MOST_KIN = 8


def following(tx: Transaction, step: StoredStep, count: int) -> list[StoredStep]:
    """What came next in the episode that first took the step."""
    ids = _run(tx, step)
    return list(tx.get(StoredStep, ids[ids.index(step.id) + 1 :][:count]).values())


def episode_part(tx: Transaction, step: StoredStep, size: int) -> list[StoredStep]:
    """The step's episode or, if it has more than `size` steps, the part that holds the step.

    Parts start at fixed places, so that all the steps of one share its cached rules.
    """
    ids = _run(tx, step)
    return list(tx.get(StoredStep, ids[ids.index(step.id) // size * size :][:size]).values())


def sharing(tx: Transaction, best: StoredStep, near: Sequence[StoredStep]) -> list[StoredStep]:
    """Steps that a rule cites along with `best`, then those of `near` that call one of its tools."""
    tools = set(tools_of(best))
    users = [step for step in near if not tools.isdisjoint(tools_of(step))]
    # What a critic said about a tool teaches more than one more call of it.
    return [*tx.get(StoredStep, best.kin).values(), *sorted(users, key=lambda step: not step.verdicts)]


def extend(chosen: list[StoredStep], linked: Sequence[StoredStep], count: int, fits: Fits) -> None:
    """Add up to `count` of the linked steps to the chosen ones."""
    size = len(chosen) + count
    for step in linked:
        if len(chosen) < size and all(step.id != other.id for other in chosen) and fits(step, chosen):
            chosen.append(step)


def link_sources(tx: Transaction, rule: StoredRule) -> None:
    """Have a rule's sources name each other. None learns of a step that its readers may not read."""
    sources = tx.get(StoredStep, rule.source_ids).values()
    for step in sources:
        if step.scope == rule.scope:
            kin = dict.fromkeys((*(other.id for other in sources if other is not step), *step.kin))
            tx.put(replace(step, kin=tuple(kin)[:_MOST_KIN]))


def _run(tx: Transaction, step: StoredStep) -> Sequence[str]:
    episode = tx.one(StoredEpisode, episode_row(step.scope, step.episode_id))
    return episode.steps if episode and step.id in episode.steps else [step.id]
