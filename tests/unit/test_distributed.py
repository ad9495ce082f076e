"""What a run asks of PyTorch for its device. No GPU is used: those calls are recorded, not made."""

from unittest.mock import Mock

import pytest
import torch
from torch import distributed
from torch.distributed.distributed_c10d import BackendConfig

from clickscore_training.trainer.device import seed_dropout
from clickscore_training.trainer.distributed import process_group


@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), ("cuda", "nccl")])
def test_the_backend_follows_the_device_even_in_a_build_for_cuda(monkeypatch, device, backend):
    for name, value in {"TORCHELASTIC_RUN_ID": "run", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    for name in "init_process_group", "destroy_process_group", "get_rank", "get_world_size":
        monkeypatch.setattr(distributed, name, Mock(return_value=0))
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cuda"))
    assert BackendConfig(distributed.Backend.UNDEFINED).get_device_backend_map() == {"cuda": "nccl"}

    with process_group(torch.device(device)):
        chosen = BackendConfig(distributed.init_process_group.call_args.args[0]).get_device_backend_map()

    assert chosen[device] == backend and chosen["cpu"] == "gloo"


def test_dropout_on_a_gpu_is_seeded_through_its_own_generator(monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed", seed := Mock())
    seed_dropout(torch.device("cuda"), 7)
    seed.assert_called_once_with(7)
