"""Data-parallel training under `torchrun`. Without `torchrun` there is one rank, and no process group.

Each rank encodes the log for itself, so machines need share no disk, and takes its part of every batch.

Gradients are averaged here, not by `DistributedDataParallel`, which would reduce sparse ones as sparse tensors: NCCL
cannot, and under Gloo that corrupts the heap within some thousands of steps (PyTorch 2.13).
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from datetime import timedelta
from io import StringIO
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn

from clickscore.values.chunks import Indices

T = TypeVar("T")

# Left to choose, PyTorch takes only the backend of the accelerator that it was built for, even on a CPU.
_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}
# For a collective call. Longer lets a rank go on encoding long after the others; shorter notices a hung rank sooner.
_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class DistributedContext:
    """This process's device, rank and world size. Every rank must make the same collective calls, in order."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the one rank that saves, reports and publishes."""
        return self.rank == 0

    def local_rows(self, rows: Indices) -> Indices:
        """Returns this rank's part of a batch's row indices."""
        return rows[self.rank :: self.world_size]

    def broadcast_weights(self, model: nn.Module) -> None:
        """Gives every rank's model rank zero's weights."""
        if self.world_size > 1:
            for weight in model.parameters():
                distributed.broadcast(weight.data, src=0)

    def average_gradients(self, model: nn.Module) -> None:
        """Replaces each gradient by its mean over the ranks."""
        if self.world_size == 1:
            return
        dense: list[Tensor] = []
        for weight in model.parameters():
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = self._sparse_mean(weight.grad.coalesce())
            elif weight.grad is not None:
                dense.append(weight.grad)
        joined = torch.cat([gradient.flatten() for gradient in dense]).div_(self.world_size)
        distributed.all_reduce(joined)
        for gradient, mean in zip(dense, joined.split([gradient.numel() for gradient in dense]), strict=True):
            gradient.copy_(mean.view_as(gradient))

    def _sparse_mean(self, gradient: Tensor) -> Tensor:
        """Returns the mean of a table's sparse gradients, whose ids and rows travel as dense tensors."""
        lengths = self._all_gather(
            torch.tensor([len(gradient.values())], device=gradient.device), [1] * self.world_size
        )
        ids, rows = (self._all_gather(part, lengths.tolist()) for part in (gradient.indices()[0], gradient.values()))
        return torch.sparse_coo_tensor(ids[None], rows / self.world_size, gradient.shape, check_invariants=False)

    def _all_gather(self, rows: Tensor, lengths: list[int]) -> Tensor:
        """Returns every rank's rows, in rank order. They travel padded, since Gloo needs one size from all."""
        padded = rows.new_zeros(max(*lengths, 1), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in lengths]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    def broadcast(self, value: T) -> T:
        """Returns rank zero's value on every rank. It must be picklable."""
        shared = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(shared)
        return shared[0]

    def all_equal(self, value: object) -> bool:
        """Returns whether every rank passed an equal value."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return all(other == value for other in values)


@contextmanager
def process_group(device: torch.device) -> Iterator[DistributedContext]:
    """Joins `torchrun`'s process group, if there is one, for the block. Only rank zero keeps its stderr."""
    if not distributed.is_torchelastic_launched() or os.environ.get("WORLD_SIZE") == "1":
        yield DistributedContext(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group(_BACKENDS[device.type], timeout=_TIMEOUT)
    with ExitStack() as stack:
        stack.callback(distributed.destroy_process_group)
        dist_context = DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
        if not dist_context.is_rank_zero:
            stack.enter_context(redirect_stderr(StringIO()))
        yield dist_context
