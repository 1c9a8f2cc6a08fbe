"""Removes records, together with whatever depends on them and every copy of their text."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from taskmem._core.errors import NotFoundError
from taskmem._core.model.messages import StateMessage, context_before, message_with, said
from taskmem._core.model.protocols import Where
from taskmem._core.model.records import Erased
from taskmem._core.model.scope import ANONYMOUS, Scope, joined_labels, label_of
from taskmem._core.model.tools import has_fault
from taskmem._core.personal.values import masked
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.lookup import find_episode, find_item, may_change, runs_behind
from taskmem._core.storage.masking import values_in_run, values_of, verdict_with, with_texts, with_values
from taskmem._core.storage.note_index import index_note
from taskmem._core.storage.public import results_in
from taskmem._core.storage.rows import USES
from taskmem._core.storage.schema import (
    EPISODES_A_STEP,
    EVERYTHING,
    KINDS,
    S,
    Stored,
    StoredEpisode,
    StoredItem,
    StoredNote,
    StoredPrompt,
    StoredResponse,
    StoredRule,
    StoredState,
    StoredStep,
    about,
    episode_row,
    owner_tag,
    verdicts_key,
)
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._core.storage.versions import forget_in_versions
from taskmem._core.text.words import keywords

_NO_TEXT = "(a rejected quote of a removed run)"


def forget(tx: Transaction, scope: Scope, name: str) -> None:
    """Remove the step, note, rule or run with this id, even if it is damaged."""
    if (target := find_item(tx, scope, name) or find_episode(tx, scope, name)) is None:
        _forget_unreadable(tx, scope, name)
    elif not (may_change(scope, target) if isinstance(target, StoredItem) else scope.owns(target.scope)):
        raise NotFoundError(f"{name!r} belongs to a wider scope than this view. Forget it from there.")
    elif isinstance(target, StoredStep):
        _forget_step(tx, target)
    elif isinstance(target, StoredEpisode):
        _forget_run(tx, target)
    elif isinstance(target, StoredNote):
        remove_note(tx, target)
    else:
        tx.delete(StoredRule, [target.id])  # Its runs stay marked as read, or it would be learned again.


def clear(tx: Transaction, scope: Scope) -> None:
    """Remove all records of the user or project `scope`, or every record if `scope` names neither.

    For a user within a project, also remove the runs that the user shared with the project.
    """
    if scope.is_root:
        for kind in KINDS.values():
            tx.delete(kind, tx.view.candidates(kind, {}))
        tx.remove([EVERYTHING])
        return
    if scope.user and scope.project:
        _remove_all(tx, {"scope": [scope.shared.key], "owner": [owner_tag(scope.user)]}, keep_reviewed=True)
        tx.remove([scope.shared.namespace] if scope.shared.author else [])
    _remove_all(tx, scope.owned, keep_reviewed=False)
    tx.remove([scope.key])


def erase(tx: Transaction, user: str) -> Erased:
    """Remove all that came from a user, and return how many records of each kind were removed."""
    erased = _remove_all(tx, {"owner": [owner_tag(user)]}, keep_reviewed=True)
    tx.remove([owner_tag(user)])
    nobody = [owner_tag(name) for name in (None, ANONYMOUS) if name != user]
    return replace(erased, unattributed=len(tx.ids(StoredStep, {"owner": nobody})))


def interrupted(episode_row: str) -> str:
    """Return the key under which the store notes that a step of this run was forgotten.

    A request in progress checks the key, so that it does not store the forgotten step again.
    """
    return f"{episode_row}.step"


def remove_note(tx: Transaction, note: StoredNote) -> None:
    index_note(tx, note, present=False)
    tx.delete(StoredNote, [note.id])


def replace_steps(tx: Transaction, survivors: Mapping[str, str | None]) -> None:
    """Delete the steps whose ids are the keys of `survivors`, and update the runs that list them.

    Each value is the id of a duplicate step to list instead, or None. A run left without steps is deleted.
    """
    emptied = []
    for episode in _using(tx, StoredEpisode, survivors):
        if not (kept := tuple(filter(None, (survivors.get(name, name) for name in episode.steps)))):
            emptied.append(episode)
        elif survivors.get(episode.steps[-1], "") is None:  # What followed the last step goes with it.
            tx.put(replace(episode, steps=kept, tail=(), tail_results=0))
        else:
            tx.put(replace(episode, steps=kept))
    merged = {name: survivor for name, survivor in survivors.items() if survivor}
    for episode in _using(tx, StoredEpisode, [*map(about, merged)]):  # The survivor gets their trials.
        served, sources, cited = (
            tuple(dict.fromkeys(merged.get(name, name) for name in names))
            for names in (episode.served, episode.sources, episode.cited)
        )
        tx.put(replace(episode, served=served, sources=sources, cited=cited))
    _withdraw_evidence(tx, emptied, reword=False)
    _delete_steps(tx, survivors)
    _delete_episodes(tx, emptied)


def _forget_unreadable(tx: Transaction, scope: Scope, name: str) -> None:
    """Remove the damaged record with id `name`, or drop a missing step's id from the runs that list it."""
    held, runs = None if "/" in name else tx.view.held([name])[name], _using(tx, StoredEpisode, [name])
    is_own = held and (scope.is_root or any(row.tags.get("scope") == scope.key for row in held.rows))
    if held and held.is_damaged and is_own:
        tx.delete(KINDS.get(held.rows[0].kind, Stored), [name])
        _delete_attached(tx, [name])
    elif not held or held.record or not any(name in run.steps and scope.owns(run.scope) for run in runs):
        raise NotFoundError(f"There is no record or episode {name!r} in this view. See: taskmem list")
    replace_steps(tx, {name: None})


def _forget_run(tx: Transaction, episode: StoredEpisode) -> None:
    """Remove a run. Steps that other runs share stay, without this run's verdicts and results."""
    began = tx.now()
    _remove_extracts(tx, episode)
    tx.remove([episode.id, verdicts_key(episode.id)])
    _withdraw_evidence(tx, [episode], reword=True)
    steps = tx.get(StoredStep, episode.steps)
    _delete_damaged(tx, StoredStep, episode.steps)
    _delete_episodes(tx, [episode])
    # Most steps belong to one run alone, and one query confirms that for all of them.
    unshared, scrubbed = {step.id for step in steps.values() if len(step.episodes) < 2}, []
    unshared -= {name for other in _using(tx, StoredEpisode, unshared) for name in other.steps}
    for step in (step for step in steps.values() if step.id not in unshared):
        if sharing := tx.some(StoredEpisode, {USES: [step.id]}, EPISODES_A_STEP):
            tx.put(left := _without_run(_as_seen_by(tx, step, sharing), episode, sharing))
            scrubbed += [left] if _own_texts(left) != _own_texts(step) else []
        else:
            unshared.add(step.id)
    _put_scrubbed(tx, scrubbed, staying=steps.keys() - unshared, going=unshared)
    _delete_steps(tx, unshared)
    tx.unshared.update(unshared)
    _blank_rejected_quotes(tx, episode.steps, began)


def _without_run(step: StoredStep, episode: StoredEpisode, sharing: Sequence[StoredEpisode]) -> StoredStep:
    """Return a step that several runs share, without the run `episode` and the verdicts only that run gave.

    `sharing` are the other runs that took the step.
    """
    gone = {episode.episode_id} if episode.scope == step.scope else set()

    def others(names: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name in names if name not in gone)

    verdicts = (each for each in step.verdicts if others(each.episodes) or not each.episodes)
    return replace(
        step,
        episode_id=sharing[0].episode_id if step.episode_id in gone else step.episode_id,
        verdicts=tuple(replace(each, episodes=others(each.episodes)) for each in verdicts),
        outcomes={name: step.outcomes[name] for name in others(step.outcomes)},
        episodes=others(step.episodes) or tuple(each.episode_id for each in sharing),
        latest=(),
        failed=has_fault(step.results),
    )


def _as_seen_by(tx: Transaction, step: StoredStep, episodes: Sequence[StoredEpisode]) -> StoredStep:
    """Return a shared step, making sure that its tool results come from one of the runs `episodes`.

    Results from any other run are replaced, and then verdicts older than these runs are dropped.
    """
    seen = [results_in(tx, episode, step) for episode in episodes] if step.results else [()]
    # A run that ends here does not repeat the results that it shares with the step.
    counted = max(episode.tail_results if episode.steps[-1] == step.id else 0 for episode in episodes)
    results = step.results[:counted] or max(seen, key=len)
    if step.results in seen or said(results) == said(step.results):
        return step
    began = min(episode.created for episode in episodes)
    return replace(step, results=results, verdicts=tuple(v for v in step.verdicts if v.at >= began))


def _own_texts(step: StoredStep) -> set[str]:
    """Return a step's comments and results, which can differ between the runs that share it."""
    verdicts = (*(each.verdict for each in step.verdicts), *step.outcomes.values())
    return {*(each.comment for each in verdicts if each.comment), *said((*step.results, *step.latest))}


def _forget_step(tx: Transaction, step: StoredStep) -> None:
    """Remove a step and the copies of its text in its runs, and mark those runs to be learned from again."""
    began, episodes = tx.now(), _using(tx, StoredEpisode, [step.id])
    words = {word for message in step.lead if message.role == "user" for word in keywords(message.content)}
    _withdraw_evidence(tx, episodes, reword=True)
    for episode in episodes:
        _cut_out(tx, replace(episode, read=0, supports=(), broke=(), contradicts=(), covered=False), step)
        _remove_extracts(tx, episode, words)
    replace_steps(tx, {step.id: None})
    _blank_rejected_quotes(tx, {step.id, *(name for each in episodes for name in each.steps)}, began)
    tx.remove(interrupted(episode.id) for episode in episodes)


def _cut_out(tx: Transaction, episode: StoredEpisode, gone: StoredStep) -> None:
    """Rewrite a run's other steps as if the step `gone` had never been taken.

    Other steps hold copies of the removed step's task, request, action, results and personal values.
    """
    steps = list(tx.get(StoredStep, episode.steps).values())
    at, before = [step.id for step in steps].index(gone.id), {step.id: step for step in steps}
    with_request = [step.id for step in steps if any(message.role == "user" for message in step.lead)]
    del steps[at]
    if at < len(steps):
        lead = [m for m in gone.lead if m.role == "tool"] + [m for m in steps[at].lead if m.role != "tool"]
        steps[at] = replace(steps[at], lead=tuple(lead), parent=gone.parent)
    messages: list[StateMessage] = []
    task = ""
    for number, step in enumerate(steps):
        messages += step.lead
        task = task or next((message.content for message in step.lead if message.role == "user"), "")
        if number >= at:
            own_task = task if with_request[:1] == [gone.id] else step.context.task
            steps[number] = replace(step, context=context_before(messages, len(messages), own_task))
        messages.append(step.action)
    messages += [*(steps[-1].results if steps else ()), *(episode.tail if at < len(steps) else ())]
    own, left = with_values({}, [*gone.lead, gone.action, *gone.results], 0), with_values({}, messages, 0)
    lost = {v: kind for v, kind in values_of(tx, episode).items() if v in own and v not in left}
    mask = partial(masked, values=lost)
    personal = episode.personal and {v: kind for v, kind in episode.personal.items() if v not in lost}
    outcomes = tuple(replace(each, verdict=verdict_with(each.verdict, mask)) for each in episode.outcomes)
    tail = tuple(message_with(message, mask) for message in episode.tail)
    tx.put(replace(episode, personal=personal, outcomes=outcomes, tail=tail))
    changed = [step for step in (with_texts(step, mask) for step in steps) if step != before[step.id]]
    _put_scrubbed(tx, changed, staying=before, going=[gone.id])


def _remove_all(tx: Transaction, where: Where, *, keep_reviewed: bool) -> Erased:
    """Remove the matching records, and the learned rules that only their runs support."""
    ids = {kind: tx.ids(kind, where) for kind in KINDS.values()}
    for kind in KINDS.values():  # `tx.ids` skips a damaged record.
        _delete_damaged(tx, kind, set(tx.view.candidates(kind, where)) - set(ids[kind]))
    rules, runs = set(tx.ids(StoredRule, {})), list(tx.all(StoredEpisode, where))
    _withdraw_evidence(tx, runs, reword=True)
    kept = _keep_reviewed(tx, runs, ids[StoredStep], set(ids[StoredRule])) if keep_reviewed else []
    tx.delete(StoredRule, set(ids[StoredRule]) - set(kept))
    _delete_steps(tx, ids[StoredStep])
    for kind in ids.keys() - {StoredRule, StoredStep}:
        tx.delete(kind, ids[kind])
    return Erased(
        episodes=len(ids[StoredEpisode]),
        steps=len(ids[StoredStep]),
        notes=len(ids[StoredNote]),
        rules=len(rules.difference(tx.ids(StoredRule, {}))),
        caches=len(ids[StoredState]),
        kept_rules=tuple(kept),
    )


def _keep_reviewed(
    tx: Transaction, runs: Sequence[StoredEpisode], steps: Collection[str], own: Collection[str]
) -> list[str]:
    """Keep the rules from an erased user's runs that a person approved or rejected, and return their ids.

    The user's name and personal values are masked in those rules. An approved rule that quotes the user's own
    words is deleted instead. `own` are the ids of the rules that the user owns.
    """
    # A rule lists the steps of its latest runs only, but every run lists the rules that it supports.
    citing = (rule.id for rule in _using(tx, StoredRule, steps))
    drawn = tx.get(StoredRule, [*citing, *(name for run in runs for name in run.supports), *own]).values()
    reviewed = [r for r in drawn if r.status != "learned" and not (r.id in own and r.scope.user)]
    values = {value: kind for run in runs if reviewed for value, kind in values_of(tx, run).items()}
    mask, owners, kept = partial(masked, values=values), {run.scope.owner for run in runs}, []
    for rule in reviewed:
        if (is_quote := rule.quoted and not rule.reworded) and rule.status == "approved":
            tx.delete(StoredRule, [rule.id])
            continue
        text = _NO_TEXT if is_quote else mask(rule.text)
        earlier = () if rule.quoted else tuple(map(mask, rule.earlier))
        if (text, earlier) != (rule.text, rule.earlier):
            rule = replace(rule, text=text, earlier=earlier, scrubbed=tx.now())
        labels = {name: mask(value) for name, value in rule.labels.items() if mask(value) not in owners}
        tx.put(replace(rule, scope=rule.scope.readers if rule.id in own else rule.scope, labels=labels))
        kept.append(rule.id)
    return kept


def _withdraw_evidence(tx: Transaction, episodes: Collection[StoredEpisode], *, reword: bool) -> None:
    """Stop counting these runs as evidence for rules, and delete the learned rules left with no evidence.

    With `reword`, mask these runs' personal values in the rules that stay, and flag them for rewriting.
    """
    forget_in_versions(tx, episodes)
    if not (taught := {name for each in episodes for name in (*each.supports, *each.contradicts)}):
        return
    gone = {episode.id for episode in episodes}
    rules = tx.all(StoredRule, {"scope": sorted({key for each in episodes for key in each.scope.recalls})})
    for rule in [each for each in rules if each.status == "learned" and taught.intersection(each.ids)]:
        ids, text = set(rule.ids), rule.text
        left = [run for run in runs_behind(tx, rule) if run.id not in gone and ids.intersection(run.supports)]
        if not left:
            tx.delete(StoredRule, [rule.id])
            continue
        steps = tx.get(StoredStep, (name for run in left if not run.outcomes for name in run.steps)).values()
        is_judged = any(run.outcomes for run in left) or any(step.verdicts for step in steps)
        labels = joined_labels(*(label_of(run.labels) for run in left))
        for episode in (each for each in episodes if reword and ids.intersection(each.supports)):
            mask = partial(masked, values=values_in_run(tx, episode))
            rule = replace(rule, text=mask(rule.text), earlier=tuple(map(mask, rule.earlier)), stale=True)
        scrubbed = rule.scrubbed if rule.text == text else tx.now()
        # A plain `put` would keep the rule's first row, which is void once these runs are removed.
        tx.rewrite(replace(rule, judged=is_judged, run_labels=labels, scrubbed=scrubbed))


def _blank_rejected_quotes(tx: Transaction, steps: Collection[str], since: float) -> None:
    """Erase these steps' text from rejected advice, if the step is gone or was redacted after `since`.

    The record of the rejection stays, so the same advice is still withheld.
    """
    intact = {step.id for step in tx.get(StoredStep, steps).values() if step.scrubbed < since}
    for rule in _using(tx, StoredRule, set(steps) - intact):
        if rule.status == "rejected" and rule.quoted and not rule.reworded:
            tx.put(replace(rule, text=_NO_TEXT, earlier=()))


def _remove_extracts(tx: Transaction, episode: StoredEpisode, words: set[str] | None = None) -> None:
    """Remove a run's summaries, and the notes (remembered facts) that an LLM extracted from the run.

    With `words`, only notes that contain one of them are removed. If a retry has reused the run's id, the two
    runs' notes are told apart by when they were written.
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

    tx.delete(StoredState, tx.ids(StoredState, {"episode": [each.id for each in (episode, retry) if each]}))
    owners = [episode.scope.owner] if episode.scope.owner else [None, ANONYMOUS]
    for note in [*tx.all(StoredNote, {"owner": [*map(owner_tag, owners)]})]:
        is_extract = note.is_extracted and note.scope.project in (None, episode.scope.project)
        if is_extract and is_source(note) and (words is None or words & keywords(note.text)):
            remove_note(tx, note)


def _put_scrubbed(
    tx: Transaction, steps: Sequence[StoredStep], staying: Collection[str], going: Collection[str]
) -> None:
    """Store steps from which text was removed, and delete saved copies of advice that may repeat the text.

    `going` are the ids of a run's deleted steps. `staying` are the ids of the run's other steps, whose saved
    advice is checked because it can quote any step of the run.
    """
    for step in steps:
        tx.put(replace(step, scrubbed=tx.now()))
    stale = {*going, *(step.id for step in steps)}
    for page in batches(staying, PAGE):
        sent = tx.all(StoredState, {"about": page})
        tx.delete(StoredState, [each.id for each in sent if any(name in each.value for name in stale)])


def _delete_steps(tx: Transaction, ids: Collection[str]) -> None:
    gone = set(ids)
    for rule in _using(tx, StoredRule, gone):
        if rule.status == "learned":
            tx.put(replace(rule, source_ids=tuple(name for name in rule.source_ids if name not in gone)))
    tx.delete(StoredStep, ids)


def _delete_episodes(tx: Transaction, episodes: Collection[StoredEpisode]) -> None:
    """Delete runs and the system prompts that only they had, but not their steps."""
    tx.delete(StoredEpisode, rows := [episode.id for episode in episodes])
    _delete_attached(tx, rows)
    prompts = {episode.prompt for episode in episodes if episode.prompt}
    tx.delete(StoredPrompt, [name for name in prompts if not tx.some(StoredEpisode, {USES: [name]}, 1)])


def _delete_attached(tx: Transaction, rows: Sequence[str]) -> None:
    """Delete what is stored beside the runs in `rows`: providers' response ids, and integrations' state."""
    for page, kind in product(batches(rows, PAGE), (StoredResponse, StoredState)):
        tx.delete(kind, tx.ids(kind, {"episode": page}))


def _delete_damaged(tx: Transaction, kind: type[Stored], ids: Collection[str]) -> None:
    """Delete those of these records that cannot be read, since they may still hold text."""
    tx.delete(kind, [name for name, held in tx.view.held(ids).items() if held.is_damaged])


def _using(tx: Transaction, kind: type[S], ids: Collection[str]) -> list[S]:
    """Return the records of this kind that refer to any of `ids`. With many ids, a full scan is quicker."""
    wanted = set(ids)
    found = tx.all(kind, {USES: list(ids)} if len(ids) <= 4 * PAGE else {})
    return [record for record in found if not wanted.isdisjoint(record.index_tags()[USES])]
