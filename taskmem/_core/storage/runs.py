"""Reads an episode as a run of moves, and says what part each played in how it ended."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from taskmem._core.model.actions import kind_of, objects_of, writes
from taskmem._core.model.failures import error_in, names_in_error
from taskmem._core.model.messages import StateMessage, calls_of, render
from taskmem._core.model.situation import observation_of
from taskmem._core.model.verdict import succeeded
from taskmem._core.storage.schema import Role, StoredEpisode, StoredStep
from taskmem._core.storage.standing import verdict_of
from taskmem._core.storage.transaction import Transaction
from taskmem._core.text.keywords import overlap
from taskmem._core.text.strings import clip
from taskmem._core.text.words import words

_THEN_CHARS = 240
_REPAIR_WITHIN = 5
_KEY = re.compile(r'"(\w{1,80})"\s*:')
_REFUTAL = re.compile(
    r"\W*(?:(?:no|nope|wrong|incorrect)\s*[,.!:;-](?! *thank)"
    r"|(?:nope? )?(?:(?:that|this|it)(?:'s|’s| is| was) (?:not|wrong|incorrect)\b"
    r"|(?:(?:that|this|it) )?(?:(?:still )?(?:did|does)(?: not|n't|n’t) (?:work|help)"
    r"|still (?:fails|failing|broken|not working)))|(?:还是)?(?:不对|不行|没用(?![过到]))|不是|错了)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Move:
    """A step, with what followed it in one episode."""

    step: StoredStep
    after: tuple[StateMessage, ...]

    error: str = ""
    repair: StoredStep | None = None
    """After an error, the most similar of the next calls of the same tool that worked."""
    retried: bool = False
    """It was the last write of an attempt that was lost, after which the user had the run go on."""

    @property
    def reply(self) -> str:
        """What the user, or the world in a user's role, said next."""
        return "\n".join(each.content for each in self.after if each.role == "user")

    @property
    def broken(self) -> frozenset[str]:
        """The names in the call that its error points at."""
        named = names_in_error(self.error, arguments_of(self.step)) if self.error else frozenset()
        if self.repair:
            return named.difference(names_used(self.repair))
        # Without a repair to compare, a parameter's own name is more likely just where the fault lies.
        return named.difference(words(" ".join(_KEY.findall(arguments_of(self.step)))))


def arguments_of(step: StoredStep) -> str:
    return " ".join(call.arguments.replace("\\n", " ") for call in calls_of(step.action))


def names_used(step: StoredStep) -> frozenset[str]:
    """The words in the arguments of the step's calls."""
    return _words_of(arguments_of(step))


@lru_cache(maxsize=2048)
def _words_of(arguments: str) -> frozenset[str]:
    return frozenset(words(arguments))


def moves_of(tx: Transaction, episode: StoredEpisode) -> list[Move]:
    steps = list(tx.get(StoredStep, episode.steps).values())
    tail = (*(steps[-1].results[: episode.tail_results] if steps else ()), *episode.tail)
    moves: list[Move] = []
    worked: dict[str, list[StoredStep]] = {}
    for step, after in reversed([*zip(steps, [*(s.lead for s in steps[1:]), tail], strict=False)]):
        error, kind = error_in(after), kind_of(step.action)
        moves.append(Move(step, after, error, _repair(step, worked.get(kind, [])) if error else None))
        if after and not error and succeeded(verdict_of(step)) is not False:
            worked[kind] = [step, *worked.get(kind, ())][:_REPAIR_WITHIN]
    moves.reverse()
    for lost in (each.at for each in episode.outcomes[:-1] if succeeded(each.verdict) is False):
        end = next((at for at, move in enumerate(moves) if move.step.created > lost), 0)
        written = [at for at in range(end) if writes(moves[at].step.action)]
        if written and moves[end - 1].reply:
            moves[written[-1]] = replace(moves[written[-1]], retried=True)
    return moves


def roles_in(moves: Sequence[Move], won: bool | None) -> list[Role]:
    """A won run doesn't make each of its steps right, nor a lost run each step wrong."""
    faulty = [bool(move.error) or (move.retried and bool(won)) or _is_refuted(move) for move in moves]
    looped, returns = _loops(moves) if won else (set(), set())
    marked = _suspects(moves, faulty) if won is False else looped
    kept = [not fault and at not in marked for at, fault in enumerate(faulty)]
    roles, left = [], sum(kept)
    for at, (move, is_kept, fault) in enumerate(zip(moves, kept, faulty, strict=True)):
        left -= is_kept
        then = clip(move.reply, _THEN_CHARS) if fault or not (won or is_kept) else ""
        if at in returns and not fault:
            roles.append(Role("return", left))
        else:
            roles.append(Role("step" if is_kept else "suspect" if won is False else "detour", left, then))
    return roles


def _repair(failed: StoredStep, worked: Sequence[StoredStep]) -> StoredStep | None:
    """With a shell or a database, the very next call may only look around."""
    tried = names_used(failed)
    return max(worked, key=lambda step: overlap(tried, names_used(step)), default=None)


def _suspects(moves: Sequence[Move], faulty: Sequence[bool]) -> set[int]:
    """A lost run's first and last write or, if it wrote nothing, its last step. A critic knows better."""
    if any(succeeded(verdict_of(move.step)) is False and not move.error for move in moves):
        return set()
    written = [at for at, move in enumerate(moves) if writes(move.step.action) and not faulty[at]]
    return {written[0], written[-1]} if written else {len(moves) - 1}


def _is_refuted(move: Move) -> bool:
    """Whether the critic or the user said that the step was wrong. "No" to a question is only an answer."""
    if (verdict := succeeded(verdict_of(move.step))) is not None:
        return not verdict
    asks = "?" in move.step.action.content or "？" in move.step.action.content
    return not asks and bool(_REFUTAL.match(move.reply[:_THEN_CHARS]))


def _loops(moves: Sequence[Move]) -> tuple[set[int], set[int]]:
    """The moves that are in loops, and those of them that are commands which led back to the way.

    Where the same action meets the same answer again, the run has come round to where it was.
    A call that is merely repeated may be a check on what was done in between, so only the repeat itself
    is cut. Where the agent acts in words, so is what lies between, unless it has a lasting effect: a write,
    or a command on something else, which a later command then uses.
    """
    objects = [objects_of(move.step.action) for move in moves]
    last_use = {word: at for at, named in enumerate(objects) for word in named}

    def lasts(inner: int, end: int) -> bool:
        named = objects[inner]
        is_used = (
            bool(named) and named.isdisjoint(objects[end]) and all(last_use[word] > end for word in named)
        )
        return inner < end and (is_used or writes(moves[inner].step.action))

    looped, returns = set[int](), set[int]()
    first: dict[tuple[str, str], int] = {}
    for at, move in enumerate(moves[:-1]):
        following = moves[at + 1].step
        key = (render(move.step.action), observation_of(following.context, following.lead))
        earlier = first.get(key)
        if earlier is None or earlier in looped:
            first[key] = at
        elif earlier == at - 1 or not calls_of(move.step.action):
            looped.update(inner for inner in range(earlier + 1, at + 1) if not lasts(inner, at))
            if objects[at] and earlier < at - 1:
                returns.add(at)
    return looped, returns
