"""Models that arrive with 16-bit weights, under the precisions that do not convert weights themselves."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_nb
from amp_nb.precision.weights import converted, ledger
from amp_nb.precision.weights import loaded as loaded_part
from tests.support import codes, same_bits, t4, weights
from tests.support.checkpoints import like_a_t4, products  # noqa: F401
from tests.support.memory import AllocatorPeak

pytestmark = pytest.mark.usefixtures("like_a_t4")
TOKENS, STEPS = torch.arange(12), 20


class Checkpoint(nn.Module):
    """It mixes an embedding, a bare weight and normalised values with what its Linears return."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.start = nn.Embedding(12, 16), nn.Parameter(torch.randn(1, 16))
        self.first, self.norm, self.head = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 12)
        self.first.weight.data[0, :2] = torch.tensor([1e-9, -3e-6])  # fp16 cannot hold these

    def forward(self, tokens):
        hidden = torch.cat([self.start, self.first(self.table(tokens))])
        return self.head(self.norm(hidden))[1:]


def loaded(dtype=torch.bfloat16):
    return Checkpoint().bfloat16().to(dtype)


def dtypes(model):
    return {each.dtype for each in model.parameters()}


def step(model, optimizer):
    optimizer.zero_grad()
    F.cross_entropy(model(TOKENS).float(), TOKENS.roll(1)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def progress(model, start):
    """How far the weights have moved in the direction that fp32 training takes from `start`."""
    reference = copy.deepcopy(start).float()
    optimizer = torch.optim.AdamW(reference.parameters(), 2e-4)
    for _ in range(STEPS):
        step(reference, optimizer)
    origin, moved, wanted = (
        nn.utils.parameters_to_vector(x.parameters()).float() for x in (start, model, reference)
    )
    return ((moved - origin) @ (wanted - origin) / (wanted - origin).square().sum()).item()


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr("amp_nb.backends.cpu.CpuBackend.memory_capacity", lambda self: 1)
    monkeypatch.setattr("amp_nb.backends.cpu.CpuBackend.memory", lambda self: 1)


def test_a_bf16_checkpoint_computes_in_fp16_and_comes_back_bit_for_bit():
    model = loaded()
    before, expected = weights(model), loaded(torch.float32)(TOKENS)
    with amp_nb.amp("fp16") as run, torch.no_grad(), products() as seen:
        output = model(TOKENS)
        assert (model.first.weight.dtype, model.norm.weight.dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(output, expected, atol=0.005, rtol=0)
    assert seen - {torch.float32} == {torch.float16} and same_bits(weights(model), before)
    assert (run.report.precision, run.report.cures) == ("fp16", ())
    assert "held in fp16" in run.report.details["facts"]["Weights"]


def test_weights_are_converted_in_their_own_memory_unless_something_else_can_see_it():
    model = loaded()
    addresses, view = (model.first.weight.data_ptr(), model.head.weight.data_ptr()), model.head.weight.data[0]
    before, row = weights(model), view.clone()
    with amp_nb.amp("fp16", check=False), torch.no_grad():
        model(TOKENS)
        assert model.first.weight.data_ptr() == addresses[0] and model.head.weight.data_ptr() != addresses[1]
        kept, values = model.table.weight.data, model.table.weight.clone()
    assert model.first.weight.data_ptr() == addresses[0] and same_bits(weights(model), before)
    assert torch.equal(view, row) and torch.equal(kept, values)


@pytest.mark.parametrize("precision", ["fp16", "fp16-true"])
def test_a_run_looks_at_each_layer_once(precision, monkeypatch):
    model, seen = loaded().requires_grad_(False), []
    slots_of = ledger.slots_of
    for module in (ledger, loaded_part, converted):
        monkeypatch.setattr(module, "slots_of", lambda modules: seen.append(1) or slots_of(modules))
    with amp_nb.amp(precision, check=False):
        for _ in range(3):
            model(TOKENS)
    assert len(seen) == 1


@pytest.mark.t4
def test_a_model_that_fills_the_gpu_fits():
    layers = (nn.Linear(1024, 1024, bias=False) for _ in range(4))
    model = nn.Sequential(nn.Embedding(2**13, 1024), *layers, nn.Linear(1024, 2**13, bias=False))
    before, tokens = weights(model.bfloat16().eval()), TOKENS[:2].cuda()
    with torch.no_grad():
        expected = model.cuda()(tokens)
        with t4.spare_memory(0.02 * 40), amp_nb.amp("fp16", device="cuda") as run:
            torch.testing.assert_close(model(tokens), expected.float(), atol=0.01, rtol=0)
            assert dtypes(model) == {torch.float16}
    assert run.report.precision == "fp16" and not run.report.warnings
    assert same_bits(weights(model.cpu()), before)


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
def test_a_model_that_leaves_the_gpu_computes_as_it_was_loaded(trains):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)).bfloat16().eval()
    x = torch.randn(4, 8).bfloat16()
    expected = model.requires_grad_(trains)(x)
    with amp_nb.amp("fp16", device="cuda"):
        for _ in range(2):
            model.cuda()(x.cuda())
            assert torch.bfloat16 not in dtypes(model)
            assert torch.equal(model.cpu()(x), expected.float())


def test_frozen_weights_are_not_held_twice():
    def peak(precision, dtype):
        with AllocatorPeak() as measured:
            torch.manual_seed(0)
            body = nn.Sequential(*(nn.Linear(256, 256, dtype=dtype) for _ in range(64))).requires_grad_(False)
            model = nn.Sequential(nn.Linear(256, 256), body)
            optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
            with amp_nb.amp(precision, check=False):
                for _ in range(2):
                    model(torch.ones(1, 256)).sum().backward()
                    optimizer.step()
        return measured.bytes

    for precision in ("fp16", "fp16-master"):
        assert peak(precision, torch.bfloat16) < 1.05 * peak(precision, torch.float16)


def test_weights_beyond_fp16_stay_as_they_are():
    model = nn.Sequential(nn.Embedding(2**11, 16), nn.LayerNorm(16), nn.Linear(16, 2)).bfloat16()
    model[0].weight.data *= 2**20
    before, expected = weights(model), copy.deepcopy(model).float()(TOKENS)
    with amp_nb.amp("fp16"), torch.no_grad():
        torch.testing.assert_close(model(TOKENS), expected, atol=0.01, rtol=0)
    assert same_bits(weights(model), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("room", [True, False])
def test_small_updates_add_up(precision, dtype, room, request):
    if not room:
        request.getfixturevalue("no_room")
    model, start = loaded(dtype), loaded(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)
    with amp_nb.amp(precision) as run:
        for _ in range(STEPS):
            step(model, optimizer)
    assert progress(model, start) == pytest.approx(1, abs=0.15)
    change = "fp32 master weights" if room else "stochastic rounding"
    assert [(each.module, each.change, each.step) for each in run.report.cures] == [("model", change, 1)]
    assert not codes(run.report) & {"updates-rounded", "weights-not-moving", "fp16-weights"}
    assert dtypes(model) == {dtype} and optimizer.state[model.start]["step"] == STEPS
    if dtype is torch.bfloat16:
        step(model, optimizer)


@pytest.mark.parametrize("precision", ["bf16-true", "fp16-true"])
def test_converted_weights_are_rounded_stochastically(precision):
    model, start = loaded(torch.float32), loaded(torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)
    with amp_nb.amp(precision) as run:
        for _ in range(STEPS):
            step(model, optimizer)
    assert progress(model, start) == pytest.approx(1, abs=0.15)
    assert [each.change for each in run.report.cures] == ["stochastic rounding"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16-true"])
def test_no_heal_leaves_small_updates_lost(precision):
    model, start = loaded(), loaded()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)
    with amp_nb.amp(precision, heal=False) as run:
        for _ in range(STEPS):
            step(model, optimizer)
    assert progress(model, start) < 0.5
    assert run.report.cures == () and "updates-rounded" in codes(run.report)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_small_updates_add_up_over_the_calls_of_a_decorated_step(precision):
    model, start = loaded(), loaded()
    optimizer, decorated = torch.optim.AdamW(model.parameters(), 2e-4), amp_nb.amp(precision)(step)
    for _ in range(STEPS):
        decorated(model, optimizer)
    assert decorated.run.report.steps == STEPS
    assert dtypes(model) == {torch.bfloat16} and progress(model, start) == pytest.approx(1, abs=0.15)


def test_the_cure_waits_until_the_rate_is_small():
    model, by_hand = loaded(), loaded()
    optimizer, plain = (torch.optim.AdamW(each.parameters(), 0.05) for each in (model, by_hand))
    with amp_nb.amp("fp32") as run:
        for _ in range(3):
            step(model, optimizer)
        so_far = weights(model)
        optimizer.param_groups[0]["lr"] = 1e-5
        step(model, optimizer)
    for _ in range(3):
        step(by_hand, plain)
    assert same_bits(so_far, weights(by_hand))
    assert [each.step for each in run.report.cures] == [4]


@pytest.mark.parametrize("room", [True, False])
def test_an_8_bit_optimizer_keeps_its_own_state(room, request):
    if not room:
        request.getfixturevalue("no_room")
    model, start = loaded(), loaded()
    optimizer = pytest.importorskip("bitsandbytes").optim.AdamW8bit(
        model.parameters(), 2e-4, min_8bit_size=200
    )
    with amp_nb.amp("fp16"):
        for _ in range(STEPS):
            step(model, optimizer)
    assert progress(model, start) == pytest.approx(1, abs=0.2)
    assert optimizer.state[model.first.weight]["absmax1"].dtype == torch.float32


def test_a_model_that_is_evaluated_trained_and_unfrozen_in_one_cell():
    model = loaded()
    before, optimizer = weights(model.table), torch.optim.AdamW(model.parameters(), 0.02, foreach=True)
    model.table.requires_grad_(False)
    model.first.requires_grad_(False)
    with amp_nb.amp("fp16"):
        with torch.no_grad():
            model(TOKENS)
        step(model, optimizer)
        assert (model.first.weight.dtype, model.head.weight.dtype) == (torch.float16, torch.float32)
        model.first.requires_grad_(True)
        for _ in range(STEPS):
            step(model, optimizer)
            assert model.first.weight.dtype == torch.float32
    assert dtypes(model) == {torch.bfloat16} and same_bits(weights(model.table), before)
    assert F.cross_entropy(model(TOKENS), TOKENS.roll(1)) < 0.3
    step(model, optimizer)


def test_saving_copying_and_loading_in_the_cell_keep_every_bit():
    model, other = loaded().requires_grad_(False), weights(loaded().requires_grad_(False))
    before = weights(model)
    other["first.weight"] /= 2
    gain = torch.ones((), requires_grad=True)
    with amp_nb.amp("fp16"):
        loss = (model(TOKENS) * gain).sum()
        saved = weights(model)
        loss.backward()
        assert model.first.weight.dtype == torch.float16
        twin = copy.deepcopy(model)
        model.load_state_dict(other)
        model(TOKENS)
        assert model.first.weight.dtype == torch.float16
    assert same_bits(saved, before) and same_bits(weights(twin), before) and same_bits(weights(model), other)


@pytest.mark.parametrize("cast", [lambda model: model.float(), lambda model: model.to(torch.float32)])
@pytest.mark.parametrize("trains", [True, False])
def test_a_dtype_that_the_cell_chooses_stays(cast, trains):
    model = loaded()
    with amp_nb.amp("fp16"), torch.set_grad_enabled(trains):
        model(TOKENS)
        cast(model)
    assert same_bits(weights(model), weights(loaded(torch.float32)))


def test_a_layer_made_in_the_models_dtype_comes_back_with_it():
    model = loaded().requires_grad_(False)
    with amp_nb.amp("fp16"):
        model(TOKENS)
        model.head = nn.Linear(16, 12, dtype=model.first.weight.dtype)
        optimizer = torch.optim.AdamW(model.head.parameters(), 0.05)
        for _ in range(STEPS):
            step(model, optimizer)
    assert dtypes(model) == {torch.bfloat16}
    assert F.cross_entropy(model(TOKENS), TOKENS.roll(1)) < 0.5


@pytest.mark.parametrize("block", [{"dtype": torch.bfloat16}, {"enabled": False}])
def test_under_the_users_own_block_the_model_is_as_it_was_loaded(block):
    model = loaded()
    with torch.no_grad():
        with torch.autocast("cpu", **block):
            expected = model(TOKENS)
        with amp_nb.amp("fp16"):
            model(TOKENS)
            with torch.autocast("cpu", **block):
                assert torch.equal(model(TOKENS).bfloat16(), expected)


def test_the_cells_own_scaler_works():
    model, scaler = loaded(), torch.amp.GradScaler("cpu", 256)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    with amp_nb.amp("fp16"):
        for _ in range(STEPS):
            optimizer.zero_grad()
            scaler.scale(loss := F.cross_entropy(model(TOKENS), TOKENS.roll(1))).backward()
            scaler.step(optimizer)
            scaler.update()
    assert loss < 0.3


def test_fp32_on_bf16_weights_says_why_bf16_ran():
    with amp_nb.amp("fp32") as run, torch.no_grad():
        loaded_model = loaded()
        loaded_model(TOKENS)
    (message,) = [each.message for each in run.report.findings if each.code == "own-autocast"]
    assert run.report.precision == "bf16" and "weights are bf16" in message


@pytest.mark.parametrize("trains", [True, False])
def test_a_layer_that_overflows_fp16_is_cured(trains):
    model = loaded()
    model.first.weight.data *= 2**16
    model.first.requires_grad_(False)
    before, optimizer = weights(model.first), torch.optim.AdamW(model.parameters(), 0.05)
    expected = copy.deepcopy(model).float()(TOKENS)
    with amp_nb.amp("fp16") as run:
        with torch.set_grad_enabled(trains):
            torch.testing.assert_close(model(TOKENS), expected, atol=0.02, rtol=0)
        for _ in range(STEPS * trains):
            step(model, optimizer)
    assert run.report.check.status == "cured" and run.report.skipped_steps <= 2
    assert same_bits(weights(model.first), before)
    assert not trains or F.cross_entropy(model(TOKENS), TOKENS.roll(1)) < 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("heal", [True, False])
def test_batch_norms_weights_and_statistics_keep_one_dtype(dtype, heal):
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 12)).to(dtype)
    with amp_nb.amp("fp16", heal=heal):
        with torch.no_grad():
            model(TOKENS)
        step(model, torch.optim.SGD(model.parameters(), 0.1))
    assert model[2].running_mean.any()
    assert {each.dtype for each in model.state_dict().values()} == {dtype, torch.int64}


def test_a_resumed_run_keeps_what_it_learnt_in_fp32():
    def run(steps, saved=None):
        model = loaded()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        with amp_nb.amp("fp16", quiet=True, loss_scale=64):
            if saved:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            for _ in range(steps):
                step(model, optimizer)
            state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        assert dtypes(model) == {torch.bfloat16}
        return state

    whole, resumed = run(6)[0], run(2, run(4))[0]
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
