"""Reads a stored episode back as a run: its steps in order, each with what followed it in that episode."""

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
    """One tool call of a run. `kind` is None if no result came."""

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
        """Whether its outcome and its steps' verdicts all say so. None if none of them decides anything."""
        said = {succeeded(each) for each in (self.episode.outcome, *map(verdict_of, self.steps))} - {None}
        return all(said) if said else None

    def after(self, at: int) -> Sequence[StateMessage]:
        """What followed a step. A step that runs share stores only the first run's result itself."""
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
        """A call of this step that was at fault, and the later call that repaired it."""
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
    """The episodes that still have steps, as runs. All their steps are read in one call."""
    episodes = list(episodes)
    steps = tx.get(StoredStep, (name for episode in episodes for name in episode.steps))
    runs = (Run(e, [steps[name] for name in e.steps if name in steps], read_result) for e in episodes)
    return [run for run in runs if run.steps]


def voice_of(episode: StoredEpisode, *, is_critic: bool = False) -> Voice:
    author = episode.scope.owner
    return Voice(None if author == ANONYMOUS else author, episode.instructions, is_critic)
