"""Does a real agent get better? A small model routes banking77 messages, with and without memory.

python benchmarks/learning.py DATA --peer-python PEERS/bin/python

DATA holds banking77_train.jsonl.gz and banking77_test.jsonl.gz, directly or under intents/. Replies are
kept, so a second run resumes. Only the distilling arm asks again, as its requests hold new dates and ids.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import openai
from _replies import Messages, Replies
from _routing import Agent, Attempt, Case, draw, judge
from tqdm import tqdm

import taskmem
from taskmem._lab.statistics import paired_interval

MAX_TOKENS = 2048
"""The cap on a distiller's reply, the same for both libraries."""
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
ARMS = ("none", "evofabric", "quoting", "distilling")
PLACEMENTS = ("system", "end")

_In = TypeVar("_In")
_Out = TypeVar("_Out")


@dataclass(frozen=True)
class Advised:
    """An arm's prompts for each placement, and what it took to make them."""

    prompts: dict[str, list[Messages]]
    endings: Sequence[str] = ()
    """The finish reason of each LLM call that the memory made."""
    sources: Sequence[str] = ()


class Distiller:
    """The endpoint as a taskmem chat client."""

    def __init__(self, replies: Replies) -> None:
        self.model = replies.model
        self.endings: list[str] = []
        self._replies = replies

    async def create(self, messages: Sequence[taskmem.StateMessage]) -> taskmem.LLMChatResponse:
        plain = [{"role": each.role, "content": each.content} for each in messages]
        reply = await self._replies.ask(plain, max_tokens=MAX_TOKENS)
        self.endings.append(reply["finish_reason"])
        return taskmem.LLMChatResponse(reply["content"], reply["finish_reason"])


async def each(name: str, work: Callable[[_In], Awaitable[_Out]], items: Sequence[_In]) -> list[_Out]:
    """The results in order, with a progress bar. `Replies` limits how many requests run at once."""

    async def one(item: _In) -> _Out:
        result = await work(item)
        bar.update()
        return result

    with tqdm(total=len(items), desc=name, mininterval=1) as bar:
        return await asyncio.gather(*map(one, items))


async def with_taskmem(
    agent: Agent, attempts: list[Attempt], tests: list[Case], replies: Replies | None
) -> Advised:
    """Distilling if there are `replies` to distil with, else quoting."""
    verdicts = {attempt.text: attempt.verdict for attempt in attempts}
    plain = [agent.prompt(case.text) for case in tests]

    distiller = Distiller(replies) if replies else None
    patient = taskmem.Policy(encode={"distill_timeout": 86_400})  # A slow endpoint must change no figure.
    async with taskmem.TaskMem(
        chat_client=distiller, eval_func=lambda m: verdicts[m[1].content], policy=patient
    ) as memory:
        for attempt in attempts:
            answer = {"role": "assistant", "content": attempt.answer}
            await memory.add_messages([*agent.prompt(attempt.text), answer])
        sources = [(await memory.recall(prompt)).source for prompt in plain]
        # An agent pays for one recall a message; trying both placements is our own doing.
        endings = list(distiller.endings) if distiller else []
        prompts = {at: [await memory.retrieval_update(p, placement=at) for p in plain] for at in PLACEMENTS}
    return Advised(prompts, endings, sources)


async def with_evofabric(
    agent: Agent, attempts: list[Attempt], tests: list[Case], python: str, endpoint: dict[str, Any]
) -> Advised:
    """It puts its text in a user message before the query. We also try it after, as taskmem may."""
    job = {
        "endpoint": endpoint,
        "embedder": EMBEDDER,
        "top_k": taskmem.Policy().retrieve.top_k,
        "max_tokens": MAX_TOKENS,
        "attempts": [asdict(attempt) for attempt in attempts],
        "tests": [case.text for case in tests],
    }
    with tempfile.TemporaryDirectory() as folder:
        job_file, result_file = Path(folder, "job.json"), Path(folder, "result.json")
        job_file.write_text(json.dumps(job), encoding="utf-8")
        script = Path(__file__).with_name("_learning_peer.py")
        peer = await asyncio.create_subprocess_exec(python, script, job_file, result_file, stdout=sys.stderr)
        if await peer.wait():
            sys.exit(f"The evofabric arm failed. Does {python} have evofabric==0.1.4?")
        result = json.loads(result_file.read_bytes())
    prompts: dict[str, list[Messages]] = {"own": [], "end": []}
    for case, advice in zip(tests, result["advice"], strict=True):
        system, user = agent.prompt(case.text)
        prompts["own"].append([system, {"role": "user", "content": advice}, user])
        prompts["end"].append([system, {**user, "content": f"{user['content']}\n\n{advice}"}])
    return Advised(prompts, result["endings"])


async def run(options: argparse.Namespace, replies: Replies, endpoint: dict[str, Any]) -> dict[str, Any]:
    queues, training, tests = draw(options)
    agent = Agent(replies, queues)
    answers = await each("attempts", agent.answer, [agent.prompt(case.text) for case in training])
    attempts = [judge(case, answer) for case, (answer, _) in zip(training, answers, strict=True)]
    rows: list[dict[str, Any]] = []
    for arm in (arm for arm in ARMS if arm == "none" or arm in options.arms):
        if arm == "none":
            advised = Advised({"-": [agent.prompt(case.text) for case in tests]})
        elif arm == "evofabric":
            advised = await with_evofabric(agent, attempts, tests, options.peer_python, endpoint)
        else:
            advised = await with_taskmem(agent, attempts, tests, replies if arm == "distilling" else None)
        for placement, prompts in advised.prompts.items():
            answers = await each(f"{arm} {placement}", agent.answer, prompts)
            rows.append(
                {
                    "arm": arm,
                    "placement": placement,
                    "right": [int(a == case.label) for case, (a, _) in zip(tests, answers, strict=True)],
                    "prompt_tokens": fmean(size or 0 for _, size in answers),
                    "llm_calls": len(advised.endings),
                    "endings": Counter(advised.endings),
                    "sources": Counter(advised.sources),
                }
            )
    settings = {name: getattr(options, name) for name in ("model", "seed", "draw")}
    counts = {"attempts": len(attempts), "attempts_right": sum(a.verdict[0] for a in attempts)}
    return {**settings, **counts, "queues": queues, "tests": len(tests), **compare(rows)}


def compare(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Each row against no memory; then distilling against each other arm, all at their best placement."""
    best: dict[str, dict[str, Any]] = {}
    for row in rows:
        row["accuracy"] = fmean(row["right"])
        row["injected_tokens"] = row["prompt_tokens"] - rows[0]["prompt_tokens"]
        row["gain"] = None if row is rows[0] else paired_interval(row["right"], rows[0]["right"])._asdict()
        best[row["arm"]] = max(best.get(row["arm"], row), row, key=lambda row: row["accuracy"])
    ours = best.pop("distilling", None)
    against = {
        arm: paired_interval(ours["right"], row["right"])._asdict() for arm, row in best.items() if ours
    }
    return {"rows": rows, "distilling_against": against}


def report(result: dict[str, Any]) -> None:
    def points(gain: dict[str, float] | None) -> str:
        return (
            "{:+.0f} ({:+.0f} to {:+.0f})".format(*(100 * value for value in gain.values())) if gain else ""
        )

    print("| Arm | Placement | Right | Points over no memory (95%) | Injected tokens | Memory's LLM calls |")
    print("| --- " * 6 + "|")
    for row in result["rows"]:
        print(
            f"| {row['arm']} | {row['placement']} | {sum(row['right'])} of {result['tests']} "
            f"({row['accuracy']:.0%}) | {points(row['gain'])} | {row['injected_tokens']:.0f} "
            f"| {row['llm_calls']} |"
        )
    print()
    for row in {row["arm"]: row for row in result["rows"][1:]}.values():
        print(f"{row['arm']}: recalls {dict(row['sources'])}, replies ended {dict(row['endings'])}")
    for arm, gain in result["distilling_against"].items():
        print(f"distilling against {arm}, each at its best placement: {points(gain)} points")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--base-url", default="http://127.0.0.1:8089/v1", help="the key is OPENAI_API_KEY")
    parser.add_argument("--model", default="smollm2-1.7B")
    parser.add_argument(
        "--peer-python", help="an interpreter with evofabric; without it that arm is left out"
    )
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--draw", type=int, choices=range(6), default=0, help="0 is reported; develop on others"
    )
    parser.add_argument("--attempts", type=int, default=5, help="for each queue")
    parser.add_argument("--tests", type=int, default=4, help="for each queue")
    parser.add_argument("--jobs", type=int, default=4, help="requests at once")
    parser.add_argument("--cache", default="~/.cache/taskmem/learning", help="the folder of kept replies")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    if min(options.attempts, options.tests, options.jobs) < 1:
        parser.error("--attempts, --tests and --jobs must be at least 1")
    if "evofabric" in options.arms and not options.peer_python:
        print("No --peer-python: leaving out the evofabric arm.", file=sys.stderr)
        options.arms = [arm for arm in options.arms if arm != "evofabric"]
    endpoint = {name: getattr(options, name) for name in ("base_url", "model", "cache", "jobs")}
    replies = Replies(**endpoint)
    try:
        result = await run(options, replies, endpoint)
    except openai.OpenAIError as error:
        sys.exit(f"{options.base_url}: {error} Replies so far are kept; run again to resume.")
    finally:
        await replies.aclose()
    report(result)
    if options.json:
        options.json.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main())
