"""Tensors worked out from a layer's weights alone: afresh in training, and once for export."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

Folded = dict[str, Tensor]


class Folding(nn.Module):
    """A layer that names its folds. `frozen` makes them constants, so a graph holds only their results."""

    def __init__(self) -> None:
        super().__init__()
        self.constants: dict[str, Folded] = {}

    def folds(self) -> dict[str, Callable[[], Folded]]:
        raise NotImplementedError

    def folded(self, name: str) -> Folded:
        return self.constants[name] if self.constants else self.folds()[name]()


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    layers = [layer for layer in model.modules() if isinstance(layer, Folding)]
    with torch.no_grad():
        for layer in layers:
            layer.constants = {
                name: {key: tensor.detach().contiguous() for key, tensor in fold().items()}
                for name, fold in layer.folds().items()
            }
    try:
        yield
    finally:
        for layer in layers:
            layer.constants = {}
