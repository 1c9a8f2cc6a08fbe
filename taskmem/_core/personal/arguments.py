"""Takes free prose out of a call's arguments, since a summary or a search retells what the user said.

Nothing here tries to recognise prose. A text of several words is hidden unless the reader has it already,
a parser accepts it as SQL or Python, or the tool takes it in an argument that is meant for code.
"""

import ast
import json
import re
import sqlite3
import textwrap
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import lru_cache
from typing import Any
from urllib.parse import unquote_plus

from taskmem._core.text.words import UNSPACED, runs

PLACEHOLDER = "<text>"

# Any line of words is a valid shell command, so only the argument's name can show that it is one.
_CODE_ARGUMENTS = ("command", "commands", "cmd", "code", "sql")
_LONGEST_PARSED = 20_000
_UNSPACED_WORD = re.compile(f"[{UNSPACED}]{{4}}")
_SPELLED = re.compile(r"[^\W\d_]{2}")
_PLAIN_WORD = re.compile(r"[(\"'“]?[^\W\d_][^\W\d_]*+(?:['’-][^\W\d_]++)*+[,.;:!?)\"'”]*+")
_TEXT_IN_CODE = re.compile(
    r"""<<-?[ ]?["']?(?P<end>\w{1,40}+)[^\n]{0,400}+\n (?P<document>.*?) (?:\n\t*+(?P=end)\b|\Z)
    | (?P<quote>["`]) (?P<double>(?:\\.|(?!(?P=quote)).)*+) (?P=quote)?
    | (?<!\w\w)' (?P<single>(?:\\.|[^']|(?<=\w)'(?=\w))*+) '?
    | (?<!\S)(?:\#|//|--(?=[ ])) (?P<remark>[^\n]*+)
    | (?<!\S)/\* (?P<block>.*?) (?:\*/|\Z)""",
    re.DOTALL | re.VERBOSE,
)
# What other databases add to SQLite's grammar, such as `x::date`, `INTERVAL 1 DAY` and `ILIKE`.
_OTHER_DIALECTS = re.compile(
    r"::\w+|\b(?:interval|date|timestamp)(?= ['\d])|\btop \d+|\bi(?=like\b)|(?<=extract\()\w+ from\b"
    r"|(?<=[\d'] )(?:minute|hour|day|week|month|year)\b",
    re.IGNORECASE,
)
# SQL is only compiled, never run. But compiling a PRAGMA is enough to change a setting.
_NOT_COMPILED = {sqlite3.SQLITE_PRAGMA: sqlite3.SQLITE_IGNORE, sqlite3.SQLITE_ATTACH: sqlite3.SQLITE_DENY}


class ProseFilter:
    """Hides the prose in the calls of one step.

    `said` is what the step's user said. `is_known` says whether the reader has a lower-case text already.
    """

    def __init__(self, said: str, is_known: Callable[[str], bool]) -> None:
        words = runs(said)
        self._said, self._said_in_a_row = set(words), set(_threes(words))
        self._is_known = is_known

    def arguments(self, arguments: str) -> str:
        """Return a call's arguments with `<text>` in place of each piece of prose."""
        try:
            given = json.loads(arguments)
            kept = self._value(given, "")
        except ValueError:
            return self._text(arguments, is_code=False)
        except RecursionError:
            return PLACEHOLDER
        return arguments if kept == given else json.dumps(kept, ensure_ascii=False)

    def _value(self, value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {self._text(key, is_code=False): self._value(inner, key) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._value(inner, name) for inner in value]
        return self._text(value, is_code=name.lower() in _CODE_ARGUMENTS) if isinstance(value, str) else value

    def _text(self, text: str, *, is_code: bool) -> str:
        if len(_words_of(text)) < 2 or self._is_known(text.lower()):
            return text
        if _parses(text) or (is_code and not self._repeats_user(text)):
            return _TEXT_IN_CODE.sub(self._text_in_code, text)
        return PLACEHOLDER

    def _repeats_user(self, command: str) -> bool:
        """Whether a command has, outside its strings, three words in a row that only its user said."""
        pieces = _TEXT_IN_CODE.sub(" _ ", command).split()
        plain = runs(" ".join(piece if _PLAIN_WORD.fullmatch(piece) else "_" for piece in pieces))
        repeated = self._said_in_a_row.intersection(_threes(plain))
        return not all(self._is_known(word) for three in repeated for word in three)

    def _text_in_code(self, found: re.Match[str]) -> str:
        """Return a string or comment of some code, with `<text>` in place of prose.

        A value such as `Accept: text/csv` stays, since it has at most one plain word and none from the user.
        """
        group = found.lastgroup or 0
        text, words = found[group], _words_of(found[group])
        is_users = not all(map(self._is_known, self._said.intersection(runs(" ".join(words)))))
        is_value = not is_users and sum(bool(_PLAIN_WORD.fullmatch(word)) for word in words) < 2
        if is_value and not _TEXT_IN_CODE.search(text):
            return found[0]
        before, after = (at - found.start() for at in found.span(group))
        return found[0][:before] + self._text(text, is_code=is_value) + found[0][after:]


def _words_of(text: str) -> list[str]:
    """Return the words of a text, also those of a search in a URL and of a script without spaces."""
    pieces = unquote_plus(text).split() + _UNSPACED_WORD.findall(text)
    return [piece for piece in pieces if _SPELLED.search(piece)]


def _threes(words: list[str]) -> Iterator[tuple[str, str, str]]:
    return zip(words, words[1:], words[2:], strict=False)


def _parses(text: str) -> bool:
    return len(text) <= _LONGEST_PARSED and (_is_sql(text) or _is_python(text))


@lru_cache(maxsize=256)
def _is_sql(text: str) -> bool:
    """Whether SQLite can compile each statement, apart from tables and functions that it doesn't know."""
    bare = _TEXT_IN_CODE.sub(lambda found: "" if found.lastgroup in ("remark", "block") else "'x'", text)
    statements = _OTHER_DIALECTS.sub("", bare).split(";")
    with closing(sqlite3.connect(":memory:")) as database:
        database.set_authorizer(lambda action, *_: _NOT_COMPILED.get(action, sqlite3.SQLITE_OK))
        for statement in filter(str.strip, statements):
            try:
                database.execute("EXPLAIN " + statement.strip().removeprefix("EXPLAIN "))
            except (sqlite3.Error, ValueError) as error:
                if not str(error).startswith(("no such table", "no such function")):
                    return False
    return len(runs(bare)) > 2


@lru_cache(maxsize=256)
def _is_python(text: str) -> bool:
    """Whether the text is Python that calls something. A phrase such as "pain in chest" parses too."""
    text = re.sub(r"(?s)\\.|\d", "_", text)  # The parser would print warnings about odd escapes and numbers.
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(text)))
        return any(isinstance(node, ast.Call) and f"{ast.unparse(node.func)}(" in text for node in nodes)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
