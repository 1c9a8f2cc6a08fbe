"""The wheel holds all that the product needs, and nothing under a generic name."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "taskmem", source / "taskmem", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as archive:
        yield archive


def test_the_wheel_holds_exactly_the_sources(wheel):
    sources = {
        (Path(parent) / name).relative_to(ROOT).as_posix()
        for parent, _, names in os.walk(ROOT / "taskmem")
        for name in names
        if not name.endswith(".pyc")
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources


def test_the_demo_runs_from_the_wheel_without_any_extra(wheel, tmp_path):
    wheel.extractall(tmp_path)
    program = """
import sys
extras = ["torch", "sentence_transformers", "transformers", "fastapi", "mcp", "langchain"]
sys.modules.update(dict.fromkeys(extras))
import taskmem.__main__, taskmem.prompts
print(taskmem.prompts.__file__)
sys.argv = ["taskmem", "demo"]
taskmem.__main__.main()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert str(tmp_path) in done.stdout and "</experience>" in done.stdout
