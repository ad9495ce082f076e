"""Measures the tensors that code creates, for tests of memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LargestTensor(TorchDispatchMode):
    """A context in which `values` tracks the size of the largest dense tensor that any operation has made."""

    values = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        tensors = [
            tensor for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor) and not tensor.is_sparse
        ]
        self.values = max([self.values, *(tensor.numel() for tensor in tensors)])
        return result
