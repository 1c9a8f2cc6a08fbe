"""Recognises a run by its messages, and saves the advice that the run was sent.

The caller's messages never hold the advice, and any worker may get a run's next request. So the advice is
saved under a hash of the messages. Each line of advice is stored separately, so that it can be deleted when
the rule, note or step that it quotes is forgotten.
"""

import json
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from taskmem._core.history.inject import signatures_of
from taskmem._core.history.rounds import rounds_of
from taskmem._core.model.messages import StateMessage, calls_of
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.memo import Memo
from taskmem._core.storage.lookup import records_of
from taskmem._core.storage.schema import StoredState
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.replies import without_reasoning
from taskmem._core.text.strings import digest
from taskmem._service.sent import Block, Line, text_of

_PROMPT_CACHE_SECONDS = 3600
_RENEWAL_SECONDS = 86_400


class Key(NamedTuple):
    """Identifies a run by hashes of its messages' text, its tool calls' ids and its last thinking signatures.

    If `has_reply` is false, the hashes leave out the model's last reply. Such a key still finds the run when
    the application has edited that reply.
    """

    words: str
    call_ids: str = ""
    signatures: str = ""
    has_reply: bool = True

    @property
    def is_unique(self) -> bool:
        """Whether only one run can have this key: it hashes call ids or signatures, and not just text."""
        return bool(self.call_ids or self.signatures)

    def is_current(self, saved_at: float) -> bool:
        """Whether advice that was saved under this key at `saved_at` should still be used.

        A key that hashes only a request's text may match another run. Its advice is reused only for an hour,
        while the provider may still have that request in its prompt cache.
        """
        return self.has_reply or self.is_unique or time.time() - saved_at < _PROMPT_CACHE_SECONDS


@dataclass(frozen=True)
class Sent:
    """The advice sent to a run up to the time `at`. `blocks` maps a request's number to its lines of advice.

    `unbound` lists the replies whose thinking blocks can no longer be resent, as earlier advice has changed.
    `episodes` are the ids of the last two runs that had the same messages.
    """

    blocks: Mapping[int, Block] = field(default_factory=dict)
    unbound: frozenset[int] = frozenset()
    episodes: tuple[str, ...] = field(default=(), compare=False)
    at: float = field(default=0.0, compare=False)

    @property
    def lines(self) -> list[Line]:
        return [line for block in self.blocks.values() for line in block if line.id]

    def intact(self, tx: Transaction) -> dict[str, Any]:
        """Return, by id, the records quoted in this advice that have not since been deleted or redacted."""
        records = records_of(tx, [name for line in self.lines for name in line.quotes])
        return {name: record for name, record in records.items() if record.scrubbed <= self.at}

    def keeping(self, ids: Collection[str], turns: int) -> "Sent":
        """Return a copy of this advice without the lines that quote a record whose id is not in `ids`.

        `turns` counts the model's replies so far. Dropping a line breaks the signatures on the thinking in
        later replies, so the copy lists those replies in `unbound`, and their thinking is not resent.
        """
        left = {
            number: tuple(line for line in block if line.text and all(n in ids for n in line.quotes))
            for number, block in self.blocks.items()
        }
        first = min((number for number in left if left[number] != self.blocks[number]), default=turns)
        blocks = {number: block for number, block in left.items() if text_of(block)}
        return replace(self, blocks=blocks, unbound=self.unbound.union(range(max(first, 0), turns)))


class WaitingRuns:
    """The runs that this process has answered and that have sent no further request yet.

    Only one request can continue a run. A second one with the same history is a regenerated answer.
    """

    def __init__(self) -> None:
        self._seen: Memo[Key, bool] = Memo(10_000)
        self._by_words: Memo[str, dict[str, Key]] = Memo(10_000)
        self._lock = threading.Lock()

    def add(self, key: Key, episode_id: str) -> None:
        with self._lock:
            self._seen.put(key, True)
            newest = list((self._by_words.get(key.words) or {}).items())[-255:]
            self._by_words.put(key.words, dict([*newest, (episode_id, key)]))

    def find(self, key: Key) -> tuple[bool, dict[str, Key]]:
        """Return whether this process has seen `key` before, and the runs that its request may continue.

        Those are the waiting runs whose messages have the same text, as a dict from a run's id to its key.
        """
        with self._lock:
            seen = bool(self._seen.get(key))
            self._seen.put(key, True)
            return seen, dict(self._by_words.get(key.words) or {})

    def take(self, key: Key, episode_id: str) -> bool:
        """Remove a run from the runs that await a next request, and return whether it was under `key`."""
        with self._lock:
            return (self._by_words.get(key.words) or {}).pop(episode_id, None) is not None


def answers_only(messages: Sequence[StateMessage]) -> list[StateMessage]:
    """Return the messages without `<think>` text. Critics must not weigh it, and clients often drop it."""
    return [
        replace(message, content=without_reasoning(message.content))
        if message.role == "assistant" and "<" in message.content
        else message
        for message in messages
    ]


def keys_of(
    items: Sequence[Any], parsed: Sequence[Sequence[StateMessage]], before: Key | None = None
) -> list[Key]:
    """Return a `Key` (hashes of the conversation so far) after each request and each reply in `items`.

    `parsed` has each item in taskmem's classes. If they continue a conversation, `before` is its last key.
    """
    parsed = [*map(answers_only, parsed)]

    def said(positions: Sequence[int]) -> Iterator[str]:
        for message in (message for at in positions for message in parsed[at]):
            # A system prompt may change during a run, so it counts only where no user has spoken.
            if message.role != "system" or len(positions) == 1:
                yield from (message.role, message.content.strip())
                yield from (part for call in calls_of(message) for part in (call.name, call.arguments))

    keys = [before or Key("")]
    for turn in rounds_of(parsed):
        request = Key(digest(keys[-1].words, *said(turn.asked)), keys[-1].call_ids, has_reply=False)
        keys.append(request)
        if turn.replied:
            ids = [
                call.id for at in turn.replied for each in parsed[at] for call in calls_of(each) if call.id
            ]
            signatures = [signature for at in turn.replied for signature in signatures_of(items[at])]
            call_ids = digest(request.call_ids, *ids) if ids else request.call_ids
            words = digest(request.words, *said(turn.replied))
            keys.append(Key(words, call_ids, digest(*signatures) if signatures else ""))
    return keys[1:]


def load(tx: Transaction, scope: Scope, keys: Sequence[Key]) -> tuple[Key, Sent] | None:
    """Return the first of the keys that has saved advice, with that advice, or None if none has.

    A line of advice that has since been deleted comes back with empty text.
    """
    rows = tx.get(StoredState, [_row(scope, *key[:3]) for key in keys])
    for key in keys:
        if (row := rows.get(_row(scope, *key[:3]))) and key.is_current(row.created):
            saved = json.loads(row.value)
            found = tx.get(StoredState, [name for _, names in saved["blocks"] for name in names])
            values = {name: json.loads(line.value) for name, line in found.items()}
            lines = {name: Line(text, tuple(quotes)) for name, (text, quotes) in values.items()}
            blocks = {turn: tuple(lines.get(n, Line("")) for n in names) for turn, names in saved["blocks"]}
            return key, Sent(blocks, frozenset(saved["unbound"]), tuple(saved["episodes"]), row.created)
    return None


def save(tx: Transaction, scope: Scope, keys: Sequence[Key], sent: Sent) -> None:
    """Store the advice that a run was sent under each of the keys, for the run's next request to find.

    Each line is stored once for all runs, and written again after a day so that it does not expire in use.
    """
    lines = {line: _row(scope, line.text, *line.quotes) for block in sent.blocks.values() for line in block}
    names = [_row(scope, *key[:3]) for key in keys]
    stored, intact = tx.get(StoredState, [*lines.values(), *names]), sent.intact(tx)
    state: dict[str, Any] = {"scope": scope, "created": sent.at}
    for line, name in lines.items():
        due = name not in stored or sent.at - stored[name].created > _RENEWAL_SECONDS
        if due and intact.keys() >= set(line.quotes):
            value = json.dumps(line, ensure_ascii=False)
            tx.put(StoredState(id=name, episode_id="", about=line.id, value=value, **state))
    blocks = [(turn, [lines[line] for line in block]) for turn, block in sent.blocks.items()]
    for name in names:
        others = json.loads(stored[name].value)["episodes"] if name in stored else []
        episodes = [*(other for other in others if other not in sent.episodes), *sent.episodes][-2:]
        saved = {"blocks": blocks, "unbound": sorted(sent.unbound), "episodes": episodes}
        tx.put(StoredState(id=name, episode_id=episodes[-1], value=json.dumps(saved), **state))


def _row(scope: Scope, *parts: str) -> str:
    return "t" + digest(scope.key, "sent", *parts)
