"""A product with a frozen fp16 weight gives fp32's values and gradients, far beyond fp16's range."""

import pytest
import torch
import torch.nn.functional as F

from amp_nb.precision.rule.table import op_of
from amp_nb.precision.scaled_products import scaled_product


def multiply(function, *args):
    with torch.autocast("cpu", torch.float16):
        return scaled_product("cpu", op_of(function), function, args, {})


@pytest.mark.parametrize("form", ["linear", "weight first"])
def test_a_huge_token_costs_a_tiny_one_no_digits(form):
    weight, bias = torch.randn(8, 8).half(), torch.randn(8) * 1e-9
    x = (torch.randn(4, 8) * torch.tensor([[1e9], [1], [1e-9], [0]])).requires_grad_()
    seed = torch.randn(4, 8) * torch.tensor([[1e-12], [1e12], [0], [1]])
    if form == "linear":
        found, exact = multiply(F.linear, x, weight, bias), F.linear(x, weight.float(), bias)
    else:
        found, exact = multiply(torch.bmm, weight.expand(4, 8, 8), x[..., None])[..., 0], x @ weight.float().T
    gradients = [torch.autograd.grad(each, x, seed)[0] for each in (found, exact)]
    for ours, theirs in ((found, exact), gradients):
        assert ((ours - theirs).norm(dim=1) <= 0.003 * theirs.norm(dim=1)).all()


def test_it_declines_a_weight_that_trains_and_an_input_that_is_broadcast():
    weight = torch.randn(2, 8, 8).half()
    assert multiply(torch.matmul, torch.randn(4, 8), weight) is None
    assert multiply(F.linear, torch.randn(4, 8), weight[0].requires_grad_()) is None
