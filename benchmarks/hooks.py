"""The capture gate's precision and recall, and the user-prompt hook against a bare Python start.

The turns in gate_turns/ are model-written and model-labelled. The gate is trained on the sentences of the two
`development` parts, among others, and on none of the two `held_out` parts.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from taskmem.integrations._hooks.gate import LEVELS, Gate

PARTS = ("held_out", "held_out_later")


async def gate() -> None:
    notes = Gate().notes
    print(
        "| Turns (worth keeping of all) | "
        + " | ".join(f"{level}: precision, recall" for level in LEVELS)
        + " |"
    )
    print("| --- " * (len(LEVELS) + 1) + "|")
    for part in PARTS:
        text = (Path(__file__).parent / "gate_turns" / f"{part}.jsonl").read_text(encoding="utf-8")
        turns = [json.loads(line) for line in text.splitlines()]
        wanted = sum(turn["keep"] for turn in turns)
        cells = []
        for level in LEVELS:
            kept = [turn["keep"] for turn in turns if await notes(turn["role"], turn["text"], level)]
            cells.append(f"{sum(kept) / max(len(kept), 1):.2f}, {sum(kept) / wanted:.2f}")
        print(f"| {part} ({wanted} of {len(turns)}) | {' | '.join(cells)} |")


def prompt_hook(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        event = {
            "hook_event_name": "UserPromptSubmit",
            "session_id": "benchmark",
            "transcript_path": f"{folder}/transcript.jsonl",
            "cwd": folder,
            "prompt": "Show me the failing test first.",
        }
        commands = {
            "bare": [sys.executable, "-c", "pass"],
            "hook": [str(Path(sys.executable).with_name("taskmem")), "hook", "--store", f"{folder}/store"],
        }
        times: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(rounds):
            for name, command in commands.items():
                start = time.perf_counter()
                subprocess.run(command, input=json.dumps(event).encode(), check=True)
                times[name].append(time.perf_counter() - start)
        if not Path(folder, "store", "hooks", "benchmark.session").exists():
            raise SystemExit("The hook noted nothing, so its time would mean nothing.")
    bare, hook = (statistics.median(times[name]) * 1000 for name in commands)
    print(f"\nPrompt hook {hook:.1f} ms, bare Python {bare:.1f} ms: {hook / bare:.2f}x (medians of {rounds})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    asyncio.run(gate())
    prompt_hook(arguments.rounds)
