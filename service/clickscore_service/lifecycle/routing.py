"""Routing: which loaded version answers a request. Every worker and replica chooses alike."""

from dataclasses import dataclass
from random import random

from xxhash import xxh3_64_intdigest

from clickscore.errors import NotFound, Unavailable
from clickscore.values.names import NameIndex
from clickscore.values.scalars import cell_text, plain_text
from clickscore_service.lifecycle.servable import Servable
from clickscore_service.messages import PredictRequest


@dataclass(frozen=True)
class RoutingTable:
    """The versions of one model that take traffic. It is replaced whole, so a request never sees half of a change."""

    served: Servable | None = None
    canary: Servable | None = None
    canary_percent: float = 0
    shadow: Servable | None = None

    @property
    def loaded(self) -> dict[int, Servable]:
        """All of them, by number."""
        return {servable.version: servable for servable in (self.served, self.canary, self.shadow) if servable}


def choose_version(name: str, routing: RoutingTable, request: PredictRequest) -> Servable:
    """The version that the request names; or else the canary, for its share of keys; or else the served one."""
    canary = routing.canary if request.version is None else None
    if canary and 100 * _traffic_bucket(request, routing.served or canary, canary.version) < routing.canary_percent:
        return canary
    return loaded_version(name, routing, request.version)


def loaded_version(name: str, routing: RoutingTable, version: int | None) -> Servable:
    """The loaded version with this number, or with None the served one."""
    if version is None:
        if routing.served is None:
            raise Unavailable(f"no version of '{name}' is served; GET /models/{name} says why")
        return routing.served
    if version not in routing.loaded:
        loaded = ", ".join(map(str, routing.loaded)) or "none"
        raise NotFound(f"'version': that version of '{name}' is not loaded; loaded: {loaded}")
    return routing.loaded[version]


def _traffic_bucket(request: PredictRequest, served: Servable, seed: int) -> float:
    """A number from 0 to 1 that is the same for the same key, so raising a canary's percentage only adds keys.

    The key is `routing_key`, or else the context's entity key, or else the whole context. Each `seed` gives its canary
    other keys.
    """
    texts = [plain_text(request.routing_key)]
    if texts[0] is None:
        schema, given = served.manifest.features, NameIndex(request.context)
        columns = schema.request_columns(["context"])
        keys = [entity.key for entity in schema.entities.values() if entity.key in columns]
        texts = _context_texts(request, given, keys[:1])  # the user's, whose device or page may change
        if not any(texts):
            texts = _context_texts(request, given, sorted(columns or schema.context))
    if not any(texts):
        return random()
    return xxh3_64_intdigest("\0".join(text or "" for text in texts).encode(), seed) / 2**64


def _context_texts(request: PredictRequest, given: NameIndex, columns: list[str]) -> list[str | None]:
    values = [request.context[name] for name in map(given.find, columns) if name is not None]
    return [cell_text(value) if isinstance(value, list | dict) else plain_text(value) for value in values]
