"""The report page on the proxy, and the routes that only its script calls."""

from dataclasses import replace
from typing import Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from taskmem._core.errors import NotFoundError
from taskmem._core.model.records import as_json
from taskmem._core.model.scope import ANONYMOUS
from taskmem._core.storage.lookup import find_item
from taskmem._core.storage.schema import StoredEpisode
from taskmem._core.write.credit import RecentRecalls
from taskmem._lab.report.entries import whole_advice, whole_episode
from taskmem._lab.report.overview import choices_in, overview_of
from taskmem._lab.report.page import live_page
from taskmem._lab.report.search import find_advice, find_episodes
from taskmem._lab.report.survey import survey_of, with_advice, with_corrections
from taskmem._memory import service_of
from taskmem._service.review import quote_id
from taskmem.integrations._proxy.routes import Linked, Overview, verdict_in

router = APIRouter(prefix="/memory/report")
_GONE = "It is not stored any more, or belongs to another user or project. Go back, and reload the list."


class Judgement(BaseModel):
    verdict: Any


class Trial(BaseModel):
    q: str
    user: str | None = None
    project: str | None = None


@router.get("", response_class=HTMLResponse)
async def report(view: Overview) -> HTMLResponse:
    """The report as a page, on which advice can also be reviewed, episodes judged and requests tried."""
    headers = {"X-Frame-Options": "DENY", "Cache-Control": "no-store"}
    return HTMLResponse(live_page(await overview(view)), headers=headers)


@router.get("/overview", include_in_schema=False)
async def overview(view: Overview) -> dict[str, Any]:
    return await overview_of(view, await survey_of(service_of(view)))


@router.get("/choices", include_in_schema=False)
async def choices(view: Overview) -> dict[str, list[str]]:
    return await choices_in(await survey_of(service_of(view)))


@router.get("/{kind}", include_in_schema=False)
async def search(
    kind: Literal["episodes", "advice"], view: Overview, request: Request, page: int = 1
) -> dict[str, Any]:
    survey, asked = await survey_of(service_of(view)), dict(request.query_params)
    if kind == "episodes":
        return await find_episodes(survey, asked, page)
    return await find_advice(await with_corrections(survey), asked, page)


@router.get("/episodes/{key}", include_in_schema=False)
async def episode(key: str, view: Overview) -> dict[str, Any]:
    survey = await survey_of(service_of(view))
    if key not in survey.runs:
        raise NotFoundError(f"There is no such episode. {_GONE}")
    return await survey.service.read(lambda tx: whole_episode(tx, survey, survey.runs[key]))


@router.get("/advice/{key}", include_in_schema=False)
async def advice(key: str, view: Overview) -> dict[str, Any]:
    """A rule or a note; or any step, as it would be quoted or as a review has left its quote."""
    survey = await survey_of(service := service_of(view))
    item = survey.advice.get(quote_id(key)) or await service.read(
        lambda tx: find_item(tx, service.scope, key)
    )
    if item is None:
        raise NotFoundError(f"There is no such advice. {_GONE}")
    survey = await with_advice(survey, [item])
    return await service.read(lambda tx: whole_advice(tx, survey, item))


@router.post("/episodes/{key}", include_in_schema=False)
async def judge(key: str, given: Judgement, view: Overview, link: Linked) -> dict[str, str]:
    """Unlike /memory/feedback this takes the episode's row, since a page may list two runs of one name."""
    service = service_of(view)
    stored = await service.read(lambda tx: tx.one(StoredEpisode, key))
    if stored is None or not service.scope.owns(stored.scope):
        raise NotFoundError(f"There is no such episode. {_GONE}")
    await link.judge(replace(service, scope=stored.scope), stored.episode_id, verdict_in(given.verdict))
    return {"id": stored.episode_id}


@router.post("/recall", include_in_schema=False)
async def recall(trial: Trial, view: Overview, link: Linked) -> dict[str, Any]:
    """A recall as that user would get it, but never held out, and never credited to a later run."""
    service = service_of(view)
    service = service.scoped(service.scope.user or trial.user or ANONYMOUS, trial.project or None)
    policy = service.parts.policy.replace(retrieve={"holdout": 0.0})
    service = replace(service, parts=replace(service.parts, policy=policy, recent=RecentRecalls()))
    found = as_json(await service.recall(trial.q, budget=link.budget, explain=True))
    return {"user": service.scope.user, "project": service.scope.project, **found}
