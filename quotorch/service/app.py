"""The routes."""

import os
import secrets
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from starlette.routing import Match

from quotorch import __version__
from quotorch._util.errors import UserError
from quotorch._util.table import printable
from quotorch.service import disk, intake, results
from quotorch.service.form import body_schema, job_form
from quotorch.service.limits import LONGEST_MESSAGE, Limits, TooLargeError
from quotorch.service.runner import Runner
from quotorch.service.store import Job, QueueFullError, Store, StoreError
from quotorch.service.validator_client import Validator, ValidatorError

_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_REFUSALS = {
    400: "The form can't be parsed.",
    401: "The bearer token is missing or wrong.",
    404: "There is no such job.",
    409: "The job is in another state.",
    413: "A limit is exceeded.",
    422: "The settings or the data are bad.",
    429: "The queue is full.",
    503: "The server can't use its store, or can't check uploads.",
    507: "The server's disk is full.",
}
_REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_CODES = {TooLargeError: 413, QueueFullError: 429, StoreError: 503, ValidatorError: 503, OSError: 503}


class Refusal(BaseModel):
    detail: str


def _refusals(*codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": Refusal, "description": _REFUSALS[code]} for code in (*codes, 503)}


def _file(kind: str) -> dict[int | str, dict[str, Any]]:
    """FastAPI would give the refusals the file's media type."""
    refusal = {"application/json": {"schema": {"$ref": "#/components/schemas/Refusal"}}}
    responses: dict[int | str, dict[str, Any]] = {}
    for code in (401, 404, 409, 503):
        responses[code] = {"description": _REFUSALS[code], "content": refusal}
    return responses | {200: {"content": {kind: {"schema": {"type": "string", "format": "binary"}}}}}


def build_app(store: Store, runner: Runner, validator: Validator, limits: Limits, token: str) -> FastAPI:
    async def authorized(credentials: _Credentials) -> None:
        if credentials is None or not secrets.compare_digest(
            credentials.credentials.encode(), token.encode()
        ):
            message = "send the server's token as `Authorization: Bearer TOKEN`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def known(id: str) -> Job:
        job = store.job(id)
        if job is None:
            raise HTTPException(404, printable(f"there is no job {id!r}"))
        return job

    def finished(id: str) -> Job:
        job = known(id)
        if job.state != "finished":
            raise HTTPException(409, f"job {id} has no result: its state is {job.state}")
        return job

    def remove(id: str) -> None:
        store.forget(id)
        runner.abandon(id)

    routes = APIRouter(prefix="/v1", dependencies=[Depends(authorized)])
    admitting = anyio.Semaphore(8)  # so that uploads leave threads for the other routes

    @routes.get("/limits", responses=_refusals(401))
    def get_limits() -> Limits:
        """What this server accepts, and its backbones."""
        return limits

    @routes.post(
        "/jobs",
        status_code=201,
        responses=_refusals(400, 401, 413, 422, 429, 507),
        openapi_extra=body_schema(limits),
    )
    async def create_job(request: Request) -> Job:
        """Check labelled samples and settings, and queue their training."""
        await anyio.to_thread.run_sync(store.check_room, limits.queue)
        async with job_form(request, limits) as (upload, text):
            settings = intake.settings_from(text, limits)
            async with admitting:
                job = await anyio.to_thread.run_sync(intake.admit, upload, settings, store, validator, limits)
        if await request.is_disconnected():  # the client gave up, and will never learn the id
            await anyio.to_thread.run_sync(remove, job.id)
        return job

    @routes.get("/jobs", responses=_refusals(401))
    def list_jobs() -> list[Job]:
        """Every job, the newest first."""
        return store.jobs()

    @routes.get("/jobs/{id}", responses=_refusals(401, 404))
    def get_job(id: str) -> Job:
        """A job's state, progress and scores."""
        return known(id)

    @routes.get("/jobs/{id}/model", response_class=FileResponse, responses=_file("application/zip"))
    def get_model(id: str) -> FileResponse:
        """The finished run's files, as a zip. Unpacked, they are a folder for `quotorch evaluate`."""
        return results.ModelResponse(store.files(finished(id).id))

    @routes.get("/jobs/{id}/report", response_class=HTMLResponse, responses=_file("text/html"))
    def get_report(id: str) -> HTMLResponse:
        """The finished run's report."""
        report = results.report_of(store.files(finished(id).id))
        return HTMLResponse(report, headers={"Content-Security-Policy": _REPORT_POLICY})

    @routes.post("/jobs/{id}/cancel", responses=_refusals(401, 404, 409, 507))
    def cancel_job(id: str) -> Job:
        """Stop a job that waits or runs, and remove its samples."""
        if not store.update(known(id).id, "cancelled") and (state := known(id).state) != "cancelled":
            raise HTTPException(409, f"job {id} has already {state}")
        runner.abandon(id)
        return known(id)

    @routes.delete("/jobs/{id}", status_code=204, responses=_refusals(401, 404))
    def delete_job(id: str) -> None:
        """Remove a job and all its files. One that runs is stopped."""
        remove(known(id).id)

    app = FastAPI(title="quotorch", version=__version__, summary="Trains embeddings.", redoc_url=None)
    app.include_router(routes)

    @app.exception_handler(UserError)
    @app.exception_handler(OSError)
    async def refuse(_: Request, error: Exception) -> JSONResponse:
        if disk.is_full(error):
            return JSONResponse({"detail": disk.FULL}, 507)
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), 422)
        detail = str(error).replace(f"{store.folder}{os.sep}", "the server's ")
        return JSONResponse({"detail": printable(detail[:LONGEST_MESSAGE])}, code)

    @app.exception_handler(405)
    async def wrong_method(request: Request, error: Any) -> JSONResponse:
        """List the methods of all the path's routes, where Starlette would list only the first route's."""
        matching = (one for one in routes.routes if one.matches(request.scope)[0] != Match.NONE)
        allowed = ", ".join(method for one in matching for method in getattr(one, "methods", ()))
        return JSONResponse({"detail": error.detail}, 405, {"Allow": allowed} if allowed else error.headers)

    return app
