"""Which stored step a situation recalls, and when it recalls none."""

import numpy as np
import pytest
from fixtures import assistant, call, exchange, result, system, user
from hypothesis import given, settings
from hypothesis import strategies as st

from taskmem import Policy, TaskMemWarning
from taskmem._core.model.situation import Situation, start_and_end
from taskmem._core.search.similarity import Candidate, match
from taskmem._core.storage.vectors import TRAIL_DIMENSIONS, content_cosine, vectorise
from taskmem._core.text.keywords import keywords, overlap, shapes
from taskmem.testing import InstantEmbed

COMPLAINT = "My phone suddenly has no network signal"
REWORDED = "I can't get online on my mobile"
BREAD = "How long should sourdough rise before baking?"
BOILERPLATE = '{"status": "ok", "message": "Operation completed", "warnings": []}'


def situation(request, observation=None, trail=()):
    return Situation(request, request, observation or request, "", trail, observation is not None)


async def store(memory, *histories):
    for history in histories:
        await memory.add_messages(history, outcome=True)


async def actions(memory, query):
    return [step.action for step in (await memory.recall(query)).steps]


async def vectors(embedder, *situations):
    async def embed(texts):
        return dict(zip(texts, await embedder.embed(texts), strict=True))

    return await vectorise(situations, embed, None)


class TestMeaning:
    @pytest.fixture
    def memory(self, make_memory, embedder):
        return make_memory(embedder)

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
        ("ours", "theirs"),
        [
            ([call("run"), result("ok")], None),
            ([assistant("Shall I?"), user("Yes, please go ahead. Thanks!")], None),
            ([call("reset_line"), result(BOILERPLATE)], [call("set_timer"), result(BOILERPLATE)]),
        ],
    )
    async def test_the_same_shape_about_something_else_recalls_nothing(self, memory, ours, theirs):
        await store(memory, [user(COMPLAINT), *ours, assistant("The line is reset.")])
        assert await actions(memory, [user(BREAD), *(theirs or ours)]) == []
        assert (await actions(memory, [user(REWORDED), *ours]))[0] == "The line is reset."

    async def test_the_same_error_is_recalled_under_another_task(self, memory):
        error = "ModuleNotFoundError: No module named 'yaml'"
        noise = "".join(f'  File "lib/part{n}.py", line {n}, in load\n' for n in range(60))
        failed = [call("shell"), result(f"Traceback (most recent call last):\n{noise}{error}")]
        await store(memory, [user("Speed up the invoice export"), *failed, assistant("Install PyYAML.")])
        assert await actions(memory, [user("Rename the login page"), *failed]) == ["Install PyYAML."]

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


async def test_the_calls_so_far_choose_between_steps_with_the_same_words(memory):
    opening = user("Move the quarterly report to the archive")
    for first, then in ("copy_file", "delete_file"), ("find_file", "copy_file"):
        await store(memory, [opening, call(first), result("finished job 7"), call(then)])
    for first, then in ("copy_file", "delete_file"), ("find_file", "copy_file"):
        query = [user("Move the yearly report to the archive"), call(first), result("finished job 9")]
        assert (await memory.recall(query)).steps[0].tools == (then,)


def scores(query, candidates, **changes):
    return [found.score for found in match(query, candidates, Policy(retrieve=changes).retrieve)]


def test_a_call_that_the_request_asks_for_beats_one_that_is_done():
    query = situation("Translate the memo, then print it", "Bonjour", ("translate",))
    stored = situation("Handle the memo", "Hola", ("translate",))
    candidates = [Candidate(stored, 0.7, (name,), f"{name}()") for name in ("translate", "print_page")]
    again, printing = scores(query, candidates)
    assert printing > again
    assert len(set(scores(query, candidates, action_weight=0))) == 1


def test_agreement_lifts_one_step_of_a_kind_and_leaves_room_for_the_nearest():
    text = situation("Some request")
    nearest = Candidate(text, 0.80, ("rare",), kind="rare")
    many = [
        Candidate(text, 0.78, ("usual",), kind="usual"),
        *[Candidate(text, 0.65, ("usual",), kind="usual")] * 10,
    ]
    assert list(np.argsort(scores(text, [nearest, *many]))[::-1][:2]) == [1, 0]
    assert np.argmax(scores(text, [nearest, *many], vote_weight=0)) == 0


@pytest.mark.parametrize("dimension", [1, 7, 384, 1536])
async def test_any_dimension_gives_unit_vectors_whose_trail_can_be_taken_out(dimension):
    one, other = (situation("Find my order", "Not found", trail) for trail in [("search",), ("", "a+b")])
    ours, theirs = await vectors(InstantEmbed(dimension), one, other)
    assert ours.shape == (dimension + TRAIL_DIMENSIONS,)
    assert ours.dtype == np.float32
    assert ours @ ours == pytest.approx(1, abs=1e-5)
    assert ours @ theirs < 0.95
    assert content_cosine(ours @ theirs, one.trail, other.trail) == pytest.approx(1, abs=1e-5)


async def test_stored_vectors_stay_the_same_between_versions():
    (vector,) = await vectors(InstantEmbed(8), situation("Find my order", "Not found", ("", "search")))
    assert vector @ np.arange(len(vector)) == pytest.approx(-26.561, abs=1e-3)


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


TEXTS = st.text(max_size=40) | st.sampled_from(["", "ok", "网络", "ID-12 a@b.co", "log " * 250])
NAMES = st.lists(st.sampled_from(["", "a", "getUser", "查询", "x+y"]), max_size=3).map(tuple)
SITUATIONS = st.builds(Situation, TEXTS, TEXTS, TEXTS, TEXTS, NAMES, st.booleans())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(SITUATIONS, st.lists(st.builds(Candidate, SITUATIONS, st.floats(-1, 1), NAMES, TEXTS), max_size=5))
def test_matches_are_bounded_and_do_not_depend_on_order(query, candidates):
    matches = match(query, candidates, Policy().retrieve)
    assert all(0 <= found.relevance <= 1 and np.isfinite(found.score) for found in matches)
    assert np.allclose(matches, match(query, candidates[::-1], Policy().retrieve)[::-1])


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


def test_shapes_name_kinds_of_literal():
    assert shapes("Mail kim@example.org on 2031-04-09, twice.") == {"a@a.a", "0-0-0"}


def test_ends_keeps_both_within_the_limit():
    assert start_and_end("short", 30) == "short"
    assert start_and_end("a" * 100 + "z" * 100, 30) == "a" * 19 + " " + "z" * 10


def test_a_request_that_names_a_steps_tool_makes_it_more_relevant():
    asked, other = situation("Please cancel my booking", "{}", ("look",)), situation("Hello", "[]", ("look",))
    named, unnamed = match(
        asked, [Candidate(other, 0.4, (tool,)) for tool in ("cancel_booking", "send_mail")], Policy().retrieve
    )
    assert named.relevance > Policy().retrieve.floor > unnamed.relevance
