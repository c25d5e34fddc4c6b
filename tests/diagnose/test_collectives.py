"""A replay happens on one rank, so it must start no collective."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import amp_nb


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("exchange", [dist.all_reduce, lambda x: dist.all_gather([torch.empty_like(x)], x)])
def test_a_model_that_communicates_is_not_replayed(group, exchange):
    exchanges = []

    class Contrastive(nn.Linear):
        def forward(self, x):
            exchanges.append(exchange(x.clone()))
            return super().forward(x)

    with amp_nb.amp("bf16", device="cpu"):
        Contrastive(2, 2)(torch.ones(4, 2))
    assert len(exchanges) == 1 and "other processes" in amp_nb.last_report().check.message
