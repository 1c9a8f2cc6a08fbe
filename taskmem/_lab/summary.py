"""Sums up a store: what it has learned, which mistakes are made, whether it helps, and what it costs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from taskmem._core.model.records import as_json
from taskmem._core.storage.counts import counted
from taskmem._core.storage.public import public_rule
from taskmem._core.storage.schema import StoredCost, StoredRule
from taskmem._core.storage.transaction import Transaction
from taskmem._lab.holdout import Observed, compare
from taskmem._lab.report.runs import Run, runs_of, split, tagged
from taskmem._memory import TaskMem, service_of
from taskmem._service.playbook.history import versions_in
from taskmem._service.waiting import reviews_in, unsettled

Json: TypeAlias = dict[str, Any]

_VERSIONS = 50


async def summarise(memory: TaskMem, *, tags: Mapping[str, str] | None = None, by: str | None = None) -> Json:
    """The figures of `taskmem stats --json`. Only episodes with all of `tags` count.

    `by` adds `groups`: the outcomes and the holdout for each value of that tag.
    """
    every = await runs_of(service_of(memory))
    summary = await summary_of(memory, every, found := tagged(every, tags or {}))
    return summary if by is None else summary | {"groups": groups_of(found, by)}


async def summary_of(memory: TaskMem, every: Sequence[Run], found: Sequence[Run]) -> Json:
    """`every` has all the view's runs, and `found` those to count."""
    service, view = service_of(memory), service_of(memory).scope
    await service.parts.costs.save()

    def read(tx: Transaction) -> Json:
        rules = sorted(tx.all(StoredRule, view.listed), key=lambda rule: rule.created)
        served = {rule.id for rule in unsettled(rules, reviews_in(tx, view))}
        counts = counted((run.episode for run in found), rules)
        listed = [
            as_json(public_rule(rule, counts))
            | ({"status": "withheld"} if rule.status == "learned" and rule.id not in served else {})
            for rule in rules
        ]
        return {
            "rules": len(rules),
            "embedder": tx.manifest.get("embedder"),
            "format": tx.manifest.get("format"),
            "playbook": {"rules": listed, "versions": [*map(as_json, versions_in(tx, view, _VERSIONS))]},
            "mistakes": _mistakes(found, [rule for rule in rules if rule.status != "rejected"]),
            "cost": _cost(tx.all(StoredCost, view.listed), every, found),
        }

    own_steps = {step for run in found for step in run.episode.steps}
    steps = await memory.count("step") if len(found) == len(every) else len(own_steps)
    return {
        "steps": steps,
        **_figures(found),
        "notes": await memory.count("note"),
        **await service.read(read),
    }


def groups_of(found: Sequence[Run], tag: str) -> list[Json]:
    return [{"value": value, **_figures(part)} for value, part in split(found, tag)]


def _figures(found: Sequence[Run]) -> Json:
    """How these runs ended. Those from outside a holdout, such as imported ones, are in neither arm."""
    ended = Counter(run.success for run in found)
    advised = Counter(run.success for run in found if run.episode.served)
    return {
        "episodes": len(found),
        "succeeded": ended[True],
        "failed": ended[False],
        "unjudged": ended[None],
        "advised": {"succeeded": advised[True], "failed": advised[False]},
        "holdout": _holdout([run for run in found if run.episode.held_out is not None]),
    }


def _holdout(runs: Sequence[Run]) -> Json | None:
    """`steps` compares the share of runs with no step judged wrong, unless the outcomes say the same.

    Every run counts there, since many critics speak only when a step is wrong.
    """

    def compared(results: Iterable[bool | None]) -> Json:
        pairs = zip(runs, results, strict=True)
        return compare(
            Observed(bool(run.episode.held_out), result, run.episode.opening) for run, result in pairs
        )

    differs = any(run.steps_right not in (None, run.success) for run in runs)
    steps = compared(run.steps_right is not False for run in runs) if differs else None
    return {**compared(run.success for run in runs), "steps": steps} if runs else None


def _mistakes(found: Sequence[Run], rules: Sequence[StoredRule]) -> list[Json]:
    """The failed runs by the rule that they broke, commonest first. Those that no rule explains come last.

    A rule's `after` counts the judged runs of its scope that were served it, and `before` the others.
    """
    judged, unexplained = defaultdict(list), {run.episode.id: run for run in found if run.went_well is False}
    for run in (each for each in found if each.went_well is not None):
        judged[run.episode.scope.key].append(run)
    mistakes: list[Json] = []
    for rule in rules:
        ids, sides = (
            set(rule.ids),
            {side: Counter(failed=0, unread=0, runs=0) for side in ("before", "after")},
        )
        broken = []
        for run in judged[rule.scope.key]:
            side = sides["after" if ids.intersection(run.episode.served) else "before"]
            side["runs"] += 1
            if not run.went_well and ids.intersection(run.episode.broke):
                side["failed"] += 1
                broken.append(run.episode.episode_id)
                unexplained.pop(run.episode.id, None)
            elif not run.went_well and run.episode.is_unread:
                side["unread"] += 1
        if broken:
            mistakes.append(
                {"rule": rule.id, "text": rule.text, "failed": len(broken), **sides, "episodes": broken}
            )
    mistakes.sort(key=lambda mistake: -mistake["failed"])
    if left := [run.episode for run in unexplained.values()]:
        counts = {"failed": len(left), "unread": sum(episode.is_unread for episode in left)}
        mistakes.append(
            {"rule": None, "text": None, **counts, "episodes": [each.episode_id for each in left]}
        )
    return mistakes


def _cost(costs: Iterable[StoredCost], every: Sequence[Run], found: Sequence[Run]) -> Json:
    """Calls have no tags, so they are spread over all the view's runs. Earlier calls are left out."""
    purposes: dict[str, Counter[str]] = defaultdict(Counter)
    for cost in costs:
        if not every or cost.created >= every[-1].episode.created:
            counts = ("calls", "input_tokens", "output_tokens", "estimated")
            purposes[cost.purpose].update({name: getattr(cost, name) for name in counts})
    calls = sum(each["calls"] for each in purposes.values())
    tokens = sum(each["input_tokens"] + each["output_tokens"] for each in purposes.values())
    advised = [run.episode for run in found if run.episode.advice_tokens]
    advice = sum(episode.advice_tokens for episode in advised)
    return {
        "runs": len(every),
        "calls": calls,
        "tokens": tokens,
        "calls_per_run": calls / max(len(every), 1),
        "tokens_per_run": tokens / max(len(every), 1),
        "purposes": dict(purposes),
        "advice": {
            "runs": len(advised),
            "tokens": advice,
            "tokens_per_run": advice / max(len(advised), 1),
            "tokens_sent": sum(episode.advice_tokens * len(episode.steps) for episode in advised),
        },
    }
