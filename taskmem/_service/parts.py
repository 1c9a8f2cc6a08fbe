"""Checks the arguments of `TaskMem`, and builds its store, models and caches."""

import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from taskmem._backends.choose import embedder_for
from taskmem._backends.chroma.embedded.engine import DATABASE_FILE
from taskmem._backends.chroma.old_store import migrate
from taskmem._backends.chroma.store import ChromaDB
from taskmem._core.advice.block import PLAYBOOK_SHARE
from taskmem._core.errors import InputError, StoreError
from taskmem._core.learn.calls import Calls
from taskmem._core.learn.distiller import Distiller
from taskmem._core.learn.request import Steering
from taskmem._core.model.policy import Policy, policy_for
from taskmem._core.model.protocols import ChatClient, Critic, TokenCounter
from taskmem._core.model.tools import ResultReader, read_result
from taskmem._core.runtime.backlog import Backlog
from taskmem._core.runtime.memo import Memo
from taskmem._core.storage.database import Database
from taskmem._core.storage.embedding import Embedding
from taskmem._core.text.strings import clean, clip, estimate_tokens
from taskmem._core.write.costs import Costs
from taskmem._core.write.credit import RecentRecalls
from taskmem._core.write.critic import Judge
from taskmem.prompts import TASK_SUMMARY_PROMPT_EN, TASK_SUMMARY_PROMPT_ZH

if TYPE_CHECKING:
    from taskmem._service.recall import Offers

_GUIDANCE_CHARS = 8000


@dataclass(frozen=True)
class Parts:
    """The store, models, policy and caches of one `TaskMem`, shared by every copy that `scoped` returns."""

    db: Database
    distiller: Distiller
    calls: Calls
    costs: Costs
    judge: Judge | None
    chat: ChatClient | None
    backlog: Backlog
    recent: RecentRecalls
    offers: "Memo[object, Offers]"
    """The advice found for runs under way, cached so that their system prompt stays the same between tool
    calls.
    """
    read_result: ResultReader
    policy: Policy
    count_tokens: TokenCounter
    zh: bool
    location: str


def assemble(
    path: str | os.PathLike[str] | None,
    store: ChromaDB | None,
    chat: ChatClient | None,
    critic: Critic | None,
    guidance: str | None,
    zh: bool,
    policy: Policy | str | os.PathLike[str] | None,
    count_tokens: TokenCounter | None,
    read_only: bool,
    reader: ResultReader | None,
) -> Parts:
    _expect("path", path, isinstance(path, str | os.PathLike) and path != "", "a folder or a URL")
    _expect("vectorstore", store, isinstance(store, ChromaDB), "a ChromaDB")
    _expect("chat_client", chat, hasattr(chat, "create"), "an OpenAIChatClient or another ChatClient")
    _expect("eval_func", critic, callable(critic), "a function that takes the messages")
    _expect("user_summary_prompt", guidance, isinstance(guidance, str), "text")
    _expect("policy", policy, isinstance(policy, Policy | str | os.PathLike), "a Policy, a preset or a file")
    _expect("count_tokens", count_tokens, callable(count_tokens), "a function from text to a number")
    _expect("read_result", reader, callable(reader), "a function from a ToolMessage to what it says")
    if store is None:
        url = path if isinstance(path, str) and "://" in path else None
        store = ChromaDB(url=url) if url else ChromaDB(persist_directory=path)
    elif path is not None:
        raise InputError("Give a path or a vectorstore, not both: the vectorstore has its own location.")
    location = store.location
    if read_only and os.path.isabs(location) and not os.path.exists(os.path.join(location, DATABASE_FILE)):
        raise StoreError(
            f"There is no store at {location} to read. Fill it first: taskmem playbook import FILE"
        )
    policy = policy_for(policy, location)
    if (top_k := store.top_k) is not None:
        policy = policy.replace(retrieve={"top_k": top_k, "first_top_k": None})
    # One policy file serves programs with and without an LLM.
    if chat is None and policy.retrieve.strategy == "llm":
        policy = policy.replace(retrieve={"strategy": "hybrid"})
    db = Database(
        store._reader_for(read_only),
        Embedding(store.embedding, partial(embedder_for, zh=zh)),
        migrate,
        bool(read_only),
    )
    guidance = guidance or policy.encode.guidance
    guidance = clean(guidance or (TASK_SUMMARY_PROMPT_ZH if zh else TASK_SUMMARY_PROMPT_EN))
    room = int(PLAYBOOK_SHARE * policy.retrieve.budget)
    steering = Steering(clip(guidance, _GUIDANCE_CHARS), policy.encode.form, room, zh)
    backlog, reader = Backlog(), reader or read_result
    return Parts(
        db=db,
        distiller=Distiller(db, steering, policy, reader),
        calls=Calls(backlog, policy.encode.distill_timeout),
        costs=Costs(db, count_tokens or estimate_tokens),
        judge=None if critic is None or read_only else Judge(db, critic, policy.encode.critic_timeout),
        chat=chat,
        backlog=backlog,
        recent=RecentRecalls(),
        offers=Memo(40_000_000),
        read_result=reader,
        policy=policy,
        count_tokens=count_tokens or estimate_tokens,
        zh=zh,
        location=location,
    )


def _expect(name: str, value: Any, fine: bool, wanted: str) -> None:
    if value is not None and not fine:
        raise InputError(f"{name} must be {wanted}, not this {type(value).__name__}.")
