"""Gradients averaged over two real processes."""

import os

import torch
from torch import distributed, nn

from clickscore_training.trainer.distributed import DistributedContext


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.vectors, self.weights = (nn.Embedding(50, dim, padding_idx=0, sparse=True) for dim in (4, 1))
        self.output = nn.Linear(4, 1)

    def forward(self, ids):
        return self.output(self.vectors(ids)).sum() + self.weights(ids).sum()


def gradients(model):
    return [weight.grad.to_dense() for weight in model.parameters()]


def run_rank(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    context = DistributedContext(torch.device("cpu"), rank, 2)
    torch.manual_seed(rank)
    model = Tables()
    context.broadcast_weights(model)
    torch.manual_seed(7)
    for step in range(200):
        ids = torch.randint(0, 50, (2, 12))
        ids[: step % 3] = 0  # no rank, one or both have only padding, and so an empty gradient
        model.zero_grad()
        (model(ids) / 2).backward()
        expected = gradients(model)

        model.zero_grad()
        model(ids[rank]).backward()
        context.average_gradients(model)

        assert model.vectors.weight.grad.is_sparse
        torch.testing.assert_close(gradients(model), expected)
    distributed.destroy_process_group()


def test_each_rank_gets_the_gradient_of_the_whole_batch(tmp_path):
    torch.multiprocessing.spawn(run_rank, ((tmp_path / "rendezvous").as_uri(),), nprocs=2)
