"""The exported code ends with the magic's weights, bit for bit."""

import subprocess
import sys
from os import environ
from textwrap import dedent, indent
from types import ModuleType

import pytest
import torch
from torch import nn

from tests.support import torch_state
from tests.support.export import PLAIN, SETUP, exported, exported_after_a_run, results, run
from tests.support.export_cells import CELLS, ROUNDED_DIFFERENTLY

MODULE_CALL, BACKWARD = nn.Module.__call__, torch.Tensor.backward
CASES = [
    *((name, "bf16", {}) for name in CELLS),
    *((name, "fp16", {"loss_scale": 1024}) for name in CELLS),
    ("containers and a tied weight", "bf16", {"outputs": "raw"}),
    ("update by hand", "fp16", {"loss_scale": "off"}),
]


def both(cell, precision, setup=SETUP, **options):
    code, kernel = exported_after_a_run(cell, precision, setup, **options)
    before = torch_state()
    plain = results(run(code, run(setup)))
    assert torch_state() == before and nn.Module.__call__ is MODULE_CALL and torch.Tensor.backward is BACKWARD
    return plain, results(kernel)


@pytest.mark.parametrize("name, precision, options", CASES)
def test_same_weights(name, precision, options):
    cell = CELLS[name]
    plain, magic = both(cell, precision, heal=False, **options)
    rounding = {"bf16": 3e-2, "fp16": 4e-3}[precision] * (name in ROUNDED_DIFFERENTLY)
    torch.testing.assert_close(plain, magic, rtol=0, atol=rounding)
    in_fp32 = results(run(cell, run(SETUP)))
    assert any(not torch.equal(plain[key], in_fp32[key]) for key in plain)


def test_a_dynamic_scale_agrees_within_rounding_when_no_step_is_skipped():
    plain, magic = both(PLAIN, "fp16")
    torch.testing.assert_close(plain, magic, rtol=0, atol=1e-3)


@pytest.mark.parametrize("cell", [PLAIN, CELLS["update by hand"]], ids=["standard", "by hand"])
def test_a_dynamic_scale_comes_down_to_where_gradients_fit(cell):
    cell = "for epoch in range(8):\n" + indent(dedent(cell), "    ")
    cell = cell.replace("criterion(model(x), y)", "(criterion(model(x), y) * 30)")
    kernel = run(SETUP + "opt = torch.optim.SGD(model.parameters(), 0.01)")
    first = kernel["criterion"](kernel["model"](kernel["inputs"]), kernel["labels"])
    run(exported(cell.replace("0.1 *", "0.01 *"), "fp16", kernel), kernel)
    assert kernel["criterion"](kernel["model"](kernel["inputs"]), kernel["labels"]) < 0.9 * first


BLOCKS = """
block = lambda: nn.Sequential(nn.Conv2d(1, 1, 1), nn.Dropout(0.2), nn.Tanh())
model = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), block(), block(), nn.Flatten(), nn.Linear(4, 4))
opt = torch.optim.Adam(model.parameters(), lr=0.1)
"""
IN_A_FUNCTION = "def train():\n" + indent(PLAIN, "    ") + "train()\ndone = True\n"


@pytest.mark.parametrize(
    "cell, precision", [(PLAIN, "fp32"), (IN_A_FUNCTION, "fp16")], ids=["standard", "other"]
)
@pytest.mark.parametrize("option", ["fused", "channels_last", "recompute", "workers"])
def test_a_switch_is_written_and_trains_as_the_magic_does(option, cell, precision):
    options = {option: 1 if option == "workers" else True} | (
        {"loss_scale": 1024} if precision == "fp16" else {}
    )
    code, magic = exported_after_a_run(cell, precision, SETUP + BLOCKS, **options)
    plain = run(code, run(SETUP + BLOCKS))
    torch.testing.assert_close(results(plain), results(magic), rtol=0, atol=1e-5)
    applied = {
        "fused": plain["opt"].param_groups[0]["fused"],
        "channels_last": plain["model"][1][0]._forward_pre_hooks,
        "recompute": "forward" in vars(plain["model"][1]),
        "workers": plain["loader"].num_workers,
    }
    assert [name for name, value in applied.items() if value] == [option]


@pytest.mark.parametrize(
    "cell, precision, by_option",
    [
        (PLAIN, "bf16", True),
        (IN_A_FUNCTION, "bf16", True),
        (IN_A_FUNCTION, "fp32", True),
        ("model = torch.compile(model)\n" + IN_A_FUNCTION, "bf16", False),
    ],
    ids=["standard", "other", "fp32", "by the cell"],
)
def test_a_compiled_model_runs_in_the_precision(monkeypatch, cell, precision, by_option):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(torch.is_autocast_enabled("cpu"))
        return graph

    monkeypatch.setattr(torch, "compile", lambda model: real(model, backend=backend))
    torch.compiler.reset()
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))  # where dynamo looks for globals
    kernel = run(SETUP, vars(sys.modules["__main__"]))
    run(exported(cell, precision, run(SETUP), compile=by_option), kernel)
    assert set(graphs) == {precision == "bf16"}
    assert not torch.equal(next(kernel["model"].parameters()), run(SETUP)["model"][0].weight)


@pytest.mark.gpu
@pytest.mark.parametrize("precision, options", [("bf16", {}), ("fp16", {"loss_scale": 1024})])
@pytest.mark.parametrize("name", ["plain", "clipping", "accumulation", "scheduler", "functions"])
def test_same_weights_on_cuda(name, precision, options):
    setup = SETUP.replace(
        "(16, 4), torch.randint(3, (16,))", "(16, 4).cuda(), torch.randint(3, (16,)).cuda()"
    )
    setup = setup.replace("nn.Linear(8, 3))", "nn.Linear(8, 3)).cuda()")
    plain, magic = both(CELLS[name], precision, setup, device="cuda", **options)
    torch.testing.assert_close(plain, magic, rtol=0, atol=0)


@pytest.mark.xla
def test_on_xla_the_weights_are_the_same_and_the_graph_does_not_grow():
    setup = SETUP.replace("nn.Linear(8, 3))", "nn.Linear(8, 3)).to(amp_nb.device())")
    cell = "import amp_nb\n" + setup + PLAIN.replace("model(x), y", "model(x.to('xla')), y.to('xla')") * 2
    program = dedent(f"""
        import sys, torch, torch_xla.debug.metrics as metrics
        plain, magic = {{}}, {{}}
        exec({exported(cell, device="xla")!r}, plain)
        assert "amp_nb" not in sys.modules
        assert metrics.counter_value("CachedCompile") >= 5, metrics.metrics_report()
        import amp_nb
        with amp_nb.amp("bf16", device="xla", heal=False, quiet=True):
            exec({cell.replace("amp_nb.device()", "'xla'")!r}, magic)
        for ours, theirs in zip(plain["model"].parameters(), magic["model"].parameters()):
            assert ours.device.type == "xla"
            torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=0)
    """)
    done = subprocess.run(
        [sys.executable, "-c", program], env={**environ, "PJRT_DEVICE": "CPU"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
