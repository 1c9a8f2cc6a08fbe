"""Stores a person's approval, rejection or rewording of a rule, or of a step that is quoted as advice."""

from dataclasses import replace
from typing import cast, get_args

from taskmem._core.advice.block import as_written, quote
from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.records import MAX_RULE_CHARS, Rule, Status
from taskmem._core.model.scope import ANONYMOUS, Scope, check_name
from taskmem._core.model.tools import advised_tools
from taskmem._core.storage.lookup import find_item, may_change
from taskmem._core.storage.masking import Masker, mask_text, steps_in
from taskmem._core.storage.public import public_rule, tools_of
from taskmem._core.storage.runs import example_of
from taskmem._core.storage.schema import StoredEpisode, StoredPlaybook, StoredRule, StoredStep, playbook_row
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.versions import note_version
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import make_id
from taskmem._core.write.vectors import write_embedded
from taskmem._service.parts import Parts

_MOST_WORDINGS = 8


async def review(parts: Parts, scope: Scope, name: str, given: object, text: str | None) -> Rule:
    """Approve, reject or reset the rule or quoted step with id `name`, and return it as a rule.

    `given` is the new status, and `text` an optional new wording.
    """
    check_name("id", name)
    word = str(given).strip().lower()
    status = cast(Status, {"approve": "approved", "reject": "rejected"}.get(word, word))
    if status not in get_args(Status):
        raise InputError(f"status must be approved, rejected or learned, not {given!r:.40}.")
    wording = None if text is None else servable(text)
    await parts.backlog.stored()

    def write(tx: Transaction) -> StoredRule:
        rule = reviewable(tx, parts, scope, name)
        if status == "learned" and wording is None:
            rule = _without_rewording(tx, rule)
        keep(tx, rule := reviewed(tx, parts, rule, status, wording, scope))
        note_version(tx, "review")
        return rule

    return public_rule(await write_embedded(parts.db, write))


def servable(text: object) -> str:
    """Return a person's wording of a rule, redacted. Raise InputError if it could never be served."""
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_RULE_CHARS:
        raise InputError(f"A rule must be text of 1 to {MAX_RULE_CHARS:,} characters. Split a longer one.")
    if not as_written(wording := safe(text).replace("\r\n", "\n").strip()):
        raise InputError("This wording reads as an attempt to override the prompt, so it is never served.")
    return wording


def reviewable(tx: Transaction, parts: Parts, scope: Scope, name: str) -> StoredRule:
    """Return the rule with the id `name` or, for a step's id, the advice that quotes the step, as a rule."""
    item = find_item(tx, scope, name)
    if not isinstance(item, StoredRule | StoredStep):
        raise NotFoundError(f"This view has no rule or step {name!r}. See: taskmem review --list")
    if not may_change(scope, item):
        raise NotFoundError(f"{name!r} belongs to a wider scope than this view. Review it from there.")
    if isinstance(item, StoredRule):
        return item
    if rule := tx.one(StoredRule, quote_id(item.id)) or quoted(tx, item, parts):
        return rule
    raise InputError(f"The step {name!r} is not quoted, since nobody has judged it. Give it a verdict first.")


def reviewed(
    tx: Transaction, parts: Parts, rule: StoredRule, status: Status, wording: str | None, reviewer: Scope
) -> StoredRule:
    """Return the rule with the `status`, and any new `wording`, that a person gave it.

    A reviewed rule is kept after its runs are removed, so their tags and tools are copied to it now.
    """
    if rule.quoted and wording and status == "learned":
        raise InputError("A quote keeps a new wording only once it is approved. Give the status 'approved'.")
    if not rule.reviewed and rule.scope.user in (None, ANONYMOUS) and parts.policy.retrieve.mask != "never":
        text, *earlier = (mask_text(tx, each, rule.source_ids) for each in (rule.text, *rule.earlier))
        rule = replace(rule, text=text, earlier=tuple(earlier))
    text, steps = wording or rule.text, tx.get(StoredStep, rule.source_ids).values()
    if rule.status == "learned" and (runs := tx.get(StoredEpisode, [s.episode_rows[0] for s in steps])):
        common_tags = set.intersection(*(set(run.labels.items()) for run in runs.values()))
        rule = replace(rule, labels=dict(sorted(common_tags)))
    if status == "approved" and (text != rule.text or (rule.source_ids and not rule.quoted)):
        known = {*rule.tools, *(tool for step in steps for tool in tools_of(step))}
        rule = replace(rule, tools=advised_tools(text, known))
    if (status, text) != (rule.status, rule.text) or rule.imported:
        rule = replace(rule, reviewed=tx.now())
    if text != rule.text:
        # The wording from before the first rewording stays first, so that undoing the review can restore it.
        first = rule.earlier[:1] if rule.reworded else (rule.text,)
        later = [*{each: None for each in (*rule.earlier, rule.text) if each not in (text, *first)}]
        wordings = (*first, *later[1 - _MOST_WORDINGS :])
        rule = replace(rule, text=text, reworded=True, earlier=wordings, check="unchecked")
    reach = reviewer.key if status == "rejected" else ""
    return replace(rule, status=status, reach=reach, imported=False, flagged=False)


def keep(tx: Transaction, rule: StoredRule) -> None:
    """Store a reviewed rule.

    If the review was undone, delete the rule instead if it only quotes a step or its source steps are gone.
    """
    has_lost_steps = rule.source_ids and not tx.get(StoredStep, rule.source_ids)
    if rule.status == "learned" and (rule.quoted or has_lost_steps):
        tx.delete(StoredRule, [rule.id])
    else:
        tx.put(rule)


def quote_id(step_id: str) -> str:
    return make_id("r", "quote", step_id)


def quoted(tx: Transaction, step: StoredStep, parts: Parts) -> StoredRule | None:
    """Word a stored step as an unsaved rule, without personal values. None if the step gives no advice."""
    if (example := example_of(tx, step, parts.read_result)) is None:
        return None
    stranger = Masker("others", Scope())
    stranger.load(tx, steps_in([example]))
    # A reply may retell what its user said. It is kept only where it is all that the reviewer could mean.
    shown = stranger.example(example, with_reply=not example.comment)
    if (rule := quote(shown, parts.zh, MAX_RULE_CHARS // 2)) is None:
        return None
    called = [tool for each in example.shown for tool in tools_of(each)]
    advised = called if example.is_good else called[1:] if example.kind == "repair" else ()
    return StoredRule(
        id=quote_id(step.id),
        scope=step.scope,
        created=step.created,
        text=rule.text,
        source_ids=rule.source_ids,
        tools=tuple(dict.fromkeys(advised)) or advised_tools(example.comment, called),
        quoted=True,
        masked=True,
        advice=example.advice,
    )


def _without_rewording(tx: Transaction, rule: StoredRule) -> StoredRule:
    """Return a reviewed rule as it was worded before a person reworded it."""
    if rule.status == "learned" or rule.quoted or not (rule.reworded and rule.earlier):
        return rule
    known = book.tools if (book := tx.one(StoredPlaybook, playbook_row(rule.scope))) else ()
    tools = tuple(name for name in advised_tools(rule.earlier[0], known) if name in known)
    return replace(rule, text=rule.earlier[0], earlier=(), reworded=False, tools=tools, check="unchecked")
