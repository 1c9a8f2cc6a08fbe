"""A run that has an outcome is distilled once, as a whole, and its lessons arrive in time."""

import anyio
import pytest
from fixtures import assistant, call, exchange, result, user

from taskmem import InputError, ModelError, Policy, TaskMem, TaskMemWarning, Verdict
from taskmem._memory import service_of
from taskmem.testing import ScriptedChat

ASK = "Please cancel my basic economy ticket to Oslo."
LESSON = (
    "When a basic economy ticket is to be cancelled: use cancel_ticket only if get_ticket shows insurance."
)


def run(city="Oslo", last="cancel_ticket"):
    return [
        {"role": "system", "content": "Basic economy is refundable only with insurance."},
        user(ASK.replace("Oslo", city)),
        call("get_ticket", city=city),
        result('{"cabin": "basic economy", "insurance": "no"}'),
        assistant("I can cancel this basic economy ticket. Shall I?"),
        user("Yes, please proceed."),
        call(last, city=city),
        result("done"),
    ]


async def test_the_distiller_reads_the_whole_run_and_the_nearest_that_ended_otherwise(memory, make_memory):
    chat = ScriptedChat(f"Decisive step: 3\n- {LESSON}")
    memory = make_memory(chat_client=chat, user_summary_prompt="Mind the fare rules.")
    await memory.add_messages(run("Rome", "offer_change"), outcome=True)
    lost = await memory.add_messages(run(), outcome=(False, 0, "It had no insurance."))
    assert await memory.learn(limit=1) == 1
    request = chat.calls[0][-1].content
    assert "Mind the fare rules." in chat.calls[0][0].content
    assert all(
        part in request for part in ("refundable only", '"insurance": "no"', "offer_change", "It had no")
    )
    (lesson,) = [rule async for rule in memory.records("rule")]
    assert (lesson.text, lesson.source_ids) == (LESSON, (lost.step_ids[2],))
    assert (await memory.learn(), await memory.learn()) == (1, 0)


async def test_a_lesson_comes_before_the_write_in_a_process_without_an_llm(tmp_path):
    async with TaskMem(tmp_path, chat_client=ScriptedChat(f"- {LESSON}")) as memory:
        await memory.add_messages(run(), outcome=False)
        assert LESSON in (await memory.recall(ASK)).text
    async with TaskMem(tmp_path) as memory:
        assert LESSON in (await memory.recall(run("Lima")[:6])).text
        assert (await memory.recall("Suggest a soup recipe.")).text == ""
        assert LESSON not in (await memory.recall(run("Lima")[:6], tools=["get_ticket"])).text
        with pytest.raises(InputError, match="chat_client"):
            await memory.learn()


async def test_nothing_to_learn_is_cached_and_an_error_is_not(make_memory):
    replies = [OSError("down"), "No lessons."]

    def reply(_):
        if isinstance(answer := replies.pop(0), Exception):
            raise answer
        return answer

    memory = make_memory(chat_client=ScriptedChat(reply))
    await memory.add_messages(run(), outcome=False)
    with pytest.raises(ModelError, match="down"):
        await memory.learn()
    for _ in range(3):
        assert (await memory.recall(run("Lima")[:6])).source == "quoted"
    assert replies == []


async def test_a_lesson_goes_when_the_outcome_changes_or_the_run_is_forgotten(make_memory):
    chat = ScriptedChat(f"- {LESSON}")
    memory = make_memory(chat_client=chat)
    await memory.add_messages(run(), outcome=False, episode_id="run")
    await memory.learn()
    await memory.feedback("run", True)
    assert (await memory.count("rule"), await memory.learn(), await memory.count("rule")) == (0, 1, 1)
    await memory.forget("run")
    assert await memory.count("rule") == 0


async def test_lessons_that_say_the_same_are_served_as_one_and_earn_credit(make_memory):
    memory = make_memory(chat_client=ScriptedChat(f"- {LESSON}"))
    for city in ("Oslo", "Rome"):
        await memory.add_messages(run(city), outcome=False)
    await memory.learn()
    recall = await memory.recall(ASK)
    (lesson,) = [rule for rule in recall.rules if LESSON in rule.text]
    assert "2 runs" in lesson.text and len(lesson.source_ids) == 2
    await memory.add_messages(exchange(ASK, "It has no insurance."), served=recall, outcome=True)
    assert (await memory.get(lesson.id)).wins == 1


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        ("When a basic economy ticket is to be cancelled: call cancel_ticket right away.", False),
        ("If the user says yes, use cancel_ticket with the city.", False),
        ("Before cancel_ticket, check the insurance of a basic economy ticket.", True),
        ("Never call cancel_ticket on basic economy without insurance.", True),
        ("For a basic economy ticket without insurance, use issue_voucher.", True),
        ("For a basic economy ticket without insurance, use teleport_passenger.", False),
    ],
)
async def test_a_lesson_may_use_any_real_name_and_never_advises_the_failed_write(make_memory, text, is_kept):
    memory = make_memory(chat_client=ScriptedChat(f"- {text}"))
    await memory.add_messages([user("My meal was cold."), call("issue_voucher"), result("sent")])
    await memory.add_messages(run(), outcome=False)
    await memory.learn()
    assert await memory.count("rule") == is_kept


async def test_a_long_run_keeps_its_task_its_writes_and_its_end_in_a_window_that_the_model_takes(make_memory):
    def small(messages):
        if sum(len(message.content) for message in messages) > 6000:
            raise ValueError("This model's maximum context length is 2048 tokens.")
        return "No lessons."

    chat = ScriptedChat(small)
    memory = make_memory(chat_client=chat)
    reads = [each for n in range(120) for each in (call("read_file", n=n), result(f"line {n} " * 50))]
    middle = [call("delete_branch", branch="main"), result("deleted")]
    await memory.add_messages(
        [user("Tidy up."), *reads[:150], *middle, *reads[150:], assistant("All tidy.")], outcome=False
    )
    assert await memory.learn() == 1
    assert all(part in chat.calls[-1][-1].content for part in ("Tidy up.", "delete_branch", "All tidy."))


async def test_learning_gives_up_when_even_the_shortest_request_is_too_long(make_memory):
    def tiny(_):
        if len(chat.calls) > 10:
            return "No lessons."
        raise ValueError("This model's maximum context length is 1024 tokens.")

    chat = ScriptedChat(tiny)
    memory = make_memory(chat_client=chat, user_summary_prompt="Name the tool and the cabin. " * 200)
    await memory.add_messages(run(), outcome=False)
    with pytest.raises(ModelError, match="maximum context length"):
        await memory.learn()


async def test_a_late_reply_is_kept_and_a_hurried_caller_waits_once(make_memory):
    answer = anyio.Event()

    async def slowly(_):
        await answer.wait()
        return f"- {LESSON}"

    chat = ScriptedChat(slowly)
    memory = make_memory(chat_client=chat, policy=Policy(encode={"distill_timeout": 0.01}))
    await memory.add_messages(run(), outcome=False)
    with pytest.warns(TaskMemWarning, match="late"):
        await memory.recall(run("Lima")[:6])
    assert (await service_of(memory).recall(run("Lima")[:6], wait=3600)).source == "quoted"
    answer.set()
    await memory.learn()
    assert LESSON in (await memory.recall(ASK)).text and len(chat.calls) == 1


@pytest.mark.parametrize(
    "code",
    [
        "`jq '.items[0].price' order.json`",
        "\n```python\nfor order in orders:\n    total += order[1] ** 2\n```\n",
    ],
)
async def test_code_in_a_rule_is_served_as_written(make_memory, code):
    memory = make_memory(chat_client=ScriptedChat(f"- For the total price of an order, use: {code} [1]"))
    await memory.add_messages(exchange("Total price of the order?", code.strip("`\n")), verdict=Verdict(True))
    recall = await memory.recall("What is the total price of this order?")
    assert recall.source == "distilled" and code.strip() in recall.text
