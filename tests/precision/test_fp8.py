import copy
import pickle
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_nb
from amp_nb.backends import cuda
from amp_nb.precision.fp8 import product, rules
from amp_nb.session import runner
from amp_nb.spec.plan import fp8_is_ready, make_plan
from amp_nb.spec.request import Request
from tests.support import codes, same_bits, train, weights

float8 = pytest.importorskip("torchao.float8")
T4, L4 = cuda.from_properties("Tesla T4", (7, 5)), cuda.from_properties("NVIDIA L4", (8, 9))


def preview(**options):
    return amp_nb.amp("fp8", emulate=True, quiet=True, **options)


@pytest.fixture
def data():
    torch.manual_seed(0)
    x = torch.randn(21, 16)
    model = nn.Sequential(
        nn.Linear(16, 32, bias=False), nn.ReLU(inplace=True), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    return model, x, x[:, :1] - x[:, 1:2]


def distance(one, other):
    return ((one.float() - other.float()).norm() / other.float().norm()).item()


def test_it_trains_and_says_which_layers_ran(data):
    model, x, y = data
    full = train(copy.deepcopy(model), x, y, 30)
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), ((model(x) - y) ** 2).mean().item()
    with preview() as run:
        loss = train(model, x, y, 30, optimizer)
    assert loss < first / 10 and abs(loss - full) < first / 20
    assert (run.report.precision, run.report.emulated, run.report.steps) == ("fp8", True, 30)
    assert run.report.details["fp8"] == {
        "layers": ["model.0", "model.2"],
        "left_out": {"model.4": "a size is not a multiple of 16"},
    }
    assert run.report.details["facts"]["fp8"] == "2 of 3 Linear layers: model.0, model.2"
    assert not run.report.warnings
    assert any(op.op == "mm" and op.inputs == ("float8_e4m3fn",) for op in run.report.ops)


def test_outputs_and_gradients_are_those_of_torchaos_own_conversion():
    torch.manual_seed(0)
    layer, x = nn.Linear(32, 16), torch.randn(3, 7, 32).bfloat16()
    config = float8.Float8LinearConfig(emulate=True)
    theirs = float8.convert_to_float8_training(copy.deepcopy(layer), config=config)
    with amp_nb.amp("bf16", emulate=True):
        (expected := theirs(x)).square().sum().backward()
    with preview():
        (output := layer(x)).square().sum().backward()
    assert torch.equal(output, expected) and torch.equal(layer.weight.grad, theirs.weight.grad)
    assert 0.01 < distance(output, layer(x.float())) < 0.1


def test_the_model_its_hooks_and_its_copies_stay_plain(data):
    model, x, _ = data
    before, expected, original, calls = weights(model), model(x), nn.Linear.forward, []
    with pytest.raises(ZeroDivisionError), preview():
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        model[2].register_forward_hook(lambda module, args, output: calls.append(output.dtype))
        assert distance(model(x), expected) > 0.01
        1 / 0  # noqa: B018
    assert calls == [torch.bfloat16]
    assert nn.Linear.forward is original and same_bits(weights(model), before)
    assert all(torch.equal(each(x), expected) for each in (model, *copies))


def test_each_layer_that_is_left_out_has_its_reason():
    class Own(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.kept, self.expert, self.own = *(nn.Linear(16, 16) for _ in range(3)), Own(16, 16)
            self.attention = nn.MultiheadAttention(16, 2)

        def forward(self, x):
            x = self.own(self.kept(self.plain(x)))
            return self.attention(x, x, x)[0].sum() + self.expert(x[:0]).sum()

    net = Net()
    with preview(keep_fp32="kept") as run:
        net(torch.randn(4, 16)).backward()
    told = run.report.details["fp8"]
    assert told["layers"] == ["net.plain"]
    words = {"kept": "--keep-fp32", "expert": "empty", "own": "own", "attention.out_proj": "weight directly"}
    assert all(word in told["left_out"][f"net.{name}"] for name, word in words.items())


@pytest.mark.parametrize("model", [nn.Linear(4, 4), nn.Conv1d(4, 4, 1)])
def test_a_run_with_no_layer_in_fp8_does_not_claim_it(model):
    with preview() as run, torch.no_grad():
        model(torch.ones(4, 4))
    assert run.report.precision in ("bf16", "fp16") and "fp8-unused" in codes(run.report)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_gives_what_training_does(data, mode):
    model, x, _ = data
    with preview():
        expected = model(x)
        with mode():
            assert torch.equal(model(x), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(data, reentrant):
    model, x, _ = data
    other = copy.deepcopy(model)
    with preview():
        model(x).sum().backward()
        checkpoint(other, x.requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert torch.equal(model[0].weight.grad, other[0].weight.grad)


def test_a_gradient_penalty_fails_with_the_reason(data):
    model, x, _ = data
    with pytest.raises(AssertionError, match="Float8"), preview() as run:
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert "create_graph" in run.report.warnings[0].message


def test_torch_func_runs_in_16_bits(data):
    model, x, _ = data
    with preview() as run, torch.no_grad():
        output = torch.vmap(model)(x)
    assert (
        distance(output, model(x)) < 0.05 and "torch.func" in run.report.details["fp8"]["left_out"]["model.0"]
    )


def test_compiled_code_runs_in_fp8_only_inside_the_run(data):
    model, x, _ = data
    compiled, full = torch.compile(model, backend="aot_eager", fullgraph=True), model(x)
    with preview():
        expected = model(x)
    for _ in range(2):
        with preview() as run:
            (output := compiled(x)).sum().backward()
        assert distance(output, expected) < distance(expected, full) / 3
        assert run.report.precision == "fp8" and "compiled" in run.report.details["facts"]["fp8"]
    torch.testing.assert_close(compiled(x), full)


def test_real_float8_products_get_the_sizes_that_cuda_needs(data, monkeypatch):
    def scaled_mm(a, b, scale_a, scale_b, out_dtype, **_):
        seen.append((a.dtype, a.shape[1] % 16, b.shape[0] % 16, b.shape[1] % 16))
        return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)

    seen = []
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    model, x, _ = data
    with torch.autocast("cpu"):
        output = product.Float8Product(emulate=False)(model[0], x.requires_grad_())
    output.sum().backward()
    assert seen == [(torch.float8_e4m3fn, 0, 0, 0), *[(torch.float8_e5m2, 0, 0, 0)] * 2]


def test_on_its_own_hardware_only_large_layers_take_it():
    small, large = nn.Linear(4096, 16, device="meta"), nn.Linear(1024, 4096, device="meta")
    assert "too small" in rules.against_layer(small, "meta", previews=False)
    assert rules.against_layer(large, "meta", previews=False) is None


def test_where_only_fp16_is_native_the_rest_is_fp16_with_loss_scaling(data, monkeypatch):
    like_a_t4 = replace(amp_nb.detect("cpu"), native=("fp16",), emulated=("bf16",))
    monkeypatch.setattr(runner, "detect", lambda *_: like_a_t4)
    model, x, y = data
    first = ((model(x) - y) ** 2).mean().item()
    with preview() as run:
        loss = train(model, x, y, 30)
    assert loss < first / 10 and run.report.precision == "fp8" and run.report.loss_scale > 1
    assert {each.dtype for each in run.report.modules if each.name in ("0", "2")} == {"float16"}


def test_it_needs_capability_8_9_or_emulate():
    with pytest.raises(amp_nb.AmpError, match=r"capability 8\.9.*--emulate"):
        make_plan(Request("fp8"), T4)
    with pytest.raises(amp_nb.AmpError, match=r"capability 8\.9"):
        make_plan(Request("fp8"), cuda.from_properties("MI250", (9, 0), rocm=True))
    plan = make_plan(Request("fp8"), L4)
    assert (plan.dtype, plan.loss_scale, plan.findings) == ("bfloat16", "off", ())
    assert not fp8_is_ready(L4) and fp8_is_ready(replace(L4, versions={"torchao": "0.10.0"}))


def test_without_torchao_the_body_does_not_run(monkeypatch):
    product.float8_product.cache_clear()
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    with pytest.raises(amp_nb.AmpError, match="pip install"), preview():
        pytest.fail("the body ran")
