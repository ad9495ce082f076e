"""One version, opened: its encoder and graphs, proven against the logits that PyTorch gave."""

from collections.abc import Sequence
from functools import partial
from operator import call
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from clickscore.bundle.manifest import Manifest, StoredModel
from clickscore.encoding.encoder import Encoder, Inputs
from clickscore.errors import BundleError
from clickscore.runtime.batch_limits import CPU_CELLS, GPU_CELLS, BatchLimits
from clickscore.runtime.padded import PaddedSession
from clickscore.runtime.session import Logits, RuntimeOptions, Session, SessionRunner

GOLDEN_FILE = "golden.json"
LOGIT_TOLERANCE = 1e-4
_RELATIVE_TOLERANCE = 1e-5  # of a logit past 10, such as a very long list can give, where float32 has no such digits
_TF32_LOGIT_TOLERANCE = 2e-2
_CHECKED_ROWS = 512  # in one run: more needs fewer runs, and fewer needs less memory


class GoldenRequest(StoredModel):
    """A request with every feature inline, and PyTorch's answer."""

    context: dict[str, Any]
    candidates: list[dict[str, Any]]
    logits: list[float]


GOLDEN_LIST = TypeAdapter(list[GoldenRequest])


class TowerSplit(NamedTuple):
    """The slate graph in two. `head` takes its inputs, and the outputs that `tower` gives for the candidates."""

    tower: Session
    head: Session


class Bundle:
    """`folder` is a verified copy. Its files are memory-mapped, so nothing may rewrite them."""

    def __init__(self, folder: Path, runtime: RuntimeOptions, runner: SessionRunner = call) -> None:
        self.runner = runner
        self.manifest = Manifest.read(folder)
        self.schema = self.manifest.features
        try:
            self.encoder = Encoder.load(self.schema, folder)
            most_cells = GPU_CELLS if runtime.cuda else CPU_CELLS
            self.batch_limits = BatchLimits(self.encoder, self.manifest.config.get("model", {}), most_cells)
            reduced = "float16" if runtime.cuda else "int8"
            suffix = f"_{reduced}" if f"rows_{reduced}" in self.manifest.graphs and not runtime.exact else ""
            rows = Session(folder / self.manifest.graphs["rows" + suffix], runtime)
            device = "cuda" if runtime.cuda else "cpu"
            self.rows_session = PaddedSession(rows, device, self.batch_limits) if runtime.padded else rows
            self.slate_session = (
                None if runtime.padded else Session(folder / self.manifest.graphs["slate" + suffix], runtime)
            )
            tower_split = [
                folder / file for role in TowerSplit._fields if (file := self.manifest.graphs.get(role + suffix))
            ]
            has_tower_split = tower_split and not (runtime.cuda or runtime.padded)
            self.tower_split = (
                TowerSplit(*(Session(file, runtime) for file in tower_split)) if has_tower_split else None
            )
            self._tolerance = _TF32_LOGIT_TOLERANCE if runtime.tf32 else LOGIT_TOLERANCE
            if suffix and self.manifest.metrics.reduced:
                self._tolerance += self.manifest.metrics.reduced.logit_tolerance
            self.golden = GOLDEN_LIST.validate_json((folder / GOLDEN_FILE).read_bytes())
            self.check(self.golden)
        except (BundleError, OSError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise BundleError(f"cannot be loaded: {' '.join(str(error).split())[:300]}") from error

    def encode(self, request: GoldenRequest) -> tuple[Inputs, Inputs]:
        context = self.encoder.encode_rows([request.context], "context")
        return context, self.encoder.encode_rows(request.candidates, "candidate")

    def check(self, requests: Sequence[GoldenRequest]) -> None:
        for request in requests:
            context, candidates = self.encode(request)
            inputs = repeat_context(context, len(request.candidates)) | candidates
            for rows, group in self.batch_limits.split(inputs, _CHECKED_ROWS):
                for role, logits in self.runner(partial(self._logits_by_role, context, group)).items():
                    errors = np.abs(logits - (expected := np.take(request.logits, rows)))
                    if not (errors <= np.maximum(self._tolerance, _RELATIVE_TOLERANCE * np.abs(expected))).all():
                        raise BundleError(f"the {role} graph's logits differ from PyTorch's by {errors.max():.2g}")

    def _logits_by_role(self, context: Inputs, inputs: Inputs) -> dict[str, Logits]:
        """`inputs` are the rows graph's, which repeat `context`."""
        candidates = {name: ids for name, ids in inputs.items() if name not in context}
        answers = {"rows": self.rows_session.logits(inputs)}
        if self.slate_session:
            answers["slate"] = self.slate_session.logits(context | candidates)
        if self.tower_split:
            answers["head"] = self.tower_split.head.logits(
                context | candidates | self.tower_split.tower.outputs(candidates)
            )
        return answers


def repeat_context(context: Inputs, rows: int) -> Inputs:
    """One context as the rows graph takes it: once for each candidate."""
    return context if rows == 1 else {name: block.repeat(rows, axis=0) for name, block in context.items()}
