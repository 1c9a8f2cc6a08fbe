"""How store.tar.xz and export.jsonl were made by the first release. They are never written again."""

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
)
from taskmem.testing import ScriptedChat

REFUND = [
    SystemMessage("You run a bike shop."),
    UserMessage("I was charged twice for my bike."),
    AssistantMessage("", (ToolCall("list_charges", '{"days": 7}', "c1"),)),
    ToolMessage("c1 settled, c2 pending", "c1"),
    AssistantMessage("The second charge is only a hold."),
    UserMessage("谢谢!"),
]
RULE = "When a bike is charged twice: call list_charges first."


async def fill(folder):
    policy = Policy(retrieve={"top_k": 2})
    async with TaskMem(folder, chat_client=ScriptedChat(f"- {RULE} [1]"), policy=policy) as memory:
        await memory.add_messages(REFUND[:4], verdict=(False, 2.0, "Too slow."), episode_id="refund")
        await memory.add_messages(REFUND[:4], verdict=(True, 9.0, "Look first."), episode_id="refund")
        await memory._add(REFUND, outcome=True, episode_id="refund", response_id="resp_1")
        await memory._save_state("summary", "Looked at the charges.", "refund")
        recall = await memory.recall(REFUND[1].content)
        thanks = [UserMessage("Thanks for the help."), AssistantMessage("Ride safely.")]
        await memory.add_messages(thanks, outcome=True, served=recall, episode_id="thanks")
        ann = memory.scoped("ann", "shop")
        old = await ann.remember("Order ZX-40417 ships by air.")
        source = Provenance(source="chat 7", tool="proxy", branch="main", rules_version="1")
        note = await ann.remember("Order ZX-40417 ships by sea.", replaces=old.id, provenance=source)
        await ann.remember("Answer briefly.", kind="preference", pinned=True, importance=0.9)
        await ann.remember("Next: oil the chain.", kind="open_thread", provenance=source)
        run = [UserMessage("Where is my order?"), AssistantMessage("At sea.")]
        await ann.add_messages(run, outcome=True, served=[note.id], episode_id="order")
    policy.save(folder / "policy.json")


if __name__ == "__main__":
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(fill(Path(name, "store")))
        export = [
            sys.executable,
            "-m",
            "taskmem",
            "export",
            here / "export.jsonl",
            "--store",
            f"{name}/store",
        ]
        subprocess.run(export, check=True)
        Path(name, "store", "taskmem.holder").unlink(missing_ok=True)
        shutil.make_archive(str(here / "store"), "xztar", name, "store")
