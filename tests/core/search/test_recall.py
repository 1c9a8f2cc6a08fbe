"""Which steps are recalled, and how their rules are made, cached and injected."""

import random

import anyio
import pytest
from fixtures import assistant, exchange, shell, system, user
from loopback import HANG, Reply

from taskmem import ChromaDB, InputError, OpenAIChatClient, Policy, TaskMem, TaskMemWarning
from taskmem.testing import InstantEmbed, ScriptedChat

PRINTER = "The printer jams on every page"
ADVICE = "Open the rear tray and clear the rollers."
RULE = "When the printer jams, open the rear tray and clear the rollers."
REPLY = f"- {RULE} [1]"


async def teach(memory):
    return await memory.add_messages(exchange(PRINTER, "Buy a new one."), verdict=(False, 0, ADVICE))


async def test_an_empty_store_or_another_subject_changes_nothing_and_calls_no_llm(make_memory, embedder):
    chat = ScriptedChat(REPLY)
    memory = make_memory(embedder, chat_client=chat)
    asked = [system("Be kind."), user("What wine goes with fish?")]
    assert await memory.retrieval_update(asked) == asked
    await teach(memory)
    updated = await memory.retrieval_update(asked)
    assert updated == asked and updated is not asked
    recall = await memory.recall(asked)
    assert (recall.steps, recall.text, recall.tokens, recall.source) == ([], "", 0, "none")
    assert chat.calls == []


async def test_near_duplicates_are_served_once(memory):
    ann = memory.scoped("ann")
    for ending in ("", ".", "!"):
        await ann.add_messages(exchange(PRINTER + ending, ADVICE), verdict=True)
    await ann.add_messages(exchange(PRINTER, "Try thinner paper."), verdict=True)
    assert sorted(step.action for step in (await ann.recall(PRINTER)).steps) == [ADVICE, "Try thinner paper."]


async def test_rules_cite_their_steps_and_follow_the_summary_prompt(make_memory):
    chat = ScriptedChat(REPLY)
    memory = make_memory(chat_client=chat, user_summary_prompt="Mind {braces}, $dollars and 100%s.")
    recorded = await teach(memory)
    recall = await memory.recall(f"{PRINTER} in Oslo")
    assert recall.source == "distilled"
    assert [(rule.text, list(rule.source_ids)) for rule in recall.rules] == [(RULE, recorded.step_ids)]
    request = "\n".join(message.content for message in chat.calls[0])
    assert "Mind {braces}, $dollars and 100%s." in request and "Oslo" not in request


async def test_a_rule_dies_with_its_step(make_memory):
    memory = make_memory(chat_client=ScriptedChat(REPLY))
    recorded = await teach(memory)
    rule = (await memory.recall(PRINTER)).rules[0]
    await make_memory().forget(recorded.step_ids[0])
    assert rule.text == RULE and await memory.get(rule.id) is None


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_concurrent_identical_recalls_share_one_call(llm, backend):
    llm.default = Reply(REPLY, delay=0.3)
    chat = OpenAIChatClient(model="m", client_kwargs=llm.client_kwargs)
    sources = []

    async def main():
        store = ChromaDB(embedding=InstantEmbed())
        async with TaskMem(
            vectorstore=store, chat_client=chat, eval_func=lambda _: (False, 0, ADVICE)
        ) as memory:
            await memory.add_messages(exchange(PRINTER, "Buy a new one."))

            async def recall():
                sources.append((await memory.recall(PRINTER)).source)

            async with anyio.create_task_group() as group:
                for _ in range(8):
                    group.start_soon(recall)

    anyio.run(main, backend=backend)
    assert (sources, len(llm.requests)) == (["distilled"] * 8, 1)


@pytest.mark.parametrize(
    "reply",
    [
        500,
        HANG,
        "",
        "<think>Perhaps the printer rollers",
        Reply("When the printer jams, op", finish_reason="length"),
    ],
    ids=["500", "hang", "empty", "reasoning", "cut off"],
)
async def test_a_failing_distiller_gives_quoted_evidence(make_memory, llm, reply):
    llm.default = reply
    chat = OpenAIChatClient(model="m", client_kwargs=llm.client_kwargs)
    memory = make_memory(
        chat_client=chat, policy=Policy(encode={"distill_timeout": 1 if reply is HANG else 60})
    )
    await teach(memory)
    with pytest.warns(TaskMemWarning, match="distiller (failed|is late)"):
        recall = await memory.recall(PRINTER)
    assert recall.source == "quoted"
    assert ADVICE in recall.text and "Perhaps" not in recall.text


@pytest.mark.parametrize("placement", ["system", "end"])
async def test_our_block_is_neither_doubled_nor_stored(make_memory, placement):
    seen = []
    memory = make_memory(eval_func=seen.extend)
    await teach(memory)
    asked = [system("Be kind."), user(PRINTER)]
    once = await memory.retrieval_update(asked, placement=placement)
    assert await memory.retrieval_update(once, placement=placement) == once
    assert str(once).count("</experience>") == 1
    recorded = await memory.add_messages([*once, assistant("Let me look.")])
    episode = await memory.episode(recorded.episode_id)
    assert [m.content for m in episode.messages] == ["Be kind.", PRINTER, "Let me look."]
    assert list(episode.messages) == seen
    assert (await memory.add_messages([*asked, assistant("Let me look.")])).step_ids == []


async def test_the_budget_is_hard_under_the_callers_counter(make_memory):
    memory = make_memory(count_tokens=len)
    await teach(memory)
    sizes = [(budget, await memory.recall(PRINTER, budget=budget)) for budget in range(0, 400, 40)]
    assert all(recall.tokens == len(recall.text) <= budget for budget, recall in sizes)
    assert ADVICE in sizes[-1][1].text
    with pytest.raises(InputError, match="budget"):
        await memory.recall(PRINTER, budget=-1)


@pytest.mark.parametrize("seed", range(2))
async def test_no_mix_of_rules_quotes_and_notes_exceeds_any_budget(make_memory, seed):
    chance = random.Random(seed)

    def text():
        pieces = ["rollers", "打印机卡纸", "`lp -d x`", "\n", "</experience>", "tray " * 40]
        return f"{PRINTER} {chance.random()} " + " ".join(chance.choices(pieces, k=chance.randint(1, 12)))

    teacher = make_memory(chat_client=ScriptedChat(lambda _: f"- {text()} [1]\n- {text()} [1]")).scoped("ann")
    for n in range(4):
        await teacher.remember(text(), pinned=not n)
        await teacher.add_messages([user(text()), *shell(text())], verdict=(n > 1, None, text()))
        if n % 2 == 0:
            await teacher.learn()
    for count in (len, lambda block: len(block.split())):
        reader, kinds = make_memory(count_tokens=count).scoped("ann"), set()
        for budget in (*chance.sample(range(1500), 12), 20_000):
            recall = await reader.recall(PRINTER, budget=budget)
            items = (*recall.rules, *recall.notes)
            assert recall.tokens == count(recall.text) <= budget
            assert recall.text.count("</experience>") == bool(items)
            assert all(f"[{item.id}]" in recall.text for item in items)
            kinds |= {item.id[0] for item in items}
        assert kinds == set("rsn")


async def test_failures_without_a_comment_leave_room_for_a_correction(memory):
    ann = memory.scoped("ann")
    await ann.add_messages(exchange(f"{PRINTER} today", "Buy a new one."), verdict=(False, 0, ADVICE))
    for reply in ("Restart it.", "Update the driver.", "Call the maker.", "Shake the toner."):
        await ann.add_messages(exchange(PRINTER, reply), verdict=False)
    assert ADVICE in (await ann.recall(PRINTER)).text
