"""What only a CUDA device can show."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_nb
from tests.support import Kernel, mlp, regression, same_bits, train, weights

pytestmark = pytest.mark.gpu


def on_gpu():
    return mlp().cuda(), *(each.cuda() for each in regression())


@contextlib.contextmanager
def counted_syncs():
    with pytest.warns() as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            torch.ones(1, device="cuda").item()
            yield (syncs := [])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs += [each for each in seen if "called a synchronizing" in str(each.message)][1:]


@pytest.mark.parametrize(
    ("precision", "passes", "per_step"), [("bf16", 1, 0), ("fp16", 1, 1), ("fp16", 4, 1)]
)
def test_syncs_per_step(precision, passes, per_step):
    model, x, y = on_gpu()
    optimizer = torch.optim.AdamW(model.parameters())

    def steps(count):
        for _ in range(count):
            for _ in range(passes):
                F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    with amp_nb.amp(precision, device="cuda") as run:
        steps(105)  # past the check of call 100, and short of that of call 1,000
        with counted_syncs() as syncs:
            steps(140)
    assert len(syncs) == 140 * per_step, [f"{each.filename}:{each.lineno}" for each in syncs[:5]]
    assert (run.report.steps, run.report.losses[-1][0]) == (245, 245)


@pytest.mark.real_gpu("real timing")
def test_steps_are_timed_on_the_device():
    model, x, y = on_gpu()
    optimizer = torch.optim.SGD(model.parameters())
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with amp_nb.amp("bf16", device="cuda") as run:
        for _ in range(8):
            start.record()
            torch.cuda._sleep(50_000_000)
            end.record()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    assert run.report.step_ms > 0.8 * start.elapsed_time(end)


def test_memory_is_the_devices_peak():
    with amp_nb.amp("fp16", device="cuda") as run:
        torch.empty(2**26, dtype=torch.uint8, device="cuda")
        train(*on_gpu(), 8)
    assert run.report.memory_bytes == torch.cuda.max_memory_allocated() >= 2**26


def test_ops_show_cudas_policy():
    model = nn.Sequential(nn.Linear(64, 100), nn.LayerNorm(100), nn.Linear(100, 8), nn.Softmax(1)).cuda()
    with amp_nb.amp("fp16", device="cuda") as run:
        train(model, torch.randn(16, 64).cuda(), torch.rand(16, 8).cuda(), 3)
    actions = {each.op: each.action for each in run.report.ops if each.phase == "forward"}
    assert (actions["addmm"], actions["native_layer_norm"], actions["_softmax"]) == (
        "lowered",
        *["kept in fp32"] * 2,
    )
    assert any(each.op == "mm" and each.phase == "backward" for each in run.report.ops)


@pytest.mark.real_gpu("CUDA graphs")
def test_a_captured_graph_is_left_alone():
    model, x, y = on_gpu()
    optimizer, graph = torch.optim.SGD(model.parameters(), lr=0.1), torch.cuda.CUDAGraph()
    with amp_nb.amp("bf16", device="cuda"):
        with torch.cuda.stream(torch.cuda.Stream()):
            first = train(model, x, y, 3, optimizer)
        torch.cuda.synchronize()
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
        for _ in range(30):
            graph.replay()
    assert loss.item() < first / 2


def test_compare_keeps_its_snapshot_off_the_gpu():
    model = nn.Sequential(nn.Linear(4, 2048), nn.Dropout(), nn.Linear(2048, 2048), nn.Linear(2048, 1)).cuda()
    x, y = (each.cuda() for each in regression())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with amp_nb.amp("fp32", device="cuda") as alone:
        train(model, x, y, 6, optimizer)
    before = {name: value.cpu() for name, value in weights(model).items()}, torch.cuda.get_rng_state()
    result = amp_nb.compare(lambda: train(model, x, y, 99, optimizer), device="cuda", steps=6)
    assert result.runs[0].memory_bytes < alone.report.memory_bytes + 2**20
    assert same_bits({name: value.cpu() for name, value in weights(model).items()}, before[0])
    assert torch.equal(torch.cuda.get_rng_state(), before[1])


def test_detection_leaves_cudas_flags_open():
    with Kernel() as kernel:
        kernel.ok("import amp_nb, torch\n%load_ext amp_nb\n%amp info")
        kernel.ok("%%amp --env CUDA_LAUNCH_BLOCKING=1\npass")
        assert kernel.get("torch.cuda.is_initialized()") is False
        assert kernel.get("amp_nb.detect().capability") == torch.cuda.get_device_capability()
        kernel.ok("%env CUDA_VISIBLE_DEVICES=")
        assert kernel.get("torch.cuda.is_available()") is False


@pytest.mark.real_gpu("a second GPU")
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_time_and_memory_follow_a_model_on_another_gpu():
    model, x, y = (each.to("cuda:1") for each in on_gpu())
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with amp_nb.amp("fp16", device="cuda") as run:
        for _ in range(8):
            with torch.cuda.device(1):
                start.record()
                torch.cuda._sleep(50_000_000)
                end.record()
            F.mse_loss(model(x), y).backward()
    assert run.report.step_ms > 0.8 * start.elapsed_time(end)
    assert run.report.memory_bytes == torch.cuda.max_memory_allocated(1)


@pytest.mark.real_gpu("fp8 kernels")
@pytest.mark.parametrize("compile", [False, True])
def test_fp8_agrees_with_its_preview(compile):
    pytest.importorskip("torchao.float8")
    if amp_nb.detect("cuda").support("fp8") != "native":
        pytest.skip("needs capability 8.9")
    model, x, y = mlp(1024, 1024).cuda(), *(each.cuda() for each in regression(rows=101, inputs=1024))
    gradients = []
    for options in ({"emulate": True}, {"compile": compile}):
        with amp_nb.amp("fp8", device="cuda", **options) as run:
            train(model, x, y, 3, torch.optim.SGD(model.parameters(), lr=0))
        gradients.append(model[0].weight.grad.clone())
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()
    assert (run.report.precision, run.report.details["fp8"]["layers"]) == ("fp8", ["model.0"])


def test_where_bf16_is_emulated_a_bf16_checkpoint_computes_in_fp16():
    if amp_nb.detect("cuda").native != ("fp16",):
        pytest.skip("needs a GPU like the T4")
    model, x, _ = (each.bfloat16() for each in on_gpu())
    before = weights(model.requires_grad_(False))
    with amp_nb.amp("auto", device="cuda") as run:
        model(x)
    assert {each.dtype for each in run.report.modules if each.type == "Linear"} == {"float16"}
    assert same_bits(weights(model), before)


def test_a_kernel_picks_the_gpu_and_loading_starts_nothing():
    with Kernel() as kernel:
        kernel.ok("import amp_nb, torch\n%load_ext amp_nb")
        assert kernel.get("torch.cuda.is_initialized()") is False
        kernel.ok("%%amp\nd = amp_nb.device()\ntorch.nn.Linear(8, 8).to(d)(torch.ones(8, device=d))")
        expected = (*amp_nb.detect("cuda").native, "fp32")[0]
        assert (kernel.report()["precision"], kernel.report()["device"]) == (expected, "cuda")
        assert "Restart" in kernel.run("%%amp --env CUDA_LAUNCH_BLOCKING=1\n1").stderr
        assert "sits idle" in kernel.ok("%%amp\ntorch.nn.Linear(8, 8)(torch.ones(8));").text
