"""What each view reads, changes and removes."""

import pytest
from fixtures import exchange

from taskmem import InputError, NotFoundError, Policy
from taskmem.testing import ScriptedChat

TASK = "Deploy the billing service"
SCOPES = [(None, None), ("a", None), ("b", None), (None, "p"), (None, "q"), ("a", "p"), ("b", "p")]


def narrowed(memory, user, project):
    names = {field: name for field, name in (("user", user), ("project", project)) if name}
    return memory.scoped(**names) if names else memory


async def test_a_view_recalls_its_own_scope_and_the_wider_ones(make_memory):
    root = make_memory(policy=Policy(retrieve={"top_k": 10}))
    for n, scope in enumerate(SCOPES):
        await narrowed(root, *scope).add_messages(exchange(TASK, "Done."), verdict=(False, 0, f"way{n}"))
    for user, project in SCOPES:
        found = {
            (step.user, step.project) for step in (await narrowed(root, user, project).recall(TASK)).steps
        }
        assert found == {(None, None), (user, None), (None, project), (user, project)}
    assert await root.count() == len(SCOPES)
    assert await root.scoped("a").count() == 2
    await root.clear()
    assert await root.count() == await root.count("episode") == 0


async def test_clearing_one_user_leaves_the_other_whole_and_unseen(make_memory):
    chat = ScriptedChat(
        lambda messages: "- Deploy with " + ("amber" if "amber" in str(messages) else "birch")
    )
    root = make_memory(chat_client=chat)
    a, b = root.scoped("a"), root.scoped("b")
    await a.add_messages(exchange(TASK, "Deploy with amber"), verdict=True, episode_id="run")
    theirs = await b.add_messages(exchange(TASK, "Deploy with birch"), verdict=True, episode_id="run")
    rule = (await b.recall(TASK)).rules[0]
    assert "birch" in rule.text and "birch" not in (await a.recall(TASK)).text
    assert await a.get(rule.id) is await a.get(theirs.step_ids[0]) is None
    await a.clear()
    assert (await a.recall(TASK)).text == ""
    assert (await b.recall(TASK)).rules[0].id == rule.id
    assert [each.id async for each in root.records("rule")] == [rule.id]
    assert (await b.episode("run")).steps[0].action == "Deploy with birch"


async def test_a_view_cannot_change_what_it_only_reads(memory):
    shared = await memory.add_messages(exchange(TASK, "Carefully."))
    view = memory.scoped("a")
    for attempt in (view.forget(shared.step_ids[0]), view.forget(shared.episode_id)):
        with pytest.raises(NotFoundError, match="wider scope"):
            await attempt
    with pytest.raises(NotFoundError):
        await view.feedback(shared.episode_id, False)
    await view.clear()
    assert (await view.episode(shared.episode_id)).outcome is None


async def test_the_root_finds_a_users_episode_unless_its_id_is_ambiguous(memory):
    await memory.scoped("a").add_messages(exchange(TASK, "One."), episode_id="run")
    await memory.feedback("run", True)
    assert (await memory.episode("run")).outcome.correctness
    await memory.scoped("b").add_messages(exchange(TASK, "Two."), episode_id="run")
    with pytest.raises(InputError, match="Name the user"):
        await memory.feedback("run", False)


def test_a_view_narrows_but_never_switches_or_widens(memory):
    assert memory.scoped("a").scoped(project="p").scoped("a")
    for bad in (lambda: memory.scoped("a").scoped("b"), lambda: memory.scoped(""), lambda: memory.scoped(7)):
        with pytest.raises(InputError, match="user"):
            bad()


@pytest.mark.parametrize("names", [{}, {"user": None}, {"project": None}, {"user": None, "project": "shop"}])
def test_a_missing_name_never_widens_a_view(memory, names):
    with pytest.raises(InputError, match="scoped"):
        memory.scoped(**names)
