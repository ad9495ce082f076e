"""Write a bundle, and verify it against PyTorch before anyone can serve it."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from clickscore.bundle.bundle import GOLDEN_FILE, GOLDEN_LIST, Bundle
from clickscore.bundle.manifest import PARAMETERS_FILE, REPORT_FILE, FileEntry, Manifest
from clickscore.bundle.metrics import QuantizationCheck, TrainingMetrics
from clickscore.cpus import usable_cpus
from clickscore.encoding.encoder import Encoder
from clickscore.errors import BundleError
from clickscore.runtime.batch_limits import CPU_CELLS, BatchLimits
from clickscore.runtime.session import RuntimeOptions
from clickscore.values.chunks import Chunk
from clickscore_training.export.golden import synthetic_requests, verification_requests
from clickscore_training.export.graphs import ServingModule, export_graphs
from clickscore_training.export.provenance import Provenance, save_weights
from clickscore_training.export.quantize import Quantization, add_quantized_graphs
from clickscore_training.models.base import ClickModel

# Smaller weights are set to zero: their products can be denormal numbers, which are slow on many CPUs. A higher
# limit would begin to change scores.
_MIN_WEIGHT = 1e-8


def write_bundle(
    model: ClickModel,
    encoder: Encoder,
    sample: Chunk,
    folder: Path,
    report: str,
    metrics: TrainingMetrics,
    quantization: Quantization | None = None,
    provenance: Provenance | None = None,
    **facts: Any,
) -> None:
    """`facts` are the manifest's account of how the model was trained."""
    if not all(weight.isfinite().all() for weight in model.state_dict().values()):
        raise BundleError("nothing was published, because some weights are not numbers; lower the learning rate")
    for weight in model.cpu().parameters():
        weight.data.masked_fill_(weight.data.abs() < _MIN_WEIGHT, 0)
    folder.mkdir()
    served, limits = ServingModule(model.eval()), BatchLimits(encoder, model.settings.model_dump(), CPU_CELLS)
    encoder.save(folder)
    graphs = export_graphs(model, encoder, folder)
    quantized_graphs: dict[str, str] = {}
    if quantization:
        quantized_graphs, figures = add_quantized_graphs(folder, graphs, quantization)
        tolerance = 4 * figures["largest_logit_error"] + 0.01  # golden rows are unlike the validation rows
        metrics = metrics.model_copy(update={"reduced": QuantizationCheck(**figures, logit_tolerance=tolerance)})
    save_weights(model.state_dict(), folder / PARAMETERS_FILE)
    if provenance:
        provenance.save(folder)
    (folder / GOLDEN_FILE).write_bytes(GOLDEN_LIST.dump_json(synthetic_requests(served, limits, encoder, sample)))
    (folder / REPORT_FILE).write_text(report, encoding="utf-8")
    files = {file.name: FileEntry.of(file) for file in sorted(folder.iterdir())}
    Manifest(
        created=datetime.now(UTC),
        features=encoder.schema,
        graphs=graphs | quantized_graphs,
        files=files,
        metrics=metrics,
        **facts,
    ).write(folder)
    try:
        for exact in (True, False) if quantized_graphs else (True,):
            Bundle(folder, RuntimeOptions(threads=usable_cpus(), exact=exact)).check(
                verification_requests(served, limits, encoder, sample)
            )
    except BundleError as error:
        raise BundleError(f"nothing was published, because the bundle failed verification: {error}") from None
