"""Outcomes credit or blame what was served, and newer verdicts overturn older advice."""

import pytest
from fixtures import assistant, call, exchange, result, user

from taskmem import Policy, Verdict
from taskmem.testing import ScriptedChat

QUESTION = "my new bank card has still not arrived in the post"
REWORDED = [f"{QUESTION} {ending}" for ending in ("after two weeks", "at home today", "as was promised")]
RULE = "- When a card has not arrived in the post: send to delivery. [1]"


@pytest.fixture
def memory(make_memory):
    """One person's memory, which shows them their own words."""
    return make_memory(policy=Policy(retrieve={"mask": "never"}))


def corrected(queue):
    return Verdict(False, comment=f"The right queue is {queue}.")


async def stored(memory, question=QUESTION, answer="delivery", verdict=True):
    return (await memory.add_messages(exchange(question, answer), verdict=verdict)).step_ids[0]


async def record_of(memory, item):
    found = await memory.get(item)
    return found.trials, found.wins


async def serve(memory, item, outcomes):
    for outcome in outcomes:
        name = f"run {await memory.count('episode')}"
        await memory.add_messages(exchange(name, "done"), served=[item], outcome=outcome)


async def recalled(memory, question=QUESTION):
    return [step.id for step in (await memory.recall(question)).steps]


@pytest.mark.parametrize("told_by", ["served", "block", "process"])
async def test_rules_and_notes_are_credited_once(make_memory, told_by):
    memory = make_memory(chat_client=ScriptedChat(RULE))
    await stored(memory)
    note = await memory.remember("Cards go by post", pinned=True)
    asked = [user(REWORDED[0])]
    recall = await memory.recall(asked)
    history = [
        *(await memory.retrieval_update(asked) if told_by == "block" else asked),
        assistant("delivery"),
    ]
    writer = memory
    if told_by != "process":
        await memory.aclose()
        writer = make_memory()
    served = recall if told_by == "served" else None
    episode = (await writer.add_messages(history, served=served)).episode_id
    items = (note.id, recall.rules[0].id)
    assert {note.id, recall.rules[0].id} == set((await writer.episode(episode)).served)
    assert [await record_of(writer, item) for item in items] == [(0, 0)] * 2
    await writer.feedback(episode, True)
    await writer.feedback(episode, Verdict(True, comment="Said again."))
    await writer.add_messages(history, served=served, outcome=True)
    assert [await record_of(writer, item) for item in items] == [(1, 1)] * 2


async def test_a_changed_outcome_changes_the_trial_and_a_remark_does_not(memory):
    step = await stored(memory)
    history = exchange("another matter", f"As [{step}] says.")
    episode = (await memory.add_messages(history, served=[step], outcome=True)).episode_id
    await memory.feedback(episode, False)
    await memory.feedback(episode, Verdict(comment="The customer wrote again."))
    assert await record_of(memory, step) == (1, 0)


async def test_a_view_credits_only_its_own_records(memory):
    step = await stored(memory)
    await serve(memory.scoped(user="ann"), step, [False])
    assert await record_of(memory, step) == (0, 0)


async def test_a_correction_overturns_an_older_near_identical_step(memory):
    old = await stored(memory)
    await serve(memory, old, [True] * 3)
    new = await stored(memory, f"{QUESTION}!", verdict=corrected("tracking"))
    assert await recalled(memory) == [new]
    await memory.add_messages(exchange(QUESTION, "delivery"), verdict=True)
    assert await recalled(memory) == [old]


@pytest.mark.parametrize("wording", [QUESTION, f"{QUESTION}!"])
async def test_the_outcome_of_a_one_step_episode_corrects_too(memory, wording):
    await memory.add_messages(exchange(QUESTION, "delivery"), outcome=True, episode_id="before")
    await memory.add_messages(exchange(wording, "delivery"), episode_id="after")
    await memory.feedback("after", corrected("tracking"))
    recall = await memory.recall(QUESTION)
    assert [step.outcome for step in recall.steps] == [corrected("tracking")]


@pytest.mark.parametrize(("answer", "verdict"), [("delivery", True), ("fees", corrected("delivery"))])
async def test_it_takes_a_run_of_nearby_corrections_to_overturn_advice(memory, answer, verdict):
    old = await stored(memory, answer=answer, verdict=verdict)
    await stored(memory, REWORDED[0], verdict=corrected("tracking"))
    assert old in await recalled(memory)
    for wording in REWORDED[1:]:
        await stored(memory, wording, verdict=corrected("tracking"))
    recall = await memory.recall(QUESTION)
    assert old not in [step.id for step in recall.steps]
    assert "tracking" in recall.rules[0].text


async def test_a_critics_slips_among_successes_overturn_nothing(memory):
    old = await stored(memory)
    for number, verdict in enumerate([False, True, False, True, False]):
        await stored(memory, f"{REWORDED[number % 3]} {'!' * number}", verdict=verdict)
    assert (await recalled(memory))[0] == old


async def test_failures_in_unrelated_situations_overturn_nothing(memory):
    old = await stored(memory)
    for topic in [
        "violin",
        "tractor",
        "passport",
        "glacier",
        "pizza",
        "dentist",
        "penguin",
        "wedding",
        "mortgage",
        "football",
    ]:
        await stored(memory, f"a question about some {topic}", verdict=corrected(topic))
    assert (await recalled(memory, REWORDED[0]))[0] == old


async def test_older_failures_do_not_overturn_a_newer_success(memory):
    for wording in REWORDED:
        await stored(memory, wording, verdict=corrected("tracking"))
    new = await stored(memory)
    assert (await recalled(memory))[0] == new


async def test_a_tool_that_stopped_working_is_overturned_whatever_its_ids(memory):
    async def refund(order, verdict):
        history = [user(f"please refund my order {order}"), call("refund", order=order), result("sent")]
        return (await memory.add_messages(history, verdict=verdict)).step_ids[0]

    old = await refund("A17", True)
    for order in ("B28", "C39"):
        await refund(order, Verdict(False, comment="Use store_credit now."))
    assert old not in await recalled(memory, "please refund my order D40")


async def test_a_case_that_differs_in_one_number_keeps_its_own_verdict(memory):
    asked = "may the agent approve a refund of {} dollars for this customer without a manager"
    small = await stored(memory, asked.format(20), "approve")
    await stored(memory, asked.format(9000), "approve", verdict=False)
    assert small in await recalled(memory, asked.format(20))


async def test_tasks_in_the_system_prompt_are_told_apart(memory):
    tasks = [{"role": "system", "content": text} for text in ("Rebuild the kernel.", "Bake the bread.")]
    steps = [
        (await memory.add_messages([task, assistant("Done.")], verdict=True)).step_ids[0] for task in tasks
    ]
    for task in tasks:
        await memory.recall([task])
    await memory.add_messages([tasks[0], assistant("I gave up.")], outcome=False)
    assert [await record_of(memory, step) for step in steps] == [(1, 0), (0, 0)]


async def test_runs_that_open_with_a_greeting_are_held_out_by_their_task(make_memory):
    memory = make_memory(policy=Policy(retrieve={"holdout": 0.5}))
    await memory.remember("Be brief.", pinned=True)
    groups = []
    for n in range(12):
        run = [{"role": "system", "content": "You help."}, assistant("Hi!"), *exchange(f"Task {n}", "Done.")]
        await memory.recall(run[:1])
        began = await memory.add_messages(run[:2])
        served = await memory.recall(run[:3], episode_id=began.episode_id)
        await memory.add_messages(run, episode_id=began.episode_id)
        groups.append((await memory.episode(began.episode_id)).held_out)
        assert groups[-1] == (not served.text)
    assert set(groups) == {True, False}


async def test_feedback_on_a_single_answer_is_advised_as_its_correction(memory):
    recorded = await memory.add_messages(exchange(QUESTION, "delivery"))
    await memory.feedback(recorded.episode_id, corrected("tracking"))
    recall = await memory.recall(REWORDED[0])
    assert recall.rules[0].text.endswith("The right queue is tracking. (This failed: delivery)")
    assert recall.steps == [await memory.get(recorded.step_ids[0])]


@pytest.mark.parametrize("share", [False, True])
async def test_a_run_credits_what_it_was_served_whether_or_not_it_is_shared(make_memory, share):
    view = make_memory().scoped("ann", "shop")
    (step,) = (await view.add_messages(exchange(QUESTION, "delivery"), verdict=True, share=share)).step_ids
    assert step in str(await view.retrieval_update([user(REWORDED[0])], episode_id="run"))
    await view.add_messages(exchange(REWORDED[0], "Delivery will look."), episode_id="run", share=share)
    await view.feedback("run", True)
    assert list((await view.episode("run")).served) == [step] and await record_of(view, step) == (1, 1)


@pytest.mark.parametrize(
    ("dissenters", "judged", "prompt", "is_overturned"),
    [
        (["loner"] * 3, "outcome", "Route it.", False),
        ([None] * 3, "outcome", "Route it.", False),
        (["one", "other"], "outcome", "Route it.", True),
        (["loner"] * 2, "verdict", "Route it.", True),
        (["loner"], "outcome", "Route it. Cards now go to tracking.", True),
    ],
    ids=["one user", "unknown users", "two users", "the critic", "changed instructions"],
)
async def test_who_may_overturn_what_six_users_confirmed(
    make_memory, dissenters, judged, prompt, is_overturned
):
    shop = make_memory().scoped(project="shop")

    async def add(name, ending, prompt, **judgement):
        history = [{"role": "system", "content": prompt}, *exchange(QUESTION + ending, "delivery")]
        await (shop.scoped(name) if name else shop).add_messages(history, share=True, **judgement)

    for ending in ("", " today", " at home", " again", " yet", " sadly"):
        await add(f"user{ending}", ending, "Route it.", outcome=True)
    for n, name in enumerate(dissenters):
        await add(name, "!" * n, prompt, **{judged: corrected("tracking")})
    text = (await shop.scoped("newcomer").recall(QUESTION)).text
    assert ("this worked: delivery" in text) != is_overturned
    assert "tracking" in text or not is_overturned
