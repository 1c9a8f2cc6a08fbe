"""What an import did, as text and as data."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from taskmem._cli.common import counted

LISTED = 1000
"""How many skipped items are named one by one. All are counted."""


@dataclass
class Tally:
    """Episodes and notes are `stored` or `known`. `problems` names what was skipped, by file and line."""

    stored: Counter[str] = field(default_factory=Counter)
    known: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    problems: list[dict[str, Any]] = field(default_factory=list)
    renamed: int = 0
    bad: int = 0

    @property
    def failed(self) -> bool:
        return bool(self.bad) or not (self.stored or self.known)

    def skip(self, file: str, line: int, reason: str, *, bad: bool) -> bool:
        """Count a skipped item. Returns whether it is among those that are named."""
        self.bad += bad
        self.reasons[re.sub(r"^(?:item \d+: )?(?:messages\[\d+\]: )?| at column \d+", "", reason)] += 1
        if named := len(self.problems) < LISTED:
            self.problems.append({"file": file, "line": line, "reason": reason, "bad": bad})
        return named

    def as_data(self) -> dict[str, Any]:
        def counts(kind: str) -> dict[str, int]:
            return {"stored": self.stored[kind], "known": self.known[kind]}

        return {
            "stored": self.stored["episode"] + self.stored["note"],
            "known": self.known["episode"] + self.known["note"],
            "skipped": self.reasons.total(),
            **{f"{kind}s": counts(kind) for kind in ("episode", "step", "note")},
            "renamed": self.renamed,
            "reasons": dict(self.reasons.most_common(LISTED)),
            "problems": self.problems,
        }

    def as_text(self) -> str:
        lines = [f"Stored: {_amount(self.stored)}", f"Already known: {_amount(self.known)}"]
        if self.renamed:
            lines.append(f"Renamed: {self.renamed:,} whose id belongs to another conversation, as ID~SUFFIX")
        lines.append(f"Skipped: {self.reasons.total():,}")
        return "\n".join([*lines, *(f"  {count:,}: {why}" for why, count in self.reasons.most_common(20))])


def _amount(counts: Counter[str]) -> str:
    kinds = ("episode", "step", "note") if counts["note"] else ("episode", "step")
    return ", ".join(counted(counts[kind], kind) for kind in kinds)
