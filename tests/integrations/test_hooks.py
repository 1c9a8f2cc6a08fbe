"""`taskmem hook`: real processes where the process matters, and the worker's own function elsewhere."""

import json
import os
import shlex
import subprocess
import sys
import uuid

import anyio
import pytest
from click.testing import CliRunner
from commands import app
from filelock import FileLock
from fixtures import exchange

from taskmem import OpenAIChatClient
from taskmem._core.text.strings import estimate_tokens
from taskmem.integrations._hooks.event import EVENTS
from taskmem.integrations._hooks.session import project_of
from taskmem.integrations._hooks.worker import work

KEY = "sk-" + "a1B2c3D4" * 4
HOOK = [sys.executable, "-m", "taskmem", "hook"]


@pytest.fixture(autouse=True)
async def _own_home(tmp_path, monkeypatch, memory):
    """Also makes the store, so that the hooks reopen it with the instant embedder."""
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    for name in ("CLAUDE_CONFIG_DIR", "CLAUDE_PROJECT_DIR", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    await memory.forget((await memory.remember("Embedder set.")).id)
    await memory.aclose()
    (tmp_path / "db" / "hooks").mkdir()


class Agent:
    """Writes a transcript as Claude Code does, and fires its events."""

    def __init__(self, folder, name, project="shop"):
        self.store, self.path = str(folder / "db"), folder / f"{name}.jsonl"
        self.name, self.cwd = name, str(folder / project)

    def say(self, role, content, **more):
        entry = {
            "type": role,
            "uuid": str(uuid.uuid4()),
            "sessionId": self.name,
            "gitBranch": "fix/tax",
            **more,
        }
        with self.path.open("a") as file:
            file.write(json.dumps({**entry, "message": {"role": role, "content": content}}) + "\n")

    def call(self, tool, **given):
        return {"type": "tool_use", "id": str(uuid.uuid4()), "name": tool, "input": given}

    def answer(self, call, text, is_error=False, **fields):
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": text, "is_error": is_error}
        self.say("user", [result], **fields)

    def run(self, command, error=None, **fields):
        self.say("assistant", [call := self.call("Bash", command=command)])
        self.answer(call, error or "ok", bool(error), **fields)

    def event(self, name):
        fields = {"session_id": self.name, "transcript_path": str(self.path), "cwd": self.cwd, "prompt": KEY}
        return json.dumps({"hook_event_name": name, **fields}).encode()

    async def process(self, name, *options):
        command = [*HOOK, "--store", self.store, "--user", "u1", "--wait", "120", *options]
        return await anyio.run_process(command, input=self.event(name))

    async def fire(self, name, budget=800):
        session = {"id": self.name, "transcript": str(self.path), "cwd": self.cwd}
        session |= {"user": "u1", "project": "", "level": "balanced"}
        await anyio.Path(self.store, "hooks", f"{self.name}.session").write_text(json.dumps(session))
        job = {"event": name, "store": self.store, "session": session, "budget": budget, "compacted": False}
        assert await work(job) == []
        return await self.prompt() if name == "SessionStart" else None

    async def prompt(self):
        """What the hook injects with the user's next prompt."""
        printed = (await self.process("UserPromptSubmit")).stdout
        return json.loads(printed)["hookSpecificOutput"]["additionalContext"] if printed else ""


async def notes_in(memory, *, threads=False):
    return [note async for note in memory.records("note") if (note.kind == "open_thread") == threads]


async def appearance_of(path):
    with anyio.fail_after(120):
        while not path.exists():
            await anyio.sleep(0.1)


NO_TARGET = "Exit code 2\nmake: *** No rule to make target 'lint'.  Stop."
NOISY = [
    "Fix the tax rounding in checkout.",
    "Let me look at the code.",
    "ok",
    "Still working, 2 of 5 files done.",
    "```python\n# always round last\ntotal = round(x)\n```",
    "Running the tests now.",
    "From now on, show me the failing test first.",
    "Understood. I'll always show the failing test first.",
    "continue",
    "The root cause is that tax is rounded per line instead of per order.",
    "thanks",
    "Files changed:\n- cart/tax.py\n- cart/total.py\n- tests/test_tax.py",
    "We decided to store money as integer cents.",
    "Got it.",
    "yes",
    "All 40 tests pass.",
    "great",
    "Updated cart/tax.py, cart/total.py and README.md.",
    "looks good",
    "Next step: backfill the old invoices.",
]


async def test_a_noisy_session_gives_three_notes_and_one_thread(tmp_path, memory):
    agent = Agent(tmp_path, "s1")
    for mark in (
        {"isSidechain": True},
        {"isMeta": True},
        {"isCompactSummary": True},
        {"type": "api-request-blob"},
    ):
        agent.say("user", "I prefer hidden turns.", **mark)
    agent.say("user", "<task-notification>We decided to notify you.</task-notification>")
    for position, text in enumerate(NOISY):
        agent.say("assistant" if position % 2 else "user", text)
        if position % 4 == 3:
            await agent.fire("Stop")
    notes = await notes_in(memory)
    assert [(note.kind, note.text) for note in notes] == [
        ("preference", NOISY[6]),
        ("insight", NOISY[9]),
        ("fact", NOISY[12]),
    ]
    origin = notes[1].provenance
    assert (origin.source, origin.tool, origin.branch) == (
        "s1",
        "claude-code",
        "fix/tax",
    ) and origin.rules_version
    (thread,) = await notes_in(memory, threads=True)
    assert thread.text == f"Goal: {NOISY[0]} {NOISY[-1]}"

    block = await Agent(tmp_path, "s2").fire("SessionStart")
    assert all(note.id in block for note in (*notes, thread)) and block.count("<experience") == 1
    elsewhere = await Agent(tmp_path, "s3", project="blog").fire("SessionStart")
    assert [note.id in elsewhere for note in (*notes, thread)] == [True, False, False, False]
    assert 0 < estimate_tokens(await Agent(tmp_path, "s4").fire("SessionStart", budget=90)) <= 90


async def test_an_order_is_never_served_without_a_newer_one(tmp_path, memory):
    view = memory.scoped("u1")
    texts = [f"I prefer style {n}." for n in range(25)]
    texts = [
        "Always commit.",
        *texts[:20],
        f"Ask first, {'and I mean it, ' * 30}before a check-in.",
        *texts[20:],
    ]
    ids = [
        (await view.remember(text, kind="preference", importance=0.9 - n / 50)).id
        for n, text in enumerate(texts)
    ]
    for budget in 100, 250, 800, 2000:
        block = await Agent(tmp_path, "s1").fire("SessionStart", budget=budget)
        served = [name in block for name in ids]
        assert served == sorted(served) and served[-1] and served[0] == (budget == 2000)


async def test_the_block_is_no_longer_than_claude_code_passes_on(tmp_path, memory):
    for n in range(8):
        await memory.remember(f"Rule {n}: {'mind the gap ' * 150}")
    assert 7000 < len(await Agent(tmp_path, "s1").fire("SessionStart", budget=50_000)) < 10_000


async def test_a_next_step_outlasts_one_later_session(tmp_path):
    async def session(name, *turns):
        agent = Agent(tmp_path, name)
        for position, text in enumerate(turns):
            agent.say("assistant" if position % 2 else "user", text)
        await agent.fire("Stop")
        return await Agent(tmp_path, "next").fire("SessionStart")

    await session("s1", NOISY[0], NOISY[-1])
    assert NOISY[-1] in await session("s2", "Fix the typo in the footer.", "Done.")
    assert NOISY[-1] not in await session("s3", "Please backfill the old invoices.", "Done.")


async def test_what_is_typed_while_the_agent_works_is_read(tmp_path, memory):
    agent = Agent(tmp_path, "s1")
    queued = {"type": "queued_command", "prompt": NOISY[6], "commandMode": "prompt"}
    agent.path.write_text(json.dumps({"type": "attachment", "uuid": "a1", "attachment": queued}) + "\n")
    await agent.fire("Stop")
    assert [note.text for note in await notes_in(memory)] == [NOISY[6]]


async def test_nothing_is_handled_twice(tmp_path, memory):
    agent = Agent(tmp_path, "s1")
    agent.say("user", "I prefer tabs over spaces.")
    agent.say("user", "I prefer rebasing to merging.")
    whole = agent.path.read_bytes()
    agent.path.write_bytes(whole[:-30])
    await agent.fire("Stop")
    (first,) = await notes_in(memory)
    await memory.forget(first.id)
    agent.path.write_bytes(whole)
    await agent.fire("Stop")
    (second,) = await notes_in(memory)
    assert "rebasing" in second.text
    await memory.forget(second.id)

    agent.path.write_bytes(b'{"type": "summary"}\nnot json\n' + whole)
    await agent.fire("PreCompact")
    fork = Agent(tmp_path, "s2")
    fork.path.write_bytes(whole.replace(b'"s1"', b'"s2"'))
    fork.say("user", "I prefer short names.")
    await fork.fire("SessionEnd")
    assert [note.text for note in await notes_in(memory)] == ["I prefer short names."]


async def test_a_fork_is_known_after_its_parent_has_gone_on(tmp_path, memory):
    parent, fork = Agent(tmp_path, "s1"), Agent(tmp_path, "s2")
    parent.say("user", "I prefer tabs over spaces.")
    fork.path.write_bytes(parent.path.read_bytes())
    parent.say("assistant", "Running the tests now.")
    await parent.fire("Stop")
    await memory.forget((await notes_in(memory))[0].id)
    fork.say("user", "I prefer short names.")
    await fork.fire("Stop")
    assert [note.text for note in await notes_in(memory)] == ["I prefer short names."]


async def test_the_block_heeds_reviews(tmp_path, memory):
    agent = Agent(tmp_path, "s1")
    agent.say("user", "I prefer tabs over spaces.")
    for tool in "lint", "build", "serve":
        agent.run(f"npm run {tool}", "npm error Missing script")
        agent.run(f"npm run {tool}:all")
    await agent.fire("Stop")
    lint, build, _ = [step async for step in memory.records("step") if not step.verdict.correctness]
    await memory.review(lint.id, "rejected")
    await memory.review(build.id, "approved", "Build with make.")
    block = await agent.fire("SessionStart")
    shown = ("lint:all", "build:all", "Build with make.", "serve:all", "tabs")
    assert [words in block for words in shown] == [False, False, True, True, True]
    (tmp_path / "db" / "policy.json").write_text('{"version": 1, "retrieve": {"serve": "approved"}}')
    block = await agent.fire("SessionStart")
    assert [words in block for words in shown] == [False, False, True, False, False]


async def test_git_ignores_the_working_files(tmp_path):
    await anyio.run_process(["git", "init", tmp_path / "db"])
    agent = Agent(tmp_path, "s1")
    agent.say("user", NOISY[0])
    await agent.fire("Stop")
    listed = await anyio.run_process(["git", "status", "--porcelain", "hooks"], cwd=tmp_path / "db")
    assert listed.stdout == b"" and NOISY[0] in (tmp_path / "db" / "hooks" / "s1.progress").read_text()


async def test_a_repair_reaches_the_next_session_even_if_this_one_was_killed(tmp_path, memory):
    agent = Agent(tmp_path, "s1")
    agent.say("user", f"Run the unit tests with {KEY}")
    await agent.process("UserPromptSubmit")
    agent.run(f"npm test --key {KEY}", 'Exit code 1\nnpm error Missing script: "test"')
    agent.run(f"npm run test:unit --key {KEY}")

    done = await Agent(tmp_path, "s2").process("SessionStart")
    answer = json.loads(done.stdout)["hookSpecificOutput"]
    assert answer["hookEventName"] == "SessionStart" and done.stderr == b""
    assert "test:unit --key [REDACTED]` instead of `npm test --key [REDACTED]`" in answer["additionalContext"]
    failed, worked = [step async for step in memory.records("step")]
    assert (failed.verdict.correctness, worked.verdict.correctness) == (False, True)
    assert "Missing script" in failed.result and "test:unit" in worked.action
    assert not any(KEY.encode() in path.read_bytes() for path in (tmp_path / "db" / "hooks").iterdir())
    assert await Agent(tmp_path, "s3", project="blog").fire("SessionStart") == ""


async def test_a_repair_goes_once_the_command_that_it_replaces_works(tmp_path, memory):
    first, second = Agent(tmp_path, "s1"), Agent(tmp_path, "s2")
    missing = 'Exit code 1\nnpm error Missing script: "test"'
    for command, other in (("npm test", "npm run test:unit"), ("npm run lint", "npm run lint:all")):
        first.run(command, missing)
        first.run(other)
    await first.fire("Stop")
    assert "instead of `npm test`" in await second.fire("SessionStart")
    lint = next(step for step in [each async for each in memory.records("step")] if "run lint" in step.action)
    await memory.review(lint.id, "approved")
    second.run("npm test")
    second.run("npm run lint")
    block = await Agent(tmp_path, "s3").fire("SessionStart")
    assert "npm test" not in block and "npm run lint:all" in block
    second.run("npm test", missing)
    second.run("npm run test:unit")
    assert "instead of `npm test`" in await Agent(tmp_path, "s4").fire("SessionStart")


async def test_a_repair_spans_events_and_its_citation_is_credited_once(tmp_path, memory):
    first, second = Agent(tmp_path, "s1"), Agent(tmp_path, "s2")
    first.run("pytest", "Exit code 127\nbash: pytest: command not found")
    await first.fire("Stop")
    first.run("uv run pytest")
    assert "Run `uv run pytest` instead of `pytest`" in await second.fire("SessionStart")
    step, _ = [step async for step in memory.records("step")]
    for words in ("Going through uv", "As before"):
        second.say("assistant", f"{words} [{step.id}].")
        await second.fire("Stop")
    credited = await memory.get(step.id)
    assert (credited.trials, credited.wins) == (1, 1)


async def test_two_sessions_at_once_keep_their_own_threads(tmp_path, memory):
    agents = [Agent(tmp_path, name) for name in ("invoices", "receipts")]
    async with anyio.create_task_group() as group:
        for agent in agents:
            agent.say("user", f"Add a page for {agent.name}. I prefer {agent.name} sorted by date.")
            group.start_soon(agent.process, "Stop")
    assert len(await notes_in(memory)) == len(await notes_in(memory, threads=True)) == 2
    for agent in agents:
        block = await agent.fire("SessionStart")
        assert block.count("Goal:") == 1 and f"Goal: Add a page for {agent.name}" in block


@pytest.mark.parametrize("event", ["PreCompact", "SessionEnd"])
async def test_a_compaction_and_the_end_of_a_session_never_wait_for_the_work(tmp_path, memory, event):
    agent = Agent(tmp_path, "s1")
    agent.say("user", "I prefer tabs over spaces.")
    with FileLock(tmp_path / "db" / "hooks" / "s1.lock"):  # No work can be done until this is let go.
        done = await agent.process(event)
        assert done.stdout == done.stderr == b""
    await appearance_of(tmp_path / "db" / "hooks" / "s1.progress")
    assert len(await notes_in(memory)) == 1


async def test_a_block_that_is_late_comes_with_the_next_prompt(tmp_path, memory):
    await memory.remember("Deploys go through staging.")
    agent = Agent(tmp_path, "s1")
    with FileLock(tmp_path / "db" / "hooks" / "s1.lock"):
        done = await agent.process("SessionStart", "--wait", "0.1")
        assert done.stdout == b"" and b"in the background" in done.stderr
    await appearance_of(tmp_path / "db" / "hooks" / "s1.unread")
    assert "through staging" in await agent.prompt()
    assert await agent.prompt() == ""


async def test_a_running_session_gets_only_what_is_new_to_it(tmp_path, memory):
    await memory.remember("Deploys go through staging.")
    agent, beside = Agent(tmp_path, "s1"), Agent(tmp_path, "s2")
    assert "through staging" in await agent.fire("SessionStart")
    agent.say("user", "I prefer tabs over spaces.")
    agent.run("make lint", NO_TARGET)
    agent.run("make lint-all")
    await agent.fire("Stop")
    assert await agent.prompt() == ""
    beside.say("user", f"{NOISY[0]} I prefer rebasing to merging.")
    await beside.fire("Stop")
    for _ in range(2):  # A block that nobody has read yet is not lost to the next one.
        await agent.fire("Stop")
    (line,) = [line for line in (await agent.prompt()).splitlines() if line.startswith("- ")]
    assert "rebasing" in line


async def test_an_erased_user_leaves_no_block_behind(tmp_path, memory):
    agent = Agent(tmp_path, "s1")
    await memory.scoped("u1").remember("I prefer tabs over spaces.", kind="preference")
    await agent.fire("Stop")
    assert (tmp_path / "db" / "hooks" / "s1.unread").exists()
    await memory.erase("u1")
    assert await agent.prompt() == ""


async def test_the_repositorys_playbook_comes_whole_and_later_only_its_changes(tmp_path, make_memory, llm):
    agent = Agent(tmp_path, "s1")
    teacher = make_memory(chat_client=OpenAIChatClient("m", client_kwargs=llm.client_kwargs))
    view = teacher.scoped(project=project_of(tmp_path / "shop"))
    rules = ["When a column changes, write a migration.", "Before a release, update the changelog."]
    llm.default = "\n".join(f"- {rule}" for rule in rules)
    await view.add_messages(exchange("Rename the total column for the release.", "Done."), outcome=False)
    await view.learn()
    for n in range(40):
        await teacher.remember(f"Service {n} listens on port {8000 + n}.")
    calls = len(llm.requests)

    block = await agent.fire("SessionStart", budget=200)
    assert all(rule in block for rule in rules) and "port 8039" in block
    assert "migration" not in await Agent(tmp_path, "s2", project="blog").fire("SessionStart")
    (rule,) = [rule async for rule in view.records("rule") if "migration" in rule.text]
    await view.review(rule.id, "approved", "Write a reversible migration.")
    await agent.fire("Stop", budget=200)
    later = await agent.prompt()
    assert "reversible migration" in later and "changelog" not in later and len(llm.requests) == calls


@pytest.mark.parametrize(
    ("fields", "is_typed"),
    [
        ({"entrypoint": "cli", "promptSource": "typed", "turnOrigin": "human"}, True),
        ({"entrypoint": "claude-vscode", "promptSource": "sdk"}, True),
        ({"entrypoint": "sdk-ts", "promptSource": "sdk", "origin": {"kind": "human"}}, True),
        ({"entrypoint": "sdk-cli", "promptSource": "sdk", "turnOrigin": "sdk"}, False),
        ({"entrypoint": "claude-code-github-action", "promptSource": "sdk"}, False),
        ({"entrypoint": "sdk-py"}, False),
        ({"entrypoint": "cli", "promptSource": "system"}, False),
        ({"entrypoint": "cli", "turnOrigin": "scheduled"}, False),
    ],
)
async def test_a_programs_prompt_and_the_reply_to_it_teach_only_repairs(tmp_path, memory, fields, is_typed):
    agent = Agent(tmp_path, "s1")
    agent.say("user", f"{NOISY[0]} {NOISY[6]}", **fields)
    await agent.fire("Stop")
    agent.run("make lint", NO_TARGET)
    agent.run("make lint-all")
    agent.say("assistant", NOISY[9])
    block = await agent.fire("SessionStart")
    assert [words in block for words in (NOISY[0], NOISY[6], NOISY[9])] == [is_typed] * 3
    assert "`make lint-all` instead of `make lint`" in block


async def test_what_is_typed_on_refusing_a_call_is_kept(tmp_path, memory):
    agent = Agent(tmp_path, "s1")
    agent.run("git commit -a", "Not run.", toolDenialKind="user-rejected", userFeedback=NOISY[6])
    agent.run("git commit")
    await agent.fire("Stop")
    assert [note.text for note in await notes_in(memory)] == [NOISY[6]]
    assert await memory.count("step") == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"error": NO_TARGET}, {"toolUseResult": {"hiddenRunFailure": "other"}}),
        ({"error": NO_TARGET}, {"toolUseResult": {"backgroundTaskId": "b1"}}),
        ({"error": NO_TARGET}, {"toolUseResult": {"interrupted": True}}),
        ({"error": "This command needs approval.", "toolDenialKind": "permission-rule"}, {}),
        ({"error": "Exit code 2\nConnection refused"}, {}),
    ],
)
async def test_a_repair_needs_a_fault_and_a_command_that_was_seen_to_work(tmp_path, memory, first, second):
    agent = Agent(tmp_path, "s1")
    agent.run("make lint", **first)
    agent.run("make lint-all", **second)
    await agent.fire("Stop")
    assert await memory.count("step") == 0


async def test_a_failure_behind_a_pipe_can_be_repaired(tmp_path):
    agent = Agent(tmp_path, "s1")
    agent.run("make lint | tail", toolUseResult={"hiddenRunFailure": "other"})
    agent.run("make lint-all | tail")
    assert "instead of `make lint | tail`" in await agent.fire("SessionStart")


async def test_neither_a_call_made_alongside_nor_one_after_an_edit_is_a_repair(tmp_path, memory):
    agent = Agent(tmp_path, "s1")
    agent.say("assistant", calls := [agent.call("Bash", command=f"make {name}") for name in ("lint", "docs")])
    agent.answer(calls[0], NO_TARGET, is_error=True)
    agent.answer(calls[1], "ok")
    agent.run("pytest tests", "Exit code 1\n1 failed")
    agent.say("assistant", [edit := agent.call("Edit", file_path="cart/tax.py")])
    agent.answer(edit, "Updated.")
    agent.run("pytest tests -q")
    await agent.fire("Stop")
    assert await memory.count("step") == 0


async def test_the_place_that_the_last_release_kept_in_a_transcript_still_holds(tmp_path, memory):
    agent = Agent(tmp_path, "s1")
    agent.say("user", "I prefer tabs over spaces.")
    await agent.fire("Stop")
    await memory.forget((await notes_in(memory))[0].id)
    path = tmp_path / "db" / "hooks" / "s1.progress"
    progress = json.loads(path.read_bytes())
    older = {name: progress[name] for name in progress.keys() - {"scripted", "calls", "known", "block"}}
    older |= {"running": {"a": "ls"}, "attempts": [{"command": "make"}], "thread": {"firm": True}}
    path.write_text(json.dumps(older))
    await agent.fire("Stop")
    assert await notes_in(memory) == []


def test_the_prompt_event_loads_nothing_heavy_and_says_nothing(tmp_path):
    agent = Agent(tmp_path, "../odd name")
    command = [sys.executable, "-X", "importtime", *HOOK[1:], f"--store={agent.store}"]
    done = subprocess.run(command, input=agent.event("UserPromptSubmit"), capture_output=True, check=True)
    loaded = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.decode().splitlines()}
    assert "json" in loaded and done.stdout == b""
    assert not loaded & {
        "chromadb",
        "onnxruntime",
        "tokenizers",
        "click",
        "loguru",
        "numpy",
        "anyio",
        "pydantic",
    }
    assert [path.suffix for path in (tmp_path / "db" / "hooks").iterdir()] == [".session"]


@pytest.mark.parametrize(
    ("stdin", "options"),
    [
        (b"", []),
        (b"[\xff", []),
        (b'{"hook_event_name": "Stop", "cwd": 5}', []),
        (None, ["--no-such-option"]),
        (None, ["--budget", "many"]),
        (None, ["--level", "wild", "--wait", "120"]),
        (None, ["--store", __file__]),
    ],
)
def test_a_fault_is_reported_and_never_fails_the_agent(tmp_path, stdin, options):
    agent = Agent(tmp_path, "s1")
    event = agent.event("Stop") if stdin is None else stdin
    done = subprocess.run([*HOOK, "--store", agent.store, *options], input=event, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"")
    assert done.stderr.startswith(b"taskmem hook: ") and b"Traceback" not in done.stderr


def test_a_project_is_its_repository_with_all_worktrees(tmp_path):
    (tmp_path / "repo" / ".git" / "worktrees" / "fix").mkdir(parents=True)
    (tmp_path / "fix").mkdir()
    (tmp_path / "fix" / ".git").write_text(f"gitdir: {tmp_path}/repo/.git/worktrees/fix\n")
    assert project_of(tmp_path / "repo" / "src") == project_of(tmp_path / "fix") == str(tmp_path / "repo")


@pytest.mark.parametrize("is_linked", [False, True])
def test_install_merges_without_disturbing_and_uninstall_undoes_it(tmp_path, request, is_linked):
    theirs = {"matcher": "", "hooks": [{"type": "command", "command": "say déjà"}]}
    settings = {"model": "opus", "hooks": {"Stop": [theirs], "PreToolUse": [theirs]}, "env": {"A": "1"}}
    original = json.dumps(settings, indent="\t", ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    real = link = tmp_path / "dotfiles.json"
    real.write_bytes(original)
    real.chmod(0o640)
    if is_linked:
        request.getfixturevalue("symlinks")
        (link := tmp_path / "settings.json").symlink_to(real)
    for options in (["--level", "eager"], ["--store", str(tmp_path / "my store")]):
        assert CliRunner().invoke(app, ["hook", "install", str(link), *options]).exit_code == 0
    merged = json.loads(real.read_bytes())
    assert list(merged) == list(settings) and merged["hooks"]["Stop"][0] == theirs
    assert [len(merged["hooks"][event]) for event in EVENTS] == [1 + (event == "Stop") for event in EVENTS]
    assert link.is_symlink() == is_linked and (os.name == "nt" or real.stat().st_mode & 0o777 == 0o640)

    entry = merged["hooks"]["UserPromptSubmit"][0]["hooks"][0]
    command = [entry["command"], *entry["args"]]
    subprocess.run(command, input=Agent(tmp_path, "s1").event("UserPromptSubmit"), check=True)
    assert (tmp_path / "my store" / "hooks" / "s1.session").exists() and "eager" not in command
    CliRunner().invoke(app, ["hook", "uninstall", str(link)])
    assert real.read_bytes() == original


def test_install_replaces_an_entry_that_is_one_line_for_a_shell(tmp_path):
    path, older = tmp_path / "settings.json", {"type": "command", "command": "/env/bin/taskmem hook --wait 5"}
    path.write_text(json.dumps({"hooks": {"SessionEnd": [{"hooks": [older]}]}}))
    CliRunner().invoke(app, ["hook", "install", str(path)])
    (group,) = json.loads(path.read_text())["hooks"]["SessionEnd"]
    assert [entry["command"] for entry in group["hooks"]] == [sys.executable]


def test_a_second_install_changes_nothing(tmp_path):
    path = tmp_path / "settings.json"
    command = ["hook", "install", str(path), "--store", str(tmp_path / "my store")]
    first, written = CliRunner().invoke(app, command).output, path.read_bytes()
    assert shlex.split(first.splitlines()[-1])[-1] == str(tmp_path / "my store")
    assert CliRunner().invoke(app, command).output.startswith("Already") and path.read_bytes() == written


@pytest.mark.parametrize("content", ['{"a": 1,}', "[]", '{"hooks": {"Stop": {}}}'])
def test_install_leaves_a_file_that_it_cannot_read(tmp_path, content):
    path = tmp_path / "home" / ".claude" / "settings.json"
    path.parent.mkdir(parents=True)
    path.write_text(content)
    done = CliRunner().invoke(app, ["hook", "install"])
    assert done.exit_code == 1 and "left as it is" in done.stderr and path.read_text() == content
