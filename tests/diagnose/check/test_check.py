"""The check clears healthy models, leaves no trace, costs little, and says only what it measured."""

import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_nb
from tests.support import DTYPES, mlp, regression, same_bits, train, weights
from tests.support.fragile_models import glued

CALLS = []


def variational(model, x):
    hidden = model.first(x)
    return model.last(hidden + torch.randn_like(hidden) * (hidden / 2).exp())


def differentiating(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model.last(model.first(x).tanh()).sum(), x, create_graph=True)[0]


def sequence(*layers, shape=(16, 6)):
    return lambda: (nn.Sequential(*(layer() for layer in layers)), torch.randn(shape))


HEALTHY = {
    "sigmoid": sequence(
        lambda: nn.Linear(6, 32), nn.ReLU, lambda: nn.Linear(32, 1), nn.Sigmoid, shape=(256, 6)
    ),
    "log_softmax": sequence(
        lambda: nn.Linear(6, 8), nn.Dropout, lambda: nn.Linear(8, 50), lambda: nn.LogSoftmax(1)
    ),
    "convolution": sequence(
        lambda: nn.Conv2d(3, 4, 3), lambda: nn.BatchNorm2d(4), nn.Dropout2d, shape=(4, 3, 6, 6)
    ),
    "transformer": sequence(
        lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True), shape=(2, 5, 8)
    ),
    "weight_norm": sequence(*[lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)), nn.GELU] * 12),
    "spectral_norm": sequence(lambda: nn.utils.spectral_norm(nn.Linear(6, 4))),
    "lazy": sequence(lambda: nn.LazyLinear(4), nn.LazyBatchNorm1d),
    "variational": lambda: glued(variational),
    "differentiating": lambda: glued(differentiating),
    "mask": lambda: glued(lambda m, x: m.last(m.first(x)).masked_fill(x[:, :3] > 1, -torch.inf).softmax(0)),
}


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_passes_and_trains_to_the_same_bits(name, precision):
    def trained(check):
        torch.manual_seed(0)
        model, x = HEALTHY[name]()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with amp_nb.amp(precision, check=check, quiet=True) as run:
            for _ in range(3):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
            output = model.eval()(x)
        return {**weights(model), "output": output, "random": torch.rand(1)}, run.report

    (checked, report), (unchecked, _) = trained(True), trained(False)
    assert (report.check.status, report.cures, report.check.batches) == ("passed", (), 2), report.check
    assert same_bits(checked, unchecked)


@pytest.mark.parametrize("precision", DTYPES)
def test_single_numbers_near_zero_raise_no_false_alarm(precision):
    for seed in range(25):
        torch.manual_seed(seed)
        model, x = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(1, 4)
        model[2].bias.data -= 0.97 * model(x).item()
        with amp_nb.amp(precision, quiet=True) as run, torch.no_grad():
            model(x)
        assert run.report.check.status == "passed", seed


class Busy(nn.Module):
    """Its forward changes everything that it can reach."""

    def __init__(self):
        super().__init__()
        self.layer, self.calls, self.log = nn.Linear(4, 4), 0, {"draws": []}
        self.register_buffer("average", torch.zeros(4))
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x, memory):
        CALLS.append(len(x))
        print("called")
        self.calls += 1
        self.log["draws"].append(
            (random.random(), numpy.random.rand(), torch.rand((), generator=self.generator))
        )
        x *= 2
        memory["slots"][self.calls] += 1
        memory["seen"].append(self.calls)
        output = self.layer(x)
        self.average.mul_(0.5).add_(output.detach().mean(0))
        self.layer.weight.data[0] += 0.01
        return output


@pytest.mark.parametrize("training", [False, True])
def test_the_check_has_no_side_effects(training, capsys):
    def state(check):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        CALLS.clear()
        model, x, memory, hooked = (
            Busy().train(training),
            torch.ones(3, 4),
            {"slots": torch.zeros(3), "seen": []},
            [],
        )
        model.layer.register_forward_pre_hook(lambda *_: hooked.append("before"))
        model.layer.register_forward_hook(lambda *_: hooked.append("after"))
        model.layer.bias.register_hook(lambda _: hooked.append("gradient"))
        with amp_nb.amp("bf16", check=check, quiet=True) as run:
            model(x, memory)
        assert run.report.check.status == ("passed" if check else "skipped"), run.report.check
        gradients = [each.grad for each in model.parameters()]
        return repr(
            (
                CALLS,
                capsys.readouterr().out,
                weights(model),
                model.calls,
                model.log,
                x,
                memory,
                hooked,
                gradients,
            )
        )

    assert state(True) == state(False)


def count_forward_passes(monkeypatch):
    rows, linear = [], F.linear
    monkeypatch.setattr(
        nn.Linear, "forward", lambda self, x: rows.append(len(x)) or linear(x, self.weight, self.bias)
    )
    monkeypatch.setattr("amp_nb.state.rollback.is_users_file", lambda _: False)
    return rows


@pytest.mark.parametrize("precision", DTYPES)
def test_it_takes_few_forward_passes_and_no_timed_step(precision, monkeypatch):
    rows, model = count_forward_passes(monkeypatch), nn.Linear(4, 1)
    with amp_nb.amp(precision, quiet=True) as run:
        train(model, *regression(), 120, torch.optim.SGD(model.parameters(), 1e-3))
    assert run.report.check.batches == 2 and len(rows) - 120 <= 5
    assert 100 not in dict(run.report.step_times)


def test_a_fault_that_appears_later_is_found_by_a_recheck():
    model, x = glued(lambda model, x: model.last((model.first(x) + offset) - offset))
    with amp_nb.amp("bf16", quiet=True) as run, torch.no_grad():
        for call in range(100):
            offset = 30.0 * call
            model(x)
    assert [cure.step for cure in run.report.cures] == [100]


def test_of_very_many_models_only_some_are_checked_and_the_summary_says_so():
    with amp_nb.amp("bf16", quiet=True) as run, torch.no_grad():
        for _ in range(200):
            nn.Linear(4, 4)(torch.ones(2, 4))
    assert run.report.check.batches == 19
    assert "181 more not checked" in run.report.check.message


@pytest.mark.parametrize(
    ("shape", "status", "words"), [((8, 2**18), "passed", "quarter"), ((1, 2**21), "skipped", "memory")]
)
def test_a_batch_that_is_too_large_for_fp32_is_sliced_or_skipped(shape, status, words):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def forward(self, x):
            return (self.layer(x).expand(-1, shape[1]) * 2).relu().neg()

    with amp_nb.amp("bf16", quiet=True) as run, torch.no_grad():
        Wide()(torch.randn(shape[0], 2))
    assert run.report.check.status == status and words in run.report.check.message


def test_a_model_that_cannot_run_twice_is_skipped_and_the_cell_goes_on():
    def once(model, x):
        if not torch.is_autocast_enabled("cpu"):
            raise ValueError("not in fp32")
        return model.first(x)

    model, x = glued(once)
    with amp_nb.amp("bf16", quiet=True) as run:
        model(x)
    assert run.report.check.status == "skipped" and "ValueError: not in fp32" in run.report.check.message


def test_the_summary_has_one_line_for_it(capsys):
    for options in ({}, {"check": False}):
        with amp_nb.amp("bf16", **options) as run:
            train(mlp(), *regression())
        assert capsys.readouterr().out.count(run.report.check.message) == 1
    assert run.report.to_dict()["check"]["status"] == "skipped" and "--no-check" in run.report.check.message


def test_an_iterator_is_never_replayed():
    model, x = glued(lambda m, rows: sum(m.last(m.first(row)) for row in rows))
    with amp_nb.amp("bf16", quiet=True) as run:
        output = model(row for row in x)
    assert torch.allclose(output, model(list(x)), atol=0.5)
    assert run.report.check.status == "skipped"
    assert "iterator" in run.report.check.message


def test_a_replay_puts_back_class_attributes_and_arrays():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            self.seen += 1
            return super().forward(x)

    model = Counting(4, 4)
    model.seen = numpy.zeros(2)
    with amp_nb.amp("bf16", quiet=True) as run:
        model(torch.randn(8, 4))
    assert run.report.check.status == "passed"
    assert (Counting.calls, model.seen.tolist()) == (1, [1, 1])


@pytest.mark.parametrize(("offset", "status"), [(2000.0, "cured"), (0.5, "passed")])
def test_outputs_around_a_large_value_keep_their_spread(offset, status):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), torch.randn(64, 4)
    nn.init.constant_(model[1].bias, offset)
    with amp_nb.amp("bf16", quiet=True) as run:
        output = model(x)
    assert run.report.check.status == status
    assert torch.allclose(output, model(x), atol=0.05)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_error_that_only_16_bits_cause_is_cured(precision):
    def log_determinant(model, x):
        z = 4 * model.first(x)
        return torch.linalg.cholesky(z @ z.T + 1e-2 * torch.eye(len(z))).diagonal().log().sum()

    model, x = glued(log_determinant)
    with amp_nb.amp(precision, quiet=True) as run:
        output = model(x)
    assert run.report.check.status == "cured"
    assert "LinAlgError" in run.report.cures[0].reason
    assert output.item() == pytest.approx(model(x).item(), rel=0.02)


def test_a_cell_that_trains_bare_tensors_says_that_it_was_not_checked():
    weight, (x, y) = torch.ones(4, 1, requires_grad=True), regression()
    with amp_nb.amp("bf16") as run:
        F.mse_loss(x @ weight, y).backward()
    assert run.report.check.status == "skipped" and "no call of an nn.Module" in run.report.check.message


def test_a_cure_counts_where_there_is_no_room_to_check_again():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 16))
    with amp_nb.amp("fp16", emulate=True) as run, torch.no_grad():
        output = model(1e6 * torch.randn(1, 200_000, 2))
    assert output.isfinite().all() and run.report.cures
    assert (run.report.check.status, run.report.check.batches) == ("cured", 1)
