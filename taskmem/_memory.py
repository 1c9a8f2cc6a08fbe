"""`TaskMem`, the public class. Its longer operations, such as `recall`, are in `_service`."""

import copy
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, TypeVar

from taskmem._backends.chroma.store import ChromaDB
from taskmem._core.errors import InputError
from taskmem._core.history.inject import Placement
from taskmem._core.model.policy import Policy
from taskmem._core.model.protocols import ChatClient, Critic, TokenCounter
from taskmem._core.model.records import (
    Episode,
    Erased,
    Learned,
    Maintained,
    Note,
    NoteKind,
    Provenance,
    Recall,
    Recorded,
    Rule,
    Status,
    Step,
)
from taskmem._core.model.scope import Scope, check_name
from taskmem._core.model.tools import ResultReader
from taskmem._core.model.verdict import VerdictLike
from taskmem._core.runtime.threads import batches
from taskmem._core.storage.lookup import find_item
from taskmem._core.storage.public import public_records
from taskmem._core.storage.schema import KINDS, Stored
from taskmem._core.storage.transaction import PAGE, Transaction
from taskmem._core.upkeep import erase
from taskmem._core.upkeep.audit import missed_by_index
from taskmem._core.upkeep.maintain import maintain
from taskmem._core.write.credit import ids_of
from taskmem._service.learn import learn
from taskmem._service.parts import Parts, assemble
from taskmem._service.playbook.view import PlaybookView
from taskmem._service.remember import remember
from taskmem._service.remove import erase_user, remove
from taskmem._service.review import review
from taskmem._service.service import Service
from taskmem._service.update import with_advice

RecordKind = Literal["step", "note", "rule", "episode"]
Memory = TypeVar("Memory", bound="TaskMem")
_UNNAMED: Any = object()


class TaskMem:
    """Stores an agent's judged steps, and turns similar past ones into advice.

    Args:
        path: A folder, or the URL of a Chroma server. With no path and no `vectorstore`, the store is
            in memory and belongs to this object alone.
        vectorstore: A `ChromaDB`, instead of `path`.
        chat_client: The LLM that keeps the playbook. Without one, judged runs are only quoted.
        eval_func: The critic: a function, async or not, from the messages to a verdict.
        user_summary_prompt: Plain guidance on what the rules should be about.
        zh_mode: Chinese prompts and framing, and for a new store a multilingual embedder if installed.
        policy: A `Policy`, a preset's name or a policy file. Default: the folder's policy.json, if any.
        count_tokens: Replaces the built-in estimate of a text's tokens.
        read_only: Serve what is stored and learn nothing. A write raises, and an integration records nothing.
        read_result: Replaces `taskmem.read_result`, which says how a tool call went.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        vectorstore: ChromaDB | None = None,
        chat_client: ChatClient | None = None,
        eval_func: Critic | None = None,
        user_summary_prompt: str | None = None,
        zh_mode: bool = False,
        policy: Policy | str | os.PathLike[str] | None = None,
        count_tokens: TokenCounter | None = None,
        read_only: bool = False,
        read_result: ResultReader | None = None,
    ) -> None:
        self._service = Service(
            assemble(
                path,
                vectorstore,
                chat_client,
                eval_func,
                user_summary_prompt,
                zh_mode,
                policy,
                count_tokens,
                read_only,
                read_result,
            )
        )

    @property
    def policy(self) -> Policy:
        """The settings that this memory uses."""
        return self._parts.policy

    @property
    def playbook(self) -> PlaybookView:
        """The rules and their history: `show`, `log`, `diff`, `rollback` and `check`."""
        return PlaybookView(self._parts, self._scope)

    def scoped(self, user: str = _UNNAMED, project: str = _UNNAMED) -> Self:
        """Return this memory narrowed to a user, a project or both.

        It stores under those names, and recalls from them and from the wider scopes, such as the whole
        project. Passing None raises InputError, so that a caller without an id does not get everyone's
        records.
        """
        names = {
            label: name for label, name in (("user", user), ("project", project)) if name is not _UNNAMED
        }
        if missing := [label for label, name in names.items() if name is None]:
            raise InputError(
                f"scoped() got {missing[0]}=None, which would open a wider view than one {missing[0]}'s. "
                f"Give a guest a name of their own, such as a session id, or leave {missing[0]} out."
            )
        if not names:
            raise InputError("scoped() needs a user, a project or both.")
        return narrowed(self, **names)

    async def add_messages(
        self,
        messages: Iterable[Any],
        *,
        verdict: VerdictLike | None = None,
        outcome: VerdictLike | None = None,
        episode_id: str | None = None,
        served: Recall | Iterable[str] | None = None,
        tags: Mapping[str, str] | None = None,
        share: bool = False,
    ) -> Recorded:
        """Store each assistant turn of a history as a step, once. It is durable when this returns.

        Args:
            messages: The whole history so far.
            verdict: Stands in for the critic on the last step.
            outcome: A verdict on the whole run.
            episode_id: Names the run. Without it, a history continues the stored run that it extends.
            served: The advice that the agent got, unless it is in `messages` or this process recalled it.
            tags: Stored with the run, such as its agent, model or prompt version.
            share: Let all users of this memory's project learn from the run, without its personal values.
        """
        recorded, _ = await (self._service.shared() if share else self._service).add(
            messages, verdict=verdict, outcome=outcome, episode_id=episode_id, served=served, tags=tags
        )
        return recorded

    async def feedback(self, episode_id: str, outcome: VerdictLike) -> None:
        """Record how a run ended. Name the run by its id, or by the id of one of its LLM responses."""
        await self._service.feedback(episode_id, outcome)

    async def recall(
        self,
        messages: Iterable[Any] | str,
        *,
        budget: int | None = None,
        episode_id: str | None = None,
        tools: Iterable[Any] | None = None,
        tags: Mapping[str, str] | None = None,
        explain: bool = False,
    ) -> Recall:
        """Return the advice for the next step after `messages`, within `budget` tokens.

        It makes at most one LLM call, and stores no trace of the query. An empty text asks for the notes
        alone. With `tools`, the request's tool schemas or names, advice to call any other tool is withheld.
        With `tags`, only runs that have them all give advice. `explain` says what became of each candidate.
        """
        return await self._service.recall(
            messages, budget=budget, episode_id=episode_id, tools=tools, tags=tags, explain=explain
        )

    async def retrieval_update(
        self,
        messages: Iterable[Any],
        *,
        placement: Placement = "system",
        budget: int | None = None,
        episode_id: str | None = None,
        tools: Iterable[Any] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> list[Any]:
        """Return a copy of `messages`, in the same format, with advice in the system prompt or at the end."""
        return await with_advice(
            self._service, messages, placement, budget=budget, episode_id=episode_id, tools=tools, tags=tags
        )

    async def learn(self, limit: int | None = None, *, rebuild: bool = False) -> Learned:
        """Have the LLM update the rules now, from at most `limit` runs that it has not learned from yet.

        The result is the number of runs, and its `changes` say what was added, changed and dropped, and why.
        With `rebuild`, every run is read again, and the learned rules are written anew from the runs alone.
        """
        return await learn(self._parts, self._scope, limit, rebuild=bool(rebuild))

    async def review(self, id: str, status: Status, text: str | None = None) -> Rule:
        """Approve or reject a rule or a quoted step, and with `text` reword it. "learned" undoes a review.

        An approved rule stays after its runs are removed. Rejected advice is no longer given in this memory's
        scope (its user or project).
        """
        return await review(self._parts, self._scope, id, status, text)

    async def remember(
        self,
        text: str,
        *,
        kind: NoteKind | None = None,
        pinned: bool | None = None,
        replaces: str | Sequence[str] | None = None,
        importance: float | None = None,
        provenance: Provenance | None = None,
    ) -> Note:
        """Store a note. A repeat is merged, and a note that it `replaces` is kept but no longer served.

        Left out, `kind`, `pinned` and `importance` are those of the note that it replaces, or else "fact",
        False and 0.5. A pinned note is in every recall, so one that the token budget has no room for is
        refused. A "preference" follows its user across projects. There is one "open_thread" (unfinished work)
        for each `provenance.source`, updated in place.
        """
        older = ids_of([replaces] if isinstance(replaces, str) else replaces or (), "replaces")
        return await remember(
            self._parts,
            self._scope,
            text,
            older,
            kind=kind,
            pinned=pinned,
            importance=importance,
            provenance=provenance,
        )

    async def judge_pending(self) -> int:
        """Run the critic on the steps that a crash or cancellation left unjudged, and return how many."""
        judge, costs = self._parts.judge, self._parts.costs
        with costs.judging(self._scope):
            judged = await judge.resume(self._scope) if judge else 0
        await costs.save()
        return judged

    async def get(self, id: str) -> Step | Rule | Note | None:
        """Return the step, rule or note with this id, or None if this memory's user or project has none."""
        check_name("id", id)
        found = await self._service.read(
            lambda tx: public_records(tx, [item]) if (item := find_item(tx, self._scope, id)) else []
        )
        return found[0] if found else None

    async def episode(self, id: str) -> Episode:
        """Return the run with this id or response id, with its steps in order, or raise NotFoundError."""
        return await self._service.episode(id)

    async def records(
        self,
        kind: RecordKind | None = None,
        *,
        limit: int | None = None,
        offset: int = 0,
        newest_first: bool = False,
    ) -> AsyncIterator[Any]:
        """Iterate over one kind of record, or by default over steps and then notes, loaded in batches."""
        if not all(isinstance(n, int) and n >= 0 for n in (offset, 0 if limit is None else limit)):
            raise InputError("limit and offset must be whole numbers, and cannot be negative.")
        wanted, read = [_kind(name) for name in ([kind] if kind else ["step", "note"])], self._service.read
        listed = await read(lambda tx: [(k, i) for k in wanted for i in tx.ids(k, self._scope.listed)])
        listed = (listed[::-1] if newest_first else listed)[offset:][:limit]
        for page in batches(listed, PAGE // 10 if kind == "episode" else PAGE):
            for item in await read(partial(_load, page)):
                yield item

    async def count(self, kind: RecordKind = "step") -> int:
        """Return how many steps, or records of another `kind`, `records` would list."""
        stored = _kind(kind)
        return await self._service.read(lambda tx: len(tx.ids(stored, self._scope.listed)))

    async def forget(self, id: str) -> None:
        """Remove the step, note, rule or run with this id.

        A run's steps go with it unless another run shares them, and so do learned rules that no other run
        supports.
        """
        check_name("id", id)
        await remove(self._parts, lambda tx: erase.forget(tx, self._scope, id))

    async def clear(self) -> None:
        """Remove the records of this memory's user or project, and any runs that the user shared.

        On a memory that was not narrowed with `scoped`, remove everything.
        """
        await remove(self._parts, lambda tx: erase.clear(tx, self._scope))

    async def erase(self, user: str) -> Erased:
        """Remove all that came from a user, in every project, and wipe it from a local store's files."""
        return await erase_user(self._parts, self._scope, user)

    async def maintain(self, dry_run: bool = False) -> Maintained:
        """Merge duplicates, forget by age and usefulness, and hold the size cap, as the policy says.

        It touches only the records of this memory's user or project, and never a pinned note. A dry run only
        reports.
        """
        done = await maintain(self._parts.db, self._scope, self.policy, bool(dry_run))
        return replace(done, mended=await missed_by_index(self._parts.db, self._scope, mend=not dry_run))

    async def aclose(self) -> None:
        """Finish background work and let go of the store. A later call opens it again."""
        try:
            await self._parts.backlog.close()
            await self._parts.costs.save()
        finally:
            await self._parts.db.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def _parts(self) -> Parts:
        return self._service.parts

    @property
    def _scope(self) -> Scope:
        return self._service.scope


def service_of(memory: TaskMem) -> Service:
    """Return the `Service` behind a memory, which has the operations that are not public."""
    return memory._service


def narrowed(memory: Memory, user: str | None = None, project: str | None = None) -> Memory:
    """Like `TaskMem.scoped`, but a name that is None is left out instead of refused."""
    return with_service(memory, memory._service.scoped(user, project))


def with_service(memory: Memory, service: Service) -> Memory:
    """A copy of the memory that works through another service, such as that of a narrower scope."""
    view = copy.copy(memory)
    view._service = service
    return view


def _kind(name: str) -> type[Stored]:
    if name not in ("step", "note", "rule", "episode"):
        raise InputError(f"kind must be step, note, rule or episode, not {name!r}.")
    return KINDS[name]


def _load(page: Sequence[tuple[type[Stored], str]], tx: Transaction) -> list[Step | Rule | Note | Episode]:
    kinds = dict.fromkeys(kind for kind, _ in page)
    found = (tx.get(kind, [name for of, name in page if of is kind]) for kind in kinds)
    return public_records(tx, [record for records in found for record in records.values()])
