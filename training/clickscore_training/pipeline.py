"""`clickscore train`: read, encode, fit, evaluate, export, verify, publish."""

from collections.abc import Sequence
from pathlib import Path

from clickscore.errors import InputError
from clickscore.progress import say
from clickscore.registry.catalog import Catalog
from clickscore.registry.repository import Repository
from clickscore.runtime.session import Device
from clickscore_training.config import read_experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import preprocess
from clickscore_training.export.bundle import write_bundle
from clickscore_training.export.restore import restore
from clickscore_training.gates.verdict import hold_reasons
from clickscore_training.models.gbdt import GBDTConfig
from clickscore_training.reports.bundle import bundle_page
from clickscore_training.result import Published
from clickscore_training.trainer.ancestors import find_teacher, teacher_logits, usable_teacher, warm_start
from clickscore_training.trainer.device import set_up
from clickscore_training.trainer.distributed import process_group
from clickscore_training.trainer.trainer import Trainer, WarmStartAndTeacher
from clickscore_training.trainer.workdir import default_work_root, digest, open_workdir


def train(
    config: Path,
    overrides: Sequence[str],
    repository_address: str | Path,
    *,
    hold: bool = False,
    force: bool = False,
    device: Device = "auto",
    work: Path | None = None,
) -> Published | None:
    """Under `torchrun`, only the leader gets a result."""
    experiment, folder, repository = read_experiment(config, overrides), config.parent, Repository(repository_address)
    if isinstance(experiment.model, GBDTConfig):
        raise InputError("gbdt is a baseline for `clickscore compare`, and cannot be served; choose another type")
    experiment.check_size()
    name, log = experiment.name, ClickLog(experiment, folder)
    with (
        process_group(set_up(device)) as team,
        open_workdir(work or default_work_root(), f"{name}-{digest(repository.address, team.rank)}") as space,
    ):
        served_version = Catalog(repository, name).served if experiment.training.warm_start or not force else None
        served_version = team.broadcast(served_version)
        served = restore(repository, name, served_version) if served_version else None
        start, log = warm_start(experiment, served, log)
        teacher, log = usable_teacher(find_teacher(experiment, repository, team), log)
        dataset = preprocess(experiment, log, space.scratch, start.encoder.fields if start else {}, not force)
        sources = [each and each.manifest.files for each in (start, teacher)]
        fingerprint = digest(experiment.model_dump(), [shard.digest() for shard in dataset.shards.values()], sources)
        if not team.agrees_on(fingerprint):
            raise InputError("the processes read different data or settings; give every machine the same files")
        guidance = WarmStartAndTeacher(start, teacher_logits(teacher, dataset, log, folder, space.scratch, team))
        learner = Trainer(experiment, dataset, guidance, team, space.checkpoints(fingerprint))
        learned = learner.learn()
        model = learner.final_model(learned)
        if not team.is_rank_zero:
            return None
        failed_gates = [] if force else hold_reasons(learned, dataset, log, served, folder, space.scratch)
        ancestry = {"warm_start": start and start.version, "teacher": teacher and teacher.version}
        say("exporting and verifying")
        write_bundle(
            model,
            dataset.encoder,
            dataset.sample,
            space.scratch / "bundle",
            report=bundle_page(experiment, learned, failed_gates),
            reduction=learner.reduction(),
            provenance=learner.provenance(learned, [each for each in (start, teacher) if each]),
            held=failed_gates + (["held by --hold"] if hold else []),
            trained_until=learner.trained_until(),
            config=experiment.model_dump(mode="json"),
            metrics=learned.metrics.model_copy(update=ancestry),
            coverage=learned.coverage,
        )
        version = repository.publish(name, space.scratch / "bundle")
    is_held, metrics = hold or bool(failed_gates), learned.metrics.model_dump()
    return Published(name, version, is_held, failed_gates, learner.trained_until(), metrics)
