"""Overflow, calibration, and the scale's life across runs."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_nb
from tests.support import codes, mlp, regression, same_bits, train, weights

TOO_HIGH = 2.0**30


class Lookahead(torch.optim.Optimizer):
    def __init__(self, params, lr):
        self.inner = torch.optim.Adam(params, lr=lr)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


class Subclassed(torch.optim.AdamW):
    def step(self):
        super().step()


@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.AdamW(params, weight_decay=0.5),
        lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.5, fused=True),
        lambda params: Lookahead(params, lr=0.1),
        Subclassed,
    ],
)
def test_an_overflowing_step_changes_nothing_and_is_counted(make):
    model, (x, y) = mlp(), regression()
    optimizer, before = make(model.parameters()), weights(model)
    with amp_nb.amp("fp16", loss_scale=TOO_HIGH) as run:
        train(model, x, y, 3, optimizer)
    assert same_bits(weights(model), before)
    assert not optimizer.state
    assert len(optimizer.param_groups[0]["params"]) == 4
    assert (run.report.steps, run.report.skipped_steps) == (3, 3)


def test_an_overflow_spares_a_hand_written_update():
    model, (x, y) = mlp(), regression()
    before = weights(model)
    with amp_nb.amp("fp16", loss_scale=TOO_HIGH) as run:
        F.mse_loss(model(x), y).backward()
        for weight in model.parameters():
            weight.data -= weight.grad
    assert same_bits(weights(model), before)
    assert run.report.skipped_steps == 1
    assert "gradients-zeroed" in codes(run.report)


def test_a_hook_that_clamps_does_not_hide_an_overflow():
    model, (x, y) = mlp(), regression()
    for weight in model.parameters():
        weight.register_hook(lambda grad: grad.nan_to_num().clamp(-1, 1))
    with amp_nb.amp("fp16", loss_scale=TOO_HIGH) as run:
        train(model, x, y, 2)
    assert run.report.skipped_steps == 2


def accumulate_with_one_outlier(device):
    model, (x, y) = mlp().to(device), (each.to(device) for each in regression())
    optimizer, moved = torch.optim.AdamW(model.parameters()), []
    with amp_nb.amp("fp16", device=device) as run:
        for step in range(6):
            before = weights(model)
            for part in range(3):
                (F.mse_loss(model(x), y) * (1e4 if (step, part) == (3, 1) else 1)).backward()
                assert all(weight.grad.isfinite().all() for weight in model.parameters())
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            moved.append(not same_bits(weights(model), before))
    assert moved == [True, True, True, False, True, True]
    assert run.report.skipped_at == (4,)
    scales = dict(run.report.loss_scales)
    assert scales[5] == scales[3] / 2


def test_one_overflowing_part_skips_its_whole_step():
    accumulate_with_one_outlier("cpu")


@pytest.mark.gpu
def test_one_overflowing_part_skips_its_whole_step_on_cuda():
    accumulate_with_one_outlier("cuda")


def test_an_overflow_of_one_network_does_not_skip_the_other():
    generator, critic, (x, _) = mlp(outputs=4), mlp(), regression()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (generator, critic)]
    before = weights(generator), weights(critic)
    with amp_nb.amp("fp16", loss_scale=256):
        (critic(generator(x)).mean() * 1e6).backward()
        optimizers[0].step()
        optimizers[1].zero_grad(set_to_none=False)
        critic(x).mean().backward()
        optimizers[1].step()
    assert same_bits(weights(generator), before[0])
    assert not same_bits(weights(critic), before[1])


def test_a_loss_that_is_not_finite_leaves_the_scale_alone():
    model, (x, y) = mlp(), regression()
    with amp_nb.amp("fp16") as run:
        train(model, x, y, 1)
        scale = run.report.loss_scale
        train(model, x, y * torch.nan, 3, torch.optim.SGD(model.parameters()))
    assert run.report.loss_scale == scale
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("size", [1e-9, 1e-5, 1, 1e3, 1e7])
def test_the_first_scale_suits_any_loss(size):
    model, (x, y) = mlp(), regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.4 / size)
    with amp_nb.amp("fp16") as run:
        for _ in range(30):
            optimizer.zero_grad()
            error = F.mse_loss(model(x), y)
            (error * size).backward()
            optimizer.step()
    assert run.report.skipped_steps == 0
    assert error.item() < 0.05


@pytest.mark.parametrize("size", [1e-9, 1e4])
def test_a_pass_that_cannot_be_rehearsed_finds_its_scale_in_a_few_steps(size):
    model, (x, y) = mlp(), regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.4 / size)
    with amp_nb.amp("fp16") as run:
        for _ in range(35):
            optimizer.zero_grad()
            error = F.mse_loss(torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False), y)
            (error * size).backward()
            optimizer.step()
    assert run.report.skipped_steps <= 3
    assert error.item() < 0.05


def test_the_scale_carries_over_to_the_same_model_only():
    model, (x, y) = mlp(), regression()
    scales = []
    for each, targets in [(model, y * 100), (model, y), (mlp(), y)]:
        with amp_nb.amp("fp16") as run:
            train(each, x, targets, 1, torch.optim.SGD(each.parameters(), lr=0))
        scales.append(run.report.loss_scale)
    assert scales[0] == scales[1] < scales[2]


def test_a_skipped_first_step_draws_no_warning_from_a_scheduler():
    model, (x, y) = mlp(), regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with warnings.catch_warnings(), amp_nb.amp("fp16", loss_scale=TOO_HIGH):
        warnings.simplefilter("error")
        train(model, x, y, 1, optimizer)
        schedule.step()
    assert optimizer.param_groups[0]["lr"] == 0.05


def test_lbfgs_evaluates_again_after_an_overflow():
    model, (x, y) = nn.Linear(4, 4), regression()
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    run = amp_nb.amp("fp16")
    run.load_state_dict(torch.amp.GradScaler("cpu", 2.0**20).state_dict())
    with run:
        optimizer.step(closure)
    assert closure().item() < 1e-3
    assert (run.report.steps, run.report.skipped_steps) == (1, 0)


def test_a_gradient_penalty_that_overflows_is_computed_again():
    model, (x, _) = mlp(), regression()
    (expected,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    run = amp_nb.amp("fp16")
    run.load_state_dict(torch.amp.GradScaler("cpu", 2.0**20).state_dict())
    with run:
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    torch.testing.assert_close(slope, expected, atol=2e-3, rtol=0.01)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_cell_with_its_own_amp_is_left_to_it(precision):
    def own_loop():
        model, (x, y) = mlp(), regression()
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", 2.0**20)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights(model), scaler.get_scale(), loss.item()

    expected, scale, loss = own_loop()
    with amp_nb.amp(precision) as run:
        assert same_bits(own_loop()[0], expected)
    report = run.report
    assert (report.precision, report.steps, report.loss_scale, report.loss) == ("fp16", 8, scale, loss)
    assert 2.0**report.skipped_steps == 2.0**20 / scale > 1


@pytest.mark.parametrize(("error", "keeps_gradients"), [(KeyboardInterrupt, False), (ValueError, True)])
def test_no_scaled_gradient_survives_a_broken_pass(error, keeps_gradients):
    def explode(grad):
        raise error

    model, (x, y) = mlp(), regression()
    F.mse_loss(model(x), y).backward()
    before = model[0].weight.grad.clone()
    model[2].weight.register_hook(explode)
    with pytest.raises(error), amp_nb.amp("fp16", loss_scale=1024):
        F.mse_loss(model(x), y).backward()
    grad = model[0].weight.grad
    assert grad.abs().max() < 3 * before.abs().max() if keeps_gradients else grad is None
    assert list(model[2].weight._backward_hooks.values()) == [explode]
