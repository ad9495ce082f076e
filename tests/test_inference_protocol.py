"""The Open Inference Protocol, through Triton's own client."""

import json

import numpy as np
import pytest
from tritonclient import http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.shop import request
from tests.test_predict import close


def tensors(binary, **columns):
    arrays = {name.replace("__", "."): np.asarray(values) for name, values in columns.items()}
    return [
        http.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]


CONTEXT = {"user_id": [7], "device": np.array(["phone"], object), "hour": np.float32([9])}


def test_tritons_client_gets_health_metadata_and_the_scores_of_predict(serve, expected):
    server = serve()
    client = http.InferenceServerClient(f"127.0.0.1:{server.port}")
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("shop", "1")
    assert not client.is_model_ready("shop", "2") and not client.is_model_ready("nothing")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("shop")
    shapes = {each["name"]: each["shape"] for each in metadata["inputs"]}
    assert metadata["versions"] == ["1"] and shapes == {"user_id": [1], "device": [1], "hour": [1], "ad_id": [-1]}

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
