"""The processes that train one model together under `torchrun`; without it, a team of one.

Each encodes the log for itself, so machines need share no disk, and takes its part of every batch.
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
_TIMEOUT = timedelta(hours=6)  # some may be encoding long after others; a hung process is noticed only then


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """The leader alone saves, reports and publishes."""
        return self.rank == 0

    def own_part(self, rows: Indices) -> Indices:
        return rows[self.rank :: self.size]

    def synchronised(self, model: nn.Module) -> nn.Module:
        if self.size == 1:
            return model
        # NCCL cannot reduce sparse gradients. Gloo can, on either device.
        is_sparse = any(isinstance(layer, nn.Embedding) and layer.sparse for layer in model.modules())
        group = distributed.new_group(backend="gloo", timeout=_TIMEOUT) if is_sparse else None
        return DistributedDataParallel(model, broadcast_buffers=False, process_group=group)

    def broadcast(self, value: T) -> T:
        shared = [value]
        if self.size > 1:
            distributed.broadcast_object_list(shared)
        return shared[0]

    def agrees_on(self, value: object) -> bool:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return all(each == value for each in values)


def accumulating(synchronised: nn.Module) -> AbstractContextManager[None]:
    """A pass that starts within this keeps its gradients in this process, until a later pass shares their sum."""
    return synchronised.no_sync() if isinstance(synchronised, DistributedDataParallel) else nullcontext()


@contextmanager
def process_group(device: torch.device) -> Iterator[DistributedContext]:
    if not distributed.is_torchelastic_launched() or os.environ.get("WORLD_SIZE") == "1":
        yield DistributedContext(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    distributed.init_process_group(_BACKENDS[device.type], timeout=_TIMEOUT)
    with ExitStack() as stack:
        stack.callback(distributed.destroy_process_group)
        team = DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
        if not team.is_rank_zero:
            stack.enter_context(redirect_stderr(StringIO()))
        yield team
