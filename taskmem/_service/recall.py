"""Carries out `recall`: finds similar runs, learns rules from new ones, and fits the advice into a budget."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any, Literal

from taskmem._core.advice.block import is_quote, pack, quote
from taskmem._core.advice.pick import pick
from taskmem._core.history.history import History
from taskmem._core.model.messages import (
    LLMChatResponse,
    Situation,
    ToolMessage,
    UserMessage,
    calls_of,
    start_and_end,
)
from taskmem._core.model.policy import Policy, for_turn
from taskmem._core.model.protocols import Vector
from taskmem._core.model.records import Note, Recall, Rule, Step
from taskmem._core.model.scope import Scope, checked_tags, label_of
from taskmem._core.model.tools import error_line, tool_names
from taskmem._core.model.verdict import instructions_id
from taskmem._core.runtime.log import logger
from taskmem._core.search.choose import Playbook, choose_examples, find_playbook
from taskmem._core.search.examples import Found, Nearby, find_examples
from taskmem._core.search.notes import find_notes
from taskmem._core.search.rank import Near, Query, Ranked, Stop, Why, nearest, rank, shared_by_all, without
from taskmem._core.storage.embedding import substance
from taskmem._core.storage.lookup import records_of
from taskmem._core.storage.masking import Masker, steps_in
from taskmem._core.storage.note_index import has_notes, standing_rows
from taskmem._core.storage.public import public_note, public_rule, public_step, tools_of
from taskmem._core.storage.runs import Example
from taskmem._core.storage.schema import StoredRule, playbook_row, situation_of_text
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.frame import phrase
from taskmem._core.write.credit import is_held_out
from taskmem._service.explain import explained, mask_candidates
from taskmem._service.learn import due_scope, learn_once
from taskmem._service.parts import Parts
from taskmem._service.review import quote_id

_CHARS_A_TOKEN = 2.5


@dataclass(frozen=True)
class Quote:
    """A past example worded as advice (`rule.text`), with other users' personal values hidden."""

    rule: Rule
    step: Step
    example: Example


@dataclass(frozen=True)
class Offers:
    """The rules, past examples and notes that a recall found, best first, before the token limit applies."""

    playbook: Sequence[Rule] = ()
    quotes: Sequence[Quote] = ()
    notes: Sequence[Note] = ()
    plan: Sequence[Step] = ()
    at: float = field(default=0.0, compare=False)
    """When they were found."""
    versions: tuple[str, ...] = ()


def rules_of(rules: Sequence[StoredRule], query: Query, zh: bool) -> list[Rule]:
    """Return the rules as advice shows them, with other users' personal values hidden.

    A learned rule that is tentative, or comes only from unjudged runs, gets a remark that says so.
    """

    def marked(rule: Rule) -> Rule:
        name = "rule_unjudged" if not rule.judged else "rule_tentative" if rule.tentative else ""
        return (
            replace(rule, text=phrase(name, zh, text=rule.text))
            if name and rule.status == "learned"
            else rule
        )

    return [marked(public_rule(query.masker.rule(rule))) for rule in rules]


def quotes_of(examples: Sequence[Example], query: Query, zh: bool, budget: int) -> list[Quote]:
    quotes: dict[str, Quote] = {}
    for example in examples:
        shown = query.masker.example(example)
        rule = quote(shown, zh, int(budget * _CHARS_A_TOKEN), query.policy.retrieve.plan_steps)
        if rule is None:
            query.passes(example.step, Stop("evidence", "It is too long to show whole, and has no comment."))
        elif rule.text in quotes:
            query.passes(example.step, Stop("duplicate", "Another item has the same text."))
        else:
            step = public_step(shown.step)
            step = replace(step, outcome=shown.verdict) if example.is_run else step
            quotes[rule.text] = Quote(rule, step, shown)
    return list(quotes.values())


def packed(parts: Parts, offers: Offers, sent: Collection[str], budget: int) -> Recall:
    """Fit the advice that was found into `budget` tokens, leaving out the items whose ids are in `sent`."""
    quotes = sorted(offers.quotes, key=lambda each: each.example.is_run)
    block = pack(
        [each.rule for each in quotes if each.rule.id not in sent],
        [note for note in offers.notes if note.id not in sent],
        budget=budget,
        count=parts.count_tokens,
        zh=parts.zh,
        whole=[each.rule.id for each in quotes if each.example.kind not in ("wrong", "commented")],
        playbook=[rule for rule in offers.playbook if rule.id not in sent],
    )
    source: Literal["distilled", "quoted", "none"] = (
        "distilled"
        if any(not is_quote(rule) for rule in block.rules)
        else "quoted"
        if block.rules
        else "none"
    )
    steps = [each.step for each in offers.quotes]
    plan, versions = list(offers.plan), offers.versions if source == "distilled" else ()
    return Recall(steps, block.rules, block.notes, block.text, block.tokens, source, plan, versions=versions)


_EMBEDDED_AGAIN = 12


async def steps_near(parts: Parts, query: Query, situation: Situation) -> tuple[list[Ranked], Vector]:
    """Return the stored steps most like a situation, ranked, and the vector that was searched with.

    If the current request and the stored ones share a preamble, the nearest are embedded and compared again
    without it.
    """
    settings = query.policy.retrieve
    (vector,) = await parts.db.vectors([situation], query=True)

    def search(tx: Transaction) -> tuple[list[Ranked], frozenset[str]]:
        tx.view.expect([*map(playbook_row, query.scope.wider), *standing_rows(query.scope)])
        near = nearest(tx, query, situation, vector)
        if shared := shared_by_all(situation, [each.situation for each in near]):
            near = [each._replace(situation=without(each.situation, shared)) for each in near]
        return rank(without(situation, shared) if shared else situation, near, settings), shared

    ranked, shared = await parts.db.read(search)
    if not shared:
        return ranked, vector
    bare, best = without(situation, shared), [each.step for each in ranked[:_EMBEDDED_AGAIN]]
    situations = [without(step.situation, shared) for step in best]
    (vector,), theirs = await parts.db.vectors([bare], query=True), await parts.db.vectors(situations)
    near = [
        Near(step, each, float(vector @ own))
        for step, each, own in zip(best, situations, theirs, strict=True)
    ]
    return rank(bare, near, settings), vector


async def notes_for(
    parts: Parts, scope: Scope, history: History, policy: Policy, why: Why | None, episode_id: str | None
) -> list[Note]:
    """Return the remembered facts like the request, or sharing a keyword with it or the last tool result."""
    if not await parts.db.read(lambda tx: has_notes(tx, scope)):
        return []
    now, request = history.situation(history.upcoming), situation_of_text(_topic(history))
    vector = (await parts.db.vectors([request], query=True))[0] if now.observation.strip() else None
    mentioned = f"{now.request}\n{now.observation}\n{now.task}"
    notes = await parts.db.read(lambda tx: find_notes(tx, scope, vector, mentioned, policy, why, episode_id))
    return [public_note(note) for note in notes]


def _topic(history: History) -> str:
    """Return the user's latest message that has a subject. One such as "Yes, go ahead" is passed over."""
    said = history.messages[: history.position(history.upcoming)]
    topics = (m.content for m in reversed(said) if m.role == "user" and substance(m.content) >= 0.5)
    return start_and_end(next(topics, history.situation(history.upcoming).request), 1000)


@dataclass(frozen=True)
class Asked:
    """The options of a recall."""

    budget: int | None = None
    episode_id: str | None = None
    tools: Iterable[Any] | None = None
    """The request's tools, as schemas or names."""
    wait: float | None = None
    """If set, the recall does not wait for the distiller, and waits at most this many seconds for an LLM's
    pick of steps.
    """
    sent: Collection[str] = ()
    """The ids of advice that the run has been given already."""
    tags: Mapping[str, str] | None = None
    explain: bool = False
    whole_playbook: bool = False
    """Serve the view's playbooks, whatever the request and the holdout."""
    steady: bool = False
    """Give the same block through a request's tool calls, unless an error needs its repair."""


async def recall_for(parts: Parts, scope: Scope, history: History, asked: Asked) -> Recall:
    """Return the advice for the agent's next step after `history`, within the token budget."""
    turn = history.request_step if asked.steady else history.upcoming
    policy = for_turn(parts.policy, first=turn <= history.greetings)
    budget = policy.retrieve.budget if asked.budget is None else asked.budget
    held_out = (
        None if asked.whole_playbook else is_held_out(policy.retrieve.holdout, history, asked.episode_id)
    )
    query = Query(
        scope=scope,
        policy=policy,
        masker=Masker(policy.retrieve.mask, scope, history.messages),
        read_result=parts.read_result,
        instructions=instructions_id(history.prompt),
        taken=set(history.step_ids[: history.upcoming]),
        tools=tool_names(asked.tools),
        label=label_of(checked_tags(asked.tags)),
        why=Why() if asked.explain else None,
    )
    offers = Offers()
    if budget and not held_out:
        offers = await (_steady_offers if asked.steady else _offers)(parts, query, history, asked, budget)
    elif asked.explain:  # Nothing is served, and the explanation says what would have been.
        await _offers(replace(parts, chat=None), query, history, asked, budget)
    recall = packed(parts, offers, asked.sent, budget)
    if (why := query.why) is not None:
        await parts.db.read(lambda tx: mask_candidates(tx, why, query.masker))
        recall = replace(recall, explanation=explained(why, recall, asked.sent, budget, bool(held_out)))
    parts.recent.note(history, asked.episode_id, recall, held_out)
    logger.debug(
        "Recalled {} steps and {} notes; source {}", len(recall.steps), len(recall.notes), recall.source
    )
    return recall


async def _offers(parts: Parts, query: Query, history: History, asked: Asked, budget: int) -> Offers:
    """Find all the rules, past examples and notes that could be advice. An empty request gets only notes."""
    began, request, now = (
        time.time(),
        history.situation(history.request_step),
        history.situation(history.upcoming),
    )
    nearby, vector = Nearby(request), None
    if request.observation.strip():
        ranked, vector = await steps_near(parts, query, request)
        nearby = Nearby(request, ranked)
    if history.upcoming > history.request_step and now.observation.strip():
        nearby = replace(
            nearby, for_result=(await steps_near(parts, query, now))[0], errors=_errors(parts, history)
        )
    offers = Offers(at=began)
    if vector is not None or nearby.for_result or asked.whole_playbook:
        choose = partial(_choose, query, history, nearby, vector, asked.whole_playbook)
        found, playbook, examples = await parts.db.read(choose)
        if query.policy.retrieve.strategy == "llm" and len(examples) > 1:
            examples = await _picked(parts, query, history, examples, asked.wait)
        # A recall makes at most one LLM call. New rules can displace examples, so both are chosen again.
        elif await _learn(parts, query, found, playbook, asked.wait):
            _, playbook, examples = await parts.db.read(choose)
        quotes = quotes_of(examples, query, parts.zh, budget)
        rules, plan = rules_of(playbook.rules, query, parts.zh), _plan(query, history, quotes)
        offers = Offers(rules, quotes, (), plan, began, playbook.versions)
    notes = await notes_for(parts, query.scope, history, query.policy, query.why, asked.episode_id)
    return replace(offers, notes=notes)


def _choose(
    query: Query, history: History, nearby: Nearby, vector: Vector | None, whole: bool, tx: Transaction
) -> tuple[Found, Playbook, list[Example]]:
    found = find_examples(tx, query, nearby)
    called = {call.name for message in history.messages for call in calls_of(message)}
    playbook = find_playbook(tx, query, vector, found, called, whole)
    examples = choose_examples(query, found, playbook)
    query.masker.load(tx, steps_in(examples), playbook.rules)
    return found, playbook, examples


async def _learn(parts: Parts, query: Query, found: Found, playbook: Playbook, wait: float | None) -> bool:
    """Have the LLM learn rules now, if the similar runs in `found` include new ones that are worth a call.

    Return True if the call ended in time for this recall to use its rules.
    """
    if parts.chat is None or parts.db.read_only or query.policy.retrieve.serve == "approved":
        return False
    others = [episode for episode in found.episodes if episode.steps and episode.steps[-1] not in query.taken]
    if not (due := due_scope(others, playbook.read_scopes, playbook.stale_scopes)):
        return False
    work = partial(learn_once, parts, *due, query.taken)
    return await parts.calls.start(due[0].key, work, wait=wait is None)


async def _picked(
    parts: Parts, query: Query, history: History, examples: Sequence[Example], wait: float | None
) -> list[Example]:
    """Have the LLM pick which past `examples` to give as advice. Without an LLM, return the first few."""
    seconds, now = min(wait or inf, query.policy.encode.distill_timeout), history.situation(history.upcoming)
    top_k = query.policy.retrieve.top_k
    picked = list(examples[:top_k])
    if parts.chat and not parts.calls.is_resting:
        chat = parts.costs.metered(parts.chat, "pick", query.scope)

        async def ask(message: UserMessage) -> LLMChatResponse:
            return await parts.calls.watched(partial(chat.create, [message]))

        picked = await pick(ask, now, examples, query.masker, top_k, parts.zh, seconds)
    for each in examples:
        query.passes(each.step, None if each in picked else Stop("limit", "Other steps were picked."))
    return picked


async def _steady_offers(parts: Parts, query: Query, history: History, asked: Asked, budget: int) -> Offers:
    """Return the advice found at the user's latest message, plus known fixes for any tool errors since.

    The advice is cached for the run. A new search could give other advice, which would break the provider's
    prompt cache.
    """
    request, upcoming = history.request_step, history.upcoming
    tools = None if query.tools is None else frozenset(query.tools)
    keys = [
        (
            query.scope.key,
            history.before(step),
            query.instructions,
            asked.episode_id,
            budget,
            tools,
            query.label,
        )
        for step in range(upcoming, request - 1, -1)
    ]
    kept = next(filter(None, map(parts.offers.get, keys)), None) if upcoming > request else None
    if kept is None or not await parts.db.read(partial(_is_intact, kept)):
        at_request = history.until(request)
        masker = Masker(query.policy.retrieve.mask, query.scope, at_request.messages)
        kept = await _offers(parts, replace(query, masker=masker), at_request, asked, budget)
    if upcoming > request and _errors(parts, history):
        found = await _offers(replace(parts, chat=None), query, history, asked, budget)
        known = {each.example.advice for each in kept.quotes}
        repairs = [q for q in found.quotes if q.example.kind == "repair" and q.example.advice not in known]
        ids = {each.rule.id for each in repairs}
        kept = replace(kept, quotes=[*repairs, *(each for each in kept.quotes if each.rule.id not in ids)])
    return parts.offers.put(keys[0], kept, 20 * budget)


def _is_intact(offers: Offers, tx: Transaction) -> bool:
    """Whether cached advice may still be served: none has been forgotten, redacted or rejected since."""
    quoted = (name for each in offers.quotes for name in each.rule.source_ids)
    ids = {*quoted, *(item.id for item in (*offers.playbook, *offers.notes))}
    records = records_of(tx, ids).values()
    reviews = tx.get(StoredRule, (quote_id(each.rule.id) for each in offers.quotes)).values()
    is_rejected = any(isinstance(r, StoredRule) and r.status == "rejected" for r in (*records, *reviews))
    return len(records) == len(ids) and not is_rejected and all(each.scrubbed < offers.at for each in records)


def _errors(parts: Parts, history: History) -> list[str]:
    """Return the error line of each of the latest tool calls that failed because the call was wrong."""
    results = (message for message in history.lead(history.upcoming) if isinstance(message, ToolMessage))
    return [error_line(result) for result in results if parts.read_result(result) == "faulty"]


def _plan(query: Query, history: History, quotes: Sequence[Quote]) -> list[Step]:
    """Return the steps still ahead in the successful past run among `quotes`, if there is one.

    Its first steps are skipped where the current run has already called the same tools.
    """
    steps = next((list(each.example.shown) for each in quotes if each.example.kind == "won"), [])
    for position in history.actions[history.request_step : history.upcoming]:
        called = tuple(call.name for call in calls_of(history.messages[position]))
        if steps and tools_of(steps[0]) == called:
            del steps[0]
    return [public_step(step) for step in steps[: query.policy.retrieve.plan_steps]]
