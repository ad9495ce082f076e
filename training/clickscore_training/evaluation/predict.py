"""Run a PyTorch model on encoded rows, as many at a time as memory allows."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clickscore.encoding.encoder import Inputs, holds_ids
from clickscore.encoding.ragged import PADDING
from clickscore.runtime.outputs import LOGIT
from clickscore.values.chunks import Indices
from clickscore_training.layers.folding import constant_folds
from clickscore_training.models.base import ClickModel

_BATCH_ROWS = 1024  # read and scored at a time; more spread the cost of a call, and fewer take less memory
# For a micro-batch on a CPU. More takes more memory; less repeats the work that a pass does once, such as folding.
_MICRO_BATCH_BYTES = 1 << 30
# Times that, when training with batch norm. It takes its statistics from a micro-batch, so splitting changes its
# result. More puts that off longer, and takes more memory.
_BATCH_NORM_ALLOWANCE = 2
# Of a GPU's memory, for a micro-batch. More splits fewer batches; less leaves more for tables and other programs.
_GPU_SHARE = 0.25


class EncodedRows(Sized, Protocol):
    """Any source of encoded rows, such as a Shard or a TrainSet. A TrainSet needs its indices in rising order."""

    def inputs(self, indices: Indices) -> Inputs: ...


def tensors(inputs: Inputs, device: torch.device) -> dict[str, Tensor]:
    """Returns the inputs as tensors on the device. On a CPU they share the arrays' memory."""
    return {name: torch.from_numpy(ids).to(device) for name, ids in inputs.items()}


def split_batch(inputs: Inputs, fits: Callable[[Inputs], bool]) -> Iterator[Inputs]:
    """Yields the rows in order, halved until each part fits, and padded only to that part's longest lists.

    No part is cut to one row, which batch norm cannot learn from.
    """
    num_rows = len(next(iter(inputs.values())))
    if num_rows < 4 or fits(inputs):
        yield inputs
        return
    for half in slice(num_rows // 2), slice(num_rows // 2, None):
        widths = {name: (ids[half] != PADDING).any(axis=0).sum() for name, ids in inputs.items() if holds_ids(ids)}
        yield from split_batch({name: ids[half, : widths.get(name)].copy() for name, ids in inputs.items()}, fits)


def micro_batches(model: ClickModel, inputs: Inputs) -> Iterator[Inputs]:
    """Splits a batch into parts that the model can run on in bounded memory. Most batches are one part."""
    max_bytes: float = _MICRO_BATCH_BYTES
    if model.intercept.is_cuda:
        max_bytes = _GPU_SHARE * torch.cuda.get_device_properties(model.intercept.device).total_memory
    elif model.training and any(isinstance(layer, nn.BatchNorm1d) for layer in model.modules()):
        max_bytes *= _BATCH_NORM_ALLOWANCE
    return split_batch(inputs, lambda part: model.batch_bytes(part) <= max_bytes)


def read_batches(source: EncodedRows, indices: Indices | None = None) -> Iterator[Inputs]:
    """Yields the inputs of the given rows, or of all, a batch at a time."""
    num_rows = len(source if indices is None else indices)
    for start in range(0, num_rows, _BATCH_ROWS):
        part = np.arange(start, min(start + _BATCH_ROWS, num_rows))
        yield source.inputs(part if indices is None else indices[part])


def predict(model: ClickModel, source: EncodedRows, indices: Indices | None = None) -> NDArray[np.float64]:
    """Returns the click logits of the given rows, or of all, with the bias fields as they were logged.

    Leaves the model in eval mode.
    """
    return predict_outputs(model, source, [LOGIT], indices)[LOGIT]


def predict_outputs(
    model: ClickModel, source: EncodedRows, names: Sequence[str], indices: Indices | None = None
) -> dict[str, NDArray[np.float64]]:
    """As `predict`, for each of the named outputs."""
    model.eval()
    logits = {name: np.empty(len(source if indices is None else indices)) for name in names}
    start = 0
    with torch.no_grad(), constant_folds(model, lazily=True):
        for batch in read_batches(source, indices):
            for part in micro_batches(model, batch):
                ids = tensors(part, model.intercept.device)
                outputs = {LOGIT: model(ids)} if logits.keys() == {LOGIT} else model.outputs(ids)
                outputs[LOGIT] = outputs[LOGIT] + model.logged_bias(ids)
                span = slice(start, start + len(outputs[LOGIT]))
                for name, values in logits.items():
                    values[span] = outputs[name].cpu().numpy()
                start = span.stop
    return logits


def evenly_spaced(source: Sized, max_rows: int) -> NDArray[np.int64]:
    """Returns the indices of at most `max_rows` rows, evenly spaced over the source."""
    return np.linspace(0, len(source) - 1, min(len(source), max_rows)).astype(np.int64)
