"""The third world: route Banking77's messages to its 77 queues, which are known only by opaque codes."""

import gzip
import json
import random
import re
from pathlib import Path
from typing import Any

from .world import Task, UsageError, Workspace, World


def draw(data: Path, seed: int, stored: int, tests: int) -> dict[str, Any]:
    """Each queue's code, `stored` messages of each queue, and `tests` held-out messages in all."""
    rng = random.Random(seed)
    train, test = (_rounds(data, split, rng) for split in ("train", "test"))
    labels = sorted({row["label"] for row in train})
    codes = [f"Q{number}" for number in rng.sample(range(100, 1000), len(labels))]
    kept = train[: stored * len(labels)]
    seen = {row["text"] for row in kept}
    new = [row for row in test if row["text"] not in seen][:tests]
    return {"codes": dict(zip(labels, codes, strict=True)), "stored": kept, "new": new}


def _rounds(data: Path, split: str, rng: random.Random) -> list[dict[str, str]]:
    """A split's messages, shuffled, with one of each queue in turn."""
    name = f"banking77_{split}.jsonl.gz"
    path = next((path for path in (data / name, data / "intents" / name) if path.exists()), None)
    if path is None:
        raise UsageError(f"{data} has no {name}, directly or under intents/.")
    piles: dict[str, list[dict[str, str]]] = {}
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            piles.setdefault(row["label"], []).append({"text": row["text"].strip(), "label": row["label"]})
    shuffled = [rng.sample(pile, len(pile)) for pile in rng.sample(list(piles.values()), len(piles))]
    return [row for turn in zip(*shuffled, strict=False) for row in turn]


class Routing(World):
    """A task's kind is its queue. The agent has no tools, and a critic judges its one reply."""

    has_critic = True

    def __init__(self, codes: dict[str, str], stored: list[dict], new: list[dict]) -> None:
        self.instructions = (
            f"Route the bank customer's message to one of these queues: {', '.join(sorted(codes.values()))}. "
            "Answer with the queue's code alone."
        )
        self.tools = []
        self.rules = {code: f"{code} is for {label.replace('_', ' ')}." for label, code in codes.items()}
        self.tasks = []
        for number, row in enumerate(stored + new):
            code = codes[row["label"]]
            self.tasks.append(Task(number, code, row["text"], f"customer-{number}", [self.rules[code]], {}))
        self.stored, self.new = range(len(stored)), range(len(stored), len(self.tasks))
        self.further = range(0)

    def start(self, task: Task) -> Workspace:
        return _Critic(task.kind)


class _Critic(Workspace):
    def __init__(self, queue: str) -> None:
        self._queue = queue

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        return "Error: there are no tools"

    def finish(self, reply: str) -> str | None:
        right = set(re.findall(r"Q\d+", reply)) == {self._queue}
        return None if right else f"Wrong. The right queue is {self._queue}."
