"""Carries out `retrieval_update`: recalls advice for some messages, and puts it into a copy of them."""

from collections.abc import Iterable, Sequence
from typing import Any

from taskmem._core.history.inject import (
    Placement,
    check_editable,
    check_placement,
    in_system_prompt,
    lacks_system_role,
    new_message,
    signatures_of,
    without_thinking,
)
from taskmem._core.history.parse import as_list, parse, role_of
from taskmem._core.history.rounds import attached, holder_of, read_rounds, with_blocks
from taskmem._core.storage.lookup import records_of
from taskmem._service.sent import lines_of, more_advice, steady, text_of
from taskmem._service.service import Service


async def with_advice(
    service: Service, messages: Iterable[Any], placement: Placement, **asked: Any
) -> list[Any]:
    """Return a copy of `messages` with advice added, in the same format. `asked` are recall's options."""
    check_placement(placement)
    items = as_list(messages)
    parsed = parse(items)  # Bad input is named by its place before anything is moved.
    check_editable(items)
    if placement == "end" or (lacks_system_role(items) and role_of(items[0]) != "system"):
        return await _appended(service, items, asked)
    recall = await service.recall_parsed(parsed, steady=True, **asked)
    earlier = _blocks_in(items)
    block = steady(recall.text, "".join(_blocks_in(items[:1])))
    if earlier == [block] == _blocks_in(items[:1]):
        return items
    if earlier:  # Thinking is bound to the blocks that it was written under.
        bare = (kept for item in items if (kept := with_blocks(item, lambda _: "")) is not None)
        items = [kept for item in bare if (kept := without_thinking(item)) is not None]
    return in_system_prompt(items, block) if block else items


async def _appended(service: Service, items: list[Any], asked: dict[str, Any]) -> list[Any]:
    """Append the advice that the messages don't hold yet to the last one, leaving earlier advice in place."""
    if (last := read_rounds(items)[-1]).asked and not last.replied:  # Nobody has answered this block yet.
        bare = (with_blocks(item, lambda _: "") for item in items[last.asked[-1] :])
        items = [*items[: last.asked[-1]], *(item for item in bare if item is not None)]
    items = await _without_forgotten(service, items)
    rounds = read_rounds(items)
    number, last = len(rounds) - 1, rounds[-1]
    earlier = [lines_of(block) for block in _blocks_in(items)]
    block = (await more_advice(service, parse(items), earlier, **asked)).text
    if not block:
        return items
    if not last.replied and all(role_of(item) == "system" for item in items):
        return [*items, new_message("user", block, items)]
    answered = last.replied and _blocks_in([items[at] for at in last.asked])
    signed = any(signatures_of(items[at]) for at in last.replied)
    if not (answered or signed) and (at := holder_of(items, rounds, number)) is not None:
        items[at] = attached(items[at], block)
    return items


async def _without_forgotten(service: Service, items: list[Any]) -> list[Any]:
    """Return the messages without any earlier advice whose record has since been deleted.

    From the first changed message on, the model's thinking blocks are dropped too, as they are valid only for
    an unchanged history.
    """
    if not (named := [line.id for block in _blocks_in(items) for line in lines_of(block)]):
        return items
    alive = {"", *await service.read(lambda tx: records_of(tx, named))}

    def pruned(block: str) -> str:
        lines = lines_of(block)
        left = tuple(line for line in lines if line.id in alive)
        return block if left == lines else text_of(left)

    kept, changed = [], False
    for item in items:
        edited = with_blocks(item, pruned)
        changed = changed or edited is not item
        kept.append(without_thinking(edited) if changed and edited is not None else edited)
    return [item for item in kept if item is not None]


def _blocks_in(items: Sequence[Any]) -> list[str]:
    blocks: list[str] = []

    def note(block: str) -> str:
        blocks.append(block)
        return block

    for item in items:
        with_blocks(item, note)
    return blocks
