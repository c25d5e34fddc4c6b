import gc
import json
import sys
import tracemalloc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_nb
from amp_nb.monitors.series import Sample, Series
from amp_nb.spec.report import Report
from tests.support import mlp, regression, train


def accumulation(model, x, y):
    optimizer = torch.optim.SGD(model.parameters())
    for index in range(12):
        F.mse_loss(model(x), y).backward()
        if index % 3 == 2:
            optimizer.step()


def two_optimizers(model, x, y):
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in model[::2]]
    for _ in range(4):
        for optimizer in optimizers:
            F.mse_loss(model(x), y).backward()
            optimizer.step()


def by_hand(model, x, y):
    weight = torch.ones(4, 4, requires_grad=True)
    for _ in range(4):
        F.mse_loss(x @ weight, y).backward()


def folds(model, x, y):
    for steps in (1, 2, 1):
        train(mlp(), x, y, steps)


def ensemble(model, x, y):
    members = [(each, torch.optim.SGD(each.parameters())) for each in (model, mlp())]
    for member, optimizer in members * 4:
        train(member, x, y, 1, optimizer)


def with_validation(model, x, y):
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        evaluation(model, x, y)
        train(model, x, y, 2, optimizer)


@torch.inference_mode()
def evaluation(model, x, y):
    for _ in range(4):
        nn.MSELoss()(model[2](model[0](x)), y)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "loop", [accumulation, two_optimizers, folds, ensemble, by_hand, with_validation, evaluation]
)
def test_a_step_is_one_iteration(loop, precision):
    with amp_nb.amp(precision) as run:
        loop(mlp(), *regression())
        assert (torch.ones(2) + 1).sum() == 4
    report = run.report
    assert report.steps == 4
    assert report.step_kind == ("evaluation" if loop is evaluation else "training")
    assert report.step_ms > 0


def test_no_steps_no_time():
    with amp_nb.amp("bf16") as run:
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert (run.report.steps, run.report.step_ms) == (0, None)


def test_the_loss_is_the_cells_own():
    with amp_nb.amp("fp16") as run:
        last = train(mlp(), *regression())
    assert run.report.loss == last
    assert [step for step, _ in run.report.losses] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("differentiate", [torch.Tensor.backward, None])
def test_the_loss_of_a_long_hand_written_loop_stays_current(differentiate):
    weight = torch.ones((), requires_grad=True)
    with amp_nb.amp("fp32"):
        for step in range(1100):
            differentiate(weight * step) if differentiate else torch.autograd.grad(weight * step, weight)
    assert amp_nb.last_report().loss == 1099


def test_the_report_is_json_and_comes_back_whole():
    with amp_nb.amp("fp16") as run:
        train(mlp(), *regression())
    assert run.report is amp_nb.last_report()
    data = json.loads(json.dumps(run.report.to_dict(), allow_nan=False))
    assert {"precision", "device", "steps", "skipped_steps", "step_ms", "hlo", "compiles"} <= data.keys()
    assert Report.from_dict(data).to_dict() == data


def test_a_million_values_stay_small():
    series, sample = Series(), Sample()
    for step in range(1, 1_000_001):
        series.add(step, step)
        sample.add(step)
    assert len(series.points()) <= 241
    assert (series.points()[0], series.points()[-1]) == ((1, 1), (1_000_000, 1_000_000))
    assert sample.quartiles()[1] == pytest.approx(500_000, rel=0.1)


def test_a_long_run_keeps_nothing_per_step(monkeypatch):
    # With no ticks, the unread steps are taken in every 256 steps, and so at both measurements.
    monkeypatch.setattr("amp_nb.monitors.steps.TICK_SECONDS", 1e6)
    weight, x, loss_of = torch.ones(1, requires_grad=True), torch.ones(1), lambda out: nn.Identity()(out)
    optimizer = torch.optim.SGD([weight], lr=0)

    def steps(count):
        for _ in range(count):
            loss_of(weight * x).backward()
            optimizer.step()
        gc.collect()
        sys._clear_type_cache()  # it holds on to attribute names that torch makes afresh in each call
        return tracemalloc.get_traced_memory()[0]

    with amp_nb.amp("bf16", quiet=True):
        steps(1024)
        tracemalloc.start()
        try:
            first, second, third = steps(256), steps(2048), steps(2048)
        finally:
            tracemalloc.stop()
    # An older table that is rebuilt, such as Python's interned strings, counts as new once. A leak shows twice.
    assert min(second - first, third - second) < 100_000


def test_a_run_keeps_no_model_alive():
    model = mlp()
    with amp_nb.amp("fp16") as run:
        train(model, *regression())
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None
    assert run.report.steps == 5
