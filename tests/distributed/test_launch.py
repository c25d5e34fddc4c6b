"""`%%amp --nproc` from a real kernel. A launch is slow, so each one proves several things."""

import re
from importlib.util import find_spec

import pytest

from tests.support import Kernel

SETUP = """
import copy, os, torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16), nn.LayerNorm(16))
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.body(x))

def evaluate():
    model.eval()
    total = rows = 0
    for x, y in loader:
        with torch.no_grad():
            total += F.mse_loss(model(x), y, reduction="sum").item()
        rows += len(x)
    model.train()
    return rows, total / rows

def start(kind=torch.optim.SGD, **options):
    global model, optimizer, scheduler, loader, sizes, held
    torch.manual_seed(0)
    x = torch.randn(41, 4)
    loader = DataLoader(TensorDataset(x, x[:, :1] - 0.5 * x[:, 1:2]), batch_size=12, shuffle=True)
    model = Net()
    optimizer = kind(model.parameters(), **(options or {"lr": 0.05, "momentum": 0.9}))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    sizes, held = [], list(model.parameters())
    F.mse_loss(model(x), x[:, :1]).backward()
    optimizer.step()  # so the optimizer has state, and the kernel has used autograd

def state():
    moments = [value for each in held for value in optimizer.state[each].values() if value.ndim]
    return torch.cat([each.detach().flatten().cpu() for each in held + moments])
"""

LOOP = """
for epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(held, 1.0)
        optimizer.step()
        sizes.append(len(x))
    scheduler.step()
evaluation = evaluate()
"""

# Two passes a step. In the second step only one rank overflows, and only in the first of its passes.
OVERFLOWING_LOOP = """
for epoch in range(3):
    for index, (x, y) in enumerate(loader):
        if index % 2 == 0:
            optimizer.zero_grad()
        blows = (epoch, index) == (0, 2) and os.environ.get("RANK", "1") == "1"
        (F.mse_loss(model(x), y) * (1e30 if blows else 0.5)).backward()
        if index % 2 == 1:
            optimizer.step()
        sizes.append(len(x))
    scheduler.step()
evaluation = evaluate()
if dist.is_initialized():
    scales = [None, None]
    dist.all_gather_object(scales, amp_nb.state_dict()["scale"])
"""
ROUNDING = {"fp32": 1e-5, "fp16": 5e-3, "bf16": 4e-2}


def against_one_process(kernel, precision, cell, options="", start="start()", extra=""):
    """Trains alone, then from the same state in two processes, and checks what all strategies promise."""
    kernel.ok(f"{SETUP}\n{start}\nfirst = state()")
    kernel.ok(f"%%amp {precision}\n{cell}")
    alone = kernel.report()
    kernel.ok(f"wanted, wanted_evaluation, wanted_draw = state(), evaluation, torch.rand(1)\n{start}")
    kernel.ok("objects = model, optimizer, scheduler, sizes")
    reply = kernel.ok(f"%%amp {precision} --nproc 2 {options}\n{cell}{extra}")
    report = kernel.report()

    assert kernel.get("(wanted - first).abs().max().item()") > 0.2
    assert kernel.get("(state() - wanted).abs().max().item()") < ROUNDING[precision]
    assert kernel.get("sizes") == [6, 6, 6, 2] * 3
    rows, loss = kernel.get("evaluation")
    assert (rows, loss) == (41, pytest.approx(kernel.get("wanted_evaluation[1]"), abs=ROUNDING[precision]))
    assert kernel.get("all(a is b for a, b in zip(objects, (model, optimizer, scheduler, sizes)))")
    assert kernel.get("all(a is b and type(a) is nn.Parameter for a, b in zip(held, model.parameters()))")
    assert kernel.get("(type(model) is Net, scheduler.last_epoch)") == (True, 3)
    assert kernel.get("torch.equal(torch.rand(1), wanted_draw)")
    for key in ("precision", "steps", "skipped_steps", "status"):
        assert report[key] == alone[key]
    assert [(each["rank"], each["steps"]) for each in report["details"]["ranks"]] == [
        (0, alone["steps"]),
        (1, alone["steps"]),
    ]
    assert all(each["step_ms"] > 0 for each in report["details"]["ranks"])
    warnings = {each["code"] for each in report["findings"] if each["level"] == "warning"}
    assert warnings <= {each["code"] for each in alone["findings"]}
    assert "ranks" in reply.text
    kernel.ok(f"%%amp {precision}\n{LOOP}")  # it goes on training in the kernel
    return reply, report


def test_fp32_and_what_comes_back(kernel):
    kernel.ok("import os, numpy\ncounts, stale = numpy.zeros(2), open(os.devnull)")
    extra = """
counts[0] = 7
with open(f"rank{dist.get_rank()}.txt", "w") as stale:
    stale.write("here")
torch.save(model.state_dict(), "model.pt")
def rate():
    return optimizer.param_groups[0]["lr"]
import matplotlib.pyplot as plt
plt.plot(sizes)
print("from rank", dist.get_rank())
len(sizes)
"""
    reply, report = against_one_process(kernel, "fp32", LOOP, extra=extra)
    assert (reply.stdout, reply.value) == ("from rank 0\n", "12")
    assert not reply.stderr, reply.stderr
    assert sum("image/png" in frame for frame in reply.frames) == 1
    assert kernel.get("(counts.tolist(), rate() == optimizer.param_groups[0]['lr'])") == ([7, 0], True)
    assert kernel.get("(open('rank1.txt').read(), len(torch.load('model.pt')))") == ("here", 8)
    notes = {each["code"]: each["message"] for each in report["findings"]}
    assert "stale" in notes["not-sent-back"] and "batches-split" in notes
    assert report["details"]["startup_seconds"] > 0
    rows_in_a_step = report["samples_per_second"] * sum(report["time_ms"].values()) / 1000
    assert 8 < rows_in_a_step < 13  # whole batches have 12 and 5 rows, and rank 0's shares 6 and 2


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.slow
def test_fp16_ranks_skip_together(kernel, strategy):
    extra = """
kinds = [type(each).__name__ for each in held]
torch.save(model.state_dict(), "whole.pt")
torch.save(optimizer.state_dict(), "moments.pt")
with torch.no_grad():
    for each in held:
        each.zero_()
model.load_state_dict(torch.load("whole.pt"))
optimizer.load_state_dict(torch.load("moments.pt"))
norms = [held[0].norm().item(), float(held[0].detach().norm())]
"""
    _, report = against_one_process(kernel, "fp16", OVERFLOWING_LOOP, f"--strategy {strategy}", extra=extra)
    assert report["skipped_steps"] == 1
    assert {each["type"] for each in report["modules"]} == {
        "Net",
        "Sequential",
        "Linear",
        "Tanh",
        "LayerNorm",
    }
    assert {each["name"]: each["dtype"] for each in report["modules"]}["body.0"] == "float16"
    assert kernel.get("scales") == [report["loss_scale"]] * 2
    assert kernel.get("set(kinds)") == {"DTensor" if strategy == "fsdp" else "Parameter"}
    whole_norm = kernel.get("torch.load('whole.pt')['body.0.weight'].norm().item()")
    assert kernel.get("norms") == pytest.approx([whole_norm] * 2)
    kernel.ok("Net().load_state_dict(torch.load('whole.pt')); copy.deepcopy(model)")


@pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs DeepSpeed")
@pytest.mark.slow
def test_deepspeed(kernel):
    cell = LOOP.replace("nn.utils.clip_grad_norm_(held, 1.0)", "pass")
    extra = "kept_whole, saved = len(optimizer.state), optimizer.state_dict()"
    start = "start(torch.optim.AdamW, lr=0.05, eps=0.01)"
    against_one_process(kernel, "bf16", cell, "--strategy deepspeed", start, extra)
    assert kernel.get("(kept_whole, len(saved['state']))") == (0, 8)


@pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs DeepSpeed")
@pytest.mark.slow
def test_deepspeed_keeps_what_the_cell_loads_or_clips(kernel):
    changes = """
    scheduler.step()
    model.head.weight.data.clamp_(-0.2, 0.2)
    if epoch == 0:
        checkpoint = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    if epoch == 1:
        model.load_state_dict(checkpoint[0])
        optimizer.load_state_dict(checkpoint[1])
"""
    cell = LOOP.replace("\n    scheduler.step()\n", changes)
    against_one_process(kernel, "fp32", cell, "--strategy deepspeed")


PADDED = """
def padded(loss_of):
    torch.manual_seed(0)
    x, y = torch.randn(21, 5, 4), torch.randint(3, (21, 5))
    y[torch.arange(5) >= torch.randint(1, 6, (21, 1))] = -100
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    for x, y in DataLoader(TensorDataset(x, y), batch_size=7):
        optimizer.zero_grad()
        loss_of(net(x), y).backward()
        optimizer.step()
    return net

classes = torch.tensor([0.1, 1.0, 5.0])
losses = {
    "ignored": lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten()),
    "selected": lambda out, y: F.nll_loss(out[y >= 0].log_softmax(1), y[y >= 0]),
    "weighted": lambda out, y: nn.CrossEntropyLoss(classes)(out[:, 0], y[:, 0]),
    "smoothed": lambda out, y: F.cross_entropy(out.mT, y, classes, label_smoothing=0.3),
    "two terms": lambda out, y: (
        F.cross_entropy(out.mT, y) + F.cross_entropy(out[:, 0], y[:, 0], classes) + out.square().mean()
    ),
    "row by row": lambda out, y: sum(map(F.cross_entropy, out, y)) / len(y),
}
"""


PADDED_CELL = "padded_nets = {name: padded(loss_of) for name, loss_of in losses.items()}\n"
PADDED_GAPS = (
    "{name: (net[2].weight - padded_nets[name][2].weight).abs().max().item() for name, net in alone.items()}"
)


@pytest.mark.slow
def test_padding_and_class_weights_count_over_the_whole_batch_under_fsdp(kernel):
    kernel.ok(f"{SETUP}\n{PADDED}\n{PADDED_CELL}alone = padded_nets")
    kernel.ok(f"%%amp fp16 --nproc 2 --strategy fsdp\n{PADDED_CELL}")
    assert {name: gap for name, gap in kernel.get(PADDED_GAPS).items() if not gap < ROUNDING["fp16"]} == {}
    assert "batches-split" in {each["code"] for each in kernel.report()["findings"]}


METRICS_CELL = """
import torchmetrics
in_training, in_evaluation = torchmetrics.SumMetric(), torchmetrics.SumMetric()
for x, y in loader:
    optimizer.zero_grad()
    labels = torch.full((len(x),), -100 * dist.get_rank())  # rank 1's share has no target
    F.cross_entropy(model(x).expand(-1, 2), labels).backward()
    optimizer.step()
    in_training.update(len(x))
with torch.no_grad():
    for x, y in loader:
        in_evaluation.update(len(x))
counted = in_training.compute().item(), in_evaluation.compute().item()
"""
PRINTING_CELL = """
from tqdm.auto import trange
for epoch in range(2):
    for _ in trange(3):
        pass
    print("epoch", epoch)
"""
AWKWARD = """
from torch.utils.checkpoint import checkpoint
from torch.utils.data import IterableDataset

class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rare, self.never = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def encode(self, x):
        hidden, chosen = self.first(x), x[:, 0] > 1.2  # so some shares do not reach `rare`
        if chosen.any():
            hidden = hidden.index_put((chosen,), self.rare(x[chosen]))
        return hidden

class Stream(IterableDataset):
    def __iter__(self):
        return iter(data)

def fit(weights, loss_of, batches=None):
    optimizer = torch.optim.SGD(weights := list(weights), lr=0.1, weight_decay=0.1)
    rows = []
    for x in DataLoader(data, batch_size=8, shuffle=True) if batches is None else batches:
        optimizer.zero_grad()
        loss_of(x).square().mean().backward()
        optimizer.step()
        rows.append(len(x))
    return rows, [each.detach().clone() for each in weights]

def gan():
    maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (maker, critic)]
    for x in DataLoader(data, batch_size=8):
        optimizers[1].zero_grad()
        (slope,) = torch.autograd.grad(critic(x.requires_grad_()).tanh().sum(), x, create_graph=True)
        (critic(maker(x).detach()).mean() - critic(x).mean() + slope.square().mean()).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        (-critic(maker(x)).mean()).backward()
        optimizers[0].step()
    return [len(x)], [each.detach().clone() for each in (maker.weight, critic.weight)]

def both_phases():
    layer, rows = nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for trains in (True, False):
        for x in DataLoader(data, batch_size=8):
            with torch.set_grad_enabled(trains):
                loss = layer(x).square().mean()
                if trains:
                    loss.backward()
                    optimizer.step()
            rows.append(len(x))
    return rows, [layer.weight.grad]

def saliency():
    maps = []
    for x in DataLoader(data, batch_size=8):
        layer(x.requires_grad_()).square().mean().backward()
        maps.append(x.grad)
    return [len(each) for each in maps], maps

def by_hand():
    for x in DataLoader(data, batch_size=8):
        (x @ plain).square().mean().backward()
        with torch.no_grad():
            plain.sub_(0.1 * plain.grad)
        plain.grad = None
    return [len(x)], [plain.detach().clone()]

def start():
    global data, plain, lazy
    torch.manual_seed(0)
    data, plain, lazy = torch.randn(24, 4), torch.randn(4, requires_grad=True), nn.LazyLinear(2)
"""

AWKWARD_CELL = """
torch.manual_seed(2)
parts, layer, table = Parts(), nn.Linear(4, 4), nn.Embedding(2, 4, sparse=True)
free = nn.Parameter(torch.ones(4))
found = {
    "by hand": by_hand(),
    "methods and unused": fit(parts.parameters(), parts.encode),
    "gan": gan(),
    "saliency": saliency(),
    "phases": both_phases(),
    "lazy": fit(lazy.parameters(), lazy),
    "free": fit([free, layer.weight], lambda x: layer(x) * free),
    "checkpoint": fit(layer.parameters(), lambda x: checkpoint(layer, x.requires_grad_(), use_reentrant=True)),
    "sparse": fit(layer.parameters(), lambda x: layer(x) + table((x[:, 0] > 0).long())),
    "converted": fit(layer.double().float().parameters(), layer),
    "workers": fit(layer.parameters(), layer, DataLoader(data, 8, shuffle=True, num_workers=1)),
    "stream": fit(layer.parameters(), layer, DataLoader(Stream(), 8)),
}
found["sparse"][1].append(table.weight.grad.to_dense())
kept = iter(DataLoader(data, batch_size=4))
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    layer(next(kept)).square().mean().backward()
    optimizer.step()
torch.manual_seed(1)
found["after a kept iterator"] = fit(layer.parameters(), layer)
del kept
norm = nn.BatchNorm1d(4)
optimizer = torch.optim.SGD(norm.parameters(), lr=0.01)
for x in DataLoader(data, batch_size=8):
    noise = torch.rand(1).item()
    F.mse_loss(norm(x), x, reduction="sum").backward()
    optimizer.step()
if dist.is_initialized():
    seen = [None, None]
    dist.all_gather_object(seen, (noise, torch.rand(1).item(), norm.running_mean.tolist()))
    fit(layer.parameters(), layer)
    layer.weight.data += dist.get_rank()
    own_share = [len(x) for x in DataLoader(data, 8, sampler=torch.utils.data.DistributedSampler(data))]
"""


@pytest.mark.slow
def test_awkward_loops_padding_metrics_and_prints(kernel):
    kernel.ok(f"{SETUP}\nstart()\n{PADDED}\n{PADDED_CELL}alone = padded_nets")
    kernel.ok(f"{AWKWARD}\nstart()\n{AWKWARD_CELL}\nwanted = found\nstart()")
    cell = PRINTING_CELL + METRICS_CELL + PADDED_CELL + AWKWARD_CELL
    reply = kernel.ok(f"""import contextlib, io
with contextlib.redirect_stdout(written := io.StringIO()), contextlib.redirect_stderr(written):
    get_ipython().run_cell_magic("amp", "fp32 --nproc 2", {cell!r})
""")
    shown = [line.rpartition("\r")[2] for line in kernel.get("written.getvalue()").split("\n")]
    assert [line[:5] for line in shown] == ["100%|", "epoch", "100%|", "epoch", ""]
    starting = [frame["text/plain"] for frame in reply.frames if "starting 2" in frame["text/plain"]]
    assert len({re.search(r"elapsed\W+(\S+)", text)[1] for text in starting}) > 1
    assert kernel.get("counted") == (41, 41) and kernel.get("bool(state().isfinite().all())")
    assert {name: gap for name, gap in kernel.get(PADDED_GAPS).items() if not gap < 1e-5} == {}
    gaps = kernel.get(
        "{name: max((a - b).abs().max().item() for a, b in zip(found[name][1], wanted[name][1])) "
        "for name in wanted}"
    )
    assert {name: gap for name, gap in gaps.items() if not gap < 1e-5} == {}
    rows = kernel.get("{name: each[0] for name, each in found.items()}")
    assert rows.pop("phases") == [8, 4, 4, 8, 8, 8]
    assert rows.pop("stream") == rows.pop("saliency") == [8, 8, 8]
    assert {name: sizes for name, sizes in rows.items() if set(sizes) != {4}} == {}
    assert kernel.get("(type(lazy) is nn.Linear, torch.equal(lazy.weight, found['lazy'][1][0]))") == (
        True,
        True,
    )
    first, second = kernel.get("seen")
    assert first[0] != second[0] and first[1:] == second[1:]
    codes = {each["code"] for each in kernel.report()["findings"]}
    assert codes >= {"data-not-sharded", "summed-loss", "ranks-diverged"}
    assert kernel.get("own_share") == [8, 4] and "partial-evaluation" in codes


@pytest.mark.real_gpu("NCCL")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_worker_on_one_gpu_with_nccl(strategy):
    """The magic keeps one process in the kernel, so this calls the launcher itself."""
    cell = "model.cuda()\n" + LOOP.replace("(model(x), y)", "(model(x.cuda()), y.cuda())")
    cell = cell.replace(
        "evaluation = evaluate()", "backend = dist.is_initialized() and str(dist.get_backend())"
    )
    setup = SETUP.replace("    F.mse_loss(model(x), x[:, :1]).backward()\n", "")
    with Kernel() as kernel:
        kernel.ok(
            f"%load_ext amp_nb\nimport amp_nb, torch, torch.nn.functional as F\nfrom torch import nn\n{setup}"
        )
        kernel.ok(f"start()\ncell = {cell!r}")
        kernel.ok(f"%%amp fp16\n{cell}")
        kernel.ok(f"""
wanted = state()
start()
from dataclasses import replace
from amp_nb import distributed as launch
from amp_nb import notebook
from amp_nb.spec import request
from amp_nb.session import runner
from amp_nb.notebook.body import Body
body = Body(get_ipython(), cell)
plan = runner.plan_for(request.Request().updated(precision="fp16"), body.cell)
launch.run_cell(replace(plan, request=replace(plan.request, strategy={strategy!r})), body.cell, globals())
""")
        report = kernel.report()
        assert (report["precision"], report["device"], report["steps"]) == ("fp16", "cuda", 12)
        assert "nccl" in kernel.get("backend")
        assert kernel.get("{each.device.type for each in held}") == {"cuda"}
        assert kernel.get("(state() - wanted).abs().max().item()") < ROUNDING["fp16"]
