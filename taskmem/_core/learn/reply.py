"""Parses an LLM's reply into edits of the rules. Both the JSON asked for and a plain list are accepted."""

import re
import textwrap
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from taskmem._core.errors import ModelError
from taskmem._core.text.replies import json_in

CHECK = "B E G"
"""The answer to the request's exercise. A model that is too small for it writes false rules in valid JSON."""

_BULLET = re.compile(r"[ ]?(?:[-*•+]\s+|[-•](?=[^\x00-\x7f])|\d{1,3}(?:[.)]\s+|[、）]))")
# A citation such as `[1, 3]` ends its rule. Code such as `argv[1]` has no space before its bracket.
_CITATIONS = re.compile(
    r"(?:(?<![\w)\]])|(?<=[^\x00-\x7f]))(?:[\[【](?:[a-z]{3,5} )?\d[\d ,，、]{0,400}[\]】] ?){1,40}\.?$"
)
_EDITS = re.compile(r"""\{\s*["'](?:check|notes|edits|op)["']""")

Op = Literal["add", "reword", "replace", "confirm", "drop", "unreadable"]
# Models write a run as 3 or "Run 3", and a rule as "R3".
Numbers = Annotated[list[int], BeforeValidator(lambda given: re.findall(r"\d{1,6}", str(given)))]
Text = Annotated[str, BeforeValidator(lambda given: given or "")]


class Edit(BaseModel):
    """One change to the rules that an LLM proposes.

    It names rules and runs by their numbers in the prompt.
    """

    op: Annotated[Op, BeforeValidator(lambda op: str(op).lower())] = "add"
    rules: Numbers = []
    text: Text = Field(default="", validation_alias=AliasChoices("text", "rule", "lesson"))
    runs: Numbers = Field(default=[], validation_alias=AliasChoices("runs", "sources", "steps"))
    broken_by: Numbers = []
    against: Numbers = []
    everywhere: bool | None = None
    tentative: bool | None = None
    why: Text = ""


class Reply(NamedTuple):
    edits: list[Edit]
    is_complete: bool = False
    """True if the reply is the JSON that was asked for, so that its edits hold all that the runs teach."""


def read_reply(text: str) -> Reply:
    """Return the edits in a model's answer. Prose without a list, such as "No lessons.", has none."""
    if start := _EDITS.search(text):
        data = json_in(text[start.start() :])
        if not (isinstance(data, dict) and isinstance(data.get("edits"), list)):
            raise ModelError("its answer is not the JSON object that was asked for")
        if set("".join(re.findall(r"\b[A-H]+\b", str(data.get("check"))))) != set(CHECK.split()):
            raise ModelError("it failed the request's exercise, so its rules are unused. Use a larger model")
        return Reply([*map(_edit, data["edits"])], is_complete=True)
    if isinstance(data := json_in(text), dict):
        data = next((value for value in data.values() if isinstance(value, list)), [])
    return Reply([*map(_edit, _list_items(text) if data is None else data)])


def _edit(item: Any) -> Edit:
    """Parse one item of an LLM's reply: a JSON edit, or a new rule's text that may cite runs, as "[1, 3]"."""
    if isinstance(item, str):
        cited = _CITATIONS.search(text := item.strip())
        item = {"text": text[: cited.start()], "runs": cited[0]} if cited else {"text": text}
    try:
        return Edit.model_validate(item)
    except ValidationError:
        return Edit(op="unreadable", text=str(item))


def _list_items(text: str) -> list[str]:
    """Return each item of a list, with the indented lines, fenced code and citation that follow it."""
    items: list[list[str]] = [[]]
    is_code = False
    unfenced = re.sub(r"(?s)\A\s*```\w*\n(.*)\n```\s*\Z", r"\1", text)
    for line in textwrap.dedent(unfenced).splitlines():
        bare = line.strip()
        continues = is_code or bare.startswith("```") or line[:1].isspace() or _CITATIONS.match(bare)
        if bullet := not is_code and _BULLET.match(line):
            items.append([line[bullet.end() :]])
        elif items[-1] and continues:
            items[-1].append(line)
        elif bare:  # Prose around a list is no rule, unless it cites a run.
            items.append([line] if _CITATIONS.search(bare) else [])
        is_code ^= bare.startswith("```")
    return ["\n".join(item) for item in items if item]
