"""An outcome reaches its own run, and means what its scale says."""

import json
import random

import pytest
from fixtures import assistant, exchange, user
from stores import memory_at, taskmem

from taskmem import InputError, Verdict

OPENING = exchange("Cancel my order.", "Which one?")


async def meaning(view):
    """Whether the view's run is served as one that worked, as one that failed, or as neither."""
    text = (await view.recall(OPENING[:1])).text
    return True if "this worked" in text else False if "This failed" in text else None


@pytest.mark.parametrize("score", [85, 2, -0.5, -2])
@pytest.mark.parametrize("field", ["outcome", "verdict"])
async def test_a_bare_score_off_the_scale_is_refused_with_the_cure(memory, field, score):
    with pytest.raises(InputError, match="out_of"):
        await memory.add_messages(OPENING, **{field: score})
    assert await memory.count("episode") == 0
    episode = (await memory.add_messages(OPENING)).episode_id
    with pytest.raises(InputError, match="out_of"):
        await memory.feedback(episode, score)


async def test_a_critics_score_off_the_scale_is_stored_and_decides_nothing(make_memory):
    ann = make_memory(eval_func=lambda _: 85).scoped("ann")
    (step,) = (await ann.add_messages(OPENING)).step_ids
    assert (await ann.get(step)).verdict == Verdict(score=85) and await meaning(ann) is None


@pytest.mark.parametrize("seed", range(3))
async def test_a_scores_meaning_never_depends_on_another_run(memory, seed):
    scores = [
        (1.0, True), (0.9, True), (0, False), (-1, False),
        (Verdict(score=1, out_of=5), False), (Verdict(score=5, out_of=5), True),
        (Verdict(score=85, out_of=100), True), (Verdict(False, 85), False), (Verdict(True, -7), True),
    ]  # fmt: skip
    random.Random(seed).shuffle(scores)
    views = [memory.scoped(f"user{n}", "shop") for n in range(len(scores))]
    for view, (score, expected) in zip(views, scores, strict=True):
        await view.add_messages(OPENING, outcome=score)
        assert await meaning(view) is expected
    await memory.erase("user0")
    assert [await meaning(view) for view in views[1:]] == [expected for _, expected in scores[1:]]


async def test_a_later_comment_leaves_a_failure_a_failure(memory):
    await memory.add_messages(OPENING, outcome=(False, None, "Too slow."), episode_id="run")
    await memory.feedback("run", Verdict(comment="Rang back."))
    assert (await memory.episode("run")).outcome == Verdict(False, None, "Too slow.\nRang back.")


async def test_an_id_that_two_runs_hold_takes_no_outcome_and_their_own_ids_do(memory):
    shared = [(await memory.add_messages(OPENING)).episode_id for _ in range(2)]
    lamp, sofa = ([*OPENING, *exchange(item, f"Cancelled: {item}")] for item in ("The lamp.", "The sofa."))
    await memory.add_messages(lamp)
    await memory.add_messages(sofa, outcome=False)
    with pytest.raises(InputError, match="latest add"):
        await memory.feedback(shared[0], True)
    await memory.add_messages(lamp, outcome=True)
    ended = {e.steps[-1].action: e.outcome.correctness async for e in memory.records("episode") if e.steps}
    assert ended == {"Cancelled: The lamp.": True, "Cancelled: The sofa.": False}


async def test_a_restart_after_an_outcome_is_a_new_attempt(memory):
    for action, won in (
        ("Deleted the database.", False),
        ("Deleted the backups.", False),
        ("Rotated logs.", True),
    ):
        history = [user("Free some disk space."), assistant("Looking."), user("Go on."), assistant(action)]
        await memory.add_messages(history[:2], episode_id="task")
        await memory.add_messages(history, episode_id="task")
        await memory.feedback("task", won)
    ended = {e.id: (e.steps[-1].action, e.outcome.correctness) async for e in memory.records("episode")}
    assert ended == {
        "task~1": ("Deleted the database.", False),
        "task~2": ("Deleted the backups.", False),
        "task": ("Rotated logs.", True),
    }


async def test_failures_elsewhere_withdraw_neither_a_note_nor_a_right_step(make_memory):
    memory = make_memory().scoped("ann")
    note = await memory.remember("The customer is allergic to peanuts.")
    step = (await memory.add_messages(exchange("Order dinner, no peanuts.", "Rice."), verdict=True)).step_ids[
        0
    ]
    for n in range(9):
        await memory.add_messages(exchange(f"Pay bill {n}", "Paying."), served=[note.id, step], outcome=False)
    await memory.maintain()
    recall = await memory.recall("Order dinner for the customer, no peanuts.")
    assert [item.id for item in (*recall.notes, *recall.steps)] == [note.id, step]


async def test_a_rating_on_an_imported_reply_judges_that_reply(tmp_path):
    rows = [
        user("Refund my order."),
        {**assistant("We never give refunds."), "rating": 1, "comment": "Refunds are allowed for 30 days."},
        user("Then what are your opening hours?"),
        {**assistant("Nine to five."), "rating": 5},
    ]
    log, store = tmp_path / "chat.jsonl", tmp_path / "store"
    log.write_text("".join(json.dumps({"conversation_id": "c1", **row}) + "\n" for row in rows))
    assert taskmem("import", log, "--embedder", "instant:384", "--store", store).returncode == 0
    async with memory_at(store) as memory:
        (rule,) = (await memory.recall("Refund my order.")).rules
    assert rule.text == "In a similar case: Refunds are allowed for 30 days."
