"""Makes report.png from a simulated support agent that follows its memory's first advice, or else guesses.

python docs/screenshot.py
"""

import asyncio
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from taskmem import Policy, TaskMem, Verdict

PROBLEMS = {
    "refund_hold": ["I was charged twice", "There are two charges for one ride", "You billed me double"],
    "reset_lock": ["The lock will not open", "I cannot unlock the bike", "The bike's lock is stuck"],
    "end_ride": ["The timer is still running", "My ride did not end", "The app says I am still riding"],
    "swap_bike": ["The tyre is flat", "This bike has a puncture", "The brakes do not work"],
}
PLACES = ["the station", "the park", "the harbour", "the market", "the campus", "the bridge", "the museum"]


async def simulate(store: Path) -> None:
    chance = random.Random(0)
    async with TaskMem(store, policy=Policy(retrieve={"holdout": 0.3})) as memory:
        for number in range(300):
            right = chance.choice(list(PROBLEMS))
            question = f"{chance.choice(PROBLEMS[right])}, near {chance.choice(PLACES)}."
            recall = await memory.recall(question, episode_id=f"ticket-{number}")
            advised = re.search("|".join(PROBLEMS), recall.text)
            answer = advised[0] if advised else chance.choice(list(PROBLEMS))
            verdict = Verdict(True) if answer == right else Verdict(False, comment=f"Use {right}.")
            history = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            await memory.add_messages(history, outcome=verdict, episode_id=f"ticket-{number}", served=recall)


def main(folder: Path) -> None:
    store, report = folder / "store", folder / "report.html"
    asyncio.run(simulate(store))
    subprocess.run([sys.executable, "-m", "taskmem", "report", "--store", store, "--out", report], check=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": 860})
        page.goto(report.as_uri())
        page.screenshot(path=Path(__file__).with_name("report.png"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
