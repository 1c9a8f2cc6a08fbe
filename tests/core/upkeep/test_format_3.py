"""What was stored in today's format opens whole: a folder and an export, with every kind of record."""

import json

import pytest
from format_3.write import APPROVED, LESSON, REFUND
from formats import exported, run, unpack, within
from paths import ROOT

from taskmem import TaskMem, Verdict

EXPORT = ROOT / "tests" / "format_3" / "export.jsonl"


@pytest.fixture(params=["unpacked", "imported"])
def folder(request, tmp_path):
    if request.param == "unpacked":
        return unpack("format_3/store", tmp_path)
    run("import", EXPORT, "--store", tmp_path / "imported")
    return tmp_path / "imported"


def test_it_is_sound_and_has_lost_no_field(folder):
    assert run("check", "--store", folder).startswith("OK")
    then = {
        line["id"]: line for line in map(json.loads, EXPORT.read_text(encoding="utf-8").splitlines()[1:-1])
    }
    now = exported(folder)
    assert now.keys() == then.keys() and within(now, then) == then


async def test_it_recalls_and_carries_on(folder):
    async with TaskMem(folder) as memory:
        ann, bo = memory.scoped("ann", "shop"), memory.scoped("bo", "shop")
        assert LESSON in (await bo.recall("You billed me two times for one bicycle.")).text
        assert APPROVED in (await bo.recall("I have a flat tyre.")).text
        assert "voucher" not in (await bo.recall("My bell does not ring.")).text
        assert (await bo.recall("My chain is squeaking.")).steps[0].verdict == Verdict(True, 0.9, "Right.")
        assert (await bo.episode("hours")).outcome == Verdict(score=5, out_of=5)
        assert (await ann.recall("ZX-40417")).notes[-1].text == "Order ZX-40417 ships by sea."
        assert list((await ann.episode("resp_1")).messages) == REFUND
        again = await ann.add_messages(REFUND, share=True)
        assert (again.episode_id, again.step_ids) == ("refund", [])
        erased = await memory.erase("ann")
        assert (erased.episodes, erased.steps, erased.rules, erased.notes) == (1, 2, 1, 3)
