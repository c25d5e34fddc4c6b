"""In fp16, user code sees true gradients. Each case is run in fp32 and in fp16, and must see the same."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import amp_nb
from tests.support import mlp, regression

CASES = {}


def case(function):
    CASES[function.__name__] = function


def grads(model):
    return [weight.grad for weight in model.parameters()]


def loss_of(model, x, y):
    return F.mse_loss(model(x), y)


@case
def clipping(model, x, y):
    loss_of(model, x, y).backward()
    return [nn.utils.clip_grad_norm_(model.parameters(), 0.01), *grads(model)]


@case
def accumulation(model, x, y):
    seen = []
    for rows in (slice(8), slice(8, 16), slice(4)):
        loss_of(model, x[rows], y[rows]).backward()
        seen.append(model[0].weight.grad.clone())
    return seen


@case
def inputs(model, x, y):
    model(x.requires_grad_()).sum().backward()
    return [x.grad]


@case
def chosen_inputs(model, x, y):
    loss_of(model, x, y).backward(inputs=[model[0].bias])
    assert model[0].weight.grad is None
    return [model[0].bias.grad]


@case
def given_seed(model, x, y):
    seed = torch.full_like(y, 0.25)
    model(x).backward(seed)
    return [seed, *grads(model)]


@case
def autograd_grad(model, x, y):
    unused = torch.ones(1, requires_grad=True, device=x.device)
    *found, none = torch.autograd.grad(loss_of(model, x, y), [*model.parameters(), unused], allow_unused=True)
    assert none is None
    return found


@case
def gradient_penalty(model, x, y):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    (slope.norm(dim=1) - 1).square().mean().backward()
    return [slope, model[0].weight.grad]


@case
def backward_with_create_graph(model, x, y):
    loss_of(model, x, y).backward(create_graph=True)
    return torch.autograd.grad(model[0].weight.grad.square().sum(), model[0].weight)


@case
def jacobian(model, x, y):
    return [torch.autograd.functional.jacobian(model, x[:2], vectorize=each) for each in (False, True)]


@case
def weight_hooks(model, x, y):
    seen = []
    model[0].weight.register_hook(lambda grad: seen.append(grad.clone()))
    model[2].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    model[2].bias.register_hook(lambda grad: [grad.add_(1), None][1])
    loss_of(model, x, y).backward()
    return [*seen, *grads(model)]


@case
def activation_hooks(model, x, y):
    seen = []
    model[0].register_forward_hook(lambda _, __, out: [out.register_hook(seen.append), None][1])
    model[1].register_forward_hook(
        lambda _, __, out: [out.register_hook(lambda grad: grad.sign() / 64), None][1]
    )
    loss_of(model, x, y).backward()
    return [*seen, *grads(model)]


@case
def module_hooks(model, x, y):
    seen = []
    model[2].register_full_backward_hook(lambda _, into, out: seen.extend([*into, *out]))
    model[1].register_full_backward_pre_hook(lambda _, out: (out[0].clamp(-0.01, 0.01),))
    loss_of(model, x, y).backward()
    return [*seen, *grads(model)]


@case
def retained(model, x, y):
    kept = []
    model[1].register_forward_hook(lambda _, __, out: kept.append(out) or out.retain_grad())
    output = model(x)
    output.retain_grad()
    F.mse_loss(output, y).backward()
    return [kept[0].grad, output.grad]


@case
def optimizer_in_backward(model, x, y):
    for weight in model.parameters():
        optimizer = torch.optim.SGD([weight], lr=0.1)
        weight.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
    for _ in range(3):
        loss_of(model, x, y).backward()
    return list(model.parameters())


@case
def custom_function(model, x, y):
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(-0.01, 0.01)

    model[0].register_forward_hook(lambda _, __, out: Clip.apply(out))
    loss_of(model, x, y).backward()
    return grads(model)


def through_linear(backward, model, x, y, decorate=lambda method: method):
    """A layer whose backward, `backward(grad, x, weight)`, gets faint gradients and a saved fp16 input."""

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, weight):
            ctx.save_for_backward(value, weight)
            return value @ weight.T

        @staticmethod
        @decorate
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    model[2].forward = lambda value: Linear.apply(value, model[2].weight)
    for _ in range(2):  # the first finds the scale
        model.zero_grad()
        (loss_of(model, x, y) * 1e-7).backward()
    return [model[0].weight.grad, model[2].weight.grad]


def into_buffers(grad, value, weight):
    of_value, of_weight = torch.empty_like(value), value.new_zeros(weight.shape)
    of_value[:] = (grad[..., None] * weight).sum(1)
    return of_value, of_weight.addmm_(grad.T, value)


for name, backward in {
    "multiplies_and_clamps": lambda grad, x, weight: (grad @ weight, (grad.T @ x).clamp(-1e-8, 1e-8)),
    "casts": lambda grad, x, weight: (grad.to(x.dtype) @ weight.type_as(x), grad.type_as(x).T.mm(x)),
    "fills_buffers": into_buffers,
}.items():
    CASES[f"function_that_{name}"] = partial(through_linear, backward)
CASES["decorated_function"] = partial(
    through_linear,
    lambda grad, x, weight: (grad @ weight, (grad.T @ x).sign()),
    decorate=torch.autograd.function.once_differentiable,
)


def with_inner_pass(differentiate, model, x, y):
    """A residual block that is recomputed, as in a reversible network."""

    class Residual(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            ctx.save_for_backward(value)
            return value + block(value)

        @staticmethod
        def backward(ctx, grad):
            value = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                output = block(value)
            return grad + differentiate(output, value, grad)

    block = mlp(8, 8, 8).to(x.device)
    model[0].register_forward_hook(lambda _, __, out: Residual.apply(out))
    for _ in range(2):
        model.zero_grad(), block.zero_grad()
        (loss_of(model, x, y) * 1e-6).backward()
    return [each for each in (*grads(model), *grads(block)) if each is not None]


CASES["function_that_calls_backward"] = partial(with_inner_pass, lambda out, x, g: out.backward(g) or x.grad)
CASES["function_that_calls_grad"] = partial(with_inner_pass, lambda *args: torch.autograd.grad(*args)[0])


@case
def function_that_frees_its_state(model, x, y):
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            ctx.factors = [2]
            return value * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factors.pop()

    F.mse_loss(Once.apply(model(x)), y).backward()
    return grads(model)


class Checkpointed(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        hidden = self.model[0](x) + checkpoint(self.model[:2], x, **self.options)
        return checkpoint(self.model[2], hidden, **self.options)


def keep_products(ctx, op, *args, **kwargs):
    return (
        CheckpointPolicy.MUST_SAVE
        if op is torch.ops.aten.addmm.default
        else CheckpointPolicy.PREFER_RECOMPUTE
    )


def checkpointed(model, x, y, outside=False, **options):
    wrapped = Checkpointed(model, **options)
    for _ in range(2):
        F.mse_loss((wrapped.forward if outside else wrapped)(x.requires_grad_()), y).backward()
    return [x.grad, *grads(model)]


for name, options in {
    "reentrant": {"use_reentrant": True},
    "non_reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(create_selective_checkpoint_contexts, keep_products),
    },
}.items():
    CASES[f"{name}_checkpoint"] = partial(checkpointed, **options)
CASES["reentrant_checkpoint_of_a_model"] = lambda model, x, y: (
    F.mse_loss(checkpoint(model, x.requires_grad_(), use_reentrant=True), y).backward()
    or [x.grad, *grads(model)]
)
CASES["checkpoint_of_a_model"] = lambda model, x, y: (
    checkpoint(lambda x: model(x).square(), x, use_reentrant=False).mean().backward() or grads(model)
)


@case
def sparse(model, x, y):
    table = nn.Embedding.from_pretrained(x.clone(), freeze=False, sparse=True)
    for _ in range(2):
        loss_of(model, table(torch.tensor([1, 1, 3], device=x.device)), y[:3]).backward()
    return [table.weight.grad.to_dense()]


@case
def complex_weights(model, x, y):
    gain = torch.tensor([1 + 2j], requires_grad=True, device=x.device)
    for _ in range(2):
        (model(x) * gain.conj() - y).abs().mean().backward()
    return [torch.view_as_real(gain.grad.resolve_conj()), *grads(model)]


@case
def leaves_that_share_a_gradient(model, x, y):
    one, other = (torch.zeros(16, 4, requires_grad=True, device=x.device) for _ in range(2))
    loss_of(model, (one.view(64) + other.view(64)).view(16, 4) + x, y).backward()
    return [one.grad, other.grad]


@case
def fused_optimizer(model, x, y):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loss_of(model, x, y).backward()
    optimizer.step()
    return [optimizer.state[model[0].weight]["exp_avg"]]


@case
def torch_func(model, x, y):
    def loss(weights, row, target):
        return F.mse_loss(torch.func.functional_call(model, weights, row), target) * 1e-9

    per_row = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(dict(model.named_parameters()), x, y)
    _, pull_back = torch.func.vjp(lambda weight: (x @ weight.T).sum() * 1e-9, model[0].weight)
    return [*per_row.values(), *pull_back(torch.ones((), device=x.device))]


@case
def zero_gradient_op(model, x, y):
    (model(x).sgn().sum() + loss_of(model, x, y)).backward()
    return grads(model)


def check(name, device, **options):
    def run():
        return CASES[name](mlp().to(device), *(each.to(device) for each in regression()))

    expected = run()
    with amp_nb.amp("fp16", device=device, **options) as amp:
        got = run()
    assert len(got) == len(expected) > 0
    for one, other in zip(got, expected, strict=True):
        torch.testing.assert_close(one.float(), other, rtol=0.02, atol=0.02 * other.abs().max().item())
    assert amp.report.skipped_steps == 0
    assert name == "torch_func" or amp.report.loss_scale > 1


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("options", [{}, {"loss_scale": 256, "scope": "model"}], ids=["dynamic", "fixed"])
@pytest.mark.parametrize("name", CASES)
def test_true_gradients(name, options):
    if options and getattr(CASES[name], "func", None) in (through_linear, with_inner_pass):
        options = {**options, "loss_scale": 2**24}
    check(name, "cpu", **options)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("name", CASES)
def test_true_gradients_on_cuda(name):
    check(name, "cuda")


def test_hooks_on_one_tensor_are_given_one_object():
    seen = []
    with amp_nb.amp("fp16"):
        hidden = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
        for _ in range(2):
            hidden.register_hook(seen.append)
        hidden.float().sum().backward()
    assert seen[0] is seen[1] and seen[0].tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    "backward",
    [
        lambda slope, gradient: (slope * 1).mul_(gradient),
        lambda slope, gradient: slope.clone().mul_(gradient),
        lambda slope, gradient: (slope * 0).add_(gradient * slope),
        lambda slope, gradient: slope.mul_(gradient),
        lambda slope, gradient: torch.mul(slope, gradient, out=slope),
    ],
)
def test_a_function_that_writes_into_what_it_saved_keeps_small_gradients(backward):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(1 - x.tanh() ** 2)
            return x.tanh()

        @staticmethod
        def backward(ctx, gradient):
            return backward(*ctx.saved_tensors, gradient)

    class Layer(nn.Linear):
        def forward(self, x):
            return Tanh.apply(super().forward(x))

    model, x = Layer(8, 8), torch.randn(4, 8)
    (exact,) = torch.autograd.grad(model(x).sum() * 1e-8, model.weight)
    with amp_nb.amp("fp16", loss_scale=2**24, quiet=True):
        (model(x).sum() * 1e-8).backward()
    assert (model.weight.grad - exact).norm() < 0.01 * exact.norm()


def test_a_function_may_write_through_a_slice_of_what_it_saved():
    class FirstHalf(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.ones_like(x))
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            (mask,) = ctx.saved_tensors
            mask[:, 4:].zero_()
            return gradient * mask

    class Layer(nn.Linear):
        def forward(self, x):
            return FirstHalf.apply(super().forward(x))

    model = Layer(8, 8)
    with amp_nb.amp("fp16", quiet=True):
        model(torch.ones(1, 8)).sum().backward()
    assert model.bias.grad.tolist() == [1] * 4 + [0] * 4
