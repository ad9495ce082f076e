"""Data-parallel training under `torchrun`. Without `torchrun` there is one rank, and no process group.

Each rank encodes the log for itself, so machines need share no disk, and takes its part of every batch.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from datetime import timedelta
from io import StringIO
from typing import TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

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

    def wrap_ddp(self, model: nn.Module) -> nn.Module:
        """Wraps the model so that its gradients are averaged over the ranks. With one rank, returns it as it is."""
        if self.world_size == 1:
            return model
        # NCCL cannot reduce sparse gradients. Gloo can, on either device.
        is_sparse = any(isinstance(layer, nn.Embedding) and layer.sparse for layer in model.modules())
        group = distributed.new_group(backend="gloo", timeout=_TIMEOUT) if is_sparse else None
        return DistributedDataParallel(model, broadcast_buffers=False, process_group=group)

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


def no_gradient_sync(ddp_model: nn.Module) -> AbstractContextManager[None]:
    """Keeps the gradients of a forward pass within the block on this rank, until a later pass reduces their sum."""
    return ddp_model.no_sync() if isinstance(ddp_model, DistributedDataParallel) else nullcontext()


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
