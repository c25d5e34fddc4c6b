"""The precisions that convert weights."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

import amp_nb
from tests.support import codes, mlp, regression, same_bits, train, weights

WEIGHTS = {"bf16-true": torch.bfloat16, "O3": torch.float16, "O2": torch.float16, "fp64": torch.float64}
each_precision = pytest.mark.parametrize("precision", WEIGHTS)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen, self.rnn = nn.Linear(4, 8).requires_grad_(False), nn.GRU(8, 8)
        self.batch_norm, self.norm, self.head = nn.BatchNorm1d(8), nn.LayerNorm(8), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.rnn(self.batch_norm(self.frozen(x))[None])[0][0]
        return self.head(self.norm(hidden + torch.zeros(8, device=x.device)))


def check_training(precision, device):
    model, (x, y) = Net().to(device), (each.to(device) for each in regression())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    first = train(model, x, y, 1, optimizer)
    parameters, before = list(model.parameters()), weights(model.frozen)
    with amp_nb.amp(precision, device=device) as run:
        assert model.head.weight.dtype == WEIGHTS[precision]
        assert model.norm.weight.dtype == (torch.float32 if precision == "O2" else WEIGHTS[precision])
        last = train(model, x, y, 25, optimizer)
        assert model(x).dtype == torch.float32
    assert last < first / 4
    assert run.report.precision == amp_nb.spec.request.canonical_precision(precision)
    assert all(one is other for one, other in zip(model.parameters(), parameters, strict=True))
    assert same_bits(weights(model.frozen), before)
    state = [value for each in optimizer.state.values() for value in each.values()]
    assert {
        each.dtype for each in [*parameters, *state, model.head.weight.grad, model.batch_norm.running_var]
    } == {torch.float32}
    assert train(model, x, y, 2, optimizer) < first / 2


@each_precision
def test_an_existing_optimizer_trains_and_everything_comes_back(precision):
    check_training(precision, "cpu")


@pytest.mark.gpu
@each_precision
def test_it_trains_on_cuda(precision):
    check_training(precision, "cuda")


@each_precision
def test_rows_that_were_not_trained_come_back_bit_for_bit(precision):
    with amp_nb.amp(precision):
        table = nn.Embedding(4, 3)
        before = table.weight.detach().clone()
        table(torch.tensor([2])).sum().backward()
        torch.optim.SGD(table.parameters(), lr=0.5).step()
    assert (table.weight == before).all(dim=1).tolist() == [True, True, False, True]


@each_precision
def test_a_checkpoint_loads_whole_inside_a_run(precision):
    source, model, (x, y) = mlp(), mlp(), regression()
    saved, optimizer = torch.optim.Adam(source.parameters()), torch.optim.Adam(model.parameters())
    train(source, x, y / 1000, 3, saved)
    with amp_nb.amp(precision):
        train(model, x, y, 1, optimizer)
        model.load_state_dict(source.state_dict())
        optimizer.load_state_dict(copy.deepcopy(saved.state_dict()))
        model(x)
        assert model[0].weight.dtype == WEIGHTS[precision]
    assert same_bits(weights(model), weights(source))
    assert same_bits(optimizer.state[model[0].weight], saved.state[source[0].weight])


@each_precision
def test_lazy_layers_come_back_in_fp32(precision):
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 1))
    with amp_nb.amp(precision):
        train(model, *regression(), 2)
    assert {each.dtype for each in model.state_dict().values()} == {torch.float32, torch.int64}


@pytest.mark.parametrize("keep", [[], ["average"]])
def test_an_average_in_16_bits_gets_a_warning_whose_advice_cures_it(keep):
    model, average, (x, y) = mlp(), mlp(), regression()
    with amp_nb.amp("bf16-true", keep_fp32=keep) as run, torch.no_grad():
        average(x)
        torch.enable_grad()(train)(model, x, y)
        average[0].weight.lerp_(model[0].weight, 0.5)
        assert (average[0].weight.dtype == torch.float32) == bool(keep)
    advice = [each.message for each in run.report.findings if each.code == "rounded-copy"]
    assert [message.endswith("--keep-fp32 average.") for message in advice] == [True] * (not keep)


def test_bf16_true_is_a_converted_model():
    x, y = regression()
    by_hand, model = mlp().bfloat16(), mlp()
    optimizer = torch.optim.AdamW(by_hand.parameters(), lr=0.02)
    for _ in range(5):
        optimizer.zero_grad()
        F.mse_loss(by_hand(x.bfloat16()).float(), y).backward()
        optimizer.step()
    with amp_nb.amp("bf16-true"):
        train(model, x, y, 5, torch.optim.AdamW(model.parameters(), lr=0.02))
    assert same_bits(weights(model.bfloat16()), weights(by_hand))


@pytest.mark.parametrize(("precision", "expected"), [("fp16-master", 1 - 20e-5), ("fp16-true", 1)])
def test_only_a_master_copy_adds_up_steps_too_small_for_fp16(precision, expected):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e4)
    with amp_nb.amp(precision):
        for _ in range(20):
            optimizer.zero_grad()
            (model(torch.ones(1)) * 1e-9).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert model.weight.item() == pytest.approx(expected, abs=2e-6)


def test_a_weight_that_the_cell_clamps_stays_clamped_in_the_master_copy():
    model, (x, y) = mlp(), regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with amp_nb.amp("fp16-master"):
        train(model, x, y, 1, optimizer)
        model[0].weight.data.clamp_(-0.125, 0.125)
        train(model, x, y, 1, optimizer)
    assert model[0].weight.abs().max() <= 0.1251


def test_an_overflow_does_not_reach_fp16_weights():
    model, (x, y) = mlp(), regression()
    before = weights(model)
    with amp_nb.amp("fp16-true") as run:
        train(model, x, y * 1e7, 2)
    assert same_bits(weights(model), before)
    assert run.report.skipped_steps == 2


def test_kept_modules_keep_their_weights_and_raw_outputs_their_dtype():
    model, (x, _) = Net(), regression()
    with amp_nb.amp("bf16-true", keep_fp32="head"):
        model(x)
        assert (model.head.weight.dtype, model.frozen.weight.dtype) == (torch.float32, torch.bfloat16)
    with amp_nb.amp("fp64", outputs="raw"):
        assert model(x).dtype == torch.float64


@each_precision
def test_a_copy_made_in_the_cell_trains_and_comes_back(precision):
    model, (x, y) = Net(), regression()
    before = weights(model)
    with amp_nb.amp(precision):
        best = copy.deepcopy(copy.deepcopy(model))
        dropped = weakref.ref(copy.deepcopy(model).head.weight)
        twin = copy.deepcopy(model)
        optimizer = torch.optim.Adam(twin.parameters(), lr=0.02)
        first, last = train(twin, x, y, 1, optimizer), train(twin, x, y, 25, optimizer)
        assert dropped() is None
    assert last < first / 4
    assert same_bits(weights(best), before)
    for each in (best, twin):
        assert {value.dtype for value in each.state_dict().values()} == {torch.float32, torch.int64}


@pytest.mark.parametrize("precision", ["fp16-master", "fp16-true"])
@pytest.mark.parametrize("loaded_in", [torch.float16, torch.bfloat16])
def test_a_model_that_was_loaded_in_16_bits_is_stepped_in_fp32(precision, loaded_in):
    model, (x, y) = Net().to(loaded_in), regression()
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.02), []
    for steps in (1, 25):
        with amp_nb.amp(precision):
            losses.append(train(model, x, y, steps, optimizer))
            assert optimizer.state[model.head.weight]["exp_avg_sq"].dtype == torch.float32
    assert losses[1] < losses[0] / 4
    assert {each.dtype for each in model.parameters()} == {loaded_in}


def test_fp16_weights_with_no_master_get_a_warning_whose_advice_cures_it():
    def trained(model):
        with amp_nb.amp("fp16", heal=False) as run:
            train(model, *regression(), 3, torch.optim.Adam(model.parameters()))
        return run.report

    assert "fp16-weights" in codes(trained(mlp().half()))
    assert not codes(trained(mlp().half().float())) & {"fp16-weights", "non-finite"}


@pytest.mark.parametrize(
    ("precision", "rate", "noted"),
    [("bf16-true", 1e-4, True), ("bf16-true", 0.02, False), ("bf16", 1e-4, False)],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_updates_that_are_mostly_rounded_away_get_a_note(precision, rate, noted, device):
    model, (x, y) = Net().to(device), (each.to(device) for each in regression())
    with amp_nb.amp(precision, device=device, heal=False) as run:
        train(model, x, y, 12, torch.optim.Adam(model.parameters(), lr=rate))
    assert ("updates-rounded" in codes(run.report)) == noted


@each_precision
def test_torchs_averaged_model_follows_a_converted_one(precision):
    model, (x, y) = Net(), regression()
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    with amp_nb.amp(precision):
        seen = []
        for _ in range(2):
            train(model, x, y, 1)
            average.update_parameters(model)
            seen.append(model.head.weight.detach().float().clone())
    assert torch.allclose(average.module.head.weight, sum(seen) / 2) and not torch.equal(*seen)


def new_head(model):
    model[-1] = nn.Linear(model[-1].in_features, 1).to(model[-1].weight.dtype)


def resized(model):
    model[0].bias.data = model[0].bias.data[:1].clone()


@each_precision
@pytest.mark.parametrize(
    "change",
    [
        new_head,
        resized,
        lambda model: nn.utils.parametrizations.weight_norm(model[0]),
        lambda model: nn.utils.spectral_norm(model[0]),
    ],
)
def test_a_model_that_the_cell_changes_comes_back_whole(precision, change):
    model, (x, y) = mlp(), regression()
    with amp_nb.amp(precision):
        train(model, x, y, 1)
        change(model)
        if change is new_head:
            assert train(model, x, y, 3, torch.optim.Adam(model.parameters())) < 10
    assert {each.dtype for each in model.state_dict().values()} == {torch.float32}


@each_precision
def test_a_wrapped_optimizer_keeps_its_state(precision):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner, self.param_groups = inner, inner.param_groups

        def step(self):
            self.inner.step()

    model, (x, y) = mlp(), regression()
    optimizer = Wrapper(torch.optim.Adam(model.parameters()))
    with amp_nb.amp(precision):
        train(model, x, y, 3, optimizer)
    train(model, x, y, 1, optimizer)
    assert [each["step"].item() for each in optimizer.inner.state.values()] == [4] * len(
        [*model.parameters()]
    )


def test_an_update_that_passes_the_master_copy_by_gets_a_warning():
    model, (x, y) = mlp(), regression()
    with amp_nb.amp("fp16-master") as run:
        F.mse_loss(model(x), y).backward()
        for weight in model.parameters():
            weight.data.sub_(0.1 * weight.grad)
    assert "rounded-copy" in codes(run.report)


@pytest.mark.parametrize(("precision", "ran"), [("bf16-true", "bf16"), ("fp64", "fp32")])
def test_with_no_model_to_convert_the_report_says_what_ran(precision, ran):
    with amp_nb.amp(precision) as run:
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert (run.report.precision, "weights-not-converted" in codes(run.report)) == (ran, True)


@each_precision
def test_step_hooks_edit_the_real_weights_and_gradients(precision):
    model, (x, y) = mlp(), regression()
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), model[-1].weight.detach().clone()
    optimizer.register_step_pre_hook(lambda *_: model[-1].weight.grad.zero_() is None or None)
    optimizer.register_step_post_hook(lambda *_: model[0].weight.data[0].zero_())
    with amp_nb.amp(precision):
        train(model, x, y, 3, optimizer)
    assert not model[0].weight[0].any() and torch.equal(model[-1].weight, before)


@each_precision
@pytest.mark.parametrize("inner", ["fp32", "bf16", *WEIGHTS])
def test_a_run_inside_takes_the_model_over(precision, inner):
    model, (x, y) = mlp(), regression()
    optimizer = torch.optim.Adam(model.parameters())
    with amp_nb.amp(precision):
        train(model, x, y, 1, optimizer)
        with amp_nb.amp(inner):
            train(model, x, y, 1, optimizer)
            assert model[0].weight.dtype == WEIGHTS.get(inner, torch.float32)
        train(model, x, y, 1, optimizer)
        assert model[0].weight.dtype == WEIGHTS[precision]
    train(model, x, y, 1, optimizer)
    assert optimizer.state[model[0].weight]["step"] == 4


@each_precision
def test_a_discarded_model_is_freed_and_an_unchanged_copy_gets_no_warning(precision):
    with amp_nb.amp(precision) as run:
        model, (x, y) = Net(), regression()
        train(model, x, y, 3, torch.optim.Adam(model.parameters()))
        best = copy.deepcopy(model)
        with torch.no_grad():
            best(x)
        discarded, model = weakref.ref(model), None
        train(mlp(), x, y, 5)
        gc.collect()
        assert discarded() is None
    assert "rounded-copy" not in codes(run.report)


@pytest.mark.parametrize("precision", ["fp16-true", "fp16-master"])
def test_a_copy_that_the_cell_halves_stays_so(precision):
    model = Net()
    with amp_nb.amp(precision):
        halved = copy.deepcopy(model).half()
    assert {each.dtype for each in halved.parameters()} == {torch.float16}


def test_a_new_layer_fits_into_an_fp64_model():
    model, (x, y) = mlp(), regression()
    with amp_nb.amp("fp64"):
        train(model, x, y, 1)
        model.append(nn.Linear(4, 4))
        train(model, x, y, 1)
    assert model[-1].weight.grad.dtype == torch.float32


def test_own_ddp_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapped = [nn.parallel.DistributedDataParallel(mlp())]
        with pytest.raises(amp_nb.AmpError, match="does not survive"), amp_nb.amp("bf16-true"):
            train(wrapped[0], *regression(), 1)
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_that_is_kept_whole_is_not_blamed_on_its_call():
    model = mlp()
    with amp_nb.amp("bf16-true", keep_fp32="model") as run:
        train(model, *regression(), 2)
    assert run.report.precision == "fp32" and "weights-not-converted" not in codes(run.report)


def test_a_master_copy_suits_a_float64_model_with_batch_norm():
    model, (x, y) = Net().double(), regression()
    before, optimizer = weights(model.frozen), torch.optim.Adam(model.parameters(), lr=0.02)
    with amp_nb.amp("fp16-master"):
        first, last = train(model, x.double(), y, 1, optimizer), train(model, x.double(), y, 25, optimizer)
    assert last < first / 4 and same_bits(weights(model.frozen), before)
    assert {each.dtype for each in model.state_dict().values()} == {torch.float64, torch.int64}
    assert optimizer.state[model.norm.weight]["exp_avg"].dtype == torch.float64


@each_precision
def test_an_average_written_by_hand_follows_a_converted_model(precision):
    model, average, (x, y) = mlp(), mlp(), regression()
    with amp_nb.amp(precision):
        train(model, x, y, 2)
        with torch.no_grad():
            average[0].weight.lerp_(model[0].weight, 1.0)
            torch._foreach_lerp_([average[2].weight], [model[2].weight], 1.0)
    for index in (0, 2):
        torch.testing.assert_close(average[index].weight, model[index].weight, atol=1e-3, rtol=0)


def test_loading_into_one_model_leaves_the_others_converted():
    model, other, (x, _) = mlp(), mlp(), regression()
    saved, seen = weights(model), []
    model.register_load_state_dict_post_hook(
        lambda *_: seen.extend([model[0].bias.dtype, other[0].bias.dtype])
    )
    with amp_nb.amp("bf16-true"), torch.no_grad():
        model(x), other(x)
        model.load_state_dict(saved)
    assert seen == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("precision", ["bf16-true", "fp16-master"])
def test_an_average_that_is_copied_after_the_first_call_keeps_small_updates(precision):
    model, (x, _) = mlp(), regression()
    start = model[0].weight.detach().clone()
    with amp_nb.amp(precision, quiet=True), torch.no_grad():
        model(x)
        average = copy.deepcopy(model)
        assert torch.equal(average[0].weight, start)
        for _ in range(100):
            average[0].weight.add_(1e-5)
    assert torch.allclose(average[0].weight, start + 1e-3, atol=1e-5)
