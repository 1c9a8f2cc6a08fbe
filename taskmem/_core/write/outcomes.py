"""Attaches verdicts to steps, and outcomes to runs."""

from dataclasses import replace
from functools import partial

from taskmem._core.model.messages import message_with
from taskmem._core.model.verdict import Verdict
from taskmem._core.storage.masking import verdict_with, with_texts
from taskmem._core.storage.runs import verdict_of
from taskmem._core.storage.schema import (
    EPISODES_A_STEP,
    VERDICTS_A_STEP,
    Judgement,
    StoredEpisode,
    StoredPrompt,
    StoredStep,
    episode_row,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.redact import redacted, safe, without_secrets
from taskmem._core.text.strings import clip

_COMMENT_CHARS = 20_000


def with_verdict(step: StoredStep, verdict: Verdict | None, now: float, episode_id: str) -> StoredStep:
    """Return the step with one more verdict, given in the run `episode_id`, and no longer marked as pending.

    `verdict` is None if the function that judges steps had nothing to say.
    """
    now = max(now, step.changed, *(judgement.at for judgement in step.verdicts[-1:]))
    return with_late_verdict(step, verdict, now, episode_id)


def with_late_verdict(step: StoredStep, verdict: Verdict | None, asked: float, episode_id: str) -> StoredStep:
    """Return the step with a critic's verdict, dated to when the critic was `asked`.

    Verdicts given since then stay newer.
    """
    asked = max(asked, step.created)
    later = tuple(judgement for judgement in step.verdicts if judgement.at > asked)
    verdicts = step.verdicts[: len(step.verdicts) - len(later)]
    if verdict is not None and not (later and verdict == later[0].verdict):
        verdicts = _appended(verdicts, verdict, asked)
        givers = (*(name for name in verdicts[-1].episodes if name != episode_id), episode_id)
        # One that is given again is as new as that.
        verdicts = (*verdicts[:-1], replace(verdicts[-1], at=asked, episodes=givers[-EPISODES_A_STEP:]))
    judged = replace(step, verdicts=(*verdicts, *later)[-VERDICTS_A_STEP:])
    return judged if later else replace(judged, pending=False)


def with_outcome(
    tx: Transaction, episode: StoredEpisode, outcome: Verdict | None, now: float
) -> StoredEpisode:
    """Return the run with `outcome`, its overall verdict, added. Also record the run's id on its steps."""
    before = episode.outcome
    episode = replace(episode, outcomes=_appended(episode.outcomes, outcome, now))
    if before != (newest := episode.outcome):
        # A comment alone makes the run urgent for the distiller, even if it stands as a success.
        episode = episode.revised(outcome or newest)
        for step in tx.get(StoredStep, episode.steps).values():  # Later runs may have pushed it off a step.
            if episode.episode_id not in step.episodes:
                tx.put(taken_by(step, episode.episode_id))
    return episode


def taken_by(step: StoredStep, *names: str) -> StoredStep:
    """Return the step with the run ids `names` added to the list of runs that contain the step.

    The list is capped: it keeps the latest runs with an outcome, and the latest without.
    """
    every = [*dict.fromkeys((*step.episodes, *names))]
    ended = [*step.outcomes][-EPISODES_A_STEP:]
    others = [name for name in every if name not in step.outcomes][-EPISODES_A_STEP:]
    return replace(step, episodes=tuple(name for name in every if name in ended or name in others))


def note_verdict(tx: Transaction, step: StoredStep, episode_id: str, verdict: Verdict | None) -> None:
    """If `verdict` differs from the step's current one, mark the step's run to be learned from again."""
    episode = tx.one(StoredEpisode, episode_row(step.scope, episode_id))
    if episode and is_news(step, verdict):
        tx.put(episode.revised(verdict))


def is_news(step: StoredStep, verdict: Verdict | None) -> bool:
    """Whether a verdict differs from the one that the step has."""
    return verdict is not None and _stored(verdict) != verdict_of(step)


def _stored(verdict: Verdict) -> Verdict:
    return (
        replace(verdict, comment=clip(safe(verdict.comment), _COMMENT_CHARS)) if verdict.comment else verdict
    )


def _appended(known: tuple[Judgement, ...], verdict: Verdict | None, now: float) -> tuple[Judgement, ...]:
    if verdict is None:
        return known
    verdict = _stored(verdict)
    return known if known and known[-1].verdict == verdict else (*known, Judgement(now, verdict))


def redact_run(
    tx: Transaction, episode: StoredEpisode, secrets: frozenset[str], *verdicts: Verdict | None
) -> StoredEpisode:
    """Return the run without `secrets` or any secret in the verdicts' comments. Redact its steps too."""
    secrets = secrets.union(*(redacted(each.comment)[1] for each in verdicts if each and each.comment))
    if not secrets:
        return episode
    hide = partial(without_secrets, secrets=secrets)
    for step in tx.get(StoredStep, episode.steps).values():
        if (hidden := with_texts(step, hide)) != step:
            tx.put(replace(hidden, scrubbed=tx.now()))
    for prompt in tx.get(StoredPrompt, filter(None, [episode.prompt])).values():
        tx.put(replace(prompt, messages=tuple(message_with(message, hide) for message in prompt.messages)))
    lowered = frozenset(map(str.lower, secrets))
    return replace(
        episode,
        tail=tuple(message_with(message, hide) for message in episode.tail),
        outcomes=tuple(replace(one, verdict=verdict_with(one.verdict, hide)) for one in episode.outcomes),
        personal=episode.personal and {v: kind for v, kind in episode.personal.items() if v not in lowered},
    )
