"""The panel's widgets, on a hand-built runtime. test_browser.py clicks the real thing."""

import base64
import json
import re
import sys
from dataclasses import fields, replace
from types import SimpleNamespace

import ipywidgets as widgets
import pytest

from amp_nb import backends
from amp_nb.notebook import panel as panels
from amp_nb.notebook.defaults import change_default
from amp_nb.notebook.panel import close_all, panel
from amp_nb.session.history import STATE, KernelState
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import parse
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


def click(box, name):
    """As the page does it: the button goes down, and then the click is sent."""
    button = next(each for each in walk(box) if getattr(each, "options", None) == (name,))
    button.set_state({"index": 0})
    button._handle_custom_msg({"event": "click"}, [])


def pressed(box):
    return [each.value for each in walk(box) if len(getattr(each, "options", ())) == 1 and each.value]


def field(box, option):
    return next(each for each in walk(box) if f"amp-{option.replace('_', '-')}" in each._dom_classes)


def control(box, option):
    return field(box, option).children[0]


def button(box, description):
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
    assert pressed(box) == ["auto", "%%amp cells"]
    for phrase in ("Some CPU", "means bf16", "native", "emulated", "No runs yet"):
        assert phrase in html(box)
    assert {each._model_module for each in walk(box)} == {"@jupyter-widgets/controls"}
    assert "http" not in html(box)


def test_a_click_sets_the_default_and_panels_stay_in_step():
    STATE.set_default(Request(fused=True))
    one, two = panel(), panel()
    click(one, "fp16")
    assert STATE.default == Request("fp16", fused=True)
    assert pressed(two)[0] == control(two, "precision").value == "fp16"
    STATE.set_default(Request("fp32"))
    assert pressed(one)[0] == pressed(two)[0] == "fp32"
    assert not control(one, "fused").value


def test_the_switch_covers_every_cell_and_keeps_the_precision():
    box = panel()
    click(box, "bf16")
    click(box, "every cell")
    assert STATE.every_cell
    assert "Every cell that runs a model runs as %%amp bf16" in words(box)
    click(box, "%%amp cells")
    assert (STATE.every_cell, pressed(box)) == (False, ["bf16", "%%amp cells"])
    control(box, "nproc").value = "2"
    click(box, "every cell")
    assert (STATE.every_cell, pressed(box)[1]) == (False, "%%amp cells")
    assert "--nproc cannot be its default" in words(box)


def test_a_further_precision_leaves_no_toggle_down():
    box = panel()
    control(box, "precision").value = "bf16-true"
    assert (STATE.default.precision, pressed(box)) == ("bf16-true", ["%%amp cells"])
    click(box, "auto")
    assert control(box, "precision").value == STATE.default.precision == "auto"


def test_more_sets_every_option_under_a_plain_label():
    typed = {
        "precision": "fp16",
        "device": "CPU",
        "scope": "model",
        "outputs": "raw",
        "loss_scale": "2**10",
        "keep_fp32": "head blocks.*.norm",
        "fp32_ops": "attn",
        "env": "A=1 'B=x y'",
        "nproc": "2",
        "strategy": "fsdp",
        "workers": "2",
    }
    box, other = panel(), panel()
    for option in fields(Request):
        widget = control(box, option.name)
        widget.value = typed.get(option.name, not option.default)
        assert getattr(STATE.default, option.name) != option.default
        assert "--" not in widget.description
        tooltip = widget.tooltip if widget.has_trait("tooltip") else widget.description_tooltip
        assert tooltip.endswith(flag_for(option.name)[2:])
    assert STATE.default.keep_fp32 == ("head", "blocks.*.norm")
    assert STATE.default.env == (("A", "1"), ("B", "x y"))
    assert control(box, "loss_scale").value == control(other, "loss_scale").value == "1024"


def test_no_widget_keeps_a_secret_and_an_edit_does_not_lose_it():
    box = panel()
    env = control(box, "env")
    for refused in ("TOKEN=hunter2 oops", "TOKEN='hunter2"):
        env.value = refused
        assert "Error" in words(field(box, "env"))
        assert "hunter2" not in str([each.get_state() for each in walk(box)])
    env.value = "TOKEN=hunter2"
    env.value += " TORCH_LOGS=dynamo"
    STATE.record(Comparison((RUN,), "fp32 --env TOKEN=*** --env OTHER=***", "It wins.", "tune"))
    button(box, "Use fp32").click()
    assert STATE.default == Request("fp32", env=(("TOKEN", "hunter2"), ("TORCH_LOGS", "dynamo")))
    assert "hunter2" not in str([each.get_state() for each in walk(box)])


def test_showing_a_default_does_not_rewrite_it():
    panel()
    request = Request(keep_fp32=(dict,), loss_scale=0.25, env=(("A", "it's"),))
    STATE.set_default(request)
    assert STATE.default is request


def test_refused_text_springs_back_and_its_reason_stays_until_the_next_run():
    mistakes = {
        "loss_scale": ("1000", "Did you mean 1024?"),
        "device": ("mps", "There is no mps here."),
        "keep_fp32": ("'head", "Close it."),
        "nproc": ("<b>", "&lt;b&gt; is not a count"),
    }
    box = panel()
    for option, (text, _) in mistakes.items():
        control(box, option).value = text
    click(box, "fp16")
    assert STATE.default == Request("fp16")
    for option, (_, says) in mistakes.items():
        assert control(box, option).value == ""
        assert says in words(field(box, option))
    STATE.show(replace(RUN, status="running"))
    assert "Error" not in words(box)


def test_a_refused_precision_names_all_that_run_and_goes_at_the_next_click():
    box = panel()
    control(box, "precision").value = "fp8"
    assert re.search("cannot run fp8.*bf16.*It also runs fp16, by emulation", words(field(box, "precision")))
    click(box, "auto")
    assert (control(box, "precision").value, "fp8" in words(box)) == ("auto", False)


def test_every_cell_does_what_amp_on_does():
    box = panel()
    for line in ("on bf16 --fused", "off", "off"):
        change_default(parse(line, cell=False))
    click(box, "every cell")
    assert (STATE.default, STATE.every_cell) == (Request("bf16", fused=True), True)
    change_default(parse("off", cell=False))
    click(box, "fp32")
    click(box, "every cell")
    assert STATE.default == Request("fp32")


def test_an_unavailable_precision_springs_back():
    STATE.set_default(Request(device="cuda"))
    box = panel()
    assert "unavailable" in html(box)
    click(box, "bf16")
    assert "Tesla P4 cannot run bf16" in html(box)
    assert pressed(box)[0] == STATE.default.precision == "auto"


def test_a_slow_choice_is_flagged_at_once_and_only_once():
    box = panel()
    click(box, "fp16")
    assert html(box).count("only emulates fp16") == 1
    STATE.record(replace(RUN, findings=make_plan(STATE.default, CPU).findings))
    assert html(box).count("only emulates fp16") == 1


def test_it_mirrors_a_running_cell_with_few_messages(monkeypatch):
    box, sent = panel(), []
    for each in walk(box):
        each.observe(sent.append, "value")
    monkeypatch.setattr(panels, "FRAME_SECONDS", 0)
    for steps in (11, 12):
        STATE.show(replace(RUN, status="running", steps=steps))
        assert f">{steps}<" in html(box)
    assert len(sent) == 2
    monkeypatch.setattr(panels, "FRAME_SECONDS", 3600)
    for steps in range(13, 100):
        STATE.show(replace(RUN, status="running", steps=steps))
    assert len(sent) == 3
    STATE.record(replace(RUN, steps=100))
    assert ">100<" in html(box)
    assert ">running<" not in html(box)


def test_panels_do_not_pile_up():
    before = open_widgets()
    first = panel()
    for _ in range(3):
        STATE.record(RUN)
    first.close()
    assert open_widgets() == before
    boxes = [panel() for _ in range(panels.MAX_PANELS + 3)]
    assert [box.comm is not None for box in boxes] == [False] * 3 + [True] * panels.MAX_PANELS
    close_all()
    assert open_widgets() == before


def test_it_adopts_a_tuned_line():
    STATE.set_default(Request(tf32=True))
    box = panel()
    STATE.record(Comparison((RUN, replace(RUN, label="fp32 --fused")), "fp32 --fused", "It wins.", "tune"))
    assert "It wins." in html(box)
    adopt = button(box, "Use fp32 --fused")
    assert adopt.layout.display is None
    adopt.click()
    assert STATE.default == Request("fp32", fused=True)
    assert pressed(box)[0] == "fp32"
    assert adopt.layout.display == "none"


def test_the_history_is_saved_over_no_file_and_cleared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "amp_history.json").write_text("mine")
    box = panel()
    for _ in range(8):
        STATE.record(RUN)
    assert "%amp history shows all 8" in html(box)
    button(box, "Save as JSON").click()
    assert (tmp_path / "amp_history.json").read_text() == "mine"
    assert len(json.loads((tmp_path / "amp_history_2.json").read_text())["runs"]) == 8
    assert "amp_history_2.json" in html(box)
    button(box, "Clear").click()
    assert "No runs yet" in html(box)
    STATE.record(RUN)
    assert "Download Saved 8 runs" in words(box)


def test_save_gives_a_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    downloads = []
    colab = SimpleNamespace(files=SimpleNamespace(download=downloads.append))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    STATE.record(RUN)
    box = panel()
    button(box, "Save as JSON").click()
    assert downloads == [str(tmp_path / "amp_history.json")]
    linked = base64.b64decode(re.search('base64,([^"]+)', html(box))[1])
    assert linked == (tmp_path / "amp_history.json").read_bytes()


def test_clear_cannot_be_left_waiting_for_a_run():
    box = panel()
    STATE.show(replace(RUN, status="running"))
    assert button(box, "Clear").disabled
    STATE.record(RUN)
    assert not button(box, "Clear").disabled


def test_runs_keep_their_numbers_and_cells_their_letters():
    for number in range(1, 24):
        STATE.record(replace(RUN, cell=f"cell {number}"))
    resumed = STATE.history[0]
    STATE.record(replace(resumed, steps=9), replacing=resumed)
    rows = re.findall(r"#(\d+) +([A-Z])", repr(STATE.runs()))
    assert (len(rows), rows[0], rows[-2], rows[-1]) == (20, ("5", "E"), ("23", "W"), ("4", "D"))
    assert "#23" in repr(STATE.runs()[-2:])


def test_the_saved_copy_follows_the_kernel_and_says_how_to_get_the_controls_back(kernel):
    controls, copy = kernel.ok("%amp").frames
    assert "application/vnd.jupyter.widget-view+json" in controls
    assert "auto (means" in controls["text/plain"]
    assert re.search("%load_ext amp_nb.*%amp", copy["text/plain"])
    updated = kernel.ok("%%amp fp32 --quiet\npass").frames[-1]["text/html"]
    assert re.search(r"(?s)History.*--quiet.*As of \d", updated)
    assert "at most 4" in kernel.ok("for _ in range(4): amp_nb.panel()").text
    kernel.ok("%amp")
    assert "reloaded" in kernel.ok("%reload_ext amp_nb").text
