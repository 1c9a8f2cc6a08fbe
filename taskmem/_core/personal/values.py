"""Collects the personal values of a run, and replaces them with placeholders such as `<name>`."""

import ast
import json
import re
import sqlite3
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote_plus

from taskmem._core.personal.fields import in_fields
from taskmem._core.personal.prose import DATE, Found, by_shape, in_prose
from taskmem._core.personal.vocabulary import ALSO_WORDS, GIVEN_NAMES, NOT_NAMES
from taskmem._core.runtime.memo import Memo
from taskmem._core.text.words import UNSPACED, runs, words

Values: TypeAlias = Mapping[str, str]
"""Maps each personal value, in lower case, to its kind: `{"ann": "name"}`."""

_LONG_NUMBER = re.compile(r"\d{5,}")
_DATE = re.compile(rf"(?<!\w){DATE}")
_LETTERS = re.compile(r"[a-z]{2,}")
_YEAR = re.compile(r"\d{4}")
_AMOUNT_GOES_ON = re.compile(r"[.,:-]\d")
_IS_KEY = re.compile(r"""\\?["']\s?:""")
_CUT = re.compile(
    r"(?<![\w@.#-])[\w@.#-]{0,80}+(…$| \[\.\.\. \d+ characters clipped \.\.\.\] )[\w@.#-]{0,80}"
)


class Said(NamedTuple):
    """A text to search for personal values.

    `role` is its message's role, "call" for a tool call's arguments, or "comment" for a verdict's comment.
    """

    role: str
    text: str
    is_answer: bool = False
    """Whether the user was just asked for a name or a number."""


_FOUND: Memo[Said, tuple[Found, ...]] = Memo(16_000_000)


def values_in(texts: Iterable[Said], given: Callable[[], str] = str) -> dict[str, str]:
    """Map each personal value in the texts to its kind, as in `{"ann": "name"}`.

    `given` returns all that the user said, in lower case. Some values are personal only if they occur there.
    """
    values, said = dict[str, str](), cache(given)
    for text in texts:
        if (fields := _FOUND.get(text)) is None:
            fields = _FOUND.put(text, tuple(_fields(text)), 1000 + len(text.text))
        for value, kind, if_said in fields:
            if values.get(value, "id") == "id" and (not if_said or holds(said(), if_said)):
                values[value] = kind
    return values


def masked(
    text: str,
    values: Values,
    is_held: Callable[[str], bool] = lambda _: False,
    label: Callable[[str, str], str] = lambda _, kind: kind,
) -> str:
    """Return the text with each personal value in `values` replaced by a placeholder such as `<email>`.

    `is_held(value)` is True for a value that the text's reader already knows, which is left in place.
    `label(value, kind)` returns the placeholder's name.
    """
    if not (values and text):
        return text
    spans, lower = [], folded(text)
    for value, kind in values.items():
        places = (
            [at for at in _places(lower, value) if _is_value(text, at, value, kind)] if value in lower else ()
        )
        if places and not is_held(value):
            spans += [(at, at + len(value), kind) for at in places]
    # A birth date may be spelled in another way, so every date in its year is masked.
    if years := {year: v for v, kind in values.items() if kind == "birth_date" for year in _YEAR.findall(v)}:
        for date in _DATE.finditer(text) if any(year in text for year in years) else ():
            if any(year in date[0] and not is_held(value) for year, value in years.items()):
                spans.append((*date.span(), "birth_date"))
    parts, done, last = [], 0, ""
    for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= done and not (kind == last == "name" and text[done:start] == " "):
            parts += [text[done:start], f"<{label(folded(text[start:end]), kind)}>"]
            last = kind
        done = max(done, end)
    text = "".join([*parts, text[done:]])
    # Clipping may have left half of a value beside its mark.
    return _CUT.sub(r"\1", text) if text[-1] == "…" or "clipped ...]" in text else text


def folded(text: str) -> str:
    """Return the text in lower case and of the same length, with spaces for JSON's escaped line breaks."""
    return text.replace("İ", "i").replace("\\n", "  ").replace("\\t", "  ").lower()


def holds(lower: str, value: str) -> bool:
    """Whether the lower-case text `lower` contains `value` as a whole word."""
    return value in lower and next(_places(lower, value), None) is not None


def _fields(said: Said) -> Iterator[Found]:
    role, text, is_answer = said
    is_data, found = role in ("call", "tool"), list(by_shape(text))
    if is_data or ":" in text:
        found += (each for each in in_fields(text, is_call=role == "call") if is_data or not each.if_said)
    if not is_data or text.lstrip()[:1] not in ("{", "["):
        found += in_prose(role, text, is_answer)
    for value, kind, condition in dict.fromkeys(found):
        if_said = folded(condition)
        forms = [form for form in _forms(folded(value), kind) if len(form) > 1]
        escaped = (json.dumps(s)[1:-1].lower() for f in forms if not f.isascii() for s in (f, f.title()))
        yield from (Found(form, kind, if_said) for form in (*forms, *escaped))
        parts = _LETTERS.findall(value.lower().partition("@")[0]) if kind.endswith(("email", "id")) else []
        if len(parts) in (2, 3) and parts[0] in GIVEN_NAMES:  # ann.smith@ and ann_smith_12 give a name away.
            yield from (Found(word, "name", if_said) for word in parts if word not in NOT_NAMES)


def _forms(value: str, kind: str) -> Iterator[str]:
    """Yield a personal value and its parts that may recur alone, such as a first name or an id's digits."""
    yield value
    if kind == "name":
        yield from (word for word in value.replace(",", " ").split() if word not in NOT_NAMES)
    elif kind == "address":
        yield from (part.strip() for part in value.split(",") if len(part.strip()) > 3)
    elif kind == "phone":
        yield re.sub(r"\D", "", value)
    elif kind not in ("email", "birth_date"):
        yield value.lstrip("#")
        yield from _LONG_NUMBER.findall(value)


def _places(lower: str, value: str) -> Iterator[int]:
    """Yield each position of `value` in the text `lower`, as a whole word unless the script has no spaces."""

    def joins(one: str, other: str) -> bool:
        return one.isalnum() and other.isalnum() and max(one, other) < "\u0e00"

    at = lower.find(value)
    while at >= 0:
        before, after = lower[max(at - 1, 0) : at], lower[at + len(value) : at + len(value) + 1]
        if not (joins(value[-1], after) or joins(before, value[0])):
            yield at
        at = lower.find(value, at + len(value))


def _is_value(text: str, at: int, value: str, kind: str) -> bool:
    """Whether the match at `at` is the personal value, and not an amount, path or word spelled the same."""
    before, end = text[max(at - 1, 0) : at], at + len(value)
    if value.isdigit():
        return before not in ("$", "€", "£", "¥") and not (
            _AMOUNT_GOES_ON.match(text, end) or (before == "." and text[at - 2 : at - 1].isdigit())
        )
    if kind not in ("name", "city", "user_id") or not value.isalpha():
        return True
    if before in ("/", "\\") or text[end : end + 1] in ("/", "("):
        return False
    is_typed_so = text[at].isupper() or value not in ALSO_WORDS or before == text[end : end + 1] == '"'
    return is_typed_so and not (value in ALSO_WORDS and _IS_KEY.match(text, end))


PLACEHOLDER = "<text>"

# Any line of words is a valid shell command, so only the argument's name can show that it is one.
_SHELL_ARGUMENTS = ("command", "commands", "cmd")
_CODE_ARGUMENTS = (*_SHELL_ARGUMENTS, "code", "sql")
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
# In a shell, `--` ends a command's options and opens no remark.
_TEXT_IN_SHELL = re.compile(_TEXT_IN_CODE.pattern.replace("|--(?=[ ])", ""), _TEXT_IN_CODE.flags)
_QUERY = re.compile(r"\s*+(?:SELECT|WITH|EXPLAIN)\s.*?\sFROM\s", re.DOTALL)
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
# What other databases add to SQLite's grammar, such as `x::date`, `INTERVAL 1 DAY` and `ILIKE`.
_OTHER_DIALECTS = re.compile(
    r"::\w+|\b(?:interval|date|timestamp)(?= ['\d])|\btop \d+|\bi(?=like\b)|(?<=extract\()\w+ from\b"
    r"|(?<=[\d'] )(?:minute|hour|day|week|month|year)\b",
    re.IGNORECASE,
)
# SQL is only compiled, never run. But compiling a PRAGMA is enough to change a setting.
_NOT_COMPILED = {sqlite3.SQLITE_PRAGMA: sqlite3.SQLITE_IGNORE, sqlite3.SQLITE_ATTACH: sqlite3.SQLITE_DENY}


class ProseFilter:
    """Replaces free text in a stored step's tool calls with `<text>`, so that advice does not leak it.

    `said` is what that step's user said. `is_known` says whether the conversation that will get the advice
    already contains a lower-case text, which then need not be hidden. A value of one word is hidden if that
    user said it, as in a search for their illness, unless `may_stay` returns True for it.
    """

    def __init__(self, said: str, is_known: Callable[[str], bool], may_stay: Callable[[str], bool]) -> None:
        self._said, self._said_in_a_row = set(runs(said)), set(_threes(words(said)))
        self._is_known, self._may_stay = is_known, may_stay
        self._hidden: list[str] = []

    def arguments(self, arguments: str) -> str:
        """Return a tool call's arguments with `<text>` in place of free text, such as an email's body."""
        try:
            given = json.loads(arguments)
            kept = self._value(given, "")
        except ValueError:
            return self._text(arguments, is_code=False)
        except RecursionError:
            return PLACEHOLDER
        return arguments if kept == given else json.dumps(kept, ensure_ascii=False)

    def without_echo(self, text: str, errors: Iterable[str]) -> str:
        """Return `text` with `<text>` wherever it quotes private free text that a tool's error repeated.

        Call `arguments` first, to collect the free text from tool calls. Any three of its words in a row
        count as a repeat, since `errors` may hold only a part.
        """
        quoted = " ".join(e for e in errors if e and " ".join(e.split())[:20] in " ".join(text.split()))
        if not (quoted and self._hidden):
            return text
        echoed = {row for prose in self._hidden for row in _in_a_row(prose, 3) or _in_a_row(prose, 2)}
        places = set[int]()
        for size in (2, 3):
            rows = echoed.intersection(_in_a_row(quoted, size))
            starts = (at for at, row in enumerate(_in_a_row(text, size)) if row in rows)
            places.update(at + n for at in starts for n in range(size))
        found, parts, done = list(_WORD.finditer(folded(text))), list[str](), 0
        for at in sorted(places):
            parts += [] if at - 1 in places else [text[done : found[at].start()], PLACEHOLDER]
            done = found[at].end()
        return "".join([*parts, text[done:]])

    def _value(self, value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {self._text(key, is_code=False): self._value(inner, key) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._value(inner, name) for inner in value]
        if not isinstance(value, str):
            return value
        is_users_word = value.isalpha() and value.lower() in self._said and not self._is_known(value.lower())
        if is_users_word and not self._may_stay(value):
            return PLACEHOLDER
        return self._text(
            value, is_code=name.lower() in _CODE_ARGUMENTS, is_shell=name.lower() in _SHELL_ARGUMENTS
        )

    def _text(self, text: str, *, is_code: bool, is_shell: bool = False) -> str:
        if len(_words_of(text)) < 2 or self._is_known(text.lower()):
            return text
        if _parses(text):
            return _TEXT_IN_CODE.sub(self._text_in_code, text)
        is_query = _reads_as_query(text)
        strings = _TEXT_IN_SHELL if is_shell and not is_query else _TEXT_IN_CODE
        if (is_code or is_query) and not self._repeats_user(strings.sub(" _ ", text)):
            return strings.sub(self._text_in_code, text)
        self._hidden.append(text)
        return PLACEHOLDER

    def _repeats_user(self, code: str) -> bool:
        """Whether `code` repeats three words in a row from a past user that the current run lacks."""
        plain = words(" ".join(piece if _PLAIN_WORD.fullmatch(piece) else "_" for piece in code.split()))
        repeated = self._said_in_a_row.intersection(_threes(plain))
        return not all(self._is_known(word) for three in repeated for word in three)

    def _text_in_code(self, found: re.Match[str]) -> str:
        """Return a matched string literal or comment of some code, with `<text>` in place of free text.

        A value such as `Accept: text/csv` stays, since it has at most one plain word and none from the user.
        """
        group = found.lastgroup or 0
        text, pieces = found[group], _words_of(found[group])
        is_users = not all(map(self._is_known, self._said.intersection(runs(" ".join(pieces)))))
        is_value = not is_users and sum(bool(_PLAIN_WORD.fullmatch(piece)) for piece in pieces) < 2
        if is_value and not _TEXT_IN_CODE.search(text):
            return found[0]
        before, after = (at - found.start() for at in found.span(group))
        return found[0][:before] + self._text(text, is_code=is_value) + found[0][after:]


def _words_of(text: str) -> list[str]:
    """Split a text into words, decoding URL escapes. Four letters of Chinese or the like are a word."""
    pieces = unquote_plus(text).split() + _UNSPACED_WORD.findall(text)
    return [piece for piece in pieces if _SPELLED.search(piece)]


def _threes(items: list[str]) -> Iterator[tuple[str, str, str]]:
    return zip(items, items[1:], items[2:], strict=False)


def _in_a_row(text: str, size: int) -> list[tuple[str, ...]]:
    """Return each stretch of `size` words of a text, in lower case."""
    found = _WORD.findall(folded(text))
    return [tuple(found[at : at + size]) for at in range(len(found) - size + 1)]


def _reads_as_query(text: str) -> bool:
    """Whether the text looks like an SQL query, for dialects that SQLite cannot compile.

    Its keywords must be in capitals. No three other words may stand in a row, as they do in a sentence.
    """
    if text.isupper() or not _QUERY.match(text):
        return False
    pieces = _TEXT_IN_CODE.sub(" _ ", text).replace(",", " , ").split()
    plain = [piece if _PLAIN_WORD.fullmatch(piece) and not piece.isupper() else "" for piece in pieces]
    return not any(map(all, _threes(plain))) and not _UNSPACED_WORD.search(" ".join(pieces))


def _parses(text: str) -> bool:
    return len(text) <= _LONGEST_PARSED and (_is_sql(text) or _is_python(text))


@lru_cache(maxsize=256)
def _is_sql(text: str) -> bool:
    """Whether the text is SQL that SQLite can compile, ignoring unknown tables and functions."""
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
    """Whether the text is Python with a function call. Parsing is not enough: "pain in chest" parses too."""
    text = re.sub(r"(?s)\\.|\d", "_", text)  # The parser would print warnings about odd escapes and numbers.
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(text)))
        return any(isinstance(node, ast.Call) and f"{ast.unparse(node.func)}(" in text for node in nodes)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
