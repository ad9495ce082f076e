"""Error responses: RFC 9457 problem documents, or the Open Inference Protocol's own form under `/v2`."""

from dataclasses import dataclass
from http.client import responses

from msgspec import Struct

from clickscore.errors import ClickscoreError
from clickscore_service.batching.batcher import ClientDisconnected
from clickscore_service.http.bodies import ACCEPTED_ENCODINGS
from clickscore_service.messages import encode_json
from clickscore_service.observability import metrics
from clickscore_service.prediction.predictor import outcome_of

Headers = list[tuple[bytes, bytes]]
MEDIA_TYPE = "application/problem+json"

_REFUSAL_OUTCOMES = {401: "unauthorized", 404: "not_found", 408: "too_slow", 431: "too_large"}
_EXTRA_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    415: [(b"accept-encoding", ACCEPTED_ENCODINGS)],
    503: [(b"retry-after", b"1")],
}


class Problem(Struct):
    """An error, as RFC 9457 describes it."""

    type: str
    title: str
    status: int
    detail: str


@dataclass(slots=True)
class HttpResponse:
    """A whole response, lighter than Starlette's."""

    status: int
    headers: Headers
    body: bytes


def error_response(status: int, detail: str, path: str = "") -> HttpResponse:
    """An error in the form that the request's `path` calls for."""
    extra_headers = _EXTRA_HEADERS.get(status, ())
    if path.startswith("/v2"):
        headers = [(b"content-type", b"application/json"), *extra_headers]
        return HttpResponse(400 if status == 422 else status, headers, encode_json({"error": detail}))
    body = encode_json(Problem("about:blank", responses[status], status, detail))
    return HttpResponse(status, [(b"content-type", MEDIA_TYPE.encode()), *extra_headers], body)


def response_for_error(error: Exception, path: str) -> HttpResponse:
    """The response to a failed request. Only the errors that clickscore raises on purpose show their text."""
    if isinstance(error, ClientDisconnected):
        detail = "the connection closed before the reply"
    else:
        detail = str(error) if isinstance(error, ClickscoreError) else "an internal error; the server's log has it"
    return error_response(outcome_of(error)[1], detail, path)


def count_refusal(status: int) -> None:
    """Count a request that is refused by the connection, the token or the router, so before any model is known."""
    metrics.requests.labels("", _REFUSAL_OUTCOMES.get(status, "invalid")).inc()
