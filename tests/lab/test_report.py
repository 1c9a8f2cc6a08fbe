"""The answers of `taskmem stats`, and what the report's file holds."""

import gzip
import json
import os
import re
from functools import partial

import anyio
import pytest
from click.testing import CliRunner
from commands import app
from distilling import ASK, NEW, OLD, Distiller, edit, playbook, store_run
from fixtures import assistant, call, exchange, result, user
from openai import AsyncOpenAI

from taskmem import ChromaDB, Condenser, LLMChatResponse, Policy, TaskMem, Verdict, with_memory
from taskmem.critics import combine, llm_judge
from taskmem.testing import InstantEmbed, ScriptedChat


class Store:
    """A folder that is filled through the library, and read through the command line."""

    def __init__(self, folder):
        self.folder = folder

    def open(self, **options):
        return TaskMem(
            vectorstore=ChromaDB(persist_directory=self.folder, embedding=InstantEmbed()), **options
        )

    async def run(self, *words):
        invoke = partial(CliRunner().invoke, app, [*words, "--store", str(self.folder)])
        return (await anyio.to_thread.run_sync(invoke)).output

    async def stats(self, *words):
        return json.loads(await self.run("stats", "--json", *words))

    async def page(self, *words):
        page = await self.run("report", "--out", "-", *words)
        return json.loads(re.search('type="application/json">(.*?)</script>', page)[1])


@pytest.fixture
def folder(tmp_path):
    return Store(tmp_path / "store")


async def test_mistakes_are_counted_by_rule_before_and_after_it_was_served(folder):
    chat = Distiller(edit("add", OLD, broken_by=[1]), edit("add", NEW, broken_by=[1, 2, 3]))
    async with folder.open(chat_client=chat) as memory:
        for _ in range(4):
            await store_run(memory)
        await memory.learn()
        served = await memory.recall(ASK)
        await store_run(memory, served=served, episode_id="again")
        chat.will(edit("confirm", rules=[NEW], broken_by=[1]))
        await memory.learn()
        for outcome in (True, True, None, False):
            await store_run(memory, outcome, served=served)
        await store_run(memory.scoped(project="another"), True)
    new, old, unexplained = (await folder.stats())["mistakes"]
    assert (new["text"], new["failed"], new["episodes"][0]) == (NEW, 4, "again")
    assert new["before"] == {"failed": 3, "unread": 0, "runs": 4}
    assert new["after"] == {"failed": 1, "unread": 1, "runs": 4}
    assert (old["text"], old["before"]["failed"], old["after"]["failed"]) == (OLD, 1, 0)
    assert (unexplained["rule"], unexplained["failed"], unexplained["unread"]) == (None, 2, 1)

    printed, answers = await folder.run("stats"), (await folder.page())["overview"]["answers"]
    assert (
        "before: 3 of 4 (75%); after: 1 of 4 (25%), 1 failure unread" in printed
        and "no experiment" in printed
    )
    for answer in answers.values():
        facts = [text for item in answer["items"] for text in (item["text"], *item["facts"])]
        assert all(text in printed for text in (answer["title"], *answer["said"], *facts, answer["caveat"]))


async def test_a_rule_that_a_rejection_withholds_says_so_and_others_stay_learned(folder):
    async with folder.open(chat_client=Distiller(edit("add", OLD), edit("add", NEW))) as memory:
        for name in ("ann", "bob"):
            await store_run(memory.scoped(name))
        await memory.learn()
        await memory.review((await playbook(memory.scoped("ann")))[OLD].id, "rejected")
        served = (await memory.scoped("bob").recall(ASK)).text
    assert NEW in served and OLD not in served
    for view in ([], ["--user", "bob"]):
        rules = (await folder.stats(*view))["playbook"]["rules"]
        assert {r["text"]: r["status"] for r in rules if r["user"] == "bob"} == {
            OLD: "withheld",
            NEW: "learned",
        }
        waiting = [item["id"] for item in (await folder.page(*view))["overview"]["advice"] if item["waiting"]]
        listed = json.loads(await folder.run("review", "--json", *view))
        assert sorted(waiting) == sorted(each["rule"]["id"] for each in listed)
        assert {each["rule"]["text"] for each in listed} == {NEW}


async def test_the_holdout_counts_verdicts_on_any_step_and_says_how_many_runs_it_lacks(folder):
    async with folder.open(policy=Policy(retrieve={"holdout": 0.5})) as memory:
        await memory.remember("Look the order up by its number.", pinned=True)
        for n in range(60):
            name, history = (
                f"run-{n}",
                [user(f"Where is order {n}?"), call("look_up", order=n), result("Found.")],
            )
            has_advice = (await memory.recall(history[:1], episode_id=name)).text
            await memory.add_messages(history, episode_id=name, verdict=None if has_advice else False)
            await memory.add_messages([*history, assistant("Here.")], episode_id=name, outcome=n < 12 or None)
    holdout = (await folder.stats())["holdout"]
    assert (holdout["steps"]["finding"], holdout["steps"]["difference"]) == ("helps", 1)
    fewest = min(holdout[arm]["episodes"] for arm in ("with_memory", "held_out"))
    assert (holdout["finding"], holdout["runs_needed"]) == ("too_few", round(60 * 20 / fewest - 60))
    assert re.search(
        r"about [\d,]+ more runs.*\n.*By verdicts on steps. Memory helps", await folder.run("stats")
    )


async def test_every_call_of_memorys_own_is_counted_once_by_its_purpose(folder, llm):
    def answering(text, tokens):
        return ScriptedChat(LLMChatResponse(text, "stop", tokens, 1))

    critic = combine(llm_judge(answering('{"correct": false, "comment": "Too late."}', 10)))
    async with folder.open(eval_func=critic, chat_client=answering(f"- {NEW}", 1000)) as memory:
        for _ in range(3):
            await store_run(memory, None)
        await memory.learn()
    replayed = ScriptedChat(json.dumps({str(n): "Refund it." for n in range(1, 4)}))
    async with folder.open(chat_client=replayed) as memory:
        await memory.playbook.check(OLD)
        history = [message for n in range(30) for message in exchange(f"Question {n}", "word " * 40)]
        summariser = answering("They talked.", 100)
        await Condenser(summariser, max_tokens=1200, memory=memory).condense([*history, user("And now?")])
    async with (
        folder.open(chat_client=answering("NONE", 7)) as memory,
        AsyncOpenAI(base_url=llm.url, api_key="k") as sdk,
    ):
        client = with_memory(sdk, memory, user_id="ann", extract="background")
        await client.chat.completions.create(model="m", messages=[user("I always travel by train.")])
        await client.flush()
    cost = (await folder.stats())["cost"]
    figures = {name: (each["calls"], each["input_tokens"]) for name, each in cost["purposes"].items()}
    calls = len(summariser.calls)
    assert figures.pop("check")[0] == len(replayed.calls) == cost["purposes"]["check"]["estimated"] == 3
    assert figures == {
        "critic": (3, 30),
        "distiller": (1, 1000),
        "condenser": (calls, 100 * calls),
        "notes": (1, 7),
    }
    assert cost["calls"] == 8 + calls and cost["calls_per_run"] == cost["calls"] / cost["runs"]
    await folder.run("erase", "--user", "ann", "--yes")
    assert "notes" not in (await folder.stats())["cost"]["purposes"]


async def test_a_pick_costs_its_recall_no_write_and_an_erased_user_is_not_named_again(folder):
    async with folder.open(
        chat_client=ScriptedChat("1"), policy=Policy(retrieve={"strategy": "llm"})
    ) as memory:
        for n in range(3):
            await store_run(memory, None, verdict=Verdict(False, comment=f"Call desk {n}."))
        for name in ("ann", "bob"):
            await memory.scoped(name).recall(ASK)
        assert (await folder.stats())["cost"]["calls"] == 0
        await memory.erase("bob")
    assert (await folder.stats())["cost"]["purposes"]["pick"]["calls"] == 1
    assert "bob" not in await folder.run("export")


async def test_advice_is_counted_however_the_run_got_it(folder, llm):
    async with folder.open() as memory, AsyncOpenAI(base_url=llm.url, api_key="k") as sdk:
        await memory.remember("Be exact about amounts.", pinned=True)
        recall = await memory.recall("One")
        await memory.add_messages(exchange("One", "Done."))
        await memory.add_messages([*exchange("Two", "Which?"), *exchange("This", "Done.")], served=recall)
        prompt = await memory.retrieval_update([user("Three")])
        client = with_memory(sdk, memory)
        await client.chat.completions.create(model="m", messages=[user("Four")])
        await client.flush()
    async with folder.open() as memory:
        await memory.add_messages([*prompt, assistant("Done.")])
        await memory.add_messages(exchange("Without advice", "Done."))
    size = recall.tokens
    assert (await folder.stats())["cost"]["advice"] == {
        "runs": 4,
        "tokens": 4 * size,
        "tokens_per_run": size,
        "tokens_sent": 5 * size,
    }


async def test_the_figures_split_by_tag(folder):
    async with folder.open() as memory:
        for model, won in [("big", True), ("big", True), ("small", False), (None, None)]:
            await store_run(memory, won, tags=model and {"model": model})
    groups = (await folder.stats("--by", "model"))["groups"]
    counts = [[group[name] for name in ("value", "succeeded", "failed", "unjudged")] for group in groups]
    assert counts == [["big", 2, 0, 0], ["small", 0, 1, 0], [None, 0, 0, 1]]
    assert "model=big: 2 episodes (2 succeeded" in await folder.run("stats", "--by", "model")
    assert (await folder.stats("--tag", "model=big"))["mistakes"] == []
    assert [run["outcome"] for run in (await folder.page("--tag", "model=small"))["file"]["runs"]] == [
        "failure"
    ]
    assert "Their tags: model" in await folder.run("stats", "--by", "modle")
    assert "Its values: big, small" in await folder.run("stats", "--tag", "model=Big")


async def test_real_runs_are_held_with_each_message_once_and_whole(folder, shared):
    async with folder.open() as memory:
        with gzip.open(shared / "episodes" / "tau_airline.jsonl.gz", "rt", encoding="utf-8") as lines:
            for _, line in zip(range(8), lines, strict=False):
                await memory.add_messages(json.loads(line)["messages"])
        file = (await folder.page())["file"]
        assert len(file["runs"]) == 8 and len(file["prompts"]) == 1
        for shown in file["runs"]:
            texts = [file["prompts"][shown["prompt"]], *(message["text"] for message in shown["messages"])]
            assert texts == [message.content for message in (await memory.episode(shown["id"])).messages]


async def test_the_file_is_private_and_keeps_to_its_size_with_whole_runs(folder, tmp_path):
    async with folder.open() as memory:
        await memory.add_messages(
            exchange("The oldest", "Wrong."), verdict=Verdict(False, comment="Ask first.")
        )
        for n in range(10):
            await memory.add_messages(exchange(f"Ticket {n}", "word " * 1000 + "end"))
    runs = (await folder.page("--episodes", "2"))["file"]["runs"]
    assert [run["task"] for run in runs] == ["Ticket 9", "Ticket 8", "The oldest"]
    runs = (await folder.page("--megabytes", "0.02"))["file"]["runs"]
    assert len(json.dumps(runs, separators=(",", ":"))) < 20_100
    assert [run["messages"][-1]["text"][-3:] for run in runs[:3]] == ["end"] * 3
    (out := tmp_path / "report.html").write_text("An earlier page that anyone could read.")
    await folder.run("report", "--out", str(out))
    assert os.name == "nt" or out.stat().st_mode & 0o777 == 0o600
