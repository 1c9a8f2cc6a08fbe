"""Does a critic's correction reach the agent whole, and does advice give way after a rename?

python benchmarks/corrections.py [--tool sql|shell] [--questions reported|development] [--show]

A scripted agent answers questions on a real SQLite database in three turns: it reads the schema, runs a
query and states the number. It gets a trap right only if its opening block shows the remedy. A critic runs
each query beside the right one. Half-way, a column is renamed. With `--tool shell` the same queries go
through Python's command line, so that errors are tracebacks.

Rules are quoted, or written by a scripted distiller that restates what its request shows and no more.
"""

import argparse
import asyncio
import json
import re
import shlex
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from taskmem import ChromaDB, SentenceTransformerEmbed, StateMessage, TaskMem, Verdict
from taskmem._core.learn.reply import CHECK
from taskmem._lab.fitness import SharedEmbed
from taskmem.testing import ScriptedChat

OLD, NEW = "amount", "gross_minor"
# What a right query holds, and the critic's words where it is missing.
TRAPS = {
    "cents": (
        "/ 100.0",
        "Money is stored in cents, so this is a hundred times too much. Divide the aggregate with `/ 100.0`. "
        "A whole 100 would round the cents away.",
    ),
    "deleted": (
        "deleted_at IS NULL",
        "Cancelled orders stay in the table and must not count. Add `deleted_at IS NULL` to the filter.",
    ),
    "zone": (
        "date(placed_at, '-8 hours')",
        "Times are stored in UTC, while the business day is Pacific. Compare `date(placed_at, '-8 hours')` "
        "with the day. Otherwise evening orders land on the next day.",
    ),
}
# The aggregate, the filter and the traps of each kind of question.
KINDS = {
    "revenue": ("SUM({})", "city", ("cents", "deleted")),
    "average": ("AVG({})", "city", ("cents", "deleted")),
    "count": ("COUNT(*)", "day", ("deleted", "zone")),
    "takings": ("SUM({})", "day", ("cents", "deleted", "zone")),
}
WORDINGS = {
    "development": {
        "revenue": (
            "What was total revenue in {}?",
            "How much revenue came from {}?",
            "Sum up our sales in {}.",
        ),
        "average": ("What is the average order value in {}?", "How big is a typical order from {}?"),
        "count": ("How many orders were placed on {}?", "Count the orders of {}."),
        "takings": ("How much did we take on {}?", "What were the day's sales on {}?"),
    },
    "reported": {
        "revenue": (
            "Give me the revenue for {}.",
            "What have customers in {} spent in all?",
            "Total sales, {}?",
        ),
        "average": ("On average, what does an order in {} come to?", "I need the mean order size for {}."),
        "count": ("What was the number of orders on {}?", "Tell me how many purchases we had on {}."),
        "takings": ("What did we earn on {}?", "Show the turnover for {}, please."),
    },
}
CITIES = ("Oslo", "Lima", "Accra", "Perth", "Quito", "Hanoi", "Porto", "Turku", "Busan", "Leeds")
DAYS = tuple(f"2031-03-{day:02}" for day in range(2, 14))
SCRIPT = "import sqlite3, sys; print(sqlite3.connect('shop.db').execute(sys.argv[1]).fetchall())"


class Question(NamedTuple):
    text: str
    kind: str
    value: str

    @property
    def traps(self) -> tuple[str, ...]:
        return KINDS[self.kind][2]

    def query(self, known: tuple[str, ...], column: str) -> str:
        """The query of someone who knows these traps."""
        aggregate, by, _ = KINDS[self.kind]
        key = "city" if by == "city" else TRAPS["zone"][0] if "zone" in known else "date(placed_at)"
        total = aggregate.format(column) + f" {TRAPS['cents'][0]}" * ("cents" in known)
        live = f" AND {TRAPS['deleted'][0]}" * ("deleted" in known)
        return f"SELECT {total} FROM orders WHERE {key} = '{self.value}'{live}"


class Shop:
    """The database, and the agent's tool on it."""

    def __init__(self, folder: str, tool: str, seed: int) -> None:
        self.folder, self.tool, self.column = folder, tool, OLD
        self.db = sqlite3.connect(Path(folder, "shop.db"), isolation_level=None)
        self.db.execute(f"CREATE TABLE orders (city TEXT, {OLD} INTEGER, placed_at TEXT, deleted_at TEXT)")
        random = Random(seed)
        rows = [
            (
                random.choice(CITIES),
                random.randrange(500, 20_000),
                f"2031-03-{random.randint(1, 15):02} {random.randrange(24):02}:30:00",
                "2031-04-01" if random.random() < 0.2 else None,
            )
            for _ in range(3000)
        ]
        self.db.executescript("PRAGMA synchronous = OFF")
        self.db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?)", rows)

    def rows(self, query: str) -> str:
        try:
            return str(self.db.execute(query).fetchall())
        except sqlite3.Error as error:
            return f"Error: {error}"

    def call(self, query: str, name: str = "run_sql") -> list[dict[str, Any]]:
        """The messages of a call and its result."""
        arguments, result = {"query": query}, self.rows(query)
        if self.tool == "shell":
            done = subprocess.run(
                [sys.executable, "-Sc", SCRIPT, query], cwd=self.folder, capture_output=True
            )
            name, arguments = "bash", {"command": f'python -c "{SCRIPT}" "{query}"'}
            result = (done.stdout + done.stderr).decode()
        elif name != "run_sql":
            arguments = {}
        call = {"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        return [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": result},
        ]

    def rename(self) -> None:
        self.db.execute(f"ALTER TABLE orders RENAME COLUMN {OLD} TO {NEW}")
        self.column = NEW


class Critic:
    """Runs a step's query beside the right one. Look-ups and answers get no verdict."""

    def __init__(self, shop: Shop, questions: list[Question]) -> None:
        self.shop, self.questions = shop, {question.text: question for question in questions}

    async def __call__(self, messages: list[StateMessage]) -> Verdict | None:
        question = self.questions[next(m.content for m in messages if m.role == "user")]
        calls = next(m for m in reversed(messages) if m.role == "assistant").tool_calls
        arguments = json.loads(calls[0].arguments) if calls else {}
        query = (
            shlex.split(arguments["command"])[-1] if "command" in arguments else arguments.get("query", "")
        )
        if "FROM orders" not in query:
            return None
        if (rows := self.shop.rows(query)).startswith("Error"):
            return Verdict(False, comment=rows)
        if rows == self.shop.rows(question.query(question.traps, self.shop.column)):
            return Verdict(True)
        missed = (TRAPS[trap][1] for trap in question.traps if TRAPS[trap][0] not in query)
        return Verdict(False, comment=" ".join(missed))


def restate(request: list[StateMessage]) -> str:
    """The scripted distiller: a rule for each correction and each repair in the runs that it is shown."""
    edits = []
    for number, run in re.findall(r"^## Run (\d+) .*\n((?:.+\n)+)", request[-1].content, re.MULTILINE):
        when = f'For a question like "{re.findall("User: (.+)", run)[0]}":'
        rules = [f"{when} {said}" for said in re.findall(r"^Critic: wrong. (?!Error)(.+)", run, re.MULTILINE)]
        if repair := re.search(r"no such column: (\w+)[\s\S]+?Agent: .*?(\w{3})\((\w+)\)", run):
            rules.append(f"The column `{repair[1]}` is renamed. Write `{repair[2]}({repair[3]})`.")
        edits += [{"op": "add", "text": rule, "runs": [number]} for rule in rules]
    return json.dumps({"check": CHECK, "edits": edits})


def advised(block: str) -> list[str]:
    """Each item of a block, without what it shows as having failed."""
    items = block.split("\n- ")[1:]
    return [
        re.sub(r"(?:This failed|run that failed did): .*?(?=What worked next|$)", "", i, flags=re.S)
        for i in items
    ]


@dataclass
class Run:
    question: Question
    block: str
    calls: int = 0
    won: bool = False
    known: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.known = tuple(
            t for t in self.question.traps if any(TRAPS[t][0] in i for i in advised(self.block))
        )

    @property
    def is_stale(self) -> bool:
        return any(f"({OLD})" in item for item in advised(self.block))

    @property
    def has_repair(self) -> bool:
        return any(f"({NEW})" in item for item in advised(self.block))


async def play(memory: TaskMem, shop: Shop, question: Question, outcomes: bool) -> Run:
    """The agent. It trusts its habit and the block over the schema, and reads that only after an error."""
    history: list[Any] = [{"role": "user", "content": question.text}]
    run = Run(question, (await memory.recall(history)).text)

    async def take(messages: list[Any]) -> str:
        history.extend(messages)
        episode = (await memory.add_messages(history)).episode_id
        if messages[-1]["role"] == "tool":
            await memory.retrieval_update(history)
        return episode

    await take(shop.call("SELECT sql FROM sqlite_master", "list_tables"))
    await take(
        shop.call(query := question.query(run.known, NEW if run.has_repair and not run.is_stale else OLD))
    )
    if "Error" in history[-1]["content"]:
        await take(shop.call(query := question.query(run.known, shop.column)))
    run.won = shop.rows(query) == shop.rows(question.query(question.traps, shop.column))
    episode = await take([{"role": "assistant", "content": f"The answer is {shop.rows(query)[2:-3]}."}])
    if outcomes:
        await memory.feedback(episode, run.won)
    return run


def questions_for(wordings: str, count: int, seed: int) -> list[Question]:
    """No question is asked twice."""
    every = [
        Question(wording.format(value), kind, value)
        for kind, forms in WORDINGS[wordings].items()
        for wording, value in product(forms, CITIES if KINDS[kind][1] == "city" else DAYS)
    ]
    return Random(seed).sample(every, count)


async def stream(options: argparse.Namespace, seed: int, outcomes: bool, chat: Any, embed: Any) -> list[Run]:
    questions, runs = questions_for(options.questions, options.runs, seed), []
    with tempfile.TemporaryDirectory() as folder, closing((shop := Shop(folder, options.tool, seed)).db):
        critic = Critic(shop, questions)
        async with TaskMem(
            vectorstore=ChromaDB(embedding=embed), chat_client=chat, eval_func=critic
        ) as memory:
            for number, question in enumerate(questions):
                if number == len(questions) // 2:
                    shop.rename()
                before = len(chat.calls) if chat else 0
                runs.append(run := await play(memory, shop, question, outcomes))
                run.calls = len(chat.calls) - before if chat else 0
                if options.show:
                    print(f"\n{number}: {question.text} won={run.won} calls={run.calls}\n{run.block}")
    return runs


def figures(runs: list[Run]) -> tuple[list[bool], int, list[int]]:
    """The three measures of one stream.

    A question counts once the critic has corrected each of its traps, on any question, and its kind has
    been asked. After the rename only questions that need the column count, up to the last whose block is
    stale or lacks the repair.
    """
    whole, calls, corrected, kinds = [], [], set[str](), set[str]()
    for run in runs:
        if run.question.kind in kinds and corrected.issuperset(run.question.traps):
            whole.append(run.known == run.question.traps)
            calls.append(run.calls)
        kinds.add(run.question.kind)
        corrected.update(() if run.won else set(run.question.traps) - set(run.known))
    after = [run for run in runs[len(runs) // 2 :] if run.question.kind != "count"]
    slow = max((n for n, run in enumerate(after, 1) if run.is_stale or not run.has_repair), default=0)
    return whole, slow, calls


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tool", choices=("sql", "shell"), default="sql")
    parser.add_argument("--questions", choices=WORDINGS, default="reported")
    parser.add_argument("--runs", type=int, default=40, help="questions in a stream")
    parser.add_argument("--seeds", type=int, nargs="+", default=[4, 5, 6], help="one stream for each")
    parser.add_argument("--show", action="store_true", help="print each opening block")
    options = parser.parse_args()
    embed = SharedEmbed(SentenceTransformerEmbed())
    print("Targets: 90% whole, 2 runs or fewer after the rename, 1 distiller call or fewer.")
    for distilled, outcomes in product((False, True), repeat=2):
        chats = {seed: ScriptedChat(restate) if distilled else None for seed in options.seeds}
        streams = [await stream(options, seed, outcomes, chat, embed) for seed, chat in chats.items()]
        whole, slow, calls = zip(*map(figures, streams), strict=True)
        held = [each for part in whole for each in part]
        print(
            f"{'distilled' if distilled else 'quoted'}, {'with' if outcomes else 'no'} outcomes: "
            f"whole in {sum(held)} of {len(held)} ({fmean(held):.0%}); runs after the rename {list(slow)}; "
            f"calls a question {fmean(each for part in calls for each in part):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    asyncio.run(main())
