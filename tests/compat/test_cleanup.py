"""However a run ends, nothing of ours stays on torch, in the environment or on the user's objects."""

import contextlib
import os
import pickletools
import weakref
import zipfile

import pytest
import torch
from torch import nn

import amp_nb
from tests.support import mlp, regression, torch_state, train

EVERYTHING = {
    "tf32": True,
    "cudnn_benchmark": True,
    "channels_last": True,
    "fused": True,
    "env": {"AMP_X": "1"},
}


def attributes(model, optimizer):
    modules = [
        {name: repr(value) for name, value in vars(each).items() if "hook" in name}
        for each in model.modules()
    ]
    groups = [
        {name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups
    ]
    names = [sorted(vars(each)) for each in [*model.modules(), *model.parameters(), optimizer]]
    return (
        modules,
        groups,
        names,
        [(p.dtype, p._backward_hooks, weakref.getweakrefcount(p)) for p in model.parameters()],
    )


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "fp16-master", "fp64"])
def test_nothing_is_left(precision, error):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, *regression(), 1, optimizer)
    before = torch_state(), attributes(model, optimizer)
    with contextlib.suppress(ValueError, KeyboardInterrupt), amp_nb.amp(precision, **EVERYTHING) as run:
        assert os.environ["AMP_X"] == "1"
        assert torch.backends.cuda.matmul.allow_tf32
        assert torch_state() != before[0]
        train(model, *regression(), 1, optimizer)
        if error:
            model[1].register_forward_hook(lambda *_: (_ for _ in ()).throw(error))
            try:
                train(model, *regression(), 1, optimizer)
            finally:
                model[1]._forward_hooks.clear()
    assert (torch_state(), attributes(model, optimizer)) == before
    assert run.report.status == {None: "ok", ValueError: "error", KeyboardInterrupt: "interrupted"}[error]
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_flag_gets_its_earlier_value_back(monkeypatch):
    monkeypatch.setenv("AMP_X", "mine")
    with amp_nb.amp("fp32", env=["AMP_X=theirs"]):
        assert os.environ["AMP_X"] == "theirs"
    assert os.environ["AMP_X"] == "mine"


def test_a_model_saved_inside_a_run_does_not_mention_amp_nb(tmp_path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with amp_nb.amp("fp16", fused=True):
        train(model, *regression(), 1, optimizer)
        torch.save({"model": model, "optimizer": optimizer}, tmp_path / "saved.pt")
    words = [
        str(argument)
        for _, argument, _ in pickletools.genops(
            zipfile.ZipFile(tmp_path / "saved.pt").read("saved/data.pkl")
        )
    ]
    assert any("Sequential" in word for word in words)
    assert not any("amp_nb" in word for word in words)


def test_a_patch_that_another_library_makes_meanwhile_is_kept_and_works():
    original, calls = nn.Module.__call__, []
    try:
        with amp_nb.amp("bf16"):
            ours = nn.Module.__call__
            nn.Module.__call__ = lambda self, *args: calls.append(self) or ours(self, *args)
        layer = nn.Linear(2, 2)
        assert layer(torch.ones(2)).dtype == torch.float32
        with amp_nb.amp("bf16") as run:
            layer(torch.ones(2))
        assert (calls, run.report.steps) == ([layer, layer], 1)
    finally:
        nn.Module.__call__ = original
