"""Stores what a session taught, and builds the block that the next one starts with."""

import json
from collections.abc import Collection
from contextlib import suppress
from itertools import chain, islice, takewhile, zip_longest
from math import ceil

from taskmem._core.advice.pack import Packed, pack
from taskmem._core.errors import NotFoundError
from taskmem._core.model.messages import (
    AssistantMessage,
    StateMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    calls_of,
)
from taskmem._core.model.records import Note, Provenance, Rule
from taskmem._core.model.verdict import Verdict
from taskmem._core.search.rejected import Rejections
from taskmem._core.storage.public import public_note, public_rule
from taskmem._core.storage.schema import StoredEpisode, StoredNote, StoredRule, StoredStep
from taskmem._core.storage.standing import is_retired, verdict_of
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.keywords import keywords
from taskmem._core.text.strings import digest
from taskmem._memory import TaskMem, service_of
from taskmem._service.review import quote_id
from taskmem.integrations._hooks import topics
from taskmem.integrations._hooks.capture import Lessons
from taskmem.integrations._hooks.repairs import Repair
from taskmem.integrations._hooks.session import Progress, Session
from taskmem.integrations._hooks.thread import has_next_step

_REPAIR = "repair-"
_REPAIRS_SERVED = 12
_MOST_ORDERS = 60
_MOST_FINDINGS = 10
_MOST_CHARS = 9900
"""Claude Code passes on at most 10,000 characters of a hook's output."""
_NO_REQUEST = "Work on this project."


async def keep(view: TaskMem, session: Session, progress: Progress, lessons: Lessons) -> None:
    """Each write can be repeated without harm, so a capture that was cut short is simply done again."""

    def origin(branch: str | None) -> Provenance:
        return Provenance(source=session.id, tool="claude-code", branch=branch, rules_version=topics.VERSION)

    for note, branch in lessons.notes:
        await view.remember(note.text, kind=note.kind, importance=note.importance, provenance=origin(branch))
    for request, repair in lessons.repairs:
        await _keep_repair(view, request, repair)
    if lessons.working:
        for name in await service_of(view).read(lambda tx: _needless_repairs(tx, view, lessons.working)):
            with suppress(NotFoundError):  # Another session's capture was first.
                await view.forget(name)
    for request, reply in lessons.citations:
        turn = [UserMessage(request or _NO_REQUEST), AssistantMessage(reply)]
        await view.add_messages(turn, episode_id=f"cited-{digest(session.id)}", served=progress.served)
    if (text := progress.thread.text) != progress.saved_thread:
        thread = await view.remember(text, kind="open_thread", provenance=origin(progress.branch))
        progress.saved_thread, progress.thread_id = text, thread.id


async def opening_block(view: TaskMem, progress: Progress, budget: int) -> Packed:
    """The standing notes and the latest repairs. No request is known yet, so there is nothing to match."""
    service = service_of(view)
    stored = await service.read(lambda tx: list(tx.all(StoredNote, {"scope": service.scope.recalls})))
    live = [
        public_note(one) for one in stored if not (one.replaced_by or is_retired(one, view.policy.manage))
    ]
    if view.policy.retrieve.serve == "approved":  # Nobody has approved what was taken from a conversation.
        live = [note for note in live if not note.provenance.rules_version]
    live.sort(key=lambda note: -note.updated)
    pinned = sorted((note for note in live if note.pinned), key=lambda note: (-note.importance, note.created))
    loose = [note for note in live if not note.pinned]
    standing = [*pinned, *_threads([note for note in loose if note.kind == "open_thread"], progress)]
    findings = [note for note in loose if note.kind in ("insight", "context")][:_MOST_FINDINGS]
    orders = [note for note in loose if note.kind in ("preference", "convention", "fact")][:_MOST_ORDERS]
    rules = await service.read(lambda tx: _latest_repairs(tx, view))

    def count(text: str) -> int:
        return max(
            service.parts.count_tokens(text), ceil(len(text.encode("utf-16-le")) / 2 * budget / _MOST_CHARS)
        )

    # Any order may withdraw an older one, in words that we cannot tell. So none is served past a gap.
    while True:
        mixed = zip_longest(orders[::2], orders[1::2], findings)
        notes = [*standing, *filter(None, chain.from_iterable(mixed))]
        block = pack(rules, notes, budget=budget, count=count, zh=False, whole={note.id for note in orders})
        unbroken = list(takewhile(block.notes.__contains__, orders))
        if not any(note in block.notes for note in orders[len(unbroken) :]):
            return block
        orders = unbroken


def _threads(threads: list[Note], progress: Progress) -> list[Note]:
    """The newest thread, and the newest with a next step unless a later session took that step up.

    After compaction, a session wants its own thread, not that of one running beside it.
    """
    if own := [note for note in threads if note.id == progress.thread_id]:
        return own
    for at, note in enumerate(threads):
        if has_next_step(note.text):
            step = keywords(note.text.rpartition("Next step:")[2])
            goals = (keywords(later.text.rpartition("Next step:")[0]) for later in threads[:at])
            if at and not any(2 * len(step & goal) > len(step) for goal in goals):
                return [note, threads[0]]
            break
    return threads[:1]


async def _keep_repair(view: TaskMem, request: str, repair: Repair) -> None:
    name = _REPAIR + digest(repair.failed, *repair.worked)
    try:
        if len((await view.episode(name)).steps) > 1:
            return
    except NotFoundError:
        pass
    *setup, last = (f"`{command}`" for command in repair.worked)
    if repair.worked[-1] == repair.failed:
        advice = f"Run {' and '.join(setup)} before {last}, which otherwise fails with: {repair.error}"
    else:
        instead = ", then ".join([*setup, last])
        advice = f"Run {instead} instead of `{repair.failed}`, which fails with: {repair.error}"
    history: list[StateMessage] = [UserMessage(request or _NO_REQUEST), _calling(repair.failed)]
    history.append(ToolMessage(repair.error, is_error=True))
    await view.add_messages(history, verdict=Verdict(False, 0.0, advice), episode_id=name, served=())
    history += [_calling(*repair.worked), *(ToolMessage("Succeeded.") for _ in repair.worked)]
    await view.add_messages(history, verdict=Verdict(True, 1.0), episode_id=name, served=())


def _calling(*commands: str) -> AssistantMessage:
    return AssistantMessage("", [ToolCall("Bash", json.dumps({"command": command})) for command in commands])


def _repairs(tx: Transaction, view: TaskMem) -> list[StoredEpisode]:
    """The latest, newest first."""
    owned = tx.all(StoredEpisode, service_of(view).scope.owned)
    return [one for one in owned if one.episode_id.startswith(_REPAIR)][: -10 * _REPAIRS_SERVED : -1]


def _needless_repairs(tx: Transaction, view: TaskMem, working: Collection[str]) -> list[str]:
    """Those that replace a command which now works. One that prepares it, or is approved, still holds."""
    works = {call.arguments for call in _calling(*working).tool_calls}
    needless = []
    for episode in _repairs(tx, view):
        actions = [step.action for step in tx.get(StoredStep, episode.steps).values()]
        commands = [call.arguments for action in actions for call in calls_of(action)[-1:]]
        is_replacement = len(set(commands)) == 2  # The one that failed, and another that did its job.
        if is_replacement and commands[0] in works:
            rule = tx.one(StoredRule, quote_id(episode.steps[0]))
            if rule is None or rule.status != "approved":
                needless.append(episode.episode_id)
    return needless


def _latest_repairs(tx: Transaction, view: TaskMem) -> list[Rule]:
    """For each command that failed, the newest advice, as a review has left it."""
    scope, policy = service_of(view).scope, view.policy
    reviews = Rejections()
    reviews.load(tx, scope)
    approved = {rule.id: rule for rule in reviews.approved}
    failures = [step for episode in _repairs(tx, view) for step in episode.steps[:1]]
    rules: dict[StateMessage, Rule] = {}
    for step in tx.get(StoredStep, failures).values():
        verdict = verdict_of(step)
        withheld = policy.retrieve.serve == "approved" or is_retired(step, policy.manage)
        if rule := approved.get(quote_id(step.id)):
            rules.setdefault(step.action, public_rule(rule))
        elif verdict and verdict.comment and not (withheld or reviews.stop_step(step)):
            rules.setdefault(step.action, Rule(id=step.id, text=verdict.comment, source_ids=(step.id,)))
    return list(islice(rules.values(), _REPAIRS_SERVED))
