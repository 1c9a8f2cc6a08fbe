"""The advice that a run has been given: what a turn may add to it, and what must leave it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from taskmem._core.model.messages import StateMessage, render
from taskmem._core.model.records import Recall, Rule
from taskmem._core.model.verdict import succeeded
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.frame import CLOSE, OPEN, split_block
from taskmem._service.service import Service

NOTHING = Recall([], [], [], "", 0, "none")

# A run's advice in all, in blocks' budgets.
_MOST = 2
# Every later request pays for an example again, so further ones come only as the history grows.
_EXAMPLES_SHARE = 0.1
_CHARS_A_TOKEN = 4

_WORDINGS: "Memo[frozenset[Line], str]" = Memo(4_000_000)


class Line(NamedTuple):
    """A line of a block's frame, or an item with its code. It lasts as long as the records that it quotes."""

    text: str
    quotes: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return self.quotes[0] if self.quotes else ""


Block: TypeAlias = tuple[Line, ...]


def lines_of(block: str, rules: Iterable[Rule] = ()) -> Block:
    """`rules` say which other steps a quoted step's line draws on."""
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
    """The block as it is sent; nothing if it has no item left."""
    return "\n".join(line.text for line in block) if any(line.id for line in block) else ""


def steady(block: str, earlier: str = "") -> str:
    """The block in the order that its lines first came in, so that ranking alone changes no prompt."""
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
    """What a turn adds to the blocks that its run has had: whole items, within the run's bound.

    `most` is a further bound in tokens, and `asked` go to `Service.recall`.
    """
    sent = [line.id for block in earlier for line in block if line.id]
    recall = await service.recall(messages, budget=budget, sent=sent, **asked)
    if not earlier or not recall.text:
        return recall
    count = service.parts.count_tokens
    whole = service.parts.policy.retrieve.budget if budget is None else budget
    lines, spent = lines_of(recall.text), sum(count(text_of(block)) for block in earlier)
    kept = {"", *(note.id for note in recall.notes if note.pinned)}
    lessons, size = _lessons_in(recall), sum(len(render(message)) for message in messages) / _CHARS_A_TOKEN
    for_lessons = min(most, _MOST * whole)
    for_examples = min(for_lessons, max(whole / 2, _EXAMPLES_SHARE * size))
    for name in sorted((line.id for line in lines), key=lambda name: name not in lessons):
        tokens = count(text_of(tuple(line for line in lines if line.id in kept or line.id == name)))
        if spent + tokens <= (for_lessons if name in lessons else for_examples):
            kept.add(name)
    text = text_of(tuple(line for line in lines if line.id in kept))
    rules, notes = [r for r in recall.rules if r.id in kept], [n for n in recall.notes if n.id in kept]
    return replace(recall, rules=rules, notes=notes, text=text, tokens=count(text) if text else 0)


def _lessons_in(recall: Recall) -> set[str]:
    """The items that are more than examples of what worked: the playbook's rules, notes and corrections."""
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
    distilled = (rule.id for rule in recall.rules if rule.id[0] == "r")
    return {*repairs, *corrected, *distilled, *(note.id for note in recall.notes)}
