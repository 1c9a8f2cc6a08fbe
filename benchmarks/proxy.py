"""What does the proxy add to the time to first token, and does it hold up under many streams?

python benchmarks/proxy.py DATA [--json FILE]

Airline episodes are replayed turn by turn against an upstream that streams their recorded answers at once.
"""

import argparse
import asyncio
import json
import shutil
import sys
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import httpx2
from _data import read
from openai import AsyncOpenAI, OpenAIError
from servers import Server

from taskmem import TaskMem

Messages = list[dict[str, Any]]
# An agent takes a while to write and to run its tool; the last turn is stored meanwhile.
PAUSE = 0.05


class Upstream(BaseHTTPRequestHandler):
    """Streams the message in the request's `answer` field, and then takes `linger` seconds to finish."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        calls = [{**call, "index": n} for n, call in enumerate(request["answer"].get("tool_calls") or ())]
        choices = (
            {"delta": {**request["answer"], "tool_calls": calls}},
            {"delta": {}, "finish_reason": "stop"},
        )
        head = {"id": f"chatcmpl-{time.monotonic_ns()}", "object": "chat.completion.chunk"}
        first, last = (f"data: {json.dumps({**head, 'choices': [{'index': 0, **c}]})}\n\n" for c in choices)
        last += "data: [DONE]\n\n"
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(first) + len(last)))
        self.end_headers()
        self.wfile.write(first.encode())
        time.sleep(request["linger"])
        self.wfile.write(last.encode())

    def log_message(self, *_: Any) -> None:
        pass


def serve_upstream() -> None:
    ThreadingHTTPServer.request_queue_size = 1024
    server = ThreadingHTTPServer(("127.0.0.1", 0), Upstream)
    print(f"Serving http://127.0.0.1:{server.server_port}/v1", file=sys.stderr, flush=True)
    server.serve_forever()


def turns_of(messages: Messages) -> list[tuple[Messages, dict[str, Any]]]:
    return [(messages[:at], message) for at, message in enumerate(messages) if message["role"] == "assistant"]


async def first_token(client: AsyncOpenAI, history: Any, answer: Any, linger: float, user: str) -> float:
    """Milliseconds to the first chunk. The stream is then read to its end."""
    # In extra_body, the history skips the SDK's slow type conversion, which would be noise in both arms.
    body = {"messages": history, "answer": answer, "linger": linger}
    start = time.perf_counter()
    stream = await client.chat.completions.create(
        model="m", messages=[], stream=True, user=user, extra_body=body
    )
    times = [time.perf_counter() async for _ in stream]
    if len(times) != 2:
        raise OpenAIError("The stream lost a chunk.")
    return (times[0] - start) * 1000


async def settle(proxy: AsyncOpenAI) -> None:
    """Listing waits for the proxy's pending writes."""
    await proxy.get(str(proxy.base_url.join("/memory/records?limit=1")), cast_to=httpx2.Response)
    await asyncio.sleep(PAUSE)


async def latency(direct: AsyncOpenAI, proxy: AsyncOpenAI, bare: TaskMem, rows: list[Any]) -> dict[str, Any]:
    """Each turn goes straight, through the proxy, and to a bare recall on a twin of the proxy's store."""
    times: dict[str, list[float]] = {"direct": [], "proxy": [], "recall": []}
    served = 0
    for row in rows:
        for history, answer in turns_of(row["messages"]):
            for name, client in ("direct", direct), ("proxy", proxy):
                await asyncio.sleep(PAUSE)
                times[name].append(await first_token(client, history, answer, PAUSE, "agent"))
            await settle(proxy)
            start = time.perf_counter()
            recall = await bare.recall(history)
            times["recall"].append((time.perf_counter() - start) * 1000)
            served += bool(recall.text)
            await bare.add_messages([*history, answer], episode_id=row["id"])
    times["added"] = [slow - fast for slow, fast in zip(times["proxy"], times["direct"], strict=True)]
    warm = {name: values[1:] for name, values in times.items()}
    return {
        "turns": len(warm["added"]),
        "share_with_block": served / len(times["added"]),
        **{f"{name}_ms": median(values) for name, values in warm.items()},
        **{f"{name}_p90_ms": quantiles(warm[name], n=10)[-1] for name in ("added", "recall")},
        "added_over_recall": median(warm["added"]) / median(warm["recall"]),
    }


async def load(proxy: AsyncOpenAI, rows: list[Any], streams: int, turns: int) -> dict[str, Any]:
    """So many users at once, each with a conversation of several streamed turns."""
    waits: list[float] = []

    async def converse(n: int) -> None:
        for history, answer in turns_of(rows[n % len(rows)]["messages"])[:turns]:
            waits.append(await first_token(proxy, history, answer, 1.0, f"load-{n}"))

    results = await asyncio.gather(*map(converse, range(streams)), return_exceptions=True)
    errors = sum(result is not None for result in results)
    return {"streams": streams, "errors": errors, "steps_sent": len(waits), "load_ttft_ms": median(waits)}


async def measure(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    rows = read(options.data, "tau_airline")
    past, fresh = rows[: options.stored], rows[options.stored :]
    async with TaskMem(folder / "bare") as memory:
        for row in past:
            await memory.add_messages(row["messages"], outcome=row["success"], episode_id=row["id"])
        figures: dict[str, Any] = {"steps_stored": await memory.count()}
    shutil.copytree(folder / "bare", folder / "proxy")
    command = ("-m", "taskmem", "proxy", "--port", "0", "--store", str(folder / "proxy"), "--upstream")
    with Server(__file__, "--upstream") as provider, Server(*command, provider.url) as proxy:
        upstream, url = provider.url, proxy.url
        direct, proxy = (
            AsyncOpenAI(base_url=base, api_key="none", max_retries=0) for base in (upstream, url)
        )
        async with direct, proxy, TaskMem(folder / "bare") as bare:
            figures |= await latency(direct, proxy, bare.scoped("agent"), fresh[: options.replayed])
            figures |= await load(proxy, fresh, options.streams, options.turns)
    # The proxy was stopped with work still pending, so this also checks what it does on the way out.
    async with TaskMem(folder / "proxy") as memory:
        kept = [step async for step in memory.records("step") if (step.user or "").startswith("load-")]
    return {**figures, "steps_lost": figures["steps_sent"] - len(kept)}


def main() -> None:
    if sys.argv[1:] == ["--upstream"]:
        serve_upstream()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds tau_airline.jsonl.gz")
    parser.add_argument("--stored", type=int, default=40, help="episodes in the store at the start")
    parser.add_argument("--replayed", type=int, default=10, help="episodes to time")
    parser.add_argument("--streams", type=int, default=64, help="conversations at once")
    parser.add_argument("--turns", type=int, default=4, help="turns in each of those")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = asyncio.run(measure(options, Path(folder)))
    for name, value in figures.items():
        print(f"{name:20}{round(value, 2):>10}")
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
