"""Upgrades the records of formats 1 and 2, from a store or an export, without writing anything."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from taskmem._core.migrate.scores import Scores
from taskmem._core.model.messages import message_with
from taskmem._core.model.tools import has_fault
from taskmem._core.model.verdict import instructions_id, succeeded
from taskmem._core.storage.masking import Mask, verdict_with, with_texts
from taskmem._core.storage.runs import verdict_of
from taskmem._core.storage.schema import (
    Stored,
    StoredEpisode,
    StoredNote,
    StoredPrompt,
    StoredRule,
    StoredState,
    StoredStep,
    episode_row,
)
from taskmem._core.text.redact import redact, redacted, without_secrets

# Earlier releases began a quote with what the run's user had said, which others must not see.
_QUOTED_WORDS = re.compile(
    r'When "[^"]*"(?: (?:in the task|after) "[^"]*")?: |遇到“[^”]*”时(?:（[^”]*”）)?：'
)


def current_fields(label: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the JSON of an old-format record of the kind `label` to the current fields.

    Only steps change: the three fields that named a step's runs are merged into one list.
    """
    if label != StoredStep.kind_name or "episodes" in fields:
        return dict(fields)
    named = (fields.get("episode_id"), *(fields.get("outcomes") or ()), *(fields.get("ends") or ()))
    return {**fields, "episodes": [*dict.fromkeys(filter(None, named))], "outcomes": {}, "labels": []}


class Upgrade:
    """Converts old-format records to the current format, in two passes.

    Call `survey` with every record, and then `upgraded` with each, both in the order of KINDS.
    """

    def __init__(self) -> None:
        self._scores = Scores()
        self._secrets: dict[str, set[str]] = defaultdict(set)
        """By the id of each record that needs redacting, the secrets that were found in it or its runs."""
        self._instructions: dict[str, str] = {}
        self._wrong_steps: set[str] = set()

    def survey(self, record: Stored) -> None:
        """Collect an old record's scores and secrets, in the first of the migration's two passes.

        A score's scale is inferred from all the scores, and a secret is also redacted from related records.
        """

        def look(text: str) -> str:
            hidden, secrets = redacted(text)
            if hidden != text:
                self._secrets[record.id] |= secrets
            return text

        _with_all_texts(record, look)
        if isinstance(record, StoredStep | StoredEpisode):
            self._scores.survey(record)
        if isinstance(record, StoredEpisode):
            run = (record.id, *record.steps, *filter(None, [record.prompt]))
            if secrets := self._secrets_in(*run):
                self._secrets.update({name: secrets | self._secrets_in(name) for name in run})

    def upgraded(self, record: Stored) -> Stored:
        """Return an old record with its secrets redacted, its scores given a scale and new fields set."""
        match record := self._redacted(record):
            case StoredStep():
                failed = record.failed or has_fault(record.latest or record.results)
                record = replace(record, verdicts=self._scores.settled(record), failed=failed)
                if succeeded(verdict_of(record)) is False:
                    self._wrong_steps.add(record.id)
            case StoredPrompt():
                self._instructions[record.id] = instructions_id(record.messages)
            case StoredEpisode():
                record = self._episode(replace(record, outcomes=self._scores.settled(record)))
            case StoredRule(quoted=True, reworded=False, advice=""):
                record = replace(record, text=_QUOTED_WORDS.sub("", record.text, count=1))
        return record

    def _episode(self, episode: StoredEpisode) -> StoredEpisode:
        went_wrong = succeeded(episode.outcome) is False or not self._wrong_steps.isdisjoint(episode.steps)
        return replace(
            episode,
            instructions=self._instructions.get(episode.prompt, episode.instructions),
            corrected=episode.corrected or int(went_wrong),
        )

    def _redacted(self, record: Stored) -> Stored:
        sources = record.source_ids if isinstance(record, StoredRule) else ()
        if isinstance(record, StoredState):
            sources = (episode_row(record.scope, record.episode_id), record.about)
        elif isinstance(record, StoredNote) and record.provenance.source:
            sources = (episode_row(record.scope, record.provenance.source),)
        secrets = self._secrets_in(record.id, *sources)
        if not (secrets or record.id in self._secrets):
            return record
        if isinstance(record, StoredEpisode) and record.personal:  # It lists its values in lower case.
            lowered = {secret.lower() for secret in secrets}
            kept = {v: kind for v, kind in record.personal.items() if without_secrets(v, lowered) == v}
            record = replace(record, personal=kept)
        return _with_all_texts(record, lambda text: without_secrets(redact(text), secrets))

    def _secrets_in(self, *ids: str) -> set[str]:
        return {secret for name in ids for secret in self._secrets.get(name, ())}


def _with_all_texts(record: Stored, change: Mask) -> Stored:
    match record:
        case StoredStep():
            return with_texts(record, change)
        case StoredEpisode():
            outcomes = tuple(
                replace(one, verdict=verdict_with(one.verdict, change)) for one in record.outcomes
            )
            return replace(
                record, tail=tuple(message_with(m, change) for m in record.tail), outcomes=outcomes
            )
        case StoredPrompt():
            return replace(record, messages=tuple(message_with(m, change) for m in record.messages))
        case StoredNote():
            return replace(record, text=change(record.text))
        case StoredRule():
            return replace(record, text=change(record.text), earlier=tuple(map(change, record.earlier)))
        case StoredState():
            return replace(record, value=change(record.value))
    return record
