"""Calls that a model wrote into its reply as text, and results that came back as a user's text."""

import re
from dataclasses import replace

from taskmem._core.history.parts import call_in
from taskmem._core.model.messages import AssistantMessage, ToolCall, ToolMessage
from taskmem._transcripts.fields import decoded, mapping, word

_RESULT = r"(?:(?:tool|function|execution)[ _](?:call[ _])?)?(?:result|response|output|observation)s?"
_CLINE_LABEL = re.compile(r"^\[(\w+)(?: .*)?\] Result:", re.MULTILINE)
_LABELS = (
    _CLINE_LABEL,
    re.compile(rf"<({_RESULT})(?: [^<>]{{0,200}})?>", re.IGNORECASE),
    re.compile(rf"^\[?({_RESULT})\b[^:\]\n]{{0,80}}(?:\]?:|\])", re.IGNORECASE | re.MULTILINE),
)
_ARGUMENT = re.compile(r"^ *<(\w+)>(.*?)(?:</\1>|\Z)", re.DOTALL | re.MULTILINE)


def with_calls(reply: AssistantMessage, answer: str) -> AssistantMessage:
    """The reply with the calls in its `<tool_call>` tags, or in the tag that Cline's `answer` names."""
    words, *tagged = (part.partition("</tool_call>") for part in reply.content.split("<tool_call>"))
    if tagged and all(groups := [calls_in(part[0]) for part in tagged]):
        said = "".join([*words, *(part[2] for part in tagged)]).strip()
        return replace(reply, content=said, tool_calls=tuple(call for group in groups for call in group))
    if (named := _CLINE_LABEL.match(answer)) and (parts := reply.content.partition(f"<{named[1]}>"))[1]:
        arguments = {name: value.strip() for name, value in _ARGUMENT.findall(parts[2])}
        call = call_in({"name": named[1], "arguments": arguments})
        return replace(reply, content=parts[0].strip(), tool_calls=(call,))
    return reply


def calls_in(body: object) -> list[ToolCall]:
    """The calls that a JSON object or array spells."""
    calls = found if isinstance(found := decoded(body), list) else [found]
    return [call_in(call) for call in calls if word(mapping(call).get("function", call), "name")]


def results_in(answer: str, reply: AssistantMessage) -> list[ToolMessage]:
    """The results of the reply's calls, if the answer opens with a label such as `Observation:`."""
    answer = answer.partition("<environment_details>")[0].strip()
    label = next((pattern for pattern in _LABELS if pattern.match(answer)), None)
    pieces = label.split(answer, maxsplit=len(reply.tool_calls)) if label else []
    labelled = zip(reply.tool_calls, pieces[1::2], pieces[2::2], strict=False)
    return [
        ToolMessage(said.strip().removesuffix(f"</{tag}>").strip(), call.id) for call, tag, said in labelled
    ]
