"""Builds the block: as many rules, quotes and notes as fit a hard token budget."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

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
"""The share of the budget that the distiller may fill, and that a playbook gets if it doesn't fit whole."""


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
    """Return the block of the items that fit. Give each list with its best item first.

    Pinned notes get room first, then the playbook. The other notes and the quotes in `rules` share the rest.
    Only those can be clipped, and not if they hold code or their id is in `whole`. A playbook that fits is
    listed oldest rule first, so that it reads the same for any request.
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
        quotes = [at for at in texts if len(playbook) <= at < len(rules)]
        clippable = {at for at, line in texts.items() if items[at].id not in whole and "`" not in line}
        choice = _Choice(texts, clippable, lambda some: count(block(some)))
        for place in (*pinned, *(at for at in texts if at < len(playbook)), *best):
            choice.take(place, texts[place], budget)
        choice.fill(others, (budget + choice.size(choice.chosen)) // 2 if quotes else 0)
        choice.fill(quotes, budget)
        choice.fill(others, budget)
        texts = choice.chosen
        tokens = count(text := block(texts))
    if not texts:
        return Packed("", 0, [], [])
    served_notes = [note for at, note in enumerate(notes, len(rules)) if at in texts]
    return Packed(text, tokens, [rule for at, rule in enumerate(rules) if at in texts], served_notes)


def _item(text: str, item_id: str) -> str:
    """Return an item as `- text [id]`. The id ends the first line, so code can follow on lines of its own."""
    first, newline, rest = (f"\n{text}" if text.lstrip().startswith("```") else text).partition("\n")
    return f"- {first} [{item_id}]{newline}{rest}"


@dataclass
class _Choice:
    """The texts chosen for a block, by position. `size` counts a whole block, as counts don't add up."""

    texts: dict[int, str]
    clippable: set[int]
    size: Callable[[dict[int, str]], int]
    chosen: dict[int, str] = field(default_factory=dict)

    def take(self, place: int, text: str, limit: int) -> bool:
        if fits := self.chosen.get(place) == text or self.size({**self.chosen, place: text}) <= limit:
            self.chosen[place] = text
        return fits

    def fill(self, places: list[int], limit: int) -> None:
        """Take each text that fits whole. If none does, take as much of the first as fits."""
        if sum(self.take(place, self.texts[place], limit) for place in places):
            return
        for place in self.clippable.intersection(places[:1]):
            low, high = max(_SHORTEST_CLIP, len(self.chosen.get(place, "")) + 1), len(self.texts[place]) - 1
            while low <= high:
                middle = (low + high) // 2
                fits = self.take(place, clip(self.texts[place], middle), limit)
                low, high = (middle + 1, high) if fits else (low, middle - 1)
