"""The Agent Trajectory Interchange Format, versions 1.x."""

from collections.abc import Iterator, Mapping
from typing import Any

from taskmem._core.errors import InputError
from taskmem._core.history.parse import parse
from taskmem._transcripts.fields import field, id_of, listed, mapping, word
from taskmem._transcripts.finish import finished
from taskmem._transcripts.found import Options, Run


def recognises(row: Mapping[str, Any]) -> bool:
    return word(row, "schema_version").upper().startswith("ATIF")


def read(row: Mapping[str, Any], options: Options) -> Iterator[Run]:
    """The trajectory, then each subagent's as a run of its own."""
    if not word(row, "schema_version").upper().startswith("ATIF-V1"):
        raise InputError("only versions 1.x of ATIF can be read. Export the trajectory in one of those.")
    waiting = [(row, id_of(row.get("session_id")))]
    while waiting:
        trajectory, within = waiting.pop()
        # A session id is shared by the parts of a run, and a trajectory id is unique only among siblings.
        name = "/".join(filter(None, (within, id_of(trajectory.get("trajectory_id")))))
        items = [item for step in listed(trajectory.get("steps"), "steps") for item in _items(mapping(step))]
        # A subagent works for the same user, but its parent's outcome is not its own.
        whose = {} if trajectory is row or not options.user else {options.user: field(row, options.user)}
        yield finished(Run(parse(items), id_of(name)), {**trajectory, **whose}, options)
        children = listed(trajectory.get("subagent_trajectories"), "subagent_trajectories")
        waiting += [(mapping(child), name) for child in reversed(children)]


def _items(step: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    source = step.get("source")
    results = [mapping(one) for one in listed(mapping(step.get("observation")).get("results"), "results")]
    if source in ("system", "user"):
        yield {"role": source, "content": step.get("message")}
        yield from ({"role": source, "content": one["content"]} for one in results if one.get("content"))
    elif source == "agent":
        calls = listed(step.get("tool_calls"), "tool_calls")
        yield {"role": "assistant", "content": step.get("message"), "tool_calls": calls}
        for result in results:
            content = result.get("content")
            if content is None and result.get("subagent_trajectory_ref"):
                content = "[handed to a subagent]"
            yield {"role": "tool", "content": content, "tool_call_id": result.get("source_call_id")}
    else:
        raise InputError("an ATIF step needs a source of system, user or agent.")
