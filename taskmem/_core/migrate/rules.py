"""Converts the rules that earlier releases stored (formats 1 and 2) to the current format."""

from collections.abc import Sequence
from dataclasses import replace

from taskmem._core.model.scope import joined_labels, label_of
from taskmem._core.model.tools import read_result
from taskmem._core.model.verdict import succeeded
from taskmem._core.storage.runs import action_of, advice_hash, example_of, outcome_of, verdict_of
from taskmem._core.storage.schema import (
    StoredEpisode,
    StoredPlaybook,
    StoredRule,
    StoredStep,
    episode_row,
    playbook_row,
)
from taskmem._core.storage.transaction import Transaction


def upgrade_rules(ids: Sequence[str], tx: Transaction) -> None:
    """Convert the old-format rules with these ids, deleting those no longer in use. It is safe to repeat."""
    for rule in tx.get(StoredRule, ids).values():
        if rule.quoted:
            tx.put(_upgraded_quote(tx, rule))
        elif _is_outdated(tx, rule):
            tx.delete(StoredRule, [rule.id])
        else:
            tx.put(_upgraded_rule(tx, rule))


def _upgraded_quote(tx: Transaction, rule: StoredRule) -> StoredRule:
    """Convert an old rule that records a person's approval or rejection of a quoted step.

    It gains a hash of the advice, so that the decision also applies to the same advice from other runs.
    """
    if rule.advice:
        return rule
    step = tx.one(StoredStep, rule.source_ids[0])
    example = step and example_of(tx, step, read_result)
    said = rule.earlier[0] if rule.earlier else action_of(step) if step else rule.text
    return replace(
        rule,
        earlier=(),
        advice=example.advice if example else advice_hash(said),
        reach=rule.reach if rule.status == "rejected" else "",
    )


def _is_outdated(tx: Transaction, rule: StoredRule) -> bool:
    """Whether an old, unreviewed rule was out of use, because a verdict on a step behind it was reversed."""

    def has_turned(step: StoredStep) -> bool:
        then = (outcome_of(step), *(each.verdict for each in step.verdicts if each.at <= rule.created))[-1]
        return bool(then and step.verdicts) and succeeded(then) != succeeded(verdict_of(step))

    is_cache = rule.status == "learned" and not (rule.episode_id or rule.reviewed or rule.updated)
    return is_cache and any(map(has_turned, tx.get(StoredStep, rule.source_ids).values()))


def _upgraded_rule(tx: Transaction, rule: StoredRule) -> StoredRule:
    """Return an old rule in the current format, and record the runs that it came from as evidence for it."""
    rule = replace(rule, reach=rule.reach if rule.status == "rejected" else "")
    if rule.updated:  # It has been upgraded already.
        return rule
    steps = list(tx.get(StoredStep, rule.source_ids).values())
    rows = [episode_row(rule.scope, rule.episode_id)] if rule.episode_id else []
    rows = rows or [episode_row(step.scope, step.episode_id) for step in steps]
    if not (runs := tx.get(StoredEpisode, rows).values()):
        return replace(rule, episode_id="")
    for run in runs:
        tx.put(replace(run, read=run.revision, supports=tuple(dict.fromkeys((*run.supports, rule.id)))))
    scope = rule.scope.readers
    book = tx.one(StoredPlaybook, playbook_row(scope)) or StoredPlaybook(id=playbook_row(scope), scope=scope)
    tx.put(book.having_read(runs, rule.tools))
    return replace(
        rule,
        scope=scope if rule.status == "learned" else rule.scope,
        episode_id="",
        updated=rule.created,
        judged=any(run.outcomes for run in runs) or any(step.verdicts for step in steps),
        run_labels=joined_labels(*rule.run_labels, *(label_of(run.labels) for run in runs)),
    )
