"""Turns the caller's messages into a `History`: secrets redacted, and each reply of the agent a step."""

import functools
import hashlib
import json
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from taskmem._core.model.messages import (
    AssistantMessage,
    Context,
    Situation,
    StateMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    calls_of,
    context_before,
    message_with,
    pair_results,
    render,
    situation_of,
    speaker_of,
)
from taskmem._core.model.scope import Scope
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.frame import blocks_in, ids_at_end, plain, split_block
from taskmem._core.text.redact import MOST_SECRETS, redacted, safe, without_secrets
from taskmem._core.text.strings import clean, clip, digest, make_id


class _Prepared(NamedTuple):
    """The result of redacting one message, which is cached since a run is sent again at every step."""

    instead: tuple[StateMessage, ...] | None
    """None if the message is stored unchanged. Otherwise the message to store instead, or no message."""
    identity: bytes
    served: list[str]
    secrets: frozenset[str] = frozenset()


# Keyed by a hash, so that a message which needs no change costs the cache a few bytes, however long it is.
_PREPARED: Memo[tuple[int, int, int], _Prepared] = Memo(64_000_000)
_LEAST_COST = 3200  # So it holds at most 20,000 messages.
_step_id = functools.lru_cache(maxsize=8192)(make_id)


@dataclass(frozen=True)
class History:
    """A run's messages with secrets and taskmem's advice removed.

    Each assistant message is a step: step `n` is `messages[actions[n]]`.
    """

    messages: list[StateMessage]
    digests: list[str]
    """`digests[i]` is a hash of `messages[:i]`, in which system messages do not count."""
    actions: list[int]
    step_ids: list[str]
    start: int
    """How many system messages lead the history."""
    first_user: int
    served: list[str]
    """The ids of the rules, notes and quotes in the advice blocks that were taken out."""
    secrets: frozenset[str] = frozenset()
    """The values that were redacted, so that they can also be removed from the run's stored steps."""
    advice: Sequence[str] = ()
    """The text of the advice blocks that were taken out."""

    @property
    def prompt(self) -> Sequence[StateMessage]:
        return self.messages[: self.start]

    @property
    def opening(self) -> str:
        """A hash of the run's task. Once a user has spoken, it stays the same as the run grows."""
        return digest(self.task(len(self.messages)))

    @property
    def greetings(self) -> int:
        """How many steps come before the first user message, if there is one."""
        return bisect(self.actions, self.first_user) if self.first_user < len(self.messages) else 0

    @property
    def tail(self) -> Sequence[StateMessage]:
        """The messages after the agent's last reply. With no reply yet, all but the system prompt."""
        return self.messages[self.actions[-1] + 1 if self.actions else self.start :]

    @property
    def upcoming(self) -> int:
        """The index of the agent's next reply, or of its last reply if no message has come since."""
        observed = any(message.role != "system" for message in self.tail)
        return len(self.actions) if observed or not self.actions else len(self.actions) - 1

    @property
    def request_step(self) -> int:
        """The number of the first step after the user's latest message."""
        asked = (n for n in range(self.upcoming, 0, -1) if any(m.role == "user" for m in self.lead(n)))
        return next(asked, 0)

    def until(self, step: int) -> "History":
        """Return the history as it was before a step."""
        end = self.position(step)
        return replace(
            self,
            messages=self.messages[:end],
            digests=self.digests[: end + 1],
            actions=self.actions[:step],
            step_ids=self.step_ids[:step],
            first_user=min(self.first_user, end),
        )

    def task(self, position: int) -> str:
        """Return the first user message, or the system prompt if no user has spoken before `position`."""
        if self.first_user < position:
            return self.messages[self.first_user].content
        return "\n".join(message.content for message in self.prompt)

    def before(self, step: int) -> str:
        """Return a hash of the messages before a step, with the system prompt only if no user spoke yet."""
        position = self.position(step)
        known = self.digests[position]
        return known if self.first_user < position else digest(known, self.task(position))

    def position(self, step: int) -> int:
        return self.actions[step] if step < len(self.actions) else len(self.messages)

    def lead(self, step: int) -> tuple[StateMessage, ...]:
        """Return the messages that the agent received between its reply `step` and the reply before."""
        return tuple(self.messages[self.actions[step - 1] + 1 if step else self.start : self.position(step)])

    def results(self, step: int) -> tuple[StateMessage, ...]:
        return tuple(message for message in self.lead(step + 1) if message.role == "tool")

    def context(self, step: int) -> Context:
        position = self.position(step)
        return context_before(self.messages, position, self.task(position))

    def situation(self, step: int) -> Situation:
        return situation_of(self.context(step), self.lead(step))

    def through(self, step: int) -> list[StateMessage]:
        """Return the messages that a critic needs to judge a step: all those before the agent's next reply.

        Each tool result is given the name of its tool.
        """
        return name_results(self.messages[: self.position(step + 1)])


def read_history(parsed: Sequence[StateMessage], scope: Scope, max_chars: int) -> History:
    """Build a run's `History`: redact secrets, clip messages to `max_chars`, and remove taskmem's advice.

    A step's id is a hash of the scope (the user and project) and the messages up to that step, so the same
    messages always give the same ids.
    """
    messages: list[StateMessage] = []
    served: list[str] = []
    advice: list[str] = []
    found: list[str] = []
    chain = hashlib.blake2b(scope.namespace.encode(), digest_size=16)
    digests = [chain.hexdigest()]
    for original in parsed:
        key = (hash(original), len(original.content), max_chars)
        if (prepared := _PREPARED.get(key)) is None:
            prepared = _prepare(original, max_chars)
            size = sum(len(render(message)) for message in prepared.instead or ())
            _PREPARED.put(key, prepared, max(_LEAST_COST, size))
        instead, identity, ids, secrets = prepared
        found += secrets
        served += ids
        advice += blocks_in(original.content) if ids else ()
        for message in (original,) if instead is None else instead:
            messages.append(message)
            chain.update(identity)
            digests.append(chain.hexdigest())
    if secrets := frozenset([*dict.fromkeys(found)][:MOST_SECRETS]):
        messages = [message_with(each, lambda text: without_secrets(text, secrets)) for each in messages]
    roles = [message.role for message in messages]
    actions = [position for position, role in enumerate(roles) if role == "assistant"]
    start = next((position for position, role in enumerate(roles) if role != "system"), len(roles))
    first_user = roles.index("user") if "user" in roles else len(roles)
    prompt = digest(*(m.content for m in messages[:start])) if actions and actions[0] < first_user else ""
    step_ids = [_step_id("s", digests[at + 1], prompt if at < first_user else "") for at in actions]
    return History(messages, digests, actions, step_ids, start, first_user, served, secrets, advice)


def name_results(messages: Sequence[StateMessage]) -> list[StateMessage]:
    """Return the messages with each tool result named after the call that it answers."""
    named = list(messages)
    turns: list[tuple[Sequence[ToolCall], dict[int, ToolMessage]]] = [((), {})]
    for position, message in enumerate(messages):
        if isinstance(message, AssistantMessage):
            turns.append((message.tool_calls, {}))
        elif isinstance(message, ToolMessage):
            turns[-1][1][position] = message
    for calls, results in turns:
        pairs = pair_results(calls, list(results.values()))
        for (position, result), call in zip(results.items(), pairs, strict=True):
            if call is not None and not result.name:
                named[position] = replace(result, name=calls[call].name)
    return named


def _prepare(original: StateMessage, max_chars: int) -> _Prepared:
    text, role = original.content, original.role
    served = ids_at_end(text) if role == "tool" else [] if role == "assistant" else split_block(text)[1]
    text, secrets = redacted(clean(plain(text, result=role == "tool")))
    calls = []
    for call in calls_of(original):
        arguments, more = redacted(clean(plain(call.arguments)))
        calls.append(ToolCall(safe(call.name), arguments, clean(call.id)))
        secrets |= more
    if original.content and not (text or calls or role == "tool"):
        return _Prepared((), b"", served)
    # Call ids are left out: they differ between shapes and between runs that did the same thing.
    parts = [part for call in calls for part in (call.name, _sorted_keys(call.arguments))]
    # So is an agent's name, which its framework adds to a reply that we have already stored.
    parts += [speaker_of(original)] if role == "user" and speaker_of(original) else []
    identity = b"" if original.role == "system" else digest(original.role, text.strip(), *parts).encode()
    message = replace(original, content=clip(text, max_chars))
    if isinstance(message, UserMessage | AssistantMessage):
        message = replace(message, name=safe(message.name))
    if isinstance(message, AssistantMessage):
        kept = tuple(replace(call, arguments=clip(call.arguments, max_chars)) for call in calls)
        message = replace(message, tool_calls=kept)
    elif isinstance(message, ToolMessage):
        message = replace(message, tool_call_id=clean(message.tool_call_id), name=safe(message.name))
    return _Prepared(None if message == original else (message,), identity, served, secrets)


def _sorted_keys(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments
