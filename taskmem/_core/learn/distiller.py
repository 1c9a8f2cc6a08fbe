"""Learns rules from runs in one LLM call: writes the request, reads the reply, and edits the rules."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from anyio import to_thread

from taskmem._core.errors import ModelError
from taskmem._core.learn.edits import Editor
from taskmem._core.learn.reply import Reply, read_reply
from taskmem._core.learn.request import Request, Steering
from taskmem._core.model.policy import Policy
from taskmem._core.model.protocols import ChatClient, Vector
from taskmem._core.model.records import RuleChange
from taskmem._core.model.scope import Scope
from taskmem._core.model.tools import ResultReader
from taskmem._core.runtime.loops import own_work
from taskmem._core.runtime.tracing import traced
from taskmem._core.storage.database import Database
from taskmem._core.storage.schema import Stored, StoredEpisode, StoredPlaybook, StoredStep, situation_of_text
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.replies import share_that_fits, without_reasoning
from taskmem._core.text.strings import estimate_tokens

MOST_RUNS = 80
"""A call reads at most this many new runs, however short they are."""
_LEAST_WINDOW = 2000
_CUT_OFF = ("length", "max_tokens")


class Read(NamedTuple):
    """The result of one rule-learning LLM call: the ids of the runs that it read, and its changes to rules.

    Both are empty if the LLM's reply was not used.
    """

    record_ids: Sequence[str] = ()
    changes: Sequence[RuleChange] = ()


class Distiller:
    def __init__(self, db: Database, steering: Steering, policy: Policy, read_result: ResultReader) -> None:
        self._db, self._steering, self._window = db, steering, policy.encode.window
        self._load = partial(Request, mask=policy.retrieve.mask, read_result=read_result)

    async def alike_together(self, record_ids: Sequence[str]) -> dict[str, Vector]:
        """Return each run's task embedding by record id, with runs of similar tasks next to each other."""
        if not (tasks := await self._db.read(partial(_tasks, record_ids))):
            return {}
        names, vectors = [*tasks], np.array(await self._db.vectors([*map(situation_of_text, tasks.values())]))
        order, nearness = [0], vectors @ vectors.T
        for _ in names[1:]:  # Each run is followed by the nearest one that is left.
            nearness[:, order[-1]] = -np.inf
            order.append(int(nearness[order[-1]].argmax()))
        return {names[at]: vectors[at] for at in order}

    async def distil(
        self, chat: ChatClient, scope: Scope, runs: dict[str, Vector], afresh: bool = False
    ) -> Read:
        """Show the LLM as many of `runs` as fit in one request, and edit the stored rules as it replies.

        `runs` maps record ids to task embeddings. With `afresh`, the new rules replace all learned ones.
        """
        record_ids = [*runs][:MOST_RUNS]
        near = np.mean([runs[name] for name in record_ids[:10]], axis=0) if record_ids else None
        reply = None
        while reply is None:
            request = await self._db.read(lambda tx: self._load(tx, scope, record_ids, near, afresh=afresh))
            if not request.cases:
                return Read()
            reply = await self._ask(chat, request)
        for edit in reply.edits:
            edit.text, edit.why = request.without_values(edit.text), request.without_values(edit.why)
        texts = [*{edit.text: None for edit in reply.edits if edit.text}]
        vectors = dict(zip(texts, await self._db.vectors([*map(situation_of_text, texts)]), strict=True))

        def write(tx: Transaction) -> Read:
            if not _is_current(tx, request):
                return Read()
            changes = Editor(tx, request, vectors).apply(reply, afresh=afresh)
            return Read([case.run.episode.id for case in request.new], changes)

        return await self._db.write(write)

    async def _ask(self, chat: ChatClient, request: Request) -> Reply | None:
        """Send the request to the LLM, and return its parsed reply.

        If the LLM refuses the request as too long, halve the token limit for later requests and return None.
        """
        messages = await to_thread.run_sync(request.render, self._steering, self._window)
        size = min(sum(estimate_tokens(message.content) for message in messages), self._window)
        try:
            with own_work(), traced("distil", model=getattr(chat, "model", None)) as span:
                answer = await chat.create(messages)
                span.note(input_tokens=answer.prompt_tokens, output_tokens=answer.completion_tokens)
        except Exception as error:
            if size <= _LEAST_WINDOW or share_that_fits(str(error)) is None:
                raise
            self._window = max(size // 2, _LEAST_WINDOW)
            return None
        if answer.finish_reason in _CUT_OFF and len(request.new) > 1:  # Fewer runs need a shorter answer.
            self._window = max(size // 2, _LEAST_WINDOW)
        if answer.finish_reason in (*_CUT_OFF, "content_filter"):
            # Half of an answer may drop a rule and never come to its replacement.
            raise ModelError(f"its answer was cut off ({answer.finish_reason})")
        return read_reply(without_reasoning(answer.content))


def _tasks(record_ids: Sequence[str], tx: Transaction) -> dict[str, str]:
    """Return each run's task by record id, read from its second step since the first may be a greeting."""
    second = {run.id: run.steps[:2][-1] for run in tx.get(StoredEpisode, record_ids).values() if run.steps}
    steps = tx.get(StoredStep, second.values())
    return {run: steps[name].situation.task for run, name in second.items() if name in steps}


def _is_current(tx: Transaction, request: Request) -> bool:
    """Whether the LLM's reply to `request`, a prompt to learn rules, may still be applied.

    Not if the rules have changed since, or anything that the LLM was shown has been deleted or redacted.
    """

    def is_unchanged(shown: Sequence[Stored], field: str) -> bool:
        stored = tx.get(Stored, [each.id for each in shown])
        return all(getattr(stored.get(each.id), field, None) == getattr(each, field) for each in shown)

    runs, book = [case.run for case in request.cases], tx.one(StoredPlaybook, request.book.id)
    return (
        (book.version if book else 0) == request.book.version
        and is_unchanged(request.rules, "stale")
        and is_unchanged([run.episode for run in runs], "created")
        and is_unchanged([step for run in runs for step in run.steps], "scrubbed")
    )
