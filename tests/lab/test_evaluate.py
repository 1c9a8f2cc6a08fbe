"""Evaluation with and without memory, and the holdout in production."""

import json
import re

import anyio
import pytest
from click.testing import CliRunner
from commands import app
from fixtures import assistant, call, result, user

from taskmem import InputError, Policy, TaskMemWarning, Verdict, evaluate
from taskmem.testing import InstantEmbed, ScriptedChat

TASKS = [(f"colour{n} shade{n} tint{n}", f"code{n}") for n in range(10)]


async def reader(question, memory):
    """Knows nothing but what memory tells it."""
    prompt = await memory.retrieval_update([user(question)])
    told = re.search(r"code\d+", str(prompt))
    answer = told[0] if told else "unknown"
    await memory.add_messages([*prompt, assistant(answer)])
    return {"answer": answer, "tokens": 10, "llm_calls": 1}


def tell(answer, expected):
    return Verdict(answer == expected, comment=f"Answer {expected}.")


async def test_a_gain_is_found_and_its_cost_metered():
    chat = ScriptedChat("No lessons.")
    found = await evaluate(reader, TASKS, train=TASKS, score=tell, embedding=InstantEmbed(), chat_client=chat)
    assert (found.without_memory.success, found.with_memory.success, found.difference) == (0, 1, 1)
    assert 0 < found.interval[0] < 1
    assert (found.without_memory.tokens, found.without_memory.injected_tokens) == (10, 0)
    assert found.with_memory.llm_calls == pytest.approx(1 + len(chat.calls) / 10)
    assert chat.calls and found.with_memory.tokens > 10
    assert "Memory helps" in str(found)


async def operator(task, memory):
    """Takes several steps, and learns only at the end how they went."""
    history = [user(task), call("get_status"), result("busy")]
    told = "drain it first" in (await memory.recall(history)).text
    history += [*[call("drain"), result("drained")] * told, call("restart"), result("restarted")]
    await memory.add_messages(history)
    return told


async def test_an_agent_of_many_steps_reports_its_outcome_and_its_lessons_are_paid_for():
    chat = ScriptedChat(["- When asked to restart a busy service, drain it first.", "No lessons."])
    tasks = [f"Please restart the service number {n}" for n in range(6)]
    options = {"embedding": InstantEmbed(), "chat_client": chat, "concurrency": 1}
    found = await evaluate(operator, tasks[3:], train=tasks[:3], **options)
    arm = found.with_memory
    assert (found.without_memory.success, arm.success) == (0, 1)
    assert arm.llm_calls == arm.memory_calls == pytest.approx(len(chat.calls) / 3)
    assert sum(trial.memory_calls for trial in arm.trials) < len(chat.calls)
    assert arm.tokens == arm.memory_tokens > 100 and "training included" in str(found)


async def test_a_task_without_an_answer_needs_an_outcome():
    with pytest.raises(InputError, match=r"tasks\[0\] has no 'answer'.*'label'.*return its outcome"):
        await evaluate(reader, [{"question": "Why?", "label": "So."}], embedding=InstantEmbed())


async def test_by_default_memory_is_not_told_the_answers():
    found = await evaluate(reader, TASKS, train=TASKS, embedding=InstantEmbed())
    assert found.with_memory.injected_tokens > 0
    assert found.difference == 0 and "No clear effect" in str(found)


async def test_tasks_load_by_field_name_and_run_within_the_bound(tmp_path):
    file = tmp_path / "tasks.jsonl"
    rows = [json.dumps({"Question": f"What is {n}?", "Final answer": n}) for n in range(8)]
    file.write_text("\r\n".join(rows), encoding="utf-8-sig")
    running, peaks = set(), []

    async def agent(question, memory):
        running.add(question)
        peaks.append(len(running))
        await memory.recall(question)
        await anyio.sleep(0.01)
        running.remove(question)
        return 1 / 0 if "7" in question else question[-2]

    with pytest.raises(InputError, match=r"tasks.jsonl:1 has no 'question'.*'Question'"):
        await evaluate(agent, file)
    with pytest.warns(TaskMemWarning, match="raised on 1 tasks"):
        found = await evaluate(
            agent, file, question="Question", answer="Final answer", concurrency=3, embedding=InstantEmbed()
        )
    assert (found.with_memory.success, found.with_memory.errors, max(peaks)) == (7 / 8, 1, 3)


@pytest.mark.parametrize("answer", [None, " ", float("nan"), ["Lima", "Ciudad de los Reyes"]])
async def test_an_answer_that_cannot_be_matched_is_named_before_any_task_runs(answer):
    tasks = [TASKS[0], {"question": "Capital of Peru?", "answer": answer}]
    with pytest.raises(InputError, match=r"answer of tasks\[1\]"):
        await evaluate(reader, tasks)
    assert (await evaluate(reader, tasks, score=tell, embedding=InstantEmbed())).difference == 0


async def test_a_production_holdout_does_not_dilute_the_arm_with_memory():
    async def unmetered(question, memory):
        return {**await reader(question, memory), "tokens": None}

    policy = Policy(retrieve={"holdout": 0.9})
    tasks = TASKS[:3]
    found = await evaluate(unmetered, tasks, train=tasks, score=tell, embedding=InstantEmbed(), policy=policy)
    assert (found.with_memory.success, found.with_memory.tokens) == (1, 0)


@pytest.mark.parametrize("named", [True, False])
async def test_held_out_episodes_get_no_memory_from_start_to_end(make_memory, place, named):
    async def compared():
        words = ["stats", "--json", "--store", str(place["persist_directory"])]
        done = await anyio.to_thread.run_sync(CliRunner().invoke, app, words)
        return json.loads(done.stdout)["holdout"]

    memory = make_memory(policy=Policy(retrieve={"holdout": 0.5}))
    await memory.remember("Be exact.", pinned=True)
    for n in range(60):
        name, history = f"run-{n}" if named else None, [user("Hello" if named else f"Task {n}")]
        served = bool((await memory.recall(history, episode_id=name)).text)
        name = (
            await memory.add_messages([*history, assistant("Yes?")], episode_id=name, outcome=served)
        ).episode_id
        later = await memory.recall([*history, assistant("Yes?"), user("Go on.")], episode_id=name)
        assert bool(later.text) == served != (await memory.episode(name)).held_out
        if n == 10:
            assert (await compared())["finding"] == "too_few"
    holdout = await compared()
    assert (holdout["finding"], holdout["difference"]) == ("helps", 1)
