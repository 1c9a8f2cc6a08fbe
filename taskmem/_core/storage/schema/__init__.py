"""The stored format: each row is one of these records as compressed JSON.

Defaults are left out of a row, so they are part of the format, as are the recipes for ids and vectors. A
field may be added if an older release, which drops it when it rewrites the row, does no harm by that. Any
other change needs a new FORMAT and a migration.
"""

from taskmem._core.storage.schema.base import (
    Judgement,
    Message,
    S,
    Stored,
    StoredVerdict,
    episode_row,
    owner_tag,
    response_row,
    tags_of,
)
from taskmem._core.storage.schema.codec import adapter, from_row, to_row
from taskmem._core.storage.schema.ledger import (
    OfEpisode,
    StoredEpisode,
    StoredKeyword,
    StoredPlaybook,
    StoredPrompt,
    StoredResponse,
    StoredState,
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

__all__ = [
    "EPISODES_A_STEP",
    "FORMAT",
    "GONE_KINDS",
    "KINDS",
    "VERDICTS_A_STEP",
    "Credited",
    "Judgement",
    "Message",
    "OfEpisode",
    "S",
    "Stored",
    "StoredEpisode",
    "StoredKeyword",
    "StoredNote",
    "StoredPlaybook",
    "StoredPrompt",
    "StoredResponse",
    "StoredRule",
    "StoredState",
    "StoredStep",
    "StoredVerdict",
    "about",
    "adapter",
    "episode_row",
    "from_row",
    "owner_tag",
    "playbook_row",
    "response_row",
    "situation_of_text",
    "tags_of",
    "to_row",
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
        StoredState,
    )
}
