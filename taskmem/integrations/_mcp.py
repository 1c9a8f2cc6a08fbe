"""A memory as the tools of an MCP server. Each tool's docstring is what the agent reads about it."""

import inspect
import uuid
from importlib.metadata import version
from typing import Annotated, Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel, BeforeValidator, Field

from taskmem._core.errors import InputError, TaskMemError
from taskmem._core.model.messages import AssistantMessage, StateMessage, ToolMessage, UserMessage
from taskmem._core.model.records import NoteKind, Provenance, note_kind
from taskmem._core.model.verdict import Verdict
from taskmem._memory import TaskMem

_MOST_CHARS = 1_000_000
_MOST_SERVED = 1000
_TOOLS = ("recall", "record_attempt", "feedback", "remember", "forget")
_INSTRUCTIONS = (
    "A memory of past attempts and notes. Call recall before starting on a task or after an error. "
    "Call record_attempt when something worked or failed in a way worth knowing next time, and remember "
    "when the user states a lasting preference, fact or decision."
)

_Correctness = Annotated[bool | None, Field(description="Whether it went well. Leave out if not known yet.")]
_Score = Annotated[float | None, Field(description="From 0 to 1; higher is better.")]
_Comment = Annotated[str, Field(description="Why, and what to do next time.")]


class Attempt(BaseModel):
    episode_id: str
    step_ids: list[str]


class Remembered(BaseModel):
    id: str


class _Tools:
    def __init__(self, memory: TaskMem) -> None:
        self._memory = memory

    async def recall(
        self,
        query: Annotated[str, Field(description="The task or error at hand. Empty for the standing notes.")],
        budget: Annotated[int | None, Field(description="The most tokens that the answer may take.")] = None,
    ) -> str:
        """Get rules and quotes from similar past runs, and relevant notes. Each line ends with its id."""
        found = await self._memory.recall(query, budget=budget)
        return found.text or "Nothing relevant is stored, or none of it fits the budget."

    async def record_attempt(
        self,
        task: Annotated[str, Field(description="The task or error, in the words used for recall.")],
        action: Annotated[str, Field(description="What was done: the command, edit or answer.")],
        result: Annotated[str, Field(description="What came of it.")] = "",
        correctness: _Correctness = None,
        score: _Score = None,
        comment: _Comment = "",
        episode_id: Annotated[str, Field(description="An earlier attempt's, to continue that run.")] = "",
        served: Annotated[list[str] | None, Field(description="Ids of the items recalled for it.")] = None,
    ) -> Attempt:
        """Store what was tried and how it went, so that a later recall can learn from it."""
        if not task.strip() or not action.strip():
            raise InputError("An attempt needs both its task and its action.")
        messages: list[StateMessage] = [UserMessage(task), AssistantMessage(action)]
        recorded = await self._memory.add_messages(
            [*messages, ToolMessage(result)] if result else messages,
            verdict=Verdict(correctness, score, comment),
            episode_id=episode_id or None,
            served=served,
        )
        return Attempt(episode_id=recorded.episode_id, step_ids=recorded.step_ids)

    async def feedback(
        self,
        episode_id: Annotated[str, Field(description="From record_attempt, or an id that recall showed.")],
        correctness: _Correctness = None,
        score: _Score = None,
        comment: _Comment = "",
    ) -> str:
        """Say how a run turned out, which credits or blames what it recalled; or whether one item helped."""
        verdict, name = Verdict(correctness, score, comment), episode_id.strip("[] ")
        if not await self._memory.get(name):
            await self._memory.feedback(episode_id, verdict)
            return "The outcome is stored."
        # Credit the item through a new run, so that the run that it came from keeps its own outcome.
        if correctness is None and score is None:
            raise InputError("Say with correctness whether the item helped.")
        use = [UserMessage(f"Feedback on {name}")]
        await self._memory.add_messages(use, outcome=verdict, served=[name], episode_id=uuid.uuid4().hex)
        return "It is counted. To change what recall says, use record_attempt, or remember with replaces."

    async def remember(
        self,
        text: Annotated[str, Field(description="One sentence that makes sense on its own.")],
        kind: Annotated[NoteKind, BeforeValidator(note_kind)] | None = None,
        pinned: Annotated[bool | None, Field(description="Serve it with every recall.")] = None,
        replaces: Annotated[str, Field(description="The id of a note that this makes untrue.")] = "",
        importance: Annotated[float | None, Field(description="From 0 to 1.")] = None,
    ) -> Remembered:
        """Store a lasting note. A repeat is merged; an open_thread note takes the place of the last one."""
        note = await self._memory.remember(
            text,
            kind=kind,
            pinned=pinned,
            replaces=replaces or None,
            importance=importance,
            provenance=Provenance(source="mcp", tool="mcp"),
        )
        return Remembered(id=note.id)

    async def forget(
        self, id: Annotated[str, Field(description="The id of a note, a step, a rule or a run.")]
    ) -> str:
        """Remove a record for good."""
        await self._memory.forget(id)
        return "It is forgotten."


class _Server(MCPServer[None]):
    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        """Run a tool after checking its arguments' names and sizes. The SDK would ignore a misnamed one."""
        known = list(inspect.signature(getattr(_Tools, name)).parameters)[1:] if name in _TOOLS else arguments
        for given, value in arguments.items():
            if given not in known:
                raise ToolError(f"{name} has no argument {given!r:.80}. It takes: {', '.join(known)}.")
            most, unit = (_MOST_CHARS, "characters") if isinstance(value, str) else (_MOST_SERVED, "items")
            if isinstance(value, str | list) and len(value) > most:
                raise ToolError(f"{given} may have at most {most:,} {unit}. Give only the part that matters.")
        try:
            return await super().call_tool(name, arguments, context)
        except ToolError as error:
            # The SDK hides an error's text from the agent, and ours say how to put things right.
            if isinstance(error.__cause__, TaskMemError):
                raise ToolError(str(error.__cause__)) from None
            raise


def build_server(memory: TaskMem) -> MCPServer[None]:
    """Return an MCP server for the memory. If that is limited to a user or project, so are the tools."""
    server = _Server("taskmem", instructions=_INSTRUCTIONS, version=version("taskmem"), log_level="WARNING")
    tools = _Tools(memory)
    for name in _TOOLS:
        # Every tool but recall can replace a stored verdict or note.
        hints = ToolAnnotations(
            read_only_hint=name == "recall", destructive_hint=name != "recall", open_world_hint=False
        )
        server.add_tool(getattr(tools, name), annotations=hints)
    return server
