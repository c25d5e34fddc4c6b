"""Repairs and hints through amp_nb.amp."""

import re
import shlex

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_nb
from amp_nb.precision.repairs import hint_for

PRECISIONS = pytest.mark.parametrize("precision", ["bf16", "fp16"])


class Tagger(nn.Module):
    """Needs a repair of each kind."""

    def __init__(self):
        super().__init__()
        self.rnn, self.score, self.head = nn.LSTM(2, 4), nn.Linear(4, 1), nn.Linear(4, 1)
        nn.init.constant_(self.head.bias, 12.0)  # confident, and wrong

    def forward(self, x, padding):
        states = self.rnn(x)[0]
        weights = self.score(states).masked_fill(padding, torch.finfo(torch.float32).min).softmax(0)
        pooled = (weights * states).sum(0)
        logits = torch.zeros(len(pooled), 1, device=x.device)
        logits[torch.arange(len(pooled))] = self.score(pooled)
        return (self.head(pooled + logits)).sigmoid()


@PRECISIONS
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cell_that_needs_every_repair_trains_as_in_fp32(precision, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")

    def train():
        torch.manual_seed(0)
        model, x = Tagger().to(device), torch.randn(3, 4, 2).to(device)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
        for _ in range(8):
            optimizer.zero_grad()
            loss = nn.BCELoss()(model(x, x[..., :1] > 0.5), torch.zeros(4, 1, device=device))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    expected = train()
    with amp_nb.amp(precision, device=device, quiet=True, check=False) as run:
        losses = train()
    assert losses == pytest.approx(expected, abs=0.4) and losses[-1] < losses[0] / 2
    assert {"index_put_", "masked_fill", "sigmoid"} <= {repair.op for repair in run.report.repairs}


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Linear(3, 3)

    def forward(self, x):
        return F.layer_norm(x, (3,), weight=self.gain(x[0]))


class Checked(nn.Module):
    def forward(self, x):
        assert x.dtype == torch.float32
        return x


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


class Custom(nn.Linear):
    def forward(self, x):
        return Product.apply(x, self.weight)


class Bounded(nn.Module):
    def forward(self, x):
        return F.hardtanh(x, torch.finfo(torch.float32).min, 1.0)


def network(last):
    return nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.ReLU(), last))


def in_a_nested_module():
    nn.Sequential(nn.Identity(), nn.Sequential(Conditioned()))(torch.ones(2, 3))


def in_the_outermost_module():
    Conditioned()(torch.ones(2, 3))


def in_an_assertion():
    network(Checked())(torch.ones(2, 3))


def in_a_custom_backward():
    network(Custom(3, 3))(torch.ones(2, 3)).sum().backward()


def in_a_constant():
    network(Bounded())(torch.ones(2, 3))


def outside_any_module():
    torch.testing.assert_close(torch.eye(2) @ torch.eye(2), torch.eye(2))


@PRECISIONS
@pytest.mark.parametrize(
    ("cell", "cure"),
    [
        (in_a_nested_module, "--keep-fp32 1.0"),
        (in_the_outermost_module, "--keep-fp32 Conditioned"),
        (in_an_assertion, "--keep-fp32 1.1"),
        (in_a_custom_backward, "--keep-fp32 Custom"),
        (in_a_constant, "--keep-fp32 1.1"),
        (outside_any_module, "--scope model"),
    ],
)
def test_the_hint_applied_as_printed_cures_the_error(cell, cure, precision):
    with (
        pytest.raises((RuntimeError, AssertionError)) as raised,
        amp_nb.amp(precision, device="cpu", quiet=True),
    ):
        cell()
    hint = hint_for(raised.value, precision)
    assert hint.endswith(f"add {cure}.")
    assert [finding.code for finding in amp_nb.last_report().findings].count("error-hint") == 1
    option, value = shlex.split(re.search(r"add (--.*)\.$", hint)[1])
    options = {"keep_fp32": [value]} if option == "--keep-fp32" else {"scope": value}
    with amp_nb.amp(precision, device="cpu", quiet=True, **options):
        cell()


def hint_after(expression, precision="bf16"):
    names = {"torch": torch, "F": F, "nn": nn, "half": torch.ones(2, 2, dtype=torch.bfloat16)}
    try:
        with torch.autocast("cpu", torch.bfloat16):
            eval(expression, names)
    except Exception as error:
        return hint_for(error, precision)
    raise AssertionError(f"{expression} raised nothing")


@pytest.mark.parametrize(
    "expression",
    [
        "half @ torch.ones(3, 3)",
        "half @ half.double()",
        "nn.Linear(2, 2)(half.double())",
        "nn.Embedding(2, 2)(half)",
        "nn.Conv1d(2, 2, 1)(half.byte())",
        "nn.Conv1d(2, 2, 1)(half.int())",
        "half[half]",
        "F.cross_entropy(half, half[0])",
        "half.item()",
        "half.nothing",
        "{}[half]",
        "torch.distributions.Normal(half * torch.nan, 1, validate_args=True)",
        "torch.distributions.Normal(half, -half, validate_args=True)",
    ],
)
def test_an_error_that_fp32_has_too_gets_no_hint(expression):
    assert hint_after(expression) is None


@pytest.mark.parametrize(
    ("first", "second", "hinted"),
    [
        ("torch.FloatTensor", "CUDABFloat16Type", False),
        ("torch.cuda.HalfTensor", "torch.FloatTensor", False),
        ("CUDABFloat16Type", "torch.cuda.FloatTensor", True),
    ],
)
def test_a_tensor_on_the_wrong_device_gets_no_hint(first, second, hinted):
    with pytest.raises(RuntimeError) as raised:
        raise RuntimeError(f"Input type ({first}) and weight type ({second}) should be the same")
    assert bool(hint_for(raised.value, "bf16")) == hinted


def test_a_distribution_that_rounding_breaks_gets_a_hint():
    assert "--scope model" in hint_after(
        "torch.distributions.Dirichlet(half, validate_args=True).log_prob(half * 0.502 + 0.002)"
    )


def test_the_hint_fits_the_precision():
    overflow = "F.hardtanh(half.half(), -1e9, 1)"
    assert "Use fp32" in hint_after(overflow, "fp16")
    assert "Run the cell with fp16," in hint_after(overflow, "fp16-true")
    assert hint_after(overflow, "fp32") is None


def test_a_softmax_that_numpy_refuses_gets_a_hint_that_cures_it():
    def sample(**options):
        with amp_nb.amp("bf16", **options), torch.no_grad():
            return [numpy.random.default_rng(0).choice(4, p=model(row).numpy()) for row in torch.eye(4)]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1))
    with pytest.raises(ValueError, match="sum to 1"):
        sample()
    assert "--keep-fp32 '*Softmax'" in amp_nb.last_report().warnings[-1].message
    assert len(sample(keep_fp32="*Softmax")) == 4
