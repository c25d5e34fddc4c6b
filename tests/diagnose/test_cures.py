"""What 16 bits break is cured in the same run, narrowly, and the cure goes wherever the model goes."""

import copy
import shlex
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_nb
from amp_nb.spec.options import parse
from tests.support import DTYPES, codes, mlp, regression, train
from tests.support.fragile_models import (
    cancellation,
    glued,
    is_close,
    large_angle,
    many_small_steps,
    outputs_of,
    stack_of_blocks,
)


def cured(report):
    return {cure.module for cure in report.cures}


def linear_dtypes(report):
    return [each.dtype for each in report.modules if each.type == "Linear"]


def test_the_first_batch_is_computed_with_the_cure():
    model, x, precision = *glued(many_small_steps), "bf16"
    exact = outputs_of(model, x)
    with amp_nb.amp(precision, quiet=True) as run:
        found = outputs_of(model, x)
    assert run.report.check.status == "cured" and run.report.cures[0].step == 1
    assert all(map(is_close, found, exact))
    assert str(DTYPES[precision]).removeprefix("torch.") in linear_dtypes(run.report)
    assert not [each for each in run.report.warnings if each.code != "slow-hardware"]


@pytest.mark.parametrize(("between", "precision"), [(cancellation, "bf16"), (large_angle, "fp16")])
def test_no_heal_warns_and_names_the_option_that_cures(between, precision):
    model, x = glued(between)
    with amp_nb.amp(precision, heal=False, quiet=True) as run:
        model(x)
    assert (run.report.check.status, run.report.cures) == ("failed", ())
    (message,) = [each.message for each in run.report.warnings if each.code == "precision-lost"]
    options = parse(message.partition(" Add ")[2].partition(" to the")[0]).options
    with amp_nb.amp(precision, heal=False, quiet=True, **options) as pinned:
        model(x)
    assert (pinned.report.check.status, pinned.report.cures) == ("passed", ())


DOWNS = {f"{index}.down" for index in range(6)}


def test_the_layer_that_overflows_leaves_fp16_with_its_siblings():
    model, x, y = stack_of_blocks(loud=(1, 4))
    with amp_nb.amp("fp16", quiet=True) as run:
        train(model, x, y, optimizer=torch.optim.SGD(model.parameters(), 1e-3))
    assert (cured(run.report), run.report.skipped_steps) == (DOWNS, 0)
    assert shlex.split(run.report.cures[0].option) == ["--keep-fp32", "*.down"]
    assert {x.module for x in run.report.cures if x.reason.startswith("its output reached")} < {
        "1.down",
        "4.down",
    }
    assert all("its output reached" in each.reason for each in run.report.cures)
    assert linear_dtypes(run.report).count("float16") == 7


def test_one_module_of_many_is_found():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(5)), glued(many_small_steps)[0]
    )
    with amp_nb.amp("bf16", quiet=True) as run:
        model(torch.randn(32, 6))
    assert [(cure.module, cure.option) for cure in run.report.cures] == [("5", "--fp32-ops 5")]
    assert set(linear_dtypes(run.report)) == {"bfloat16"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("own_scaler", [False, True])
def test_a_later_overflow_is_repeated_or_loses_only_that_step(own_scaler, device):
    model, x, y = (each.to(device) for each in stack_of_blocks())
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scaler = torch.amp.GradScaler(device, init_scale=64, enabled=own_scaler)
    with amp_nb.amp("fp16", device=device, quiet=True) as run:
        for step in range(1, 12):
            if step == 5:
                model[2].down.weight.data *= 1e6
            optimizer.zero_grad()
            scaler.scale(nn.functional.mse_loss(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
    # A GPU's output is not read in training, as that would be a wait.
    assert run.report.skipped_at == (() if device == "cpu" else (5,))
    assert {(cure.module, cure.step) for cure in run.report.cures} == {
        (x, 5 + (device != "cpu")) for x in DOWNS
    }
    assert not codes(run.report) & {"overflow", "non-finite"}


def test_gradients_that_only_fp16_cannot_hold_are_cured_after_one_step():
    model, x = glued(lambda m, x: m.last(nn.functional.normalize(m.first(x) * (x[:, :1] > 0))))
    with amp_nb.amp("fp16", quiet=True) as run:
        train(model, x, torch.ones(32, 4), 4)
    assert run.report.skipped_at == (1,) and "gradients reached" in run.report.cures[0].reason
    assert run.report.loss_scale > 256


class Strict(nn.Module):
    """From its 38th call it refuses values that 16 bits have rounded."""

    def __init__(self):
        super().__init__()
        self.norm, self.layer, self.calls = nn.BatchNorm1d(4), nn.Linear(4, 4), 0
        self.register_buffer("codebook", torch.zeros(2**21))

    def forward(self, x, updates_codebook=False):
        self.calls += 1
        if updates_codebook:
            self.codebook.data += 1
        hidden = self.layer(self.norm(x + torch.rand(4)))
        if self.calls >= 38 and hidden.dtype is not torch.float32:
            raise ValueError("rounded")
        return hidden


@pytest.mark.parametrize("precision", DTYPES)
def test_an_error_at_a_later_step_is_cured_and_the_call_repeated_exactly(precision):
    def ending(precision):
        torch.manual_seed(0)
        model, (x, y) = Strict(), regression()
        with amp_nb.amp(precision, quiet=True) as run:
            train(model, x, y, 40)
        return run.report, (model.calls, model.norm.running_mean.tolist(), torch.rand(1).item())

    (report, state), (_, expected) = ending(precision), ending("fp32")
    assert state == expected and [(each.module, each.step) for each in report.cures] == [("model", 38)]


def test_a_call_that_cannot_be_repeated_exactly_raises_and_says_why():
    model, (x, _) = Strict(), regression()
    with pytest.raises(ValueError, match="rounded"), amp_nb.amp("bf16", quiet=True) as run:
        for _ in range(40):
            model(x, updates_codebook=True)
    (hint,) = (each.message for each in run.report.findings if each.code == "error-hint")
    assert "not repeated, because it changes state that was not saved" in hint
    assert (model.calls, model.codebook[0], model.norm.num_batches_tracked) == (38, 38, 38)


def test_an_evaluation_call_that_overflows_is_made_again():
    model, x, _ = stack_of_blocks()
    with amp_nb.amp("fp16", quiet=True) as run, torch.no_grad():
        model.eval()(x)
        found = model(x * 1e6)
    assert is_close(found, model(x * 1e6), 0.02)
    assert run.report.cures[0].step == 2


class Cache:
    def __init__(self):
        self.layers = [{"keys": torch.zeros(0, 8)}]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.norm, self.out = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x, cache):
        layer = cache.layers[0]
        layer["keys"] = torch.cat([layer["keys"], self.norm(self.key(x))])
        return self.out(layer["keys"].mean(0))


@pytest.mark.parametrize("prompt_length", [4, 4000])
def test_a_cache_is_extended_once_by_a_call_that_is_made_again(prompt_length):
    def generate():
        cache = Cache()
        return [model(x, cache) for x in inputs], cache.layers[0]["keys"]

    torch.manual_seed(0)
    model = Decoder().eval().requires_grad_(False)
    inputs = [torch.randn(prompt_length, 8), torch.randn(1, 8), 1e6 * torch.randn(1, 8), torch.randn(1, 8)]
    with amp_nb.amp("fp16", quiet=True) as run, torch.no_grad():
        outputs, keys = generate()
    assert cured(run.report) == {"key"}
    assert is_close(keys, generate()[1], 0.01) and all(map(is_close, outputs, generate()[0]))


@pytest.mark.parametrize("rate", [3.0, 40.0])
def test_training_that_diverges_in_fp32_too_is_not_cured(rate):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(64, 16)
    with amp_nb.amp("fp16", quiet=True) as run:
        train(model, x, x.sum(1, keepdim=True).repeat(1, 4), 12, torch.optim.SGD(model.parameters(), rate))
    assert run.report.cures == () and "not-precision" in codes(run.report)


def test_nan_in_the_data_is_not_cured():
    with amp_nb.amp("fp16", quiet=True) as run:
        mlp()(torch.full((2, 4), torch.nan))
    assert (run.report.cures, run.report.check.status) == ((), "skipped")
    assert "not finite in fp32 either" in run.report.check.message


def test_the_next_model_of_a_sweep_gets_a_fresh_loss_scale():
    scales = []
    with amp_nb.amp("fp16", quiet=True):
        for factor in (1, 3000, 1):
            x, y = regression()
            model = mlp()
            train(model, x, y * factor, 3, torch.optim.SGD(model.parameters(), 1e-9))
            scales.append(amp_nb.state_dict()["scale"])
    assert scales[0] == scales[2] > 100 * scales[1]


def test_a_cure_follows_the_model_to_a_later_cell_in_the_same_precision():
    model, x, _ = stack_of_blocks(loud=(3,))
    reports = []
    for precision, options in [
        ("fp16", {}),
        ("fp16", {"check": False}),
        ("fp16", {"heal": False}),
        ("bf16", {}),
    ]:
        with amp_nb.amp(precision, quiet=True, **options) as run, torch.no_grad():
            finite = model(x).isfinite().all().item()
        reports.append((cured(run.report), finite))
    assert reports == [(DOWNS, True), (DOWNS, True), (set(), False), (set(), True)]


def test_state_dict_keeps_the_cures(tmp_path):
    model, x, y = stack_of_blocks(loud=(3,))
    with amp_nb.amp("fp16", quiet=True) as first:
        train(model, x, y, 2, torch.optim.SGD(model.parameters(), 1e-3))
    assert first.state_dict() == amp_nb.state_dict()
    torch.save(amp_nb.state_dict(), tmp_path / "amp.pt")
    rebuilt = copy.deepcopy(model)
    amp_nb.load_state_dict(torch.load(tmp_path / "amp.pt"))
    with amp_nb.amp("fp16", check=False, quiet=True) as run:
        mlp()(torch.ones(4))
        assert rebuilt(x).isfinite().all()
    assert cured(run.report) == DOWNS


@pytest.mark.parametrize(
    "cures", [3, [{"path": "a"}], [dict.fromkeys(["model", "path", "whole", "dtype", "reason"])]]
)
def test_damaged_cures_are_refused(cures):
    with pytest.raises(amp_nb.AmpError, match="damaged"):
        amp_nb.load_state_dict({"format_version": 1, "scale": None, "cures": cures})


class OnThreads(nn.DataParallel):
    """DataParallel's replicas and threads, without its CUDA transport."""

    def forward(self, x):
        def replica_of(module):
            replica = module._replicate_for_data_parallel()
            replica._modules = {name: replica_of(child) for name, child in module._modules.items()}
            vars(replica).update({name: w.view_as(w) for name, w in module.named_parameters(recurse=False)})
            return replica

        def work(index, share):
            with torch.autocast("cpu", torch.float16):
                results[index] = replica_of(self.module)(share)

        results = [None, None]
        for index, share in enumerate(x.chunk(2)):
            (thread := threading.Thread(target=work, args=(index, share))).start()
            thread.join()
        return torch.cat(results)


@pytest.mark.skipif(torch.cuda.is_available(), reason="DataParallel would move the model")
@pytest.mark.parametrize("options", [{}, {"keep_fp32": "module.3.down", "check": False}])
def test_cures_and_options_reach_the_replicas_of_data_parallel(options):
    model, x, _ = stack_of_blocks(loud=(3,))
    model = OnThreads(model)
    with amp_nb.amp("fp16", quiet=True, **options) as run:
        assert model(x).isfinite().all()
    assert "keep-fp32-ineffective" not in codes(run.report)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_child_of_a_cured_module_recomputes_alike(reentrant):
    def between(model, x):
        state = start = model.first(x)
        for _ in range(300):
            state = state + start * 0.001
        return checkpoint(model.last, state, use_reentrant=reentrant)

    model, x = glued(between)
    exact = outputs_of(model, x)
    with amp_nb.amp("bf16", quiet=True) as run:
        assert all(map(is_close, outputs_of(model, x), exact))
    assert run.report.check.status == "cured"


def test_weights_that_are_stored_in_16_bits_can_be_cured():
    model, x, _ = stack_of_blocks(loud=(2,), gain=1e5)
    x = 30 * x
    model[2].up.weight.data *= 30
    exact = model.half().float()(x)
    with amp_nb.amp("fp16", quiet=True) as run, torch.no_grad():
        assert is_close(model.half()(x.half()), exact, 0.02)
    assert "2.down" in cured(run.report)
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}


def test_a_frozen_layer_that_overflows_keeps_its_product_in_fp16():
    model, x, _ = stack_of_blocks(loud=(2,), gain=1e5)
    model[2].up.weight.data *= 30
    model.half().requires_grad_(False)

    def results(model, x):
        (output := model(x.requires_grad_())).square().sum().backward()
        return output, x.grad

    exact = results(copy.deepcopy(model).float(), 30 * x)
    with amp_nb.amp("fp16", quiet=True) as run:
        assert all(is_close(*each, 0.03) for each in zip(results(model, 30 * x), exact, strict=True))
    assert {each.change for each in run.report.cures} == {"scales its fp16 products"}
    assert run.report.op_totals.share_16bit == 1


def test_a_compiled_model_that_needs_a_cure_runs_uncompiled_and_says_so():
    model, x, _ = stack_of_blocks(loud=(3,))
    compiled = torch.compile(model, backend="eager")
    with amp_nb.amp("fp16", quiet=True) as run, torch.no_grad():
        assert compiled(x).isfinite().all() and compiled(x).isfinite().all()
    assert "uncompiled" in run.report.cures[0].change


@pytest.mark.parametrize("precision", DTYPES)
def test_a_hand_written_function_recomputes_its_block_in_16_bits(precision):
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, hidden):
            ctx.layer, ctx.hidden = layer, hidden.detach()
            return layer(hidden)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                output = ctx.layer(hidden := ctx.hidden.requires_grad_())
            return None, torch.autograd.grad(output, hidden, gradient)[0]

    model, x = glued(lambda model, x: Again.apply(model.last, model.first(x)))
    exact = outputs_of(model, x)
    with amp_nb.amp(precision, quiet=True):
        assert all(map(is_close, outputs_of(model, x), exact))
