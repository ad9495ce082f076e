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
        self.constants: dict[str, Folded] | None = None

    def folds(self) -> dict[str, Callable[[], Folded]]:
        raise NotImplementedError

    def folded(self, name: str) -> Folded:
        if self.constants is None:
            return self.folds()[name]()
        if name not in self.constants:
            with torch.no_grad():
                self.constants[name] = {key: own.detach().contiguous() for key, own in self.folds()[name]().items()}
        return self.constants[name]


@contextmanager
def frozen(model: nn.Module, lazily: bool = False) -> Iterator[None]:
    """`lazily` folds only what is used. A trace cannot, since it would record the folding."""
    layers = [layer for layer in model.modules() if isinstance(layer, Folding)]
    try:
        for layer in layers:
            layer.constants = {}
            for name in () if lazily else layer.folds():
                layer.folded(name)
        yield
    finally:
        for layer in layers:
            layer.constants = None
