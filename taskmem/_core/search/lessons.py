"""Finds lessons and approved rules: by their own text, and by what their run's user asked."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from taskmem._core.model.advised import advised_tools, named_tools
from taskmem._core.model.protocols import Vector
from taskmem._core.model.tags import has_label, label_of
from taskmem._core.search.rank import WIDER_POOLS, Query
from taskmem._core.search.rarity import rare_cosines
from taskmem._core.search.steps import Found
from taskmem._core.search.why import NOT_APPROVED, OTHER_TAGS, RETIRED, Stop, stop_for_tools
from taskmem._core.storage.gist import gist_of, is_same
from taskmem._core.storage.schema import StoredEpisode, StoredRule, StoredStep, episode_row
from taskmem._core.storage.standing import is_retired, usefulness
from taskmem._core.storage.transaction import Transaction
from taskmem._core.storage.vectors import content_cosine
from taskmem._core.text.note_identity import says_the_same
from taskmem._core.text.sketch import from_text
from taskmem._core.text.words import words

_POOL = 150
# A lesson is worded otherwise than the talk that it suits, so it needs only this share of the steps' floor.
_FLOOR_SHARE = 0.65
_ASKED_WEIGHT = 3.0
_TOO_FAR = Stop("floor", "Neither its text nor its run is near enough to this conversation.")
_CROWDED_OUT = Stop("limit", "Better lessons took the places of max_lessons.")


def has_lessons(tx: Transaction, query: Query) -> bool:
    """Whether any rule is to be found by its own text: a lesson, or a reviewed or imported rule."""
    return bool(tx.ids(StoredRule, {"sought_in": query.scope.recalls}, 1))


def find_lessons(
    tx: Transaction,
    query: Query,
    topic: Vector,
    asked: int,
    found: Found,
    of_runs: Sequence[StoredRule],
    of_steps: Iterable[StoredRule],
) -> list[StoredRule]:
    """Best first. `of_runs` are the lessons of the nearest steps' runs, and `of_steps` those steps' rules."""
    settings = query.policy.retrieve
    floor = _FLOOR_SHARE * settings.floor
    hits, stop_of = _nearest(tx, query, topic, floor, of_runs)
    near = {rule.id: (rule, cosine) for rule, cosine in hits}
    searched = set(near)
    least = min((cosine for _, cosine in near.values()), default=0.0)
    near |= {rule.id: (rule, least) for rule in (*of_runs, *query.rejected.approved) if rule.id not in near}
    lessons = [pair for pair in near.values() if pair[0].episode_id or pair[0].reviewed]
    requests = rare_cosines(asked, [from_text(rule.asked) for rule, _ in lessons])
    steps = {step.id for step in found.relevant}
    close = {
        rule.id: rule
        for (rule, cosine), request in zip(lessons, requests, strict=True)
        if (max(cosine, request) >= floor and rule.id in searched)
        or not steps.isdisjoint(rule.source_ids)
        or rule in of_runs
    }
    learned = [rule for rule in (*close.values(), *of_steps) if rule.status == "learned"]

    def stands_in(rule: StoredRule) -> bool:
        """An approved rule is near wherever the advice that it has replaced would be served."""
        return rule.status == "approved" and (
            any(stands_for(rule, other) for other in learned)
            or any(replaces_quote(rule, each.stored) for each in (*found.chosen, *found.ahead))
        )

    scored = []
    for (rule, cosine), request in zip(lessons, requests, strict=True):
        is_near = rule.id in close or stands_in(rule)
        score = cosine + _ASKED_WEIGHT * request + settings.usefulness_weight * usefulness(rule)
        stop = (
            (stop_of(rule) or stop_rule(rule, query, found) or _doubt(rule, found)) if is_near else _TOO_FAR
        )
        if not stop:
            scored.append((score, rule))
        if query.why is not None:
            query.why.note(
                rule, stop or _CROWDED_OUT, relevance=max(cosine, request), floor=floor, score=score
            )
    return [rule for _, rule in sorted(scored, key=lambda pair: (-round(pair[0], 3), pair[1].id))]


def grouped(rules: Sequence[StoredRule], most: int) -> list[list[StoredRule]]:
    """The first `most` groups of rules that say the same. An approved rule always leads one."""
    approved = [rule for rule in rules if rule.status == "approved"]
    groups: dict[str, list[StoredRule]] = {}
    for rule in rules:
        leaders = () if rule.status == "approved" else (*approved, *(group[0] for group in groups.values()))
        leader = next((other for other in leaders if stands_for(other, rule)), rule)
        if leader.id in groups or len(groups) < most:
            groups.setdefault(leader.id, [leader]).extend([rule] * (rule is not leader))
    return list(groups.values())


def stands_for(leader: StoredRule, rule: StoredRule) -> bool:
    return any(says_the_same(text, rule.text) for text in (leader.text, *leader.earlier))


def replaces_quote(rule: StoredRule, step: StoredStep) -> bool:
    """Whether an approved rule was made from this step, or from one that advised the same."""
    if rule.episode_id or not rule.gists:
        return False
    return step.id in rule.source_ids or any(is_same(gist_of(step), gist) for gist in rule.gists)


def as_one(group: Sequence[StoredRule]) -> StoredRule:
    """The best of a group, with the sources of all."""
    return replace(group[0], source_ids=tuple(dict.fromkeys(s for rule in group for s in rule.source_ids)))


def stop_rule(rule: StoredRule, query: Query, found: Found) -> Stop | None:
    """What keeps any rule from being served, however near it is."""
    if is_retired(rule, query.policy.manage):
        return RETIRED
    return query.rejected.stop_rule(rule) or stop_for_tools(_missing_tools(rule, query, found))


def _missing_tools(rule: StoredRule, query: Query, found: Found) -> Sequence[str]:
    """A review settles a rule's tools. A lesson that names none is about those that its step called."""
    if query.tools is None:
        return ()
    if rule.status == "approved":
        needed = [*rule.tools, *advised_tools(rule.text, query.tools)]
    elif named := list(named_tools(rule.text, {*rule.tools, *found.tools, *query.tools})):
        needed = [name for name, is_advised in named if is_advised]
    else:
        needed = list(rule.tools) if rule.episode_id else []
    return [name for name in dict.fromkeys(needed) if name not in query.tools]


def _doubt(rule: StoredRule, found: Found) -> Stop | None:
    for name, at in found.broken.items() if rule.status == "learned" else ():
        if rule.created < at and name in words(rule.text):
            return Stop("outdated", "A name in it has since met an error.")
    return None


def _nearest(
    tx: Transaction, query: Query, topic: Vector, floor: float, of_runs: Sequence[StoredRule]
) -> tuple[list[tuple[StoredRule, float]], Callable[[StoredRule], Stop | None]]:
    """The candidates, and a test of which are left out by tags or status. Those must not crowd out others."""
    only_approved, runs = query.policy.retrieve.serve == "approved", dict[str, StoredEpisode]()

    def stop_of(rule: StoredRule) -> Stop | None:
        if rule.status != "learned":
            is_ours = not rule.labels or has_label([label_of(rule.labels)], query.label)
        elif only_approved:
            return NOT_APPROVED
        else:
            run = runs.get(episode_row(rule.scope, rule.episode_id)) if query.label else None
            is_ours = rule in of_runs or has_label([label_of(run.labels)] if run else [], query.label)
        return None if is_ours else OTHER_TAGS

    for wanted in (_POOL, *(WIDER_POOLS if only_approved or query.label else ())):
        found = tx.search(StoredRule, topic, query.scope.recalls, wanted)
        hits = [(rule, content_cosine(nearness, (), ())) for rule, nearness in found]
        if query.label and not only_approved:
            runs |= tx.get(StoredEpisode, [episode_row(rule.scope, rule.episode_id) for rule, _ in hits])
        if (
            len(hits) < wanted
            or hits[-1][1] < floor
            or sum(not stop_of(rule) for rule, _ in hits) >= _POOL // 4
        ):
            break
    return [*hits[:_POOL], *(hit for hit in hits[_POOL:] if not stop_of(hit[0]))], stop_of
