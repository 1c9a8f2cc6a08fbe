"""Chooses the few examples to serve beside the playbook. Silence is better than a doubtful one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from taskmem._core.model.tools import advised_tools
from taskmem._core.search.examples import Found
from taskmem._core.search.overruled import Trials
from taskmem._core.search.playbook import Playbook
from taskmem._core.search.rank import Query
from taskmem._core.search.why import NOT_APPROVED, Stop, stop_for_tools
from taskmem._core.storage.examples import Example
from taskmem._core.storage.public import tools_of

_MOST_REPAIRS = 2


def choose_examples(query: Query, found: Found, playbook: Playbook) -> list[Example]:
    """Return the examples to serve, in order: repairs, `top_k` for this turn, then those about later turns.

    For later turns there are up to `top_k` corrections and one right step.
    """
    trials = Trials(found.all, [*found.repairs, *found.renames])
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
        if trials.is_overruled(example):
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
                chosen.append(replace(trials.with_record(example), alike=agreeing[example.advice]))
                most -= 1

    renames = (trials.rename_in(each) for each in found.all)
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
    """Yield the examples, giving each whole run the id of a step that no other example is served under."""
    used = {each.step.id for each in (*chosen, *examples) if not each.is_run}
    for example in examples:
        if example.is_run and example.step.id in used:
            free = [step for step in example.shown if step.id not in used]
            yield from (replace(example, step=step) for step in free[:1])
        else:
            yield example


def _missing_tools(example: Example, query: Query, known: set[str]) -> list[str]:
    """Return the tools that an example advises and the request does not offer.

    A correction that says to use another tool needs only that one, not the tool that was wrong.
    """
    if query.tools is None:
        return []
    own = [tool for step in example.shown[example.kind == "repair" :] for tool in tools_of(step)]
    advised = advised_tools(example.comment, {*known, *query.tools})
    others = [name for name in advised if name not in own]
    needed = (others or advised) if example.comment and not example.is_good else (*own, *others)
    return [name for name in dict.fromkeys(needed) if name not in query.tools]
