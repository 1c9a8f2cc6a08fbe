"""The fixed phrases of prompts and blocks, and excerpts of stored text to put between them."""

import functools
from string import Template

from taskmem._core.text.defuse import defuse
from taskmem._core.text.strings import clip
from taskmem.prompts import _read


def excerpt(text: str, limit: int) -> str:
    """Return the start of a text as one defused line of at most `limit` characters."""
    line = defuse(text[: 2 * limit + 200], labels=True)
    return line if len(line) <= limit else line[: limit - 1].rstrip() + "…"


def long_excerpt(text: str, limit: int) -> str:
    """Return the start and end of a text as one defused line. A comment or an error often concludes last."""
    return clip(defuse(clip(text, 2 * limit + 200), labels=True), limit)


def phrase(name: str, zh: bool, /, **values: object) -> str:
    """One line of phrases.txt with its `$variables` filled in."""
    return _phrases(zh)[name].substitute(values)


@functools.cache
def _phrases(zh: bool) -> dict[str, Template]:
    lines = (line.partition(" = ") for line in _read("phrases", "zh" if zh else "en").splitlines())
    return {name: Template(text) for name, _, text in lines if text}
