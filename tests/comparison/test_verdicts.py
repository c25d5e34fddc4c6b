"""The choices of compare and tune, on scripted trials, so that nothing is timed."""

import random
from dataclasses import replace

import pytest

from amp_nb import views
from amp_nb.comparison import candidates
from amp_nb.comparison.budget import FREE_COMPILES, Budget
from amp_nb.comparison.lines import line_for
from amp_nb.comparison.precisions import compare_precisions, judge
from amp_nb.comparison.search import Search
from amp_nb.comparison.verdicts import over_bursts
from amp_nb.session.history import STATE
from amp_nb.spec.options import parse
from amp_nb.spec.report import Check, Report
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime

GB = 2**30


def timed(label, milliseconds, spread=0.02, losses=(4, 3, 2, 1), **fields):
    times = [milliseconds * (1 + spread * (step % 3 - 1)) for step in range(12)]
    return Report(
        label.split()[0], "cpu", label, steps=12, timed_steps=12, step_ms=milliseconds, seconds=0.01,
        step_ms_quartiles=(min(times), max(times)), step_times=tuple(enumerate(times)),
        losses=tuple(enumerate(losses)), **fields,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("run", "best", "agrees", "words"),
    [
        (timed("bf16", 5), "bf16", True, "2.00× as fast as fp32, and its loss agrees"),
        (timed("bf16", 20), "fp32", True, "2.00× as long"),
        (timed("bf16", 9.5), "fp32", True, "within noise"),
        (timed("bf16", 7, spread=0.5), "fp32", True, "within noise"),
        (replace(timed("bf16", 5), timed_steps=2), "fp32", True, "within noise"),
        (timed("bf16", 5, losses=()), "bf16", None, "its results were not compared"),
        (timed("bf16", 5, losses=(4, 4, 4, 4)), "fp32", False, "loss differs from fp32's"),
        (timed("bf16", 5, losses=(4, 3, 2, float("nan"))), "fp32", False, "not finite"),
        (timed("bf16", 5, metric=0.11), "fp32", False, "0.11 against 0.99"),
        (timed("bf16", 5, metric=float("nan")), "fp32", False, "nan against 0.99"),
        (timed("bf16", 5, check=Check("failed")), "fp32", False, "failed its check"),
        (timed("fp16", 5, skipped_steps=9), "fp32", False, "skipped 9 of 12"),
        (timed("bf16", 5, status="error"), "fp32", None, "bf16 failed"),
        (replace(timed("fp8", 5), precision="bf16"), "fp32", True, "nothing in it ran in fp8"),
        (timed("bf16", 5, emulated=True), None, True, "says nothing of real hardware"),
    ],
)
def test_verdicts(run, best, agrees, words):
    result = judge([timed("fp32", 10, metric=0.99), run], 12)
    assert (result.best, result.runs[1].agrees) == (best, agrees)
    assert words in result.verdict


class ScriptedTrials:
    saw_convolution = saw_fusable = True
    seconds_left, shortest_seconds = 100.0, 0.1
    label = staticmethod(line_for)

    def __init__(self, script, steps=20):
        self.script, self.steps, self.runtime = script, steps, Runtime(native=("bf16",))

    def run(self, request, seconds, rival_ms=None):
        return self.script(request)


def search(script, with_compile=False, memory=None, steps=20):
    trials = ScriptedTrials(script, steps)
    return Search(trials, lambda *_: None, memory).tune(Request("fp32"), ["bf16"], with_compile)


def figures(result):
    return {run.label: run.details["compare"]["speedup"] for run in result.runs}


def test_compare_claims_no_gain_that_does_not_repeat():
    times = iter([20, 10, 10, 10])  # the machine was busy during the first run
    trials = ScriptedTrials(lambda request: timed(request.arguments(), next(times)))
    result = compare_precisions(trials, [Request("fp32"), Request("bf16")], lambda *_: None)
    assert result.best == "fp32"
    assert "bf16 is within noise" in result.verdict


@pytest.mark.parametrize("verb", ["compare", "tune"])
def test_nothing_wins_over_a_line_that_never_ran(verb):
    def script(request):
        trials.seconds_left = 0
        return timed(request.arguments(), 10)

    trials = ScriptedTrials(script)
    if verb == "compare":
        result = compare_precisions(trials, [Request("fp32"), Request("bf16")], lambda *_: None)
    else:
        result = Search(trials, lambda *_: None).tune(Request("fp32"), ["bf16"], False)
    assert result.best is None
    assert "bf16" in result.verdict and "Raise --budget" in result.verdict


def test_compiling_is_not_charged_to_the_budget_unless_it_never_stops():
    now, compiles = [0.0], [0]
    budget = Budget(10, lambda: compiles[0], lambda: now[0])

    def pass_time(seconds, compiled):
        now[0] += seconds
        compiles[0] += compiled
        return budget.spent()

    assert [pass_time(1, False), pass_time(200, True), pass_time(1, False)] == [1, 1, 2]
    assert [pass_time(5, True) for _ in range(FREE_COMPILES)][-2:] == [2, 7]
    budget.start_trial()
    assert pass_time(200, True) == 7


def test_the_search_combines_gains_and_rejects_a_wrong_loss():
    def script(request):
        is_half = request.precision == "bf16"
        time = 10 * 0.8**request.channels_last * 0.9**request.fused * 0.5**is_half
        return timed(request.arguments(), time, losses=(4, 4, 4, 4) if is_half else (4, 3, 2, 1))

    result = search(script)
    assert result.best == "fp32 --channels-last --fused"
    assert "1.39× as fast" in result.verdict
    assert "differs from fp32's" in result.runs[-1].details["compare"]["remark"]
    assert [run.agrees for run in result.runs] == [True, True, True, False]


def test_only_the_winner_has_a_speed_up_and_it_matches_the_step_times():
    load = iter([30])  # the machine was busy during the first trial

    def script(request):
        return timed(request.arguments(), next(load, 10 * 0.8**request.channels_last))

    result = search(script)
    baseline, winner = result.runs[:2]
    assert {label: ratio for label, ratio in figures(result).items() if ratio} == {
        "fp32 --channels-last": pytest.approx(baseline.step_ms / winner.step_ms)
    }
    assert "1.25× as fast" in result.verdict


def test_a_row_is_marked_best_only_if_it_shows_the_smallest_time():
    def text(gain):
        return views.comparison(search(lambda r: timed(r.arguments(), 10 * gain**r.channels_last))).text

    assert "best" in text(0.8) and "not confirmed" not in text(1.1)
    assert "best" not in text(0.99) and "use this" in text(0.99) and "not confirmed" in text(0.99)
    emulated = views.comparison(judge([timed("fp32", 10), timed("bf16", 50, emulated=True)], 12)).text
    assert "best" not in emulated and "not measured" in emulated and "×" not in emulated


def test_the_search_rarely_finds_a_gain_in_noise():
    noise = random.Random(1)
    results = [
        search(lambda request: timed(request.arguments(), 10 * noise.gauss(1, 0.05))) for _ in range(100)
    ]
    assert sum(result.best != "fp32" for result in results) <= 2


def test_compile_says_how_many_steps_repay_it():
    def script(request):
        run = timed(request.arguments(), 5 if request.compile else 10)
        return replace(run, seconds=3.06 if request.compile else 0.12)

    assert "--compile" not in search(script).best
    assert "600 steps repay" in search(script, with_compile=True).verdict


@pytest.mark.parametrize(
    ("ready", "with_compile", "best"),
    [(True, True, "fp8 --compile"), (True, False, "fp32"), (False, True, "fp32")],
)
def test_fp8_is_tried_only_compiled_and_where_it_is_native(monkeypatch, ready, with_compile, best):
    monkeypatch.setattr(candidates, "fp8_is_ready", lambda runtime: ready)
    result = search(lambda r: timed(r.arguments(), 5 if r.precision == "fp8" else 10), with_compile)
    assert result.best == best


@pytest.mark.parametrize(
    ("loading", "steps", "best", "asks_for_more"),
    [(0, 20, "fp32", False), (90, 20, "fp32 --workers 4", True), (72, 40, "fp32 --workers 8", False)],
)
def test_workers_are_searched_when_the_loop_waits(loading, steps, best, asks_for_more):
    def script(request):
        wait = max(loading / request.workers - 10, 0) if request.workers else loading
        return timed(request.arguments(), 10 + wait, time_ms={"data": wait, "forward": 10})

    result = search(script, steps=steps)
    assert result.best == best
    assert any("--workers" in run.label for run in result.runs) == bool(loading)
    assert ("--steps 40" in result.verdict) == asks_for_more


def test_batches_that_arrive_in_bursts_are_timed_by_their_mean():
    times = [(step, 85 if step > 8 and step % 4 == 1 else 5) for step in range(3, 21)]
    assert over_bursts(replace(timed("fp32", 5), step_times=tuple(times)), 4).step_ms == 25


def sized(request, room=None):
    """Weights and optimizer of 8 GB, and activations of 16."""
    is_half, is_true = request.precision != "fp32", request.precision == "bf16-true"
    size = int((8 * 0.5**is_true + 16 * 0.5**is_half * 0.25**request.recompute) * GB)
    if room and size > room * GB:
        failure = {"failure": {"out_of_memory": True}}
        return Report(request.precision, "cpu", request.arguments(), status="error", details=failure)
    return timed(request.arguments(), 10 * 0.9**is_half * 1.3**request.recompute, memory_bytes=size)


@pytest.mark.parametrize(
    ("limit", "best"),
    [
        (30, "bf16"),
        (20, "bf16"),
        (13, "bf16 --recompute"),
        (7, "bf16-true --recompute"),
        (5, None),
    ],
)
def test_the_fastest_line_that_fits(limit, best):
    result = search(sized, memory=limit * GB)
    assert result.best == best
    assert f"fits in {limit}." in result.verdict
    assert best or "bf16-true --recompute, took 6.00 GiB" in result.verdict


@pytest.mark.parametrize(("room", "agrees"), [(13, True), (11, None)])
def test_where_fp32_runs_out_of_memory_a_line_that_fits_is_still_found(room, agrees):
    result = search(lambda request: sized(request, room))
    winner = next(run for run in result.runs if run.label == result.best)
    assert (result.best, winner.agrees) == ("bf16 --recompute", agrees)
    assert ("not compared" in result.verdict) == (agrees is None)


def test_a_line_switches_off_what_the_kernels_default_has_on():
    STATE.default = Request().updated(fused=True, compile=True, workers=2, heal=False, quiet=True)
    wanted = Request("bf16", channels_last=True, quiet=True)
    line = line_for(replace(wanted, quiet=False))
    assert line == "bf16 --channels-last --no-fused --no-compile --heal --workers 0"
    assert parse(line).request(STATE.default) == wanted
