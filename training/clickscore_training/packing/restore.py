"""A published version as a PyTorch model again."""

from dataclasses import dataclass

from safetensors.torch import load_file

from clickscore.bundles.manifest import PARAMETERS_FILE, Manifest
from clickscore.bundles.repository import Repository
from clickscore.encoding.encoder import Encoder
from clickscore.errors import BundleError
from clickscore_training.config import Experiment
from clickscore_training.models.base import ClickModel


@dataclass(frozen=True)
class Restored:
    version: int
    manifest: Manifest
    experiment: Experiment
    encoder: Encoder
    model: ClickModel


def restore(repository: Repository, name: str, version: int) -> Restored:
    folder, manifest = repository.folder(name, version), repository.manifest(name, version)
    try:
        manifest.verify(folder, [PARAMETERS_FILE])
    except BundleError as error:
        raise BundleError(f"version {version} of '{name}' cannot be learned from or compared with: {error}") from None
    experiment = Experiment.parse(manifest.config, f"version {version} of '{name}'")
    encoder = Encoder.load(manifest.features, folder)
    model = ClickModel(experiment.model, encoder)
    model.load_state_dict(load_file(folder / PARAMETERS_FILE))
    return Restored(version, manifest, experiment, encoder, model.eval())
