"""What the first release stored opens whole: a folder and an export, with every kind of record."""

import json

import pytest
from click.testing import CliRunner
from format_1.write import REFUND, RULE
from formats import assert_whole, run, unpack
from paths import ROOT

from taskmem import Provenance, TaskMem, Verdict
from taskmem._cli.app import app
from taskmem._core.storage.schema import KINDS, StoredCost, StoredStep, StoredVersion
from taskmem._memory import service_of

FILES = ROOT / "tests" / "format_1"


def steps_in(folder):
    lines = map(json.loads, run("export", "--store", folder).splitlines())
    return [line for line in lines if line.get("record") == "step"]


@pytest.fixture
def unpacked(tmp_path):
    return unpack("format_1/store", tmp_path)


@pytest.fixture
def imported(tmp_path):
    run("import", FILES / "export.jsonl", "--store", tmp_path / "imported")
    return tmp_path / "imported"


@pytest.fixture(params=["unpacked", "imported"])
def folder(request):
    return request.getfixturevalue(request.param)


def test_it_is_sound_and_has_lost_no_field(folder):
    assert_whole(folder, FILES / "export.jsonl")


def test_an_export_brings_its_policy_to_a_new_folder_only(unpacked, imported, tmp_path):
    run("export", backup := tmp_path / "backup.jsonl", "--store", unpacked)
    run("import", backup, "--store", tmp_path / "new")
    assert TaskMem(tmp_path / "new").policy == TaskMem(unpacked).policy != TaskMem().policy
    said = CliRunner().invoke(app, ["import", str(backup), "--store", str(imported)]).stderr
    assert '"retrieve.top_k": 2' in said and TaskMem(imported).policy == TaskMem().policy


def test_an_old_export_gives_the_same_steps_as_an_old_folder(unpacked, imported):
    assert steps_in(imported) == steps_in(unpacked) != []


async def test_it_recalls_and_carries_on(folder):
    async with TaskMem(folder) as memory:
        step = (await memory.recall("You billed me two times for one bicycle.")).steps[0]
        assert step.tools == ("list_charges",)
        assert step.verdicts == (Verdict(False, 2.0, "Too slow."), Verdict(True, 9.0, "Look first."))
        episode = await memory.episode("resp_1")
        assert (list(episode.messages), episode.outcome) == (REFUND, Verdict(True))
        assert [(rule.text, rule.wins) async for rule in memory.records("rule")] == [(RULE, 1)]

        ann = memory.scoped("ann", "shop")
        pinned, thread, order = (await ann.recall("ZX-40417")).notes
        assert (pinned.text, thread.text) == ("Answer briefly.", "Next: oil the chain.")
        order = await ann.get(order.id)
        assert (order.text, order.trials, order.wins) == ("Order ZX-40417 ships by sea.", 1, 1)
        assert order.provenance == Provenance(source="chat 7", tool="proxy", branch="main", rules_version="1")
        assert (await memory.scoped("bo").recall("ZX-40417")).notes == []

        again = await memory.add_messages(REFUND)
        assert (again.episode_id, again.step_ids) == ("refund", [])
        assert (await ann.remember(order.text)).id == order.id
        assert (await ann.remember(order.text.lower())).id != order.id


async def test_the_folder_keeps_its_caches_policy_and_vectors(unpacked):
    async with TaskMem(unpacked) as memory:
        db = service_of(memory).parts.db
        empty = await db.read(lambda tx: [kind for kind in KINDS.values() if not tx.ids(kind, {})])
        assert empty == [StoredVersion, StoredCost]  # That release had neither.
        assert memory.policy.retrieve.top_k == 2
        steps = await db.read(lambda tx: list(tx.all(StoredStep, {})))
        vectors = await db.vectors([step.situation for step in steps])

        def nearest(tx):
            return [
                tx.search(StoredStep, v, [s.scope.key], 1)[0] for s, v in zip(steps, vectors, strict=True)
            ]

        assert await db.read(nearest) == [(step, pytest.approx(1, abs=0.002)) for step in steps]
