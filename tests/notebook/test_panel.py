"""The panel's widgets, on a hand-built runtime. test_browser.py clicks the real thing."""

import json
import re
from dataclasses import fields, replace

import ipywidgets as widgets
import pytest
from IPython.core.formatters import DisplayFormatter

from amp_nb import backends
from amp_nb.notebook.panel import close_all, panel, registry
from amp_nb.session.history import STATE, KernelState
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import make_plan
from amp_nb.spec.report import Comparison, Report
from amp_nb.spec.request import Request, flag_for
from amp_nb.spec.runtime import Runtime

GPU = Runtime("colab", "cuda", "Tesla P4", emulated=("fp16",))
CPU = Runtime("colab", "cpu", "Some CPU", native=("bf16",), emulated=("fp16",))
RUN = Report("bf16", "cpu", label="bf16", steps=7, step_ms=2.0, losses=((1, 2.0), (7, 1.0)))


@pytest.fixture(autouse=True)
def fresh_kernel(monkeypatch):
    def detect(device=None):
        if device not in (None, "cpu", "cuda"):
            raise AmpError(f"There is no {device} here.")
        return GPU if device == "cuda" else CPU

    close_all()
    monkeypatch.setattr(backends, "detect", detect)
    for name, value in vars(KernelState()).items():
        monkeypatch.setattr(STATE, name, value)
    yield
    close_all()


def walk(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from walk(child)


def toggles(box):
    return next(each for each in walk(box) if isinstance(each, widgets.ToggleButtons))


def control(box, description):
    return next(each for each in walk(box) if getattr(each, "description", "").startswith(description))


def html(box):
    return "".join(each.value for each in walk(box) if isinstance(each, widgets.HTML))


def words(box):
    return re.sub("<[^>]*>", "", html(box))


def open_widgets():
    module = widgets.widgets.widget
    return len(module._instances if hasattr(module, "_instances") else widgets.Widget.widgets)


def test_it_shows_the_runtime_with_core_widgets_only():
    box = panel()
    assert toggles(box).options == ("auto", "fp32", "bf16", "fp16")
    for phrase in ("Some CPU", "means bf16", "native", "emulated", "No runs yet"):
        assert phrase in html(box)
    assert {each._model_module for each in walk(box)} == {"@jupyter-widgets/controls"}
    assert "http" not in html(box)


def test_a_click_sets_the_default_and_panels_stay_in_step():
    STATE.set_default(Request(fused=True))
    one, two = panel(), panel()
    toggles(one).value = "fp16"
    assert STATE.default == Request("fp16", fused=True)
    assert toggles(two).value == control(two, "--precision").value == "fp16"
    STATE.set_default(Request("fp32"))
    assert toggles(one).value == toggles(two).value == "fp32"
    assert not control(one, "--fused").value


def test_a_further_precision_leaves_no_toggle_down():
    box = panel()
    control(box, "--precision").value = "bf16-true"
    assert STATE.default.precision == "bf16-true"
    assert toggles(box).value is None
    toggles(box).value = "auto"
    assert control(box, "--precision").value == STATE.default.precision == "auto"


def test_more_sets_every_option():
    typed = {
        "precision": "fp16",
        "device": "CPU",
        "scope": "model",
        "outputs": "raw",
        "loss_scale": "2**10",
        "keep_fp32": "head blocks.*.norm",
        "env": "A=1 'B=x y'",
        "nproc": "2",
        "strategy": "fsdp",
    }
    box, other = panel(), panel()
    for field in fields(Request):
        control(box, flag_for(field.name)).value = typed.get(field.name, True)
        assert getattr(STATE.default, field.name) != field.default
    assert STATE.default.keep_fp32 == ("head", "blocks.*.norm")
    assert STATE.default.env == (("A", "1"), ("B", "x y"))
    assert control(box, "--loss-scale").value == control(other, "--loss-scale").value == "1024"


def test_showing_a_default_does_not_rewrite_it():
    panel()
    request = Request(keep_fp32=(dict,), loss_scale=0.25, env=(("A", "it's"),))
    STATE.set_default(request)
    assert STATE.default is request


@pytest.mark.parametrize(
    ("option", "text", "says"),
    [
        ("--loss-scale", "1000", "Did you mean 1024?"),
        ("--device", "mps", "There is no mps here."),
        ("--keep-fp32", "'<b>", "&lt;b&gt;. Close it."),
        ("--nproc", "0", "is not a count"),
    ],
)
def test_bad_text_is_explained_and_kept_for_correction(option, text, says):
    box = panel()
    field = control(box, option)
    before, field.value = field.value, text
    assert says in words(box)
    assert (field.value, STATE.default) == (text, Request())
    field.value = before
    assert says not in words(box)


def test_an_unavailable_precision_springs_back():
    STATE.set_default(Request(device="cuda"))
    box = panel()
    assert "unavailable" in html(box)
    toggles(box).value = "bf16"
    assert "Tesla P4 cannot run bf16" in html(box)
    assert toggles(box).value == STATE.default.precision == "auto"
    assert toggles(box).index == 0


def test_a_slow_choice_is_flagged_at_once_and_only_once():
    box = panel()
    toggles(box).value = "fp16"
    assert html(box).count("only emulates fp16") == 1
    STATE.record(replace(RUN, findings=make_plan(STATE.default, CPU).findings))
    assert html(box).count("only emulates fp16") == 1


def test_it_mirrors_a_running_cell_with_few_messages(monkeypatch):
    box, sent = panel(), []
    for each in walk(box):
        each.observe(sent.append)
    monkeypatch.setattr(registry, "FRAME_SECONDS", 0)
    for steps in (11, 12):
        STATE.show(replace(RUN, status="running", steps=steps))
        assert f">{steps}<" in html(box)
    assert len(sent) == 2
    monkeypatch.setattr(registry, "FRAME_SECONDS", 3600)
    for steps in range(13, 100):
        STATE.show(replace(RUN, status="running", steps=steps))
    assert len(sent) == 3
    STATE.record(replace(RUN, steps=100))
    assert ">100<" in html(box)
    assert "running" not in html(box)


def test_a_panel_whose_output_was_cleared_gets_no_frames_and_is_closed_first():
    kept, cleared = panel(), panel()
    for count in (1, 0):
        cleared.set_state({"_view_count": count})
    STATE.show(replace(RUN, status="running"))
    assert "running" in html(kept)
    assert "running" not in html(cleared)
    for _ in range(registry.MAX_PANELS - 1):
        panel()
    assert cleared.comm is None
    assert kept.comm is not None


def test_panels_do_not_pile_up():
    before = open_widgets()
    panel().close()
    assert (open_widgets(), STATE.listeners) == (before, [])
    boxes = [panel() for _ in range(registry.MAX_PANELS + 3)]
    assert [box.comm is not None for box in boxes] == [False] * 3 + [True] * registry.MAX_PANELS
    assert len(STATE.listeners) == 1
    close_all()
    assert (open_widgets(), STATE.listeners) == (before, [])


def test_it_adopts_a_tuned_line():
    STATE.set_default(Request(tf32=True))
    box = panel()
    STATE.record(Comparison((RUN, replace(RUN, label="fp32 --fused")), "fp32 --fused", "It wins.", "tune"))
    assert "It wins." in html(box)
    adopt = control(box, "Use fp32 --fused")
    assert adopt.layout.display is None
    adopt.click()
    assert STATE.default == Request("fp32", fused=True)
    assert toggles(box).value == "fp32"
    assert adopt.layout.display == "none"


def test_the_history_is_saved_over_no_file_and_cleared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "amp_history.json").write_text("mine")
    box = panel()
    for _ in range(8):
        STATE.record(RUN)
    assert "latest 6 of 8" in html(box)
    control(box, "Save as JSON").click()
    assert (tmp_path / "amp_history.json").read_text() == "mine"
    assert len(json.loads((tmp_path / "amp_history_2.json").read_text())["runs"]) == 8
    assert "amp_history_2.json" in html(box)
    control(box, "Clear").click()
    assert "No runs yet" in html(box)


def test_a_front_end_without_widgets_loses_only_the_controls():
    STATE.record(RUN)
    box = panel()
    data, _ = DisplayFormatter().format(box)
    assert data["application/vnd.jupyter.widget-view+json"]["model_id"] == box.model_id
    for form in ("text/plain", "text/html"):
        for phrase in (
            "Some CPU",
            "auto (means bf16)",
            "fp16 (emulated)",
            "%%amp auto",
            "2.00 ms",
            "History",
        ):
            assert phrase in data[form]
