"""Takes a view's rules out as a playbook, and brings a store into line with one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from taskmem._core.model.protocols import Vector
from taskmem._core.model.scope import ANONYMOUS, Scope
from taskmem._core.model.tools import advised_tools
from taskmem._core.storage.masking import mask_all
from taskmem._core.storage.schema import StoredRule, situation_of_text
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.versions import note_version
from taskmem._core.text.strings import make_id
from taskmem._service.parts import Parts
from taskmem._service.playbook.markdown import Line, Playbook, flat, refusal
from taskmem._service.review import keep, reviewed
from taskmem._service.waiting import unsettled

_CLOCK_STEP = 5e-7
"""A playbook's time is written to the microsecond."""


@dataclass(frozen=True)
class Changed:
    """What an import does to one rule. It has `kept` one that was reviewed after the file was exported."""

    change: Literal["added", "approved", "reworded", "rejected", "learned", "removed", "kept"]
    id: str
    text: str
    line: int | None = None


class Exported(NamedTuple):
    book: Playbook
    private: int
    """How many approved rules it leaves out, because they are one user's own."""
    quotes: list[str]
    """The ids of its approved quotes. Only this store knows their cases, since they hold no user's words."""


async def export_playbook(parts: Parts, scope: Scope, learned: bool) -> Exported:
    def read(tx: Transaction) -> Exported:
        every = _rules(tx, scope)
        ours = [rule for rule in every if _place(rule.scope).user == _place(scope).user]
        rules = [*(rule for rule in ours if rule.status == "approved"), *unsettled(ours if learned else ())]
        rules.sort(key=lambda rule: (rule.created, rule.id))
        tags = sorted({value for rule in rules for value in rule.labels.values()})
        texts = mask_all(tx, [*(rule.text for rule in rules), *tags], scope)
        harmless = set(tags) & set(texts[len(rules) :])
        lines = [
            Line(text, rule.status, rule.scope.project, rule.id, rule.tools, _only(rule.labels, harmless))
            for rule, text in zip(rules, texts, strict=False)
        ]
        projects = sorted({rule.scope.project for rule in ours if rule.reviewed or rule in rules}, key=str)
        private = sum(rule.status == "approved" for rule in every) - sum(
            r.status == "approved" for r in rules
        )
        as_of = max((rule.reviewed for rule in ours), default=0.0)
        quotes = [rule.id for rule in rules if rule.quoted and not rule.reworded]
        return Exported(Playbook(lines, projects or [scope.project], as_of), private, quotes)

    return await parts.db.read(read)


async def import_playbook(
    parts: Parts, scope: Scope, book: Playbook, *, force: bool = False, dry_run: bool = False
) -> list[Changed]:
    """Make all of the playbook's changes in one write. `force` lets it undo newer reviews."""
    named = {line.project: line.number for line in reversed(book.lines) if line.project is not None}
    if scope.project and len(named) > 1:
        raise refusal({max(named.values()): "this rule is of a second project. Import without --project."})
    vectors: dict[str, Vector] = {}

    def plan(tx: Transaction) -> list[tuple[Changed, StoredRule | None]]:
        return list(_changes(tx, parts, scope, book, force))

    def write(tx: Transaction) -> list[Changed] | None:
        changes = plan(tx)
        if any(rule and rule.text not in vectors for _, rule in changes):
            return None  # A rule has changed since it was embedded.
        for _, rule in changes:
            if rule:
                keep(tx, rule, vectors[rule.text])
        note_version(tx, "import")
        return [changed for changed, _ in changes]

    while True:
        planned = await parts.db.read(plan)
        if dry_run:
            return [changed for changed, _ in planned]
        texts = [*{rule.text for _, rule in planned if rule} - vectors.keys()]
        vectors.update(zip(texts, await parts.db.vectors([*map(situation_of_text, texts)]), strict=True))
        if (done := await parts.db.write(write)) is not None:
            return done


def _changes(
    tx: Transaction, parts: Parts, view: Scope, book: Playbook, force: bool
) -> Iterator[tuple[Changed, StoredRule | None]]:
    """Each change, with the rule to store for it."""
    stored = {rule.id: rule for rule in _rules(tx, view)}
    shown = dict(zip(stored, mask_all(tx, [rule.text for rule in stored.values()], view), strict=True))
    by_text = {
        (_place(rule.scope), flat(shown[rule.id])): rule
        for rule in sorted(stored.values(), key=lambda rule: rule.status == "approved")
    }
    taken = tx.get(StoredRule, filter(None, (line.id for line in book.lines)))
    listed: set[str] = set()

    def decide(rule: StoredRule, line: Line, change: str) -> tuple[Changed, StoredRule | None]:
        is_newer = book.as_of is not None and rule.reviewed > book.as_of + _CLOCK_STEP
        if is_newer and not (rule.imported or force):
            return Changed("kept", rule.id, shown[rule.id], line.number or None), None
        is_same = rule.id in shown and line.text in (flat(rule.text), flat(shown[rule.id]))
        after = reviewed(tx, parts, rule, line.status, None if is_same else line.text, rule.scope)
        after = replace(after, imported=True, reviewed=book.as_of or tx.now())
        return Changed(change, rule.id, line.text, line.number or None), after  # type: ignore[arg-type]

    for line in book.lines:
        place = _place(Scope(view.user, view.project or line.project))
        name = make_id("r", place.key, line.id or line.text)
        if line.id[:1] == "r" and _place(taken[line.id].scope if line.id in taken else place) == place:
            name = line.id
        rule = stored.get(name) if line.id else by_text.get((place, line.text))
        while rule is None and name in stored:  # A rule that began with these words has since been reworded.
            name = make_id("r", name)
        if (name := rule.id if rule else name) in listed:
            continue
        listed.add(name)
        if rule is None:
            tools = line.tools or advised_tools(line.text, ())
            new = StoredRule(
                id=name,
                scope=Scope(view.user, place.project),
                created=tx.now(),
                text=line.text,
                source_ids=(),
                tools=tools,
                labels=line.tags,
            )
            yield decide(new, line, "added" if line.status != "rejected" else "rejected")
        elif rule.status != line.status:
            yield decide(rule, line, line.status)
        elif line.text not in (flat(rule.text), flat(shown[name])):
            yield decide(rule, line, "reworded")
    whole = {_place(Scope(view.user, view.project or project)) for project in book.projects}
    for rule in stored.values() if book.as_of is not None else ():
        if rule.status == "approved" and rule.id not in listed and _place(rule.scope) in whole:
            yield decide(rule, Line(flat(shown[rule.id]), "rejected"), "removed")


def _rules(tx: Transaction, view: Scope) -> list[StoredRule]:
    """The view's own rules, and for a project also those of its anonymous traffic."""
    keys = {view.key, Scope(view.user or ANONYMOUS, view.project).key}
    rules = tx.all(StoredRule, {"scope": sorted(keys)} if view.project else {})
    return [rule for rule in rules if view.user in (None, rule.scope.user)]


def _place(scope: Scope) -> Scope:
    """Where a rule stands in a playbook, which names no author."""
    return Scope(None if scope.user == ANONYMOUS else scope.user, scope.project)


def _only(tags: Mapping[str, str], values: set[str]) -> dict[str, str]:
    return {name: value for name, value in tags.items() if value in values}
