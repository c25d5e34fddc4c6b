import copy
import os
import sys
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import amp_nb
from amp_nb import views
from amp_nb.monitors.dtypes import Dtypes
from amp_nb.monitors.ops import Ops
from amp_nb.state import learnt
from tests.support import PACKAGE, mlp, regression, train


def find(report, op, phase="forward"):
    return [each for each in report.ops if each.op == op and each.phase == phase]


@pytest.mark.parametrize("steps", [1, 2, 6])
def test_ops_are_those_of_one_step(steps):
    with amp_nb.amp("fp16") as run:
        train(mlp(), *regression(), steps)
    (addmm,), (mm,) = find(run.report, "addmm"), find(run.report, "mm", "backward")
    assert (addmm.count, addmm.dtype, addmm.inputs, addmm.action) == (2, "float16", ("float16",), "lowered")
    assert (mm.count, mm.dtype) == (3, "float16")
    assert find(run.report, "tanh")[0].action == "left alone"
    assert run.report.op_totals.casts == sum(each.count for each in run.report.ops if each.op == "cast")


def test_what_autocast_did_is_told_apart_from_the_users_casts():
    a = torch.ones(4, 4)
    with amp_nb.amp("bf16") as run:
        half, line = a @ a, sys._getframe().f_lineno
        torch.prod(half), torch.cat([half, a]), half.float().exp()
    actions = {each.op: (each.action, each.line) for each in run.report.ops}
    assert actions["mm"] == ("lowered", line)
    assert (actions["prod"][0], actions["cat"][0], actions["exp"][0]) == (
        "kept in fp32",
        "promoted",
        "left alone",
    )


def test_flops_match_torchs_counter_and_split_by_dtype():
    model, (x, y) = mlp(), regression()
    with FlopCounterMode(display=False) as counter:
        train(model, x, y, 1)
    with amp_nb.amp("bf16") as run:
        train(model, x, y)
    assert (run.report.op_totals.flops, run.report.op_totals.share_16bit) == (counter.get_total_flops(), 1)
    with amp_nb.amp("bf16", scope="model") as run, torch.no_grad():
        model[0](x) @ torch.ones(8, 4)
        model[0](x) @ torch.ones(8, 4)
    assert run.report.op_totals.share_16bit == 0.5


def test_saved_bytes_fall_in_16_bits():
    saved = {}
    for precision in ("fp32", "bf16"):
        with amp_nb.amp(precision) as run:
            train(mlp(hidden=32), *regression(rows=256), 3)
        saved[precision] = run.report.op_totals.saved_bytes
    assert saved["fp32"] == 4 * 256 * (4 + 32 + 4 + 4)
    assert 0.5 < saved["bf16"] / saved["fp32"] < 0.6


def test_the_users_own_mode_may_open_and_close_around_the_sample():
    model, (x, y) = mlp(), regression()
    with amp_nb.amp("bf16"):
        with FlopCounterMode(display=False) as counter:
            train(model, x, y, 4)
        assert torch._C._len_torch_dispatch_stack() == 0
    assert counter.get_total_flops() > 0


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tensor_may_be_moved_as_it_is_cast(device):
    class Anchors(nn.Linear):
        def forward(self, x):
            return torch.rand(32, 4).to(device, torch.float16)

    with amp_nb.amp("fp16") as run:
        assert Anchors(1, 1)(torch.ones(1)).device.type == device
    assert "are missing" not in views.ops(run.report).text


def test_a_fault_in_the_sampler_does_not_fail_the_cell(monkeypatch):
    monkeypatch.setattr("amp_nb.monitors.op_log._flops", lambda *_: 1 / 0)
    with amp_nb.amp("bf16") as run:
        train(mlp(), *regression())
    assert run.report.steps == 5
    assert "are missing" in views.ops(run.report).text


def test_a_cell_with_no_loop_is_not_watched_for_ever():
    a = torch.ones(2, 2)
    with amp_nb.amp("bf16"):
        for _ in range(1500):
            torch.mm(a, a)
        assert torch._C._len_torch_dispatch_stack() == 0
        assert sys.getprofile() is None


@pytest.fixture
def watched(monkeypatch):
    """The names of the ops that reach the watcher."""
    names, observe = [], Ops._observe
    monkeypatch.setattr(
        Ops, "_observe", lambda self, op, *rest: (names.append(str(op)), observe(self, op, *rest))
    )
    return names


def products(names):
    return sum("mm." in name for name in names)


def described(report):
    return set(report.ops), report.op_totals, report.modules, report.memory_parts


def evaluate(model, x, y, calls=5):
    with torch.no_grad():
        for _ in range(calls):
            model(x)


@pytest.mark.parametrize(("loop", "in_one_pass"), [(train, 5), (evaluate, 2)])
def test_a_model_is_watched_for_one_pass_and_later_cells_recall_it(watched, monkeypatch, loop, in_one_pass):
    model, (x, y) = mlp(outputs=4), (torch.ones(16, 4),) * 2
    with amp_nb.amp("bf16") as first:
        loop(model, x, y)
    assert products(watched) == in_one_pass
    monkeypatch.setattr(Dtypes, "_record", None)
    with amp_nb.amp("bf16") as second:
        loop(model, x + 1, y)
    assert products(watched) == in_one_pass
    assert described(second.report) == described(first.report)


CHANGES = {
    "precision": lambda cell: cell.update(precision="fp16"),
    "option": lambda cell: cell.update(keep_fp32="0"),
    "batch": lambda cell: cell.update(x=torch.ones(32, 4)),
    "layer": lambda cell: cell["model"].append(nn.Linear(4, 4)),
    "frozen weight": lambda cell: cell["model"][0].requires_grad_(False),
    "setting": lambda cell: setattr(cell["model"][1], "p", 0.5),
    "loss": lambda cell: cell.update(loss=lambda output: output.exp().mean()),
    "no backward": lambda cell: cell.update(loss=None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_the_report_is_that_of_a_model_never_seen(change):
    def run(model, x, loss, precision, **options):
        with amp_nb.amp(precision, **options) as block, torch.set_grad_enabled(loss is not None):
            for _ in range(3):
                model.zero_grad()
                output = model(x)
                loss and loss(output).backward()
        return described(block.report)

    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0), nn.Linear(8, 4))
    cell = {"model": model, "x": torch.ones(16, 4), "loss": torch.sum, "precision": "bf16"}
    before = run(**cell)
    CHANGES[change](cell)
    assert before != run(**cell) == run(**{**cell, "model": copy.deepcopy(model)})


def test_a_layer_that_is_cured_in_mid_run_is_shown_in_fp32_from_its_step():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with amp_nb.amp("fp16") as run:
        for step in range(8):
            train(model, torch.eye(4) * (1e6 if step > 3 else 1), torch.eye(4), 1, optimizer)
    (cure, *_), layers = run.report.cures, {each.name: each for each in run.report.modules}
    assert cure.step > 1 and layers[cure.module].dtype == "float32"
    assert f"from step {cure.step}" in views.dtypes(run.report).text


def test_a_pass_that_calls_its_model_twice_is_sampled_whole():
    model, (x, _) = mlp(), regression()
    with amp_nb.amp("bf16") as run:
        for _ in range(3):
            (model(x) - model(-x)).sum().backward()
    assert sum(each.count for each in find(run.report, "addmm")) == 4
    assert find(run.report, "mm", "backward")


def test_a_long_first_call_is_watched_only_at_its_start(watched, monkeypatch):
    monkeypatch.setattr("amp_nb.monitors.op_sample.MAX_OPS_IN_EVALUATION", 50)
    model = nn.Sequential(nn.Linear(4, 4), *[nn.Tanh()] * 500)
    with amp_nb.amp("bf16") as run:
        evaluate(model, torch.ones(4), None, calls=1)
    assert len(watched) < 100
    assert "Python" not in str(torch._C._dispatch_tls_local_include_set())
    assert "too long to watch" in views.ops(run.report).text


def test_a_later_cell_walks_its_model_only_twice_for_the_monitors(monkeypatch):
    model, (x, y), walkers = mlp(), regression(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def counted(walk):
        def walk_and_count(*args, **kwargs):
            callers = (each.filename for each in reversed(traceback.extract_stack()))
            ours = (
                name for name in callers if name.startswith(PACKAGE) and f"{os.sep}state{os.sep}" not in name
            )
            walkers.append(next(ours, ""))
            return walk(*args, **kwargs)

        return walk_and_count

    with amp_nb.amp("fp32"):
        train(model, x, y, 12, optimizer)
    monkeypatch.setattr(nn.Tanh, "named_modules", counted(nn.Module.named_modules))  # past the first layer
    monkeypatch.setattr(learnt, "fingerprint", counted(learnt.fingerprint))
    with amp_nb.amp("fp32"):
        train(model, x, y, 12, optimizer)
    assert len([name for name in walkers if "monitors" in name]) <= 2  # its fingerprint, and its name


def test_no_monitor_reads_all_of_a_large_argument():
    class Vocabulary(dict):
        def values(self):
            for value in super().values():
                read.append(value)
                yield value

    class Tagger(nn.Linear):
        def forward(self, vocabulary, x):
            return super().forward(x)

    read, model, vocabulary = [], Tagger(4, 4), Vocabulary.fromkeys(range(5000), 0)
    with amp_nb.amp("fp32"):
        for _ in range(5):
            model(vocabulary, torch.ones(2, 4)).sum().backward()
    assert len(read) < 1000


def test_modules_report_what_they_computed_under_their_own_names():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head, self.unused = nn.Embedding(3, 4), nn.Linear(4, 4), nn.Linear(1, 1)

        def forward(self, tokens):
            return self.head(self.table(tokens))

    net = Net()
    with amp_nb.amp("bf16") as run:
        F.cross_entropy(net(torch.tensor([0])), torch.tensor([1]))
    seen = [
        (each.name, each.type, each.input_dtype, each.param_dtype, each.dtype) for each in run.report.modules
    ]
    assert seen == [
        ("", "Net", None, None, "bfloat16"),
        ("table", "Embedding", None, "float32", "float32"),
        ("head", "Linear", "float32", "float32", "bfloat16"),
    ]
    other = nn.Linear(4, 4)
    with amp_nb.amp("bf16") as run:
        other(net.head(torch.ones(4)))
    assert [each.name for each in run.report.modules] == ["net.head", "other"]


def test_thousands_of_modules_give_a_bounded_view():
    model = nn.Sequential(nn.Linear(2, 2), *(nn.ReLU() if i % 7 else nn.Tanh() for i in range(3_000)))
    with amp_nb.amp("bf16", quiet=True) as run, torch.no_grad():
        model(torch.ones(2))
    assert len(run.report.modules) == 3_002
    assert len(views.summary(run.report).html) < 20_000
    assert len(views.dtypes(run.report).text.splitlines()) < 1000
