"""One user's personal values reach no other: in the block, in `Recall` and in a distiller's request."""

import json
import random

import pytest
from fixtures import assistant, call, exchange, result, user

from taskmem import InputError, Policy, Provenance, TaskMem, Verdict
from taskmem._core.model.scope import ANONYMOUS
from taskmem._core.personal.values import Said, folded, masked, values_in
from taskmem.testing import ScriptedChat

ASKED = "Please cancel my order, it is no longer needed."
RECORD = {
    "holder": "Oyelaran Zebrowski",
    "contact": {"mail": "oz77@example.org", "street": "12 Elm Street", "postcode": "LS1 4AP"},
    "born": "1981-04-05",
    "wallet": {"gift_card_7504069": {"balance": 250}},
    "tier": "gold",
}
RUN = [
    user(f"{ASKED} Zebrowski here, about ZX-40417."),
    call("find_account", order_ref="ZX-40417"),
    result(json.dumps(RECORD)),
    assistant("Oyelaran, born April 5, 1981: shall I refund $250 to card 7504069?"),
    user("Yes, and write to 12 Elm Street."),
    call("cancel_order", order_ref="ZX-40417", reason="no longer needed"),
    result("cancelled"),
]
PRIVATE = ("Oyelaran", "Zebrowski", "oz77", "Elm Street", "LS1", "1981", "7504069", "40417")


def leaked(text):
    return [value for value in PRIVATE if value in str(text)]


def shown(*messages):
    texts = said(messages)
    return "\n".join(masked(each.text, values_in(texts, lambda: given(texts))) for each in texts)


def said(messages):
    calls = ((each, each.get("tool_calls")) for each in messages)
    return [
        Said("call", made[0]["function"]["arguments"]) if made else Said(each["role"], each["content"])
        for each, made in calls
    ]


def given(texts):
    return folded("\n".join(each[1] for each in texts if each[0] == "user"))


@pytest.mark.parametrize("author", ["oz", ANONYMOUS, None])
async def test_a_shared_run_keeps_its_lesson_and_loses_its_person(memory, author):
    view = memory.scoped(author, "shop") if author else memory.scoped(project="shop")
    run = await view.add_messages(RUN, outcome=Verdict(True, comment="Zebrowski was content."), share=True)
    for reader in ("bob", ANONYMOUS):
        recall = await memory.scoped(reader, "shop").recall(ASKED, explain=True)
        assert not leaked(recall) and {step.user for step in recall.steps} == {None}
        assert 'cancel_order({"order_ref": "<order_ref>", "reason": "no longer needed"})' in recall.text
        assert "<name> was content." in recall.text
    assert leaked(await memory.episode(run.episode_id)) == list(PRIVATE)
    assert bool(leaked(await memory.scoped("oz", "shop").recall(ASKED))) == (author == "oz")


async def test_a_conversation_is_shown_what_it_holds_already(memory):
    await memory.add_messages(RUN, outcome=True)
    assert leaked(await memory.recall(f"{ASKED} It is ZX-40417.")) == ["40417"]


async def test_a_name_that_only_a_later_add_reveals_is_masked_in_earlier_steps(memory):
    for end in (2, 4, 6, 7):
        await memory.add_messages(RUN[:end], episode_id="run")
    await memory.feedback("run", True)
    recall = await memory.recall(ASKED)
    assert recall.steps and not leaked(recall)


async def test_a_run_with_very_many_values_is_masked_too(memory):
    people = json.dumps([{"email": f"u{n}@example.org"} for n in range(600)])
    listed = [call("list_people"), result(people), call("write", to="u599@example.org"), result("sent")]
    await memory.add_messages([RUN[0], *listed, *RUN[1:3]], outcome=True)
    recall = await memory.recall(ASKED)
    assert len(recall.plan) == 3 and not leaked(recall) and "u599" not in str(recall)


@pytest.mark.parametrize("judged", [{"outcome": False}, {"verdict": Verdict(False, comment="Ask first.")}])
@pytest.mark.parametrize("share", [True, False])
async def test_only_a_private_lessons_distiller_reads_the_values(make_memory, share, judged):
    chat = ScriptedChat("- Never cancel an order without asking Zebrowski for confirmation. [1]")
    memory = make_memory(chat_client=chat)
    await memory.scoped("oz", "shop").add_messages(RUN, share=share, **judged)
    await memory.learn() or await memory.scoped("oz", "shop").recall(RUN[:5])
    rules = [rule.text async for rule in memory.records("rule")]
    assert rules and bool(leaked(chat.calls)) == bool(leaked(rules)) == (not share)


async def test_a_lesson_that_was_learned_without_masking_is_masked_when_served(make_memory):
    chat = ScriptedChat("- Ask Zebrowski first, before you cancel an order that is no longer needed.")
    memory = make_memory(chat_client=chat, policy=Policy(retrieve={"mask": "never"}))
    await memory.add_messages(RUN, outcome=False)
    await memory.learn()
    assert "Ask <name> first" in (await make_memory().recall(ASKED)).text


async def test_a_model_that_picks_examples_reads_no_values_of_others(make_memory):
    chat = ScriptedChat("1")
    memory = make_memory(chat_client=chat, policy=Policy(retrieve={"strategy": "llm"}))
    for action, comment in ((RUN[1], "Greet first."), (RUN[5], "Ask first.")):
        await memory.add_messages([RUN[0], action, RUN[2]], verdict=(False, 0, comment))
    assert len((await memory.recall(ASKED)).rules) == 1
    assert "find_account" in str(chat.calls) and not leaked(chat.calls)


async def test_two_authors_may_use_one_episode_id(memory):
    ann, bob = (memory.scoped(name, "shop") for name in ("ann", "bob"))
    for view, answer in ((ann, "In aisle one."), (bob, "In aisle two.")):
        await view.add_messages(exchange("where is tea", answer), episode_id="chat", share=True)
    await bob.feedback("chat", False)
    assert [(await view.episode("chat")).outcome for view in (ann, bob)] == [None, Verdict(False)]
    with pytest.raises(InputError, match="project"):
        await memory.scoped("ann").add_messages(RUN, share=True)


async def test_an_extracted_note_of_an_unnamed_conversation_reaches_no_other(memory: TaskMem):
    guest = memory.scoped(ANONYMOUS)
    origin = Provenance(source="first", rules_version="extract-2")
    await guest.remember("The user takes insulin daily.", provenance=origin)
    await guest.remember("Dr. Zebrowski signs for insulin.")
    for episode_id, count in (("first", 2), ("second", 1), (None, 1)):
        recall = await guest.recall("insulin", episode_id=episode_id, explain=True)
        assert len(recall.notes) == len(recall.explanation) == count and "Zebrowski" in recall.text


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (user("I am Ngozi Adeyemi, 12 Elm Street in Leeds."), "I am <name>, <address> in <city>."),
        (user("my name is ngozi and my zip code is 19122"), "my name is <name> and my zip code is <zip>"),
        (user("Call (415) 555-0134 or +44 20 7946 0958."), "Call <phone> or <phone>."),
        (user("Born 5 April 1981, card ends in 7447"), "Born <birth_date>, card ends in <last_digits>"),
        (user("Order #W2378156 is for Mrs. Okafor"), "Order <order_id> is for Mrs. <name>"),
        (user("我叫王小明，手机13812345678，订单号88421907"), "我叫<name>，手机<phone>，订单号<id>"),
        (assistant("Thank you, Ngozi!"), "Thank you, <name>!"),
        (result("Patient name: Ngozi Adeyemi\nWard: east"), "Patient name: <name>\nWard: east"),
        (result("User(first_name='Ngozi', plan='pro')"), "User(first_name='<name>', plan='pro')"),
        (result("name,email,plan\nNgozi Ade,n@x.org,pro"), "name,email,plan\n<name>,<email>,pro"),
        (result('{"kunde": "Jörg Weiß", "telefon": "030 1234567", "email": "j@x.de"}'),
         '{"kunde": "<name>", "telefon": "<phone>", "email": "<email>"}'),
    ],
)  # fmt: skip
def test_personal_values_become_typed_placeholders(message, expected):
    assert shown(message) == expected


@pytest.mark.parametrize(
    "messages",
    [
        [user("You are in the kitchen. You see a Red Apple and 2 knives."), assistant("take red apple")],
        [user("Who wrote Persuasion?"), call("search", q="Persuasion"), result('{"author": "Jane Austen"}')],
        [user("Top 10000 orders in 2024?"), call("sql", query="SELECT id FROM orders_2024 LIMIT 10000")],
        [user("Fix src/user_12345/app.py"), call("bash", command="git clone git@github.com:acme/app.git")],
        [result("class User:\n    first_name: str\n    email = EmailField()\n    user_id: int = 0")],
        [
            result(
                '{"name": "Vacuum Cleaner", "product_id": "1762337868", "price": 56105, "status": "In Stock"}'
            )
        ],
        [user("How many orders?"), call("sql", query="SELECT count(*) FROM orders"), result("48213")],
        [user("I am Canadian, and I'm Sorry."), assistant("Hello, World! Write to support@acme.com.")],
        [user("Use model gpt-4o-2024-08-06"), call("run", model="gpt-4o-2024-08-06", on="2024-05-20")],
    ],
)
def test_commands_code_queries_and_public_facts_stay(messages):
    assert shown(*messages) == "\n".join(each.text for each in said(messages))


def test_fields_of_any_name_are_personal_beside_what_the_user_gave():
    record = {
        "nm": "Özge Kovari",
        "b": "1961-02-11",
        "veh": "KX19 ZTB",
        "since": "2019-03-01",
        "st": "active",
    }
    asked = [user("rebook özge kovari"), call("find", a="Özge", b="Kovari")]
    assert shown(*asked, result(json.dumps(record))).split("\n") == [
        "rebook <name>",
        '{"a": "<name>", "b": "<name>"}',
        '{"nm": "<name>", "b": "<birth_date>", "veh": "<veh>", "since": "2019-03-01", "st": "active"}',
    ]


def test_a_long_list_of_people_is_masked_whole():
    text = json.dumps([{"email": f"u{n}@example.org", "user_id": f"u_{n:03}"} for n in range(1000)])
    hidden = masked(text, values_in([Said("tool", text)]))
    assert json.loads(hidden) == 1000 * [{"email": "<email>", "user_id": "<user_id>"}]


def test_a_name_is_not_masked_where_it_is_a_word_a_field_or_a_path():
    text = shown(user("I am Will Price."), assistant('Will, I will read /home/will/a.json: {"price": 5}'))
    assert text == 'I am <name>.\n<name>, I will read /home/will/a.json: {"price": 5}'


def test_any_text_can_be_searched_and_masked():
    chance = random.Random(0)
    pieces = [*PRIVATE, *'{}[]":,\n @#İ…-', "name", "email", "I am ", "order ", "born ", "9" * 30, "zip"]
    texts = ["".join(chance.choices(pieces, k=chance.randint(1, 30))) for _ in range(300)]
    for text in [
        *texts,
        "[" * 5000,
        *(run * 20_000 for run in ("a", "A", "1", "1 ", "Aa ", "a@", "a:", ". ")),
    ]:
        assert "ann@example.org" not in shown(user(f"ann@example.org {text}"), result(text))
