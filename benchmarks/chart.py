"""Draws the docs' chart from what `learning.py --json` and `speed.py --json` wrote.

python benchmarks/chart.py LEARNING.json SPEED.json docs/benchmarks.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

NAMES = {"none": "no memory", "quoting": "taskmem, quoting", "distilling": "taskmem, distilling"}


def bars(axes: Axes, title: str, values: dict[str, float]) -> None:
    colours = ["#1f6fd0" if "taskmem" in name else "#aab2bd" for name in values]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt="%.0f", padding=3)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.invert_yaxis()
    axes.set_xticks([])
    axes.margins(x=0.15)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("learning", "speed", "out"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    right: dict[str, float] = {}
    for row in json.loads(options.learning.read_bytes())["rows"]:
        name = NAMES.get(row["arm"], row["arm"])
        right[name] = max(right.get(name, 0), 100 * row["accuracy"])
    arms = json.loads(options.speed.read_bytes())["arms"]
    figure = Figure(figsize=(10, 2.2), layout="constrained")
    learning, *times = figure.subplots(1, 3)
    bars(learning, "Routed right, % (better placement)", dict(sorted(right.items(), key=lambda p: -p[1])))
    for axes, call in zip(times, ("add", "recall"), strict=True):
        bars(axes, f"Median {call}, ms", {arm: figures[f"{call}_ms"] for arm, figures in arms.items()})
    figure.savefig(options.out, dpi=120)


if __name__ == "__main__":
    main()
