"""The exported code ends with the magic's weights, bit for bit."""

import subprocess
import sys
from os import environ
from textwrap import dedent

import pytest
import torch

import amp_nb
from tests.support.export import PLAIN, SETUP, exported, results, run
from tests.support.export_cells import CELLS, UNSCALED_CELLS

CASES = [
    *((name, "bf16", {}) for name in CELLS | UNSCALED_CELLS),
    *((name, "fp16", {"loss_scale": 1024}) for name in CELLS),
    ("containers and a tied weight", "bf16", {"outputs": "raw"}),
    ("update by hand", "fp16", {"loss_scale": "off"}),
]


def both(cell, precision, setup=SETUP, **options):
    code = exported(cell, precision, run(setup), **options)
    plain = results(run(code, run(setup)))
    kernel = run(setup)
    with amp_nb.amp(precision, **{"device": "cpu", "quiet": True, **options}):
        run(cell, kernel)
    return plain, results(kernel)


@pytest.mark.parametrize("name, precision, options", CASES)
def test_same_weights(name, precision, options):
    cell = (CELLS | UNSCALED_CELLS)[name]
    plain, magic = both(cell, precision, **options)
    torch.testing.assert_close(plain, magic, rtol=0, atol=0)
    in_fp32 = results(run(cell, run(SETUP)))
    assert any(not torch.equal(plain[key], in_fp32[key]) for key in plain)


def test_a_dynamic_scale_agrees_within_rounding_when_no_step_is_skipped():
    plain, magic = both(PLAIN, "fp16")
    torch.testing.assert_close(plain, magic, rtol=0, atol=1e-3)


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
        with amp_nb.amp("bf16", device="xla", quiet=True):
            exec({cell.replace("amp_nb.device()", "'xla'")!r}, magic)
        for ours, theirs in zip(plain["model"].parameters(), magic["model"].parameters()):
            assert ours.device.type == "xla"
            torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=0)
    """)
    done = subprocess.run(
        [sys.executable, "-c", program], env={**environ, "PJRT_DEVICE": "CPU"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
