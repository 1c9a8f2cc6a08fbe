"""Writers on one server that take no lock: what they do at once, and what races with upkeep."""

import asyncio
import threading
import time

import pytest
from fixtures import assistant, exchange, user
from stores import store_at
from taskmem._backends.chroma.server.lease import Lease

from taskmem import InputError, NotFoundError, Policy, Verdict
from taskmem._backends.chroma import layout
from taskmem._backends.chroma.rows import ChromaStore
from taskmem._core.storage import journal
from taskmem._core.storage.schema import VERDICTS_A_STEP
from taskmem._core.write.credit import MAX_SERVED
from taskmem._memory import service_of
from taskmem.testing import ScriptedChat

on_server = pytest.mark.parametrize("place", ["server"], indirect=True)
LATE = exchange("My order is late.", "Track it.")


@pytest.fixture
def race(monkeypatch):
    """Runs `other` to its end between the moment at which `first` has read the store and its write."""

    async def run(first, other):
        loop, real, waiting = asyncio.get_running_loop(), ChromaStore.append, [other]

        def append(*arguments):
            if waiting:
                asyncio.run_coroutine_threadsafe(waiting.pop(), loop).result(120)
            real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(ChromaStore, "append", append)
            return await first

    return run


@pytest.fixture
async def pair(make_memory):
    """Two clients, and a step that two runs were served."""
    one, other = make_memory(), make_memory()
    (advice,) = (await one.add_messages(LATE, verdict=True, episode_id="first")).step_ids
    for name in "ab":
        await other.add_messages(exchange(f"Order {name}?", "Sent."), served=[advice], episode_id=name)
    return one, other, advice


@on_server
@pytest.mark.parametrize(
    ("second", "credit"), [(("b", False), (2, 1)), (("a", True), (1, 1)), (("a", False), (1, 1))]
)
async def test_feedbacks_at_once_credit_each_run_once_and_take_no_lease(
    pair, race, monkeypatch, second, credit
):
    one, other, advice = pair
    monkeypatch.delattr(Lease, "acquire")
    await race(one.feedback("a", True), other.feedback(*second))
    step = await other.get(advice)
    assert (step.trials, step.wins) == credit


@on_server
async def test_verdicts_and_outcomes_at_once_are_all_kept(pair, race):
    one, other, advice = pair
    said = [Verdict(True, comment=name) for name in "xy"]
    await race(
        *(
            m.add_messages(LATE, verdict=v, outcome=v, episode_id=v.comment)
            for m, v in zip(pair, said, strict=False)
        )
    )
    assert set((await one.get(advice)).verdicts) == {Verdict(True), *said}
    await other.forget("y")
    assert (await one.get(advice)).outcome == said[0]


@on_server
async def test_runs_that_part_at_once_do_not_end_in_one_episode(pair, race):
    ways = [[*LATE, user(way), assistant(way)] for way in ("Where?", "Cancel it.")]
    added = await race(*(memory.add_messages(way) for memory, way in zip(pair, ways, strict=False)))
    assert [step.action for step in (await pair[0].episode(added.episode_id)).steps] == [
        "Track it.",
        "Where?",
    ]
    assert await pair[0].count("episode") == 4


@on_server
async def test_a_write_that_races_with_upkeep_is_neither_lost_nor_left_without_its_step(
    pair, race, monkeypatch
):
    one, other, advice = pair
    await race(one.add_messages(LATE, episode_id="again"), other.forget("first"))
    assert [step.id for step in (await other.episode("again")).steps] == [advice]
    with pytest.raises(NotFoundError):
        await race(one.feedback("a", True), other.forget("a"))
    assert (await other.get(advice)).trials == 0


@on_server
async def test_a_write_that_comes_after_its_collection_has_gone_is_done_again(make_memory, race, monkeypatch):
    monkeypatch.setattr(layout, "ROUNDS_A_COLLECTION", 1)
    one, other = make_memory(), make_memory()
    for name in "ab":
        await one.add_messages(exchange(name, name), episode_id=name)
    await race(one.feedback("a", True), other.forget("b"))
    assert (await other.episode("a")).outcome == Verdict(True)


@on_server
async def test_writers_go_on_while_a_dead_one_holds_the_lease_and_its_fold_is_finished_later(
    pair, place, monkeypatch
):
    one, other, advice = pair
    monkeypatch.setattr(journal, "SHARED_ROUND_ROWS", 2)
    monkeypatch.setattr(journal, "_FOLDING_PLACES", 1)
    dead = store_at(**place)
    with dead.lock(write=True):
        with monkeypatch.context() as patch, pytest.raises(AttributeError):
            await one.add_messages(exchange("Order c?", "Sent."), served=[advice], outcome=True)
            patch.delattr(ChromaStore, "retire")
            dead.append(next(iter(dead.journal()[0])), [])  # To see that write.
            journal.Journal(dead).tidy()
        await one.feedback("a", True)
        assert (await other.get(advice)).trials == 2
    await other.feedback("b", True)
    assert (await one.get(advice)).trials == 3
    dead.close()


@on_server
async def test_an_export_shows_one_moment(pair):
    one, other, _ = pair
    loop, lines = asyncio.get_running_loop(), []

    def write(line):
        if '"record": "step"' in line and len(lines) == 1:
            asyncio.run_coroutine_threadsafe(other.add_messages(exchange("New?", "Yes.")), loop).result(120)
        lines.append(line)

    assert await service_of(one).export(write) == {"step": 3, "episode": 3}
    assert await one.count() == 4


async def test_a_clock_that_steps_back_loses_no_correction_and_leaves_nothing_pending(
    make_memory, monkeypatch
):
    memory, real = make_memory(eval_func=lambda _: (False, 0, "Ask first.")), time.time
    (step,) = (await memory.add_messages(LATE, verdict=True)).step_ids
    await memory.add_messages(exchange("Where do refunds go?", "To billing."), verdict=True)
    monkeypatch.setattr(time, "time", lambda: real() - 3600)
    await memory.add_messages(LATE, verdict=Verdict(False, comment="Refund it."))
    assert (await memory.get(step)).verdict.comment == "Refund it."
    # A newer step overrules an older one that is nearly the same.
    (newer,) = (await memory.add_messages(exchange("where do refunds go?", "To billing."))).step_ids
    assert [step.id for step in (await memory.recall("Where do refunds go?")).steps] == [newer]
    assert await memory.judge_pending() == 0


async def test_a_step_that_is_judged_in_every_run_keeps_its_latest_verdicts(memory):
    verdicts = [Verdict(True, comment=str(n)) for n in range(VERDICTS_A_STEP + 5)]
    for verdict in verdicts:
        await memory.add_messages(LATE, verdict=verdict)
    assert [step.verdicts async for step in memory.records()] == [tuple(verdicts[5:])]


async def test_forgetting_a_run_reads_few_episodes_and_keeps_a_step_that_a_long_run_shares(
    memory, monkeypatch
):
    long = [*LATE, *(message for n in range(260) for message in exchange(f"And {n}?", "Yes."))]
    await asyncio.gather(*(memory.add_messages(exchange(f"Order {n}", "Sent.")) for n in range(60)))
    await memory.add_messages(long, episode_id="long")
    (shared,) = (await memory.episode((await memory.add_messages(LATE, episode_id="short")).episode_id)).steps
    await service_of(memory).parts.db.write(lambda _: None, alone=True)
    read, real = set(), ChromaStore.get
    monkeypatch.setattr(ChromaStore, "get", lambda *call: read.update(call[2]) or real(*call))
    await memory.forget("short")
    assert len(read) < 12 and (await memory.get(shared.id)).episode_id == "long"


async def test_a_reviewed_rule_outlives_its_evidence(make_memory):
    memory = make_memory(chat_client=ScriptedChat("- Track it. [1]\n- Apologise. [1]"))
    await memory.add_messages(LATE, episode_id="run", outcome=False)
    kept, _ = (await memory.learn()).changes
    await memory.review(kept.id, "approved")
    await memory.forget("run")
    await memory.maintain()
    assert [(rule.id, rule.status) async for rule in memory.records("rule")] == [(kept.id, "approved")]
    assert await memory.count("episode") == 0


async def test_served_ids_have_a_limit(memory):
    with pytest.raises(InputError, match="limit of 10,000 ids"):
        await memory.add_messages(LATE, served=["s" + "a" * 12] * (MAX_SERVED + 1))


@pytest.mark.parametrize("place", ["embedded", "server"], indirect=True)
async def test_cancelling_ends_the_wait_for_a_held_store_and_its_thread(memory, place, monkeypatch):
    await memory.add_messages(LATE, episode_id="run")
    db, held, release = service_of(memory).parts.db, store_at(**place), threading.Event()
    entered, left, real = threading.Event(), threading.Event(), db._write_alone

    def watched(work):
        try:
            entered.set()
            return real(work)
        finally:
            left.set()

    def hold():
        with held.lock(write=True):
            entered.set()
            release.wait(120)

    holding = asyncio.ensure_future(asyncio.to_thread(hold))
    await asyncio.to_thread(entered.wait)
    entered.clear()
    monkeypatch.setattr(db, "_write_alone", watched)
    forgetting = asyncio.ensure_future(memory.forget("run"))
    await asyncio.to_thread(entered.wait)
    forgetting.cancel()
    assert await asyncio.to_thread(left.wait, 25)  # The store's own timeout is 30.
    release.set()
    await holding
    held.close()
    assert await memory.count() == 1


async def test_a_hung_critic_leaves_few_threads_and_none_that_holds_up_exit(make_memory, monkeypatch):
    monkeypatch.setattr("taskmem._core.write.critic._MOST_HUNG", 2)
    release, threads = threading.Event(), []

    def critic(_):
        threads.append(threading.current_thread())
        return release.wait()

    memory = make_memory(eval_func=critic, policy=Policy(encode={"critic_timeout": 0.05}))
    with pytest.warns(Warning, match="critic failed"):
        for n in range(6):
            await memory.add_messages(exchange(f"Order {n}", "Sent."))
    release.set()
    assert len(threads) <= 2 and all(thread.daemon for thread in threads)
