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


@pytest.mark.parametrize("owner", [torch.Tensor, torch.autograd])
def test_another_librarys_backward_is_still_called(monkeypatch, owner):
    calls, backward = [], owner.backward
    monkeypatch.setattr(owner, "backward", lambda *args, **kwargs: calls.append(backward(*args, **kwargs)))
    with amp_nb.amp("bf16", check=False):
        train(mlp(), *regression(), 2)
    assert len(calls) == 2


def test_a_tensor_subclass_and_a_mode_of_the_cells_still_see_the_loss_and_backward():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    weight, target = torch.ones(2, requires_grad=True), torch.zeros(2)
    with amp_nb.amp("bf16"):
        torch.nn.functional.mse_loss(weight, target.as_subclass(Watched)).backward()
        with Watcher():
            torch.nn.functional.mse_loss(weight, target).backward()
    assert (seen.count("mse_loss"), seen.count("backward"), weight.grad.tolist()) == (2, 2, [2, 2])


def test_a_profiler_still_sees_torchs_labels():
    with amp_nb.amp("fp32"), torch.profiler.profile() as profile:
        for x in DataLoader(torch.ones(2, 4)):
            train(mlp(), x, x[:, :1], 1)
    names = " ".join(event.name for event in profile.events())
    assert all(label in names for label in ("Optimizer.zero_grad", "Optimizer.step", "enumerate(DataLoader)"))
