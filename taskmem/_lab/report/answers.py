"""Puts a summary into words. `taskmem stats` prints these answers, and the page lays the same ones out."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from taskmem._core.text.strings import counted
from taskmem._lab.holdout import MIN_DRAWS
from taskmem._lab.summary import Json

_PURPOSES = {
    "distiller": "Keeping the playbook",
    "check": "Checking changes by replay",
    "pick": "Picking examples",
    "critic": "The LLM critic",
    "notes": "Taking notes",
    "condenser": "Condensing histories",
}
_FINDINGS = {"helps": "Memory helps", "hurts": "Memory hurts", "unclear": "No clear effect yet"}


class Item(NamedTuple):
    """A line of an answer. `id` names its rule or version, and `shares` has a bar for each of `facts`."""

    text: str
    facts: Sequence[str] = ()
    id: str | None = None
    shares: Sequence[float | None] = ()


class Answer(NamedTuple):
    """`said` stands before the items, and `caveat` after them."""

    title: str
    said: Sequence[str]
    items: Sequence[Item] = ()
    caveat: str = ""


def answers_to(summary: Json) -> dict[str, Answer]:
    return {
        "playbook": _playbook(summary["playbook"]["rules"]),
        "versions": _versions(summary["playbook"]["versions"]),
        "mistakes": _mistakes(summary["mistakes"]),
        "helping": _helping(summary),
        "cost": _cost(summary["cost"]),
    }


def outcomes_of(figures: Json) -> str:
    return "{succeeded:,} succeeded, {failed:,} failed, {unjudged:,} unjudged".format_map(figures)


def by_tag(tag: str, groups: Sequence[Json]) -> Answer:
    def item(group: Json) -> Item:
        name = f"no {tag}" if group["value"] is None else f"{tag}={group['value']}"
        counts = f"{name}: {counted(group['episodes'], 'episode')} ({outcomes_of(group)})"
        return Item(counts, _findings(group["holdout"]) if group["holdout"] else ())

    return Answer(f"By {tag}", (), [*map(item, groups)])


def rule_facts(rule: Json) -> list[str]:
    facts = [
        rule["status"],
        "flagged: later runs contradict it" * rule["flagged"],
        "tentative" * rule["tentative"],
        "not judged" * (not rule["judged"]),
        f"{counted(rule['runs_for'], 'run')} for, {rule['runs_against']:,} against",
        "unchecked" if rule["check"] == "unchecked" else f"check: {rule['check']}",
        *(f"{name} {rule[name]}" for name in ("project", "user") if rule[name]),
    ]
    return [*filter(None, facts)]


def _playbook(rules: Sequence[Json]) -> Answer:
    served = [rule for rule in rules if rule["status"] in ("learned", "approved")]
    approved = sum(rule["status"] == "approved" for rule in served)
    said = f"{counted(len(served), 'rule')}, {approved:,} approved by a person."
    if len(served) < len(rules):
        said += f" Rejected or withheld: {len(rules) - len(served):,} more."
    items = [Item(rule["text"], rule_facts(rule), rule["id"]) for rule in served]
    return Answer("What it has learned", [said if rules else "No rules yet. Run: taskmem learn"], items)


def _versions(versions: Sequence[Json]) -> Answer:
    def item(version: Json) -> Item:
        cause = version["cause"] + f" from {counted(len(version['runs']), 'run')}" * bool(version["runs"])
        changes = [
            f"{each['change']}: {each['text'] or '(its text is erased)'}" for each in version["changes"]
        ]
        time = datetime.fromtimestamp(version["created"]).astimezone()
        return Item(f"{time:%Y-%m-%d %H:%M %Z}, {cause}", changes, version["id"])

    return Answer("What changed, newest first", [] if versions else ["Nothing yet."], [*map(item, versions)])


def _mistakes(mistakes: Sequence[Json]) -> Answer:
    def item(mistake: Json) -> Item:
        count = counted(mistake["failed"], "failed run")
        if mistake["rule"] is None:
            unread = f"The distiller has not read {mistake['unread']:,} of them. Run: taskmem learn"
            return Item(f"{count} that no rule explains yet", [unread] * bool(mistake["unread"]))
        sides = {name: mistake[name] for name in ("before", "after")}
        facts = [
            f"{name}: {_share(side['failed'], side['runs'])}"
            + f", {counted(side['unread'], 'failure')} unread" * bool(side["unread"])
            for name, side in sides.items()
        ]
        shares = [side["failed"] / side["runs"] if side["runs"] else None for side in sides.values()]
        return Item(f"{count} broke: {mistake['text']}", facts, mistake["rule"], shares)

    caveat = (
        '"After" counts the judged runs that were served the rule, and "before" the others, such as imports. '
        "A run can break several rules. This is no experiment, since the tasks may differ; the holdout is."
    )
    has_rules = any(mistake["rule"] for mistake in mistakes)
    said = [] if mistakes else ["No run has been judged a failure."]
    return Answer("Mistakes, commonest first", said, [*map(item, mistakes)], caveat * has_rules)


def _helping(figures: Json) -> Answer:
    if holdout := figures["holdout"]:
        caveat = "An interval holds however often you look. Runs from outside the holdout are left out."
        return Answer("Is it helping?", _findings(holdout), (), caveat)
    won, lost = figures["advised"]["succeeded"], figures["advised"]["failed"]
    sides = {
        "without advice": (figures["succeeded"] - won, figures["failed"] - lost),
        "with advice": (won, lost),
    }
    facts = [f"{name}: {_share(wins, wins + losses)}" for name, (wins, losses) in sides.items()]
    shares = [wins / (wins + losses) if wins + losses else None for wins, losses in sides.values()]
    caveat = "No run was held out, so this is no experiment. For one, set retrieve.holdout in the policy."
    return Answer("Is it helping?", (), [Item("Judged runs that succeeded", facts, None, shares)], caveat)


def _findings(holdout: Json) -> list[str]:
    served, held = holdout["with_memory"], holdout["held_out"]
    unjudged = f"Unjudged: {served['unjudged']:,} with memory, {held['unjudged']:,} held out."
    by_outcome = f"{_finding(holdout, 'judged runs succeeded')} {unjudged}"
    if not (steps := holdout["steps"]):
        return [by_outcome]
    return [
        f"By outcomes. {by_outcome}",
        f"By verdicts on steps. {_finding(steps, 'runs had no wrong step')}",
    ]


def _finding(comparison: Json, measure: str) -> str:
    served, held, needed = comparison["with_memory"], comparison["held_out"], comparison["runs_needed"]
    more = needed and f"about {float(f'{needed:.2g}'):,.0f} more runs"
    if comparison["finding"] == "too_few":
        outlook = (
            f"At the present rate of feedback that takes {more}." if more else "Judge some runs of each."
        )
        return (
            f"There are too few judged runs to compare: {served['draws']} with memory and {held['draws']} "
            f"held out, counting repeats of an opening once. Each group needs {MIN_DRAWS}. {outlook}"
        )
    rates = (
        f"{served['success']:.1%} of {served['episodes']:,} {measure} with memory and "
        f"{held['success']:.1%} of {held['episodes']:,} without"
    )
    if comparison["finding"] == "uneven":
        return f"No verdict: {rates}, but one group is judged less often, which could reverse that."
    low, high = comparison["interval"]
    return (
        f"{_FINDINGS[comparison['finding']]}: {rates}, a difference of {100 * comparison['difference']:+.1f} "
        f"points (95% interval {100 * low:+.1f} to {100 * high:+.1f})."
    ) + (f" If the difference is real, it should be clear after {more}." if more else "")


def _cost(cost: Json) -> Answer:
    advice, purposes = cost["advice"], cost["purposes"]
    own = [
        f"Memory made {counted(cost['calls'], 'LLM call')} of {cost['tokens']:,} tokens in all: "
        f"{cost['calls_per_run']:.2f} calls and {cost['tokens_per_run']:,.0f} tokens a run."
    ]
    served = [
        f"Its advice was {advice['tokens_per_run']:,.0f} tokens a run, and {advice['tokens']:,} in all over "
        f"{counted(advice['runs'], 'advised run')}. "
        f"It is sent with each request of a run: at most {advice['tokens_sent']:,} tokens in all."
    ]
    said = (own if cost["calls"] else ["No LLM call of memory's own is recorded."]) + served * bool(
        advice["runs"]
    )
    items = [
        Item(
            title,
            [
                counted(each["calls"], "call"),
                f"{each['input_tokens']:,} tokens in, {each['output_tokens']:,} out",
            ],
        )
        for purpose, title in _PURPOSES.items()
        if (each := purposes.get(purpose))
    ]
    estimated = sum(each["estimated"] for each in purposes.values())
    caveat = f"The provider gave no count for {counted(estimated, 'call')}, so their tokens are estimated."
    return Answer("What it costs", said, items, caveat * bool(estimated))


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / whole:.0%})" if whole else "no runs yet"
