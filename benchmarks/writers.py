"""Do many writers on one server store as much as one does, and as much as bare Chroma clients?

    python benchmarks/writers.py [--adds 640] [--writers 8 32] [--json FILE]

Each add is a new run of one step with an outcome, which credits a step that the whole scope shares. A bare
client upserts the same rows in one request, and the step's vector into an index in a second. Every writer is
a process. The exit status is 1 if an add failed or a trial is missing.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
import uuid
from pathlib import Path

import chromadb
from servers import ChromaServer

from taskmem import ChromaDB, TaskMem
from taskmem.testing import InstantEmbed


def memory_at(url, name):
    return TaskMem(vectorstore=ChromaDB(name, url=url, embedding=InstantEmbed()))


def run_of(name):
    chance = random.Random(name)
    words = " ".join("".join(chance.choices("bcdfghklmnprstvz", k=7)) for _ in range(30))
    return [{"role": "user", "content": words}, {"role": "assistant", "content": f"Done: {name}"}]


async def add_runs(url, name, user, advice, labels, start):
    async with memory_at(url, name).scoped(user) as memory:
        await memory.recall("warm up")
        start()
        for label in labels:
            await memory.add_messages(run_of(label), served=[advice], outcome=True, episode_id=label)


def our_writer(*arguments):
    asyncio.run(add_runs(*arguments))


def bare_writer(url, name, rows, start):
    client = bare_client(url)
    collections = [client.get_collection(f"{name}.{table}", embedding_function=None) for table in rows]
    start()
    for add in zip(*rows.values(), strict=True):
        for collection, records in zip(collections, add, strict=True):
            collection.upsert(*map(list, zip(*records, strict=True)))


def bare_client(url):
    settings = chromadb.Settings(anonymized_telemetry=False)
    return chromadb.HttpClient("127.0.0.1", int(url.rpartition(":")[2]), settings=settings)


def server_cpu(server):
    """Seconds, where the system tells."""
    stat = Path(f"/proc/{server.process.pid}/stat")
    ticks = stat.read_text().rpartition(")")[2].split()[11:13] if stat.exists() else []
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def race(server, writer, jobs, adds):
    """Adds a second, CPU milliseconds an add, and how many writers failed."""
    context = multiprocessing.get_context("fork")
    ready, warming = context.Barrier(len(jobs) + 1), context.Value("d")

    def start():
        with warming.get_lock():
            warming.value += time.process_time()
        ready.wait(600)

    writers, cpu = [context.Process(target=writer, args=(*job, start)) for job in jobs], sum(os.times()[:4])
    for process in writers:
        process.start()
    ready.wait(600)
    began, cpu = time.perf_counter(), cpu + warming.value + server_cpu(server)
    for process in writers:
        process.join()
    return {
        "rate": adds / (time.perf_counter() - began),
        "cpu": 1000 * (sum(os.times()[:4]) + server_cpu(server) - cpu) / adds,
        "failed": sum(process.exitcode != 0 for process in writers),
    }


def ours(server, writers, adds, shared):
    name, users = uuid.uuid4().hex, [f"user {0 if shared else n}" for n in range(writers)]

    async def each_user(work):
        async with memory_at(server.url, name) as memory:
            return {user: await work(memory.scoped(user), user) for user in dict.fromkeys(users)}

    async def advise(memory, _):
        return (await memory.add_messages(run_of("advice"), verdict=True)).step_ids[0]

    async def trials(memory, user):
        return (await memory.get(advice[user])).trials

    advice = asyncio.run(each_user(advise))
    jobs = [
        (server.url, name, user, advice[user], [f"run {k}" for k in range(n, adds, writers)])
        for n, user in enumerate(users)
    ]
    figures = race(server, our_writer, jobs, adds)
    return name, {**figures, "trials": sum(asyncio.run(each_user(trials)).values())}


def bare(server, writers, adds, source):
    """Writes the rows of the store `source` again, into collections that are set up alike."""
    client, name, rows = bare_client(server.url), uuid.uuid4().hex, {}
    (index,) = (each.name for each in client.list_collections() if each.name.startswith(f"{source}.index."))
    for table, theirs, size in ("rows", source, 2), ("index", index, 1):
        collection = client.get_collection(theirs, embedding_function=None)
        settings = {"hnsw": collection.configuration["hnsw"]}
        client.create_collection(f"{name}.{table}", configuration=settings, embedding_function=None)
        found = collection.get(limit=size * adds, include=["embeddings", "metadatas"])
        # The last few vectors may still wait to be indexed, so some are taken twice.
        copies = itertools.cycle(zip(found["embeddings"], found["metadatas"], strict=True))
        rows[table] = [[(f"{n}-{k}", *next(copies)) for k in range(size)] for n in range(adds)]
    chromadb.api.client.SharedSystemClient.clear_system_cache()  # The writers must not share its sockets.
    jobs = [(server.url, name, {t: each[n::writers] for t, each in rows.items()}) for n in range(writers)]
    return race(server, bare_writer, jobs, adds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--adds", type=int, default=640, help="in each cell, shared among its writers")
    parser.add_argument("--writers", type=int, nargs="*", default=[8, 32])
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options, cells = parser.parse_args(), []
    print("| Writers | Scopes | Adds a second | Of one writer | Of bare | CPU ms, ours and bare | Trials |")
    print("| ---: | --- |" + " ---: |" * 5)
    with tempfile.TemporaryDirectory() as folder, ChromaServer(folder) as server:
        for writers in (1, *options.writers):
            floor = None
            for shared in (True, False)[:writers]:
                name, cell = ours(server, writers, options.adds, shared)
                floor = floor or bare(server, writers, options.adds, name)
                cells.append({"writers": writers, "shared": shared, **cell, "bare": floor})
                ratios = " | ".join(f"{cell['rate'] / other['rate']:.2f}×" for other in (cells[0], floor))
                print(
                    f"| {writers} | {'One' if shared else 'One each'} | {cell['rate']:.1f} | {ratios} "
                    f"| {cell['cpu']:.0f}, {floor['cpu']:.0f} | {cell['trials']} of {options.adds} |",
                    flush=True,
                )
    if options.json:
        options.json.write_text(json.dumps(cells, indent=2))
    sys.exit(any(cell["failed"] or cell["trials"] != options.adds for cell in cells))


if __name__ == "__main__":
    main()
