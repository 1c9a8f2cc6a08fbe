"""Recognises the format of each value in a file, and hands the value to the reader of that format."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import MAX_MESSAGES
from taskmem._core.model.messages import calls_of
from taskmem._core.model.verdict import Verdict
from taskmem._transcripts import chat, claude_code, traces
from taskmem._transcripts.agent_logs import CodexLog, GeminiLog
from taskmem._transcripts.fields import field, headed, id_of, mapping, time_of, word
from taskmem._transcripts.finish import finished, shared_fields
from taskmem._transcripts.found import Exported, Found, Options, Run, Skipped
from taskmem._transcripts.grades import UnclearGradeError, is_bare, on_scale, scale_of
from taskmem._transcripts.messages import LISTS, is_message, messages_of, names_speaker, party_of
from taskmem._transcripts.spans import Span, spans_in, spans_within
from taskmem._transcripts.values import COLLECTIONS, ArrayEdge, values

MAX_FAULTS = 10_000
"""After so many unrecognised items in a row, the rest of a file is left out."""

UNKNOWN = Skipped(
    "no conversation was recognised. Expected messages, a row that holds them, a trace, an agent's log or a "
    "taskmem export. If a field holds the messages, name it with --messages-field."
)
_CUT_OFF = Skipped("the export is cut off after this line. Copy it again.")
_CURSOR = "Cursor's transcripts may hold no tool results, so their calls are stored as they are."
_CONVERSATION_IDS = (
    *("conversation_id", "session_id", "thread_id", "chat_id", "episode_id", "dialogue_id", "dialog_id"),
    *("conv_id", "ticket_id", "case_id", "conversation", "session", "thread"),
)
_ORDERS = ("turn", "turn_number", "turn_index", "index", "timestamp", "created_at", "sent_at")
_TRACE_COLUMNS = ({"run_type", "inputs"}, {"trace_id", "start_time"}, {"timestamp", "bookmarked"})
_USUAL = Options()


def read(pieces: Iterator[str], options: Options = _USUAL) -> Iterator[Found]:
    """Yield (line number, item) for each run, exported record or skipped part in a file's streamed text.

    Line 0 stands for the whole file.
    """
    try:
        yield from _with_scale(_read(pieces, options))
    except UnclearGradeError as error:
        yield 0, Skipped(str(error))


def _read(pieces: Iterator[str], options: Options) -> Iterator[Found]:
    def is_header(row: dict[str, Any]) -> bool:
        is_turn = len(row) > 1 and (is_message(row) or names_speaker(dict.fromkeys(row, "user")))
        is_trace = any(names <= row.keys() for names in _TRACE_COLUMNS)
        return is_turn or is_trace or chat.recognises(row, options)

    reader, records = _Reader(options, in_array=False), values(pieces, is_header)
    faults = 0
    for line, value in records:
        if isinstance(value, Skipped):
            yield line, value
        elif isinstance(value, ArrayEdge):
            yield from reader.finish(spoilt=value.spoilt)
            reader = _Reader(options, in_array=not reader.in_array)
        elif word(value, "format") == "taskmem":
            yield line, Exported(value, is_header=True)
            yield from _export(line, records)
        else:
            for found in _guarded(line, reader.read(line, value)):
                faults = faults + 1 if found[1] is UNKNOWN else 0
                yield found
        if faults > MAX_FAULTS:
            yield line, Skipped("too many items in a row are of no use, so the rest of the file is left out.")
            break
    yield from reader.finish()


def _export(last: int, records: Iterator[tuple[int, Any]]) -> Iterator[Found]:
    """Yield the records of a `taskmem export` file, and a `Skipped` if some are missing.

    `last` is the line number of the export's header, which has already been read.
    """
    count = 0
    for line, value in (record for record in records if not isinstance(record[1], ArrayEdge)):
        if word(value, "record") == "end":
            if isinstance(stated := value.get("count"), int) and (lost := stated - count) > 0:
                yield line, Skipped(f"the export has lost {lost:,} of its {stated:,} records. Copy it again.")
            return
        if is_header := word(value, "format") == "taskmem":
            yield last, _CUT_OFF
        yield line, value if isinstance(value, Skipped) else Exported(value, is_header)
        last, count = line, 0 if is_header else count + 1
    yield last, _CUT_OFF


def _with_scale(found: Iterable[Found]) -> Iterator[Found]:
    """Pass on a file's runs, adding the inferred scale (such as out of 5) to scores that state none.

    A 1 is the best score out of 1 and the worst out of 5, and only the whole file shows which is meant. So
    from the first such score on, items wait in a temporary file.
    """
    bare: set[Verdict] = set()
    with tempfile.SpooledTemporaryFile(16_000_000) as waiting:
        count = 0
        for line, item in found:
            if isinstance(item, Run):
                given = filter(None, (item.outcome, *item.verdicts.values()))
                bare.update(replace(verdict, comment=None) for verdict in given if is_bare(verdict))
            if bare:
                pickle.dump((line, item), waiting)
                count += 1
            else:
                yield line, item
        best = scale_of(bare)
        notes = [f"the scores are read as out of {best}. If they are not, give --out-of."] if best else []
        waiting.seek(0)
        for line, item in (pickle.load(waiting) for _ in range(count)):
            if isinstance(item, Run):
                verdicts = {step: on_scale(verdict, best) for step, verdict in item.verdicts.items()}
                outcome = item.outcome and on_scale(item.outcome, best)
                item = replace(item, outcome=outcome, verdicts=verdicts, notes=(*item.notes, *notes))
            yield line, item


def _guarded(
    line: int, items: Iterator[Run | Skipped], place: str = ""
) -> Iterator[tuple[int, Run | Skipped]]:
    """Yield each of `items` with the number `line`. If the iterator raises InputError, end with a `Skipped`.

    Its reason is `place`, such as "item 3: ", and the error. An error about an unclear grade stops the whole
    file.
    """
    try:
        yield from ((line, item) for item in items)
    except UnclearGradeError:
        raise
    except InputError as error:
        yield line, Skipped(f"{place}{error}")


class _Reader:
    """Turns the JSON values of a file, or of one array in it, into runs.

    Values that are only part of a run, such as single messages and spans, are held until `finish`.
    """

    def __init__(self, options: Options, *, in_array: bool) -> None:
        self._options, self.in_array = options, in_array
        self._claude, self._codex, self._gemini = claude_code.Log(), CodexLog(), GeminiLog()
        self._traces: dict[str, tuple[int, dict[str, Span]]] = {}
        self._chats: dict[str | None, tuple[int, list[Any]]] = {}
        self._latest_chat: str | None = None

    def read(self, line: int, value: Any, *, outermost: bool = True) -> Iterator[Run | Skipped]:
        """Yield the runs in one JSON value. Part of a run, such as a trace's span, is held for `finish`."""
        options, row = self._options, headed(value)
        may_be_traced = not options.messages and row.keys().isdisjoint(LISTS) and not chat.is_atif(row)
        if may_be_traced and (spans := spans_in(row)):
            self._keep_spans(line, spans)
        elif outermost and self._keep_entry(line, value, row):
            return
        elif outermost and (rows := _rows_in(row, options)):
            for number, one in enumerate(rows, 1):
                found = _guarded(line, self.read(line, one, outermost=False), f"item {number}: ")
                yield from (item for _, item in found)
        elif may_be_traced and (spans := list(spans_within(value))):
            self._keep_spans(line, spans)
        elif isinstance(value, list):
            yield finished(Run(messages_of(value, options.agent)), {}, options, items=value)
        else:
            yield from chat.read(value, options) if chat.recognises(row, options) else [UNKNOWN]

    def finish(self, *, spoilt: bool = False) -> Iterator[Found]:
        """Yield the runs made of the messages, log entries and spans that `read` held back.

        `spoilt` says that their JSON array was broken, so the single messages are dropped.
        """
        options = self._options
        for name, (line, messages) in ({} if spoilt else self._chats).items():
            for own, rows in ({name: messages} if name else _by_own_id(messages)).items():
                yield from _guarded(line, _chat(own, _oldest_first(rows), options))
        for line, run in self._claude.runs():
            yield from _guarded(line, (finished(one, {}, options) for one in [run]))
        for line, row in (*self._codex.rows, *self._gemini.rows):
            yield from _guarded(line, chat.read(row, options))
        for trace, (line, spans) in self._traces.items():
            yield from _guarded(line, traces.read(trace, spans, options), f"trace {trace[:64]}: ")

    def _keep_spans(self, line: int, spans: list[Span]) -> None:
        for span in spans:
            known = self._traces.setdefault(span.trace, (line, {}))[1]
            if known.setdefault(span.id, span) is not span:
                known[span.id].add(span)

    def _keep_entry(self, line: int, value: Any, row: dict[str, Any]) -> bool:
        """Hold a value until `finish` and return True, if it is one message or a coding agent's log line."""
        entry, options = mapping(value), self._options
        if options.messages or options.request or options.reply:
            return False
        if self._gemini.take(line, entry):
            return True
        # A table of messages may name the column of its ids `conversation`.
        others = {name: cell for name, cell in row.items() if name != "conversation" or not is_message(row)}
        if "content" not in row and not is_message({"type": row.get("type")}) and chat.recognises(others):
            return False  # A whole run may also have a column for a role, a source, a type or a session.
        if self._claude.take(line, entry) or self._codex.take(line, entry):
            return True
        # An item of an unknown type belongs to the messages or the session's header before it.
        follows = word(row, "type") and (None in self._chats or row["type"] == "session")
        if not is_message(value):
            if not (is_message(row) or (follows and not chat.recognises(row))):
                return False
            # A heading such as `Rating (1-5)` is kept, for its scale.
            value = {**row, **{name: cell for name, cell in entry.items() if "(" in name}}
        if not (self.in_array or options.agent or names_speaker(value)) and is_message(value):
            messages_of([value])  # With a message on each line, a bad one costs only its line.
        ids = [field(row, options.id)] if options.id else map(row.get, _CONVERSATION_IDS)
        given = next((one for one in ids if isinstance(one, str | int | float)), None)
        if given != "":  # A spreadsheet may give the id only in a conversation's first row.
            self._latest_chat = id_of(given)
        messages = self._chats.setdefault(self._latest_chat, (line, []))[1]
        if len(messages) <= MAX_MESSAGES:
            messages.append(value)
        return True


def _chat(name: str | None, items: list[Any], options: Options) -> Iterator[Run]:
    """Yield one run, with the id `name`, made of messages that a file listed as separate lines or rows."""
    if not name:  # A field that looks like a grade may then be a single message's.
        options = replace(options, graded=True)
    run = Run(messages_of(items, options.agent), id_of(name))
    is_cursor = any("role" in item and mapping(item.get("message")) for item in map(mapping, items))
    if is_cursor and any(map(calls_of, run.messages)):
        options, run = replace(options, as_is=True), replace(run, notes=[_CURSOR])
    yield finished(run, shared_fields(items, options), options, items=items)


def _rows_in(row: dict[str, Any], options: Options) -> list[Any]:
    """Return the runs in a JSON object that only wraps them, such as `{"simulations": [...]}`, or `[]`."""
    if "messages" in row or "traj" in row or (options.messages and chat.recognises(row, options)):
        return []
    lists = [one for one in row.values() if isinstance(one, list)]
    for rows in (*(row.get(name) for name in (*COLLECTIONS, "conversations")), *lists[: len(lists) == 1]):
        if isinstance(rows, list) and rows and not is_message(head := rows[0]):
            is_chat = isinstance(head, list) and any(map(is_message, head[:1]))
            if is_chat or chat.recognises(headed(head), options):
                return rows
    return []


def _oldest_first(rows: list[Any]) -> list[Any]:
    """Reverse a conversation's messages if their times or numbers show that the newest comes first."""
    name = next((name for name in _ORDERS if field(rows[0], name) not in (None, "")), "")
    times = [time_of(field(row, name)) for row in rows]
    is_reversed = times[0] > times[-1] and times == sorted(times, reverse=True)
    return rows[::-1] if is_reversed and field(rows[-1], name) not in (None, "") else rows


def _by_own_id(rows: list[Any]) -> dict[str | None, list[Any]]:
    """Split messages into conversations by their `id` field, if that names a conversation and not a message.

    It does if a user's and an assistant's message share an id. Otherwise all go under the key None.
    """
    groups: dict[str | None, list[Any]] = {}
    name = None
    for row in rows:
        given = field(row, "id")
        name = str(given) if isinstance(given, str | int) and given != "" else name
        groups.setdefault(name, []).append(row)
    parties = ({party_of(row) for row in group if field(row, "id")} for group in groups.values())
    is_shared = any({"user", "assistant"} <= one for one in parties)
    return groups if is_shared and None not in groups else {None: rows}
