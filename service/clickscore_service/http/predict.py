"""The scoring routes, `POST /predict` and the Open Inference Protocol's infer: HTTP in and out of the predictor."""

import re
from time import monotonic

from starlette.types import Receive, Scope

from clickscore.errors import Overloaded
from clickscore_service.http.bodies import BodyReader
from clickscore_service.http.errors import HttpResponse, response_for_error
from clickscore_service.http.kserve.messages import InferRequest
from clickscore_service.http.kserve.routes import version_number
from clickscore_service.http.pacing import RefusalPacer
from clickscore_service.http.protocol import REFUSAL, REQUEST_CONTEXT
from clickscore_service.lifecycle.routing import loaded_version
from clickscore_service.messages import PredictRequest, encode_json, parse_request, reply_outputs
from clickscore_service.prediction.pipeline import RequestContext
from clickscore_service.worker import Worker

INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")

_JSON_HEADERS = [(b"content-type", b"application/json")]


class PredictEndpoint:
    """Reads a scoring request, calls the predictor, and turns its reply or error into a response."""

    def __init__(self, worker: Worker) -> None:
        self._manager, self._predictor = worker.manager, worker.predictor
        self._pacer = RefusalPacer()

    async def __call__(
        self,
        scope: Scope,
        headers: dict[bytes, bytes],
        receive: Receive,
        request_id: str | None,
        infer_match: re.Match[str] | None,
    ) -> HttpResponse:
        """Answer one request. `infer_match` is its path's match of INFER_PATH, if it came that way."""
        started, context = monotonic(), None
        try:
            with BodyReader() as reader:
                body = await reader.read(receive, headers)
                infer, request = (
                    self._parse_infer(infer_match, body, headers) if infer_match else (None, parse_request(body))
                )
                context = scope.get(REQUEST_CONTEXT) or RequestContext(monotonic())
                context.request_id = request_id
                reply = await self._predictor.predict(request, context)
        except Exception as error:
            if refusal := scope.get(REFUSAL):  # the connection has sent and counted it
                return refusal  # type: ignore[no-any-return]
            if context is None:  # so the predictor has not seen it
                self._predictor.count_failure(error, RequestContext(started, request_id=request_id))
            response = response_for_error(error, infer_match[0] if infer_match else "")
            delay = self._pacer.delay(monotonic() - started) if isinstance(error, Overloaded) else None
        else:
            return infer.reply(reply) if infer else HttpResponse(200, _JSON_HEADERS, encode_json(reply))
        if delay:
            await delay
        return response

    def _parse_infer(
        self, match: re.Match[str], body: bytes, headers: dict[bytes, bytes]
    ) -> tuple[InferRequest, PredictRequest]:
        name, version = match[1], version_number(match[2])
        manifest = loaded_version(name, self._manager.find(name).routing, version).manifest
        infer = InferRequest(body, headers, reply_outputs(manifest))
        return infer, infer.request(manifest.features, name, version)
