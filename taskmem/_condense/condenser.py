"""The condenser: `condense`, stage by stage."""

import copy
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import anyio
from anyio import to_thread

from taskmem._condense.layout import Layout
from taskmem._condense.lookup import passages
from taskmem._condense.progress import Progress, load, save
from taskmem._condense.protect import Pinned, pinned_turns, spared_turns, task_turns
from taskmem._condense.summary import SMALLEST_WINDOW, Summariser
from taskmem._condense.turns import Scales, Turn, read_turns
from taskmem._core.errors import ContextError, InputError, RemovedError, TaskMemError
from taskmem._core.history.inject import check_editable
from taskmem._core.history.parse import as_list
from taskmem._core.model.protocols import ChatClient, TokenCounter
from taskmem._core.model.scope import check_name
from taskmem._core.runtime.log import logger, warn
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.tokens import estimate_tokens
from taskmem._memory import TaskMem, service_of

Runner: TypeAlias = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]

_REMEMBERED_CHARS = 16_000_000
_USER_SHARE = 3
"""The user's earlier messages may take a third of the room that the protected ones leave."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Condensation:
    """What `on_condense` is told. Token counts include tools and reserved room.

    `messages` counts those that left the list just now, and `calls` the LLM calls made for it. `truncated`
    says that the summariser failed; `clipped`, that the newest message was too long to keep whole.
    """

    tokens_before: int
    tokens_after: int
    messages: int
    summary: str
    calls: int
    truncated: bool
    clipped: bool
    episode_id: str | None


class Condenser:
    """Keeps a history within `max_tokens` by folding its oldest messages into one rolling summary.

    One condenser can serve any number of conversations at once.

    Args:
        chat_client: The LLM that writes the summary.
        max_tokens: The most that a request may take: the context window less room for the reply.
        threshold: The share of `max_tokens` above which a history is condensed.
        fraction: How much of the condensable tokens goes into the summary, oldest first.
        summary_words: The most words in the summary. A Chinese character counts as a word.
        summarizer_tokens: The context window of `chat_client`, if it is not `max_tokens`.
        timeout: Seconds to wait for each of its answers.
        memory: Keeps summaries across restarts, and episodes for `look_up`.
        on_condense: A function, async or not, that is given each `Condensation`.
        count_tokens: Replaces the built-in estimate of a text's tokens.
        zh_mode: Chinese prompts and framing.
    """

    def __init__(
        self,
        chat_client: ChatClient,
        max_tokens: int,
        *,
        threshold: float = 0.9,
        fraction: float = 0.75,
        summary_words: int = 200,
        summarizer_tokens: int | None = None,
        timeout: float = 120.0,
        memory: TaskMem | None = None,
        on_condense: Callable[[Condensation], object] | None = None,
        count_tokens: TokenCounter | None = None,
        zh_mode: bool = False,
    ) -> None:
        if not callable(getattr(chat_client, "create", None)):
            raise InputError("Condenser needs a chat client, such as OpenAIChatClient(model=...).")
        _check_whole("max_tokens", max_tokens, 1)
        _check_whole("summary_words", summary_words, 1)
        if summarizer_tokens is not None:
            _check_whole("summarizer_tokens", summarizer_tokens, SMALLEST_WINDOW)
        for name, value, most in (
            ("threshold", threshold, 1),
            ("fraction", fraction, 1),
            ("timeout", timeout, 86_400),
        ):
            if not isinstance(value, int | float) or not 0 < value <= most:
                raise InputError(f"{name} must be a number above 0 and at most {most}, not {value!r}.")
        for name, function in ("on_condense", on_condense), ("count_tokens", count_tokens):
            if function is not None and not callable(function):
                raise InputError(f"{name} must be a function, not a {type(function).__name__}.")
        self.max_tokens = max_tokens
        self._threshold, self._fraction, self._window = threshold, fraction, summarizer_tokens
        self._memory, self._on_condense = _checked(memory), on_condense
        self._scales = Scales(count_tokens or estimate_tokens, max_tokens)
        self._summariser = Summariser(chat_client, self._scales.count, summary_words, timeout, zh_mode)
        self._progress: Memo[str, Progress] = Memo(_REMEMBERED_CHARS)
        self._busy: dict[tuple[int, str], anyio.Event] = {}
        self._read: Runner = lambda work: work()
        self._write: Runner = lambda work: work()

    def count(self, messages: Iterable[Any], *, tools: Any = None) -> int:
        """The tokens that these messages and tool schemas count for against `max_tokens`."""
        turns = read_turns(as_list(messages), self._scales, "")
        return sum(turn.tokens for turn in turns) + self._scales.tools(tools)

    async def condense(
        self,
        messages: Iterable[Any],
        *,
        tools: Any = None,
        task: Any = None,
        pinned: Pinned = None,
        reserve: int = 0,
        max_tokens: int | None = None,
        memory: TaskMem | None = None,
        episode_id: str | None = None,
    ) -> list[Any]:
        """A new list that fits, in the shape given. ContextError if the protected messages alone do not.

        Args:
            messages: The whole history, or an earlier result with more messages after it.
            tools: The request's tool schemas, which count toward the limit.
            task: The message that began the present work: itself, its position or its text.
            pinned: Messages to keep whole, their positions, or a function that picks them.
            reserve: Tokens to leave free, as for a block that is injected afterwards.
            max_tokens: Another limit for this call, as for a retry after an overflow.
            memory: A view to use in place of the condenser's own memory.
            episode_id: The episode in which `look_up` will find what is condensed away.
        """
        items, memory = as_list(messages), _checked(memory) or self._memory
        limit = self.max_tokens if max_tokens is None else _check_whole("max_tokens", max_tokens, 1)
        beside = self._scales.tools(tools) + _check_whole("reserve", reserve, 0)
        if episode_id is not None:
            check_name("episode_id", episode_id)
        check_editable(items)
        turns = await to_thread.run_sync(
            read_turns, items, self._scales, service_of(memory).scope.key if memory else ""
        )
        layout, tasks = self._layout(turns, items, task, pinned, limit, beside)
        # Once condensed, a history stays so, even if it would now fit: else its prefix would change back.
        if sum(turn.tokens for turn in turns) <= layout.near and not 0 < self._known(turns).seen <= len(
            turns
        ):
            return items
        async with self._alone(turns[-1].chain):
            progress = await self._find(turns, layout, memory)
            if task is None:  # Nor does a new guess at the task bring a message back.
                folded = {n for n in tasks if n < progress.cut and n not in progress.kept}
                layout = replace(layout, protected=layout.protected - folded)
            before, calls, gone = layout.size(progress), 0, list[int]()
            if before > layout.near:
                due = [
                    n for n in layout.next_cut(progress, self._fraction)[1] if task is None or n > tasks[0]
                ]
                spared = spared_turns(turns, due, layout.free // _USER_SHARE)
                sparing = replace(layout, protected=layout.protected | spared)
                cut, gone = sparing.next_cut(progress, self._fraction)
            if gone:
                window = self._window or max(limit, SMALLEST_WINDOW)
                goal = "".join(turns[n].request for n in tasks)
                sparing = replace(sparing, summariser=self._metered(memory))
                progress, calls = await self._fold(sparing, progress, cut, gone, goal, window)
                self._remember(progress)
        if gone and memory:
            await self._write(lambda: _save(memory, turns, progress, episode_id))
        result, clipped = await to_thread.run_sync(layout.build, progress, items)
        if gone or clipped:
            await self._report(
                Condensation(
                    tokens_before=before + beside,
                    tokens_after=self._scales.items(result) + beside,
                    messages=sum(len(turns[n].items) for n in gone),
                    summary=progress.summary,
                    calls=calls,
                    truncated=bool(progress.owed),
                    clipped=clipped,
                    episode_id=episode_id,
                )
            )
        return result

    async def look_up(
        self, query: str, *, episode_id: str, memory: TaskMem | None = None, limit: int = 5
    ) -> list[str]:
        """Passages of an episode that hold the query's words, best first. No LLM is called."""
        if (memory := _checked(memory) or self._memory) is None:
            raise InputError("look_up reads a stored episode. Give the Condenser a TaskMem as memory=.")
        if not isinstance(query, str):
            raise InputError(f"query must be text, not a {type(query).__name__}.")
        episode = await memory.episode(episode_id)
        return await to_thread.run_sync(passages, episode.messages, query, _check_whole("limit", limit, 1))

    def _layout(
        self, turns: Sequence[Turn], items: Sequence[Any], task: Any, pinned: Pinned, limit: int, beside: int
    ) -> tuple[Layout, list[int]]:
        """What must stay, and the turn of the task."""
        protected = pinned_turns(turns, items, pinned)
        fixed = sum(turns[n].tokens for n in protected)
        tasks = task_turns(turns, items, task, protected, limit - beside - fixed)
        near = int(self._threshold * limit) - beside
        layout = Layout(turns, protected.union(tasks), limit - beside, near, self._scales, self._summariser)
        if layout.free < 0:
            raise ContextError(
                f"The protected messages alone take {limit - layout.free:,} tokens, which does not fit "
                f"max_tokens={limit:,}: {fixed:,} for the system prompt and pinned messages, "
                f"{layout.limit - layout.free - fixed:,} for the task, {beside:,} for tools and reserved "
                "room. Shorten them or raise max_tokens."
            )
        return layout, tasks

    def _known(self, turns: Sequence[Turn]) -> Progress:
        return next(filter(None, (self._progress.get(turn.chain) for turn in reversed(turns))), Progress())

    async def _find(self, turns: Sequence[Turn], layout: Layout, memory: TaskMem | None) -> Progress:
        """How far this history, or one that it extends, was condensed before."""
        known = self._known(turns)
        # Another process may have gone further, so the store is asked before the summariser is.
        if memory and layout.size(known) > layout.near:
            try:
                if (saved := await self._read(lambda: load(memory, turns))) and saved.cut > known.cut:
                    return self._remember(saved)
            except TaskMemError as error:
                warn("The saved summary could not be read, so a new one is written.", error)
        return known

    def _metered(self, memory: TaskMem | None) -> Summariser:
        """The summariser, with its calls counted among this memory's costs."""
        if memory is None:
            return self._summariser
        service = service_of(memory)
        chat = service.parts.costs.metered(self._summariser.chat, "condenser", service.scope)
        return replace(self._summariser, chat=chat)

    async def _fold(
        self, layout: Layout, progress: Progress, cut: int, gone: Sequence[int], goal: str, window: int
    ) -> tuple[Progress, int]:
        turns = layout.turns
        earlier = "\n".join(filter(None, [progress.summary, *(turns[n].summary for n in gone)]))
        due = sorted(n for n in {*progress.owed, *gone} if turns[n].summary is None)
        written = await layout.summariser.fold(
            earlier, goal, [turns[n].messages for n in due], window=window, room=layout.summary_room
        )
        kept = sorted(n for n in layout.protected if n < cut)
        owed = due[written.covered :]
        return Progress(cut, turns[cut - 1].chain, written.text, kept, owed, len(turns)), written.calls

    def _remember(self, progress: Progress) -> Progress:
        return self._progress.put(
            progress.chain, progress, 500 + len(progress.summary) + 30 * len(progress.owed)
        )

    @asynccontextmanager
    async def _alone(self, history: str) -> AsyncIterator[None]:
        """Equal requests that arrive together pay for one summary."""
        slot = (threading.get_ident(), history)  # An event can only be awaited on the loop that made it.
        while running := self._busy.get(slot):
            await running.wait()
        self._busy[slot] = anyio.Event()
        try:
            yield
        finally:
            self._busy.pop(slot).set()

    async def _report(self, condensation: Condensation) -> None:
        logger.debug("Condensed {} tokens to {}", condensation.tokens_before, condensation.tokens_after)
        try:
            if self._on_condense and inspect.isawaitable(answer := self._on_condense(condensation)):
                await answer
        except Exception as error:  # noqa: BLE001 - a fault in reporting must not cost the request
            warn("on_condense failed.", error)


def with_runners(condenser: Condenser, read: Runner, write: Runner) -> Condenser:
    """The same condenser, with its work on the store run by an edge, which must not wait for it."""
    bound = copy.copy(condenser)
    bound._read, bound._write = read, write
    return bound


async def _save(memory: TaskMem, turns: Sequence[Turn], progress: Progress, episode_id: str | None) -> None:
    try:
        with suppress(RemovedError):
            await save(memory, turns, progress, episode_id)
    except TaskMemError as error:
        warn("The summary could not be saved, so it will not survive a restart.", error)
    await service_of(memory).parts.costs.save()


def _check_whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return value


def _checked(memory: TaskMem | None) -> TaskMem | None:
    if memory is not None and not isinstance(memory, TaskMem):
        raise InputError(f"memory must be a TaskMem, not a {type(memory).__name__}.")
    return memory
