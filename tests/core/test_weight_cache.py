import pytest
import torch
from torch import nn

import amp_nb
from tests.support import regression, train


class Measures(nn.Module):
    """Like a rotary embedding or a quantizer: it works under no_grad, perhaps with autocast off."""

    def __init__(self, switches_autocast_off):
        super().__init__()
        self.switches_autocast_off = switches_autocast_off

    def forward(self, x):
        if self.switches_autocast_off:
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                self.peak = x.abs().max()
        else:
            with torch.no_grad():
                self.peak = x.abs().max()
        return x


@pytest.mark.parametrize(("own_block", "options"), [(True, {}), (False, {"keep_fp32": "Measures"})])
def test_a_block_that_restores_the_cache_flag_leaves_no_stale_weights(own_block, options):
    torch.manual_seed(0)
    model = nn.Sequential(Measures(own_block), nn.Linear(4, 4))
    with amp_nb.amp("bf16", **options):
        assert train(model, *regression(), 240) < 0.01
        assert not torch.is_autocast_cache_enabled()
