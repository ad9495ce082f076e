"""Write a bundle, and verify it against PyTorch before anyone can serve it."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from clickscore.bundle.bundle import GOLDEN_FILE, GOLDEN_LIST, Bundle
from clickscore.bundle.manifest import PARAMETERS_FILE, REPORT_FILE, Coverage, FileEntry, Manifest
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
# Golden rows are unlike the validation rows, so a quantized graph may err on them by a multiple of its largest
# validation error, plus a margin. More refuses fewer sound bundles; less catches more faulty runtimes.
_TOLERANCE_FACTOR, _TOLERANCE_MARGIN = 4, 0.01


def write_bundle(
    model: ClickModel,
    encoder: Encoder,
    sample: Chunk,
    folder: Path,
    report: str,
    metrics: TrainingMetrics,
    quantization: Quantization | None = None,
    provenance: Provenance | None = None,
    *,
    held: list[str],
    trained_until: datetime | None,
    config: dict[str, Any],
    coverage: dict[str, Coverage],
) -> None:
    """Writes a bundle into the new `folder` and verifies it. Raises BundleError if it must not be published.

    `sample` holds raw training rows, for the golden requests, and `report` is HTML. The keyword-only arguments go into
    the manifest as they are: `held` lists reasons to keep the version from traffic, and `config` is the experiment.

    The model is changed: it moves to the CPU and to eval mode, and its tiniest weights become zero.
    """
    if not all(weight.isfinite().all() for weight in model.state_dict().values()):
        raise BundleError("nothing was published, because some weights are not numbers; lower the learning rate")
    for weight in model.cpu().parameters():
        weight.data.masked_fill_(weight.data.abs() < _MIN_WEIGHT, 0)
    folder.mkdir()
    served = ServingModule(model.eval())
    limits = BatchLimits(encoder, model.config.model_dump(), CPU_CELLS, len(model.bodies))
    encoder.save(folder)
    graphs = export_graphs(model, encoder, folder)
    quantized_graphs: dict[str, str] = {}
    if quantization:
        quantized_graphs, measured = add_quantized_graphs(folder, graphs, quantization)
        tolerance = _TOLERANCE_FACTOR * measured["largest_logit_error"] + _TOLERANCE_MARGIN
        metrics = metrics.model_copy(update={"reduced": QuantizationCheck(**measured, logit_tolerance=tolerance)})
    save_weights(model.state_dict(), folder / PARAMETERS_FILE)
    if provenance:
        provenance.save(folder)
    golden = synthetic_requests(served, limits, encoder, sample)
    (folder / GOLDEN_FILE).write_bytes(GOLDEN_LIST.dump_json(golden, exclude_defaults=True))
    (folder / REPORT_FILE).write_text(report, encoding="utf-8")
    files = {file.name: FileEntry.of(file) for file in sorted(folder.iterdir())}
    Manifest(
        created=datetime.now(UTC),
        features=encoder.schema,
        graphs=graphs | quantized_graphs,
        files=files,
        metrics=metrics,
        held=held,
        trained_until=trained_until,
        config=config,
        coverage=coverage,
    ).write(folder)
    try:
        for exact in (True, False) if quantized_graphs else (True,):
            options = RuntimeOptions(threads=usable_cpus(), exact=exact)
            Bundle(folder, options).check(verification_requests(served, limits, encoder, sample))
    except BundleError as error:
        raise BundleError(f"nothing was published, because the bundle failed verification: {error}") from None
