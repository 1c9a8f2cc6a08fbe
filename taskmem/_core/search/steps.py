"""Chooses the few steps to serve from the ranked ones, and follows their runs for what came next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf

from taskmem._core.model.actions import is_command, kind_of
from taskmem._core.model.advised import advised_tools
from taskmem._core.model.messages import render
from taskmem._core.search.follow import Runs
from taskmem._core.search.overruled import overturned
from taskmem._core.search.rank import Query, Ranked, Shared
from taskmem._core.search.why import NOT_APPROVED, Stop, stop_for_tools
from taskmem._core.storage.evidence import Evidence, action_of
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.schema import StoredStep
from taskmem._core.storage.standing import judgement_of, runs_of, standing, verdict_of, went_well
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.keywords import keywords, overlap
from taskmem._core.text.note_identity import says_the_same
from taskmem._core.text.words import words

_DUPLICATE_OVERLAP = 0.8
_COMPARED_CHARS = 1000
_CLEARLY_NEARER = 0.15
SAME_SITUATION = 0.9
"""The relevance from which a command counts as given in this very place."""
_SAME_KIND_OF_TASK = 0.25

Fits = Callable[[StoredStep, Sequence[StoredStep]], bool]


@dataclass(frozen=True)
class Found:
    """`chosen` fit this turn, best first, and `ahead` are judged steps that such a task reaches later."""

    chosen: list[Evidence] = field(default_factory=list)
    ahead: list[Evidence] = field(default_factory=list)
    plan: tuple[StoredStep, ...] = ()
    relevant: list[StoredStep] = field(default_factory=list)
    broken: dict[str, float] = field(default_factory=dict)
    """The names that errors have cast doubt on, each with the time of the latest."""
    tools: frozenset[str] = frozenset()
    """Those that the near steps called, if the request names its own."""


def choose_steps(tx: Transaction, query: Query, ranked: Sequence[Ranked]) -> Found:
    relevant = [each for each in ranked if each.relevance >= query.policy.retrieve.floor]
    found = [each.step for each in relevant]
    if not relevant or query.policy.retrieve.serve == "approved":
        _explain(query, ranked, lambda _: NOT_APPROVED)
        return Found(relevant=found)
    runs = Runs(tx, query, found)
    is_overturned = overturned(query.situation, [(each.step, each.relevance) for each in relevant])
    called = (tool for step in (*(each.step for each in ranked), *runs.later) for tool in tools_of(step))
    tools = frozenset(() if query.tools is None else called)

    def stop(step: StoredStep, others: Sequence[StoredStep]) -> Stop | None:
        if (rejected := query.rejected.stop_step(step)) and not query.rejected.spares(tx, step):
            return rejected
        if missing := stop_for_tools(_missing_tools(step, query, tools)):
            return missing
        if same := _repeated_in(step, others):
            return Stop("duplicate", f"It shows the same as {same.id}.")
        if is_overturned(step):
            return Stop("outdated", "Newer verdicts have overruled it.")
        return (
            Stop("outdated", "A name that it used has since met an error.") if runs.is_stale(step) else None
        )

    def fits(step: StoredStep, others: Sequence[StoredStep]) -> bool:
        return not stop(step, others)

    relevant = runs.past_detour(relevant)
    candidates = _candidates(query, relevant)
    chosen = _choose(candidates, query.count, fits)
    ahead = _ahead(query, [*(each.step for each in ranked), *runs.later], chosen, fits)
    ahead += [
        step for step in runs.missing_repair([*chosen, *ahead]) if fits(step, ()) and query.may_serve(step)
    ]
    relevance = {each.step.id: each.relevance for each in relevant}
    best = next((step for step in chosen if went_well(step) and any(run.won for run in runs_of(step))), None)
    plan = runs.plan_from(best) if best else ()

    def evidence(step: StoredStep) -> Evidence:
        after = plan[1:] if step is best else ()
        return Evidence(
            step, relevance.get(step.id, 0.0), runs.repair(step), after, runs.telling(step, chosen)
        )

    def left_out(step: StoredStep) -> Stop:
        if step not in candidates:
            return Stop("evidence", "It was a detour, did not decide its run, or a won run fits better.")
        return stop(step, chosen) or Stop("limit", f"Better steps took the {query.count} places of top_k.")

    _explain(query, ranked, left_out, [*chosen, *ahead])
    return Found([*map(evidence, chosen)], [*map(evidence, ahead)], plan, found, runs.broken, tools)


def _explain(
    query: Query,
    ranked: Sequence[Ranked],
    left_out: Callable[[StoredStep], Stop],
    kept: Sequence[StoredStep] = (),
) -> None:
    if query.why is None:
        return
    floor = query.policy.retrieve.floor
    too_far = Stop("floor", "Its situation is not near enough to this one.")
    for entry in query.why.values():  # Where requests share a preamble, only the nearest are ranked.
        entry.stop = entry.stop or Stop("limit", "Nearer steps filled the shortlist.")
    for step, relevance, _, score, _ in ranked:
        stop = left_out(step) if relevance >= floor else too_far
        query.why.note(step, stop, relevance=relevance, floor=floor, score=score)
    for step in kept:
        query.why.note(step)


def _missing_tools(step: StoredStep, query: Query, known: frozenset[str]) -> list[str]:
    """What it called, or what was said of it, needs these. A correction may lead away from its own tool."""
    if query.tools is None:
        return []
    own, evidence = tools_of(step), Evidence(step)
    advised = advised_tools(f"{evidence.comment}. {evidence.hindsight}", {*known, *own, *query.tools})
    others = [name for name in advised if name not in own]
    needed = (others or advised) if _correction(step) else (*own, *others)
    return [name for name in needed if name not in query.tools]


def _candidates(query: Query, relevant: Sequence[Ranked]) -> list[StoredStep]:
    """The steps that teach something, best first.

    A step of a lost run is a warning if it is a suspect, and no run that won did the same in a situation
    nearly as alike. A run that has called nothing yet is not shown another's later calls, or its answers.

    A command is good or bad by its place. One of a lost run is a warning only in nearly the same situation.
    It need not be a suspect if the task is the same and it has won nowhere nearby. One that won elsewhere is
    not advised where it has lost.
    """
    now = query.situation
    best: dict[tuple[str, bool | None], float] = {}
    for each in relevant:
        key = (_move(each.step), went_well(each.step))
        best[key] = max(each.fit, best.get(key, each.fit))
    is_opening = not any(now.trail) and not all(each.step.situation.after_tool for each in relevant)

    def teaches(each: Ranked) -> bool:
        judged, move = standing(each.step), _move(each.step)
        if is_opening and each.step.situation.after_tool and judged in ("run_succeeded", "unjudged"):
            return judged == "unjudged" and bool(tools_of(each.step))
        if judged == "run_succeeded" and is_command(each.step.action):
            return best.get((move, False), -inf) < each.fit + _CLEARLY_NEARER
        if judged != "run_failed":
            return judged != "detour"
        if is_command(each.step.action) and each.relevance < SAME_SITUATION:
            return False
        if _is_suspect(each.step):
            return not move or best.get((move, True), -inf) <= each.fit - _CLEARLY_NEARER
        is_own_task = each.step.situation.task == now.task
        return is_own_task and is_command(each.step.action) and (move, True) not in best

    return _nearest_commands([*filter(teaches, relevant)])


def _nearest_commands(ranked: Sequence[Ranked]) -> list[StoredStep]:
    """Once a command has won in this very place, those of less alike places would only distract."""
    commands = [
        each
        for each in ranked
        if is_command(each.step.action) and standing(each.step) in ("run_succeeded", "run_failed")
    ]
    won = max((each.shared for each in commands if went_well(each.step)), default=Shared.NOTHING)

    def distracts(each: Ranked) -> bool:
        return each.shared < won or not (went_well(each.step) or _is_suspect(each.step))

    distracting = {each.step.id for each in commands if won and distracts(each)}
    return [each.step for each in ranked if each.step.id not in distracting]


def _is_suspect(step: StoredStep) -> bool:
    return any(run.role.kind == "suspect" for run in runs_of(step))


def _move(step: StoredStep) -> str:
    """A step's tool, or its command without the names that it took from its observation."""
    return (
        _general(step.action.content, step.situation.observation)
        if is_command(step.action)
        else kind_of(step.action)
    )


@lru_cache(maxsize=4096)
def _general(command: str, observation: str) -> str:
    given, said = set(words(observation)), words(command)
    return " ".join([*said[:1], *(word for word in said[1:] if word not in given)])


def _choose(ranked: Sequence[StoredStep], top_k: int, fits: Fits) -> list[StoredStep]:
    """The best distinct steps, with a success and a failure among them where both exist."""
    chosen: list[StoredStep] = []
    for step in ranked:
        if len(chosen) < top_k and fits(step, chosen):
            chosen.append(step)
    for wanted in (True, False) if top_k > 1 else ():
        signs = [went_well(step) for step in chosen]
        others = (step for step in ranked if went_well(step) is wanted and fits(step, chosen))
        spare = [at for at, sign in enumerate(signs) if sign is None or signs.count(sign) > 1]
        if wanted not in signs and spare and (missing := next(others, None)):
            chosen = [*chosen[: spare[-1]], *chosen[spare[-1] + 1 :], missing]
    places = {step.id: place for place, step in enumerate(ranked)}
    return sorted(chosen, key=lambda step: places[step.id])


def _ahead(
    query: Query, steps: Sequence[StoredStep], chosen: Sequence[StoredStep], fits: Fits
) -> list[StoredStep]:
    """Corrections made later in the same kind of task, and the nearest such step that was right.

    They have places of their own, so that look-ups and old answers can't push them out.
    """
    asked = keywords(query.situation.request)
    alike = {
        step.id: (overlap(asked, keywords(step.context.request)), step)
        for step in steps
        if verdict_of(step) and step.situation.after_tool and not query.situation.after_tool
    }
    ordered = sorted(alike.values(), key=lambda pair: (-round(pair[0], 2), -pair[1].created))
    served = {step.context.request for step in chosen}  # These are alike in meaning, if not in words.
    same_kind = (
        step for share, step in ordered if share >= _SAME_KIND_OF_TASK or step.context.request in served
    )
    later = [*filter(query.may_serve, same_kind)]
    ahead: list[StoredStep] = []
    for step in later:
        is_new = _correction(step) and not any(_corrects_alike(step, other) for other in (*chosen, *ahead))
        if is_new and len(ahead) < query.count and fits(step, [*chosen, *ahead]):
            ahead.append(step)
    right = (step for step in later if standing(step) == "right" and tools_of(step))
    return [*ahead, *[step for step in right if fits(step, chosen)][:1]]


def _correction(step: StoredStep) -> str:
    verdict = judgement_of(step)
    return (verdict and standing(step) == "wrong" and verdict.comment) or ""


def _corrects_alike(one: StoredStep, other: StoredStep) -> bool:
    """Whether two corrections differ only in figures, and in words that they took from their requests."""
    ours, theirs = _correction(one), _correction(other)
    apart = set(words(ours)) ^ set(words(theirs))
    asked = words(f"{one.context.request} {other.context.request}")
    return _alike(ours, theirs) and not any(map(str.isalpha, apart.difference(asked)))


def _repeated_in(step: StoredStep, chosen: Sequence[StoredStep]) -> StoredStep | None:
    """Look-alikes that were judged or corrected differently both stay: what little differs is the lesson."""
    sign = went_well(step)
    same = (o for o in chosen if step.id == o.id or (sign in (None, went_well(o)) and _repeats(step, o)))
    return next(same, None)


def _repeats(one: StoredStep, other: StoredStep) -> bool:
    if tools_of(one) != tools_of(other) or not _alike(render(one.action), render(other.action)):
        return False
    is_act = tools_of(one) or is_command(one.action)
    if is_act and not judgement_of(one) and action_of(one) == action_of(other):
        return True
    corrects = not _correction(one) or says_the_same(_correction(one), _correction(other))
    return corrects and _alike(one.situation.observation, other.situation.observation)


def _alike(one: str, other: str) -> bool:
    # Not keywords: those drop numbers, endings and "not", which may be all that tells two actions apart.
    ours, theirs = (set(words(text[:_COMPARED_CHARS])) for text in (one, other))
    return len(ours & theirs) >= _DUPLICATE_OVERLAP * len(ours | theirs) if ours or theirs else one == other
