"""A playbook's history: versions, rollback, and what a removal takes out of them."""

import asyncio
import json
import random
from datetime import date, datetime, timedelta

import formats
import pytest
from distilling import ASK, NEW, OLD, Distiller, edit, store_run
from fixtures import assistant, exchange, user

from taskmem import ChromaDB, InputError, NotFoundError, TaskMem, Verdict, blocking
from taskmem.testing import InstantEmbed

YESTERDAY = date.today() - timedelta(days=1)


@pytest.fixture
def chat():
    return Distiller()


@pytest.fixture
def memory(make_memory, chat):
    return make_memory(chat_client=chat)


async def teach(view, chat, *changes, comment="That was wrong.", **options):
    added = await store_run(view, verdict=Verdict(False, comment=comment), **options)
    chat.will(*changes)
    await view.learn()
    return added.episode_id


async def texts(view, version=None):
    return [rule.text for rule in await view.playbook.show(version)]


async def exported(place):
    where = place.get("persist_directory") or f"{place['url']}?collection={place['collection_name']}"
    return await asyncio.to_thread(formats.run, "export", "--store", where)


async def test_each_change_is_a_version_with_its_cause_and_runs(memory, chat):
    first = await teach(memory, chat, edit("add", OLD, why="It was refused."))
    await teach(memory, chat, edit("confirm", rules=[OLD]))
    second = await teach(memory, chat, edit("replace", NEW, rules=[OLD]))
    await memory.review((await memory.playbook.show())[0].id, "approved")

    review, replaced, added = await memory.playbook.log()
    assert [each.cause for each in (review, replaced, added)] == ["review", "learning", "learning"]
    assert (added.runs, replaced.runs) == ((first,), (second,))
    assert [(c.change, c.text, c.why) for c in added.changes] == [("added", OLD, "It was refused.")]
    assert await memory.playbook.log(1) == [review]
    assert (await texts(memory, added.id), await texts(memory), await texts(memory, YESTERDAY)) == (
        [OLD],
        [NEW],
        [],
    )
    assert {(c.change, c.text) for c in await memory.playbook.diff(added.id)} == {
        ("dropped", OLD),
        ("added", NEW),
    }
    assert await memory.playbook.diff(date.today().isoformat()) == []


async def test_what_is_rolled_back_returns_neither_as_a_rule_nor_as_a_quote(memory, chat):
    await teach(memory, chat, edit("add", OLD))
    good = datetime.now()
    bad = await teach(memory, chat, edit("replace", NEW, rules=[OLD]), comment="Only 14 days now.")

    changes = await memory.playbook.rollback(good)
    assert {(c.change, c.text) for c in changes} == {("added", OLD), ("dropped", NEW)}
    assert (await memory.playbook.log())[0].taken_back == (bad,)
    text = (await memory.recall(ASK)).text
    assert OLD in text and "14 days" not in text and await memory.count("episode") == 2
    chat.will(edit("add", OLD))
    assert await memory.learn(rebuild=True) == 1 and "14 days" not in chat.request

    await memory.feedback(bad, Verdict(False, comment="Really, it is 14 days."))
    chat.will(edit("replace", NEW, rules=[OLD]))
    assert NEW in (await memory.recall(ASK)).text


async def test_a_rollback_keeps_later_reviews_and_can_be_undone(memory, chat):
    await teach(memory, chat, edit("add", OLD), edit("add", "Greet."), edit("add", "Shout."))
    rules = {rule.text: rule.id for rule in await memory.playbook.show()}
    await memory.review(rules["Greet."], "approved")
    await memory.review(rules["Shout."], "rejected")
    (before,) = await memory.playbook.log(1)

    await memory.playbook.rollback(YESTERDAY)
    assert await texts(memory) == ["Greet."] and (await memory.get(rules["Shout."])).status == "rejected"
    await memory.playbook.rollback(before.id)
    assert await texts(memory) == [OLD, "Greet."] and (await memory.get(rules[OLD])).runs_for == 1


async def test_undoing_a_rebuild_leaves_its_runs_teaching(memory, chat):
    await teach(memory, chat, edit("add", OLD))
    (version,) = await memory.playbook.log()
    chat.will(edit("add", NEW))
    await memory.learn(rebuild=True)
    await memory.playbook.rollback(version.id)
    assert [(rule.text, rule.runs_for) for rule in await memory.playbook.show()] == [(OLD, 1)]


async def test_a_view_rolls_back_only_its_own_playbook(memory, chat):
    shop, bank = memory.scoped(project="shop"), memory.scoped(project="bank")
    await teach(shop, chat, edit("add", OLD))
    await teach(bank, chat, edit("add", NEW))
    (version,) = await shop.playbook.log()
    for view in (bank, shop.scoped("ann")):
        with pytest.raises(NotFoundError):
            await view.playbook.rollback(version.id)
    assert (
        await memory.playbook.rollback(version.id)
        == await shop.scoped("ann").playbook.rollback(YESTERDAY)
        == []
    )
    await shop.playbook.rollback(YESTERDAY)
    assert await texts(memory) == [NEW]
    with pytest.raises(InputError, match="playbook log"):
        await memory.playbook.rollback("last week")


async def test_a_run_records_the_version_that_it_was_served(memory, chat):
    await teach(memory, chat, edit("add", OLD))
    (version,) = await memory.playbook.log()
    prompt = await memory.retrieval_update([user(ASK)])
    await teach(memory, chat, edit("add", "Greet."))
    added = await memory.add_messages([*prompt, assistant("Refunded.")])
    assert (await memory.episode(added.episode_id)).versions == (version.id,)


@pytest.mark.parametrize("removal", ["erase", "forget run", "forget rule", "clear"])
async def test_a_removal_reaches_old_versions(place, memory, chat, removal):
    shop = memory.scoped(project="shop")

    async def shared(name, *changes):
        added = await store_run(shop.scoped(name), share=True)
        chat.will(*changes)
        await shop.learn()
        return added.episode_id

    run = await shared("ann", edit("add", "Mind the zebra.", why="She has a zebra."))
    await shared("bob", edit("reword", OLD, rules=["Mind the zebra."]))
    first = (await shop.playbook.log())[-1]
    assert "zebra" in await exported(place)
    if removal == "erase":
        await memory.erase("ann")
    elif removal == "clear":
        await shop.clear()
    else:
        await shop.forget(run if removal == "forget run" else first.changes[0].id)
    assert "zebra" not in await exported(place)
    if removal != "clear":
        await shop.playbook.rollback(first.id)
    assert await texts(shop) == [OLD] * (removal in ("erase", "forget run"))


async def test_erasing_a_user_leaves_no_version_in_their_name(place, memory, chat):
    await teach(memory.scoped("annabel"), chat, edit("add", OLD))
    await memory.erase("annabel")
    assert "annabel" not in await exported(place)


@pytest.mark.parametrize("seed", range(3))
async def test_any_version_can_be_shown_and_restored(memory, chat, seed):
    rng, states = random.Random(seed), {}
    for number in range(12):
        now, text = await texts(memory), f"Rule {number}."
        op = rng.choice(["add", "reword", "replace", "drop", "rollback"]) if now else "add"
        if op == "rollback":
            await memory.playbook.rollback(target := rng.choice([*states]))
            assert await texts(memory) == states[target]
        else:
            named = rng.sample(now, rng.randint(1, min(2, len(now)))) if op != "add" else []
            await teach(memory, chat, edit(op, text, rules=named))
        states[(await memory.playbook.log(1))[0].id] = await texts(memory)
    assert {name: await texts(memory, name) for name in states} == states


def test_a_blocking_memory_has_the_playbook_too():
    chat = Distiller(edit("add", OLD))
    with blocking(TaskMem(vectorstore=ChromaDB(embedding=InstantEmbed()), chat_client=chat)) as memory:
        memory.add_messages(exchange(ASK, "No."), outcome=False)
        memory.learn()
        assert json.dumps([change.text for change in memory.playbook.rollback(YESTERDAY)]) == f'["{OLD}"]'
