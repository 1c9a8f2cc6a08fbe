"""When the world changes, how many corrections does it take? banking77 with swapped answers, and no LLM.

python benchmarks/drift.py DATA

An agent routes a stream of messages by following the top recalled advice, and a critic names the right queue
when it errs. In mid-stream a quarter of the queues trade their answers.
"""

import argparse
import asyncio
import json
import math
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from _data import CachedEmbed, Row, each, read
from tqdm import tqdm

from taskmem import ChromaDB, SentenceTransformerEmbed, TaskMem, Verdict

CORRECTION = "The right queue is "
TARGET = 3
GIVE_UP = 20


class Desk:
    """The agent, its memory and its critic, which is wrong on a share `noise` of its verdicts."""

    def __init__(self, memory: TaskMem, queues: Sequence[str], noise: float, seed: int) -> None:
        self.memory = memory
        self.answers = {queue: queue for queue in queues}
        self.log: list[tuple[list[Row], Verdict]] = []
        self._noise, self._random = noise, random.Random(seed)

    async def advice(self, row: Row) -> str:
        top = next(iter((await self.memory.recall(row["text"])).steps), None)
        if top is None or top.verdict is None:
            return "unsure"
        return top.action if top.verdict.correctness else str(top.verdict.comment)[len(CORRECTION) : -1]

    async def is_right(self, row: Row) -> bool:
        return await self.advice(row) == self.answers[row["label"]]

    async def work(self, row: Row) -> bool:
        """Route one message and store the verdict. Returns whether the agent was in fact wrong."""
        given, truth = await self.advice(row), self.answers[row["label"]]
        believed = truth
        if self._random.random() < self._noise:  # It passes a wrong answer, or fails a right one.
            others = [queue for queue in self.answers if queue != truth]
            believed = given if given not in (truth, "unsure") else self._random.choice(others)
        verdict = Verdict(True) if given == believed else Verdict(False, comment=f"{CORRECTION}{believed}.")
        messages = [{"role": "user", "content": row["text"]}, {"role": "assistant", "content": given}]
        await self.memory.add_messages(messages, verdict=verdict)
        self.log.append((messages, verdict))
        return given != truth

    def swap(self, queues: Sequence[str]) -> None:
        self.answers |= dict(zip(queues, [*queues[1:], queues[0]], strict=True))


def sample(rows: Sequence[Row], start: int, count: int, seed: int) -> list[Row]:
    """From each queue, `count` messages after the first `start` of one seeded order."""
    shuffled = random.Random(seed).sample(rows, len(rows))
    seen: Counter[str] = Counter()
    chosen = []
    for row in shuffled:
        seen[row["label"]] += 1
        if start < seen[row["label"]] <= start + count:
            chosen.append(row)
    random.Random(seed).shuffle(chosen)
    return chosen


async def repeated(desk: Desk, rows: Sequence[Row]) -> list[float]:
    """Corrections until a known message, sent again and again, gets the right advice."""
    counts = []
    for row in rows:
        count = 0
        while count < GIVE_UP and not await desk.is_right(row):
            count += await desk.work(row)
        counts.append(count if count < GIVE_UP else math.inf)
    return counts


async def reworded(desk: Desk, stream: Sequence[Row], watched: Sequence[Row]) -> list[float]:
    """Corrections of other messages in its queue until one that is never stored gets the right advice."""
    corrections: Counter[str] = Counter()
    waiting, counts = list(watched), []
    for row in tqdm(stream, unit="message", leave=False, disable=None):
        corrections[row["label"]] += await desk.work(row)
        for probe in [probe for probe in waiting if probe["label"] == row["label"]]:
            if await desk.is_right(probe):
                waiting.remove(probe)
                counts.append(float(corrections[row["label"]]))
    return counts + [math.inf] * len(waiting)


async def run(options: argparse.Namespace, embed: CachedEmbed, noise: float) -> dict[str, Any]:
    train, test = (read(options.data, name) for name in options.files)
    queues = sorted({row["label"] for row in train} - {"oos"})
    train, test = ([row for row in rows if row["label"] in queues] for rows in (train, test))
    swapped = random.Random(options.seed).sample(queues, len(queues) // 4)
    before = sample(train, 0, options.before, options.seed)
    after = sample(train, options.before, options.after, options.seed)
    unseen = sample(test, 0, options.unseen, options.seed)
    await embed.embed(list(dict.fromkeys(row["text"] for row in (*before, *after, *unseen))))

    async def accuracy(desk: Desk) -> list[bool]:
        return [await desk.is_right(row) for row in unseen]

    def share(right: Sequence[bool], changed: bool) -> float:
        return fmean(
            hit for row, hit in zip(unseen, right, strict=True) if (row["label"] in swapped) == changed
        )

    async with (
        TaskMem(vectorstore=ChromaDB(embedding=embed)) as memory,
        TaskMem(vectorstore=ChromaDB(embedding=embed)) as copy,
    ):
        desk, twin = Desk(memory, queues, noise, options.seed), Desk(copy, queues, noise, options.seed)
        for row in tqdm(before, unit="message", leave=False, disable=None):
            await desk.work(row)
        await each(lambda entry: copy.add_messages(entry[0], verdict=entry[1]), desk.log)
        known = [
            row for row in sample(before, 0, 3, 0) if row["label"] in swapped and await twin.is_right(row)
        ]
        first = await accuracy(desk)
        watched = [row for row, hit in zip(unseen, first, strict=True) if hit and row["label"] in swapped]
        desk.swap(swapped)
        twin.swap(swapped)
        same, new = await repeated(twin, known), await reworded(desk, after, watched)
        last = await accuracy(desk)
    return {
        "same_message_median": median(same),
        "same_message_within_3": fmean(count <= TARGET for count in same),
        "same_message_situations": len(same),
        "new_wording_median": median(new),
        "new_wording_within_3": fmean(count <= TARGET for count in new),
        "new_wording_situations": len(new),
        "swapped_right_before": share(first, True),
        "swapped_right_at_end": share(last, True),
        "others_right_before": share(first, False),
        "others_right_at_end": share(last, False),
    }


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of intents")
    parser.add_argument("--files", nargs=2, default=["banking77_train", "banking77_test"], metavar="NAME")
    parser.add_argument("--before", type=int, default=15, help="messages a queue before the swap")
    parser.add_argument("--after", type=int, default=15, help="messages a queue after it")
    parser.add_argument("--unseen", type=int, default=10, help="test messages a queue")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keep embeddings here between runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    return parser


async def main() -> None:
    options = arguments().parse_args()
    embed = await CachedEmbed(SentenceTransformerEmbed(), options.cache).load()
    results = {"right critic": await run(options, embed, 0.0), "wrong 1 in 5": await run(options, embed, 0.2)}
    print(f"{'':26}" + "".join(f"{critic:>14}" for critic in results))
    for name in results["right critic"]:
        target = f"  target {TARGET} or fewer" * name.endswith("median")
        print(f"{name:26}" + "".join(f"{figures[name]:>14.3g}" for figures in results.values()) + target)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main())
