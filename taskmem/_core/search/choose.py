"""Chooses the rules and the few past examples to give as advice, leaving out any doubtful example.

A run like those that a playbook (a user's or project's rules) was learned from gets the whole playbook.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from taskmem._core.model.protocols import Vector
from taskmem._core.model.scope import has_label, label_of
from taskmem._core.model.tools import advised_tools
from taskmem._core.search.examples import Found, NearbyVerdicts
from taskmem._core.search.rank import NOT_APPROVED, OTHER_TAGS, Query, Stop, stop_for_tools
from taskmem._core.storage.embedding import content_cosine
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.runs import Example, advice_hash
from taskmem._core.storage.schema import StoredPlaybook, StoredRule, StoredStep, playbook_row
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.words import words

_POOL = 200
# A rule is worded otherwise than the requests that it suits, so it needs only this share of the steps' floor.
_FLOOR_SHARE = 0.65
_TOO_FAR = Stop("floor", "This run is not of the kind that the rule's playbook is for.")


@dataclass(frozen=True)
class Playbook:
    """The rules to give as advice, most important first, and data for filtering the examples beside them."""

    rules: list[StoredRule] = field(default_factory=list)
    rejected: Sequence[StoredRule] = ()
    """The rejected rules and quotes that apply to this request."""
    overturned: frozenset[str] = frozenset()
    read_scopes: frozenset[str] = frozenset()
    """The keys of the scopes that the distiller has read."""
    stale_scopes: frozenset[str] = frozenset()
    """The keys of the scopes in which a served rule must be reworded, because a run behind it was forgotten.
    """
    versions: tuple[str, ...] = ()
    """The id of the version of each playbook that the rules come from."""

    def stop_example(self, example: Example) -> Stop | None:
        """Return why a past example must be left out, such as that a rule says the same; or None."""
        if example.episode.is_taken_back:
            return Stop("outdated", "A rollback has undone what its run taught.")
        for rule in self.rejected:
            if (
                example.advice == rule.advice
                or example.step.id in rule.source_ids[: 1 if rule.quoted else None]
            ):
                return Stop("status", f"It gives the advice that was rejected as {rule.id}.")
        if not self.overturned.isdisjoint(example.episode.supports) and example.kind != "repair":
            return Stop("outdated", "Newer evidence has replaced the rule that its run taught.")
        said = " ".join(words(example.comment)) if example.kind in ("wrong", "lost") else ""
        for rule in self.rules:
            is_quote = rule.quoted and (
                example.advice == rule.advice or example.step.id in rule.source_ids[:1]
            )
            is_its_rule = not set(rule.ids).isdisjoint(example.episode.supports)
            if is_quote or (is_its_rule and said and said in " ".join(words(rule.text))):
                return Stop("duplicate", f"The rule {rule.id} says the same.")
            if is_its_rule and rule.reworded and example.at < rule.reviewed and example.kind != "repair":
                return Stop("outdated", f"A person has since reworded {rule.id}, which its run taught.")
        is_served = any(rule.scope.key == example.episode.scope.key for rule in self.rules)
        if example.is_run and example.episode.covered and not example.episode.is_urgent and is_served:
            return Stop("duplicate", "The playbook holds what its run teaches.")
        return None


def find_playbook(
    tx: Transaction, query: Query, vector: Vector | None, found: Found, called: Collection[str], whole: bool
) -> Playbook:
    """Find the rules for a request with the embedding `vector`, in a run that has `called` these tools.

    With `whole`, serve the rules of every user or project visible to the caller, whatever the request.
    """
    scopes, floor = query.scope.recalls, query.policy.retrieve.floor
    near = _nearest(tx, scopes, vector)
    if not near and not (found.all or found.episodes):
        return Playbook()
    books = {
        book.scope.key: book for book in tx.get(StoredPlaybook, map(playbook_row, query.scope.wider)).values()
    }
    read_scopes = frozenset(key for key, book in books.items() if book.version)
    rejected = _rejections(tx, query, found)
    tools = {*called, *(query.tools or ())}
    suited = set(scopes) if whole else {episode.scope.key for episode in found.episodes}
    suited |= {key for key, book in books.items() if _is_for(book, query.instructions, tools)}
    # An imported playbook has no runs to compare with, so it is known by the text of its rules.
    suited |= {
        rule.scope.key
        for rule, cosine in near
        if not rule.quoted and cosine >= floor * (1 if rule.scope.key in read_scopes else _FLOOR_SHARE)
    }
    given = {example.advice for example in found.all}
    taught = {name for episode in found.episodes for name in episode.supports}
    reviewed = (*rejected, *(rule for rule, _ in near if rule.status == "approved"))
    settled = {advice_hash(text): rule for rule in reviewed for text in (rule.text, *rule.earlier)}
    served = []
    for rule, cosine in near:
        has_near_run = not (found.steps.isdisjoint(rule.source_ids) and taught.isdisjoint(rule.ids))
        is_near = has_near_run or rule.advice in given or cosine >= _FLOOR_SHARE * floor
        # An approved quote states no condition, so it is served only near its own case.
        is_due = is_near or (rule.scope.key in suited and not (rule.quoted and not rule.reworded))
        stop = _stop(rule, query, settled.get(advice_hash(rule.text))) if is_due else _TOO_FAR
        score = cosine + floor * has_near_run
        if query.passes(rule, stop, relevance=cosine, floor=_FLOOR_SHARE * floor, score=score):
            served.append(((rule.status != "approved", not rule.general, -round(score, 3), rule.id), rule))
    return Playbook(
        rules=[rule for _, rule in sorted(served, key=lambda pair: pair[0])],
        rejected=rejected,
        overturned=frozenset(name for book in books.values() for name in book.overturned),
        read_scopes=read_scopes,
        stale_scopes=frozenset(rule.scope.key for _, rule in served if rule.stale),
        versions=tuple(
            book.version_id
            for key, book in books.items()
            if book.version_id and any(rule.scope.key == key for _, rule in served)
        ),
    )


def _nearest(tx: Transaction, scopes: Sequence[str], vector: Vector | None) -> list[tuple[StoredRule, float]]:
    """Return the scopes' rules, each with its cosine similarity to the request's `vector`.

    If there are over 200, return only the nearest, the approved, and those that apply to every task.
    """
    if vector is None:
        return [(rule, 0.0) for rule in tx.all(StoredRule, {"scope": scopes})]
    hits = tx.search(StoredRule, vector, scopes, _POOL)
    if len(hits) == _POOL:
        near = {rule.id for rule, _ in hits}
        hits += [(r, 0.0) for r in tx.latest(StoredRule, {"first_in": scopes}, _POOL) if r.id not in near]
    return [(rule, max(content_cosine(nearness, (), ()), 0.0)) for rule, nearness in hits]


def _rejections(tx: Transaction, query: Query, found: Found) -> list[StoredRule]:
    """Return the advice that people rejected: all such rules, and past examples from similar requests."""
    rejected = list(tx.all(StoredRule, {"rejected_in": query.scope.recalls}))
    steps = tx.get(StoredStep, (rule.source_ids[0] for rule in rejected if rule.quoted))
    # The step of a quote that was rejected for everyone may be one user's own, which no other's search finds.
    asked = {example.step.context.request for example in found.all}
    far = {name for name, step in steps.items() if step.context.request not in asked} - found.steps
    return [rule for rule in rejected if not (rule.quoted and rule.source_ids[0] in far)]


def _is_for(book: StoredPlaybook, instructions: str, tools: Collection[str]) -> bool:
    """Whether a run has the system prompt, or mostly the tools, of the runs that the rules came from."""
    shared = len(set(book.tools).intersection(tools))
    return instructions in book.instructions or (
        shared > 0 and 2 * shared >= min(len(book.tools), len(tools))
    )


def _stop(rule: StoredRule, query: Query, settled: StoredRule | None) -> Stop | None:
    """Return why a rule must be left out of the advice, or None.

    `settled` is any rule that a person approved or rejected and that has, or once had, the same words.
    """
    if rule.status == "rejected":
        return Stop("status", "It was rejected.")
    if rule.status == "approved":
        has_tags = not rule.labels or has_label([label_of(rule.labels)], query.label)
    elif query.policy.retrieve.serve == "approved":
        return NOT_APPROVED
    elif settled and settled.status == "rejected":
        return Stop("status", f"It gives the advice that was rejected as {settled.id}.")
    elif settled:
        return Stop("duplicate", f"It says the same as {settled.id}.")
    else:
        has_tags = has_label(rule.run_labels, query.label)
    missing = [] if query.tools is None else [name for name in rule.tools if name not in query.tools]
    return stop_for_tools(missing) if has_tags else OTHER_TAGS


_MOST_REPAIRS = 2


def choose_examples(query: Query, found: Found, playbook: Playbook) -> list[Example]:
    """Return the past examples to give as advice, in order.

    First come fixes of failed tool calls, then `top_k` examples for the agent's next step. Last come those
    for later steps: up to `top_k` corrections and one step that was right.
    """
    verdicts = NearbyVerdicts(found.all, [*found.repairs, *found.renames])
    known = {tool for each in found.all for step in each.shown for tool in tools_of(step)}
    chosen: list[Example] = []
    agreeing = Counter(each.advice for each in {e.step.id: e for e in found.all if not e.is_run}.values())

    def stop(example: Example) -> Stop | None:
        if query.policy.retrieve.serve == "approved":
            return NOT_APPROVED
        if withheld := query.stop(example.step) or playbook.stop_example(example):
            return withheld
        if missing := stop_for_tools(_missing_tools(example, query, known)):
            return missing
        if verdicts.is_overruled(example):
            return Stop(
                "outdated", "Newer verdicts have overruled it, or a name in it has since met an error."
            )
        if not example.comment and not any(tools_of(s) or query.masker.shows_reply(s) for s in example.shown):
            return Stop("evidence", "It has no comment, and its reply was written for someone else.")
        same = next((each for each in chosen if each.advice == example.advice), None)
        return Stop("duplicate", f"It says the same as {same.step.id}.") if same else None

    def take(examples: Iterable[Example], most: int) -> None:
        for example in examples:
            if any(each.step.id == example.step.id for each in chosen):
                continue
            if most <= 0 or (example.is_run and any(each.kind == example.kind for each in chosen)):
                query.passes(example.step, Stop("limit", "Better examples took the places of top_k."))
            elif query.passes(example.step, stop(example)):
                chosen.append(replace(verdicts.with_record(example), alike=agreeing[example.advice]))
                most -= 1

    renames = (verdicts.rename_in(each) for each in found.all)
    take([*found.repairs, *filter(None, renames)], _MOST_REPAIRS)
    repairs = len(chosen)
    take((each for each in found.later if not each.is_good), query.count)
    take((each for each in found.later if each.is_good), 1)
    later = len(chosen)
    # Past the nearest, failures without a comment must not crowd out an example that says what to do.
    bare = [each for each in found.here if each.kind == "wrong" and not each.comment][1:]
    here = sorted(found.here, key=lambda each: any(each is other for other in bare))
    take(_with_free_ids(here, chosen), query.count)
    return [*chosen[:repairs], *chosen[later:], *chosen[repairs:later]]


def _with_free_ids(examples: Sequence[Example], chosen: Sequence[Example]) -> Iterable[Example]:
    """Yield the examples, making sure that no whole-run example has the id of a single-step example.

    An example is named by a step's id. A clashing whole run takes another of its steps' ids, or is dropped.
    """
    used = {each.step.id for each in (*chosen, *examples) if not each.is_run}
    for example in examples:
        if example.is_run and example.step.id in used:
            free = [step for step in example.shown if step.id not in used]
            yield from (replace(example, step=step) for step in free[:1])
        else:
            yield example


def _missing_tools(example: Example, query: Query, known: set[str]) -> list[str]:
    """Return the tools that a past example recommends but the agent does not have now.

    For a correction such as "use `refund`, not `cancel`", only `refund` is needed.
    """
    if query.tools is None:
        return []
    own = [tool for step in example.shown[example.kind == "repair" :] for tool in tools_of(step)]
    advised = advised_tools(example.comment, {*known, *query.tools})
    others = [name for name in advised if name not in own]
    needed = (others or advised) if example.comment and not example.is_good else (*own, *others)
    return [name for name in dict.fromkeys(needed) if name not in query.tools]
