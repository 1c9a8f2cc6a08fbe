"""Stores one call of `add_messages` or `feedback`: the new steps, their run, and any verdict or outcome."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from taskmem._core.errors import InputError
from taskmem._core.history.history import History
from taskmem._core.model.messages import said
from taskmem._core.model.protocols import Vector
from taskmem._core.model.scope import ANONYMOUS, Scope
from taskmem._core.model.tools import ResultReader, has_fault
from taskmem._core.model.verdict import Verdict, instructions_id
from taskmem._core.storage.lookup import own_episode, records_of
from taskmem._core.storage.masking import with_values
from taskmem._core.storage.schema import (
    StoredEpisode,
    StoredPrompt,
    StoredResponse,
    StoredStep,
    response_row,
)
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.strings import digest
from taskmem._core.write.credit import Served, cited_in
from taskmem._core.write.episodes import aligned, episode_for, is_new_attempt, next_attempt, note_overlap
from taskmem._core.write.outcomes import is_news, redact_run, taken_by, with_outcome, with_verdict


@dataclass(frozen=True, kw_only=True)
class Add:
    """The checked arguments of `add_messages`. The critic judges `judge_steps`: "none", "last" or "each"."""

    scope: Scope
    history: History
    episode_id: str | None
    verdict: Verdict | None
    outcome: Verdict | None
    served: Served
    served_is_guess: bool
    held_out: bool | None
    response_id: str | None
    judge_steps: str
    read_result: ResultReader
    tags: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Added:
    """The result of storing a message history: the run's id, and the ids of its new steps.

    `due` maps the id of each step that awaits the critic's verdict to its index in the history.
    """

    episode_id: str = ""
    new_ids: list[str] = field(default_factory=list)
    due: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """What must be written to store a message history, given what is stored already.

    Steps are named by their index in the history.
    """

    episode: StoredEpisode
    history: History
    joining: dict[int, str]
    """The ids of the history's steps that the stored run does not list yet."""
    touched: dict[int, StoredStep | None]
    """The steps that may need writing, each as it is stored now, or None if it is new."""
    due: dict[str, int]
    """The last step, if it is new and the critic is to judge it."""

    @property
    def new_steps(self) -> list[int]:
        return [n for n, stored in self.touched.items() if stored is None]


class MissingVectors(Exception):
    """Raised, before a history is stored, if some of its new steps (by index) have not been embedded."""

    def __init__(self, steps: list[int]) -> None:
        self.steps = steps


def plan_add(tx: Transaction, add: Add) -> Plan:
    """Find the run that the added messages belong to, and which of their steps are new or may change."""
    # An add that only brings a judgement is no resent run catching up.
    episode = episode_for(tx, add.scope, add.history, add.episode_id, tx.now(), tidy=not add.outcome)
    history = aligned(tx, episode, add.history)
    if add.episode_id and is_new_attempt(episode, history, add.outcome):
        episode, history = next_attempt(tx, episode), add.history
    joining = _joining(episode, history)
    last = len(history.step_ids) - 1
    # The step before a joining one may just have got its result.
    near = sorted({n for joined in (*joining, last + 1) for n in (joined - 1, joined) if 0 <= n <= last})
    stored = tx.get(StoredStep, [history.step_ids[n] for n in near])
    touched = {
        n: step for n in near if (step := stored.get(history.step_ids[n])) or n in joining or n == last
    }
    is_due = last in touched and touched[last] is None and add.judge_steps == "last" and not add.verdict
    return Plan(episode, history, joining, touched, {history.step_ids[last]: last} if is_due else {})


def apply_add(tx: Transaction, add: Add, vectors: Mapping[int, Vector]) -> Added:
    """Store the added messages' steps and their run. `vectors` has the new steps' embeddings, by index.

    It calls `plan_add` again, since the store may have changed while the steps were embedded.
    """
    plan, now = plan_add(tx, add), tx.now()
    if missing := [n for n in plan.new_steps if n not in vectors]:
        raise MissingVectors(missing)
    episode, history, joining, last = plan.episode, plan.history, plan.joining, len(plan.history.step_ids) - 1
    add = replace(add, history=history)
    added, news = Added(episode.episode_id), None
    for n, known in plan.touched.items():
        step = known or _new_step(add, episode, n, tx.now())
        if len(results := history.results(n)) > len(step.results):
            step = replace(step, results=results, failed=has_fault(results, add.read_result))
        if episode.episode_id not in step.episodes and (n in joining or n == last):
            step = taken_by(step, episode.episode_id)
        # A step that episodes share keeps its first result, but another result deserves another verdict.
        result_differs = (
            bool(results) and said(results) != said(step.results) and episode.digest != history.digests[-1]
        )
        if result_differs and has_fault(results, add.read_result) != step.failed:
            step = replace(step, latest=results, changed=tx.now(), failed=not step.failed)
        fresh = known is None or step.results != known.results or known.pending or result_differs
        if n == last and add.verdict:
            news = add.verdict if is_news(step, add.verdict) else None
            step = with_verdict(step, add.verdict, tx.now(), episode.episode_id)
        elif fresh and (add.judge_steps == "each" or (add.judge_steps == "last" and n == last)):
            step = replace(step, pending=True)
            added.due[step.id] = n
        tx.put(step, None if known else vectors[n])
        added.new_ids += [] if known else [step.id]

    changed = _extended(tx, episode, add, joining)
    if add.episode_id is None and not (add.verdict or add.outcome):
        changed = note_overlap(episode, changed)
    if news or changed.digest != episode.digest or joining:
        changed = changed.revised(news)
    if add.response_id and history.step_ids:
        changed = _with_response(tx, changed, add.response_id, now)
    if add.outcome:
        changed = with_outcome(tx, changed, add.outcome, tx.now())
    changed = replace(changed, labels={**changed.labels, **add.tags})
    changed = redact_run(tx, changed, history.secrets, add.verdict, add.outcome)
    is_same = episode.updated and replace(changed, repeated=episode.repeated) == episode
    tx.put(changed if is_same else replace(changed, updated=now))
    return added


def attach_outcome(tx: Transaction, scope: Scope, name: str, outcome: Verdict) -> None:
    """Store an outcome for the run that has `name` as its id, or as the id of one of its LLM responses."""
    episode = own_episode(tx, scope, name)
    if episode.ambiguous:
        raise InputError(
            f"Two runs began alike and were both given the id {name!r}, so the outcome may be either's. "
            "Use the episode_id of each run's latest add, or pass an episode_id of your own to every add."
        )
    tx.put(redact_run(tx, with_outcome(tx, episode, outcome, tx.now()), frozenset(), outcome))


def _joining(episode: StoredEpisode, history: History) -> dict[int, str]:
    """Return the ids of the steps in `history` that the stored run lacks, keyed by their index."""
    listed = set(episode.steps)
    # The id of a greeting depends on the system prompt, whose clock may have moved since it was listed.
    first = history.greetings if listed else 0
    return {n: step_id for n, step_id in enumerate(history.step_ids) if n >= first and step_id not in listed}


def _new_step(add: Add, episode: StoredEpisode, n: int, now: float) -> StoredStep:
    history = add.history
    return StoredStep(
        id=history.step_ids[n],
        scope=add.scope,
        created=now,
        episode_id=episode.episode_id,
        parent=history.step_ids[n - 1] if n else "",
        context=history.context(n),
        lead=history.lead(n),
        action=history.messages[history.actions[n]],
    )


def _extended(tx: Transaction, episode: StoredEpisode, add: Add, joining: Mapping[int, str]) -> StoredEpisode:
    """Return the run's record, updated with the new steps, system prompt and given advice in `add`."""
    history = add.history
    if episode.steps and not history.step_ids and any(message.role == "tool" for message in history.tail):
        raise InputError("These tool results come without their call. Pass the whole history at each add.")
    # A history that is not the whole episode, such as a sliding window, adds its steps at the end.
    whole = set(episode.steps) <= set(history.step_ids)
    steps = tuple(history.step_ids) if whole else (*episode.steps, *joining.values())
    if add.held_out is not None and (not episode.updated or 0 < len(episode.steps) <= history.greetings):
        episode = replace(episode, held_out=add.held_out, opening=history.opening[:12])
    if not episode.prompt and history.prompt:
        prompt_id = "p" + digest(add.scope.namespace, *(message.content for message in history.prompt))
        if not tx.one(StoredPrompt, prompt_id):
            tx.put(StoredPrompt(id=prompt_id, scope=add.scope, messages=tuple(history.prompt)))
        episode = replace(episode, prompt=prompt_id, instructions=instructions_id(history.prompt))
    if add.scope.user in (None, ANONYMOUS) and (episode.personal is not None or not episode.steps):
        new = min(joining, default=len(history.actions))
        start = history.actions[new - 1] if new else 0
        episode = replace(episode, personal=with_values(episode.personal or {}, history.messages, start))
    at_end = steps[-1:] == tuple(history.step_ids[-1:])
    if at_end and (joining or len(history.tail) >= episode.tail_results + len(episode.tail)):
        tail = tuple(history.tail)
        results = step.results if steps and (step := tx.one(StoredStep, steps[-1])) else ()
        shared = len(results) if tail[: len(results)] == results else 0
        episode = replace(episode, digest=history.digests[-1], tail_results=shared, tail=tail[shared:])
    # A recall made after the run was stored, on the same words, was not served to it.
    served = add.served if joining or not add.served_is_guess else Served()
    shown = dict.fromkeys((*episode.served, *served.ids))
    cited = [item for n in joining for item in cited_in(history.messages[history.actions[n]].content)]
    return replace(
        episode,
        steps=steps,
        served=tuple(shown),
        sources=tuple(
            step for step in dict.fromkeys((*episode.sources, *served.sources)) if step not in shown
        ),
        advice_tokens=max(episode.advice_tokens, served.tokens),
        versions=tuple(dict.fromkeys((*episode.versions, *served.versions))),
        cited=tuple(dict.fromkeys((*episode.cited, *records_of(tx, cited)))),
    )


def _with_response(tx: Transaction, episode: StoredEpisode, response_id: str, now: float) -> StoredEpisode:
    response = StoredResponse(
        id=response_row(episode.scope, response_id),
        scope=episode.scope,
        created=now,
        episode_id=episode.episode_id,
        response_id=response_id,
        steps=len(episode.steps),
    )
    tx.put(response)
    return replace(episode, has_responses=True)
