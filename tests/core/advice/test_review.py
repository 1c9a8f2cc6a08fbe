"""A person's review outranks what is learned, and a memory can serve only that."""

import openai
import pytest
from fixtures import assistant, call, result, user

from taskmem import (
    InputError,
    NotFoundError,
    Policy,
    StoreError,
    TaskMem,
    Verdict,
    with_memory,
)
from taskmem.testing import ScriptedChat

ASK = "Please refund my late parcel to Oslo."
LESSON = "When a late parcel is to be refunded: always offer a gift card for the parcel."
APPROVED_ONLY = Policy(retrieve={"serve": "approved"})


def run(city="Oslo"):
    return [user(ASK.replace("Oslo", city)), call("refund_parcel", city=city), result("done")]


async def corrected(memory, city="Oslo", comment="Offer a gift card for a late parcel."):
    return (await memory.add_messages(run(city), verdict=Verdict(False, comment=comment))).step_ids[0]


async def everything(memory):
    return [[each async for each in memory.records(kind)] for kind in ("episode", "step", "rule", "note")]


async def learned(memory, city="Oslo"):
    await memory.add_messages(run(city), outcome=False, episode_id=city)
    await memory.learn()
    return [rule async for rule in memory.records("rule")][-1]


async def test_a_rejected_lesson_does_not_return_until_the_rejection_is_undone(make_memory):
    memory = make_memory(chat_client=ScriptedChat(f"- {LESSON}"))
    rule = await learned(memory)
    assert (await memory.review(rule.id, "rejected")).status == "rejected"
    await memory.forget("Oslo")
    await learned(memory, "Rome")
    assert LESSON not in (await memory.recall(ASK)).text
    await memory.review(rule.id, "learned")
    await learned(memory, "Bern")
    assert LESSON in (await memory.recall(ASK)).text and await memory.get(rule.id) is None


async def test_a_rejected_quote_stays_away_and_another_correction_does_not(memory):
    await memory.review(await corrected(memory), "rejected")
    await corrected(memory, "Rome")
    assert (await memory.recall(ASK)).text == ""
    await corrected(memory, "Lima", "Check the tracking status first.")
    assert "tracking" in (await memory.recall(ASK)).text


async def test_rejecting_one_rule_of_a_step_leaves_its_other_and_brings_no_quote(memory, make_memory):
    other = "Before refunding a late parcel, apologise for the delay."
    distilling = make_memory(chat_client=ScriptedChat(f"- {LESSON} [1]\n- {other} [1]"))
    await corrected(memory, comment="Apologise for the delay, and offer a gift card.")
    first, second = (await distilling.recall(ASK)).rules[:2]
    await memory.review(first.id, "rejected")
    assert (await distilling.recall(ASK)).rules == [second] == (await memory.recall(ASK)).rules


async def test_a_rejected_run_is_not_served_again_from_a_repeat(memory):
    won = [user(ASK), call("get_parcel"), result("late"), *run()[1:]]
    await memory.add_messages(won, outcome=True)
    await memory.review((await memory.recall(ASK)).rules[0].id, "rejected")
    await memory.add_messages([user(f"{ASK} Thanks."), *won[1:]], outcome=True)
    recall = await memory.recall(ASK)
    assert (recall.text, recall.plan) == ("", [])


async def test_a_rejection_holds_in_its_reviewers_view(memory):
    ann, bob = memory.scoped(user="ann"), memory.scoped(user="bob")
    step, _ = await corrected(ann), await corrected(bob)
    with pytest.raises(NotFoundError):
        await bob.review(step, "rejected")
    await ann.review(step, "rejected")
    assert (await bob.recall(ASK)).text and not (await ann.recall(ASK)).text
    await memory.review(step, "rejected")
    assert not (await bob.recall(ASK)).text


async def test_a_reworded_quote_replaces_its_step_and_outlives_it(make_memory):
    memory = make_memory(policy=Policy(manage={"max_age_days": 0}))
    text = "When a late parcel is to be refunded, ask a manager."
    rule = await memory.review(await corrected(memory), "approved", text)
    await corrected(memory, "Rome")
    assert [each.text for each in (await memory.recall(ASK)).rules] == [text]
    await memory.maintain()
    assert await memory.count() == 0 and [each.id for each in (await memory.recall(ASK)).rules] == [rule.id]
    await memory.review(rule.id, "approved", "Soup recipes need salt.")
    assert not (await memory.recall(ASK)).text and (await memory.recall("Which soup recipes need salt?")).text


async def test_a_lesson_in_the_old_words_gives_way_to_the_approved_ones(make_memory):
    memory = make_memory(chat_client=ScriptedChat(f"- {LESSON}"))
    await memory.review((await learned(memory)).id, "approved", "Pay in cash.")
    await learned(memory, "Rome")
    text = (await memory.recall(ASK)).text
    assert "in cash" in text and "gift card" not in text


async def test_a_rewording_outdates_the_corrections_behind_its_rule_and_not_a_later_one(make_memory):
    memory = make_memory(chat_client=ScriptedChat([f"- {LESSON} [1]", "No lessons."]))
    await corrected(memory)
    (added,) = (await memory.learn()).changes
    await memory.review(added.id, "approved", "Pay in cash.")
    assert [rule.text for rule in (await memory.recall(ASK)).rules] == ["Pay in cash."]
    await memory.add_messages(run(), verdict=Verdict(False, comment="Pay by transfer."))
    assert "by transfer" in (await memory.recall(ASK)).text


async def test_a_bad_review_changes_nothing(memory):
    step, note = await corrected(memory), await memory.remember("Be brief.")
    for given in (
        ("maybe",),
        ("approved", " "),
        ("approved", 7),
        ("approved", "x" * 10_001),
        ("learned", "Hi"),
    ):
        with pytest.raises(InputError):
            await memory.review(step, *given)
    with pytest.raises(NotFoundError):
        await memory.review(note.id, "approved")
    assert await memory.count("rule") == 0


async def test_an_approved_quote_keeps_no_personal_value(memory):
    history = [user("I am Ines Duarte, ines@example.com. Refund my parcel."), assistant("No.")]
    step = (await memory.add_messages(history, verdict=(False, 0, "Ask Ines Duarte why."))).step_ids[0]
    rule = await memory.review(step, "approved")
    assert "Ask <name> why." in rule.text and "ines" not in repr(await memory.get(rule.id)).lower()


async def test_production_serves_what_was_approved_and_learns_nothing(memory, make_memory, llm):
    rule = await memory.review(await corrected(memory), "approved")
    await corrected(memory, "Lima", "Check the tracking status first.")
    await memory.add_messages(run("Bern"), outcome=False)
    chat = ScriptedChat(f"- {LESSON}")
    assert "tracking" in (await make_memory(chat_client=chat, read_only=True).recall(ASK)).text
    live = make_memory(chat_client=chat, eval_func=chat.calls.append, policy=APPROVED_ONLY, read_only=True)
    recall = await live.recall(ASK)
    assert (recall.rules, recall.steps, recall.plan) == ([rule], [], [])
    before = await everything(memory)
    with openai.OpenAI(**llm.client_kwargs) as sdk:
        client = with_memory(sdk, live, extract="background")
        client.chat.completions.create(model="m", messages=[user(ASK)])
        client.flush()
    assert rule.id in llm.requests[-1]["messages"][-1]["content"]
    writes = (live.add_messages(run("Riga")), live.remember("x"), live.feedback("e", True), live.learn())
    for write in (*writes, live.review(rule.id, "rejected"), live.forget(rule.id), live.clear()):
        with pytest.raises(StoreError, match="read-only"):
            await write
    assert await everything(memory) == before and chat.calls == []


def test_a_read_only_memory_creates_no_store(tmp_path):
    with pytest.raises(StoreError, match="no store"):
        TaskMem(tmp_path / "typo", read_only=True)
    assert not (tmp_path / "typo").exists()


async def test_a_quote_that_is_rejected_in_the_middle_of_a_request_goes_at_once(memory):
    step, asked = await corrected(memory), [user(ASK)]
    assert step in str(await memory.retrieval_update(asked))
    await memory.review(step, "rejected")
    assert step not in str(await memory.retrieval_update([*asked, call("get_parcel"), result("late")]))


async def test_undoing_a_review_brings_back_the_learned_wording(make_memory):
    memory = make_memory(chat_client=ScriptedChat(f"- {LESSON}"))
    rule = await learned(memory)
    for text in ("Pay in cash.", LESSON, *(f"Pay in {n} parts." for n in range(10))):
        await memory.review(rule.id, "approved", text)
    undone = await memory.review(rule.id, "learned")
    assert (undone.text, undone.status) == (LESSON, "learned") and LESSON in (await memory.recall(ASK)).text


async def test_approved_rules_keep_their_place_in_a_budget_that_is_too_small_for_all(make_memory):
    rules = [f"Refund rule {n}: " + "look at the late parcel and its receipt, " * 3 for n in range(8)]
    memory = make_memory(chat_client=ScriptedChat("\n".join(f"- {rule}" for rule in rules)))
    await corrected(memory)
    await memory.learn()
    approved = [rule.id async for rule in memory.records("rule")][-5:]
    for name in approved:
        await memory.review(name, "approved")
    budget = (await make_memory(policy=Policy(retrieve={"serve": "approved"})).recall(ASK)).tokens
    await corrected(memory, "Rome", "Check the tracking status first.")
    assert {rule.id for rule in (await make_memory().recall(ASK, budget=budget)).rules} == set(approved)
