"""Critics that need no LLM. Their comments lead with what to do, as they may be quoted to the agent."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any, Literal, TypeAlias

from taskmem._core.errors import InputError
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import StateMessage, calls_of
from taskmem._core.model.results import error_line, read_result
from taskmem._core.model.verdict import Verdict
from taskmem._core.text.phrases import long_excerpt
from taskmem._core.text.reasoning import without_reasoning
from taskmem._core.text.redact import redact
from taskmem._core.text.words import NEGATION
from taskmem.critics._turns import AsyncCritic, Exchange, exchanges, turn_positions
from taskmem.prompts import _fill

_Answer: TypeAlias = str | int | float

_PIECE = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?|[\u3040-\u9fff]|[^\W\d_\u3040-\u9fff]+[+#]*")
_CLAUSE = re.compile(
    r"(?<=[，。；！？\n])|(?<=[,.;:!?])\s|\s(?=(?:but|because|since|and)\b|[(—])", re.IGNORECASE
)
_DOUBT = re.compile(
    r"[?？]|\b(?:or|either|maybe|perhaps|might|could|if|whether|unless|unsure|think|thought|assume|believe"
    r"|some|many|often|used to|former\w*|previously|unlike|except|than|wrong|incorrect|false|mistake\w*"
    r"|oder|ou|или)\b|或|还是|可能",
    re.IGNORECASE,
)
_TAKEN_BACK = re.compile(
    r"\W*(?:(?:but|however|actually|no|wait|sorry|correction|in fact|aber|pero|mais|но)\b|但|其实|不对)"
    r"|.*\b(?:wrong|incorrect|false|answer)\b",
    re.IGNORECASE,
)
_REASON = re.compile(r"\(|(?:because|since|as)\b", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def tool_errors(*, pattern: str | re.Pattern[str] | None = None, zh_mode: bool = False) -> AsyncCritic:
    """Judges a step wrong if one of its tool calls failed, and otherwise says nothing.

    A call has failed if `taskmem.read_result` finds it at fault, or if its result holds a match for the
    regular expression `pattern`. An outage or a person's refusal is not the call's fault.
    """
    try:
        own = None if pattern is None else re.compile(pattern)
    except (re.error, TypeError) as error:
        raise InputError(f"pattern must be a regular expression ({error}).") from error

    async def critic(messages: Iterable[Any]) -> Verdict | None:
        history = parse(messages)
        for position in turn_positions(history)[-1:]:
            for exchange in exchanges(history, position):
                result = exchange.result
                if result and (read_result(result) == "faulty" or (own and own.search(result.content))):
                    said = long_excerpt(error_line(replace(result, content=redact(result.content))), 200)
                    return Verdict(
                        False, 0.0, _fill("critic_tool_error", zh_mode, tool=exchange.call.name, error=said)
                    )
        return None

    return critic


def repeated_calls(*, times: int = 2, ignore: Iterable[str] = (), zh_mode: bool = False) -> AsyncCritic:
    """Judges a step wrong if it makes a call for the `times`th time since the user last spoke.

    Only repeats with equal arguments and an equal result count: one that learnt something new is no
    mistake. Tools named in `ignore`, such as those that poll, may repeat freely.
    """
    if not isinstance(times, int) or times < 2:
        raise InputError(f"times must be a whole number of at least 2, not {times!r}.")
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)

    async def critic(messages: Iterable[Any]) -> Verdict | None:
        history = parse(messages)
        turns = turn_positions(history)
        if not turns:
            return None
        asked = max((n for n in range(turns[-1]) if history[n].role == "user"), default=-1)
        seen = [_key(exchange) for n in turns if n > asked for exchange in exchanges(history, n)]
        for exchange in exchanges(history, turns[-1]):
            if exchange.result and exchange.call.name not in ignored and seen.count(_key(exchange)) >= times:
                return Verdict(False, 0.0, _fill("critic_repeated_call", zh_mode, tool=exchange.call.name))
        return None

    return critic


def expected_answer(
    expected: _Answer | Mapping[str, _Answer] | Callable[[list[StateMessage]], _Answer | None],
    *,
    match: Literal["contains", "exact"] = "contains",
    zh_mode: bool = False,
) -> AsyncCritic:
    """Judges an answer in words against a known one, ignoring case, punctuation and reasoning.

    `expected` is the answer, a dict from a user message to its answer, or a quick function of the messages.
    A turn stays unjudged if it calls tools, its answer is unknown, or it names the answer without giving it.
    """
    if match not in ("contains", "exact"):
        raise InputError(f"match must be 'contains' or 'exact', not {match!r}.")
    if not (isinstance(expected, Mapping) or callable(expected)):
        _checked(expected)

    async def critic(messages: Iterable[Any]) -> Verdict | None:
        history = parse(messages)
        turns = turn_positions(history)
        if not turns or calls_of(history[turns[-1]]):
            return None
        if isinstance(expected, Mapping):
            asked = (message.content for message in history[turns[-1] :: -1] if message.role == "user")
            known = next((expected[question] for question in asked if question in expected), None)
        else:
            known = expected(history) if callable(expected) else expected
        if known is None:
            return None
        wanted, given = _checked(known), without_reasoning(history[turns[-1]].content)
        if _matches(wanted, given, match):
            question = next((m.content for m in history[turns[-1] :: -1] if m.role == "user"), "")
            return Verdict(True, 1.0) if _is_asserted(wanted, given, question) else None
        return Verdict(False, 0.0, _fill("critic_expected_answer", zh_mode, answer=wanted))

    return critic


def _key(exchange: Exchange) -> tuple[object, ...]:
    """What makes two calls the same. Parsed arguments compare equal in any order of keys."""
    call, result = exchange.call, exchange.result
    return call.name, _json(call.arguments), result and result.content


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _checked(answer: object) -> str:
    if not isinstance(answer, _Answer) or not str(answer).strip():
        raise InputError(f"An expected answer must be text or a number, not {answer!r}.")
    return str(answer).strip()


def _matches(wanted: str, given: str, match: str) -> bool:
    if pieces := _pieces(wanted):
        wanted, given = f" {pieces} ", f" {_pieces(given)} "
    return wanted == given if match == "exact" else wanted in given


def _is_asserted(wanted: str, given: str, question: str) -> bool:
    """Whether a reply that holds the answer also gives it: not denied, doubted, passed or taken back."""
    if _matches(wanted, given, "exact"):
        return True
    clauses = _CLAUSE.split(given) if len(_CLAUSE.split(wanted)) == 1 else [given]
    last = max((at for at, clause in enumerate(clauses) if _matches(wanted, clause, "contains")), default=0)
    clause, later = clauses[last], clauses[last + 1 :]
    if any(len(mark.findall(clause)) > len(mark.findall(wanted)) for mark in (NEGATION, _DOUBT)):
        return False
    if any(map(_TAKEN_BACK.match, later)):
        return False
    answer = _pieces(wanted)
    ending = _pieces(" ".join([clause, *takewhile(lambda part: not _REASON.match(part), later)]))
    if _NUMBER.fullmatch(answer):  # A number on the way to another is no answer.
        return _NUMBER.findall(ending)[-1:] == [answer]
    # One of the question's own choices may merely be repeated.
    return (
        not _matches(wanted, question, "contains")
        or ending.endswith(answer)
        or _pieces(given).startswith(answer)
    )


def _pieces(text: str) -> str:
    """Whole words and numbers, so that 42 matches 42.0 but neither 420, 4.2 nor -42."""
    pieces = (
        piece.replace(",", "") for piece in _PIECE.findall(unicodedata.normalize("NFKC", text).casefold())
    )
    return " ".join(piece.rstrip("0").rstrip(".") if "." in piece else piece for piece in pieces)
