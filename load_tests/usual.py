"""The usual build: FastAPI with pydantic models, one MGET, dict vocabularies, one ONNX Runtime call.

python -m load_tests.usual FOLDER REDIS_URL PORT
"""

import json
import os
import sys
from bisect import bisect_right
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from redis.asyncio import Redis


class Request(BaseModel):
    context: dict[str, Any]
    candidates: list[int | dict[str, Any]]


class Reply(BaseModel):
    scores: list[float]


def one_thread_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def row_of(field, value):
    if value is None:
        return field["missing"]
    if "vocabulary" in field:
        return field["vocabulary"].get(str(value), field["unseen"])
    return field["first"] + bisect_right(field["edges"], value)


def build(folder, redis_url):
    app, redis, session = FastAPI(), Redis.from_url(redis_url), one_thread_session(folder / "model.onnx")
    fields = json.loads((folder / "fields.json").read_text())
    for field in fields:
        field["column"] = field["name"].rpartition(".")[2]
    of_user = [field for field in fields if field["is_context"]]
    of_ad = [field for field in fields if not field["is_context"] and not field["map"]]
    of_pair = [field for field in fields if field["map"]]

    @app.get("/healthz")
    async def healthz():
        return {}

    @app.post("/predict")
    async def predict(request: Request) -> Reply:
        by_id = isinstance(request.candidates[0], int)
        keys = [f"features:ad:{ad}" for ad in request.candidates] if by_id else []
        user, *ads = map(json.loads, await redis.mget([f"features:user:{request.context['user_id']}", *keys]))
        context = [row_of(field, user[field["column"]]) for field in of_user]
        maps = [(field, json.loads(user[field["map"].rpartition(".")[2]])) for field in of_pair]
        name = "column" if by_id else "name"
        ids = [
            context
            + [row_of(field, ad[field[name]]) for field in of_ad]
            + [row_of(field, seen.get(str(ad["ad_id"]), 0)) for field, seen in maps]
            for ad in (ads if by_id else request.candidates)
        ]
        (logits,) = session.run(None, {"ids": np.array(ids)})
        return Reply(scores=(1 / (1 + np.exp(-logits))).tolist())

    return app


if __name__ == "__main__":
    application = build(Path(sys.argv[1]), sys.argv[2])
    uvicorn.run(application, port=int(sys.argv[3]), loop="uvloop", access_log=False, timeout_keep_alive=600)
