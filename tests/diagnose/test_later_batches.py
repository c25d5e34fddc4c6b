"""Faults that leave the output finite, or that come after a model's first check."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_nb
from amp_nb import views
from tests.support import codes, mlp
from tests.support.fragile_models import Glue, is_close

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def glued(between, device="cpu"):
    torch.manual_seed(0)
    return Glue(between).to(device), torch.randn(64, 6).to(device)


def evaluated(precision, model, *batches):
    with torch.no_grad(), amp_nb.amp(precision, device=batches[0].device.type, quiet=True) as run:
        outputs = [model(each) for each in batches]
    return outputs[-1], run.report


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_behind_argmax_is_cured(device):
    model, x = glued(lambda model, x: model.last(model.first(x)).argmax(1), device)
    labels, report = evaluated("fp16", model, x * 1e5)
    assert (labels == model(x * 1e5)).float().mean() > 0.95 and report.cures


@pytest.mark.parametrize("device", DEVICES)
def test_a_later_overflow_behind_tanh_is_cured(device):
    model, x = glued(lambda model, x: model.last(model.first(x).tanh()), device)
    model.first.weight.data[:, 0] *= 1e-4
    later = x.index_fill(1, torch.tensor([0], device=device), 7e4)
    assert is_close(evaluated("fp16", model, x, later)[0], model(later), 0.01)


@pytest.mark.parametrize("in_one_cell", [True, False])
def test_a_far_larger_batch_is_checked_again(in_one_cell):
    model, x = glued(lambda model, x: model.last(model.first(x).sin()))
    evaluated("bf16", model, x)
    output, report = evaluated("bf16", model, *[x] * in_one_cell, x * 1000)
    assert is_close(output, model(x * 1000), 0.02) and report.check.status == "cured"


def test_loaded_weights_are_checked_again_and_trained_ones_are_not():
    model, x = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 4)), torch.randn(8, 6)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def cell():
        with amp_nb.amp("bf16", quiet=True) as run:
            model(x).sum().backward()
            optimizer.step()
        return run.report.check

    assert [each.message.endswith("of an earlier cell") for each in (cell(), cell())] == [False, True]
    model.load_state_dict({**model.state_dict(), "0.bias": model[0].bias + 300})
    assert cell().status == "cured"


def test_a_model_that_returns_only_its_loss_is_judged_by_its_last_layer():
    model, x = glued(lambda model, x: F.mse_loss(model.last(model.first(x * 500).sin()), x[:, :4]))
    exact = torch.autograd.grad(model(x), model.last.weight)[0]
    with amp_nb.amp("bf16", quiet=True):
        model(x).backward()
    assert is_close(model.last.weight.grad, exact, 0.05)


@pytest.mark.gpu
def test_an_index_from_the_log_of_zero_that_is_discarded_does_not_stop_the_check():
    def with_buckets(model, x):
        positions = torch.arange(4, device=x.device)
        return model.last(model.first(x))[:, torch.where(positions < 2, positions, positions.log().long())]

    assert evaluated("fp16", *glued(with_buckets, "cuda"))[1].check.status == "passed"


def test_an_output_of_nan_is_reported_although_no_backward_pass_follows():
    with amp_nb.amp("bf16", quiet=True) as run:
        mlp()(torch.full((2, 4), torch.nan))
    assert "not-precision" in codes(run.report)


def test_the_views_describe_the_call_that_was_made_again():
    model, x = glued(lambda model, x: model.last(model.first(x * model.gain)))
    model.gain = torch.ones(())
    evaluated("fp16", model, x)
    model.gain.fill_(1e6)
    _, report = evaluated("fp16", model, x)
    assert {each.dtype for each in report.modules} == {"float32"} and len(report.cures) == 2
    assert (report.op_totals.share_16bit, report.op_totals.flops) == (0, 2 * 64 * (6 * 8 + 8 * 4))


def test_only_the_sibling_that_overflowed_is_said_to_have():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(3)))
    model[1][0].weight.data *= 1e6
    for _ in range(2):  # the second run recalls the cures
        _, report = evaluated("fp16", model, torch.randn(4, 8))
        assert [each.reason.startswith("its output") for each in report.cures] == [False, True, False]
        assert "from step 1: its output reached" in views.summary(report).text


def test_a_branch_that_a_later_cell_takes_shows_in_its_dtypes():
    class Optional(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if settings["all"] else self[0](x)

    model, settings = Optional(*mlp()), {}
    for settings["all"], count in ((False, 2), (True, 4)):
        assert len(evaluated("bf16", model, torch.ones(2, 4))[1].modules) == count
