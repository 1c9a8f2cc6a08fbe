"""Does it stay fast as a store, its number of users and an episode grow?

python benchmarks/growth.py DATA [--small 10000] [--large 100000] [--parts PART...] [--stores FOLDER]

Stores are filled with copies of the airline episodes, each copy marked with random words of its own, so that
a step has many close rivals. The instant embedder keeps the model's time out. The two sizes are timed in
turn, call by call, so that a busy machine slows both alike. With --stores they are kept for the next run.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

from _data import read
from servers import FolderServer

from taskmem import ChromaDB, TaskMem, Verdict
from taskmem._backends.chroma.embedded.engine import LocalEngine
from taskmem._core.history.parse import parse
from taskmem._core.storage.schema import StoredStep
from taskmem._core.storage.transaction import index_entries, index_waiting
from taskmem._core.write.bulk import Finished
from taskmem._lab.report.entries import whole_runs
from taskmem._lab.report.page import RUNS_A_READ, overview_of, render_report
from taskmem._memory import service_of
from taskmem.testing import InstantEmbed

STEPS = 10
AT_ONCE = 50
SAMPLE = 10_000
PARTS = ("root", "server", "users", "same_user", "episode", "misses", "report")


class Copies:
    """Any number of distinct ten-step episodes, the same for the same name."""

    def __init__(self, data):
        whole = [episode["messages"] for episode in read(data, "tau_airline")]
        self.originals = [run[: turns(run)[STEPS - 1] + 1] for run in whole if len(turns(run)) >= STEPS]

    def __call__(self, name):
        chance = random.Random(name)

        def marked(message):
            if message["role"] not in ("user", "tool"):
                return message
            mark = " ".join("".join(chance.choices("bcdfghklmnprstvz", k=6)) for _ in range(3))
            return {**message, "content": f"{mark} {message['content']}"}

        return [marked(message) for message in chance.choice(self.originals)]


def turns(messages):
    return [at for at, message in enumerate(messages) if message["role"] == "assistant"]


def memory_at(where):
    place = {"persist_directory": where} if isinstance(where, Path) else {"url": where}
    return TaskMem(vectorstore=ChromaDB(**place, embedding=InstantEmbed()))


def view(memory, episode, users):
    return memory.scoped(user=f"user {episode % users}") if users else memory


async def fill(folder, copies, steps, users):
    """Adding is idempotent, so a fill that was cut short carries on."""
    async with memory_at(folder) as memory:
        count = await memory.count()
        for first in range(max(0, count // STEPS - AT_ONCE), steps // STEPS * (count < steps), AT_ONCE):
            runs = defaultdict(list)
            for n in range(first, min(first + AT_ONCE, steps // STEPS)):
                service = service_of(view(memory, n, users))
                history = await service.history(parse(copies(str(n))))
                runs[n % max(users, 1)].append(Finished(history, str(n), Verdict(n % 3 > 0)))
            with patch.object(LocalEngine, "write_batch", 256):  # No event loop needs its turn here.
                await asyncio.gather(
                    *(service_of(view(memory, n, users)).add_runs(own) for n, own in runs.items())
                )
            if sys.stderr.isatty():
                print(f"{folder.name}: {first * STEPS:,} steps", end="\r", file=sys.stderr)


async def timed(times, call):
    started = time.perf_counter()
    result = await call
    times.append(1000 * (time.perf_counter() - started))
    return result


async def compare(folders, copies, users, episodes):
    """Medians by measure and size, and by size the share of stored steps that their own situation finds."""
    memories = {size: memory_at(folder) for size, folder in folders.items()}
    times, found, chance = defaultdict(lambda: defaultdict(list)), defaultdict(list), random.Random(0)
    for size, memory in memories.items():
        await timed(
            times["opening and first recall"][size], view(memory, 0, users[size]).recall("Change my flight.")
        )
    for probe in chance.sample(range(min(folders) // STEPS), min(100, min(folders) // STEPS)):
        history = copies(str(probe))
        before = history[: chance.choice(turns(history))]
        for size, memory in memories.items():
            label = "first recall of a user" if users[size] else "recall of a stored step"
            recall = await timed(times[label][size], view(memory, probe, users[size]).recall(before))
            if probe % 3:  # Few steps of a lost run are served.
                found[size].append([step.episode_id for step in recall.steps[:1]] == [str(probe)])
    for number in range(episodes):
        name = f"{time.time_ns()}"  # A kept store must not know these steps already.
        history = copies(name)
        for size, memory in memories.items():
            await view(memory, number, users[size]).recall("Change my flight.")
        for at in turns(history):
            for size, memory in memories.items():
                own = view(memory, number, users[size])
                await timed(times["recall"][size], own.recall(history[:at], episode_id=name))
                await timed(
                    times["add"][size], own.add_messages(history[: at + 1], verdict=True, episode_id=name)
                )
    for memory in memories.values():
        await memory.aclose()
    medians = {label: [median(by_size[size]) for size in folders] for label, by_size in times.items()}
    return {"ms": medians, "best_match_found": [sum(found[size]) / len(found[size]) for size in folders]}


async def long_episode(folder, copies, length):
    """The last steps of a long episode, in turn with the fifth of new ones, on the same store."""
    long = [
        m for n in range(length // STEPS + 2) for m in copies(f"long {n}") if m["role"] != "system" or not n
    ]
    times = defaultdict(lambda: ([], []))
    async with memory_at(folder) as memory:
        await memory.add_messages(long[: turns(long)[length - 12] + 1], episode_id="long")
        for at in turns(long)[length - 11 : length + 10]:
            short = copies(f"short {at}")
            await memory.add_messages(short[: turns(short)[3] + 1], episode_id=f"short {at}")
            pair = (short, turns(short)[4], f"short {at}"), (long, at, "long")
            for side, (history, end, name) in enumerate(pair):
                await timed(times["recall"][side], memory.recall(history[:end], episode_id=name))
                await timed(
                    times["add"][side], memory.add_messages(history[: end + 1], verdict=True, episode_id=name)
                )
    return {"ms": {label: [median(side) for side in sides] for label, sides in times.items()}}


async def on_a_server(folders, copies, episodes):
    with ExitStack() as servers:
        urls = {size: servers.enter_context(FolderServer(folder)).url for size, folder in folders.items()}
        return await compare(urls, copies, dict.fromkeys(folders, 0), episodes)


async def look_alikes(folder, count):
    """Steps in groups of 500, whose requests differ only by a number."""
    async with memory_at(folder) as memory:
        service = service_of(memory)
        for first in range(await memory.count() // 500 * 500, count, 500):
            topic = " ".join(
                "".join(random.Random(f"{first} {n}").choices("bcdfghklm", k=6)) for n in range(12)
            )
            asked = [
                [("user", f"{topic} order {n}"), ("assistant", "Sent.")] for n in range(first, first + 500)
            ]
            messages = [[{"role": role, "content": text} for role, text in run] for run in asked]
            runs = [Finished(await service.history(parse(run)), None, None) for run in messages]
            with patch.object(LocalEngine, "write_batch", 256):
                await service.add_runs(runs)


async def misses(folder):
    """Of a sample of stored steps, how many the index leaves out of the answer to their own vector."""
    async with memory_at(folder) as memory:
        db = service_of(memory).parts.db
        await db.write(lambda tx: index_waiting(tx.view))
        ids = await db.read(lambda tx: tx.ids(StoredStep, {}))
        sample = random.Random(0).sample(ids, min(SAMPLE, len(ids)))

        def missed(page, tx):
            index = tx.manifest["index"]
            return len(db.store.index(index).missed(index_entries(tx.held(page).values())[index]))

        counts = [await db.read(partial(missed, sample[at : at + 250])) for at in range(0, len(sample), 250)]
        return {"steps": len(ids), "sample": len(sample), "missed": sum(counts)}


async def report(folder):
    """Milliseconds for the file, and for what the proxy's page asks."""
    async with memory_at(folder) as memory:
        service, times = service_of(memory), defaultdict(list)
        for _ in range(3):
            await timed(times["Write the file"], render_report(memory))
            await timed(times["The overview"], overview_of(memory))
            rows = (await overview_of(memory))["rows"][:RUNS_A_READ]
            await timed(
                times["Read 50 runs to search"], service.read(partial(whole_runs, service.scope, rows))
            )
        return {name: median(each) for name, each in times.items()}


def show(title, columns, figures):
    print(f"\n| {title} | {columns[0]} | {columns[1]} | Ratio |\n| --- | ---: | ---: | ---: |")
    for label, (small, large) in figures["ms"].items():
        print(f"| {label}, ms | {small:,.1f} | {large:,.1f} | {large / small:.2f} |")
    if shares := figures.get("best_match_found"):
        print(f"| own best match on top | {shares[0]:.2f} | {shares[1]:.2f} | |")


async def run(options, temporary):
    copies, sizes, results = Copies(options.data), (options.small, options.large), {}
    many = options.users
    few = max(1, many * options.small // options.large)
    kept = options.stores or temporary
    for key, title, counts in (
        ("root", "The root", (0, 0)),
        ("server", "On a server", (0, 0)),
        ("users", f"One of {many:,} users", (many, many)),
        ("same_user", f"A user of one size, among {few:,} and {many:,}", (few, many)),
    ):
        if key in options.parts:
            users = dict(zip(sizes, counts, strict=True))
            folders = {size: kept / f"{size}-steps-{users[size]}-users" for size in sizes}
            for size, folder in folders.items():
                await fill(folder, copies, size, users[size])
            if key == "server":
                results[key] = await on_a_server(folders, copies, options.episodes)
            else:
                results[key] = await compare(folders, copies, users, options.episodes)
            show(title, [f"{size:,} steps" for size in sizes], results[key])
    if "episode" in options.parts:
        results["episode"] = await long_episode(temporary / "episode", copies, options.length)
        show("One episode", ["Step 5", f"Step {options.length}"], results["episode"])
    if "report" in options.parts:
        for size in sizes:
            await fill(kept / f"{size}-steps-0-users", copies, size, 0)
        small, large = [await report(kept / f"{size}-steps-0-users") for size in sizes]
        results["report"] = {"ms": {name: (small[name], large[name]) for name in small}}
        show("The report", [f"{size:,} steps" for size in sizes], results["report"])
    if "misses" in options.parts:
        await fill(large := kept / f"{options.large}-steps-0-users", copies, options.large, 0)
        await look_alikes(alike := kept / f"{options.small}-look-alikes", options.small)
        results["misses"] = {"copies": await misses(large), "look-alikes": await misses(alike)}
        for name, found in results["misses"].items():
            print(f"\nAmong {found['steps']:,} {name}: {found['missed']} of {found['sample']:,} missed")
    return {"sizes": sizes, "user_count": options.users, "length": options.length, **results}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the data folder")
    parser.add_argument("--small", type=int, default=10_000, help="steps in the smaller stores")
    parser.add_argument("--large", type=int, default=100_000, help="steps in the larger stores")
    parser.add_argument("--users", type=int, default=1000)
    parser.add_argument("--length", type=int, default=200, help="steps in the long episode")
    parser.add_argument("--episodes", type=int, default=15, help="ten-step episodes timed at each size")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--stores", type=Path, metavar="FOLDER", help="keep the filled stores here")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    if not STEPS <= options.small < options.large or options.length < 20:
        parser.error("--small must be at least 10 and below --large, and --length at least 20")
    with tempfile.TemporaryDirectory() as temporary:
        results = asyncio.run(run(options, Path(temporary)))
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
