"""Checks a proposed change to a playbook by replaying recorded runs with the old rules and with the new."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from random import Random

from taskmem._core.errors import InputError, ModelError, NotFoundError, TaskMemError
from taskmem._core.learn.replay import Case, Replay, cases_of
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import Checked, CheckResult, Replayed
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.log import describe
from taskmem._core.storage.counts import runs_behind
from taskmem._core.storage.lookup import find_item, may_change
from taskmem._core.storage.masking import Masker
from taskmem._core.storage.runs import runs_of
from taskmem._core.storage.schema import (
    StoredEpisode,
    StoredPlaybook,
    StoredRule,
    StoredStep,
    StoredVersion,
    playbook_row,
    situation_of_text,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.versions import note_version
from taskmem._core.text.strings import make_id
from taskmem._service.parts import Parts
from taskmem._service.review import keep, reviewed, servable

RUNS = 12
_MOST_RUNS = 60
_NEAR_STEPS = 200
_LATEST_RUNS = 200


async def check(
    parts: Parts, view: Scope, text: str | None, rule_id: str | None, runs: int, *, accept: bool
) -> Checked:
    """`text` alone is a new rule, and with `rule_id` a new wording. `rule_id` alone tests a stored rule."""
    if text is None and rule_id is None:
        raise InputError("Name the change: a new rule's text, a stored rule's id, or both to reword it.")
    if type(runs) is not int or not 1 <= runs <= _MOST_RUNS:
        raise InputError(f"runs must be a whole number from 1 to {_MOST_RUNS}, not {runs!r}.")
    if parts.chat is None:
        raise InputError("A check needs an LLM. Pass chat_client=, or --model on the command line.")
    if accept:
        parts.db.require_writable()
    wording = None if text is None else servable(text)
    rule = await parts.db.read(lambda tx: _rule(tx, view, rule_id, wording))
    (vector,) = await parts.db.vectors([situation_of_text(wording or rule.text)])

    def load(tx: Transaction) -> tuple[list[Case], list[str], str]:
        masker, scope = Masker(parts.policy.retrieve.mask, rule.scope.readers), rule.scope.readers
        served = [r for r in tx.all(StoredRule, {"scope": scope.recalls}) if r.status != "rejected"]
        masker.load(tx, (), [*served, rule])
        cases = _cases(tx, parts, masker, scope, vector, () if wording else _written_from(tx, rule), runs)
        return (
            cases,
            [masker.rule(each).text for each in served if each.id != rule.id],
            masker.rule(rule).text,
        )

    cases, others, own = await parts.db.read(load)
    old = [*others, own] if wording and rule_id else others
    replays = await _replayed(parts, view, cases, old, [*others, wording or own]) if cases else []
    better, worse = (tuple(each for each in replays if each.is_better == flag) for flag in (True, False))
    result: CheckResult = (
        "worse" if len(worse) > len(better) else "better" if better[len(worse) :] else "same"
    )
    result = result if cases else "unchecked"
    is_accepted = accept and result != "worse"

    def write(tx: Transaction) -> None:
        current = _rule(tx, view, rule_id, wording) if rule_id else rule
        if is_accepted:
            keep(tx, replace(reviewed(tx, parts, current, "approved", wording, view), check=result), vector)
            note_version(tx, "review")
        elif current.text == rule.text:
            tx.put(replace(current, check=result))

    if is_accepted or not (wording or parts.db.read_only):
        await parts.db.write(write)
    return Checked(
        result, len(cases), better, worse, rule.id if rule_id or is_accepted else None, is_accepted
    )


def _rule(tx: Transaction, view: Scope, rule_id: str | None, wording: str | None) -> StoredRule:
    if rule_id is None:
        assert wording
        # In the root view, a store with one playbook leaves no doubt which is meant.
        scopes = {rule.scope.readers for rule in tx.all(StoredRule, {})} if view.is_root else set()
        scope = scopes.pop() if len(scopes) == 1 else view
        name = make_id("r", scope.key, wording)
        return StoredRule(id=name, scope=scope, created=tx.now(), text=wording, source_ids=())
    rule = find_item(tx, view, str(rule_id))
    if not isinstance(rule, StoredRule) or not may_change(view, rule):
        raise NotFoundError(f"This view has no rule {rule_id!r} of its own. See: taskmem playbook show")
    return rule


def _written_from(tx: Transaction, rule: StoredRule) -> set[str]:
    """The rows of the runs that the distiller had before it when it last worded a rule."""
    versions = tx.all(StoredVersion, {"scope": [rule.scope.key]})
    wrote = [
        each for each in versions if each.cause == "learning" and any(e.id == rule.id for e in each.edits)
    ]
    return {row for each in wrote for row in each.runs} or {run.id for run in runs_behind(tx, rule)}


def _cases(
    tx: Transaction,
    parts: Parts,
    masker: Masker,
    scope: Scope,
    vector: Vector,
    left_out: Collection[str],
    count: int,
) -> list[Case]:
    """Judged runs: two thirds are the nearest to the rule, and the rest are drawn from the latest."""
    steps = (step for step, _ in tx.search(StoredStep, vector, [scope.key], _NEAR_STEPS))
    near = tx.get(StoredEpisode, (row for step in steps for row in step.episode_rows[:2])).values()
    latest = tx.latest(StoredEpisode, {"scope": [scope.key]}, _LATEST_RUNS)
    Random(0).shuffle(latest)
    # What a run taught has been replaced if its rule has, so its verdicts are out of date.
    book = tx.one(StoredPlaybook, playbook_row(scope))
    overturned = set(book.overturned if book else ())
    pool = [
        each
        for each in {each.id: each for each in (*near, *latest)}.values()
        if each.id not in left_out and not each.is_taken_back and overturned.isdisjoint(each.supports)
    ]
    judged = [run for run in runs_of(tx, pool, parts.read_result) if run.is_right is not None]
    alike = count - count // 3
    place = {each.id: at for at, each in enumerate(latest)}
    unlike = sorted(judged[alike:], key=lambda run: place.get(run.episode.id, len(place)))
    return cases_of(tx, [*judged[:alike], *unlike[: count // 3]], masker)


async def _replayed(
    parts: Parts, view: Scope, cases: Sequence[Case], old: Sequence[str], new: Sequence[str]
) -> list[Replayed]:
    """The cases in which the verdicts tell the two playbooks apart."""
    assert parts.chat
    chat = parts.costs.metered(parts.chat, "check", view)
    replay = Replay(chat, cases, parts.policy.encode.window, parts.zh)
    try:
        before, after = [await replay.decide([rules] * len(cases)) for rules in (old, new)]
        marks = await replay.judge([*zip(before, after, strict=True)])
    except TaskMemError:
        raise
    except Exception as error:
        raise ModelError(f"The check failed, and nothing was changed: {describe(error)}") from error
    finally:
        await parts.costs.save()
    return [
        Replayed(case.run.episode.episode_id, was, now, is_better=ours is True or theirs is False)
        for case, was, now, (theirs, ours) in zip(cases, before, after, marks, strict=True)
        if ours != theirs
    ]
