"""Which loaded version answers a request. Every worker and replica decides alike."""

from random import random

from xxhash import xxh3_64_intdigest

from clickscore.errors import NotFound, Unavailable
from clickscore.values.names import NameIndex
from clickscore.values.scalars import cell_text, plain_text
from clickscore_service.lifecycle.reconciler import RoutingTable
from clickscore_service.lifecycle.servable import Servable
from clickscore_service.messages import PredictRequest


def route(name: str, routing: RoutingTable, request: PredictRequest) -> Servable:
    canary = routing.canary if request.version is None else None
    if canary and 100 * _draw(request, routing.served or canary, canary.version) < routing.canary_percent:
        return canary
    return loaded_version(name, routing, request.version)


def loaded_version(name: str, routing: RoutingTable, version: int | None) -> Servable:
    """By default, the served one."""
    if version is None:
        if routing.served is None:
            raise Unavailable(f"no version of '{name}' is served; GET /models/{name} says why")
        return routing.served
    if version not in routing.loaded:
        loaded = ", ".join(map(str, routing.loaded)) or "none"
        raise NotFound(f"'version': that version of '{name}' is not loaded; loaded: {loaded}")
    return routing.loaded[version]


def _texts(request: PredictRequest, given: NameIndex, columns: list[str]) -> list[str | None]:
    values = [request.context[name] for name in map(given.find, columns) if name is not None]
    return [cell_text(value) if isinstance(value, list | dict) else plain_text(value) for value in values]


def _draw(request: PredictRequest, served: Servable, seed: int) -> float:
    """The same for the same key, so raising the percentage only adds keys. Each canary gets other keys."""
    texts = [plain_text(request.routing_key)]
    if texts[0] is None:
        schema, given = served.manifest.features, NameIndex(request.context)
        columns = schema.request_columns(["context"])
        keys = [entity.key for entity in schema.entities.values() if entity.key in columns]
        texts = _texts(request, given, keys[:1])  # the user's, whose device or page may change
        texts = texts if any(texts) else _texts(request, given, sorted(columns or schema.context))
    if not any(texts):
        return random()
    return xxh3_64_intdigest("\0".join(text or "" for text in texts).encode(), seed) / 2**64
