"""A recall, stage by stage: find steps, distil what is new, find lessons and notes, and pack the block."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from taskmem._core.history.history import History
from taskmem._core.model.actions import tool_names
from taskmem._core.model.policy import Policy, for_turn
from taskmem._core.model.records import Note, Recall, Rule
from taskmem._core.model.scope import Scope
from taskmem._core.model.situation import seen_before
from taskmem._core.model.tags import checked_tags, label_of
from taskmem._core.runtime.log import logger
from taskmem._core.search.rank import Query
from taskmem._core.search.steps import Found
from taskmem._core.search.why import Why
from taskmem._core.storage.masking import Masker
from taskmem._core.write.episodes import is_held_out
from taskmem._service.advise import packed, rules_for
from taskmem._service.distil import ask_llm
from taskmem._service.explain import explained, mask_candidates
from taskmem._service.find import lessons_for, notes_for, steps_for, without_rejected
from taskmem._service.parts import Parts

_CHARS_A_TOKEN = 2.5


@dataclass(frozen=True)
class Asked:
    """The options of a recall."""

    budget: int | None = None
    episode_id: str | None = None
    tools: Iterable[Any] | None = None
    """The request's tools, as schemas or names."""
    wait: float | None = None
    """The most seconds to wait for the LLM, for a caller that is in a hurry."""
    sent: Collection[str] = ()
    """The ids of advice that the run has been given already."""
    tags: Mapping[str, str] | None = None
    explain: bool = False


async def recall_for(parts: Parts, scope: Scope, history: History, asked: Asked) -> Recall:
    """What memory offers for the step that `history` is about to take."""
    policy = for_turn(parts.policy, first=history.first_turn)
    budget = policy.retrieve.budget if asked.budget is None else asked.budget
    held_out = is_held_out(policy.retrieve.holdout, history, asked.episode_id)
    found, rules, notes = Found(), list[Rule](), list[Note]()
    why = Why() if asked.explain else None
    masker = Masker(policy.retrieve.mask, scope, history.messages)
    if budget and not held_out:
        found, rules, notes = await _offers(parts, scope, history, policy, asked, budget, why, masker)
    elif why is not None:  # Nothing is served, and the explanation says what would have been.
        await _offers(replace(parts, chat=None), scope, history, policy, asked, budget, why, masker)
    recall = packed(parts, found, rules, notes, asked.sent, budget, masker)
    if why is not None:
        await parts.db.read(lambda tx: mask_candidates(tx, why, masker))
        recall = replace(recall, explanation=explained(why, recall, asked.sent, budget, bool(held_out)))
    parts.recent.note(history, asked.episode_id, recall, held_out)
    logger.debug("Recalled {} steps and {} notes; source {}", len(recall.steps), len(notes), recall.source)
    return recall


async def _offers(
    parts: Parts,
    scope: Scope,
    history: History,
    policy: Policy,
    asked: Asked,
    budget: int,
    why: Why | None,
    masker: Masker,
) -> tuple[Found, list[Rule], list[Note]]:
    """An empty text asks for the standing notes alone."""
    situation, found, rules = history.situation(history.upcoming), Found(), list[Rule]()
    tools, label = tool_names(asked.tools), label_of(checked_tags(asked.tags))
    if situation.observation.strip():
        (vector,) = await parts.db.vectors([situation], query=True)
        seen = seen_before(history.messages, history.position(history.upcoming))
        taken = set(history.step_ids[: history.upcoming])
        query = Query(scope, situation, vector, seen, taken, policy, tools, label, why=why, masker=masker)
        found, rules = await _advice(parts, query, history, asked, int(budget * _CHARS_A_TOKEN))
    return found, rules, await notes_for(parts, scope, history, policy, why, asked.episode_id)


async def _advice(
    parts: Parts, query: Query, history: History, asked: Asked, room: int
) -> tuple[Found, list[Rule]]:
    """The steps, and the rules in the order in which they get room. A quote may take `room` characters."""
    found, known = await steps_for(parts, query)
    found = await without_rejected(parts, query, found)
    found, known = await ask_llm(parts, query, found, known, asked.wait)
    lessons = await lessons_for(parts, query, history, found, known)
    await query.rejected.compare(parts.db, (rule.text for rules in known.of_steps.values() for rule in rules))
    return found, rules_for(parts, query, found, known, lessons, asked.sent, room)
