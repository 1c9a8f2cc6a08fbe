"""Reads the earlier versions of a user's or project's rules, and rolls the rules back to one of them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, time
from typing import TypeAlias

from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.records import Rule, RuleChange, Version
from taskmem._core.model.scope import Scope
from taskmem._core.storage.lookup import runs_behind
from taskmem._core.storage.public import public_records
from taskmem._core.storage.schema import (
    StoredEpisode,
    StoredPlaybook,
    StoredRule,
    StoredVersion,
    playbook_row,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.versions import change_between, note_version, undone

When: TypeAlias = str | date
"""A version's id, or a date or time. A date stands for its end, in local time."""


def versions_in(tx: Transaction, view: Scope, limit: int | None) -> list[Version]:
    """Return the last `limit` (or all) versions of the rules of `view`, a user or project, newest first."""
    if limit is not None and (type(limit) is not int or limit < 0):
        raise InputError(f"limit must be a whole number of versions, 0 or more, not {limit!r}.")
    where = view.listed
    found = tx.all(StoredVersion, where) if limit is None else tx.latest(StoredVersion, where, limit)
    versions = sorted(found, key=lambda each: -each.created)
    runs = tx.get(StoredEpisode, (row for each in versions for row in (*each.runs, *each.taken_back)))
    return [
        Version(
            id=each.id,
            created=each.created,
            cause=each.cause,
            changes=tuple(RuleChange(edit.change, edit.id, edit.text, edit.why) for edit in each.edits),
            runs=tuple(runs[row].episode_id for row in each.runs if row in runs),
            taken_back=tuple(runs[row].episode_id for row in each.taken_back if row in runs),
            user=each.scope.user,
            project=each.scope.project,
        )
        for each in versions
    ]


def rules_at(tx: Transaction, view: Scope, when: When | None) -> list[Rule]:
    """Return the rules in force at `when` (a version's id or a time), or now if it is None, oldest first."""
    _, later, scope = (0.0, [], None) if when is None else _past(tx, view, when)
    rules = {rule.id: rule for rule in tx.all(StoredRule, {"scope": [scope.key]} if scope else view.listed)}
    served = (rule for rule in (rules | undone(later)).values() if rule and rule.status != "rejected")
    return public_records(tx, sorted(served, key=lambda rule: rule.created))


def changes_since(tx: Transaction, view: Scope, when: When) -> list[RuleChange]:
    """Return how each rule has changed since `when`. For a reworded rule, `why` has the old text."""
    _, later, _ = _past(tx, view, when)
    now = tx.get(StoredRule, then := undone(later))
    return [each for name in reversed(then) if (each := _change(then[name], now.get(name)))]


def roll_back(tx: Transaction, view: Scope, when: When) -> list[RuleChange]:
    """Undo the changes that learning and other rollbacks made to the rules since `when`, and return them."""
    at, later, named = _past(tx, view, when)
    if named and not view.owns(named):
        raise NotFoundError(f"{when} belongs to a wider scope than this view. Roll it back from there.")
    changes = []
    for scope in {each.scope: None for each in later if view.owns(each.scope)}:
        own = [each for each in later if each.scope == scope and each.cause in ("learning", "rollback")]
        changes += _restore(part := tx.nested(), scope, own, at)
        tx.keep(part)
    return changes


def _restore(tx: Transaction, scope: Scope, later: Sequence[StoredVersion], at: float) -> list[RuleChange]:
    """Undo the changes that the versions in `later` made to one user's or project's rules.

    A rule that a person has reviewed since the time `at` stays as it is.
    """
    now = tx.get(StoredRule, then := undone(later))
    changes, restored, orphans = [], set[str](), list[StoredEpisode]()
    for name, rule in reversed(then.items()):
        current = now.get(name)
        if (current and current.reviewed > at) or not (change := _change(current, rule)):
            continue
        if rule and any(set(rule.ids).intersection(run.supports) for run in runs_behind(tx, rule)):
            tx.put(rule)
            restored.update(rule.ids)
        elif current and not rule:
            orphans += runs_behind(tx, current)
            tx.delete(StoredRule, [name])
        else:
            continue
        changes.append(change)
    # By row, whether a run may still be learned from and quoted. The oldest version that names it decides.
    teaches = {run.id: False for run in orphans if not tx.get(StoredRule, run.supports)}
    for version in sorted(later, key=lambda each: -each.created):
        teaches |= dict.fromkeys(version.runs, False) | dict.fromkeys(version.taken_back, True)
    turned = [run for row, run in tx.get(StoredEpisode, teaches).items() if run.is_taken_back == teaches[row]]
    for run in turned:
        tx.put(replace(run, taken_back=0 if teaches[run.id] else run.revision))
    if book := tx.one(StoredPlaybook, playbook_row(scope)):
        overturned = tuple(name for name in book.overturned if name not in restored)
        # A higher number tells a distiller that is at work that it has read an outdated playbook.
        tx.put(replace(book, overturned=overturned, version=book.version + bool(changes)))
    back, away = ([run.id for run in turned if teaches[run.id] == flag] for flag in (True, False))
    note_version(tx, "rollback", runs=back, taken_back=away)
    return changes


def _change(before: StoredRule | None, after: StoredRule | None) -> RuleChange | None:
    if not (rule := after or before) or not (change := change_between(before, after)):
        return None
    was = f"It was: {before.text}" if before and before.text != rule.text else ""
    return RuleChange(change, rule.id, rule.text, was)


def _past(tx: Transaction, view: Scope, when: When) -> tuple[float, list[StoredVersion], Scope | None]:
    """Return the time of `when` (a date or version id), the rule versions since, and the id's owner."""
    if isinstance(when, str) and re.fullmatch(r"v[a-z2-7]{12}", name := when.strip()):
        if (version := tx.one(StoredVersion, name)) is None or not view.sees(version.scope):
            raise NotFoundError(f"This view has no version {name}. See: taskmem playbook log")
        at, scope = version.created, version.scope
    else:
        at, scope = _moment(when), None
    versions = tx.all(StoredVersion, {"scope": [scope.key]} if scope else view.listed)
    return at, [each for each in versions if each.created > at], scope


def _moment(when: When) -> float:
    try:
        if isinstance(when, str):
            when = (datetime if ":" in when else date).fromisoformat(when.strip())
        return (when if isinstance(when, datetime) else datetime.combine(when, time.max)).timestamp()
    except (ValueError, TypeError, OverflowError):
        raise InputError(
            f"{when!r:.60} names no version. Give an id from `taskmem playbook log`, "
            "a date such as 2026-03-01, or a time such as 2026-03-01T14:30."
        ) from None
