"""Values keep their bits between dtypes, and stochastic rounding is right on average."""

import pytest
import torch

from amp_nb.precision.weights.rounding import StochasticRounding, merge_into, remainder_in_fp16

HALVES = [torch.bfloat16, torch.float16]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def test_every_bf16_value_in_range_comes_back_from_fp16():
    values = every_value(torch.bfloat16)
    values = values[values.abs() <= 65_280]
    data = torch.cat([values, torch.ones(100 * len(values), dtype=torch.bfloat16)]).view(-1, 2).t()
    remainder, narrow = remainder_in_fp16(data), data.half()
    restored = narrow.bfloat16()
    assert not torch.equal(restored, data)
    remainder.put_into(restored)
    assert torch.equal(restored.view(torch.int16), data.view(torch.int16))
    assert remainder.places.nbytes + remainder.values.nbytes < data.nbytes * 0.04


@pytest.mark.parametrize("shape", [(), (1,), (2, 2)])
def test_a_value_that_the_cell_has_changed_is_not_put_back(shape):
    data = torch.full(shape, 1e-12, dtype=torch.bfloat16)
    for narrow, expected in ((data.half(), data), (data.half() + 1, torch.ones_like(data))):
        restored = narrow.bfloat16()
        remainder_in_fp16(data).put_into(restored)
        assert torch.equal(restored, expected)


@pytest.mark.parametrize("values", [[1.0, 1e5], [1.0, float("nan")], [1e-9] * 100])
def test_fp16_does_not_suit_huge_values_or_many_tiny_ones(values):
    assert remainder_in_fp16(torch.tensor(values, dtype=torch.bfloat16)) is None


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [1 + 2e-4, 1 - 2e-4, -0.0301, 3.3e-7])
def test_stochastic_rounding_is_right_on_average(dtype, value):
    wide = torch.full((2**19,), value)
    narrow = StochasticRounding().copy(torch.empty_like(wide, dtype=dtype), wide)
    low, high = narrow.double().unique().tolist()
    assert narrow.double().mean().item() == pytest.approx(wide[0].item(), abs=(high - low) / 200)


@pytest.mark.parametrize("dtype", HALVES)
def test_it_keeps_the_values_that_fit_and_the_cells_random_stream(dtype):
    values, state = every_value(dtype), torch.get_rng_state()
    values = values[~(values.abs().float() < 2.0**-118) | (values == 0)]
    narrow = StochasticRounding().copy(torch.empty_like(values), values.float())
    torch.testing.assert_close(narrow, values, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(torch.get_rng_state(), state)


def test_merging_takes_only_what_has_changed():
    wide = torch.randn(3, 2**18)
    before, narrow = wide.clone(), wide.bfloat16()
    narrow[1, -1] = before[1, -1] = 7
    assert torch.equal(merge_into(wide, narrow), before)
