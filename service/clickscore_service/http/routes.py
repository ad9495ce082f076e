"""The routes that only read: health, metrics and the models' states."""

import asyncio
from datetime import datetime
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from clickscore.registry.status import VersionStatus
from clickscore_service.http.openapi import problem_responses
from clickscore_service.http.scrape import MetricsCollector
from clickscore_service.lifecycle.reconciler import ModelReconciler
from clickscore_service.messages import reply_outputs
from clickscore_service.worker import Worker


class ModelSummary(BaseModel):
    """A model's versions and their states, as this server sees them."""

    name: str
    served: int | None
    checksum: str | None  # of the served version
    versions: list[VersionStatus]
    problem: str | None


class ModelList(BaseModel):
    """Every model of this server."""

    models: list[ModelSummary]


class ModelDetail(ModelSummary):
    """A model's summary, with its served version's figures, features and an example request."""

    type: str | None = None
    outputs: list[str] | None = None  # the fields of a reply that have a value for each candidate
    device: str
    trained_until: datetime | None = None
    metrics: dict[str, Any] | None = None
    features: dict[str, Any] | None = None
    example: dict[str, Any] | None = None


def _summary(model: ModelReconciler) -> dict[str, Any]:
    served = model.routing.served
    return {
        "name": model.name,
        "served": served and served.version,
        "checksum": model.roles.served and model.roles.served.checksum,
        "versions": model.statuses,
        "problem": model.problem,
    }


def build_routes(worker: Worker) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz", summary="Whether the process answers")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/readyz", summary="Whether it should get traffic", responses=problem_responses(503))
    async def readyz() -> dict[str, str]:
        worker.check_ready()
        return {"status": "ready"}

    @router.get(
        "/metrics",
        summary="Prometheus metrics",
        response_class=PlainTextResponse,
        responses=problem_responses(401),
    )
    async def scrape() -> Response:
        worker.update_metrics()
        return Response(
            await asyncio.to_thread(MetricsCollector(worker.manager).text), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    @router.get("/models", summary="Every model's versions and their states", responses=problem_responses(401))
    async def models() -> ModelList:
        return ModelList(models=[ModelSummary(**_summary(model)) for model in worker.manager.models.values()])

    @router.get(
        "/models/{name}",
        summary="A model's features, and a request that works",
        responses=problem_responses(401, 404),
    )
    async def model(name: str) -> ModelDetail:
        found = worker.manager.find(name)
        detail: dict[str, Any] = _summary(found) | {"device": "cuda" if worker.runtime.cuda else "cpu"}
        if served := found.routing.served or next(iter(found.routing.loaded.values()), None):
            manifest = served.manifest
            detail |= {
                "type": manifest.config["model"]["type"],
                "outputs": reply_outputs(manifest),
                "trained_until": manifest.trained_until,
                "metrics": manifest.metrics.model_dump(include={"valid", "test"}),
                "features": manifest.features.describe(),
                "example": served.example(),
            }
        return ModelDetail(**detail)

    return router
