"""Shifts: the tasks of one arm that one player works at the desk, under a name that tells nothing."""

import secrets
from dataclasses import asdict, dataclass
from pathlib import Path

from .study import MEMORY_ARMS, SAME_ADVICE_ARMS, Study, read_json, split_arm, write_json
from .world import UsageError


@dataclass(frozen=True)
class Shift:
    name: str
    study: str
    arm: str
    numbers: list[int]

    def left(self, root: Path) -> list[int]:
        return Study(root, self.study).unplayed(self.arm, self.numbers)


def all_shifts(root: Path) -> dict[str, Shift]:
    return {path.stem: Shift(**read_json(path)) for path in sorted(root.glob("shifts/*.json"))}


def plan(study: Study, arm: str, numbers: list[int], size: int) -> list[Shift]:
    """Put the tasks that are in no shift yet into new shifts of at most `size`.

    A player remembers earlier tasks. So where advice differs by task, a shift holds at most one task of each
    kind, and advice for one task can't be carried to another like it.
    """
    base = split_arm(arm)[0]
    if base in MEMORY_ARMS:
        study.require_learned(arm)
    if base == "nearest":
        study.runs("none", study.world.stored)
    if base != "none" and set(numbers) & set(study.world.stored):
        raise UsageError("Only the arm `none` plays the stored tasks.")
    ours = (
        shift for shift in all_shifts(study.root).values() if (shift.study, shift.arm) == (study.name, arm)
    )
    taken = {number for shift in ours for number in shift.numbers}
    tasks = study.world.tasks

    def fits(number: int, group: list[int]) -> bool:
        repeats = any(tasks[other].kind == tasks[number].kind for other in group)
        return len(group) < size and (base in SAME_ADVICE_ARMS or not repeats)

    groups: list[list[int]] = []
    for number in sorted(set(numbers) - taken):
        if group := next((group for group in groups if fits(number, group)), None):
            group.append(number)
        else:
            groups.append([number])
    shifts = [Shift(f"s{secrets.token_hex(3)}", study.name, arm, group) for group in groups]
    for shift in shifts:
        write_json(study.root / "shifts" / f"{shift.name}.json", asdict(shift))
    return shifts
