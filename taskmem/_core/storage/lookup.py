"""Finds stored records by their ids, and says which of them a scope may change."""

import re
from collections.abc import Iterable

from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.protocols import Where
from taskmem._core.model.scope import Scope
from taskmem._core.storage.schema import (
    Credited,
    StoredEpisode,
    StoredNote,
    StoredResponse,
    StoredRule,
    StoredStep,
    episode_row,
    response_row,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import ID_PATTERN, digest

_BY_PREFIX: dict[str, type[Credited]] = {"s": StoredStep, "n": StoredNote, "r": StoredRule}


def may_change(scope: Scope, item: Credited) -> bool:
    """Whether a scope may change an item: it owns the item, or the item is its user's preference."""
    preference = isinstance(item, StoredNote) and item.kind == "preference"
    return scope.owns(item.scope) or (
        preference and scope.user is not None and item.scope == Scope(scope.user)
    )


def find_item(tx: Transaction, scope: Scope, item_id: str) -> Credited | None:
    """Return the step, note or rule with this id, or None if it does not exist or the scope cannot see it."""
    item = tx.one(_BY_PREFIX[item_id[0]], item_id) if re.fullmatch(ID_PATTERN, item_id) else None
    return item if item and scope.sees(item.scope) else None


def records_of(tx: Transaction, ids: Iterable[str]) -> dict[str, Credited]:
    """Return, by id, the steps, notes and rules with these ids that are still stored."""
    wanted = list(ids)
    return {
        name: record
        for prefix, kind in _BY_PREFIX.items()
        for name, record in tx.get(kind, [each for each in wanted if each.startswith(prefix)]).items()
    }


def commented_steps(tx: Transaction, where: Where) -> list[str]:
    """Return the ids of the steps that have a comment, in a verdict or in the outcome of a run of that one
    step.
    """
    asked = {**where, "commented": ["1"]}
    return [*dict.fromkeys((*tx.ids(StoredStep, asked), *(e.steps[0] for e in tx.all(StoredEpisode, asked))))]


def find_episode(tx: Transaction, scope: Scope, name: str) -> StoredEpisode | None:
    """Return the run that has this episode id or provider's response id, or None if the scope sees none."""
    shared = [scope.shared] if scope.user and scope.project else []
    scopes = list(dict.fromkeys((scope, *shared, *scope.wider)))
    for episode in tx.get(StoredEpisode, [episode_row(each, name) for each in scopes]).values():
        return episode
    responses = list(tx.get(StoredResponse, [response_row(each, name) for each in scopes]).values())[:1]
    rows = []
    if (scope.is_root or (scope.project and not scope.author)) and not responses:
        named = {**scope.listed, "name": [digest(name)]}
        rows, responses = tx.ids(StoredEpisode, named), list(tx.all(StoredResponse, named))
    found = tx.get(StoredEpisode, rows or [episode_row(each.scope, each.episode_id) for each in responses])
    if len(found) > 1:
        raise InputError(
            f"{len(found)} users or projects have an episode {name!r}. Name the user or project."
        )
    return next(iter(found.values()), None)


def own_episode(tx: Transaction, scope: Scope, name: str) -> StoredEpisode:
    """Like `find_episode`, but raises NotFoundError unless the scope owns the run."""
    episode = find_episode(tx, scope, name)
    if episode is None or not scope.owns(episode.scope):
        raise NotFoundError(
            f"This view has no episode {name!r}. Use the episode_id of the latest add, "
            "through the same user and project."
        )
    return episode
