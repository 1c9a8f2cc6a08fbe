"""Turns the rules and examples that a recall found into text, and packs as many as fit into the block."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from taskmem._core.advice.pack import pack
from taskmem._core.advice.quote import quote
from taskmem._core.model.records import Note, Recall, Rule, Step
from taskmem._core.search.rank import Query
from taskmem._core.search.why import Stop
from taskmem._core.storage.examples import Example
from taskmem._core.storage.public import public_rule, public_step
from taskmem._core.storage.schema import StoredRule
from taskmem._core.text.phrases import phrase
from taskmem._service.parts import Parts

_CHARS_A_TOKEN = 2.5


@dataclass(frozen=True)
class Quote:
    """An example that is masked and worded for its reader.

    `rule` holds its text, as `Recall.rules` lists it.
    """

    rule: Rule
    step: Step
    example: Example


@dataclass(frozen=True)
class Offers:
    """Everything that a recall found to serve, before the token budget is applied.

    Each list has the best first.
    """

    playbook: Sequence[Rule] = ()
    quotes: Sequence[Quote] = ()
    notes: Sequence[Note] = ()
    plan: Sequence[Step] = ()
    at: float = field(default=0.0, compare=False)
    """When they were found."""
    versions: tuple[str, ...] = ()


def rules_of(rules: Sequence[StoredRule], query: Query, zh: bool) -> list[Rule]:
    """Return the rules masked for their reader. An unjudged or tentative rule gets a remark that says so."""

    def marked(rule: Rule) -> Rule:
        name = "rule_unjudged" if not rule.judged else "rule_tentative" if rule.tentative else ""
        return (
            replace(rule, text=phrase(name, zh, text=rule.text))
            if name and rule.status == "learned"
            else rule
        )

    return [marked(public_rule(query.masker.rule(rule))) for rule in rules]


def quotes_of(examples: Sequence[Example], query: Query, zh: bool, budget: int) -> list[Quote]:
    quotes: dict[str, Quote] = {}
    for example in examples:
        shown = query.masker.example(example)
        rule = quote(shown, zh, int(budget * _CHARS_A_TOKEN), query.policy.retrieve.plan_steps)
        if rule is None:
            query.passes(example.step, Stop("evidence", "It is too long to show whole, and has no comment."))
        elif rule.text in quotes:
            query.passes(example.step, Stop("duplicate", "Another item has the same text."))
        else:
            step = public_step(shown.step)
            step = replace(step, outcome=shown.verdict) if example.is_run else step
            quotes[rule.text] = Quote(rule, step, shown)
    return list(quotes.values())


def packed(parts: Parts, offers: Offers, sent: Collection[str], budget: int) -> Recall:
    """Pack the offers into a block within `budget` tokens, leaving out the ids that were `sent` before."""
    quotes = sorted(offers.quotes, key=lambda each: each.example.is_run)
    block = pack(
        [each.rule for each in quotes if each.rule.id not in sent],
        [note for note in offers.notes if note.id not in sent],
        budget=budget,
        count=parts.count_tokens,
        zh=parts.zh,
        whole=[each.rule.id for each in quotes if each.example.kind not in ("wrong", "commented")],
        playbook=[rule for rule in offers.playbook if rule.id not in sent],
    )
    source: Literal["distilled", "quoted", "none"] = (
        "distilled" if any(rule.id[0] == "r" for rule in block.rules) else "quoted" if block.rules else "none"
    )
    steps = [each.step for each in offers.quotes]
    plan, versions = list(offers.plan), offers.versions if source == "distilled" else ()
    return Recall(steps, block.rules, block.notes, block.text, block.tokens, source, plan, versions=versions)
