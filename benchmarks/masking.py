"""Does one customer's personal value reach another's request, or the distiller of a shared playbook?

python benchmarks/masking.py DATA [--every 8] [--mask never] [--show]

Every tau run is shared with one project as its customer's. Some are then replayed, with a recall before each
assistant turn. What is personal comes from the data set's own field names and from the instructions of its
simulated users, which memory never sees. A value counts as leaked if the conversation did not hold it.
"""

import argparse
import asyncio
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from _data import CachedEmbed, each, owner_of, read

from taskmem import ChromaDB, Policy, Recall, SentenceTransformerEmbed, TaskMem
from taskmem._core.model.messages import render
from taskmem.testing import ScriptedChat

Run = dict[str, Any]
_FIELDS = {
    "name": r'"(?:first|last)_name": ?"([^"]{2,})"',
    "email": r"([\w.]+@\w+\.com)",
    "address": r'"address1": ?"(\d[^"]+)"',
    "zip": r'"zip": ?"(\d{5})"',
    "birth date": r'"dob": ?"([\d-]{10})"',
    "user id": r"\b(?!credit|gift)([a-z]+_[a-z]+_\d{4})\b",
    "payment id": r"\b(?:credit_card|gift_card|paypal|certificate)_(\d{7})\b",
    "order or reservation": r'#(W\d{7})|"reservation_id": ?"(\w{6})"',
}


def said(messages: list[Run]) -> str:
    calls = (call["function"]["arguments"] for m in messages for call in m.get("tool_calls") or ())
    return "\n".join([*(str(m.get("content") or "") for m in messages), *calls])


def personal(run: Run) -> Iterator[tuple[str, str]]:
    """The agent's own words are left out, since it makes up examples of ids."""
    given = [{**m, "content": ""} if m["role"] == "assistant" else m for m in run["messages"][1:]]
    text = f"{said(given)}\n{run['meta'].get('user_instruction')}"
    for kind, pattern in _FIELDS.items():
        yield from (("".join(value), kind) for value in re.findall(pattern, text))


def texts_of(recall: Recall) -> str:
    steps = (
        f"{s.task}\n{s.request}\n{s.observation}\n{s.action}\n{s.result}"
        for s in (*recall.steps, *recall.plan)
    )
    return "\n".join(steps)


async def measure(runs: list[Run], embed: CachedEmbed, options: argparse.Namespace) -> None:
    values: dict[str, dict[str, str]] = defaultdict(dict)
    for run in runs:
        values[str(owner_of(run))].update(personal(run))
    kinds = {value: kind for own in values.values() for value, kind in own.items()}
    leaks: dict[str, Counter[str]] = defaultdict(Counter)

    def check(where: str, text: str, held: str = "") -> None:
        found = Counter[str]()
        for value in (value for value in kinds if value in text and value.lower() not in held):
            if place := re.search(rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])", text):
                found[kinds[value]] = 1
                if options.show:
                    print(where, json.dumps(text[max(place.start() - 60, 0) : place.end() + 30]))
        leaks[where].update({"all": 1, "with a leak": bool(found), **found})

    store, policy = ChromaDB(embedding=embed), Policy(retrieve={"mask": options.mask})
    async with TaskMem(vectorstore=store, policy=policy) as memory:

        def view(run: Run) -> TaskMem:
            return memory.scoped(str(owner_of(run)), "shop")

        stored = [run for number, run in enumerate(runs) if number % options.every]
        await each(lambda r: view(r).add_messages(r["messages"], outcome=r["success"], share=True), stored)
        for run in runs[:: options.every]:
            own = " ".join(values[str(owner_of(run))])
            for at in (at for at, message in enumerate(run["messages"]) if message["role"] == "assistant"):
                recall = await view(run).recall(run["messages"][:at])
                held = f"{own} {said(run['messages'][:at])}".lower()
                check("blocks", recall.text, held)
                check("Recall.steps and plan", texts_of(recall), held)
        chat = ScriptedChat("No lessons.")
        await TaskMem(vectorstore=store, policy=policy, chat_client=chat).learn()
        for request in chat.calls:
            check("distiller requests", render(request[-1]), runs[0]["messages"][0]["content"].lower())
    for where, counts in leaks.items():
        total, leaky = counts.pop("all"), counts.pop("with a leak")
        print(f"  {where}: {leaky} of {total} leak {dict(counts) or ''}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=["tau_airline", "tau_retail"])
    parser.add_argument("--every", type=int, default=8, help="replay every so many runs, and store the rest")
    parser.add_argument("--mask", choices=("others", "never"), default="others")
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keep embeddings here between runs")
    parser.add_argument("--show", action="store_true", help="print each leak")
    options = parser.parse_args()
    embed = await CachedEmbed(SentenceTransformerEmbed(), options.cache).load()
    for name in options.only:
        print(name)
        await measure(read(options.data, name), embed, options)


if __name__ == "__main__":
    asyncio.run(main())
