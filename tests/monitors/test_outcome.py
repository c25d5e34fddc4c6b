"""When nothing ran in 16 bits, the advice suits the cell, and following it works."""

import pytest
import torch
from torch import nn

import amp_nb
from tests.support import codes, mlp
from tests.support.cells import run_cell

DEFINES = "model = nn.Linear(4, 4)\n"
MULTIPLIES = "product = torch.ones(4, 4) @ torch.ones(4, 4)\n"


def test_a_product_with_no_weight_beside_a_model_needs_the_cell_scope():
    assert "--scope cell" in run_cell("bf16", DEFINES, MULTIPLIES).warnings["nothing-cast"]
    assert "nothing-cast" not in run_cell("bf16 --scope cell", DEFINES, MULTIPLIES).warnings


def test_a_cell_that_only_defines_a_model_is_sent_to_the_loop():
    assert "the cell that runs the training loop" in run_cell("bf16", DEFINES).warnings["nothing-cast"]


def test_a_run_whose_cure_leaves_nothing_to_lower_keeps_its_precision_and_gets_no_advice():
    layer = nn.Linear(8, 8)
    with amp_nb.amp("fp16") as run, torch.no_grad():
        assert layer(torch.full((8, 8), 1e6)).isfinite().all()
    assert run.report.cures and run.report.precision == "fp16" and "nothing-cast" not in codes(run.report)


def test_a_checkpoint_that_fails_before_its_first_product_blames_no_autocast():
    model = nn.Sequential(nn.Embedding(2**11, 16), nn.Linear(8, 8)).bfloat16()
    model[0].weight.data *= 2**20  # so that it stays in bf16
    with pytest.raises(RuntimeError, match="shapes"), amp_nb.amp("fp16") as run, torch.no_grad():
        model(torch.arange(4))
    assert run.report.precision == "fp16" and "own-autocast" not in codes(run.report)


@pytest.mark.gpu
@pytest.mark.parametrize("is_offloaded", [True, False])
def test_a_model_that_goes_to_the_gpu_as_it_is_called_is_not_said_to_be_on_the_cpu(is_offloaded):
    model = mlp(8, 8, 8)
    if is_offloaded:
        pytest.importorskip("accelerate").cpu_offload_with_hook(model, "cuda")
    with amp_nb.amp("fp16", device="cuda") as run, torch.no_grad():
        model(torch.ones(2, 8))
    assert ("model-on-cpu" in codes(run.report)) != is_offloaded
