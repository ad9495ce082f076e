"""Which loaded version answers a request. Every worker and replica decides alike."""

from random import random

from xxhash import xxh3_64_intdigest

from clickscore.errors import NotFound, Unavailable
from clickscore.values.names import Names
from clickscore.values.scalars import cell_text, plain_text
from clickscore_service.lifecycle.reconciler import Lineup
from clickscore_service.lifecycle.servable import LoadedVersion
from clickscore_service.messages import PredictRequest


def route(name: str, lineup: Lineup, request: PredictRequest) -> LoadedVersion:
    canary = lineup.canary if request.version is None else None
    if canary and 100 * _draw(request, lineup.served or canary, canary.version) < lineup.canary_percent:
        return canary
    return loaded_version(name, lineup, request.version)


def loaded_version(name: str, lineup: Lineup, version: int | None) -> LoadedVersion:
    """By default, the served one."""
    if version is None:
        if lineup.served is None:
            raise Unavailable(f"no version of '{name}' is served; GET /models/{name} says why")
        return lineup.served
    if version not in lineup.loaded:
        loaded = ", ".join(map(str, lineup.loaded)) or "none"
        raise NotFound(f"'version': that version of '{name}' is not loaded; loaded: {loaded}")
    return lineup.loaded[version]


def _texts(request: PredictRequest, given: Names, columns: list[str]) -> list[str | None]:
    values = [request.context[name] for name in map(given.find, columns) if name is not None]
    return [cell_text(value) if isinstance(value, list | dict) else plain_text(value) for value in values]


def _draw(request: PredictRequest, served: LoadedVersion, seed: int) -> float:
    """The same for the same key, so raising the percentage only adds keys. Each canary gets other keys."""
    texts = [plain_text(request.routing_key)]
    if texts[0] is None:
        schema, given = served.manifest.features, Names(request.context)
        columns = schema.request_columns(["context"])
        keys = [entity.key for entity in schema.entities.values() if entity.key in columns]
        texts = _texts(request, given, keys[:1])  # the user's, whose device or page may change
        texts = texts if any(texts) else _texts(request, given, sorted(columns or schema.context))
    if not any(texts):
        return random()
    return xxh3_64_intdigest("\0".join(text or "" for text in texts).encode(), seed) / 2**64
