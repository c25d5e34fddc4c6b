"""A non-finite run names its module, op, line and value, and blames precision only when fp32 is clean."""

import json

import pytest
import torch

from amp_nb.spec.report import Report
from amp_nb.views.why import why
from tests.support import t4, torch_state
from tests.support.cells import DATA, MLP, NORMED, loop, run_cell
from tests.support.faulty_cells import (
    ATTENTION,
    LOUD_ATTENTION,
    PRICES,
    PRODUCT_IN_THE_LOSS,
    UNCURED,
    run_uncured,
)

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
ROOTED = (
    """
    class Root(nn.Module):
        def forward(self, x):
            return (x - shift).sqrt()

    shift = -10
    model = nn.Sequential(nn.Linear(4, 4), Root(), nn.Linear(4, 4))
    """,
    DATA,
)
NAN_AT_STEP_7 = loop(
    10, optimizer="SGD(model.parameters(), lr=1e-3)", before="shift = 10 if step == 7 else -10"
)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_an_overflow_is_named_past_the_mask(device):
    with torch.device(device):
        ran = run_uncured(f"fp16 --device {device}", *LOUD_ATTENTION)
    fault = ran.fault
    assert (fault["verdict"], fault["module"], fault["type"], fault["op"]) == (
        "precision",
        "0",
        "Attention",
        "mm",
    )
    assert (fault["step"], fault["line"], fault["limit"]) == (1, ran.line_of("q @ q.T"), 65504)
    q = ran["model"][0].query(ran["x"]) * 400
    assert fault["value"] == pytest.approx((q @ q.T).max().item(), rel=0.01)
    for words in ("mm in model.0 (Attention)", f"line {fault['line']}", "limit of 65,504", "--fp32-ops 0 "):
        assert words in ran.warnings["overflow"]


@pytest.mark.parametrize("line", ["bf16", "debug bf16"])
def test_debug_does_not_advise_itself_for_a_spoiled_weight(line):
    ran = run_uncured(line, MLP, loop(5, before="model[0].weight.data.mul_(torch.nan if step == 4 else 1)"))
    assert "weight of 0 (Linear) already holds NaN" in ran.fault["cause"]
    assert ("under %%amp debug" in ran.fault["advice"]) == (line == "bf16")


def test_a_large_input_is_told_to_normalise():
    ran = run_uncured("fp16", *PRICES)
    assert ran.warnings["overflow"].endswith("normalise the input.")
    assert (ran.fault["op"], ran.fault["line"]) == ("cast", ran.line_of("model(x)"))


def test_a_loss_that_runs_in_16_bits_is_not_acquitted():
    fault = run_uncured("fp16 --scope cell", *PRODUCT_IN_THE_LOSS).fault
    assert fault["verdict"] == "unknown" and "Code outside any module runs in fp16" in fault["cause"]


@pytest.mark.parametrize("line", ["fp32", "bf16", "fp16", "bf16-true"])
def test_a_fault_that_fp32_shares_is_not_precision(line):
    ran = run_uncured(line, *ROOTED, NAN_AT_STEP_7)
    assert list(ran.warnings) == ["not-precision"] and "--keep-fp32" not in ran.warnings["not-precision"]
    assert (ran.fault["step"], ran.fault["type"], ran.fault["op"]) == (7, "Root", "sqrt")
    assert ran.fault["line"] == ran.line_of("sqrt")


@pytest.mark.parametrize("line", ["bf16", "fp16"])
@pytest.mark.parametrize(("tensor", "words"), [("x", "the input to model"), ("y", "y already holds")])
def test_bad_data_is_not_precision(line, tensor, words):
    ran = run_uncured(line, NORMED, loop(6, before=f"{tensor}[0, 0] = torch.nan if step == 4 else 0"))
    assert ran.fault["step"] == 4 and words in ran.warnings["not-precision"]


UNUSED_NAN = "raw = torch.full((2,), torch.nan)\n"


def test_nan_in_a_variable_that_the_loss_does_not_use_is_not_blamed():
    fault = run_uncured("bf16", NORMED, UNUSED_NAN, loop(2, loss="F.mse_loss(model(x), y.log())")).fault
    assert "raw" not in fault["cause"] and "Check the targets" in fault["advice"]


def test_a_row_that_is_masked_throughout_is_not_precision():
    cell = (
        ATTENTION.replace("triu(1)", "triu(0)"),
        DATA,
        "model = nn.Sequential(Attention(1), nn.Linear(4, 4))\n",
    )
    fault = run_uncured("fp16", *cell, loop()).fault
    assert (fault["verdict"], fault["op"]) == ("not-precision", "softmax")


def test_a_fault_in_the_loss_is_placed_there():
    ran = run_cell("fp16", MLP, loop(loss="(model(x) - 5).log().mean()"))
    assert (ran.fault["verdict"], ran.fault["line"]) == ("not-precision", ran.line_of("backward"))


@pytest.mark.parametrize("line", ["bf16", "fp16"])
def test_a_singular_gradient_is_traced_to_its_forward_op(line):
    cell = ROOTED[0].replace("(x - shift)", "(x * 0)"), DATA
    ran = run_uncured(line, *cell, loop(8))
    assert (ran.fault["what"], ran.fault["verdict"], ran.fault["op"]) == ("gradient", "not-precision", "sqrt")
    assert ran.fault["line"] == ran.line_of("sqrt")


DEEP = """
    hidden = (each for width in (4, 32, 32) for each in (nn.Linear(width, 32), nn.ReLU()))
    model = nn.Sequential(*hidden, nn.Linear(32, 4))
"""


@pytest.mark.parametrize("line", ["fp16", f"fp16 {UNCURED}"])
@pytest.mark.parametrize(
    ("model", "optimizer"), [("model = nn.Linear(4, 4)\n", "SGD"), (DEEP, "SGD"), (DEEP, "Adam")]
)
def test_a_learning_rate_that_diverges_is_not_blamed_on_precision(line, model, optimizer):
    ran = run_cell(line, DATA, model, loop(30, optimizer=f"{optimizer}(model.parameters(), lr=10)"))
    assert (ran.fault["verdict"], ran.fault["cures"]) == ("not-precision", [])
    assert "Lower the learning rate" in ran.fault["advice"] and "overflow" not in ran.warnings


def test_why_does_not_advise_itself():
    ran = run_uncured("fp16", PRICES[0], loop(20))
    assert "%amp why" in ran.warnings["many-skipped-steps"]
    text = why(ran.report).text
    assert "20 of 20 steps were skipped" in text and "%amp why" not in text


def test_why_says_a_failed_check_once():
    text = why(run_cell("fp16 --no-heal", *PRICES).report).text
    assert text.count("does not match fp32") == text.count("failed") == 1


def test_why_shows_the_check_and_each_cure_with_its_option():
    report = run_cell("fp16", *PRICES).report
    text = why(report).text
    assert report.check.message in text and report.cures
    assert all(each.module in text and each.option in text for each in report.cures)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_an_evaluation_that_overflows_is_explained(mode, device):
    with torch.device(device):
        ran = run_uncured(f"fp16 --device {device}", PRICES[0], f"with torch.{mode}():\n    model(x)\n")
    assert (ran.fault["what"], ran.fault["cures"][0]) == ("output", "--keep-fp32 0 --keep-fp32 2")


def test_several_models_are_told_apart():
    cell = DATA, "first, second = nn.Sequential(nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 4))\n"
    training = loop(loss="second(first(x) * 1e6).mean()", optimizer="SGD(first.parameters(), lr=0.1)")
    assert run_uncured("fp16", *cell, training).fault["cures"][0] == "--keep-fp32 second.0"


def test_a_compiled_model_is_replayed_eagerly():
    ran = run_uncured("fp16", PRICES[0], "model = torch.compile(model, backend='eager')\n", loop(3))
    assert (ran.fault["module"], ran.fault["verdict"]) == ("0", "precision")


def test_explaining_leaves_no_trace(capsys):
    cell = """
        class Counting(nn.Linear):
            def forward(self, x):
                print("called")
                self.calls += 1
                self.seen.append(self.calls)
                return super().forward(F.dropout(x, 0.1))

        model, hooked = Counting(4, 4), []
        model.calls, model.seen = 0, []
        model.register_forward_hook(lambda *_: hooked.append(1))
    """
    state = torch_state()
    ran = run_uncured("fp16", DATA, cell, loop(4, loss="model(x * (1e6 if step == 2 else 1)).mean()"))
    stream = torch.get_rng_state()
    assert "overflow" in ran.warnings and torch_state() == state
    assert (ran["model"].seen, len(ran["hooked"]), capsys.readouterr().out.count("called")) == (
        [1, 2, 3, 4],
        4,
        4,
    )
    run_uncured("fp32", DATA, cell, loop(4, loss="model(x).mean()"))
    assert torch.equal(torch.get_rng_state(), stream)


def test_a_model_that_cannot_run_twice_does_not_fail_the_cell():
    cell = """
        class Once(nn.Linear):
            def forward(self, x):
                return super().forward(x * next(gains))

        model, gains = Once(4, 4), iter([1e6])
    """
    assert "could not be replayed" in run_uncured("fp16", DATA, cell, loop(1)).warnings["non-finite"]


@pytest.mark.t4
def test_a_lagging_device_does_not_shift_the_blame():
    with torch.device("cuda"), t4.lag():
        assert run_uncured("bf16 --device cuda", *ROOTED, NAN_AT_STEP_7).fault["step"] == 7
        for line in ("fp16", "debug bf16"):
            fault = run_uncured(f"{line} --device cuda", *ROOTED, NAN_AT_STEP_7).fault
            assert (fault["step"], fault["op"]) == (7, "sqrt")


def test_the_view_survives_json_and_escapes_the_cells_text():
    ran = run_uncured("fp16", PRICES[0], loop(loss="model(x).mean()  # <script>"))
    view = why(Report.from_dict(json.loads(json.dumps(ran.report.to_dict(), allow_nan=False))))
    assert view == why(ran.report)
    assert "# <script>" in view.text and "<script>" not in view.html
    assert "%%amp fp16" in view.text and "× fp16's limit of 65,504" in view.text


def test_why_in_a_kernel(kernel):
    kernel.ok("model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))\nx = torch.tensor([[1e5, 2.0]])")
    kernel.ok(f"%%amp fp16 {UNCURED}\nloss = model(x).sum()\nloss.backward()")
    text = kernel.ok("%amp why").text
    assert "line 2  loss = model(x).sum()" in text and "--no-heal --keep-fp32 0" in text
    kernel.ok("%%amp fp16 --keep-fp32 0\nmodel(x).sum().backward()")
    assert "No loss or model output was seen" in kernel.ok("%amp why").text


def test_a_kernel_says_which_earlier_cell(kernel):
    kernel.ok("class Square(nn.Linear):\n    def forward(self, x):\n        return super().forward(x) ** 2")
    kernel.ok(f"%%amp fp16 {UNCURED}\nmodel = Square(1, 4)\nmodel(torch.tensor([3e4])).sum().backward()")
    text = kernel.ok("%amp why").text
    assert "line 3 of cell In[" in text or 'line 3 of the earlier cell that starts "class Square' in text


def test_a_model_from_an_earlier_cell_names_both_lines():
    earlier = run_uncured("fp32", ATTENTION)
    ran = run_uncured("fp16", *LOUD_ATTENTION[1:], Attention=earlier["Attention"])
    lines = earlier.line_of("q @ q.T"), ran.line_of("model(x)")
    assert (
        'on line {} of the earlier cell that starts "class Attention(nn.Module):", called from line {},'.format(
            *lines
        )
        in ran.warnings["overflow"]
    )


def test_an_output_that_outgrows_fp16_is_named_after_its_gradients_overflowed():
    prices = """
        x = torch.randn(32, 4)
        y = 200_000 + 50_000 * x[:, :1]
        model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1))
    """
    ran = run_uncured("fp16", prices, loop(120, optimizer="Adam(model.parameters(), 0.2)"))
    (fault,) = ran.report.details["why"]["faults"]
    assert (fault["what"], fault["verdict"], fault["module"]) == ("loss", "precision", "4")


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_lbfgs_gets_a_note_in_16_bits(precision):
    cell = """
        opt = torch.optim.LBFGS(model.parameters(), max_iter=2)
        opt.step(lambda: (loss := F.mse_loss(model(x), y), loss.backward())[0])
    """
    found = {each.code for each in run_uncured(precision, MLP, cell).report.findings}
    assert ("lbfgs-in-16-bits" in found) == (precision == "bf16")
