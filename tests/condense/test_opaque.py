"""Condensing leaves a request valid, and loses nothing that only the provider can read."""

from itertools import pairwise

import pytest
from fixtures import assistant, system, user
from long_runs import TASK, anthropic, responses, run

from taskmem import Condenser
from taskmem.testing import ScriptedChat

ADDITION = system([{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "refund"}}])
COMPACTION = assistant([{"type": "compaction", "content": "Order 4711 is due.", "signature": "abc"}])


def condenser(limit=2000):
    return Condenser(ScriptedChat("Several tables were copied."), limit)


@pytest.mark.parametrize("feeds_back", [False, True])
async def test_a_system_turn_always_precedes_an_assistant_turn_or_ends_the_list(feeds_back):
    opening, rounds, short = [user(TASK), system("Work in the shop.")], run(40, anthropic)[1:], condenser()
    history = list(opening)
    for n in range(0, len(rounds), 2):
        history += [*rounds[n : n + 2], ADDITION if n == 6 else system(f"Turn {n} is over.")]
        sent = await short.condense(history)
        assert ("system", "user") not in pairwise(message["role"] for message in sent)
        assert opening[1] in sent and (ADDITION in sent) == (n >= 6) and sent[-2:] == history[-2:]
        history = sent if feeds_back else history
    assert "Turn 0 " not in str(sent) and short.count(sent) <= 2000


@pytest.mark.parametrize(
    ("shape", "compaction"),
    [(anthropic, COMPACTION), (responses, {"type": "compaction", "encrypted_content": "abc"})],
)
async def test_a_providers_own_summary_stays_first(shape, compaction):
    history = [compaction, *(item for item in run(40, shape) if item.get("role") != "system")]
    sent = await condenser().condense(history)
    assert sent[:2] == history[:2] and len(sent) < len(history) / 2


def test_a_providers_own_summary_counts():
    assert condenser().count([COMPACTION]) > 0


@pytest.mark.parametrize("place", range(1, 4))
async def test_an_unknown_item_stays_with_its_turn(place):
    history = run(40, responses)
    turn = history[5:8]
    turn.insert(place, {"type": "hologram", "depth": 3})
    history[5:8] = turn
    sent = await condenser(3000).condense(history)
    start = sent.index(turn[place]) - place
    assert len(sent) < len(history) / 2
    # After a result, it opens the next reply.
    assert sent[start : start + 4] == turn if place < 3 else sent[start + 3 : start + 7] == history[8:12]


async def test_a_giant_result_before_a_closing_system_turn_is_clipped_not_summarised():
    history = [user(TASK), *anthropic("calls", [("c", "dump", "row " * 9000)]), system("Be careful.")]
    sent = await condenser().condense(history)
    assert len(sent) == 4 and "characters clipped" in str(sent[2])
