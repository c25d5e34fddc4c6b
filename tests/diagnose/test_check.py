"""The check clears healthy models, leaves no trace, costs little, and says only what it measured."""

import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_nb
from amp_nb.diagnose.replay import Replay
from tests.support import DTYPES, mlp, regression, same_bits, t4, train, weights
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
    "mask": lambda: glued(lambda m, x: m.last(m.first(x)).masked_fill(x[:, :4] > 1, -torch.inf).softmax(0)),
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
    for seed in range(10):
        torch.manual_seed(seed)
        model, x = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(1, 4)
        model[2].bias.data -= 0.7 * model(x).item()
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


def count_replays(monkeypatch):
    dtypes, forward = [], Replay.forward

    def counting(self, dtype, *args, **kwargs):
        dtypes.append(dtype)
        return forward(self, dtype, *args, **kwargs)

    monkeypatch.setattr(Replay, "forward", counting)
    return dtypes


@pytest.mark.parametrize("precision", DTYPES)
def test_it_takes_two_forward_passes_and_no_timed_step(precision, monkeypatch):
    replays, model = count_replays(monkeypatch), nn.Linear(4, 4)
    with amp_nb.amp(precision, quiet=True) as run:
        train(model, *regression(), 120, torch.optim.SGD(model.parameters(), 1e-3))
    assert run.report.check.batches == 2 and replays == [torch.float32, DTYPES[precision]] * 2
    assert 100 not in dict(run.report.step_times)


def test_a_later_cell_recalls_the_verdict_until_the_model_or_the_precision_changes(monkeypatch):
    replays, model, counts = count_replays(monkeypatch), mlp(), []
    for precision, grows in [("bf16", False), ("bf16", False), ("fp16", False), ("bf16", True)]:
        if grows:
            model.append(nn.ReLU())
        with amp_nb.amp(precision, quiet=True) as run:
            train(model, *regression(), 2)
        counts.append((len(replays), "earlier cell" in run.report.check.message))
    assert counts == [(2, False), (2, True), (4, False), (6, False)]


def test_a_fault_that_appears_later_is_found_by_a_recheck():
    model, x = glued(
        lambda model, x: model.last((model.first(x) + model.first(offset)) + -model.first(offset))
    )
    with amp_nb.amp("bf16", quiet=True) as run, torch.no_grad():
        for call in range(100):
            offset = torch.full((6,), 3.0 * call)
            model(x)
    assert [cure.step for cure in run.report.cures] == [100]


def test_of_very_many_models_only_some_are_checked_and_the_summary_says_so():
    with amp_nb.amp("bf16", quiet=True) as run, torch.no_grad():
        for _ in range(200):
            nn.Linear(4, 4)(torch.ones(2, 4))
    assert run.report.check.batches == 19
    assert "only some of the many Linear" in run.report.check.message


def test_a_large_distance_that_no_cure_lessens_is_not_called_passed():
    torch.manual_seed(0)
    model = nn.Sequential(*(x for _ in range(24) for x in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())))
    with amp_nb.amp("bf16", quiet=True) as run:
        model(torch.randn(32, 16))
    check = run.report.check
    assert check.distance > 0.1 and check.status == "skipped" and check.message.startswith("inconclusive")


def test_a_call_that_differs_from_itself_is_not_judged():
    model, x = glued(lambda model, x: model.first(x) + random.SystemRandom().random() * 100)
    with amp_nb.amp("bf16", quiet=True) as run:
        model(x)
    assert run.report.cures == () and "two passes in fp32" in run.report.check.message


def test_a_replay_leaves_a_graph_that_waits_for_its_backward_pass_valid():
    class Counting(nn.Linear):
        def forward(self, x, scale):
            scale += 0
            return super().forward(x)

    def version_after(check):
        scale = torch.ones(2**21)
        with amp_nb.amp("bf16", check=check, quiet=True):
            Counting(4, 4)(torch.ones(2, 4), scale)
        return scale._version

    assert version_after(True) == version_after(False) == 1


def sampling(model, x):
    chances = model.last(F.layer_norm(model.first(x), [8])).softmax(1)
    return chances.gather(1, chances.multinomial(1)).log()


def own_loss(model, x):
    return F.binary_cross_entropy(model.last(F.layer_norm(model.first(x), [8])).sigmoid(), x[:, :4].sigmoid())


def cures_on_cuda():
    found = []
    for between in (sampling, own_loss):
        for loud_from in (0, 4):
            model, x = (each.cuda() for each in glued(between))
            with amp_nb.amp("fp16", device="cuda", quiet=True) as run:
                for step in range(6):
                    (loss := model(x * (1e5 if step >= loud_from else 1)).mean()).backward()
            found.append(([each.module for each in run.report.cures], loss.isfinite().item()))
    return found


@pytest.mark.t4
def test_an_overflow_before_multinomial_or_bce_does_not_end_the_process():
    assert t4.alone(cures_on_cuda) == [(["first"], True)] * 4


@pytest.mark.gpu
def test_a_graph_is_checked_whole_and_a_batch_of_one_too():
    model, x = (each.cuda() for each in glued(lambda m, x: m.last(m.first(x)[0, edges]).sum(0)))
    edges = torch.randint(len(x), (500,), device="cuda")
    with amp_nb.amp("fp16", device="cuda", quiet=True) as run, torch.no_grad():
        model(x[None])
    assert run.report.check.status == "passed"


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
    assert "generator" in run.report.check.message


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
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)), torch.randn(64, 4)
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


class KernelRegression(nn.Module):
    """Its kernel matrix is well conditioned for a few rows, and magnifies rounding for many."""

    def __init__(self):
        super().__init__()
        self.features = nn.Linear(4, 4)

    def forward(self, x):
        features = self.features(x).float()
        kernel = torch.exp(-(features[:, None] - features).square().sum(-1) / 2)
        return torch.linalg.solve(kernel + 1e-4 * torch.eye(len(x)), x[:, :1])


@pytest.mark.parametrize("in_one_cell", [True, False])
def test_a_batch_with_many_more_rows_is_checked_too(in_one_cell):
    torch.manual_seed(0)
    model, x = KernelRegression().eval(), torch.randn(256, 4)
    for batches in [[x[:4], x]] if in_one_cell else [[x[:4]], [x]]:
        with torch.no_grad(), amp_nb.amp("bf16", quiet=True) as run:
            output = [model(batch) for batch in batches][-1]
    exact = model(x)
    assert run.report.check.status == "cured"
    assert (output - exact).norm() < 0.02 * exact.norm()
