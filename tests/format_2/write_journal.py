"""How journal.tar.xz, a store and its export, was made by release 0.2.0. The last writes are not folded."""

import asyncio
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from taskmem import AssistantMessage, ChromaDB, TaskMem, UserMessage, Verdict
from taskmem.testing import InstantEmbed

SECRET = "Tr0ub4dor-9x7q"
"""Release 0.2.0 kept it: first it has no label, and then one in emphasis."""
LONG = "".join(random.Random(0).choices([*map(chr, range(0x4E00, 0x9E00))], k=30_000))
"""Too long for one of Chroma's records, even when compressed."""


def exchange(request, reply):
    return [UserMessage(request), AssistantMessage(reply)]


async def fill(folder):
    store = ChromaDB(persist_directory=folder, embedding=InstantEmbed(32))
    async with TaskMem(vectorstore=store) as memory:
        ann = memory.scoped("ann")
        bell = exchange("My bell does not ring.", "Try some oil.")
        await ann.add_messages(bell, verdict=Verdict(False, comment="Oil will not help."), episode_id="bell")
        await ann.add_messages(exchange(LONG, "Noted."), episode_id="long")
        old = await ann.remember("Order ZX-40417 ships by air.")
        await memory.scoped("cy").remember("Lives above the bakery.")
        await memory.erase("cy")  # It folds the journal.
        await ann.add_messages(bell, verdict=Verdict(True, comment="It did help."), episode_id="bell")
        await ann.add_messages(bell, outcome=Verdict(score=4), episode_id="bell")
        await ann.add_messages(exchange(LONG, "Noted again."), episode_id="longer")
        await ann.remember("Order ZX-40417 ships by sea.", replaces=old.id)
        login = exchange(f"I cannot log in with {SECRET} today.", "What is that?")
        await ann.add_messages(login, episode_id="login")
        await ann.add_messages([*login, *exchange(f"*Password:* {SECRET}", "Reset it.")], episode_id="login")


if __name__ == "__main__":
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(fill(store := Path(name, "store")))
        export = ["export", Path(name, "export.jsonl"), "--store", store]
        subprocess.run([sys.executable, "-m", "taskmem", *export], check=True)
        (store / "taskmem.holder").unlink(missing_ok=True)
        shutil.make_archive(str(here / "journal"), "xztar", name)
