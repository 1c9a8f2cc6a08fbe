"""Reads the versions of a view's playbooks, and rolls them back."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, time
from typing import NamedTuple, TypeAlias

from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import Rule, RuleChange, Version
from taskmem._core.model.scope import Scope
from taskmem._core.storage.counts import runs_behind
from taskmem._core.storage.public import public_records
from taskmem._core.storage.schema import (
    StoredEpisode,
    StoredPlaybook,
    StoredRule,
    StoredVersion,
    playbook_row,
    situation_of_text,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.versions import change_between, note_version, undone
from taskmem._service.parts import Parts

When: TypeAlias = str | date
"""A version's id, or a date or time. A date stands for its end, in local time."""


class _Past(NamedTuple):
    """A moment, the versions that came after it, and the playbook that it is about, if only one."""

    at: float
    later: list[StoredVersion]
    scope: Scope | None


def versions_in(tx: Transaction, view: Scope, limit: int | None) -> list[Version]:
    """Newest first."""
    if limit is not None and (type(limit) is not int or limit < 0):
        raise InputError(f"limit must be a whole number of versions, 0 or more, not {limit!r}.")
    found = (
        tx.all(StoredVersion, view.listed) if limit is None else tx.latest(StoredVersion, view.listed, limit)
    )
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
    """The rules that were served then, or now, oldest first."""
    past = None if when is None else _past(tx, view, when)
    where = {"scope": [past.scope.key]} if past and past.scope else view.listed
    rules = {rule.id: rule for rule in tx.all(StoredRule, where)} | undone(past.later if past else ())
    served = (rule for rule in rules.values() if rule and rule.status != "rejected")
    return public_records(tx, sorted(served, key=lambda rule: rule.created))


def changes_since(tx: Transaction, view: Scope, when: When) -> list[RuleChange]:
    """What sets the present playbook apart from that one. A rewording's `why` has the earlier words."""
    then = undone(_past(tx, view, when).later)
    now = tx.get(StoredRule, then)
    return [each for name in reversed(then) if (each := _change(then[name], now.get(name)))]


async def roll_back(parts: Parts, view: Scope, when: When) -> list[RuleChange]:
    """Undo what the distiller and other rollbacks have done since, in one write."""
    parts.db.require_writable()
    vectors: dict[str, Vector] = {}

    def wanted(tx: Transaction) -> list[str]:
        rules = undone(_past(tx, view, when).later).values()
        return [*{rule.text for rule in rules if rule} - vectors.keys()]

    def write(tx: Transaction) -> list[RuleChange] | None:
        if wanted(tx):  # The playbook has changed since its texts were embedded.
            return None
        past, changes = _past(tx, view, when), []
        if past.scope and not view.owns(past.scope):
            raise NotFoundError(f"{when} belongs to a wider scope than this view. Roll it back from there.")
        for scope in {each.scope: None for each in past.later if view.owns(each.scope)}:
            later = [each for each in past.later if each.scope == scope]
            changes += _restore(part := tx.nested(), scope, later, past.at, vectors)
            tx.keep(part)
        return changes

    while True:
        texts = await parts.db.read(wanted)
        vectors.update(zip(texts, await parts.db.vectors([*map(situation_of_text, texts)]), strict=True))
        if (done := await parts.db.write(write)) is not None:
            return done


def _restore(
    tx: Transaction, scope: Scope, later: Sequence[StoredVersion], at: float, vectors: dict[str, Vector]
) -> list[RuleChange]:
    """Roll one playbook back. A rule that a person has reviewed since `at` stays as it is."""
    later = [each for each in later if each.cause in ("learning", "rollback")]
    then = undone(later)
    now = tx.get(StoredRule, then)
    changes, restored, orphans = [], set[str](), list[StoredEpisode]()
    for name, rule in reversed(then.items()):
        current = now.get(name)
        if (current and current.reviewed > at) or not (change := _change(current, rule)):
            continue
        if rule and any(set(rule.ids).intersection(run.supports) for run in runs_behind(tx, rule)):
            tx.put(rule, vectors[rule.text])
            restored.update(rule.ids)
        elif current and not rule:
            orphans += runs_behind(tx, current)
            tx.delete(StoredRule, [name])
        else:
            continue
        changes.append(change)
    # By row, whether the run is to teach. The oldest version that names it decides.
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


def _past(tx: Transaction, view: Scope, when: When) -> _Past:
    if isinstance(when, str) and re.fullmatch(r"v[a-z2-7]{12}", name := when.strip()):
        version = tx.one(StoredVersion, name)
        if version is None or not view.sees(version.scope):
            raise NotFoundError(f"This view has no version {name}. See: taskmem playbook log")
        same = tx.all(StoredVersion, {"scope": [version.scope.key]})
        return _Past(
            version.created, [each for each in same if each.created > version.created], version.scope
        )
    at = _moment(when)
    return _Past(at, [each for each in tx.all(StoredVersion, view.listed) if each.created > at], None)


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
