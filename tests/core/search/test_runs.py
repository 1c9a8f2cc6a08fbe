"""With no LLM, a recall shows what runs really teach: plans, consequences, repairs and honest blame."""

from fixtures import assistant, call, exchange, result, user

from taskmem import Policy, Verdict
from taskmem.testing import ScriptedChat


def game(*turns):
    """Observations and commands in turn."""
    return [(assistant if at % 2 else user)(text) for at, text in enumerate(turns)]


def sql(query, answer):
    return [call("run_sql", query=query), result(answer)]


async def test_a_plan_is_in_order_and_leaves_out_errors_and_loops(memory):
    steps = [
        ("make tset", "Error: no rule"),
        ("make test", "ok"),
        ("make test", "ok"),
        ("make build", "ok"),
        ("make publish", "ok"),
    ]
    history = [
        user("Release version 2."),
        *(m for line, out in steps for m in (call("shell", line=line), result(out))),
    ]
    await memory.add_messages(
        [user("Release version 2."), call("shell", line="git pull"), result("new"), *history[1:]],
        outcome=True,
    )
    recall = await memory.recall("Release version 3.")
    assert [step.action.split('"')[3] for step in recall.plan] == [
        "git pull",
        "make test",
        "make build",
        "make publish",
    ]
    assert recall.text.index("git pull") < recall.text.index("make build") < recall.text.index("make publish")


async def test_a_loop_leaves_what_a_later_command_needs_and_the_way_back(memory):
    held = ("take coat", "You hold the coat.")
    turns = ("Tidy the hall.", *held, "open closet", "The closet is open.", "open box", "The box is open.")
    turns += ("drop coat", "It falls.", *held, "put coat in closet", "You win.")
    await memory.add_messages(game(*turns), outcome=True)
    plan = (await memory.recall("Tidy the hall.")).plan
    assert [step.action for step in plan] == ["take coat", "open closet", "put coat in closet"]
    for at, advised in ((3, "open closet"), (9, "take coat"), (11, "put coat in closet")):
        asked = game("Tidy the hall with its closet.", *turns[1:at])
        assert (await memory.recall(asked)).steps[0].action == advised


async def test_a_run_that_follows_a_plan_is_led_past_the_detour_and_not_into_another_task(memory):
    held = ("take skirt", "You hold the skirt.")
    strayed = (
        "Tidy the skirt.",
        *held,
        "drop skirt",
        "It falls.",
        "open closet",
        "The closet is open.",
        *held,
    )
    await memory.add_messages(game(*strayed, "put skirt in closet", "You win."), outcome=True)
    await memory.add_messages(game("Tidy the wet skirt.", *held, "wring skirt", "You win."), outcome=True)
    recall = await memory.recall(game("Tidy the skirt.", *held))
    assert [step.action for step in recall.steps] == ["open closet"]
    assert [step.action for step in recall.plan] == ["open closet", "put skirt in closet"]


async def test_a_plan_goes_with_its_step_when_the_llm_picks_others(make_memory):
    memory = make_memory()
    for task, command in (("Tidy the hall now.", "take coat"), ("Tidy the big old hall.", "open box")):
        await memory.add_messages(game(task, command, "Done.", "rest", "Won."), outcome=True)
    for reply, plan in (("1", ["take coat", "rest"]), ("2", [])):
        picking = make_memory(chat_client=ScriptedChat(reply), policy=Policy(retrieve={"strategy": "llm"}))
        assert [step.action for step in (await picking.recall("Tidy the hall.")).plan] == plan


async def test_a_lost_runs_commands_warn_in_its_own_task_until_a_run_wins_from_there(memory):
    def held(task, thing="coat"):
        return (task, f"take {thing}", f"You hold the {thing}.")

    async def advice(*turns):
        return [step.action for step in (await memory.recall(game(*turns))).steps]

    await memory.add_messages(game(*held("Tidy up."), "drop coat", "Thud.", "wait", "Late."), outcome=False)
    await memory.add_messages(game(*held("Tidy up.", "red coat"), "wear red coat", "Won."), outcome=True)
    assert {"drop coat", "wear red coat"} <= set(await advice(*held("Tidy up.")))
    assert "drop coat" not in await advice(*held("Tidy up now."))
    await memory.add_messages(game(*held("Tidy up."), "hang coat", "Won."), outcome=True)
    assert await advice(*held("Tidy up.")) == ["hang coat"]
    await memory.add_messages(game(*held("Tidy up."), "burn coat", "You lose."), outcome=False)
    assert await advice(*held("Tidy up.")) == ["hang coat", "burn coat"]


async def test_a_task_that_was_won_is_not_shown_what_other_tasks_did_after_the_same_observation(memory):
    def opened(thing):
        return (f"Tidy the {thing}.", f"take {thing}", f"You hold the {thing}.", "open box", "It is empty.")

    await memory.add_messages(game(*opened("cup"), "put cup in box", "Won."), outcome=True)
    await memory.add_messages(game(*opened("ham"), "open fridge", "Won."), outcome=True)
    await memory.add_messages(game(*opened("pen"), "close box", "Time is up."), outcome=False)
    for thing, advised in (
        ("cup", {"put cup in box"}),
        ("mug", {"put cup in box", "open fridge", "close box"}),
    ):
        assert {step.action for step in (await memory.recall(game(*opened(thing)))).steps} == advised


async def test_a_task_that_opens_alike_and_turns_out_otherwise_is_another_task(memory):
    def read(task, way):
        return (task, "read recipe", f"{way} the banana.", "take banana", "You take the banana.")

    await memory.add_messages(game(*read("Cook.", "Fry"), "use stove", "Won."), outcome=True)
    await memory.add_messages(game(*read("Cook now.", "Roast"), "use oven", "Won."), outcome=True)
    assert (await memory.recall(game(*read("Cook.", "Roast")))).steps[0].action == "use oven"


async def test_a_quote_names_its_task_only_where_it_is_another(memory):
    await memory.add_messages(game("Tidy up.", "take coat", "You hold it.", "hang coat"), outcome=True)
    assert "Tidy up." not in (await memory.recall(game("Tidy up.", "get coat", "You hold it."))).text
    assert "Tidy up." in (await memory.recall(game("Tidy the hall.", "get coat", "You hold it."))).text


async def test_what_was_read_a_turn_earlier_decides_and_is_shown(memory):
    for way, place in (("Fry", "stove"), ("Roast", "oven")):
        turns = (
            "Cook.",
            "read recipe",
            f"One banana. {way} it well. Serve.",
            "take banana",
            "You take the banana.",
        )
        await memory.add_messages(game(*turns, f"cook in {place}", "You win."), outcome=True)
    for way, place in (("Fry", "stove"), ("Roast", "oven")):
        asked = game(
            "Cook now.",
            "read recipe",
            f"One banana. {way} it well. Serve.",
            "take banana",
            "You take the banana.",
        )
        first = (await memory.recall(asked)).rules[0].text
        assert place in first and f"{way} it well" in first


async def test_a_lost_run_blames_its_culprit_and_shows_the_consequence(memory):
    await memory.add_messages(
        game("You hold a banana.", "roast banana", "The recipe said fry. You lose."), outcome=False
    )
    assert "The recipe said fry" in (await memory.recall("You hold a banana.")).text
    run = [user("Refund order 7."), call("get_order"), result("{}"), call("refund_order"), result("sent")]
    await memory.add_messages(run, outcome=False)
    text = (await memory.recall([user("Refund order 8."), *run[1:3]])).text
    assert "take care" in text and "refund_order" in text and "get_order" not in text


async def test_a_step_that_won_and_lost_shows_its_record(memory):
    for n in range(10):
        run = [user("Refund order 7."), call("get_order"), result("{}"), assistant(f"Refunded {n}.")]
        await memory.add_messages(run, outcome=n > 0, episode_id=str(n))
    assert "9 of the 10 runs" in (await memory.recall("Refund order 8.")).text


async def test_a_refuted_guess_is_not_what_the_won_run_did(memory):
    run = game(
        "Search returns nothing, why?", "The index is broken.", "No, my parser was wrong.", "Fix the parser."
    )
    await memory.add_messages(run, outcome=True)
    first = (await memory.recall("Why does search return nothing?")).rules[0].text
    assert "This failed: The index is broken." in first and "parser was wrong" in first


async def test_a_preamble_and_a_vague_follow_up_make_nothing_alike(memory):
    preamble = "You are a support agent for Acme. Answer the customer politely and briefly.\n\nCustomer: "
    for asked in ("My printer has a paper jam.", "My phone has no signal.", "I was charged twice."):
        await memory.add_messages(exchange(preamble + asked, "Sorry."), verdict=Verdict(False, comment=asked))
    assert (await memory.recall(preamble + "Suggest a soup recipe.")).steps == []
    assert len((await memory.recall(preamble + "There is a paper jam in my printer.")).steps) == 1
    await memory.add_messages(
        game("Which laptop should I buy?", "Several.", "What do you suggest?", "A cheap one."), verdict=False
    )
    assert (
        await memory.recall(game("Plan a dinner party.", "Thai or Greek.", "What do you suggest?"))
    ).steps == []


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


async def test_an_opening_gets_the_plan_from_its_start_and_no_old_answer(memory):
    calls = [m for name in ("get_status", "drain", "restart_service") for m in (call(name), result("fine"))]
    await memory.add_messages(
        [user("Restart the search service."), *calls, assistant("All is up.")], outcome=True
    )
    recall = await memory.recall("Restart the billing service.")
    assert [step.tools for step in recall.plan][:3] == [("get_status",), ("drain",), ("restart_service",)]
    assert len(recall.rules) == 1 and "All is up" not in recall.text


async def test_the_won_run_of_this_very_task_leads_whatever_shorter_runs_did_elsewhere(memory):
    long = [turn for n in range(9) for turn in (f"walk to room {n}", f"You reach room {n}.")]
    await memory.add_messages(game("You stand in the big red hall with a locked chest.", *long), outcome=True)
    await memory.add_messages(
        game("You stand in the big old hall with a locked chest.", "open chest", "Won."), outcome=True
    )
    recall = await memory.recall("You stand in the big red hall with a locked chest.")
    assert [step.action for step in recall.steps] == ["walk to room 0", "open chest"]
