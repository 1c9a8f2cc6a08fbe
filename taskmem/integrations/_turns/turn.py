"""A turn: recall, put the advice into a copy, and record the original in the background."""

import re
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, TypeVar

import anyio

from taskmem._condense.condenser import with_runners
from taskmem._core.errors import ContextError, NotFoundError
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import StateMessage, UserMessage, calls_of
from taskmem._core.model.records import Provenance
from taskmem._core.model.scope import check_name
from taskmem._core.runtime.backlog import Job, report
from taskmem._core.runtime.loops import in_thread, inside_memory
from taskmem._core.text.overflow import share_that_fits
from taskmem._core.write.credit import Served
from taskmem._extract.background import extract_notes
from taskmem._extract.drafts import Draft
from taskmem._extract.keep import keep_drafts
from taskmem._memory import service_of
from taskmem.integrations._turns.advice import Advice
from taskmem.integrations._turns.apis import Thread
from taskmem.integrations._turns.caller import Caller
from taskmem.integrations._turns.conversations import Held, Point, Run, new_episode_id, point_of
from taskmem.integrations._turns.link import Link
from taskmem.integrations._turns.replay import Trail
from taskmem.integrations._turns.said import answers_only, brings_results, brings_words, parse_each
from taskmem.integrations._turns.watch import Watch, stored_history

T = TypeVar("T")

UNREAD = "Memory cannot read this request, so it goes through unchanged and is not stored."

# A write holds the interpreter's lock, so it waits until the request has left.
_SENDING_SECONDS = 0.05
# Under the strategy "llm", a model picks the examples. A late one then costs a request 2 s at most.
_PICKING_SECONDS = 1.7
_UNBOUND = re.compile(r"signature.{0,20}thinking|thinking.{0,60}(?:signature|bound to|be modified)")


class Turn:
    """One request and its reply. No method raises: a fault is reported, and the agent carries on.

    `items` are the request's messages in the caller's shape. `thread` names earlier ones.
    """

    def __init__(self, link: Link, caller: Caller, items: Sequence[Any], thread: Thread) -> None:
        self.link, self._watch = link, Watch(link.own(caller), link.steps(caller), lambda: self.episode_id)
        self.own, self._steps = self._watch.views
        self.extraction, self._tags = link.extraction(caller), link.tags_of(caller)
        self._named = caller.episode_id or thread.conversation
        self.episode_id = self._named or new_episode_id()
        check_name("episode_id", self.episode_id)
        self.messages = answers_only(parse(items))
        self._behind, self._thread = thread.previous or thread.conversation, thread
        self._scope = service_of(self.own).scope
        self.advice = Advice(link, service_of(self.own), items, Trail(items, parse_each(items)), self._behind)
        self._until = time.monotonic() + link.deadline
        self._taken: tuple[Point, Run] | None = None
        self._writes: list[Future[None]] = []
        self._over = self._abandoned = self._failed = False

    @classmethod
    async def begin(
        cls, link: Link, caller: Caller, items: Sequence[Any], tools: Any, thread: Thread
    ) -> Self | None:
        """A turn that knows its episode and what memory offers. None if the request must go as it is."""
        if inside_memory.get():
            return None
        try:
            turn = await in_thread(lambda: cls(link, caller, items, thread))
            link.resume()
            await turn._begin(tools)
        except Exception as error:  # noqa: BLE001 - memory never takes the agent down
            report(UNREAD, error)
            return None
        return turn

    async def _begin(self, tools: Any) -> None:
        advice = self.advice
        if advice.may_continue and (saved := await self._in_time(advice.look_up)):
            advice.resume(*saved)
        unrecorded = await self._find_episode()
        asked = {"episode_id": self.episode_id, "tools": tools or None}
        asked["wait"] = min(_PICKING_SECONDS, self.link.deadline / 2)
        if advice.may_grow and (
            found := await self._in_time(lambda: advice.find(self.messages, **asked), True)
        ):
            advice.add(found)
        self._watch.begin()
        if brings_results(self.messages):
            self._record(self.messages, delay=_SENDING_SECONDS)
        elif unrecorded and self.link.condenser:
            # It would store what it condenses itself, reasoning and all.
            self._record(self.messages, judge=False)

    async def prompt(self, tools: Any = None, *, room_for: str = "") -> Sequence[Any]:
        """The messages to send. Those that don't change are the caller's own objects."""
        items, condenser, limits = self.advice.history(), self.link.condenser, self.link.conversations.limits
        if condenser and not self._behind:
            try:
                items = await with_runners(condenser, self._read_anew, self._write_later).condense(
                    items,
                    tools=tools,
                    reserve=condenser.count(UserMessage(t) for t in (*self.advice.texts, room_for) if t),
                    max_tokens=limits.get(self.episode_id),
                    memory=self._steps,
                    episode_id=self.episode_id,
                )
            except Exception as error:  # noqa: BLE001 - memory never takes the agent down
                report("The request could not be condensed, so it goes at its full length.", error)
                if isinstance(error, ContextError):  # A limit guessed too low must not stick.
                    limits.put(self.episode_id, condenser.max_tokens)
        try:
            return await in_thread(lambda: self.advice.placed(items))
        except Exception as error:  # noqa: BLE001 - memory never takes the agent down
            report("The advice could not be put into the request, so it goes without.", error)
            return items

    def shortens(self, error: str, sent: Sequence[Any], tools: Any) -> bool:
        """Whether the provider found what was `sent` too long, so that `prompt` will try for less."""
        condenser = None if self._behind else self.link.condenser
        size = min(condenser.count(sent, tools=tools), condenser.max_tokens) if condenser else 0
        if (share := share_that_fits(error, size)) is None:
            return False
        if condenser:
            self.link.conversations.limits.put(self.episode_id, max(int(size * share), 1))
        else:
            self.advice.withdraw()
        return True

    def unbinds(self, error: str) -> bool:
        """Whether the provider refused thinking that `prompt` will leave out from now on.

        That happens where a run's advice is lost, as with a restart while the store is down.
        """
        return _UNBOUND.search(error[:2000].lower()) is not None and self.advice.unbind()

    def finish(self, reply: Sequence[Any], response_id: str | None, drafts: Sequence[Draft] = ()) -> None:
        """Record a whole reply, and the notes that the model wrote in it."""
        if self._over:
            return
        try:
            answer = [m for m in answers_only(parse(reply)) if m.content or calls_of(m) or m.role == "tool"]
            messages = [*self.messages, *answer]
            if not answer or (point := point_of(self._scope, messages)) is None:
                self.abandon()
                return
            self._over, known = True, self.link.conversations
            if self._abandoned and self._taken:  # A connection closes before its last bytes are read.
                known.take(self._taken[0], self.episode_id)
            after = self.advice.trail.after(reply, parse_each(reply))
            known.leave(point, Run(self.episode_id, after.marks))
            kept_as = response_id if self._thread.keeps_reply else None
            names = list(filter(None, (kept_as, self._thread.conversation)))
            for name in names:
                known.hold(self._scope, name, Held(self.episode_id, messages, self._watch.began))
            advice = self.advice.keep(self.episode_id, after, names)
            # A call is judged once the next request brings its result.
            judge = not calls_of(answer[-1])
            step = self._record(messages, response_id, served=self.advice.served, judge=judge)
            self._writes = list(filter(None, (advice, step if names else None)))
            self._take_notes(drafts)
        except Exception as error:  # noqa: BLE001 - memory never takes the agent down
            report("Memory cannot read this reply, so it is not stored.", error)
            self.abandon()

    @property
    def saving(self) -> bool:
        """Whether the caller should get the reply only after `saved`."""
        return bool(self._writes) and self.link.conversations.outage.takes_writes

    async def saved(self) -> None:
        """Wait until the store has what the next request will not bring, since any worker may get it.

        That is new advice, and a history that the provider holds.
        """
        if self.saving:
            await self.link.conversations.outage.wait_for(self._writes)
        self._writes = []

    def abandon(self) -> None:
        """End a turn that got no whole reply. A retry of its request continues the same episode."""
        if not (self._over or self._abandoned):
            self.advice.keep(self.episode_id, None)
            if self._taken:
                self.link.conversations.leave(*self._taken)
        self._abandoned = True

    async def _find_episode(self) -> bool:
        """Take up the run that the history continues. True if it has steps, yet continues none."""
        known, wanted, held = self.link.conversations, self._named, None
        if self._behind and (held := await self._held(known.held(self._scope, self._behind))):
            own_prompt = [message for message in self.messages[:1] if message.role == "system"]
            earlier = held.messages[1:] if own_prompt and held.messages[0].role == "system" else held.messages
            self.messages = [*own_prompt, *earlier, *self.messages[len(own_prompt) :]]
            wanted = wanted or held.episode_id
        if (point := point_of(self._scope, self.messages)) is None:
            return False
        marks = () if self._behind else self.advice.trail.marks
        new = known.is_new(point, marks)
        if wanted:
            found = wanted if known.take(point, wanted) or new else None
        else:
            found = await self._only_run(point, new)
        self.episode_id = found or self.episode_id
        self._taken = (point, Run(self.episode_id, marks))
        return found is None

    async def _only_run(self, point: Point, new: bool) -> str | None:
        """The run that waits at this point, here or in another worker. None unless just one can be meant."""
        known, saved = self.link.conversations, self.advice.episodes
        runs = known.waiting(point)
        here = [run.episode_id for run in runs if run.marks == self.advice.trail.marks]
        if not here and not saved and new:  # The caller may give calls ids of its own.
            here = [run.episode_id for run in runs]
        if len(here) > 1 or not (here or new):
            return None
        if others := [name for name in saved if name not in here]:
            others = await self._in_time(lambda: self._still_waiting(others)) or []
        if not here and not saved:
            return await self._in_time(lambda: service_of(self._steps).continued_episode(self.messages))
        if len(here) + len(others) != 1:
            return None
        return others[0] if others else here[0] if known.take(point, here[0]) else None

    async def _still_waiting(self, names: Sequence[str]) -> list[str]:
        """Those of the episodes that have gone no further than this history."""
        waiting, steps = list(names), sum(message.role == "assistant" for message in self.messages)
        for name in names:
            with suppress(NotFoundError):  # Another worker may not have stored it yet.
                if len((await self._steps.episode(name)).steps) > steps:
                    waiting.remove(name)
        return waiting

    async def _held(self, known: Held | None) -> Held | None:
        """The earlier messages: as this process knows them, unless they were forgotten or added to since."""
        is_gone = await self._in_time(lambda: self._watch.outdates(known)) if known else None
        if known and not is_gone:
            self._watch.begin(known.began if is_gone is None else None)
            if not self._thread.conversation:  # A response's history is final.
                return known
        stored = await self._in_time(lambda: stored_history(self._steps, self._behind or ""))
        found = filter(None, (None if is_gone else known, stored))
        return max(found, key=lambda held: len(held.messages), default=None)

    async def _in_time(self, work: Callable[[], Awaitable[T]], is_recall: bool = False) -> T | None:
        if self._failed:
            return None
        outage, seconds = self.link.conversations.outage, self._until - time.monotonic()
        try:
            return await outage.within(self.link.backlog, seconds, work, ends_it=is_recall)
        except Exception as error:  # noqa: BLE001 - memory never takes the agent down
            self._failed = True
            report(
                f"Memory failed or took over {self.link.deadline:g} s, so the request goes without it.", error
            )
            return None

    async def _read_anew(self, work: Job) -> object:
        """A read with a deadline of its own, since it may come after a wait for the provider."""
        self._until = time.monotonic() + self.link.deadline
        return await self._in_time(work)

    async def _write_later(self, work: Job) -> None:
        self.link.backlog.follow(None, work, what="Saving the summary")

    def _record(
        self,
        messages: Sequence[StateMessage],
        response_id: str | None = None,
        *,
        served: Served | Sequence[str] = (),
        judge: bool = True,
        delay: float = 0,
    ) -> Future[None] | None:
        if service_of(self._steps).parts.db.read_only:
            return None
        judgings: list[Job] = []

        async def store() -> None:
            _, judging = await service_of(self._steps).add(
                messages,
                "later" if judge else "never",
                episode_id=self.episode_id,
                served=served,
                response_id=response_id,
                tags=self._tags,
            )
            judgings.extend([judging] if judging else [])

        async def run_critic() -> None:
            for judging in judgings:
                await judging()

        names = [self.episode_id, response_id] if response_id else [self.episode_id]
        written = self.link.backlog.write(names, store, delay=delay)
        if written and judge and service_of(self._steps).parts.judge:
            self.link.backlog.follow(written, run_critic, self.link.home())
        return written

    def _take_notes(self, drafts: Sequence[Draft]) -> None:
        """Notes go to the user's own view, also where steps are shared."""
        parts = service_of(self.own).parts
        provenance = Provenance(source=self.episode_id, tool=self.link.tool)

        async def extract() -> None:
            assert parts.chat is not None
            chat = parts.costs.metered(parts.chat, "notes", self._scope)
            with anyio.fail_after(parts.policy.encode.distill_timeout):
                found = await extract_notes(chat, self.messages, self.advice.notes, parts.zh)
            await keep_drafts(self.own, found, provenance)
            await parts.costs.save()

        if drafts:
            self.link.backlog.write([self.episode_id], lambda: keep_drafts(self.own, drafts, provenance))
        elif self.extraction == "background" and brings_words(self.messages):
            self.link.backlog.follow(None, extract, self.link.home(), what="Extracting notes")
