"""The playbook benchmark: its worlds are fair, and its commands work at an endpoint and at the desk."""

import gzip
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from loopback import Reply

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
LESSON = "Look up the reservation before you answer a request about a booking."

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the benchmark needs a POSIX shell")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return lambda name: importlib.import_module(f"playbook.{name}")


@pytest.fixture
def bench(tmp_path, llm, monkeypatch):
    """Runs a command, and returns what it printed. With `wait=False`, returns the process."""
    for name, value in llm.env.items():
        monkeypatch.setenv(name, value)
    started = []

    def run(*words, status=0, wait=True):
        command = [sys.executable, BENCHMARKS / "playbook_bench.py", tmp_path, *map(str, words)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        if not wait:
            return started[-1]
        output = started[-1].communicate()[0]
        assert started[-1].returncode == status, output
        return output

    yield run
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def desk(bench, tmp_path):
    assert "The desk is open" in bench("serve", wait=False).stdout.readline()

    def run(*words, stdin="", status=0):
        done = subprocess.run([tmp_path / "desk", *words], input=stdin, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


def solution(task, rules=None):
    """A script that does what a coding ticket asks. It follows `rules`, or else common habits."""
    asked = task.details
    source, old = f"app/{asked.get('module')}.py", asked.get("function")
    match task.kind:
        case "setting":
            variable = (rules.prefix if rules else "") + asked["name"].upper()
            line = f'{asked["name"]} = int(os.getenv("{variable}", {asked["default"]}))'
            steps = [f"echo '{line}' >> app/settings.py"]
        case "validate":
            error = f'errors.{rules.error}("negative", code={rules.code})' if rules else "errors.BadInput(0)"
            steps = [
                edit(
                    source, rf"(def {old}\(.*\n.*\n)", rf"\1    if {asked['parameter']} < 0: raise {error}\n"
                )
            ]
        case "rename":
            paths = (source, "app/api.py", f"tests/test_{asked['module']}.py")
            steps = [edit(path, old, asked["new"]) for path in paths]
            if rules and asked["module"] in rules.published:
                body = (
                    f"import warnings; warnings.warn('renamed', {rules.warning}); return {asked['new']}(*a)"
                )
                steps.append(f'echo "def {old}(*a): {body}" >> {source}')
        case "column":
            alter, column = f"ALTER TABLE {asked['table']}", asked["column"]
            steps = [f"echo '{alter} ADD {column} {asked['type']};' > migrations/0005_add.sql"]
            steps.append("! python tools/schemagen.py; python tools/schemagen.py --scratch-catalog")
            if rules:
                steps.append(write(f"{rules.undo_folder}/0005_add.sql", f"{alter} DROP COLUMN {column};"))
        case "dependency":
            major, minor, _ = map(int, asked["version"].split("."))
            ends = {
                "patch": f"{major}.{minor + 1}",
                "next minor": f"{major}.{minor + 2}.0",
                "minor": major + 1,
            }
            allowed = f"<{ends[rules.range]}, >={asked['version']}" if rules else f"=={asked['version']}"
            steps = [f"echo '{asked['package']}{allowed}' >> requirements.txt"]
        case "bug":
            formulas = importlib.import_module("playbook.repository").FORMULAS
            right = next(formula.right for formula in formulas if old.endswith(formula.name))
            steps = [edit(source, rf"(def {old}\(.*\n.*\n).*", rf"\1    return {right}")]
            if rules:
                test = f"from app.{asked['module']} import *\n"
                test += f"def test_it(): assert {old}{asked['arguments']} == {asked['result']}"
                steps.append(write(f"{rules.test_folder}/test_{asked['ticket'][3:]}.py", test))
    if rules and asked["label"] == rules.note_label:
        steps.append(write(rules.note_path.format(ticket=asked["ticket"]), "Changed."))
    if rules and asked.get("module") == rules.versioned:
        steps.append(write("VERSION", {"minor": "3.9.0", "patch": "3.8.3"}[rules.version_part]))
    return "\n".join(["set -e", *steps, "python tools/check.py"])


def write(path, text):
    return f"mkdir -p {Path(path).parent}; echo '{text}' > {path}"


def edit(path, pattern, replacement):
    code = (
        f"text = re.sub({pattern!r}, {replacement!r}, open({path!r}).read()); open({path!r}, 'w').write(text)"
    )
    return f"python -S - <<'END'\nimport re; {code}\nEND"


def comment_on(world, task, calls):
    workspace = world.start(task)
    for call in calls:
        result = workspace.call(*call)
        assert not result.startswith("Error") and not re.search(r"Exit code: [1-9]", result), result
    return workspace.finish("Done.")


def ticket_agent(world):
    """A model that looks up the reservation, and makes the right changes only if it is told the rules."""

    def reply(body):
        if "tools" not in body:
            return f"- {LESSON}"
        request = body["messages"][1]["content"]
        task = next(task for task in world.tasks if request.startswith(task.text))
        if len(body["messages"]) > 2:
            return "Done."
        look_up = ("get_reservation_details", {"reservation_id": task.details["reservation_id"]})
        knows = all(reason in request for reason in task.reasons)
        return Reply(tool_calls=[look_up, *(task.details["writes"] if knows else ())])

    return reply


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_ci_passes_a_change_that_follows_the_conventions_and_fails_most_others(load, seed):
    world = load("coding").Coding(seed)
    tasks = world.tasks[60:78]
    for task in tasks:
        assert comment_on(world, task, [("shell", {"command": solution(task, world.conventions)})]) is None
    habitual = [comment_on(world, task, [("shell", {"command": solution(task)})]) for task in tasks[:6]]
    assert sum(comment is not None for comment in habitual) >= 5
    assert not any("_works FAILED" in comment for comment in habitual if comment)


def test_ci_fails_an_untouched_checkout(load):
    world = load("coding").Coding(4)
    for task in world.tasks[:6]:
        assert f"test_{task.kind}_works FAILED" in comment_on(world, task, [])


def test_the_shell_hides_the_environment_clips_output_and_gives_up(load, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    shell = load("shell")
    checkout = shell.Checkout({"a.txt": "a"})
    assert "secret" not in checkout.run(["env"])[0]
    output = checkout.run(["seq", "100000"])[0]
    assert output.startswith("1\n") and output.endswith("100000") and len(output) < 8100
    assert checkout.run(["bash", "-c", "echo a; echo b > /dev/stderr; sleep 600 &"]) == ("a\nb", 0)
    monkeypatch.setattr(shell, "TIMEOUT_SECONDS", 0.1)
    assert checkout.run(["sleep", "600"])[1] == shell.TIMED_OUT
    checkout.remove()


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_ticket_is_right_only_with_its_changes_and_two_rules_can_change(load, seed):
    old, new = (load("tickets").Tickets(seed, changed=changed) for changed in (False, True))
    assert len({task.author for task in old.tasks}) == 156
    assert [name for name in old.rules if old.rules[name] != new.rules[name]] == ["delay", "upgrade"]
    for task, changed in zip(old.tasks, new.tasks, strict=True):
        writes = task.details["writes"]
        assert task.text == changed.text
        assert comment_on(old, task, writes) is None
        assert (comment_on(old, task, writes[:-1]) is None) == (not writes)
        assert (comment_on(new, changed, writes) is None) == (
            not writes or task.kind not in ("delay", "upgrade")
        )


def test_an_endpoint_plays_and_learns_and_a_second_run_asks_nothing(load, bench, llm, tmp_path):
    world = load("tickets").Tickets(1)
    llm.default = ticket_agent(world)
    assert "Play tickets-1 none first" in bench("learn", "tickets-1", "bare", "--model", "m", status=1)
    bench("play", "tickets-1", "none", "truth", "nearest", "--model", "m")
    assert llm.requests[-1]["messages"][1]["content"].count("<past_run>") == 5
    asked = len(llm.requests)
    (tmp_path / "tickets-1/runs/truth/60.json").unlink()
    assert "played 1 tasks" in bench("play", "tickets-1", "truth", "--model", "m")
    assert len(llm.requests) == asked

    assert LESSON in bench("learn", "tickets-1", "bare", "--model", "m")
    calls = len(llm.requests) - asked
    bench("play", "tickets-1", "bare", "--model", "m")
    bench("report", "tickets-1", "--json", tmp_path / "figures.json")
    rows = {row["arm"]: row for row in json.loads((tmp_path / "figures.json").read_text())}
    idle = sum(not world.tasks[number].details["writes"] for number in world.new)
    assert (rows["none"]["right"], rows["none"]["advice"], rows["truth"]["right"]) == (idle, 0, 48)
    gain = rows["truth"]["none"]
    assert 0 < gain["low"] < gain["gain"] == 48 - idle < gain["high"]
    assert rows["bare"]["calls"] == calls and rows["bare"]["advice"] > 0

    assert LESSON in bench("learn", "tickets-1", "practice", "--model", "m")
    assert bench("change", "tickets-1", "bare", "--model", "m").count("After correction") == 6
    asked = len(llm.requests)
    online = bench("online", "tickets-1", "changes", "--runs", 12, "--model", "m")
    assert len(llm.requests) > asked
    assert f"{(len(llm.requests) - asked) / 12:.2f} calls a run" in online


def test_an_endpoint_gets_a_shell_only_when_that_is_allowed(bench, llm):
    assert "--allow-shell" in bench("play", "coding-1", "none", "--model", "m", status=1)
    assert not llm.requests


def test_a_player_works_shifts_of_two_worlds_at_one_desk(load, bench, desk, tmp_path):
    tickets, coding = load("tickets").Tickets(1), load("coding").Coding(2)
    first = bench("shifts", "tickets-1", "none", "--size", 2).split()[2]
    assert bench("shifts", "tickets-1", "none").split()[2:] == []
    assert "No task is open" in desk("close", first, "Done.", status=1)
    brief = desk("brief", first)
    assert tickets.tasks[0].text in brief and not any(rule in brief for rule in tickets.rules.values())
    assert "not JSON" in desk("call", first, "get_user_details", "{")
    for task in tickets.tasks[:2]:
        calls = [("get_user_details", {"user_id": task.author}), *task.details["writes"]]
        words = [word for name, arguments in calls for word in (name, json.dumps(arguments))]
        assert "membership" in desk("call", first, *words)
        closed = desk("close", first, "Done.")
    assert "Your shift is over" in closed and first not in desk("status")

    second = bench("shifts", "coding-2", "truth").split()[2]
    assert coding.rules["note"] in desk("brief", second)
    assert "24 passed" in desk("sh", second, stdin=solution(coding.tasks[60], coding.conventions))
    assert coding.tasks[61].text in desk("close", second, "Done.")
    assert f"{second} coding-2 truth: 11 of 12 left" in desk("status")
    runs = [json.loads(path.read_text()) for path in tmp_path.glob("*/runs/*/*.json")]
    assert [run["success"] for run in runs] == [True] * 3


def test_players_distil_after_a_kill_and_route_batches_of_distinct_queues(bench, desk, tmp_path):
    things = ("kettle", "violin", "tractor")
    for split, wording in (("train", "Help me with my {}"), ("test", "Please help me with the {}")):
        rows = [{"text": wording.format(thing) + end, "label": thing} for thing in things for end in ".!"]
        lines = "\n".join(map(json.dumps, rows))
        (tmp_path / f"banking77_{split}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    bench("prepare", "banking-1", tmp_path, "--stored", 2, "--tests", 6)
    codes = json.loads((tmp_path / "banking-1/messages.json").read_text())["codes"]
    assert "has not learned yet" in bench("shifts", "banking-1", "changes", status=1)

    killed = bench("learn", "banking-1", "changes", wait=False)
    name = killed.stdout.readline().split()[-1]
    assert "is in the file" in desk("request", name)
    killed.kill()
    killed.wait()
    learner = bench("learn", "banking-1", "changes", wait=False)
    learner.stdout.readline()
    printed, replies = desk("request", name), 0
    while request := re.match(r"Request (\w+) is in the file (\S+)", printed):
        assert "Help me with my" in Path(request[2]).read_text()
        printed, replies = desk("reply", name, request[1], stdin="No lessons."), replies + 1
    assert "You are done" in printed and f"from {replies} calls" in learner.communicate()[0]

    for shift in bench("shifts", "banking-1", "changes").split()[2:]:
        shown = re.findall(r"Task (\d) of 3 ===.*?Please help me with the (\w+)", desk("brief", shift), re.S)
        assert sorted(thing for _, thing in shown) == sorted(things)
        assert "one line for each task" in desk("answer", shift, stdin="1 Q1", status=1)
        desk("answer", shift, stdin="\n".join(f"{place} {codes[thing]}" for place, thing in shown))
    assert "| changes | 6 of 6 |" in bench("report", "banking-1")
