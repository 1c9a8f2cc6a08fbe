"""The demo, each example and the canonical case, on real Chroma, the real embedder and the real SDK."""

import json
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from loopback import Reply

from taskmem import (
    TASK_SUMMARY_PROMPT_EN,
    AssistantMessage,
    ChromaDB,
    OpenAIChatClient,
    TaskMem,
    UserMessage,
)
from taskmem._backends import hub
from taskmem._cli.app import app
from taskmem._core.text.frame import OPEN
from taskmem.critics import llm_judge

EXAMPLES = Path(__file__).parents[1] / "examples"
ADVICE = "When a phone loses its network, check the wireless settings."


@pytest.fixture(autouse=True)
def _clean_room(tmp_path, monkeypatch, llm):
    """Run in an empty folder, against the loopback server, and check that nothing is left there."""
    room = tmp_path / "room"
    room.mkdir()
    monkeypatch.chdir(room)
    monkeypatch.setattr(tempfile, "tempdir", str(room))
    for name, value in llm.env.items():
        monkeypatch.setenv(name, value)
    yield
    assert [path.name for path in room.iterdir() if not path.name.startswith("torchinductor")] == []


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def demo(*arguments):
    result = CliRunner().invoke(app, ["demo", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


async def test_the_canonical_case(llm, embedder, tmp_path):
    llm.script(
        '{"correctness": false, "score": 0, "comment": "Give a step to try."}',
        '{"correctness": true, "score": 1, "comment": "Checking the wireless settings helps."}',
        f"- {ADVICE}",
    )
    chat = OpenAIChatClient(model="m", stream=False, client_kwargs=llm.client_kwargs)
    store = ChromaDB(
        collection_name="support", persist_directory=tmp_path / "db", embedding=embedder, top_k=2
    )
    memory = TaskMem(
        zh_mode=False,
        vectorstore=store,
        chat_client=chat,
        user_summary_prompt=TASK_SUMMARY_PROMPT_EN,
        eval_func=llm_judge(chat),
    )
    async with chat, memory:
        for complaint, reply in [
            ("My phone has lost its network.", "That sounds stressful. Don't be upset."),
            ("My phone has no network any more.", "Let's check your wireless settings."),
        ]:
            await memory.add_messages([UserMessage(content=complaint), AssistantMessage(content=reply)])
        request = [UserMessage(content="My mobile can't connect to the internet.")]
        augmented = await memory.retrieval_update(request)
        recall = await memory.recall(request)
    assert ADVICE in augmented[0].content
    assert augmented[1:] == request
    assert sorted(step.verdict.correctness for step in recall.steps) == [False, True]
    assert (recall.source, len(llm.requests)) == ("distilled", 3)


def test_phone_support(llm, run_example):
    llm.script(
        'Here you are: {"good": false, "advice": "Give a step to try."}',
        '{"good": true, "advice": "Check the wireless settings."}',
        f"- {ADVICE}",
    )
    verdicts, _, block = run_example("phone_support.py", "m").partition(OPEN)
    assert "correctness=False" in verdicts and "correctness=True" in verdicts
    assert ADVICE in block


def test_the_tool_agent_makes_its_mistake_once(llm, run_example):
    def agent(request):
        """Uses the prefix only if something in its prompt mentions it."""
        messages = request["messages"]
        if "out for delivery" in messages[-1]["content"]:
            return "It is on its way."
        number = "".join(filter(str.isdigit, messages[1]["content"]))
        told = "prefix ORD-" in json.dumps(messages)
        return Reply(tool_calls=[("track_order", {"order": "ORD-" * told + number})])

    llm.default = agent
    first, second = run_example("tool_agent.py", "m").strip().split("\n\n")
    assert first.count("Error") == 1
    assert "Error" not in second and "ORD-9082 is out for delivery" in second


@pytest.mark.filterwarnings("ignore:The embedder cannot read")
@pytest.mark.parametrize("multilingual", [False, True])
def test_chinese(multilingual, run_example, monkeypatch):
    if multilingual and not hub.has_local_extra():
        pytest.skip("needs the extra 'local'")
    monkeypatch.setattr(hub, "has_local_extra", lambda: multilingual)
    prompt = run_example("chinese.py")
    assert prompt.startswith("你是一家网店的客服。")
    assert "先查询签收人" in prompt and "取件码" in prompt and "开票" not in prompt


def test_the_sql_agent_is_corrected_once(llm, run_example):
    def model(request):
        """Knows the traps only if its system prompt shows the remedies."""
        messages = request["messages"]
        if "tools" not in request or messages[-1]["role"] == "tool":
            return "That is the revenue." if "tools" in request else "No lessons."
        told = "`SUM(amount) / 100.0`" in messages[0]["content"]
        city = messages[1]["content"][-5:-1]
        query = f"SELECT SUM(amount){' / 100.0' * told} FROM orders WHERE city = '{city}'"
        return Reply(tool_calls=[("run_sql", {"query": query + " AND deleted_at IS NULL" * told})])

    llm.default = model
    first, second = run_example("sql_agent.py", "m").strip().split("\n\n")
    assert "[[2240]]" in first and "[[40.0]]" in second


def test_a_final_reward_becomes_a_lesson(llm, run_example):
    lesson = "When asked to restart a service with open connections, call drain first."

    def model(request):
        if "tools" not in request:
            return f"- {lesson}" if "Outcome: FAILED" in request["messages"][-1]["content"] else "No lessons."
        plan = ["get_status", *["drain"] * (lesson in request["messages"][0]["content"]), "restart"]
        done = sum(message["role"] == "tool" for message in request["messages"])
        return Reply(tool_calls=[(plan[done], {"service": "it"})]) if done < len(plan) else "Done."

    llm.default = model
    lines = run_example("final_reward.py", "m").splitlines()
    assert [line.rpartition(": ")[2] for line in lines] == ["failed", "succeeded", "succeeded", lesson]


def test_the_demos_playbook_grows_and_is_corrected_without_a_model(llm):
    shown, _, prompt = demo().stdout.partition("system prompt is now")
    assert "Simulated:" in shown and shown.count("playbook   added") == 2 and "playbook   replaced" in shown
    assert "release_hold" in prompt and "swap_bike" in prompt and "send_voucher" not in prompt
    assert json.loads(demo("--json").stdout)["outcomes"] == [False, False, True, False, True]
    assert llm.requests == []


def test_the_demos_agent_does_no_better_without_its_advice(monkeypatch):
    recall = TaskMem.recall
    monkeypatch.setattr(TaskMem, "recall", lambda memory, messages: recall(memory, messages, budget=0))
    assert not any(json.loads(demo("--json").stdout)["outcomes"])


def test_the_demo_shows_a_models_rules(llm):
    rule = "When a ride is charged twice and one charge is pending, call release_hold."
    llm.default = f"- {rule}"
    shown = json.loads(demo("--model", "m", "--json").stdout)
    assert rule in shown["system_prompt"] and shown["recall"]["source"] == "distilled"
    assert len(llm.requests) == shown["outcomes"].count(False)


def test_the_demo_says_when_its_model_failed(llm):
    llm.default = 401
    result = demo("--model", "m")
    assert "quotes the runs, because m gave no usable rule" in result.stdout
    assert "401" in result.stderr


def test_the_demo_explains_what_local_needs(monkeypatch):
    monkeypatch.setattr(hub, "has_local_extra", lambda: False)
    for arguments, cure in [([], 'pip install ".[local]"'), (["a/b", "--model", "m"], "not both")]:
        result = CliRunner().invoke(app, ["demo", "--local", *arguments], catch_exceptions=False)
        assert result.exit_code and cure in result.stderr
