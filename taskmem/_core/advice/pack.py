"""Rules and notes as one framed block within a hard token budget."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from taskmem._core.advice.note_lines import note_lines
from taskmem._core.advice.wording import as_written
from taskmem._core.model.protocols import TokenCounter
from taskmem._core.model.records import Note, Rule
from taskmem._core.text.frame import CLOSE, OPEN
from taskmem._core.text.phrases import phrase
from taskmem._core.text.strings import clip

_NO_LIMIT = 10**9
_SHORTEST_CLIP = 24
"""Fewer characters than this would say nothing."""
PLAYBOOK_SHARE = 2 / 3
"""Of the budget: the distiller's room, and what a playbook gets that does not fit whole."""


@dataclass(frozen=True, slots=True)
class Packed:
    """A block, its size, and the rules and notes that are in it."""

    text: str
    tokens: int
    rules: list[Rule]
    notes: list[Note]


def pack(
    rules: Sequence[Rule],
    notes: Sequence[Note],
    *,
    budget: int,
    count: TokenCounter,
    zh: bool,
    whole: Collection[str] = (),
    playbook: Sequence[Rule] = (),
) -> Packed:
    """The block for as many items as fit. Each list comes best first.

    Pinned notes get their room first, then the playbook's rules. They, code, and the items named in `whole`
    are never clipped. A playbook that fits is listed oldest rule first, so it reads the same for any request.
    """
    lead = [note for note in notes if note.pinned]
    if playbook and (alone := pack(playbook, lead, budget=_NO_LIMIT, count=count, zh=zh)).tokens <= budget:
        playbook = sorted(alone.rules, key=lambda rule: (rule.created, rule.id))
    elif playbook:
        room, ids = int(budget * (PLAYBOOK_SHARE if rules else 1)), [rule.id for rule in playbook]
        approved = [rule for rule in playbook if rule.status == "approved"]
        if approved:  # They may take the whole budget, since nothing unreviewed should displace them.
            room = max(room, pack(approved, lead, budget=budget, count=count, zh=zh, whole=ids).tokens)
        playbook = pack(playbook, lead, budget=room, count=count, zh=zh, whole=ids).rules
    rules = [*playbook, *rules]
    lines = note_lines(notes, zh)
    notes = [note for note, _ in lines]
    items: list[Rule | Note] = [*rules, *notes]
    texts = {place: text for place, item in enumerate(rules) if (text := as_written(item.text))}
    texts |= {place: line for place, (_, line) in enumerate(lines, len(rules))}

    def block(chosen: dict[int, str]) -> str:
        listed = (_item(chosen[at], items[at].id) for at in sorted(chosen))
        return "\n".join([OPEN, phrase("frame", zh), *listed, CLOSE])

    if (tokens := count(text := block(texts))) > budget:
        pinned = [at for at, note in enumerate(notes, len(rules)) if note.pinned]
        others = [at for at in texts if at >= len(rules) and at not in pinned]
        # Pinned notes leave just enough room for the best of the other notes.
        best = [at for at in others if pinned and notes[at - len(rules)].kind != "open_thread"][:1]
        pinned += [*(at for at in texts if at < len(playbook)), *best]
        sides = [side for side in (others, [at for at in texts if len(playbook) <= at < len(rules)]) if side]
        exact = {at for at, line in texts.items() if items[at].id in whole or "`" in line}
        texts = _choose(texts, pinned, sides, exact, lambda some: count(block(some)), budget)
        tokens = count(text := block(texts))
    if not texts:
        return Packed("", 0, [], [])
    return Packed(
        text,
        tokens,
        [rule for at, rule in enumerate(rules) if at in texts],
        [note for at, note in enumerate(notes, len(rules)) if at in texts],
    )


def _item(text: str, item_id: str) -> str:
    """The id ends the first line, so that code can follow on lines of its own."""
    first, newline, rest = (f"\n{text}" if text.lstrip().startswith("```") else text).partition("\n")
    return f"- {first} [{item_id}]{newline}{rest}"


def _choose(
    texts: dict[int, str],
    first: list[int],
    sides: list[list[int]],
    exact: set[int],
    size: Callable[[dict[int, str]], int],
    budget: int,
) -> dict[int, str]:
    """The texts to keep: after `first`, each side fills an equal share, then both use what is left.

    Counters need not be additive, so every choice is checked by counting the whole block.
    """
    chosen: dict[int, str] = {}

    def take(place: int, text: str, limit: float) -> bool:
        if fits := size({**chosen, place: text}) <= min(limit, budget):
            chosen[place] = text
        return fits

    def take_clipped(place: int, limit: float) -> None:
        low, high = max(_SHORTEST_CLIP, len(chosen.get(place, "")) + 1), len(texts[place]) - 1
        while low <= high and place not in exact:
            middle = (low + high) // 2
            if take(place, clip(texts[place], middle), limit):
                low = middle + 1
            else:
                high = middle - 1

    for place in first:
        take(place, texts[place], budget)
    share = (budget - size(chosen)) / max(len(sides), 1)
    for side in sides:
        limit = size(chosen) + share
        if not sum(take(place, texts[place], limit) for place in side):
            take_clipped(side[0], limit)
    for place in chain.from_iterable(zip_longest(*sides)):
        if place is not None and chosen.get(place) != texts[place]:
            take(place, texts[place], budget)
    for best, *_ in sides:
        if chosen.get(best) != texts[best]:
            take_clipped(best, budget)
    return chosen
