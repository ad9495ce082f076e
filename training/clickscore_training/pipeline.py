"""`clickscore train`: read, encode, fit, evaluate, export, verify, publish."""

from collections.abc import Sequence
from pathlib import Path

from clickscore.errors import InputError
from clickscore.progress import say
from clickscore.registry.catalog import Catalog
from clickscore.registry.repository import Repository
from clickscore.runtime.session import Device
from clickscore.work import digest, work_root
from clickscore_training.config import read_experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import preprocess
from clickscore_training.export.bundle import write_bundle
from clickscore_training.export.restore import restore
from clickscore_training.gates.verdict import hold_reasons
from clickscore_training.models.gbdt import GBDTConfig
from clickscore_training.reports.bundle import bundle_page
from clickscore_training.result import Published
from clickscore_training.trainer.device import set_up_device
from clickscore_training.trainer.distributed import process_group
from clickscore_training.trainer.teacher import find_teacher, teacher_for_training, teacher_logits
from clickscore_training.trainer.trainer import Trainer, WarmStartAndTeacher
from clickscore_training.trainer.warm_start import choose_warm_start
from clickscore_training.trainer.workdir import open_workdir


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
    """Runs an experiment file through to a published version. Under `torchrun`, ranks other than zero return None.

    A version that fails a quality gate is still published, but held. `force` skips the gates, and `hold` holds the
    version whatever they say.
    """
    experiment = read_experiment(config, overrides)
    folder = config.parent
    repository = Repository(repository_address)
    if isinstance(experiment.model, GBDTConfig):
        raise InputError("gbdt is a baseline for `clickscore compare`, and cannot be served; choose another type")
    experiment.check_size()
    name = experiment.name
    work = work_root(work)
    log = ClickLog(experiment, folder, work)
    with (
        process_group(set_up_device(device)) as dist_context,
        open_workdir(work, f"{name}-{digest(repository.address, dist_context.rank)}") as workdir,
    ):
        # The served version is a warm start's source, and the gates' baseline.
        served_version = Catalog(repository, name).served if experiment.training.warm_start or not force else None
        served_version = dist_context.broadcast(served_version)
        served = restore(repository, name, served_version) if served_version else None
        start, log = choose_warm_start(experiment, served, log)
        teacher, log = teacher_for_training(find_teacher(experiment, repository, dist_context), log)
        dataset = preprocess(experiment, log, workdir.scratch, start.encoder.fields if start else {}, not force)

        # Checkpoints are resumed only under the same fingerprint.
        ancestor_files = [ancestor and ancestor.manifest.files for ancestor in (start, teacher)]
        fingerprint = digest(
            experiment.model_dump(), [shard.digest() for shard in dataset.shards.values()], ancestor_files
        )
        if not dist_context.all_equal(fingerprint):
            raise InputError("the processes read different data or settings; give every machine the same files")
        ancestors = WarmStartAndTeacher(
            start, teacher_logits(teacher, dataset, log, folder, workdir.scratch, dist_context)
        )
        trainer = Trainer(experiment, dataset, ancestors, dist_context, workdir.checkpoints(fingerprint))
        result = trainer.fit()
        model = trainer.final_model(result)
        if not dist_context.is_rank_zero:
            return None

        failed_gates = [] if force else hold_reasons(result, dataset, log, served, folder, workdir.scratch)
        ancestry = {"warm_start": start and start.version, "teacher": teacher and teacher.version}
        say("exporting and verifying")
        write_bundle(
            model,
            dataset.encoder,
            dataset.sample,
            workdir.scratch / "bundle",
            report=bundle_page(experiment, result, failed_gates),
            quantization=trainer.quantization(),
            provenance=trainer.provenance(result, [ancestor for ancestor in (start, teacher) if ancestor]),
            held=failed_gates + (["held by --hold"] if hold else []),
            trained_until=trainer.trained_until(),
            config=experiment.model_dump(mode="json"),
            metrics=result.metrics.model_copy(update=ancestry),
            coverage=result.coverage,
        )
        version = repository.publish(name, workdir.scratch / "bundle")
    is_held = hold or bool(failed_gates)
    return Published(name, version, is_held, failed_gates, trainer.trained_until(), result.metrics.model_dump())
