"""Compares the runs that got advice with those that were held out and got none."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

MIN_DRAWS = 20
_RISK = 0.05
# The interval is tightest at about 100 draws in each arm.
_DRAWS_SCALE = 6


class Observed(NamedTuple):
    """One run in the experiment that withholds advice from some runs, which are `held_out`.

    `opening` is a hash of the run's first request. `success` is None if the run was not judged.
    """

    held_out: bool
    success: bool | None
    opening: str


def compare(episodes: Iterable[Observed]) -> dict[str, Any]:
    """Return how much more often runs with advice succeed than held-out runs, which got none.

    The 95% interval stays valid even if someone checks it every day. `finding` is helps, hurts, unclear or
    too_few; or uneven, where one group is judged so much less often than the other that its unjudged runs
    could reverse the result. `runs_needed` estimates how many more runs a finding takes, at the present rate
    of feedback and the present difference.
    """
    episodes = list(episodes)
    arms = _draws([episode for episode in episodes if episode.success is not None])
    unjudged = Counter(episode.held_out for episode in episodes if episode.success is None)
    result: dict[str, Any] = {"difference": None, "interval": None, "finding": "too_few", "runs_needed": None}
    for name, held_out, draws in zip(("with_memory", "held_out"), (False, True), arms, strict=True):
        wins, runs = sum(wins for wins, _ in draws), sum(runs for _, runs in draws)
        counts = {"episodes": runs, "unjudged": unjudged[held_out], "draws": len(draws)}
        result[name] = counts | {"success": wins / runs if runs else None}
    if (fewest := min(map(len, arms))) < MIN_DRAWS:
        return result | {"runs_needed": round(len(episodes) * (MIN_DRAWS / fewest - 1)) if fewest else None}
    (served, served_variance), (held, held_variance) = map(_rate, arms)
    variance, size = served_variance + held_variance, 1 / sum(1 / len(arm) for arm in arms)
    lead, margin = served - held, _margin(variance, size)
    ahead, behind = (result[name] for name in ("with_memory", "held_out")[:: 1 if lead > 0 else -1])
    result["difference"] = result["with_memory"]["success"] - result["held_out"]["success"]
    result["interval"] = [max(lead - margin, -1.0), min(lead + margin, 1.0)]
    if abs(lead) > margin:
        finding = "uneven" if _could_reverse(ahead, behind, margin) else "helps" if lead > 0 else "hurts"
        return result | {"finding": finding}
    growths = (1.1**n for n in range(1, 50))
    growth = next((times for times in growths if _margin(variance / times, size * times) < abs(lead)), None)
    return result | {"finding": "unclear", "runs_needed": growth and round(len(episodes) * (growth - 1))}


def _margin(variance: float, size: float) -> float:
    """Return half the interval's width by Robbins's confidence sequence: 3 to 4 standard errors, not 1.96."""
    scaled = size / _DRAWS_SCALE
    return math.sqrt(variance * (1 + 1 / scaled) * math.log((1 + scaled) / _RISK**2))


def _could_reverse(ahead: dict[str, Any], behind: dict[str, Any], margin: float) -> bool:
    """Return whether runs without a verdict could explain why one side of the advice experiment is `ahead`.

    Both sides are treated as judged equally often, with each missing verdict counted against the leader. If
    one side was judged significantly more often, the lead that remains must also exceed `margin`.
    """
    sizes = [arm["episodes"] + arm["unjudged"] for arm in (ahead, behind)]
    first, second = ahead["episodes"] / sizes[0], behind["episodes"] / sizes[1]
    most, pooled = max(first, second), (ahead["episodes"] + behind["episodes"]) / sum(sizes)
    lead: float = (ahead["success"] * first - behind["success"] * second - (most - second)) / most
    is_bias = abs(first - second) > 1.96 * math.sqrt(pooled * (1 - pooled) * (1 / sizes[0] + 1 / sizes[1]))
    return lead <= (margin if is_bias else 0)


def _draws(episodes: Sequence[Observed]) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """Return two lists of (successes, runs) per cluster: for runs with advice, and for runs held out from it.

    Runs that were assigned to a side by the same first request tend to end alike, so they form one cluster.
    Any other run is a cluster by itself.
    """
    sides = Counter(opening for opening, _ in {(episode.opening, episode.held_out) for episode in episodes})
    groups: dict[tuple[bool, str | int], list[bool]] = defaultdict(list)
    for position, (held_out, success, opening) in enumerate(episodes):
        groups[held_out, opening if sides[opening] == 1 else position].append(bool(success))
    served, held = ([(sum(g), len(g)) for key, g in groups.items() if key[0] is arm] for arm in (False, True))
    return served, held


def _rate(draws: Sequence[tuple[int, int]]) -> tuple[float, float]:
    """Return the success rate and its jackknife variance, from (successes, runs) for each cluster of runs.

    One success and one failure are added, as Agresti and Caffo do, so that unanimity is not certainty.
    """
    padded = [*draws, (1, 1), (0, 1)]
    wins, runs = sum(wins for wins, _ in padded), sum(runs for _, runs in padded)
    spread = sum(((wins - won) / (runs - ran) - wins / runs) ** 2 for won, ran in padded)
    return wins / runs, spread * (len(padded) - 1) / len(padded)
