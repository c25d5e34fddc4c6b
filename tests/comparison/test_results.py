"""What compare says about results, on real runs."""

import contextlib
import itertools
import re

import pytest
import torch
from torch import nn

import amp_nb
from amp_nb import views
from amp_nb.state.carried import CARRIED
from amp_nb.views.compared import of_each_run
from amp_nb.views.why import why
from tests.support import codes, mlp, regression, train

UNGUARDED = {"check": False, "heal": False}


def evaluation(model, x, calls=4):
    return torch.no_grad()(lambda: [model.eval()(x) for _ in range(calls)])


def test_outputs_are_set_beside_fp32s():
    model, (x, _) = mlp(outputs=5), regression()
    result = amp_nb.compare(evaluation(model, x), "bf16", **UNGUARDED)
    with torch.autocast("cpu", torch.bfloat16):
        got = model(x).float()
    expected, found = model(x), result.runs[1].details["outputs"]
    assert found["largest"] == pytest.approx((got - expected).abs().max().item())
    assert found["cosine"] == pytest.approx(
        torch.cosine_similarity(got.flatten(), expected.flatten(), 0).item()
    )
    assert (found["matches"], found["choices"]) == (4 * (got.argmax(1) == expected.argmax(1)).sum(), 64)
    assert [run["agrees"] for run in result.to_dict()["runs"]] == [True, True]
    assert "top-1 the same in" in views.comparison(result).text


def test_finite_outputs_that_are_wrong_rule_a_run_out():
    model, (x, _) = nn.Linear(4, 1), regression()
    nn.init.constant_(model.bias, 1000)  # bf16 has steps of 4 there
    result = amp_nb.compare(evaluation(model, x), "bf16", **UNGUARDED)
    assert (result.best, result.runs[1].agrees) == (result.runs[0].label, False)
    assert "model outputs differ from fp32's" in result.verdict


def test_an_overflow_is_ruled_out_and_why_tells_of_it():
    model, (x, _) = nn.Linear(4, 1), regression()
    result = amp_nb.compare(evaluation(model, x * 1e6), "fp16", heal=False)
    assert (result.best, result.runs[1].agrees) == (result.runs[0].label, False)
    assert {each.code for each in result.runs[1].warnings} <= codes(result)
    assert why(result.runs[1]).text in of_each_run(why, result).text
    assert "float16" in of_each_run(views.dtypes, result).text


def test_with_no_model_and_no_metric_nothing_is_claimed():
    points, found = 100 + torch.randn(32, 8, generator=torch.Generator().manual_seed(0)), []

    def search():
        squares = points.square().sum(1)
        found.append((squares - 2 * points @ points.T).argmin(1))

    result = amp_nb.compare(search, "bf16")
    assert [run.agrees for run in result.runs] == [None, None]
    assert "not compared" in result.verdict
    result = amp_nb.compare(search, "bf16", metric=lambda: (found[-1] == torch.arange(32)).float().mean())
    assert result.runs[1].agrees is False
    assert "against 1" in result.verdict


def test_generated_tokens_are_compared_only_while_both_were_fed_the_same():
    model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2, bias=False)).eval()
    model[0].weight.data = torch.tensor([[1.0, 1.0001], [-50.0, 50.0]])  # a tie in bf16, and then no tie
    model[1].weight.data = torch.eye(2)

    @torch.no_grad()
    def generate():
        token = torch.zeros(1, 1, dtype=torch.long)
        for _ in range(4):
            token = model(token).argmax(-1)

    result = amp_nb.compare(generate, "bf16", **UNGUARDED)
    found = result.runs[1].details["outputs"]
    assert (found["choice"], found["matches"], found["choices"], found["parted_at"]) == ("tokens", 0, 1, 2)
    assert result.runs[1].agrees is not True
    assert "other tokens" in views.comparison(result).text


def test_another_dropout_mask_is_no_wrong_result():
    torch.manual_seed(0)
    model, (x, y) = nn.Sequential(nn.Linear(4, 64), nn.Dropout(), nn.Linear(64, 4)), regression(512)

    def work():
        is_fp16 = torch.get_autocast_dtype("cpu") is torch.float16
        torch.rand(7 * is_fp16)  # as CUDA's dropout draws differently in 16 bits
        train(model, x, y + 5, 9, torch.optim.SGD(model.parameters(), lr=1e-3))

    result = amp_nb.compare(work, "fp16", steps=6)
    assert result.runs[1].details["outputs"]["distance"] > 0.1
    assert result.runs[1].agrees is True
    assert "its loss agrees" in result.verdict


def test_a_baseline_with_16_bit_weights_is_not_called_fp32():
    model, (x, _) = mlp().bfloat16(), regression()
    result = amp_nb.compare(evaluation(model, x.bfloat16(), 9), "bf16-true", steps=8)
    assert result.runs[0].precision == "bf16"
    assert "fp32" not in result.verdict
    assert "unchanged (bf16)" in views.comparison(result).text


def test_prints_are_labelled_and_shown_once_for_each_line(capsys):
    model = mlp()
    result = amp_nb.tune(lambda: (print("hello"), train(model, *regression(), 99)), steps=10, emulate=True)
    lines = capsys.readouterr().out.splitlines()
    expected = [line for run in result.runs for line in (f"--- {run.label} ---", "hello")]
    assert lines[: len(expected)] == expected and lines.count("hello") == len(result.runs)
    assert "option-unused" in codes(result)


def test_a_typo_shows_its_line(kernel):
    reply = kernel.ok("%%amp compare\nmodel = nn.Linear(2, 1)\nmodle(torch.ones(2))")
    assert reply.text.count("This cell, line 3\n    modle(torch.ones(2))\nNameError") == 1
    assert kernel.report()["best"] is None


def test_a_metric_left_over_from_an_earlier_run_is_not_used(kernel):
    cell = "for _ in range(50): out = model(x)\nscore = out.mean().item()"
    kernel.ok(f"model, x = nn.Linear(2, 1), torch.ones(2)\n{cell}")
    assert "from before the trials" in kernel.ok(f"%%amp compare bf16 --steps 3 --metric score\n{cell}").text
    assert [run["metric"] for run in kernel.report()["runs"]] == [None, None]


def test_tune_shows_its_progress(kernel):
    kernel.ok("model, x = nn.Linear(2, 1), torch.ones(2)")
    kernel.ok("import time, itertools\npauses = itertools.chain([0, 0, 1.1], itertools.repeat(0))")
    cell = (
        "assert not torch.is_autocast_enabled('cpu')\nfor _ in range(50): time.sleep(next(pauses)); model(x)"
    )
    reply = kernel.ok(f"%%amp tune bf16 --steps 9\n{cell}")
    frames = [each["text/plain"] for each in reply.frames]
    assert all(each.startswith("Tune") for each in frames)
    assert re.search(r"left\): [23] of 9 steps done", " ".join(frames[1].split()))
    assert any("of the budget left" in each and "baseline" in each for each in frames)
    assert f"bare %%amp, run %amp {kernel.report()['best']}" in frames[-1]


@pytest.mark.parametrize("verb", [amp_nb.compare, amp_nb.tune])
def test_a_cell_that_does_not_repeat_itself_is_not_blamed_on_a_precision(verb):
    model, seeds = mlp(), itertools.count()

    def work():
        evaluation(model, torch.randn(16, 4, generator=torch.manual_seed(next(seeds))), 9)()

    result = verb(work, "bf16", steps=9)
    assert [run.agrees for run in result.runs] == [None, None]
    assert "not-repeatable" in codes(result)


def test_a_trial_shows_its_cure_and_leaves_none():
    model, (x, _), before = mlp(), regression(), dict(CARRIED)
    model[0].weight.data *= 1e5
    model[1] = nn.LayerNorm(8)
    result = amp_nb.compare(evaluation(model, x), "fp16")
    assert result.runs[1].agrees is True
    assert f"Cured itself with {result.runs[1].cures[0].option}" in views.comparison(result).text
    assert CARRIED.items() <= before.items()


def test_a_bare_except_gets_no_steps_beyond_the_trial():
    model, (x, y) = mlp(), regression()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def loop():
        for _ in range(30):
            with contextlib.suppress(BaseException):
                model(x).sub(y).square().mean().backward()
                optimizer.step()

    assert [run.steps for run in amp_nb.compare(loop, ["bf16"], steps=8, quiet=True).runs] == [8, 8]


def test_a_failed_trial_shows_the_cause_of_its_error():
    def loop():
        raise KeyError("mine") from ValueError("the first")

    assert (
        "Caused by ValueError: the first" in views.comparison(amp_nb.compare(loop, ["bf16"], quiet=True)).text
    )
