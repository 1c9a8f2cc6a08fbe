"""The figures of `stats` and the report, and what the report's file holds."""

import gzip
import json
import os
import random
import re

import anyio
import pytest
from click.testing import CliRunner
from fixtures import exchange

from taskmem import ChromaDB, InputError, Policy, TaskMem, Verdict
from taskmem._cli.app import app
from taskmem._core.model.messages import calls_of
from taskmem._lab.front import Candidate, Ledger, write_ledger
from taskmem._lab.holdout import Observed, compare, in_words
from taskmem._lab.report import search
from taskmem._lab.report.page import render_report
from taskmem._lab.report.survey import survey_of
from taskmem._lab.summary import summarise
from taskmem._memory import service_of
from taskmem.testing import InstantEmbed, ScriptedChat


async def data_of(memory, **options):
    page = await render_report(memory, **options)
    return json.loads(re.search('type="application/json">(.*?)</script>', page)[1])


def arm(held_out, won, lost, unjudged=0):
    ends = [True] * won + [False] * lost + [None] * unjudged
    return [Observed(held_out, end, f"{held_out}{n}") for n, end in enumerate(ends)]


@pytest.mark.parametrize(
    ("with_memory", "held_out", "finding"),
    [
        ((38, 2, 60), (60, 40, 0), "uneven"),  # The failures with memory got no feedback.
        ((60, 40, 0), (38, 2, 60), "uneven"),
        ((60, 40, 0), (10, 30, 60), "uneven"),  # The successes without it got none.
        ((38, 2, 60), (20, 20, 60), "helps"),  # Feedback is rare, but as rare in both arms.
        ((85, 5, 10), (30, 70, 0), "helps"),
        ((30, 70, 0), (85, 5, 10), "hurts"),
    ],
)
def test_there_is_no_verdict_where_uneven_judging_could_reverse_it(with_memory, held_out, finding):
    result = compare([*arm(False, *with_memory), *arm(True, *held_out)])
    assert result["finding"] == finding
    assert f"Unjudged: {with_memory[2]} with memory, {held_out[2]} held out." in in_words(result)
    assert in_words(result).startswith("No verdict") == (finding == "uneven")


def test_feedback_that_one_arms_failures_lack_does_not_make_an_effect():
    chance = random.Random(0)

    def world():
        for n in range(400):
            held, won = n % 2 == 0, chance.random() < 0.6
            yield Observed(held, won if won or held or chance.random() < 0.4 else None, str(n))

    findings = [compare(world())["finding"] for _ in range(200)]
    assert findings.count("helps") <= 10 and findings.count("uneven") > 150


async def test_a_later_comment_leaves_a_failure_and_the_chart_counts_what_the_sentence_does(make_memory):
    for n in range(5):
        await make_memory().add_messages(exchange(f"Imported {n}", "Done."), outcome=True)
    memory = make_memory(policy=Policy(retrieve={"holdout": 0.5}))
    for n in range(12):
        failed = Verdict(False, comment="Wrong queue.")
        await memory.add_messages(exchange(f"Ticket {n}", "Done."), outcome=failed, episode_id=f"run-{n}")
        await memory.feedback(f"run-{n}", Verdict(comment="They wrote again."))
    data = await data_of(memory)
    whole = data["overview"]["all"]
    assert (whole["succeeded"], whole["failed"], whole["unjudged"], whole["outside"]) == (5, 12, 0, 5)
    for line, name in (("memory", "with_memory"), ("held", "held_out")):
        assert [point[line] for point in whole["timeline"]] == [[0, whole["holdout"][name]["episodes"]]]
    assert data["file"]["episodes"][0]["ending"]["comment"] == "Wrong queue.\nThey wrote again."


async def test_only_what_was_served_is_listed_as_served(make_memory):
    memory = make_memory(chat_client=ScriptedChat("- When the printer jams, clear the rollers."))
    await memory.add_messages(exchange("The printer jams", "Clear the rollers."), verdict=True)
    recall = await memory.recall("The printer jams")
    (rule,) = recall.rules
    await memory.add_messages(exchange("Now", "Done."), served=recall, outcome=True)
    await memory.add_messages(exchange("As format 1 has it", "Done."), served=[rule.id, *rule.source_ids])
    (item,) = (await data_of(memory))["file"]["advice"]
    assert (item["key"], item["served"], item["won"], item["lost"]) == (rule.id, 2, 1, 0)
    assert (item["runs_for"], item["runs_against"]) == (1, 0)


async def test_the_figures_split_by_tag(memory):
    for n, (model, won) in enumerate([("big", True), ("big", True), ("small", False), (None, None)]):
        await memory.add_messages(
            exchange(f"Ticket {n}", "Done."), outcome=won, tags=model and {"model": model}
        )
    groups = (await summarise(memory, by="model"))["groups"]
    counts = [[group[name] for name in ("value", "succeeded", "failed", "unjudged")] for group in groups]
    assert counts == [["big", 2, 0, 0], ["small", 0, 1, 0], [None, 0, 0, 1]]
    small = await data_of(memory, tags={"model": "small"})
    assert [run["task"] for run in small["file"]["episodes"]] == ["Ticket 2"]
    assert small["overview"]["summary"]["steps"] == 1
    with pytest.raises(InputError, match="Their tags: model"):
        await summarise(memory, by="modle")
    with pytest.raises(InputError, match="Its values: big, small"):
        await summarise(memory, tags={"model": "Big"})


async def test_the_pages_of_a_search_that_stops_early_hold_each_match_once(memory, monkeypatch):
    monkeypatch.setattr(search, "_SEARCHED_AT_LEAST", 3)
    monkeypatch.setattr(search, "A_PAGE", 2)
    for n in range(10):
        prompt = {"role": "system", "content": "Mind the kettle."}
        await memory.add_messages([prompt, *exchange(f"Ticket {n}", "Done." if n % 4 == 1 else "A kettle.")])
    survey = await survey_of(service_of(memory))
    pages = [await search.find_episodes(survey, {"q": "kettle"}, page) for page in range(1, 6)]
    assert "".join(row["task"][-1] for page in pages for row in page["rows"]) == "8764320" + "951"
    assert pages[0]["more"] and (pages[-1]["more"], pages[-1]["total"]) == (False, 10)


async def test_real_runs_are_held_with_each_message_once_and_whole(memory, shared):
    with gzip.open(shared / "episodes" / "tau_airline.jsonl.gz", "rt", encoding="utf-8") as lines:
        for _, line in zip(range(8), lines, strict=False):
            await memory.add_messages(json.loads(line)["messages"])
    file = (await data_of(memory))["file"]
    assert len(file["episodes"]) == 8 and len(file["prompts"]) == 1
    for shown in file["episodes"]:
        prompt, *messages = (await memory.episode(shown["id"])).messages
        assert file["prompts"][shown["prompt"]] == prompt.content
        assert [(m["text"], len(m.get("calls", ()))) for m in shown["messages"]] == [
            (m.content, len(calls_of(m))) for m in messages
        ]


async def test_the_file_keeps_to_its_size_with_whole_episodes_and_those_that_advice_cites(memory):
    cited = await memory.add_messages(exchange("The oldest", "Wrong."), verdict=False)
    for n in range(10):
        await memory.add_messages(exchange(f"Ticket {n}", "word " * 1000 + "end"), served=cited.step_ids)
    file = (await data_of(memory, episodes=2))["file"]
    assert [run["task"] for run in file["episodes"]] == ["Ticket 9", "Ticket 8", "The oldest"]
    file = (await data_of(memory, megabytes=0.03))["file"]
    assert 2 <= file["newest"] <= 4 and len(json.dumps(file, separators=(",", ":"))) < 30_200
    assert all(run["messages"][-1]["text"].endswith("end") for run in file["episodes"][: file["newest"]])


def test_the_commands_split_by_tag_and_the_file_is_private_and_has_the_front(tmp_path):
    async def fill():
        async with TaskMem(vectorstore=ChromaDB(persist_directory=store, embedding=InstantEmbed())) as memory:
            await memory.add_messages(exchange("Ticket", "Done."), verdict=True, tags={"model": "big"})

    def run(*words):
        return CliRunner().invoke(app, [*words, "--store", store]).output

    store, out = str(tmp_path / "store"), tmp_path / "report.html"
    anyio.run(fill)
    assert "model=big: 1 episode  (1 succeeded, 0 failed, 0 unjudged)" in run("stats", "--by", "model")
    assert "right" in run("list", "--kind", "episode")
    write_ledger(f"{store}/policy.json", Ledger("inputs", [Candidate(name="g7-3", policy=Policy())]))
    out.write_text("An earlier page that anyone could read.")
    run("report", "--out", str(out), "--tag", "model=big")
    assert '"name":"g7-3"' in out.read_text(encoding="utf-8")
    assert os.name == "nt" or out.stat().st_mode & 0o777 == 0o600
