"""Finds the stored run that a list of messages continues, or starts a new run."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

from taskmem._core.history.history import History
from taskmem._core.model.scope import Scope
from taskmem._core.model.verdict import Verdict
from taskmem._core.storage.schema import (
    StoredEpisode,
    StoredResponse,
    StoredStep,
    episode_row,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import digest
from taskmem._core.write.credit import OWN_ID


def episode_for(
    tx: Transaction, scope: Scope, history: History, episode_id: str | None, now: float, *, tidy: bool = False
) -> StoredEpisode:
    """Return the run that a message history belongs to: a stored one, or a new one not stored yet.

    Resending an old conversation message by message makes a temporary run, until the messages match the
    stored run. With `tidy`, the temporary run is then deleted.
    """
    if episode_id is None:
        if continued := _continued(tx, scope, history, tidy):
            return continued
        _separate(tx, scope, history)
        episode_id = _own_id(history, history.digests[-1])
        if tx.one(StoredEpisode, episode_row(scope, episode_id)):  # Another run began this way and moved on.
            episode_id = _own_id(history, secrets.token_hex())
    row = episode_row(scope, episode_id)
    return tx.one(StoredEpisode, row) or StoredEpisode(
        id=row, scope=scope, episode_id=episode_id, created=now
    )


def is_new_attempt(episode: StoredEpisode, history: History, outcome: Verdict | None) -> bool:
    """Whether the messages are a retry: they reuse a finished run's id, but do not continue that run."""
    if (
        not episode.outcome
        or not episode.steps
        or not history.step_ids
        or episode.steps[-1] in history.step_ids
    ):
        return False
    return not set(history.step_ids) <= set(episode.steps) or outcome not in (None, episode.outcome)


def is_same_run(stored: Sequence[str], given: Sequence[str]) -> bool:
    """Whether two lists of step ids are from the same run, that is, one contains the other.

    The last stored step may differ, as it may come from a log that was still being written.
    """
    settled = stored[:-1] if len(stored) > 2 and len(given) > len(stored) else stored
    return set(settled) <= set(given) or set(given) <= set(stored)


def next_attempt(tx: Transaction, episode: StoredEpisode) -> StoredEpisode:
    """Rename a finished run to `id~1`, `id~2`, ..., and return an empty run with its old id for a retry."""
    names = (f"{episode.episode_id[:500]}~{number}" for number in count(1))
    _rename(tx, episode, next(n for n in names if not tx.one(StoredEpisode, episode_row(episode.scope, n))))
    return StoredEpisode(id=episode.id, scope=episode.scope, episode_id=episode.episode_id, created=tx.now())


def note_overlap(before: StoredEpisode, after: StoredEpisode) -> StoredEpisode:
    """Return the updated run `after`, flagged as repeated if its messages are the same as `before`.

    Messages added twice without a run id may be from two identical runs, which now share one id.
    """
    repeats = before.updated and before.digest == after.digest and not before.outcomes
    return replace(after, repeated=after.digest) if repeats else after


def aligned(tx: Transaction, episode: StoredEpisode, history: History) -> History:
    """Give a history's steps their stored ids, if the history is a run with its oldest messages dropped.

    Step ids depend on the earlier messages, so these steps would otherwise be stored again as new.
    """
    if not history.step_ids or not set(episode.steps[:2]).isdisjoint(history.step_ids[:2]):
        return history
    latest = list(tx.get(StoredStep, episode.steps[-len(history.step_ids) :]).values())

    def repeats(steps: list[StoredStep]) -> bool:
        # A window may be cut anywhere before its first step, or keep the task there.
        begins = len(steps) > 1 or history.lead(0)[-1:] in ((), steps[0].lead[-1:])
        return begins and all(
            step.action == history.messages[history.actions[n]] and (n == 0 or step.lead == history.lead(n))
            for n, step in enumerate(steps)
        )

    shared = next((latest[at:] for at in range(len(latest)) if repeats(latest[at:])), [])
    return replace(history, step_ids=[*(step.id for step in shared), *history.step_ids[len(shared) :]])


def _separate(tx: Transaction, scope: Scope, history: History) -> None:
    """Split two runs that got one id because they began alike, once `history` shows that they differ.

    The stored run gets a new id, and the old id refuses outcomes from then on.
    """
    names = [name for step in tx.get(StoredStep, history.step_ids[-3:]).values() for name in step.episodes]
    for episode in tx.get(StoredEpisode, [episode_row(scope, name) for name in names]).values():
        is_fork = episode.repeated in history.digests[:-1] and not set(history.step_ids) <= set(episode.steps)
        if is_fork and not episode.outcomes and OWN_ID.fullmatch(episode.episode_id):
            _rename(tx, replace(episode, repeated=""), _own_id(history, episode.digest + episode.episode_id))
            tx.put(StoredEpisode(id=episode.id, scope=scope, episode_id=episode.episode_id, ambiguous=True))


def rename_in_steps(tx: Transaction, steps: Iterable[str], old: str, name: str) -> None:
    """Replace the run id `old` with `name` wherever these steps mention it."""

    def new(each: str) -> str:
        return name if each == old else each

    for step in tx.get(StoredStep, steps).values():
        tx.put(
            replace(
                step,
                episode_id=new(step.episode_id),
                episodes=tuple(map(new, step.episodes)),
                verdicts=tuple(replace(one, episodes=tuple(map(new, one.episodes))) for one in step.verdicts),
            )
        )


def _rename(tx: Transaction, episode: StoredEpisode, name: str) -> None:
    rename_in_steps(tx, episode.steps, episode.episode_id, name)
    for response in list(tx.all(StoredResponse, {"episode": [episode.id]})):
        tx.put(replace(response, episode_id=name))
    tx.put(replace(episode, id=episode_row(episode.scope, name), episode_id=name))


def _own_id(history: History, salt: str) -> str:
    return f"e{history.opening[:6]}{digest(salt, history.opening)[:12]}"


def _continued(tx: Transaction, scope: Scope, history: History, tidy: bool) -> StoredEpisode | None:
    """Return the longest stored run whose messages are the beginning of this history, if there is one."""
    lengths = {value: length for length, value in enumerate(history.digests)}
    step_ids = set(history.step_ids)
    # An id follows from the history that began the episode. That finds those that no step points at.
    whole, stepless = (_own_id(history, history.digests[at]) for at in (-1, history.position(0)))
    tx.view.expect(episode_row(scope, name) for name in (whole, stepless))
    # A history that grows by a turn is found through its last two steps, however long it is.
    for window, guess in ((history.step_ids[-2:], whole), (history.step_ids[:-2], stepless)):
        steps = tx.get(StoredStep, window)
        names = [*(name for step in steps.values() for name in reversed(step.episodes)), guess]
        extended = [
            episode
            for episode in tx.get(StoredEpisode, [episode_row(scope, name) for name in names]).values()
            if episode.digest in lengths and (not episode.steps or episode.steps[-1] in step_ids)
        ]
        if extended:
            longest = max(extended, key=lambda episode: lengths[episode.digest])
            if tidy and longest.digest == history.digests[-1]:
                tx.delete(StoredEpisode, [e.id for e in extended if e is not longest and _is_echo(e, steps)])
            return longest
    return None


def _is_echo(episode: StoredEpisode, steps: dict[str, StoredStep]) -> bool:
    """Whether a run is only a partial resend of another, with no step, outcome or id of its own."""
    last = steps.get(episode.steps[-1]) if episode.steps else None
    borrowed = last is not None and last.episode_id != episode.episode_id
    kept = (
        episode.outcomes
        or episode.supports
        or episode.has_responses
        or not OWN_ID.fullmatch(episode.episode_id)
    )
    return borrowed and not kept
