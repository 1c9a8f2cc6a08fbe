"""Splits advice blocks into items, and decides what to add to the advice that a run was already sent."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from taskmem._core.advice.block import is_quote
from taskmem._core.model.messages import StateMessage, render
from taskmem._core.model.records import Recall, Rule
from taskmem._core.model.verdict import succeeded
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.frame import CLOSE, OPEN, split_block
from taskmem._service.service import Service

# All the advice of one run may total this many budgets.
_MOST_BUDGETS = 2
# Each later request pays for a quote again, so quotes get half a budget, or this share of a long history.
_QUOTES_SHARE = 0.1
_CHARS_A_TOKEN = 4

_WORDINGS: "Memo[frozenset[Line], str]" = Memo(4_000_000)


class Line(NamedTuple):
    """An item of an advice block and the ids of the records it quotes, or a tag or heading with no ids."""

    text: str
    quotes: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return self.quotes[0] if self.quotes else ""


Block: TypeAlias = tuple[Line, ...]


def lines_of(block: str, rules: Iterable[Rule] = ()) -> Block:
    """Split an advice block into items. An item's ids include the source steps of its match in `rules`."""
    others = {rule.id: rule.source_ids for rule in rules if rule.id[0] == "s"}
    lines: list[tuple[list[str], list[str]]] = []
    for text in block.split("\n"):
        ids = split_block(f"{OPEN}\n{text}\n{CLOSE}")[1]
        if lines and lines[-1][1] and not ids and text != CLOSE:
            lines[-1][0].append(text)
        else:
            lines.append(([text], [*ids, *others.get("".join(ids), ())]))
    return tuple(Line("\n".join(texts), tuple(dict.fromkeys(ids))) for texts, ids in lines)


def text_of(block: Block) -> str:
    """Join an advice block's lines into text, or return "" if only its tags and heading are left."""
    return "\n".join(line.text for line in block) if any(line.id for line in block) else ""


def steady(block: str, earlier: str = "") -> str:
    """Return an advice block in the line order already used for the same lines, as in the block `earlier`.

    A mere change of order would otherwise change the prompt, and miss the provider's prompt cache.
    """
    lines = frozenset(lines_of(block))
    if lines == frozenset(lines_of(earlier)):
        return earlier
    return _WORDINGS.get(lines) or _WORDINGS.put(lines, block, 2 * len(block))


async def more_advice(
    service: Service,
    messages: Sequence[StateMessage],
    earlier: Sequence[Block],
    *,
    budget: int | None,
    most: float = math.inf,
    **asked: Any,
) -> Recall:
    """Recall advice for a run, leaving out what the `earlier` advice blocks already told it.

    Old and new advice together get at most twice `budget` tokens, or `most` if that is less. `asked` are
    further options for `Service.recall`.
    """
    sent = [line.id for block in earlier for line in block if line.id]
    recall = await service.recall(messages, budget=budget, sent=sent, **asked)
    if not earlier or not recall.text:
        return recall
    count = service.parts.count_tokens
    whole = service.parts.policy.retrieve.budget if budget is None else budget
    lines, spent = lines_of(recall.text), sum(count(text_of(block)) for block in earlier)
    kept = {"", *(note.id for note in recall.notes if note.pinned)}
    essential = _essential_ids(recall)
    size = sum(len(render(message)) for message in messages) / _CHARS_A_TOKEN
    for_essentials = min(most, _MOST_BUDGETS * whole)
    for_quotes = min(for_essentials, max(whole / 2, _QUOTES_SHARE * size))
    for name in sorted((line.id for line in lines), key=lambda name: name not in essential):
        tokens = count(text_of(tuple(line for line in lines if line.id in kept or line.id == name)))
        if spent + tokens <= (for_essentials if name in essential else for_quotes):
            kept.add(name)
    text = text_of(tuple(line for line in lines if line.id in kept))
    rules, notes = [r for r in recall.rules if r.id in kept], [n for n in recall.notes if n.id in kept]
    return replace(recall, rules=rules, notes=notes, text=text, tokens=count(text) if text else 0)


def _essential_ids(recall: Recall) -> set[str]:
    """Return the ids of the advice to keep first: rules, notes, corrections and fixes of failed tool calls.

    That leaves out the examples of what simply worked.
    """
    corrected = (
        step.id
        for step in recall.steps
        if succeeded(step.verdict) is False or (step.outcome and step.outcome.comment)
    )
    whole_runs = {step.id for step in recall.plan}
    repairs = (
        rule.id
        for rule in recall.rules
        if len(rule.source_ids) == 2 and whole_runs.isdisjoint(rule.source_ids)
    )
    distilled = (rule.id for rule in recall.rules if not is_quote(rule))
    return {*repairs, *corrected, *distilled, *(note.id for note in recall.notes)}
