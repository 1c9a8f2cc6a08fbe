"""The commands that look into a store."""

import json
import os
import subprocess
import sys

import anyio
import pytest
from click.testing import CliRunner
from commands import app
from fixtures import exchange

from taskmem import ChromaDB, Policy, TaskMem
from taskmem.testing import InstantEmbed

TASK = "The printer jams \x1b]0;owned\x07 \x9b2J on every page"


@pytest.fixture
def run(tmp_path):
    async def fill():
        async with TaskMem(
            vectorstore=ChromaDB(persist_directory=tmp_path, embedding=InstantEmbed())
        ) as memory:
            verdict = (False, 0, "Clear the rollers. The printer \x1b]0;owned\x07 \x9b2J has two.")
            await memory.add_messages(exchange(TASK, "Buy another."), verdict=verdict, episode_id="jam")

    anyio.run(fill)
    return lambda *words, **env: CliRunner().invoke(app, words, env={"TASKMEM_STORE": str(tmp_path), **env})


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_a_pipe_gets_utf8_whatever_the_systems_encoding(run, tmp_path, encoding):
    text = "Invoices go draft → 已发送 😀"
    run("remember", text)

    def piped(*words):
        command = [sys.executable, "-m", "taskmem", *words, "--store", tmp_path]
        return subprocess.run(command, env={**os.environ, "PYTHONIOENCODING": encoding}, capture_output=True)

    assert text in str(json.loads(piped("list", "--json").stdout))
    assert "已发送" in piped("show", "已发送").stderr.decode()


def test_list_show_and_forget(run):
    (step,) = json.loads(run("list", "--json").stdout)
    assert step["task"].startswith("The printer jams") and step["verdict"]["correctness"] is False
    assert "Clear the rollers." in run("show", step["id"]).stdout
    assert step["id"] in run("show", "jam").stdout
    assert json.loads(run("stats", "--json").stdout).items() >= {"steps": 1, "failed": 1}.items()
    assert run("forget", "jam").exit_code == 0
    assert json.loads(run("list", "--json").stdout) == []


def test_recall_uses_an_llm_only_when_one_is_named(run, llm):
    llm.default = "- When the printer jams, clear the rollers."
    assert json.loads(run("recall", TASK, "--json", **llm.env).stdout)["source"] == "quoted"
    assert llm.requests == []
    assert llm.default in run("recall", TASK, TASKMEM_MODEL="small", **llm.env).stdout
    assert [request["model"] for request in llm.requests] == ["small"]


def test_a_note_is_remembered_for_its_user_alone(run):
    note_id = run("remember", "Answer in French.", "--pinned", "--user", "a").stdout.strip()
    assert note_id in run("recall", "anything", "--user", "a").stdout
    assert "Nothing relevant" in run("recall", "anything", "--user", "b").stderr
    assert "only with --user" in run("recall", "anything").stderr


def test_stored_text_cannot_steer_the_terminal(run):
    step = run("list").stdout.split()[0]
    for words in (["list"], ["list", "--json"], ["show", step], ["show", "jam"], ["recall", TASK]):
        output = run(*words).output
        assert "printer" in output and not set("\x1b\x07\x9b") & set(output)


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        (["show", "nope"], "taskmem list"),
        (["forget", "nope"], "taskmem list"),
        (["stats", "--store", "no/such/folder"], "taskmem import"),
        (["recall", "x", "--policy", "missing.json"], "missing.json"),
    ],
)
def test_a_users_error_is_one_line(run, words, cure):
    done = run(*words)
    assert (done.exit_code, type(done.exception)) == (1, SystemExit)
    assert cure in done.stderr


@pytest.mark.parametrize("spelling", ["open thread", "open-thread", "open_thread"])
def test_a_kind_may_be_spelt_as_in_the_library(run, spelling):
    note_id = run("remember", "The migration is half done.", "--kind", spelling).stdout.strip()
    assert json.loads(run("show", note_id, "--json").stdout)["kind"] == "open_thread"


@pytest.mark.parametrize("command", ["list", "stats", "export", "check", "maintain"])
def test_looking_into_some_other_folder_does_not_make_it_a_store(tmp_path, command):
    done = CliRunner().invoke(app, [command, "--store", str(tmp_path)])
    assert done.exit_code == 1 and "There is no store" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_recall_is_never_held_out(run, tmp_path):
    Policy(retrieve={"holdout": 1.0}).save(tmp_path / "policy.json")
    assert "1 quote, about" in run("recall", TASK).stderr
    assert "budget" in run("recall", TASK, "--budget", "0").stderr
