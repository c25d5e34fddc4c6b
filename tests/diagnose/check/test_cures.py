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
from tests.support.fragile_models import FRAGILE, cancellation, glued, stack_of_blocks


def outputs_of(model, x):
    outputs = model(x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    model.zero_grad()
    outputs[0].square().sum().backward()
    return [*outputs, model.first.weight.grad]


def is_close(found, exact, tolerance=0.1):
    return found.shape == exact.shape and (found - exact).float().norm() <= tolerance * exact.float().norm()


def cured(report):
    return {cure.module for cure in report.cures}


def linear_dtypes(report):
    return [each.dtype for each in report.modules if each.type == "Linear"]


@pytest.mark.parametrize(("between", "precision"), FRAGILE)
def test_the_first_batch_is_computed_with_the_cure(between, precision):
    model, x = glued(between)
    exact = outputs_of(model, x)
    with amp_nb.amp(precision, quiet=True) as run:
        found = outputs_of(model, x)
    assert run.report.check.status == "cured" and run.report.cures[0].step == 1
    assert all(map(is_close, found, exact))
    assert str(DTYPES[precision]).removeprefix("torch.") in linear_dtypes(run.report)
    assert not [each for each in run.report.warnings if each.code != "slow-hardware"]


@pytest.mark.parametrize(("between", "precision"), FRAGILE[::3])
def test_no_heal_warns_and_names_the_option_that_cures(between, precision):
    model, x = glued(between)
    with amp_nb.amp(precision, heal=False, quiet=True) as run:
        model(x)
    assert (run.report.check.status, run.report.cures) == ("failed", ())
    (message,) = [each.message for each in run.report.warnings if each.code == "precision-lost"]
    options = parse(message.partition(" Add ")[2].partition(" to the")[0]).options
    with amp_nb.amp(precision, quiet=True, **options) as pinned:
        model(x)
    assert (pinned.report.check.status, pinned.report.cures) == ("passed", ())


def test_only_the_layers_that_overflow_leave_fp16():
    model, x, y = stack_of_blocks(loud=(1, 4))
    with amp_nb.amp("fp16", quiet=True) as run:
        train(model, x, y, optimizer=torch.optim.SGD(model.parameters(), 1e-3))
    assert (cured(run.report), run.report.skipped_steps) == ({"1.down", "4.down"}, 0)
    assert shlex.split(run.report.cures[0].option) == ["--keep-fp32", "1.down", "--keep-fp32", "4.down"]
    assert linear_dtypes(run.report).count("float16") == 11


def test_a_models_own_list_is_the_first_guess():
    model, x, _ = stack_of_blocks(loud=(1,))
    model._keep_in_fp32_modules = ["down"]
    with amp_nb.amp("fp16", quiet=True) as run, torch.no_grad():
        model(x)
    assert cured(run.report) == {f"{index}.down" for index in range(6)}


def test_one_module_of_many_is_found():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(5)), glued(cancellation)[0]
    )
    with amp_nb.amp("bf16", quiet=True) as run:
        model(torch.randn(32, 6))
    assert [(cure.module, cure.option) for cure in run.report.cures] == [("5", "--fp32-ops 5")]
    assert set(linear_dtypes(run.report)) == {"bfloat16"}


@pytest.mark.parametrize("own_scaler", [False, True])
def test_a_later_overflow_loses_only_that_step(own_scaler):
    model, x, y = stack_of_blocks()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=64, enabled=own_scaler)
    with amp_nb.amp("fp16", quiet=True) as run:
        for step in range(1, 12):
            if step == 5:
                model[2].down.weight.data *= 1e6
            optimizer.zero_grad()
            scaler.scale(nn.functional.mse_loss(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert run.report.skipped_at == (5,)
    assert [(cure.module, cure.step) for cure in run.report.cures] == [("2.down", 6)]
    assert not codes(run.report) & {"overflow", "non-finite"}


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


@pytest.mark.parametrize("rate", [0.7, 3.0, 40.0])
def test_training_that_diverges_in_fp32_too_is_not_cured(rate):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)), torch.randn(64, 16)
    with amp_nb.amp("fp16", quiet=True) as run:
        train(model, x, x.sum(1, keepdim=True), 12, torch.optim.SGD(model.parameters(), rate))
    assert run.report.cures == () and "diverges" in run.report.check.message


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
    assert reports == [({"3.down"}, True), ({"3.down"}, True), (set(), False), (set(), True)]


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
    assert [cure.option for cure in run.report.cures] == ["--keep-fp32 3.down"]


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
        hidden = (model.first(x) + 3000) - 3000
        return checkpoint(model.last, hidden, use_reentrant=reentrant)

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
