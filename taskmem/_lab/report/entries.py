"""Episodes and advice as the page shows them: a row for a list, and the whole for a page of its own.

A row's `facets` are what a list can be narrowed by.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from taskmem._core.model.messages import StateMessage, ToolMessage, calls_of, render, speaker_of
from taskmem._core.model.results import has_fault
from taskmem._core.model.scope import Scope
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.storage.examples import action_of
from taskmem._core.storage.public import public_step, results_in, tools_of
from taskmem._core.storage.schema import Credited, StoredNote, StoredPrompt, StoredRule, StoredStep
from taskmem._core.storage.standing import verdict_of
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import clip
from taskmem._lab.report.survey import Survey
from taskmem._lab.summary import Run

Entry: TypeAlias = dict[str, Any]

_TITLE_CHARS = 300
_RUNS_A_STEP = 5
_OUTCOMES = {True: "success", False: "failure", None: "unjudged"}
_ARMS = {False: "with memory", True: "held out", None: "outside the holdout"}


def episode_row(tx: Transaction, survey: Survey, run: Run) -> Entry:
    """All but the tools, for which every step must be read."""
    episode = run.episode
    steps = tx.get(StoredStep, episode.steps[:2]).values()  # The first may only answer a greeting.
    task = [step.context.task for step in steps] or [m.content for m in episode.tail[:1]] or [""]
    return {
        "key": episode.id,
        "id": episode.episode_id,
        "at": episode.created,
        **_whose(survey, episode.scope),
        "task": clip(task[-1], _TITLE_CHARS),
        "length": len(episode.steps),
        "ending": _verdict(run.ending),
        "facets": episode_facets(survey, run),
    }


def episode_facets(survey: Survey, run: Run) -> dict[str, Sequence[str]]:
    episode = run.episode
    related = (*survey.served[episode.id], *_lessons_in(survey, run))
    return {
        "outcome": [_OUTCOMES[run.success]],
        "arm": [_ARMS[episode.held_out]],
        "tag": tags_of(run),
        "status": sorted(
            {s for name in related if name in survey.advice for s in _status(survey, survey.advice[name])}
        ),
        "served": survey.served[episode.id],
        "step": episode.steps,
    }


def whole_episode(tx: Transaction, survey: Survey, run: Run) -> Entry:
    """Every message once, in order. An agent's message has its step's id, verdict and lessons."""
    episode, row = run.episode, episode_row(tx, survey, run)
    steps = list(tx.get(StoredStep, episode.steps).values())
    prompt = tx.one(StoredPrompt, episode.prompt) if episode.prompt else None
    lessons, messages = set(_lessons_in(survey, run)), list[Entry]()
    for step in steps:
        about = [
            advice_row(survey, survey.advice[n]) for n in survey.rules_about.get(step.id, ()) if n in lessons
        ]
        messages += map(_message, step.lead)
        messages.append(
            {
                **_message(step.action),
                "step": step.id,
                "verdict": _verdict(verdict_of(step)),
                "lessons": about,
            }
        )
    messages += map(_message, (*(steps[-1].results[: episode.tail_results] if steps else ()), *episode.tail))
    shown = survey.served[episode.id]
    row["facets"]["tool"] = sorted({tool for step in steps for tool in tools_of(step)})
    return row | {
        "prompt": "\n\n".join(map(render, prompt.messages if prompt else ())),
        "messages": messages,
        "outcomes": [{"at": given.at, **(_verdict(given.verdict) or {})} for given in episode.outcomes],
        "by_last_step": run.ending != episode.outcome,
        "given": [advice_row(survey, survey.advice[name]) for name in shown if name in survey.advice],
        "removed": sum(name not in survey.advice for name in shown),
        "own": survey.service.scope.owns(episode.scope),
    }


def advice_row(survey: Survey, item: Credited) -> Entry:
    if isinstance(item, StoredStep):
        kind, text, tools = "quoted step", survey.quotes.get(item.id) or action_of(item), tools_of(item)
    elif isinstance(item, StoredRule):
        kind = "quoted step" if item.quoted else "rule"
        text, tools = item.text, item.tools
    else:
        assert isinstance(item, StoredNote)
        kind, text, tools = "note", item.text, ()
    return {
        "key": item.id,
        "at": item.created,
        **_whose(survey, item.scope),
        "text": text,
        "served": len(ended := survey.endings.get(item.id, ())),
        "won": ended.count(True),
        "lost": ended.count(False),
        "trials": survey.counts.trials[item.id],
        "runs_for": survey.counts.runs_for[item.id],
        "runs_against": survey.counts.runs_against[item.id],
        "usefulness": survey.counts.usefulness(item),
        "facets": {"kind": [kind], "status": _status(survey, item), "tool": tools},
    }


def whole_advice(tx: Transaction, survey: Survey, item: Credited) -> Entry:
    """The row, with the steps that it cites and the episodes that took them. Its own evidence comes first."""
    cited = item.source_ids if isinstance(item, StoredRule) else [item.id] * isinstance(item, StoredStep)
    steps = [step for step in tx.get(StoredStep, cited).values() if survey.service.scope.sees(step.scope)]
    row, evidence, tags = advice_row(survey, item), [], set[str]()
    for step in steps:
        runs = [survey.runs[key] for key in survey.taken_in.get(step.id, ())]
        runs.sort(key=lambda run: not _is_evidence(run, item))
        tags.update(tag for run in runs for tag in tags_of(run))
        told = public_step(step)
        own = results_in(tx, runs[0].episode, step) if runs and _is_evidence(runs[0], item) else None
        evidence.append(
            {
                "step": step.id,
                "saw": told.observation,
                "did": told.action,
                "result": told.result if own is None else "\n".join(result.content for result in own),
                "verdict": _verdict(told.verdict),
                "episodes": [brief(episode_row(tx, survey, run)) for run in runs[:_RUNS_A_STEP]],
                "taken": len(runs),
            }
        )
    row["facets"]["tag"] = sorted(tags)
    return row | {"evidence": evidence, "own": survey.service.scope.owns(item.scope)}


def brief(entry: Entry) -> Entry:
    """An entry without what only its own page or a search needs."""
    row = {k: v for k, v in entry.items() if k not in ("prompt", "messages", "outcomes", "given", "evidence")}
    row["facets"] = {
        name: values for name, values in entry["facets"].items() if name not in ("served", "step")
    }
    return row


def _lessons_in(survey: Survey, run: Run) -> list[str]:
    """The rules about its steps, without those that another episode taught about a shared step."""
    cited = (name for step in run.episode.steps for name in survey.rules_about.get(step, ()))
    rules = (rule for name in cited if isinstance(rule := survey.advice[name], StoredRule))
    return [rule.id for rule in rules if rule.quoted or _is_evidence(run, rule)]


def _is_evidence(run: Run, item: Credited) -> bool:
    return isinstance(item, StoredRule) and not set(item.ids).isdisjoint(run.episode.supports)


def _whose(survey: Survey, scope: Scope) -> Entry:
    """Who shared a run is shown only on the page of the whole store."""
    author = scope.author if survey.service.scope.is_root else None
    return {"user": scope.user, "project": scope.project, "author": author}


def _status(survey: Survey, item: Credited) -> list[str]:
    if isinstance(item, StoredNote):
        return ["replaced" if item.replaced_by else "pinned" if item.pinned else "current"]
    status = item.status if isinstance(item, StoredRule) else "learned"
    return [status, *["flagged"] * (isinstance(item, StoredRule) and item.flagged)]


def tags_of(run: Run) -> list[str]:
    return [f"{name}={value}" for name, value in run.episode.labels.items()]


def _message(message: StateMessage) -> Entry:
    if isinstance(message, ToolMessage):
        return {"role": "tool", "name": message.name, "text": message.content, "error": has_fault([message])}
    calls = [f"{call.name}({call.arguments})" for call in calls_of(message)]
    return {"role": message.role, "name": speaker_of(message), "text": message.content, "calls": calls}


def _verdict(verdict: Verdict | None) -> Entry | None:
    if verdict is None:
        return None
    return {
        "success": succeeded(verdict),
        "score": verdict.score,
        "out_of": verdict.out_of,
        "comment": verdict.comment,
    }
