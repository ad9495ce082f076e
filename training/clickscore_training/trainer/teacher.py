"""Distillation: find the teacher, check that it has not learned the held-out rows, and score the log with it."""

from collections.abc import Iterator
from pathlib import Path

from clickscore.errors import InputError
from clickscore.progress import say
from clickscore.registry.catalog import Catalog
from clickscore.registry.repository import Repository
from clickscore.runtime.outputs import LOGIT
from clickscore_training.config import Experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import Dataset
from clickscore_training.data.split import Split
from clickscore_training.evaluation.metrics import Floats
from clickscore_training.evaluation.predict import predict_outputs
from clickscore_training.export.restore import RestoredModel, restore
from clickscore_training.trainer.distributed import DistributedContext
from clickscore_training.trainer.held_out import has_learned_held_out_rows, hold_out_unlearned

_TEACHER_REMEDY = "add later rows, or train the teacher again with the same training and validation rows"


def find_teacher(
    experiment: Experiment, repository: Repository, dist_context: DistributedContext
) -> RestoredModel | None:
    """Restores the version that `training.teacher` names, as NAME or NAME@VERSION. Every rank must call it."""
    if not experiment.training.teacher:
        return None
    name, _, version = experiment.training.teacher.partition("@")
    chosen = Catalog(repository, name).choose(int(version) if version else None)
    return restore(repository, name, dist_context.broadcast(chosen))


def _teacher_candidates(teacher: RestoredModel) -> Iterator[RestoredModel]:
    """Yields the published weights, then any from before a refit, to which the teacher's validation rows are new."""
    yield teacher
    if earlier := teacher.before_refit():
        say(f"trying the weights that {teacher.description} had before it learned from its validation rows")
        yield earlier


def teacher_for_training(teacher: RestoredModel | None, log: ClickLog) -> tuple[RestoredModel | None, ClickLog]:
    """Returns the teacher's weights to distil from (None if none will do), and the log to train on.

    A teacher passes on what it has learned, so the returned log holds out only rows that are new to it.
    """
    if teacher is None:
        return None, log
    for weights in _teacher_candidates(teacher):
        if narrowed := hold_out_unlearned(weights, log):
            return weights, narrowed
    say(
        f"the teacher, {teacher.description}, may have learned from all but a few of the validation rows, "
        f"so training goes on from scratch, without it; {_TEACHER_REMEDY}"
    )
    return None, log


def teacher_for_comparison(teacher: RestoredModel | None, log: ClickLog) -> RestoredModel | None:
    """Returns the teacher's weights that have learned from no held-out row, or raises InputError.

    A comparison measures every model on the same rows, so it cannot drop some as training does.
    """
    if teacher is None:
        return None
    for weights in _teacher_candidates(teacher):
        if not has_learned_held_out_rows(log, weights):
            return weights
    raise InputError(
        f"the teacher, {teacher.description}, has learned from rows that would judge its student; {_TEACHER_REMEDY}"
    )


def teacher_logits(
    teacher: RestoredModel | None,
    dataset: Dataset,
    log: ClickLog,
    folder: Path,
    scratch: Path,
    dist_context: DistributedContext,
) -> dict[Split, dict[str, Floats]] | None:
    """Scores the rows that the student learns from with the teacher, through the teacher's own encoder.

    The logits are by output. The teacher's conversions are among them only if they are of the student's column.
    """
    if teacher is None:
        return None
    say(f"scoring the log with the teacher, {teacher.description}")
    shards = teacher.encode(log, dataset.final_splits, folder, scratch / "teacher")
    outputs = teacher.manifest.outputs if teacher.experiment.data.conversion == log.data.conversion else [LOGIT]
    model = teacher.model.to(dist_context.device)
    return {split: predict_outputs(model, shard, outputs) for split, shard in shards.items()}
