"""The `/memory` routes: feedback, and looking at what is stored."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request
from pydantic import BaseModel, ConfigDict, Field

from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.records import as_json
from taskmem._core.model.tags import parse_tags
from taskmem._core.model.verdict import Verdict, as_verdict
from taskmem._lab.summary import summarise
from taskmem._memory import RecordKind, TaskMem, narrowed, service_of
from taskmem.integrations._proxy.forward import text_headers
from taskmem.integrations._turns.caller import Caller, caller_of
from taskmem.integrations._turns.link import Link

router = APIRouter(prefix="/memory")


class Feedback(BaseModel):
    """One of the two ids, and the verdict."""

    model_config = ConfigDict(extra="forbid")

    episode_id: str | None = Field(
        None, description="From the X-TaskMem-Episode header.", examples=["EPISODE_ID"]
    )
    response_id: str | None = Field(None, description="The id of any reply in the episode.")
    verdict: Any = Field(
        description="An object with correctness, score and comment; a boolean; or a number.",
        examples=[{"correctness": False, "comment": "Ask for the receipt."}],
    )


class Decision(BaseModel):
    """A rule or a quoted step, and what becomes of it."""

    model_config = ConfigDict(extra="forbid")

    id: str = Field(description="Of a rule, or of a step whose quote is meant.")
    status: str = Field(description="approved, rejected, or learned to undo a review.", examples=["approved"])
    text: str | None = Field(None, description="A new wording.")


async def _link(request: Request) -> Any:
    return request.app.state.link


async def _caller(
    request: Request,
    user: Annotated[str | None, Query(description="Whose records; by default the anonymous user's.")] = None,
    project: Annotated[str | None, Query(description="The project.")] = None,
    _user: Annotated[str | None, Header(alias="X-TaskMem-User", description="Outranks `user`.")] = None,
    _project: Annotated[
        str | None, Header(alias="X-TaskMem-Project", description="Outranks `project`.")
    ] = None,
) -> Caller:
    caller = caller_of(text_headers(request.headers.raw), {"user": user})
    return caller._replace(project=caller.project or project or None)


Linked = Annotated[Link, Depends(_link)]
Asking = Annotated[Caller, Depends(_caller)]
Everyone = Annotated[bool, Query(alias="all", description="With no user: the records of everyone.")]


async def _view(link: Linked, caller: Asking, everyone: Everyone = False) -> TaskMem:
    if everyone and (caller.user or caller.project):
        raise InputError("all=true covers every user and project. Leave it out, or name neither.")
    await link.backlog.stored()
    return link.memory if everyone else link.own(caller)


async def _overview(link: Linked, caller: Asking) -> TaskMem:
    await link.backlog.stored()
    return narrowed(link.memory, caller.user, caller.project)


View = Annotated[TaskMem, Depends(_view)]
Overview = Annotated[TaskMem, Depends(_overview)]


@router.post("/feedback")
async def give_feedback(given: Feedback, link: Linked, caller: Asking) -> dict[str, Any]:
    """Judge an episode, named by its id or by the id of one of its responses."""
    if not (name := given.episode_id or given.response_id):
        raise InputError("Name the episode with episode_id or response_id.")
    try:
        await link.feedback(name, verdict := verdict_in(given.verdict), caller)
    except NotFoundError:
        raise NotFoundError(
            f'There is no episode {name!r}. "episode_id" is the X-TaskMem-Episode header of a reply, and '
            '"response_id" its id. A user or project that you name must be the episode\'s.'
        ) from None
    return {"id": name, "verdict": verdict}


@router.get("/search")
async def search(
    link: Linked,
    caller: Asking,
    q: Annotated[str, Query(description="A situation, in words.", examples=["Refund order 17."])],
    budget: Annotated[int | None, Query(ge=0, description="The most tokens for the block.")] = None,
    explain: Annotated[bool, Query(description="Say what became of each candidate.")] = False,
) -> dict[str, Any]:
    """What memory would offer: the steps, rules and notes, and the block of text."""
    await link.backlog.stored()
    return as_json(await link.own(caller).recall(q, budget=budget, explain=explain))


@router.get("/records")
async def list_records(
    view: View,
    kind: Annotated[RecordKind | None, Query(description="step, note, rule or episode.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000, description="50 by default.")] = 50,
    offset: Annotated[int, Query(ge=0, description="How many to skip.")] = 0,
) -> dict[str, Any]:
    """A page of records, newest first. With no kind, notes and steps."""
    found = view.records(kind, limit=limit + 1, offset=offset, newest_first=True)
    records = [_plain(record) async for record in found]
    return {"data": records[:limit], "has_more": len(records) > limit}


@router.get("/records/{id:path}")
async def inspect_record(id: str, view: View) -> dict[str, Any]:
    """A step, note or rule; or an episode, by its id or a response's."""
    try:
        return _plain(await view.get(id) or await view.episode(id))
    except NotFoundError:
        raise NotFoundError(f"This view has no record {id!r}. Name its user, or add all=true.") from None


@router.delete("/records/{id:path}")
async def delete_record(id: str, view: View) -> dict[str, Any]:
    """Remove a record or an episode. Rules go with their steps."""
    await view.forget(id)
    return {"id": id, "deleted": True}


@router.get("/review")
async def waiting(
    view: Overview, limit: Annotated[int, Query(ge=1, le=1000, description="50 by default.")] = 50
) -> dict[str, Any]:
    """What waits for a review, each with its evidence: flagged rules, learned rules, then corrections."""
    found = await service_of(view).waiting(limit + 1)
    return {"data": [*map(as_json, found[:limit])], "has_more": len(found) > limit}


@router.post("/review")
async def review(given: Decision, view: Overview) -> dict[str, Any]:
    """Approve, reword or reject advice: any in the store, or that of the user or project that is named."""
    return _plain(await service_of(view).review(given.id, given.status, given.text))


@router.get("/stats")
async def stats(
    view: Overview,
    link: Linked,
    tag: Annotated[list[str] | None, Query(description="NAME=VALUE: only episodes with this tag.")] = None,
    by: Annotated[str | None, Query(description="The name of a tag: figures for each of its values.")] = None,
) -> dict[str, Any]:
    """Figures for the whole store, or for the user or project that is named."""
    return {**await summarise(view, tags=parse_tags(tag or ()), by=by), "pending": link.backlog.pending}


def verdict_in(value: Any) -> Verdict:
    """The `verdict` of a body. Its faults are told in JSON's words, not Python's."""
    try:
        verdict = as_verdict(value)
    except InputError:
        raise InputError(
            'This is not a verdict. "verdict" takes true, false, a number, or an object with any of '
            '"correctness" (true or false), "score" and "out_of" (numbers), and "comment" (a string).'
        ) from None
    if verdict is None:
        raise InputError('"verdict" is blank. Give it a "correctness", a "score" or a "comment".')
    return verdict


def _plain(record: Any) -> dict[str, Any]:
    return {"object": type(record).__name__.lower(), **as_json(record)}
