"""Time a model on one slate."""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import thread_time

import numpy as np

from clickscore.runtime.session import RuntimeOptions, Session
from clickscore_training.compare.results import SLATE_SIZE
from clickscore_training.data.preprocess import Dataset
from clickscore_training.export.graphs import ServingModule, save_graphs, trace
from clickscore_training.layers.folding import constant_folds
from clickscore_training.models.base import ClickModel

# Timing goes on until both are reached. More give a steadier median, and a slower comparison.
_MIN_SECONDS = 0.5
_MIN_RUNS = 7


def median_ms(run: Callable[[], object]) -> float:
    """Returns a call's median time in milliseconds.

    It counts this thread's CPU time, which other work on the machine hardly stretches.
    """
    times: list[float] = []
    while sum(times) < _MIN_SECONDS or len(times) < _MIN_RUNS:
        started = thread_time()
        run()
        times.append(thread_time() - started)
    return 1000 * median(times)


def slate_ms(model: ClickModel, dataset: Dataset) -> float:
    """Exports the slate graph and times it in ONNX Runtime, on one thread, with real rows as the candidates.

    Moves the model to the CPU.
    """
    valid = dataset.shards["valid"]
    rows = valid.inputs(np.arange(SLATE_SIZE) % len(valid))
    inputs = {
        spec.name: rows[spec.name][: 1 if spec.side == "context" else SLATE_SIZE]
        for spec in dataset.encoder.graph_specs()
    }
    with TemporaryDirectory() as folder, constant_folds(model.cpu()):
        save_graphs({"slate.onnx": trace(ServingModule(model), dataset.encoder, one_context=True)}, Path(folder))
        graph = Session(Path(folder) / "slate.onnx", RuntimeOptions())
        return median_ms(lambda: graph.logits(inputs))
