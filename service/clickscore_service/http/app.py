"""Build one worker's ASGI application."""

import gc
import logging
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from types import FrameType

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from clickscore.errors import ClickscoreError
from clickscore.runtime.session import RuntimeOptions
from clickscore_service.http.connection_limit import raise_file_limit
from clickscore_service.http.errors import count_refusal, error_response, response_for_error
from clickscore_service.http.fast_path import FastPathMiddleware
from clickscore_service.http.kserve.routes import build_kserve_routes
from clickscore_service.http.openapi import describe
from clickscore_service.http.predict import PredictEndpoint
from clickscore_service.http.routes import build_routes
from clickscore_service.observability import logs, metrics
from clickscore_service.settings import ServiceSettings
from clickscore_service.worker import Worker

_dropped_lines = metrics.counter("log_lines_dropped", "Log lines lost because stderr was not read, or was closed.")


def create_app(settings: ServiceSettings, runtime: RuntimeOptions, private: Path) -> FastPathMiddleware:
    raise_file_limit()
    logging.captureWarnings(True)  # they would be written to stderr from the event loop
    logs.on_dropped(_dropped_lines.inc)
    service = Worker(settings, runtime, private)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        _drain_on_signals(service)
        sys.setswitchinterval(0.0005)  # a loading thread would keep the interpreter from requests for 5 ms at a time
        gc.freeze()  # the libraries' objects would make each full collection take tens of milliseconds
        gc.set_threshold(20_000)
        await service.start()
        logs.info(
            "worker started",
            models=list(service.manager.models),
            device="cuda" if runtime.cuda else "cpu",
            threads=runtime.threads,
        )
        yield
        await service.stop()
        logs.flush()  # uvicorn ends a worker by a signal, which skips the exit handlers

    app = FastAPI(title="clickscore", lifespan=lifespan, redoc_url=None)
    app.include_router(build_routes(service))
    app.include_router(build_kserve_routes(service))
    app.openapi = partial(describe, app, service)  # type: ignore[method-assign]
    for kind in (ClickscoreError, HTTPException):
        app.add_exception_handler(kind, _as_problem)
    return FastPathMiddleware(app, PredictEndpoint(service), settings.token)


async def _as_problem(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        count_refusal(error.status_code)
        reply, headers = (
            error_response(error.status_code, f"{error.detail}; GET /docs lists the routes", request.scope["path"]),
            dict(error.headers or {}),
        )
    else:
        reply, headers = response_for_error(error, request.scope["path"])[0], {}
    return Response(
        reply.body, reply.status, headers | {name.decode(): value.decode() for name, value in reply.headers}
    )


def _drain_on_signals(service: Worker) -> None:
    """uvicorn tells an application of a shutdown only after the last request: too late to fail readiness."""
    uvicorn_handler = signal.getsignal(signal.SIGTERM)

    def drain(number: int, frame: FrameType | None) -> None:
        service.is_draining = True
        if callable(uvicorn_handler):
            uvicorn_handler(number, frame)

    signal.signal(signal.SIGTERM, drain)
