"""Counts what an import did, and reports it as text or as data."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from taskmem._cli.common import counted
from taskmem._core.model.messages import ToolMessage, calls_of, render
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.text.redact import redact, safe
from taskmem._core.text.strings import clip
from taskmem._transcripts.found import Run, Skipped

_LISTED = 1000
"""How many skipped items and reasons are listed. All of them are counted."""
_RUN_COUNTS = ("read", "with_outcome", "failed", "with_tool_calls", "graded_replies")
_PLACE_IN_REASON = re.compile(r"^(?:(?:item|trace|call) \S+: )*(?:messages\[\d+\]: )?| at column \d+")


@dataclass
class Tally:
    """The counts of an import. `stored` and `known` count new and already stored records, by kind."""

    dry: bool
    stored: Counter[str] = field(default_factory=Counter)
    known: Counter[str] = field(default_factory=Counter)
    runs: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    problems: list[dict[str, Any]] = field(default_factory=list)
    places: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """For each reason, the first few items that were skipped for it."""
    example: list[str] = field(default_factory=list)
    """For a dry run, the lines that show how the first run was read."""
    renamed: int = 0
    has_fault: bool = False

    @property
    def failed(self) -> bool:
        return self.has_fault or not (self.runs or self.stored or self.known)

    def count(self, place: str, run: Run) -> None:
        outcome = run.outcome or Verdict()
        self.runs["read"] += 1
        self.runs["with_outcome"] += (outcome.correctness, outcome.score) != (None, None)
        self.runs["failed"] += succeeded(outcome) is False
        self.runs["with_tool_calls"] += any(map(calls_of, run.messages))
        self.runs["graded_replies"] += len(run.verdicts)
        self.notes.update(map(safe, run.notes))
        if self.dry and not self.example:
            shown = (f"  {label:<11}{clip(' '.join(text.split()), 300)}" for label, text in _described(run))
            self.example = [f"{place} is read as:", *shown]

    def skip(self, file: str, line: int, item: Skipped) -> None:
        reason = redact(item.reason)
        problem = {"file": file, "line": line, "reason": reason, "bad": item.bad}
        cause = _PLACE_IN_REASON.sub("", reason)
        self.has_fault |= item.bad
        self.reasons[cause] += 1
        if len(self.problems) < _LISTED:
            self.problems.append(problem)
        if self.reasons[cause] <= 6 and len(self.reasons) <= _LISTED:
            self.places.setdefault(cause, []).append(problem)

    def refusals(self) -> Iterator[str]:
        """Yield each reason why the import skipped something, with the first few `file:line` places."""
        for cause, problems in self.places.items():
            place, *others = (f"{one['file']}:{one['line']}".removesuffix(":0") for one in problems)
            yield f"{place}: {problems[0]['reason']}"
            if more := self.reasons[cause] - 1:
                yield f"  The same for {more:,} more: {', '.join(others)}{', ...' * (more > len(others))}"

    def as_data(self) -> dict[str, Any]:
        kinds = ("episode", "step", "note")
        return {
            "stored": self.stored["episode"] + self.stored["note"],
            "known": self.known["episode"] + self.known["note"],
            "skipped": self.reasons.total(),
            **{f"{kind}s": {"stored": self.stored[kind], "known": self.known[kind]} for kind in kinds},
            "runs": {name: self.runs[name] for name in _RUN_COUNTS},
            "renamed": self.renamed,
            "remarks": dict(self.notes.most_common(_LISTED)),
            **({"example": self.example} if self.example else {}),
            "reasons": dict(self.reasons.most_common(_LISTED)),
            "problems": self.problems,
        }

    def as_text(self) -> str:
        lines = [f"Stored: {_amount(self.stored)}", f"Already known: {_amount(self.known)}"]
        if self.dry:
            lines = [*self.example, "Stored: nothing (dry run)"]
            lines += [f"Exported records: {_amount(self.stored)}"] if self.stored else []
        if self.renamed:
            lines.append(f"Renamed: {self.renamed:,} whose id belongs to another conversation, as ID~SUFFIX")
        lines.append(f"Skipped: {self.reasons.total():,}")
        if self.runs:
            read, outcomes, failures, with_calls, replies = (self.runs[name] for name in _RUN_COUNTS)
            lines.append(
                f"Read: {counted(read, 'run')}, {outcomes:,} with an outcome, {failures:,} with a failure, "
                f"{with_calls:,} with tool calls{f'; replies with a grade: {replies:,}' if replies else ''}"
            )
            lines += (f"  {count:,}: {note}" for note, count in self.notes.most_common(20))
        return "\n".join(lines)


def _described(run: Run) -> Iterator[tuple[str, str]]:
    """Yield (label, text) pairs for a dry run to show a run's id, outcome, user, messages and verdicts."""
    yield "id", run.id or "from its content"
    yield "outcome", _spelled(run.outcome) if run.outcome else "none"
    if run.user:
        yield "scope", f"user {run.user}"
    step = 0
    for message in run.messages:
        is_error = isinstance(message, ToolMessage) and message.is_error
        yield "tool error" if is_error else message.role, render(message)
        if message.role == "assistant" and step in run.verdicts:
            yield "verdict", _spelled(run.verdicts[step])
        step += message.role == "assistant"


def _spelled(verdict: Verdict) -> str:
    return safe(", ".join(f"{name} {value}" for name, value in asdict(verdict).items() if value is not None))


def _amount(counts: Counter[str]) -> str:
    kinds = ("episode", "step", "note") if counts["note"] else ("episode", "step")
    return ", ".join(counted(counts[kind], kind) for kind in kinds)
