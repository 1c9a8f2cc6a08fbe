"""Builds `Recall.explanation` from the reasons and scores that the stages of a recall recorded."""

from collections.abc import Collection
from typing import Literal

from taskmem._core.advice.block import as_written
from taskmem._core.model.records import Considered, Recall
from taskmem._core.search.rank import Entry, Stop, Why
from taskmem._core.storage.masking import Masker
from taskmem._core.storage.runs import action_of
from taskmem._core.storage.schema import StoredNote, StoredRule, StoredStep
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.frame import excerpt

_KINDS: dict[str, Literal["step", "rule", "note"]] = {"r": "rule", "s": "step", "n": "note"}


def mask_candidates(tx: Transaction, why: Why, masker: Masker) -> None:
    """Hide other users' personal values in `why`, the steps and rules that a recall considered."""
    items = [entry.item for entry in why.values()]
    steps = [item for item in items if isinstance(item, StoredStep)]
    masker.load(tx, steps, [item for item in items if isinstance(item, StoredRule)])
    for entry in why.values():
        if isinstance(entry.item, StoredStep):
            entry.item = masker.step(entry.item)
        elif isinstance(entry.item, StoredRule):
            entry.item = masker.rule(entry.item)


def explained(
    why: Why, recall: Recall, sent: Collection[str], budget: int, held_out: bool
) -> list[Considered]:
    """List every rule, step and note that a recall considered, with why it was or was not in the advice.

    Those in the advice come first, then the other rules, steps and notes by score.
    """
    shown = {item.id for item in (*recall.rules, *recall.notes)}
    carried = {source: rule.id for rule in reversed(recall.rules) for source in rule.source_ids}
    used = {step.id for step in (*recall.steps, *recall.plan)}

    def outcome(name: str, entry: Entry) -> Stop:
        if name in shown:
            return Stop("served", "")
        if name in carried and name in used:
            return Stop("served", f"It is part of {carried[name]}.")
        if entry.stop:
            return entry.stop
        if held_out:
            return Stop("holdout", "This run is in the holdout, which is given no advice.")
        if name in sent:
            return Stop("duplicate", "This run has been given it already.")
        if not isinstance(entry.item, StoredStep) and not as_written(_text(entry)):
            return Stop("status", "It reads as an attempt to override the prompt.")
        return Stop("budget", f"It did not fit into the budget of {budget:,} tokens.")

    considered = [
        Considered(
            id=name,
            kind=_KINDS[name[0]],
            text=_text(entry),
            served=stop.reason == "served",
            reason=stop.reason,
            detail=stop.detail,
            scores={label: round(float(score), 3) for label, score in entry.scores.items()},
        )
        for name, entry in why.items()
        for stop in [outcome(name, entry)]
    ]
    order = list(_KINDS.values())
    return sorted(considered, key=lambda c: (not c.served, order.index(c.kind), -c.scores.get("score", 0)))


def _text(entry: Entry) -> str:
    if isinstance(item := entry.item, StoredRule | StoredNote):
        return item.text
    assert isinstance(item, StoredStep)
    return f"{excerpt(item.situation.observation, 160)} -> {excerpt(action_of(item), 200)}"
