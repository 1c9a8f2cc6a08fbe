"""What has been distilled of the steps that a recall found, and the one LLM call that it may make."""

from dataclasses import dataclass, replace
from functools import partial
from math import inf

from taskmem._core.advice.pick import pick
from taskmem._core.model.tags import has_label, label_of
from taskmem._core.model.verdict import succeeded
from taskmem._core.search.lessons import has_lessons
from taskmem._core.search.rank import Query
from taskmem._core.search.steps import Found
from taskmem._core.search.why import Stop
from taskmem._core.storage.schema import StoredDistilled, StoredEpisode, StoredRule, episode_row
from taskmem._core.storage.standing import runs_of, verdict_of
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.note_identity import says_the_same
from taskmem._core.text.strings import digest
from taskmem._service.learn import distil_run
from taskmem._service.parts import Parts

_RUNS_A_STEP = 2
_KNOWN_AMONG = 40


@dataclass(frozen=True)
class Known:
    """What has been distilled of the steps and runs that a recall found."""

    of_steps: dict[str, list[StoredRule]]
    """By step, for those that have been distilled."""
    of_runs: list[StoredRule]
    done_runs: set[str]
    waiting_runs: dict[str, StoredEpisode]
    """Each run without lessons, by its mark."""
    has_lessons: bool
    """Whether the view has any rule that is found by its own text."""


def look_up(tx: Transaction, parts: Parts, query: Query, found: Found) -> Known:
    if parts.chat is None or query.policy.retrieve.serve == "approved":
        return Known({}, [], set(), {}, has_lessons(tx, query))
    served = [each.stored for each in (*found.chosen, *found.ahead)]
    steps = {
        parts.distiller.step_mark(step): step.id
        for step in (*served, *filter(verdict_of, found.relevant[:_KNOWN_AMONG]))
    }
    rows = [
        episode_row(s.scope, run.episode_id)
        for s in (*served, *found.relevant[:1])
        for run in runs_of(s)[-_RUNS_A_STEP:]
    ]
    episodes = sorted(tx.get(StoredEpisode, rows).values(), key=lambda each: bool(succeeded(each.outcome)))
    runs = {
        parts.distiller.run_mark(episode): episode
        for episode in episodes
        if has_label([label_of(episode.labels)], query.label)
    }
    marks = tx.get(StoredDistilled, [*steps, *runs])
    rules = tx.get(StoredRule, [rule for mark in marks.values() for rule in mark.rules])

    def rules_of(mark: str) -> list[StoredRule]:
        return [rules[name] for name in marks[mark].rules if name in rules]

    return Known(
        {step: rules_of(mark) for mark, step in steps.items() if mark in marks},
        [rule for mark in runs if mark in marks for rule in rules_of(mark)],
        {run.id for mark, run in runs.items() if mark in marks},
        {mark: run for mark, run in runs.items() if mark not in marks},
        has_lessons(tx, query),
    )


async def ask_llm(
    parts: Parts, query: Query, found: Found, known: Known, wait: float | None
) -> tuple[Found, Known]:
    """The one call either picks among the steps or distils."""
    if parts.chat and query.policy.retrieve.strategy == "llm" and len(found.chosen) > 1:
        seconds = min(wait or inf, query.policy.encode.distill_timeout)
        picked = await pick(parts.chat, query.situation, found.chosen, query.policy, parts.zh, seconds)
        for each in found.chosen:
            query.passes(
                each.stored, None if each in picked else Stop("limit", "The LLM picked other steps.")
            )
        has_plan = any(each.stored in found.plan[:1] for each in picked)
        return replace(found, chosen=picked, plan=found.plan if has_plan else ()), known
    if parts.chat and not parts.db.read_only and await _distil_once(parts, query, found, known, wait):
        known = await parts.db.read(lambda tx: look_up(tx, parts, query, found))
    return found, known


async def _distil_once(parts: Parts, query: Query, found: Found, known: Known, wait: float | None) -> bool:
    """Spend the recall's one call, if anything needs it: on judged steps, else on a run, else on any steps.

    Once a kind of step has rules, only a new correction or a lost run is worth another call.
    """
    # The asking run can see its own steps, so of those only a correction is worth the call.
    steps = [
        e for e in (*found.ahead, *found.chosen) if e.stored.id not in query.taken or e.standing == "wrong"
    ]
    judged = [each for each in steps if verdict_of(each.stored)][: parts.policy.encode.max_distilled]
    told = [each.comment for each in judged if each.stored.id in known.of_steps]
    fresh = [each for each in judged if each.stored.id not in known.of_steps]
    is_known = any(verdict_of(step) and step.id in known.of_steps for step in found.relevant) or told
    if is_known and not any(
        each.standing != "right" and not any(says_the_same(each.comment, c) for c in told) for each in fresh
    ):
        fresh = []
    if all(each.standing == "right" and each.stored.outcomes for each in fresh):
        fresh = []  # Their runs' lessons say what there is to say.
    for mark, run in () if fresh else known.waiting_runs.items():
        if not (is_known and succeeded(run.outcome)):
            await parts.calls.wait_for(mark, partial(distil_run, parts, run.id), wait)
            return True
    if not (judged or known.of_steps or any(each.stored.outcomes for each in steps)):
        fresh = judged = steps[: parts.policy.encode.max_distilled]
    if not fresh:
        return False
    # A step that was right shows what a wrong one should have been, even if it has its own rules.
    read = [each for each in judged if each in fresh or each.standing == "right"]
    key = digest(*sorted(parts.distiller.step_mark(each.stored) for each in read))
    await parts.calls.wait_for(key, partial(parts.distiller.distil_steps, read), wait)
    return True
