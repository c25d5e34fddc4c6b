"""On a GPU, a steady step waits for the device no more often than the hand-written recipe does."""

import pytest
import torch
import torch.nn.functional as F

import amp_nb
from tests.support import mlp, regression, same_bits, t4, weights

pytestmark = pytest.mark.t4
STEPS = 8


class Loop:
    """`by_hand` is the dtype of the recipe's autocast. `sizes` multiplies the loss of some steps."""

    def __init__(self, fused, passes=1, dtype=torch.float32, by_hand=None, sizes=(), **options):
        self.model, self.passes, self.sizes, self.count = (
            mlp(hidden=8, outputs=4).to("cuda", dtype),
            passes,
            dict(sizes),
            0,
        )
        self.x = regression()[0].to("cuda", dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, fused=fused or None)
        self.by_hand = by_hand
        self.scaler = torch.amp.GradScaler(
            enabled=by_hand is torch.float16, **{"init_scale": 1024, **options}
        )

    def steps(self, count):
        for _ in range(count):
            self.count += 1
            for _ in range(self.passes):
                if self.by_hand:
                    with torch.autocast("cuda", self.by_hand):
                        output = self.model(self.x)
                else:
                    output = self.model(self.x)
                loss = F.mse_loss(output.float(), self.x.float()) * self.sizes.get(self.count, 1)
                self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()

    def steady_waits(self):
        self.steps(60)  # so that step 64, a favourite for looking at things, is among them
        with t4.lag(10**4), t4.waits() as found:
            self.steps(STEPS)
        return found


@pytest.mark.parametrize(
    ("precision", "dtype", "fused", "passes"),
    [
        ("fp16", torch.float32, False, 1),
        ("fp16", torch.float32, True, 1),
        ("fp16", torch.float32, False, 3),
        ("fp16", torch.bfloat16, True, 3),
        ("fp16-master", torch.float32, False, 3),
        ("fp16-master", torch.float32, True, 1),
        ("fp16-true", torch.float32, False, 3),
        ("fp16-true", torch.float32, True, 1),
        ("bf16", torch.float32, False, 1),
        ("bf16-true", torch.float32, False, 1),
        ("fp32", torch.float32, False, 1),
    ],
)
def test_a_steady_step_waits_no_more_than_the_recipe(precision, dtype, fused, passes):
    by_hand = torch.float16 if "fp16" in precision else None
    allowed = Loop(fused, passes, by_hand=by_hand).steady_waits().total()
    assert allowed == (STEPS if by_hand and not fused else 0)
    with amp_nb.amp(precision, device="cuda", quiet=True):
        found = Loop(fused, passes, dtype).steady_waits()
    assert found.total() <= allowed, found


def test_the_fused_option_waits_for_nothing():
    with amp_nb.amp("fp16", device="cuda", fused=True):
        assert not Loop(fused=False).steady_waits()


@pytest.mark.parametrize("lag", [0, 300, 10**5])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_fused_optimizer_trains_to_the_recipes_bits_however_far_the_device_lags(lag, passes):
    options = {"sizes": {5: 1e6, 6: 1e6, 9: 1e6} if passes == 1 else {5: 1e6}, "passes": passes}
    recipe, loop = Loop(True, by_hand=torch.float16, **options), Loop(True, **options)
    run = amp_nb.amp("fp16", device="cuda", heal=False)
    run.load_state_dict(recipe.scaler.state_dict())
    recipe.steps(12)
    with run, t4.lag(lag):
        loop.steps(12)
    assert same_bits(weights(loop.model), weights(recipe.model))
    assert (run.report.skipped_at, run.report.skipped_steps) == (tuple(loop.sizes), len(loop.sizes))
    assert run.report.loss_scale == recipe.scaler.get_scale()
    assert not hasattr(loop.optimizer, "found_inf")


def test_the_scale_grows_on_time_under_a_fused_optimizer():
    recipe, loop = Loop(True, by_hand=torch.float16, growth_interval=5, init_scale=4), Loop(True)
    run = amp_nb.amp("fp16", device="cuda")
    run.load_state_dict(recipe.scaler.state_dict())
    recipe.steps(17)
    with run, t4.lag(10**5):
        loop.steps(17)
    assert run.report.loss_scale == recipe.scaler.get_scale() == 32


@pytest.mark.parametrize(
    ("precision", "by_hand"), [("fp16-true", None), ("fp16-master", None), ("fp16", torch.float16)]
)
def test_a_step_that_the_device_skips_is_counted(precision, by_hand):
    loop = Loop(True, by_hand=by_hand, sizes={5: 1e9})
    with amp_nb.amp(precision, device="cuda", quiet=True) as run, t4.lag(10**5):
        loop.steps(4)
        before = weights(loop.model)
        loop.steps(1)
        assert same_bits(weights(loop.model), before)
        loop.steps(2)
    assert (run.report.steps, run.report.skipped_at) == (7, (5,))


@pytest.mark.parametrize("fused", [False, True])
def test_after_a_late_verdict_the_next_overflow_is_pinned_on_its_batch(fused):
    loop = Loop(fused)
    loop.model[1] = torch.nn.LayerNorm(8, device="cuda")
    outlier = loop.x * 1e6
    with t4.lag(0), amp_nb.amp("fp16", device="cuda") as run:
        for step in range(12):
            for part in range(3):
                F.mse_loss(loop.model(outlier if step >= 4 and part == 1 else loop.x), loop.x).backward()
            loop.optimizer.step()
            loop.optimizer.zero_grad()
    assert run.report.cures and 1 <= run.report.skipped_steps <= 3


def fail_a_check_in_a_kernel():
    loop, untouched = Loop(fused=True, passes=2, dtype=torch.bfloat16), torch.nn.Module.__call__
    loop.model[0].requires_grad_(False)
    with pytest.raises(RuntimeError) as raised, t4.lag(10**5), amp_nb.amp("fp16", device="cuda") as run:
        loop.steps(6)
        F.cross_entropy(loop.model(loop.x), torch.full((16,), 9, device="cuda"))
    return raised.value.__context__ is None, run.report.status, torch.nn.Module.__call__ is untouched


@pytest.mark.slow
def test_after_a_device_side_assert_nothing_is_waited_for_and_no_second_error_is_raised():
    assert t4.alone(fail_a_check_in_a_kernel) == (True, "error", True)
