"""Puts a store's summary into words. `taskmem stats` prints these answers, and the report page shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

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


@dataclass(frozen=True)
class Item:
    """One entry in a section of the report, such as a rule, with short remarks under it in `facts`.

    `id` names its rule or playbook version. `shares` has the length of each remark's bar, from 0 to 1.
    """

    text: str
    facts: Sequence[str] = ()
    id: str | None = None
    shares: Sequence[float | None] = ()


@dataclass(frozen=True)
class Answer:
    """One section of the report: a title, the sentences in `said`, a list of items, and a caveat."""

    title: str
    said: Sequence[str]
    items: Sequence[Item] = ()
    caveat: str = ""


def answers_to(summary: Json) -> dict[str, Answer]:
    versions = [*map(_version, summary["playbook"]["versions"])]
    return {
        "playbook": _playbook(summary["playbook"]["rules"]),
        "versions": Answer("What changed, newest first", [] if versions else ["Nothing yet."], versions),
        "mistakes": _mistakes(summary["mistakes"]),
        "helping": _helping(summary),
        "cost": _cost(summary["cost"]),
    }


def outcomes_of(figures: Json) -> str:
    return "{succeeded:,} succeeded, {failed:,} failed, {unjudged:,} unjudged".format_map(figures)


def by_tag(tag: str, groups: Sequence[Json]) -> Answer:
    items = []
    for group in groups:
        name = f"no {tag}" if group["value"] is None else f"{tag}={group['value']}"
        counts = f"{name}: {counted(group['episodes'], 'episode')} ({outcomes_of(group)})"
        items.append(Item(counts, _findings(group["holdout"]) if group["holdout"] else ()))
    return Answer(f"By {tag}", (), items)


def rule_facts(rule: Json) -> list[str]:
    """Return the short remarks shown under a rule, such as "approved" and "3 runs for, 0 against"."""
    facts = [
        rule["status"],
        rule["flagged"] and "flagged: later runs contradict it",
        rule["tentative"] and "tentative",
        not rule["judged"] and "not judged",
        f"{counted(rule['runs_for'], 'run')} for, {rule['runs_against']:,} against",
        "unchecked" if rule["check"] == "unchecked" else f"check: {rule['check']}",
        *(f"{name} {rule[name]}" for name in ("project", "user") if rule[name]),
    ]
    return [fact for fact in facts if isinstance(fact, str)]


def _playbook(rules: Sequence[Json]) -> Answer:
    items = [Item(r["text"], rule_facts(r), r["id"]) for r in rules if r["status"] in ("learned", "approved")]
    approved = sum(rule["status"] == "approved" for rule in rules)
    said = f"{counted(len(items), 'rule')}, {approved:,} approved by a person."
    if len(items) < len(rules):
        said += f" Rejected or withheld: {len(rules) - len(items):,} more."
    return Answer("What it has learned", [said if rules else "No rules yet. Run: taskmem learn"], items)


def _version(version: Json) -> Item:
    source = f" from {counted(len(version['runs']), 'run')}" if version["runs"] else ""
    changes = [f"{each['change']}: {each['text'] or '(its text is erased)'}" for each in version["changes"]]
    time = datetime.fromtimestamp(version["created"]).astimezone()
    return Item(f"{time:%Y-%m-%d %H:%M %Z}, {version['cause']}{source}", changes, version["id"])


def _mistakes(mistakes: Sequence[Json]) -> Answer:
    items, caveat = [], ""
    for mistake in mistakes:
        count = counted(mistake["failed"], "failed run")
        if mistake["rule"] is None:
            unread = f"The distiller has not read {mistake['unread']:,} of them. Run: taskmem learn"
            items.append(Item(f"{count} that no rule explains yet", [unread] if mistake["unread"] else []))
            continue
        bars = [
            (s, mistake[s]["failed"], mistake[s]["runs"], mistake[s]["unread"]) for s in ("before", "after")
        ]
        items.append(_with_bars(f"{count} broke: {mistake['text']}", bars, mistake["rule"]))
        caveat = (
            '"After" counts the judged runs that were served the rule, and "before" the others. A run can '
            "break several rules. This is no experiment, since the tasks may differ; the holdout is."
        )
    said = [] if mistakes else ["No run has been judged a failure."]
    return Answer("Mistakes, commonest first", said, items, caveat)


def _with_bars(text: str, bars: Sequence[tuple[str, int, int, int]], id: str | None = None) -> Item:
    """Return a report entry with a bar and a remark such as "before: 3 of 4 (75%)" for each of `bars`.

    Each is (name, part, whole, the number of failed runs that memory has not learned from yet).
    """
    facts = []
    for name, part, whole, unread in bars:
        share = f"{part:,} of {whole:,} ({part / whole:.0%})" if whole else "no runs yet"
        facts.append(f"{name}: {share}" + (f", {counted(unread, 'failure')} unread" if unread else ""))
    return Item(text, facts, id, [part / whole if whole else None for _, part, whole, _ in bars])


def _helping(figures: Json) -> Answer:
    if holdout := figures["holdout"]:
        caveat = "An interval holds however often you look. Runs from outside the holdout are left out."
        return Answer("Is it helping?", _findings(holdout), (), caveat)
    won, judged = figures["advised"]["succeeded"], sum(figures["advised"].values())
    others = figures["succeeded"] - won, figures["succeeded"] + figures["failed"] - judged
    bars = [("without advice", *others, 0), ("with advice", won, judged, 0)]
    caveat = "No run was held out, so this is no experiment. For one, set retrieve.holdout in the policy."
    return Answer("Is it helping?", (), [_with_bars("Judged runs that succeeded", bars)], caveat)


def _findings(holdout: Json) -> list[str]:
    unjudged = "Unjudged: {with_memory[unjudged]:,} with memory, {held_out[unjudged]:,} held out."
    by_outcome = f"{_finding(holdout, 'judged runs succeeded')} {unjudged.format_map(holdout)}"
    if not holdout["steps"]:
        return [by_outcome]
    by_steps = _finding(holdout["steps"], "runs had no wrong step")
    return [f"By outcomes. {by_outcome}", f"By verdicts on steps. {by_steps}"]


def _finding(comparison: Json, measure: str) -> str:
    """Put a result of `holdout.compare` into words. `measure` says what counted as a success."""
    served, held, needed = comparison["with_memory"], comparison["held_out"], comparison["runs_needed"]
    more = needed and f"about {float(f'{needed:.2g}'):,.0f} more runs"
    if comparison["finding"] == "too_few":
        outlook = f"At the present rate of feedback that takes {more}." if more else "Judge runs of each."
        return (
            f"There are too few judged runs to compare: {served['draws']} with memory and {held['draws']} "
            f"held out, counting repeats of an opening once. Each group needs {MIN_DRAWS}. {outlook}"
        )
    rates = f"{served['success']:.1%} of {served['episodes']:,} {measure} with memory"
    rates += f" and {held['success']:.1%} of {held['episodes']:,} without"
    if comparison["finding"] == "uneven":
        return f"No verdict: {rates}, but one group is judged less often, which could reverse that."
    points, low, high = (f"{100 * each:+.1f}" for each in (comparison["difference"], *comparison["interval"]))
    gain = f"a difference of {points} points (95% interval {low} to {high})"
    outlook = f" If the difference is real, it should be clear after {more}." if more else ""
    return f"{_FINDINGS[comparison['finding']]}: {rates}, {gain}.{outlook}"


def _cost(cost: Json) -> Answer:
    said, advice, items = ["No LLM call of memory's own is recorded."], cost["advice"], []
    if cost["calls"]:
        each = f"{cost['calls_per_run']:.2f} calls and {cost['tokens_per_run']:,.0f} tokens a run"
        said = [
            f"Memory made {counted(cost['calls'], 'LLM call')} of {cost['tokens']:,} tokens in all: {each}."
        ]
    if advice["runs"]:
        said.append(
            f"Its advice was {advice['tokens_per_run']:,.0f} tokens a run, and {advice['tokens']:,} in all "
            f"over {counted(advice['runs'], 'advised run')}. "
            f"It is sent with each request of a run: at most {advice['tokens_sent']:,} tokens in all."
        )
    for purpose, used in cost["purposes"].items():
        tokens = f"{used['input_tokens']:,} tokens in, {used['output_tokens']:,} out"
        items.append(Item(_PURPOSES.get(purpose, purpose), [counted(used["calls"], "call"), tokens]))
    estimated = sum(used["estimated"] for used in cost["purposes"].values())
    caveat = f"The provider gave no count for {counted(estimated, 'call')}, so their tokens are estimated."
    return Answer("What it costs", said, items, caveat if estimated else "")
