"""%%amp debug measures each layer, finds the smallest cure, and changes nothing."""

import json
import random

import pytest
import torch

from amp_nb.spec.report import Report
from amp_nb.views.debug import debug
from tests.support import codes, same_bits, torch_state, weights
from tests.support.cells import DATA, MLP, loop, run_cell
from tests.support.faulty_cells import LATITUDES, PRICES, ROTARY, run_uncured

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
AWKWARD = """
    import random
    from torch.utils.checkpoint import checkpoint

    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.utils.spectral_norm(nn.Linear(4, 8))
            self.middle = nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(0.3))
            self.inner = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1))
            self.last, self.calls = nn.Linear(8, 1), 0

        def forward(self, x):
            self.calls += 1
            x.mul_(1 + random.random() / 100)
            hidden = self.middle(self.first(x + torch.randn_like(x) / self.calls))
            return self.last(checkpoint(self.inner, hidden, use_reentrant=reentrant)) * gain

    random.seed(0)
    model, gain, outputs = Awkward(), torch.ones((), requires_grad=True), []
    model.last.register_forward_hook(lambda module, args, output: outputs.append(output.sum().item()))
"""


def layers(ran):
    return {row["name"]: row for row in ran.report.details["debug"]["layers"]}


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("line", ["bf16", "fp16", "fp32", "bf16-true"])
def test_the_result_and_the_random_streams_are_as_without_it(line, reentrant, device):
    state, ends = torch_state(), []
    for verb in ("", "debug"):
        with torch.device(device):
            ran = run_cell(f"{verb} {line} --device {device}", DATA, AWKWARD, loop(12), reentrant=reentrant)
            tensors = {
                **weights(ran["model"]),
                "gain": ran["gain"].grad,
                "x": ran["x"],
                "next": torch.rand(4),
            }
        ends.append(
            (tensors, ran["losses"], ran["outputs"], random.random(), ran.report.steps, ran.report.modules)
        )
    assert same_bits(ends[0][0], ends[1][0]) and ends[0][1:] == ends[1][1:]
    assert "debug-incomplete" not in codes(ran.report) and layers(ran)["inner"]["gradients"]
    assert torch_state() == state


def test_magnitudes_and_underflow_are_those_of_fp32():
    cell = """
        model = nn.Sequential(nn.Linear(1, 4, bias=False), nn.Identity())
        model[0].weight.data = torch.tensor([[1e-9], [1.0], [2.0], [3000.0]])
        (model(torch.ones(1, 1)) * torch.tensor([1e-6, 1e-9, 1e-9, 1e-9])).sum().backward()
    """
    ran = run_cell("debug fp16 --loss-scale 1024", cell)
    activations, gradients = layers(ran)["0"]["activations"], layers(ran)["0"]["gradients"]
    assert (activations["peak"], activations["exponents"]) == (3000, [[-30, 1], [0, 1], [1, 1], [11, 1]])
    assert (activations["underflow"]["fp16"], activations["underflow"]["bf16"]) == (0.25, 0)
    assert gradients["peak"] == pytest.approx(1e-6)
    assert (gradients["underflow"]["fp16"], gradients["underflow"]["fp16_scaled"]) == (0.75, 0)
    assert (
        "75% of the gradients of model.0 (Linear)"
        in run_cell("debug fp16 --loss-scale off", cell).warnings["debug-underflow"]
    )


@pytest.mark.parametrize(
    ("line", "cell", "keep"),
    [("bf16", ROTARY, ["rotary"]), ("fp16", PRICES, ["0", "2"]), ("bf16", LATITUDES, ["0"])],
)
def test_the_printed_line_is_the_smallest_that_cures(line, cell, keep):
    ran = run_uncured(f"debug {line}", *cell)
    data = ran.report.details["debug"]
    assert sorted(data["keep"]) == keep and data["error_after"] <= data["tolerance"]
    assert data["line"] in debug(ran.report).text and "debug-error" in ran.warnings
    cured = run_cell(data["line"].replace("%%amp", "debug"), *cell)
    assert cured.failure is None and not cured.warnings and cured.report.details["debug"]["line"] is None


def test_modules_are_ranked_by_the_error_that_they_add():
    ran = run_uncured("debug bf16", *ROTARY)
    assert layers(ran)["rotary"]["error"] > 0.5 > 0.02 > layers(ran)["head"]["error"] > 0
    assert "rotary (Rotary) adds the most error" in ran.warnings["debug-error"]
    text = debug(ran.report).text
    assert text.index("rotary Rotary") < text.index("head Linear")


def test_an_outlier_between_the_sampled_batches_is_measured():
    ran = run_uncured("debug fp16", MLP, loop(6, loss="F.mse_loss(model(x * (1e5 if step == 4 else 1)), y)"))
    assert ran.report.details["debug"]["keep"] == ["0"]
    assert "overflows fp16" in debug(ran.report).text


def test_a_layer_close_to_the_limit_is_named():
    cell = """
        model = nn.Sequential(nn.Linear(1, 1), nn.Tanh())
        nn.init.ones_(model[0].weight)
        model(torch.tensor([5e4]))
    """
    assert "model.0 (Linear) reaches 49,984" in run_uncured("debug fp16", cell).warnings["debug-near-limit"]


SCORES = """
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.value = nn.Linear(1, 1)

        def forward(self, x):
            scores = x @ x.T
            mask = torch.full_like(scores, torch.finfo(scores.dtype).min).triu(1)
            return (scores + mask).softmax(-1) @ self.value(x / 100)

    model, x = nn.Sequential(nn.Identity(), Attention(), nn.Linear(1, 1)), torch.tensor([[1.0], [0.5]])
"""


@pytest.mark.parametrize("line", ["fp16", "bf16", "fp32"])
def test_values_inside_a_module_count_between_the_replayed_batches(line):
    ran = run_uncured(f"debug {line}", SCORES, "for gain in [1] * 14 + [240, 1]:\n    model(x * gain)\n")
    assert layers(ran)["1"]["largest"] == {"value": 57_600, "op": "mm"}
    lead = debug(ran.report).text.splitlines()[1]
    assert (
        lead.startswith("Least headroom: 1 Attention reaches 57,600 in mm, 88% of")
        and "16 model calls" in lead
    )
    assert ("debug-near-limit" in ran.warnings) == (line == "fp16")


def test_a_mask_is_not_taken_for_a_large_value():
    ran = run_uncured("debug fp16", SCORES, "model(x * 100)\n")
    assert layers(ran)["1"]["largest"] == {"value": 10_000, "op": "mm"} and not ran.warnings


def test_the_line_for_a_value_near_the_limit_gives_it_room():
    cell = SCORES, "model(x * 240)\n"
    ran = run_uncured("debug fp16", *cell)
    line = ran.report.details["debug"]["line"]
    assert "--fp32-ops 1" in line and "needs no" not in debug(ran.report).text
    assert not run_cell(line.replace("%%amp", "debug"), *cell).warnings


def test_an_overflow_that_never_reaches_the_output_is_shown_at_its_true_size():
    cell = """
        class Squash(nn.Module):
            def forward(self, x):
                return (x * x).tanh()

        model = nn.Sequential(nn.Linear(1, 1, bias=False), Squash())
        nn.init.ones_(model[0].weight)
        for value in (1.0, 1024.0):
            model(torch.tensor([value]))
    """
    warning = run_uncured("debug fp16", cell).warnings["debug-near-limit"]
    assert "model.1 (Squash) reaches 1,048,576 in mul, beyond" in warning


def test_the_nearest_layer_is_named_and_the_rows_are_sorted_and_few():
    cell = """
        model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(12)))
        for layer, gain in zip(model, [4e4, 1e-4, *[1] * 8, 1, 1.5e4]):
            nn.init.constant_(layer.weight, gain)
        model(torch.ones(1)).mul(1e-9).backward()
    """
    ran = run_uncured("debug fp16", cell)
    assert ran.warnings["debug-near-limit"].startswith("model.11 (Linear) reaches 60,0")
    lines = debug(ran.report).text.splitlines()
    start = lines.index("Activations · least headroom first, 8 of 12 layers")
    assert [each.split()[0] for each in lines[start + 2 : start + 5]] == ["11", "0", "1"]
    assert lines[start + 10].startswith(("Error added", "Gradients"))


def test_gradients_are_shown_scaled_under_a_heading_that_says_so():
    ran = run_cell(
        "debug fp16 --loss-scale 1024", "model = nn.Linear(1, 1)\n(model(torch.ones(1)) * 3).backward()"
    )
    shown = debug(ran.report).text.partition("Gradients · ")[2]
    assert shown.startswith("multiplied by the loss scale") and " 3,072 " in shown


def test_an_output_far_from_fp32_is_a_warning_even_if_no_one_layer_adds_much():
    cell = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(1, 1, bias=False)
                nn.init.constant_(self.layer.weight, 1.003)

            def forward(self, x):
                return self.layer(x) - 1

        Net()(torch.ones(1))
    """
    ran = run_uncured("debug bf16", cell)
    assert max(row["error"] for row in layers(ran).values()) < 0.1
    assert "is 100.0% away from fp32's" in ran.warnings["debug-error"]


def test_a_cured_model_is_measured_with_its_cure():
    ran = run_cell("debug fp16", *PRICES)
    assert ran.report.cures and not ran.warnings and ran.report.details["debug"]["line"] is None
    assert ran.report.cures[0].option in debug(ran.report).text


def test_an_fp32_run_previews_bf16_and_warns_of_nothing():
    ran = run_uncured("debug fp32", *ROTARY)
    assert ran.failure is None and not ran.warnings
    assert ran.report.details["debug"]["line"].startswith("%%amp bf16")


def test_the_view_survives_json_and_escapes_names():
    cell = (
        "model = nn.Sequential()\nmodel.add_module('<b>', nn.Linear(4, 1))\nmodel(x * 1e6).sum().backward()\n"
    )
    report = run_uncured("debug fp16", DATA, cell).report
    view = debug(Report.from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False))))
    assert view == debug(report) and "<svg" in view.html and "&lt;b&gt;" in view.html


def test_a_cell_with_no_model_is_told_so():
    assert "No layer was measured" in debug(run_cell("debug bf16", "torch.eye(2) @ torch.eye(2)").report).text


def test_debug_in_a_kernel(kernel):
    reply = kernel.ok(
        "%%amp debug fp16\nmodel = nn.Sequential(nn.Linear(4, 4))\nmodel(torch.ones(1, 4)).sum().backward()"
    )
    assert all(
        words in reply.text for words in ("Error added", "Activations", "Gradients", "needs no --keep-fp32")
    )


def test_a_key_value_cache_is_not_extended_by_the_replays():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    cell = """
        model = T5(config).eval()
        options = dict(min_new_tokens=3, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        logits = torch.cat(model.generate(torch.arange(2, 6)[None], **options).logits)
    """
    plain, debugged = (
        run_cell(line, cell, T5=transformers.T5ForConditionalGeneration, config=config)
        for line in ("bf16", "debug bf16")
    )
    assert torch.equal(plain["logits"], debugged["logits"]) and "debug-incomplete" not in codes(
        debugged.report
    )
