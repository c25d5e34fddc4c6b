import argparse
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import amp_nb
from amp_nb.comparison.precisions import compare_precisions, judge
from amp_nb.comparison.search import Search
from amp_nb.spec.report import Report
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
from tests.support import mlp, regression, same_bits, torch_state, train, weights


class Training:
    def __init__(self, fail_with=None):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.LazyLinear(1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.02)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.9)
        self.loader = DataLoader(TensorDataset(*regression()), 8, shuffle=True, generator=torch.Generator())
        self.losses, self.noise, self.fail_with = [], np.random.default_rng(0), fail_with

    def __call__(self, epochs=50):
        for _ in range(epochs):
            for x, y in self.loader:
                jitter = random.random() + np.random.rand() + self.noise.random()
                loss = F.mse_loss(self.model(x + jitter / 10), y)
                loss.backward()
                if self.fail_with and len(self.losses) == 3 and torch.is_autocast_enabled("cpu"):
                    raise self.fail_with
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.schedule.step()
                self.losses.append(loss.item())


@pytest.mark.parametrize("fail_with", [None, ValueError("no 16 bits"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("epochs_before", [0, 1])
def test_training_goes_on_as_if_nothing_had_run(fail_with, epochs_before):
    expected = Training()
    expected(epochs_before + 2)
    training, before = Training(fail_with), torch_state()
    training(epochs_before)
    try:
        result = amp_nb.compare(training, ["bf16", "fp16-master"], steps=6, quiet=True)
    except KeyboardInterrupt:
        assert isinstance(fail_with, KeyboardInterrupt)
    else:
        assert [run.label.split()[0] for run in result.runs] == ["fp32", "bf16", "fp16-master"]
        assert [run.error for run in result.runs] == [None, *[fail_with and "ValueError: no 16 bits"] * 2]
        assert fail_with or [run.steps for run in result.runs] == [6, 6, 6]
    training(2)
    assert training.losses == expected.losses
    assert same_bits(weights(training.model), weights(expected.model))
    assert torch_state() == before


def test_every_run_sees_the_same_weights_batches_and_randomness():
    expected = Training()
    result = amp_nb.compare(expected, ["fp32", "fp16"], steps=6, metric=lambda: len(expected.losses))
    expected(3)
    assert [loss for _, loss in result.runs[0].losses] == expected.losses
    assert [loss for _, loss in result.runs[1].losses] == pytest.approx(expected.losses, rel=0.03)
    assert [run.metric for run in result.runs] == [5, 5]
    assert amp_nb.last_report() is result
    assert result.to_dict().keys() >= {"runs", "best"}


def test_a_step_function_is_repeated_and_an_iterator_is_named():
    model, batches = mlp(), iter([regression()] * 100)
    result = amp_nb.compare(lambda: train(model, *next(batches), 1), "bf16", steps=5)
    assert [run.steps for run in result.runs] == [5, 5]
    assert "batches" in result.findings[0].message


def test_class_slot_and_function_attributes_are_put_back():
    class Settings:
        rate = 1.0

    class Counter:
        __slots__ = ("count",)

    model, counter, arguments = mlp(), Counter(), argparse.Namespace(epoch=0)

    def step():
        Settings.rate, Settings.extra = Settings.rate / 2, 1
        counter.count, arguments.epoch, step.calls = counter.count + 1, 1, step.calls + 1
        train(model, *regression(), 1)

    counter.count = step.calls = 0
    amp_nb.compare(step, "bf16", steps=3)
    assert (Settings.rate, hasattr(Settings, "extra"), counter.count, arguments.epoch, step.calls) == (
        1,
        False,
        0,
        0,
        0,
    )


def test_an_evaluation_that_overflows_is_ruled_out():
    model, (x, _) = nn.Linear(4, 1), regression()
    result = amp_nb.compare(torch.no_grad()(lambda: model(x * 1e6)), "fp16", steps=8)
    assert result.best.startswith("fp32")
    assert "ruled out" in result.verdict


def test_the_budget_ends_a_loop_that_would_not():
    model, (x, y) = mlp(), regression()
    result = amp_nb.compare(lambda: train(model, x, y, 10**9), "bf16", steps=10**9, budget="500ms")
    assert 0 < result.runs[0].steps < 10**9


CELL = """
with torch.no_grad():
    for _ in range(9): net(x)
own = nn.Sequential(net, nn.Linear(1, 1))
opt = torch.optim.SGD(own.parameters(), lr=0.1)
for step in range(1000):
    opt.zero_grad()
    loss = own(x).square().mean()
    loss.backward()
    opt.step()
    count += 1
    log.append(loss.item())
torch.save(own, "own.pt")
"""


@pytest.mark.parametrize("verb", ["compare fp32 bf16", "tune"])
def test_a_cell_that_builds_its_own_model_leaves_no_variable(kernel, verb):
    kernel.ok("net, x, count, log = nn.Linear(2, 1), torch.randn(4, 2), 0, []")
    state = "net.weight.tolist(), net.weight.grad, count, log, 'own' in globals(), torch.get_rng_state().sum().item()"
    before = kernel.get(state)
    reply = kernel.ok(f"%%amp {verb} --steps 8 --metric 'loss * 2'{CELL}")
    assert kernel.get(state) == before
    result = kernel.report()
    assert result["best"] in [run["label"] for run in result["runs"]]
    assert (result["runs"][0]["steps"], result["runs"][0]["metric"]) == (8, 2 * result["runs"][0]["loss"])
    assert result["verdict"][:30] in reply.text
    assert "Files" in result["findings"][0]["message"]


def timed(label, milliseconds, spread=0.02, losses=(4, 3, 2, 1), **fields):
    times = [milliseconds * (1 + spread * (step % 3 - 1)) for step in range(12)]
    return Report(
        label[:4], "cpu", label, steps=12, timed_steps=12, step_ms=milliseconds, seconds=0.01,
        step_ms_quartiles=(min(times), max(times)), step_times=tuple(enumerate(times)),
        losses=tuple(enumerate(losses)), **fields,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("run", "best", "words"),
    [
        (timed("bf16", 5), "bf16", "2.00× as fast"),
        (timed("bf16", 20), "fp32", "2.00× as long"),
        (timed("bf16", 9.5), "fp32", "within noise"),
        (timed("bf16", 7, spread=0.5), "fp32", "within noise"),
        (replace(timed("bf16", 5), timed_steps=2), "fp32", "within noise"),
        (timed("bf16", 5, losses=(4, 4, 4, 4)), "fp32", "leaves fp32's"),
        (timed("bf16", 5, losses=(4, 3, 2, float("nan"))), "fp32", "not finite"),
        (timed("fp16", 5, skipped_steps=9), "fp32", "skipped 9 of 12"),
        (timed("bf16", 5, status="error"), "fp32", "bf16 failed"),
    ],
)
def test_verdicts(run, best, words):
    result = judge([timed("fp32", 10), run], 12)
    assert result.best == best
    assert words in result.verdict


class ScriptedTrials:
    """Stands in for the clock, so that the search's choices can be tested without timing anything."""

    runtime = Runtime(native=("bf16",))
    saw_convolution = saw_fusable = True
    seconds_left, steps = 100.0, 12

    def __init__(self, script):
        self.script = script

    def run(self, request, seconds, rival_ms=None):
        return self.script(request)


def search(script, with_compile=False):
    return Search(ScriptedTrials(script), lambda *_: None).tune(Request("fp32"), ["bf16"], with_compile)


def test_compare_claims_no_gain_that_does_not_repeat():
    times = iter([20, 10, 10, 10])  # the machine was busy during the first run
    trials = ScriptedTrials(lambda request: timed(request.arguments(), next(times)))
    result = compare_precisions(trials, [Request("fp32"), Request("bf16")], lambda *_: None)
    assert result.best == "fp32"
    assert "bf16 is within noise" in result.verdict


def test_the_search_combines_gains_and_rejects_a_wrong_loss():
    def script(request):
        time = (
            10 * 0.8**request.channels_last * 0.9**request.fused * (0.5 if request.precision == "bf16" else 1)
        )
        return timed(
            request.arguments(), time, losses=(4, 4, 4, 4) if request.precision == "bf16" else (4, 3, 2, 1)
        )

    result = search(script)
    assert result.best == "fp32 --channels-last --fused"
    assert "1.39× as fast" in result.verdict
    assert "leaves fp32's" in result.runs[-1].details["compare"]["remark"]


def test_the_search_rarely_finds_a_gain_in_noise():
    noise = random.Random(1)
    results = [
        search(lambda request: timed(request.arguments(), 10 * noise.gauss(1, 0.05))) for _ in range(100)
    ]
    assert sum(result.best != "fp32" for result in results) <= 2


def test_compile_says_how_many_steps_repay_it():
    def script(request):
        run = timed(request.arguments(), 5 if request.compile else 10)
        return replace(run, seconds=3.06 if request.compile else 0.12)

    assert "--compile" not in search(script).best
    assert "600 steps repay" in search(script, with_compile=True).verdict


def test_a_dataframe_is_put_back():
    pandas = pytest.importorskip("pandas")
    model, log = mlp(), pandas.DataFrame({"loss": [1.0]})

    def logged():
        log.loc[len(log), "loss"] = train(model, *regression(), 1)
        log["extra"] = 0

    amp_nb.compare(logged, ["fp32"], steps=3)
    assert log.to_dict("list") == {"loss": [1.0]}


def test_a_weight_made_under_a_master_copy_does_not_end_the_comparison():
    model = mlp()

    def normed():
        torch.nn.utils.parametrizations.weight_norm(model[0])
        train(model, *regression(), 5)

    assert [each.status for each in amp_nb.compare(normed, ["fp16-master"], steps=3).runs] == ["ok", "ok"]
    assert {each.dtype for each in model.parameters()} == {torch.float32}


def test_parameters_keep_their_order_after_pruning():
    from torch.nn.utils import prune

    model = mlp()
    names = list(model.state_dict())

    def pruned():
        prune.l1_unstructured(model[0], "weight", 0.5)
        train(model, *regression(), 3)

    amp_nb.compare(pruned, ["fp32"], steps=3)
    assert list(model.state_dict()) == names
