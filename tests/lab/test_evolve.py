"""Evolution: fitness, the search, selection, resuming, adopting and restoring."""

import json
import re
from dataclasses import asdict

import pytest
from click.testing import CliRunner
from commands import app
from fixtures import exchange

from taskmem import InputError, Policy, TaskMem, TaskMemWarning, Verdict, evolve
from taskmem._lab.evolve import Candidate, pareto_front
from taskmem._lab.fitness import Fitness, ReplayArena
from taskmem.testing import InstantEmbed, ScriptedChat

SUBJECTS = {"refund": "money back for the broken", "track": "where is the parcel with the"}
THINGS = ["kettle", "lamp", "chair", "radio", "clock", "stove", "spade", "piano", "towel", "brush"]
TASKS = [(f"{words} {thing}", queue) for thing in THINGS for queue, words in SUBJECTS.items()]
ROWS = [
    {
        "task_id": n,
        "success": False,
        "messages": [{"role": "system", "content": "Route."}, *exchange(text, "?")],
    }
    for n, (text, _) in enumerate(TASKS)
]
NO_ROOM = Policy(retrieve={"budget": 0})
BETTER = {"guidance": "Name the queues.", "budget": 1000}


def model(task, text):
    """As a distiller it needs the right guidance, and as an agent the rule that this brings."""
    numbers = re.findall(r"^## Case (\d+)", text, re.MULTILINE)
    if task.startswith("You keep the playbook"):
        return "- Use the right queue. [1]" if BETTER["guidance"] in task else "No lessons."
    if task.startswith("You tune"):
        settings = BETTER if "incumbent" in task else {"top_k": text.count('"rank"')}
        return json.dumps({"diagnosis": "There was no room.", "settings": settings})
    if "<advice>" in task:
        return json.dumps(dict.fromkeys(numbers, "right" if "right queue" in task else "wrong"))
    return json.dumps({n: {"A": "right" if "A: right" in text else "wrong"} for n in numbers})


async def agent(question, memory):
    """Knows nothing, and does what the first advice says."""
    rules = (await memory.recall(question)).rules
    return next((tool for tool in SUBJECTS if rules and tool in rules[0].text), "unsure")


def score(answer, expected):
    return Verdict(answer == expected, comment=f"Use {expected}.")


@pytest.fixture
def chat():
    return ScriptedChat(lambda messages: model(messages[0].content, messages[1].content))


@pytest.fixture
def run(tmp_path, chat):
    async def run(out="policy.json", **options):
        usual = {"episodes": ROWS, "embedding": InstantEmbed(), "chat_client": chat, "out": tmp_path / out}
        return await evolve(**usual | options)

    return run


async def test_a_diagnosis_leads_to_a_winner_that_is_adopted_and_restored(run, chat, tmp_path):
    NO_ROOM.save(file := tmp_path / "policy.json")
    found = await run(budget=3)
    assert found.adopted and (found.incumbent.success, found.winner.success) == (0, 1)
    assert found.changes == {"encode.guidance": ("", BETTER["guidance"]), "retrieve.budget": (0, 1000)}
    assert TaskMem(tmp_path).policy == found.policy
    assert "Adopted try-2" in str(found) and "Why: There was no room." in str(found)
    openings = [call[0].content[:8] for call in chat.calls]
    assert openings.count("You keep") == 2, "another top_k needs no new playbook"
    diagnosis = chat.calls[openings.index("You tune")][1].content
    assert (
        diagnosis.count("## Case") == 5 and "parcel" not in (tmp_path / "policy.evolution.json").read_text()
    )
    assert Policy.restore(file) == Policy.load(file) == NO_ROOM


async def test_a_search_resumes_where_it_stopped(run):
    whole = await run("whole.json", budget=4, policy=NO_ROOM)
    first = await run(budget=2, policy=NO_ROOM)
    resumed = await run(budget=4, policy=NO_ROOM)
    assert resumed.candidates[:2] == first.candidates
    assert [each.policy for each in resumed.candidates] == [each.policy for each in whole.candidates]


async def test_a_winner_that_loses_on_held_out_tasks_is_not_adopted(run, tmp_path, monkeypatch):
    async def overfitted(_, policy, *, held_out):
        return Fitness([(policy == Policy()) == held_out] * 10, 100, 0.01)

    monkeypatch.setattr(ReplayArena, "measure", overfitted)
    found = await run(budget=3)
    assert (found.adopted, found.policy) == (False, Policy()) and not (tmp_path / "policy.json").exists()


@pytest.mark.parametrize("settings", [{"budget": -1}, "none"])
async def test_a_proposal_that_cannot_be_used_gives_way_to_chance(run, settings):
    chat = ScriptedChat(json.dumps({"diagnosis": "", "settings": settings}))
    with pytest.warns(TaskMemWarning) as told:
        found = await run(agent=agent, tasks=TASKS[:6], episodes=None, chat_client=chat, budget=2)
    assert any("drawn at random" in str(each.message) for each in told)
    assert found.candidates[1].change and found.candidates[1].policy.manage == Policy().manage


async def test_the_users_agent_is_the_fitness_even_with_no_llm(run):
    start = NO_ROOM.replace(retrieve={"holdout": 0.1})
    options = {"episodes": None, "chat_client": None, "score": score, "concurrency": 1}
    found = await run(agent=agent, tasks=TASKS, policy=start, budget=3, **options)
    assert found.adopted and (found.incumbent.success, found.winner.success) == (0, 1)
    assert found.policy.retrieve.holdout == 0.1


@pytest.mark.parametrize(
    ("cases", "lost", "reason"), [(200, 0, "50% fewer tokens"), (200, 1, "less success"), (10, 0, "too few")]
)
async def test_shorter_advice_must_be_shown_to_be_no_worse(run, monkeypatch, cases, lost, reason):
    async def measure(_, policy, *, held_out):
        if policy == Policy():
            return Fitness([True] * cases, 100, 0.01)
        return Fitness([n >= lost * held_out for n in range(cases)], 50, 0.01)

    monkeypatch.setattr(ReplayArena, "measure", measure)
    found = await run(budget=2)
    assert reason in found.reason and found.adopted == ("fewer" in reason)


async def test_trials_of_one_task_are_never_both_learned_from_and_replayed(run, chat, tmp_path):
    file = tmp_path / "runs.jsonl"
    file.write_text("".join(json.dumps({**row, "task_id": n // 2}) + "\n" for n, row in enumerate(ROWS)))
    await run(episodes=tmp_path, budget=1)
    learned = "".join(call[1].content for call in chat.calls if call[0].content.startswith("You keep"))
    trials = [sum(f"{words} {thing}" in learned for words in SUBJECTS.values()) for thing in THINGS]
    assert sorted(trials) == [0] * 5 + [2] * 5


async def test_lists_of_messages_are_learned_from_beside_graded_rows(run, chat):
    lists = [exchange(f"Unlock my {thing}", "Done.") for thing in THINGS]
    await run(episodes=[*ROWS, *lists], budget=1)
    assert "Unlock my" in str([call for call in chat.calls if call[0].content.startswith("You keep")])


def test_the_front_holds_what_nothing_beats_on_both_success_and_tokens():
    figures = {"cheap": (0.5, 50), "beaten": (0.8, 300), "accurate": (0.9, 300)}
    candidates = [
        Candidate(name, Policy(), success, tokens, 0) for name, (success, tokens) in figures.items()
    ]
    assert [each.name for each in pareto_front(candidates)] == ["accurate", "cheap"]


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
        ({"chat_client": None}, "needs an LLM"),
    ],
)
async def test_bad_input_is_explained(run, options, words):
    with pytest.raises(InputError, match=words):
        await run(**options)


async def test_a_search_on_other_inputs_or_of_an_earlier_release_starts_anew(run, tmp_path):
    earlier = {"version": 1, "inputs": "other", "adopted": None, "candidates": [{"name": "g1", "parent": 0}]}
    (tmp_path / "policy.evolution.json").write_text(json.dumps(earlier))
    assert [each.name for each in (await run(budget=2)).candidates] == ["incumbent", "try-2"]
    assert [each.policy for each in (await run(budget=1, policy=NO_ROOM)).candidates] == [NO_ROOM]


async def test_a_damaged_history_is_named_and_left_alone(run, tmp_path):
    (tmp_path / "policy.evolution.json").write_text("[]")
    with pytest.raises(InputError, match=r"policy\.evolution\.json"):
        await run()
    assert (tmp_path / "policy.evolution.json").read_text() == "[]"


def test_the_command_evolves_a_store_whose_other_commands_then_use_the_winner(tmp_path, monkeypatch, llm):
    def command(*arguments, status=0):
        done = CliRunner().invoke(app, arguments)
        assert done.exit_code == status, done.output
        return done

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", llm.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    llm.default = lambda request: model(*(each["content"] for each in request["messages"]))
    (tmp_path / "runs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    command("import", "runs.jsonl", "--embedder", "instant:384")
    assert "nothing to restore" in command("evolve", "--restore", status=1).output
    assert "--model" in command("evolve", status=1).output
    NO_ROOM.save(".taskmem/policy.json")
    found = json.loads(command("evolve", "--budget", "2", "--model", "m", "--json").stdout)
    assert found["adopted"] and found["policy"] == asdict(Policy.load(".taskmem/policy.json"))
    assert "Use the right queue." in command("learn", "--model", "m").stdout
    assert json.loads(command("evolve", "--restore", "--json").stdout)["policy"] == asdict(NO_ROOM)
    assert "module:function" in command("evolve", "--agent", "no:such", "--tasks", "x", status=1).output
