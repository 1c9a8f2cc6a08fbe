"""Exports a user's or project's rules as a playbook file, and changes stored rules to match such a file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from taskmem._core.errors import InputError
from taskmem._core.model.scope import ANONYMOUS, Scope
from taskmem._core.model.tools import advised_tools
from taskmem._core.storage.masking import mask_all
from taskmem._core.storage.schema import StoredRule
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.versions import note_version
from taskmem._core.text.strings import make_id
from taskmem._core.write.vectors import write_embedded
from taskmem._service.parts import Parts
from taskmem._service.playbook.markdown import Line, Playbook, flat
from taskmem._service.review import keep, reviewed
from taskmem._service.waiting import unsettled

_ROUNDING = 5e-7
"""A file's time is rounded to the microsecond."""


@dataclass(frozen=True)
class Changed:
    """What an import does to one rule: "added", "reworded", "removed", or the rule's new status.

    It is "kept" if the rule was reviewed after the file was exported, and so is left as it is.
    """

    change: str
    id: str
    text: str
    line: int | None


class Exported(NamedTuple):
    book: Playbook
    private: int
    """How many approved rules are left out because they are one user's own."""
    quotes: list[str]
    """The ids of the approved quotes. Another store lacks their runs, so it cannot tell when they apply."""


def export_playbook(tx: Transaction, view: Scope, learned: bool) -> Exported:
    """Return the approved rules of the scope `view` for export, without personal values.

    With `learned`, the rules that nobody has reviewed yet are included.
    """
    every = _rules(tx, view)
    ours = [rule for rule in every if _place(rule.scope).user == _place(view).user]
    approved = [rule for rule in ours if rule.status == "approved"]
    rules = sorted([*approved, *unsettled(ours if learned else ())], key=lambda rule: (rule.created, rule.id))
    texts = [text for rule in rules for text in (rule.text, *rule.labels.values())]
    masked = dict(zip(texts, mask_all(tx, texts, view), strict=True))
    lines = []
    for rule in rules:
        tags = {name: value for name, value in rule.labels.items() if masked[value] == value}
        lines.append(Line(masked[rule.text], rule.status, rule.scope.project, rule.id, rule.tools, tags))
    projects = {line.project for line in lines} | {rule.scope.project for rule in ours if rule.reviewed}
    as_of = max((rule.reviewed for rule in ours), default=0.0)
    return Exported(
        Playbook(lines, sorted(projects, key=str) or [view.project], as_of),
        private=sum(rule.status == "approved" for rule in every) - len(approved),
        quotes=[rule.id for rule in rules if rule.quoted and not rule.reworded],
    )


async def import_playbook(
    parts: Parts, view: Scope, book: Playbook, *, force: bool = False, dry_run: bool = False
) -> list[Changed]:
    """Change the stored rules to match a playbook file, in one write, and return the changes.

    A rule reviewed after the file was exported is left as it is, unless `force` is set.
    """
    if view.project and len({line.project for line in book.lines} - {None}) > 1:
        raise InputError("This playbook has the rules of several projects. Import it without --project.")

    def write(tx: Transaction) -> list[Changed]:
        changes = []
        for change, rule, line, is_reworded in [*_differences(tx, view, book)]:
            is_newer = book.as_of is not None and rule.reviewed > book.as_of + _ROUNDING
            if is_newer and not (rule.imported or force):
                change = "kept"
            else:
                rule = reviewed(tx, parts, rule, line.status, line.text if is_reworded else None, rule.scope)
                keep(tx, replace(rule, imported=True, reviewed=book.as_of or tx.now()))
            changes.append(Changed(change, rule.id, line.text, line.number))
        note_version(tx, "import")
        return changes

    return await (parts.db.read(write) if dry_run else write_embedded(parts.db, write))


def _differences(
    tx: Transaction, view: Scope, book: Playbook
) -> Iterator[tuple[str, StoredRule, Line, bool]]:
    """Yield each difference between a file of rules and the stored rules.

    Each is a tuple: (kind of change such as "added", rule, the file's entry, whether its text is new).
    """
    stored = {rule.id: rule for rule in _rules(tx, view)}
    texts = mask_all(tx, [rule.text for rule in stored.values()], view)
    exported = dict(zip(stored, map(flat, texts), strict=True))
    approved_last = sorted(stored.values(), key=lambda rule: rule.status == "approved")
    by_text = {(_place(rule.scope), exported[rule.id]): rule for rule in approved_last}
    named = tx.get(StoredRule, (line.id for line in book.lines if line.id))
    listed: set[str] = set()
    for line in book.lines:
        place = _place(Scope(view.user, view.project or line.project))
        # A rule keeps the id in its file, unless a rule of another project or user has that id here.
        is_free = line.id[:1] == "r" and (line.id not in named or _place(named[line.id].scope) == place)
        name = line.id if is_free else make_id("r", place.key, line.id or line.text)
        rule = stored.get(name) if line.id else by_text.get((place, line.text))
        while rule is None and name in stored:  # A rule that began with these words has since been reworded.
            name = make_id("r", name)
        if (name := rule.id if rule else name) in listed:
            continue
        listed.add(name)
        if rule is None:
            scope, tools = Scope(view.user, place.project), line.tools or advised_tools(line.text, ())
            rule = StoredRule(id=name, scope=scope, created=tx.now(), text=line.text, source_ids=())
            rule = replace(rule, tools=tools, labels=dict(line.tags))
            yield "rejected" if line.status == "rejected" else "added", rule, line, True
            continue
        is_reworded = line.text not in (flat(rule.text), exported[name])
        if is_reworded or rule.status != line.status:
            yield "reworded" if rule.status == line.status else line.status, rule, line, is_reworded
    # An exported file lists every approved rule of its projects, so a missing one was deleted on purpose.
    whole = {_place(Scope(view.user, view.project or project)) for project in book.projects}
    for rule in stored.values() if book.as_of is not None else ():
        if rule.status == "approved" and rule.id not in listed and _place(rule.scope) in whole:
            yield "removed", rule, Line(exported[rule.id], "rejected"), False


def _rules(tx: Transaction, view: Scope) -> list[StoredRule]:
    """Return the rules of the scope `view`, and for a project also those learned from its anonymous users."""
    keys = {view.key, Scope(view.user or ANONYMOUS, view.project).key}
    rules = tx.all(StoredRule, {"scope": sorted(keys)} if view.project else {})
    return [rule for rule in rules if view.user in (None, rule.scope.user)]


def _place(scope: Scope) -> Scope:
    """Return the scope as playbook files name it: only user and project, with an anonymous user as None."""
    return Scope(None if scope.user == ANONYMOUS else scope.user, scope.project)
