"""Erasing a user, and forgetting a part: nothing of it is left, and nothing of anyone else's is lost."""

import contextlib
import itertools
import json
import sqlite3

import openai
import pytest
from click.testing import CliRunner
from faults import failing
from fixtures import assistant, call, exchange, result, user
from formats import left_in, values_in
from servers import FolderServer
from stores import checked

from taskmem import ChromaDB, InputError, Policy, Provenance, StoreError, TaskMem, Verdict, with_memory
from taskmem._backends.chroma.embedded import seal
from taskmem._backends.chroma.embedded.folder import Folder
from taskmem._cli.app import app
from taskmem._core.storage.schema import KINDS, StoredCost
from taskmem._memory import service_of
from taskmem.testing import InstantEmbed, ScriptedChat

LESSON = "- Never cancel an order without asking the customer for confirmation."


def run_of(name):
    return [
        user("Hello"),
        assistant("How can I help?"),
        user(f"I am Ann {name}. Cancel my order, the {name.lower()}itis is cured."),
        call("find_order", last_name=name),
        result(json.dumps({"order_id": "W2378156", "note": f"{name} pays late"})),
        assistant("It is cancelled."),
    ]


def opened(folder, **options):
    return TaskMem(vectorstore=ChromaDB(persist_directory=folder, embedding=InstantEmbed(32)), **options)


async def stored(memory):
    """Every record, caches too, but for the counts of a project's LLM calls, which are nobody's."""
    found = await service_of(memory).read(lambda tx: [r for kind in KINDS.values() for r in tx.all(kind, {})])
    return [r for r in found if r.scope.owner or not isinstance(r, StoredCost)]


async def fill(memory, name):
    for project, share in (("shop", True), ("clinic", False)):
        view = memory.scoped(name, project)
        outcome = Verdict(False, comment=f"{name} was not asked.")
        await view.add_messages(run_of(name), episode_id="chat", outcome=outcome, share=share)
        await view.remember(f"{name} likes order A-1234 wrapped.", kind="preference")
        await service_of(view).save_state("summary", f"{name} called.", "chat")


@pytest.mark.parametrize("place", ["embedded", "server"], indirect=True)
async def test_erasing_removes_all_of_one_user_and_nothing_of_another(make_memory):
    memory = make_memory(chat_client=ScriptedChat(LESSON))
    await memory.add_messages(exchange("where is tea", "In aisle one."))
    await fill(memory, "Okafor")
    await memory.learn()
    others = await stored(memory)
    await fill(memory, "Zebrowski")
    await memory.learn()
    erased = await memory.erase("Zebrowski")
    assert (erased.episodes, erased.steps, erased.rules, erased.notes, erased.caches) == (2, 6, 1, 1, 2)
    assert erased.unattributed == 1 and "record no user" in erased.unreached[0]
    assert ("server" in erased.unreached[-1]) == service_of(memory).parts.db.store.shared
    left = await stored(memory)
    assert "zebrowski" not in str(left).lower() and {r.id for r in left} == {r.id for r in others}
    assert [r for r in left if r not in others and r.kind_name not in ("rule", "playbook")] == []
    with pytest.raises(InputError, match="root memory"):
        await memory.scoped("Okafor").erase("Zebrowski")


async def test_nothing_is_left_in_the_bytes_and_the_store_works_on(tmp_path):
    async with opened(tmp_path) as memory:
        for name in ("Okafor", "Zebrowski"):
            await fill(memory, name)
        await memory.scoped("Zebrowski").add_messages(exchange("one more thing", "no"))
        before = values_in(tmp_path)
        await memory.erase("Zebrowski")
        assert not left_in(tmp_path, before)
        await memory.add_messages(exchange("where is tea", "In aisle one."))
    async with opened(tmp_path) as memory:
        assert (await memory.scoped("Okafor", "clinic").recall(run_of("Okafor")[:3])).notes
        assert await memory.count() == 7


async def test_forgotten_text_leaves_the_bytes_at_any_later_close(tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(Folder, "_wipe", lambda _: None)
        async with opened(tmp_path) as memory:
            await fill(memory, "Zebrowski")
            before = values_in(tmp_path)
            await memory.scoped("Zebrowski", "shop").clear()
    assert left_in(tmp_path, before)
    async with opened(tmp_path) as memory:
        assert await memory.count("episode") == 1
    assert not left_in(tmp_path, before)


async def test_forgotten_text_leaves_the_bytes_when_its_server_stops(tmp_path):
    async with opened(tmp_path) as memory:
        for name in ("Okafor", "Zebrowski"):
            await fill(memory, name)
    before = values_in(tmp_path)
    with FolderServer(tmp_path) as server:
        async with TaskMem(server.url) as memory:
            await memory.erase("Zebrowski")
        assert server.stop() == 0
    assert not left_in(tmp_path, before)
    async with opened(tmp_path) as memory:
        assert await memory.count() == 6


async def test_no_erased_vector_is_left_in_the_database(tmp_path):
    def logged(step):
        with contextlib.closing(sqlite3.connect(tmp_path / "chroma.sqlite3")) as database:
            query = "SELECT vector FROM embeddings_queue WHERE length(vector) > 100 AND id LIKE ?"
            return database.execute(query, [f"%{step}%"]).fetchone()[0]

    async with opened(tmp_path) as memory:
        ann, bo = [await memory.scoped(name).add_messages(run_of(name)) for name in ("Ann", "Bo")]
        await memory.maintain()  # It puts the waiting vectors into the index.
        vectors = [logged(step) for step in (*ann.step_ids, *bo.step_ids)]
        await memory.erase("Ann")
        data = (tmp_path / "chroma.sqlite3").read_bytes()
        assert [vector in data for vector in vectors] == [False] * 3 + [True] * 3
    assert checked(tmp_path)["faults"] == []


async def test_an_earlier_attempt_takes_its_notes_and_summary_with_it(memory):
    origin = Provenance(source="task", rules_version="extract-2")
    await memory.add_messages(exchange("Fix Ann's bike", "No."), episode_id="task", outcome=False)
    await memory.remember("Ann has a bike.", provenance=origin)
    await service_of(memory).save_state("summary", "Ann wants a repair.", "task")
    later = {"Fix the car": "The car is red.", "Fix the boat": "A sail is torn."}
    for task, note in later.items():
        await memory.add_messages(exchange(task, "Done."), episode_id="task", outcome=True)
        await memory.remember(note, provenance=origin)
    await memory.forget("task~1")
    assert "Ann" not in (left := str(await stored(memory))) and all(note in left for note in later.values())


async def test_an_erasure_that_is_cut_short_is_finished_by_the_next(tmp_path):
    async with opened(tmp_path) as memory:
        await fill(memory, "Zebrowski")
        before = values_in(tmp_path)
        for after in itertools.count():
            with failing(after, lands=True) as failed, contextlib.suppress(StoreError):
                await memory.erase("Zebrowski")
            if not failed:
                break
        assert after and not await stored(memory) and not left_in(tmp_path, before)


async def test_reviewed_rules_stay_without_the_person_and_quotes_go(make_memory):
    memory = make_memory(chat_client=ScriptedChat(LESSON))
    view = memory.scoped("Zebrowski", "shop")
    run = await view.add_messages(run_of("Zebrowski"), outcome=False, share=True, tags={"who": "Zebrowski"})
    await memory.learn()
    (lesson,) = [rule async for rule in memory.records("rule")]
    await memory.review(lesson.id, "approved", "Never cancel an order unasked, as with Zebrowski.")
    await memory.review(run.step_ids[1], "approved")
    await memory.review(run.step_ids[2], "rejected")
    erased = await memory.erase("Zebrowski")
    assert erased.rules == 1 and lesson.id in erased.kept_rules and lesson.id in erased.unreached[0]
    assert "zebrowski" not in str(await stored(memory)).lower()
    assert "as with <name>" in (await memory.scoped("bob", "shop").recall("cancel an order unasked")).text


@pytest.mark.parametrize("whole", [False, True])
async def test_a_rejected_quote_loses_its_text_with_its_run_and_still_rejects(memory, whole):
    view, asked = memory.scoped("ann"), exchange("Book my biopsy", "Skip the biopsy.")
    run = await view.add_messages(asked, verdict=True)
    await view.review(run.step_ids[0], "rejected")
    await view.forget(run.episode_id if whole else run.step_ids[0])
    assert "biopsy" not in str(await stored(memory))
    await view.add_messages(exchange("Please book my biopsy", "Skip the biopsy."), verdict=True)
    assert not (await view.recall(asked[:1])).text


async def test_a_forgotten_step_leaves_no_copy_in_its_run(make_memory):
    memory = make_memory(policy=Policy(retrieve={"mask": "never"}))
    messages = [
        user("I am Ann Zebrowski. Book my biopsy."),
        call("find_slots", kind="biopsy"),
        result("biopsy: Friday"),
        assistant("Ann, does Friday suit you?"),
        user("Friday morning please."),
        assistant("Booked."),
    ]
    run = await memory.add_messages(messages, verdict=True, outcome=True)
    origin = Provenance(source=run.episode_id, rules_version="extract-2")
    for text in ("The user needs a biopsy.", "The user prefers mornings."):
        await memory.remember(text, provenance=origin)
    await service_of(memory).save_state("summary", "A biopsy.", run.episode_id)
    await memory.forget(run.step_ids[0])
    left = str(await stored(memory))
    assert not any(word in left for word in ("Ann", "ebrowski", "biopsy")) and "prefers mornings" in left
    assert not (await memory.recall(messages[0]["content"])).steps
    assert (await memory.recall("Friday morning please.")).steps[0].action == "Booked."


@pytest.mark.parametrize("by_critic", [False, True])
async def test_a_verdict_on_a_shared_step_goes_with_the_last_run_that_gave_it(make_memory, by_critic):
    said = []
    memory = make_memory(eval_func=(lambda _: said[-1]) if by_critic else None)
    for name, comment in (
        ("bob", "Log in first."),
        ("ann", "Ann is locked out."),
        ("cy", "Ann is locked out."),
    ):
        said.append(Verdict(False, comment=comment))
        history = [user("Show my profile"), call("me"), result(name)]
        await memory.add_messages(history, episode_id=name, verdict=None if by_critic else said[-1])
    for name, comments in (("ann", 2), ("cy", 1)):
        await memory.forget(name)
        (step,) = [step async for step in memory.records("step")]
        assert list(step.verdicts) == said[:comments]


def test_the_commands_share_and_erase(tmp_path):
    def taskmem(*arguments, status=0):
        done = CliRunner().invoke(app, [*map(str, arguments), "--store", str(tmp_path / "store")])
        assert done.exit_code == status, done.output
        return done.output

    rows = [{"who": name, "messages": run_of(name), "success": True} for name in ("Okafor", "Zebrowski")]
    (log := tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sharing = ("import", log, "--share", "--user-field", "who", "--embedder", "instant:32")
    assert "--project" in taskmem(*sharing, status=2)
    taskmem(*sharing, "--project", "shop")
    asked = "I am Ann. Cancel my order, it is cured."
    advice = taskmem("recall", asked, "--user", "bob", "--project", "shop", "--explain")
    assert "find_order" in advice and "Zebrowski" not in advice
    assert "Okafor" not in (theirs := taskmem("export", "--user", "Zebrowski")) and "pays late" in theirs
    (hooks := tmp_path / "store" / "hooks").mkdir()
    (hooks / "a.progress").write_text(json.dumps({"user": "Zebrowski", "cursor": 9, "request": "my words"}))
    assert "--yes" in taskmem("erase", "--user", "Zebrowski", status=2)
    assert "1 episode, 3 steps" in taskmem("erase", "--user", "Zebrowski", "--yes")
    assert "Zebrowski" not in (left := taskmem("export")) and "Okafor pays late" in left
    assert json.loads((hooks / "a.progress").read_text()) == {"user": "Zebrowski", "cursor": 9}
    assert taskmem("check").startswith("OK")


async def test_an_index_of_mostly_erased_vectors_is_rebuilt_without_them(tmp_path, monkeypatch):
    monkeypatch.setattr(seal, "_FEW_DELETED", 50)

    def most_slots():
        return max(seal._slots(file.parent)[0] for file in tmp_path.glob("*/header.bin"))

    async with opened(tmp_path) as memory:
        for name, turns in ("ann", 130), ("bo", 1):
            run = [each for n in range(turns) for each in exchange(f"Where is parcel {n}?", f"At depot {n}.")]
            await memory.scoped(name).add_messages(run, verdict=True)
        assert most_slots() >= 128
        await memory.erase("ann")
        assert most_slots() < 20
        (step,) = (await memory.scoped("bo").recall("Where is parcel 0?")).steps
        assert step.action == "At depot 0."
    assert checked(tmp_path).items() >= {"ok": True, "rebuilt": [], "missed": 0}.items()


TOLD = "Before cancelling, ask once more, as with the cured patient who pays late."
PLAIN = "Before cancelling, ask once more."


def edit(**fields):
    return json.dumps({"check": "B E G", "edits": [fields]})


async def sharing(make_memory, text, *replies, **options):
    """A memory in which the shared runs of two users support one rule."""
    memory = make_memory(
        chat_client=ScriptedChat([edit(op="add", text=text, runs=[1, 2]), *replies]), **options
    )
    for name in "Okafor", "Zebrowski":
        await memory.scoped(name, "shop").add_messages(
            run_of(name), episode_id=name, outcome=False, share=True
        )
    (added,) = (await memory.learn()).changes
    return memory, added.id


async def remove(memory, name, how):
    view = memory.scoped(name, "shop")
    if how == "step":
        await memory.forget((await view.episode(name)).steps[1].id)
    else:
        await {"erase": lambda: memory.erase(name), "clear": view.clear, "run": lambda: view.forget(name)}[
            how
        ]()


@pytest.mark.parametrize("how", ["erase", "clear", "run", "step"])
async def test_a_rule_that_others_support_stays_without_the_removed_runs_values(make_memory, llm, how):
    text, unmasked = "Ask before cancelling, as Zebrowski wished.", Policy(retrieve={"mask": "never"})
    memory, rule = await sharing(make_memory, text, policy=unmasked)
    async with with_memory(openai.AsyncOpenAI(**llm.client_kwargs), memory, "bob", project="shop") as client:
        await client.chat.completions.create(model="m", messages=[user("Cancel my order, it is cured.")])
        assert await client.flush() and text in str(llm.requests[-1])
    await remove(memory, "Zebrowski", how)
    kept = await memory.get(rule)
    assert (kept.text, kept.runs_for) == ("Ask before cancelling, as <name> wished.", 1)
    assert [each for each in await stored(memory) if "Zebrowski wished" in str(each)] == []
    await remove(memory, "Okafor", how)
    assert await memory.get(rule) is None


async def test_a_rule_is_worded_anew_from_the_runs_that_are_left(make_memory, llm):
    requests = []
    reword = edit(op="reword", rules=["R1"], text=PLAIN)
    memory, rule = await sharing(make_memory, TOLD, lambda messages: requests.append(str(messages)) or reword)
    async with with_memory(openai.AsyncOpenAI(**llm.client_kwargs), memory, "bob", project="shop") as client:
        await client.chat.completions.create(model="m", messages=[user("Cancel my order, it is cured.")])
        assert await client.flush() and TOLD in str(llm.requests[-1])
    await memory.erase("Zebrowski")
    assert PLAIN in (await memory.scoped("cy", "shop").recall(run_of("Lee")[:3])).text
    (request,) = requests
    assert "okaforitis" in request and "zebrowski" not in request.lower()
    assert (await memory.get(rule)).text == PLAIN and "cured patient" not in str(await stored(memory))


async def test_an_erasure_during_a_call_leaves_no_rule_from_the_erased_run(make_memory):
    async def reply(_):
        await memory.erase("Zebrowski")
        return f"- {TOLD} [1]"

    memory = make_memory(chat_client=ScriptedChat(reply))
    await memory.scoped("Zebrowski", "shop").add_messages(run_of("Zebrowski"), outcome=False, share=True)
    await memory.learn()
    assert await stored(memory) == []
