"""Load a published version back into PyTorch."""

from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.torch import load_file

from clickscore.bundle.manifest import PARAMETERS_FILE, Manifest
from clickscore.encoding.encoder import Encoder
from clickscore.encoding.parsing import parse_features
from clickscore.encoding.ragged import IdArray, remap_ids
from clickscore.encoding.vectors import Vectors
from clickscore.errors import BundleError
from clickscore.registry.repository import Repository
from clickscore.schema import SIDES
from clickscore_training.config import Experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.shards import Labels, Shard
from clickscore_training.data.split import Split
from clickscore_training.export.provenance import PROVENANCE_FILES, Provenance
from clickscore_training.models.base import ClickModel


@dataclass(frozen=True)
class RestoredModel:
    """A published version in PyTorch, to start from, distil from or compare with."""

    version: int
    manifest: Manifest
    experiment: Experiment
    encoder: Encoder
    model: ClickModel
    provenance: Provenance
    id_map: IdArray | None = None  # set for the weights from before a refit; see `BeforeRefit`

    def before_refit(self) -> "RestoredModel | None":
        """Returns this version as it was validated, or None if it has no weights from before a refit."""
        if not (before := self.provenance.before_refit):
            return None
        model = deepcopy(self.model)
        model.load_state_dict(before.weights)
        return replace(self, model=model, provenance=Provenance(before.learned_rows), id_map=before.id_map)

    @property
    def description(self) -> str:
        """The model's name and version, for messages."""
        return f"{self.experiment.name} version {self.version}"

    def encode(
        self,
        log: ClickLog,
        splits: Collection[Split],
        folder: Path,
        scratch: Path,
        is_wanted: Callable[[Split, Labels], NDArray[np.bool_]] | None = None,
    ) -> dict[Split, Shard]:
        """Encodes another experiment's rows with this version's features, into shards under `scratch`.

        An entity table that the log lacks is looked for where this version's experiment says, relative to `folder`.
        `is_wanted` chooses among the rows.
        """
        schema = self.encoder.schema
        shards = {split: Shard(scratch / split, self.encoder) for split in splits}
        for rows in log.with_schema(schema, self.experiment.tables(folder) | log.tables).read(splits):
            if is_wanted:
                rows = rows.where(is_wanted(rows.split, rows.labels))
            if not len(rows.chunk):
                continue
            parsed = parse_features(rows.chunk, schema, schema.features)
            columns = self.encoder.encode_parsed(parsed, SIDES)
            if self.id_map is not None:
                columns = {
                    name: column if isinstance(column, Vectors) else remap_ids(column, self.id_map)
                    for name, column in columns.items()
                }
            shards[rows.split].append(columns, rows.labels)
        return shards


def restore(repository: Repository, name: str, version: int) -> RestoredModel:
    """Loads a version from the repository, on the CPU and in eval mode. Raises BundleError if it is damaged."""
    description = f"version {version} of '{name}'"
    try:
        provenance_files = repository.manifest(name, version).files.keys() & PROVENANCE_FILES
        with repository.local_copy(name, version, also=[PARAMETERS_FILE, *provenance_files]) as folder:
            manifest = Manifest.read(folder)
            weights = load_file(folder / PARAMETERS_FILE)
            encoder = Encoder.load(manifest.features, folder)
            provenance = Provenance.load(manifest, folder)
    except BundleError as error:
        raise BundleError(f"{description} cannot be learned from or compared with: {error}") from None
    experiment = Experiment.parse(manifest.config, description)
    model = ClickModel(experiment.model, encoder, bool(experiment.data.conversion))
    model.load_state_dict(weights)
    return RestoredModel(version, manifest, experiment, encoder, model.eval(), provenance)
