"""One request's advice: the blocks that its run was sent, in their places, and one more for what is new."""

import operator
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from taskmem._core.errors import TaskMemError
from taskmem._core.history.inject import in_system_prompt, signatures_of, without_thinking
from taskmem._core.history.rounds import attached, holder_of, read_rounds
from taskmem._core.model.messages import StateMessage
from taskmem._core.model.records import Note, Recall
from taskmem._core.storage.lookup import records_of
from taskmem._core.storage.public import public_note
from taskmem._core.storage.schema import Credited, StoredNote
from taskmem._core.storage.transaction import Transaction
from taskmem._core.write.credit import Served, served_of
from taskmem._service.sent import (
    NOTHING,
    Block,
    lines_of,
    more_advice,
    steady,
    text_of,
)
from taskmem._service.service import Service
from taskmem.integrations._turns.link import Link
from taskmem.integrations._turns.replay import IN_SYSTEM, LOOK_BACK, Key, Sent, Trail, is_usable, load, save

Found = tuple[Key, Sent] | None

_SHARE_OF_WINDOW = 0.2


class Advice:
    """`behind` names the earlier messages if the provider holds them, and with them the earlier blocks."""

    def __init__(
        self, link: Link, service: Service, items: Sequence[Any], trail: Trail, behind: str | None
    ) -> None:
        self._link, self._service, self._items, self._behind = link, service, items, behind
        self.trail, self._number = trail, trail.number
        self._keys = [Key(f"held {behind}")] if behind else trail.earlier()
        self._has_place = holder_of(items, trail.rounds, trail.number) is not None
        self._began = time.time()
        self.recall: Recall = NOTHING
        self.sent: Sent = Sent()
        self._notes: list[Note] = []
        known = ((key, link.conversations.sent.get((service.scope.key, key.name))) for key in self._keys)
        self._adopt(next(((key, sent) for key, sent in known if sent and is_usable(key, sent)), None))

    @property
    def notes(self) -> list[Note]:
        """The notes that the model can see."""
        return list({note.id: note for note in (*self._notes, *self.recall.notes)}.values())

    @property
    def served(self) -> Served:
        new, count = served_of(self.recall), self._service.parts.count_tokens
        tokens = sum(count(text_of(block)) for block in self.sent.blocks.values())
        return new._replace(ids=[*new.ids, *(line.id for line in self.sent.lines)], tokens=tokens)

    @property
    def texts(self) -> list[str]:
        """The blocks that go into this request."""
        return [text_of(block) for number, block in self.sent.blocks.items() if self._is_here(number)]

    @property
    def episodes(self) -> tuple[str, ...]:
        """The episodes that are known to have stood where this history stands."""
        key, sent = self._found or (None, Sent())
        return sent.episodes if key and key.exact and (key.own or key == self._keys[0]) else ()

    @property
    def may_continue(self) -> bool:
        return bool(self._keys)

    @property
    def may_grow(self) -> bool:
        """Whether this round can take a block. One that was answered in part must stay as it was sent."""
        if self._link.placement == "system":
            return True
        replied = self.trail.rounds[-1].replied
        answered = replied and self._found and self._found[0] == self._keys[0]
        return self._has_place and not answered and not any(signatures_of(self._items[at]) for at in replied)

    async def look_up(self) -> tuple[Found, dict[str, Credited]]:
        """What any worker last sent this run, and those of the records that it quotes which still exist."""
        mine = self._found

        def read(tx: Transaction) -> tuple[Found, dict[str, Credited]]:
            keys = self._keys[: self._keys.index(mine[0]) + 1] if mine else self._keys
            found = load(tx, self._service.scope, keys) or mine
            if mine and found and found[0] == mine[0] and found[1].saved <= mine[1].saved:
                episodes = tuple(dict.fromkeys((*found[1].episodes, *mine[1].episodes)))
                found = mine[0], replace(mine[1], episodes=episodes)
            return found, records_of(tx, found[1].quoted if found else ())

        return await self._service.parts.db.read(read)

    def resume(self, found: Found, alive: dict[str, Credited]) -> None:
        """Take what `look_up` gave. Forgetting outranks the prefix."""
        self._adopt(found)
        self.sent = self.sent.keeping(self.sent.unchanged(alive), self._replies)
        notes = (record for record in alive.values() if isinstance(record, StoredNote))
        self._notes = [public_note(note) for note in notes if not note.replaced_by]

    async def find(self, messages: Sequence[StateMessage], **asked: Any) -> Recall:
        """What memory offers for this round."""
        service, budget = self._service, self._link.budget
        if self._link.placement == "system":
            recall = await service.recall(messages, budget=budget, steady=True, **asked)
            recall = replace(recall, text=steady(recall.text, text_of(self.sent.blocks.get(IN_SYSTEM, ()))))
        else:
            earlier, condenser = list(self.sent.blocks.values()), self._link.condenser
            asked |= {"most": condenser.max_tokens * _SHARE_OF_WINDOW} if condenser else {}
            recall = await more_advice(service, messages, earlier, budget=budget, **asked)
        return recall

    def add(self, recall: Recall) -> None:
        """Take what `find` gave."""
        block = lines_of(recall.text, recall.rules) if recall.text else ()
        self.recall, number = recall, IN_SYSTEM if self._link.placement == "system" else self._number
        if number == IN_SYSTEM and text_of(block) != text_of(self.sent.blocks.get(IN_SYSTEM, ())):
            self.unbind()
        blocks = {**self.sent.blocks, number: block}
        self.sent = replace(self.sent, blocks={n: lines for n, lines in blocks.items() if lines})

    def unbind(self) -> bool:
        """Leave out all thinking so far, now and in later turns. True if the request had any left."""
        had = any(map(signatures_of, self.history()))
        self.sent = replace(self.sent, unbound=frozenset(range(self._replies)))
        return had

    def withdraw(self) -> None:
        """Take all advice out, as the request is too long with it."""
        self.recall, self.sent = NOTHING, self.sent.keeping((), self._replies)

    def history(self) -> Sequence[Any]:
        """The caller's items, without the thinking that a change of ours has made invalid."""
        rounds, items = self.trail.rounds, list(self._items)
        for number in () if self._behind else self.sent.unbound.intersection(range(len(rounds))):
            for at in range(rounds[number].start, max(rounds[number].replied, default=-1) + 1):
                items[at] = without_thinking(items[at])
        return [item for item in items if item is not None]

    def placed(self, items: Sequence[Any]) -> list[Any]:
        """`history`, or what a condenser has left of it, with each block on the message that it came with."""
        places, placed = {id(item): at for at, item in enumerate(items)}, list(items)
        blocks, lost = dict(self.sent.blocks), list[Block]()
        for number in sorted(filter(self._is_here, blocks.keys() - {IN_SYSTEM, self._number})):
            held = holder_of(self._items, self.trail.rounds, number)
            if held is None or (at := places.get(id(self._items[held]))) is None:
                lost.append(blocks.pop(number))
            else:
                placed[at] = attached(items[at], text_of(blocks[number]))
        # Notes hold for the whole run, so they move on when their message is condensed away.
        if moved := [line for block in lost for line in block if line.id[:1] == "n"]:
            frame = blocks.get(self._number) or tuple(line for line in lost[0] if not line.id)
            blocks[self._number] = (*frame[:-1], *moved, frame[-1])
        if block := blocks.pop(self._number, None):
            same = len(items) == len(self._items) and all(map(operator.is_, items, self._items))
            rounds = self.trail.rounds if same else read_rounds(items)
            if (at := holder_of(items, rounds, len(rounds) - 1)) is not None:
                placed[at], blocks[self._number] = attached(items[at], text_of(block)), block
        self.sent = replace(self.sent, blocks=blocks)
        return in_system_prompt(placed, text_of(blocks[IN_SYSTEM])) if IN_SYSTEM in blocks else placed

    def keep(self, episode_id: str, after: Trail | None, names: Sequence[str] = ()) -> Future[None] | None:
        """Leave this round's advice for the next. Returns the write, if that round must not overtake it.

        `after` is the history with the reply, if one came. The provider holds it under `names`.
        """
        key, before = self._found or (Key(""), Sent())
        sent = replace(self.sent, episodes=(episode_id,), saved=self._number, at=self._began)
        keys = [] if self._behind else [self.trail.request, *(after.earlier()[:1] if after else ())]
        keys += [Key(f"held {name}") for name in names if sent.blocks]
        same = (sent.blocks, sent.unbound) == (before.blocks, before.unbound)
        due = not (same and key.own and before.episodes == sent.episodes) or bool(names and sent.blocks)
        if not due and self._number - before.saved < LOOK_BACK - 1:
            sent, after = replace(sent, saved=before.saved), None
        size = 1000 + sum(200 + len(line.text) for line in sent.lines)
        for each in keys:
            self._link.conversations.sent.put((self._service.scope.key, each.name), sent, size)
        if after is None or not keys or self._service.parts.db.read_only:
            return None

        async def store() -> None:
            with suppress(TaskMemError):  # The step's own write reports a store that fails.
                await self._service.parts.db.write(lambda tx: save(tx, self._service.scope, keys, sent))

        written = self._link.backlog.write([f"sent {episode_id}"], store)
        return None if same and not (names and sent.blocks) else written

    @property
    def _replies(self) -> int:
        return self.trail.number + bool(self.trail.rounds[-1].replied)

    def _adopt(self, found: Found) -> None:
        self._found = found
        self.sent = found[1] if found else Sent()
        if self._behind and found:
            self._number = self.sent.saved + 1

    def _is_here(self, number: int) -> bool:
        return not self._behind or number in (IN_SYSTEM, self._number)
