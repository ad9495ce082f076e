"""What a bundle keeps so that later runs can be compared fairly with it. A server needs none of it."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.numpy
import safetensors.torch
from torch import Tensor

from clickscore.bundle.manifest import LEARNED_ROWS_FILE, VALIDATED_FILE, Manifest
from clickscore.encoding.ragged import IdArray
from clickscore.schema import ANY_EPOCH
from clickscore.values.times import from_datetime
from clickscore_training.data.learned_rows import Format1Rows, LearnedRows, TimeCutoff

PROVENANCE_FILES = frozenset([LEARNED_ROWS_FILE, VALIDATED_FILE])


@dataclass(frozen=True)
class BeforeRefit:
    """The weights that were validated, kept when the published ones went on to learn from the validation rows."""

    weights: dict[str, Tensor]
    learned_rows: LearnedRows
    id_map: IdArray  # for each id: itself, or `unseen` if only the validation rows taught it


@dataclass(frozen=True)
class Provenance:
    """Which rows a version and its ancestors learned from, and its weights from before any refit."""

    learned_rows: LearnedRows
    before_refit: BeforeRefit | None = None

    def save(self, folder: Path) -> None:
        arrays = self.learned_rows.as_arrays("published")
        if before := self.before_refit:
            arrays |= before.learned_rows.as_arrays("validated") | {"stands_for": before.id_map}
            save_weights(before.weights, folder / VALIDATED_FILE)
        safetensors.numpy.save_file(arrays, folder / LEARNED_ROWS_FILE)

    @classmethod
    def load(cls, manifest: Manifest, folder: Path) -> "Provenance":
        """Reads a bundle's provenance. Format 1 stores none, so there it is inferred from the manifest."""
        if LEARNED_ROWS_FILE not in manifest.files:
            return cls(_learned_rows_of_format_1(manifest))
        arrays = safetensors.numpy.load_file(folder / LEARNED_ROWS_FILE)
        before = None
        if VALIDATED_FILE in manifest.files:
            weights = safetensors.torch.load_file(folder / VALIDATED_FILE)
            before = BeforeRefit(weights, LearnedRows.from_arrays(arrays, "validated"), arrays["stands_for"])
        return cls(LearnedRows.from_arrays(arrays, "published"), before)


def _learned_rows_of_format_1(manifest: Manifest) -> LearnedRows:
    last, column = manifest.trained_until, manifest.features.time
    metrics = manifest.metrics
    until = None
    if last and column:  # format 1 took any number as a time, and only a plausible one is read alike now
        until = TimeCutoff(from_datetime(last), column, None if last.year >= 1990 else ANY_EPOCH)
    digest = None if metrics.refitted else metrics.valid_rows_digest
    unsampled = Format1Rows(until, metrics.valid.rows, digest, metrics.test.rows if metrics.test else None)
    return LearnedRows(until, {}, frozenset([unsampled]))


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    """Writes a state dict as safetensors. Tensors are cloned, since that format refuses shared memory."""
    safetensors.torch.save_file({name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()}, path)
