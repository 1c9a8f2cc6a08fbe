"""Removes records together with whatever depends on them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from taskmem._core.model.messages import said
from taskmem._core.model.results import has_fault
from taskmem._core.model.tags import joined_labels, label_of
from taskmem._core.personal.values import masked
from taskmem._core.runtime.batching import batches
from taskmem._core.storage.counts import runs_behind
from taskmem._core.storage.masking import values_in_run
from taskmem._core.storage.note_index import index_note
from taskmem._core.storage.public import results_in
from taskmem._core.storage.rows import USES
from taskmem._core.storage.schema import (
    EPISODES_A_STEP,
    S,
    Stored,
    StoredEpisode,
    StoredNote,
    StoredPrompt,
    StoredResponse,
    StoredRule,
    StoredState,
    StoredStep,
    about,
)
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._core.storage.versions import forget_in_versions


def remove_note(tx: Transaction, note: StoredNote) -> None:
    index_note(tx, note, present=False)
    tx.delete(StoredNote, [note.id])


def replace_steps(tx: Transaction, survivors: Mapping[str, str | None]) -> None:
    """Remove steps. Episodes list each one's survivor in its place, or nothing, and go if left empty."""
    emptied = []
    for episode in using(tx, StoredEpisode, survivors):
        kept = tuple(survivor for step_id in episode.steps if (survivor := survivors.get(step_id, step_id)))
        if not kept:
            emptied.append(episode)
        elif survivors.get(episode.steps[-1], "") is None:  # What followed the last step goes with it.
            tx.put(replace(episode, steps=kept, tail=(), tail_results=0))
        else:
            tx.put(replace(episode, steps=kept))
    merged = {name: survivor for name, survivor in survivors.items() if survivor}
    for episode in using(tx, StoredEpisode, [*map(about, merged)]):  # The survivor gets their trials.
        served, sources, cited = (
            tuple(dict.fromkeys(merged.get(name, name) for name in names))
            for names in (episode.served, episode.sources, episode.cited)
        )
        tx.put(replace(episode, served=served, sources=sources, cited=cited))
    withdraw_evidence(tx, emptied, reword=False)
    delete_steps(tx, survivors)
    _delete_episodes(tx, emptied)


def remove_episodes(tx: Transaction, episodes: Collection[StoredEpisode]) -> list[StoredRule]:
    """Remove episodes, the steps that no other episode shares, and their words on those that one does.

    Returns the rules that have lost text.
    """
    rules = withdraw_evidence(tx, episodes, reword=True)
    steps = tx.get(StoredStep, listed := [step_id for episode in episodes for step_id in episode.steps])
    delete_damaged(tx, StoredStep, listed)
    _delete_episodes(tx, episodes)
    unshared, scrubbed = [], []
    for step in steps.values():
        sharing = tx.some(StoredEpisode, {USES: [step.id]}, EPISODES_A_STEP)
        if not sharing:
            unshared.append(step.id)
            continue
        gone = {episode.episode_id for episode in episodes if episode.scope == step.scope}
        seen = _as_seen_by(tx, step, sharing)
        left = replace(
            seen,
            episode_id=sharing[0].episode_id if step.episode_id in gone else step.episode_id,
            verdicts=tuple(
                replace(one, episodes=tuple(name for name in one.episodes if name not in gone))
                for one in seen.verdicts
                if not (one.episodes and gone.issuperset(one.episodes))
            ),
            outcomes={name: outcome for name, outcome in step.outcomes.items() if name not in gone},
            episodes=tuple(name for name in step.episodes if name not in gone)
            or tuple(each.episode_id for each in sharing),
            latest=(),
            failed=has_fault(seen.results),
        )
        tx.put(left)
        scrubbed += [left] if _words_of(left) != _words_of(step) else []
    put_scrubbed(tx, scrubbed, quoting=(steps.keys() - set(unshared), unshared))
    delete_steps(tx, unshared)
    tx.unshared.update(unshared)
    return rules


def put_scrubbed(
    tx: Transaction, steps: Sequence[StoredStep], quoting: tuple[Collection[str], Collection[str]]
) -> None:
    """Store steps that have lost text, and drop the sent advice that may hold it.

    `quoting` has steps that stay, and those that go: a quote of the first may hold the second as its plan.
    """
    ids, (staying, going) = [step.id for step in steps], quoting
    for step in steps:
        tx.put(replace(step, scrubbed=tx.now()))
    stale = {*ids, *going}
    for page in batches({*ids, *staying}, PAGE):
        lines = tx.all(StoredState, {"about": page})
        tx.delete(StoredState, [line.id for line in lines if any(name in line.value for name in stale)])


def delete_steps(tx: Transaction, ids: Collection[str]) -> None:
    gone = set(ids)
    for rule in using(tx, StoredRule, gone):
        if rule.status == "learned":
            tx.put(replace(rule, source_ids=tuple(name for name in rule.source_ids if name not in gone)))
    tx.delete(StoredStep, ids)


def delete_damaged(tx: Transaction, kind: type[Stored], ids: Collection[str]) -> None:
    """Delete those of these records that cannot be read, since they may still hold text."""
    tx.delete(kind, [name for name, held in tx.view.held(ids).items() if held.is_damaged])


def withdraw_evidence(
    tx: Transaction, episodes: Collection[StoredEpisode], *, reword: bool
) -> list[StoredRule]:
    """Take runs away as evidence, before their text goes. Returns the rules that have lost text.

    A learned rule goes with the last run for it. With `reword`, one that stays loses the personal values of
    these runs at once, and the distiller's next call words it anew.
    """
    forget_in_versions(tx, episodes)
    taught = {name for episode in episodes for name in (*episode.supports, *episode.contradicts)}
    scopes = sorted({key for episode in episodes if taught for key in episode.scope.recalls})
    gone, scrubbed = {episode.id for episode in episodes}, []
    for rule in [*tx.all(StoredRule, {"scope": scopes})] if taught else ():
        if rule.status != "learned" or taught.isdisjoint(rule.ids):
            continue
        ids, text = set(rule.ids), rule.text
        left = [run for run in runs_behind(tx, rule) if run.id not in gone and ids.intersection(run.supports)]
        if not left:
            tx.delete(StoredRule, [rule.id])
            continue
        steps = tx.get(StoredStep, (name for run in left if not run.outcomes for name in run.steps)).values()
        is_judged = any(run.outcomes for run in left) or any(step.verdicts for step in steps)
        rule = replace(
            rule, judged=is_judged, run_labels=joined_labels(*(label_of(run.labels) for run in left))
        )
        for episode in (each for each in episodes if reword and ids.intersection(each.supports)):
            mask = partial(masked, values=values_in_run(tx, episode))
            rule = replace(rule, text=mask(rule.text), earlier=tuple(map(mask, rule.earlier)), stale=True)
        if rule.text != text:
            scrubbed.append(rule := replace(rule, scrubbed=tx.now()))
        tx.rewrite(rule)  # Its first row is void without these runs.
    return scrubbed


def _words_of(step: StoredStep) -> set[str]:
    """The texts of a step that episodes which share it need not share."""
    verdicts = (*(one.verdict for one in step.verdicts), *step.outcomes.values())
    told = (verdict.comment for verdict in verdicts)
    return {*filter(None, told), *said((*step.results, *step.latest))}


def _delete_episodes(tx: Transaction, episodes: Collection[StoredEpisode]) -> None:
    """Delete episodes and what belongs to them alone, but not their steps."""
    tx.delete(StoredEpisode, rows := [episode.id for episode in episodes])
    for page in batches(rows, PAGE):
        theirs = {"episode": page}
        for kind in (StoredResponse, StoredState):
            tx.delete(kind, tx.ids(kind, theirs))
    prompts = {episode.prompt for episode in episodes if episode.prompt}
    tx.delete(StoredPrompt, [id for id in prompts if not tx.some(StoredEpisode, {USES: [id]}, 1)])


def using(tx: Transaction, kind: type[S], ids: Collection[str]) -> list[S]:
    """The records that depend on any of `ids`. For very many, reading all is quicker than asking."""
    wanted = set(ids)
    found = tx.all(kind, {USES: list(ids)} if len(ids) <= 4 * PAGE else {})
    return [record for record in found if not wanted.isdisjoint(record.tags()[USES])]


def _as_seen_by(tx: Transaction, step: StoredStep, episodes: Sequence[StoredEpisode]) -> StoredStep:
    """A shared step without a result that none of these episodes got, and without the verdicts on that."""
    seen = [results_in(tx, episode, step) for episode in episodes] if step.results else [()]
    if step.results in seen:
        return step
    # An episode that ends here does not repeat the results that it shares with the step.
    counted = max(episode.tail_results if episode.steps[-1] == step.id else 0 for episode in episodes)
    results = step.results[:counted] or max(seen, key=len)
    if said(results) == said(step.results):
        return step
    began = min(episode.created for episode in episodes)
    return replace(step, results=results, verdicts=tuple(v for v in step.verdicts if v.at >= began))
