"""Unedited loops on real torch_xla, on XLA:CPU. One kernel serves all, and a compile costs half a second."""

import json
import pickle
import re

import numpy as np
import pytest

from tests.compat.inventory import xla_names
from tests.support import ROOT, Kernel

pytestmark = pytest.mark.xla

SET_UP = """
%load_ext amp_nb
%amp --device xla
import amp_nb, os, torch
import torch.nn.functional as F
from torch import nn
from tests.support import torch_state
device = amp_nb.device()
import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.debug import metrics
%amp auto

torch.manual_seed(1)
X = torch.randn(240, 4)
Y = (X[:, :1] - X[:, 1:2]).repeat(1, 4)
data = list(zip(X.split(8), Y.split(8)))

def build(optimizer=torch.optim.SGD, *layers):
    global model, opt
    torch.manual_seed(0)
    model = nn.Sequential(*layers, nn.Linear(4, 4))
    for layer in layers:
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    model.to(device)
    opt = optimizer(model.parameters(), lr=0.05 if optimizer is not torch.optim.SGD else 0.2)
    torch_xla.sync()
    xm.set_rng_state(7)
    metrics.clear_all()

def loss_of(x, y):
    return F.mse_loss(model(x.to(device)), y.to(device))

def weights():
    return [weight.tolist() for weight in model.parameters()]

def count(*names):
    return sum(metrics.counter_value(name) or 0 for name in names)

def launches():
    return count("UncachedCompile", "CachedCompile")
"""
LOOP = """
for x, y in data:
    opt.zero_grad()
    loss = loss_of(x, y)
    loss.backward()
    opt.step()
    last = loss.item()
"""
BY_HAND = """
for x, y in data:
    opt.zero_grad()
    with torch.autocast("xla", dtype=torch.bfloat16):
        loss = F.mse_loss(model(x.to(device)).float(), y.to(device))
    loss.backward()
    opt.step()
    torch_xla.sync()
    last = loss.item()
"""
LAYERS = "nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.2)"


@pytest.fixture(scope="module")
def xla():
    with Kernel(env={"PJRT_DEVICE": "CPU", "CUDA_VISIBLE_DEVICES": ""}) as kernel:
        kernel.ok(SET_UP)
        yield kernel


def run(kernel, cell, line="", build="", check=False):
    """Without the fp32 check unless asked, as its graphs would be among `launches()`."""
    kernel.ok(f"build({build})")
    kernel.ok(f"%%amp {line} {'--check' if check else '--no-check'}\n{cell}")
    return kernel.report()


def findings(report):
    return {finding["code"]: finding["message"] for finding in report["findings"]}


@pytest.fixture(scope="module")
def adamw(xla):
    xla.ok("state_before = torch_state()")
    report = run(xla, LOOP, build=f"torch.optim.AdamW, {LAYERS}")
    seen = xla.get("dict(weights=weights(), launches=launches(), last=last)")
    changed = xla.get("[name for name, value in torch_state().items() if value != state_before.get(name)]")
    return {**seen, "report": report, "changed": changed, "view": xla.ok("%amp hlo").frames[-1]}


def test_a_plain_loop_runs_one_graph_a_step_in_bf16(adamw):
    report = adamw["report"]
    assert (report["precision"], report["device"], report["steps"]) == ("bf16", "xla", 30)
    assert (report["compiles"], adamw["launches"]) == (2, 30)
    assert report["loss_scale"] is None
    assert report["findings"] == []
    assert report["details"]["facts"]["matmul precision"].startswith("default")
    assert report["loss"] == adamw["last"]
    assert len(report["losses"]) == 30


def test_weights_are_those_of_a_hand_written_loop(xla, adamw):
    xla.ok(f"build(torch.optim.AdamW, {LAYERS})\n{BY_HAND}")
    assert xla.get("weights()") == adamw["weights"]


def test_the_check_adds_few_graphs_and_changes_nothing(xla):
    def trained(check):
        # A draw before the model's call moves the running seed, which the check must not write back.
        noisy = "loss = F.mse_loss(model(x.to(device) + torch.rand(8, 4, device=device)), y.to(device))"
        cell = LOOP.replace("loss = loss_of(x, y)", noisy)
        report = run(xla, cell, build=f"torch.optim.SGD, {LAYERS}", check=check)
        state = xla.get("[each.tolist() for each in model.state_dict().values()]")
        return report, state, xla.get("launches()"), xla.get("count('UncachedCompile')")

    plain, plain_state, plain_launches, _ = trained(check=False)
    report, state, launches, compiles = trained(check=True)
    assert report["check"]["status"] == "passed", report["check"]
    assert state == plain_state and report["details"]["hlo"] == plain["details"]["hlo"]
    assert report["findings"] == [] and report["compiles"] <= 1  # its first step also puts the buffers back
    assert 0 < launches - plain_launches <= 6
    assert compiles > report["compiles"]


def test_the_check_cures_a_model(xla):
    xla.ok("from tests.support import fragile_models as fragile")
    xla.ok(
        "glue, x = (each.to(device) for each in fragile.glued(fragile.many_small_steps))\nexact = glue(x).cpu()"
    )
    xla.ok("%%amp\nwith torch.no_grad():\n    output = glue(x)")
    assert xla.report()["check"]["status"] == "cured", xla.report()["check"]
    assert xla.get("((output.cpu() - exact).norm() / exact.norm()).item()") < 0.02
    xla.ok("del glue, x, output")


def test_the_rule_holds_and_a_replay_leaves_the_statistics_alone(xla):
    xla.ok("from tests.support import fragile_models as fragile")
    xla.ok("glue, x = fragile.glued(fragile.cancellation)\nglue = nn.Sequential(nn.BatchNorm1d(6), glue)")
    xla.ok("import copy\ntwin = copy.deepcopy(glue)\nexact = twin(x)")
    xla.ok("%%amp\nwith torch.no_grad():\n    output = glue.to(device)(x.to(device))")
    report = xla.report()
    assert (report["check"]["status"], report["protected"][0]["module"]) == ("passed", "1")
    assert xla.get("bool(fragile.is_close(output.cpu(), exact, 0.02))")
    assert xla.get("torch.allclose(glue[0].running_mean.cpu(), twin[0].running_mean)")
    assert xla.get("glue[0].num_batches_tracked.item()") == 1
    xla.ok("del glue, x, output")


def test_steps_that_compile_are_not_timed(adamw):
    assert [step for step, _ in adamw["report"]["step_times"]] == list(range(3, 31))


def test_nothing_stays_patched(xla, adamw):
    assert adamw["changed"] == []
    assert xla.get("(torch.is_autocast_enabled('xla'), torch_xla._XLAC._get_ir_debug())") == (False, False)
    assert xla.get("type(torch_xla._XLAC._xla_step_marker).__name__") == "builtin_function_or_method"
    assert xla.get("[name for name in os.environ if 'BF16' in name]") == []


def test_the_hlo_maps_ops_to_modules(adamw):
    report = adamw["report"]
    assert set(re.findall(r"= (\w+)\S* dot\(", report["hlo"])) == {"bf16"}
    assert " sqrt(" in report["hlo"]  # the optimizer's part of the step
    rows = {(row["module"], row["op"]): row for row in report["details"]["hlo"]["forward"]}
    for place, dtype, rule in [
        (("model.0", "addmm"), "bfloat16", "bf16"),
        (("model.1", "native_batch_norm"), "float32", "fp32"),
        (("model.2", "relu"), "bfloat16", "bf16"),
    ]:
        assert (rows[place]["dtypes"], rows[place]["rule"]) == ([dtype], rule)
    assert re.search(r"model\.4 +Linear +addmm +bfloat16 +lower to bf16", adamw["view"]["text/plain"])
    assert "HloModule" in adamw["view"]["text/html"]


def test_the_views_autocast_rules_are_torch_xlas(xla):
    xla.ok("""
from amp_nb.backends.xla import torch_xla_api
from amp_nb.xla import hlo_text
def rules(dtype):
    a = torch.ones(2, 2, dtype=dtype).to(device)
    b, image, labels = a[None], a[None, None], torch.zeros(2, 2, dtype=torch.long).to(device)
    with torch.autocast("xla"), torch_xla_api.named_ops("m"):
        results = [
            F.linear(a, a, a[0]), torch.mm(a, a), torch.bmm(b, b), torch.baddbmm(b, b, b), F.conv2d(image, image),
            torch.einsum("ij,jk->ik", a, a), a.relu(), F.prelu(a, a[0]), F.max_pool2d(image, 2), a.softmax(0),
            a.log_softmax(0), F.nll_loss(a, labels[0]), F.mse_loss(a, a), F.binary_cross_entropy(a, a), a.prod(),
            F.nll_loss(image, labels[None]), F.batch_norm(a, None, None, training=True), torch.cat([a, a]),
            torch.stack([a, a]), a.exp(), a.sum(), F.gelu(a), a.pow(3), F.smooth_l1_loss(a, a),
        ]
    return hlo_text.summarise(torch_xla_api.hlo(results), {"m"})["forward"]
""")
    for dtype in ("float32", "bfloat16"):
        rows = {row["op"]: row for row in xla.get(f"rules(torch.{dtype})")}
        assert set(xla.get("' '.join(hlo_text.POLICY.values()).split()")) <= set(rows)
        for op, row in rows.items():
            expected = {"bf16": "bfloat16", "fp32": "float32"}.get(row["rule"], dtype)
            assert not row["rule"] or expected in row["dtypes"], op
            assert op not in ("exp", "gelu", "sum") or expected in row["dtypes"], op


def test_fp32_has_no_bf16_and_fp16_becomes_bf16(xla):
    report = run(xla, LOOP, "fp32")
    assert (report["precision"], "bf16[" in report["hlo"]) == ("fp32", False)
    report = run(xla, LOOP, "fp16")
    assert (report["precision"], list(findings(report))) == ("bf16", ["fp16-became-bf16"])
    assert "cannot run fp64" in xla.run("%%amp fp64\nmodel").stderr


def test_a_cpu_model_beside_it_stays_on_the_cpu(xla):
    assert run(xla, "layer = nn.Linear(4, 4)\nlayer(X)", "--device cpu")["device"] == "cpu"
    xla.ok("%%amp bf16\nlayer(X)")
    assert xla.report()["modules"][0]["dtype"] == "bfloat16"
    assert xla.report()["hlo"] is None


def test_tensors_made_in_the_cell_keep_writes_to_their_views(xla):
    cell = """
made = [
    torch.ones(2).to(device), torch.ones(2, device=device), torch.tensor([1.0, 1.0], device=device),
    torch.full((2,), 1.0, device=device), torch.ones_like(torch.ones(2), device=device),
]
for tensor in made:
    tensor[1:].add_(1)
with torch.inference_mode():
    made.append(torch.ones(2).to(device))
    made[-1][1:].add_(1)
torch_xla.sync()
"""
    run(xla, cell)
    assert xla.get("[tensor.tolist() for tensor in made]") == [[1.0, 2.0]] * 6


def test_a_cell_that_marks_its_steps_gets_no_second_mark(xla):
    run(xla, LOOP.replace("    last", "    torch_xla.sync()\n    last"))
    assert xla.get("(count('MarkStep'), launches())") == (30, 30)


def test_a_block_is_not_misled_by_marks_outside_it(xla):
    block = "with amp_nb.amp(check=False):" + LOOP.replace("\n", "\n    ")
    xla.ok(f"build()\n{block}\ndef elsewhere():\n    torch_xla.sync()")
    assert xla.get("launches()") == 30


def test_marks_made_elsewhere_are_noticed(xla):
    xla.ok("finish = torch_xla.sync")
    run(xla, LOOP.replace("    last", "    finish()\n    last"))
    assert xla.get("(count('MarkStep'), launches())") == (32, 30)


def test_a_loader_that_marks_steps_is_left_to(xla):
    xla.ok(
        "from torch_xla.distributed.parallel_loader import MpDeviceLoader\nloader = MpDeviceLoader(data, device)"
    )
    loop = LOOP.replace("in data", "in loader").replace("    last = loss.item()", "")
    report = run(xla, loop)
    assert report["steps"] == 30
    assert xla.get("(count('MarkStep'), launches())") == (32, 30)  # the loader's: 30, and 2 at its end


def test_a_mark_that_never_comes_is_made_up_for(xla):
    report = run(xla, LOOP.replace("    last = loss.item()", "    if False: torch_xla.sync()"))
    assert (report["steps"], xla.get("launches()")) == (30, 30)


def test_accumulation_closes_each_batch(xla):
    cell = """
for i, (x, y) in enumerate(data):
    loss_of(x, y).backward()
    if i % 10 == 9:
        opt.step()
        opt.zero_grad()
"""
    report = run(xla, cell)
    assert (report["steps"], xla.get("launches()")) == (3, 33)
    assert report["compiles"] <= 4
    assert report["hlo"].count(" dot(") == 2


def test_an_update_by_hand_closes_each_step(xla):
    cell = """
w = torch.zeros(4, 1).to(device).requires_grad_()
for x, y in data:
    loss = F.mse_loss(x.to(device) @ w, y.to(device))
    loss.backward()
    with torch.no_grad():
        w -= 0.1 * w.grad
    w.grad = None
"""
    report = run(xla, cell)
    assert (report["precision"], report["steps"], report["compiles"] <= 4) == ("bf16", 30, True)
    assert xla.get("w[:2, 0].tolist()") == pytest.approx([1, -1], abs=0.05)


@pytest.mark.parametrize("mode", ["torch.no_grad()", "torch.enable_grad()"])
def test_evaluation_closes_each_batch(xla, mode):
    cell = f"""
model.eval()
total = torch.zeros(()).to(device)
with {mode}:
    for x, y in data:
        total += loss_of(x, y).detach()
"""
    report = run(xla, cell)
    assert (report["steps"], report["step_kind"], xla.get("launches()")) == (30, "evaluation", 30)
    assert report["compiles"] <= 3
    assert " dot(" in report["hlo"]


def test_an_unrolled_model_stays_one_graph(xla):
    cell = """
for x, y in data[:4]:
    opt.zero_grad()
    state = x.to(device)
    for _ in range(10):
        state = model[0](state)
    state.sum().backward()
    opt.step()
"""
    run(xla, cell, build="torch.optim.SGD, nn.Linear(4, 4, bias=False)")
    assert xla.get("launches()") == 4


def test_a_model_may_mark_a_step_inside_its_forward(xla):
    xla.ok("class Cut(nn.Module):\n    def forward(self, x):\n        torch_xla.sync()\n        return x")
    assert run(xla, LOOP, build="torch.optim.SGD, Cut()")["steps"] == 30


def test_syncfree_optimizers_count_once_and_can_skip(xla):
    xla.ok("from torch_xla.amp import syncfree")
    report = run(xla, LOOP, build=f"syncfree.AdamW, {LAYERS}")
    assert (report["steps"], xla.get("launches()")) == (30, 30)
    xla.ok("build(syncfree.SGD)\nbefore = weights()")
    xla.ok("%%amp\n" + LOOP.replace("step()", "step(found_inf=torch.ones(()).to(device))"))
    assert xla.get("weights() == before")
    assert xla.report()["steps"] == 30


@pytest.mark.parametrize(
    ("batch", "cause"),
    [("X[: i + 1].to(device)", "input changes shape"), ("on_device[i : i + 2]", "a slice")],
)
def test_recompiles_name_their_cause(xla, batch, cause):
    cell = f"""
on_device = X.to(device)
with torch.no_grad():
    for i in range(7):
        out = model({batch})
"""
    assert cause in findings(run(xla, cell, "fp32"))["xla-recompiles"]


def test_a_fallback_is_named(xla):
    report = run(xla, LOOP.replace("    loss.backward", "    x.to(device).median()\n    loss.backward"))
    assert findings(report)["xla-fallback"].startswith("median ran on the CPU 30 times")


def test_a_read_before_the_step_is_noted(xla):
    report = run(xla, LOOP.replace("    loss.backward", "    loss.item()\n    loss.backward"))
    assert list(findings(report)) == ["xla-early-read"]
    assert report["compiles"] <= 4


def test_an_obscure_error_gets_a_hint(xla):
    xla.ok("build()")
    reply = xla.run("%%amp fp32\nwith torch.inference_mode():\n    model(X.to(device))")
    assert reply.status == "error"
    assert "Use torch.no_grad()" in findings(xla.report())["error-hint"]


@pytest.mark.parametrize("flag", ["XLA_USE_BF16=1", "PJRT_DEVICE=TPU", "CPU_NUM_DEVICES=2", "XLA_IR_DEBUG=1"])
def test_a_flag_that_comes_too_late_is_refused(xla, flag):
    xla.ok("build()\nran = False")
    reply = xla.run(f"%%amp --env {flag}\nran = model")
    assert f"Restart the kernel, and put %env {flag}" in reply.stderr
    assert xla.get("ran") is False


def test_a_flag_that_is_in_effect_is_accepted_and_an_ignored_one_changes_nothing(xla):
    assert run(xla, LOOP, "--env PJRT_DEVICE=CPU --env XLA_USE_BF16=0")["findings"] == []
    report = run(xla, f"os.environ['XLA_USE_BF16'] = '1'\n{LOOP}\ndel os.environ['XLA_USE_BF16']", "fp32")
    assert (report["precision"], list(findings(report))) == ("fp32", [])


def test_several_devices_this_late_ask_for_a_restart(xla):
    assert "Restart the kernel" in xla.run("%%amp --nproc 4\nmodel").stderr


def test_ignite_trains_and_evaluates(xla):
    xla.ok("from ignite.engine import create_supervised_evaluator, create_supervised_trainer")
    xla.ok("from ignite.metrics import MeanSquaredError")
    report = run(xla, "create_supervised_trainer(model, opt, F.mse_loss, device).run(data, max_epochs=2)")
    assert (report["precision"], report["steps"], report["compiles"] <= 4) == ("bf16", 60, True)
    xla.ok("%%amp\nstate = create_supervised_evaluator(model, {'mse': MeanSquaredError()}, device).run(data)")
    report = xla.report()
    assert (report["precision"], report["steps"], report["step_kind"]) == ("bf16", 30, "evaluation")
    assert xla.get("state.metrics['mse']") < 0.01


def test_a_decorated_step_closes_its_graph(xla):
    xla.ok("""
build()
@amp_nb.amp(check=False)
def step(x, y):
    opt.zero_grad()
    loss = loss_of(x, y)
    loss.backward()
    opt.step()
    return loss
for x, y in data:
    step(x, y).item()
""")
    assert xla.get("(step.run.report.device, step.run.report.steps, launches())") == ("xla", 30, 30)


def test_compare_starts_each_run_from_the_same_state(xla):
    xla.ok("build(torch.optim.SGD, nn.Dropout(0.2))\nbefore = weights(), xm.get_rng_state()")
    xla.ok(f"%%amp compare fp32 bf16 --steps 8\n{LOOP}")
    first, second = xla.report()["runs"]
    assert (first["precision"], second["precision"]) == ("fp32", "bf16")
    assert second["loss"] == pytest.approx(first["loss"], rel=0.1)
    assert xla.get("(weights(), xm.get_rng_state()) == before")


def test_bf16_true_gives_the_weights_back_in_fp32(xla):
    report = run(xla, LOOP, "bf16-true")
    assert (report["precision"], report["loss"] < 0.05) == ("bf16-true", True)
    assert xla.get("(str(model[0].weight.dtype), round(model[0].weight[0, 0].item()))") == (
        "torch.float32",
        1,
    )


@pytest.mark.parametrize(
    ("copy", "update"),
    [
        ("twin.load_state_dict(model.state_dict())", "t.data.copy_(0.5 * t.data + 0.5 * p.data)"),
        ("twin = copy.deepcopy(model); twin[0].weight.tolist()", "t.data = 0.5 * t.data + 0.5 * p.data"),
        ("pass", "if step == 1: t.data = copy.deepcopy(p).data; t.tolist()"),
        ("pass", "step == 1 and twin.load_state_dict(model.state_dict())"),
    ],
)
def test_a_target_network_keeps_its_weights(xla, copy, update):
    def trained(device, magic):
        xla.ok(f"""
import copy
torch.manual_seed(0)
model, twin = (nn.Sequential(nn.Linear(4, 4)).to({device}) for _ in range(2))
opt, x = torch.optim.SGD(model.parameters(), lr=0.1), X[:8].to({device})
{copy}
""")
        xla.ok(f"""{magic}
for step in range(4):
    with torch.no_grad():
        wanted = 1 + twin(x)
    opt.zero_grad()
    F.mse_loss(model(x), wanted).backward()
    opt.step()
    for t, p in zip(twin.parameters(), model.parameters()):
        {update}
""")
        return xla.get("[model[0].weight.tolist(), twin[0].weight.tolist()]")

    assert np.allclose(trained("device", "%%amp fp32 --device xla"), trained("'cpu'", ""), atol=1e-5)


def test_debug_and_keep_fp32_work(xla):
    loop = LOOP.replace("in data", "in data[:2]")
    report = run(xla, loop, "debug --keep-fp32 0", build="torch.optim.SGD, nn.Linear(4, 4)")
    assert [module["dtype"] for module in report["modules"][1:]] == ["float32", "bfloat16"]
    assert report["steps"] == 2


def test_private_names_are_still_there(xla):
    xla.ok("import pkgutil\nfrom amp_nb.backends.xla import torch_xla_api")
    assert xla_names() and xla.get(f"all(pkgutil.resolve_name(name) for name in {xla_names()})")


def test_the_tutorials_cifar10_path(xla):
    folder = xla.folder / "data" / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(128, 3072), dtype=np.uint8)
    (folder / "batch").write_bytes(pickle.dumps({"data": pixels, "labels": [i % 10 for i in range(128)]}))
    (folder / "meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    xla.ok("""
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import cifar
cifar.download_and_extract_archive = None  # the files are there, and nothing may be fetched
cifar.CIFAR10.train_list, cifar.CIFAR10.test_list = [("batch", None)], []
cifar.CIFAR10.meta = {"filename": "meta", "key": "label_names", "md5": None}
CIFAR10 = True
""")
    cells = json.loads((ROOT / "notebooks" / "03_tpu.ipynb").read_text())["cells"]
    for tag in ("data", "models", "train-cnn"):
        xla.ok(next("".join(cell["source"]) for cell in cells if tag in cell["metadata"].get("tags", ())))
    report = xla.report()
    assert (report["device"], report["precision"], report["steps"]) == ("xla", "bf16", 2)
    assert "bf16[128,16,32,32]" in report["hlo"]
    assert xla.get("tuple(make_resnet()(images[:2]).shape)") == (2, 10)
