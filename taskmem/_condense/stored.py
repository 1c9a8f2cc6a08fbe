"""What the condenser keeps in a memory: summaries for a restart, and condensed messages to look up."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from taskmem._condense.groups import Group
from taskmem._condense.layout import Progress
from taskmem._condense.summary import spoken
from taskmem._core.errors import NotFoundError, RemovedError, TaskMemError
from taskmem._core.history.history import name_results
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import StateMessage, render
from taskmem._core.runtime.log import warn
from taskmem._core.text.frame import defuse
from taskmem._core.text.redact import safe
from taskmem._core.text.replies import without_reasoning
from taskmem._core.text.words import keywords, words
from taskmem._memory import TaskMem, service_of

_PASSAGE_CHARS = 600
_OVERLAP_CHARS = 120


async def load(memory: TaskMem, groups: Sequence[Group]) -> Progress | None:
    """Return the stored summary that covers the most of this history, as a `Progress`, or None."""
    try:
        for power in range(len(groups).bit_length() - 1, 0, -1):
            saved = await service_of(memory).load_state(_key(groups, 2**power))
            if saved and (progress := Progress(**json.loads(saved))).is_for(groups):
                return progress
    except (TaskMemError, ValueError, TypeError) as error:
        warn("The saved summary could not be read, so a new one is written.", error)
    return None


async def save(memory: TaskMem, groups: Sequence[Group], progress: Progress, episode_id: str | None) -> None:
    """Store the summary under the id of its run, so that forgetting the run forgets the summary."""
    service = service_of(memory)
    messages = parse(
        [item for group in groups[: progress.cut] if group.summary is None for item in group.items]
    )
    actions = [message for message in messages if message.role == "assistant"]
    try:
        if service.parts.db.read_only:
            return
        if actions and episode_id is None:
            history = await service.history(messages, None)
            episode_id = getattr(await memory.get(history.step_ids[-1]), "episode_id", None)
        elif actions and episode_id and not await _has_action(memory, episode_id, actions[-1]):
            # `look_up` reads the stored run, and a caller may record it only when it is over.
            await service.add(messages, judge_when="never", episode_id=episode_id)
        if not progress.owed:  # After a restart the summariser gets another chance.
            value = json.dumps(asdict(progress), ensure_ascii=False)
            await service.save_state(_key(groups, progress.cut), value, episode_id or "")
    except TaskMemError as error:
        if not isinstance(error, RemovedError):
            warn("The summary could not be saved, so it will not survive a restart.", error)
    await service.parts.costs.save()


def passages(messages: Sequence[StateMessage], query: str, limit: int) -> list[str]:
    """Return the passages that hold the query's words. Rare words count most, and later beats earlier."""
    wanted = _terms(query)
    found: dict[str, frozenset[str]] = {}
    for message in reversed(name_results(messages)):
        text = "" if message.role == "system" else spoken(message)
        label = getattr(message, "name", "") or message.role
        for start in range(0, max(len(text) - _OVERLAP_CHARS, bool(text)), _PASSAGE_CHARS - _OVERLAP_CHARS):
            end = start + _PASSAGE_CHARS
            passage = f"{label}: {'…' * (start > 0)}{text[start:end]}{'…' * (end < len(text))}"
            if shared := wanted & _terms(passage):
                found[passage] = shared
    holders = Counter(term for shared in found.values() for term in shared)
    weight = {term: math.log(1 + len(found) / count) for term, count in holders.items()}
    ranked = sorted(found, key=lambda passage: -math.fsum(weight[term] for term in found[passage]))
    return [defuse(passage) for passage in ranked[:limit]]


def _terms(text: str) -> frozenset[str]:
    """Return a text's stems, and its numbers, ids and long words whole."""
    return keywords(text).union(word for word in words(text) if not word.isalpha() or len(word) > 5)


async def _has_action(memory: TaskMem, episode_id: str, action: StateMessage) -> bool:
    # The wrapper records a step without its reasoning, and a long one is stored clipped.
    ending = without_reasoning(safe(render(action)))[-1000:]
    with suppress(NotFoundError):
        steps = (await memory.episode(episode_id)).steps
        return any(without_reasoning(step.action).endswith(ending) for step in steps)
    return False


def _key(groups: Sequence[Group], cut: int) -> str:
    """Return the store's key for a summary that covers a history's first `cut` groups of messages.

    `cut` is rounded down to a power of two, so that a restarted process has only a few keys to try.
    """
    return "condenser " + groups[(1 << cut.bit_length() - 1) - 1].chain
