"""Every field of a policy changes behaviour; presets; policy files."""

import dataclasses
import re
import warnings

import anyio
import pytest
from fixtures import assistant, call, exchange, result, shell, user
from paths import ROOT

from taskmem import ChromaDB, InputError, Policy, TaskMem, TaskMemWarning, Verdict
from taskmem.testing import InstantEmbed, ScriptedChat

FORMS = ["lessons", "skills", "tools", "abstractions", "skills_and_abstractions"]
PRESETS = ["agentkb", "lightweight", "riva", "cerebra"]
ASKED = "refund my broken kettle order"
MID_TASK = [user(ASKED), call("find_order"), result("kettle order found, delivered")]
RULE = "- For a broken kettle order: use find_order. [1]"
RUNS = {
    "kettle": ([*MID_TASK, call("refund_order"), result("refund sent"), assistant("It is refunded.")], True),
    "lamp": (exchange("refund my broken lamp order", "Refunded."), (False, 0, "Ask for a photo.")),
    "lid": (exchange("refund my kettle order, the lid is broken", "No."), (False, 0, "Send a new lid.")),
    "cord": (exchange("refund my kettle order, the cord is broken", "No."), (False, 0, "Send a new cord.")),
    "repaired": (
        [user(f"{ASKED} soon"), *shell("pay kettle -x", "Error: no -x"), *shell("pay kettle")],
        None,
    ),
    "unjudged": (exchange("refund my broken kettle", "Check the warranty."), None),
    "late": ([user("my kettle order is late"), call("find_order", late=True), result("on its way")], True),
    "far": ([user("has the parcel shipped"), call("find_order", parcel=1), result("shipped")], True),
    "stop": ([user("cancel my kettle order"), call("check_stock"), MID_TASK[2], call("cancel_order")], True),
    "told": ([user(f"{ASKED} now"), call("check_stock"), MID_TASK[2], assistant("It was delivered.")], True),
}


@pytest.fixture(scope="module")
def store():
    """Read by many policies, and never written to again."""

    async def fill():
        memory = TaskMem(vectorstore=store)
        for name, (history, outcome) in RUNS.items():
            await memory.add_messages(history, outcome=outcome, episode_id=name)
        for text in ("A broken kettle gets a refund", "An order of a kettle ships in a box"):
            await memory.remember(text)

    store = ChromaDB(embedding=InstantEmbed())
    anyio.run(fill)
    yield store
    store.close()


def reader(store, chat=None, **parts):
    return TaskMem(vectorstore=store, chat_client=chat, policy=Policy(**parts))


async def blocks(store, policy):
    memory = TaskMem(vectorstore=store, policy=policy)
    return [(await memory.recall(asked)).text for asked in (ASKED, MID_TASK, "cancel my broken kettle order")]


async def scores(store, policy):
    recall = await TaskMem(vectorstore=store, policy=policy).recall(ASKED, explain=True)
    return [each.scores for each in recall.explanation]


async def recalled_with(chat, policy):
    """What is distilled stays in the store, so each look needs a store of its own."""
    async with TaskMem(
        vectorstore=ChromaDB(embedding=InstantEmbed()), chat_client=chat, policy=policy
    ) as memory:
        for ending in ("today", "now", "please"):
            wrong = Verdict(False, comment=f"Look the order up {ending}. " * 40)
            await memory.add_messages(exchange(f"{ASKED} {ending}", f"No, not {ending}."), verdict=wrong)
        return await memory.recall(ASKED)


async def prompts(store, policy):
    chat = ScriptedChat(RULE)
    await recalled_with(chat, policy)
    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "", str(chat.calls))  # Without the runs' times.


async def slow_source(store, policy):
    async def slowly(_):
        await anyio.sleep(0.05)
        return "- When a refund is asked for: look the order up. [1]"

    return (await recalled_with(ScriptedChat(slowly), policy)).source


async def upkeep(store, policy):
    return await TaskMem(vectorstore=store, policy=policy).maintain(dry_run=True)


async def stored(_, policy):
    async def critic(_):
        await anyio.sleep(0.05)
        return True

    async with TaskMem(
        vectorstore=ChromaDB(embedding=InstantEmbed()), eval_func=critic, policy=policy
    ) as memory:
        await memory.add_messages([*exchange("word " * 100, "ok"), *exchange("more", "fine")])
        await memory.add_messages(exchange("Hi!", "Hello"))
        await memory.add_messages(exchange("hi", "hello"))
        merged = (await memory.maintain(dry_run=True)).merged
        return [(step.observation, step.verdict) async for step in memory.records("step")], len(merged)


async def masked(_, policy):
    async with TaskMem(vectorstore=ChromaDB(embedding=InstantEmbed()), policy=policy) as memory:
        for view, address in ((memory, "bo@example.org"), (memory.scoped("al"), "al@example.org")):
            await view.add_messages([user(ASKED), call("write", to=address)], verdict=view is memory)
        return (await memory.scoped("al").recall(ASKED)).text.count("@")


WIDE = {"retrieve.top_k": 8, "retrieve.floor": 0.0}
# A field, another value for it, what shows the difference, and settings that both sides share.
CHANGES = [
    ("encode.judge", "each", stored, {}),
    *(("encode.form", form, prompts, {}) for form in FORMS[1:]),
    ("encode.guidance", "Name the tools.", prompts, {}),
    ("encode.window", 700, prompts, {}),
    ("encode.critic_timeout", 0.001, stored, {}),
    ("encode.distill_timeout", 0.001, slow_source, {}),
    ("store.admit", "judged", blocks, WIDE),
    ("store.admit", "successful", blocks, {}),
    ("store.max_items", 3, upkeep, {}),
    ("store.max_message_chars", 200, stored, {}),
    ("retrieve.strategy", "semantic", scores, {}),
    ("retrieve.strategy", "keyword", scores, {}),
    ("retrieve.strategy", "llm", prompts, {}),
    ("retrieve.serve", "approved", blocks, {}),
    ("retrieve.top_k", 1, blocks, {}),
    ("retrieve.budget", 60, blocks, {}),
    ("retrieve.candidates", 1, blocks, {"retrieve.top_k": 1}),
    ("retrieve.floor", 0.99, blocks, {}),
    ("retrieve.keyword_weight", 0.0, scores, {}),
    ("retrieve.plan_steps", 0, blocks, {}),
    ("retrieve.first_top_k", 1, blocks, {}),
    ("retrieve.first_floor", 0.99, blocks, {}),
    ("retrieve.first_budget", 60, blocks, {}),
    ("retrieve.max_notes", 0, blocks, {}),
    ("retrieve.note_floor", 0.99, blocks, {}),
    ("retrieve.holdout", 1.0, blocks, {}),
    ("retrieve.mask", "always", masked, {}),
    ("retrieve.mask", "never", masked, {}),
    ("manage.merge", "off", stored, {}),
    ("manage.max_age_days", 0, upkeep, {}),
    ("manage.every", 1, stored, {}),
]
FIELDS = {f"{part}.{name}" for part, values in dataclasses.asdict(Policy()).items() for name in values}


def with_values(policy, values):
    for name, value in values.items():
        part, field = name.split(".")
        policy = policy.replace(**{part: {field: value}})
    return policy


@pytest.mark.parametrize(
    ("name", "value", "observe", "shared"), CHANGES, ids=[f"{c[0]}={c[1]}" for c in CHANGES]
)
async def test_a_field_changes_behaviour(store, name, value, observe, shared):
    base = with_values(Policy(), shared)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TaskMemWarning)
        assert await observe(store, with_values(base, {name: value})) != await observe(store, base)


@pytest.mark.parametrize("observe", [blocks, scores, prompts, slow_source, upkeep, stored])
async def test_the_same_policy_behaves_the_same(store, observe):
    """Without this, the test above could not fail."""
    assert await observe(store, Policy()) == await observe(store, Policy())


def test_every_field_is_tested_and_documented():
    assert {name for name, *_ in CHANGES} == FIELDS
    with pytest.raises(InputError, match=f"one of {', '.join(FORMS)}, not "):
        Policy(encode={"form": "poems"})
    page = (ROOT / "docs" / "policy.md").read_text(encoding="utf-8")
    assert [name for name in (*FIELDS, *PRESETS) if f"`{name.split('.')[-1]}`" not in page] == []


async def test_the_first_turns_settings_end_with_it_and_outlast_a_greeting(store):
    memory = reader(store, retrieve={"first_top_k": 1, "floor": 0.0})
    histories = ([user(ASKED)], [assistant("Hello!"), user(ASKED)], MID_TASK)
    plain = [reader(store, retrieve={"top_k": top_k, "floor": 0.0}) for top_k in (1, 1, 3)]
    expected = [len((await one.recall(asked)).steps) for one, asked in zip(plain, histories, strict=True)]
    assert expected[0] < expected[2]
    assert [len((await memory.recall(history)).steps) for history in histories] == expected


@pytest.mark.parametrize(
    ("reply", "places"), [("3, 1", [2, 0]), ("<think>1</think>[2] 99", [1]), ("None.", [])]
)
async def test_an_llm_chooses_from_a_shortlist_in_the_one_call(store, reply, places):
    shortlist = (await reader(store, retrieve={"top_k": 6}).recall(ASKED)).steps
    chat = ScriptedChat(reply)
    recall = await reader(store, chat, retrieve={"strategy": "llm", "top_k": 2}).recall(ASKED)
    assert recall.steps == [shortlist[place] for place in places]
    assert len(chat.calls) == 1


@pytest.mark.parametrize("reply", ["I cannot say.", RuntimeError("down")])
async def test_a_failed_choice_leaves_the_ranking(store, reply):
    with pytest.warns(TaskMemWarning, match="choose"):
        recall = await reader(store, ScriptedChat(reply), retrieve={"strategy": "llm", "top_k": 1}).recall(
            ASKED
        )
    assert recall.steps == (await reader(store).recall(ASKED)).steps[:1] != []


async def test_the_presets_differ_and_go_by_name(store):
    assert all(TaskMem(vectorstore=store, policy=name).policy == Policy.preset(name) for name in PRESETS)
    assert (
        len(
            {
                repr([await look(store, policy) for look in (prompts, blocks)])
                for policy in (Policy(), *PRESETS)
            }
        )
        == 5
    )
    for wrong in (lambda: Policy.preset("rivah"), lambda: TaskMem(policy="rivah")):
        with pytest.raises(InputError, match=rf"(one of|are) {', '.join(PRESETS)}\.$"):
            wrong()


def test_a_folder_holds_its_own_policy_and_an_argument_outranks_it(tmp_path):
    Policy.preset("riva").save(tmp_path / "policy.json")
    assert TaskMem(tmp_path).policy == Policy.preset("riva")
    assert TaskMem(tmp_path, policy=Policy()).policy == Policy()
    settings = TaskMem(vectorstore=ChromaDB(persist_directory=tmp_path, top_k=1)).policy.retrieve
    assert (settings.top_k, settings.first_top_k) == (1, None)


@pytest.mark.parametrize(
    "parts",
    [
        {"retrieve": {"top_k": None}},
        {"retrieve": {"first_top_k": 1.5}},
        {"retrieve": {"floor": float("nan")}},
        {"manage": {"merge": True}},
        {"store": {"cap": 1}},
        {"encode": Verdict()},
    ],
)
def test_a_bad_setting_is_named(parts):
    with pytest.raises(InputError, match=next(iter(parts))):
        Policy(**parts)


def test_a_file_loads_as_people_write_it_and_with_settings_that_are_gone(tmp_path):
    file = tmp_path / "policy.json"
    file.write_text(
        '{"version": "1", "store": {"max_items": 5000.0}, "retrieve": {"next_steps": 2, "top_k": 4}}'
    )
    assert Policy.load(file) == Policy(store={"max_items": 5000}, retrieve={"top_k": 4})
    file.write_text("[" * 100_000)
    with pytest.raises(InputError, match="nested"):
        Policy.load(file)
