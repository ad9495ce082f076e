"""The Open Inference Protocol's health and metadata routes."""

from importlib.metadata import version as release
from typing import Any

from fastapi import APIRouter

from clickscore.schema import Feature
from clickscore_service.lifecycle.routing import loaded_version
from clickscore_service.lifecycle.servable import Servable
from clickscore_service.messages import reply_outputs
from clickscore_service.worker import Worker


def version_number(text: str | None) -> int | None:
    """The version in a path. Text that is not a number gives 0, which no version has."""
    return None if text is None else int(text) if text.isascii() and text.isdigit() and len(text) < 16 else 0


def build_kserve_routes(worker: Worker) -> APIRouter:
    router = APIRouter(prefix="/v2", include_in_schema=False)

    def find(name: str, version: str | None) -> Servable:
        return loaded_version(name, worker.manager.find(name).routing, version_number(version))

    @router.get("")
    async def server() -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration"]
        return {"name": "clickscore", "version": release("clickscore"), "extensions": extensions}

    @router.get("/health/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @router.get("/health/ready")
    async def ready() -> dict[str, bool]:
        worker.check_ready()
        return {"ready": True}

    @router.get("/models/{name}/ready")
    @router.get("/models/{name}/versions/{version}/ready")
    async def model_ready(name: str, version: str | None = None) -> dict[str, Any]:
        return {"name": find(name, version).name, "ready": True}

    @router.get("/models/{name}")
    @router.get("/models/{name}/versions/{version}")
    async def model(name: str, version: str | None = None) -> dict[str, Any]:
        found = find(name, version)
        schema, example = found.manifest.features, found.example()
        inputs = [
            _describe_input(column, schema.features.get(column), rows)
            for columns, rows in ((example["context"], 1), (example["candidates"][0], -1))
            for column in columns
        ]
        return {
            "name": name,
            "versions": list(map(str, worker.manager.find(name).routing.loaded)),
            "platform": "onnx_onnxv1",
            "inputs": inputs,
            "outputs": [
                {"name": output, "datatype": "FP64", "shape": [-1]} for output in reply_outputs(found.manifest)
            ],
        }

    @router.get("/models/{name}/config")
    @router.get("/models/{name}/versions/{version}/config")
    async def config(name: str, version: str | None = None) -> dict[str, Any]:
        """The metadata in the form of Triton's model configuration. A request is one slate, so it has no batch axis."""
        metadata = await model(name, version)
        tensors = {side: list(map(_config_entry, metadata[f"{side}s"])) for side in ("input", "output")}
        return {"name": name, "platform": metadata["platform"], "max_batch_size": 0, **tensors}

    return router


def _describe_input(name: str, feature: Feature | None, rows: int) -> dict[str, Any]:
    """An input's metadata. `feature` is None for a key or a map that is no feature."""
    if feature and feature.type == "vector":
        return {"name": name, "datatype": "FP32", "shape": [rows, feature.size]}
    return {"name": name, "datatype": "FP64" if feature and feature.type == "number" else "BYTES", "shape": [rows]}


def _config_entry(tensor: dict[str, Any]) -> dict[str, Any]:
    datatype = "STRING" if tensor["datatype"] == "BYTES" else tensor["datatype"]
    return {"name": tensor["name"], "data_type": f"TYPE_{datatype}", "dims": tensor["shape"]}
