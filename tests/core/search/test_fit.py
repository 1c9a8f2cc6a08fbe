"""Advice fits the agent that asks, by its tools and tags, and a recall can say why."""

import openai
import pytest
from fixtures import call, exchange, result, user

from taskmem import InputError, Policy, Verdict, with_memory
from taskmem._core.model.tools import advised_tools
from taskmem.testing import ScriptedChat

ASK = "Please refund my late parcel."


def run(tool="refund_parcel", ask=ASK):
    return [user(ask), call(tool, size="large"), result("done")]


@pytest.mark.parametrize(
    ("text", "known", "advised"),
    [
        ("Call escalate_case instead.", [], ("escalate_case",)),
        ("Use `issue_voucher`, not refund_parcel.", ["refund_parcel"], ("issue_voucher",)),
        ("refund_v1 is gone; refund_v2 does it now.", ["refund_v1", "refund_v2"], ("refund_v2",)),
        ("Never refund before calling getOrder.", [], ("getOrder",)),
        ("Use order_id and cancel_reason, and search less.", ["search"], ()),
        ("Use the search tool.", ["search"], ("search",)),
        ("Call init_db() first, and use orders_v2.", ["bash"], ()),
        ("先调用get_order。", [], ("get_order",)),
        *((char * 200_000, [], ()) for char in "a_ .-A"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_the_tools_that_a_text_advises(text, known, advised):
    assert advised_tools(text, known) == advised


@pytest.mark.parametrize("form", ["quote", "rule", "approved", "reworded"])
async def test_advice_to_call_a_tool_that_is_not_offered_is_withheld(make_memory, form):
    advice = "For a late parcel call issue_voucher, not refund_parcel."
    memory = make_memory(chat_client=ScriptedChat(f"- {advice}") if form == "rule" else None)
    comment = "That is wrong." if form == "reworded" else advice
    if form == "rule":  # A rule is tied only to tools that its playbook's runs have called.
        await memory.add_messages(run("issue_voucher"))
    (step,) = (await memory.add_messages(run(), verdict=Verdict(False, comment=comment))).step_ids
    if form in ("approved", "reworded"):
        await memory.review(step, "approved", advice if form == "reworded" else None)
        await memory.forget(step)
    served = await memory.recall(ASK, tools=["issue_voucher"])
    assert "issue_voucher" in served.text and (served.source == "quoted") == (form == "quote")
    withheld = await memory.recall(ASK, tools=["refund_parcel"], explain=True)
    assert withheld.text == "" and {each.reason for each in withheld.explanation} - {"evidence"} == {"tool"}


async def test_tags_limit_steps_plans_and_lessons_to_their_runs(make_memory):
    lessons = [f"- For a late parcel, call {tool} next. [1]" for tool in ("mail_voucher", "send_cash")]
    memory = make_memory(chat_client=ScriptedChat(lessons))
    for agent, tool in (("a", "mail_voucher"), ("b", "send_cash")):
        added = await memory.add_messages([*run("get_parcel"), *run(tool)[1:]], episode_id=agent)
        await memory.add_messages(
            [*run("get_parcel"), *run(tool)[1:]],
            episode_id=agent,
            outcome=True,
            tags={"agent": agent, "v": 2},
        )
        plan = (await make_memory().recall(ASK, tags={"agent": agent})).plan
        assert [step.tools for step in plan] == [("get_parcel",), (tool,)]
        await memory.learn()
    assert (await memory.episode(added.episode_id)).tags == {"agent": "b", "v": "2"}
    recall = await memory.recall(ASK, tags={"agent": "b"})
    assert "call send_cash" in recall.text and "mail_voucher" not in recall.text
    assert (await memory.recall(ASK, tags={"agent": "b", "v": "3"})).text == ""
    for bad in (["a"], {"a": None}, {"": "b"}, {"a": "b" * 257}):
        with pytest.raises(InputError, match="tag"):
            await memory.recall(ASK, tags=bad)


async def test_nearer_runs_with_other_tags_do_not_hide_a_tagged_one(make_memory):
    memory = make_memory(policy=Policy(retrieve={"candidates": 2})).scoped("ann")
    await memory.add_messages(exchange(f"{ASK} It is urgent.", "Rare."), verdict=True, tags={"agent": "rare"})
    for n in range(30):
        await memory.add_messages(exchange(ASK, f"Answer {n}."), verdict=True, tags={"agent": "common"})
    assert [step.action for step in (await memory.recall(ASK, tags={"agent": "rare"})).steps] == ["Rare."]


async def test_the_wrapper_stores_its_tags_and_a_requests(memory, llm):
    with openai.OpenAI(**llm.client_kwargs) as sdk:
        client = with_memory(sdk, memory, tags={"agent": "billing"})
        headers = {"X-TaskMem-Tags": "prompt=v2, agent=other"}
        reply = client.chat.completions.create(model="m", messages=[user(ASK)], extra_headers=headers)
        assert client.memory.episode(reply.id).tags == {"agent": "billing", "prompt": "v2"}


async def test_an_explanation_names_what_stopped_each_candidate_and_changes_nothing(memory, make_memory):
    async def add(history, **options):
        return (
            await memory.add_messages(history, **{"verdict": True, "tags": {"a": "b"}} | options)
        ).step_ids[0]

    expected = {
        await add(run(ask=f"{ASK} Thanks.")): "duplicate",
        await add(run()): "served",
        await add(run("burn_parcel")): "tool",
        await add(run("hide_parcel"), tags={}): "tags",
        await add(exchange("Suggest a soup recipe.", "Leek.")): "floor",
        (rejected := await add(exchange(ASK, "Go away."))): "status",
        (await memory.remember("A late parcel is refunded in full.")).id: "served",
        (await memory.remember("The office closes at noon on Fridays.")).id: "floor",
    }
    expected[(await memory.review(rejected, "rejected")).id] = "status"
    asked = {"tools": ["refund_parcel", "hide_parcel"], "tags": {"a": "b"}}
    plain, recall = await memory.recall(ASK, **asked), await memory.recall(ASK, explain=True, **asked)
    assert (plain.explanation, plain.text) == ([], recall.text)
    assert {each.id: each.reason for each in recall.explanation} == expected
    assert all(each.scores and (each.served or each.detail) for each in recall.explanation)
    served = {name for name, reason in expected.items() if reason == "served"}
    held_out = make_memory(policy=Policy(retrieve={"holdout": 1.0}))
    for view, budget, reason in ((memory, 5, "budget"), (memory, 0, "budget"), (held_out, None, "holdout")):
        recall = await view.recall(ASK, explain=True, budget=budget, **asked)
        assert {each.id for each in recall.explanation if each.reason == reason} == served and not recall.text
