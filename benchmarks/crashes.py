"""Kills writers again and again, and looks for all that they had acknowledged.

    python benchmarks/crashes.py [--rounds 120] [--json FILE]

The rounds take these faults in turn. A writer adds runs that credit one shared step, gives each a lesson, and
now and then forgets one. After each round, `taskmem check` opens and verifies the store, every acknowledged
step and lesson is looked up, and this round's steps and a sample of older ones must each come first in a
recall. The shared step must have one trial for each stored run, and no lesson may outlive its step. The exit
status is 1 if anything was lost or wrong.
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
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from click.testing import CliRunner
from servers import FolderServer

from taskmem import ChromaDB, Policy, StoreError, TaskMem
from taskmem._cli.app import app
from taskmem._core.storage.schema import StoredEpisode, StoredRule, episode_row
from taskmem._memory import service_of
from taskmem.testing import InstantEmbed

FAULTS = {
    "random": "kill -9 at a random moment",
    "flush": "kill -9 as the index files start to change",
    "rebuild": "index truncated, then kill -9 during its rebuild",
    "full": "a limit on file size, as on a full disk",
    "reindex": "kill -9 during a reindex",
    "server": "kill -9 of three writers on a server, one after another",
}
COLUMNS = ("rounds", "acknowledged", "rebuilt", "faults", "lost", "wrong")
ROUNDS_PER_STORE = 24


def memory_at(where):
    place = {"url": where} if "://" in str(where) else {"persist_directory": where}
    policy = Policy(retrieve={"mask": "never"})  # Each reply is given once, and must still be recalled.
    return TaskMem(vectorstore=ChromaDB(**place, embedding=InstantEmbed()), policy=policy)


def question(name):
    chance = random.Random(name)
    return " ".join("".join(chance.choices("bcdfghklmnprstvz", k=7)) for _ in range(8))


async def add(memory, name, **given):
    """Stores a run and a lesson from it, and returns its step."""
    history = [{"role": "user", "content": question(name)}, {"role": "assistant", "content": name}]
    (step,) = steps = tuple((await memory.add_messages(history, episode_id=name, **given)).step_ids)
    lesson = StoredRule(id=f"r{step[1:]}", text=name, source_ids=steps, created=time.time())
    db = service_of(memory).parts.db
    (vector,) = await db.vectors([lesson.situation])

    def keep(tx):
        run = tx.one(StoredEpisode, episode_row(lesson.scope, name))
        tx.put(lesson, vector)
        tx.put(replace(run, supports=(lesson.id,)))

    await db.write(keep)
    return step


async def write(folder, label, fault, advice):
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
            try:
                print("stored", name, await add(memory, name, served=[advice], outcome=True), flush=True)
                if number == 0 and turn % 4 == 1:
                    await add(memory, f"{name}-forgotten")
                    await memory.forget(f"{name}-forgotten")
            except StoreError:
                return

    await asyncio.gather(*map(agent, range(8)))


def wait_for_change(look, victim):
    before = look()
    while look() == before and victim.poll() is None:
        time.sleep(0.0002)


def flushes(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("*/header.bin")}


def victim_of(*arguments):
    return subprocess.Popen(
        [sys.executable, __file__, "--victim", *arguments], stdout=subprocess.PIPE, text=True
    )


def acknowledged(lines):
    return dict(line.split()[1:] for line in lines if line.startswith("stored") and line.endswith("\n"))


def crash_on_a_server(folder, label, advice, chance):
    lines = []
    with FolderServer(folder) as server, ExitStack() as stack:
        victims = [
            stack.enter_context(victim_of(server.url, f"{label}.{n}", "server", advice)) for n in range(3)
        ]
        for victim in victims:
            lines += [victim.stdout.readline() for _ in range(chance.randint(2, 25))]
            time.sleep(chance.uniform(0, 0.2))
            victim.kill()
            lines += victim.stdout.readlines()
    return acknowledged(lines)


def crash(folder, label, fault, advice, chance):
    """Runs a victim to its end, and returns the step ids that it acknowledged, by name."""
    if fault == "server":
        return crash_on_a_server(folder, label, advice, chance)
    if fault == "rebuild":
        index = max(folder.glob("*/data_level0.bin"), key=lambda file: file.stat().st_size).parent
        torn = index / chance.choice(["index_metadata.pickle", "data_level0.bin", "header.bin", "length.bin"])
        torn.write_bytes(torn.read_bytes()[: torn.stat().st_size // 2] if torn.exists() else b"")
    with victim_of(folder, label, fault, advice) as victim:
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
    return acknowledged(lines)


async def missing(folder, stored, recalled, advice):
    """How many acknowledged runs lack their step or lesson, and how many trials and lessons are wrong."""
    async with memory_at(folder) as memory:
        there = {step.id async for step in memory.records("step")}
        taught = {f"s{rule.id[1:]}" async for rule in memory.records("rule")}
        served = [run async for run in memory.records("episode") if run.served]
        wrong = abs((await memory.get(advice)).trials - len(served)) + len(taught - there)
        lost = {name for name, step_id in stored.items() if step_id not in there or step_id not in taught}
        for name in recalled:
            if [step.id for step in (await memory.recall(question(name))).steps[:1]] != [stored[name]]:
                lost.add(name)
        return len(lost), wrong


async def seed(folder):
    """Enough steps for Chroma to have written its index files. Returns the one that all runs are served."""
    async with memory_at(folder) as memory:
        turns = [[("user", question(f"seed {n}")), ("assistant", "seed")] for n in range(140)]
        await memory.add_messages([{"role": role, "content": text} for turn in turns for role, text in turn])
        return await add(memory, "advice", outcome=True)


def run(rounds):
    chance, tally = random.Random(0), {fault: Counter() for fault in FAULTS}
    for first in range(0, rounds, ROUNDS_PER_STORE):
        last = min(first + ROUNDS_PER_STORE, rounds) - 1
        with tempfile.TemporaryDirectory() as temporary:
            folder, stored = Path(temporary), {}
            advice = asyncio.run(seed(folder))
            for number in range(first, last + 1):
                fault = list(FAULTS)[number % len(FAULTS)]
                new = crash(folder, str(number), fault, advice, chance)
                older = list(stored) if number == last else chance.sample(list(stored), min(len(stored), 20))
                stored |= new
                report = json.loads(CliRunner().invoke(app, ["check", "--json", "--store", temporary]).stdout)
                lost, wrong = asyncio.run(missing(folder, stored, [*new, *older], advice))
                rebuilt, faults = int(bool(report["rebuilt"])), len(report["faults"])
                tally[fault].update(
                    rounds=1, acknowledged=len(new), rebuilt=rebuilt, faults=faults, lost=lost, wrong=wrong
                )
                print(
                    f"round {number + 1} ({fault}): {len(new)} acknowledged, {lost} lost, {wrong} wrong",
                    file=sys.stderr,
                )
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=120)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--victim", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.victim:
        asyncio.run(write(*options.victim))
        return
    tally = run(options.rounds)
    print("| Fault | Rounds | Runs acknowledged | Rebuilds | Faults in `check` | Lost | Wrong |")
    print("| --- |" + " ---: |" * 6)
    for fault, counts in tally.items():
        figures = (f"{counts[name]:,}" for name in COLUMNS)
        print(f"| {FAULTS[fault]} | {' | '.join(figures)} |")
    if options.json:
        options.json.write_text(json.dumps(tally, indent=2))
    sys.exit(any(counts["lost"] or counts["wrong"] or counts["faults"] for counts in tally.values()))


if __name__ == "__main__":
    main()
