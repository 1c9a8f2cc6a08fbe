"""With no LLM, a recall shows what runs state: a won run's calls, a lost run whole, and real repairs."""

import pytest
from fixtures import assistant, call, exchange, result, shell, user

from taskmem import AssistantMessage, Policy, ToolCall, ToolMessage, Verdict, read_result
from taskmem.testing import ScriptedChat

ASK = "Publish the docs site."


def sql(query, answer):
    return [call("run_sql", query=query), result(answer)]


def flagged(command, output, is_error):
    made = ToolCall("bash", f'{{"command": "{command}"}}', "c")
    return [AssistantMessage(tool_calls=[made]), ToolMessage(output, "c", is_error=is_error)]


async def after(memory, *turns, **judged):
    """Store a run with these turns, and recall for its request."""
    await memory.add_messages([user(ASK), *turns, assistant("Done.")], **judged)
    return await memory.recall(ASK)


def commands(steps):
    return [step.action.split('"')[3] for step in steps]


async def test_what_nobody_judged_is_not_advice(memory):
    recall = await after(memory.scoped("ann"), *shell("make html"), *shell("make upload"))
    assert (recall.text, recall.steps, recall.plan) == ("", [], [])


async def test_a_plan_is_what_worked_in_order_and_what_is_still_to_come(memory):
    turns = [*shell("git pull"), *shell("tox", "Error: no rule"), *shell("make html"), *shell("make upload")]
    recall = await after(memory, *turns, outcome=True)
    assert commands(recall.plan) == ["git pull", "make html", "make upload"]
    assert recall.text.index("git pull") < recall.text.index("make html") < recall.text.index("make upload")
    assert "tox" not in recall.text and "Done." not in recall.text
    assert commands((await memory.recall([user(ASK), *turns[:2]])).plan) == ["make html", "make upload"]


async def test_a_won_run_of_another_task_is_not_advice(memory):
    await after(memory, *shell("ls", "README.md src"), *shell("make upload"), outcome=True)
    assert (
        await memory.recall([user("Rename the billing module."), *shell("ls", "README.md src")])
    ).text == ""


async def test_a_plan_goes_with_its_run_when_the_llm_picks_others(memory, make_memory):
    await memory.add_messages([user(f"{ASK} Be quick."), *shell("make fast")], verdict=False)
    await after(memory, *shell("make html"), *shell("make upload"), outcome=True)
    for reply, plan in (("1", ["make html", "make upload"]), ("2", [])):
        picking = make_memory(chat_client=ScriptedChat(reply), policy=Policy(retrieve={"strategy": "llm"}))
        assert commands((await picking.recall(ASK)).plan) == plan


@pytest.mark.parametrize("tools", [("get_seat_map", "book_seat"), ("seat_map", "check_in_passenger")])
async def test_a_lost_run_is_shown_whole_whatever_its_tools_are_called(memory, tools):
    turns = [message for name in tools for message in (call(name), result("ok"))]
    (rule,) = (await after(memory, *turns, outcome=(False, 0, "It was an aisle seat."))).rules
    shown = f"A run that failed did: {tools[0]}({{}}) → then: {tools[1]}({{}}) (It was an aisle seat.)"
    assert rule.text.endswith(shown)


@pytest.mark.parametrize("reply", ["We do not give refunds.", "We do not give refunds"])
async def test_a_lost_chat_is_shown_however_its_reply_ends(memory, reply):
    ann, opening = memory.scoped("ann"), exchange("I was charged twice for my plan", "Which account is it?")
    await ann.add_messages([*opening, *exchange("The family one, billed monthly", reply)], outcome=False)
    assert reply in (await ann.recall([*opening, user("The family one, billed monthly")])).text


@pytest.mark.parametrize("answer", ["No, that's all. It works now!", "That's incorrect.", "还是不行"])
async def test_no_verdict_is_guessed_from_what_the_user_says_next(memory, answer):
    recall = await after(memory.scoped("ann"), assistant("Press Publish."), user(answer), outcome=True)
    assert "a successful run did: Press Publish." in recall.text and "failed" not in recall.text


@pytest.mark.parametrize("output", ['{"status": "done", "rows": 9100, "errors": 3}', "ERROR: card declined"])
async def test_a_record_about_errors_is_no_failed_call(memory, output):
    recall = await after(memory, *flagged("tail log", output, False), outcome=True)
    assert commands(recall.plan) == ["tail log"] and "failed" not in recall.text


@pytest.mark.parametrize(
    "output",
    ["Wall time: 0.2 seconds\nProcess exited with code 2\nOutput:\nno flag", "no flag\nExit Code: 2"],
)
async def test_a_stated_exit_code_overrides_the_flag(memory, output):
    recall = await after(memory, *flagged("ship --prod", output, False), *shell("ship -e live"), outcome=True)
    assert commands(recall.plan) == ["ship -e live"]


async def test_an_application_can_read_results_its_own_way(make_memory):
    memory = make_memory(read_result=lambda r: "faulty" if r.content.startswith("NOK") else read_result(r))
    recall = await after(memory, *shell("ship docs --prod", "NOK no prod"), *shell("ship docs --live"))
    assert "NOK no prod" in recall.text and "--live" in recall.text.partition("What worked next")[2]


@pytest.mark.parametrize("output", ["Error: connection to 'docs' timed out", "HTTP 503 Service Unavailable"])
async def test_an_outage_says_nothing_about_a_call(memory, output):
    before = await after(memory, *shell("ship docs"), outcome=True)
    await memory.add_messages(
        [user(f"{ASK} Now."), *shell("ship docs", output), assistant("No.")], outcome=False
    )
    assert "a successful run did" in before.text and (await memory.recall(ASK)).text == before.text


@pytest.mark.parametrize("is_error", [False, True])
@pytest.mark.parametrize("outcome", [None, True])
async def test_neither_a_refused_call_nor_the_way_round_it_is_served(memory, is_error, outcome):
    refused = flagged("rm -rf build dist", "The user declined this command. Ask first.", is_error)
    recall = await after(memory, *shell("du -s"), *refused, *shell("rm -r build dist"), outcome=outcome)
    assert "build dist" not in recall.text and ("du -s" in recall.text) == bool(outcome)


@pytest.mark.parametrize(
    "later",
    [
        shell("git status", "nothing to commit"),
        [*shell("sed -i s/a/b/ conf.py"), *shell("make upload-docs")],
        shell("make upload-docs --retry", "Error: credentials expired"),
        [*shell("make upload-logo"), *shell("sed -i s/a/b/ conf.py"), *shell("make upload-docs")],
    ],
    ids=["another job", "the same call after an edit", "another failure", "a like call in between"],
)
async def test_a_call_that_did_not_mend_the_failed_one_is_no_repair(memory, later):
    recall = await after(
        memory, *shell("make upload-docs", "Error: credentials expired"), *later, outcome=False
    )
    assert "upload-docs" in recall.text and "What worked next" not in recall.text


@pytest.mark.parametrize(
    ("failed", "error", "look", "repair"),
    [
        ("pytest", "bash: pytest: command not found", "which pytest", "uv run pytest"),
        ("ship docs", "Error: no target, try --help", "ship docs --help", "ship docs --live"),
        ("pytest tests/test_a.py", "Error: tests/test_a.py failed", "cat tests/test_a.py", None),
        ("cd app && python build.py", "KeyError: 'x'", "cd app && git diff build.py", None),
    ],
)
async def test_a_command_that_only_looks_into_a_failure_is_no_repair(memory, failed, error, look, repair):
    recall = await after(memory, *shell(failed, error), *shell(look), *(shell(repair) if repair else ()))
    assert look not in recall.text and (repair in recall.text if repair else not recall.text)


@pytest.mark.parametrize(
    "repair", ["python3 build.py", "PYTHONPATH=. python build.py", "uv run python build.py"]
)
async def test_a_repair_may_start_the_same_program_in_another_way(memory, repair):
    recall = await after(memory, *shell("python build.py", "ImportError: app"), *shell(repair))
    assert repair in recall.text.partition("What worked next")[2]


async def test_a_repair_is_served_to_another_task_that_meets_its_error(memory):
    failed = shell("pip instal requests", 'ERROR: unknown command "instal"')
    await after(memory, *failed, *shell("pip install requests"))
    asked = [user("Rename the billing module."), *failed]
    assert (await memory.recall(asked[:1])).text == ""
    assert "pip install requests" in (await memory.recall(asked)).text


async def test_a_preamble_and_a_vague_follow_up_make_nothing_alike(memory):
    preamble = "You are a support agent for Acme. Answer the customer politely and briefly.\n\nCustomer: "
    for asked in ("My printer has a paper jam.", "My phone has no signal.", "I was charged twice."):
        await memory.add_messages(exchange(preamble + asked, "Sorry."), verdict=Verdict(False, comment=asked))
    assert (await memory.recall(preamble + "Suggest a soup recipe.")).steps == []
    assert len((await memory.recall(preamble + "There is a paper jam in my printer.")).steps) == 1
    laptop = [*exchange("Which laptop should I buy?", "Several."), *exchange("What do you suggest?", "Any.")]
    await memory.add_messages(laptop, verdict=(False, 0, "Ask for a budget."))
    dinner = [*exchange("Plan a dinner party.", "Thai or Greek."), user("What do you suggest?")]
    assert (await memory.recall(laptop[:3])).steps and (await memory.recall(dinner)).steps == []


async def test_a_case_that_differs_by_an_amount_overrules_no_correction(memory):
    asked = "Please refund my order of the garden table, I bought it {} days ago and it is still in the box."
    await memory.add_messages(
        exchange(asked.format(90), "Refunded."), verdict=(False, 0, "Not after 30 days.")
    )
    await memory.add_messages(exchange(asked.format(5), "Refunded."), verdict=True)
    assert "Not after 30 days." in (await memory.recall("Refund a garden table bought 90 days ago.")).text


async def test_an_error_that_names_a_column_withholds_its_uses_and_brings_its_repair(memory):
    old = [user("Total revenue in March?"), *sql("SELECT SUM(amount) FROM orders", "7")]
    await memory.add_messages(old, verdict=True)
    failing = sql("SELECT SUM(amount) FROM orders o", "Error: no such column: amount")
    await memory.add_messages(
        [user("Total revenue in April?"), *failing, *sql("SELECT SUM(gross) FROM orders", "8")]
    )
    text = (await memory.recall("Total revenue in May?")).text
    assert "this worked" not in text and "What worked next" in text and "SUM(gross)" in text


async def test_a_later_steps_correction_is_in_the_opening_block_whatever_else_is_known(memory):
    for n in range(9):
        history = [user(f"Total revenue in week {n}?"), call("list_tables"), result("orders(amount)")]
        history += sql(f"SELECT SUM(amount){' / 100.0' * bool(n)} FROM orders WHERE week = {n}", "7")
        await memory.add_messages(history, verdict=bool(n) or (False, 0, "amount is in cents."))
        await memory.add_messages([*history, assistant("It was 7.")], outcome=bool(n))
    text = (await memory.recall("Total revenue in May?")).text
    assert "amount is in cents." in text and "/ 100.0" in text


async def test_a_call_that_has_since_worked_is_not_served_as_failing(memory):
    start = [user("Save the report."), call("write", path="out/report.txt")]
    await memory.add_messages([*start, result("Error: no folder")], verdict=False, episode_id="a")
    await memory.add_messages([*start, result("Saved.")], outcome=True, episode_id="b")
    text = (await memory.recall("Save the report.")).text
    assert "write" in text and "failed" not in text


async def test_a_quoted_score_shows_its_scale(memory):
    await memory.add_messages(
        [user("Where is my parcel?"), call("track")], verdict=Verdict(score=1, out_of=5)
    )
    assert "(score 1/5)" in (await memory.recall("Where is my parcel?")).text
