"""The replay check, with a model that refunds as its advice says, and the playbook's commands."""

import json
import re
import runpy

import anyio
import click
import pytest
from click.testing import CliRunner
from distilling import NEW, OLD, Distiller, edit
from fixtures import exchange, system

from taskmem import ChromaDB, InputError, ModelError, TaskMem, Verdict
from taskmem.testing import InstantEmbed, ScriptedChat


def answer(task, cases):
    """The real limit is 14 days."""
    days = dict(re.findall(r"## Case (\d+)\n.*? (\d+) days ago", cases))
    if "<advice>" in task:
        limit = int(found[1]) if (found := re.search(r"up to (\d+) days", task)) else 20
        return json.dumps({n: "Refund." if int(age) <= limit else "Refuse." for n, age in days.items()})
    marks = {}
    for n, text in zip(days, cases.split("## Case")[1:], strict=True):
        right = "Refund." if int(days[n]) <= 14 else "Refuse."
        marks[n] = {
            k: "right" if v == right else "wrong" for k, v in re.findall(r"^([AB]): (.*)", text, re.M)
        }
    return json.dumps(marks)


@pytest.fixture
def chat():
    return ScriptedChat(lambda messages: answer(messages[0].content, messages[1].content))


async def store_refunds(view, ages=(3, 10, 16, 18, 25, 28)):
    for age in ages:
        run = [
            system("You refund."),
            *exchange(f"Refund ann@example.com, it came {age} days ago.", "Refunded."),
        ]
        await view.add_messages(run, verdict=Verdict(age <= 14, comment=None if age <= 14 else "Too late."))


async def test_a_false_edit_is_stopped_and_a_true_one_accepted(make_memory, chat):
    shop = make_memory(chat_client=chat).scoped(project="shop")
    await store_refunds(shop)
    false = await shop.playbook.check(OLD, accept=True)
    assert (false.result, len(false.worse), false.accepted) == ("worse", 2, False)
    assert await shop.playbook.show() == []
    decide, _, judge = ("".join(m.content for m in call) for call in chat.calls)
    assert "You refund." in decide and "Too late." in judge
    assert "Too late." not in decide and "Refunded." not in decide and "ann@" not in decide + judge

    assert (await shop.playbook.check(NEW)).result == "better" and await shop.playbook.log() == []
    true = await shop.playbook.check(NEW, accept=True)
    (rule,) = await shop.playbook.show()
    assert (rule.id, rule.status, rule.check) == (true.rule_id, "approved", "better")
    assert len((await shop.playbook.check(OLD, rule=rule.id, accept=True)).worse) == 4
    assert (await shop.get(rule.id)).text == NEW
    assert (await shop.review(rule.id, "approved", "Be kind.")).check == "unchecked"


async def test_a_learned_rule_is_checked_on_runs_that_it_was_not_written_from(make_memory, chat):
    learner, memory = make_memory(chat_client=Distiller(edit("add", OLD))), make_memory(chat_client=chat)
    await store_refunds(memory, [3])
    (added,) = (await learner.learn()).changes
    assert (await memory.playbook.check(rule=added.id)).result == "unchecked" and not chat.calls
    await store_refunds(memory, [25])
    assert (await memory.playbook.check(rule=added.id)).runs == 1
    assert (await memory.get(added.id)).check == "worse"


@pytest.mark.parametrize("reply", ["I would refund.", '{"1": "Refund."}', RuntimeError("quota")])
async def test_a_failed_check_accepts_nothing(make_memory, reply):
    memory = make_memory(chat_client=ScriptedChat(reply))
    await store_refunds(memory)
    with pytest.raises(ModelError):
        await memory.playbook.check(NEW, accept=True)
    assert await memory.playbook.show() == []
    with pytest.raises(InputError, match="needs an LLM"):
        await make_memory().playbook.check(NEW)


@click.command()
def program():
    """Runs `python -m taskmem` in this process, with the arguments in `sys.argv`."""
    runpy.run_module("taskmem", run_name="__main__")


def test_the_commands_check_show_and_roll_back(tmp_path, llm, monkeypatch):
    async def fill():
        store = ChromaDB(persist_directory=tmp_path, embedding=InstantEmbed())
        async with TaskMem(vectorstore=store, chat_client=Distiller(edit("add", "Shout."))) as memory:
            await store_refunds(shop := memory.scoped(project="shop"))
            await shop.learn()

    def cli(*words):
        monkeypatch.setattr("sys.argv", ["taskmem", "playbook", *words, "--store", str(tmp_path)])
        return CliRunner().invoke(program)

    anyio.run(fill)
    monkeypatch.setenv("OPENAI_BASE_URL", llm.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    llm.default = lambda request: answer(*(each["content"] for each in request["messages"]))
    stopped = cli("check", OLD, "--accept", "--model", "m")
    assert stopped.exit_code == 1 and "worse in 2 of 6 runs" in stopped.stdout
    assert "Approved as" in cli("check", NEW, "--accept", "--model", "m").stdout
    assert "checked: better, project shop" in cli("show").stdout
    first = json.loads(cli("log", "--json").stdout)[-1]["id"]
    assert "learning, from 6 runs" in cli("log").stdout and NEW in cli("diff", first).stdout
    undo = cli("rollback", "2020-01-01").stdout.split()[-1]
    assert "Shout." not in cli("show").stdout and NEW in cli("show").stdout
    assert "Rolled back 1 rule" in cli("rollback", undo).stdout and "Shout." in cli("show").stdout
