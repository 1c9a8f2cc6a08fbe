"""Reads the distiller's reply as edits. It is asked for JSON, and a plain list of rules is read too."""

import re
import textwrap
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from taskmem._core.errors import ModelError
from taskmem._core.text.json_reply import json_in

_BULLET = re.compile(r"[ ]?(?:[-*•+]\s+|[-•](?=[^\x00-\x7f])|\d{1,3}(?:[.)]\s+|[、）]))")
# A citation ends its rule. Code such as `argv[1]` has no space before its bracket.
_CITATIONS = re.compile(
    r"(?:(?<![\w)\]])|(?<=[^\x00-\x7f]))(?:[\[【](?:[a-z]{3,5} )?\d[\d ,，、]{0,400}[\]】] ?){1,40}\.?$"
)
_EDITS = re.compile(r"""\{\s*["'](?:check|notes|edits|op)["']""")

CHECK = "B E G"
"""The answer to the request's exercise. A model that is too small for it writes false rules in valid JSON."""


def _numbers(given: Any) -> list[int]:
    """Models write a run as 3 or "Run 3", and a rule as "R3"."""
    return [*dict.fromkeys(int(digits) for digits in re.findall(r"\d{1,6}", str(given)))]


Numbers = Annotated[list[int], BeforeValidator(_numbers)]


class Edit(BaseModel):
    """One change to the playbook. Rules and runs go by their numbers in the request."""

    op: Annotated[
        Literal["add", "reword", "replace", "confirm", "drop"], BeforeValidator(lambda op: str(op).lower())
    ] = "add"
    rules: Numbers = []
    text: str | None = Field(None, validation_alias=AliasChoices("text", "rule", "lesson"))
    runs: Numbers = Field([], validation_alias=AliasChoices("runs", "sources", "steps"))
    broken_by: Numbers = []
    against: Numbers = []
    everywhere: bool | None = None
    tentative: bool | None = None
    why: str | None = None


class Reply(BaseModel):
    edits: list[Edit] = []
    unreadable: list[str] = []
    """What was meant as an edit, but is none."""
    is_account: bool = False
    """Whether it has the form that was asked for, and so accounts for every run."""


def read_reply(text: str) -> Reply:
    """Prose without a list, such as "No lessons." or a refusal, has no edits."""
    start = _EDITS.search(text)
    data = json_in(text[start.start() :] if start else text)
    if start:
        _require_check(data)
    if data is None:
        return Reply(edits=[*map(_from_bullet, _bullets(text))])
    reply = Reply(is_account=isinstance(data, dict) and isinstance(data.get("edits"), list))
    if isinstance(data, dict):
        data = (
            data["edits"] if reply.is_account else next((v for v in data.values() if isinstance(v, list)), [])
        )
    for item in data:
        try:
            reply.edits.append(_from_bullet(item) if isinstance(item, str) else Edit.model_validate(item))
        except ValidationError:
            reply.unreadable.append(str(item))
    return reply


def _require_check(data: Any) -> None:
    if not isinstance(data, dict) or "edits" not in data:
        raise ModelError("its answer is not the JSON object that was asked for")
    letters = "".join(re.findall(r"\b[A-H]+\b", str(data.get("check"))))
    if set(letters) != set(CHECK.split()):
        raise ModelError("it failed the request's exercise, so its rules are not used. Use a larger model")


def _bullets(text: str) -> Iterator[str]:
    """Each item of a list, with the indented lines, fenced code and citation that follow it."""
    item: list[str] = []
    is_fenced = False
    lines = textwrap.dedent(
        re.sub(r"\A\s*```\w*\n|\n```\s*\Z", "", text) if text.lstrip().startswith("```") else text
    )
    for line in lines.splitlines():
        bare = line.strip()
        if bullet := not is_fenced and _BULLET.match(line):
            yield from filter(None, ["\n".join(item)])
            item = [line[bullet.end() :]]
        elif item and (is_fenced or bare.startswith("```") or line[:1].isspace() or _CITATIONS.match(bare)):
            item.append(line)
        elif bare:  # Prose around a list is no rule, unless it cites a run.
            yield from filter(None, ["\n".join(item)])
            item = [line] if _CITATIONS.search(bare) else []
        is_fenced ^= bare.startswith("```")
    yield from filter(None, ["\n".join(item)])


def _from_bullet(text: str) -> Edit:
    cited = _CITATIONS.search(text := text.strip())
    return Edit.model_validate(
        {"text": text[: cited.start()] if cited else text, "runs": cited[0] if cited else []}
    )
