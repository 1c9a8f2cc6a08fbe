"""How many requests a client sends, and that they fit the quotas which every link enforces."""

import asyncio
import base64
import random

import pytest
from fixtures import call, exchange, result, user
from stores import step, unrecalled

from taskmem import StoreError, Verdict
from taskmem.testing import ScriptedChat


def order(number):
    return exchange(f"My order {number} is late.", "Track it.")


async def requests_of_recall(memory, number):
    memory.link.requests.clear()
    assert (await memory.recall(order(number)[:1])).rules
    return len(memory.link.requests)


async def test_a_recall_takes_few_requests(network, connect):
    writer, reader = connect(chat_client=ScriptedChat("- Track it. [1]")), connect()
    for number in range(10):
        await writer.add_messages(order(number), outcome=True)
    await writer.learn()
    network.pass_time()
    assert await requests_of_recall(reader, 1) <= 8
    assert await requests_of_recall(reader, 2) == 1
    await writer.add_messages(order(10), outcome=True)
    assert await requests_of_recall(reader, 10) == 2


@pytest.mark.parametrize("counts_values", [False, True])
async def test_records_of_any_size_and_number_fit_the_quotas(network, connect, counts_values):
    network.counts_values, memory = counts_values, connect().scoped("ü" * 200, "p" * 200)
    noise = " ".join(base64.b16encode(random.Random(n).randbytes(4)).decode().lower() for n in range(30_000))
    verdict = Verdict(False, 1, "评" * 5000, out_of=5)
    big = await memory.add_messages(
        [user("Read it."), call("read"), result(noise)], verdict=verdict, outcome=verdict
    )
    turns = 130 if counts_values else 320
    long = await memory.add_messages(
        [message for n in range(turns) for message in step(f"n{n}")], outcome=True
    )
    cold = connect().scoped("ü" * 200, "p" * 200)
    assert await cold.get(big.step_ids[0]) == await memory.get(big.step_ids[0])
    assert [each.id for each in (await cold.episode(long.episode_id)).steps] == [*long.step_ids]
    assert await cold.count() == turns + 1
    assert (await cold.erase("ü" * 200)).steps == turns + 1
    assert await memory.count() == 0
    assert bool(network.refused) == counts_values


@pytest.mark.parametrize("fault", ["drop", "delay"])
async def test_a_write_of_several_requests_is_whole_or_absent(network, connect, fault):
    writer, reader = connect(), connect()
    await writer.add_messages(step("first"))
    history = [message for n in range(310) for message in step(f"n{n}")]
    for number in range(3):
        assert await unrecalled(reader, ["first"]) == []
        with (
            writer.link.at_request(number, getattr(network, fault), lambda request: request.verb == "add"),
            pytest.raises(StoreError),
        ):
            await writer.add_messages(history)
        network.pass_time()
        assert await reader.count() == 1
        network.deliver()
    whole = 311 if fault == "delay" else 1  # The last request, which ends the write, has arrived after all.
    assert await asyncio.gather(reader.count(), connect().count()) == [whole, whole]
