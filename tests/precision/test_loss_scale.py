import math

from hypothesis import given
from hypothesis import strategies as st

from amp_nb.spec.loss_scale import MAX_SCALE, MIN_SCALE, LossScale, from_state

LIMIT, SMALLEST = 65504, 2.0**-24


def is_power_of_two(value):
    return math.frexp(value)[0] == 0.5


def rehearsal(peak, hidden_factor):
    """A pass whose leaves see `peak`, after a gradient `hidden_factor` times as large."""

    def rehearse(scale):
        if peak * hidden_factor * scale > LIMIT:
            return math.inf
        return peak * scale if peak * scale >= SMALLEST else 0.0

    return rehearse


@given(st.floats(-40, 18).map(lambda exponent: 2.0**exponent), st.floats(1, 500))
def test_calibration_neither_overflows_nor_wastes_the_range(peak, hidden_factor):
    scale, rehearse = LossScale(), rehearsal(peak, hidden_factor)
    scale.calibrate(rehearse)
    assert is_power_of_two(scale.value)
    assert math.isfinite(rehearse(scale.value))
    assert rehearse(scale.value) >= 2.0**-6 or scale.value == MAX_SCALE


@given(st.lists(st.tuples(st.booleans(), st.floats(0, 1e6)), max_size=60), st.booleans())
def test_any_history_keeps_a_power_of_two_that_survives_saving(passes, known):
    scale = LossScale(known=known, growth_interval=3)
    for clean, peak in passes:
        before = scale.value
        if clean:
            scale.succeeded(before, peak)
        else:
            scale.overflowed(before)
            assert scale.value < before or before == MIN_SCALE
        assert is_power_of_two(scale.value)
        assert MIN_SCALE <= scale.value <= MAX_SCALE
        assert from_state(scale.state_dict()) == scale


@given(st.lists(st.booleans(), max_size=30))
def test_a_fixed_scale_never_moves(passes):
    scale = LossScale(1024.0, dynamic=False, known=True, growth_interval=2)
    for clean in passes:
        scale.succeeded(1024.0) if clean else scale.overflowed(1024.0)
    assert scale.value == 1024


def test_it_grows_after_enough_clean_passes_and_halves_once_for_passes_at_one_scale():
    scale = LossScale(8.0, known=True, growth_interval=2)
    scale.succeeded(8.0)
    scale.succeeded(8.0)
    assert scale.value == 16
    scale.overflowed(16.0)
    scale.overflowed(16.0)
    assert scale.value == 8
