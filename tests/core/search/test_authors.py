"""Who may overturn an answer that several users have confirmed."""

import json

import pytest
from fixtures import assistant, exchange, user
from stores import taskmem

from taskmem import ChromaDB, TaskMem
from taskmem.testing import InstantEmbed

ASKED, ANSWER = "How do I reset my router password", "Hold the reset pin for ten seconds."


@pytest.mark.parametrize("judge", ["critic", "imported rating"])
async def test_the_critic_overturns_what_users_confirmed_and_one_users_rating_does_not(tmp_path, judge):
    store = tmp_path / "store"
    async with TaskMem(vectorstore=ChromaDB(persist_directory=store, embedding=InstantEmbed())) as memory:
        for name, ending in enumerate(["?", " today?", " at home?"]):
            view = memory.scoped(f"user{name}", "help")
            await view.add_messages(exchange(ASKED + ending, ANSWER), outcome=True, share=True)
        complaints = [ASKED + ending for ending in ("?", " now?")]
        for asked in complaints if judge == "critic" else ():
            await memory.scoped("loner", "help").add_messages(
                exchange(asked, ANSWER), verdict=False, share=True
            )
    if judge == "imported rating":
        rest = [{**assistant(ANSWER), "correct": False}, user("Bye"), assistant("Bye.")]
        (log := tmp_path / "chats.json").write_text(
            json.dumps([[user(asked), *rest] for asked in complaints])
        )
        taskmem("import", log, "--store", store, "--user", "loner", "--project", "help", "--share")
    async with TaskMem(store) as memory:
        assert await memory.count("episode") == 5
        rules = (await memory.scoped("newcomer", "help").recall(f"{ASKED}?")).rules
    is_offered = any(ANSWER in rule.text and "failed" not in rule.text for rule in rules)
    assert is_offered == (judge == "imported rating")
