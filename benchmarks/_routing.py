"""The learning benchmark's job: the messages, the agent that routes them, and its critic."""

import argparse
import gzip
import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path

from _replies import Messages, Replies

QUEUES = 12


@dataclass(frozen=True)
class Case:
    text: str
    label: str


@dataclass(frozen=True)
class Attempt:
    text: str
    answer: str
    verdict: tuple[bool, float, str]


class Agent:
    """Routes one message. A JSON schema holds its answer to the queue names."""

    def __init__(self, replies: Replies, queues: list[str]) -> None:
        self._replies = replies
        self._queues = queues

    def prompt(self, text: str) -> Messages:
        system = (
            f"Route the customer's message to one of these queues: {', '.join(self._queues)}.\n"
            'Answer with JSON: {"queue": "name"}'
        )
        return [{"role": "system", "content": system}, {"role": "user", "content": text}]

    async def answer(self, prompt: Messages) -> tuple[str, int | None]:
        """The queue, and the size of the prompt as the endpoint counted it."""
        schema = {
            "type": "object",
            "properties": {"queue": {"type": "string", "enum": self._queues}},
            "required": ["queue"],
            "additionalProperties": False,
        }
        shape = {"type": "json_schema", "json_schema": {"name": "route", "strict": True, "schema": schema}}
        reply = await self._replies.ask(prompt, max_tokens=48, response_format=shape)
        named = [queue for queue in self._queues if queue in reply["content"]]
        return max(named, key=len, default="no queue"), reply["prompt_tokens"]


def draw(options: argparse.Namespace) -> tuple[list[str], list[Case], list[Case]]:
    """The queues, the messages to attempt and the unseen ones. Draws of one seed share no queue."""
    train, test = (read(options.data, f"banking77_{split}.jsonl.gz") for split in ("train", "test"))
    labels = sorted({case.label for case in train})
    random.Random(options.seed).shuffle(labels)
    queues = sorted(labels[options.draw * QUEUES :][:QUEUES])

    def sample(cases: list[Case], count: int) -> list[Case]:
        piles = [[case for case in cases if case.label == queue] for queue in queues]
        for pile in piles:
            random.Random(options.seed).shuffle(pile)
        return [case for round_ in list(zip(*piles, strict=False))[:count] for case in round_]

    attempts = sample(train, options.attempts)
    seen = {case.text for case in attempts}
    return queues, attempts, sample([case for case in test if case.text not in seen], options.tests)


def read(folder: Path, name: str) -> list[Case]:
    path = next((path for path in (folder / name, folder / "intents" / name) if path.exists()), None)
    if path is None:
        sys.exit(f"{folder} has no {name}, directly or under intents/.")
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [Case(row["text"].strip(), row["label"]) for row in map(json.loads, lines)]


def judge(case: Case, answer: str) -> Attempt:
    right = answer == case.label
    comment = f"{'Right' if right else 'Wrong'}. The right queue is {case.label}."
    return Attempt(case.text, answer, (right, float(right), comment))
