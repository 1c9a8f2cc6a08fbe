"""Turns stored runs and advice into the JSON that the report page shows and searches."""

from collections.abc import Sequence

from taskmem._core.model.messages import StateMessage, ToolMessage, calls_of, render, speaker_of
from taskmem._core.model.records import as_json
from taskmem._core.model.scope import Scope
from taskmem._core.model.tools import has_fault
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.storage.lookup import records_of
from taskmem._core.storage.public import public_episode
from taskmem._core.storage.runs import action_of
from taskmem._core.storage.schema import StoredItem, StoredNote, StoredRule, StoredStep
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import clip
from taskmem._lab.report.answers import rule_facts
from taskmem._lab.summary import Json, Run, runs_in
from taskmem._service.service import Service
from taskmem._service.waiting import awaiting_review

_RUNS_A_RULE = 5
_RELATIONS = ("supports", "broke", "contradicts")


def whole_runs(view: Scope, rows: Sequence[str], tx: Transaction) -> list[Json]:
    """Return the runs with these store ids as JSON, with their messages, verdicts and advice.

    Runs that the user and project in `view` may not see are left out. In the JSON, `key` is the unique store
    id, and `id` is the run's name, which two users' runs may share.
    """
    runs = [run for run in runs_in(rows, tx) if view.sees(run.episode.scope)]
    tx.get(StoredStep, [step for run in runs for step in run.episode.steps])  # One read for all.
    served = records_of(tx, {name for run in runs for name in run.episode.served})
    texts = {name: _text_of(item) for name, item in served.items() if view.sees(item.scope)}
    return [_whole_run(tx, view, run, texts) for run in runs]


def _whole_run(tx: Transaction, view: Scope, run: Run, texts: dict[str, str]) -> Json:
    stored, episode = run.episode, public_episode(tx, run.episode)
    messages = [*map(_message, episode.messages)]
    for message, step in zip((m for m in messages if m["role"] == "assistant"), episode.steps, strict=False):
        message |= {"step": step.id, "verdict": _verdict(step.verdict)}
    start = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    return {
        "key": stored.id,
        "id": episode.id,
        "at": episode.created,
        # Who shared a run is shown only on the page of the whole store.
        "user": stored.scope.owner if view.is_root else episode.user,
        "project": episode.project,
        "own": view.owns(stored.scope),
        # The first step may only answer a greeting.
        "task": clip(episode.steps[:2][-1].task if episode.steps else episode.id, 300),
        "outcome": {True: "success", False: "failure", None: "unjudged"}[run.success],
        "failed": run.went_well is False,
        "outcomes": [_verdict(given.verdict) for given in stored.outcomes],
        "arm": {True: "held out", False: "with memory", None: ""}[stored.held_out],
        "tags": [f"{name}={value}" for name, value in episode.tags.items()],
        "served": stored.served,
        "advice": {name: texts[name] for name in stored.served if name in texts},
        **{name: () if stored.is_taken_back else getattr(stored, name) for name in _RELATIONS},
        "prompt": "\n\n".join(map(render, episode.messages[:start])),
        "messages": messages[start:],
    }


async def advice_of(service: Service, rules: Sequence[Json], found: Sequence[Run]) -> list[Json]:
    """Return the report's JSON entry for each rule, each correction that waits for a review, and each note.

    An entry's `key` stays the same when a review turns a correction into a rule. Its `runs` are the latest
    runs that are evidence for or against it.
    """
    view, waiting = service.scope, {each.rule.id: each.rule for each in await awaiting_review(service)}
    stored = await service.read(lambda tx: tx.get(StoredRule, [rule["id"] for rule in rules]))
    notes = await service.read(lambda tx: [*tx.all(StoredNote, view.listed)])
    behind: dict[str, list[str]] = {}
    for episode in (run.episode for run in found if not run.episode.is_taken_back):
        for name in (*episode.contradicts, *episode.supports, *episode.steps):
            behind.setdefault(name, []).append(episode.id)

    def entry(rule: Json) -> Json:
        record = stored.get(rule["id"])
        is_quote = record is None or record.quoted
        ids = record.ids if record and not is_quote else (*rule["source_ids"][:1], rule["id"])
        return {
            **{name: rule[name] for name in ("id", "text", "status", "project")},
            "key": ids[0],
            "ids": ids,
            "kind": "correction" if is_quote else "rule",
            "facts": [rule["status"]] if is_quote else rule_facts(rule),
            "original": record.earlier[0] if record and record.reworded and record.earlier else None,
            "waiting": rule["id"] in waiting,
            "own": record is None or view.owns(record.scope),
            "steps": rule["source_ids"],
            "runs": [row for name in ids for row in behind.get(name, ())][:_RUNS_A_RULE],
        }

    quotes = [as_json(rule) for name, rule in waiting.items() if name not in stored]
    entries = [entry(rule) for rule in rules if rule["id"] in stored]
    return [*entries, *map(entry, quotes), *map(_note_entry, notes)]


def _note_entry(note: StoredNote) -> Json:
    facts = [note.kind, "pinned" * note.pinned, "replaced" * bool(note.replaced_by)]
    return {"key": note.id, "ids": [note.id], "kind": "note", "text": note.text, "facts": facts, "runs": []}


def _text_of(item: StoredItem) -> str:
    if isinstance(item, StoredRule | StoredNote):
        return item.text
    assert isinstance(item, StoredStep)
    return f"A quote of this step: {clip(action_of(item), 300)}"


def _message(message: StateMessage) -> Json:
    if isinstance(message, ToolMessage):
        return {"role": "tool", "name": message.name, "text": message.content, "error": has_fault([message])}
    calls = [f"{call.name}({call.arguments})" for call in calls_of(message)]
    return {"role": message.role, "name": speaker_of(message), "text": message.content, "calls": calls}


def _verdict(verdict: Verdict | None) -> Json | None:
    return {**as_json(verdict), "success": succeeded(verdict)} if verdict else None
