"""Redacts a secret from a run's earlier steps, stored before a later message revealed it as one."""

from dataclasses import replace
from functools import partial

from taskmem._core.model.messages import message_with
from taskmem._core.model.verdict import Verdict
from taskmem._core.storage.masking import verdict_with, with_texts
from taskmem._core.storage.schema import StoredEpisode, StoredPrompt, StoredStep
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.redact import redacted, without_secrets


def redact_run(
    tx: Transaction, episode: StoredEpisode, secrets: frozenset[str], *verdicts: Verdict | None
) -> StoredEpisode:
    """Return the run without these secrets, or any in the verdicts' comments.

    Its steps are stored again without them.
    """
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
