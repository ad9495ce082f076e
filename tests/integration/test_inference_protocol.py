"""The Open Inference Protocol, through Triton's own client."""

import json
from math import inf, nan

import numpy as np
import pytest
from tritonclient import http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from clickscore.bundle.manifest import Manifest
from clickscore.errors import InputError
from clickscore_service.http.kserve.messages import InferRequest
from tests.support import shop
from tests.support.helpers import copy_version
from tests.support.processes import Server
from tests.support.serving import close
from tests.support.shop import request

pytestmark = pytest.mark.xdist_group("inference")


def tensors(binary, **columns):
    arrays = {name.replace("__", "."): np.asarray(values) for name, values in columns.items()}
    return [
        http.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]


CONTEXT = {"user_id": [7], "device": np.array(["phone"], object), "hour": np.float32([9])}


@pytest.fixture(scope="module")
def server(tmp_path_factory, bundles, trained):
    repository = tmp_path_factory.mktemp("models")
    copy_version(bundles[1], repository, 1)
    with Server(repository, *shop.table_options(trained), "--timeout-ms", 20_000) as own:
        yield own


def test_tritons_client_gets_health_metadata_and_the_scores_of_predict(server, expected):
    client = http.InferenceServerClient(f"127.0.0.1:{server.port}")
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("shop", "1")
    assert not client.is_model_ready("shop", "2") and not client.is_model_ready("nothing")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("shop")
    shapes = {each["name"]: each["shape"] for each in metadata["inputs"]}
    assert metadata["versions"] == ["1"] and shapes == {"user_id": [1], "device": [1], "hour": [1], "ad_id": [-1]}
    config = client.get_model_config("shop")
    assert config == client.get_model_config("shop", "1") and config["max_batch_size"] == 0
    assert {each["name"]: each["dims"] for each in config["input"]} == shapes
    assert config["output"] == [{"name": "scores", "data_type": "TYPE_FP64", "dims": [-1]}]
    assert server.http.get("/v2/models/shop/versions/2/config").status_code == 404

    for binary in (True, False):
        outputs = [http.InferRequestedOutput("scores", binary_data=binary)]
        for ads in (np.int32([3, 1, 2]), np.array(["3", "1", "2"], object), np.uint64([[3], [1], [2]])):
            result = client.infer("shop", tensors(binary, **CONTEXT, ad_id=ads), outputs=outputs, request_id="r1")
            close(result.as_numpy("scores"), expected[1][7, [3, 1, 2]])
        assert result.get_response()["id"] == "r1" and result.get_response()["model_version"] == "1"

        inline = tensors(binary, **CONTEXT, ad_id=[1, 99], ad__tags=[[1, 2], [3, 4]], extra=[True])
        result = client.infer("shop", inline, "1", timeout=20_000_000)
        same = server.predict(request([{"ad_id": 1, "ad.tags": [1, 2]}, {"ad_id": 99, "ad.tags": [3, 4]}]))
        close(result.as_numpy("scores"), same["scores"])
        notes = {name: json.loads(note) for name, note in result.get_response()["parameters"].items()}
        assert notes == {"missing": same["missing"], "ignored": ["extra"]}

    for words, columns in {
        "lacks 'device'": {"user_id": [7], "ad_id": [1]},
        "takes one value": CONTEXT | {"user_id": [7, 8], "ad_id": [1, 2]},
        "same first dimension": CONTEXT | {"ad_id": [1, 2], "ad__price": [1.0]},
        "finite": CONTEXT | {"ad_id": [1], "ad__price": [np.inf]},
        "10,000": CONTEXT | {"ad_id": range(10_001)},
    }.items():
        with pytest.raises(InferenceServerException, match=words):
            client.infer("shop", tensors(True, **columns))

    def tensor(**changes):
        return {
            "inputs": [
                {"name": "ad_id", "shape": [2], "datatype": "BYTES", "parameters": {"binary_data_size": 4}} | changes
            ]
        }

    for body in (
        tensor(),
        tensor(datatype="INT64"),
        tensor(datatype="x"),
        tensor(parameters={"binary_data_size": "4"}),
        tensor(data=[1]),
        {},
    ):
        head = json.dumps(body).encode()
        reply = server.http.post(
            "/v2/models/shop/infer",
            content=head + b"\xff" * 4,
            headers={"Inference-Header-Content-Length": str(len(head))},
        )
        assert reply.status_code == 400 and reply.json().keys() == {"error"}
    assert server.http.post("/v2/models/shop/versions/x/infer", json={}).status_code == 404


def message(**changes):
    """Each input is (shape, datatype, data)."""
    given = {"user_id": ([1], "INT64", [7]), "device": ([1], "BYTES", ["phone"]), "hour": ([1], "FP64", [9])}
    given |= {"ad_id": ([2], "INT64", [1, 2])} | {name.replace("__", "."): own for name, own in changes.items()}
    keys = ("name", "shape", "datatype", "data")
    return {"inputs": [dict(zip(keys, (name, *own), strict=True)) for name, own in given.items()]}


def infer(server, body):
    return server.http.post("/v2/models/shop/infer", content=json.dumps(body))


def scores(server, body):
    reply = infer(server, body)
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"][0]["data"]


def refusal(server, body):
    reply = infer(server, body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_may_compress_its_requests(server, expected, algorithm, binary):
    client, inputs = http.InferenceServerClient(f"127.0.0.1:{server.port}"), tensors(binary, **CONTEXT, ad_id=[3, 1])
    close(
        client.infer("shop", inputs, request_compression_algorithm=algorithm).as_numpy("scores"), expected[1][7, [3, 1]]
    )


def test_nan_is_missing_and_nothing_else_that_json_lacks_is_let_in(server):
    def body(missing, **more):
        columns = {"ad__price": ([2], "FP64", [missing, 1.5]), "ad__tags": ([2, 2], "FP64", [[1, missing], [2, 3]])}
        return message(**columns | {"ad__topic": ([2], "BYTES", [missing, "NaN"])} | more)

    assert scores(server, body(nan)) == scores(server, body(None)) != scores(server, body(0))
    assert "finite" in refusal(server, body(nan, ad__price=([2], "FP64", [-inf, 1])))
    assert "not valid JSON" in refusal(server, body(nan, device=([1], "BYTES", ["\ud800"])))
    assert "shape" in refusal(server, body(nan, device=("1", "BYTES", ["phone"])))


def test_null_stands_for_any_optional_part(server, expected):
    inputs = [tensor | {"parameters": None} for tensor in message()["inputs"]]
    for more in (
        {"parameters": None, "outputs": None, "id": None},
        {"outputs": [{"name": "scores", "parameters": None}]},
        {"parameters": dict.fromkeys(["timeout", "timeout_ms", "routing_key", "binary_data_output"])},
    ):
        close(scores(server, {"inputs": inputs} | more), expected[1][7, [1, 2]])


@pytest.mark.parametrize(
    "data", [[[1, 2, 3], [4]], [[1, 2], 3, 4], [[1, 2, 3, 4]], [[1], [2], [3], [4]], [[], [1] * 4]]
)
def test_rows_that_disagree_with_the_shape_are_refused(server, data):
    assert "'ad.tags' has the shape [2, 2], but its row" in refusal(server, message(ad__tags=([2, 2], "INT64", data)))


@pytest.mark.parametrize(
    ("shape", "data", "meant"),
    [
        ([2], ["food", "cars"], ["food", "cars"]),
        ([3], ["food"] * 3, ["food"] * 3),
        ([0], [], []),
        ([2], [None, None], []),
        ([1], ["food|cars"], ["food", "cars"]),
        ([2], ["food|cars"] * 2, ["food", "cars"]),
        ([2, 1], ["food"] * 2, ["food"]),
        ([1, 2], ["food"] * 2, ["food"] * 2),
    ],
    ids=str,
)
def test_a_context_list_may_be_flat_or_repeated_for_each_candidate(server, shape, data, meant):
    same = request([1, 2])
    same["context"]["user.likes"] = meant
    close(scores(server, message(user__likes=(shape, "BYTES", data))), server.predict(same)["scores"])


def test_a_column_of_different_context_lists_is_refused(server):
    assert "[1, L]" in refusal(server, message(user__likes=([2], "BYTES", ["food|cars", "sport"])))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ad_id": ([2], "FP32", [1, float(np.float32(2**24 + 1))])}, "'ad_id'.*FP32.*INT64 or BYTES"),
        ({"user_id": ([1], "FP16", [-2050])}, "'user_id'.*FP16"),
        ({"ad__tags": ([2, 2], "FP32", [[1, nan], [1e9, 2]])}, "'ad.tags'"),
        ({"ad__advertiser_id": ([2], "FP64", [1, 2.0**60])}, "'ad.advertiser_id'.*FP64"),
        ({"user__likes": ([2], "BYTES", ["food"] * 2)}, r"'user.likes'.*\[1, 2\].*\[2, 1\]"),
        ({"ad_id": ([2], "FP32", [1, 2**24 - 1]), "user_id": ([1], "FP16", [2047])}, None),
        ({"ad__price": ([2], "FP32", [1e9, 1]), "extra": ([1], "FP16", [4096])}, None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_may_be_misread_is_refused_from_format_2_on(server, bundles, changes, words):
    body, manifest = message(**changes), Manifest.read(bundles[1])

    def read(format_version):
        own = manifest.features.model_copy(update={"format_version": format_version})
        return InferRequest(json.dumps(body).encode(), {}, ["scores"]).request(own, "shop", None)

    assert infer(server, body).status_code == (400 if words else 200)
    assert len(read(1).candidates) == 2
    if words:
        with pytest.raises(InputError, match=words):
            read(2)
    else:
        assert read(2) == read(1)
