"""Run a PyTorch model on encoded rows."""

from collections.abc import Sized
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clickscore.data.chunks import Indices
from clickscore.encoding.encoder import Inputs
from clickscore_training.layers.folding import frozen
from clickscore_training.models.base import ClickModel

_BATCH_ROWS = 1024


class EncodedRows(Sized, Protocol):
    def inputs(self, rows: Indices) -> Inputs: ...


def tensors(inputs: Inputs, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(ids).to(device) for name, ids in inputs.items()}


def predict(model: ClickModel, source: EncodedRows, rows: Indices | None = None) -> NDArray[np.float64]:
    """Logits of the given rows, or of all, with the bias fields as they were logged."""
    model.eval()
    logits = np.empty(len(source if rows is None else rows))
    with torch.no_grad(), frozen(model):
        for start in range(0, len(logits), _BATCH_ROWS):
            part = np.arange(start, min(start + _BATCH_ROWS, len(logits)))
            inputs = source.inputs(part if rows is None else rows[part])
            ids = tensors(inputs, model.intercept.device)
            logits[part] = (model(ids) + model.logged_bias(ids)).cpu().numpy()
    return logits
