"""Recognises the values of a file and hands each to the reader of its format."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from taskmem._core.errors import InputError
from taskmem._core.history.parse import MAX_MESSAGES
from taskmem._core.history.values import first
from taskmem._core.model.verdict import Verdict
from taskmem._transcripts import atif, bodies, chat, claude_code, codex, inspect_logs, speakers, traces
from taskmem._transcripts.bodies import is_message
from taskmem._transcripts.fields import field, headed, id_of, mapping, time_of, word
from taskmem._transcripts.found import Exported, Options, Run, Skipped
from taskmem._transcripts.grades import (
    Score,
    UnclearGradeError,
    finished,
    grade,
    outcome_of,
    score_in,
    scored,
)
from taskmem._transcripts.spans import spans_in
from taskmem._transcripts.tables import records
from taskmem._transcripts.values import COLLECTIONS, Edge

Found: TypeAlias = tuple[int, Run | Exported | Skipped]

MAX_FAULTS = 10_000
"""How many items of an array may be unrecognised in a row."""

UNKNOWN = Skipped(
    "no conversation was recognised. Expected messages, a row that holds them, a trace, an agent's log or a "
    "taskmem export. If a field holds the messages, name it with --messages-field."
)
_CONVERSATION_IDS = (
    *("conversation_id", "session_id", "thread_id", "chat_id", "episode_id", "dialogue_id", "dialog_id"),
    *("conv_id", "ticket_id", "case_id", "conversation", "session", "thread"),
)
_ORDERS = ("turn", "turn_number", "turn_index", "index", "timestamp", "created_at", "sent_at")
_GRADED_IDS = ("trace_id", "run_id", "episode_id", "id", "instance_id", "session_id", "conversation_id")
_TRACE_COLUMNS = (("run_type", "inputs"), ("trace_id", "start_time"), ("timestamp", "bookmarked"))
_NO_IDS = "it has no column of ids. Name one with --id-field."
_USUAL = Options()


def read(pieces: Iterator[str], options: Options = _USUAL) -> Iterator[Found]:
    """What a text holds, each with the line where it starts."""
    logs = _Logs(options)
    exported = in_array = False

    def is_header(row: dict[str, Any]) -> bool:
        is_turn = len(row) > 1 and (is_message(row) or speakers.recognises(dict.fromkeys(row, "user")))
        return (
            is_turn
            or chat.recognises(row, options)
            or any(set(names) <= set(row) for names in _TRACE_COLUMNS)
        )

    def hopeless() -> bool:
        return faults > MAX_FAULTS or logs.overfull

    line = faults = 0
    try:
        for line, value in records(pieces, is_header, hopeless):
            if isinstance(value, Skipped):
                yield line, value
            elif isinstance(value, Edge):
                in_array, faults = not in_array, 0
                yield from logs.finish(spoilt=value.spoilt)
            elif (entry := Exported(value)).is_header or exported:
                exported = not entry.is_end
                yield line, entry
            else:
                for found in _value(line, value, logs, in_array):
                    faults = faults + 1 if found == UNKNOWN else 0
                    yield line, found
        yield from logs.finish()
    except UnclearGradeError as error:
        yield line, Skipped(str(error))


def read_grades(pieces: Iterator[str], options: Options) -> dict[str, Verdict]:
    """A file of grades by the id of their run: rows, named scores, or one object that maps ids to grades."""
    grades: dict[str, Verdict | None] = {}
    scores: dict[str, list[Score]] = {}

    def id_in(row: dict[str, Any]) -> Any:
        return first({**row, "": field(row, options.id or "")}, "", *_GRADED_IDS)

    for line, value in records(pieces, lambda row: len(row) > 1 and id_in(row) is not None):
        try:
            if isinstance(value, Skipped) and value.bad:
                raise InputError(value.reason if "--request-field" not in value.reason else _NO_IDS)
            whole = mapping(value)
            gathered = first(whole, *COLLECTIONS, "grades", "scores")
            for given in map(mapping, gathered) if isinstance(gathered, list) else [whole]:
                if (name := id_of(id_in(row := headed(given)))) is None:
                    grades.update(_by_id(given, options))
                elif ("trace_id" in row or "run_id" in row) and (score := score_in(row)):
                    scores.setdefault(name, []).append(score)
                else:
                    grades[name] = outcome_of(given, options)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    grades.update({name: scored(listed, options) for name, listed in scores.items()})
    return {name: verdict for name, verdict in grades.items() if verdict}


def _by_id(given: Any, options: Options) -> dict[str, Verdict | None]:
    if isinstance(given.get("resolved_ids"), list):  # SWE-bench's report.
        lists = ((won, given.get(key)) for won, key in ((False, "unresolved_ids"), (True, "resolved_ids")))
        return {str(name): Verdict(won) for won, names in lists if isinstance(names, list) for name in names}
    return {
        name.strip(): outcome_of(one, options)
        if isinstance(one, dict)
        else grade(one, f"the grade of {name!r:.40}")
        for name, one in given.items()
    }


def _value(
    line: int, value: Any, logs: "_Logs", in_array: bool, *, outermost: bool = True
) -> Iterator[Run | Skipped]:
    """The runs in a value, unless it is part of one that `logs` will finish."""
    options, row = logs.options, headed(mapping(value))
    try:
        if (spans := None if options.messages else spans_in(row)) is not None:
            logs.traces.feed(line, spans)
        elif outermost and logs.take(line, value, row, in_array):
            return
        elif isinstance(value, list):
            yield finished(Run(bodies.messages_of(value, options.agent)), {}, options)
        elif atif.recognises(row):
            yield from atif.read(row, options)
        elif inspect_logs.recognises(row):
            yield from inspect_logs.read(row, options)
        elif outermost and (rows := _rows(row, options)):
            for number, one in enumerate(rows, 1):
                for found in _value(line, one, logs, in_array, outermost=False):
                    yield Skipped(f"item {number}: {found.reason}") if isinstance(found, Skipped) else found
        elif chat.recognises(row, options) and not (_holds_messages(row) and not options.messages):
            yield from chat.read(value, options)
        elif name := _holds_messages(row):
            yield from chat.read(value, replace(options, messages=name))
        else:
            yield UNKNOWN
    except UnclearGradeError:
        raise
    except InputError as error:
        yield Skipped(str(error))


def _rows(row: dict[str, Any], options: Options) -> list[Any]:
    """The runs in an object that only gathers them."""
    if "messages" in row or "traj" in row or (options.messages and chat.recognises(row, options)):
        return []
    lists = [one for one in row.values() if isinstance(one, list)]
    for rows in (*(row.get(name) for name in (*COLLECTIONS, "conversations")), *lists[: len(lists) == 1]):
        if isinstance(rows, list) and rows and not is_message(head := rows[0]):
            one = headed(mapping(head))
            if chat.recognises(one, options) or atif.recognises(one) or spans_in(one) is not None:
                return rows
            if isinstance(head, list) and head and is_message(head[0]):
                return rows
    return []


def _holds_messages(row: dict[str, Any]) -> str | None:
    """The one field of an unusual name that lists messages."""
    if any(name in row for name in (*bodies.LISTS, "input", "output", "choices", "prompt", "completion")):
        return None
    names = [name for name, one in row.items() if isinstance(one, list) and one and is_message(one[0])]
    return names[0] if len(names) == 1 else None


def _is_example(row: dict[str, Any]) -> bool:
    """A table of messages may name the column of its ids `conversation`."""
    return chat.recognises({k: v for k, v in row.items() if k != "conversation" or not is_message(row)})


def _oldest_first(rows: list[Any]) -> list[Any]:
    """An export may list a conversation's messages from the newest back."""
    ends = [headed(mapping(row)) for row in (rows[0], rows[-1])]
    name = next((name for name in _ORDERS if all(name in end for end in ends)), None)
    if name is None or not time_of(ends[0][name]) > time_of(ends[1][name]) or ends[1][name] in ("", None):
        return rows
    times = [time_of(field(row, name)) for row in rows]
    return rows[::-1] if times == sorted(times, reverse=True) else rows


def _by_own_id(rows: list[Any]) -> dict[str | None, list[Any]]:
    """A plain `id` is a message's, unless two speakers share one. Then it is their conversation's."""
    groups: dict[str | None, list[Any]] = {}
    name = None
    for row in rows:
        given = field(mapping(row), "id")
        name = str(given) if isinstance(given, str | int) and given != "" else name
        groups.setdefault(name, []).append(row)
    marked = ([row for row in group if field(mapping(row), "id")] for group in groups.values())
    return groups if None not in groups and any(map(speakers.is_dialogue, marked)) else {None: rows}


class _Logs:
    """Gathers the values that are only part of a conversation."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._reset()

    def _reset(self) -> None:
        self._claude, self._codex, self.traces = claude_code.Log(), codex.Log(), traces.Log()
        self._chats: dict[str | None, tuple[int, list[Any]]] = {}
        self._latest: str | None = None

    @property
    def overfull(self) -> bool:
        return len(self._chats.get(None, (0, []))[1]) > MAX_MESSAGES

    def take(self, line: int, value: Any, row: dict[str, Any], in_array: bool) -> bool:
        entry, options = mapping(value), self.options
        if options.messages or options.request or options.reply:
            return False
        if "content" not in row and not is_message({"type": row.get("type")}) and _is_example(row):
            return False  # It may have a column for a role, a source, a type or a session.
        if claude_code.recognises(entry):
            self._claude.feed(line, entry)
        elif codex.recognises(entry) or (self._codex.bare and is_message(entry)):
            self._codex.feed(line, entry)
        elif is_message(value) or (is_message(row) and (value := row)) or self._is_among_messages(row):
            # With a message on each line, a fault costs only its line. Named speakers need the whole chat.
            if not in_array and not options.agent and not speakers.recognises(value) and is_message(value):
                bodies.messages_of([value])
            messages = self._chats.setdefault(self._conversation_of(row), (line, []))[1]
            if len(messages) <= MAX_MESSAGES:
                messages.append(value)
        else:
            return False
        return True

    def _conversation_of(self, row: dict[str, Any]) -> str | None:
        """A spreadsheet may give the id in a conversation's first row only."""
        named = (field(row, self.options.id),) if self.options.id else map(row.get, _CONVERSATION_IDS)
        given = next((one for one in named if isinstance(one, str | int | float)), None)
        self._latest = self._latest if given == "" else id_of(given)
        return self._latest

    def _is_among_messages(self, row: dict[str, Any]) -> bool:
        """An item of a type that we don't know, after messages, belongs to them."""
        return None in self._chats and bool(word(row, "type")) and not chat.recognises(row)

    def finish(self, *, spoilt: bool = False) -> Iterator[Found]:
        claude, rollouts, traced, chats = self._claude, self._codex, self.traces, self._chats
        self._reset()
        for name, (line, messages) in chats.items():
            if len(messages) > MAX_MESSAGES:
                yield (
                    line,
                    Skipped(f"it is past the limit of {MAX_MESSAGES:,} messages. Split it into episodes."),
                )
            elif not spoilt:
                for own, rows in ({name: messages} if name else _by_own_id(messages)).items():
                    yield line, self._finished(own, _oldest_first(rows))
        for line, found in (*claude.runs(), *rollouts.runs()):
            yield (
                line,
                self._finished(found.id, found.messages, read=False) if isinstance(found, Run) else found,
            )
        yield from traced.runs(self.options)

    def _finished(self, name: str | None, items: Any, *, read: bool = True) -> Run | Skipped:
        """A table with a row for each message repeats the conversation's fields, or gives them once."""
        options = self.options
        row = {k: v for item in items if read for k, v in mapping(item).items() if v not in (None, "")}
        try:
            run = Run(bodies.messages_of(items, options.agent), id_of(name)) if read else Run(items, name)
            return finished(run, row, options if name or options.outcome else replace(options, outcome=""))
        except UnclearGradeError:
            raise
        except InputError as error:
            return Skipped(str(error))
