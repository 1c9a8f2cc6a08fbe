"""Recognises the values of a file and hands each to the reader of its format."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import MAX_MESSAGES
from taskmem._core.model.messages import calls_of
from taskmem._transcripts import atif, chat, claude_code, codex, gemini_cli, inspect_logs, speakers, traces
from taskmem._transcripts.bodies import LISTS, is_message, messages_of
from taskmem._transcripts.fields import field, headed, id_of, mapping, time_of, word
from taskmem._transcripts.finish import finished
from taskmem._transcripts.found import Exported, Found, Options, Run, Skipped
from taskmem._transcripts.grades import UnclearGradeError
from taskmem._transcripts.ratings import shared_fields
from taskmem._transcripts.scales import with_scale
from taskmem._transcripts.spans import Span, spans_in, spans_within
from taskmem._transcripts.tables import records
from taskmem._transcripts.values import COLLECTIONS, Edge

MAX_FAULTS = 10_000
"""After so many unrecognised items in a row, the rest of a file is left out."""

UNKNOWN = Skipped(
    "no conversation was recognised. Expected messages, a row that holds them, a trace, an agent's log or a "
    "taskmem export. If a field holds the messages, name it with --messages-field."
)
_CONVERSATION_IDS = (
    *("conversation_id", "session_id", "thread_id", "chat_id", "episode_id", "dialogue_id", "dialog_id"),
    *("conv_id", "ticket_id", "case_id", "conversation", "session", "thread"),
)
_ORDERS = ("turn", "turn_number", "turn_index", "index", "timestamp", "created_at", "sent_at")
_TRACE_COLUMNS = (("run_type", "inputs"), ("trace_id", "start_time"), ("timestamp", "bookmarked"))
_CURSOR = "Cursor's transcripts may hold no tool results, so their calls are stored as they are."
_USUAL = Options()


def read(pieces: Iterator[str], options: Options = _USUAL) -> Iterator[Found]:
    """What a text holds, each with the line where it starts. Line 0 stands for the whole text."""
    try:
        yield from with_scale(_read(pieces, options))
    except UnclearGradeError as error:
        yield 0, Skipped(str(error))


def _read(pieces: Iterator[str], options: Options) -> Iterator[Found]:
    def is_header(row: dict[str, Any]) -> bool:
        is_turn = len(row) > 1 and (is_message(row) or speakers.recognises(dict.fromkeys(row, "user")))
        is_trace = any(set(names) <= set(row) for names in _TRACE_COLUMNS)
        return is_turn or is_trace or chat.recognises(row, options)

    logs = _Logs(options)
    exported = in_array = False
    faults = 0
    for line, value in records(pieces, is_header):
        if isinstance(value, Skipped):
            yield line, value
        elif isinstance(value, Edge):
            in_array = not in_array
            yield from logs.finish(spoilt=value.spoilt)
            logs = _Logs(options)
        elif (entry := Exported(value)).is_header or exported:
            exported = not entry.is_end
            yield line, entry
        else:
            for found in _guarded(line, _value(line, value, logs, in_array)):
                faults = faults + 1 if found[1] == UNKNOWN else 0
                yield found
        if faults > MAX_FAULTS:
            yield line, Skipped("too many items in a row are of no use, so the rest of the file is left out.")
            break
    yield from logs.finish()


def _guarded(
    line: int, reader: Iterator[Run | Skipped], place: str = ""
) -> Iterator[tuple[int, Run | Skipped]]:
    """What a reader gives. A fault costs only what it was reading, but an unclear grade stops the file."""
    try:
        yield from ((line, found) for found in reader)
    except UnclearGradeError:
        raise
    except InputError as error:
        yield line, Skipped(f"{place}{error}")


def _value(
    line: int, value: Any, logs: "_Logs", in_array: bool, *, outermost: bool = True
) -> Iterator[Run | Skipped]:
    """The runs in a value, unless it is part of one that `logs` will finish."""
    options, row = logs.options, headed(mapping(value))
    may_be_traced = not options.messages and row.keys().isdisjoint(LISTS)
    if may_be_traced and (spans := spans_in(row)):
        logs.take_spans(line, spans)
    elif outermost and logs.take(line, value, row, in_array):
        return
    elif atif.recognises(row):
        yield from atif.read(row, options)
    elif inspect_logs.recognises(row):
        yield from inspect_logs.read(row, options)
    elif outermost and (rows := _rows(row, options)):
        for number, one in enumerate(rows, 1):
            reader = _value(line, one, logs, in_array, outermost=False)
            yield from (found for _, found in _guarded(line, reader, f"item {number}: "))
    elif may_be_traced and (spans := list(spans_within(value))):
        logs.take_spans(line, spans)
    elif isinstance(value, list):
        yield finished(Run(messages_of(value, options.agent)), {}, options, items=value)
    elif chat.recognises(row, options):
        yield from chat.read(value, options)
    else:
        yield UNKNOWN


def _rows(row: dict[str, Any], options: Options) -> list[Any]:
    """The runs in an object that only gathers them."""
    if "messages" in row or "traj" in row or (options.messages and chat.recognises(row, options)):
        return []
    lists = [one for one in row.values() if isinstance(one, list)]
    for rows in (*(row.get(name) for name in (*COLLECTIONS, "conversations")), *lists[: len(lists) == 1]):
        if isinstance(rows, list) and rows and not is_message(head := rows[0]):
            one, is_chat = headed(mapping(head)), isinstance(head, list) and any(map(is_message, head[:1]))
            if is_chat or chat.recognises(one, options) or atif.recognises(one):
                return rows
    return []


def _oldest_first(rows: list[Any]) -> list[Any]:
    """An export may list a conversation's messages from the newest back."""
    name = next((name for name in _ORDERS if field(rows[0], name) not in (None, "")), "")
    times = [time_of(field(row, name)) for row in rows]
    is_reversed = times[0] > times[-1] and times == sorted(times, reverse=True)
    return rows[::-1] if is_reversed and field(rows[-1], name) not in (None, "") else rows


def _by_own_id(rows: list[Any]) -> dict[str | None, list[Any]]:
    """A plain `id` is a message's, unless two speakers share one. Then it is their conversation's."""
    groups: dict[str | None, list[Any]] = {}
    name = None
    for row in rows:
        given = field(mapping(row), "id")
        name = str(given) if isinstance(given, str | int) and given != "" else name
        groups.setdefault(name, []).append(row)
    parties = ({speakers.party_of(row) for row in group if field(row, "id")} for group in groups.values())
    is_shared = any({"user", "assistant"} <= one for one in parties)
    return groups if is_shared and None not in groups else {None: rows}


class _Logs:
    """Gathers the values that are only part of a conversation."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._claude, self._codex, self._gemini = claude_code.Log(), codex.Log(), gemini_cli.Log()
        self._traces: dict[str, tuple[int, dict[str, Span]]] = {}
        self._chats: dict[str | None, tuple[int, list[Any]]] = {}
        self._latest: str | None = None

    def take_spans(self, line: int, spans: list[Span]) -> None:
        """The spans of a trace may come in any order, and several records may tell of one span."""
        for span in spans:
            known = self._traces.setdefault(span.trace, (line, {}))[1]
            if known.setdefault(span.id, span) is not span:
                known[span.id].add(span)

    def take(self, line: int, value: Any, row: dict[str, Any], in_array: bool) -> bool:
        entry, options = mapping(value), self.options
        if options.messages or options.request or options.reply:
            return False
        if self._gemini.take(line, entry):
            return True
        # A table of messages may name the column of its ids `conversation`.
        others = {name: cell for name, cell in row.items() if name != "conversation" or not is_message(row)}
        if "content" not in row and not is_message({"type": row.get("type")}) and chat.recognises(others):
            return False  # It may have a column for a role, a source, a type or a session.
        if claude_code.recognises(entry):
            self._claude.feed(line, entry)
        elif self._codex.take(line, entry):
            pass
        elif is_message(value) or is_message(row) or self._is_among_messages(row):
            if not is_message(value):  # A heading such as `Rating (1-5)` is kept, for its scale.
                value = {**row, **{name: cell for name, cell in entry.items() if "(" in name}}
            # With a message on each line, a fault costs only its line. Named speakers need the whole chat.
            if not in_array and not options.agent and not speakers.recognises(value) and is_message(value):
                messages_of([value])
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
        """An item of a type that we don't know, after messages or a session's header, belongs to them."""
        has_begun = None in self._chats or row.get("type") == "session"
        return has_begun and bool(word(row, "type")) and not chat.recognises(row)

    def finish(self, *, spoilt: bool = False) -> Iterator[Found]:
        options = self.options
        for name, (line, messages) in ({} if spoilt else self._chats).items():
            for own, rows in ({name: messages} if name else _by_own_id(messages)).items():
                yield from _guarded(line, self._chat(own, _oldest_first(rows)))
        for line, run in self._claude.runs():
            yield from _guarded(line, (finished(one, {}, options) for one in [run]))
        for line, row in (*self._codex.rows(), *self._gemini.rows()):
            yield from _guarded(line, chat.read(row, options))
        for trace, (line, spans) in self._traces.items():
            yield from _guarded(line, traces.read(trace, spans, options), f"trace {trace[:64]}: ")

    def _chat(self, name: str | None, items: list[Any]) -> Iterator[Run]:
        """The run of messages that came one by one."""
        options = (
            self.options if name else replace(self.options, graded=True)
        )  # Any field may be a message's.
        run = Run(messages_of(items, options.agent), id_of(name))
        is_cursor = any("role" in item and mapping(item.get("message")) for item in map(mapping, items))
        if is_cursor and any(map(calls_of, run.messages)):
            options, run = replace(options, as_is=True), replace(run, notes=[_CURSOR])
        yield finished(run, shared_fields(items, options), options, items=items)
