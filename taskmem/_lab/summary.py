"""Sums up a store: what it has learned, which mistakes are made, whether it helps, and what it costs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from taskmem._core.errors import InputError
from taskmem._core.model.records import as_json
from taskmem._core.model.scope import Scope
from taskmem._core.model.verdict import ending_of, succeeded
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.lookup import counted
from taskmem._core.storage.public import public_rule
from taskmem._core.storage.runs import verdict_of
from taskmem._core.storage.schema import StoredCost, StoredEpisode, StoredRule, StoredStep
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._lab.holdout import Observed, compare
from taskmem._memory import TaskMem, service_of
from taskmem._service.playbook.history import versions_in
from taskmem._service.service import Service
from taskmem._service.waiting import reviews_in, unsettled

Json: TypeAlias = dict[str, Any]

_VERSIONS = 50


class Run(NamedTuple):
    """One stored run, and whether it succeeded.

    `success` and `steps_right` are None if nobody judged them.
    """

    episode: StoredEpisode
    success: bool | None
    """What its outcome says or, without one, the verdict on its last step."""
    steps_right: bool | None
    """False if any step was judged wrong. It is found only in a holdout, or where no outcome decides."""

    @property
    def went_well(self) -> bool | None:
        return self.steps_right if self.success is None else self.success


async def summarise(memory: TaskMem, *, tags: Mapping[str, str] | None = None, by: str | None = None) -> Json:
    """Return the figures of `taskmem stats --json`, for the runs that have all of `tags`.

    `by` names a tag, and adds `groups`: the outcomes and the holdout for each value of that tag.
    """
    runs, summary = await summary_of(service_of(memory), tags or {})
    steps = len({step for run in runs for step in run.episode.steps}) if tags else await memory.count("step")
    summary = {"steps": steps, "notes": await memory.count("note"), **summary}
    return summary if by is None else summary | {"groups": groups_of(runs, by)}


async def summary_of(service: Service, tags: Mapping[str, str]) -> tuple[list[Run], Json]:
    """Return the runs that have all of `tags`, newest first, and their figures.

    Steps are not counted here: listing them takes several times as long as all the rest.
    """
    await service.parts.costs.save()
    # Each page is a read of its own, so that other users of the store get a turn in between.
    pages = batches(await service.read(lambda tx: tx.ids(StoredEpisode, service.scope.listed)), PAGE)
    every = [run for page in pages for run in await service.read(partial(runs_in, page))]
    runs = every = sorted(every, key=lambda run: run.episode.created)[::-1]
    for name, value in tags.items():
        if value not in (groups := _by_tag(runs, name)):
            values = ", ".join([each for each in groups if each is not None][:20])
            raise InputError(f"No run here has the tag {name}={value}. Its values: {values}.")
        runs = groups[value]
    return runs, _outcomes(runs) | await service.read(partial(_stored_figures, service.scope, every, runs))


def runs_in(rows: Sequence[str], tx: Transaction) -> list[Run]:
    """Read the runs with these store ids, each with whether it succeeded and whether its steps were right.

    Steps are read only for runs in the holdout experiment, and for runs whose outcome decides nothing.
    """
    episodes = [episode for episode in tx.get(StoredEpisode, rows).values() if not episode.ambiguous]
    needed = {e.id: e.steps for e in episodes if e.held_out is not None or succeeded(e.outcome) is None}
    steps = tx.get(StoredStep, {name for names in needed.values() for name in names})
    runs = []
    for episode in episodes:
        verdicts = [verdict_of(steps[name]) for name in needed.get(episode.id, ()) if name in steps]
        judged = [each for each in map(succeeded, verdicts) if each is not None]
        ending = ending_of(episode.outcome, verdicts[-1] if verdicts else None)
        runs.append(Run(episode, succeeded(ending), all(judged) if judged else None))
    return runs


def groups_of(runs: Sequence[Run], tag: str) -> list[Json]:
    return [{"value": value, **_outcomes(group)} for value, group in _by_tag(runs, tag).items()]


def _by_tag(runs: Sequence[Run], tag: str) -> dict[str | None, list[Run]]:
    """Group the runs by their value of a tag, largest group first. Those without it come last, under None."""
    if tag not in (names := {name for run in runs for name in run.episode.labels}):
        cure = f"Their tags: {', '.join(sorted(names)[:20])}." if names else "Tags are stored with a run."
        raise InputError(f"No run here has the tag {tag!r}. {cure}")
    groups: dict[str | None, list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.episode.labels.get(tag)].append(run)
    return dict(sorted(groups.items(), key=lambda group: (group[0] is None, -len(group[1]), group[0])))


def _stored_figures(view: Scope, every: Sequence[Run], runs: Sequence[Run], tx: Transaction) -> Json:
    """Return the statistics on rules, mistakes and cost for `view`, a user or project.

    `every` has all runs of that user or project, and `runs` only those with the tags that were asked for.
    """
    rules = sorted(tx.all(StoredRule, view.listed), key=lambda rule: rule.created)
    served = {rule.id for rule in unsettled(rules, reviews_in(tx, view))}
    counts = counted((run.episode for run in runs), rules)
    listed = [as_json(public_rule(rule, counts)) for rule in rules]
    for rule in listed:
        if rule["status"] == "learned" and rule["id"] not in served:
            rule["status"] = "withheld"
    return {
        "rules": len(rules),
        **{name: tx.manifest.get(name) for name in ("embedder", "format")},
        "playbook": {"rules": listed, "versions": [*map(as_json, versions_in(tx, view, _VERSIONS))]},
        "mistakes": _mistakes(runs, [rule for rule in rules if rule.status != "rejected"]),
        "cost": _cost(tx.all(StoredCost, view.listed), every, runs),
    }


def _outcomes(runs: Sequence[Run]) -> Json:
    """Count the runs that succeeded and failed, overall and with advice, and add any holdout's comparison."""
    ended = Counter(run.success for run in runs)
    advised = Counter(run.success for run in runs if run.episode.served)
    in_holdout = [run for run in runs if run.episode.held_out is not None]
    return {
        "episodes": len(runs),
        "succeeded": ended[True],
        "failed": ended[False],
        "unjudged": ended[None],
        "advised": {"succeeded": advised[True], "failed": advised[False]},
        "holdout": _holdout(in_holdout) if in_holdout else None,
    }


def _holdout(runs: Sequence[Run]) -> Json:
    """Compare runs that got advice with held-out runs, by outcome and by whether no step was judged wrong.

    The second comparison is under `steps`. It counts unjudged runs as right, since many critics speak only
    when a step is wrong. It is None if the verdicts on steps say no more than the outcomes.
    """
    by_outcome = [Observed(bool(run.episode.held_out), run.success, run.episode.opening) for run in runs]
    pairs = zip(by_outcome, runs, strict=True)
    by_steps = (observed._replace(success=run.steps_right is not False) for observed, run in pairs)
    differs = any(run.steps_right not in (None, run.success) for run in runs)
    return compare(by_outcome) | {"steps": compare(by_steps) if differs else None}


def _mistakes(runs: Sequence[Run], rules: Sequence[StoredRule]) -> list[Json]:
    """Group the failed runs by the rule that they broke, commonest first. Unexplained failures come last.

    In a rule's entry, `after` counts the judged runs that were given the rule as advice, and `before` the
    other judged runs of the same user or project.
    """
    judged, mistakes = defaultdict(list), list[Json]()
    for run in (each for each in runs if each.went_well is not None):
        judged[run.episode.scope.key].append(run)
    unexplained = {run.episode.id: run.episode for run in runs if run.went_well is False}
    for rule in rules:
        sides = {side: Counter(failed=0, unread=0, runs=0) for side in ("before", "after")}
        ids, broke = set(rule.ids), []
        for run in judged[rule.scope.key]:
            side = sides["before" if ids.isdisjoint(run.episode.served) else "after"]
            side["runs"] += 1
            if not run.went_well and not ids.isdisjoint(run.episode.broke):
                side["failed"] += 1
                broke.append(run.episode.episode_id)
                unexplained.pop(run.episode.id, None)
            elif not run.went_well and run.episode.is_unread:
                side["unread"] += 1
        if broke:
            mistakes.append(
                {"rule": rule.id, "text": rule.text, "failed": len(broke), **sides, "episodes": broke}
            )
    mistakes.sort(key=lambda mistake: -mistake["failed"])
    if left := [episode.episode_id for episode in unexplained.values()]:
        unread = sum(episode.is_unread for episode in unexplained.values())
        mistakes.append({"rule": None, "text": None, "failed": len(left), "unread": unread, "episodes": left})
    return mistakes


def _cost(costs: Iterable[StoredCost], every: Sequence[Run], runs: Sequence[Run]) -> Json:
    """Add up memory's LLM calls since the oldest stored run, and the tokens of the advice that `runs` got.

    `runs` may be selected by tag, but LLM calls have no tags. So their cost per run is a mean over all runs,
    which are in `every`.
    """
    purposes: dict[str, Counter[str]] = defaultdict(Counter)
    for cost in costs:
        if not every or cost.created >= every[-1].episode.created:
            counts = ("calls", "input_tokens", "output_tokens", "estimated")
            purposes[cost.purpose].update({name: getattr(cost, name) for name in counts})
    calls = sum(each["calls"] for each in purposes.values())
    tokens = sum(each["input_tokens"] + each["output_tokens"] for each in purposes.values())
    advised = [run.episode for run in runs if run.episode.advice_tokens]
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
