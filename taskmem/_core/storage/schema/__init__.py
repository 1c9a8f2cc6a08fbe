"""The stored format: the kinds of record, whose facts are kept in rows of compressed JSON.

Defaults are left out of a row, so they are part of the format, as are the recipes for ids and vectors. A
field may be added if an older release, which drops it when it restates the fact, does no harm by that. Any
other change needs a new FORMAT and a migration.
"""

from taskmem._core.storage.schema.base import (
    EVERYTHING,
    Judgement,
    Message,
    S,
    Stored,
    StoredVerdict,
    episode_row,
    is_episode_row,
    owner_tag,
    response_row,
    tags_of,
    verdicts_key,
)
from taskmem._core.storage.schema.codec import DICTIONARY, adapter
from taskmem._core.storage.schema.costs import Purpose, StoredCost
from taskmem._core.storage.schema.ledger import (
    MANIFEST,
    READ_AGAIN,
    OfEpisode,
    StoredEpisode,
    StoredKeyword,
    StoredManifest,
    StoredPlaybook,
    StoredPrompt,
    StoredResponse,
    StoredState,
    StoredSweep,
    about,
    playbook_row,
)
from taskmem._core.storage.schema.served import (
    EPISODES_A_STEP,
    VERDICTS_A_STEP,
    Credited,
    StoredNote,
    StoredRule,
    StoredStep,
    situation_of_text,
    week_of,
)
from taskmem._core.storage.schema.versions import StoredEdit, StoredVersion

__all__ = [
    "ALL_KINDS",
    "DICTIONARY",
    "EPISODES_A_STEP",
    "EVERYTHING",
    "FORMAT",
    "GONE_KINDS",
    "KINDS",
    "MANIFEST",
    "READ_AGAIN",
    "SEARCHED",
    "VERDICTS_A_STEP",
    "Credited",
    "Judgement",
    "Message",
    "OfEpisode",
    "Purpose",
    "S",
    "Stored",
    "StoredCost",
    "StoredEdit",
    "StoredEpisode",
    "StoredKeyword",
    "StoredManifest",
    "StoredNote",
    "StoredPlaybook",
    "StoredPrompt",
    "StoredResponse",
    "StoredRule",
    "StoredState",
    "StoredStep",
    "StoredSweep",
    "StoredVerdict",
    "StoredVersion",
    "about",
    "adapter",
    "episode_row",
    "is_episode_row",
    "owner_tag",
    "playbook_row",
    "response_row",
    "situation_of_text",
    "tags_of",
    "verdicts_key",
    "week_of",
]

FORMAT = 3

GONE_KINDS = ("distilled", "scale")
"""Format 2 kept these records about its own work. They are skipped where they are met."""

KINDS: dict[str, type[Stored]] = {
    kind.label: kind
    for kind in (
        StoredStep,
        StoredNote,
        StoredPrompt,
        StoredEpisode,
        StoredResponse,
        StoredKeyword,
        StoredRule,
        StoredPlaybook,
        StoredVersion,
        StoredCost,
        StoredState,
    )
}
"""The kinds that belong to a scope, by their labels."""
ALL_KINDS = {**KINDS, **{kind.label: kind for kind in (StoredManifest, StoredSweep)}}
SEARCHED: tuple[type[Stored], ...] = (StoredStep, StoredNote, StoredRule)
"""The kinds that have a vector."""
