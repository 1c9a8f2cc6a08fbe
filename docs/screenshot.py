"""Makes report.png from a study of the playbook's benchmark, once its arm `changes` has been played.

    python docs/screenshot.py FOLDER/tickets-1

It adds the runs that were played with the playbook to a copy of the arm's store.
"""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from taskmem import TaskMem, Verdict


async def add_advised_runs(study: Path, store: Path) -> None:
    async with TaskMem(store) as memory:
        for file in sorted((study / "runs" / "changes").glob("*.json")):
            run = json.loads(file.read_bytes())
            outcome = Verdict(run["success"], comment=None if run["success"] else run["comment"])
            view = memory.scoped(project="benchmark")
            await view.add_messages(run["shown"], outcome=outcome, episode_id=f"task-{run['number']}")


def main(study: Path, folder: Path) -> None:
    store, report = shutil.copytree(study / "stores" / "changes", folder / "store"), folder / "report.html"
    asyncio.run(add_advised_runs(study, store))
    subprocess.run([sys.executable, "-m", "taskmem", "report", "--store", store, "--out", report], check=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 860})
        page.goto(report.as_uri())
        page.screenshot(path=Path(__file__).with_name("report.png"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
