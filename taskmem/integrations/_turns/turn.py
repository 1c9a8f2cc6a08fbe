"""Handles one model call: recalls advice, adds it to a copy of the request, and records the original."""

import re
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self, TypeVar

from taskmem._condense.condenser import with_runners
from taskmem._core.errors import ContextError, NotFoundError
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import StateMessage, UserMessage, calls_of
from taskmem._core.model.records import Provenance
from taskmem._core.model.scope import check_name
from taskmem._core.runtime.backlog import Job, report
from taskmem._core.runtime.loops import in_thread, inside_memory
from taskmem._core.storage.schema import StoredEpisode, StoredResponse, episode_row, response_row
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.replies import share_that_fits
from taskmem._core.upkeep.erase import interrupted
from taskmem._extract.notes import take_notes
from taskmem._memory import service_of, with_service
from taskmem.integrations._turns.advice import Advice, held_key
from taskmem.integrations._turns.apis import Thread
from taskmem.integrations._turns.caller import Caller
from taskmem.integrations._turns.link import Link
from taskmem.integrations._turns.runs import Key, answers_only

T = TypeVar("T")

UNREAD = "Memory cannot read this request, so it goes through unchanged and is not stored."

# A write holds the interpreter's lock, so it waits until the request has left.
_SENDING_SECONDS = 0.05
# Under the strategy "llm", a model picks the examples. A slow one then costs a request 2 s at most.
_PICKING_SECONDS = 1.7
_THINKING_REFUSED = re.compile(r"signature.{0,20}thinking|thinking.{0,60}(?:signature|bound to|be modified)")


class Turn:
    """Memory's work on one model call. No method raises: a fault gives a warning, and the agent carries on.

    Call `begin`, send what `prompt` returns, and pass the reply to `finish`. Always call `close` at the end.
    """

    def __init__(self, link: Link, caller: Caller, items: Sequence[Any], tools: Any, thread: Thread) -> None:
        self.link, self._tools, self._thread = link, tools, thread
        self._own, self._steps = (
            with_service(view, service_of(view).unless(self._was_removed))
            for view in (link.own(caller), link.steps(caller))
        )
        self.extraction, self._tags = link.extraction(caller), link.tags_of(caller)
        self._named = caller.episode_id or thread.conversation
        self.episode_id = self._named or f"ep_{secrets.token_hex(12)}"
        check_name("episode_id", self.episode_id)
        self._messages, self._prompt = answers_only(parse(items)), items
        self._held_as = thread.previous or thread.conversation
        self._advice = Advice(link, service_of(self._own), items, self._held_as)
        self._until = time.monotonic() + link.deadline
        self._began: float | None = None
        self._writes: list[Future[None]] = []
        self.finished = self._closed = self._failed = self._unbound = self._shortened = False

    @classmethod
    async def begin(
        cls, link: Link, caller: Caller, items: Sequence[Any], tools: Any, thread: Thread
    ) -> Self | None:
        """Work out which run a request belongs to, look up its advice, and return the `Turn` that holds both.

        Return None if the request must be sent unchanged, because it is unreadable or taskmem's own.
        """
        if inside_memory.get():
            return None
        try:
            turn = await in_thread(lambda: cls(link, caller, items, tools, thread))
            link.resume()
            await turn._begin()
        except Exception as error:  # noqa: BLE001 - memory never takes the agent down
            report(UNREAD, error)
            return None
        return turn

    async def _begin(self) -> None:
        advice, continued = self._advice, None
        if advice.key:
            if saved := await self._in_time(advice.look_up):
                advice.resume(*saved)
            continued = await (self._held_run if self._held_as else self._waiting_run)(advice.key)
            self.episode_id = self._named or continued or self.episode_id
        wait = min(_PICKING_SECONDS, self.link.deadline / 2)
        asked = {"episode_id": self.episode_id, "tools": self._tools or None, "wait": wait}
        if advice.may_grow and (
            found := await self._in_time(lambda: advice.find(self._messages, **asked), True)
        ):
            advice.add(found)
        self._began = self._began or self._store_time()
        last = next((message for message in reversed(self._messages) if message.role == "assistant"), None)
        if last and calls_of(last) and last is not self._messages[-1]:
            self._record(self._messages, delay=_SENDING_SECONDS)  # The calls' results can now be judged.
        elif last and self.link.condenser and not continued:
            # The condenser would otherwise store these steps itself, with their reasoning text.
            self._record(self._messages, judge=False)

    async def prompt(self, room_for: str = "") -> Sequence[Any]:
        """Return the messages to send to the model: with advice added, and condensed if they are too long.

        Unchanged messages are the caller's own objects. The condenser leaves room for the text `room_for`.
        """
        self._prompt, condenser, limits = self._advice.history(), self.link.condenser, self.link.state.limits
        if condenser and not self._held_as:
            try:
                self._prompt = await with_runners(condenser, self._read_anew, self._write_later).condense(
                    self._prompt,
                    tools=self._tools,
                    reserve=condenser.count(UserMessage(t) for t in (*self._advice.texts, room_for) if t),
                    max_tokens=limits.get(self.episode_id),
                    memory=self._steps,
                    episode_id=self.episode_id,
                )
            except Exception as error:  # noqa: BLE001 - memory never takes the agent down
                report("The request could not be condensed, so it goes at its full length.", error)
                if isinstance(error, ContextError):  # A limit guessed too low must not stick.
                    limits.put(self.episode_id, condenser.max_tokens)
        try:
            self._prompt = await in_thread(lambda: self._advice.placed(self._prompt))
        except Exception as error:  # noqa: BLE001 - memory never takes the agent down
            report("The advice could not be put into the request, so it goes without.", error)
        return self._prompt

    def can_retry(self, error: str) -> bool:
        """Adjust the request after the provider's `error`, and return whether it is worth sending again.

        Refused thinking blocks are dropped. An overlong request is condensed further or loses its advice.
        Each remedy is tried once. Call `prompt` again to get the adjusted messages.
        """
        if not self._unbound and _THINKING_REFUSED.search(error[:2000].lower()) and self._advice.unbind():
            self._unbound = True
            return True
        condenser = None if self._held_as else self.link.condenser
        size = min(condenser.count(self._prompt, tools=self._tools), condenser.max_tokens) if condenser else 0
        if self._shortened or (share := share_that_fits(error, size)) is None:
            return False
        self._shortened = True
        if condenser:
            self.link.state.limits.put(self.episode_id, max(int(size * share), 1))
        return bool(condenser) or self._advice.withdraw()

    def finish(self, reply: Sequence[Any], response_id: str | None, written_notes: str = "") -> None:
        """Record the model's complete reply, and any notes about the user that it appended for memory."""
        try:
            answer = [m for m in answers_only(parse(reply)) if m.content or calls_of(m) or m.role == "tool"]
            if self.finished or not answer:
                return
            self.finished, advice, waiting = True, self._advice, self.link.state.waiting
            if self._closed and advice.key:  # A connection may close before its last bytes are read.
                waiting.take(self._scoped(advice.key), self.episode_id)
            names = (response_id if self._thread.keeps_reply else None, self._thread.conversation)
            held, keys = [held_key(name) for name in names if name], advice.keys_after(reply)
            for key in (*keys[1:], *held):
                waiting.add(self._scoped(key), self.episode_id)
            advice_write = advice.keep(self.episode_id, keys + held if advice.texts else keys, store=True)
            # A call is judged once the next request brings its result.
            judge, messages = not calls_of(answer[-1]), [*self._messages, *answer]
            step_write = self._record(messages, judge=judge, served=advice.served, response_id=response_id)
            self._writes = list(filter(None, (advice_write, step_write if held else None)))
            self._take_notes(written_notes)
        except Exception as error:  # noqa: BLE001 - memory never takes the agent down
            report("Memory cannot read this reply, so it is not stored.", error)

    @property
    def saving(self) -> bool:
        """Whether there are writes to the store that the run's next request needs. `saved` waits for them."""
        return bool(self._writes)

    async def saved(self) -> None:
        """Wait briefly for the writes that another process would need to serve this run's next request.

        Those are any new advice and, if the provider stores the conversation, the step just taken.
        """
        writes, self._writes = self._writes, []
        if writes:
            await self.link.state.outage.wait_for(writes)

    def close(self) -> None:
        """End this model call. If no complete reply came, a retry of the request continues the same run."""
        if not (self.finished or self._closed):
            self._advice.keep(self.episode_id, self._advice.keys_after(())[:1], store=False)
            if self._advice.key:
                self.link.state.waiting.add(self._scoped(self._advice.key), self.episode_id)
        self._closed = True

    async def _waiting_run(self, key: Key) -> str | None:
        """Return the id of the run that this history continues. None if no run does, or several might."""
        waiting, saved, key = self.link.state.waiting, self._advice.episodes, self._scoped(key)
        if self._named:
            return self._named if waiting.take(key, self._named) else None
        seen, alike = waiting.find(key)
        here = [name for name, theirs in alike.items() if theirs == key]
        if not (here or saved or seen):  # The caller may have given the calls ids of its own.
            here = list(alike)
        if len(here) > 1 or (seen and not here):
            return None
        if not (here or saved):
            return await self._in_time(lambda: service_of(self._steps).continued_episode(self._messages))
        elsewhere = [n for n in saved if n not in here and await self._in_time(partial(self._is_waiting, n))]
        if len(here) + len(elsewhere) != 1:
            return None
        return elsewhere[0] if elsewhere else here[0] if waiting.take(key, here[0]) else None

    async def _is_waiting(self, episode_id: str) -> bool:
        """Return whether this request could continue a run that another process has served.

        It could if the stored run has no more steps than the request has replies from the model.
        """
        with suppress(NotFoundError):  # That worker may not have stored it yet.
            steps = (await self._steps.episode(episode_id)).steps
            return len(steps) <= sum(message.role == "assistant" for message in self._messages)
        return True

    async def _held_run(self, key: Key) -> str | None:
        """Prepend our stored copy of the earlier messages, when the request only names them by an id.

        Return the id of the run that the request continues, or None if it begins a new run.
        """
        waiting, key = self.link.state.waiting, self._scoped(key)
        seen, here = waiting.find(key)
        episode_id, earlier = await self._in_time(self._held_history) or (next(iter(here), None), [])
        system = [message for message in self._messages[:1] if message.role == "system"]
        earlier = earlier[1:] if system and earlier and earlier[0].role == "system" else earlier
        self._messages = [*system, *earlier, *self._messages[len(system) :]]
        return episode_id if episode_id and (waiting.take(key, episode_id) or not seen) else None

    async def _held_history(self) -> tuple[str | None, Sequence[StateMessage]]:
        """Return the id and messages of the stored run that the request names by a reply or conversation id.

        The id is None if no such run is stored, or if the run has already gone on past that reply.
        """
        service, name = service_of(self._steps), self._held_as or ""
        await self.link.backlog.stored(name)
        response = await service.read(lambda tx: tx.one(StoredResponse, response_row(service.scope, name)))
        self._began = self._store_time()
        try:
            episode = await self._steps.episode(name)
        except NotFoundError:
            return None, []
        if response and 0 < response.steps < len(episode.steps):
            replies = [at for at, message in enumerate(episode.messages) if message.role == "assistant"]
            return None, episode.messages[: replies[response.steps - 1] + 1]
        return episode.id, episode.messages

    def _scoped(self, key: Key) -> Key:
        """Return the key with the user and project in it, so that no other user's run can match."""
        return key._replace(words=f"{service_of(self._own).scope.key} {key.words}")

    def _store_time(self) -> float:
        """Return the time by the store's clock. For a server, that is known only after a first read."""
        return service_of(self._own).parts.db.store.clock()

    def _was_removed(self, tx: Transaction) -> bool:
        """Return whether the run or its user was deleted during this request, so nothing may be stored."""
        scopes, name = [service_of(view).scope for view in (self._own, self._steps)], self.episode_id
        runs = [StoredEpisode(id=episode_row(each, name), scope=each, episode_id=name) for each in scopes]
        keys = {key for run in runs for key in (*run.removal_keys(), interrupted(run.id))}
        return self._began is not None and tx.removed_since(keys, self._began)

    async def _in_time(self, work: Callable[[], Awaitable[T]], is_recall: bool = False) -> T | None:
        """Return the result of `work`, or None if memory has failed or run out of time for this request."""
        if self._failed:
            return None
        link, seconds = self.link, self._until - time.monotonic()
        try:
            return await link.state.outage.within(link.backlog, seconds, work, ends_it=is_recall)
        except Exception as error:  # noqa: BLE001 - memory never takes the agent down
            self._failed = True
            report(f"Memory failed or took over {link.deadline:g} s, so the request goes without it.", error)
            return None

    async def _read_anew(self, work: Job) -> object:
        """Run `work`, a read of the store by the condenser, with the deadline for memory started afresh.

        The first deadline may have passed while waiting for the model provider.
        """
        self._until = time.monotonic() + self.link.deadline
        return await self._in_time(work)

    async def _write_later(self, work: Job) -> None:
        self.link.backlog.follow(None, work, what="Saving the summary")

    def _record(
        self, messages: Sequence[StateMessage], *, judge: bool = True, delay: float = 0, **given: Any
    ) -> Future[None] | None:
        """Store the history in the background and then judge it. `given` are options of `Service.add`."""
        service, judging = service_of(self._steps), None
        if service.parts.db.read_only:
            return None

        async def store() -> None:
            nonlocal judging
            when: Literal["later", "never"] = "later" if judge else "never"
            _, judging = await service.add(
                messages, when, episode_id=self.episode_id, tags=self._tags, **given
            )

        async def run_critic() -> None:
            if judging:
                await judging()

        names = list(filter(None, (self.episode_id, given.get("response_id"))))
        written = self.link.backlog.write(names, store, delay=delay)
        if written and judge and service.parts.judge:
            self.link.backlog.follow(written, run_critic, self.link.home())
        return written

    def _take_notes(self, written: str) -> None:
        """Store lasting facts from the user's last message, for that user alone even if runs are shared."""
        source = Provenance(source=self.episode_id, tool=self.link.tool)
        job = partial(take_notes, self._own, self._messages, self._advice.notes, source, written)
        speakers = [message.role for message in self._messages if message.role in ("user", "assistant")]
        if written:
            self.link.backlog.write([self.episode_id], job)
        elif self.extraction == "background" and speakers[-1:] == ["user"]:
            self.link.backlog.follow(None, job, self.link.home(), what="Extracting notes")
