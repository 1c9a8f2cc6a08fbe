"""A program that ends while a call of its memory is still under way."""

import subprocess
import sys

PROGRAM = """
import asyncio, threading, time
from taskmem import ChromaDB, TaskMem
from taskmem._memory import service_of
from taskmem.testing import InstantEmbed

began = threading.Event()

def slow(tx):
    began.set()
    time.sleep(1)
    print("finished")

async def main():
    memory = TaskMem(vectorstore=ChromaDB(embedding=InstantEmbed()))
    reading = asyncio.ensure_future(service_of(memory).read(slow))
    await asyncio.to_thread(began.wait)
    reading.cancel()

asyncio.run(main())
"""


def test_exit_waits_for_a_cancelled_call_of_embedded_chroma():
    """Python would otherwise end the thread inside Chroma's native code, which crashes the process."""
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120, check=False
    )
    assert (done.returncode, done.stdout) == (0, "finished\n"), done.stderr
