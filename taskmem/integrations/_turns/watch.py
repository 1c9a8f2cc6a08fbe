"""Keeps a request that is under way from storing what is forgotten or erased meanwhile, in any process."""

from collections.abc import Callable, Mapping
from typing import Any

from taskmem._core.errors import NotFoundError
from taskmem._core.storage.removals import removed_in
from taskmem._core.storage.schema import StoredResponse, response_row
from taskmem._memory import TaskMem, service_of, with_service
from taskmem.integrations._turns.conversations import Held, new_episode_id


class Watch:
    """`views` are the given ones, but drop their writes once the turn's run, scope or user is removed."""

    def __init__(self, own: TaskMem, steps: TaskMem, episode_id: Callable[[], str]) -> None:
        self._service, self._episode_id = service_of(own), episode_id
        self._scopes = [service_of(view).scope for view in (own, steps)]
        self.views = [with_service(view, service_of(view).unless(self._is_removed)) for view in (own, steps)]
        self.round: int | None = None

    def begin(self, round: int | None = None) -> None:
        """Removals count from this round on; by default from the store as it was last read."""
        if self.round is None:
            self.round = self._service.parts.db.journal.round if round is None else round

    async def outdates(self, held: Held) -> bool:
        """Whether a history in this process's memory may hold what has been removed from the store."""
        return self._since(await self._service.manifest(), held.round or 0, held.episode_id)

    def _is_removed(self, manifest: Mapping[str, Any]) -> bool:
        return self.round is not None and self._since(manifest, self.round, self._episode_id())

    def _since(self, manifest: Mapping[str, Any], round: int, episode_id: str) -> bool:
        ended = range(round, self._service.parts.db.journal.round or 0)
        return removed_in(manifest, ended, self._scopes, episode_id)


async def stored_history(view: TaskMem, name: str) -> Held | None:
    """The history that a response's or a conversation's id stands for, as the store has it."""
    service = service_of(view)
    try:
        episode = await view.episode(name)
    except NotFoundError:
        return None
    response = await service.read(lambda tx: tx.one(StoredResponse, response_row(service.scope, name)))
    if response and 0 < response.steps < len(episode.steps):  # The run went on from there, so this branches.
        replies = [at for at, message in enumerate(episode.messages) if message.role == "assistant"]
        return Held(new_episode_id(), episode.messages[: replies[response.steps - 1] + 1])
    return Held(episode.id, episode.messages) if episode.messages else None
