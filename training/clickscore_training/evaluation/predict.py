"""Run a PyTorch model on encoded rows, as many at a time as memory allows."""

from collections.abc import Callable, Iterator, Sized
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clickscore.encoding.encoder import Inputs
from clickscore.encoding.ragged import PADDING
from clickscore.values.chunks import Indices
from clickscore_training.layers.folding import frozen
from clickscore_training.models.base import ClickModel

_BATCH_ROWS = 1024
# For a micro-batch on a CPU. Less makes the work that a pass does once, such as folding, a larger share of it.
_MICRO_BATCH_BYTES = 1 << 30
# Batch norm takes its statistics from a micro-batch, so splitting changes its result and is put off longer.
_BATCH_NORM_ALLOWANCE = 2
_GPU_SHARE = 0.25  # of its memory, for a micro-batch; the rest is for tables, and for other programs


class EncodedRows(Sized, Protocol):
    def inputs(self, rows: Indices) -> Inputs: ...


def tensors(inputs: Inputs, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(ids).to(device) for name, ids in inputs.items()}


def split_batch(inputs: Inputs, fits: Callable[[Inputs], bool]) -> Iterator[Inputs]:
    """The rows in order, halved until each part fits, and padded only to its own longest lists.

    No part is cut to one row, which batch norm cannot learn from.
    """
    count = len(next(iter(inputs.values())))
    if count < 4 or fits(inputs):
        yield inputs
        return
    for half in slice(count // 2), slice(count // 2, None):
        widths = {name: (ids[half] != PADDING).any(axis=0).sum() for name, ids in inputs.items()}
        yield from split_batch({name: ids[half, : widths[name]].copy() for name, ids in inputs.items()}, fits)


def micro_batches(model: ClickModel, inputs: Inputs) -> Iterator[Inputs]:
    """A batch in parts that the model can run on in bounded memory. Most batches are one part."""
    most_bytes: float = _MICRO_BATCH_BYTES
    if model.intercept.is_cuda:
        most_bytes = _GPU_SHARE * torch.cuda.get_device_properties(model.intercept.device).total_memory
    elif model.training and any(isinstance(layer, nn.BatchNorm1d) for layer in model.modules()):
        most_bytes *= _BATCH_NORM_ALLOWANCE
    return split_batch(inputs, lambda part: model.batch_bytes(part) <= most_bytes)


def read_batches(source: EncodedRows, rows: Indices | None = None) -> Iterator[Inputs]:
    """The given rows, or all, a few at a time."""
    count = len(source if rows is None else rows)
    for start in range(0, count, _BATCH_ROWS):
        part = np.arange(start, min(start + _BATCH_ROWS, count))
        yield source.inputs(part if rows is None else rows[part])


def predict(model: ClickModel, source: EncodedRows, rows: Indices | None = None) -> NDArray[np.float64]:
    """Logits of the given rows, or of all, with the bias fields as they were logged."""
    model.eval()
    logits, start = np.empty(len(source if rows is None else rows)), 0
    with torch.no_grad(), frozen(model, lazily=True):
        for batch in read_batches(source, rows):
            for part in micro_batches(model, batch):
                ids = tensors(part, model.intercept.device)
                own = (model(ids) + model.logged_bias(ids)).cpu().numpy()
                logits[start : start + len(own)] = own
                start += len(own)
    return logits
