"""Long lists cost the memory and time of their own members, and change no neighbour's score."""

import gzip
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickscore.bundle.bundle import LOGIT_TOLERANCE, Bundle, GoldenRequest
from clickscore.errors import BundleError, Overloaded
from clickscore.runtime.batch_limits import BatchLimits
from clickscore.runtime.session import RuntimeOptions
from clickscore_service.batching.admission import MAX_LIST_BYTES_IN_FLIGHT, AdmissionController
from clickscore_service.inference.planner import RunPlan
from tests.support import shop
from tests.support.helpers import Proxy, ok, peak_mb, train
from tests.support.processes import CLICKSCORE, Server, eventually
from tests.support.serving import refused

pytestmark = pytest.mark.xdist_group("long_lists")

MOST_GROWTH = 120 * 2**20  # of a server's peak memory; padding every row to the longest takes gigabytes
LONG_AD, LONG_USER = 39, 59
TAGS, LIKES = [str(at % 6) for at in range(1000)], ["sport", "food", "cars", "food"] * 250
CROSSES = [["user.likes", "ad.tags"], ["user.likes", "ad_id"], ["user.likes", "ad.tags", "words"]]


def write_shop(folder):
    """The shop with crossed lists. After training, one stored user and one stored ad get 1,000 members."""
    config = shop.write(folder, candidate={"words": {"type": "list", "optional": True}})
    pl.read_csv(folder / "log.csv").with_columns(words=pl.lit("a,b")).write_csv(folder / "log.csv")
    model = {"type": "wide_deep", "dim": 32, "mlp": [16], "crosses": CROSSES, "hash_buckets": 101}
    options = ["--set", f"model={json.dumps(model)}", "--set", "training.epochs=1"]
    train(config, folder / "models", "--force", *options)
    for entity, column, key, text in [
        ("ad", "tags", LONG_AD, ",".join(TAGS)),
        ("user", "likes", LONG_USER, "|".join(LIKES)),
    ]:
        table = pl.read_csv(folder / f"{entity}.csv")
        table[key, column] = text
        table.write_csv(folder / f"{entity}.csv")


@pytest.fixture(scope="module")
def crossed(shared):
    return shared("long_lists", write_shop)


@pytest.fixture(scope="module")
def bundle(crossed):
    return Bundle(crossed / "models/shop/1", RuntimeOptions())


def peak_bytes(server):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


@pytest.fixture(scope="module", params=["--no-padded", "--padded"])
def started(request, crossed):
    with Server(crossed / "models", *shop.table_options(crossed), "--timeout-ms", 60_000, request.param) as own:
        yield own, peak_bytes(own)


@pytest.fixture
def server(started):
    """Fails the test if the server's peak memory has grown by much since it started."""
    own, at_start = started
    yield own
    assert peak_bytes(own) - at_start < MOST_GROWTH


def close(scores, expected):
    """A float32 sum of 1,000 members depends a little on its order. A score moves a quarter as far as its logit."""
    np.testing.assert_allclose(scores, expected, atol=LOGIT_TOLERANCE / 4, rtol=0)


def alone(server, candidates, user=7):
    return np.array([server.predict(shop.request([each], user))["scores"][0] for each in candidates])


def test_one_long_list_among_many_candidates(server):
    kinds = [*range(8), LONG_AD, {"ad_id": 3, "ad.tags": TAGS}, {"ad_id": 4, "words": ["a"] * 1000}]
    chosen = np.random.default_rng(0).integers(8, size=10_000)
    chosen[[5, 4000, 9999]] = 8, 9, 10
    close(server.predict(shop.request([kinds[at] for at in chosen]))["scores"], alone(server, kinds)[chosen])


def test_a_long_context_list_with_many_candidates_and_crossed_with_a_long_one(server):
    ads = [*range(8)] * 300
    ads[100] = LONG_AD
    each = dict(zip([*range(8), LONG_AD], alone(server, [*range(8), LONG_AD], LONG_USER), strict=True))
    close(server.predict(shop.request(ads, LONG_USER))["scores"], [each[ad] for ad in ads])


def test_small_requests_with_long_lists_among_others(server):
    bodies = [shop.request([ad], user) for user in (7, LONG_USER) for ad in (1, LONG_AD)]
    bodies += [shop.request([ad, 2]) for ad in range(8)]
    wanted = [server.predict(body)["scores"] for body in bodies]
    with ThreadPoolExecutor(48) as threads:
        for reply, own in zip(threads.map(server.predict, bodies * 8), wanted * 8, strict=True):
            close(reply["scores"], own)


def test_many_requests_whose_candidates_all_have_a_long_stored_list(server):
    wanted = alone(server, [LONG_AD])
    with ThreadPoolExecutor(12) as threads:
        for reply in threads.map(server.predict, [shop.request([LONG_AD] * 3000)] * 12):
            close(reply["scores"], wanted.repeat(3000))
    assert server.metric("feature_values_total", feature="ad.tags", state="known") >= 12 * 3000 * 1000


def test_requests_that_are_slow_for_their_lists_are_refused_and_not_left_to_time_out(server):
    slow = shop.request([LONG_AD] * 400, LONG_USER, timeout_ms=300)  # 400 million combinations
    with ThreadPoolExecutor(8) as threads:
        statuses = [reply.status_code for reply in threads.map(server.post, [slow] * 8)]
    assert set(statuses) == {503, 504}
    assert len(server.predict(shop.request())["scores"]) == 6


def test_a_row_with_too_many_combinations_is_refused_by_name(server):
    body = shop.request([1, {"ad_id": LONG_AD, "words": ["a"] * 1000}], LONG_USER)
    refused(server.post(body), 413, "'user.likes'", "'ad.tags'", "'words'", "1,000,000,000", "max_length")


def test_a_gzip_bomb_is_not_unpacked(server):
    bomb = gzip.compress(bytes(2**24), 9) * 60
    refused(server.http.post("/predict", content=bomb, headers={"Content-Encoding": "gzip"}), 413, "8 MiB")


def test_large_requests_at_once_read_their_records_in_steps_and_score_alike(serve, redis, expected):
    proxy, ads = Proxy(redis.port), [*range(shop.ADS)] * 60
    server = serve("--redis", f"redis://127.0.0.1:{proxy.port}", "--redis-timeout-ms", 20_000)
    proxy.may_reply.clear()
    with ThreadPoolExecutor() as threads:
        replies = threads.map(server.predict, [shop.request(ads, user) for user in range(3)])
        eventually(lambda: server.metric("requests_in_flight") == 3)
        proxy.may_reply.set()
        for user, reply in enumerate(replies):
            close(reply["scores"], expected[1][user, ads])
    assert server.metric("cache_hits_total", entity="ad") > 0  # a later step finds what an earlier one read
    proxy.close()


def test_explain_runs_long_lists_apart(crossed, tmp_path):
    def command(ads):
        (tmp_path / "request.json").write_text(json.dumps(shop.request(ads, LONG_USER)))
        options = [*shop.table_options(crossed), "--repository", crossed / "models", "--json"]
        return list(map(str, ["explain", tmp_path / "request.json", *options]))

    ads = [1] * 50 + [LONG_AD] + [2] * 49
    megabytes, output = peak_mb(*CLICKSCORE, *command(ads))
    assert megabytes < 400
    for at in (0, 50, 99):
        together, [apart] = json.loads(output)["candidates"][at], ok(*command([ads[at]])).json["candidates"]
        assert together["features"] == apart["features"] and together["score"] == pytest.approx(
            apart["score"], abs=1e-6
        )


def test_a_bundle_checks_long_lists_apart_and_still_every_row(bundle, monkeypatch):
    golden, shapes, run = bundle.golden[-1], [], bundle.rows_session.outputs
    context, candidates = golden.context | {"user.likes": LIKES[:200]}, [*golden.candidates] * 8
    candidates[7] = candidates[7] | {"ad.tags": TAGS}
    requests = [GoldenRequest(context=context, candidates=[each], logits=[]) for each in candidates]
    wanted = [run(dict.__or__(*bundle.encode(each)))["logit"].item() for each in requests]
    monkeypatch.setattr(
        bundle.rows_session, "outputs", lambda own: shapes.append(own["candidate_list_0"].shape) or run(own)
    )
    monkeypatch.setattr(bundle, "_tolerance", 1e-4 * max(map(abs, wanted)))

    bundle.check([GoldenRequest(context=context, candidates=candidates, logits=wanted)])

    assert sum(rows for rows, _ in shapes) == len(candidates) and (1, 1000) in shapes
    for at in (7, -1):
        wrong = np.array(wanted)
        wrong[at] += 1 + max(map(abs, wanted))
        with pytest.raises(BundleError, match="rows graph"):
            bundle.check([GoldenRequest(context=context, candidates=candidates, logits=wrong.tolist())])


@given(
    st.lists(st.tuples(*[st.sampled_from([1, 2, 3, 20, 200, 1000])] * 2), max_size=60),
    st.integers(1, 40),
    st.sampled_from([{"type": "lr"}, {"type": "poly2"}, {"type": "ffm", "dim": 8}]),
    st.booleans(),
)
def test_groups_hold_each_row_once_and_stay_within_the_limit(bundle, rows, most_rows, model, slate):
    batching, (likes, tags) = BatchLimits(bundle.encoder, model, 50_000), np.array(rows, np.int64).reshape(-1, 2).T
    lengths = {"context_list_0": likes, "candidate_list_0": tags, "candidate_list_1": 2}
    groups = list(batching.groups(lengths, len(rows), most_rows, slate))
    assert sorted(row for group in groups for row in group) == list(range(len(rows)))
    for group in groups:
        widths = lengths | {"context_list_0": likes[group].max(), "candidate_list_0": tags[group].max()}
        assert len(group) <= max(1, min(most_rows, batching.rows_that_fit(widths, slate)))


def test_one_long_row_adds_one_run_and_short_rows_stay_in_order(bundle):
    lengths = {name: np.full(1000, 2) for name in bundle.batch_limits.max_lengths}
    groups = list(bundle.batch_limits.groups(lengths, 1000, 128))
    assert len(groups) == 8 and np.concatenate(groups).tolist() == list(range(1000))
    lengths["context_list_0"][500] = lengths["candidate_list_0"][500] = 1000
    assert [len(group) for group in bundle.batch_limits.groups(lengths, 1000, 128)] == [128] * 7 + [103, 1]


@pytest.mark.parametrize(
    ("model", "cells"),
    [
        ({"type": "lr"}, 111 * 4),
        ({"type": "ffm", "dim": 2}, 111 * (4 + 2 * 13)),
        ({"type": "poly2"}, 111 * 4 + 6 * (111 * 10 + 1000 + 100 + 10)),
        ({"type": "fgcnn", "dim": 3, "classifier": {"crosses": [["user.likes", "ad.tags"]]}}, 111 * 10 + 6 * 1000),
    ],
    ids=str,
)
def test_cells_follow_the_models_embeddings_and_crosses(bundle, model, cells):
    lengths = {"context_list_0": 100, "candidate_list_0": 10, "candidate_list_1": 1}
    assert BatchLimits(bundle.encoder, model, 1).cells(lengths) == (0, cells)


def test_long_lists_are_refused_only_while_other_requests_hold_too_many():
    admission, engine = AdmissionController(None, None), SimpleNamespace(needs_device_thread=False)
    first, second = (admission.admit(engine, RunPlan(0), 1, 60) for _ in range(2))
    for held in (1, 2):
        admission.count_list_bytes(first, held * MAX_LIST_BYTES_IN_FLIGHT)
    admission.count_list_bytes(second, 4000)
    with pytest.raises(Overloaded, match="long lists"):
        admission.count_list_bytes(second, 2**20)
    admission.release(first)
    admission.count_list_bytes(second, 2**20)
