"""Critics that need no LLM. Their comments lead with what to do, as they may be quoted to the agent."""

import json
import re
import unicodedata
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, Literal, TypeAlias

import anyio

from taskmem._core.errors import InputError
from taskmem._core.history.parse import parse
from taskmem._core.model.messages import StateMessage, ToolCall, ToolMessage, calls_of, pair_results
from taskmem._core.model.protocols import Critic
from taskmem._core.model.tools import error_line, read_result
from taskmem._core.model.verdict import Verdict, succeeded
from taskmem._core.runtime.log import warn
from taskmem._core.text.frame import long_excerpt
from taskmem._core.text.redact import redact
from taskmem._core.text.replies import without_reasoning
from taskmem._core.text.words import NEGATION
from taskmem._core.write.critic import call_critic
from taskmem.prompts import _fill

AsyncCritic: TypeAlias = Callable[[Iterable[Any]], Coroutine[Any, Any, Verdict | None]]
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
        for call, result in _exchanges(split_at_step(messages)[1]):
            if read_result(result) == "faulty" or (own and own.search(result.content)):
                said = long_excerpt(error_line(replace(result, content=redact(result.content))), 200)
                return Verdict(False, 0.0, _fill("critic_tool_error", zh_mode, tool=call.name, error=said))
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
        before, step = split_at_step(messages)
        recent = [*takewhile(lambda message: message.role != "user", reversed(before))][::-1] + step
        seen = [_key(*pair) for at in range(len(recent)) for pair in _exchanges(recent, at)]
        for call, result in _exchanges(step):
            if call.name not in ignored and seen.count(_key(call, result)) >= times:
                return Verdict(False, 0.0, _fill("critic_repeated_call", zh_mode, tool=call.name))
        return None

    return critic


def expected_answer(
    expected: _Answer | Mapping[str, _Answer] | Callable[[list[StateMessage]], _Answer | None],
    *,
    match: Literal["contains", "exact"] = "contains",
    zh_mode: bool = False,
) -> AsyncCritic:
    """Return a critic that checks the agent's reply against a known answer, ignoring case and punctuation.

    `expected` is the answer, a dict from a user message to its answer, or a quick function of the messages.
    Reasoning is ignored. Tool calls, unknown questions and mere mentions of the answer get no verdict.
    """
    if match not in ("contains", "exact"):
        raise InputError(f"match must be 'contains' or 'exact', not {match!r}.")
    if not (isinstance(expected, Mapping) or callable(expected)):
        _checked(expected)

    async def critic(messages: Iterable[Any]) -> Verdict | None:
        before, step = split_at_step(messages)
        if not step or calls_of(step[0]):
            return None
        questions = [message.content for message in reversed(before) if message.role == "user"]
        if isinstance(expected, Mapping):
            known = next((expected[question] for question in questions if question in expected), None)
        else:
            known = expected(before + step) if callable(expected) else expected
        if known is None:
            return None
        wanted, given = _checked(known), without_reasoning(step[0].content)
        if not _matches(wanted, given, match):
            return Verdict(False, 0.0, _fill("critic_expected_answer", zh_mode, answer=wanted))
        return Verdict(True, 1.0) if _is_asserted(wanted, given, "".join(questions[:1])) else None

    return critic


def combine(*critics: Critic) -> AsyncCritic:
    """Return a critic that runs these sync or async critics concurrently. A step is wrong if any says so.

    It gives the lowest score relative to its scale, and joins the comments. If a critic raises and no other
    finds the step wrong, the error is raised and the step stays unjudged.
    """
    if not critics or not all(map(callable, critics)):
        raise InputError("combine takes one or more critics: combine(tool_errors(), llm_judge(chat)).")

    async def critic(messages: Iterable[Any]) -> Verdict | None:
        history = parse(messages)
        answers: list[Verdict | None] = [None] * len(critics)
        faults: list[Exception] = []

        async def ask(number: int) -> None:
            try:
                answers[number] = await call_critic(critics[number], list(history))
            except Exception as error:  # noqa: BLE001 - a critic is the user's code
                faults.append(error)

        async with anyio.create_task_group() as group:
            for number in range(len(critics)):
                group.start_soon(ask, number)
        verdicts = [verdict for verdict in answers if verdict]
        wrong = [verdict for verdict in verdicts if succeeded(verdict) is False]
        if faults and not wrong:
            raise faults[0]
        for fault in faults:
            warn("One of the combined critics failed; another judged the step wrong.", fault)
        counted = wrong or verdicts  # Praise from the others would only blur a correction.
        correctness = False if wrong else any(map(succeeded, verdicts)) or None
        scored = [verdict for verdict in counted if verdict.score is not None]
        lowest = min(scored, key=lambda one: (one.score or 0) / (one.out_of or 1), default=Verdict())
        comments = dict.fromkeys(verdict.comment for verdict in counted if verdict.comment)
        return replace(lowest, correctness=correctness, comment=" ".join(comments)) if verdicts else None

    return critic


def split_at_step(messages: Iterable[Any]) -> tuple[list[StateMessage], list[StateMessage]]:
    """Split messages just before the last assistant message. Without one, the second list is empty."""
    history = list(parse(messages))
    start = max((at for at, one in enumerate(history) if one.role == "assistant"), default=len(history))
    return history[:start], history[start:]


def _exchanges(messages: Sequence[StateMessage], at: int = 0) -> list[tuple[ToolCall, ToolMessage]]:
    """Return a (tool call, result) pair for each tool call in `messages[at]` that has a result."""
    if not messages or not (calls := calls_of(messages[at])):
        return []
    following = takewhile(lambda message: message.role != "assistant", messages[at + 1 :])
    results = [message for message in following if isinstance(message, ToolMessage)]
    pairs = zip(pair_results(calls, results), results, strict=True)
    return [(calls[number], result) for number, result in pairs if number is not None]


def _key(call: ToolCall, result: ToolMessage) -> tuple[object, ...]:
    """Return a tool call's name, parsed arguments and result, for telling whether two calls are the same."""
    try:
        return call.name, json.loads(call.arguments), result.content
    except (ValueError, RecursionError):
        return call.name, call.arguments, result.content


def _checked(answer: object) -> str:
    if not isinstance(answer, _Answer) or not str(answer).strip():
        raise InputError(f"An expected answer must be text or a number, not {answer!r}.")
    return str(answer).strip()


def _matches(wanted: str, given: str, match: str) -> bool:
    if pieces := _pieces(wanted):
        wanted, given = f" {pieces} ", f" {_pieces(given)} "
    return wanted == given if match == "exact" else wanted in given


def _is_asserted(wanted: str, given: str, question: str) -> bool:
    """Whether the reply `given` offers `wanted` as its answer, and does not merely mention it.

    "not Lima" only mentions Lima, and "42 + 8 = 50" only mentions 42.
    """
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
    """Return the text's whole words and numbers, so that 42 matches 42.0 but neither 420, 4.2 nor -42."""
    pieces = (
        piece.replace(",", "") for piece in _PIECE.findall(unicodedata.normalize("NFKC", text).casefold())
    )
    return " ".join(piece.rstrip("0").rstrip(".") if "." in piece else piece for piece in pieces)
