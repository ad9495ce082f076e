"""The OpenAPI document. Its examples come from the served models, so they work when sent."""

from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from clickscore_service.http.errors import MEDIA_TYPE, Problem
from clickscore_service.messages import MAX_CANDIDATES, PredictReply, PredictRequest
from clickscore_service.worker import Worker

_MEANINGS = {
    401: "The server has a token, and the request lacks it.",
    404: "No such model, or the version is not loaded.",
    413: f"Over {MAX_CANDIDATES:,} candidates or 8 MiB.",
    415: "A Content-Encoding other than gzip or deflate.",
    422: "Bad input; `detail` names the field and the remedy.",
    503: "Overloaded, not ready, or the feature store is down. See `Retry-After`.",
    504: "The deadline passed.",
}
_REFERENCE = "#/components/schemas/{name}"


def _content(media_type: str, schema: type) -> dict[str, Any]:
    return {media_type: {"schema": {"$ref": _REFERENCE.format(name=schema.__name__)}}}


def problem_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's error responses, as OpenAPI describes them."""
    return {
        str(status): {"description": _MEANINGS[status], "content": _content(MEDIA_TYPE, Problem)} for status in statuses
    }


def openapi_document(app: FastAPI, worker: Worker) -> dict[str, Any]:
    """FastAPI's document, with `/predict`, which its router does not know."""
    document = get_openapi(title=app.title, version=version("clickscore"), routes=app.routes)
    _, schemas = msgspec.json.schema_components([PredictRequest, PredictReply, Problem], ref_template=_REFERENCE)
    document["components"]["schemas"] |= schemas
    body = _content("application/json", PredictRequest)
    body["application/json"]["examples"] = {
        name: {"value": model.routing.served.example()}
        for name, model in worker.manager.models.items()
        if model.routing.served
    }
    scored = {
        "description": "A score for each candidate.",
        "content": _content("application/json", PredictReply),
    }
    predict = {
        "summary": "Score candidates for one context",
        "operationId": "predict",
        "requestBody": {"required": True, "content": body},
        "responses": {"200": scored} | problem_responses(*_MEANINGS),
    }
    document["paths"] = {"/predict": {"post": predict}} | document["paths"]
    if worker.settings.token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return document
