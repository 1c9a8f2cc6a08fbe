"""The statistics of the holdout, on simulated runs."""

import random

import pytest

from taskmem._lab.holdout import Observed, compare


def arm(held_out, won, lost, unjudged=0):
    ends = [True] * won + [False] * lost + [None] * unjudged
    return [Observed(held_out, end, f"{held_out}{n}") for n, end in enumerate(ends)]


@pytest.mark.parametrize(
    ("with_memory", "held_out", "finding"),
    [
        ((38, 2, 60), (60, 40, 0), "uneven"),  # The failures with memory got no feedback.
        ((60, 40, 0), (38, 2, 60), "uneven"),
        ((60, 40, 0), (10, 30, 60), "uneven"),  # The successes without it got none.
        ((38, 2, 60), (20, 20, 60), "helps"),  # Feedback is rare, but as rare in both arms.
        ((85, 5, 10), (30, 70, 0), "helps"),
        ((30, 70, 0), (85, 5, 10), "hurts"),
    ],
)
def test_there_is_no_verdict_where_uneven_judging_could_reverse_it(with_memory, held_out, finding):
    assert compare([*arm(False, *with_memory), *arm(True, *held_out)])["finding"] == finding


def test_feedback_that_one_arms_failures_lack_does_not_make_an_effect():
    chance = random.Random(0)

    def world():
        for n in range(400):
            held, won = n % 2 == 0, chance.random() < 0.6
            yield Observed(held, won if won or held or chance.random() < 0.4 else None, str(n))

    findings = [compare(world())["finding"] for _ in range(200)]
    assert findings.count("helps") <= 10 < findings.count("uneven")


@pytest.mark.parametrize(("repeats", "share"), [(1, 0.5), (1, 0.2), (8, 0.3)])
def test_a_daily_look_claims_an_effect_that_is_not_there_in_at_most_one_month_of_twenty(repeats, share):
    chance = random.Random(repeats)

    def is_ever_claimed():
        runs = []
        for day in range(30):
            for opening in range(15):
                held, ease = chance.random() < share, chance.betavariate(0.7, 0.4)
                count = chance.randint(1, repeats)
                runs += [Observed(held, chance.random() < ease, f"{day} {opening}") for _ in range(count)]
            if compare(runs)["finding"] in ("helps", "hurts"):
                return True
        return False

    assert sum(is_ever_claimed() for _ in range(60)) <= 3


def test_the_runs_that_are_said_to_be_needed_give_a_finding():
    def grown(times):
        return compare(
            [*arm(False, 30 * times, 10 * times, 200 * times), *arm(True, 5 * times, 5 * times, 50 * times)]
        )

    assert (grown(1)["finding"], grown(1)["runs_needed"]) == ("too_few", 300)
    assert grown(2)["finding"] == "unclear"
    times = round(2 + grown(2)["runs_needed"] / 300)
    assert grown(times + 1)["finding"] == "helps" and grown(times // 2)["finding"] == "unclear"
    assert compare(arm(False, 5, 5) + arm(True, 0, 0, 4))["runs_needed"] is None
