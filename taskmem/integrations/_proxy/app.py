"""Builds the proxy's web application from the access checks, the `/memory` routes and the `/v1` relay."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from html import escape
from importlib.metadata import version
from typing import Any, NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from starlette.exceptions import HTTPException
from starlette.routing import Route

from taskmem._core.errors import InputError, NotFoundError, ReadOnlyError, TaskMemError
from taskmem.integrations._proxy import routes
from taskmem.integrations._proxy.forward import Forwarder
from taskmem.integrations._proxy.guard import HEALTH, Guard, Refused
from taskmem.integrations._turns.link import Link

_ABOUT = (
    "POST /v1/chat/completions, /v1/responses and /v1/messages go to the upstream with memory, and other "
    "/v1 routes as they are. The request headers X-TaskMem-User, X-TaskMem-Project and X-TaskMem-Episode "
    "give the scope and the episode; the response header X-TaskMem-Episode gives the id for feedback."
)
_IN_JSON = {"model_attributes_type": "It must be a JSON object", "extra_forbidden": "There is no such field"}


def create_app(
    link: Link,
    upstream: str,
    *,
    token: str | None = None,
    upstream_key: str | None = None,
    max_body: int = 32 * 2**20,
    timeout: float = 600.0,
) -> FastAPI:
    """Return the proxy as an ASGI application. On stopping, it finishes its work and closes the memory."""
    forwarder = Forwarder(link, upstream, upstream_key, timeout, max_body)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with link.memory:
            link.resume()
            yield
            await forwarder.client.aclose()

    app = FastAPI(
        title="taskmem proxy",
        description=_ABOUT,
        version=version("taskmem"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys((TaskMemError, RequestValidationError, HTTPException), _explain),
    )
    app.state.link = link
    app.add_middleware(Guard, token=token, max_body=max_body)
    # Azure's clients put /openai after the endpoint that they are given.
    app.router.routes.extend(Route(f"/{prefix}/{{route:path}}", forwarder) for prefix in ("v1", "openai"))
    app.include_router(routes.router)

    @app.get(HEALTH)
    async def health() -> dict[str, str]:
        """Answers as long as the proxy runs. It needs no token."""
        return {"status": "ok"}

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        # The usual pages load a script from another site, which could then read every memory.
        links = '<a href="memory/report">The report page</a> · <a href="openapi.json">The full schema</a>'
        listed = (
            f"<h3>{method.upper()} {escape(path)}</h3><p>{escape(operation['description'])}"
            for path, operations in app.openapi()["paths"].items()
            for method, operation in operations.items()
        )
        return HTMLResponse(f"<!doctype html><title>{app.title}</title>{links}<p>{_ABOUT}{''.join(listed)}")

    @app.get("/", include_in_schema=False)
    async def root(request: Request) -> RedirectResponse:
        return RedirectResponse(f"memory/report?{request.url.query}".rstrip("?"))

    return app


async def _explain(request: Request, error: Any) -> NoReturn:
    """Raise the error again as `Refused`, with an HTTP status and a message for the client."""
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:200]}: {error.detail}. /docs lists the routes."
        raise Refused(error.status_code, "route", message, error.headers)
    if isinstance(error, RequestValidationError):
        faults = (
            f"{'.'.join(map(str, f['loc']))}: {_IN_JSON.get(f['type'], f['msg'])}" for f in error.errors()
        )
        raise Refused(422, "invalid", f"{'; '.join(faults)}. Bodies are application/json; see /openapi.json.")
    if isinstance(error, NotFoundError):
        raise Refused(404, "not_found", str(error))
    if isinstance(error, ReadOnlyError):
        raise Refused(403, "read_only", "This proxy was started with --read-only, so nothing was changed.")
    status, code = (400, "invalid") if isinstance(error, InputError) else (503, "memory")
    raise Refused(status, code, str(error))
