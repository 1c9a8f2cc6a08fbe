"""Each arm's score, compared task by task with no memory and with the nearest runs."""

from typing import Any

import numpy as np

from .study import Run, Study, read_json

BASELINES = ("none", "nearest")
RESAMPLES = 10_000
Runs = dict[tuple[str, int], Run]


def figures(studies: list[Study]) -> list[dict[str, Any]]:
    """One row for each arm and part that was played. The studies' tasks are pooled."""
    arms = sorted({folder.name for study in studies for folder in study.folder.glob("runs/*")})
    rows = []
    for part in ("new", "further"):
        played = {arm: _runs(studies, arm, part) for arm in arms}
        for arm, runs in played.items():
            if not runs:
                continue
            learned = [read_json(path) for study in studies if (path := study.learned_file(arm)).exists()]
            alone = _paired(runs, played.get("none", {}))
            row = {
                "part": part,
                "arm": arm,
                "played": len(runs),
                "right": sum(run.success for run in runs.values()),
                "spoiled": alone.count(-1) if alone else None,
                "advice": sum(len("".join(run.advice)) for run in runs.values()) // len(runs),
                "calls": sum(each["calls"] for each in learned),
                "characters": sum(each["characters"] for each in learned),
            }
            for baseline in BASELINES:
                row[baseline] = None if arm == baseline else _gain(_paired(runs, played.get(baseline, {})))
            rows.append(row)
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    titles = ["Tasks", "Arm", "Right", "Spoiled", "Advice, characters a task", "Distiller calls"]
    titles += ["Distiller characters", *(f"Gain on {baseline} (95%)" for baseline in BASELINES)]
    lines = [titles, ["---"] * len(titles)]
    for row in rows:
        cells = [row["part"], row["arm"], f"{row['right']} of {row['played']}"]
        cells += ["" if row[key] is None else f"{row[key]:,}" for key in ("spoiled", "advice", "calls")]
        cells.append(f"{row['characters']:,}")
        form = "{gain:+} ({low:+} to {high:+}) of {pairs}"
        lines.append(cells + [form.format(**row[name]) if row[name] else "" for name in BASELINES])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _runs(studies: list[Study], arm: str, part: str) -> Runs:
    return {
        (study.name, number): run
        for study in studies
        for number, run in study.played(arm, getattr(study.world, part)).items()
    }


def _paired(ours: Runs, theirs: Runs) -> list[int]:
    """For each task that both played: 1 if only we were right, -1 if only they were, and otherwise 0."""
    return [run.success - theirs[key].success for key, run in ours.items() if key in theirs]


def _gain(differences: list[int]) -> dict[str, int] | None:
    """How many more tasks were right, with a 95% interval from resampling the tasks."""
    if not differences:
        return None
    totals = np.random.default_rng(0).choice(differences, (RESAMPLES, len(differences))).sum(axis=1)
    low, high = np.percentile(totals, (2.5, 97.5), method="nearest")
    return {"gain": sum(differences), "low": int(low), "high": int(high), "pairs": len(differences)}
