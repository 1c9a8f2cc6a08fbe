"""Lists the advice that awaits a person's review: flagged rules, learned rules, and quoted corrections."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from taskmem._core.model.records import Rule, Step
from taskmem._core.model.scope import Scope
from taskmem._core.storage.lookup import commented_steps, counts_of
from taskmem._core.storage.public import public_rule, public_step
from taskmem._core.storage.runs import advice_hash, judgement_of, went_well
from taskmem._core.storage.schema import StoredEpisode, StoredRule, StoredStep
from taskmem._core.storage.transaction import Transaction
from taskmem._service.review import quoted
from taskmem._service.service import Service

_STEPS_SHOWN = 3


@dataclass(frozen=True)
class Waiting:
    """Advice that awaits a person's review, which also settles the same-worded corrections in `alike`."""

    rule: Rule
    alike: tuple[str, ...]
    evidence: tuple[Step, ...]


async def awaiting_review(service: Service, limit: int | None = None) -> list[Waiting]:
    """Return advice to review: contradicted rules, learned rules, then corrections; most evidence first."""

    parts, scope = service.parts, service.scope
    await parts.backlog.stored()

    def read(tx: Transaction) -> list[Waiting]:
        rules = list(tx.all(StoredRule, scope.owned))
        open_rules = [*(rule for rule in rules if rule.flagged), *unsettled(rules, reviews_in(tx, scope))]
        counts = counts_of(tx, open_rules)
        open_rules.sort(key=lambda rule: (not rule.flagged, -counts.runs_for[rule.id], rule.created))
        found = [
            _waiting(public_rule(rule, counts), (), [*tx.get(StoredStep, rule.source_ids).values()])
            for rule in open_rules[:limit]
        ]
        for steps in _corrections(tx, scope, rules) if limit is None or len(found) < limit else ():
            if (limit is None or len(found) < limit) and (rule := quoted(tx, steps[0], parts)):
                found.append(
                    _waiting(replace(public_rule(rule), id=steps[0].id), [s.id for s in steps[1:]], steps)
                )
        return found

    return await parts.db.read(read)


def reviews_in(tx: Transaction, view: Scope) -> list[StoredRule]:
    """Return the approved and rejected rules that apply to a user or project, whoever reviewed them."""
    return [
        *tx.all(StoredRule, {"rejected_in": view.recalls}),
        *tx.all(StoredRule, {"first_in": view.recalls}),
    ]


def unsettled(rules: Sequence[StoredRule], others: Sequence[StoredRule] = ()) -> Iterator[StoredRule]:
    """Yield the learned `rules` not worded like any approved or rejected rule in `rules` or `others`."""
    settled = {
        (rule.reach or rule.scope.key, advice_hash(text))
        for rule in (*rules, *others)
        if rule.status != "learned"
        for text in (rule.text, *rule.earlier)
    }
    for rule in (each for each in rules if each.status == "learned"):
        if settled.isdisjoint((key, advice_hash(rule.text)) for key in rule.scope.recalls):
            yield rule


def _corrections(tx: Transaction, scope: Scope, rules: Sequence[StoredRule]) -> list[list[StoredStep]]:
    """Group the failed steps that no rule covers yet by their verdict's comment, largest group first."""
    covered = {name for rule in rules for name in rule.source_ids}
    names = {name for rule in rules for name in rule.ids}
    settled = {(rule.scope.key, rule.advice) for rule in rules if rule.quoted}
    groups: dict[tuple[str, str], list[StoredStep]] = defaultdict(list)
    for step in tx.get(StoredStep, commented_steps(tx, scope.owned)).values():
        verdict = judgement_of(step)
        if not (verdict and verdict.comment) or went_well(step) is True or step.id in covered:
            continue
        # A rule lists only its latest steps, but each run lists the rules that it supports.
        runs = tx.get(StoredEpisode, step.episode_rows).values()
        if not any(not run.is_urgent and names.intersection(run.supports) for run in runs):
            groups[step.scope.key, advice_hash(verdict.comment)].append(step)
    return sorted(
        (steps for key, steps in groups.items() if key not in settled), key=lambda steps: -len(steps)
    )


def _waiting(rule: Rule, alike: Sequence[str], steps: Sequence[StoredStep]) -> Waiting:
    return Waiting(rule, tuple(alike), tuple(map(public_step, steps[:_STEPS_SHOWN])))
