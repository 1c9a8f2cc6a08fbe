"""When the distiller is called, and what becomes of its work after an error, a race or a removal."""

import anyio
import pytest
from distilling import ASK, NEW, OLD, Distiller, changes, edit, edits, new_runs, playbook, store_run
from fixtures import assistant, call, exchange, result, user

from taskmem import InputError, LLMChatResponse, ModelError, Policy, TaskMemWarning, Verdict
from taskmem._core.learn import calls
from taskmem.testing import ScriptedChat

CORRECTED = Verdict(False, comment="Ask for the receipt.")
ONE_RUN_A_CALL = Policy(encode={"window": 700})
LONG_ASK = f"{ASK} " * 10


@pytest.fixture
def distiller():
    return Distiller(edit("add", OLD))


@pytest.fixture
def memory(make_memory, distiller):
    return make_memory(chat_client=distiller)


class Held(ScriptedChat):
    """A model that answers only once `answer` is set."""

    def __init__(self, reply=f"- {OLD}"):
        self.asked, self.answer = anyio.Event(), anyio.Event()

        async def slowly(_):
            self.asked.set()
            await self.answer.wait()
            return reply

        super().__init__(slowly)


async def test_the_first_recall_near_a_run_learns_and_any_process_serves_it(memory, make_memory, distiller):
    await store_run(memory, True)
    assert not (await memory.recall("Suggest a soup recipe.")).text and not distiller.calls
    recall = await memory.recall(f"{ASK} I live in Oslo.")
    assert (recall.source, len(distiller.calls)) == ("distilled", 1) and "Oslo" not in distiller.request
    await memory.aclose()
    assert (await make_memory().recall(ASK)).rules == recall.rules
    with pytest.raises(InputError, match="chat_client"):
        await make_memory().learn()


@pytest.mark.parametrize(
    ("run", "is_read"),
    [
        ({"outcome": False}, True),
        ({"outcome": None, "verdict": False}, True),
        ({"outcome": Verdict(comment="Too slow.")}, True),
        ({"outcome": True}, False),
        ({"outcome": None}, False),
        ({"outcome": False, "ask": "Suggest a soup recipe."}, False),
    ],
)
async def test_a_recall_spends_a_call_on_a_near_run_that_failed_or_was_corrected(
    memory, distiller, run, is_read
):
    await store_run(memory, True)
    await memory.learn()
    await store_run(memory, **run)
    for _ in range(2):
        await memory.recall(ASK)
    assert len(distiller.calls) == 1 + is_read


@pytest.mark.parametrize("outcome", [True, None])
async def test_wins_and_heartbeats_wait_for_a_batch(memory, distiller, outcome):
    for n in range(26):
        ask = f"Scheduled check at {n}:30. If nothing needs attention, say so."
        await store_run(memory, outcome, ask=ask, served=await memory.recall(ask))
    assert [len(new_runs(messages)) for messages in distiller.calls] == [1, 12, 12]


async def test_a_recall_makes_one_call_however_many_scopes_wait(memory, distiller):
    ann = memory.scoped("ann", "shop")
    for view in (memory, memory.scoped("ann"), ann):
        await store_run(view)
    for made in (1, 2, 3, 3):
        await ann.recall(ASK)
        assert len(distiller.calls) == made


async def test_a_run_is_read_when_it_has_ended_and_again_when_its_outcome_changes(memory, distiller):
    history = [user(ASK), call("get_order"), result(ASK)]
    await memory.add_messages(history, episode_id="run")
    await memory.recall(history)
    assert not distiller.calls
    for outcome, read in ((True, 1), (True, 0), (False, 1)):
        await memory.feedback("run", outcome)
        assert await memory.learn() == read
    assert (await playbook(memory))[OLD].runs_for == 1


async def test_under_a_limit_failed_runs_are_read_first(memory, distiller):
    for outcome in (True, CORRECTED, None):
        await store_run(memory, outcome)
    assert await memory.learn(limit=1) == 1 and CORRECTED.comment in distiller.request
    assert (await memory.learn(limit=0), await memory.learn(), await memory.learn()) == (0, 2, 0)
    with pytest.raises(InputError, match="limit"):
        await memory.learn(limit=-1)


async def test_runs_lost_to_an_outage_leave_a_rule_served(memory, distiller):
    await store_run(memory)
    await memory.learn()
    distiller.will()
    for n in range(10):
        run = [user(ASK), call("refund", n=n), result("HTTP 503 Service Unavailable"), assistant("Sorry.")]
        await memory.add_messages(run, served=await memory.recall(ASK), outcome=False)
    assert [rule.text for rule in (await memory.recall(ASK)).rules] == [OLD]
    rule = (await playbook(memory))[OLD]
    assert (rule.trials, rule.wins, rule.runs_against) == (10, 0, 0)


async def test_a_failing_model_is_left_alone_for_longer_each_time(make_memory, monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(calls, "time", clock := Clock())
    chat = ScriptedChat([*[ModelError("429: no credit is left")] * 2, f"- {OLD}"])
    memory = make_memory(chat_client=chat)
    await store_run(memory, CORRECTED)
    with pytest.warns(TaskMemWarning, match="no credit"):
        for clock.now, made in ((0, 1), (1, 1), (29, 1), (31, 2), (62, 2), (90, 2)):
            assert CORRECTED.comment in (await memory.recall(ASK)).text and len(chat.calls) == made
    clock.now = 92
    assert OLD in (await memory.recall(ASK)).text


async def test_a_failing_model_is_not_asked_to_pick_steps_by_every_recall(make_memory):
    chat = ScriptedChat(ModelError("429: no credit is left"))
    memory = make_memory(chat_client=chat, policy=Policy(retrieve={"strategy": "llm", "top_k": 1}))
    for comment in (OLD, NEW):
        await store_run(memory, (False, 0, comment))
    with pytest.warns(TaskMemWarning, match="no credit"):
        served = [len((await memory.recall(ASK)).rules) for _ in range(3)]
    assert (served, len(chat.calls)) == ([1, 1, 1], 1)


async def test_a_reply_that_was_cut_off_makes_no_edit(make_memory):
    chat = ScriptedChat([LLMChatResponse(f"- {NEW} [1]\n- Never", "length"), f"- {OLD}"])
    memory = make_memory(chat_client=chat)
    await store_run(memory)
    with pytest.raises(ModelError, match="cut off"):
        await memory.learn()
    assert changes(await memory.learn()) == [("added", OLD)]


async def test_a_late_reply_is_waited_for_once_and_is_kept(make_memory):
    memory = make_memory(chat_client=(chat := Held()), policy=Policy(encode={"distill_timeout": 0.2}))
    await store_run(memory, CORRECTED)
    with pytest.warns(TaskMemWarning, match="late"):
        await memory.recall(ASK)
    assert (await memory.recall(ASK)).source == "quoted"
    chat.answer.set()
    await memory.learn()
    assert OLD in (await memory.recall(ASK)).text and len(chat.calls) == 1


async def test_learning_resumes_where_it_stopped(make_memory):
    memory = make_memory(chat_client=ScriptedChat([f"- {OLD}", OSError("down")]), policy=ONE_RUN_A_CALL)
    for _ in range(3):
        await store_run(memory, ask=LONG_ASK)
    with pytest.warns(TaskMemWarning, match="2 runs were not learned"):
        learned = await memory.learn()
    assert (learned, learned.unread, changes(learned)) == (1, 2, [("added", OLD)])
    await memory.aclose()
    later = make_memory(chat_client=Distiller(edit("confirm", rules=[OLD])))
    assert await later.learn() == 2 and (await playbook(later))[OLD].runs_for == 3


async def test_a_cancelled_call_leaves_its_runs_unread(make_memory):
    memory = make_memory(chat_client=(chat := Held()))
    await store_run(memory)
    async with anyio.create_task_group() as group:
        group.start_soon(memory.learn)
        await chat.asked.wait()
        group.cancel_scope.cancel()
    chat.answer.set()
    assert await memory.learn() == 1


async def test_a_rebuild_writes_the_learned_rules_anew_from_the_runs_alone(memory, distiller):
    distiller.will(edit("add", OLD), edit("add", "Smile."))
    for _ in range(2):
        await store_run(memory)
    await memory.review((await memory.learn()).changes[1].id, "approved")
    distiller.will(edit("add", NEW))
    learned = await memory.learn(rebuild=True)
    assert (learned, changes(learned)) == (2, [("dropped", OLD), ("added", NEW)])
    assert OLD not in distiller.request and (await playbook(memory)).keys() == {"Smile.", NEW}


@pytest.mark.parametrize(
    ("replies", "left"),
    [
        (["I cannot help."], OLD),
        ([edits(edit("confirm", rules=["R1"]))], OLD),
        ([edits(7), f"- {NEW}"], NEW),
    ],
)
async def test_a_rebuild_drops_the_old_rules_with_the_first_new_one(memory, make_memory, replies, left):
    for _ in range(2):
        await store_run(memory, ask=LONG_ASK)
    await memory.learn()
    await make_memory(chat_client=ScriptedChat(replies), policy=ONE_RUN_A_CALL).learn(rebuild=True)
    assert [*await playbook(memory)] == [left]


async def test_a_comment_is_quoted_again_once_no_rule_explains_its_run(memory, distiller):
    await memory.add_messages(
        [user(ASK), call("refund"), result("sent"), assistant("Done.")], outcome=CORRECTED
    )
    await store_run(memory, True, ask="Suggest a soup recipe.")
    await memory.learn()
    assert CORRECTED.comment not in (await memory.recall(ASK)).text
    distiller.will(edit("add", "Salt the soup.", runs=[2]))
    await memory.learn(rebuild=True)
    assert CORRECTED.comment in (await memory.recall(ASK)).text


async def test_of_two_distillers_at_once_the_later_makes_no_edit(memory, make_memory):
    slow = make_memory(chat_client=(chat := Held(f"- {NEW}")))
    await store_run(memory)
    async with anyio.create_task_group() as group:
        group.start_soon(slow.learn)
        await chat.asked.wait()
        await memory.learn()
        chat.answer.set()
    assert [*await playbook(memory)] == [OLD] and await memory.learn() == 0


@pytest.mark.parametrize("is_one_memory", [True, False])
async def test_two_calls_of_learn_share_a_long_backlog(make_memory, is_one_memory):
    first = make_memory(chat_client=ScriptedChat(f"- {OLD}"), policy=ONE_RUN_A_CALL)

    async def overtaken(_):
        await first.learn(limit=1)
        return f"- {OLD}"

    second = first if is_one_memory else make_memory(chat_client=ScriptedChat(overtaken))
    for _ in range(9):
        await store_run(first, ask=LONG_ASK)
    async with anyio.create_task_group() as group:
        for _ in range(2 if is_one_memory else 1):
            group.start_soon(second.learn)
    assert (await playbook(first))[OLD].runs_for == 9


async def test_a_run_that_is_forgotten_during_the_call_teaches_nothing(make_memory):
    memory = make_memory(chat_client=(chat := Held()))
    run = await store_run(memory)
    async with anyio.create_task_group() as group:
        group.start_soon(memory.learn)
        await chat.asked.wait()
        await memory.forget(run.episode_id)
        chat.answer.set()
    assert await playbook(memory) == {}


@pytest.mark.parametrize("op", ["reword", "replace"])
@pytest.mark.parametrize("by", ["learn", "recall"])
async def test_erasure_leaves_what_others_support_and_has_it_worded_anew(memory, distiller, by, op):
    shop, hers = memory.scoped(project="shop"), "Refund at once in a hospice."
    await shop.scoped("ann").add_messages(
        exchange(f"{ASK} I am in a hospice.", "No."), outcome=False, share=True
    )
    distiller.will(edit("add", OLD), edit("add", hers))
    await memory.learn()
    await store_run(shop.scoped("bob"), share=True)
    distiller.will(edit("confirm", rules=[OLD]))
    await memory.learn()
    await memory.erase("ann")
    (kept,) = (await playbook(shop)).values()
    assert (kept.text, kept.runs_for) == (OLD, 1)
    distiller.will(edit(op, NEW, rules=[OLD]))
    for _ in range(2):
        await (shop.learn() if by == "learn" else shop.recall(ASK))
    assert (
        len(distiller.calls) == 3 and "reword it" in distiller.request and "hospice" not in distiller.request
    )
    assert [(rule.id, rule.text) for rule in (await playbook(shop)).values()] == [(kept.id, NEW)]
    await memory.erase("bob")
    assert await playbook(shop) == {}
