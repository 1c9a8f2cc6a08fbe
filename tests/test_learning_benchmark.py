"""The learning benchmark's command, on made-up messages and a scripted model."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "learning.py"
THINGS = ["kettle", "violin", "tractor", "passport", "glacier", "pizza"]
THINGS += ["dentist", "satellite", "penguin", "wedding", "mortgage", "football"]


def model(body):
    """An agent that knows only what its memory says, and a distiller that repeats the critic."""
    if "response_format" in body:
        said, _, block = "".join(message["content"] for message in body["messages"]).partition("<experience")
        asked = re.search(r"me with (?:my|the) (\w+)", said + block.partition("</experience>")[2])[1]
        return json.dumps({"queue": f"desk_{asked}" if f"desk_{asked}" in block else "desk_kettle"})
    runs = re.findall(
        r"## Run (\d+) .*?User: (.*?)\n.*?queue is (\w+)", body["messages"][-1]["content"], re.S
    )
    return "\n".join(f"- {request}: use {queue}. [{number}]" for number, request, queue in runs)


def test_the_arms_are_compared_and_a_second_run_resumes(llm, tmp_path):
    for split, wording in (("train", "Help me with my {}"), ("test", "Please help me with the {}")):
        rows = (json.dumps({"text": wording.format(thing), "label": f"desk_{thing}"}) for thing in THINGS)
        (tmp_path / f"banking77_{split}.jsonl.gz").write_bytes(gzip.compress("\n".join(rows).encode()))
    figures = tmp_path / "figures.json"
    command = [
        sys.executable,
        SCRIPT,
        tmp_path,
        "--base-url",
        llm.url,
        "--cache",
        tmp_path,
        "--json",
        figures,
    ]
    llm.default = model
    first = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    result = json.loads(figures.read_text())
    rows = [(row["arm"], row["placement"], sum(row["right"]), row["llm_calls"]) for row in result["rows"]]
    assert [row[:3] for row in rows] == [
        ("none", "-", 1),
        *((arm, placement, 12) for arm in ("quoting", "distilling") for placement in ("system", "end")),
    ]
    assert rows[1][3] == 0 < rows[3][3] <= 12
    assert result["rows"][3]["sources"] == {"distilled": 12}
    assert result["distilling_against"]["none"]["low"] > 0.3

    llm.default = 400
    again = subprocess.run([*command, "--arms", "quoting"], capture_output=True, text=True, check=True).stdout
    assert again.splitlines()[:5] == first.splitlines()[:5]
