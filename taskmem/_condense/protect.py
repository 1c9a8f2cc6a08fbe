"""Finds the turns that stay whole: the system prompt, pinned messages, the task and the user's words."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

from taskmem._condense.turns import Turn
from taskmem._core.errors import InputError
from taskmem._core.model.messages import calls_of
from taskmem._core.text.keywords import keywords

Pinned: TypeAlias = Iterable[Any] | Callable[[Any], bool] | None

_FEWEST_KEYWORDS = 3
_SHORT_REPLY = 100
_ASKS = re.compile(
    r"[?？]|\bplease (?:confirm|provide|specify|tell|share)\b|请(?:确认|提供|告诉)", re.IGNORECASE
)
_OFFERS = re.compile(
    r"\b(?:anything|something) else\b|\b(?:help|assist|do for you)\b|帮"
    r"|\bwhat(?:'s| is)? next\b|还有什么|其他",
    re.IGNORECASE,
)
_GOES_ON = re.compile(
    r"\W*(?:(?:yes|yeah|no|thanks|thank you|continue|go on|go ahead|proceed|keep going|also|and|but|actually"
    r"|wait|by the way|btw|remember|don't|do not|never|always|make sure)\b"
    r"|是的|不|谢谢|继续|另外|还有|记得|别)",
    re.IGNORECASE,
)


def pinned_turns(turns: Sequence[Turn], items: Sequence[Any], pinned: Pinned) -> set[int]:
    """What the caller pinned, and what the provider needs.

    That is the system prompt, wherever it stands before the agent first speaks, each later change of tools
    or settings, and the provider's latest summary of its own.
    """
    if callable(pinned):
        pinned = [position for position, item in enumerate(items) if pinned(item)]
    if isinstance(pinned, str | Mapping) or not isinstance(pinned, Iterable | None):
        raise InputError("pinned must be a list of messages or positions, or a function of one message.")
    found = {0} | {_locate("pinned", named, turns, items) for named in pinned or ()}
    for number, turn in enumerate(turns):
        if number not in found and any(message.role == "assistant" for message in turn.messages):
            break
        if turn.is_system:
            found.add(number)
    found.update([number for number, turn in enumerate(turns) if turn.compacts][-1:])
    return found.union(number for number, turn in enumerate(turns) if turn.changes_settings)


def task_turns(
    turns: Sequence[Turn], items: Sequence[Any], task: Any, pinned: set[int], room: int
) -> list[int]:
    """The turn of the task, if there is one."""
    if task is not None:
        return [_locate("task", task, turns, items)]
    requests = [number for number, turn in enumerate(turns) if number not in pinned and turn.request]
    # A pasted file that would take most of the window is something to clip, not a task to keep whole.
    fitting = [n for n in requests if n == requests[0] or turns[n].tokens <= room * 3 // 4]
    first = next((n for n in fitting if _says_much(turns[n])), None)
    later = (n for n in reversed(fitting) if n == first or _begins_work(turns, n))
    return [*islice(later, 1)] or requests[:1]


def spared_turns(turns: Sequence[Turn], gone: Sequence[int], room: int) -> set[int]:
    """Of the turns that are due to go, the user's own words and the opaque ones that fit `room`.

    The first request comes first, then the newest. Each has the agent's short reply before it, if that fits
    too: it holds the question that a "yes" answers, or says that an earlier order was carried out.
    """
    said = [n for n in gone if turns[n].user_words]
    first = [n for n in said if _says_much(turns[n])][:1]
    spared: set[int] = set()
    for n in (*first, *reversed(said), *(n for n in reversed(gone) if turns[n].is_opaque)):
        if n not in spared and turns[n].tokens <= room:
            spared.add(n)
            room -= turns[n].tokens
    due = set(gone)
    for n in reversed(range(max(gone, default=0) + 1)):
        answered = n + 1 in spared or (n + 1 not in due and n + 1 < len(turns) and turns[n + 1].request)
        if answered and n in due and _is_reply(turns[n]) and turns[n].tokens <= min(room, _SHORT_REPLY):
            spared.add(n)
            room -= turns[n].tokens
    return spared


def _begins_work(turns: Sequence[Turn], number: int) -> bool:
    """Whether the user asks for something new, and is not answering, nodding or adding a wish."""
    before = turns[number - 1]
    if not _says_much(turns[number]) or _GOES_ON.match(turns[number].request[:500]):
        return False
    if not _is_reply(before):  # In a list that we condensed before, the reply may have gone.
        return bool(before.request) and any(turn.summary is not None for turn in turns[number : number + 200])
    ending = before.messages[-1].content[-200:]
    return not _ASKS.search(ending) or bool(_OFFERS.search(ending))


def _is_reply(turn: Turn) -> bool:
    return bool(turn.messages) and turn.messages[-1].role == "assistant" and not calls_of(turn.messages[-1])


def _says_much(turn: Turn) -> bool:
    return len(keywords(turn.request[:500])) >= _FEWEST_KEYWORDS


def _locate(label: str, named: Any, turns: Sequence[Turn], items: Sequence[Any]) -> int:
    """The turn of a message that is named by its position, by its text or by itself."""
    positions: Iterable[int] = ()
    if isinstance(named, str):
        texts = [
            (turn.start, message.content)
            for turn in turns
            for message in turn.messages
            if message.role == "user"
        ]
        whole = [start for start, text in texts if text == named]
        positions = (whole or [start for start, text in texts if named.strip() and named in text])[:1]
    elif isinstance(named, int) and not isinstance(named, bool):
        positions = [named % len(items)] if -len(items) <= named < len(items) else []
    else:
        positions = [at for at, item in enumerate(items) if item is named]
        positions = positions or (at for at, item in enumerate(items) if item == named)
    for position in positions:
        return bisect_right(turns, position, key=lambda turn: turn.start) - 1
    raise InputError(
        f"{label} names a message that is not in the list. Give the message, its position, "
        "or the text of a user message."
    )
