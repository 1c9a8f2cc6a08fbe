"""One arm of the speed benchmark, in a process of its own: ARM JOB_FILE FOLDER RESULT_FILE."""

import asyncio
import json
import os
import resource
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

os.environ |= {"ANONYMIZED_TELEMETRY": "False", "MEM0_TELEMETRY": "False"}

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOP_K = 3

History = list[dict[str, Any]]
Call = Callable[[History], Awaitable[Any]]


async def critic(_: object) -> tuple[bool, float, str]:
    return True, 1.0, "This follows the policy."


def observation(history: History) -> str:
    return next(message["content"] or "" for message in reversed(history) if message["role"] != "assistant")


def taskmem(folder: str, llm: dict[str, str]) -> tuple[Call, Call]:
    from taskmem import OpenAIChatClient, TaskMem

    memory = TaskMem(
        folder, chat_client=OpenAIChatClient(model="scripted", client_kwargs=llm), eval_func=critic
    )
    return memory.retrieval_update, memory.add_messages


def floor(folder: str, _: dict[str, str]) -> tuple[Call, Call]:
    """One embedding of the observation and one bare Chroma call."""
    import chromadb

    from taskmem import SentenceTransformerEmbed

    embedder = SentenceTransformerEmbed()
    collection = chromadb.PersistentClient(folder).create_collection("floor", embedding_function=None)

    async def recall(history: History) -> None:
        collection.query(await embedder.embed([observation(history)]), n_results=TOP_K)

    async def add(history: History) -> float:
        vectors = await embedder.embed([observation(history)])
        started = time.perf_counter()
        collection.add([str(started)], vectors, [{"action": json.dumps(history[-1])}])
        return time.perf_counter() - started

    return recall, add


def evofabric(folder: str, llm: dict[str, str]) -> tuple[Call, Call]:
    from evofabric.core import typing as types
    from evofabric.core.clients import OpenAIChatClient, SentenceTransformerEmbed
    from evofabric.core.mem import TASK_SUMMARY_PROMPT_EN, TaskMem
    from evofabric.core.vectorstore import ChromaDB

    embed = SentenceTransformerEmbed(device="cpu", model=MODEL)
    memory = TaskMem(
        zh_mode=False,
        vectorstore=ChromaDB(collection_name="speed", persist_directory=folder, embedding=embed, top_k=TOP_K),
        chat_client=OpenAIChatClient(model="scripted", stream=False, client_kwargs=llm),
        user_summary_prompt=TASK_SUMMARY_PROMPT_EN,
        eval_fuc=critic,
    )

    def convert(history: History) -> list[Any]:
        return [
            getattr(types, f"{m['role'].title()}Message")(**{**m, "content": m["content"] or ""})
            for m in history
        ]

    return lambda h: memory.retrieval_update(convert(h)), lambda h: memory.add_messages(convert(h))


def mem0(folder: str, llm: dict[str, str]) -> tuple[Call, Call]:
    """As its documentation has it: search on the latest message, and add only the latest exchange."""
    os.environ["MEM0_DIR"] = folder
    from mem0 import Memory

    store = {"path": f"{folder}/qdrant", "on_disk": True, "embedding_model_dims": 384}
    chat = {"model": "scripted", "api_key": llm["api_key"], "openai_base_url": llm["base_url"]}
    memory = Memory.from_config(
        {
            "vector_store": {"provider": "qdrant", "config": store},
            "embedder": {"provider": "huggingface", "config": {"model": MODEL}},
            "llm": {"provider": "openai", "config": chat},
            "history_db_path": f"{folder}/history.db",
        }
    )

    async def recall(history: History) -> None:
        memory.search(observation(history) or "nothing", top_k=TOP_K, filters={"user_id": "agent"})

    async def add(history: History) -> None:
        action = history[-1]["content"] or json.dumps(history[-1]["tool_calls"])
        exchange = [
            {"role": "user", "content": observation(history)},
            {"role": "assistant", "content": action},
        ]
        memory.add(exchange, user_id="agent")

    return recall, add


def steps_of(episode: History) -> list[History]:
    return [episode[: at + 1] for at, message in enumerate(episode) if message["role"] == "assistant"]


async def replay(job: dict[str, Any], recall: Call, add: Call) -> dict[str, Any]:
    """Recall, then add, at each step."""
    result: dict[str, Any] = {"recall": [], "add": [], "write": []}
    for history in [step for episode in job["episodes"] for step in steps_of(episode)][: job["steps"]]:
        started = time.perf_counter()
        await recall(history[:-1])
        recalled = time.perf_counter()
        result.setdefault("first_recall_at", time.time())
        answer = await add(history)
        result["add"].append(time.perf_counter() - recalled)
        result["recall"].append(recalled - started)
        result["write"] += [answer] if isinstance(answer, float) else []
    return result


async def crowd(job: dict[str, Any], add: Call) -> dict[str, Any]:
    """Several agents add their episodes a step at a time, while a timer measures the event loop's lag."""
    await add([{"role": "user", "content": "Warm up."}, {"role": "assistant", "content": "Ready."}])
    waiting, lags = iter(job["episodes"]), []

    async def agent() -> int:
        return len([await add(step) for episode in waiting for step in steps_of(episode)[: job["steps"]]])

    async def timer() -> None:
        while True:
            due = time.perf_counter() + 0.002
            await asyncio.sleep(0.002)
            lags.append(time.perf_counter() - due)

    ticking, started = asyncio.create_task(timer()), time.perf_counter()
    added = sum(await asyncio.gather(*(agent() for _ in range(job["agents"]))))
    ticking.cancel()
    return {"steps_a_second": added / (time.perf_counter() - started), "lags": lags}


async def main(arm: str, job_file: str, folder: str, result_file: str) -> None:
    job = json.loads(Path(job_file).read_bytes())
    arms = {"taskmem": taskmem, "floor": floor, "evofabric": evofabric, "mem0": mem0}
    recall, add = arms[arm](folder, job["llm"])
    result = await (crowd(job, add) if "agents" in job else replay(job, recall, add))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    Path(result_file).write_text(json.dumps({**result, "peak_bytes": peak}), encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
