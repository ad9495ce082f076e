"""Published versions that a run learns from: the served one for a warm start, and a teacher."""

from pathlib import Path

from clickscore.bundles.catalog import Catalog
from clickscore.bundles.repository import Repository
from clickscore.progress import say
from clickscore_training.config import Experiment
from clickscore_training.dataset.log import Log
from clickscore_training.dataset.prepare import Dataset
from clickscore_training.dataset.selection import Split
from clickscore_training.fitting.inference import predict
from clickscore_training.fitting.team import Team
from clickscore_training.fitting.warm_start import same_fields
from clickscore_training.judging.metrics import Floats
from clickscore_training.packing.restore import Restored, restore


def warm_start(experiment: Experiment, served: Restored | None) -> Restored | None:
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


def find_teacher(experiment: Experiment, repository: Repository, team: Team) -> Restored | None:
    if not experiment.training.teacher:
        return None
    name, _, version = experiment.training.teacher.partition("@")
    return restore(
        repository, name, team.from_leader(Catalog(repository, name).choose(int(version) if version else None))
    )


def teacher_logits(
    teacher: Restored | None, dataset: Dataset, log: Log, folder: Path, scratch: Path, team: Team
) -> dict[Split, Floats] | None:
    if teacher is None:
        return None
    say(f"scoring the log with the teacher, {teacher.experiment.name} version {teacher.version}")
    shards = teacher.encode(log, dataset.final_splits, folder, scratch / "teacher")
    return {split: predict(teacher.model.to(team.device), shard) for split, shard in shards.items()}
