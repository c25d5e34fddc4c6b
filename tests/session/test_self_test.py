"""On a torch release that the tests have not seen, the first run tries a tiny model."""

import pytest
import torch

import amp_nb
from amp_nb.compat import releases
from amp_nb.precision.scaling.gradients import ScaledGradients
from amp_nb.session import self_test
from tests.support import mlp, regression, torch_state, train


@pytest.fixture
def trials(monkeypatch):
    """Makes this torch an unseen one. Gives the precisions that were tried."""
    tried, trial = [], self_test._trial
    monkeypatch.setattr(torch, "__version__", "3.1.0")
    monkeypatch.setattr(
        self_test, "_trial", lambda plan, run: tried.append(plan.precision) or trial(plan, run)
    )
    self_test._fault.cache_clear()
    yield tried
    self_test._fault.cache_clear()


def run(precision):
    with amp_nb.amp(precision, quiet=True) as block:
        train(mlp(), *regression(), 1)
    return block.report


def test_it_runs_once_and_leaves_no_trace(trials, capsys):
    before, stream = torch_state(), torch.get_rng_state()
    with torch.no_grad(), amp_nb.amp("fp32", quiet=True):
        pass
    assert torch.equal(torch.get_rng_state(), stream)
    assert (torch_state(), len(amp_nb.history()), capsys.readouterr()) == (before, 1, ("", ""))
    assert run("fp16").steps == 1
    assert trials == ["fp16"]


def test_wrong_gradients_refuse_fp16_only(trials, monkeypatch):
    monkeypatch.setattr(ScaledGradients, "unscale", lambda self: None)
    with pytest.raises(amp_nb.AmpError, match=r"torch 3\.1\.0 .* fp16 gradients came out wrong.*pip install"):
        run("fp16")
    assert run("bf16").precision == "bf16"


def test_casting_that_does_nothing_is_refused(trials, monkeypatch):
    monkeypatch.setattr(torch, "set_autocast_enabled", lambda *_: None)
    with pytest.raises(amp_nb.AmpError, match=r"computed in torch\.float32 instead of bf16"):
        run("bf16")
    assert run("fp32").steps == 1


@pytest.mark.parametrize(
    ("version", "tested"),
    [("2.9.1+cu128", True), ("2.16.0", True), ("2.16.0.dev1", False), ("2.17.0", False)],
)
def test_which_releases_count_as_tested(monkeypatch, version, tested):
    monkeypatch.setattr(torch, "__version__", version)
    assert releases.is_tested() is tested


@pytest.mark.parametrize(
    ("version", "installed", "line"),
    [
        ("2.17.0", {"torchvision": "0.32.0"}, 'pip install "torch>=2.8,<2.17" torchvision'),
        ("2.16.0", {}, 'pip install --force-reinstall "torch>=2.8,<2.17"'),
        ("2.16.0", {"torch_xla": "2.9.0"}, 'pip install "torch>=2.9,<2.10"'),
    ],
)
def test_the_pip_line_changes_torch_and_keeps_its_companions_working(monkeypatch, version, installed, line):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(releases, "TESTED", ((2, 8), (2, 9), (2, 16)))
    monkeypatch.setattr(releases, "_installed", installed.get)
    assert releases.pip_line() == line
