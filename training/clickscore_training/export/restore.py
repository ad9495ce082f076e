"""A published version as a PyTorch model again."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors.torch import load_file

from clickscore.bundle.manifest import PARAMETERS_FILE, Manifest
from clickscore.encoding.encoder import Encoder
from clickscore.encoding.parsing import parse_features
from clickscore.encoding.ragged import IdArray, renumbered
from clickscore.errors import BundleError
from clickscore.registry.repository import Repository
from clickscore.schema import SIDES
from clickscore_training.config import Experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.shards import Shard
from clickscore_training.data.split import Split
from clickscore_training.export.provenance import FILES, Provenance
from clickscore_training.models.base import ClickModel


@dataclass(frozen=True)
class RestoredModel:
    version: int
    manifest: Manifest
    experiment: Experiment
    encoder: Encoder
    model: ClickModel
    provenance: Provenance
    stands_for: IdArray | None = None  # see `BeforeRefit`

    def before_refit(self) -> "RestoredModel | None":
        if not (before := self.provenance.before_refit):
            return None
        model = deepcopy(self.model)
        model.load_state_dict(before.weights)
        return replace(self, model=model, provenance=Provenance(before.learned_rows), stands_for=before.stands_for)

    @property
    def described(self) -> str:
        return f"{self.experiment.name} version {self.version}"

    def encode(self, log: ClickLog, splits: Collection[Split], folder: Path, scratch: Path) -> dict[Split, Shard]:
        """Another experiment's rows, with this version's features. `folder` is where its own tables may be."""
        schema = self.encoder.schema
        shards = {split: Shard(scratch / split, self.encoder) for split in splits}
        for rows in log.joined_for(schema, self.experiment.tables(folder) | log.tables).read(splits):
            readings = parse_features(rows.chunk, schema, schema.features)
            columns = self.encoder.encode_parsed(readings, SIDES)
            if self.stands_for is not None:
                columns = {name: renumbered(column, self.stands_for) for name, column in columns.items()}
            shards[rows.split].append(columns, rows.labels)
        return shards


def restore(repository: Repository, name: str, version: int) -> RestoredModel:
    described = f"version {version} of '{name}'"
    try:
        others = repository.manifest(name, version).files.keys() & FILES
        with repository.copied(name, version, also=[PARAMETERS_FILE, *others]) as folder:
            manifest, weights = Manifest.read(folder), load_file(folder / PARAMETERS_FILE)
            encoder, provenance = Encoder.load(manifest.features, folder), Provenance.load(manifest, folder)
    except BundleError as error:
        raise BundleError(f"{described} cannot be learned from or compared with: {error}") from None
    experiment = Experiment.parse(manifest.config, described)
    model = ClickModel(experiment.model, encoder)
    model.load_state_dict(weights)
    return RestoredModel(version, manifest, experiment, encoder, model.eval(), provenance)
