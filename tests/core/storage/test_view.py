"""The cache of records that a process keeps."""

import gc
import random

from taskmem import ChromaDB, TaskMem
from taskmem._core.storage import view
from taskmem._core.storage.rows import Row
from taskmem.testing import InstantEmbed


def bytes_of_rows():
    gc.collect()
    return sum(len(each.data) for each in gc.get_objects() if type(each) is Row)


async def test_what_a_process_writes_counts_towards_the_size_of_its_cache(monkeypatch):
    monkeypatch.setattr(view, "_KEPT_BYTES", size := 200_000)
    chance, before = random.Random(0), bytes_of_rows()
    answers = [" ".join(str(chance.random()) for _ in range(300)) for _ in range(60)]
    async with TaskMem(vectorstore=ChromaDB(embedding=InstantEmbed())) as memory:
        for number, answer in enumerate(answers):
            asked = {"role": "user", "content": f"Measure sample {number}."}
            await memory.add_messages([asked, {"role": "assistant", "content": answer}])
        assert bytes_of_rows() - before < size / 4  # Unpacked, a row takes about five times its bytes.
        assert len([step async for step in memory.records()]) == len(answers)
