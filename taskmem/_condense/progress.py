"""How far each history has been condensed, in this process and in a memory's store."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from taskmem._condense.turns import Turn
from taskmem._core.errors import NotFoundError
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import render
from taskmem._core.text.reasoning import without_reasoning
from taskmem._core.text.redact import safe
from taskmem._memory import TaskMem, service_of


@dataclass(frozen=True)
class Progress:
    """The turns before `cut` are in the summary, except those `kept` whole and those `owed` to it.

    Turns are owed when the summariser failed; the next condensation tries them again.
    `seen` is the number of turns that the history had when it was condensed.
    """

    cut: int = 1
    chain: str = ""
    summary: str = ""
    kept: Sequence[int] = ()
    owed: Sequence[int] = ()
    seen: int = 0

    def matches(self, turns: Sequence[Turn]) -> bool:
        return self.cut <= len(turns) and turns[self.cut - 1].chain == self.chain


async def load(memory: TaskMem, turns: Sequence[Turn]) -> Progress | None:
    """The furthest progress that was saved for this history."""
    reach = len(turns)
    while reach > 1:
        if saved := await service_of(memory).load_state(_key(turns, reach)):
            try:
                progress = Progress(**json.loads(saved))
            except (ValueError, TypeError):  # Another version wrote it, and it is only a cache.
                return None
            if progress.matches(turns):
                return progress
        reach //= 2
    return None


async def save(memory: TaskMem, turns: Sequence[Turn], progress: Progress, episode_id: str | None) -> None:
    """Keep the summary with its episode, so that forgetting one forgets the other."""
    if service_of(memory).parts.db.read_only:
        return
    items = [item for turn in turns[: progress.cut] if turn.summary is None for item in turn.items]
    messages = parse(items)
    actions = [message for message in messages if message.role == "assistant"]
    if actions and episode_id is None:
        history = await service_of(memory).history(messages, None)
        episode_id = getattr(await memory.get(history.step_ids[-1]), "episode_id", None)
    elif actions and episode_id and not await _holds(memory, episode_id, safe(render(actions[-1]))):
        # Look-up reads the episode, and a caller may record only when the run is over.
        await service_of(memory).add(messages, judge="never", episode_id=episode_id)
    if not progress.owed:  # After a restart the summariser gets another chance.
        value = json.dumps(asdict(progress), ensure_ascii=False)
        await service_of(memory).save_state(_key(turns, progress.cut), value, episode_id or "")


async def _holds(memory: TaskMem, episode_id: str, action: str) -> bool:
    try:
        steps = (await memory.episode(episode_id)).steps
    except NotFoundError:
        return False
    # The wrapper records a step without its reasoning, and a long one is stored clipped.
    ending = without_reasoning(action)[-1000:]
    return any(without_reasoning(step.action).endswith(ending) for step in steps)


def _key(turns: Sequence[Turn], reach: int) -> str:
    """Names the history up to a power of two.

    Runs that merely open alike get rows of their own, and a restart has only a few rows to try.
    """
    return "condenser " + turns[(1 << reach.bit_length() - 1) - 1].chain
