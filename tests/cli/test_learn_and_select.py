"""Learning ahead of time, and selecting records by their text."""

import json
import os
import subprocess
import sys
import threading

import anyio
import pytest
from click.testing import CliRunner
from commands import app
from fixtures import assistant, call, exchange, result, user
from loopback import HANG

from taskmem import ChromaDB, TaskMem, Verdict
from taskmem.testing import InstantEmbed

SCHEMA = "CREATE TABLE orders(amount integer, city text)"
LESSON = "When asked for the total of orders, divide amount by 100."


@pytest.fixture
def run(tmp_path):
    async def fill():
        store = ChromaDB(persist_directory=tmp_path, embedding=InstantEmbed())
        async with TaskMem(vectorstore=store) as memory:
            for city, column in (("Oslo", "SUM(amount)"), ("Lima", "SUM(amount)"), ("Rome", 'COUNT("city")')):
                won = city == "Rome"
                history = [user(f"What is the total of orders in {city}?"), call("tables"), result(SCHEMA)]
                history += [call("query", sql=f"SELECT {column}\nFROM orders"), result("12")]
                await memory.add_messages(history, verdict=won or Verdict(False, comment="It is in cents."))
                await memory.add_messages([*history, assistant("12.")], outcome=won)
            await memory.scoped(user="ana").remember("Show cents too.")

    anyio.run(fill)
    return lambda *words, **env: CliRunner().invoke(app, words, env={"TASKMEM_STORE": str(tmp_path), **env})


def test_runs_are_read_once_and_their_rules_are_recalled_with_no_model(run, llm):
    llm.default = f"- {LESSON} [1]"

    def learn(*words):
        return run("learn", "--model", "m", "--guidance", "Mind the units.", *words, **llm.env).stdout

    assert "--model" in run("learn").stderr
    learned = json.loads(learn("--limit", "1", "--json"))
    assert [(each["change"], each["text"]) for each in learned.pop("changes")] == [("added", LESSON)]
    assert learned == {"runs": 1, "lessons": 1, "failed": 0}
    assert "from 2 runs" in learn() and "Nothing to learn" in learn()
    shown = run("recall", "What is the total of orders in Bern?")
    assert LESSON in shown.stdout and "distilled" in shown.stderr
    rebuilt = learn("--rebuild")
    assert "Dropped" in rebuilt and "1 rule from 3 runs" in rebuilt
    assert ["Mind the units." in request["messages"][0]["content"] for request in llm.requests] == [True] * 3


def test_learning_resumes_after_a_kill_and_a_failure(run, llm, tmp_path):
    async def add_scopes():  # Each scope takes a call of its own.
        async with TaskMem(tmp_path) as memory:
            for project in "ab":
                await memory.scoped(project=project).add_messages(exchange("Total?", "12."), outcome=False)

    anyio.run(add_scopes)
    hanging = threading.Event()
    llm.script(f"- {LESSON}", lambda _: hanging.set() or HANG, "No lessons.", 400)
    command = ["learn", "--model", "m", "--concurrency", "1", "--json", "--store", str(tmp_path)]
    with subprocess.Popen([sys.executable, "-m", "taskmem", *command], env=os.environ | llm.env) as killed:
        hanging.wait(120)
        killed.kill()
    partly = run(*command, **llm.env)
    assert (partly.exit_code, json.loads(partly.stdout)["failed"]) == (1, 1)
    assert json.loads(run(*command, **llm.env).stdout)["runs"] == 1
    assert len(llm.requests) == 5 and LESSON in run("list", "--kind", "rule").stdout


def test_a_step_is_listed_by_its_request_and_comment(run):
    lines = run("list", "--text", "sum(AMOUNT) from").stdout.splitlines()
    assert ["Lima" in lines[0], "Oslo" in lines[1], len(lines)] == [True, True, 2]
    assert "(It is in cents.)" in lines[0] and "CREATE" not in run("list").stdout
    assert "Rome" in run("list", "--text", 'count("city")').stdout
    assert "Oslo" in run("list", "--text", "sum(", "--offset", "1").stdout
    assert all("tables(" in line for line in run("list", "--text", "create table").stdout.splitlines())


def test_forgetting_by_text_has_a_dry_run_and_keeps_to_its_view(run):
    def left():
        return len(json.loads(run("list", "--text", "cents", "--json").stdout))

    assert "Would forget 3 records" in run("forget", "--text", "cents", "--dry-run").stdout and left() == 3
    step = run("list", "--kind", "step").stdout.split()[0]
    assert step in run("forget", step, "--dry-run").stdout and step in run("list").stdout
    assert "2 records of a wider scope" in run("forget", "--text", "cents", "--user", "ana", "--yes").stderr
    assert "--yes" in run("forget", "--text", "cents").stderr and left() == 2
    assert "Forgot 1 record." in run("forget", "--text", "oslo", "--kind", "episode", "--yes").stdout
    assert left() == 1
    assert "Forgot 1 record." in run("forget", "--text", "cents", "--yes").stdout and left() == 0
    for words in ([], ["--text", " "], [step, "--text", "a"]):
        assert run("forget", *words).exit_code == 2
