"""Evolution: fitness, the search, selection, resuming, adopting and restoring."""

import json
from dataclasses import asdict, replace

import pytest
from click.testing import CliRunner
from fixtures import assistant, call, exchange, result, user

from taskmem import InputError, Policy, TaskMem, Verdict, evolve
from taskmem._cli.app import app
from taskmem._lab.fitness import AgentArena, Fitness, split
from taskmem._lab.front import Candidate, ledger_file, load_front, pareto_front
from taskmem._lab.recorded import load_recordings
from taskmem._lab.replay import ReplayArena
from taskmem._lab.settings import changes, choices
from taskmem._lab.tasks import load_tasks
from taskmem.testing import InstantEmbed, ScriptedChat

SUBJECTS = {"refund": "money back for the broken", "track": "where is the parcel with the"}
THINGS = ["kettle", "lamp", "chair", "radio", "clock", "stove"]
TASKS = [(f"{words} {thing}", tool) for thing in THINGS for tool, words in SUBJECTS.items()]
ROWS = [
    {
        "task_id": n,
        "success": True,
        "messages": [user(text), call(tool, n=n), result("ok"), assistant("Done.")],
    }
    for n, (text, tool) in enumerate(TASKS)
]
DEAF = Policy(retrieve={"floor": 1.0})


async def agent(question, memory):
    """Knows nothing, and does what the first advice says."""
    rules = (await memory.recall(question)).rules
    return next((tool for tool in SUBJECTS if rules and tool in rules[0].text), "unsure")


def score(answer, expected):
    return Verdict(answer == expected, comment=f"Use {expected}.")


@pytest.fixture
def run(tmp_path):
    async def run(out="policy.json", **options):
        return await evolve(
            **{"episodes": ROWS, "embedding": InstantEmbed(), "out": tmp_path / out, **options}
        )

    return run


def untimed(candidates):
    return [replace(candidate, latency=0) for candidate in candidates]


async def test_a_winner_is_adopted_loaded_and_restored(run, tmp_path):
    file = tmp_path / "policy.json"
    DEAF.save(file)
    found = await run(budget=7)
    assert len(found.candidates) == 7
    assert found.adopted and found.winner.success > found.incumbent.success
    assert TaskMem(tmp_path).policy == found.policy == found.winner.policy
    assert f"Adopted {found.winner.name}" in str(found) and "first advice names" in str(found)
    assert found.changes == changes(DEAF, found.policy) and "retrieve.floor" in found.changes
    assert all(f"{name}: {old} -> {new}" in str(found) for name, (old, new) in found.changes.items())
    shown = load_front(file)
    assert [row["name"] for row in shown if row["adopted"]] == [found.winner.name]
    assert {row["name"] for row in shown if row["on_front"]} == {each.name for each in found.front}

    again = await run(budget=7)
    assert not again.adopted and [c.latency for c in again.candidates] == [
        c.latency for c in found.candidates
    ]
    assert Policy.restore(file) == Policy.load(file) == DEAF
    assert not any(row["adopted"] for row in load_front(file))
    assert Policy.restore(file) == found.policy


async def test_a_winner_that_loses_on_held_out_tasks_is_not_adopted(run, tmp_path, monkeypatch):
    async def overfitted(_, policy, *, held_out):
        return Fitness([(policy == Policy()) == held_out] * 10, 100, 0.01)

    monkeypatch.setattr(ReplayArena, "measure", overfitted)
    found = await run(budget=6)
    assert (found.adopted, found.policy) == (False, Policy())
    assert found.winner.success < found.incumbent.success
    assert not (tmp_path / "policy.json").exists()


async def test_a_search_is_seeded_and_resumes_where_it_stopped(run, monkeypatch):
    whole = await run("whole.json", budget=10)
    measure, searched = ReplayArena.measure, []

    async def interrupted(arena, policy, *, held_out):
        searched.extend([] if held_out else [policy])
        if len(searched) == 7 and not held_out:
            raise OSError("power cut")
        return await measure(arena, policy, held_out=held_out)

    monkeypatch.setattr(ReplayArena, "measure", interrupted)
    with pytest.raises(OSError, match="power cut"):
        await run(budget=10)
    resumed = await run(budget=10)
    assert len(searched) == 11
    assert untimed(resumed.candidates) == untimed(whole.candidates)
    other = await run("whole.json", budget=7, seed=1, policy=Policy())
    assert len(other.candidates) == 7
    assert [each.policy for each in other.candidates] != [each.policy for each in whole.candidates[:7]]


async def test_evolution_keeps_the_holdout_and_never_turns_deletion_on(run, monkeypatch):
    async def pruning_wins(_, policy, *, held_out):
        assert not policy.retrieve.holdout
        return Fitness([policy.retrieve.plan_steps == 3] * 10, 100, 0.01)

    monkeypatch.setattr(ReplayArena, "measure", pruning_wins)
    found = await run(budget=9, policy=Policy(retrieve={"holdout": 0.1}))
    assert found.adopted and found.winner.name == "lightweight"
    policy = found.policy
    assert (policy.manage, policy.store, policy.retrieve.holdout) == (Policy().manage, Policy().store, 0.1)
    assert policy.retrieve.budget == Policy().retrieve.budget  # A replay has no playbook to make room for.


async def test_the_users_agent_is_the_fitness(run):
    found = await run(
        agent=agent, tasks=TASKS, episodes=None, score=score, concurrency=1, policy=DEAF, budget=2
    )
    deaf, preset = found.candidates
    assert deaf.success == 0
    assert preset.success >= 0.5 and preset.tokens > 0
    assert found.adopted and found.winner.success == 1


def test_a_search_does_not_resume_on_figures_from_another_score():
    arenas = [AgentArena(agent, load_tasks(TASKS), 0, each, 1, {}) for each in (score, score, None)]
    assert arenas[0].inputs == arenas[1].inputs != arenas[2].inputs


@pytest.mark.parametrize(
    ("cases", "lost", "coverage", "reason"),
    [
        (200, 0, 2.0, "50% fewer tokens"),
        (200, 0, 1.9, "covers less"),
        (200, 1, 2.0, "less success"),
        (10, 0, 2.0, "too few"),
    ],
)
async def test_shorter_advice_must_be_shown_to_be_no_worse(run, monkeypatch, cases, lost, coverage, reason):
    async def measure(_, policy, *, held_out):
        if policy == Policy():
            return Fitness([True] * cases, 100, 0.01, 2.0)
        return Fitness([n >= lost * held_out for n in range(cases)], 50, 0.01, coverage if held_out else 2.0)

    monkeypatch.setattr(ReplayArena, "measure", measure)
    found = await run(budget=2)
    assert reason in found.reason and found.adopted == ("fewer" in reason)


async def test_each_candidate_writes_and_pays_for_its_own_lessons():
    chat = ScriptedChat("No lessons.")
    options = {"embedding": InstantEmbed(), "chat_client": chat}
    arena = AgentArena(agent, load_tasks(TASKS[:6]), 0, None, 1, options)
    first = await arena.measure(Policy(), held_out=False)
    calls = len(chat.calls)
    assert (await arena.measure(Policy(), held_out=False)).tokens == pytest.approx(first.tokens, rel=0.1)
    assert len(chat.calls) == 2 * calls > 0 and first.tokens > 200
    assert {"encode.window", "retrieve.budget", "retrieve.plan_steps"} <= choices(arena.fixed).keys()


async def replayed(episodes, policy):
    arena = ReplayArena(await load_recordings(episodes), 0, InstantEmbed(), zh=False)
    try:
        return await arena.measure(policy, held_out=False)
    finally:
        await arena.aclose()


async def test_a_replay_misses_the_warning_and_the_plan_that_a_shorter_block_leaves_out():
    def row(n, text, won):
        steps = [call("find", n=n), result("found"), call("refund" if won else "delete", n=n), result("ok")]
        return {"task_id": n, "success": won, "messages": [user(text), *steps, call("delete"), result("ok")]}

    rows = [row(n, text, won) for n, (text, _) in enumerate(TASKS[::2]) for won in (True, False)]
    full, short = [
        await replayed(rows, Policy(retrieve=each)) for each in ({}, {"top_k": 1, "plan_steps": 1})
    ]
    assert short.success >= full.success > 0 and short.tokens < full.tokens
    assert short.coverage < full.coverage
    assert (await replayed(rows, DEAF)).coverage == 0


async def test_without_tools_the_answers_must_agree_and_corrections_count(memory):
    assert (
        await replayed([exchange(text, text.split()[-1]) for text, _ in TASKS[::2]], Policy())
    ).success == 0
    for text, tool in TASKS:
        await memory.add_messages(exchange(text, "unsure"), verdict=score("unsure", tool))
        await memory.add_messages(exchange(text, tool), verdict=True)
    fitness = await replayed(memory, Policy())
    assert (len(fitness.results), fitness.success) == (3, 1)


async def test_trials_of_one_task_stay_together(tmp_path):
    file = tmp_path / "runs.jsonl"
    file.write_text("".join(json.dumps({**row, "task_id": n // 3}) + "\n" for n, row in enumerate(ROWS)))
    parts = split(await load_recordings(file), lambda run: run.task, (0.5, 0.25, 0.25), 0)
    assert [(len(part), len({run.task for run in part})) for part in parts] == [(6, 2), (3, 1), (3, 1)]


def test_the_front_has_three_sides_and_ignores_the_clocks_noise():
    figures = {
        "accurate": (0.9, 300, 1.0),
        "cheap": (0.5, 50, 1.0),
        "fast": (0.5, 300, 0.1),
        "beaten": (0.8, 300, 1.0),
        "lucky clock": (0.9, 300, 0.95),
    }
    candidates = [
        Candidate(name=name, policy=Policy(), success=success, tokens=tokens, latency=latency)
        for name, (success, tokens, latency) in figures.items()
    ]
    assert [each.name for each in pareto_front(candidates)] == ["accurate", "cheap", "fast"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"episodes": None}, "either an agent"),
        ({"agent": agent, "tasks": TASKS}, "either an agent"),
        ({"episodes": ROWS[:2]}, "too few"),
        ({"episodes": "missing.jsonl"}, "Cannot read"),
        ({"episodes": [5]}, "messages"),
        ({"budget": 0}, "budget"),
        ({"path": "memory"}, "isolated"),
        ({"chat_client": ScriptedChat("")}, "no use for chat_client"),
    ],
)
async def test_bad_input_is_explained(run, options, words):
    with pytest.raises(InputError, match=words):
        await run(**options)


async def test_a_search_of_the_first_release_still_opens(run, tmp_path):
    await run(budget=1)
    saved = json.loads((file := ledger_file(tmp_path / "policy.json")).read_text())
    (row,) = saved["candidates"]
    row["failures"], row["policy"]["encode"]["unit"] = {"wrong_step": 1}, "step"
    del row["coverage"]
    file.write_text(json.dumps(saved))
    assert [each["name"] for each in load_front(tmp_path / "policy.json")] == ["incumbent"]


async def test_a_damaged_history_is_named_and_left_alone(run, tmp_path):
    assert load_front(tmp_path / "policy.json") == []
    (tmp_path / "policy.evolution.json").write_text("[]")
    with pytest.raises(InputError, match=r"policy\.evolution\.json"):
        await run()
    assert (tmp_path / "policy.evolution.json").read_text() == "[]"


def test_the_command_evolves_a_store_whose_other_commands_then_use_the_winner(tmp_path, monkeypatch):
    def command(*arguments, status=0):
        done = CliRunner().invoke(app, arguments)
        assert done.exit_code == status, done.output
        return done

    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    command("import", "runs.jsonl", "--embedder", "instant:384")
    assert "nothing to restore" in command("evolve", "--restore", status=1).output
    DEAF.save(".taskmem/policy.json")
    assert not command("recall", "money back for the broken vase").stdout
    found = json.loads(command("evolve", "--budget", "5", "--json").stdout)
    assert found["adopted"] and found["policy"] == asdict(Policy.load(".taskmem/policy.json"))
    assert "refund" in command("recall", "money back for the broken vase").stdout
    assert json.loads(command("evolve", "--restore", "--json").stdout)["policy"] == asdict(DEAF)
    assert not command("recall", "money back for the broken vase").stdout
    assert command("recall", "money back for the broken vase", "--policy", "riva").stdout
    assert "module:function" in command("evolve", "--agent", "no:such", "--tasks", "x", status=1).output


def test_a_stores_policy_is_tuned_with_the_stores_embedder(tmp_path, monkeypatch):
    used = []

    async def measure(arena, policy, *, held_out):
        used.append(arena._store.embedding.model)
        return Fitness([True], 100, 0.01)

    monkeypatch.setattr(ReplayArena, "measure", measure)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    CliRunner().invoke(app, ["import", "runs.jsonl", "--embedder", "instant:96"])
    assert CliRunner().invoke(app, ["evolve", "runs.jsonl", "--budget", "1"]).exit_code == 0
    assert set(used) == {"instant:96"}
