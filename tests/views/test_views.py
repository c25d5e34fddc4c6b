"""The views, from hand-built reports."""

import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter

from amp_nb import views
from amp_nb.spec.errors import AmpError
from amp_nb.spec.findings import Finding
from amp_nb.spec.report import Check, Comparison, Cure, ModuleRecord, OpRecord, OpTotals, Protected, Report
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
from amp_nb.views import units
from amp_nb.views.summary_card import dashboard

T4 = Runtime("colab", "cuda", "Tesla T4", ("fp16",), ("bf16",), capability=(7, 5), versions={"torch": "2.11"})
RUN = Report(
    precision="fp16",
    device="cuda",
    label="auto --fused",
    requested="auto",
    reason="Tesla T4 has Tensor Cores for fp16 but not for bf16",
    device_name="Tesla T4",
    cell="one",
    seconds=12.3,
    steps=1480,
    skipped_steps=2,
    step_kind="training",
    step_ms=20.0,
    step_ms_quartiles=(19.5, 21.0),
    timed_steps=1470,
    loss=0.0432,
    loss_scale=16384.0,
    memory_bytes=800 * 2**20,
    step_times=tuple((step, 20.0 + step % 3) for step in range(1, 1480, 3)),
    losses=tuple((step, 2 / step) for step in range(1, 1480, 3)),
    loss_scales=((1, 65536.0), (90, 32768.0), (300, 16384.0)),
    skipped_at=(90, 300),
    memory=((1, 7e8), (1400, 8e8)),
    modules=(
        ModuleRecord("", "Net", "float16", "float32", None, "net", 0, leaf=False),
        ModuleRecord("conv", "Conv2d", "float16", "float32", "float32", "net", 1),
        ModuleRecord("norm", "LayerNorm", "float32", "float16", "float32", "net", 1),
        ModuleRecord("fc1", "Linear", "float16", "float32", "float32", "net", 1),
        ModuleRecord("fc2", "Linear", "float16", "float16", "float32", "net", 1),
    ),
    findings=(Finding("a", "Look out. Do this."), Finding("b", "By the way. Do that.", "note")),
)


class Markup(HTMLParser):
    """What a reader sees with every style and picture stripped. It also checks that tags balance."""

    def __init__(self, view):
        super().__init__()
        self.tags, self.attributes, self._open, self._words = set(), set(), [], []
        self.feed(view.html)
        assert not self._open
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)
        self._open.append(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self._words.append(data)


def assert_says(view, *phrases):
    for form in (" ".join(view.text.split()), Markup(view).text):
        for phrase in phrases:
            assert phrase in form


def rows(view):
    return [" ".join(line.split()) for line in view.text.splitlines()]


def timed(label, ms, spread=0.02, **changes):
    quartiles = (ms * (1 - spread), ms * (1 + spread))
    return replace(RUN, label=label, precision=label[:4], step_ms=ms, step_ms_quartiles=quartiles, **changes)


def test_views_import_neither_torch_nor_ipython():
    check = "import sys, amp_nb.views; assert not {'torch', 'IPython', 'ipywidgets'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("shown", [views.summary(RUN), views.History([RUN])])
def test_ipython_displays_html_and_text(shown):
    data, _ = DisplayFormatter().format(shown)
    assert data["text/plain"] == repr(shown)
    assert "<div" in data["text/html"]


def test_the_summary_tells_the_whole_run_with_or_without_styles():
    report = replace(
        RUN,
        op_totals=OpTotals(4000, 3000),
        compiles=2,
        details={"facts": {"matmul precision": "high"}, "ranks": [{"rank": 1, "step_ms": 3.0, "steps": 9}]},
    )
    assert_says(
        views.summary(report),
        "fp16 on cuda (Tesla T4) · %%amp auto --fused",
        "Tesla T4 has Tensor Cores",
        "steps 1,480",
        "median step 20.0 ms",
        "loss scale 16384",
        "skipped 2",
        "peak memory 800 MiB",
        "75% of matrix products in fp16",
        "compiled 2 graphs",
        "matmul precision: high",
        "ranks: 3.00 ms (9 steps)",
        "Warning: Look out.",
        "Note: By the way.",
    )
    assert "emulated" not in views.summary(report).text


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"status": "error", "error": "KeyError: 'x'"}, ["failed", "Error: KeyError: 'x'"]),
        ({"status": "interrupted"}, ["interrupted"]),
        ({"emulated": True}, ["fp16 (emulated) on cuda"]),
        ({"step_kind": "evaluation"}, ["evaluation steps 1,480"]),
        ({"loss": math.nan}, ["loss nan"]),
    ],
)
def test_the_summary_says_what_was_unusual(changes, phrases):
    assert_says(views.summary(replace(RUN, **changes)), *phrases)


LAYERS = [f"base_model.model.model.layers.{index}" for index in range(36)]
NORMS = ("input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm")
DEEP = replace(
    RUN,
    findings=(),
    check=Check("passed", "passed: output within 0.1% of fp32's on the first batch"),
    op_totals=OpTotals(4000, 4000),
    details={"recent_loss": 0.05, "time": {"tokens_per_second": 12_345}},
    modules=tuple(
        ModuleRecord(f"{layer}.{name}", "RMSNorm", "float16", model="net", depth=6)
        for layer in LAYERS
        for name in NORMS
    ),
)


def cured(*names, layers=LAYERS, **changes):
    cures = (
        Cure(f"{layer}.{name}", "runs in fp32", 3, f"--keep-fp32 *.{name}", "its output reached 140,000")
        for name in names
        for layer in layers
    )
    check = Check("cured", "cured: output within 0.1% of fp32's on 2 batches")
    return replace(DEEP, **{"cures": tuple(cures), "check": check, **changes})


def test_a_healthy_run_takes_four_lines_with_what_the_rule_protects():
    report = replace(DEEP, protected=tuple(Protected(f"{each}.{NORMS[0]}", "rsqrt") for each in LAYERS))
    where, figures, products, check = views.summary(report).text.splitlines()
    assert where.startswith("fp16 on cuda") and "recent loss 0.05000" in figures
    assert products.startswith("100% of matrix products in fp16")
    assert products.endswith("fp32 kept in layers.*.input_layernorm, for rsqrt")
    assert check.startswith("check passed: ")
    assert "0.05000" in repr(views.History([report]))


def test_cures_fold_and_say_how_many_layers_they_cover():
    assert_says(
        views.summary(cured(NORMS[2])),
        "cured layers.*.post_feedforward_layernorm in fp32 from step 3: its output "
        "reached 140,000 To pin it, add --keep-fp32 *.post_feedforward_layernorm",
    )
    assert (
        "layers.*.input_layernorm (7 of 36) in fp32" in views.summary(cured(NORMS[0], layers=LAYERS[:7])).text
    )


def test_a_cured_layer_that_has_only_a_number_gets_its_model_and_type():
    layer = ModuleRecord("4", "Linear", "float16", model="net", depth=1)
    report = replace(RUN, modules=(layer,), cures=(Cure("4", "runs in fp32", 7),))
    assert "cured net.4 (Linear) in fp32 from step 7" in rows(views.summary(report))
    assert "4 Linear float16 in fp32 from step 7" in rows(views.dtypes(report))


@pytest.mark.parametrize(
    "changes",
    [
        {"status": "error", "error": "OutOfMemoryError: " + "CUDA is out of memory. " * 20},
        {"findings": (Finding("precision-lost", "It is far off. " * 20 + "Use fp32."),)},
        {"check": Check("failed", "failed: its output is not finite")},
    ],
)
def test_a_run_that_went_wrong_never_says_cured_and_no_line_is_long(changes):
    text = views.summary(cured(*NORMS, **changes)).text
    assert "cured" not in text and "tried" in text
    assert max(map(len, text.splitlines())) <= 160


def test_dtypes_lists_the_layer_types_and_counts_a_module_whose_children_never_ran():
    attention = ModuleRecord("attention", "MultiheadAttention", "float16", model="net", depth=1, leaf=False)
    view = views.dtypes(replace(RUN, modules=(RUN.modules[0], attention, *RUN.modules[1:])))
    assert rows(view)[1:3] == ["float16 Linear ×2, MultiheadAttention, Conv2d", "float32 LayerNorm"]


def test_a_live_frame_is_small_and_holds_warnings_but_no_notes():
    frame = views.summary(replace(RUN, status="running"))
    assert_says(frame, "running", "steps 1,480", "20.0 ms", "loss 0.04320", "skipped 2", "Look out.")
    assert "By the way" not in frame.html
    assert frame.html.count("<svg") == 1
    assert len(frame.html) < 5000


def test_a_run_with_nothing_measured_shows_no_placeholders():
    empty = Report("fp32", "cpu")
    for view in (views.summary(empty), dashboard(empty), views.dtypes(empty), views.ops(empty)):
        assert_says(view, "fp32 on cpu")
        assert "None" not in view.text + view.html


def test_the_terminal_line():
    assert views.line(replace(RUN, status="running")) == (
        "fp16 on cuda | step 1,480 | 20.0 ms/step | loss 0.04320 | scale 16384 | 2 skipped | 1 warning"
    )


def test_users_text_stays_text():
    odd = "<img src=x onerror=go()>\"'&\x1b[2J\ud800"
    report = replace(
        RUN,
        label=odd,
        reason=odd,
        device_name=odd,
        error=odd,
        modules=(ModuleRecord(odd, odd, odd, odd, odd, odd),),
        ops=(OpRecord(odd, odd, 1, (odd,), odd, odd),),
        cures=(Cure(odd, odd, 1, odd, odd),),
        protected=(Protected(odd, odd),),
        findings=(Finding("x", odd),),
        details={"facts": {odd: odd}, "compare": {"remark": odd}},
    )
    failed = replace(report, status="error")
    for view in (
        *(show(failed) for show in (views.summary, dashboard, views.dtypes, views.ops)),
        views.comparison(Comparison((report, failed), odd, odd, "tune", odd, report.findings)),
        views.info(Runtime(odd, "cpu", odd, versions={odd: odd}), Request(keep_fp32=(odd,)), {odd: odd}),
        views.History([report]).view(),
    ):
        markup = Markup(view)
        assert "img" not in markup.tags
        assert "onerror" not in markup.attributes
        assert "<img src=x" in markup.text
        assert b"\x1b" not in (view.text + view.html).encode()


@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.floats(), max_size=6))
def test_any_losses_give_a_chart_that_stays_in_its_box(values):
    report = replace(RUN, losses=tuple(enumerate(values)), loss=values[-1] if values else None)
    for view in (views.summary(report), dashboard(report)):
        for path in re.findall(' d="([^"]*)"', view.html):
            assert re.fullmatch(r"([ML]\d{1,3} \d{1,3}|[HV]\d{1,3}|v-22)*", path)


def test_the_dashboard_charts_everything_and_marks_skipped_steps():
    shown = dashboard(RUN)
    assert shown.html.count("<svg") == 4
    assert shown.html.count("v-22") == len(RUN.skipped_at)
    assert "65536 16384 █▅▁▁ step 1 1,480" in Markup(shown).text


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (units.milliseconds(0.5), "0.500 ms"),
        (units.milliseconds(999.7), "1.00 s"),
        (units.number(12345.6), "12,346"),
        (units.number(3e-7), "3.000e-07"),
        (units.size(1000 * 2**20), "0.977 GiB"),
        (units.size(12), "12 B"),
        (units.duration(59.97), "1 min 0 s"),
        (units.duration(7300), "2 h 1 min"),
        (units.percent(0.999), ">99%"),
        (units.percent(1.0), "100%"),
        (units.percent(0.001), "<1%"),
        (units.scale(0.25), "2**-2"),
    ],
)
def test_units(shown, expected):
    assert shown == expected


def tree(*modules):
    records = [
        ModuleRecord(name, kind, dtype, model="net", depth=name.count(".") + bool(name))
        for name, kind, dtype in [("", "Net", "float32"), *modules]
    ]
    view = views.dtypes(replace(RUN, modules=tuple(records)))
    return replace(view, text=re.sub("(?m)^float.*\n", "", view.text))  # the lists of layer types


def block(index, dtype="float16"):
    name = f"blocks.{index}"
    return [(name, "Block", "float32"), (f"{name}.fc", "Linear", dtype), (f"{name}.act", "GELU", "float16")]


def test_a_small_tree_lists_every_module_with_three_dtypes():
    assert rows(views.dtypes(RUN))[3:6] == [
        "module type parameters input output",
        "net Net float32 float16",
        "conv Conv2d float32 float32 float16",
    ]
    assert len(rows(views.dtypes(RUN))) == 4 + len(RUN.modules)


def test_folding_never_hides_a_block_with_another_dtype():
    blocks = [row for index in range(12) for row in block(index, "float32" if index == 5 else "float16")]
    view = tree(("embed", "Embedding", "float32"), *blocks)
    assert [row for row in rows(view) if row.startswith(("blocks", "fc"))] == [
        "blocks.0–4 ×5 Block float32",
        "fc Linear float16",
        "blocks.5 Block float32",
        "fc Linear float32",
        "blocks.6–11 ×6 Block float32",
        "fc Linear float16",
    ]
    assert "\n  blocks.5" in view.text  # beside embed, although its ModuleList has no record


def test_a_repeating_sequence_of_layers_folds():
    view = tree(*[(str(index), ("Linear", "ReLU")[index % 2], "float16") for index in range(9)])
    assert rows(view)[3:] == [
        "0–7 ×4 2 modules, repeated",
        "0 Linear float16",
        "1 ReLU float16",
        "8 Linear float16",
    ]


def test_like_layers_with_names_of_their_own_do_not_fold():
    assert len(rows(tree(*[(name, "Linear", "float16") for name in "qkvo"]))) == 7


def test_several_models_each_get_a_tree():
    modules = [
        ModuleRecord(model + path, "Linear", "float16", model=model, depth=bool(path))
        for model in ("gen", "critic")
        for path in ("", ".fc")
    ]
    lines = views.dtypes(replace(RUN, modules=tuple(modules))).text.splitlines()[3:]
    assert [line[:6].rstrip() for line in lines] == ["gen", "  fc", "critic", "  fc"]


def test_ten_thousand_modules_give_a_bounded_view():
    alike = tree(*[row for index in range(3333) for row in block(index)])
    assert len(rows(alike)) == 6
    assert "not shown" not in alike.text
    modules = tuple(ModuleRecord(f"m{i}", f"Kind{i}", "float16", depth=1) for i in range(10_000))
    report = replace(RUN, modules=modules)
    assert_says(views.dtypes(report), "10,000 modules", "9,920 more modules not shown")
    assert len(views.dtypes(report).html) < 100_000
    assert_says(views.dtypes(report), "and 9,992 more types")


def test_ops_show_what_autocast_did_first():
    records = (
        OpRecord("mm", "float16", 4, ("float16", "float16"), phase="backward"),
        *(OpRecord(f"op{i}", "float16", 1) for i in range(60)),
        OpRecord("softmax", "float32", 1, ("float32",), "kept in fp32"),
        OpRecord("mm", "float16", 2, ("float16", "float16"), "lowered", line=7),
    )
    view = views.ops(replace(RUN, ops=records, op_totals=OpTotals(4000, 3000, 6, 2048)))
    assert_says(
        view,
        "in 16 bits 75%",
        "casts 6",
        "saved for backward 2.00 KiB",
        "mm line 7 2 float16 float16 lowered softmax 1 float32 float32 kept in fp32",
        "12 more ops not shown",
        "Backward · 4 calls",
    )
    assert view.text.index("Forward") < view.text.index("Backward")


def test_info():
    assert_says(
        views.info(T4, Request(precision="bf16", fused=True), {"XLA_USE_BF16": "1"}),
        "host colab",
        "cuda (Tesla T4, capability 7.5)",
        "bf16 emulated, fp16 native",
        "auto picks fp16: Tesla T4 has Tensor Cores",
        "default %%amp bf16 --fused",
        "torch 2.11",
        "XLA_USE_BF16=1",
    )


def test_a_comparison_repeats_only_the_claims_that_it_was_given():
    def judged(label, ms, speedup, noise=False, remark=""):
        verdict = {"speedup": speedup, "within_noise": noise, "remark": remark}
        return timed(label, ms, metric=0.5, details={"compare": verdict})

    runs = (
        judged("fp32", 40.0, 1.0),
        judged("bf16", 39.0, 1.03, noise=True),
        judged("fp16", 10.0, None, remark="its loss left fp32's"),
        judged("fp16 --fused", 20.0, 1.9),
        replace(RUN, label="fp16 --compile", status="error", error="RuntimeError: no compiler"),
    )
    result = Comparison(runs, "fp16 --fused", "Fused wins.", "tune", "accuracy", RUN.findings)
    view = views.comparison(result)
    assert_says(
        view,
        "fp32 40.0 ms (39.2–40.8 ms) baseline 800 MiB 2 0.04320 0.5000",
        "within noise",
        "its loss left fp32's",
        "fp16 --compile failed RuntimeError: no compiler",
        "accuracy",
        "Verdict: Fused wins.",
        "Use this line: %%amp fp16 --fused",
        "Look out.",
    )
    assert re.findall(r"[\d.]+×", view.text) == ["1.90×"]
    assert len(set(re.findall('stroke-dasharray="([^"]*)"', view.html))) == len(runs)
    assert "Use this line" not in views.comparison(replace(result, kind="compare")).text
    assert_says(views.comparison(Comparison((), None)), "Compare")


def test_the_history_compares_with_the_fp32_run_of_the_same_cell():
    table = rows(views.History([timed("bf16", 10.0), timed("fp32", 20.0), timed("fp16", 20.5)]).view())
    assert "2.00× of #2" in table[2]
    assert "baseline" in table[3]
    assert "within noise of #2" in table[4]


@pytest.mark.parametrize(
    "other",
    [
        timed("bf16", 10.0, cell="two"),
        timed("bf16 --emulate", 10.0, emulated=True),
        timed("bf16", 10.0, device="cpu"),
        timed("bf16", 10.0, status="error"),
        timed("bf16", 10.0, timed_steps=2),
        timed("bf16", 10.0, details={"ranks": [{}, {}]}),
        timed("bf16", 14.0, spread=0.5),
        timed("bf16", 19.9, spread=0),
        replace(RUN, step_ms=None, step_ms_quartiles=None),
    ],
)
def test_the_history_claims_no_speed_up_without_grounds(other):
    assert "×" not in repr(views.History([timed("fp32", 20.0, spread=0), other]))


def test_the_history_leaves_a_trial_to_its_comparison():
    def trial(label, ms, speedup, noise):
        return timed(
            label, ms, device="cpu", details={"compare": {"speedup": speedup, "within_noise": noise}}
        )

    runs = (trial("fp32", 20.0, 1.0, False), trial("bf16", 10.0, 2.0, True), trial("fp16", 10.0, 1.8, False))
    view = views.History([*runs, timed("bf16", 5.0, device="cpu")]).view()
    assert re.findall(r"[\d.]+×.{9}", view.text) == ["1.80× in trial"]
    assert "within noise in trial" in rows(view)[3]
    # On a CPU a trial's memory is not the process's, so the two never share a column.
    assert view.text.count("800 MiB") == 1
    assert_says(views.comparison(Comparison(runs, "fp16")), "activations")


def test_runs_outside_a_cell_are_not_compared():
    assert "×" not in repr(views.History([timed("fp32", 20.0, cell=None), timed("bf16", 10.0, cell=None)]))


def test_the_history_is_a_sequence_that_exports(monkeypatch):
    history = views.History([timed("fp32", 20.0), RUN])
    assert (len(history), history[-1], list(history[1:])) == (2, RUN, [RUN])
    assert [Report.from_dict(run) for run in json.loads(history.to_json())["runs"]] == list(history)
    frame = history.to_dataframe()
    assert frame.loc[2, "label"] == RUN.label
    assert list(frame["precision"]) == ["fp32", "fp16"]
    assert views.History().to_dataframe().empty
    assert "No runs yet" in repr(views.History())
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(AmpError, match="needs pandas"):
        history.to_dataframe()
