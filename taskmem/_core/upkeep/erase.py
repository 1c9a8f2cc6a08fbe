"""What a person asks to have removed, with every copy of its text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from taskmem._core.errors import NotFoundError
from taskmem._core.model.messages import StateMessage, UserMessage, message_with
from taskmem._core.model.protocols import Where
from taskmem._core.model.records import Erased
from taskmem._core.model.scope import ANONYMOUS, Scope
from taskmem._core.model.situation import context_before
from taskmem._core.personal.values import masked
from taskmem._core.storage.lookup import find_episode, find_item, may_change
from taskmem._core.storage.masking import values_of, verdict_with, with_texts, with_values
from taskmem._core.storage.schema import (
    EVERYTHING,
    KINDS,
    Credited,
    Stored,
    StoredEpisode,
    StoredNote,
    StoredResponse,
    StoredRule,
    StoredState,
    StoredStep,
    episode_row,
    owner_tag,
    verdicts_key,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.keywords import keywords
from taskmem._core.upkeep.forget import (
    delete_damaged,
    delete_steps,
    put_scrubbed,
    remove_episodes,
    remove_note,
    replace_steps,
    using,
    withdraw_evidence,
)

_NO_TEXT = "(a rejected quote of a removed run)"


@dataclass
class Removed:
    """`changed` records need a new vector."""

    changed: list[StoredStep | StoredRule] = field(default_factory=list)
    erased: Erased = field(default_factory=Erased)


def forget(tx: Transaction, scope: Scope, name: str) -> Removed:
    target = find_item(tx, scope, name) or find_episode(tx, scope, name)
    if target is None and _forget_unreadable(tx, scope, name):
        return Removed()
    if target is None:
        raise NotFoundError(f"There is no record or episode {name!r} in this view. See: taskmem list")
    if not (may_change(scope, target) if isinstance(target, Credited) else scope.owns(target.scope)):
        raise NotFoundError(f"{name!r} belongs to a wider scope than this view. Forget it from there.")
    began = tx.now()
    if isinstance(target, StoredStep):
        return _forget_step(tx, target, began)
    if isinstance(target, StoredEpisode):
        notes, states = _made_from(tx, target)
        for note in notes:
            remove_note(tx, note)
        tx.delete(StoredState, states)
        tx.remove([target.id, verdicts_key(target.id)])
        rules = remove_episodes(tx, [target])
        return Removed([*rules, *_without_quotes(tx, target.steps, began)])
    if isinstance(target, StoredNote):
        remove_note(tx, target)
    else:
        tx.delete(StoredRule, [target.id])  # Its run stays marked as read, or it would come back.
    return Removed()


def interrupted(episode_row: str) -> str:
    """The key that tells a request under way that its run has lost a step, and must not be stored again."""
    return f"{episode_row}.step"


def _forget_unreadable(tx: Transaction, scope: Scope, name: str) -> bool:
    """Remove a damaged record, or take a step that is lost out of its episodes. False if it is neither."""
    if "/" in name or (held := tx.view.held([name])[name]).record:
        return False
    if held.is_damaged:
        if not (scope.is_root or any(row.tags.get("scope") == scope.key for row in held.rows)):
            return False
        tx.delete(KINDS.get(held.rows[0].kind, Stored), [name])
        for kind in (StoredResponse, StoredState):
            tx.delete(kind, tx.ids(kind, {"episode": [name]}))
    elif not any(name in run.steps and scope.owns(run.scope) for run in using(tx, StoredEpisode, [name])):
        return False
    replace_steps(tx, {name: None})
    return True


def clear(tx: Transaction, scope: Scope) -> Removed:
    """A user's view of a project also loses the runs that it shared."""
    if scope.is_root:
        for kind in KINDS.values():
            tx.delete(kind, tx.view.candidates(kind, {}))
        tx.remove([EVERYTHING])
        return Removed()
    shared = (
        {"scope": [scope.shared.key], "owner": [owner_tag(scope.user)]}
        if scope.user and scope.project
        else None
    )
    changed = _remove_all(tx, shared).changed if shared else []
    tx.remove([scope.key, *([scope.shared.namespace] if shared and scope.shared.author else [])])
    return Removed(changed + _remove_all(tx, scope.owned, keep_reviewed=False).changed)


def erase(tx: Transaction, user: str) -> Removed:
    removed = _remove_all(tx, {"owner": [owner_tag(user)]})
    nobody = [owner_tag(name) for name in (None, ANONYMOUS) if name != user]
    erased = replace(removed.erased, unattributed=len(tx.ids(StoredStep, {"owner": nobody})))
    tx.remove([owner_tag(user)])
    return Removed(removed.changed, erased)


def _remove_all(tx: Transaction, where: Where, *, keep_reviewed: bool = True) -> Removed:
    """Remove the matching records, and what others have made of them."""
    ids = {kind: tx.ids(kind, where) for kind in KINDS.values()}
    for kind in KINDS.values():  # A damaged record is listed by no filter that reads it.
        delete_damaged(tx, kind, set(tx.view.candidates(kind, where)) - set(ids[kind]))
    own = tx.get(StoredRule, ids[StoredRule])
    before = set(tx.ids(StoredRule, {}))
    runs = list(tx.all(StoredEpisode, where))
    scrubbed = withdraw_evidence(tx, runs, reword=True)
    # A rule lists the steps of its latest runs only, but every run lists the rules that it supports.
    taught = {name for run in runs for name in run.supports}
    drawn = (
        {rule.id: rule for rule in using(tx, StoredRule, ids[StoredStep])} | tx.get(StoredRule, taught) | own
    )
    reviewed = [
        rule
        for rule in drawn.values()
        if rule.status != "learned" and (rule.id not in own or (keep_reviewed and not rule.scope.user))
    ]
    kept = _without_person(tx, reviewed, own, where) if keep_reviewed else reviewed
    tx.delete(StoredRule, {*own, *(rule.id for rule in reviewed)} - {rule.id for rule in kept})
    delete_steps(tx, ids[StoredStep])
    for kind in KINDS.values():
        if kind not in (StoredRule, StoredStep):
            tx.delete(kind, ids[kind])
    counts = Erased(
        episodes=len(ids[StoredEpisode]),
        steps=len(ids[StoredStep]),
        notes=len(ids[StoredNote]),
        rules=len(before.difference(tx.ids(StoredRule, {}))),
        caches=len(ids[StoredState]),
        kept_rules=tuple(rule.id for rule in kept),
    )
    return Removed([*scrubbed, *(rule for rule in kept if rule.text != drawn[rule.id].text)], counts)


def _without_person(
    tx: Transaction, reviewed: Sequence[StoredRule], own: dict[str, StoredRule], where: Where
) -> list[StoredRule]:
    """A reviewed rule is the team's, and stays without its author or their values. A quote is the user's."""
    runs = list(tx.all(StoredEpisode, where)) if reviewed else []
    owners = {run.scope.owner for run in runs}
    mask = partial(masked, values={value: kind for run in runs for value, kind in values_of(tx, run).items()})
    kept = []
    for rule in reviewed:
        is_quote = rule.quoted and not rule.reworded
        if is_quote and rule.status == "approved":
            continue
        earlier = () if rule.quoted else tuple(map(mask, rule.earlier))
        bare = replace(rule, text=_NO_TEXT if is_quote else mask(rule.text), earlier=earlier)
        labels = {name: mask(value) for name, value in rule.labels.items()}
        labels = {name: value for name, value in labels.items() if value not in owners}
        bare = replace(bare, scope=rule.scope.readers if rule.id in own else rule.scope, labels=labels)
        if (bare.text, bare.earlier) != (rule.text, rule.earlier):
            bare = replace(bare, scrubbed=tx.now())
        tx.put(bare)
        kept.append(bare)
    return kept


def _forget_step(tx: Transaction, step: StoredStep, began: float) -> Removed:
    episodes = using(tx, StoredEpisode, [step.id])
    said = {word for message in step.lead if message.role == "user" for word in keywords(message.content)}
    rules = withdraw_evidence(tx, episodes, reword=True)
    changed: dict[str, StoredStep | StoredRule] = {rule.id: rule for rule in rules}
    for episode in episodes:
        # What is left of the run is read anew.
        episode = replace(episode, read=0, supports=(), broke=(), contradicts=(), covered=False)
        changed |= {each.id: each for each in _without_step(tx, episode, step)}
        notes, states = _made_from(tx, episode)
        tx.delete(StoredState, states)
        for note in notes:
            if not said.isdisjoint(keywords(note.text)):
                remove_note(tx, note)
    replace_steps(tx, {step.id: None})
    quotes = _without_quotes(tx, {step.id, *(name for each in episodes for name in each.steps)}, began)
    tx.remove(interrupted(episode.id) for episode in episodes)
    return Removed([*changed.values(), *quotes])


def _without_quotes(tx: Transaction, steps: Collection[str], since: float) -> list[StoredRule]:
    """Blank the rejected quotes of steps that have just gone or lost text. Their hash still rejects."""
    intact = {step.id for step in tx.get(StoredStep, steps).values() if step.scrubbed < since}
    blanked = [
        replace(rule, text=_NO_TEXT, earlier=())
        for rule in using(tx, StoredRule, set(steps) - intact)
        if rule.status == "rejected" and rule.quoted and not rule.reworded
    ]
    for rule in blanked:
        tx.put(rule)
    return blanked


def _without_step(tx: Transaction, episode: StoredEpisode, gone: StoredStep) -> list[StoredStep]:
    """Rewrite a run's other steps as if this one had never been taken, and return those that change.

    They copy its task, its request, its action and its results, and may repeat values that only it gave.
    """
    steps = list(tx.get(StoredStep, episode.steps).values())
    at, before = [step.id for step in steps].index(gone.id), {step.id: step for step in steps}
    del steps[at]
    if at < len(steps):
        lead = [m for m in gone.lead if m.role == "tool"] + [m for m in steps[at].lead if m.role != "tool"]
        steps[at] = replace(steps[at], lead=tuple(lead), parent=gone.parent)
    had_task = not any(isinstance(m, UserMessage) for step in steps[:at] for m in step.lead)
    had_task = had_task and any(isinstance(message, UserMessage) for message in gone.lead)
    messages: list[StateMessage] = []
    task = ""
    for number, step in enumerate(steps):
        messages += step.lead
        task = task or next((message.content for message in step.lead if message.role == "user"), "")
        if number >= at:
            context = context_before(messages, len(messages), task if had_task else step.context.task)
            steps[number] = replace(step, context=context)
        messages.append(step.action)
    ending = (*steps[-1].results, *episode.tail) if at < len(steps) else steps[-1].results if steps else ()
    left = with_values({}, [*messages, *ending], 0)
    known = values_of(tx, episode)
    own = with_values({}, [*gone.lead, gone.action, *gone.results], 0)
    lost = {value: kind for value, kind in known.items() if value in own and value not in left}
    mask = partial(masked, values=lost)
    tx.put(
        replace(
            episode,
            personal=episode.personal and {v: kind for v, kind in episode.personal.items() if v not in lost},
            tail=tuple(message_with(message, mask) for message in episode.tail),
            outcomes=tuple(replace(one, verdict=verdict_with(one.verdict, mask)) for one in episode.outcomes),
        )
    )
    changed = [step for step in (with_texts(step, mask) for step in steps) if step != before[step.id]]
    put_scrubbed(tx, changed, quoting=(list(before), [gone.id]))
    return [step for step in changed if step.situation != before[step.id].situation]


def _made_from(tx: Transaction, episode: StoredEpisode) -> tuple[list[StoredNote], list[str]]:
    """The notes that were taken from a conversation, and the ids of its summaries and other working state.

    The notes are its user's, also where it was shared. Those of an earlier attempt, `id~1`, still name the
    id that its retry has taken, and are known by their time.
    """

    def later(name: str) -> StoredEpisode | None:
        found = tx.one(StoredEpisode, episode_row(episode.scope, name))
        return found if found and found.created > episode.created else None

    name, _, number = episode.episode_id.rpartition("~")
    retry = later(name)
    following = later(f"{name}~{int(number) + 1}") if retry and number.isdecimal() else None

    def is_source(note: StoredNote) -> bool:
        if retry and note.provenance.source == retry.episode_id:
            return episode.created <= note.updated < (following or retry).created
        return note.provenance.source == episode.episode_id

    owners = [episode.scope.owner] if episode.scope.owner else [None, ANONYMOUS]
    notes = [
        note
        for note in tx.all(StoredNote, {"owner": [*map(owner_tag, owners)]})
        if note.is_extracted and is_source(note) and note.scope.project in (None, episode.scope.project)
    ]
    return notes, tx.ids(StoredState, {"episode": [each.id for each in (episode, retry) if each]})
