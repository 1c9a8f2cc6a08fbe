"""Kills a writer again and again, and looks for every step that it had acknowledged.

    python benchmarks/crashes.py [--rounds 100] [--json FILE]

The rounds take these faults in turn. After each, `taskmem check` opens and verifies the store, every
acknowledged step is looked up, and this round's steps and a sample of older ones must each come first in a
recall. Before a store is retired, all of its steps must be. The exit status is 1 if anything was lost.
"""

import argparse
import asyncio
import itertools
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from taskmem import ChromaDB, StoreError, TaskMem
from taskmem.testing import InstantEmbed

FAULTS = {
    "random": "kill -9 at a random moment",
    "flush": "kill -9 as the index files start to change",
    "rebuild": "index truncated, then kill -9 during its rebuild",
    "full": "a limit on file size, as on a full disk",
    "reindex": "kill -9 during a reindex",
}
ROUNDS_PER_STORE = 20


def memory_at(folder):
    return TaskMem(vectorstore=ChromaDB(persist_directory=folder, embedding=InstantEmbed()))


def question(name):
    chance = random.Random(name)
    return " ".join("".join(chance.choices("bcdfghklmnprstvz", k=7)) for _ in range(8))


async def write(folder, label, fault):
    """The victim. It prints a line for each add that has returned."""
    memory = memory_at(folder)
    if fault == "rebuild":
        print("ready", flush=True)
    await memory.count()
    if fault == "full":
        room = (Path(folder) / "chroma.sqlite3").stat().st_size + random.Random(label).randrange(200_000)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    if fault == "reindex":
        store = ChromaDB(persist_directory=folder)
        while True:
            await store.reindex(progress=lambda done, total: done == total and print("ready", flush=True))
    print("ready", flush=True)

    async def agent(number):
        for turn in itertools.count():
            name = f"{label}-{number}-{turn}"
            history = [{"role": "user", "content": question(name)}, {"role": "assistant", "content": name}]
            try:
                recorded = await memory.add_messages(history)
            except StoreError:
                return
            print("stored", name, *recorded.step_ids, flush=True)

    await asyncio.gather(*map(agent, range(8)))


def wait_for_change(look, victim):
    before = look()
    while look() == before and victim.poll() is None:
        time.sleep(0.0002)


def flushes(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("*/header.bin")}


def crash(folder, label, fault, chance):
    """Runs a victim to its end, and returns the step ids that it acknowledged, by name."""
    if fault == "rebuild":
        index = max(folder.glob("*/data_level0.bin"), key=lambda file: file.stat().st_size).parent
        torn = index / chance.choice(["index_metadata.pickle", "data_level0.bin", "header.bin", "length.bin"])
        torn.write_bytes(torn.read_bytes()[: torn.stat().st_size // 2] if torn.exists() else b"")
    command = [sys.executable, __file__, "--victim", folder, label, fault]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as victim:
        if victim.stdout.readline() != "ready\n":
            raise SystemExit(f"The writer of round {label} could not open the store.")
        lines = [victim.stdout.readline()] if fault in ("random", "flush") else []
        if fault == "flush":
            wait_for_change(lambda: flushes(folder), victim)
            time.sleep(chance.uniform(0, 0.002))
        elif fault == "rebuild":
            wait_for_change(lambda: (folder / "taskmem.seal").read_bytes(), victim)
            time.sleep(chance.uniform(0, 0.1))
        elif fault == "full":
            lines = victim.stdout.readlines()
        else:
            time.sleep(chance.uniform(0, 1.0))
        victim.kill()
        lines += victim.stdout.readlines()
    return dict(line.split()[1:] for line in lines if line.startswith("stored") and line.endswith("\n"))


async def missing(folder, stored, recalled):
    async with memory_at(folder) as memory:
        there = {step.id async for step in memory.records("step")}
        lost = {name for name, step_id in stored.items() if step_id not in there}
        for name in recalled:
            if [step.id for step in (await memory.recall(question(name))).steps[:1]] != [stored[name]]:
                lost.add(name)
        return lost


async def seed(folder):
    """Enough steps for Chroma to have written its index files."""
    async with memory_at(folder) as memory:
        turns = [[("user", question(f"seed {n}")), ("assistant", "seed")] for n in range(140)]
        await memory.add_messages([{"role": role, "content": text} for turn in turns for role, text in turn])


def run(rounds):
    chance, tally = random.Random(0), {fault: Counter() for fault in FAULTS}
    for first in range(0, rounds, ROUNDS_PER_STORE):
        last = min(first + ROUNDS_PER_STORE, rounds) - 1
        with tempfile.TemporaryDirectory() as temporary:
            folder, stored = Path(temporary), {}
            asyncio.run(seed(folder))
            for number in range(first, last + 1):
                fault = list(FAULTS)[number % len(FAULTS)]
                new = crash(folder, str(number), fault, chance)
                older = list(stored) if number == last else chance.sample(list(stored), min(len(stored), 20))
                stored |= new
                check = [sys.executable, "-m", "taskmem", "check", "--json", "--store", folder]
                report = json.loads(subprocess.run(check, stdout=subprocess.PIPE).stdout)
                lost = asyncio.run(missing(folder, stored, [*new, *older]))
                rebuilt, faults = int(bool(report["rebuilt"])), len(report["faults"])
                tally[fault].update(
                    rounds=1, acknowledged=len(new), rebuilt=rebuilt, faults=faults, lost=len(lost)
                )
                print(
                    f"round {number + 1} ({fault}): {len(new)} acknowledged, {len(lost)} lost",
                    file=sys.stderr,
                )
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--victim", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.victim:
        asyncio.run(write(*options.victim))
        return
    tally = run(options.rounds)
    print("| Fault | Rounds | Steps acknowledged | Rebuilds on opening | Faults in `check` | Steps lost |")
    print("| --- |" + " ---: |" * 5)
    for fault, counts in tally.items():
        figures = (f"{counts[name]:,}" for name in ("rounds", "acknowledged", "rebuilt", "faults", "lost"))
        print(f"| {FAULTS[fault]} | {' | '.join(figures)} |")
    if options.json:
        options.json.write_text(json.dumps(tally, indent=2))
    sys.exit(any(counts["lost"] or counts["faults"] for counts in tally.values()))


if __name__ == "__main__":
    main()
