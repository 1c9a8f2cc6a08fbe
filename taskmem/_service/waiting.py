"""What waits for a person: flagged rules, learned rules, and corrections that are only quoted."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from taskmem._core.model.records import Rule, Step
from taskmem._core.model.scope import Scope
from taskmem._core.search.lessons import stands_for
from taskmem._core.search.rejected import Rejections
from taskmem._core.storage.evidence import Evidence
from taskmem._core.storage.gist import advice_in, gist_of
from taskmem._core.storage.public import public_rule, public_step
from taskmem._core.storage.schema import S, StoredRule, StoredStep
from taskmem._core.storage.standing import is_flagged, is_retired, judgement_of, went_well
from taskmem._core.storage.transaction import Transaction
from taskmem._service.parts import Parts
from taskmem._service.review import quoted

_STEPS_SHOWN = 3


@dataclass(frozen=True)
class Waiting:
    """`alike` are the ids of others that say the same, which a decision on this one settles too."""

    rule: Rule
    alike: tuple[str, ...]
    evidence: tuple[Step, ...]


async def waiting(parts: Parts, scope: Scope, limit: int | None = None) -> list[Waiting]:
    """Flagged rules, then learned ones, then corrections; of each kind, those with most evidence first."""
    rules = await parts.db.read(lambda tx: list(tx.all(StoredRule, scope.owned)))
    groups: list[Sequence[StoredRule]] = [[rule] for rule in rules if is_flagged(rule)]
    groups += await learned_groups(parts, scope)
    corrections = await _corrections(parts, scope, rules) if limit is None or len(groups) < limit else []

    def read(tx: Transaction) -> list[Waiting]:
        found = []
        for group in groups[:limit]:
            sources = dict.fromkeys(name for rule in group for name in rule.source_ids)
            steps = list(tx.get(StoredStep, [*sources][: 4 * _STEPS_SHOWN]).values())
            found.append(_waiting(public_rule(group[0]), [rule.id for rule in group], steps))
        for steps in corrections[: None if limit is None else limit - len(found)]:
            rule = replace(public_rule(quoted(tx, steps[0], parts)), id=steps[0].id)
            found.append(_waiting(rule, [step.id for step in steps], steps))
        return found

    return await parts.db.read(read)


async def learned_groups(parts: Parts, scope: Scope) -> list[list[StoredRule]]:
    """The learned rules that no review has settled, in groups that say the same."""
    rules = await parts.db.read(lambda tx: list(tx.all(StoredRule, scope.owned)))
    groups: list[list[StoredRule]] = []
    for own in _by_scope(rules):
        learned = [r for r in own if r.status == "learned" and not is_retired(r, parts.policy.manage)]
        rejected = await _rejections(parts, own[0].scope, [rule.text for rule in learned])
        ours = [[rule] for rule in own if rule.status == "approved"]
        for rule in sorted(learned, key=lambda rule: (rule.created, rule.id)):
            if rejected.stop_rule(rule):
                continue
            if same := next((group for group in ours if stands_for(group[0], rule)), None):
                same.append(rule)
            else:
                ours.append([rule])
        groups += [group for group in ours if group[0].status == "learned"]
    return sorted(groups, key=lambda group: (-len(group), -group[0].trials))


async def _corrections(parts: Parts, scope: Scope, rules: Sequence[StoredRule]) -> list[list[StoredStep]]:
    """The steps with a critic's comment that no rule stands for, in groups that advise the same."""
    covered = {name for rule in rules if not rule.episode_id for name in rule.source_ids}
    settled = {
        (r.scope.key, g.advice) for r in rules if r.status == "approved" and not r.episode_id for g in r.gists
    }

    def is_correction(step: StoredStep) -> bool:
        said = judgement_of(step) and Evidence(step).comment and went_well(step) is not True
        return bool(said) and step.id not in covered and not is_retired(step, parts.policy.manage)

    steps = await parts.db.read(lambda tx: [*filter(is_correction, tx.all(StoredStep, scope.owned))])
    groups: dict[tuple[str, str], list[StoredStep]] = defaultdict(list)
    for own in _by_scope(steps):
        rejected = await _rejections(parts, own[0].scope, [*map(advice_in, own)])
        for step in own:
            key = (step.scope.key, gist_of(step).advice)
            if key not in settled and not rejected.stop_step(step):
                groups[key].append(step)
    return sorted(groups.values(), key=lambda group: -len(group))


async def _rejections(parts: Parts, scope: Scope, texts: Sequence[str]) -> Rejections:
    rejected = Rejections()
    await parts.db.read(lambda tx: rejected.load(tx, scope))
    await rejected.compare(parts.db, texts)
    return rejected


def _by_scope(records: Sequence[S]) -> list[list[S]]:
    found = defaultdict(list)
    for record in records:
        found[record.scope.key].append(record)
    return list(found.values())


def _waiting(rule: Rule, ids: Sequence[str], steps: Sequence[StoredStep]) -> Waiting:
    return Waiting(rule, tuple(ids[1:]), tuple(map(public_step, steps[:_STEPS_SHOWN])))
