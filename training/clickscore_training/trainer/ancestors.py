"""Published versions that a run learns from: the served one for a warm start, and a teacher."""

from collections.abc import Iterator
from pathlib import Path

from clickscore.errors import InputError
from clickscore.progress import say
from clickscore.registry.catalog import Catalog
from clickscore.registry.repository import Repository
from clickscore_training.config import Experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import Dataset
from clickscore_training.data.split import Split
from clickscore_training.evaluation.metrics import Floats
from clickscore_training.evaluation.predict import predict
from clickscore_training.export.restore import RestoredModel, restore
from clickscore_training.trainer.distributed import DistributedContext
from clickscore_training.trainer.held_out import unlearned_rows
from clickscore_training.trainer.warm_start import same_fields

_TEACHER_REMEDY = "add later rows, or train the teacher again with the same training and validation rows"


def warm_start(
    experiment: Experiment, served: RestoredModel | None, log: ClickLog
) -> tuple[RestoredModel | None, ClickLog]:
    """The version to start from, and the log with only those rows held out that it has not learned."""
    if not experiment.training.warm_start:
        return None, log
    if served is None:
        say("no version is served yet, so training starts from scratch")
    elif served.experiment.model != experiment.model or not same_fields(served.encoder.schema, experiment.features):
        say(f"the served version {served.version} has another model or other features, so training starts from scratch")
    elif narrowed := _unlearned_by(served, log):
        say(f"starting from the weights of version {served.version}")
        return served, narrowed
    else:
        say(
            f"the served version {served.version} may have learned from all but a few of the validation rows, "
            "so training starts from scratch; a warm start needs newer rows, and data.time to tell them by"
        )
    return None, log


def find_teacher(experiment: Experiment, repository: Repository, team: DistributedContext) -> RestoredModel | None:
    if not experiment.training.teacher:
        return None
    name, _, version = experiment.training.teacher.partition("@")
    return restore(
        repository, name, team.broadcast(Catalog(repository, name).choose(int(version) if version else None))
    )


def _teacher_weights(teacher: RestoredModel) -> Iterator[RestoredModel]:
    """The published weights, and then those from before a refit, to which the teacher's validation rows are new."""
    yield teacher
    if earlier := teacher.before_refit():
        say(f"trying the weights that {teacher.described} had before it learned from its validation rows")
        yield earlier


def usable_teacher(teacher: RestoredModel | None, log: ClickLog) -> tuple[RestoredModel | None, ClickLog]:
    """A teacher passes on what it learned of the validation rows, so those cannot judge its student."""
    if teacher is None:
        return None, log
    for weights in _teacher_weights(teacher):
        if narrowed := _unlearned_by(weights, log):
            return weights, narrowed
    say(
        f"the teacher, {teacher.described}, may have learned from all but a few of the validation rows, "
        f"so training goes on from scratch, without it; {_TEACHER_REMEDY}"
    )
    return None, log


def fair_teacher(teacher: RestoredModel | None, log: ClickLog) -> RestoredModel | None:
    """For a comparison, in which every model must be judged on the same rows."""
    if teacher is None:
        return None
    for weights in _teacher_weights(teacher):
        if not any(unlearned_rows(log, weights, split) for split in log.held_out_splits):
            return weights
    raise InputError(
        f"the teacher, {teacher.described}, has learned from rows that would judge its student; {_TEACHER_REMEDY}"
    )


def _unlearned_by(ancestor: RestoredModel, log: ClickLog) -> ClickLog | None:
    """None if too few validation rows would be left."""
    for split in log.held_out_splits:
        if unlearned := unlearned_rows(log, ancestor, split):
            if split == "valid" and not unlearned.suffice:
                return None
            kept = int(unlearned.rows.sum())
            say(f"{split}: using the {kept:,} of {len(unlearned.rows):,} rows that are new to {ancestor.described}")
            log = log.holding_out(split, unlearned.rows)
    return log


def teacher_logits(
    teacher: RestoredModel | None,
    dataset: Dataset,
    log: ClickLog,
    folder: Path,
    scratch: Path,
    team: DistributedContext,
) -> dict[Split, Floats] | None:
    if teacher is None:
        return None
    say(f"scoring the log with the teacher, {teacher.described}")
    shards = teacher.encode(log, dataset.final_splits, folder, scratch / "teacher")
    return {split: predict(teacher.model.to(team.device), shard) for split, shard in shards.items()}
