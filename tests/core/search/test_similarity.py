"""Which stored step a situation recalls, and when it recalls none."""

import pytest
from fixtures import assistant, call, exchange, result, system, user

from taskmem import TaskMemWarning
from taskmem._core.model.messages import start_and_end
from taskmem._core.text.words import keywords, overlap
from taskmem.testing import InstantEmbed

COMPLAINT = "My phone suddenly has no network signal"
REWORDED = "I can't get online on my mobile"
BREAD = "How long should sourdough rise before baking?"


async def store(memory, *histories):
    for history in histories:
        await memory.add_messages(history, verdict=True)


async def actions(memory, query):
    return [step.action for step in (await memory.recall(query)).steps]


class TestMeaning:
    @pytest.fixture
    def memory(self, make_memory, embedder):
        return make_memory(embedder).scoped("ann")

    async def test_a_loose_rewording_is_recalled_and_another_subject_is_not(self, memory):
        await store(memory, exchange(COMPLAINT, "Check flight mode."), exchange(BREAD, "Overnight."))
        assert await actions(memory, REWORDED) == ["Check flight mode."]
        assert await actions(memory, "Who won the world cup in 1998?") == []

    @pytest.mark.parametrize(
        "middle",
        [
            [call("line_state"), result('{"plan": "prepaid", "balance": 0, "data_enabled": false}')],
            [call("line_state"), result("OK")],
            [assistant("Shall I look into it?"), user("Yes please, go ahead.")],
        ],
    )
    async def test_a_plain_query_reaches_a_step_in_mid_episode(self, memory, middle):
        await memory.add_messages([user(COMPLAINT), *middle, assistant("Buy a new one.")], verdict=False)
        assert "Buy a new one." in await actions(memory, REWORDED)
        assert await actions(memory, BREAD) == []

    @pytest.mark.parametrize(
        "ours", [[call("run"), result("ok")], [assistant("Shall I?"), user("Yes, please go ahead. Thanks!")]]
    )
    async def test_the_same_shape_about_something_else_recalls_nothing(self, memory, ours):
        await store(memory, [user(COMPLAINT), *ours, assistant("The line is reset.")])
        assert await actions(memory, [user(BREAD), *ours]) == []
        assert (await actions(memory, [user(REWORDED), *ours]))[0] == "The line is reset."

    async def test_a_shared_system_prompt_does_not_blur_tasks(self, memory):
        prompt = system("Follow the handbook at all times. " * 400)
        tasks = [COMPLAINT, BREAD, "Book a flight to Oslo", "Fix my SQL join", "Cancel the gym membership"]
        await store(memory, *([prompt, *exchange(task, f"Answer {n}")] for n, task in enumerate(tasks)))
        for n, task in enumerate(tasks):
            assert await actions(memory, [prompt, user(task)]) == [f"Answer {n}"]

    async def test_keywords_carry_chinese_for_a_model_that_cannot_read_it(self, memory):
        with pytest.warns(TaskMemWarning, match="multilingual"):
            await store(
                memory,
                exchange("我的手机突然没有网络信号了", "检查飞行模式"),
                exchange("我的信用卡被盗刷了怎么办", "先冻结卡片"),
            )
            assert await actions(memory, "手机上不了网怎么办") == ["检查飞行模式"]
            assert await actions(memory, "信用卡有一笔不是我的消费") == ["先冻结卡片"]
            for unrelated in "怎么用烤箱做面包", "今天天气怎么样", "请帮我写一个排序算法", "我的猫吐了怎么办":
                assert await actions(memory, unrelated) == []


async def test_a_step_costs_one_new_embedding(make_memory):
    embedded = []

    class Counting(InstantEmbed):
        async def embed(self, texts):
            embedded.extend(texts)
            return await super().embed(texts)

    memory = make_memory(Counting())
    history = [user("Check every server")]
    for n in range(5):
        await memory.recall(history)
        history += [call("ping", host=n), result(f"host {n} answered " * 100)]
        await memory.add_messages(history)
    assert len(embedded) == 5
    assert max(map(len, embedded)) <= 256


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("get_order_details", "getOrderDetails"),
        ("Cancel the orders", "order cancelled"),
        ("ＷｉＦｉ密码", "wifi 密码"),
        ("Straße", "STRASSE"),
    ],
)
def test_keywords_ignore_spelling_habits(one, other):
    assert keywords(one) == keywords(other) != frozenset()


def test_keywords_in_other_scripts():
    assert keywords("我的网络") == {"网", "络", "网络"}
    assert len(keywords("पुराना फोन")) == len(keywords("мой старый телефон")) == 2
    assert overlap(keywords("パスワードを変更"), keywords("パスワードを忘れた")) > 0.5


def test_ends_keeps_both_within_the_limit():
    assert start_and_end("short", 30) == "short"
    assert start_and_end("a" * 100 + "z" * 100, 30) == "a" * 19 + " " + "z" * 10


@pytest.mark.parametrize("dimension", [7, 1536])
async def test_an_embedder_of_any_dimension_serves(make_memory, dimension):
    memory = make_memory(InstantEmbed(dimension)).scoped("ann")
    await store(memory, exchange(COMPLAINT, "Check flight mode."), exchange(BREAD, "Overnight."))
    assert (await actions(memory, COMPLAINT))[0] == "Check flight mode."
