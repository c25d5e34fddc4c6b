"""The shortcuts change nothing that a cell can see."""

import pytest
import torch
from torch.utils.data import DataLoader

import amp_nb
from tests.support import mlp, regression, train


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_zero_grad_drops_or_zeroes_as_asked(precision):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with amp_nb.amp(precision):
        train(model, *regression(), 1, optimizer)
        optimizer.zero_grad(set_to_none=False)
        assert all(not weight.grad.any() for weight in model.parameters())
        optimizer.zero_grad()
        assert all(weight.grad is None for weight in model.parameters())
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is torch.float32


def test_another_librarys_zero_grad_is_still_called(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.optim.Optimizer, "zero_grad", lambda self: calls.append(self))
    with amp_nb.amp("fp32"):
        train(mlp(), *regression(), 2)
    assert len(calls) == 2


def test_a_compiled_step_may_call_zero_grad():
    model, (x, y) = mlp(), regression()
    optimizer = torch.optim.SGD(model.parameters())

    @torch.compile(backend="eager")
    def step():
        (model(x) - y).square().mean().backward()
        optimizer.zero_grad()
        return model(x)

    with amp_nb.amp("bf16"):
        step()
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("loss", "error"),
    [
        (lambda weight: weight * torch.ones(2), "only for scalar outputs"),
        (lambda weight: weight * 1j, "only for real scalar outputs"),
        (lambda weight: weight.detach(), "does not require grad"),
    ],
)
def test_backward_still_refuses_what_torch_refuses(loss, error):
    with pytest.raises(RuntimeError, match=error), amp_nb.amp("fp32"):
        loss(torch.ones((), requires_grad=True)).backward()


def test_a_profiler_still_sees_torchs_labels():
    with amp_nb.amp("fp32"), torch.profiler.profile() as profile:
        for x in DataLoader(torch.ones(2, 4)):
            train(mlp(), x, x[:, :1], 1)
    names = " ".join(event.name for event in profile.events())
    assert all(label in names for label in ("Optimizer.zero_grad", "Optimizer.step", "enumerate(DataLoader)"))
