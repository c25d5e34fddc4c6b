"""Random models of listed and unlisted ops, with random side effects, stay near fp32 and are unharmed by the check."""

import dataclasses
import random

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import amp_nb
from tests.support import DTYPES, same_bits, weights
from tests.support.fragile_models import is_close

ROWS = torch.arange(16)
LISTED = [
    torch.tanh,
    F.gelu,
    lambda h: h + h.roll(1, 0),
    lambda h: h * h.flip(1),
    lambda h: F.layer_norm(h, [8]),
]
UNLISTED = [
    lambda h: (h + 500) - 500,
    lambda h: h * (ROWS[:, None] + 3000).to(h.dtype).cos(),
    lambda h: h.new_zeros(8).index_add_(0, ROWS[:8].repeat(400), h[0].repeat(400)) / 400 + h,
    lambda h: (1 - (h + 9).sigmoid()) * 3000,
    lambda h: (h * 400) * ((h * 400) ** 2).mean(1, keepdim=True).rsqrt(),
    lambda h: h.masked_fill(ROWS[:8] > 5, -1e9).softmax(1),
    lambda h: h[ROWS.flip(0)].cumsum(0) / 4,
]


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0

    def add(self):
        self.count += 1


SIDE_EFFECTS = [
    lambda block, h: block.flags.__ior__(block.flags << 1),
    lambda block, h: block.average.mul_(0.5).add_(h.detach().mean(0)),
    lambda block, h: block.tally.add(),
    lambda block, h: block.callback(),
    lambda block, h: block.table.__setitem__(0, block.table[0] + 1),
    lambda block, h: block.draws.append((random.random(), torch.rand(()).item())),
    lambda block, h: block.layer.bias.data.add_(0.01),
    lambda block, h: setattr(block.layer.bias, "data", block.layer.bias.data * 0.9),
    lambda block, h: block.norm(h.detach().float()),
]


class Block(nn.Module):
    def __init__(self, op, effect):
        super().__init__()
        self.op, self.effect, self.layer, self.norm = op, effect, nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("flags", torch.tensor(1))
        self.register_buffer("average", torch.zeros(8))
        self.tally, self.callback, self.table, self.draws = (
            Tally(),
            Tally().add,
            dict.fromkeys(range(99), 0),
            [],
        )

    def forward(self, x):
        hidden = self.layer(x)
        with torch.no_grad():
            self.effect(self, hidden)
        return self.op(hidden) + x

    def python_state(self):
        return self.tally, self.callback.__self__, self.table, self.draws


def trained(blocks, seed, precision, **options):
    torch.manual_seed(seed)
    random.seed(seed)
    model, x = nn.Sequential(*(Block(*each) for each in blocks)), torch.randn(16, 8)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with amp_nb.amp(precision, quiet=True, **options) as run:
        for _ in range(2):
            optimizer.zero_grad()
            (output := model(x)).square().mean().backward()
            optimizer.step()
    return output, weights(model), [each.python_state() for each in model], run.report


BLOCKS = st.tuples(st.sampled_from(LISTED + UNLISTED), st.sampled_from(SIDE_EFFECTS))


@settings(max_examples=25)
@given(st.lists(BLOCKS, min_size=1, max_size=4), st.integers(0, 99), st.sampled_from(list(DTYPES)))
def test_a_random_model_stays_near_fp32_and_ends_as_without_the_check(blocks, seed, precision):
    output, tensors, state, report = trained(blocks, seed, precision)
    _, unchecked_tensors, unchecked_state, _ = trained(blocks, seed, precision, check=False)
    assert (report.check.status, report.cures) == ("passed", ())
    assert same_bits(tensors, unchecked_tensors) and state == unchecked_state
    assert is_close(output, trained(blocks, seed, "fp32")[0], 0.03)
