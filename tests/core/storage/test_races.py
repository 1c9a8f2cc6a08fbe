"""Clients of one server who write at once, and requests that arrive late."""

import asyncio
import itertools
import os
import random
import threading
import time
from contextlib import ExitStack, suppress

import chromadb
import pytest
from fixtures import exchange
from stores import step, unrecalled

from taskmem import NotFoundError, StoreError, Verdict
from taskmem._memory import service_of

LATE = exchange("My order is late.", "Track it.")
SEEDS = range(int(os.environ.get("MODEL_SEEDS", "1")))


def is_write(request):
    return request.is_write


@pytest.fixture
def race(network, connect):
    """Holds `every` request of `first` in turn while another client runs `second`, for a new user each time.

    Yields the user's view in both clients and a new one. With `same`, the held client reads meanwhile.
    """
    one, other = connect(), connect()

    async def rounds(prepare, first, second, *, same=False, every=1):
        loop = asyncio.get_running_loop()
        for number in itertools.count(0, every):
            user = f"user{number}"
            ours, theirs = one.scoped(user), other.scoped(user)
            await prepare(theirs)
            await ours.count()

            async def meanwhile(ours=ours, theirs=theirs):
                await second(theirs)
                if same:
                    await asyncio.wait([asyncio.ensure_future(ours.count())], timeout=0.5)

            def hold(_):
                asyncio.run_coroutine_threadsafe(meanwhile(), loop).result(60)

            with one.link.at_request(number, hold) as met, suppress(NotFoundError):
                await first(ours)
            if not met:
                return
            for memory in (ours, theirs, connect().scoped(user)):
                yield memory

    return rounds


@pytest.fixture
def comments(chroma_server, connect):
    """The comments that Chroma's own client finds in the store."""

    def read(**where):
        settings = chromadb.Settings(anonymized_telemetry=False)
        client = chromadb.HttpClient("127.0.0.1", chroma_server.port, settings=settings)
        rows = client.get_collection(connect.collection, embedding_function=None).get(where=where or None)
        return sorted(row["comment"] for row in rows["metadatas"] if "comment" in row)

    return read


def judged(name, comment=None):
    verdict = Verdict(True, comment=comment or name)
    return lambda memory: memory.add_messages(LATE, verdict=verdict, outcome=verdict, episode_id=name)


def in_turn(*operations):
    async def run(memory):
        for operation in operations:
            await operation(memory)

    return run


def forget(name):
    return lambda memory: memory.forget(name)


async def said(memory):
    return sorted([verdict.comment async for each in memory.records() for verdict in each.verdicts])


async def runs(memory):
    return {run.id: len(run.steps) async for run in memory.records("episode")}


async def test_verdicts_at_once_on_one_step_are_all_kept(race):
    async for memory in race(judged("a"), judged("b"), judged("c"), same=True):
        assert await said(memory) == ["a", "b", "c"]


async def test_the_same_feedback_at_once_counts_once(race):
    async def prepare(memory):
        (advice,) = (await memory.add_messages(LATE, verdict=True)).step_ids
        await memory.add_messages(step("served"), served=[advice], episode_id="run")

    def feedback(memory):
        return memory.feedback("run", True)

    async for memory in race(prepare, feedback, feedback):
        assert [(each.trials, each.wins) async for each in memory.records()] == [(1, 1), (0, 0)]


@pytest.mark.parametrize("others", ["a", "ab"])
async def test_a_run_keeps_its_step_while_the_others_that_took_it_are_forgotten(race, others):
    async for memory in race(in_turn(*map(judged, others)), judged("c"), in_turn(*map(forget, others))):
        assert (await runs(memory), await said(memory)) == ({"c": 1}, ["c"])


async def test_a_run_that_is_added_during_a_forget_keeps_its_step(race):
    async for memory in race(judged("a"), forget("a"), judged("b"), every=4):
        assert (await runs(memory), await said(memory)) == ({"b": 1}, ["b"])


@pytest.mark.parametrize("number", range(6))
async def test_a_run_that_is_added_during_two_forgets_keeps_its_step(connect, number):
    """The slow client has read that "b" shares the step, and then finds that no run does."""
    slow, other, loop = connect(), connect(), asyncio.get_running_loop()
    await in_turn(judged("a"), judged("b"))(other)
    await slow.count()
    waiting, reads = [forget("b"), judged("c")], itertools.count()

    def meanwhile(request):
        while waiting and (request.is_write or (len(waiting) == 2 and next(reads) == number)):
            asyncio.run_coroutine_threadsafe(waiting.pop(0)(other), loop).result(60)

    slow.link.answer = meanwhile
    await slow.forget("a")
    for memory in (slow, other, connect()):
        assert (await runs(memory), await said(memory)) == ({"c": 1}, ["c"])


async def test_an_add_does_not_bring_back_the_verdict_of_a_run_that_is_forgotten_meanwhile(
    network, connect, race
):
    """After this many removals, a client asks for each mark only when it needs it."""
    await service_of(connect()).parts.db.write(lambda tx: tx.remove(map(str, range(300))))
    network.pass_time()
    async for memory in race(judged("a"), judged("b"), forget("a")):
        assert (await runs(memory), await said(memory)) == ({"b": 1}, ["b"])


async def test_three_runs_that_are_forgotten_at_once_take_their_shared_step_with_them(network, connect):
    clients, all_have_read = {name: connect() for name in "abc"}, threading.Barrier(3)
    await in_turn(*map(judged, clients))(connect())

    def wait(_):
        all_have_read.wait(60)

    with ExitStack() as stack:
        for memory in clients.values():
            stack.enter_context(memory.link.at_request(0, wait, is_write))
        await asyncio.gather(*(memory.forget(name) for name, memory in clients.items()))
    assert await connect().count() == 0


async def test_a_verdict_that_two_runs_gave_at_once_outlives_either(race):
    for gone in "bc":
        second = judged(f"c{gone}", "same")
        async for memory in race(judged("a"), judged(f"b{gone}", "same"), second):
            with suppress(NotFoundError):
                await memory.forget(2 * gone)
            assert (await said(memory))[-1] == "same"


async def test_feedback_does_not_bring_back_a_run_that_is_forgotten_meanwhile(race):
    def feedback(memory):
        return memory.feedback("a", Verdict(False, comment="private"))

    async for memory in race(judged("a"), feedback, forget("a"), same=True):
        assert (await runs(memory), await memory.count()) == ({}, 0)


async def test_a_write_that_races_with_an_erasure_leaves_no_text_or_a_whole_run(connect, comments):
    writer, eraser, loop = connect(), connect(), asyncio.get_running_loop()
    await judged("a")(writer.scoped("ann"))

    def add_meanwhile(_):
        asyncio.run_coroutine_threadsafe(judged("b")(writer.scoped("ann")), loop).result(60)

    with eraser.link.at_request(0, add_meanwhile, is_write):
        await eraser.erase("ann")
    assert (await runs(writer), comments()) == ({}, [])


@pytest.mark.parametrize("number", range(2))
async def test_a_slow_forget_loses_no_run_and_undoes_no_erasure(network, connect, comments, number):
    slow, memory, loop, added = connect(), connect(), asyncio.get_running_loop(), []
    await judged("private")(memory.scoped("ann"))
    await memory.add_messages(step("spare"), episode_id="spare")

    async def meanwhile():
        network.pass_time(120)
        await memory.erase("ann")
        for name in "abcdef":
            added.append((await memory.add_messages(step(name))).episode_id)
        await memory.forget(added.pop(2))

    def hold(_):
        asyncio.run_coroutine_threadsafe(meanwhile(), loop).result(60)

    with slow.link.at_request(number, hold, is_write):
        await slow.forget("spare")
    for each in (slow, memory, connect()):
        assert (await runs(each), await each.count()) == (dict.fromkeys(added, 1), 5)
    assert comments() == []


async def test_a_slow_write_is_seen_by_a_client_that_looked_meanwhile(network, connect):
    slow, reader, loop = connect(), connect(), asyncio.get_running_loop()
    await slow.add_messages(step("first"))

    def hold(_):
        network.pass_time()
        asyncio.run_coroutine_threadsafe(unrecalled(reader, ["first", "first"]), loop).result(60)

    with slow.link.at_request(0, hold, is_write):
        await slow.add_messages(step("slow"))
    assert await unrecalled(reader, ["slow"]) == []


async def test_a_write_that_arrives_after_its_failure_and_is_repeated_is_seen_by_all(network, connect):
    writer, reader = connect(), connect()
    await writer.add_messages(step("first"))
    with writer.link.at_request(0, network.delay, is_write), pytest.raises(StoreError):
        await writer.add_messages(step("late"), episode_id="late")
    network.pass_time()
    assert await unrecalled(reader, ["first", "first"]) == []
    network.deliver()
    await writer.add_messages(step("late"), episode_id="late")
    assert await unrecalled(reader, ["late"]) == []


async def test_an_erasure_that_arrives_after_its_failure_voids_no_later_write(network, connect):
    eraser, writer = connect(), connect()
    await judged("a")(writer.scoped("ann"))
    with eraser.link.at_request(0, network.delay, is_write), pytest.raises(StoreError):
        await eraser.erase("ann")
    network.pass_time()
    assert await writer.count() == await writer.count() == 1
    network.deliver()
    await judged("b")(writer.scoped("ann"))
    assert await runs(writer) == await runs(connect()) == {"b": 1}


async def test_requests_that_all_arrive_again_change_nothing(network, connect):
    memory = connect()
    memory.link.answer = lambda request: network.repeat(request) if request.verb == "delete" else None
    await in_turn(judged("a"), judged("b"), forget("b"), judged("c"), forget("c"))(memory)
    network.deliver()
    assert await said(connect()) == ["a"]
    memory.link.answer = lambda request: network.repeat(request) if request.is_write else None
    await in_turn(judged("d"), forget("a"), forget("d"))(memory)
    network.deliver()
    assert await connect().count() == 0


async def test_a_client_that_was_idle_sees_what_was_indexed_and_replaced_meanwhile(network, connect):
    idle, busy = connect(), connect()
    await judged("a")(busy)
    await idle.recall("My order is late.")
    for number in range(75):
        await busy.add_messages(LATE, verdict=Verdict(True, comment=f"b{number}"), episode_id="a")
    await busy.add_messages(step("new"))
    await busy.maintain()
    assert await said(idle) == await said(connect())
    assert await unrecalled(idle, ["new"]) == []


async def test_a_look_that_fails_half_way_misses_nothing(network, connect):
    reader, writer = connect(), connect()
    await judged("a")(writer)
    assert await said(reader) == ["a"]
    await judged("b")(writer)
    with reader.link.at_request(1, network.drop), pytest.raises(StoreError):
        await reader.count()
    assert await said(reader) == ["a", "b"]


async def test_a_read_sees_an_acknowledged_verdict_whose_row_is_replaced_meanwhile(connect):
    reader, writer, loop = connect(), connect(), asyncio.get_running_loop()
    (name,) = (await judged("a")(writer)).step_ids
    await reader.get(name)
    await judged("a", "second")(writer)

    def replace_rows(_):
        asyncio.run_coroutine_threadsafe(judged("b")(writer), loop).result(60)

    with reader.link.at_request(1, replace_rows):
        assert "second" in [verdict.comment for verdict in (await reader.get(name)).verdicts]


async def test_chromas_own_client_filters_by_verdict(connect, comments):
    memory = connect()
    await memory.add_messages(LATE, verdict=Verdict(True, 0.9, "Good."), outcome=Verdict(False, 0.2, "Lost."))
    assert (comments(correctness=False), comments(score={"$gt": 0.5})) == (["Lost."], ["Good."])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("removals", [0, 300])
async def test_clients_that_write_at_once_agree_with_a_simple_model(network, connect, seed, removals):
    """In each round, each client adds, judges or forgets a run. The runs share their few steps.

    After many `removals`, a client no longer reads all their marks at its start.
    """
    await service_of(connect()).parts.db.write(lambda tx: tx.remove(map(str, range(removals))))
    network.pass_time()
    chance, clients, model = random.Random(seed), [connect() for _ in range(4)], {}

    def jolt(request):
        time.sleep(chance.random() * 0.02)
        return network.repeat(request) if request.verb != "collections" and chance.random() < 0.3 else None

    def operation(memory, name):
        if name not in model:
            model[name] = (question := chance.choice("ab"), None)
            verdict = Verdict(True, comment=name)
            return memory.add_messages(step(question), verdict=verdict, episode_id=name)
        if chance.random() < 0.6:
            del model[name]
            return memory.forget(name)
        model[name] = (model[name][0], won := chance.random() < 0.5)
        return memory.feedback(name, won)

    for memory in clients:
        memory.link.answer = jolt
    for turn in range(7):
        names = chance.sample([*model, *(f"{turn}-{n}" for n in range(4))], len(clients))
        await asyncio.gather(*map(operation, clients, names))
        if chance.random() < 0.5:
            network.pass_time()
            network.deliver()
        for memory in (chance.choice(clients), connect()):
            found = {
                run.id: (*(each.action for each in run.steps), run.outcome and run.outcome.correctness)
                async for run in memory.records("episode")
            }
            assert (found, await said(memory)) == (model, sorted(model)), turn
            assert await memory.count() == len({question for question, _ in model.values()}), turn
