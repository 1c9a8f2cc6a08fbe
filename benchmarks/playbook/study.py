"""One world under one seed, and the folder that holds all that was played and learned in it."""

import json
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .coding import Coding
from .routing import Routing
from .tickets import Tickets
from .world import Message, UsageError, World

FEEDBACK = ("changes", "reasons", "bare", "noisy")
MEMORY_ARMS = (*FEEDBACK, "practice")
SAME_ADVICE_ARMS = ("none", "truth")
ARMS = (*SAME_ADVICE_ARMS, "nearest", *MEMORY_ARMS)


def split_arm(arm: str, allowed: tuple[str, ...] = ARMS) -> tuple[str, str]:
    """Split `bare.second` into `bare` and `.second`. A suffix keeps another try of an arm apart."""
    match = re.fullmatch(r"(\w+)(\.\w+)?", arm)
    if not match or match[1] not in allowed:
        raise UsageError(f"{arm!r} is not one of {', '.join(allowed)}, with or without a suffix such as .2")
    return match[1], match[2] or ""


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_text(path: Path, text: str) -> None:
    """Write a file so that nobody reads half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1))


@dataclass(frozen=True)
class Run:
    """A graded attempt. `messages` hold no advice, and `shown` is the same history as the agent saw it."""

    number: int
    success: bool
    comment: str | None
    messages: list[Message]
    shown: list[Message]
    advice: list[str]


class Study:
    """`name` is a world and a seed, such as `tickets-1`."""

    def __init__(self, root: Path, name: str) -> None:
        match = re.fullmatch(r"(tickets|coding|banking)-(\d+)", name)
        if not match:
            raise UsageError(
                f"{name!r} is no study. Name a world and a seed: tickets-1, coding-1, banking-1."
            )
        self.root, self.name, self.folder = root, name, root / name
        self.world_name, self.seed = match[1], int(match[2])

    @cached_property
    def world(self) -> World:
        if self.world_name != "banking":
            return {"tickets": Tickets, "coding": Coding}[self.world_name](self.seed)
        if not self.messages_file.exists():
            raise UsageError(f"{self.name} has no messages yet. Run `prepare {self.name} DATA` first.")
        return Routing(**read_json(self.messages_file))

    @property
    def messages_file(self) -> Path:
        """Where a banking study keeps the messages that it drew."""
        return self.folder / "messages.json"

    def store(self, arm: str) -> Path:
        return self.folder / "stores" / arm

    def learned_file(self, arm: str) -> Path:
        """Where an arm's playbook and its cost are written, once it has learned from all its runs."""
        return self.folder / "learned" / f"{arm}.json"

    def run_file(self, arm: str, number: int) -> Path:
        return self.folder / "runs" / arm / f"{number}.json"

    def runs(self, arm: str, numbers: range) -> list[Run]:
        """The arm's runs of these tasks, which must all have been played."""
        if missing := self.unplayed(arm, numbers):
            raise UsageError(f"Play {self.name} {arm} first: {len(missing)} runs are missing, {missing[:5]}.")
        return list(self.played(arm, numbers).values())

    def played(self, arm: str, numbers: range) -> dict[int, Run]:
        paths = {number: self.run_file(arm, number) for number in numbers}
        return {number: Run(**read_json(path)) for number, path in paths.items() if path.exists()}

    def unplayed(self, arm: str, numbers: range | list[int]) -> list[int]:
        return [number for number in numbers if not self.run_file(arm, number).exists()]

    def to_play(self, arm: str, parts: list[str] | None) -> list[int]:
        """The unplayed tasks of these parts, or of the parts that the arm usually plays."""
        usual = {"none": ["stored", "new"], "practice": ["further"]}.get(split_arm(arm)[0], ["new"])
        return self.unplayed(arm, [number for part in parts or usual for number in getattr(self.world, part)])

    def require_learned(self, arm: str) -> None:
        if not self.learned_file(arm).exists():
            raise UsageError(f"{self.name} {arm} has not learned yet. Run `learn {self.name} {arm}` first.")
