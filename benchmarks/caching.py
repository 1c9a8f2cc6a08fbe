"""Does an agent keep its prompt cache and its thinking when it gets memory?

python benchmarks/caching.py DATA [--runs 5] [--playbook 1000] [--json FILE]

The longest airline episodes are played as 20-turn tool loops against a provider that applies the stated
rules. The store holds the other episodes with their outcomes, and a playbook from a scripted distiller.
Only the playbook's size matters here, so its rules are lines of the airline's policy.
"""

import argparse
import asyncio
import json
import re
import shutil
import tempfile
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from _data import Row, read
from _loops import APIS, client_for, tool_loop
from _provider import Provider
from servers import Server

from taskmem import TaskMem, blocking, with_memory
from taskmem._core.learn.reply import CHECK
from taskmem._core.text.frame import OPEN
from taskmem._core.text.strings import estimate_tokens
from taskmem.testing import ScriptedChat

TURNS = 20
MOST_COST = 1.15


def script_of(row: Row) -> tuple[list[Any], list[str]]:
    """An episode's first tool calls and their results."""
    made = [call["function"] for message in row["messages"] for call in message.get("tool_calls") or ()]
    results = [message["content"] or "Done." for message in row["messages"] if message["role"] == "tool"]
    return [(call["name"], json.loads(call["arguments"])) for call in made[: TURNS - 1]], results[: TURNS - 1]


def play(provider: Provider, api: str, row: Row, client: Callable[[], Any]) -> dict[str, float]:
    provider.reset(script_of(row)[0])
    system, task = (message["content"] for message in row["messages"][:2])
    list(tool_loop(api, client, system, task, script_of(row)[1]))
    first, last = (json.dumps(provider.served[at].request) for at in (0, -1))
    return {
        "hits": provider.hits,
        "refused": len(provider.refused),
        "cost": sum(each.cost for each in provider.served),
        "blocks": last.count(json.dumps(OPEN)[1:-1]),
        "first": estimate_tokens(first),
        "last": estimate_tokens(last),
    }


def arms(provider: Provider, api: str, rows: list[Row], store: Path) -> dict[str, list[dict[str, float]]]:
    """Each run is a user of its own, who reads the store's episodes but not the other runs."""
    plain = client_for(api, provider.url)
    found = {"none": [play(provider, api, row, lambda: plain) for row in rows]}
    with blocking(store):
        users = [(row, f"wrapper {api} {row['id']}") for row in rows]
        found["wrapper"] = [
            play(provider, api, row, lambda u=u: with_memory(plain, store, u)) for row, u in users
        ]
    proxy = Server(
        "-m", "taskmem", "proxy", "--upstream", provider.url, "--port", 0, "--store", store
    ).start()
    try:
        through = client_for(api, proxy.url.removesuffix("/v1"))
        clients = [through.with_options(default_headers={"X-TaskMem-User": api + row["id"]}) for row in rows]
        found["proxy"] = [
            play(provider, api, row, lambda c=c: c) for row, c in zip(rows, clients, strict=True)
        ]
    finally:
        proxy.stop()
    return found


def distiller(policy: str, tokens: int) -> ScriptedChat:
    """Answers each request with the same rules, of about `tokens` tokens, and cites every run for them."""
    lines = [line.strip("- ") for line in policy.splitlines() if line.startswith("- ")]
    sizes = accumulate(map(estimate_tokens, lines))
    rules = [line for line, size in zip(lines, sizes, strict=True) if size <= tokens]

    def reply(request: list[Any]) -> str:
        runs = re.findall(r"^## Run (\d+)", request[-1].content, re.MULTILINE)
        edits = [{"op": "add", "text": rule, "runs": runs} for rule in rules]
        return json.dumps({"check": CHECK, "edits": edits})

    return ScriptedChat(reply)


async def fill(store: Path, rows: list[Row], playbook: int) -> None:
    chat = distiller(rows[0]["messages"][0]["content"], playbook) if playbook else None
    async with TaskMem(store, chat_client=chat) as memory:
        for row in rows:
            await memory.add_messages(row["messages"], outcome=row["success"], episode_id=row["id"])
        if chat:
            await memory.learn()
        sizes = [estimate_tokens(rule.text) async for rule in memory.records("rule")]
        print(f"The playbook has {len(sizes)} rules, of {sum(sizes)} tokens.")


def summary(runs: list[dict[str, float]], bare: list[dict[str, float]]) -> dict[str, float]:
    """An arm's figures, against the same runs without memory."""
    pairs = list(zip(runs, bare, strict=True))
    ratios = [run["cost"] / plain["cost"] for run, plain in pairs]
    return {
        "fewest_hits": min(run["hits"] for run in runs),
        "refused": sum(run["refused"] for run in runs),
        "blocks": fmean(run["blocks"] for run in runs),
        "advice_in_first_request": fmean(run["first"] - plain["first"] for run, plain in pairs),
        "advice_in_last_request": fmean(run["last"] - plain["last"] for run, plain in pairs),
        "cost_without_memory": round(fmean(plain["cost"] for plain in bare)),
        "cost": round(fmean(ratios), 3),
        "worst_cost": round(max(ratios), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--stored", type=int, default=100, help="episodes in the store")
    parser.add_argument("--playbook", type=int, default=1000, metavar="TOKENS", help="0 for no playbook")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--api", choices=APIS, action="append", help="by default all")
    options = parser.parse_args()
    rows = read(options.data, "tau_airline")
    played = [row for row in rows if len(script_of(row)[1]) == TURNS - 1][: options.runs]
    figures, store = {}, Path(tempfile.mkdtemp())
    try:
        asyncio.run(
            fill(store, [row for row in rows if row not in played][: options.stored], options.playbook)
        )
        with Provider() as provider:
            for api in options.api or APIS:
                found = arms(provider, api, played, store)
                for arm in ("wrapper", "proxy"):
                    figures[f"{api} {arm}"] = summary(found[arm], found["none"])
                    print(api, arm, figures[f"{api} {arm}"], flush=True)
    finally:
        shutil.rmtree(store)
    print(f"{len(played)} runs. Targets: {TURNS - 1} hits, none refused, cost within {MOST_COST}.")
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
