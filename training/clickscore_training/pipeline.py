"""`clickscore train`: read, encode, fit, evaluate, export, verify, publish."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from clickscore.bundles.catalog import Catalog
from clickscore.bundles.repository import Repository
from clickscore.bundles.runtime import Device
from clickscore.progress import say
from clickscore_training.config import Experiment
from clickscore_training.dataset.log import Log
from clickscore_training.dataset.prepare import prepare
from clickscore_training.fitting.device import reuse_freed_memory, set_up
from clickscore_training.fitting.warm_start import same_fields
from clickscore_training.fitting.workspace import default_work_root, digest, workspace
from clickscore_training.judging.verdict import hold_reasons
from clickscore_training.learning import Learner
from clickscore_training.packing.pack import pack
from clickscore_training.packing.restore import Restored, restore


@dataclass(frozen=True)
class Published:
    name: str
    version: int
    held: bool
    failed_gates: list[str]
    trained_until: datetime | None
    metrics: dict[str, Any]


def train(
    experiment: Experiment,
    folder: Path,
    repository: Repository,
    *,
    hold: bool = False,
    force: bool = False,
    device: Device = "auto",
    work: Path | None = None,
) -> Published:
    """`folder` is where the experiment's relative paths start."""
    torch_device, name = set_up(device), experiment.name
    log = Log(experiment, folder)
    served_version = Catalog(repository, name).served if experiment.training.warm_start or not force else None
    served = restore(repository, name, served_version) if served_version else None
    start = _warm_start(experiment, served)
    with workspace(work or default_work_root(), f"{name}-{digest(repository.root.resolve())}") as space:
        dataset = prepare(experiment, log, space.scratch, start.encoder.fields if start else {}, not force)
        reuse_freed_memory()
        content = [shard.digest() for shard in dataset.shards.values()]
        checkpoints = space.checkpoints(digest(experiment.model_dump(), content, start and start.manifest.files))
        learner = Learner(experiment, dataset, start, torch_device, checkpoints)
        learned = learner.learn()
        failed_gates = [] if force else hold_reasons(learned, dataset, log, served, folder, space.scratch)
        model = learner.final_model(learned)
        say("exporting and verifying")
        pack(
            model,
            dataset.encoder,
            dataset.sample,
            space.scratch / "bundle",
            held=failed_gates + (["held by --hold"] if hold else []),
            trained_until=learner.trained_until(),
            config=experiment.model_dump(mode="json"),
            metrics=learned.metrics | {"warm_start": start and start.version},
            coverage=learned.coverage,
        )
        version = repository.publish(name, space.scratch / "bundle")
    return Published(name, version, hold or bool(failed_gates), failed_gates, learner.trained_until(), learned.metrics)


def _warm_start(experiment: Experiment, served: Restored | None) -> Restored | None:
    if not experiment.training.warm_start:
        return None
    if served is None:
        say("no version is served yet, so training starts from scratch")
    elif served.experiment.model != experiment.model or not same_fields(served.encoder.schema, experiment.features):
        say(f"the served version {served.version} has another model or other features, so training starts from scratch")
    else:
        say(f"starting from the weights of version {served.version}")
        return served
    return None
