"""Writes a playbook as a Markdown file with a list item for each rule, and reads such a file back."""

import html
import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import product
from typing import Any, NamedTuple, cast

from markdown_it import MarkdownIt

from taskmem._core.errors import InputError
from taskmem._core.model.records import MAX_RULE_CHARS, Status
from taskmem._core.model.scope import check_name, checked_tags
from taskmem._core.text.strings import ID_PATTERN
from taskmem._service.review import servable

MAX_CHARS = 5_000_000
MAX_RULES = 5000

_HELP = (
    "Edit, add or delete a list item, or move it under a heading Rejected. Then run: taskmem playbook import"
)
_STAMP = re.compile(r"<!-- taskmem playbook, with the reviews up to (\S{1,40})")
_FRONT_MATTER = re.compile(r"\A---[ \t]*\n(?:name|description):.*?\n---[ \t]*\n", re.DOTALL)
_HEADING = re.compile(r"(?i)[*_]{0,3}(approved|learned|rejected)(?: rules)?(?: in project (.+?))?[*_:]{0,3}")
_CONFLICT = re.compile(r"(?:<{7}|>{7}|\|{7})(?: |$)")
_MARKER = re.compile(r" {0,3}(?:[-+*]|\d{1,9}[.)])[ \t]?")
_ID = re.compile(rf"<!--\s*+({ID_PATTERN})\s*+(\{{.*?\}})?\s*+-->", re.DOTALL)
_CODE = r"(?P<code>(?<!`)(?P<ticks>`++).+?(?<!`)(?P=ticks)(?!`))"
_FENCED = re.compile(r"(```[^\n`]{0,30}\n(?:(?!```).)*+```)", re.DOTALL)
_SPECIAL = re.compile(rf"{_CODE}|[\\<`*~\[]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w{{1,32}};)|^[#>+=|-]")
_WRITTEN = re.compile(
    rf"\\(?P<escaped>[!-/:-@\[-`{{-~])|{_CODE}|(?P<comment><!--.*?(?:-->|\Z))|&#?\w{{1,32}};", re.DOTALL
)


class Line(NamedTuple):
    """One rule of a playbook file. `number` is the line on which it starts."""

    text: str
    status: Status = "approved"
    project: str | None = None
    id: str = ""
    tools: tuple[str, ...] = ()
    tags: Mapping[str, str] = {}
    number: int | None = None


class Playbook(NamedTuple):
    lines: list[Line]
    projects: list[str | None]
    """The projects whose approved rules the file lists. None stands for the rules of no project."""
    as_of: float | None = None
    """The time of the store's latest review when the file was exported. None if it was written by hand."""


def write_playbook(book: Playbook) -> str:
    stamp = datetime.fromtimestamp(book.as_of or 0, UTC).isoformat(timespec="microseconds")
    blocks = ["# Playbook", f"<!-- taskmem playbook, with the reviews up to {stamp}\n{_HELP} -->"]
    for status, project in product(("approved", "learned"), book.projects):
        items = [_item(line) for line in book.lines if (line.status, line.project) == (status, project)]
        if project and not re.fullmatch(r"[\w.@/-]*[^\W_]", project):
            project = json.dumps(project, ensure_ascii=False)
        where = f" in project {_escaped(project)}" if project else ""
        blocks += [f"## {status.title()}{where}", *items] if items or status == "approved" else []
    return "\n\n".join(blocks) + "\n"


def as_skill(markdown: str, name: str, description: str) -> str:
    """Return a playbook's Markdown as an Agent Skill's SKILL.md, with `name` and `description` on top."""
    if not re.fullmatch(r"(?=.{1,64}$)[a-z0-9]+(?:-[a-z0-9]+)*", name):
        raise InputError("Name a skill's folder with up to 64 lower-case letters, digits and single hyphens.")
    if not 0 < len(description.strip()) <= 1024:
        raise InputError("A skill's description must have 1 to 1,024 characters.")
    name = name if name[0].isalpha() else json.dumps(name)  # YAML would read it as a number.
    return f"---\nname: {name}\ndescription: {json.dumps(description, ensure_ascii=False)}\n---\n\n{markdown}"


def read_playbook(text: str) -> Playbook:
    """Parse a playbook's Markdown into rules.

    Raise InputError, with the line's number, at the first fault.
    """
    text = _FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), text)
    source, stamp = text.split("\n"), _STAMP.search(text)
    if number := next((n for n, line in enumerate(source, 1) if _CONFLICT.match(line)), None):
        raise InputError(f"line {number}: a merge conflict is not resolved.")
    tokens = MarkdownIt("commonmark").disable("inline").parse(text)
    headings = {
        at: _HEADING.fullmatch(" ".join(tokens[at + 1].content.split()))
        for at, token in enumerate(tokens)
        if token.type == "heading_open" and token.level == 0
    }
    # The items of a plain list, without any of our headings, are approved.
    section = None if stamp or any(headings.values()) else Line("")
    lines, projects, level, ids = list[Line](), list[str | None](), "", set[str]()
    for at, token in enumerate(tokens):
        is_item = token.type == "list_item_open" and token.level == 1
        if not token.map or not (is_item or (token.level == 0 and not token.type.endswith("list_open"))):
            continue
        # A comment that is never closed would swallow the rules after it.
        is_comment = token.type == "html_block" and token.content.strip().endswith("-->")
        start, end = token.map
        try:
            if named := headings.get(at):
                section, level = Line("", cast(Status, named[1].lower()), _project(named[2])), token.tag
                projects += [section.project] if section.status == "approved" else []
            elif at in headings:
                section = None if token.tag <= level else section
            elif is_item and section:
                lines.append(line := _line(source[start:end], section._replace(number=start + 1)))
                if line.id and line.id in ids:
                    raise InputError("an earlier rule has the same id. Delete the <!-- --> of a copy.")
                ids.add(line.id)
            elif is_item:
                raise InputError('this rule is under no heading "## Approved", "Learned" or "Rejected".')
            elif level and section and not (is_comment or token.type in ("blockquote_open", "hr")):
                raise InputError('this is no list item. Start a rule with "- ", or a remark with "> ".')
        except InputError as error:
            raise InputError(f"line {start + 1}: {error}") from None
    if not (lines or projects):
        raise InputError('It holds no rules. Write each as a list item under "## Approved".')
    if len(lines) > MAX_RULES:
        raise InputError(f"It is past the limit of {MAX_RULES:,} rules. Give each project its own playbook.")
    try:
        return Playbook(lines, projects, datetime.fromisoformat(stamp[1]).timestamp() if stamp else None)
    except ValueError:
        raise InputError("Its first comment has no valid time. Export it again.") from None


def flat(text: str) -> str:
    """Return a rule as it is served: on one line, except that fenced code keeps its line breaks."""
    return _outside_code(text, lambda prose: " ".join(filter(None, map(str.strip, prose.split("\n")))))


def _outside_code(text: str, change: Callable[[str], str]) -> str:
    parts = (part if at % 2 else change(part) for at, part in enumerate(_FENCED.split(text)))
    return "\n".join(filter(None, parts))


def _item(line: Line) -> str:
    text = _outside_code(flat(line.text), lambda prose: _escaped(prose.strip()))
    about = {name: value for name, value in (("tools", line.tools), ("tags", line.tags)) if value}
    details = " " + json.dumps(about, ensure_ascii=False).replace(">", r"\u003e") if about else ""
    text += ("\n" if text.endswith("```") else " ") + f"<!-- {line.id}{details} -->"
    return "- " + re.sub(r"\n(?=.)", "\n  ", text)


def _line(source: Sequence[str], place: Line) -> Line:
    """Parse the lines of one Markdown list item as a rule.

    `place` has its status, project and line number.
    """
    if len(written := "\n".join(source)) > 3 * MAX_RULE_CHARS:
        raise InputError(f"this rule is past the limit of {MAX_RULE_CHARS:,} characters. Split it.")
    if re.search(r"-->[ \t]*\n\S", written):
        raise InputError('the line after this rule would be joined to it. Start it with "- ", or indent it.')
    width = len(marker[0]) if (marker := _MARKER.match(written)) else 0
    text, comments = _unescaped(re.sub(rf"\n(?: {{1,{width}}}|\t)", "\n", written[width:]))
    if len(ids := [found.groups() for found in map(_ID.fullmatch, comments) if found]) > 1:
        raise InputError("this list item has two ids. Give each rule an item of its own, without an indent.")
    if not text:
        raise InputError("this rule has no text. Write one, or delete the line.")
    name, details = ids[0] if ids else ("", "")
    about = _json(details) if details else {}
    if not isinstance(tools := about.get("tools", []), list) or not all(isinstance(t, str) for t in tools):
        raise InputError('"tools" must be a list of names.')
    tags = checked_tags(about.get("tags"))
    return place._replace(text=servable(flat(text)), id=name, tools=tuple(tools), tags=tags)


def _escaped(text: str) -> str:
    """Escape Markdown outside code. A placeholder such as <name> would otherwise vanish as HTML."""
    text = _SPECIAL.sub(lambda found: found["code"] or "\\" + found[0], text)
    return re.sub(r"^(\d{1,9})([.)](?!\S))", r"\1\\\2", text)


def _unescaped(text: str) -> tuple[str, list[str]]:
    """Return Markdown as plain text, and the HTML comments that were taken out of it."""
    comments = [found[0] for found in _WRITTEN.finditer(text) if found["comment"]]
    if any(not each.endswith("-->") or each.count("<!--") > 1 for each in comments):
        raise InputError("a comment is not closed with -->.")

    def plain(found: re.Match[str]) -> str:
        return "" if found["comment"] else found["escaped"] or found["code"] or html.unescape(found[0])

    return _WRITTEN.sub(plain, text).strip(), comments


def _project(written: str | None) -> str | None:
    if written is None:
        return None
    name, _ = _unescaped(written)
    check_name("A project", name := _json(name) if name.startswith('"') else name)
    return name


def _json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise InputError(f"this is not valid JSON: {text:.60}") from None
