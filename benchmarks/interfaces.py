"""How long does each feature take through each interface, on a small and on a large input?

python benchmarks/interfaces.py DATA

Small is a store of 10 retail runs and a history of one message. Large is a store of all the retail and
AgentDojo runs, and a history of 20 runs joined into one. Each repeat is the next turn of that conversation.
The LLM answers at once. Times are medians.
"""

import argparse
import asyncio
import compileall
import gzip
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import proxy as proxy_benchmark
from _data import Row, read
from mcp import Client, StdioServerParameters
from openai import AsyncOpenAI
from servers import Server

import taskmem
from taskmem import Condenser, TaskMem, Verdict, with_memory
from taskmem.testing import ScriptedChat

USER = "ann"
WRONG = {"correctness": False, "comment": "Ask for the order's number first."}
REPLY = {"role": "assistant", "content": "Let me look that up."}


class Trial:
    """Times features on one store. Each repeat of a feature asks something that was not asked before."""

    def __init__(self, store: Path, past: list[Row], requests: list[str], repeats: int) -> None:
        self.store, self._past, self._requests, self._repeats = store, past, iter(requests), repeats
        self.times: dict[tuple[str, str], float] = {}

    def request(self) -> str:
        return next(self._requests)

    def history(self) -> list[Row]:
        """The conversation with one more request. The small one starts anew each time."""
        history = [*self._past, {"role": "user", "content": self.request()}]
        self._past = self._past and [*history, REPLY]
        return history

    async def time(self, way: str, feature: str, call: Callable[[], Awaitable[Any]]) -> list[Any]:
        """Note the median time of a call, after one to warm up, and return the calls' results."""
        results, seconds = [], []
        for _ in range(self._repeats + 1):
            await asyncio.sleep(0.1)  # Background writes of the last call end meanwhile.
            start = time.perf_counter()
            results.append(await call())
            seconds.append(time.perf_counter() - start)
        self.times[way, feature] = 1000 * median(seconds[1:])
        return results

    async def warm_up(self, way: str, recall: Callable[[], Awaitable[Any]]) -> None:
        """A process's early recalls also load the store's vectors. Note the slowest after the first."""
        seconds = []
        for _ in range(12):
            start = time.perf_counter()
            await recall()
            seconds.append(time.perf_counter() - start)
        self.times[way, "slowest early recall"] = 1000 * max(seconds[1:])

    async def chat(self, client: AsyncOpenAI) -> str:
        messages: Any = self.history()
        stream = await client.chat.completions.create(
            model="m", messages=messages, stream=True, user=USER, extra_body={"answer": REPLY, "linger": 0}
        )
        return [chunk.id async for chunk in stream][-1]


async def library(trial: Trial) -> None:
    async with TaskMem(trial.store) as root:
        memory = root.scoped(USER)
        await trial.warm_up("Library", lambda: memory.recall(trial.request()))
        await trial.time("Library", "recall", lambda: memory.recall(trial.history()))
        await trial.time("Library", "retrieval_update", lambda: memory.retrieval_update(trial.history()))
        await trial.time("Library", "explain", lambda: memory.recall(trial.history(), explain=True))
        added = await trial.time("Library", "add", lambda: memory.add_messages([*trial.history(), REPLY]))
        judged = iter([(each.episode_id, Verdict(False, comment=trial.request())) for each in added])
        await trial.time("Library", "feedback", lambda: memory.feedback(*next(judged)))
        forgotten = iter([episode.id async for episode in memory.records("episode", limit=len(added))])
        await trial.time("Library", "forget a run", lambda: memory.forget(next(forgotten)))
        await trial.time("Library", "remember", lambda: memory.remember(trial.request()))
        condenser = Condenser(ScriptedChat("The customer has asked about orders."), max_tokens=16_000)
        await trial.time("Library", "condense", lambda: condenser.condense(trial.history()))
    async with TaskMem(trial.store, chat_client=ScriptedChat("No lessons.")) as root:
        await trial.time("Library", "learn from one run", lambda: root.scoped(USER).learn(1))


async def wrapper(trial: Trial, upstream: str) -> None:
    async with AsyncOpenAI(base_url=upstream, api_key="none") as direct, TaskMem(trial.store) as memory:
        await trial.time("No memory", "a turn", lambda: trial.chat(direct))
        await trial.warm_up("Wrapper", lambda: memory.scoped(USER).recall(trial.request()))
        client = with_memory(direct, memory)
        await trial.chat(client)  # The conversation so far is stored with its first turn.
        await client.flush()
        replies = iter(await trial.time("Wrapper", "a turn", lambda: trial.chat(client)))
        await client.flush()
        await trial.time("Wrapper", "feedback", lambda: client.feedback(next(replies), Verdict(**WRONG)))
        await client.flush()


async def proxy(trial: Trial, upstream: str) -> None:
    with Server(
        "-m", "taskmem", "proxy", "--port", 0, "--store", trial.store, "--upstream", upstream
    ) as server:
        routes = str(httpx.URL(server.url).join("/memory/"))
        http = httpx.AsyncClient(base_url=routes, headers={"X-TaskMem-User": USER}, timeout=600)

        async def send(method: str, path: str, **options: Any) -> None:
            (await http.request(method, path, **options)).raise_for_status()

        async with AsyncOpenAI(base_url=server.url, api_key="none") as client, http:
            await trial.warm_up("Proxy", lambda: send("GET", "search", params={"q": trial.request()}))
            await trial.chat(client)
            await send("GET", "records")  # It waits until the conversation so far is stored.
            replies = iter(await trial.time("Proxy", "a turn", lambda: trial.chat(client)))
            await trial.time(
                "Proxy",
                "feedback",
                lambda: send("POST", "feedback", json={"response_id": next(replies), "verdict": WRONG}),
            )
            await trial.time("Proxy", "search", lambda: send("GET", "search", params={"q": trial.request()}))
            for route in ("records", "review", "stats", "report"):
                await trial.time("Proxy", route, lambda route=route: send("GET", route))


async def mcp(trial: Trial) -> None:
    arguments = ["-m", "taskmem", "mcp", "--store", str(trial.store), "--user", USER]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
        await trial.warm_up("MCP", lambda: client.call_tool("recall", {"query": trial.request()}))
        for tool, text, fixed in (
            ("recall", "query", {}),
            ("record_attempt", "task", {"action": "Refused.", "result": "The customer left.", **WRONG}),
            ("remember", "text", {}),
        ):

            async def call(tool: str = tool, text: str = text, fixed: Row = fixed) -> None:
                if (reply := await client.call_tool(tool, {text: trial.request(), **fixed})).is_error:
                    raise RuntimeError(reply.content)

            await trial.time("MCP", tool, call)


async def commands(trial: Trial) -> None:
    async def run(*arguments: str, given: str = "") -> None:
        command = [sys.executable, "-m", "taskmem", *arguments]
        subprocess.run(command, input=given.encode(), check=True, capture_output=True)

    place, out = ["--store", str(trial.store), "--user", USER], str(trial.store.parent / "out")
    await trial.time("Command line", "--help", lambda: run("--help"))
    for name in ("recall", "remember"):
        await trial.time("Command line", name, lambda name=name: run(name, trial.request(), *place))
    for line in (
        *("list", "list --text refund", "review", "playbook show", "stats", f"report --out {out}"),
        *(f"export {out}", "maintain --dry-run"),
    ):
        name = line.replace(out, "FILE")
        await trial.time("Command line", name, lambda line=line: run(*line.split(), *place))
    await trial.time("Command line", "check", lambda: run("check", *place[:2]))
    transcript = trial.store.parent / "session.jsonl"
    spoken = [each for each in trial.history() if each["role"] in ("user", "assistant") and each["content"]]
    entries = ({"type": each["role"], "sessionId": "s", "message": each} for each in spoken)
    transcript.write_text("".join(json.dumps(entry) + "\n" for entry in entries), encoding="utf-8")
    for name in ("UserPromptSubmit", "SessionStart", "Stop"):

        def event(name: str = name) -> str:
            session = {"session_id": f"s{time.monotonic_ns()}", "transcript_path": str(transcript)}
            return json.dumps(
                {"hook_event_name": name, "cwd": str(transcript.parent), "prompt": "Go on.", **session}
            )

        await trial.time("Hooks", name, lambda event=event: run("hook", *place, given=event()))


async def measure(runs: list[Row], past: list[Row], requests: list[str], repeats: int) -> Trial:
    folder = Path(tempfile.mkdtemp())
    trial = Trial(folder / "store", past, requests, repeats)
    with gzip.open(folder / "runs.jsonl.gz", "wt", encoding="utf-8") as file:
        for run in runs:
            print(json.dumps({"messages": run["messages"], "success": run["success"]}), file=file)
    start, place = time.perf_counter(), ["--store", trial.store, "--user", USER]
    subprocess.run(
        [sys.executable, "-m", "taskmem", "import", "--as-is", file.name, *place],
        check=True,
        capture_output=True,
    )
    trial.times["Command line", "import, for each run"] = 1000 * (time.perf_counter() - start) / len(runs)
    with Server(proxy_benchmark.__file__, "--upstream") as provider:
        await library(trial)
        await wrapper(trial, provider.url)
        await proxy(trial, provider.url)
    await mcp(trial)
    await commands(trial)
    shutil.rmtree(folder, ignore_errors=True)  # A hook's background work may still be writing there.
    return trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the benchmarks' data")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    compileall.compile_dir(Path(taskmem.__file__).parent, quiet=1)  # As an installed package is.
    retail, others = read(options.data, "tau_retail"), read(options.data, "agentdojo")
    said = (message for run in retail for message in run["messages"][:2] if message["role"] == "user")
    requests = [*dict.fromkeys(message["content"] for message in said)]
    joined = [message for run in retail[:20] for message in run["messages"] if message["role"] != "system"]
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for runs, past in (retail[:10], []), ([*retail, *others], joined):
        asked = [f"Good {hour} to you. {request}" for hour in ("morning", "evening") for request in requests]
        for name, value in asyncio.run(measure(runs, past, asked, options.repeats)).times.items():
            times[name].append(value)
    print(f"Large: {len(retail) + len(others):,} runs stored, and a history of {len(joined)} messages.\n")
    print("| Interface | Feature | Small, ms | Large, ms | Ratio |\n| --- | --- | --- | --- | --- |")
    for (way, feature), (small, large) in times.items():
        print(f"| {way} | {feature} | {small:,.0f} | {large:,.0f} | {large / small:.1f}x |")


if __name__ == "__main__":
    main()
