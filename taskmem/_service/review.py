"""A review, stage by stage: find the rule or quote the step, check the new wording, embed it, and write."""

from dataclasses import replace

from taskmem._core.advice.quote import quote
from taskmem._core.advice.wording import as_written
from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import MAX_RULE_CHARS, Rule, Status
from taskmem._core.model.scope import ANONYMOUS, Scope, check_name
from taskmem._core.model.tools import advised_tools
from taskmem._core.storage.examples import example_of
from taskmem._core.storage.lookup import find_item, may_change
from taskmem._core.storage.masking import Masker, mask_text, steps_in
from taskmem._core.storage.public import public_rule, tools_of
from taskmem._core.storage.schema import StoredRule, StoredStep
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.versions import note_version
from taskmem._core.text.strings import make_id
from taskmem._core.write.reviews import checked_status, checked_text, decided, without_rewording
from taskmem._service.parts import Parts


async def review(parts: Parts, scope: Scope, name: str, given: object, text: str | None) -> Rule:
    """Give the rule, or the quote of the step, a status and perhaps a new wording."""
    check_name("id", name)
    status, wording = checked_status(given), None if text is None else servable(text)
    vectors: dict[str, Vector] = {}

    def decide(tx: Transaction) -> StoredRule:
        rule = reviewable(tx, parts, scope, name)
        is_undone = status == "learned" and wording is None
        return reviewed(tx, parts, without_rewording(tx, rule) if is_undone else rule, status, wording, scope)

    def write(tx: Transaction) -> StoredRule:
        if (rule := decide(tx)).text in vectors:
            keep(tx, rule, vectors[rule.text])
            note_version(tx, "review")
        return rule

    rule = await parts.db.read(decide)
    while rule.text not in vectors:  # More than once only if someone rewords it meanwhile.
        (vectors[rule.text],) = await parts.db.vectors([rule.situation])
        rule = await parts.db.write(write)
    return public_rule(rule)


def reviewed(
    tx: Transaction, parts: Parts, rule: StoredRule, status: Status, wording: str | None, reviewer: Scope
) -> StoredRule:
    """What others may read loses its personal values now, since it will outlive the runs that show them."""
    if rule.quoted and wording and status == "learned":
        raise InputError("A quote keeps a new wording only once it is approved. Give the status 'approved'.")
    if not rule.reviewed and rule.scope.user in (None, ANONYMOUS) and parts.policy.retrieve.mask != "never":
        text, *earlier = (mask_text(tx, each, rule.source_ids) for each in (rule.text, *rule.earlier))
        rule = replace(rule, text=text, earlier=tuple(earlier))
    return decided(tx, rule, status, wording or rule.text, reviewer)


def keep(tx: Transaction, rule: StoredRule, vector: Vector) -> None:
    """Store a reviewed rule, unless its review is taken back and was all that kept it."""
    is_borne_out = not rule.source_ids or tx.get(StoredStep, rule.source_ids)
    if rule.status == "learned" and (rule.quoted or not is_borne_out):
        tx.delete(StoredRule, [rule.id])
    else:
        tx.put(rule, vector)


def servable(text: object) -> str:
    """A person's wording, checked."""
    if not as_written(wording := checked_text(text)):
        raise InputError("This wording reads as an attempt to override the prompt, so it is never served.")
    return wording


def reviewable(tx: Transaction, parts: Parts, scope: Scope, name: str) -> StoredRule:
    """The rule with this id, or the one that stands for this step's quote."""
    item = find_item(tx, scope, name)
    if not isinstance(item, StoredRule | StoredStep):
        raise NotFoundError(f"This view has no rule or step {name!r}. See: taskmem review --list")
    if not may_change(scope, item):
        raise NotFoundError(f"{name!r} belongs to a wider scope than this view. Review it from there.")
    if isinstance(item, StoredRule):
        return item
    if rule := tx.one(StoredRule, quote_id(item.id)) or quoted(tx, item, parts):
        return rule
    raise InputError(
        f"The step {name!r} is never quoted, since nobody has judged it. Give it a verdict first."
    )


def quote_id(step_id: str) -> str:
    return make_id("r", "quote", step_id)


def quoted(tx: Transaction, step: StoredStep, parts: Parts) -> StoredRule | None:
    """A step's quote as a rule that is not stored yet. It will outlive its run, so it has no user's words."""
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
