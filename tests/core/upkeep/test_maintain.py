"""Upkeep: merging, forgetting and the size cap."""

import json
import random
import time

import anyio
import pytest
from click.testing import CliRunner
from fixtures import assistant, call, exchange, result, system, user

from taskmem import ChromaDB, Policy, StoreError, TaskMem, TaskMemWarning, Verdict
from taskmem._cli.app import app
from taskmem._core.model.scope import Scope
from taskmem._core.storage.schema import EPISODES_A_STEP, StoredPrompt, StoredStep
from taskmem._core.upkeep import maintain as upkeep
from taskmem._core.upkeep.audit import audit
from taskmem._memory import service_of
from taskmem.testing import InstantEmbed, ScriptedChat

WORDINGS = ["Where is my parcel?", "where is my parcel", "Please, where is my parcel!"]


@pytest.fixture
def days_ago(monkeypatch):
    now = time.time
    return lambda days: monkeypatch.setattr(time, "time", lambda: now() - days * 86_400)


async def add(memory, question, answer="Track it", **options):
    return (await memory.add_messages(exchange(question, answer), **options)).step_ids[0]


async def ids(memory, kind=None):
    return {record.id async for record in memory.records(kind)}


async def faults(memory):
    db = service_of(memory).parts.db
    return (await audit(db, Scope()))[1]


async def test_duplicates_merge_into_the_newest_with_every_verdict_and_episode(memory):
    verdicts = [Verdict(True, comment="Good."), Verdict(True, 0.9), Verdict(False, comment="Call them.")]
    steps = [
        await add(memory, text, verdict=verdict, episode_id=text)
        for text, verdict in zip(WORDINGS, verdicts, strict=True)
    ]
    planned = await memory.maintain(dry_run=True)
    assert await ids(memory) == set(steps)
    done = await memory.maintain()
    assert done.merged == planned.merged == {steps[0]: steps[2], steps[1]: steps[2]}
    assert (done.kept, await ids(memory)) == (1, {steps[2]})
    assert (await memory.get(steps[2])).verdicts == tuple(verdicts)
    assert [step.id for step in (await memory.episode(WORDINGS[0])).steps] == [steps[2]]
    assert "Call them." in (await memory.recall(WORDINGS[0])).text
    assert not (await memory.maintain()).merged


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Refund order 17", "Refund order 71"),
        ("I want it", "I do not want it"),
        ("x < 5", "x > 5"),
        ("What is 5 + 3?", "What is 5 - 3?"),
        ("Sort a list in C++", "Sort a list in C#"),
        ("Pay 1,500", "Pay 1.500"),
        ("My rating is 👍", "My rating is 👎"),
    ],
)
async def test_what_differs_in_substance_is_no_duplicate(memory, one, other):
    steps = {await add(memory, one), await add(memory, other)}
    assert not (await memory.maintain()).merged
    assert await ids(memory) == steps


async def test_similar_merges_look_alikes_unless_they_were_judged_differently(make_memory):
    memory = make_memory(policy=Policy(manage={"merge": "similar"}))
    steps = [await add(memory, f"Refund order {n}", verdict=n < 3) for n in (1, 2, 3)]
    assert (await memory.maintain()).merged == {steps[0]: steps[1]}


async def test_a_run_that_may_go_on_keeps_its_steps(memory):
    history = [user(WORDINGS[0]), call("track"), result("In Leeds"), assistant("It is in Leeds.")]
    running = await memory.add_messages(history)
    await memory.add_messages([user(WORDINGS[1]), *history[1:]], outcome=True)
    assert not (await memory.maintain()).merged
    await memory.feedback(running.episode_id, True)
    assert len((await memory.maintain()).merged) == 2
    assert [step.result for step in (await memory.episode(running.episode_id)).steps] == ["In Leeds", ""]


async def test_age_forgets_what_never_proved_useful(make_memory, days_ago):
    memory = make_memory(policy=Policy(manage={"max_age_days": 30}))
    days_ago(40)
    old = (await memory.add_messages([system("Be kind."), *exchange("an old matter", "ok")])).step_ids[0]
    useful, confirmed = await add(memory, "a useful matter"), await add(memory, "a confirmed matter")
    note, pinned = await memory.remember("An old fact"), await memory.remember("A rule", pinned=True)
    days_ago(0)
    new = await add(memory, "a new matter", served=[useful], outcome=True)
    await memory.add_messages(exchange("a confirmed matter", "Track it"), verdict=True)
    assert set((await memory.maintain()).expired) == {old, note.id}
    assert await ids(memory) == {useful, confirmed, new, pinned.id}
    assert await memory.count("episode") == 3
    assert await service_of(memory).parts.db.read(lambda tx: tx.ids(StoredPrompt, {})) == []


async def test_a_learned_rule_goes_with_the_last_run_for_it(make_memory, days_ago):
    chat = ScriptedChat("- When asked where a parcel is: track it. [1, 2]")
    memory = make_memory(chat_client=chat, policy=Policy(manage={"max_age_days": 30}))
    for days, question in (40, "Where is my parcel?"), (0, "Has my box left?"):
        days_ago(days)
        await add(memory, question, outcome=False)
    await memory.learn()
    assert len((await memory.maintain()).expired) == 1
    assert [(rule.runs_for, len(rule.source_ids)) async for rule in memory.records("rule")] == [(1, 1)]
    days_ago(-40)
    assert len((await memory.maintain()).expired) == 1 and await memory.count("rule") == 0


async def test_old_state_is_dropped(memory, days_ago):
    days_ago(40)
    await service_of(memory).save_state("old", "summary")
    days_ago(0)
    await service_of(memory).save_state("new", "summary")
    assert (await memory.maintain()).caches == 1
    assert [await service_of(memory).load_state(key) for key in ("old", "new")] == [None, "summary"]


async def test_the_cap_keeps_the_most_useful_and_never_costs_a_pinned_note(make_memory):
    memory = make_memory()
    useful, judged = await add(memory, "first matter"), await add(memory, "second matter", verdict=True)
    older, newer = await add(memory, "third matter"), await add(memory, "fourth matter")
    await memory.add_messages(exchange("first matter", "Track it"), served=[useful], outcome=True)
    pinned = await memory.remember("Be brief", pinned=True)
    assert (await memory.maintain()).kept == 5
    for cap, gone in ((4, [older]), (2, [newer, judged]), (0, [useful])):
        assert (await make_memory(policy=Policy(store={"max_items": cap})).maintain()).over_cap == gone
    assert await ids(memory) == {pinned.id}


@pytest.mark.parametrize("has_won", [False, True])
async def test_the_cap_takes_a_merged_step_with_the_runs_of_its_duplicates(make_memory, has_won):
    memory = make_memory(policy=Policy(store={"max_items": 0}))
    older, newer = [await add(memory, text, outcome=True) for text in WORDINGS[:2]]
    await add(memory, "Has my letter come?", outcome=True, served=[older] if has_won else [])
    done = await memory.maintain()
    assert done.merged == {older: newer} and newer in done.over_cap
    assert (await memory.count(), await memory.count("episode"), await faults(memory)) == (0, 0, [])


async def test_a_step_is_not_spared_because_upkeep_has_shortened_its_run(make_memory, monkeypatch):
    monkeypatch.setattr(upkeep, "_BATCH", 1)
    memory = make_memory(policy=Policy(store={"max_items": 0}))
    await memory.add_messages([*exchange("Hello", "Hi"), *exchange(WORDINGS[0], "Track it")], outcome=True)
    assert (await memory.maintain()).kept == await memory.count() == 0


async def test_a_view_maintains_only_its_own_and_users_are_never_merged(make_memory):
    memory = make_memory()
    ann, bob = memory.scoped(user="ann"), memory.scoped(user="bob")
    steps = [await add(view, text) for view, text in zip((memory, ann, bob), WORDINGS, strict=True)]
    assert not (await memory.maintain()).merged
    await make_memory(policy=Policy(store={"max_items": 0})).scoped(user="ann").maintain()
    assert await ids(memory) == {steps[0], steps[2]}


async def test_what_changes_during_upkeep_is_spared(make_memory, monkeypatch):
    memory = make_memory(policy=Policy(store={"max_items": 0}))
    step, note = await add(memory, WORDINGS[0]), await memory.remember("Be brief")
    plan_upkeep = upkeep.plan_upkeep

    async def meanwhile(*arguments):
        plan = await plan_upkeep(*arguments)
        await memory.add_messages(exchange(WORDINGS[0], "Track it"), verdict=True)
        await memory.remember("Be brief", pinned=True)
        return plan

    monkeypatch.setattr(upkeep, "plan_upkeep", meanwhile)
    assert (await memory.maintain()).over_cap == []
    assert await ids(memory) == {step, note.id}


async def test_a_failure_of_automatic_upkeep_does_not_fail_the_add(make_memory, monkeypatch):
    async def broken(*_):
        raise StoreError("The server went away.")

    monkeypatch.setattr(upkeep, "plan_upkeep", broken)
    memory = make_memory(policy=Policy(manage={"every": 1}))
    with pytest.warns(TaskMemWarning, match="upkeep"):
        step = await add(memory, WORDINGS[0])
    assert await ids(memory) == {step}


@pytest.mark.parametrize("seed", range(2))
async def test_upkeep_in_many_batches_leaves_a_sound_store(make_memory, monkeypatch, seed):
    monkeypatch.setattr(upkeep, "_BATCH", 2)
    memory, chance = make_memory(policy=Policy(store={"max_items": 5})), random.Random(seed)
    for number in range(12):
        turns = [(chance.choice(WORDINGS), chance.choice("AB")) for _ in range(chance.randint(1, 3))]
        history = [message for turn in turns for message in exchange(*turn)]
        await memory.add_messages(history, outcome=chance.random() < 0.5, episode_id=str(number))
    planned, done = await memory.maintain(dry_run=True), await memory.maintain()
    assert done.merged and (done.merged, done.over_cap) == (planned.merged, planned.over_cap)
    assert done.kept == await memory.count() == 5
    assert await faults(memory) == []
    assert {step.id async for episode in memory.records("episode") for step in episode.steps} == await ids(
        memory
    )


def test_the_command_has_a_dry_run_and_limits(tmp_path):
    async def fill():
        async with TaskMem(
            vectorstore=ChromaDB(persist_directory=tmp_path, embedding=InstantEmbed())
        ) as memory:
            for text in (*WORDINGS, "another matter"):
                await add(memory, text)

    def run(*arguments):
        done = CliRunner().invoke(app, ["maintain", "--store", str(tmp_path), *arguments])
        assert done.exit_code == 0, done.output
        return done.output

    anyio.run(fill)
    assert "Would merge duplicates: 2" in run("--dry-run")
    assert "Would forget as old: 4" in run("--dry-run", "--max-age-days", "0")
    done = json.loads(run("--max-items", "1", "--json"))
    assert (len(done["merged"]), len(done["over_cap"]), done["kept"]) == (2, 1, 1)


async def test_actions_that_differ_by_a_sign_are_not_duplicates(memory):
    for action in ("return x + 1", "return x - 1", "git branch -d old", "git branch -D old"):
        await memory.add_messages(exchange("Fix it.", action), outcome=True)
    assert (await memory.maintain()).kept == 4


async def test_a_step_stays_small_however_many_duplicates_it_replaces(memory):
    for marks in range(EPISODES_A_STEP + 2):
        await memory.add_messages(exchange("Where is my card" + "?" * marks, "At the depot."), outcome=True)
    await memory.maintain()
    (step,) = await service_of(memory).read(lambda tx: list(tx.all(StoredStep, {})))
    assert len(step.outcomes) == EPISODES_A_STEP
