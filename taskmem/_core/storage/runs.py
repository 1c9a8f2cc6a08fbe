"""Reads a stored run back: its steps in order, each with its tool calls and their results."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from taskmem._core.model.authors import Voice
from taskmem._core.model.messages import StateMessage, ToolCall, ToolMessage, calls_of, pair_results
from taskmem._core.model.results import ResultKind, ResultReader, error_line, repair_of
from taskmem._core.model.scope import ANONYMOUS
from taskmem._core.model.verdict import succeeded
from taskmem._core.storage.schema import StoredEpisode, StoredStep
from taskmem._core.storage.standing import verdict_of
from taskmem._core.storage.transaction import Transaction


@dataclass(frozen=True)
class Call:
    """One tool call of a run, with its result. `kind` says how it went, and is None if no result came."""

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
        """Return a call of step number `at` that failed by its own fault, and the later call that repaired
        it.
        """
        for failed in self.calls(at):
            if failed.result is None or failed.kind != "faulty":
                continue
            seen: list[Call] = []
            fixed = repair_of(failed.call, error_line(failed.result), self._tried(at + 1, seen))
            if fixed and succeeded(verdict_of(seen[-1].step)) is not False:
                return failed, seen[-1]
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
    """Return who gave a run's judgement, for counting each author once."""
    author = episode.scope.owner
    return Voice(None if author == ANONYMOUS else author, episode.instructions, is_critic)
