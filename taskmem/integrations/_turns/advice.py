"""Builds the advice for one request to the model.

Each block of advice that the run was sent earlier is repeated in its place, and one block is added with
whatever is new.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from taskmem._core.errors import TaskMemError
from taskmem._core.history.inject import in_system_prompt, signatures_of, without_thinking
from taskmem._core.history.parse import parse_item
from taskmem._core.history.rounds import attached, holder_of, read_rounds, rounds_of
from taskmem._core.model.messages import StateMessage
from taskmem._core.model.records import Note, Recall
from taskmem._core.storage.public import public_note
from taskmem._core.storage.schema import StoredNote
from taskmem._core.storage.transaction import Transaction
from taskmem._core.write.credit import Served, served_of
from taskmem._service.sent import Block, lines_of, more_advice, steady, text_of
from taskmem._service.service import Service
from taskmem.integrations._turns.link import Link
from taskmem.integrations._turns.runs import Key, Sent, keys_of, load, save

_IN_SYSTEM = -1
"""The turn number of a block that stands in the system prompt."""
_SHARE_OF_WINDOW = 0.2
_NOTHING = Recall([], [], [], "", 0, "none")


class Advice:
    """The advice for one request to the model: all that its run was sent before, plus at most one new block.

    `items` are the request's messages. `held_as` is set if the provider stores the earlier messages and their
    advice: it is the provider's id for them, such as a `previous_response_id`.
    """

    def __init__(self, link: Link, service: Service, items: Sequence[Any], held_as: str | None) -> None:
        self._link, self._service, self._items, self._held_as = link, service, items, held_as
        parsed = [*map(parse_item, items)]
        self._turns, self._began = rounds_of(parsed), time.time()
        self._replies = sum(bool(turn.replied) for turn in self._turns)
        self._recall, self._notes = _NOTHING, list[Note]()
        # The keys under which earlier turns may have left the run's advice, the latest first.
        self._keys = [held_key(held_as)] if held_as else keys_of(items, parsed)[::-1]
        if not held_as:
            del self._keys[1 if self._turns[-1].replied else 0]
        self.key = self._keys[0] if self._keys else None
        """The key of the history up to its last reply. None at a run's first request."""
        known = ((key, link.state.sent.get((service.scope.key, key))) for key in self._keys)
        found = next(((key, sent) for key, sent in known if sent and key.is_current(sent.at)), None)
        self.resume(*found or (None, Sent()))

    @property
    def notes(self) -> list[Note]:
        """The stored notes (such as a user's preferences) in this advice, whether new or sent earlier."""
        return list({note.id: note for note in (*self._notes, *self._recall.notes)}.values())

    @property
    def served(self) -> Served:
        """The ids and the token count of all advice in this request, in the form stored with the step."""
        new, count = served_of(self._recall), self._service.parts.count_tokens
        tokens = sum(count(text_of(block)) for block in self._sent.blocks.values())
        return new._replace(ids=[*new.ids, *(line.id for line in self._sent.lines)], tokens=tokens)

    @property
    def texts(self) -> list[str]:
        return [text_of(block) for block in self._sent.blocks.values()]

    @property
    def episodes(self) -> tuple[str, ...]:
        """The ids of the runs that are known to have had the same messages as this request, so far."""
        key = self._found
        return self._before.episodes if key and key.has_reply and (key.is_unique or key == self.key) else ()

    @property
    def may_grow(self) -> bool:
        """Whether advice can be added. Once the model's reply has begun, the prompt must not change."""
        replied = self._turns[-1].replied
        answered = self._found == self.key or any(signatures_of(self._items[at]) for at in replied)
        has_place = holder_of(self._items, self._turns, len(self._turns) - 1) is not None
        return self._link.placement == "system" or (has_place and not (replied and answered))

    async def look_up(self) -> tuple[Key | None, Sent, dict[str, Any]]:
        """Read from the store the latest advice that any process sent this run, as arguments for `resume`."""

        def read(tx: Transaction) -> tuple[Key | None, Sent, dict[str, Any]]:
            ours = self._found, self._before
            newer = self._keys[: self._keys.index(self._found) + 1] if self._found else self._keys
            key, sent = load(tx, self._service.scope, newer) or ours
            if key == self._found and sent.at <= self._before.at:
                sent = replace(self._before, episodes=tuple({*sent.episodes, *self._before.episodes}))
            return key, sent, sent.intact(tx)

        return await self._service.read(read)

    def resume(self, key: Key | None, sent: Sent, intact: Mapping[str, Any] | None = None) -> None:
        """Start from `sent`, the advice that the run got earlier, which was saved under `key`.

        If `intact` (the stored records that still exist) is given, drop advice that quotes any other record.
        """
        self._found, self._before = key, sent
        self._number = max([0, *sent.blocks]) + 1 if self._held_as else len(self._turns) - 1
        self._sent = sent if intact is None else sent.keeping(intact, self._replies)
        notes = (record for record in (intact or {}).values() if isinstance(record, StoredNote))
        self._notes = [public_note(note) for note in notes if not note.replaced_by]

    async def find(self, messages: Sequence[StateMessage], **asked: Any) -> Recall:
        """Recall advice for this request's messages. Pass the result to `add`."""
        link, blocks = self._link, self._sent.blocks
        if link.placement == "system":
            recall = await self._service.recall(messages, budget=link.budget, steady=True, **asked)
            return replace(recall, text=steady(recall.text, text_of(blocks.get(_IN_SYSTEM, ()))))
        if link.condenser:
            asked["most"] = link.condenser.max_tokens * _SHARE_OF_WINDOW
        return await more_advice(self._service, messages, [*blocks.values()], budget=link.budget, **asked)

    def add(self, recall: Recall) -> None:
        self._recall, number = recall, _IN_SYSTEM if self._link.placement == "system" else self._number
        if number == _IN_SYSTEM and recall.text != text_of(self._sent.blocks.get(_IN_SYSTEM, ())):
            self.unbind()
        blocks = {**self._sent.blocks, number: lines_of(recall.text, recall.rules)}
        self._sent = replace(self._sent, blocks={n: block for n, block in blocks.items() if text_of(block)})

    def unbind(self) -> bool:
        """Stop sending the model's earlier thinking blocks back to it, and return whether there were any.

        Providers sign those blocks, and refuse them once the text before them, such as advice, has changed.
        """
        had = any(map(signatures_of, self.history()))
        self._sent = replace(self._sent, unbound=frozenset(range(self._replies)))
        return had

    def withdraw(self) -> bool:
        """Take all advice out of the request. Return whether it had any."""
        had = bool(self._sent.blocks)
        self._recall, self._sent = _NOTHING, self._sent.keeping((), self._replies)
        return had

    def history(self) -> list[Any]:
        """Return the request's messages, less signed thinking blocks that changed advice made invalid."""
        items = list(self._items)
        for number, turn in enumerate(self._turns):
            if number in self._sent.unbound and turn.replied and not self._held_as:
                for at in range(turn.start, turn.replied[-1] + 1):
                    items[at] = without_thinking(items[at])
        return [item for item in items if item is not None]

    def placed(self, items: Sequence[Any]) -> list[Any]:
        """Return the messages with each block of advice attached to the message that it was first sent with.

        `items` is the result of `history`, which a condenser may since have shortened.
        """
        positions, placed = {id(item): at for at, item in enumerate(items)}, list(items)
        blocks, lost = dict(self._sent.blocks), list[Block]()
        for number in () if self._held_as else sorted(blocks.keys() - {_IN_SYSTEM, self._number}):
            holder = holder_of(self._items, self._turns, number)
            if holder is None or (at := positions.get(id(self._items[holder]))) is None:
                lost.append(blocks.pop(number))
            else:
                placed[at] = attached(items[at], text_of(blocks[number]))
        # Notes hold for the whole run, so they move to the new block when their message is condensed away.
        if moved := [line for block in lost for line in block if line.id[:1] == "n"]:
            frame = blocks.get(self._number) or tuple(line for line in lost[0] if not line.id)
            blocks[self._number] = (*frame[:-1], *moved, frame[-1])
        if block := blocks.pop(self._number, None):
            turns = read_rounds(items)
            if (at := holder_of(items, turns, len(turns) - 1)) is not None:
                placed[at], blocks[self._number] = attached(items[at], text_of(block)), block
        self._sent = replace(self._sent, blocks=blocks)
        return in_system_prompt(placed, text_of(blocks[_IN_SYSTEM])) if _IN_SYSTEM in blocks else placed

    def keys_after(self, reply: Sequence[Any]) -> list[Key]:
        """Return the hashes under which to save this run's advice, so that its next request can find it.

        One is of this request's messages. If there is a `reply`, another is of the messages with the reply.
        """
        if self._held_as:
            return []
        last = self._turns[-1]
        earlier = self._keys[1:] if last.replied else self._keys
        items = [*self._items[last.start :], *reply]
        request, *later = keys_of(items, [*map(parse_item, items)], earlier[0] if earlier else None)
        return [request, *[key for key in later if key.has_reply][-1:]]

    def keep(self, episode_id: str, keys: Sequence[Key], *, store: bool) -> Future[None] | None:
        """Cache the run's advice under `keys` for its next request. If `store`, write it to the store too.

        Return that write's future if another process would need the write to serve the run, or else None.
        """
        service, sent = self._service, replace(self._sent, episodes=(episode_id,), at=self._began)
        size = 1000 + sum(200 + len(line.text) for line in sent.lines)
        for key in keys:
            self._link.state.sent.put((service.scope.key, key), sent, size)
        changed = sent != self._before
        # The next turn also looks under earlier keys, so one that is unique to the run spares this write.
        findable = self._found and self._found.is_unique and self._before.episodes == sent.episodes
        findable = findable and all(key.is_unique for key in keys)
        if not (store and keys) or service.parts.db.read_only or (findable and not changed):
            return None

        async def write() -> None:
            with suppress(TaskMemError):  # The step's own write reports a store that fails.
                await service.parts.db.write(lambda tx: save(tx, service.scope, keys, sent))

        written = self._link.backlog.write([f"sent {episode_id}"], write)
        return written if changed or self._held_as else None


def held_key(name: str) -> Key:
    """Return the key for saving a run's advice when the provider stores the messages under the id `name`."""
    return Key(f"held {name}")
