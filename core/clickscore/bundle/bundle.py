"""Load one version's encoder and graphs, and check them against the logits that PyTorch gave at export."""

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
from clickscore.runtime.outputs import CONVERSION_LOGIT, LOGIT
from clickscore.runtime.padded import PaddedSession
from clickscore.runtime.session import RuntimeOptions, Session, SessionRunner, Tensors

GOLDEN_FILE = "golden.json"
# How far a graph's logit may be from PyTorch's. More allows for other hardware's rounding; less catches smaller faults.
LOGIT_TOLERANCE = 1e-4
_RELATIVE_TOLERANCE = 1e-5  # takes over for a logit past 10, as a very long list can give, where float32 is coarser
_TF32_LOGIT_TOLERANCE = 2e-2  # TF32 multiplies with a mantissa of 10 bits
_CHECK_BATCH_ROWS = 512  # more need fewer runs; fewer need less memory


class GoldenRequest(StoredModel):
    """A stored request with every feature inline, and PyTorch's logits for each candidate."""

    context: dict[str, Any]
    candidates: list[dict[str, Any]]
    logits: list[float]
    conversion_logits: list[float] | None = None

    @property
    def outputs(self) -> dict[str, list[float]]:
        """The logits, by the name of the graph's output."""
        return {LOGIT: self.logits} | ({CONVERSION_LOGIT: self.conversion_logits} if self.conversion_logits else {})


GOLDEN_LIST = TypeAdapter(list[GoldenRequest])


class TowerSplit(NamedTuple):
    """The slate graph in two parts, so that what depends only on a candidate can be cached.

    `tower` takes the candidates' inputs. `head` takes the slate graph's inputs and the tower's outputs.
    """

    tower: Session
    head: Session


class Bundle:
    """One version, loaded and checked. Construction raises BundleError if it cannot be trusted.

    Its graphs give the same logits. The *rows* graph takes a context for each candidate, and the *slate* graph one
    context for all. `tower_split` is the slate graph in two parts. With `runtime.padded` only the rows graph is loaded,
    and a GPU has no tower split.

    `folder` is a verified copy. Its files are memory-mapped, so nothing may rewrite them. The checks run their graphs
    through `runner`.
    """

    def __init__(self, folder: Path, runtime: RuntimeOptions, runner: SessionRunner = call) -> None:
        self.runner = runner
        self.manifest = Manifest.read(folder)
        self.schema = self.manifest.features
        try:
            self.encoder = Encoder.load(self.schema, folder)
            max_cells = GPU_CELLS if runtime.cuda else CPU_CELLS
            model, num_outputs = self.manifest.config.get("model", {}), len(self.manifest.outputs)
            self.batch_limits = BatchLimits(self.encoder, model, max_cells, num_outputs)
            precision = "float16" if runtime.cuda else "int8"
            is_quantized = f"rows_{precision}" in self.manifest.graphs and not runtime.exact
            suffix = f"_{precision}" if is_quantized else ""

            rows_session = Session(folder / self.manifest.graphs["rows" + suffix], runtime)
            self.rows_session: Session | PaddedSession = rows_session
            self.slate_session: Session | None = None
            self.tower_split: TowerSplit | None = None
            if runtime.padded:
                self.rows_session = PaddedSession(rows_session, "cuda" if runtime.cuda else "cpu", self.batch_limits)
            else:
                self.slate_session = Session(folder / self.manifest.graphs["slate" + suffix], runtime)
                files = [file for role in TowerSplit._fields if (file := self.manifest.graphs.get(role + suffix))]
                if files and not runtime.cuda:
                    self.tower_split = TowerSplit(*(Session(folder / file, runtime) for file in files))

            self._tolerance = _TF32_LOGIT_TOLERANCE if runtime.tf32 else LOGIT_TOLERANCE
            if is_quantized and self.manifest.metrics.reduced:
                self._tolerance += self.manifest.metrics.reduced.logit_tolerance
            self.golden = GOLDEN_LIST.validate_json((folder / GOLDEN_FILE).read_bytes())
            self.check(self.golden)
        except (BundleError, OSError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise BundleError(f"cannot be loaded: {' '.join(str(error).split())[:300]}") from error

    def encode(self, request: GoldenRequest) -> tuple[Inputs, Inputs]:
        """Encode a golden request. Returns the context's inputs, of one row, and the candidates'."""
        context = self.encoder.encode_rows([request.context], "context")
        return context, self.encoder.encode_rows(request.candidates, "candidate")

    def check(self, requests: Sequence[GoldenRequest]) -> None:
        """Raise BundleError unless every loaded graph gives these requests' logits, within the tolerance."""
        for request in requests:
            context, candidates = self.encode(request)
            inputs = repeat_context(context, len(request.candidates)) | candidates
            for indices, group in self.batch_limits.split(inputs, _CHECK_BATCH_ROWS):
                for role, outputs in self.runner(partial(self._outputs_by_role, context, group)).items():
                    if not outputs.keys() == request.outputs.keys() == set(self.manifest.outputs):
                        raise BundleError(f"the {role} graph, the golden requests and the manifest differ in outputs")
                    for name, logits in outputs.items():
                        expected = np.take(request.outputs[name], indices)
                        errors = np.abs(logits - expected)
                        if not (errors <= np.maximum(self._tolerance, _RELATIVE_TOLERANCE * np.abs(expected))).all():
                            raise BundleError(f"the {role} graph's {name}s differ from PyTorch's by {errors.max():.2g}")

    def _outputs_by_role(self, context: Inputs, inputs: Inputs) -> dict[str, Tensors]:
        """Run each loaded graph. `inputs` are the rows graph's, which repeat `context` for each candidate."""
        candidates = {name: ids for name, ids in inputs.items() if name not in context}
        outputs = {"rows": self.rows_session.outputs(inputs)}
        if self.slate_session:
            outputs["slate"] = self.slate_session.outputs(context | candidates)
        if self.tower_split:
            outputs["head"] = self.tower_split.head.outputs(
                context | candidates | self.tower_split.tower.outputs(candidates)
            )
        return outputs


def repeat_context(context: Inputs, num_rows: int) -> Inputs:
    """Repeat one context for each candidate, as the rows graph takes it."""
    return context if num_rows == 1 else {name: ids.repeat(num_rows, axis=0) for name, ids in context.items()}
