"""The worker with no transport, and the application under a stock server, middleware and tracing."""

import asyncio
import gc
import json
import sys
import weakref
from time import monotonic

import pytest

from clickscore.errors import NotFound
from clickscore.runtime.outputs import LOGIT
from clickscore.runtime.session import RuntimeOptions
from clickscore_service.messages import parse_request
from clickscore_service.prediction.pipeline import RequestContext
from clickscore_service.settings import ServiceSettings, StoreSettings
from clickscore_service.worker import Worker
from tests.support import shop
from tests.support.helpers import copy_version
from tests.support.processes import Http, eventually, free_port
from tests.support.serving import close, refused
from tests.support.shop import request

PROGRAM = """
import json, sys, uvicorn
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from clickscore_service.http.app import Application
from clickscore_service.http.protocol import HttpProtocol
from clickscore_service.settings import ServiceSettings, StoreSettings

setup, port, repository, tables = sys.argv[1:]

def stamped(app):
    async def call(scope, receive, send):
        async def stamp(message):
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-seen", b"%d" % message["status"])]
            await send(message)
        await app(scope, receive, stamp)
    return call

app = Application(ServiceSettings(repository, StoreSettings(tables=json.loads(tables)), timeout_ms=20_000, token="t"))
if setup == "added":
    app.add_middleware(stamped)
elif setup == "wrapped":
    app = stamped(app)
elif setup == "traced":
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
options = {"root_path": "/ads", "http": "h11"} if setup == "stock" else {"http": HttpProtocol}
uvicorn.run(app, port=int(port), **options)
"""


def tables_of(trained):
    return {entity: str(trained / f"{entity}.csv") for entity in shop.KEYS}


@pytest.mark.parametrize("setup", ["stock", "added", "wrapped", "traced"])
def test_predict_works_under_a_stock_server_and_is_seen_by_middleware_and_tracing(
    running, repository, trained, expected, setup
):
    port, trace_id = free_port(), "4bf92f3577b34da6a3ce929d0e0e4736"
    server = running(
        Http([sys.executable, "-c", PROGRAM, setup, port, repository, json.dumps(tables_of(trained))], port)
    )
    replies = [server.http.post("/predict", json=request())]
    server.http.headers.update({"authorization": "Bearer t", "x-request-id": "r1"})
    replies += [
        server.http.post("/predict", json=request(), headers={"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}),
        server.http.post("/predict", content=b"{"),
        server.http.post("/v2/models/none/infer", json={"inputs": []}),
        server.http.get("/models"),
    ]

    assert [reply.status_code for reply in replies] == [401, 200, 422, 404, 200]
    close(replies[1].json()["scores"], expected[1][7, :6])
    refused(replies[2], 422, "not valid JSON")
    assert "available: shop" in replies[3].json()["error"]
    assert [reply.headers["x-request-id"] for reply in replies[1:]] == ["r1"] * 4
    if setup in ("added", "wrapped"):
        assert [reply.headers["x-seen"] for reply in replies] == ["401", "200", "422", "404", "200"]
    if setup == "traced":
        eventually(lambda: trace_id in server.log)


async def until(check):
    async with asyncio.timeout(20):
        while not check():
            await asyncio.sleep(0.02)


def with_worker(settings, folder, use):
    async def run():
        worker = Worker(settings, RuntimeOptions(), folder / "cache" / "models")
        await worker.start()
        try:
            await use(worker)
        finally:
            await worker.stop()

    asyncio.run(run())


def predict(worker, body):
    return worker.predictor.predict(parse_request(json.dumps(body).encode()), RequestContext(monotonic()))


def test_the_predictor_needs_no_transport_and_its_hook_sees_each_live_prediction(
    repository, trained, expected, tmp_path, monkeypatch
):
    seen, ads = [], [3, {"ad_id": 1}, 2]
    monkeypatch.setattr(Worker, "_on_scored", lambda _, prediction: seen.append(prediction))

    async def use(worker):
        close((await predict(worker, request(ads))).scores, expected[1][7, [3, 1, 2]])
        with pytest.raises(NotFound):
            await predict(worker, request(version=9))

    with_worker(
        ServiceSettings(str(repository), StoreSettings(tables=tables_of(trained)), timeout_ms=20_000), tmp_path, use
    )
    (prediction,) = seen
    assert (prediction.request.candidates, prediction.servable.version) == (ads, 1)
    close(prediction.probabilities[LOGIT], expected[1][7, [3, 1, 2]])


def test_a_version_closes_after_its_last_request_with_no_garbage_collection(
    repository, bundles, redis, expected, tmp_path, monkeypatch
):
    sessions, store = [], StoreSettings(redis.url, redis_timeout_ms=20_000)

    async def use(worker):
        model = worker.manager.find("shop")
        old = model.routing.served
        sessions.append(weakref.ref(old.engine._slate_session))
        with pytest.raises(Exception, match="ad_id") as kept:  # its traceback refers to the version
            await predict(worker, request([{"ad_id": [1]}]))
        may_go_on, fetch = asyncio.Event(), old.assembler.fetch

        async def slow_fetch(*arguments):
            await may_go_on.wait()
            return await fetch(*arguments)

        monkeypatch.setattr(old.assembler, "fetch", slow_fetch)
        in_flight = asyncio.create_task(predict(worker, request(range(40))))
        copy_version(bundles[2], repository, 2)
        await until(lambda: model.routing.served.version == 2)
        assert (await predict(worker, request())).version == 2
        await asyncio.sleep(0.3)
        assert sessions[0]() and not in_flight.done()
        may_go_on.set()
        close((await in_flight).scores, expected[1][7])
        await until(lambda: sessions[0]() is None)
        assert kept.tb and [path.name[:2] for path in (tmp_path / "cache/models/shop").iterdir()] == ["2-"]

    gc.disable()
    try:
        with_worker(ServiceSettings(str(repository), store, timeout_ms=60_000), tmp_path, use)
    finally:
        gc.enable()
