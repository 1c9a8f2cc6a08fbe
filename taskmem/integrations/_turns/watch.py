"""Keeps a request that is under way from storing what is forgotten or erased meanwhile, in any process."""

from collections.abc import Callable

from taskmem._core.errors import NotFoundError
from taskmem._core.storage.schema import StoredEpisode, StoredResponse, episode_row, response_row
from taskmem._core.storage.transaction import Transaction
from taskmem._core.upkeep.erase import interrupted
from taskmem._memory import TaskMem, service_of, with_service
from taskmem.integrations._turns.conversations import Held, new_episode_id


class Watch:
    """`views` are the given ones, but drop their writes once the turn's run, scope or user is removed."""

    def __init__(self, own: TaskMem, steps: TaskMem, episode_id: Callable[[], str]) -> None:
        self._service, self._episode_id = service_of(own), episode_id
        self._scopes = [service_of(view).scope for view in (own, steps)]
        self.views = [with_service(view, service_of(view).unless(self._is_removed)) for view in (own, steps)]
        self.began: float | None = None

    def begin(self, time: float | None = None) -> None:
        """Removals count from this time on, by the store's clock. By default that is now."""
        if self.began is None:
            self.began = self._service.parts.db.store.clock() if time is None else time

    async def outdates(self, held: Held) -> bool:
        """Whether a history in this process's memory may hold what has been removed from the store."""
        return await self._service.read(lambda tx: self._since(tx, held.began or 0.0, held.episode_id))

    def _is_removed(self, tx: Transaction) -> bool:
        return self.began is not None and self._since(tx, self.began, self._episode_id())

    def _since(self, tx: Transaction, time: float, name: str) -> bool:
        runs = [
            StoredEpisode(id=episode_row(each, name), scope=each, episode_id=name) for each in self._scopes
        ]
        return tx.removed_since(
            {key for run in runs for key in (*run.removal_keys(), interrupted(run.id))}, time
        )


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
