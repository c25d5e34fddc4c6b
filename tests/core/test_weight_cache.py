import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import amp_nb
from amp_nb.backends.cpu import CpuBackend
from tests.support import regression, train


class Measures(nn.Module):
    """Like a rotary embedding or a quantizer: it works under no_grad, perhaps with autocast off."""

    def __init__(self, switches_autocast_off):
        super().__init__()
        self.switches_autocast_off = switches_autocast_off

    def forward(self, x):
        if self.switches_autocast_off:
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                self.peak = x.abs().max()
        else:
            with torch.no_grad():
                self.peak = x.abs().max()
        return x


@pytest.mark.parametrize(("own_block", "options"), [(True, {}), (False, {"keep_fp32": "Measures"})])
def test_a_block_that_restores_the_cache_flag_leaves_no_stale_weights(own_block, options):
    torch.manual_seed(0)
    model = nn.Sequential(Measures(own_block), nn.Linear(4, 4))
    with amp_nb.amp("bf16", **options):
        assert train(model, *regression(), 240) < 0.01
        assert not torch.is_autocast_cache_enabled()


class WeightCasts(TorchDispatchMode):
    """Counts the casts of a model's matrices, and remembers the copies."""

    def __init__(self, model):
        super().__init__()
        self.weights, self.copies = {id(x) for x in model.parameters() if x.dim() == 2}, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten._to_copy.default and id(args[0]) in self.weights:
            self.copies.append(weakref.ref(result.untyped_storage()))
        return result

    def alive(self):
        return sum(each() is not None for each in self.copies)


class Cache:
    """Marks a call as one of a text's."""


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layer = nn.Embedding(8, 4), nn.Linear(4, 4, bias=False)

    def forward(self, tokens, cache=None, midway=None):
        x = self.layer(self.embed(tokens))
        if midway is not None:
            midway()
        return self.layer(x)


TOKENS = torch.tensor([[1, 2, 3, 4, 5, 6]])


def test_generate_casts_each_weight_once_and_frees_the_copies():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).eval()
    with amp_nb.amp("bf16"), WeightCasts(model) as casts:
        model.generate(TOKENS, min_new_tokens=5, max_new_tokens=5, do_sample=False)
        assert len(casts.copies) == sum(isinstance(each, nn.Linear) for each in model.modules())
        assert not casts.alive()


def test_copies_are_kept_only_while_a_text_grows():
    model = Decoder()
    with amp_nb.amp("bf16"), WeightCasts(model) as casts, torch.no_grad():
        for length in (1, 2, 3, 4, 4, 4):
            model(TOKENS[:, :length])
        assert (len(casts.copies), casts.alive()) == (2 + 1, 1)
        for _ in range(3):  # an evaluation, or a teacher's calls
            model(TOKENS)
            assert not casts.alive()


def test_no_copies_are_kept_where_memory_is_short(monkeypatch):
    monkeypatch.setattr(CpuBackend, "memory_capacity", lambda self: self.memory_now())
    model, cache = Decoder(), Cache()
    monkeypatch.setattr(CpuBackend, "memory_now", lambda self: 2**30)
    with amp_nb.amp("bf16", device="cpu"), WeightCasts(model) as casts, torch.no_grad():
        model(TOKENS, cache)
        assert not casts.alive()


def fused_step(layer):
    layer.weight.grad = layer.weight.detach().clone()
    return torch.optim.SGD([layer.weight], lr=1.0, fused=True).step


def under_no_grad(layer):
    return torch.no_grad()(lambda: layer.weight.zero_())


# Each prepares a function that zeroes the layer's weight.
CHANGES = {
    "data": lambda layer: lambda: layer.weight.data.zero_(),
    "data of a view": lambda layer: lambda: layer.weight[:].data.zero_(),
    "data of a state dict": lambda layer: lambda: layer.state_dict()["weight"].data.zero_(),
    "new data": lambda layer: lambda: setattr(layer.weight, "data", torch.zeros(4, 4)),
    "an earlier alias": lambda layer: layer.weight.data.zero_,
    "in place": under_no_grad,
    "load_state_dict": lambda layer: lambda: layer.load_state_dict({"weight": torch.zeros(4, 4)}),
}
BETWEEN_CALLS = {
    "a fused optimizer": fused_step,
    "an array": lambda layer: lambda: layer.weight.detach().numpy().fill(0),
    "an earlier array": lambda layer: partial(layer.weight.detach().numpy().fill, 0),
}


@pytest.mark.parametrize("change", [*CHANGES, *BETWEEN_CALLS])
def test_a_weight_that_changes_between_two_tokens_is_seen(change):
    model, cache = Decoder(), Cache()
    zero = (CHANGES | BETWEEN_CALLS)[change](model.layer)
    with amp_nb.amp("bf16"), torch.no_grad():
        assert model(TOKENS, cache).any()
        assert model(TOKENS, cache).any()
        zero()
        assert not model(TOKENS, cache).any()


@pytest.mark.parametrize("builds_graph", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_weight_that_changes_in_mid_pass_is_seen(change, builds_graph):
    model, cache = Decoder(), Cache()
    zero = CHANGES[change](model.layer)
    with amp_nb.amp("bf16"), torch.set_grad_enabled(builds_graph):
        assert model(TOKENS, cache).any()
        assert not model(TOKENS, cache, zero).any()


def test_a_weight_that_changes_in_an_unrolled_sequence_is_seen():
    layer = nn.Linear(4, 4, bias=False)
    with amp_nb.amp("bf16"):
        state = layer(layer(torch.ones(4)))
        layer.weight.data.zero_()
        assert not layer(state).any()


def test_a_gradient_that_is_taken_while_decoding_reaches_the_weights():
    model, cache, found = Decoder(), Cache(), []

    def differentiate():
        with torch.enable_grad():
            found.extend(torch.autograd.grad(model.layer(torch.ones(4)).sum(), model.layer.weight))

    with amp_nb.amp("bf16", check=False), torch.no_grad():
        model(TOKENS, cache)
        model(TOKENS, cache, differentiate)
    assert found[0].all()


def test_data_still_works_in_compiled_code_and_under_a_mode():
    class Seen(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    x, seen, getter = torch.ones(2), [], torch.Tensor.data.__get__
    with amp_nb.amp("bf16"):
        assert torch.compile(lambda x: x.data + 1, backend="eager", fullgraph=True)(x).sum() == 4
        with Seen():
            assert x.data is not None
    assert seen == [getter]
