"""Reads a stored run back, and says what it shows: judged steps, repaired errors, and how it ended."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Literal, TypeAlias

from taskmem._core.model.messages import (
    AssistantMessage,
    StateMessage,
    ToolCall,
    ToolMessage,
    calls_of,
    pair_results,
    render,
)
from taskmem._core.model.policy import Policy
from taskmem._core.model.scope import ANONYMOUS
from taskmem._core.model.tools import ResultKind, ResultReader, call_words, error_line, repair_of
from taskmem._core.model.verdict import Verdict, Voice, succeeded
from taskmem._core.storage.schema import StoredEpisode, StoredStep, episode_row
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.note_identity import statement
from taskmem._core.text.strings import digest
from taskmem._core.text.words import words


def verdict_of(step: StoredStep) -> Verdict | None:
    """Return the newest verdict on a step, or None if it has none or the verdict is out of date.

    A verdict is out of date once the step's tool call has gone from failing to working, or the reverse.
    """
    return step.verdicts[-1].verdict if step.verdicts and step.verdicts[-1].at >= step.changed else None


def critics_verdict(step: StoredStep) -> Verdict | None:
    """Return a step's current verdict, or None if that is a user's rating imported from a log."""
    return None if step.verdicts and step.verdicts[-1].is_rating else verdict_of(step)


def outcome_of(step: StoredStep) -> Verdict | None:
    """Return the outcome of the runs that took this step, or None if some succeeded and others failed.

    If all those runs consist of this step alone, return the newest outcome even when they disagree.
    """
    outcomes = list(step.outcomes.values())
    if step.concluded:
        outcomes = outcomes[-1:]
    return outcomes[-1] if len({succeeded(outcome) for outcome in outcomes}) == 1 else None


def judgement_of(step: StoredStep) -> Verdict | None:
    """Return the step's own verdict, or else the outcome of a run that had no other step."""
    return verdict_of(step) or (outcome_of(step) if step.concluded else None)


def judged_at(step: StoredStep) -> float:
    return step.verdicts[-1].at if step.verdicts else step.concluded or step.created


def went_well(step: StoredStep) -> bool | None:
    """Whether the step was right, by its verdict or else its runs' outcome. None if neither decides."""
    own = succeeded(verdict_of(step))
    return succeeded(outcome_of(step)) if own is None else own


def is_admitted(step: StoredStep, policy: Policy) -> bool:
    """Whether a step may be used as advice under the setting `store.admit`, such as "only judged steps".

    Steps that may not are stored all the same, since a verdict may come later.
    """
    if policy.store.admit == "judged":
        return bool(step.verdicts or step.outcomes)
    return policy.store.admit == "all" or went_well(step) is True


@dataclass(frozen=True)
class Call:
    """One tool call of a run, with its result. `kind`, such as "worked", is None if no result came."""

    step: StoredStep
    call: ToolCall
    result: ToolMessage | None
    kind: ResultKind | None


@dataclass(frozen=True)
class Run:
    episode: StoredEpisode
    steps: Sequence[StoredStep]
    read_result: ResultReader

    @property
    def is_right(self) -> bool | None:
        """Whether the run's outcome and all its steps' verdicts are good. None if nothing was judged."""
        said = {succeeded(each) for each in (self.episode.outcome, *map(verdict_of, self.steps))} - {None}
        return all(said) if said else None

    def after(self, at: int) -> Sequence[StateMessage]:
        """Return the messages that followed step number `at` in this run, such as its tool results."""
        if at + 1 < len(self.steps):
            return self.steps[at + 1].lead
        return (*self.steps[at].results[: self.episode.tail_results], *self.episode.tail)

    def calls(self, at: int) -> list[Call]:
        step = self.steps[at]
        if not (made := calls_of(step.action)):
            return []
        results = [message for message in self.after(at) if isinstance(message, ToolMessage)]
        answers = dict(zip(pair_results(made, results), results, strict=True))
        return [
            Call(step, call, answers.get(n), self.read_result(answers[n]) if n in answers else None)
            for n, call in enumerate(made)
        ]

    def calls_from(self, start: int) -> Iterator[Call]:
        return (call for at in range(start, len(self.steps)) for call in self.calls(at))

    def repair(self, at: int) -> tuple[Call, Call] | None:
        """Return a faulty tool call of step number `at` and the later call that fixed it, or None."""
        for failed in self.calls(at):
            if failed.result is None or failed.kind != "faulty":
                continue
            seen: list[Call] = []
            fixed = repair_of(failed.call, error_line(failed.result), self._tried(at + 1, seen))
            for later in seen:
                if (
                    later.call is fixed
                    and later.kind == "worked"
                    and succeeded(verdict_of(later.step)) is not False
                ):
                    return failed, later
        return None

    def _tried(self, start: int, seen: list[Call]) -> Iterator[tuple[ToolCall, ResultKind]]:
        for later in self.calls_from(start):
            if later.kind:
                seen.append(later)
                yield later.call, later.kind


def runs_of(tx: Transaction, episodes: Iterable[StoredEpisode], read_result: ResultReader) -> list[Run]:
    """Load the steps of these episodes with one read, and return those that have any as runs."""
    episodes = list(episodes)
    steps = tx.get(StoredStep, (name for episode in episodes for name in episode.steps))
    runs = (Run(e, [steps[name] for name in e.steps if name in steps], read_result) for e in episodes)
    return [run for run in runs if run.steps]


def voice_of(episode: StoredEpisode, *, is_critic: bool = False) -> Voice:
    """Identify who judged a run, by its user and system prompt, so that one source is counted only once."""
    author = episode.scope.owner
    return Voice(None if author == ANONYMOUS else author, episode.instructions, is_critic)


Kind: TypeAlias = Literal["right", "wrong", "commented", "repair", "won", "lost"]

_COMPARED_CHARS = 2000


@dataclass(frozen=True)
class Example:
    """A piece of a past run that can be quoted as advice: a judged step, a repaired error or a whole run.

    The advice cites it by the id of `step`.
    """

    kind: Kind
    step: StoredStep
    shown: tuple[StoredStep, ...]
    """The steps whose actions it shows. For a repair they are the failed one and the one that worked."""
    episode: StoredEpisode
    verdict: Verdict | None
    at: float
    """The time at which it was judged, or at which the error was repaired."""
    error: str = ""
    relevance: float = 0.0
    score: float = 0.0
    alike: int = 1
    """How many of the similar runs give the same advice."""
    record: tuple[int, int] = (0, 0)
    """Where users disagree on its action: for how many it worked, and how many tried it."""

    @property
    def comment(self) -> str:
        return (self.verdict and self.verdict.comment) or ""

    @property
    def is_good(self) -> bool:
        return self.kind in ("right", "won")

    @property
    def is_run(self) -> bool:
        return self.kind in ("won", "lost")

    @cached_property
    def action_words(self) -> str:
        """The words of the example's actions, without the request's ids and amounts, to compare examples."""
        situation = self.step.situation
        given = {w for w in words(f"{situation.request} {situation.observation}") if not w.isalpha()}
        done = (word for step in self.shown for word in words(action_of(step)[:_COMPARED_CHARS]))
        return " ".join(word for word in done if word not in given or not any(map(str.isdigit, word)))

    @cached_property
    def advice(self) -> str:
        """A hash shared by examples that give the same correction, repair or good action."""
        if self.kind == "repair":
            return advice_hash(f"{self.error} {' '.join(sorted(self.new_names))}")
        actions = " ".join(map(action_of, self.shown))
        return advice_hash(actions if self.is_good else self.comment or f"not {actions}")

    @cached_property
    def broken_names(self) -> frozenset[str]:
        """The names, such as a renamed column, that a tool's error mentions and the fixed call dropped."""
        return (names_used(self.shown[0]) - names_used(self.shown[-1])).intersection(words(self.error))

    @cached_property
    def new_names(self) -> frozenset[str]:
        return names_used(self.shown[-1]) - names_used(self.shown[0])


def judged_step(step: StoredStep, episode: StoredEpisode, read_result: ResultReader) -> Example | None:
    """Return a step and its verdict as an example for advice, or None if it has no grade or comment.

    A run's only step, if it has no verdict, takes the run's outcome. That outcome is ignored for a success
    whose tool call failed, and for an uncommented failure whose tool was unavailable or refused.
    """
    if (verdict := judgement_of(step)) is None:
        return None
    is_right = succeeded(verdict)
    if verdict_of(step) is None:
        kinds = {read_result(m) for m in step.latest or step.results if isinstance(m, ToolMessage)}
        if kinds - {"worked"} if is_right else kinds & {"unavailable", "refused"} and not verdict.comment:
            return None
    if is_right is None and not verdict.comment:
        return None
    kind: Kind = "commented" if is_right is None else "right" if is_right else "wrong"
    return Example(kind, step, (step,), episode, verdict, judged_at(step))


def repaired_error(run: Run, at: int) -> Example | None:
    """Return, as an example to quote, the failed tool call of step number `at` and the call that fixed it.

    Return None if there is no such pair, or if the failed call has since worked unchanged.
    """
    if not (pair := run.repair(at)) or not (result := pair[0].result):
        return None
    step = run.steps[at]
    if step.latest and not step.failed:
        return None
    shown, when = tuple(_with_calls(each.step, [each]) for each in pair), pair[1].step.created
    return Example("repair", step, shown, run.episode, verdict_of(step), when, error_line(result))


def whole_run(run: Run, start: int) -> Example | None:
    """Return a run that succeeded or failed as an example to quote in advice, from step number `start` on.

    The example shows the run's tool calls, or its replies if it called no tools. For a success it shows only
    calls that worked, and stops at a call that a person refused, since later calls may evade the refusal.
    Return None for an uncommented failure during which a tool was unavailable or refused.
    """
    outcome, calls = run.episode.outcome, list(run.calls_from(start))
    if outcome is None or (won := succeeded(outcome)) is None or len(run.steps) == 1:
        return None
    if not (won or outcome.comment) and any(call.kind in ("unavailable", "refused") for call in calls):
        return None
    lost_at = (each.at for each in run.episode.outcomes if succeeded(each.verdict) is False)
    if won and any(run.steps[start].created <= at < run.steps[-1].created for at in lost_at):
        return None  # It was lost with these steps, and won only on a later try.
    steps = list(run.steps[start:])
    if calls:
        allowed = takewhile(lambda call: call.kind != "refused", calls)
        kept = [call for call in allowed if call.kind in ("worked", None)] if won else calls
        steps = [_with_calls(step, own) for step in steps if (own := [c for c in kept if c.step is step])]
    if won:
        steps = [step for step in steps if succeeded(verdict_of(step)) is not False]
    if not steps:
        return None
    # Runs that open alike share their first steps, so a lost run goes by the id of its last.
    step, at = (steps[0] if won else run.steps[-1]), run.episode.outcomes[-1].at
    return Example("won" if won else "lost", step, tuple(steps), run.episode, outcome, at)


def example_of(tx: Transaction, step: StoredStep, read_result: ResultReader) -> Example | None:
    """Return the piece of a past run that advice would quote under this step's id, for a person to review."""
    episodes = tx.get(StoredEpisode, episode_rows(step)).values()
    for run in runs_of(tx, (each for each in episodes if step.id in each.steps), read_result):
        at = [each.id for each in run.steps].index(step.id)
        found = repaired_error(run, at) or judged_step(step, run.episode, read_result)
        if found := found or whole_run(run, at if succeeded(run.episode.outcome) else 0):
            return replace(found, step=step)
    return None


def episode_rows(step: StoredStep) -> list[str]:
    """Return the record ids of a few runs that took a step, starting with the one that judged it last."""
    judged = [name for one in step.verdicts[-1:] for name in one.episodes[-1:]]
    names = (*judged, *[*step.outcomes][:-3:-1], *step.episodes[-1:], step.episode_id)
    return [episode_row(step.scope, name) for name in dict.fromkeys(names)]


def action_of(step: StoredStep) -> str:
    """Return what a step did as text: its tool calls if it made any, or else its reply."""
    calls = calls_of(step.action)
    return " ".join(f"{call.name}({call.arguments})" for call in calls) or render(step.action)


def names_used(step: StoredStep) -> frozenset[str]:
    """Return the words in the arguments of a step's tool calls, such as column names and flags."""
    return frozenset().union(*map(call_words, calls_of(step.action)))


@lru_cache(maxsize=256)
def advice_hash(text: str) -> str:
    """Hash a piece of advice so that trivially different wordings get the same value.

    The hash is stored when a person rejects advice, so that a repeat of it is rejected too.
    """
    return digest(statement(text[:_COMPARED_CHARS]))[:12]


def _with_calls(step: StoredStep, calls: Sequence[Call]) -> StoredStep:
    """Return a copy of the step that has only these of its tool calls."""
    if len(calls) == len(calls_of(step.action)):
        return step
    return replace(step, action=AssistantMessage(step.action.content, tuple(each.call for each in calls)))
