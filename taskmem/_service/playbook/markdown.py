"""A playbook as Markdown: a heading for each status and project, and a list item for each rule."""

import html
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from taskmem._core.errors import InputError
from taskmem._core.model.records import MAX_RULE_CHARS, Status
from taskmem._core.model.scope import check_name
from taskmem._core.model.tags import checked_tags
from taskmem._core.text.strings import ID_PATTERN
from taskmem._core.write.reviews import checked_status
from taskmem._service.review import servable

MAX_CHARS = 5_000_000
MAX_RULES = 5000
_FAULTS_SHOWN = 20

_ADVICE = (
    "Edit, add or delete a list item, or move it under a heading Rejected. Then run: taskmem playbook import"
)
_STAMP = re.compile(r"<!-- taskmem playbook, with the reviews up to (\S{1,40})")
_FRONT_MATTER = re.compile(r"\A---[ \t]*\n(?:name|description):.*?\n---[ \t]*\n", re.DOTALL)
_HEADING = re.compile(
    r"[*_]{0,3}(approved|learned|rejected)(?: rules)?(?: in project (.+?))?[*_:]{0,3}", re.IGNORECASE
)
_CONFLICT = re.compile(r"(?:<{7}|>{7}|\|{7})(?: |$)")
_MARKER = re.compile(r" {0,3}(?:[-+*]|\d{1,9}[.)])[ \t]?")
_NAME = re.compile(rf"<!--\s*+({ID_PATTERN})\s*+(\{{.*\}})?\s*+-->", re.DOTALL)
_CODE = r"(?P<code>(?<!`)(?P<ticks>`++).+?(?<!`)(?P=ticks)(?!`))"
_FENCED = re.compile(r"(```[^\n`]{0,30}\n(?:(?!```).)*+```)", re.DOTALL)
_SPECIAL = re.compile(
    rf"{_CODE}|[\\<`*~\[]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w{{1,32}};)|^[#>+=|-]",
)
_WRITTEN = re.compile(
    rf"\\(?P<escaped>[!-/:-@\[-`{{-~])|{_CODE}|(?P<comment><!--.*?(?:-->|\Z))|&#?\w{{1,32}};", re.DOTALL
)


@dataclass(frozen=True)
class Line:
    """One rule of a playbook."""

    text: str
    status: Status = "approved"
    project: str | None = None
    id: str = ""
    tools: tuple[str, ...] = ()
    tags: dict[str, str] = field(default_factory=dict)
    number: int = 0


@dataclass(frozen=True)
class Playbook:
    lines: list[Line]
    projects: list[str | None]
    """Those whose approved rules it lists. None stands for the rules of no project."""
    as_of: float | None = None
    """When the latest review that it knows was made; None for a file that was written by hand."""


def write_playbook(book: Playbook) -> str:
    stamp = datetime.fromtimestamp(book.as_of or 0, UTC).isoformat(timespec="microseconds")
    blocks = ["# Playbook", f"<!-- taskmem playbook, with the reviews up to {stamp}\n{_ADVICE} -->"]
    for status in ("approved", "learned"):
        for project in book.projects:
            items = [_item(line) for line in book.lines if (line.status, line.project) == (status, project)]
            if items or status == "approved":
                where = "" if project is None else f" in project {_escaped(_quoted(project))}"
                blocks += [f"## {status.capitalize()}{where}", *items]
    return "\n\n".join(blocks) + "\n"


def as_skill(markdown: str, name: str, description: str) -> str:
    """The SKILL.md of an Agent Skill in a folder of this name."""
    if not re.fullmatch(r"(?=.{1,64}$)[a-z0-9]+(?:-[a-z0-9]+)*", name):
        raise InputError(
            f"A skill's folder is named with up to 64 lower-case letters, digits and single hyphens, "
            f"such as support-playbook; not {name!r:.70}."
        )
    if not 0 < len(description.strip()) <= 1024:
        raise InputError("A skill's description must have 1 to 1,024 characters.")
    about = json.dumps(description, ensure_ascii=False)
    name = name if name[0].isalpha() else json.dumps(name)  # YAML would read it as a number.
    return f"---\nname: {name}\ndescription: {about}\n---\n\n{markdown}"


def read_playbook(text: str) -> Playbook:
    """The rules of a file. Its faults are raised together, each with its line."""
    text = _FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), text)
    source, stamp = text.split("\n"), _STAMP.search(text)
    faults = {
        n: "a merge conflict is not resolved." for n, line in enumerate(source, 1) if _CONFLICT.match(line)
    }
    blocks = [] if faults else list(_blocks(text))
    has_sections = bool(stamp) or any(_HEADING.fullmatch(title) for _, title in blocks)
    section: tuple[Status, str | None] | None = None if has_sections else ("approved", None)
    lines: list[Line] = []
    projects: list[str | None] = []
    level, places = "", dict[str, int]()
    for block, title in blocks:
        start, end = block.map or (0, 0)
        try:
            if named := _HEADING.fullmatch(title):
                section, level = (checked_status(named[1]), named[2] and _project(named[2])), block.tag
                projects += [section[1]] * (section[0] == "approved")
            elif block.type == "heading_open":
                section = None if block.tag <= level else section
            elif block.type == "list_item_open" and section:
                lines.append(line := _line(source[start:end], *section, start + 1))
                if line.id and (first := places.setdefault(line.id, line.number)) != line.number:
                    raise InputError(f"line {first} has the same id. Delete the <!-- --> of a copy.")
            elif block.type == "list_item_open":
                raise InputError(
                    'this rule is under no heading "## Approved", "## Learned" or "## Rejected".'
                )
            elif level and section and not _is_remark(block):
                raise InputError('this is no list item. Start a rule with "- ", or a remark with "> ".')
        except InputError as error:
            faults[start + 1] = str(error)
    if faults:
        raise refusal(faults)
    if not (lines or projects):
        raise InputError('It holds no rules. Write each as a list item under "## Approved".')
    if len(lines) > MAX_RULES:
        raise InputError(f"It is past the limit of {MAX_RULES:,} rules. Give each project its own playbook.")
    return Playbook(lines, projects, _time(stamp[1]) if stamp else None)


def refusal(faults: dict[int, str]) -> InputError:
    named = [f"line {number}: {fault}" for number, fault in sorted(faults.items())]
    more = [f"and {len(named) - _FAULTS_SHOWN:,} more."] * (len(named) > _FAULTS_SHOWN)
    return InputError("\n".join(["Nothing was imported.", *named[:_FAULTS_SHOWN], *more]))


def flat(text: str) -> str:
    """A rule as it is served: only fenced code keeps its line breaks."""
    parts = _FENCED.split(text)
    joined = (" ".join(filter(None, map(str.strip, part.split("\n")))) for part in parts)
    return "\n".join(filter(None, (parts[at] if at % 2 else part for at, part in enumerate(joined))))


def _item(line: Line) -> str:
    parts = _FENCED.split(flat(line.text))
    text = "\n".join(filter(None, (p if at % 2 else _escaped(p.strip()) for at, p in enumerate(parts))))
    about = {name: value for name, value in (("tools", line.tools), ("tags", line.tags)) if value}
    details = " " + json.dumps(about, ensure_ascii=False).replace(">", r"\u003e") if about else ""
    text += ("\n" if text.endswith("```") else " ") + f"<!-- {line.id}{details} -->"
    return "- " + re.sub(r"\n(?=.)", "\n  ", text)


def _escaped(text: str) -> str:
    """Text that renders as it reads: a placeholder such as <name> would otherwise vanish as HTML."""
    text = _SPECIAL.sub(lambda found: found["code"] or "\\" + found[0], text)
    return re.sub(r"^(\d{1,9})([.)](?!\S))", r"\1\\\2", text)


def _unescaped(text: str, comments: list[str]) -> str:
    def plain(found: re.Match[str]) -> str:
        if found["comment"]:
            comments.append(found[0])
            return ""
        return found["escaped"] or found["code"] or html.unescape(found[0])

    return _WRITTEN.sub(plain, text).strip()


def _quoted(project: str) -> str:
    return project if re.fullmatch(r"[\w.@/-]*[^\W_]", project) else json.dumps(project, ensure_ascii=False)


def _project(written: str) -> str:
    name = _unescaped(written, [])
    name = _json(name) if name.startswith('"') else name
    check_name("A project", name)
    return name


def _blocks(text: str) -> Iterator[tuple[Token, str]]:
    """The outermost blocks and list items, and the words of each that is a heading."""
    tokens = MarkdownIt("commonmark").disable("inline").parse(text)
    for at, token in enumerate(tokens):
        is_item = token.type == "list_item_open" and token.level == 1
        if is_item or (token.level == 0 and token.nesting >= 0 and not token.type.endswith("list_open")):
            yield token, " ".join(tokens[at + 1].content.split()) if token.type == "heading_open" else ""


def _is_remark(block: Token) -> bool:
    """A comment that is never closed would swallow the rules after it."""
    is_comment = block.type == "html_block" and block.content.strip().endswith("-->")
    return is_comment or block.type in ("blockquote_open", "hr")


def _line(source: Sequence[str], status: Status, project: str | None, number: int) -> Line:
    if sum(map(len, source)) > 3 * MAX_RULE_CHARS:
        raise InputError(f"this rule is past the limit of {MAX_RULE_CHARS:,} characters. Split it.")
    width = len(marker[0]) if (marker := _MARKER.match(source[0])) else 0
    rest = [re.sub(rf"^(?: {{1,{width}}}|\t)", "", line) for line in source[1:]]
    for before, line, at in zip(source, source[1:], range(number + 1, number + len(source)), strict=False):
        if before.rstrip().endswith("-->") and line[:1].strip():
            raise InputError(f'line {at} would be joined to this rule. Start it with "- ", or indent it.')
    comments: list[str] = []
    text = _unescaped("\n".join([source[0][width:], *rest]), comments)
    names = [named for comment in comments if (named := _NAME.fullmatch(comment))]
    if len(names) > 1:
        raise InputError("this list item has two ids. Give each rule an item of its own, without an indent.")
    if any(not each.endswith("-->") or each.count("<!--") > 1 for each in comments):
        raise InputError("a comment in this rule is not closed with -->.")
    if not text:
        raise InputError("this rule has no text. Write one, or delete the line.")
    about = _json(names[0][2]) if names and names[0][2] else {}
    if not isinstance(tools := about.get("tools", []), list) or not all(isinstance(t, str) for t in tools):
        raise InputError('"tools" must be a list of names.')
    name = names[0][1] if names else ""
    return Line(
        servable(flat(text)), status, project, name, tuple(tools), checked_tags(about.get("tags")), number
    )


def _json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise InputError(f"this is not valid JSON: {text:.60}") from None


def _time(stamp: str) -> float:
    try:
        return datetime.fromisoformat(stamp).timestamp()
    except ValueError:
        raise InputError(f"Its first comment has no valid time: {stamp}. Export it again.") from None
