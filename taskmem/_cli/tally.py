"""What an import did, as text and as data."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from taskmem._cli.common import counted
from taskmem._core.model.messages import ToolMessage, calls_of, render
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.text.redact import safe
from taskmem._core.text.strings import clip
from taskmem._transcripts.found import Run

LISTED = 1000
"""How many skipped items are named one by one. All are counted."""
_PLACES = 6


@dataclass
class Tally:
    """Episodes and notes are `stored` or `known`. `problems` names what was skipped, by file and line."""

    stored: Counter[str] = field(default_factory=Counter)
    known: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """For each reason, the first few items that were skipped for it."""
    problems: list[dict[str, Any]] = field(default_factory=list)
    renamed: int = 0
    bad: int = 0
    runs: int = 0
    with_calls: int = 0
    outcomes: int = 0
    failures: int = 0
    replies: int = 0
    """How many replies have a grade of their own."""
    notes: Counter[str] = field(default_factory=Counter)
    dry: bool = False
    example: tuple[str, Run] | None = None
    """For a dry run, the first run and its place."""

    @property
    def failed(self) -> bool:
        return bool(self.bad) or not (self.runs or self.stored or self.known)

    def count(self, place: str, run: Run) -> None:
        """Count what a run was found to have."""
        self.runs += 1
        self.with_calls += any(map(calls_of, run.messages))
        self.notes.update(map(safe, run.notes))
        if (outcome := run.outcome) and (outcome.correctness, outcome.score) != (None, None):
            self.outcomes += 1
        self.failures += succeeded(outcome) is False
        self.replies += len(run.verdicts)
        if self.dry and self.example is None:
            self.example = (place, run)

    def skip(self, file: str, line: int, reason: str, *, bad: bool) -> None:
        """Count a skipped item."""
        cause = re.sub(r"^(?:(?:item|trace|call) \S+: )*(?:messages\[\d+\]: )?| at column \d+", "", reason)
        problem = {"file": file, "line": line, "reason": reason, "bad": bad}
        self.bad += bad
        self.reasons[cause] += 1
        if len(self.problems) < LISTED:
            self.problems.append(problem)
        if self.reasons[cause] <= _PLACES and len(self.reasons) <= LISTED:
            self.places.setdefault(cause, []).append(problem)

    def refusals(self) -> Iterator[str]:
        """Each reason once, with the first places that it applies to."""
        for cause, problems in self.places.items():
            place, *others = (f"{one['file']}:{one['line']}".removesuffix(":0") for one in problems)
            yield f"{place}: {problems[0]['reason']}"
            if more := self.reasons[cause] - 1:
                yield f"  The same for {more:,} more: {', '.join(others)}{', ...' * (more > len(others))}"

    def as_data(self) -> dict[str, Any]:
        def counts(kind: str) -> dict[str, int]:
            return {"stored": self.stored[kind], "known": self.known[kind]}

        return {
            "stored": self.stored["episode"] + self.stored["note"],
            "known": self.known["episode"] + self.known["note"],
            "skipped": self.reasons.total(),
            **{f"{kind}s": counts(kind) for kind in ("episode", "step", "note")},
            "runs": {
                "read": self.runs,
                "with_outcome": self.outcomes,
                "failed": self.failures,
                "with_tool_calls": self.with_calls,
                "graded_replies": self.replies,
            },
            "renamed": self.renamed,
            "remarks": dict(self.notes.most_common(LISTED)),
            **({"example": _shown(*self.example)} if self.example else {}),
            "reasons": dict(self.reasons.most_common(LISTED)),
            "problems": self.problems,
        }

    def as_text(self) -> str:
        lines = [f"Stored: {_amount(self.stored)}", f"Already known: {_amount(self.known)}"]
        if self.dry:
            lines = [*(_as_lines(_shown(*self.example)) if self.example else ()), "Stored: nothing (dry run)"]
            lines += [f"Exported records: {_amount(self.stored)}"] * bool(self.stored)
        if self.renamed:
            lines.append(f"Renamed: {self.renamed:,} whose id belongs to another conversation, as ID~SUFFIX")
        lines.append(f"Skipped: {self.reasons.total():,}")
        if self.runs:
            lines.append(
                f"Read: {counted(self.runs, 'run')}, {self.outcomes:,} with an outcome, "
                f"{self.failures:,} with a failure, {self.with_calls:,} with tool calls"
                + f"; replies with a grade: {self.replies:,}"
                * bool(self.replies)
            )
            lines += (f"  {count:,}: {note}" for note, count in self.notes.most_common(20))
        return "\n".join(lines)


def _shown(place: str, run: Run) -> dict[str, Any]:
    steps = (at for at, message in enumerate(run.messages) if message.role == "assistant")
    verdicts = {at: run.verdicts.get(step) for step, at in enumerate(steps)}
    messages = [
        {
            "role": message.role,
            "text": render(message),
            "is_error": isinstance(message, ToolMessage) and message.is_error,
            "verdict": _as_data(verdicts.get(at)),
        }
        for at, message in enumerate(run.messages)
    ]
    return {
        "place": place,
        "id": run.id,
        "user": run.user,
        "outcome": _as_data(run.outcome),
        "messages": messages,
    }


def _as_data(verdict: Verdict | None) -> dict[str, Any] | None:
    return asdict(replace(verdict, comment=safe(verdict.comment or ""))) if verdict else None


def _as_lines(shown: dict[str, Any]) -> Iterator[str]:
    def spelled(verdict: dict[str, Any] | None) -> str:
        return ", ".join(f"{name} {value}" for name, value in (verdict or {}).items() if value is not None)

    yield f"{shown['place']} is read as:"
    fields = [("id", shown["id"] or "from its content"), ("outcome", spelled(shown["outcome"]) or "none")]
    fields += [("scope", f"user {shown['user']}")] * bool(shown["user"])
    for message in shown["messages"]:
        fields.append(("tool error" if message["is_error"] else message["role"], message["text"]))
        fields += [("verdict", spelled(message["verdict"]))] * bool(message["verdict"])
    for label, text in fields:
        yield f"  {label:<11}{clip(' '.join(text.split()), 300)}"


def _amount(counts: Counter[str]) -> str:
    kinds = ("episode", "step", "note") if counts["note"] else ("episode", "step")
    return ", ".join(counted(counts[kind], kind) for kind in kinds)
