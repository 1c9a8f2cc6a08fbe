"""Checks a change to a playbook by replaying recorded runs with the old rules and with the new."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from taskmem._core.errors import InputError, ModelError, NotFoundError
from taskmem._core.learn.replay import Case, Replay, cases_of
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import Checked, CheckResult, Replayed
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.log import describe
from taskmem._core.storage.lookup import find_item, may_change, runs_behind
from taskmem._core.storage.masking import Masker
from taskmem._core.storage.runs import Run, runs_of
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
from taskmem._core.write.vectors import write_embedded
from taskmem._service.parts import Parts
from taskmem._service.review import keep, reviewed, servable

RUNS = 12
_MOST_RUNS = 60
_NEAR_STEPS = _LATEST_RUNS = 200


async def check(
    parts: Parts, view: Scope, text: str | None, name: str | None, runs: int, accept: bool
) -> Checked:
    """Test a rule by having an LLM redo stored runs with and without it.

    Pass `text` to test a new rule, the id `name` to test a stored rule, or both to test a rewording. With
    `accept`, the rule is stored as approved unless the LLM does worse with it.
    """
    if text is None and name is None:
        raise InputError("Name the change: a new rule's text, a stored rule's id, or both to reword it.")
    if type(runs) is not int or not 1 <= runs <= _MOST_RUNS:
        raise InputError(f"runs must be a whole number from 1 to {_MOST_RUNS}, not {runs!r}.")
    if parts.chat is None:
        raise InputError("A check needs an LLM. Pass chat_client=, or --model on the command line.")
    if accept:
        parts.db.require_writable()
    wording = "" if text is None else servable(text)
    rule = await parts.db.read(lambda tx: _rule(tx, view, name, wording))
    (vector,) = await parts.db.vectors([situation_of_text(wording or rule.text)])

    def load(tx: Transaction) -> tuple[list[Case], list[str]]:
        masker, scope = Masker(parts.policy.retrieve.mask, rule.scope.readers), rule.scope.readers
        served = (each for each in tx.all(StoredRule, {"scope": scope.recalls}) if each.status != "rejected")
        masker.load(tx, (), rules := [*(each for each in served if each.id != rule.id), rule])
        found = _runs(tx, parts, scope, vector, set() if wording else _written_from(tx, rule), runs)
        return cases_of(tx, found, masker), [masker.rule(each).text for each in rules]

    cases, (*others, own) = await parts.db.read(load)
    old, new = [*others, own] if wording and name else others, [*others, wording or own]
    replays = await _replayed(parts, view, cases, old, new) if cases else []
    better, worse = (tuple(each for each in replays if each.is_better == flag) for flag in (True, False))
    result: CheckResult = "same" if cases else "unchecked"
    if len(better) != len(worse):
        result = "better" if len(better) > len(worse) else "worse"
    accept = accept and result != "worse"

    def write(tx: Transaction) -> None:
        current = _rule(tx, view, name, wording) if name else rule
        if accept:
            keep(tx, replace(reviewed(tx, parts, current, "approved", wording, view), check=result))
            note_version(tx, "review")
        elif current.text == rule.text:
            tx.put(replace(current, check=result))

    if accept or not (wording or parts.db.read_only):
        await write_embedded(parts.db, write)
    return Checked(result, len(cases), better, worse, rule.id if name or accept else None, accept)


def _rule(tx: Transaction, view: Scope, name: str | None, wording: str) -> StoredRule:
    """Return the stored rule `name`, or without a name a new rule that is not stored yet."""
    if name is None:
        # In the root view, a store with one playbook leaves no doubt which is meant.
        scopes = {rule.scope.readers for rule in tx.all(StoredRule, {})} if view.is_root else set()
        scope = scopes.pop() if len(scopes) == 1 else view
        name = make_id("r", scope.key, wording)
        return StoredRule(id=name, scope=scope, created=tx.now(), text=wording, source_ids=())
    if not isinstance(rule := find_item(tx, view, str(name)), StoredRule) or not may_change(view, rule):
        raise NotFoundError(f"This view has no rule {name!r} of its own. See: taskmem playbook show")
    return rule


def _written_from(tx: Transaction, rule: StoredRule) -> set[str]:
    """Return the record ids of the runs that the LLM was shown when it wrote or reworded this rule."""
    versions = tx.all(StoredVersion, {"scope": [rule.scope.key]})
    edited = (each for each in versions if any(edit.id == rule.id for edit in each.edits))
    rows = {row for each in edited if each.cause == "learning" for row in each.runs}
    return rows or {run.id for run in runs_behind(tx, rule)}


def _runs(tx: Transaction, parts: Parts, scope: Scope, near: Vector, skip: set[str], count: int) -> list[Run]:
    """Return up to `count` judged runs to test a rule on, other than those with record ids in `skip`.

    Two thirds are the nearest to the rule's vector, `near`, and the rest are drawn at random from the latest.
    """
    steps = (step for step, _ in tx.search(StoredStep, near, [scope.key], _NEAR_STEPS))
    nearest = tx.get(StoredEpisode, (row for step in steps for row in step.episode_rows[:2]))
    latest = tx.latest(StoredEpisode, {"scope": [scope.key]}, _LATEST_RUNS)
    Random(0).shuffle(latest)
    # The verdicts of a run are out of date if a rule that it taught has been replaced.
    overturned = set(book.overturned if (book := tx.one(StoredPlaybook, playbook_row(scope))) else ())
    pool = (each for each in (nearest | {e.id: e for e in latest}).values() if each.id not in skip)
    valid = [each for each in pool if not each.is_taken_back and overturned.isdisjoint(each.supports)]
    judged = [run for run in runs_of(tx, valid, parts.read_result) if run.is_right is not None]
    alike, place = count - count // 3, {each.id: at for at, each in enumerate(latest)}
    unlike = sorted(judged[alike:], key=lambda run: place.get(run.episode.id, len(place)))
    return [*judged[:alike], *unlike[: count // 3]]


async def _replayed(
    parts: Parts, view: Scope, cases: Sequence[Case], old: Sequence[str], new: Sequence[str]
) -> list[Replayed]:
    """Have the LLM redo each run under the `old` rules and the `new`, and return those graded differently."""
    assert parts.chat
    chat = parts.costs.metered(parts.chat, "check", view)
    replay = Replay(chat, cases, parts.policy.encode.window, parts.zh)
    try:
        before, after = [await replay.decide([rules] * len(cases)) for rules in (old, new)]
        marks = await replay.judge([*zip(before, after, strict=True)])
    except Exception as error:
        raise ModelError(f"The check failed, and nothing was changed: {describe(error)}") from error
    finally:
        await parts.costs.save()
    return [
        Replayed(case.run.episode.episode_id, was, now, is_better=new_mark is True or old_mark is False)
        for case, was, now, (old_mark, new_mark) in zip(cases, before, after, marks, strict=True)
        if new_mark != old_mark
    ]
