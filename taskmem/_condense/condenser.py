"""`Condenser`, the public class that keeps a history inside the context window."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from anyio import to_thread

from taskmem._condense import stored
from taskmem._condense.groups import Scales, read_groups
from taskmem._condense.layout import Layout, Pinned, Progress, locate, pinned_groups, task_groups
from taskmem._condense.summary import SMALLEST_WINDOW, Summariser
from taskmem._core.errors import ContextError, InputError
from taskmem._core.history.inject import check_editable
from taskmem._core.history.parse import as_list
from taskmem._core.model.protocols import ChatClient, TokenCounter
from taskmem._core.model.scope import check_name
from taskmem._core.runtime.log import warn
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.strings import estimate_tokens
from taskmem._memory import TaskMem, service_of

Runner: TypeAlias = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Condensation:
    """A report on one shortening of a history, which is passed to the `on_condense` callback.

    Token counts include tools and reserved room. `messages` counts the messages that were just removed, and
    `calls` the LLM calls that summarised them. `truncated` says that the summariser failed; `clipped`, that
    the newest message was too long to keep whole.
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
    """Keeps a history within `max_tokens` by merging its oldest messages into one summary.

    One condenser can serve any number of conversations at once.

    Args:
        chat_client: The LLM that writes the summary.
        max_tokens: The most that a request may take: the context window less room for the reply.
        threshold: The share of `max_tokens` above which a history is condensed.
        fraction: How much of the condensable tokens goes into the summary, oldest first.
        summary_words: The most words in the summary. A Chinese character counts as a word.
        summarizer_tokens: The context window of `chat_client`, if it is not `max_tokens`.
        timeout: Seconds to wait for each of its answers.
        memory: Keeps summaries across restarts, and runs for `look_up`.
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
        shares = ("threshold", threshold, 1), ("fraction", fraction, 1)
        for name, value, most in (*shares, ("timeout", timeout, 86_400)):
            if not isinstance(value, int | float) or not 0 < value <= most:
                raise InputError(f"{name} must be a number above 0 and at most {most}, not {value!r}.")
        for name, function in ("on_condense", on_condense), ("count_tokens", count_tokens):
            if function is not None and not callable(function):
                raise InputError(f"{name} must be a function, not a {type(function).__name__}.")
        if summarizer_tokens is not None:
            _whole("summarizer_tokens", summarizer_tokens, SMALLEST_WINDOW)
        self.max_tokens = _whole("max_tokens", max_tokens)
        self._threshold, self._fraction, self._window = threshold, fraction, summarizer_tokens
        self._memory, self._on_condense = _checked(memory), on_condense
        self._scales = Scales(count_tokens or estimate_tokens, max_tokens)
        words = _whole("summary_words", summary_words)
        self._summariser = Summariser(chat_client, self._scales, words, timeout, zh_mode)
        self._progress: Memo[str, Progress] = Memo(16_000_000)
        self._read: Runner = lambda work: work()
        self._write: Runner = lambda work: work()

    def count(self, messages: Iterable[Any], *, tools: Any = None) -> int:
        """Return the tokens that these messages and tool schemas count for against `max_tokens`."""
        groups = read_groups(as_list(messages), self._scales)
        return sum(group.tokens for group in groups) + self._scales.tools(tools)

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
        """Return the messages shortened to fit, in the same format. Raise ContextError if they cannot fit.

        Args:
            messages: The whole history, or an earlier result with more messages after it.
            tools: The request's tool schemas, which count toward the limit.
            task: The message that began the present work: itself, its position or its text.
            pinned: Messages to keep whole, their positions, or a function that picks them.
            reserve: Tokens to leave free, as for advice that is added afterwards.
            max_tokens: Another limit for this call, as for a retry after an overflow.
            memory: A memory to use in place of the condenser's own, such as one user's.
            episode_id: The run in which `look_up` will find what is condensed away.
        """
        items, memory = as_list(messages), _checked(memory) or self._memory
        limit = _whole("max_tokens", self.max_tokens if max_tokens is None else max_tokens)
        beside = self._scales.tools(tools) + _whole("reserve", reserve, 0)
        if episode_id is not None:
            check_name("episode_id", episode_id)
        check_editable(items)
        scope = service_of(memory).scope.key if memory else ""
        groups = await to_thread.run_sync(read_groups, items, self._scales, scope)
        fixed, threshold = pinned_groups(groups, items, pinned), int(self._threshold * limit) - beside
        layout = Layout(groups, fixed, limit - beside, threshold, self._summariser)
        tasks = (
            task_groups(groups, fixed, layout.free) if task is None else [locate("task", task, groups, items)]
        )
        layout.protected = fixed.union(tasks)
        if layout.free < 0:
            raise ContextError(
                f"The protected messages alone take {limit - layout.free:,} tokens, which does not fit "
                f"max_tokens={limit:,}: {layout.tokens(fixed):,} for the system prompt and pinned messages, "
                f"{layout.tokens(layout.protected - fixed):,} for the task, {beside:,} for tools and "
                "reserved room. Shorten them or raise max_tokens."
            )
        # Once condensed, a history stays so even if it would now fit, or its prefix would change back.
        progress = await self._find_progress(layout, memory)
        before, calls, gone = layout.size(progress), 0, list[int]()
        if before > threshold:
            due = layout.next_cut(progress, self._fraction)[1]
            sparing = layout.sparing([n for n in due if task is None or n > tasks[0]])
            cut, gone = sparing.next_cut(progress, self._fraction)
        elif not progress.seen:
            return items
        if gone:
            earlier = "\n".join(filter(None, [progress.summary, *(groups[n].summary for n in gone)]))
            due = sorted(n for n in {*progress.owed, *gone} if groups[n].summary is None)
            goal = " ".join(groups[n].user_words for n in tasks)
            window = self._window or max(limit, SMALLEST_WINDOW)
            summary, calls, covered = await self._metered(memory).merge(
                earlier, goal, [groups[n] for n in due], window, sparing.summary_room
            )
            kept = sorted(n for n in sparing.protected if n < cut)
            progress = Progress(cut, groups[cut - 1].chain, summary, kept, due[covered:], len(groups))
            self._remember(progress)
            if memory:
                await self._write(lambda: stored.save(memory, groups, progress, episode_id))
        result, clipped = await to_thread.run_sync(layout.build, progress, items)
        if self._on_condense and (gone or clipped):
            report = Condensation(
                tokens_before=before + beside,
                tokens_after=self._scales.items(result) + beside,
                messages=layout.item_count(gone),
                summary=progress.summary,
                calls=calls,
                truncated=bool(progress.owed),
                clipped=clipped,
                episode_id=episode_id,
            )
            try:
                if inspect.isawaitable(answer := self._on_condense(report)):
                    await answer
            except Exception as error:  # noqa: BLE001 - a fault in reporting must not cost the request
                warn("on_condense failed.", error)
        return result

    async def look_up(
        self, query: str, *, episode_id: str, memory: TaskMem | None = None, limit: int = 5
    ) -> list[str]:
        """Return the passages of a stored run that hold the query's words, best first. No LLM is called."""
        if (memory := _checked(memory) or self._memory) is None:
            raise InputError("look_up reads a stored run. Give the Condenser a TaskMem as memory=.")
        if not isinstance(query, str):
            raise InputError(f"query must be text, not a {type(query).__name__}.")
        episode = await memory.episode(episode_id)
        return await to_thread.run_sync(stored.passages, episode.messages, query, _whole("limit", limit))

    async def _find_progress(self, layout: Layout, memory: TaskMem | None) -> Progress:
        """Return this conversation's earlier summary and how far it reaches, or an empty `Progress`."""
        found = (self._progress.get(group.chain) for group in reversed(layout.groups))
        known = next((one for one in found if one and one.is_for(layout.groups)), Progress())
        # Another process may have gone further, so the store is asked before the summariser is.
        if memory and layout.size(known) > layout.threshold:
            saved = await self._read(lambda: stored.load(memory, layout.groups))
            if saved and saved.cut > known.cut:
                return self._remember(saved)
        return known

    def _remember(self, progress: Progress) -> Progress:
        size = 500 + len(progress.summary) + 30 * len(progress.owed)
        return self._progress.put(progress.chain, progress, size)

    def _metered(self, memory: TaskMem | None) -> Summariser:
        """Return the summariser, with its calls counted among the memory's costs."""
        if memory is None:
            return self._summariser
        service = service_of(memory)
        chat = service.parts.costs.metered(self._summariser.chat, "condenser", service.scope)
        return replace(self._summariser, chat=chat)


def with_runners(condenser: Condenser, read: Runner, write: Runner) -> Condenser:
    """Return a copy of the condenser that passes its store reads to `read` and its writes to `write`.

    A wrapped client uses these to put a deadline on reads and to write in the background.
    """
    bound = copy.copy(condenser)
    bound._read, bound._write = read, write
    return bound


def _whole(name: str, value: Any, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return value


def _checked(memory: TaskMem | None) -> TaskMem | None:
    if not isinstance(memory, TaskMem | None):
        raise InputError(f"memory must be a TaskMem, not a {type(memory).__name__}.")
    return memory
