"""Serve an ONNX file on ready-encoded ids: servers.py triton|mosec MODEL PORT FIELDS MOST_BATCHED"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from mosec import Server, Worker

if __name__ == "__main__":  # mosec's workers are spawned, and it reads the command line itself
    os.environ["PEER_ARGUMENTS"] = "\n".join(sys.argv[1:])
KIND, MODEL, PORT, FIELDS, MOST_BATCHED = os.environ["PEER_ARGUMENTS"].split("\n")


def predictor():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(MODEL, options, ["CPUExecutionProvider"])
    inputs = session.get_inputs()
    ends = np.cumsum([each.shape[1] for each in inputs])[:-1]
    dtype = np.int64 if inputs[0].type == "tensor(int64)" else np.int32

    def score(ids):
        feeds = {
            each.name: np.ascontiguousarray(own, dtype)
            for each, own in zip(inputs, np.split(ids, ends, axis=1), strict=True)
        }
        return 1 / (1 + np.exp(-session.run(["logit"], feeds)[0]))

    return score


class Scoring(Worker):
    def __init__(self):
        self._score = predictor()

    def deserialize(self, data):
        return np.frombuffer(data, np.int32).reshape(-1, int(FIELDS))

    def serialize(self, data):
        return data.tobytes()

    def forward(self, data):
        return np.split(self._score(np.concatenate(data)), np.cumsum(list(map(len, data)))[:-1])


def serve_mosec():
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", PORT, "--timeout", "60000", "--log-level", "error"]
    server = Server()
    server.append_worker(Scoring, max_batch_size=int(MOST_BATCHED), max_wait_time=1)
    server.run()


def serve_triton():
    from pytriton.decorators import batch
    from pytriton.model_config import ModelConfig, Tensor
    from pytriton.triton import Triton, TritonConfig

    score = predictor()
    config = TritonConfig(
        http_address="127.0.0.1", http_port=int(PORT), allow_grpc=False, allow_metrics=False, log_verbose=0
    )
    with Triton(config=config) as triton:
        triton.bind(
            model_name="bench",
            infer_func=batch(lambda ids: {"scores": score(ids)[:, None]}),
            inputs=[Tensor(name="ids", dtype=np.int32, shape=(int(FIELDS),))],
            outputs=[Tensor(name="scores", dtype=np.float32, shape=(1,))],
            config=ModelConfig(max_batch_size=int(MOST_BATCHED)),
        )
        triton.serve()


if __name__ == "__main__":
    {"triton": serve_triton, "mosec": serve_mosec}[KIND]()
