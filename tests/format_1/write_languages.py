"""How languages.tar.xz was made by release 0.1.0, which kept card numbers and had other vectors."""

import asyncio
import shutil
import tempfile
from pathlib import Path

from taskmem import AssistantMessage, TaskMem, UserMessage

CARD = "4111 1111 1111 1111"
REQUESTS = {
    "Me han cobrado dos veces por la misma bicicleta.": "Reviso los cargos.",
    "Mein Fahrrad wurde mit einem platten Reifen geliefert.": "Wir schicken einen neuen.",
    "Когда откроется ваш магазин в воскресенье?": "В десять утра.",
    f"Please charge my card {CARD} for the helmet.": "The helmet is paid for.",
}


async def fill(folder):
    async with TaskMem(folder) as memory:
        ann = memory.scoped("ann")
        for request, reply in REQUESTS.items():
            await ann.add_messages([UserMessage(request), AssistantMessage(reply)], verdict=True)
        await ann.remember(f"Pays with the card {CARD}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(fill(Path(name, "store")))
        Path(name, "store", "taskmem.holder").unlink(missing_ok=True)
        shutil.make_archive(str(Path(__file__).with_name("languages")), "xztar", name, "store")
