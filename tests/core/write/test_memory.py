"""Steps, episodes and verdicts, through the public API."""

import copy
import random

import anyio
import openai
import pytest
from fixtures import assistant, call, exchange, result, system, user

from taskmem import InputError, NotFoundError, Policy, TaskMem, Verdict, with_memory
from taskmem.testing import ScriptedChat

RUN = [
    system("You sell tickets."),
    user("Move my flight to Friday."),
    call("find_booking", name_on_ticket="Lee"),
    result("booking 17 is basic economy"),
    assistant("Basic economy cannot be moved."),
    user("Then cancel it."),
    call("cancel_booking", booking=17),
    result("cancelled"),
    assistant("It is cancelled."),
]


async def test_each_assistant_turn_is_a_step(memory):
    recorded = await memory.add_messages(RUN)
    steps = (await memory.episode(recorded.episode_id)).steps
    assert [step.id for step in steps] == recorded.step_ids
    assert [step.tools for step in steps] == [("find_booking",), (), ("cancel_booking",), ()]
    assert {step.task for step in steps} == {"Move my flight to Friday."}
    assert steps[0].action == 'find_booking({"name_on_ticket": "Lee"})'
    assert steps[0].result == steps[1].observation == "booking 17 is basic economy"
    assert steps[2].observation == "Then cancel it."
    assert await memory.get(steps[2].id) == steps[2]


async def test_a_history_that_grows_is_stored_once_as_one_episode(memory):
    adds = [await memory.add_messages(RUN[:end]) for end in range(2, len(RUN) + 1)]
    assert [len(add.step_ids) for add in adds] == [0, 1, 0, 1, 0, 1, 0, 1]
    assert len({add.episode_id for add in adds}) == await memory.count("episode") == 1
    episode = await memory.episode(adds[-1].episode_id)
    assert [m.content for m in episode.messages] == [m["content"] or "" for m in RUN]
    assert (await memory.get(adds[1].step_ids[0])).result == "booking 17 is basic economy"


async def test_a_run_resent_turn_by_turn_leaves_no_second_episode(memory):
    first = await memory.add_messages(RUN)
    again = [await memory.add_messages(RUN[:end]) for end in range(3, len(RUN) + 1)]
    assert not any(add.step_ids for add in again)
    assert again[-1].episode_id == first.episode_id
    assert await memory.count("episode") == 1


async def test_the_same_history_added_at_once_is_stored_and_judged_once(make_memory):
    judged, new = [], []

    async def critic(messages):
        judged.append(messages)
        await anyio.sleep(0.05)
        return True

    memory = make_memory(eval_func=critic)

    async def add():
        new.extend((await memory.add_messages(RUN)).step_ids)

    async with anyio.create_task_group() as group:
        for _ in range(6):
            group.start_soon(add)
    assert len(new) == await memory.count() == 4
    assert len(judged) == 1


async def test_the_system_prompt_is_no_part_of_a_steps_identity(memory):
    greeting = [assistant("Hello!"), *RUN[1:]]
    first = await memory.add_messages([system("It is 09:00."), *greeting[:3]])
    second = await memory.add_messages([system("It is 09:01."), *greeting])
    assert second.episode_id == first.episode_id
    assert await memory.count() == 5


async def test_without_a_user_the_task_is_the_system_prompt(memory):
    one = await memory.add_messages([system("Back up the database."), assistant("Done.")])
    other = await memory.add_messages([system("Rotate the keys."), assistant("Done.")])
    assert one.episode_id != other.episode_id
    assert (await memory.get(other.step_ids[0])).task == "Rotate the keys."


async def test_outcomes_belong_to_episodes_not_to_a_shared_opening(memory):
    bad = await memory.add_messages([*RUN[:4], assistant("I moved it anyway.")], outcome=False)
    good = await memory.add_messages(RUN, outcome=True)
    assert bad.episode_id != good.episode_id
    assert {s.outcome.correctness for s in (await memory.episode(bad.episode_id)).steps} == {False}
    assert {s.outcome.correctness for s in (await memory.episode(good.episode_id)).steps} == {True}
    assert (await memory.get(bad.step_ids[0])).outcome is None
    assert (await memory.get(bad.step_ids[1])).outcome == Verdict(False)


async def test_a_run_that_stops_early_does_not_take_the_blame_to_a_longer_one(memory):
    whole = await memory.add_messages(RUN, outcome=True)
    short = await memory.add_messages(RUN[:5])
    await memory.feedback(short.episode_id, False)
    assert (await memory.episode(whole.episode_id)).outcome == Verdict(True)


async def test_each_episode_keeps_its_own_result_of_a_shared_call(memory):
    down = await memory.add_messages([*RUN[:3], result("Error: timeout")])
    up = await memory.add_messages(RUN)
    assert (await memory.episode(down.episode_id)).steps[0].result == "Error: timeout"
    assert (await memory.episode(up.episode_id)).steps[0].result == "booking 17 is basic economy"


async def test_a_named_episode_accepts_a_sliding_window(memory):
    await memory.add_messages(RUN[:5], episode_id="run")
    await memory.add_messages(RUN[5:], episode_id="run")
    await memory.add_messages(RUN[:3], episode_id="run")
    episode = await memory.episode("run")
    assert [m.content for m in episode.messages] == [m["content"] or "" for m in RUN]


async def test_feedback_comes_later_from_another_memory_by_either_id(make_memory, llm):
    first = make_memory()
    with openai.OpenAI(**llm.client_kwargs) as sdk:
        client = with_memory(sdk, first)
        reply = client.chat.completions.create(model="m", messages=RUN[:4])
        client.flush()
    await first.aclose()
    later = make_memory()
    episode = await later.episode(reply.id)
    await later.feedback(episode.id, (True, 1, "Fine."))
    await later.feedback(reply.id, Verdict(False, 0.0, "Refunded twice."))
    assert (await later.get(episode.steps[1].id)).outcome == Verdict(False, 0.0, "Refunded twice.")
    with pytest.raises(NotFoundError, match="nothing-like-it"):
        await later.feedback("nothing-like-it", True)


async def test_differing_verdicts_are_all_kept(memory):
    (step_id,) = (await memory.add_messages(RUN[:3], verdict=True)).step_ids
    for verdict in (True, 0.7, (False, None, "No.")):
        await memory.add_messages(RUN[:3], verdict=verdict)
    step = await memory.get(step_id)
    assert step.verdicts == (Verdict(True), Verdict(score=0.7), Verdict(False, None, "No."))
    assert step.verdict == step.verdicts[-1]


async def test_the_critic_sees_a_new_last_step_and_again_its_result(make_memory):
    seen = []
    memory = make_memory(eval_func=lambda messages: seen.append(messages))
    for end in (3, 3, 4, 4, 9):
        await memory.add_messages(RUN[:end])
    assert [len(messages) for messages in seen] == [3, 4, 9]
    assert (seen[1][-1].role, seen[1][-1].name) == ("tool", "find_booking")
    await memory.add_messages(exchange("Hello", "Hi"), verdict=True)
    assert len(seen) == 3


async def test_a_policy_has_the_critic_judge_each_new_step(make_memory):
    memory = make_memory(eval_func=len, policy=Policy(encode={"judge": "each"}))
    recorded = await memory.add_messages(RUN)
    assert [(await memory.get(step)).verdict.score for step in recorded.step_ids] == [4, 6, 8, 9]


async def test_judging_that_was_cut_short_resumes(make_memory):
    async def interrupted(_):
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await make_memory(eval_func=interrupted).add_messages(RUN[:4])
    later = make_memory(eval_func=lambda messages: (True, None, messages[-1].content))
    assert [await later.judge_pending(), await later.judge_pending()] == [1, 0]
    assert [step.verdict.comment async for step in later.records()] == ["booking 17 is basic economy"]


async def test_forgetting_an_episode_spares_what_another_shares(memory):
    bad = await memory.add_messages([*RUN[:4], assistant("I moved it anyway.")], outcome=False)
    good = await memory.add_messages(RUN, outcome=True)
    await memory.forget(bad.episode_id)
    assert await memory.count() == 4
    shared = await memory.get(bad.step_ids[0])
    assert (shared.episode_id, shared.outcome) == (good.episode_id, Verdict(True))
    assert (await memory.episode(good.episode_id)).messages[0].content == "You sell tickets."
    with pytest.raises(NotFoundError):
        await memory.forget(bad.episode_id)


async def test_a_forgotten_step_leaves_its_episode(memory):
    recorded = await memory.add_messages(RUN)
    await memory.forget(recorded.step_ids[1])
    assert await memory.get(recorded.step_ids[1]) is None
    assert len((await memory.episode(recorded.episode_id)).steps) == 3


async def test_records_are_paged_in_either_order(memory):
    history = [m for n in range(270) for m in exchange(f"question {n}", f"answer {n}")]
    ids = (await memory.add_messages(history)).step_ids
    assert [step.id async for step in memory.records()] == ids
    assert [step.id async for step in memory.records(limit=2, offset=1, newest_first=True)] == ids[-2:-4:-1]


async def test_the_callers_list_is_never_changed(memory):
    messages = copy.deepcopy(RUN)
    await memory.add_messages(messages, outcome=True)
    asked = messages[:2]
    for placement in ("system", "end"):
        assert await memory.retrieval_update(asked, placement=placement) != asked
    assert (messages, asked) == (RUN, RUN[:2])


@pytest.mark.parametrize("seed", range(4))
async def test_interleaved_branching_runs_all_read_back_whole(memory, seed):
    chance = random.Random(seed)
    turns = [[call("look"), result("a")], [call("look"), result("b")], [assistant("Hm."), user("Go on.")]]
    runs = [[user("Start."), *(m for _ in range(4) for m in chance.choice(turns))] for _ in range(5)]
    ends, ids = dict.fromkeys(range(5), 1), {}
    while growing := [n for n, end in ends.items() if end < len(runs[n])]:
        n = chance.choice(growing)
        ends[n] += chance.randint(1, 3)
        ids[n] = (await memory.add_messages(runs[n][: ends[n]])).episode_id
    for n, run in enumerate(runs):
        stored = (await memory.episode(ids[n])).messages
        assert [m.content for m in stored] == [m["content"] or "" for m in run]
    distinct = {str(run[: at + 1]) for run in runs for at, m in enumerate(run) if m["role"] == "assistant"}
    assert await memory.count() == len(distinct)


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ({"eval_func": "judge"}, "eval_func must be a function"),
        ({"chat_client": "gpt"}, "chat_client must be"),
        ({"path": 7}, "folder or a URL"),
    ],
)
def test_a_bad_argument_is_named(arguments, cure):
    with pytest.raises(InputError, match=cure):
        TaskMem(**arguments)


async def test_memories_without_a_store_are_isolated():
    async with TaskMem() as one, TaskMem() as other:
        await one.add_messages(RUN[:3])
        assert (await one.count(), await other.count()) == (1, 0)


@pytest.mark.parametrize("keep_task", [False, True])
@pytest.mark.parametrize("size", [4, 5, 6])
async def test_overlapping_windows_store_each_step_once(make_memory, size, keep_task):
    judged = []
    memory = make_memory(eval_func=lambda messages: judged.append(1) or True)
    run = [m for n in range(8) for m in exchange(f"question {n}", f"answer {n}")]
    for end in sorted([*range(2, len(run) + 1, 2)] * 2):
        start = max(end - size, 0)
        await memory.add_messages(run[: keep_task and start > 0] + run[start:end], episode_id="run")
    episode = await memory.episode("run")
    assert [m.content for m in episode.messages] == [m["content"] for m in run]
    assert await memory.count() == len(judged) == 8


async def test_judging_a_run_spares_the_episode_of_a_shorter_one(memory):
    await memory.add_messages(RUN)
    short = await memory.add_messages(RUN[:5])
    await memory.add_messages(RUN, outcome=True)
    assert len((await memory.episode(short.episode_id)).steps) == 2


async def test_a_slow_critic_does_not_hold_its_step_back(make_memory):
    async def slow(_):
        while not await memory.count("step"):
            await anyio.sleep(0.01)
        return True

    memory = make_memory(eval_func=slow, policy=Policy(encode={"critic_timeout": 20}))
    (step_id,) = (await memory.add_messages(RUN[:3])).step_ids
    assert (await memory.get(step_id)).verdicts == (Verdict(True),)


async def test_a_slow_critic_does_not_overrule_a_later_verdict(make_memory):
    async def slow(_):
        while not await memory.count("step"):
            await anyio.sleep(0.01)
        await memory.add_messages(RUN[:3], verdict=False)
        return True

    memory = make_memory(eval_func=slow)
    (step_id,) = (await memory.add_messages(RUN[:3])).step_ids
    assert (await memory.get(step_id)).verdicts == (Verdict(True), Verdict(False))


async def test_another_result_of_a_shared_call_is_judged_once_and_outlives_the_first(make_memory):
    memory = make_memory(eval_func=lambda messages: (None, None, messages[-1].content))
    (step_id,) = (await memory.add_messages([*RUN[:3], result("Lee owes 900")], episode_id="a")).step_ids
    await memory.add_messages([*RUN[:3], result("Error: gone")], episode_id="b")
    await memory.add_messages([*RUN[:3], result("Lee owes 900")], episode_id="a")
    assert [v.comment for v in (await memory.get(step_id)).verdicts] == ["Lee owes 900", "Error: gone"]
    await memory.forget("a")
    step = await memory.get(step_id)
    assert (step.result, step.verdicts) == ("Error: gone", (Verdict(comment="Error: gone"),))
    assert (await memory.episode("b")).messages[-1].content == "Error: gone"


async def test_a_rule_goes_with_its_last_run(make_memory):
    memory = make_memory(chat_client=ScriptedChat("- When the router is down, restart the router. [1]"))
    recorded = await memory.add_messages(exchange("The router is down.", "Restart the router."), verdict=True)
    assert (await memory.recall("The router is down.")).source == "distilled"
    await memory.forget(recorded.episode_id)
    assert await memory.count("rule") == 0


async def test_a_crowd_of_unjudged_look_alikes_does_not_hide_the_success(make_memory):
    memory = make_memory(policy=Policy(retrieve={"candidates": 6})).scoped("ann")
    await memory.add_messages(exchange("The office router is down again", "Restart it."), verdict=True)
    for n in range(8):
        await memory.add_messages(exchange("The router is down again", f"Try thing {n}."))
    assert [step.action for step in (await memory.recall("The router is down again")).steps] == [
        "Restart it."
    ]
