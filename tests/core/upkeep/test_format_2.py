"""What release 0.2.0 stored opens whole: a folder and an export, with every kind of record."""

import json

import pytest
from format_2.write import APPROVED, LESSON, REFUND, exchange
from formats import assert_whole, run, unpack
from paths import ROOT

from taskmem import Policy, TaskMem, Verdict
from taskmem._core.storage.schema import KINDS, StoredStep
from taskmem._memory import service_of
from taskmem.testing import ScriptedChat

FILES = ROOT / "tests" / "format_2"
EXPORTED = [*map(json.loads, (FILES / "export.jsonl").read_text(encoding="utf-8").splitlines())]


@pytest.fixture
def unpacked(tmp_path):
    return unpack("format_2/store", tmp_path)


@pytest.fixture
def imported(tmp_path):
    run("import", FILES / "export.jsonl", "--store", tmp_path / "imported")
    return tmp_path / "imported"


@pytest.fixture(params=["unpacked", "imported"])
def folder(request):
    return request.getfixturevalue(request.param)


def test_it_is_sound_and_has_lost_no_field(folder):
    lesson, approved, rejected = (each["id"] for each in EXPORTED if each.get("record") == "rule")
    changed = {
        lesson: {"scope": {"user": None, "project": "shop", "author": None}, "episode_id": ""},
        # A reviewed quote loses its user's words.
        approved: {"earlier": [], "reach": ""},
        rejected: {"earlier": [], "text": "Give them a voucher. (This failed: Try some oil.)"},
    }
    assert_whole(folder, FILES / "export.jsonl", changed)
    saved = Policy(encode={"window": 16_000}, retrieve={"top_k": 2, "plan_steps": 3, "budget": 800})
    assert TaskMem(folder).policy == saved


async def test_it_recalls_and_carries_on(folder):
    async with TaskMem(folder) as memory:
        ann, bo = memory.scoped("ann", "shop"), memory.scoped("bo", "shop")
        shared = await bo.recall("You billed me two times for one bicycle.")
        lesson = await bo.get(shared.rules[0].id)
        assert (lesson.text, lesson.trials, lesson.wins, lesson.runs_for) == (LESSON, 2, 1, 1)
        assert "ann@example.com" not in repr(shared)
        assert [rule.text for rule in (await bo.recall("I have a flat tyre.")).rules] == [APPROVED]
        assert "voucher" not in (await bo.recall("My bell does not ring.")).text
        assert [(await bo.episode(id)).outcome.score for id in ("hours~1", "hours")] == [1, 5]
        notes = (await ann.recall("ZX-40417")).notes
        assert [note.text for note in notes] == ["Answer briefly.", "Order ZX-40417 ships by sea."]

        episode = await ann.episode("resp_1")
        assert (list(episode.messages), episode.tags) == (REFUND, {"agent": "v2"})
        again = await ann.add_messages(REFUND, share=True)
        assert (again.episode_id, again.step_ids) == ("refund", [])
        erased = await memory.erase("ann")
        assert (erased.episodes, erased.steps, erased.rules, erased.notes) == (1, 2, 1, 3)


async def test_scores_are_settled_once(folder):
    async with TaskMem(folder) as memory:
        bo = memory.scoped("bo", "shop")
        huge = Verdict(score=85, out_of=100)
        await bo.add_messages(exchange("Do you rent bikes?", "Yes."), outcome=huge, share=True)
    async with TaskMem(folder) as memory:
        outcomes = [(await memory.scoped("bo", "shop").episode(id)).outcome for id in ("hours~1", "hours")]
    assert outcomes == [Verdict(score=1, out_of=5), Verdict(score=5, out_of=5)]


async def test_no_model_is_called_until_the_distiller_merges_a_lesson(folder):
    merged = "Before refund_charge, see whether the charge is only pending."
    chat = ScriptedChat(
        json.dumps(
            {"check": "B E G", "edits": [{"op": "reword", "rules": ["R1"], "text": merged, "runs": [1]}]}
        )
    )
    async with TaskMem(folder, chat_client=chat) as memory:
        (lesson,) = [rule async for rule in memory.records("rule") if rule.status == "learned"]
        assert lesson.text == LESSON and not chat.calls
        shop = memory.scoped(project="shop")
        await shop.add_messages(exchange("I paid twice for a bike.", "Refunded."), outcome=False)
        await shop.learn()
        assert LESSON in str(chat.calls[0]) and (await memory.get(lesson.id)).text == merged


async def test_the_folder_keeps_its_caches_and_vectors(unpacked):
    async with TaskMem(unpacked) as memory:
        db = service_of(memory).parts.db
        held = await db.read(lambda tx: [label for label, kind in KINDS.items() if tx.ids(kind, {})])
        assert " ".join(sorted(held)) == "episode keyword note playbook prompt response rule state step"
        steps = await db.read(lambda tx: list(tx.all(StoredStep, {})))
        vectors = await db.vectors([step.situation for step in steps])

        def nearest(tx):
            return [
                tx.search(StoredStep, v, [s.scope.key], 1)[0][1] for s, v in zip(steps, vectors, strict=True)
            ]

        assert await db.read(nearest) == [pytest.approx(1, abs=0.002)] * 6
