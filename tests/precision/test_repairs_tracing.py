"""Repairs under torch's tracers and transforms, and on the dispatch keys of other devices."""

import contextlib
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from amp_nb.precision.repairs import repaired


@contextlib.contextmanager
def repairs(device="cpu"):
    fired = set()
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, torch.float16)
    torch.set_autocast_cache_enabled(False)
    try:
        with repaired(device, torch.float16, lambda op, what: fired.add(op)):
            yield fired
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])
        torch.set_autocast_cache_enabled(True)


def awkward(weight, x):
    scores = F.linear(x, weight)
    scores = scores.masked_fill(x > 0.5, -1e9)
    scores[0] = -1e9
    total = torch.zeros_like(x).index_add(0, torch.zeros(len(x), dtype=torch.long), scores.softmax(-1))
    confident = (F.linear(x, weight) * 0 + F.linear(torch.ones_like(x), weight)).sigmoid()
    return (total * x).sum() + F.binary_cross_entropy(confident, torch.zeros_like(x))


@pytest.fixture
def inputs():
    return torch.full((2, 2), 5.0, requires_grad=True), torch.tensor([[0.25, 1.0], [0.5, -0.25]])


def assert_as_fp32(loss, gradient, inputs):
    expected = awkward(*inputs)
    torch.testing.assert_close(loss, expected, rtol=0.01, atol=0.01)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, inputs[0])[0], rtol=0.02, atol=0.02)


def test_func_transforms(inputs):
    weight, x = inputs
    with repairs():
        gradients, losses = torch.vmap(torch.func.grad_and_value(awkward), (None, 0))(weight, x[None])
    assert_as_fp32(losses[0], gradients[0], inputs)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compile_in_one_graph(backend, inputs):
    torch.compiler.reset()
    tag = torch.compiler.config.cache_key_tag
    with repairs() as fired:
        loss = torch.compile(awkward, backend=backend, fullgraph=True)(*inputs)
        assert torch.compiler.config.cache_key_tag != tag
    assert torch.compiler.config.cache_key_tag == tag
    assert_as_fp32(loss, torch.autograd.grad(loss, inputs[0])[0], inputs)
    assert {"masked_fill", "index_add", "sigmoid"} <= fired


def test_compile_shares_its_cache_when_nothing_is_repaired():
    torch.compiler.reset()
    tag = torch.compiler.config.cache_key_tag
    with repairs() as fired:
        torch.compile(lambda x: (x @ x).masked_fill(x > 0, -1e4), backend="aot_eager")(torch.ones(2, 2))
        assert torch.compiler.config.cache_key_tag == tag
    assert not fired


def test_kernels_that_run_between_graphs_are_not_compiled():
    torch.compiler.reset()
    files = set()

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return x.lerp(x.half(), 0.5)

    def step(x):
        return eager(x * 2) + 1

    def backend(graph, example):
        files.update(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    with repairs():
        torch.compile(step, backend=backend)(torch.ones(2, 2))
    assert files and not any("amp_nb/precision" in file for file in files)


@pytest.mark.torchscript
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript(how):
    def mix(x: torch.Tensor, y: torch.Tensor):
        return x.clone().lerp_(y, 0.5).dot(y.sigmoid().masked_fill(x > 1, -1e9))

    x, y = torch.ones(2), torch.zeros(2).half()
    with repairs(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deprecated")
        function = torch.jit.script(mix) if how == "script" else torch.jit.trace(mix, (x, y))
        assert [function(x, y).item() for _ in range(3)] == [0.5] * 3


def test_tensor_subclasses_and_modes():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(2).half().as_subclass(Tagged)
    with repairs(), torch.device("cpu"):
        x[0] = -1e9
        result = x.masked_fill(x > 0, -1e9) + torch.full((2,), 1e9, dtype=torch.float16)
    assert type(result) is Tagged and result.tolist() == [0, 0]


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_the_keys_of_other_devices(device):
    mode = FakeTensorMode()

    def fake(dtype):
        return FakeTensor(mode, torch.empty(3, dtype=dtype, device="meta"), torch.device(device, 0))

    half, single, index = fake(torch.float16), fake(torch.float32), fake(torch.int64)
    with repairs(device) as fired:
        assert F.binary_cross_entropy(half.sigmoid(), single).dtype == torch.float32
        assert single.index_add_(0, index, half).dtype == torch.float32
        assert half.lerp(single, 0.5).dtype == torch.float32
        assert half.masked_fill(fake(torch.bool), -1e9).dtype == torch.float16
    assert {"index_add_", "lerp", "masked_fill"} <= fired
    if device == "cuda":
        assert "binary_cross_entropy" in fired
        with repairs("mps"), pytest.raises(RuntimeError, match="unsafe to autocast"):
            torch.set_autocast_enabled("cuda", True)
            try:
                F.binary_cross_entropy(half, single)
            finally:
                torch.set_autocast_enabled("cuda", False)


def run_python(source, **environment):
    done = subprocess.run(
        [sys.executable, "-c", source], env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


ON_XLA = """
import torch, torch_xla, torch_xla.debug.metrics as metrics
import torch.nn.functional as F
from amp_nb.precision.repairs import repaired

device, fired = torch_xla.device(), set()
weight, x = torch.full((1, 1), 10.0, device=device, requires_grad=True), torch.ones(2, 1, device=device)
with repaired("xla", torch.bfloat16, lambda op, what: fired.add(op)), torch.autocast("xla", torch.bfloat16):
    logits = F.linear(x, weight)
    loss = F.binary_cross_entropy(logits.sigmoid().float().squeeze(1), torch.zeros(2, device=device))
    total = torch.zeros(2, 1, device=device).index_add_(0, torch.tensor([0, 0], device=device), logits)
    masked = logits.masked_fill(x > 0, torch.finfo(torch.float32).min)
    chosen = torch.where(x > 0, torch.tensor(torch.finfo(torch.float32).min, device=device), logits)
    filled = torch.full((2,), 3.0, device=device)
assert not metrics.counter_value("UncachedCompile"), "a repair read a tensor"
loss.backward()
assert abs(loss.item() - 10) < 0.01 and abs(weight.grad.item() - 1) < 0.01, (loss, weight.grad)
assert total.tolist() == [[20], [0]] and filled.tolist() == [3, 3]
assert masked.isfinite().all() and chosen.isfinite().all()
assert {"sigmoid", "index_add_", "masked_fill"} <= fired, fired
"""


@pytest.mark.xla
@pytest.mark.xla
def test_xla():
    assert "Overriding" not in run_python(ON_XLA, PJRT_DEVICE="CPU").stderr


FIRST_USE = """
import torch
from amp_nb.precision.repairs import repaired
for device in ("cuda", "cpu", "cpu"):
    with repaired(device, torch.float16, print):
        pass
"""


def test_the_first_use_prints_nothing():
    done = run_python(FIRST_USE)
    assert (done.stdout, done.stderr) == ("", "")
