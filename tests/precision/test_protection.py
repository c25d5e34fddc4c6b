"""An overflow reaches no state, and a run that does not learn says so while it runs."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import amp_nb
from tests.support import codes, regression, same_bits, unavoidable_warnings, warning_codes, weights
from tests.support.cells import MLP, loop, run_cell

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, momentum=None), nn.Linear(8, 4))


def with_outlier(x):
    return x.index_fill(0, torch.tensor([0], device=x.device), 2e5)


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_scale": 128},
        {"loss_scale": "off"},
        {"precision": "fp16-master"},
        {"precision": "fp16-true"},
    ],
)
def test_an_outlier_batch_changes_nothing(options, device):
    model, (x, y) = normed().to(device), (each.to(device) for each in regression())
    optimizer = torch.optim.Adam(model.parameters())
    with amp_nb.amp(**{"precision": "fp16", **options}, device=device, heal=False, quiet=True) as run:
        for _ in range(3):
            step(model, optimizer, x, y)
        before, state = weights(model), copy.deepcopy(optimizer.state_dict()["state"])
        step(model, optimizer, with_outlier(x), y)
        assert same_bits(weights(model), before)
        assert all(same_bits(each, state[key]) for key, each in optimizer.state_dict()["state"].items())
    assert run.report.skipped_steps == 1
    assert {"overflow", "statistics-restored"} <= codes(run.report)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_an_outlier_among_accumulated_batches(device):
    model, (x, y) = normed().to(device), (each.to(device) for each in regression())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with amp_nb.amp("fp16", device=device, heal=False, quiet=True) as run:
        for index in range(15):
            nn.functional.mse_loss(model(with_outlier(x) if index == 9 else x), y).backward()
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    assert all(each.isfinite().all() for each in model.state_dict().values())
    assert "overflow" in codes(run.report)


@pytest.mark.parametrize("grad", [True, False])
def test_a_forward_pass_with_no_backward_is_taken_back_too(grad):
    model, (x, _) = normed(), regression()
    with amp_nb.amp("fp16", heal=False, quiet=True), torch.set_grad_enabled(grad):
        model(x)
        before = weights(model)
        model(with_outlier(x))
        assert model.eval()(x).isfinite().all()
    assert same_bits(weights(model), before)


def test_statistics_are_guarded_around_a_step_function():
    model, (x, y) = normed(), regression()
    optimizer, one = (
        torch.optim.SGD(model.parameters(), lr=0.01),
        amp_nb.amp("fp16", heal=False, quiet=True)(step),
    )
    one(model, optimizer, x, y)
    before = weights(model)
    one(model, optimizer, with_outlier(x), y)
    assert same_bits(weights(model), before)
    assert "overflow" in codes(one.run.report)


def test_statistics_are_guarded_under_the_cells_own_scaler():
    model, (x, y) = normed(), regression()
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu", 64.0)
    with amp_nb.amp("fp16", heal=False, quiet=True):
        for batch in (x, x, with_outlier(x)):
            before = weights(model)
            scaler.scale(nn.functional.mse_loss(model(batch), y)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert same_bits(weights(model), before)


def test_a_lazy_layer_is_guarded_from_its_second_call():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.LazyBatchNorm1d())
    x, _ = regression()
    with amp_nb.amp("fp16", quiet=True):
        model(x)
        model(with_outlier(x))
    assert all(each.isfinite().all() for each in model.state_dict().values())


def test_a_gradient_overflow_leaves_statistics_as_the_recipe_does():
    model, twin, (x, y) = normed(), normed(), regression()
    with amp_nb.amp("fp16", loss_scale=2**30, quiet=True) as run:
        step(model, torch.optim.SGD(model.parameters(), lr=0.1), x, y)
    with torch.autocast("cpu", torch.float16):
        twin(x)
    assert run.report.skipped_steps == 1 and same_bits(weights(model), weights(twin))


def test_guards_keep_no_model_or_batch_alive():
    model, (x, y) = normed(), regression()
    with amp_nb.amp("fp16", keep_fp32="2", quiet=True):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            step(model, optimizer, x, y)
        references = [weakref.ref(each) for each in (model, model[1].running_mean, x)]
        del model, optimizer, x
        gc.collect()
        assert [each() for each in references] == [None] * 3


def test_many_skipped_steps_show_in_the_live_view():
    model, (x, y) = normed(), regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with amp_nb.amp("fp16", loss_scale=2**30, quiet=True) as run:
        for _ in range(20):
            step(model, optimizer, x, y)
        live = run.report
    assert live.status == "running"
    assert (
        "Use --loss-scale dynamic" in next(f for f in live.warnings if f.code == "many-skipped-steps").message
    )


def test_a_short_run_that_skips_every_step_is_told():
    assert "6 of 6 steps" in run_cell("fp16 --loss-scale 2**30", MLP, loop(6)).warnings["many-skipped-steps"]


def test_skips_of_a_hand_written_update_count():
    cell = "for _ in range(20):\n    F.mse_loss(model(x), y).backward()\n"
    assert "20 of 20" in run_cell("fp16 --loss-scale 2**30", MLP, cell).warnings["many-skipped-steps"]


def test_a_collapsing_scale_is_told():
    cell = loop(30, loss="F.mse_loss(out := model(x), y) + (out * (step < 3)).abs().sqrt().mean()")
    ran = run_cell("fp16", MLP, cell)
    assert "many-skipped-steps" in ran.warnings
    assert ran.fault["what"] == "gradient" and "root, norm, power or log in the loss" in ran.fault["advice"]


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    ("line", "cell", "words"),
    [
        ("bf16", loop(12, optimizer="SGD(model.parameters(), lr=0)"), "learning rate is 0"),
        ("bf16", loop(12, optimizer="SGD(nn.Linear(1, 1).parameters(), lr=1)"), "has a gradient"),
        ("bf16", loop(12, optimizer="SGD(model.parameters(), lr=1e-12)"), "too small to change fp32"),
        (
            "bf16-true --no-heal",
            loop(12, optimizer="SGD(model.parameters(), lr=1e-6)"),
            "Use bf16 with fp32 weights",
        ),
        ("fp16 --loss-scale off", loop(12, loss="F.mse_loss(model(x), y) * 1e-9"), "--loss-scale dynamic"),
    ],
)
def test_weights_that_do_not_move_are_told_why(line, cell, words, device):
    with torch.device(device):
        assert words in run_cell(f"{line} --device {device}", MLP, cell).warnings["weights-not-moving"]


def test_the_warning_goes_once_weights_move():
    assert not run_cell(
        "bf16", MLP, loop(60, before="opt.param_groups[0]['lr'] = 0.1 * (step > 20)")
    ).warnings


@pytest.mark.gpu
def test_a_healthy_bf16_loop_never_waits_for_the_device():
    model, (x, y) = normed().cuda(), (each.cuda() for each in regression())
    model[1].momentum = 0.1  # with None, BatchNorm itself waits
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with amp_nb.amp("bf16", device="cuda", quiet=True) as run:
        for _ in range(3):
            step(model, optimizer, x, y)
        with torch.no_grad():
            model.eval()(x)
        model.train()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(1000):
                step(model, optimizer, x, y)
            with torch.no_grad():
                for _ in range(100):
                    model.eval()(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert warning_codes(run.report) == unavoidable_warnings("bf16")
