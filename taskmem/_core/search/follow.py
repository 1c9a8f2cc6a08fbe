"""Reads on in the runs of the nearest steps: for a plan, repairs, and names that have stopped working."""

import re
import time
from collections.abc import Sequence
from functools import cached_property

from taskmem._core.model.actions import is_command, kind_of
from taskmem._core.model.failures import error_in, names_in_error
from taskmem._core.model.situation import observation_of
from taskmem._core.model.tags import has_label, label_of
from taskmem._core.search.rank import Query, Ranked, Shared
from taskmem._core.storage.public import tools_of
from taskmem._core.storage.runs import Move, arguments_of, moves_of, names_used
from taskmem._core.storage.schema import StoredEpisode, StoredStep, episode_row, week_of
from taskmem._core.storage.standing import judged_at, runs_of, standing, verdict_of, went_well
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.sketch import from_text, sketch

_FOLLOWED = 4
_LATEST_ERRORS = 8
_TURNS_BACK = 8
_LINE = re.compile(r"[^\n]{1,200}?(?:[.!?。] |$)", re.MULTILINE)
_LINE_CHARS = 1000
_TELLING = 0.8


class Runs:
    """`near` are the relevant steps, best first. Each run is read once, and only when it is needed."""

    def __init__(self, tx: Transaction, query: Query, near: Sequence[StoredStep]) -> None:
        self._tx, self._query, self._near = tx, query, near
        self._moves: dict[str, list[Move]] = {}

    @cached_property
    def later(self) -> list[StoredStep]:
        """Where the user has just spoken: what the nearest runs, and the newest, went on to do."""
        calls = [] if self._query.situation.after_tool else [step for step in self._near if tools_of(step)]
        newest = sorted(calls, key=lambda step: -step.created)[:1]
        return [move.step for step in (*calls[:_FOLLOWED], *newest) for move in self._from(step)[1:]]

    @cached_property
    def errors(self) -> list[Move]:
        """Newest first: the errors nearby, and the latest in any task that name what a nearby call uses."""
        near = (step for step in (*self._near, *self.later) if error_in(step.latest or step.results))
        moves = [m for s in sorted(near, key=_last_run, reverse=True)[:_FOLLOWED] for m in self._from(s)[:1]]
        if any(map(tools_of, self._near)):
            times = (time.time() - 7 * 86_400, time.time())
            weeks = [week_of(key, at) for key in self._query.scope.recalls for at in times]
            ids = self._tx.ids(StoredStep, {"failed_in": weeks})[-_LATEST_ERRORS:]
            calls = {(tools_of(step), names_used(step)) for step in (*self._near, *self.later) if ids}
            for step in self._tx.get(StoredStep, ids).values():
                named = names_in_error(error_in(step.latest or step.results), arguments_of(step))
                uses = [
                    used for tools, used in calls if tools == tools_of(step) and not named.isdisjoint(used)
                ]
                far = self._from(step)[:1] if uses else []
                moves += [move for move in far if move.broken and any(move.broken <= used for used in uses)]
        return sorted(moves, key=lambda move: -_last_run(move.step))

    @cached_property
    def broken(self) -> dict[str, float]:
        """The names that an error pointed at, and that no call has used with success since."""
        broken = {name: _last_run(move.step) for move in reversed(self.errors) for name in move.broken}
        steps = (*self._near, *self.later)
        for step in steps if broken else ():
            if step.results and not error_in(step.latest or step.results):
                used = names_used(step)
                broken = {name: at for name, at in broken.items() if name not in used or at > _last_run(step)}
        return broken

    def is_stale(self, step: StoredStep) -> bool:
        """Whether the step worked with a name that has since failed."""
        if not tools_of(step) or not self.broken or error_in(step.latest or step.results):
            return False
        return went_well(step) is not False and not self.broken.keys().isdisjoint(names_used(step))

    def missing_repair(self, served: Sequence[StoredStep]) -> list[StoredStep]:
        """The error at a name that nearby calls use, unless the advice shows what its repair brought in."""
        used = {word for step in (*self._near, *self.later) if self.broken for word in names_used(step)}
        advised = (self.repair(step) or (went_well(step) is not False and step) for step in served)
        shown = {word for step in advised if step for word in names_used(step)}
        for move in self.errors:
            if move.repair and move.broken & used & self.broken.keys():
                return [] if names_used(move.repair) - names_used(move.step) <= shown else [move.step]
        return []

    def repair(self, step: StoredStep) -> StoredStep | None:
        moves = self._from(step) if error_in(step.latest or step.results) else []
        repair = moves[0].repair if moves else None
        return repair if repair and self._may_advise(repair) else None

    def plan_from(self, step: StoredStep) -> tuple[StoredStep, ...]:
        """The step, and what the shortest of its won runs did after it, without detours."""
        run = min(
            (run for run in reversed(runs_of(step)) if run.won and self._is_ours(step, run.episode_id)),
            key=lambda run: run.role.left,
            default=None,
        )
        size = self._query.policy.retrieve.plan_steps
        if not (run and size):
            return ()
        plan = [step]
        for move in self._from(step, run.episode_id)[1:] if run.role.left else ():
            if len(plan) == size or not self._may_advise(move.step) or self.is_stale(move.step):
                break
            role = move.step.roles.get(run.episode_id)
            if (role is None or role.kind == "step") and went_well(move.step) is not False:
                plan.append(move.step)
        return tuple(plan)

    def past_detour(self, ranked: Sequence[Ranked]) -> list[Ranked]:
        """Where a won run strayed after exactly this history, its next command that counted comes first."""
        same = [each for each in ranked if each.shared == Shared.HISTORY and is_command(each.step.action)]
        if any(standing(each.step) == "run_succeeded" for each in same):
            return list(ranked)
        for each in same:
            plan = self.plan_from(each.step) if standing(each.step) == "detour" else ()
            if len(plan) > 1 and self._query.may_serve(onward := plan[1]):
                return [each._replace(step=onward), *(e for e in ranked if e.step.id != onward.id)]
        return list(ranked)

    def telling(self, step: StoredStep, chosen: Sequence[StoredStep]) -> str:
        """Where two steps saw the same and did otherwise, the earlier line that this run shares with one."""
        rivals = [
            other
            for other in chosen
            if other.situation.observation == step.situation.observation
            and (kind_of(other.action), other.action.content) != (kind_of(step.action), step.action.content)
        ]
        if (
            not rivals
            or not step.seen
            or not (is_command(step.action) or tools_of(step) or not verdict_of(step))
        ):
            return ""
        before = self._before(step, step.episode_id)
        texts = (observation_of(each.context, each.lead)[:_LINE_CHARS] for each in before[-_TURNS_BACK:])
        theirs = from_text(rivals[0].seen)

        def tells(line: str) -> tuple[bool, float]:
            own = sketch(line) & ~theirs
            shared = (own & self._query.seen).bit_count() >= _TELLING * max(own.bit_count(), 1)
            # The best line names what was then done, and is short.
            named = (own & sketch(step.action.content + arguments_of(step))).bit_count()
            return bool(own), 2 * named + shared + own.bit_count() / (1 + sketch(line).bit_count())

        best = max((line.strip() for text in texts for line in _LINE.findall(text)), key=tells, default="")
        return best if tells(best)[0] else ""

    def _may_advise(self, step: StoredStep) -> bool:
        return self._query.can_do(tools_of(step)) and not self._query.rejected.stop_step(step)

    def _before(self, step: StoredStep, episode_id: str) -> list[StoredStep]:
        steps = [move.step for move in self._run(step, episode_id)]
        return steps[: next((at for at, each in enumerate(steps) if each.id == step.id), 0)]

    def _from(self, step: StoredStep, episode_id: str = "") -> list[Move]:
        names = [episode_id] if episode_id else [step.episode_id, *step.outcomes, *step.ends]
        moves = self._run(step, next((name for name in names if self._is_ours(step, name)), ""))
        return next((moves[at:] for at, move in enumerate(moves) if move.step.id == step.id), [])

    def _is_ours(self, step: StoredStep, episode_id: str) -> bool:
        """Runs with other tags may share a step, and go on otherwise."""
        if not (wanted := self._query.label):
            return True
        episode = self._tx.one(StoredEpisode, episode_row(step.scope, episode_id))
        return episode is not None and has_label([label_of(episode.labels)], wanted)

    def _run(self, step: StoredStep, episode_id: str) -> list[Move]:
        row = episode_row(step.scope, episode_id)
        if row not in self._moves:
            episode = self._tx.one(StoredEpisode, row)
            self._moves[row] = moves_of(self._tx, episode) if episode else []
        return self._moves[row]


def _last_run(step: StoredStep) -> float:
    return max(step.changed, judged_at(step))
