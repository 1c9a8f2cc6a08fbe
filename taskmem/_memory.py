"""The memory: `add_messages` and `recall`, stage by stage."""

import copy
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

from anyio import to_thread

from taskmem._browse import Browsing
from taskmem._core.credit import ids_of, settle
from taskmem._core.episodes import episode_for, is_held_out, own_episode
from taskmem._core.errors import InputError
from taskmem._core.history import History, read_history
from taskmem._core.log import logger
from taskmem._core.messages import StateMessage, UserMessage
from taskmem._core.note_index import has_notes
from taskmem._core.notes import find_notes, keep_note, new_note
from taskmem._core.pack import pack
from taskmem._core.parse import as_list, parse
from taskmem._core.policy import Policy, for_turn
from taskmem._core.protocols import ChatClient, Critic, Store, TokenCounter, Vector
from taskmem._core.recording import Add, Added, record, with_outcome
from taskmem._core.records import Note, NoteKind, Provenance, Recall, Recorded
from taskmem._core.reshape import Placement, check_placement, inject
from taskmem._core.retrieve import find_steps
from taskmem._core.scope import Scope, check_name
from taskmem._core.situation import Situation
from taskmem._core.stored import StoredStep, situation_of_text
from taskmem._core.transaction import Transaction
from taskmem._core.verdict import Verdict, VerdictLike, as_verdict
from taskmem._core.views import evidence_view, note_view, step_view
from taskmem._parts import assemble


class TaskMem(Browsing):
    """Stores an agent's judged steps, and turns similar past ones into advice.

    Args:
        path: A folder, or the URL of a Chroma server. With no path and no `vectorstore`, the store is
            in memory and belongs to this object alone.
        vectorstore: A `ChromaDB` or another `Store`, instead of `path`.
        chat_client: The LLM that distils rules. Without one, verdicts are quoted.
        eval_func: The critic: a function, async or not, from the messages to a verdict.
        user_summary_prompt: Plain guidance on what the rules should be about.
        zh_mode: Chinese prompts and framing, and for a new store a multilingual embedder if installed.
        policy: The tunables, a preset's name or a policy file. Default: the folder's policy.json, if any.
        count_tokens: Replaces the built-in estimate of a text's tokens.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        vectorstore: Store | None = None,
        chat_client: ChatClient | None = None,
        eval_func: Critic | None = None,
        user_summary_prompt: str | None = None,
        zh_mode: bool = False,
        policy: Policy | str | os.PathLike[str] | None = None,
        count_tokens: TokenCounter | None = None,
    ) -> None:
        self._scope = Scope()
        self._parts = assemble(
            path, vectorstore, chat_client, eval_func, user_summary_prompt, zh_mode, policy, count_tokens
        )

    @property
    def policy(self) -> Policy:
        """The tunables in force."""
        return self._parts.policy

    def scoped(self, user: str | None = None, project: str | None = None) -> Self:
        """A view that writes to its own scope, and reads that and the wider ones."""
        view = copy.copy(self)
        view._scope = self._scope.narrowed(user, project)
        return view

    async def add_messages(
        self,
        messages: Iterable[Any],
        *,
        verdict: VerdictLike | None = None,
        outcome: VerdictLike | None = None,
        episode_id: str | None = None,
        served: Recall | Iterable[str] | None = None,
    ) -> Recorded:
        """Store each assistant turn of a history as a step, once. It is durable when this returns.

        Args:
            messages: The whole history so far.
            verdict: Stands in for the critic on the last step.
            outcome: Judges the whole episode.
            episode_id: Names the run. Without it, a history continues the episode that it extends.
            served: What the agent was given, where the history and this process cannot tell.
        """
        recorded, judging = await self._add(
            messages, verdict=verdict, outcome=outcome, episode_id=episode_id, served=served, patient=True
        )
        if judging:
            await judging()
        return recorded

    async def _add(
        self,
        messages: Iterable[Any],
        *,
        verdict: VerdictLike | None = None,
        outcome: VerdictLike | None = None,
        episode_id: str | None = None,
        served: Recall | Iterable[str] | None = None,
        response_id: str | None = None,
        judge: bool = True,
        patient: bool = False,
    ) -> tuple[Recorded, Callable[[], Awaitable[None]] | None]:
        """Store the steps, and return the judging that is due, which the wrapper runs elsewhere.

        `response_id` is a provider's id for the last reply, which then also names the episode.
        A `patient` caller would wait for the critic anyway, so a new last step is judged here.
        """
        parts = self._parts
        history = await self._history(parse(messages), episode_id)
        if response_id is not None:
            check_name("response_id", response_id)
        if not history.messages:
            raise InputError("messages is empty. Pass the history, with at least one assistant turn.")
        if verdict is not None and not history.actions:
            raise InputError("The verdict has no step to judge. Pass a history with an assistant turn.")
        recent = parts.recent.served_to(history, episode_id)
        add = Add(
            scope=self._scope,
            history=history,
            episode_id=episode_id,
            verdict=as_verdict(verdict),
            outcome=as_verdict(outcome),
            served=(history.served or recent.ids) if served is None else ids_of(served),
            served_is_guess=served is None and not history.served,
            held_out=self._held_out(history, episode_id) if recent.held_out is None else recent.held_out,
            response_id=response_id,
            judge=parts.policy.encode.judge if judge and parts.judge else "none",
        )
        added = await self._record(add, patient)
        logger.debug("Stored {} new steps of {}", len(added.new_ids), len(history.step_ids))

        async def finish() -> None:
            if parts.judge and added.due:
                await parts.judge.judge(history, added.due)
            await self._maintain_if_due(added.new_ids)

        if not added.due:
            await finish()
        return Recorded(added.episode_id, added.new_ids), finish if added.due else None

    async def feedback(self, episode_id: str, outcome: VerdictLike) -> None:
        """Attach an outcome to an episode, named by its id or by the id of one of its responses."""
        check_name("episode_id", episode_id)
        if (verdict := as_verdict(outcome)) is None:
            raise InputError("The outcome is blank. Give a correctness, a score or a comment.")

        def attach(tx: Transaction) -> None:
            episode = own_episode(tx, self._scope, episode_id)
            tx.put(settle(tx, with_outcome(tx, episode, verdict, time.time())))

        await self._parts.backlog.stored(episode_id)
        await self._parts.rules.write(attach)

    async def recall(
        self, messages: Iterable[Any] | str, *, budget: int | None = None, episode_id: str | None = None
    ) -> Recall:
        """What memory offers for the situation at the end of `messages`, within `budget` tokens.

        It writes nothing and makes at most one LLM call. An empty text asks for the standing notes.
        """
        parts = self._parts
        if budget is not None and (not isinstance(budget, int) or isinstance(budget, bool) or budget < 0):
            raise InputError(f"budget must be a whole number of tokens, 0 or more, not {budget!r}.")
        parsed = [UserMessage(messages)] if isinstance(messages, str) else parse(messages)
        history = await self._history(parsed, episode_id)
        query = history.situation(history.upcoming)
        policy = for_turn(parts.policy, first=history.first_turn)
        budget = policy.retrieve.budget if budget is None else budget
        held_out = self._held_out(history, episode_id)
        found, notes = ([], []) if held_out or not budget else await self._find(history, query, policy)
        chosen, rules, source = await parts.rules.advise(query, [*map(evidence_view, found)], policy)
        steps = [step_view(step) for each in chosen for step in found if step.id == each.id]
        block = pack(rules, notes, budget=budget, count=parts.count_tokens, zh=parts.zh)
        recall = Recall(
            steps,
            list(block.rules),
            list(block.notes),
            block.text,
            block.tokens,
            source if block.rules else "none",
        )
        parts.recent.note(history, episode_id, ids_of(recall), held_out)
        logger.debug("Recalled {} steps and {} notes; source {}", len(steps), len(notes), recall.source)
        return recall

    async def retrieval_update(
        self,
        messages: Iterable[Any],
        *,
        placement: Placement = "system",
        budget: int | None = None,
        episode_id: str | None = None,
    ) -> list[Any]:
        """A new list, in the shape given, with what `recall` offers in the system prompt or at the end."""
        check_placement(placement)
        items = as_list(messages)
        recall = await self.recall(items, budget=budget, episode_id=episode_id)
        return inject(items, recall.text, placement)

    async def remember(
        self,
        text: str,
        *,
        kind: NoteKind = "fact",
        pinned: bool = False,
        replaces: str | Sequence[str] | None = None,
        importance: float = 0.5,
        provenance: Provenance | None = None,
    ) -> Note:
        """Store a note. A repeat is merged, and a note that it `replaces` is kept but no longer served.

        A preference follows the view's user across projects. There is one open thread for each
        `provenance.source`, updated in place.
        """
        note = new_note(self._scope, text, kind, pinned, importance, provenance)
        older = ids_of([replaces] if isinstance(replaces, str) else replaces or (), "replaces")
        (vector,) = await self._parts.db.vectors([note.situation])
        return note_view(
            await self._parts.rules.write(
                lambda tx: keep_note(tx, self._scope, note, vector, older, self.policy)
            )
        )

    async def judge_pending(self) -> int:
        """Have the critic judge the steps whose judging a crash or a cancellation cut short; count them."""
        return await self._parts.judge.resume(self._scope) if self._parts.judge else 0

    async def aclose(self) -> None:
        """Save cached rules and let go of the store. A later call opens it again."""
        try:
            await self._parts.backlog.close()
            await self._parts.rules.save()
        finally:
            await self._parts.db.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _history(self, parsed: Sequence[StateMessage], episode_id: str | None) -> History:
        if episode_id is not None:
            check_name("episode_id", episode_id)
        return await to_thread.run_sync(
            read_history, parsed, self._scope, self.policy.store.max_message_chars
        )

    async def _continued_episode(self, messages: Sequence[StateMessage]) -> str | None:
        """The stored episode that an add of this history would continue."""
        history = await self._history(messages, None)
        episode = await self._parts.db.read(lambda tx: episode_for(tx, self._scope, history, None, 0.0))
        return episode.episode_id if episode.updated else None

    def _held_out(self, history: History, episode_id: str | None) -> bool | None:
        share = self.policy.retrieve.holdout
        return is_held_out(share, history, episode_id) if share else None

    async def _record(self, add: Add, patient: bool) -> Added:
        """Embed only the steps that the store lacks, and never while holding its lock."""
        db, judge = self._parts.db, self._parts.judge
        vectors: dict[int, Vector] = {}

        async def embed(steps: Sequence[int]) -> None:
            vectors.update(
                zip(steps, await db.vectors([add.history.situation(n) for n in steps]), strict=True)
            )

        async def write(verdict: Verdict | None) -> Added:
            judged = replace(add, verdict=verdict)
            while (added := await self._parts.rules.write(lambda tx: record(tx, judged, vectors))).unembedded:
                await embed(added.unembedded)
            return added

        lacking = await db.read(lambda tx: record(tx, add, vectors))
        await embed(lacking.unembedded)
        if patient and judge and lacking.unembedded and lacking.due:
            return await judge.judge_new(add.history, lacking.due, write)
        return await write(add.verdict)

    async def _find(
        self, history: History, query: Situation, policy: Policy
    ) -> tuple[list[StoredStep], list[Note]]:
        db, scope = self._parts.db, self._scope
        taken = set(history.step_ids[: history.upcoming])
        vector = (await db.vectors([query]))[0] if query.observation.strip() else None

        def search(tx: Transaction) -> tuple[list[StoredStep], bool]:
            found = [] if vector is None else find_steps(tx, scope, query, vector, taken, policy)
            return found, has_notes(tx, scope)

        steps, any_notes = await db.read(search)
        if not any_notes:
            return steps, []
        # Notes answer to what the user asked, and by exact keyword also to what the tools said.
        request = situation_of_text(query.request)
        asked = None if vector is None else (await db.vectors([request]))[0]
        words = f"{query.request}\n{query.observation}\n{query.task}"
        notes = await db.read(lambda tx: find_notes(tx, scope, request, asked, words, policy))
        return steps, [note_view(note) for note in notes]
