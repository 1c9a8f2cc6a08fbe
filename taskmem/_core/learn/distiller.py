"""One call of the distiller, stage by stage: load, write the request, ask, read the reply, and edit."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from anyio import to_thread

from taskmem._core.errors import ModelError
from taskmem._core.learn.edits import Editor, is_current, without_values
from taskmem._core.learn.material import MOST_RUNS, load_material
from taskmem._core.learn.reply import Reply, read_reply
from taskmem._core.learn.request import Request, Steering, request_for
from taskmem._core.model.policy import Policy
from taskmem._core.model.protocols import ChatClient, Vector
from taskmem._core.model.records import RuleChange
from taskmem._core.model.results import ResultReader
from taskmem._core.model.scope import Scope
from taskmem._core.model.situation import Situation
from taskmem._core.runtime.log import logger
from taskmem._core.runtime.loops import own_work
from taskmem._core.runtime.tracing import traced
from taskmem._core.storage.database import Database
from taskmem._core.storage.schema import StoredEpisode, StoredStep, situation_of_text
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.overflow import share_that_fits
from taskmem._core.text.reasoning import without_reasoning
from taskmem._core.text.tokens import estimate_tokens

_LEAST_WINDOW = 2000
_CUT_OFF = ("length", "max_tokens")


class _TooLong(ModelError):
    """The request or its answer was too long for the model, and a shorter request can be made."""


class Read(NamedTuple):
    """The rows of the runs that a call read, and its changes. It has neither if it was overtaken."""

    rows: Sequence[str] = ()
    changes: Sequence[RuleChange] = ()


class Distiller:
    def __init__(self, db: Database, steering: Steering, policy: Policy, read_result: ResultReader) -> None:
        self._db, self._steering = db, steering
        self._load = partial(load_material, mask=policy.retrieve.mask, read_result=read_result)
        self._window = policy.encode.window

    async def alike_together(self, rows: Sequence[str]) -> dict[str, Vector]:
        """The runs with their tasks' vectors: the first run, and then always the nearest to the one before.

        Runs of one kind so stand together, the won beside the lost.
        """
        tasks = await self._db.read(partial(_tasks, rows))
        if not tasks:
            return {}
        names, vectors = [*tasks], np.array(await self._db.vectors([*tasks.values()]))
        order, nearness = [0], vectors @ vectors.T
        for _ in names[1:]:
            nearness[:, order[-1]] = -np.inf
            order.append(int(nearness[order[-1]].argmax()))
        return {names[at]: vectors[at] for at in order}

    async def read(
        self, chat: ChatClient, scope: Scope, runs: dict[str, Vector], *, afresh: bool = False
    ) -> Read:
        """Read the first of these runs, as many as one call takes, and edit the scope's playbook."""
        rows = [*runs][:MOST_RUNS]
        near = np.mean([runs[row] for row in rows[:10]], axis=0) if rows else None
        material = await self._db.read(lambda tx: self._load(tx, scope, rows, near, afresh=afresh))
        if not (material.new or material.earlier):
            return Read()
        while True:
            request = await to_thread.run_sync(request_for, material, self._steering, self._window)
            try:
                reply = without_values(await self._ask(chat, request), material, request)
                break
            except _TooLong:
                logger.debug("The distiller's window is now {} tokens", self._window)
        texts = [*{edit.text: None for edit in reply.edits if edit.text}]
        vectors = dict(zip(texts, await self._db.vectors([*map(situation_of_text, texts)]), strict=True))

        def write(tx: Transaction) -> Read:
            if not is_current(tx, material, request):
                return Read()
            has_rules = any(edit.op == "add" for edit in reply.edits)
            changes = Editor(tx, material, request, vectors).apply(reply, afresh=afresh and has_rules)
            return Read([run.episode.id for run in request.runs[: request.new_count]], changes)

        done = await self._db.write(write)
        logger.debug("The distiller read {} runs, and made {} changes", len(done.rows), len(done.changes))
        return done

    async def _ask(self, chat: ChatClient, request: Request) -> Reply:
        size = min(sum(estimate_tokens(message.content) for message in request.messages), self._window)
        try:
            with own_work(), traced("distil", model=getattr(chat, "model", None)) as span:
                answer = await chat.create(request.messages)
                span.note(input_tokens=answer.prompt_tokens, output_tokens=answer.completion_tokens)
        except Exception as error:
            if size <= _LEAST_WINDOW or share_that_fits(str(error)) is None:
                raise
            self._window = max(size // 2, _LEAST_WINDOW)
            raise _TooLong from error
        if answer.finish_reason in (*_CUT_OFF, "content_filter"):
            # Half of an answer may drop a rule and never come to its replacement. Fewer runs need less.
            if answer.finish_reason in _CUT_OFF and request.new_count > 1:
                self._window = max(size // 2, _LEAST_WINDOW)
            raise ModelError(f"its answer was cut off ({answer.finish_reason})")
        return read_reply(without_reasoning(answer.content))


def _tasks(rows: Sequence[str], tx: Transaction) -> dict[str, Situation]:
    """By row, each run's task. Its first step may only be a greeting, so the second's is taken."""
    episodes = [episode for episode in tx.get(StoredEpisode, rows).values() if episode.steps]
    steps = tx.get(StoredStep, [episode.steps[:2][-1] for episode in episodes])
    known = ((episode.id, steps.get(episode.steps[:2][-1])) for episode in episodes)
    return {row: situation_of_text(step.situation.task) for row, step in known if step}
