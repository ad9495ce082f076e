"""Errors as RFC 9457 problem documents."""

from dataclasses import dataclass
from http.client import responses

from msgspec import Struct

from clickscore import errors
from clickscore_service.http.bodies import ACCEPTED_ENCODINGS
from clickscore_service.messages import encode_json
from clickscore_service.observability import metrics

Headers = list[tuple[bytes, bytes]]
MEDIA_TYPE = "application/problem+json"


class ProblemDetails(Struct):
    type: str
    title: str
    status: int
    detail: str


@dataclass(slots=True)
class HttpResponse:
    status: int
    headers: Headers
    body: bytes


_KINDS: list[tuple[type[Exception], int, str]] = [  # the first that fits: its status, and its outcome in the metrics
    (errors.Overloaded, 503, "overloaded"),
    (errors.DeadlinePassed, 504, "deadline"),
    (errors.StoreDown, 503, "store_down"),
    (errors.Unavailable, 503, "unavailable"),
    (errors.TooLarge, 413, "too_large"),
    (errors.UnsupportedEncoding, 415, "invalid"),
    (errors.InputError, 422, "invalid"),
    (errors.NotFound, 404, "not_found"),
    (Exception, 500, "error"),
]
_REFUSALS = {401: "unauthorized", 404: "not_found", 408: "too_slow", 431: "too_large"}  # outcomes, by status
_EXTRA_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    415: [(b"accept-encoding", ACCEPTED_ENCODINGS)],
    503: [(b"retry-after", b"1")],
}


def error_response(status: int, detail: str, path: str = "") -> HttpResponse:
    if path.startswith("/v2"):  # the Open Inference Protocol has a form of its own
        headers = [(b"content-type", b"application/json"), *_EXTRA_HEADERS.get(status, ())]
        return HttpResponse(400 if status == 422 else status, headers, encode_json({"error": detail}))
    body = encode_json(ProblemDetails("about:blank", responses[status], status, detail))
    return HttpResponse(status, [(b"content-type", MEDIA_TYPE.encode()), *_EXTRA_HEADERS.get(status, ())], body)


def count_refusal(status: int) -> None:
    """Count a request that is refused by the connection, the token or the router, so before any model is known."""
    metrics.requests.labels("", _REFUSALS.get(status, "invalid")).inc()


def response_for_error(error: Exception, path: str) -> tuple[HttpResponse, str]:
    status, outcome = next((status, outcome) for kind, status, outcome in _KINDS if isinstance(error, kind))
    detail = str(error) if isinstance(error, errors.ClickscoreError) else "an internal error; the server's log has it"
    return error_response(status, detail, path), outcome
