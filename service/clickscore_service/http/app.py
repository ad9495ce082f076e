"""One worker's ASGI application."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from opentelemetry import trace
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from clickscore.errors import ClickscoreError
from clickscore.runtime.session import RuntimeOptions
from clickscore_service.http.errors import count_refusal, error_response, response_for_error
from clickscore_service.http.fast_path import FastPathMiddleware, is_scoring_path, route_path
from clickscore_service.http.kserve.routes import build_kserve_routes
from clickscore_service.http.openapi import openapi_document
from clickscore_service.http.predict import PredictEndpoint
from clickscore_service.http.routes import build_routes
from clickscore_service.lifecycle.local_cache import private_cache_dir
from clickscore_service.observability import logs
from clickscore_service.settings import ServiceSettings
from clickscore_service.worker import Worker


class Application(FastAPI):
    """The service as an ASGI application, for any server that runs its lifespan.

    Scoring requests skip FastAPI's own stack, which costs as much as a small model does. They go through it like all
    others if, at start-up, a middleware has been added or OpenTelemetry has a tracer provider.

    `cache_dir` is where the workers of one server share their copies of bundles. By default it is a temporary folder.
    """

    def __init__(
        self, settings: ServiceSettings, runtime: RuntimeOptions | None = None, cache_dir: Path | None = None
    ) -> None:
        super().__init__(title="clickscore", lifespan=self._run_worker, redoc_url=None)
        self._cleanup = ExitStack()
        cache_dir = cache_dir or self._cleanup.enter_context(private_cache_dir())
        self.worker = Worker(settings, runtime or RuntimeOptions(), cache_dir)
        self.include_router(build_routes(self.worker))
        self.include_router(build_kserve_routes(self.worker))
        for kind in (ClickscoreError, HTTPException):
            self.add_exception_handler(kind, _handle_error)
        self._endpoint = PredictEndpoint(self.worker)
        self.add_middleware(FastPathMiddleware, self._endpoint, settings.token)  # the first added is the innermost
        self._shortcut: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._shortcut and scope["type"] == "http" and is_scoring_path(scope["path"]):
            await self._shortcut(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        return openapi_document(self, self.worker)

    @asynccontextmanager
    async def _run_worker(self, _: FastAPI) -> AsyncIterator[None]:
        worker = self.worker
        is_traced = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)
        if len(self.user_middleware) == 1 and not is_traced:
            self._shortcut = FastPathMiddleware(self.router, self._endpoint, worker.settings.token)
        with self._cleanup:
            await worker.start()
            device = "cuda" if worker.runtime.cuda else "cpu"
            logs.info(
                "worker started", models=list(worker.manager.models), device=device, threads=worker.runtime.threads
            )
            yield
            await worker.stop()
        logs.flush()  # uvicorn ends a worker by a signal, which skips the exit handlers


async def _handle_error(request: Request, error: Exception) -> Response:
    path, headers = route_path(request.scope), {}
    if isinstance(error, HTTPException):
        count_refusal(error.status_code)
        response = error_response(error.status_code, f"{error.detail}; GET /docs lists the routes", path)
        headers = dict(error.headers or {})
    else:
        response = response_for_error(error, path)
    headers |= {name.decode(): value.decode() for name, value in response.headers}
    return Response(response.body, response.status, headers)
