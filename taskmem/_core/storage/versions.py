"""Keeps the history of a playbook (a user's or project's rules), and removes forgotten text from it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from taskmem._core.model.records import Cause, Change, RuleChange
from taskmem._core.model.scope import Scope
from taskmem._core.storage.schema import (
    StoredEdit,
    StoredEpisode,
    StoredPlaybook,
    StoredRule,
    StoredVersion,
    playbook_row,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import make_id


def note_version(
    tx: Transaction,
    cause: Cause,
    changes: Iterable[RuleChange] = (),
    *,
    runs: Sequence[str] = (),
    taken_back: Sequence[str] = (),
) -> None:
    """Add the rule changes in this transaction to the rule history of each affected user or project.

    `changes` give the reason for each rule's change. `runs` are the ids of the runs that the rules were
    learned from, and `taken_back` the ids of runs whose rules a rollback undid.
    """
    names = [name for name in tx.changed if name[0] == "r"]
    old, new = tx.at_start().get(StoredRule, names), tx.get(StoredRule, names)
    whys = {each.id: each.why for each in changes if each.change != "refused"}
    edits: dict[Scope, list[StoredEdit]] = defaultdict(list)
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        rule = after or old[name]
        if change := change_between(before, after):
            edit = StoredEdit(name, change, "" if rule.stale else rule.text, whys.get(name, ""))
            # A stale rule may still tell of a removed run, so no copy of it is kept.
            edit = replace(edit, before=None if before and before.stale else before)
            edits[rule.scope.readers].append(StoredEdit(name, change) if cause == "removal" else edit)
    for scope, own in edits.items():
        book = tx.one(StoredPlaybook, playbook_row(scope))
        if cause == "removal" and book is None:  # The whole scope has gone.
            continue
        if cause == "removal":
            _empty(tx, [scope.key], dict.fromkeys((edit.id for edit in own), 0.0))
        now = tx.now()
        version = StoredVersion(
            id=make_id("v", scope.key, repr(now)),
            scope=scope,
            created=now,
            cause=cause,
            edits=tuple(own),
            runs=tuple(runs),
            taken_back=tuple(taken_back),
        )
        tx.put(version)
        tx.put(replace(book or StoredPlaybook(id=playbook_row(scope), scope=scope), version_id=version.id))


def change_between(before: StoredRule | None, after: StoredRule | None) -> Change | None:
    """Name the change between two states of a rule, such as "added" or "reworded".

    Return None if its text, status and tentativeness are the same.
    """
    if after is None:
        return "dropped" if before else None
    if before is None:
        return "rejected" if after.status == "rejected" else "added"
    if before.status != after.status:
        return "unreviewed" if after.status == "learned" else after.status
    return "reworded" if (before.text, before.tentative) != (after.text, after.tentative) else None


def undone(versions: Iterable[StoredVersion]) -> dict[str, StoredRule | None]:
    """Return, by id, each rule as it was before these history entries, or None for a rule that they added.

    A rule is left out if its earlier texts were erased for privacy.
    """
    rules: dict[str, StoredRule | None] = {}
    for version in sorted(versions, key=lambda each: -each.created):
        for edit in version.edits:
            if edit.before or edit.change in ("added", "rejected"):
                rules[edit.id] = edit.before
    return rules


def forget_in_versions(tx: Transaction, episodes: Collection[StoredEpisode]) -> None:
    """Erase from the rule history any text that may come from these runs, which are being forgotten."""
    since: dict[str, float] = {}
    for episode in sorted(episodes, key=lambda each: -each.created):
        since |= dict.fromkeys((*episode.supports, *episode.contradicts, *episode.steps), episode.created)
    scopes = sorted({key for episode in episodes for key in episode.scope.recalls})
    _empty(tx, scopes, since, {episode.id for episode in episodes})


def _empty(
    tx: Transaction, scopes: Sequence[str], since: Mapping[str, float], runs: Collection[str] = ()
) -> None:
    """Erase some rules' texts from the rule history of these users or projects (`scopes`).

    `since` maps a rule's id, or the id of a step behind the rule, to the time from which to erase. The
    history also loses the run ids in `runs`, and the reasons for changes learned from those runs.
    """
    since = dict(since)
    versions = [*tx.all(StoredVersion, {"scope": scopes})] if scopes else []
    named = {edit.id for version in versions for edit in version.edits}
    earlier = (edit.before for version in reversed(versions) for edit in version.edits if edit.before)
    for rule in (*tx.get(StoredRule, named).values(), *earlier):
        if times := [since[name] for name in (*rule.ids, *rule.source_ids) if name in since]:
            since |= dict.fromkeys(rule.ids, min(times))

    def emptied(edit: StoredEdit, version: StoredVersion) -> StoredEdit:
        if any(row in runs for row in version.runs):
            edit = replace(edit, why="")
        if version.created < since.get(edit.id, float("inf")):
            return edit
        rule = edit.before
        is_older = rule is not None and max(rule.created, rule.updated, rule.reviewed) < since[edit.id]
        return StoredEdit(edit.id, edit.change, before=rule if is_older else None)

    for version in versions:
        edits = tuple(emptied(edit, version) for edit in version.edits)
        left = tuple(row for row in version.runs if row not in runs)
        if (edits, left) != (version.edits, version.runs):
            tx.put(replace(version, edits=edits, runs=left))
