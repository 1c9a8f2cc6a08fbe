"""Are the things that users say noted, and found again from other words?

python benchmarks/extraction.py --model NAME --base-url URL [--judge NAME]

Each scenario is a conversation with planted facts. After it, a paraphrased query is asked for each fact.
An LLM judge labels every item yes or no, and code computes the scores. Because a small judge errs, it is
also tried on pairs with known answers, and a plain word match is reported beside it.
"""

import argparse
import asyncio
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from _replies import Replies

from taskmem import LLMChatResponse, Provenance, TaskMem
from taskmem._core.history.parse import parse
from taskmem._extract.inline import NoteStripper, inline_instruction
from taskmem._extract.notes import listing, take_notes

JUDGE = [
    {"role": "system", "content": "Say whether the text tells you the claim. Answer yes or no."},
    {"role": "user", "content": "Text: I play the cello and own a cat.\nClaim: The user has a cat."},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Text: I play the cello and own a cat.\nClaim: The user is a pilot."},
    {"role": "assistant", "content": "no"},
]
Labels = dict[str, list[bool]]


class Model:
    """The cached endpoint as a chat client and as a judge."""

    def __init__(self, replies: Replies) -> None:
        self.replies = replies

    async def create(self, messages) -> LLMChatResponse:
        request = [{"role": message.role, "content": message.content} for message in messages]
        reply = await self.replies.ask(request, max_tokens=80)
        return LLMChatResponse(reply["content"], reply["finish_reason"])

    async def tells(self, texts: list[str], claim: str) -> bool:
        if not texts:
            return False
        case = {"role": "user", "content": f"Text: {' '.join(texts)}\nClaim: {claim}"}
        return (
            (await self.replies.ask([*JUDGE, case], max_tokens=2))["content"]
            .strip()
            .lower()
            .startswith("yes")
        )


async def converse(memory: TaskMem, model: Model, turns: list[list[str]], mode: str) -> None:
    """Take notes turn by turn, as the wrapper does. The history holds the scenario's own answers."""
    history: list[dict[str, str]] = []
    for said, answer in turns:
        history.append({"role": "user", "content": said})
        known = (await memory.recall(history)).notes
        source = Provenance(tool="benchmark")
        if mode == "background":
            await take_notes(memory, parse(history), known, source)
        else:
            prompt = f"Answer in one short sentence.\n{inline_instruction(False)}\n{listing(known)}"
            reply = await model.replies.ask([{"role": "system", "content": prompt}, *history], max_tokens=60)
            stripper = NoteStripper()
            stripper.feed(reply["content"])
            stripper.finish()
            if stripper.written:
                await take_notes(memory, parse(history), known, source, stripper.written)
        history.append({"role": "assistant", "content": answer})


async def score(memory: TaskMem, judge: Model, scenario: dict[str, Any], labels: Labels) -> None:
    notes = [note.text async for note in memory.records("note") if not note.replaced_by]
    print(*(f"  {note}" for note in notes), sep="\n")
    for note in notes:
        labels["Notes that the user's words support"].append(
            await judge.tells([said for said, _ in scenario["turns"]], note)
        )
    for item in scenario["planted"]:
        served = [note.text for note in (await memory.recall(item["query"])).notes]
        for stage, texts in ("noted", notes), ("served for a paraphrase", served):
            labels[f"Facts {stage}"].append(await judge.tells(texts, item["fact"]))
            labels[f"Facts {stage}, by word match"].append(item["word"] in " ".join(texts).lower())
        if "stale" in item:
            labels["Outdated facts still live"].append(item["stale"] in " ".join(notes).lower())


async def judge_accuracy(judge: Model, scenarios: list[dict[str, Any]]) -> list[bool]:
    """A conversation tells its own first fact, and not that of the scenario before it."""
    return [
        await judge.tells([said for said, _ in scenario["turns"]], scenarios[n - back]["planted"][0]["fact"])
        == (not back)
        for n, scenario in enumerate(scenarios)
        for back in (0, 1)
    ]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--judge", help="another model at the same endpoint")
    parser.add_argument("--base-url", default=os.environ.get("OPENAI_BASE_URL"))
    parser.add_argument(
        "--modes", nargs="+", choices=["background", "inline"], default=["background", "inline"]
    )
    parser.add_argument(
        "--scenarios", type=Path, default=Path(__file__).with_name("extraction_scenarios.json")
    )
    parser.add_argument("--cache", default="~/.cache/taskmem/extraction")
    options = parser.parse_args()
    scenarios = json.loads(options.scenarios.read_bytes())
    model, judge = (
        Model(Replies(options.base_url, name, options.cache, 1))
        for name in (options.model, options.judge or options.model)
    )
    results: dict[str, Labels] = {mode: defaultdict(list) for mode in options.modes}
    async with TaskMem(chat_client=model) as memory:
        for mode, labels in results.items():
            views = [memory.scoped(f"{mode}-{n}") for n in range(len(scenarios))]
            # One kind of request after another, so that a server's prompt cache holds.
            for view, scenario in zip(views, scenarios, strict=True):
                await converse(view, model, scenario["turns"], mode)
            print(f"Notes taken, {mode}:")
            for view, scenario in zip(views, scenarios, strict=True):
                await score(view, judge, scenario, labels)
    print(f"\n| Item | {' | '.join(results)} |\n" + "| --- " * (len(results) + 1) + "|")
    for name in dict.fromkeys(name for labels in results.values() for name in list(labels)):
        cells = (f"{sum(labels[name])} of {len(labels[name])}" for labels in results.values())
        print(f"| {name} | {' | '.join(cells)} |")
    right = await judge_accuracy(judge, scenarios)
    print(f"\nThe judge was right on {sum(right)} of {len(right)} pairs with a known answer.")
    await model.replies.aclose()
    await judge.replies.aclose()


if __name__ == "__main__":
    asyncio.run(main())
