import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LargestTensor(TorchDispatchMode):
    """Within it, `values` is the size of the largest dense tensor that any operation has made."""

    values = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        made = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and not each.is_sparse]
        self.values = max([self.values, *(each.numel() for each in made)])
        return result
