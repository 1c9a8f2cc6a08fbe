"""Writes under a clock that steps back, at their limits, and when they are cancelled."""

import asyncio
import threading
import time

import pytest
from fixtures import exchange
from stores import store_at

from taskmem import InputError, Policy, Verdict
from taskmem._backends.chroma.rows import ChromaStore
from taskmem._core.storage.schema import VERDICTS_A_STEP
from taskmem._core.write.credit import MAX_SERVED
from taskmem._memory import service_of
from taskmem.testing import ScriptedChat

LATE = exchange("My order is late.", "Track it.")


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
    memory, make_memory, monkeypatch
):
    long = [*LATE, *(message for n in range(260) for message in exchange(f"And {n}?", "Yes."))]
    await asyncio.gather(*(memory.add_messages(exchange(f"Order {n}", "Sent.")) for n in range(60)))
    await memory.add_messages(long, episode_id="long")
    (shared,) = (await memory.episode((await memory.add_messages(LATE, episode_id="short")).episode_id)).steps
    read, real = set(), ChromaStore.rows_of
    monkeypatch.setattr(ChromaStore, "rows_of", lambda *call: read.update(call[1]) or real(*call))
    await make_memory().forget("short")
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


async def test_cancelling_ends_the_wait_for_a_held_store_and_its_thread(memory, place, monkeypatch):
    await memory.add_messages(LATE, episode_id="run")
    db, held, release = service_of(memory).parts.db, store_at(**place), threading.Event()
    entered, left, real = threading.Event(), threading.Event(), db._commit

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
    monkeypatch.setattr(db, "_commit", watched)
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
