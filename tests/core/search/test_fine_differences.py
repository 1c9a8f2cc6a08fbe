"""What little differs is often the lesson, whether the agent writes prose, Chinese, Python or shell."""

import pytest
from fixtures import assistant, exchange, shell, user

from taskmem import ChromaDB, Policy, TaskMem, Verdict
from taskmem.testing import InstantEmbed, ScriptedChat


def quick(**options):
    """One person's memory, which shows them their own words."""
    policy = Policy(retrieve={"mask": "never"})
    return TaskMem(vectorstore=ChromaDB(embedding=InstantEmbed()), policy=policy, **options)


@pytest.mark.parametrize(
    ("lesson", "one", "other"),
    [
        ("Before you deploy the billing service to the cluster, restart the {}.", "worker", "gateway"),
        ("Before you deploy the billing service to the cluster, run `ls {} build`.", "-r", "-R"),
        ("Before you deploy the billing service, copy the data from {}.", "disk to cloud", "cloud to disk"),
        ("在 deploy billing service 到集群之前，一定要先重新启动对应的{}进程。", "网关", "调度"),
    ],
)
async def test_lessons_that_differ_in_one_word_are_both_served(lesson, one, other):
    lessons = [lesson.format(one), lesson.format(other)]
    async with quick(chat_client=ScriptedChat([f"- {text} [1]" for text in lessons])) as memory:
        for number, text in enumerate(lessons):
            history = [user("Deploy the billing service."), *shell(f"./ship {number}"), assistant("Done.")]
            await memory.add_messages(history, outcome=(False, 0, text))
            await memory.learn()
        rules = (await memory.recall("Deploy the billing service now.")).rules
    assert {rule.text for rule in rules if rule.id[0] == "r"} == set(lessons)


async def test_corrections_that_differ_in_one_word_are_both_served():
    said = "The travel policy says that flights on this route must be booked in {} class."
    ask = "Please book me a flight from London to {} next week for the sales meeting"
    async with quick() as memory:
        for city, cabin in (("Paris", "economy"), ("Sydney", "premium")):
            verdict = Verdict(False, 0, said.format(cabin))
            await memory.add_messages(exchange(ask.format(city), "Booked."), verdict=verdict)
        text = (await memory.recall("Book me a flight from London for the sales meeting")).text
    assert "economy" in text and "premium" in text


@pytest.mark.parametrize(
    ("ask", "wrong", "right"),
    [
        (
            "Please refund my garden table, I bought it {} days ago and it is still in the box.",
            "ninety",
            "five",
        ),
        ("Please run the schema migration for the billing service on the {} cluster today.", "live", "test"),
        ("请帮我退掉那张花园桌子的订单，我是{}天前买的，现在还没有拆开包装。", "九十", "五"),
    ],
)
async def test_a_success_in_another_case_does_not_hide_a_correction(ask, wrong, right):
    async with quick() as memory:
        await memory.add_messages(exchange(ask.format(wrong), "Done."), verdict=(False, 0, "Ask a manager."))
        await memory.add_messages(exchange(ask.format(right), "Done."), verdict=True)
        assert "Ask a manager." in (await memory.recall("Hi. " + ask.format(wrong))).text


async def test_an_amount_in_a_tool_result_tells_two_cases_apart():
    def seen(days):
        order = f'{{"item": "garden table", "status": "delivered", "age_in_days": {days}}}'
        return [user("Please refund my garden table, it is still in the box."), *shell("order", order)]

    async with quick() as memory:
        await memory.add_messages([*seen(90), assistant("Done.")], verdict=(False, 0, "Ask a manager."))
        await memory.add_messages([*seen(5), assistant("Done.")], verdict=True)
        assert "Ask a manager." in (await memory.recall(seen(85))).text


async def test_rules_that_differ_in_the_case_of_a_flag_are_both_kept():
    fixed, same = "Run `chmod -R 755 /srv/www`.", "Run `chmod -r 755 /srv/www`."
    async with quick(chat_client=ScriptedChat(f"- {fixed} [1]\n- {same} [1]")) as memory:
        history = [user("Open up the web folder."), *shell("chmod -r 755 /srv/www")]
        await memory.add_messages(history, verdict=(False, 0, "It must recurse."))
        assert {fixed, same} <= {rule.text for rule in (await memory.recall("Open up the web folder.")).rules}


@pytest.mark.parametrize("code", ["def half(x):\n    # the first\n    return x[0] / 2", "cd docs\nmake html"])
@pytest.mark.parametrize("form", ["{}", "Use this:\n```\n{}\n```", None])
async def test_code_keeps_its_lines_in_a_correction_and_in_an_action(code, form):
    answer, verdict = ("pass", (False, 0, form.format(code))) if form else (code, True)
    async with quick() as memory:
        await memory.add_messages(exchange("Write the usual snippet.", answer), verdict=verdict)
        assert f"\n{code}\n" in (await memory.recall("Write the usual snippet again.")).text


@pytest.mark.parametrize(
    "rule", ["For the script's input path, use sys.argv[1]", "For the path, use paths[0]."]
)
async def test_an_index_at_the_end_of_a_rule_is_no_citation(rule):
    async with quick(chat_client=ScriptedChat(f"- {rule}")) as memory:
        history = exchange("Read the input path in the script.", "p = input()")
        await memory.add_messages(history, verdict=(False, 0, "Use sys.argv or paths."))
        assert (await memory.recall("Read the input path.")).rules[0].text == rule


async def test_a_retry_in_the_same_chat_does_not_make_the_lost_attempt_a_plan():
    lost = [user("Deploy the app."), *shell("build"), *shell("deploy --force"), assistant("Deployed.")]
    async with quick() as memory:
        await memory.add_messages(lost, episode_id="run", outcome=False)
        await memory.add_messages([*lost, user("Again."), *shell("deploy")], episode_id="run", outcome=True)
        assert (await memory.recall("Deploy the app now.")).plan == []
        await memory.add_messages([user("Deploy the app!"), *lost[1:]], episode_id="misjudged", outcome=False)
        await memory.feedback("misjudged", True)
        assert len((await memory.recall("Deploy the app now.")).plan) == 2
