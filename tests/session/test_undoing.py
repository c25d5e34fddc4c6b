"""However and whenever a run is stopped, all of it is undone."""

import contextlib
import gc
import inspect
import random
import signal
import sys
import weakref

import pytest
import torch
from torch import nn

import amp_nb
from amp_nb.compat.patches import Patch
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.scaler import Scaler
from amp_nb.session.session import ACTIVE, close_open_runs
from tests.support import mlp, regression, torch_state, train


@pytest.fixture(autouse=True)
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Stops:
    """Presses Stop at chosen points. Python looks for a signal as a function starts, and after a call into C."""

    def __init__(self, first=None, then_after=None):
        self.points, self.first, self.then_after = 0, first, then_after
        self.where = []

    def __enter__(self):
        sys.setprofile(self._count)
        return self

    def __exit__(self, *_):
        sys.setprofile(None)
        sys.settrace(None)

    def _count(self, frame, event, argument):
        if event == "c_return" or (event == "call" and self._can_stop(frame)):
            self.points += 1
            if self.points == self.first and frame.f_code.co_filename != __file__:
                sys.setprofile(None)
                sys.settrace(self._count_on if self.then_after else None)
                self._press(frame)

    def _count_on(self, frame, event, argument):
        if self._can_stop(frame):
            self.then_after -= 1
            if not self.then_after:
                sys.settrace(None)
                self._press(frame)

    def _can_stop(self, frame):
        """A generator that is closed, or has an error thrown in, is entered without that look."""
        return not frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_code.co_filename != __file__

    def _press(self, frame):
        self.where.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)


def block(precision, model, optimizer, x, y):
    with amp_nb.amp(precision, quiet=True, check=False):
        train(model, x, y, 1, optimizer)


def checked(precision, model, optimizer, x, y):
    with amp_nb.amp(precision, quiet=True):
        train(model, x, y, 1, optimizer)


def decorated(precision, model, optimizer, x, y):
    step = amp_nb.amp(precision, quiet=True, check=False)(train)
    for _ in range(2):
        step(model, x, y, 1, optimizer)


def with_own_autocast(precision, model, optimizer, x, y):
    with amp_nb.amp(precision, quiet=True, check=False):
        for _ in range(8):
            with torch.autocast("cpu"):
                model(x)
            x @ x.T


def trainable():
    model = nn.Linear(4, 4)
    model.bias.register_hook(abs)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), *regression(2)


def users_objects(model, optimizer, *_):
    state = [value for each in optimizer.state.values() for value in each.values()]
    tensors = [*model.parameters(), *(each.grad for each in model.parameters()), *state]
    return {
        "dtypes": {each.dtype for each in tensors if each is not None},
        "weights": [id(each) for each in (*model.parameters(), *optimizer.param_groups[0]["params"])],
        "hooks": list(model.bias._backward_hooks.values()),
        "attributes": {name: id(value) for name, value in vars(model).items()},
    }


@pytest.mark.parametrize(
    ("form", "precision", "count"),
    [
        (block, "bf16", 150),
        (block, "fp16", 200),
        (block, "bf16-true", 200),
        (block, "fp16-master", 150),
        (block, "fp64", 50),
        (checked, "bf16", 120),
        (checked, "fp16-master", 50),
        (decorated, "fp16", 80),
        (with_own_autocast, "bf16", 100),
    ],
)
def test_a_thousand_stops_at_random_points_leave_nothing_behind(form, precision, count, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", id)  # Python swallows a Stop that lands in a finalizer
    chance = random.Random(0)
    for _ in range(2):  # the first run of a process does more
        problem = trainable()
        with Stops() as whole:
            form(precision, *problem)
    before, pressed = torch_state(), 0
    while pressed < count:
        problem = trainable()
        objects = users_objects(*problem)
        stops = Stops(chance.randint(1, whole.points), chance.choice([None, chance.randint(1, 200)]))
        with contextlib.suppress(KeyboardInterrupt), stops:
            form(precision, *problem)
        pressed += bool(stops.where)
        assert torch_state() == before, stops.where
        assert users_objects(*problem) == objects, stops.where
        assert not ACTIVE
    gc.collect()
    assert torch_state() == before


def test_a_stop_as_autocast_is_switched_back_has_no_effect_later():
    with amp_nb.amp("bf16", quiet=True):
        abandoned = autocast_flags("cpu", False)
        abandoned.__enter__()
    del abandoned
    assert not torch.is_autocast_enabled("cpu")


def test_an_error_while_undoing_fails_the_block_and_keeps_its_report(monkeypatch):
    def restore(self):
        raise MemoryError("no room")

    monkeypatch.setattr(Scaler, "restore", restore)
    model, before = mlp(), torch_state()
    with pytest.raises(MemoryError), amp_nb.amp("bf16-true", quiet=True) as run:
        train(model, *regression(), 3)
    assert (run.report.status, run.report.error, run.report.steps) == ("error", "MemoryError: no room", 3)
    assert (torch_state(), model[0].weight.dtype) == (before, torch.float32)


def test_runs_that_stayed_open_are_closed_and_can_run_again():
    model, before = mlp(), torch_state()
    runs = [amp_nb.amp(precision, quiet=True).__enter__() for precision in ("fp16", "bf16-true")]
    train(model, *regression(), 1)
    assert (close_open_runs(), close_open_runs()) == (2, 0)
    assert (torch_state(), model[0].weight.dtype) == (before, torch.float32)
    with runs[0]:
        assert torch_state() != before
    assert torch_state() == before


def test_a_block_leaves_the_callers_locals_alone():
    def fit(lr=0.1, epochs=2):
        config = locals()
        with amp_nb.amp("fp32", quiet=True):
            train(mlp(), *regression(), 1)
        return config

    assert fit() == {"lr": 0.1, "epochs": 2}


def test_a_model_that_is_deleted_in_a_block_is_freed():
    model = mlp()
    alive = weakref.ref(model)
    with amp_nb.amp("fp32", quiet=True):
        train(model, *regression(), 3)
    del model
    gc.collect()
    assert alive() is None


def test_a_stop_that_lands_in_a_finalizer_still_ends_the_loop():
    class Stopped:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    model = mlp()
    with pytest.raises(KeyboardInterrupt), amp_nb.amp("bf16", quiet=True) as run:
        train(model, *regression(), 2)
        Stopped()
        train(model, *regression(), 5)
    assert (run.report.status, run.report.steps) == ("interrupted", 2)


def test_an_error_while_patches_are_taken_out_leaves_none_active(monkeypatch):
    def timed_out(self):
        monkeypatch.undo()
        raise TimeoutError

    before = torch_state()
    with pytest.raises(TimeoutError), amp_nb.amp("fp16", quiet=True):
        monkeypatch.setattr(Patch, "take_out", timed_out)
    assert not torch.is_autocast_enabled("cpu") and not torch_state()["owned"]
    with amp_nb.amp("fp16", quiet=True):
        pass
    assert torch_state() == before


def test_a_stop_cannot_come_while_torch_looks_up_data():
    """torch would swallow it there, and go on with a null pointer."""
    with amp_nb.amp("bf16", quiet=True):
        mlp()(torch.ones(4))
        with Stops() as stops:
            _ = torch.Tensor.data
    assert stops.points <= 1  # the end of the block itself
