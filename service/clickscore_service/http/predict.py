"""The scoring routes: `POST /predict`, and the Open Inference Protocol's infer."""

import re
from time import monotonic

from starlette.types import Receive, Scope

from clickscore_service.batching.batcher import ClientDisconnected
from clickscore_service.http.bodies import BodyReader
from clickscore_service.http.errors import HttpResponse, error_response, response_for_error
from clickscore_service.http.kserve.messages import InferRequest
from clickscore_service.http.kserve.routes import version_number
from clickscore_service.http.pacing import RefusalPacer
from clickscore_service.lifecycle.routing import loaded_version
from clickscore_service.messages import PredictRequest, encode_json, parse_request
from clickscore_service.observability import logs, metrics
from clickscore_service.worker import Worker

INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")

_JSON = [(b"content-type", b"application/json")]


class PredictEndpoint:
    def __init__(self, service: Worker) -> None:
        self._service, self._logged = service, service.settings.log_requests
        self._pacer = RefusalPacer()

    async def __call__(
        self,
        scope: Scope,
        headers: dict[bytes, bytes],
        receive: Receive,
        request_id: str | None,
        infer: re.Match[str] | None,
    ) -> HttpResponse:
        """`infer` is the match of INFER_PATH, if the request came that way."""
        name, version, started = "", None, monotonic()
        began = started
        try:
            with BodyReader() as body:
                declared_bytes = int(headers.get(b"content-length", 0))
                content = await body.read(receive, declared_bytes, headers.get(b"content-encoding"))
                inference, request = (
                    self._inference(infer, content, headers) if infer else (None, parse_request(content))
                )
                model = self._service.manager.find(request.model)
                name, started = model.name, scope["caller"].arrived
                answer = await self._service.predictor.predict(model, request, scope["caller"])
            reply = inference.reply(answer) if inference else HttpResponse(200, _JSON, encode_json(answer))
            version, outcome = answer.version, "degraded" if answer.degraded else "ok"
        except ClientDisconnected:
            if refusal := scope.get("refusal"):  # the connection has sent and counted it
                return refusal  # type: ignore[no-any-return]
            reply, outcome = error_response(400, "the connection closed before the reply"), "abandoned"
        except Exception as error:
            reply, outcome = response_for_error(error, scope["path"])
            if reply.status == 500:
                logs.exception("request failed", request_id=request_id, model=name)
        seconds = monotonic() - started
        count, duration = metrics.request_series(name, outcome)
        count.inc()
        if outcome != "overloaded":  # instant refusals would make an overloaded server look quick
            duration.observe(seconds)
        if self._logged == "all" or (request_id and self._logged == "identified"):
            logs.info(
                "request",
                request_id=request_id,
                model=name,
                version=version,
                status=reply.status,
                outcome=outcome,
                ms=round(seconds * 1000, 3),
            )
        if outcome == "overloaded" and (turn := self._pacer.turn(monotonic() - began)):
            await turn
        return reply

    def _inference(
        self, path: re.Match[str], content: bytes, headers: dict[bytes, bytes]
    ) -> tuple[InferRequest, PredictRequest]:
        name, version = path[1], version_number(path[2])
        schema = loaded_version(name, self._service.manager.find(name).routing, version).manifest.features
        inference = InferRequest(content, headers)
        return inference, inference.request(schema, name, version)
