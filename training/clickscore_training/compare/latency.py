"""How long a model takes for one slate."""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import thread_time

import numpy as np

from clickscore.runtime.session import RuntimeOptions, Session
from clickscore_training.compare.results import SLATE
from clickscore_training.data.preprocess import Dataset
from clickscore_training.export.graphs import ServingModule, save, trace
from clickscore_training.layers.folding import frozen
from clickscore_training.models.base import ClickModel

_SECONDS, _LEAST_RUNS = 0.5, 7


def median_ms(run: Callable[[], object]) -> float:
    """Of this thread's CPU time, which other work on the machine hardly stretches."""
    times: list[float] = []
    while sum(times) < _SECONDS or len(times) < _LEAST_RUNS:
        started = thread_time()
        run()
        times.append(thread_time() - started)
    return 1000 * median(times)


def slate_ms(model: ClickModel, dataset: Dataset) -> float:
    """The slate graph in ONNX Runtime on one thread, with real rows as the candidates."""
    valid = dataset.shards["valid"]
    rows = valid.inputs(np.arange(SLATE) % len(valid))
    inputs = {
        block.name: rows[block.name][: 1 if block.side == "context" else SLATE]
        for block in dataset.encoder.input_specs()
    }
    with TemporaryDirectory() as folder, frozen(model.cpu()):
        save({"slate.onnx": trace(ServingModule(model), dataset.encoder, one_context=True)}, Path(folder))
        graph = Session(Path(folder) / "slate.onnx", RuntimeOptions())
        return median_ms(lambda: graph.logits(inputs))
