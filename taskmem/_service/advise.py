"""Turns what a recall found into rules, with quotes for the steps that have none, and packs the block."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

from taskmem._core.advice.pack import pack
from taskmem._core.advice.quote import quote
from taskmem._core.model.actions import is_command
from taskmem._core.model.records import Note, Recall, Rule
from taskmem._core.search.lessons import as_one, replaces_quote, stands_for, stop_rule
from taskmem._core.search.rank import Query
from taskmem._core.search.steps import SAME_SITUATION, Found
from taskmem._core.search.why import Stop
from taskmem._core.storage.evidence import Evidence
from taskmem._core.storage.masking import Masker
from taskmem._core.storage.public import public_rule, public_step
from taskmem._core.storage.schema import StoredRule
from taskmem._core.storage.standing import verdict_of
from taskmem._core.text.phrases import phrase
from taskmem._core.text.words import words
from taskmem._service.distil import Known
from taskmem._service.parts import Parts

_SAID = Stop("duplicate", "A plan or a rule already says what it shows.")


def rules_for(
    parts: Parts,
    query: Query,
    found: Found,
    known: Known,
    lessons: Sequence[Sequence[StoredRule]],
    sent: Collection[str],
    room: int,
) -> list[Rule]:
    """In the order in which they get room: what critics judged, this very situation, lessons, the rest."""
    quotes: dict[str, Rule] = {}

    def quoted(each: Evidence) -> Rule:
        if each.stored.id not in quotes:
            quotes[each.stored.id] = quote(query.masker.evidence(each), parts.zh, room, query.situation.task)
        return quotes[each.stored.id]

    approved = [group[0] for group in lessons if group[0].status == "approved"]
    lessons = _best(query, lessons, sent)
    taught = {source for group in lessons for rule in group for source in rule.source_ids}
    planned = {source for each in found.chosen if each.plan for source in quoted(each).source_ids[1:]}

    def of_step(each: Evidence) -> list[Rule]:
        stored = [r for r in known.of_steps.get(each.stored.id, ()) if r.scope.key in query.scope.recalls]
        stops = [stop_rule(rule, query, found) or _outdated(rule, each, found) for rule in stored]
        kept = [rule for rule, stop in zip(stored, stops, strict=True) if query.passes(rule, stop)]
        reviewed = [rule for rule in approved if replaces_quote(rule, each.stored)]
        rules = [
            public_rule(query.masker.rule(rule))
            for rule in (*reviewed, *(_or_approved(query, r, approved) for r in kept))
        ]
        is_said = each.stored.id in planned or (
            each.stored.id in taught
            and each.standing in ("run_failed", "wrong")
            and not verdict_of(each.stored)
        )
        if rules:
            query.passes(each.stored, _SAID if reviewed else None)
            return rules
        # A quote would only give the withheld rule's advice again.
        withheld = [query.rejected.stop_step(each.stored), *map(query.rejected.stop_rule, stored)]
        withheld += [stop for stop in stops if stop and stop.reason == "tool"]
        stop = next(filter(None, withheld), _SAID if is_said else None)
        return [quoted(each)] if query.passes(each.stored, stop) else []

    def is_first(each: Evidence) -> bool:
        if verdict_of(each.stored) or (each.standing == "failed" and found.broken):
            return True
        is_same = each is found.chosen[0] and each.relevance >= SAME_SITUATION
        return is_same and each.standing == "run_succeeded" and is_command(each.stored.action)

    corrections = [each for each in found.ahead if each.standing != "right"]
    first = [
        *corrections,
        *filter(is_first, found.chosen),
        *(e for e in found.ahead if e.standing == "right"),
    ]
    judged = [rule for each in first for rule in of_step(each)]
    said = {rule.text for rule in judged}
    rules = [
        *judged,
        *(
            _counted([query.masker.rule(group[0]), *group[1:]], parts.zh)
            for group in lessons
            if group[0].text not in said
        ),
        *(rule for each in found.chosen if not is_first(each) for rule in of_step(each)),
    ]
    distinct = {rule.id: rule for rule in {rule.text: rule for rule in rules}.values()}
    if query.why is not None:
        for name in {*(rule.id for rule in rules), *(group[0].id for group in lessons)} - distinct.keys():
            query.why[name].stop = Stop("duplicate", "Another item has the same text.")
    return list(distinct.values())


def packed(
    parts: Parts,
    found: Found,
    rules: list[Rule],
    notes: list[Note],
    sent: Collection[str],
    budget: int,
    masker: Masker,
) -> Recall:
    """The block of what fits the budget and has not been sent, with the records behind it."""
    steps = [*found.chosen, *found.ahead]
    block = pack(
        [rule for rule in rules if rule.id not in sent],
        [note for note in notes if note.id not in sent],
        budget=budget,
        count=parts.count_tokens,
        zh=parts.zh,
        whole=[
            *(each.stored.id for each in steps if each.standing in ("right", "run_succeeded") or each.repair),
            *(rule.id for rule in rules if rule.status == "approved"),
        ],
    )
    source: Literal["distilled", "quoted", "none"] = (
        "distilled" if any(rule.id[0] == "r" for rule in block.rules) else "quoted" if block.rules else "none"
    )
    plan = [public_step(masker.step(step)) for step in found.plan]
    return Recall(
        [public_step(masker.step(each.stored)) for each in steps],
        block.rules,
        block.notes,
        block.text,
        block.tokens,
        source,
        plan,
    )


def _best(
    query: Query, groups: Sequence[Sequence[StoredRule]], sent: Collection[str]
) -> list[Sequence[StoredRule]]:
    """Advice that was sent counts among the best, so a long run is not fed ever weaker lessons."""
    best = groups[: query.policy.retrieve.max_lessons]
    for leader, *others in best if query.why is not None else ():
        query.passes(leader, None)
        for rule in others:
            query.passes(rule, Stop("duplicate", f"It says the same as {leader.id}."))
    return [group for group in best if all(rule.id not in sent for rule in group)]


def _or_approved(query: Query, rule: StoredRule, approved: Sequence[StoredRule]) -> StoredRule:
    leader = next((each for each in approved if rule.status == "learned" and stands_for(each, rule)), None)
    if leader:
        query.passes(rule, Stop("duplicate", f"It says the same as {leader.id}."))
    return leader or rule


def _outdated(rule: StoredRule, step: Evidence, found: Found) -> Stop | None:
    """A rule gives way to a quote if its step was repaired only later, or a name in it has since failed."""
    is_current = (
        rule.created > step.repair.created
        if step.repair
        else found.broken.keys().isdisjoint(words(rule.text))
    )
    return (
        None
        if is_current or rule.status == "approved"
        else Stop("outdated", "It was written before an error or its repair.")
    )


def _counted(group: Sequence[StoredRule], zh: bool) -> Rule:
    rule, runs = public_rule(as_one(group)), len({(each.scope, each.episode_id) for each in group})
    return (
        replace(rule, text=f"{rule.text} {phrase('from_runs', zh, runs=runs)}")
        if runs > 1 and rule.status == "learned"
        else rule
    )
