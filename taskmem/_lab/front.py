"""An evolution's candidates, their Pareto front, and the file beside the policy that keeps them."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.model.policy import Policy, sibling, write_json

_FILE_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """How one candidate policy did.

    `success` is a share, and `tokens` and `latency` (seconds) are per case. `change` names the settings in
    which it differs from the incumbent, and `diagnosis` is the LLM's reason for trying it.
    """

    name: str
    policy: Policy
    success: float = 0.0
    tokens: float = 0.0
    latency: float = 0.0
    change: str = ""
    diagnosis: str = ""


@dataclass
class Ledger:
    """What a search has done so far. `inputs` is a hash of the seed and the cases."""

    inputs: str
    candidates: list[Candidate] = field(default_factory=list)
    adopted: Candidate | None = None


def pareto_ranks(candidates: Sequence[Candidate]) -> list[int]:
    """For each candidate, one more than the number of others that beat it on both success and tokens."""
    figures = [(each.success, -each.tokens) for each in candidates]
    return [1 + sum(b != a and b[0] >= a[0] and b[1] >= a[1] for b in figures) for a in figures]


def pareto_front(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates that no other beats, the most successful first."""
    front = (each for each, rank in zip(candidates, pareto_ranks(candidates), strict=True) if rank == 1)
    return sorted(front, key=lambda each: -each.success)


def load_front(policy_path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Every candidate of the evolution behind a policy file, for display; empty if there was none."""
    ledger = read_ledger(policy_path)
    if ledger is None:
        return []
    in_force = Path(policy_path).expanduser().is_file() and Policy.load(policy_path)
    if ledger.adopted and ledger.adopted.policy != in_force:  # It was restored or edited since.
        ledger.adopted = None
    shown = ("name", "success", "tokens", "latency", "on_front", "adopted")
    return [{key: row[key] for key in shown} for row in _rows(ledger)]


def read_ledger(policy_path: str | os.PathLike[str]) -> Ledger | None:
    path = ledger_file(policy_path)
    if not path.is_file():
        return None
    try:
        data = json.loads(path.read_bytes())
        if data["version"] != _FILE_VERSION:
            raise ValueError("another version of taskmem wrote it")
        adopted = data["adopted"] and _candidate(data["adopted"])
        return Ledger(data["inputs"], [_candidate(row) for row in data["candidates"]], adopted)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Cannot read the evolution in {path}: {error}. Move it away to start anew."
        ) from error


def write_ledger(policy_path: str | os.PathLike[str], ledger: Ledger) -> None:
    adopted = ledger.adopted and dataclasses.asdict(ledger.adopted)
    content = {"inputs": ledger.inputs, "adopted": adopted, "candidates": _rows(ledger)}
    write_json(ledger_file(policy_path), {"version": _FILE_VERSION, **content})


def ledger_file(policy_path: str | os.PathLike[str]) -> Path:
    return sibling(policy_path, "evolution")


def _rows(ledger: Ledger) -> list[dict[str, Any]]:
    front = {candidate.name for candidate in pareto_front(ledger.candidates)}
    adopted = ledger.adopted and ledger.adopted.name
    return [
        {
            **dataclasses.asdict(candidate),
            "on_front": candidate.name in front,
            "adopted": candidate.name == adopted,
        }
        for candidate in ledger.candidates
    ]


def _candidate(row: dict[str, Any]) -> Candidate:
    """An earlier release wrote other fields and settings."""
    values = {spec.name: row[spec.name] for spec in dataclasses.fields(Candidate) if spec.name in row}
    values |= {name: float(row[name]) for name in ("success", "tokens", "latency")}
    now = dataclasses.asdict(Policy())
    parts = {part: {k: v for k, v in dict(row["policy"][part]).items() if k in now[part]} for part in now}
    values["policy"] = Policy(**parts)
    return Candidate(**values)
