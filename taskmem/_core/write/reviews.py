"""Stores a person's decision on a rule."""

from dataclasses import replace
from typing import Any, cast, get_args

from taskmem._core.errors import InputError
from taskmem._core.model.records import MAX_RULE_CHARS, Status
from taskmem._core.model.scope import Scope
from taskmem._core.model.tools import advised_tools
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.schema import (
    StoredEpisode,
    StoredPlaybook,
    StoredRule,
    StoredStep,
    episode_row,
    playbook_row,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.redact import safe

_WORDINGS = 8
_VERBS = {"approve": "approved", "reject": "rejected"}


def checked_status(given: object) -> Status:
    status = str(given).strip().lower()
    if (status := _VERBS.get(status, status)) not in get_args(Status):
        raise InputError(f"status must be approved, rejected or learned, not {given!r:.40}.")
    return cast(Status, status)


def checked_text(text: Any) -> str:
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_RULE_CHARS:
        raise InputError(f"A rule must be text of 1 to {MAX_RULE_CHARS:,} characters. Split a longer one.")
    return safe(text).replace("\r\n", "\n").strip()


def without_rewording(tx: Transaction, rule: StoredRule) -> StoredRule:
    """A reviewed rule as it was worded before a person reworded it."""
    if rule.status == "learned" or rule.quoted or not (rule.reworded and rule.earlier):
        return rule
    known = book.tools if (book := tx.one(StoredPlaybook, playbook_row(rule.scope))) else ()
    tools = tuple(name for name in advised_tools(rule.earlier[0], known) if name in known)
    return replace(rule, text=rule.earlier[0], earlier=(), reworded=False, tools=tools, check="unchecked")


def decided(tx: Transaction, rule: StoredRule, status: Status, text: str, reviewer: Scope) -> StoredRule:
    """The rule as reviewed, with all that it needs once its evidence has gone."""
    steps = tx.get(StoredStep, rule.source_ids)
    runs = tx.get(
        StoredEpisode, [episode_row(step.scope, step.episode_id) for step in steps.values()]
    ).values()
    # The tags that all its runs have.
    tags = dict(set.intersection(*(set(run.labels.items()) for run in runs))) if runs else rule.labels
    known = {*rule.tools, *(tool for step in steps.values() for tool in tools_of(step))}
    is_same = status == rule.status and text == rule.text
    keeps_tools = status != "approved" or (text == rule.text and (rule.quoted or not rule.source_ids))
    # The wording from before the first rewording stays first, for `without_rewording`.
    first = rule.earlier[:1] if rule.reworded else (rule.text,) * (text != rule.text)
    later = dict.fromkeys(each for each in (*rule.earlier, rule.text) if each not in (text, *first))
    return replace(
        rule,
        text=text,
        status=status,
        reworded=rule.reworded or text != rule.text,
        earlier=(*first, *tuple(later)[1 - _WORDINGS :]),
        tools=rule.tools if keeps_tools else advised_tools(text, known),
        labels=dict(sorted(tags.items())) if rule.status == "learned" else rule.labels,
        reach=reviewer.key if status == "rejected" else "",
        reviewed=rule.reviewed if is_same and not rule.imported else tx.now(),
        imported=False,
        flagged=False,
        check=rule.check if text == rule.text else "unchecked",
    )
