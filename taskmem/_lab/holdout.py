"""Compares the episodes that got memory with those that were held out."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

MIN_DRAWS = 20
_Z = 1.96


class Observed(NamedTuple):
    held_out: bool
    success: bool
    opening: str


def compare(episodes: Iterable[Observed]) -> dict[str, Any]:
    """The difference in success with a 95% interval. `finding` is helps, hurts, unclear or too_few."""
    arms = _draws(list(episodes))
    result: dict[str, Any] = {"difference": None, "interval": None, "finding": "too_few"}
    for name, draws in zip(("with_memory", "held_out"), arms, strict=True):
        wins, runs = sum(wins for wins, _ in draws), sum(runs for _, runs in draws)
        result[name] = {"episodes": runs, "draws": len(draws), "success": wins / runs if runs else None}
    if min(map(len, arms)) < MIN_DRAWS:
        return result
    (served, served_variance), (held, held_variance) = map(_rate, arms)
    margin = _Z * math.sqrt(served_variance + held_variance)
    low, high = served - held - margin, served - held + margin
    return result | {
        "difference": result["with_memory"]["success"] - result["held_out"]["success"],
        "interval": [max(low, -1.0), min(high, 1.0)],
        "finding": "helps" if low > 0 else "hurts" if high < 0 else "unclear",
    }


def in_words(comparison: dict[str, Any]) -> str:
    served, held = comparison["with_memory"], comparison["held_out"]
    if comparison["finding"] == "too_few":
        return (
            f"There are too few judged episodes to compare: {served['draws']} with memory and "
            f"{held['draws']} held out, counting repeats of an opening once. Each group needs {MIN_DRAWS}."
        )
    finding = {"helps": "Memory helps", "hurts": "Memory hurts", "unclear": "No clear effect yet"}
    low, high = comparison["interval"]
    return (
        f"{finding[comparison['finding']]}: {served['success']:.1%} of {served['episodes']:,} episodes "
        f"succeeded with memory and {held['success']:.1%} of {held['episodes']:,} without, a difference of "
        f"{100 * comparison['difference']:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})."
    )


def _draws(episodes: Sequence[Observed]) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """(wins, episodes) for each independent assignment to an arm.

    Episodes assigned by their opening all land in one arm and tend to end alike, so they count as one draw.
    """
    sides = Counter(opening for opening, _ in {(episode.opening, episode.held_out) for episode in episodes})
    groups: dict[tuple[bool, str | int], list[bool]] = defaultdict(list)
    for position, (held_out, success, opening) in enumerate(episodes):
        groups[held_out, opening if sides[opening] == 1 else position].append(success)
    served, held = ([(sum(g), len(g)) for key, g in groups.items() if key[0] is arm] for arm in (False, True))
    return served, held


def _rate(draws: Sequence[tuple[int, int]]) -> tuple[float, float]:
    """A success rate and its jackknife variance, which allows for draws of very different sizes.

    One success and one failure are added, as Agresti and Caffo do, so that unanimity is not certainty.
    """
    padded = [*draws, (1, 1), (0, 1)]
    wins, runs = sum(wins for wins, _ in padded), sum(runs for _, runs in padded)
    spread = sum(((wins - won) / (runs - ran) - wins / runs) ** 2 for won, ran in padded)
    return wins / runs, spread * (len(padded) - 1) / len(padded)
