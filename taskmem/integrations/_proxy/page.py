"""The report page on the proxy, and the routes that only its script calls."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Body
from fastapi.responses import HTMLResponse

from taskmem._core.errors import NotFoundError
from taskmem._core.model.records import as_json
from taskmem._core.model.scope import ANONYMOUS
from taskmem._core.storage.schema import StoredEpisode
from taskmem._core.write.credit import RecentRecalls
from taskmem._lab.report.entries import whole_runs
from taskmem._lab.report.page import RUNS_A_READ, overview_of, page_of
from taskmem._memory import service_of
from taskmem.integrations._proxy.routes import Linked, Overview, verdict_in

router = APIRouter(prefix="/memory/report")
Text = Annotated[str, Body(embed=True)]
OptionalText = Annotated[str | None, Body()]


@router.get("", response_class=HTMLResponse)
async def report(view: Overview) -> HTMLResponse:
    """The report as a page, on which you can also review, roll back, judge runs and try requests."""
    headers = {"X-Frame-Options": "DENY", "Cache-Control": "no-store"}
    return HTMLResponse(page_of({"overview": await overview_of(view)}), headers=headers)


@router.get("/overview", include_in_schema=False)
async def overview(view: Overview) -> dict[str, Any]:
    return await overview_of(view)


@router.post("/episodes", include_in_schema=False)
async def episodes(
    keys: Annotated[list[str], Body(embed=True, max_length=RUNS_A_READ)], view: Overview
) -> list[dict[str, Any]]:
    service = service_of(view)
    return await service.read(partial(whole_runs, service.scope, keys))


@router.post("/episodes/{key}", include_in_schema=False)
async def judge(
    key: str, verdict: Annotated[Any, Body(embed=True)], view: Overview, link: Linked
) -> dict[str, str]:
    """Unlike /memory/feedback this takes the episode's row, since a page may list two runs of one name."""
    service = service_of(view)
    stored = await service.read(lambda tx: tx.one(StoredEpisode, key))
    if stored is None or not service.scope.owns(stored.scope):
        raise NotFoundError("This run is not stored any more, or belongs to another user or project.")
    await link.judge(replace(service, scope=stored.scope), stored.episode_id, verdict_in(verdict))
    return {"id": stored.episode_id}


@router.post("/rollback", include_in_schema=False)
async def rollback(version: Text, view: Overview) -> dict[str, Any]:
    return {"changes": [*map(as_json, await view.playbook.rollback(version))]}


@router.post("/recall", include_in_schema=False)
async def recall(
    q: Text, view: Overview, link: Linked, as_user: OptionalText = None, in_project: OptionalText = None
) -> dict[str, Any]:
    """A recall as that user would get it, but never held out, and never credited to a later run."""
    service = service_of(view)
    service = service.scoped(service.scope.user or as_user or ANONYMOUS, in_project or None)
    policy = service.parts.policy.replace(retrieve={"holdout": 0.0})
    service = replace(service, parts=replace(service.parts, policy=policy, recent=RecentRecalls()))
    found = as_json(await service.recall(q, budget=link.budget, explain=True))
    return {"user": service.scope.user, "project": service.scope.project, **found}
