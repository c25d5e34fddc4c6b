import collections
import dataclasses
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import amp_nb
from tests.support import DTYPES, codes, mlp, regression, train

A = torch.ones(2, 2)
both = pytest.mark.parametrize("precision", DTYPES)


def product_dtype():
    return (A @ A).dtype


@both
def test_the_body_is_cast_and_nothing_after_it(precision):
    with amp_nb.amp(precision):
        assert product_dtype() == DTYPES[precision]
        assert (A @ A).numpy().tolist() == [[2, 2], [2, 2]]
    assert product_dtype() == torch.float32
    assert amp_nb.last_report().precision == precision


@both
def test_backward_and_steps_are_not_cast_but_closures_are(precision):
    seen = {}

    class Watching(torch.optim.SGD):
        def step(self, closure):
            closure()
            seen["step"] = product_dtype()

    def closure():
        seen["closure"] = product_dtype()
        model(x).sum().backward()

    model, (x, _) = mlp(), regression()
    model[0].weight.register_hook(lambda grad: seen.update(backward=product_dtype()))
    with amp_nb.amp(precision, scope="cell"):
        Watching(model.parameters()).step(closure)
        seen["after"] = product_dtype()
    half = DTYPES[precision]
    assert seen == {"closure": half, "backward": torch.float32, "step": torch.float32, "after": half}


def test_casting_resumes_after_a_step_that_raised():
    class Broken(torch.optim.SGD):
        def step(self):
            raise ValueError

    model, (x, _) = mlp(), regression()
    with amp_nb.amp("bf16", outputs="raw"):
        with pytest.raises(ValueError):
            Broken(model.parameters()).step()
        assert model(x).dtype == torch.bfloat16


class Products(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.full((2, 2), 1.001) @ A


@pytest.mark.parametrize("workers", [0, 1])
def test_data_loading_is_not_cast(workers):
    with amp_nb.amp("bf16"):
        batches = [(batch, product_dtype()) for batch in DataLoader(Products(), num_workers=workers)]
    assert [(batch.dtype, dtype) for batch, dtype in batches] == [(torch.float32, torch.bfloat16)] * 2


def test_a_transform_called_in_the_loop_is_not_cast():
    image, turn = torch.rand(1, 40, 40), v2.RandomRotation((20, 20), v2.InterpolationMode.BILINEAR)
    with amp_nb.amp("bf16"):
        turned = turn(image)
    assert torch.equal(turned, turn(image))


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    logits: torch.Tensor


class Holder:
    def __init__(self, value):
        self.value = value


CONTAINERS = {
    "tuple": (lambda t: (1, t), lambda out: out[1]),
    "nested": (lambda t: {"a": [None, (t,)]}, lambda out: out["a"][1][0]),
    "namedtuple": (lambda t: Pair("x", t), lambda out: out.second),
    "ordered": (lambda t: collections.OrderedDict(out=t), lambda out: out["out"]),
    "dataclass": (Record, lambda out: out.logits),
    "namespace": (lambda t: types.SimpleNamespace(parts=[t]), lambda out: out.parts[0]),
    "object": (Holder, lambda out: out.value),
    "torch.max": (lambda t: t.max(0), lambda out: out.values),
    "distribution": (lambda t: torch.distributions.Normal(t, 1.0), lambda out: out.mean),
    "packed": (lambda t: nn.utils.rnn.pack_sequence([t]), lambda out: out.data),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_an_outermost_call_returns_fp32_in_any_container(name):
    pack, unpack = CONTAINERS[name]

    class Packing(nn.Linear):
        def forward(self, x):
            return pack(super().forward(x))

    with amp_nb.amp("bf16"):
        output = Packing(2, 2)(A)
    assert type(output) is type(pack(A))
    assert unpack(output).dtype == torch.float32
    assert unpack(output).requires_grad


def test_scope_and_outputs():
    model, (x, _) = mlp(), regression()
    with amp_nb.amp("bf16", scope="model", outputs="raw"):
        assert (product_dtype(), model(x).dtype) == (torch.float32, torch.bfloat16)


def test_the_users_own_autocast_block_wins():
    model, (x, _) = mlp(), regression()
    with amp_nb.amp("bf16"), torch.autocast("cpu", enabled=False):
        inside = model(x)
    assert torch.equal(inside, model(x))


@both
def test_a_worker_thread_is_cast_and_an_older_thread_is_not(precision):
    model, (x, _) = mlp(), regression()
    with ThreadPoolExecutor(1) as older:
        older.submit(threading.get_ident).result()
        with amp_nb.amp(precision, outputs="raw"), ThreadPoolExecutor(1) as pool:
            assert pool.submit(model, x).result().dtype == DTYPES[precision]
            assert older.submit(model, x).result().dtype == torch.float32
            assert older.submit(model, x.to(DTYPES[precision])).result().dtype == DTYPES[precision]


def test_an_older_thread_trains_its_own_model_unseen_and_may_finish_the_cells_step():
    other, plain, model, (x, y) = mlp(), mlp(), mlp(), regression()
    train(plain, x, y, 3)
    with ThreadPoolExecutor(1) as older:
        older.submit(threading.get_ident).result()
        with amp_nb.amp("fp16", loss_scale=2.0**12) as run:
            train(model, x, y, 2)
            older.submit(train, other, x, y, 3).result()
            assert run.report.steps == 2
            model.zero_grad()
            older.submit((2.0**-22 * (model(x) - y).square().mean()).backward).result()
    assert all(map(torch.equal, other.parameters(), plain.parameters()))
    assert model[0].weight.grad.all()  # fp16 would round these to zero without the loss scale


CHANGES = {
    "no_grad": lambda layer: torch.no_grad()(layer.weight.mul_)(2),
    ".data": lambda layer: layer.weight.data.mul_(2),
    "load_state_dict": lambda layer: layer.load_state_dict({"weight": 2 * layer.weight.data}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_never_stale(change):
    encoder, layer = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
    with amp_nb.amp("bf16"):
        for _ in range(3):
            before = layer(layer(encoder(A)))
            CHANGES[change](layer)
            assert torch.equal(layer(layer(encoder(A))), 4 * before)


def test_a_no_grad_pass_inside_forward_loses_no_gradient():
    class Peeks(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                target = super().forward(x)
            return super().forward(x) - target / 2

    model = Peeks(2, 2)
    with amp_nb.amp("bf16"):
        model(A).sum().backward()
    assert model.weight.grad is not None


@pytest.mark.parametrize("inside_a_model", [True, False])
def test_a_reused_layer_is_cast_a_few_times_not_each_time(inside_a_model):
    cell, embed = nn.Linear(64, 64), nn.Embedding(3, 64)

    class Unrolled(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.embed = cell, embed

        def forward(self, state):
            for _ in range(30):
                state = cell(state + embed(torch.tensor([1])))
            return state

    with amp_nb.amp("bf16") as run:
        (Unrolled() if inside_a_model else Unrolled().forward)(state := torch.zeros(1, 64))
        result = (Unrolled() if inside_a_model else Unrolled().forward)(state)
    nodes = amp_nb.compat.autograd.walk([result.grad_fn]).nodes
    casts = [
        n
        for n in nodes
        if any(getattr(child, "variable", None) is cell.weight for child, _ in n.next_functions)
    ]
    assert 1 <= len(casts) <= 2
    assert run.report.precision == "bf16"


def test_precision_changes_between_runs_on_one_model():
    model, (x, y) = mlp(), regression()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    losses = []
    for precision, dtype in [("bf16", "bfloat16"), ("fp32", "float32"), ("fp16", "float16")]:
        with amp_nb.amp(precision) as run:
            losses.append(train(model, x, y, 10, optimizer))
        assert {module.dtype for module in run.report.modules} == {dtype}
    assert losses == sorted(losses, reverse=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.torchscript
def test_torchscript_compiles_inside_a_run():
    def labelled(a: torch.Tensor):
        with torch.autograd.profiler.record_function("mine"), torch.no_grad():
            return a + 1

    with amp_nb.amp("bf16"):
        assert torch.equal(torch.jit.script(labelled)(A), A + 1)


def test_a_nested_run_wins_and_then_hands_back():
    with amp_nb.amp("bf16"):
        with amp_nb.amp("fp32"):
            assert product_dtype() == torch.float32
        with amp_nb.amp("fp16"):
            assert product_dtype() == torch.float16
        assert product_dtype() == torch.bfloat16


@pytest.mark.parametrize(
    ("body", "advice"),
    [(lambda: A + A, "only matrix products"), (lambda: mlp().double()(torch.ones(4).double()), "float64")],
)
def test_it_says_when_nothing_was_cast(body, advice):
    with amp_nb.amp("bf16") as run:
        body()
    (finding,) = (each for each in run.report.findings if each.code == "nothing-cast")
    assert advice in finding.message


def test_a_backward_left_outside_an_fp16_block_is_noted():
    with amp_nb.amp("fp16") as run:
        F.mse_loss(mlp()(torch.ones(4)), torch.ones(1))
    assert "backward-outside" in codes(run.report)


@both
def test_results_written_into_a_given_dict_come_back_in_fp32(precision):
    class Encoder(nn.Linear):
        def forward(self, features):
            features["embedding"] = super().forward(features["x"])
            return features

    features = {"x": A}
    with amp_nb.amp(precision):
        assert Encoder(2, 2)(features) is features
    assert features["embedding"].dtype == torch.float32


def test_a_model_that_no_variable_holds_is_listed_once():
    for order in (1, -1):
        held = [nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.ReLU())]
        with amp_nb.amp("bf16") as run:
            for index in (0, 1)[::order]:
                (held[0], held[0][0])[index](A)
        assert [(each.name, each.depth) for each in run.report.modules] == [
            ("", 0),
            ("0", 1),
            ("0.0", 2),
            ("1", 1),
        ]


def test_a_subclass_finds_its_handler_for_numpy():
    handlers = {torch.Tensor.numpy: lambda: "handled"}

    class Handling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function in handlers:
                return handlers[function]()
            return super().__torch_function__(function, types, args, kwargs)

    tensor = torch.ones(2).as_subclass(Handling)
    with amp_nb.amp("bf16", quiet=True):
        assert tensor.numpy() == "handled"


def test_a_hook_can_hand_an_activation_to_numpy():
    model, seen = mlp(), []
    model[0].register_forward_hook(lambda module, args, output: seen.append(output.detach()))
    model[2].register_forward_hook(lambda module, args, output: seen.append(output.detach().numpy()))
    with amp_nb.amp("bf16", quiet=True):
        for _ in range(2):
            model(torch.ones(4))
        assert seen[3].dtype == seen[2].numpy().dtype == seen[2].__array__().dtype == "float32"
