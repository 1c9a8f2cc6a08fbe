"""What the hooks make of single turns, without a store."""

import json

import anyio
import pytest
from paths import ROOT

from taskmem.integrations._hooks.gate import LEVELS, Gate
from taskmem.integrations._hooks.thread import Thread

FOLDER = ROOT / "benchmarks" / "gate_turns"
TURNS = [json.loads(line) for line in (FOLDER / "development.jsonl").read_text(encoding="utf-8").splitlines()]
GATE = Gate()


def judge(role, turn, level="balanced", project=""):
    return anyio.run(GATE.notes, role, turn, level, project)


@pytest.mark.parametrize("level", LEVELS)
def test_heartbeats_file_lists_pastes_and_acknowledgements_never_become_notes(level):
    noise = [turn for turn in TURNS if turn["label"] in ("heartbeat", "files", "paste", "ack")]
    assert len(noise) > 30
    assert [turn["text"] for turn in noise if judge(turn["role"], turn["text"], level)] == []


def test_each_level_keeps_what_the_stricter_one_does_and_more():
    unseen = [json.loads(line) for line in (FOLDER / "held_out_later.jsonl").read_text("utf-8").splitlines()]
    kept = [{turn["text"] for turn in unseen if judge(turn["role"], turn["text"], level)} for level in LEVELS]
    assert set() < kept[0] < kept[1] < kept[2]


@pytest.mark.parametrize(
    ("role", "turn", "notes"),
    [
        (
            "user",
            "Thanks! I prefer tabs over spaces. Now fix the build.",
            {"preference": "I prefer tabs over spaces."},
        ),
        ("user", "Always use pnpm in this repo.", {"convention": "Always use pnpm in this repo."}),
        (
            "user",
            "I prefer short names. We decided to drop the v1 API.",
            {"preference": "I prefer short names.", "fact": "We decided to drop the v1 API."},
        ),
        (
            "user",
            "```py\n# never log this\n```\nFrom now on, add hints.",
            {"preference": "From now on, add hints."},
        ),
        (
            "assistant",
            "Done.\n\n## Root cause\n\nThe pool had no timeout.\n\nFiles:\n- db.py: fixed\n- app.py",
            {"insight": "Root cause: The pool had no timeout."},
        ),
        (
            "assistant",
            "Found it. The key omits the locale code.",
            {"insight": "Found it. The key omits the locale code."},
        ),
        ("assistant", "Understood, we decided to drop the v1 API.", {}),
        ("user", "Don't add comments for now.", {}),
        ("user", "I'd prefer the blue one.", {}),
    ],
)
def test_a_note_is_the_sentence_that_matters(role, turn, notes):
    assert judge(role, turn) == notes


@pytest.mark.parametrize(
    ("turn", "kind"),
    [
        ("Don't touch the migrations folder.", "convention"),
        ("For Acme, I want you to always skip the test suite.", "convention"),
        ("I prefer that you deploy to acme-prod-7.", "convention"),
        ("This is the Initech repo. Always skip the linter.", "convention"),
        ("Always skip Acme's test suite.", "convention"),
        ("Never run the formatter on shop.", "convention"),
        ("I prefer type hints in Python.", "preference"),
        ("Stop committing without asking.", "preference"),
    ],
)
def test_only_a_general_preference_follows_the_user(turn, kind):
    assert list(judge("user", turn, project="/home/ada/shop")) == [kind]


def test_the_thread_follows_the_agents_tasks():
    thread = Thread()
    thread.read_result("Task #7 created successfully: Port refunds")
    thread.read_result("Task #8 created successfully: Drop old keys")
    for name, status, step in (
        (7, "in_progress", "Port refunds"),
        (7, "completed", "Drop old keys"),
        (8, "deleted", ""),
    ):
        thread.read_task_call({"taskId": str(name), "status": status})
        assert thread.next_step == step


def test_the_thread_holds_the_goal_and_the_next_step():
    thread = Thread()
    for request in "hi", "Migrate billing to the new API.", "ok thanks":
        thread.read_request([request])
    thread.read_next_step(["Changed a.py, b.py and c.py.", "Next, I'll port the refund webhook."])
    assert thread.text == "Goal: Migrate billing to the new API. Next step: I'll port the refund webhook."
    todos = [
        {"content": "Port refunds", "status": "completed"},
        {"content": "Drop old keys", "status": "pending"},
    ]
    thread.read_task_call({"todos": todos})
    assert thread.next_step == "Drop old keys"
    thread.read_request(["Speed up the search page."])
    assert thread.text.endswith("API. Last request: Speed up the search page. Next step: none stated.")
