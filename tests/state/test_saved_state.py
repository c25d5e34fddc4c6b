"""The one walker finds state wherever Python keeps it, puts it back, and declines past its bound."""

import collections
import dataclasses
import functools
import random

import numpy
import pytest
import torch
from torch import nn

from amp_nb.state.reachable import CannotRepeat
from amp_nb.state.saved_state import SavedState

TOTAL = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Meter:
    made = 0

    def __init__(self):
        self.count = 0

    def add(self):
        global TOTAL
        self.count, Meter.made, TOTAL = self.count + 1, Meter.made + 1, TOTAL + 1


def test_every_kind_of_state_is_put_back():
    def count():
        nonlocal calls
        calls += 1

    def state():
        held = calls, meter.count, Meter.made, TOTAL, log, model.slotted, model.counts, model.array
        return repr((held, model.queue, hasattr(model, "extra"), model.random.getstate(), model.table[9_999]))

    calls, meter, log, model = 0, Meter(), [], nn.Linear(1, 1)
    model.callbacks = meter.add, functools.partial(log.append, 1), count
    model.slotted, model.counts, model.array = Slotted(), collections.Counter(), numpy.zeros(2)
    model.queue, model.random, model.table = (
        collections.deque([1], 2),
        random.Random(0),
        dict.fromkeys(range(10**4)),
    )
    before, saved = state(), SavedState([model])
    assert saved.changes() == [] and saved.tensors == [model.weight, model.bias]
    for _ in range(2):
        for callback in model.callbacks:
            callback()
        model.slotted.count, model.extra, model.table[9_999] = 1, 1, 1
        model.counts.update("ab"), model.queue.extend([2, 3]), model.array.fill(1), model.random.random()
        assert len(saved.changes()) == 12
        saved.restore()
        assert state() == before and saved.changes() == []


def test_it_declines_past_its_bound():
    with pytest.raises(CannotRepeat, match="too many"):
        SavedState([{"rows": list(range(100))}], limit=50)


def test_what_cannot_be_put_back_is_listed(tmp_path):
    with open(tmp_path / "log", "w") as file:
        batches = iter([1])
        assert SavedState([[file, batches]]).outlets == [file, batches]
    assert SavedState([file]).outlets == []


def test_a_cache_that_grew_is_cut_back_without_having_been_held():
    cache = {"keys": torch.ones(2, 20_000)}
    saved = SavedState([cache])
    saved.let_go_of_large_tensors()
    cache["keys"] = torch.cat([cache["keys"], torch.zeros(1, 20_000)])
    saved.restore()
    assert torch.equal(cache["keys"], torch.ones(2, 20_000))
