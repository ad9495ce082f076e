"""The predictor: a request in and a reply out, with nothing of the transport that carried it."""

from collections.abc import Callable
from time import monotonic

from clickscore import errors
from clickscore.runtime.outputs import CONVERSION_LOGIT, LOGIT
from clickscore_service.batching.batcher import ClientDisconnected
from clickscore_service.lifecycle.manager import ModelManager
from clickscore_service.lifecycle.routing import choose_version
from clickscore_service.messages import PredictReply, PredictRequest
from clickscore_service.observability import logs, metrics
from clickscore_service.prediction.pipeline import Prediction, RequestContext, ScoringPipeline
from clickscore_service.settings import LoggedRequests

# For each error, the first that fits: its outcome in the metrics, and its status code, as HTTP numbers them.
_OUTCOMES: list[tuple[type[Exception], str, int]] = [
    (errors.Overloaded, "overloaded", 503),
    (errors.DeadlinePassed, "deadline", 504),
    (errors.StoreDown, "store_down", 503),
    (errors.Unavailable, "unavailable", 503),
    (errors.TooLarge, "too_large", 413),
    (errors.UnsupportedEncoding, "invalid", 415),
    (errors.InputError, "invalid", 422),
    (errors.NotFound, "not_found", 404),
    (ClientDisconnected, "abandoned", 400),
    (Exception, "error", 500),
]


def outcome_of(error: Exception) -> tuple[str, int]:
    """A failed request's outcome in the metrics, and its status code."""
    return next((outcome, status) for kind, outcome, status in _OUTCOMES if isinstance(error, kind))


class Predictor:
    """Routes each request to a version, scores it there, and counts and logs how it ended.

    `on_scored` is the one hook after scoring. It gets each live prediction before the reply is sent, on the event
    loop and under the version's lease, so it must be quick and must not raise.
    """

    def __init__(
        self,
        manager: ModelManager,
        pipeline: ScoringPipeline,
        on_scored: Callable[[Prediction], None],
        log_requests: LoggedRequests,
    ) -> None:
        self._manager, self._pipeline, self._on_scored, self._log_requests = manager, pipeline, on_scored, log_requests

    async def predict(self, request: PredictRequest, context: RequestContext) -> PredictReply:
        """Answer a request. What it raises has been counted, and `outcome_of` gives its status."""
        name = ""  # a label is never a caller's text
        try:
            model = self._manager.find(request.model)
            name = model.name
            servable = choose_version(name, model.routing, request)
            is_canary = not request.version and servable is not model.routing.served
            try:
                with servable.leases:
                    self._on_scored(prediction := await self._pipeline.score(servable, request, context))
            except (errors.InputError, errors.Overloaded, errors.StoreDown):
                if not is_canary or not model.routing.served:
                    raise
                servable = model.routing.served  # callers, or the store, may not have what the canary needs yet
                with servable.leases:
                    self._on_scored(prediction := await self._pipeline.score(servable, request, context))
                metrics.canary_fallbacks.labels(name).inc()
            scores = prediction.probabilities[LOGIT].tolist()
            reply = PredictReply(name, servable.version, scores, **prediction.features.warnings.reply_fields())
            if CONVERSION_LOGIT in prediction.probabilities:
                reply.conversions = prediction.probabilities[CONVERSION_LOGIT].tolist()
        except Exception as error:
            self.count_failure(error, context, name)
            raise
        self._count(context, name, reply.version, "degraded" if reply.degraded else "ok", 200)
        return reply

    def count_failure(self, error: Exception, context: RequestContext, model: str = "") -> None:
        """Count and log a failed request. A transport calls it for one that it could not read."""
        outcome, status = outcome_of(error)
        if status == 500:
            logs.exception("request failed", request_id=context.request_id, model=model)
        self._count(context, model, None, outcome, status)

    def _count(self, context: RequestContext, model: str, version: int | None, outcome: str, status: int) -> None:
        seconds = monotonic() - context.arrived
        counter, duration = metrics.request_series(model, outcome)
        counter.inc()
        if outcome != "overloaded":  # instant refusals would make an overloaded server look quick
            duration.observe(seconds)
        if self._log_requests == "all" or (context.request_id and self._log_requests == "identified"):
            logs.info(
                "request",
                request_id=context.request_id,
                model=model,
                version=version,
                status=status,
                outcome=outcome,
                ms=round(seconds * 1000, 3),
            )
