"""The docs' code runs, and their links lead somewhere."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


# The scripted LLM's answer is no rule, so a page that distils is warned that verdicts were quoted.
@pytest.mark.filterwarnings("ignore::taskmem.TaskMemWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
async def test_the_python_blocks_of_a_page_run_in_order(page, llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in llm.env.items():
        monkeypatch.setenv(name, value)
    namespace = {"__name__": "__docs__"}
    for number, block in enumerate(blocks(page), 1):
        code = compile(block, f"{page.name}, block {number}", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(running := eval(code, namespace)):
            await running


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_lead_to_files_and_their_headings(page):
    links = re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    assert [file for file, _ in links if not (page.parent / file).exists()] == []
    named = [(file or page.name, part) for file, part in links if part]
    assert [(file, part) for file, part in named if part not in anchors(page.parent / file)] == []


def test_every_page_and_command_is_listed():
    readme, commands = ((ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "docs/cli.md"))
    assert [page.name for page in PAGES[1:] if page.name not in readme] == []
    usage = subprocess.check_output([sys.executable, "-m", "taskmem", "--help"], encoding="utf-8")
    names = re.findall(r"^  (\S+)", usage.partition("\nCommands:\n")[2], re.MULTILINE)
    assert names and [name for name in names if f"`{name}" not in commands] == []
