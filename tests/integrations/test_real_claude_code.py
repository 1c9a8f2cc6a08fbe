"""The hooks and the proxy under the real Claude Code. Only the model's replies are scripted."""

import os
import re

import pytest
from click.testing import CliRunner
from commands import app
from filelock import FileLock
from flushing import flush
from proxies import serve  # noqa: F401
from real_claude import PROGRAM, ClaudeCode, bash

pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs `claude` on PATH, or its path in CLAUDE_CODE_PATH")
needs_terminal = pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")

ORDER = "From now on, never add moment.js to this project."
SESSION = "11111111-2222-4333-8444-555555555555"
UP, TAB = "\x1b[A", "\t"


@pytest.fixture
def claude(tmp_path, llm):
    return ClaudeCode(tmp_path, llm)


@pytest.fixture
def store(tmp_path, claude):
    """Installs the hooks, on a store whose path a shell would misread."""
    store = tmp_path / "Ann's $store"
    done = CliRunner().invoke(
        app, ["hook", "install", str(claude.settings), "--store", str(store), "--wait", "600"]
    )
    assert done.exit_code == 0
    return store


@needs_terminal
def test_a_correction_typed_on_refusing_a_call_reaches_the_next_launch(claude, store):
    claude.script(bash("touch moment.js"), "Acknowledged.")
    with claude.terminal("--permission-mode", "default") as terminal:
        terminal.enter("Add a date library to the app.", lambda: claude.asked)
        terminal.wait_for_screen("proceed?", "always")
        terminal.press(UP)  # The last choice is "No", and Tab adds words to it.
        terminal.wait_for_screen("❯")
        terminal.press(TAB)
        terminal.wait_for_screen("differently")
        terminal.say(ORDER, "Acknowledged.")
    request = claude.run("Format the dates on the invoice.")
    assert ORDER in request and "Goal: Add a date library to the app." in request


def test_a_script_teaches_a_repair_that_was_seen_to_work_and_no_preference(claude, store):
    (claude.project / "Makefile").write_text("lint-py dev:\n\t@echo done\n")
    claude.script(
        bash("make lint"),
        bash("make lint-all 2>&1 | tail -5"),
        bash("make lint-py"),
        bash("make serve"),
        bash("make dev", run_in_background=True),
    )
    claude.run(f"Lint the code and start the server. {ORDER}", "--allowedTools", "Bash")
    request = claude.run("Fix the tax rounding in checkout.")
    assert "Run `make lint-py` instead of `make lint`, which fails with: make: *** No rule" in request
    assert not any(words in request for words in ("Run `make lint-all", "Run `make dev", "moment.js"))


@needs_terminal
def test_a_running_session_gets_what_is_new_and_ends_while_the_work_is_held_up(claude, store):
    claude.script("Rounded.", "Totalled.")
    with claude.terminal("--session-id", SESSION) as terminal:
        terminal.wait_until((store / "hooks" / f"{SESSION}.progress").exists)
        assert CliRunner().invoke(app, ["remember", "--store", str(store), ORDER]).exit_code == 0
        terminal.say("Fix the tax rounding in checkout.", "Rounded.")
        terminal.wait_until((store / "hooks" / f"{SESSION}.unread").exists)
        held = FileLock(store / "hooks" / f"{SESSION}.lock")
        held.acquire()
        terminal.say("Now fix the totals.", "Totalled.")
    held.release()
    assert str(claude.asked[-1]).count(ORDER) == 1


@needs_terminal
def test_an_order_outlasts_a_compaction(claude, store):
    claude.script("Acknowledged.", "<summary>They talked.</summary>", "Totalled.")
    with claude.terminal() as terminal:
        terminal.say(f"Add a date library to the app. {ORDER}", "Acknowledged.")
        terminal.say("/compact", "compact_boundary")
        terminal.say("Now fix the totals.", "Totalled.")
    assert re.search(rf"\(convention, [\d-]+\) {ORDER}", str(claude.asked[-1]))


async def test_a_correction_reaches_the_next_launch_through_the_proxy(claude, serve, llm, memory):  # noqa: F811
    (claude.project / "CLAUDE.md").write_text("This is the web shop of a bakery. " * 40)
    proxy = serve(upstream=llm.url)
    claude.base_url = proxy.url
    claude.script("I rounded each line.")
    claude.run("Fix the tax rounding in checkout.")
    assert await flush(memory, 60)
    (step,) = [step async for step in memory.records("step") if "each line" in step.action]
    verdict = {"correctness": False, "comment": "Round once, on the order's total."}
    proxy.http.post(
        "/memory/feedback", json={"episode_id": step.episode_id, "verdict": verdict}
    ).raise_for_status()

    assert verdict["comment"] in claude.run("Please fix the rounding of tax in the checkout.")
    assert verdict["comment"] not in claude.run("Write a haiku about autumn.")
