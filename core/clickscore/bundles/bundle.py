"""One version, opened: its encoder and graphs, proven against the logits that PyTorch gave."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from clickscore.bundles.manifest import Manifest, Part
from clickscore.bundles.runtime import Graph, Hardware
from clickscore.encoding.encoder import Encoder, Inputs
from clickscore.errors import BundleError

GOLDEN_FILE = "golden.json"
LOGIT_TOLERANCE = 1e-4
_TF32_LOGIT_TOLERANCE = 2e-2


class Golden(Part):
    """A request with every feature inline, and PyTorch's answer."""

    context: dict[str, Any]
    candidates: list[dict[str, Any]]
    logits: list[float]


GOLDEN_LIST = TypeAdapter(list[Golden])


class Bundle:
    """Files are memory-mapped: nothing may rewrite `folder` while this object lives."""

    def __init__(self, folder: Path, hardware: Hardware) -> None:
        self.manifest = Manifest.read(folder)
        self.manifest.verify(folder, self.manifest.serving_files)
        self.schema = self.manifest.features
        try:
            self.encoder = Encoder.load(self.schema, folder)
            self.rows = Graph(folder / self.manifest.graphs["rows"], hardware)
            self.slate = Graph(folder / self.manifest.graphs["slate"], hardware)
            self.golden = GOLDEN_LIST.validate_json((folder / GOLDEN_FILE).read_bytes())
            self.check(self.golden, _TF32_LOGIT_TOLERANCE if hardware.tf32 else LOGIT_TOLERANCE)
        except (BundleError, OSError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise BundleError(f"cannot be loaded: {' '.join(str(error).split())[:300]}") from error

    def encode(self, request: Golden) -> tuple[Inputs, Inputs]:
        context = self.encoder.encode_rows([request.context], "context")
        return context, self.encoder.encode_rows(request.candidates, "candidate")

    def check(self, requests: Sequence[Golden], tolerance: float = LOGIT_TOLERANCE) -> None:
        for request in requests:
            context, candidates = self.encode(request)
            answers = {
                "rows": self.rows.logits(repeated(context, len(request.candidates)) | candidates),
                "slate": self.slate.logits(context | candidates),
            }
            for role, logits in answers.items():
                error = np.abs(logits - request.logits).max()
                if not error <= tolerance:
                    raise BundleError(f"the {role} graph's logits differ from PyTorch's by {error:.2g}")


def repeated(context: Inputs, rows: int) -> Inputs:
    """One context as the rows graph takes it: once for each candidate."""
    return context if rows == 1 else {name: block.repeat(rows, axis=0) for name, block in context.items()}
