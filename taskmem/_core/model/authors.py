"""Decides whether newer verdicts may overturn older ones, by who gave them."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from taskmem._core.model.messages import StateMessage
from taskmem._core.text.strings import digest

# Many system prompts state the present date and time, which is no change of the instructions.
_CLOCK = re.compile(
    r"\d{4}[-/年]\d\d?[-/月]\d\d?|\d\d?[/.]\d\d?[/.]\d{4}|\d\d?:\d\d(?::[\d.]{2,9})?(?: ?[AP]M)?"
    r"|(?:[A-Z][a-z]{2,5}day,? )?(?:[A-Z][a-z]{2,8} \d\d?,|\d\d? [A-Z][a-z]{2,8}) \d{4}"
)


class Voice(NamedTuple):
    """The source of one verdict: the run's user and system prompt, and whether the critic gave it."""

    author: str | None
    """The run's user. All unknown users are None or anonymous, and so count as one author."""
    instructions: str
    """The `instructions_id` of the run's system prompt."""
    is_critic: bool = False


def instructions_id(prompt: Sequence[StateMessage]) -> str:
    """Return a hash of a system prompt without its dates and times, or "" if there is no prompt."""
    return _hash_without_clock(" ".join(message.content for message in prompt))


@lru_cache(maxsize=16)  # Every recall of an agent asks about the same long text.
def _hash_without_clock(prompt: str) -> str:
    text = " ".join(_CLOCK.sub("", prompt).split())
    return digest(text)[:12] if text else ""


def may_overturn(dissent: Collection[Voice], support: Collection[Voice]) -> bool:
    """Whether newer verdicts may overturn the older ones in `support`.

    One user alone cannot overturn what two others confirmed. The application's critic can, and so can a run
    whose instructions differ from those that the others shared.
    """
    dissenters = {voice.author for voice in dissent}
    others = [voice for voice in support if voice.author not in dissenters]
    if len(dissenters) > 1 or len({voice.author for voice in others}) < 2:
        return True
    return any(voice.is_critic for voice in dissent) or has_new_instructions(dissent, support)


def has_new_instructions(dissent: Collection[Voice], support: Collection[Voice]) -> bool:
    """Whether a dissenting run had another system prompt than the supporting runs.

    It counts only if those shared a prompt, since a prompt that is written for each user always differs.
    """
    old = {voice.instructions for voice in support}
    were_shared = len(old) < max(len({voice.author for voice in support}), 2)
    return were_shared and any(voice.instructions not in old for voice in dissent)
