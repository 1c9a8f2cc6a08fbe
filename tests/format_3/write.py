"""How store.tar.xz and export.jsonl were made in format 3. They are not written again after its release."""

import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from taskmem import (
    AssistantMessage,
    Policy,
    Provenance,
    SystemMessage,
    TaskMem,
    ToolCall,
    ToolMessage,
    UserMessage,
    Verdict,
)
from taskmem._memory import service_of
from taskmem.testing import ScriptedChat

REFUND = [
    SystemMessage("You run a bike shop."),
    UserMessage("I was charged twice for my bike. Write to ann@example.com."),
    AssistantMessage("", (ToolCall("refund_charge", '{"email": "ann@example.com"}', "c1"),)),
    ToolMessage("The charge is only pending.", "c1", is_error=True),
    AssistantMessage("I could not refund it."),
    UserMessage("谢谢!"),
]
LESSON = "When a bike is charged twice: see whether a charge is pending before refund_charge."
APPROVED = "Before replacing a flat tyre, ask for its size."


def exchange(request, reply):
    return [UserMessage(request), AssistantMessage(reply)]


async def fill(folder):
    policy = Policy(retrieve={"top_k": 2, "plan_steps": 3})
    async with TaskMem(folder, chat_client=ScriptedChat(f"- {LESSON} [1]"), policy=policy) as memory:
        ann = memory.scoped("ann", "shop")
        given = {"episode_id": "refund", "tags": {"agent": "v2"}, "response_id": "resp_1"}
        await service_of(ann).shared().add(REFUND, outcome=False, **given)
        await memory.learn()
        await service_of(ann).save_state("summary", "Tried a refund.")
    async with TaskMem(folder, policy=policy) as memory:
        ann, bo = memory.scoped("ann", "shop"), memory.scoped("bo", "shop")
        recall = await bo.recall("My bike was charged twice.")
        for stars in 1, 5:
            run = exchange("Is the shop open?", f"Until {stars} o'clock.")
            await bo.add_messages(
                run, outcome=Verdict(score=stars, out_of=5), served=recall, episode_id="hours", share=True
            )
        tyre = exchange("My tyre is flat.", "I sent a new one.")
        quote = await memory.add_messages(tyre, verdict=Verdict(False, comment="Ask for the size."))
        await memory.review(quote.step_ids[0], "approved", APPROVED)
        bell = exchange("My bell does not ring.", "Try some oil.")
        quote = await memory.add_messages(bell, verdict=Verdict(False, comment="Give them a voucher."))
        await memory.review(quote.step_ids[0], "rejected")
        old = await ann.remember("Order ZX-40417 ships by air.")
        await ann.remember(
            "Order ZX-40417 ships by sea.", replaces=old.id, provenance=Provenance(source="chat 7")
        )
        await ann.remember("Answer briefly.", kind="preference", pinned=True)
        await memory.scoped("cy").remember("Lives above the bakery.")
        await memory.erase("cy")
        await memory.add_messages(
            exchange("My chain squeaks.", "Oil it."), verdict=Verdict(True, 0.9, "Right.")
        )
        await memory.maintain()  # It fills the index.
    policy.save(folder / "policy.json")


if __name__ == "__main__":
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(fill(store := Path(name, "store")))
        with (here / "export.jsonl").open("wb") as export:
            subprocess.run(
                [sys.executable, "-m", "taskmem", "export", "--store", store], stdout=export, check=True
            )
        (store / "taskmem.holder").unlink(missing_ok=True)
        shutil.make_archive(str(here / "store"), "xztar", name, "store")
