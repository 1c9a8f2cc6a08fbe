"""The `/memory` routes: feedback, looking at what is stored, and the report page."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, cast

from fastapi import APIRouter, Body, Depends, Header, Query, Request
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from taskmem._core.errors import InputError, NotFoundError
from taskmem._core.model.records import Status, as_json
from taskmem._core.model.scope import ANONYMOUS, parse_tags
from taskmem._core.model.verdict import Verdict, as_verdict
from taskmem._core.storage.schema import StoredEpisode
from taskmem._core.write.credit import RecentRecalls
from taskmem._lab.report.entries import whole_runs
from taskmem._lab.report.page import RUNS_A_READ, overview_of, page_of
from taskmem._lab.summary import summarise
from taskmem._memory import RecordKind, TaskMem, narrowed, service_of
from taskmem._service.waiting import awaiting_review
from taskmem.integrations._proxy.forward import text_headers
from taskmem.integrations._turns.caller import Caller, caller_of
from taskmem.integrations._turns.link import Link

router = APIRouter(prefix="/memory")


class Feedback(BaseModel, extra="forbid"):
    """The body of a feedback request: a run's outcome, and the id of the run or of one of its replies."""

    episode_id: str | None = Field(None, description="From the X-TaskMem-Episode header.")
    response_id: str | None = Field(None, description="The id of any reply in the run.")
    verdict: Any = Field(description="An object with correctness, score and comment; a boolean; or a number.")


class Decision(BaseModel, extra="forbid"):
    """The body of a review request: a person's decision on a rule, or on advice quoted from a past step."""

    id: str = Field(description="The id of a rule, or of the step that is quoted.")
    status: str = Field(description="approved, rejected, or learned to undo a review.")
    text: str | None = Field(None, description="A new wording.")


async def _link(request: Request) -> Any:
    return request.app.state.link


async def _caller(
    request: Request,
    user: Annotated[str | None, Query(description="Whose records; by default the anonymous user's.")] = None,
    project: str | None = None,
    _user: Annotated[str | None, Header(alias="X-TaskMem-User")] = None,
    _project: Annotated[str | None, Header(alias="X-TaskMem-Project")] = None,
) -> Caller:
    """Return the user and project that a request names. Its headers win over its query parameters."""
    caller = caller_of(text_headers(request.headers.raw), {"user": user})
    return caller._replace(project=caller.project or project or None)


Linked = Annotated[Link, Depends(_link)]
Asking = Annotated[Caller, Depends(_caller)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Text = Annotated[str, Body(embed=True)]
OptionalText = Annotated[str | None, Body()]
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
    """Give a run its outcome. Send a `verdict`, and the run's `episode_id` or a `response_id`."""
    if not (name := given.episode_id or given.response_id):
        raise InputError("Name the episode with episode_id or response_id.")
    try:
        await link.feedback(name, verdict := _verdict_in(given.verdict), caller)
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
    q: str,
    budget: Annotated[int | None, Query(ge=0)] = None,
    explain: bool = False,
) -> dict[str, Any]:
    """Return the advice for the query `q`, within `budget` tokens.

    With `explain`, the response also says why each candidate was included or left out.
    """
    await link.backlog.stored()
    return as_json(await link.own(caller).recall(q, budget=budget, explain=explain))


@router.get("/records")
async def list_records(
    view: View, kind: RecordKind | None = None, limit: Limit = 50, offset: Annotated[int, Query(ge=0)] = 0
) -> dict[str, Any]:
    """List up to `limit` stored records of one `kind`, newest first. With no kind, list notes and steps."""
    found = view.records(kind, limit=limit + 1, offset=offset, newest_first=True)
    records = [_plain(record) async for record in found]
    return {"data": records[:limit], "has_more": len(records) > limit}


@router.get("/records/{id:path}")
async def inspect_record(id: str, view: View) -> dict[str, Any]:
    """Return the step, note, rule or run with this id. The id of a model's reply also finds its run."""
    try:
        return _plain(await view.get(id) or await view.episode(id))
    except NotFoundError:
        raise NotFoundError(f"This view has no record {id!r}. Name its user, or add all=true.") from None


@router.delete("/records/{id:path}")
async def delete_record(id: str, view: View) -> dict[str, Any]:
    """Forget a step, note, rule or run."""
    await view.forget(id)
    return {"id": id, "deleted": True}


@router.get("/review")
async def waiting(view: Overview, limit: Limit = 50) -> dict[str, Any]:
    """List the advice that waits for a person's review, with its evidence.

    Rules that later runs contradict come first, then other learned rules, then corrections of single steps.
    """
    found = await awaiting_review(service_of(view), limit + 1)
    return {"data": [*map(as_json, found[:limit])], "has_more": len(found) > limit}


@router.post("/review")
async def review(given: Decision, view: Overview) -> dict[str, Any]:
    """Approve, reword or reject a piece of advice. Naming a user or project limits this to their advice."""
    return _plain(await view.review(given.id, cast(Status, given.status), given.text))


@router.get("/stats")
async def stats(
    view: Overview, link: Linked, tag: Annotated[list[str] | None, Query()] = None, by: str | None = None
) -> dict[str, Any]:
    """The store's figures. `tag=NAME=VALUE` selects runs, and `by=NAME` splits them by a tag's values."""
    return {**await summarise(view, tags=parse_tags(tag or ()), by=by), "pending": link.backlog.pending}


@router.get("/report", response_class=HTMLResponse)
async def report_page(view: Overview) -> HTMLResponse:
    """Serve the HTML report, where you can also review and roll back rules, judge runs and try requests."""
    headers = {"X-Frame-Options": "DENY", "Cache-Control": "no-store"}
    return HTMLResponse(page_of({"overview": await overview_of(view)}), headers=headers)


# Only the report page's script calls the routes below.
@router.get("/report/overview", include_in_schema=False)
async def overview(view: Overview) -> dict[str, Any]:
    return await overview_of(view)


@router.post("/report/episodes", include_in_schema=False)
async def episodes(
    keys: Annotated[list[str], Body(embed=True, max_length=RUNS_A_READ)], view: Overview
) -> list[dict[str, Any]]:
    service = service_of(view)
    return await service.read(partial(whole_runs, service.scope, keys))


@router.post("/report/episodes/{key}", include_in_schema=False)
async def judge(
    key: str, verdict: Annotated[Any, Body(embed=True)], view: Overview, link: Linked
) -> dict[str, str]:
    """Store a run's outcome. `key` is its unique id in the store, as two users' runs may share a name."""
    service = service_of(view)
    stored = await service.read(lambda tx: tx.one(StoredEpisode, key))
    if stored is None or not service.scope.owns(stored.scope):
        raise NotFoundError("This run is not stored any more, or belongs to another user or project.")
    await link.judge(replace(service, scope=stored.scope), stored.episode_id, _verdict_in(verdict))
    return {"id": stored.episode_id}


@router.post("/report/rollback", include_in_schema=False)
async def rollback(version: Text, view: Overview) -> dict[str, Any]:
    return {"changes": [*map(as_json, await view.playbook.rollback(version))]}


@router.post("/report/recall", include_in_schema=False)
async def recall(
    q: Text, view: Overview, link: Linked, as_user: OptionalText = None, in_project: OptionalText = None
) -> dict[str, Any]:
    """Preview the advice that the user `as_user` would get for the query `q`.

    The holdout experiment never withholds this advice, and no later run is counted as having used it.
    """
    service = service_of(view)
    service = service.scoped(service.scope.user or as_user or ANONYMOUS, in_project or None)
    policy = service.parts.policy.replace(retrieve={"holdout": 0.0})
    service = replace(service, parts=replace(service.parts, policy=policy, recent=RecentRecalls()))
    found = as_json(await service.recall(q, budget=link.budget, explain=True))
    return {"user": service.scope.user, "project": service.scope.project, **found}


def _verdict_in(value: Any) -> Verdict:
    """Return a body's `verdict` as a Verdict. Errors describe it in JSON's terms, not Python's."""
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
