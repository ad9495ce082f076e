"""Constant folding for layers whose forward pass uses tensors that are derived from their weights alone.

Such a set of tensors is a fold. Training computes it at every step, so gradients flow through it. Evaluation and
export compute it once, so a graph holds only the result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

FoldedWeights = dict[str, Tensor]


class FoldingModule(nn.Module):
    """A layer with folds. A subclass lists them in `folds`, and its `forward` reads them through `get_fold`."""

    def __init__(self) -> None:
        super().__init__()
        self.fold_cache: dict[str, FoldedWeights] | None = None  # None, except within `constant_folds`

    def folds(self) -> dict[str, Callable[[], FoldedWeights]]:
        """The function that computes each fold, by the fold's name."""
        raise NotImplementedError

    def get_fold(self, name: str) -> FoldedWeights:
        """Compute a fold, or within `constant_folds` return its cached result, which has no gradient."""
        if self.fold_cache is None:
            return self.folds()[name]()
        if name not in self.fold_cache:
            with torch.no_grad():
                fold = self.folds()[name]()
                self.fold_cache[name] = {key: tensor.detach().contiguous() for key, tensor in fold.items()}
        return self.fold_cache[name]


@contextmanager
def constant_folds(model: nn.Module, lazily: bool = False) -> Iterator[None]:
    """Treat all of a model's folds as constants. Its weights and its device must not change meanwhile.

    `lazily` computes only the folds that are used. Export cannot do that, since its trace would record the folding.
    Leaving the context drops the cache, even if an outer one is still open.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, FoldingModule)]
    try:
        for layer in layers:
            layer.fold_cache = {}
            if not lazily:
                for name in layer.folds():
                    layer.get_fold(name)
        yield
    finally:
        for layer in layers:
            layer.fold_cache = None
