import pytest
import torch
from torch import nn

import amp_nb
from tests.precision.test_recipe import attention, convolutional
from tests.support import DTYPES, codes, mlp, regression, train


def outputs_and_gradients(build, precision, **options):
    torch.manual_seed(0)
    model, x = build(), torch.randn(8, 16)
    with amp_nb.amp(precision, outputs="raw", **options) as run:
        output = model(x)
        output.float().square().mean().backward()
    return [output, *(weight.grad for weight in model.parameters())], run.report


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("build", [convolutional, attention])
def test_it_agrees_with_the_real_kernels(build, precision):
    real, _ = outputs_and_gradients(build, precision)
    emulated, report = outputs_and_gradients(build, precision, emulate=True)
    step = 4 * torch.finfo(DTYPES[precision]).eps
    largest = max(each.abs().max().item() for each in real)
    torch.testing.assert_close(emulated, real, rtol=step, atol=step * largest)
    assert (report.precision, report.emulated) == (precision, True)
    assert "emulated" in codes(report)
    assert "slow-hardware" not in codes(report)


def test_the_kernels_that_run_are_fp32():
    with amp_nb.amp("bf16", emulate=True, scope="cell"):
        train(model := mlp(), *regression(), 3)
        with torch.profiler.profile() as profile:
            torch.ones(2, 2) @ torch.ones(2, 2)
    casts = sum(event.name == "aten::_to_copy" for event in profile.events())
    assert casts == 2 + 2 + 1  # down for autocast, up for the kernel, and down again
    assert model[0].weight.dtype == torch.float32


def test_overflow_is_real_forward_and_backward():
    with amp_nb.amp("fp16", emulate=True, loss_scale=2**24, scope="cell") as run:
        assert (torch.full((1, 2), 200.0) @ torch.full((2, 1), 200.0)).isinf().all()
        train(nn.Linear(4, 4), *regression(), 2)
    assert run.report.skipped_steps == 2


@pytest.mark.parametrize("precision", ["fp16-master", "bf16-true"])
def test_it_previews_converted_weights(precision):
    losses = {}
    for emulate in (False, True):
        with amp_nb.amp(precision, emulate=emulate) as run:
            losses[emulate] = train(mlp(), *regression(), 10)
    assert (run.report.precision, run.report.emulated) == (precision, True)
    assert losses[True] == pytest.approx(losses[False], rel=0.05)
