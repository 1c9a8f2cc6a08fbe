"""What does the condenser save? The longest episodes are replayed turn by turn at a third of their size.

python benchmarks/condense.py EPISODES... [--model NAME --base-url URL]

Each file holds one episode a line, with `messages`. Without a model, a stand-in answers every request
with as many of its words as a summary may have, which is the costliest case.
"""

import argparse
import asyncio
import gzip
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from taskmem import ChatClient, Condensation, Condenser, ContextError, OpenAIChatClient
from taskmem.testing import ScriptedChat

Messages = list[dict[str, Any]]


class Metered:
    """Counts what the summariser reads and writes."""

    def __init__(self, chat: ChatClient, tally: Counter[str]) -> None:
        self._chat, self._tally = chat, tally

    async def create(self, messages):
        response = await self._chat.create(messages)
        self._tally["calls"] += 1
        self._tally["summariser"] += size([*messages, {"role": "assistant", "content": response.content}])
        return response


STAND_IN = ScriptedChat(lambda request: " ".join(request[-1].content.split()[-200:]))
size = Condenser(STAND_IN, 100_000).count


async def replay(messages: Messages, chat: ChatClient, show: bool, window: int | None = None) -> Counter[str]:
    """Condense the history before each assistant turn, as an agent would."""
    tally: Counter[str] = Counter()
    reports: list[Condensation] = []
    limit = size(messages) // 3
    condenser = Condenser(
        Metered(chat, tally), limit, summarizer_tokens=window, on_condense=reports.append, timeout=1800
    )
    previous: Messages = []
    for end in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
        try:
            sent = await condenser.condense(messages[:end])
        except ContextError:
            return Counter(refused=1)
        tally.update(requests=1, whole=size(messages[:end]), sent=size(sent), over=int(size(sent) > limit))
        tally["same_prefix"] += sent[: len(previous)] == previous
        previous = sent
    if show and reports:
        print(f"--- {len(reports)} condensations; the last summary:\n{reports[-1].summary}\n")
    tally.update(episodes=1, condensations=sum(report.messages > 0 for report in reports))
    return tally


def longest(path: Path, count: int) -> list[Messages]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line)["messages"] for line in sorted(lines, key=len)[-count:]]


def row(name: str, tally: Counter[str]) -> str:
    whole = tally["whole"] or 1
    cells = [
        name,
        f"{tally['episodes']} ({tally['refused']})",
        tally["requests"],
        f"{tally['whole']:,}",
        f"{tally['sent']:,}",
        f"{1 - tally['sent'] / whole:.0%}",
        f"{1 - (tally['sent'] + tally['summariser']) / whole:.0%}",
        tally["condensations"],
        tally["calls"],
        f"{tally['same_prefix'] / (tally['requests'] or 1):.0%}",
        tally["over"],
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--longest", type=int, default=10, help="episodes from each file")
    parser.add_argument("--model", help="a real summariser, whose summaries are printed")
    parser.add_argument("--base-url", default=os.environ.get("OPENAI_BASE_URL"))
    parser.add_argument("--window", type=int, help="the summariser's context in tokens, if below the limit")
    options = parser.parse_args()
    chat: ChatClient = STAND_IN
    if options.model:
        chat = OpenAIChatClient(
            options.model,
            client_kwargs={"base_url": options.base_url},
            inference_kwargs={"temperature": 0, "max_tokens": 400},
        )
    print(
        "| Episodes | Replayed (refused) | Requests | Tokens, whole | Tokens, condensed | Saved "
        "| Saved, net of summariser | Condensations | Summariser calls | Prefix kept | Over the limit |"
    )
    print("| --- " * 11 + "|")
    for path in options.files:
        tally: Counter[str] = Counter()
        for messages in longest(path, options.longest):
            tally.update(await replay(messages, chat, bool(options.model), options.window))
        print(row(path.name.split(".")[0], tally))


if __name__ == "__main__":
    asyncio.run(main())
