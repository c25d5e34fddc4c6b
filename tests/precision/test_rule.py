"""With no check at all, an op that is not known to be safe in 16 bits gets fp32, from the first call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import amp_nb
from amp_nb.precision.rule import ops
from tests.support import DTYPES, codes, mlp, regression, train
from tests.support.fragile_models import FRAGILE, cancellation, glued, is_close, outputs_of

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
both = pytest.mark.parametrize("precision", DTYPES)
devices = pytest.mark.parametrize("device", ["cpu", GPU])


def by_rule(precision, device="cpu", **options):
    return amp_nb.amp(precision, device=device, check=False, quiet=True, **options)


def protected(run):
    return {each.module: each.reason for each in run.report.protected}


@both
@devices
@pytest.mark.parametrize("between", FRAGILE)
def test_the_first_call_and_the_later_ones_are_right(between, precision, device):
    model, x = (each.to(device) for each in glued(between))
    with torch.device(device):
        exact = outputs_of(model, x)
        with by_rule(precision, device) as run:
            for _ in range(2):
                assert all(map(is_close, outputs_of(model, x), exact))
    assert not run.report.cures and run.report.precision == precision
    assert {each.name: each.dtype for each in run.report.modules}["first"] == str(DTYPES[precision])[6:]


class Expressions(nn.Module):
    """Each statement sees `h`, which a layer has computed, and the fp32 tensor `a`."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4, bias=False)
        nn.init.eye_(self.layer.weight)

    def forward(self, x, statement):
        order = torch.tensor([2, 0, 1, 3], device=x.device)
        names = {"h": self.layer(x), "a": x + 1, "i": order, "ii": order.repeat(4, 1), "torch": torch, "F": F}
        names["m"] = torch.ones_like(x).triu(1).bool().index_fill(0, order[1:2], True)  # one row throughout
        names["c"] = torch.finfo(torch.float32).min
        exec(statement if statement.startswith(("h[", "a[")) else f"h = {statement}", names)
        return names["a" if statement.startswith("a[") else "h"]


RAISE_UNDER_AUTOCAST = """
a[i] = h; h[i] = a; a.index_add_(0, i, h); h.index_add_(0, i, a); h.index_copy_(0, i, a); a.masked_scatter_(m, h)
h.scatter_(1, ii, a); a.scatter_reduce(1, ii, h, "mean"); h.lerp_(a, 0.25); torch.lerp(a, a * 2, h); a[0].dot(h[0])
torch.tensordot(a, h); a.addmm_(h, h); torch.mm(h.detach(), h.detach(), out=a.detach()); h.det(); h.inverse()
a.pinverse(); torch.linalg.solve(h, a); torch.fft.rfft(h).abs(); h.quantile(0.5); torch.special.log_ndtr(h); F.pdist(h)
torch.sparse.mm(m.float().to_sparse(), h); F.layer_norm(a, [4], h[0], h[1]); torch.cat([h, a.half(), a.bfloat16()])
F.affine_grid(a[None, :2, :3], [1, 1, 2, 2], align_corners=False); F.binary_cross_entropy((5 * h).sigmoid(), a * 0)
h.masked_fill(m, c).softmax(1); h.masked_fill_(m, c).softmax(1); torch.where(m, torch.tensor(c), h).softmax(1)
(h + h.new_full((4, 4), c) * m).softmax(1); h.clamp(min=c); F.pad(h, (1, 0), value=c).softmax(1)
""".strip().replace("\n", "; ")


@both
@devices
def test_what_raises_under_plain_autocast_gives_fp32s_result(precision, device):
    model, x = Expressions().to(device), (torch.arange(16.0).view(4, 4) / 16 + 2 * torch.eye(4)).to(device)
    statements = [
        each for each in RAISE_UNDER_AUTOCAST.split("; ") if device == "cpu" or "sparse" not in each
    ]
    exact = [model(x, each) for each in statements]
    with by_rule(precision, device):
        for statement, expected in zip(statements, exact, strict=True):
            found = model(x, statement)
            assert is_close(found, expected, 0.02), statement
            if found.requires_grad:
                (found.sum() / 100).backward()


@pytest.mark.parametrize(
    ("statement", "error"),
    [("a.double().index_add_(0, i, h)", RuntimeError), ("h[9] = c", IndexError), ("h @ h[:2]", RuntimeError)],
)
def test_what_fails_in_fp32_still_fails(statement, error):
    with by_rule("fp16"), pytest.raises(error) as raised:
        Expressions()(torch.ones(4, 4), statement)
    assert raised.value.__context__ is None


@both
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_run(layer, precision):
    rnn, x = layer(4, 4, num_layers=2), torch.randn(5, 2, 4)
    with by_rule(precision):
        found = [rnn(x)[0] for _ in range(2)]
    assert all(is_close(each, rnn(x)[0], 0.05) for each in found)


@both
def test_a_transformer_in_evaluation_takes_no_fused_path_later(precision):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    x = torch.randn(2, 3, 8)
    with torch.no_grad(), by_rule(precision):
        first, second = encoder(x), encoder(x)
    assert torch.equal(first, second) and is_close(first, encoder(x), 0.05)


@both
def test_a_model_of_listed_ops_is_watched_once_and_no_mode_stays(precision, monkeypatch):
    watched, original = [], ops.objection
    monkeypatch.setattr(ops, "objection", lambda *args: watched.append(args[1].name) or original(*args))
    model, (x, y) = mlp(), regression()
    with by_rule(precision) as run:
        train(model, x, y, 5)
        assert torch._C._len_torch_function_stack() == 0
    with by_rule(precision):
        train(model, x, y, 2)
    assert watched == ["linear", "tanh", "linear"] and run.report.protected == ()


def test_a_narrow_linear_is_protected_and_the_precision_stays_the_plans():
    model = nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 1))
    with by_rule("bf16") as run:
        output = model(torch.ones(3, 2))
    assert torch.equal(output, model(torch.ones(3, 2))) and set(protected(run)) == {"0", "1"}
    assert run.report.precision == "bf16" and "nothing-cast" not in codes(run.report)
    assert run.report.to_dict()["protected"][0] == {"module": "0", "reason": "fewer than 4 inputs or outputs"}


def test_no_heal_is_plain_autocast():
    model, x = glued(cancellation)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(x).float()
    with by_rule("bf16", heal=False) as run:
        assert torch.equal(model(x), expected)
    assert run.report.protected == ()


def test_a_branch_that_is_first_taken_later_is_protected():
    class Later(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            hidden = super().forward(x)
            return self.shifted(hidden) if self.calls > 5 else hidden

        def shifted(self, hidden):
            return (hidden + 3000) - 3000

    model, x = Later(4, 4), torch.randn(8, 4)
    with by_rule("bf16"):
        found = [model(x) for _ in range(6)]
    assert is_close(found[-1], found[0], 0.01)


def test_a_module_that_first_meets_16_bits_at_its_second_use_is_protected():
    class Shifted(nn.Module):
        def forward(self, x):
            return (x + 3000) - 3000

    model, x = nn.Sequential(shared := Shifted(), nn.Linear(4, 4), shared), torch.randn(8, 4)
    with by_rule("bf16"):
        found = [model(x) for _ in range(2)]
    assert all(is_close(each, model(x), 0.02) for each in found)


def test_a_function_that_an_ode_solver_calls_is_smooth():
    class Field(nn.Sequential):
        def forward(self, time, state):
            return super().forward(state)

    field, time, state = Field(*mlp()), torch.tensor(0.0), torch.randn(2, 4)
    with by_rule("bf16") as run:
        slope = (field(time, state + 1e-3) - field(time, state)) * 1e3
    assert torch.equal(slope, (field(time, state + 1e-3) - field(time, state)) * 1e3)
    assert "ODE solver" in protected(run)["field"]


def test_a_module_that_overrides_call_is_protected_too():
    class Around(nn.Linear):
        def __call__(self, x):
            return (super().__call__(x) + 3000) - 3000

    class Instead(nn.Sequential):
        def __call__(self, x):
            return (self.forward(x) + 3000) - 3000

    x = torch.randn(8, 4)
    for model in (nn.Sequential(Around(4, 4)), Around(4, 4), Instead(nn.Linear(4, 4))):
        with by_rule("bf16") as run:
            found = model(x)
        assert is_close(found, model(x), 0.02) and not torch.equal(found, model(x))
        assert run.report.precision == "bf16"


@both
@pytest.mark.parametrize("stored", DTYPES.values())
def test_it_holds_for_weights_in_16_bits(precision, stored):
    model, x = glued(cancellation)
    exact = model.to(stored).float()(x)
    with by_rule(precision), torch.no_grad():
        assert is_close(model.to(stored)(x.to(stored)), exact, 0.03)


def selectively(function, *args):
    kept = [torch.ops.aten.addmm.default, torch.ops.aten._to_copy.default]
    contexts = lambda: create_selective_checkpoint_contexts(kept)  # noqa: E731
    return checkpoint(function, *args, use_reentrant=False, context_fn=contexts)


CHECKPOINTS = {
    "re-entrant": lambda function, *args: checkpoint(function, *args, use_reentrant=True),
    "plain": lambda function, *args: checkpoint(function, *args, use_reentrant=False),
    "selective": selectively,
}


@both
@devices
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_checkpoint_recomputes_what_first_ran(kind, is_inside, precision, device):
    def gradients(around):
        def tail(model, hidden):
            return model.last(((hidden + 3000) - 3000).sin().to(hidden.dtype))

        def between(model, x):
            return around(tail, model, model.first(x)) if is_inside else tail(model, model.first(x))

        model, x = (each.to(device) for each in glued(between))
        with amp_nb.amp(precision, device=device, quiet=True):
            for _ in range(2):
                output = model(x) if is_inside else around(model, x.requires_grad_())
                output.square().mean().backward()
        return model.first.weight.grad

    assert torch.equal(gradients(CHECKPOINTS[kind]), gradients(lambda function, *args: function(*args)))


def saved_for_backward(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return call(), saved


@both
def test_a_widened_operand_is_saved_in_16_bits(precision):
    model, x = glued(lambda model, x: model.first(x).sin())
    with by_rule(precision):
        output, saved = saved_for_backward(lambda: model(x))
        output.sum().backward()
    assert {each.dtype for each in saved} == {DTYPES[precision]}
    found = model.first.weight.grad.clone()
    model.zero_grad()
    model(x).sum().backward()
    assert is_close(found, model.first.weight.grad, 0.02)


@devices
def test_a_frozen_layer_that_runs_in_fp32_keeps_no_fp32_copy(device):
    model = nn.Sequential(nn.Linear(32, 32)).to(device, torch.bfloat16).requires_grad_(False)
    x = torch.randn(2, 32, device=device, requires_grad=True)
    with by_rule("bf16", device, keep_fp32="0"):
        output, saved = saved_for_backward(lambda: model(x))
        output.sum().backward()
    assert [each.data_ptr() for each in saved if each.numel() == 1024] == [model[0].weight.data_ptr()]
    assert torch.allclose(x.grad, model[0].weight.float().sum(0).expand(2, -1))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.average, self.features, self.log = nn.Linear(4, 4), None, None, []

    def forward(self, x):
        self.features = self.layer(x)
        self.features.retain_grad()
        now = self.features.detach()
        self.average = now if self.average is None else 0.999 * self.average + 0.001 * now
        self.log.append(now)
        return self.features * 2


@both
def test_stored_state_is_fp32_in_the_cell_and_after_it(precision):
    model, x = Remembering(), torch.randn(2, 4)
    twin = copy.deepcopy(model)
    with by_rule(precision) as run:
        for gain in [1] + [1.2] * 100:
            model(x * gain).sum().backward()
        assert model.features.grad is not None
        assert (model.features @ torch.eye(4)).dtype is torch.float32
    for gain in [1] + [1.2] * 100:
        twin(x * gain)
    assert is_close(model.average, twin.average, 0.005) and protected(run) == {"model": "stored state"}
    assert {each.dtype for each in (model.average, model.features, *model.log)} == {torch.float32}


@both
def test_what_a_hook_takes_out_of_a_model_feeds_fp32_code(precision):
    model, x, taken = mlp(), 300 * torch.randn(64, 4), []
    with by_rule(precision):
        model(x)
        model[0].register_forward_hook(lambda module, args, output: taken.append(output))
        model(x)
        gram, total = taken[0].T @ taken[0], taken[0].abs().sum()
    exact = taken[0].float()
    assert torch.allclose(gram, exact.T @ exact) and torch.allclose(total, exact.abs().sum())


@both
@devices
def test_sigmoid_then_bce_trains_a_confident_mistake(precision, device):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()).to(device), torch.ones(2, 4, device=device)
    nn.init.constant_(model[0].weight, 2.5)
    with by_rule(precision, device):
        nn.BCELoss()(model(x), x * 0).backward()
    assert torch.allclose(model[0].bias.grad, x[0] / 4, rtol=0.02)


@both
def test_a_custom_backward_may_mix_dtypes(precision):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient @ weight.T, x.T @ gradient

    model, x = glued(lambda model, x: Product.apply(model.first(x), model.last.weight.T))
    exact = outputs_of(model, x)
    with by_rule(precision):
        assert all(map(is_close, outputs_of(model, x), exact))


@both
def test_a_backward_pass_under_vmap_goes_through_a_norm(precision):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 4)), torch.randn(5, 4)

    def jacobian():
        means = model(x).mean(0)
        return torch.vmap(lambda row: torch.autograd.grad(means, model[0].weight, row)[0])(torch.eye(4))

    with by_rule(precision):
        found = jacobian()
    assert is_close(found, jacobian(), 0.05)


def test_the_summary_says_where_the_rule_cannot_reach():
    compiled = torch.compile(mlp(), backend="eager")
    with by_rule("bf16") as run:
        compiled(torch.ones(2, 4))
    (message,) = (each.message for each in run.report.findings if each.code == "rule-out-of-reach")
    assert "Sequential (torch.compile)" in message


def test_an_op_that_writes_to_several_16_bit_tensors_still_writes():
    class Splitting(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            halves = [hidden.new_zeros(2, 4), hidden.new_zeros(2, 4)]
            torch.split_with_sizes_copy(hidden, [2, 2], out=halves)
            return torch.cat(halves)

    model, x = Splitting(4, 4), torch.randn(4, 4)
    with torch.no_grad():
        with by_rule("bf16"):
            found = model(x)
        assert is_close(found, model(x), 0.02)


def test_what_a_hook_stores_is_kept_in_fp32():
    class Collector:
        total = 0

        def add(self, module, args, output):
            self.total = self.total + output.detach()

    model, x, features, collector = mlp(), torch.randn(2, 4), [], Collector()
    model[0].register_forward_hook(lambda module, args, output: features.append(output.detach()))
    model[1].register_forward_hook(collector.add)
    with by_rule("bf16"), torch.no_grad():
        for _ in range(400):
            model(x)
    assert {each.dtype for each in features} == {torch.float32}
    assert is_close(collector.total / 400, model[:2](x), 0.02)
