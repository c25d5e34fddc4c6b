"""What a release stored keeps loading, and damaged data is refused as it loads.

The files in stored/ were written by the release that they are named after.
"""

import copy
import functools
import json
import pickle
from pathlib import Path

import pytest
import torch

import amp_nb
from amp_nb import views
from amp_nb.spec.loss_scale import from_state
from amp_nb.views.trial import draw_every_view
from tests.support import mlp, regression, train

FOLDER = Path(__file__).with_name("stored")
STORED = json.loads((FOLDER / "0.1.0.json").read_text())
JUNK = (None, "text", -1, 0.5, 10**400, float("inf"), True, [], [[]], {}, {"key": 1})


def test_pickles_of_the_first_release_load_and_show():
    report, comparison, runtime, error = pickle.loads((FOLDER / "0.1.0.pickle").read_bytes())
    assert report.to_dict().items() >= STORED["report"].items()
    assert (report.check.status, report.cures, report.time_ms) == ("skipped", (), None)
    assert "steps 5" in views.summary(report).text
    assert "Use fp16." in views.comparison(comparison).text
    assert (type(runtime), type(error)) == (amp_nb.Runtime, amp_nb.AmpError)
    assert runtime.support("fp32") == "native" and "cpu" in repr(runtime)


def test_json_and_state_of_the_first_release_load():
    assert amp_nb.Report.from_dict(STORED["report"]).to_dict().items() >= STORED["report"].items()
    assert from_state(STORED["state"]).state_dict() == STORED["state"]


def test_debug_and_compare_runs_of_the_first_release_load():
    runs = json.loads((FOLDER / "0.1.0-history.json").read_text())["runs"]
    assert [list(amp_nb.Report.from_dict(run).details) for run in runs] == [
        ["debug"],
        ["compare"],
        ["compare"],
    ]


@pytest.mark.parametrize("precision", ["fp16", "bf16-true"])
def test_todays_report_survives_json(precision):
    with amp_nb.amp(precision, quiet=True) as run:
        train(mlp(), *regression(), 6)
    stored = json.loads(json.dumps(run.report.to_dict(), allow_nan=False))
    assert amp_nb.Report.from_dict(stored).to_dict() == stored


def test_keys_that_a_later_release_added_are_left_out():
    later = {**STORED["report"], "watts": 3, "repairs": [{"op": "dot", "what": "promoted", "count": 2}]}
    assert amp_nb.Report.from_dict(later).repairs[0].op == "dot"


def places(data, path=()):
    members = (
        data.items() if isinstance(data, dict) else enumerate(data[:1]) if isinstance(data, list) else ()
    )
    for key, member in members:
        yield (*path, key)
        yield from places(member, (*path, key))


def damaged(data):
    for *path, key in places(data):
        for junk in JUNK:
            owner = changed = copy.deepcopy(data)
            for step in path:
                owner = owner[step]
            owner[key] = junk
            yield (path or [key])[0], changed


def test_a_damaged_report_is_refused_with_its_cause_or_can_be_shown():
    refused = 0
    for key, data in damaged({**STORED["report"], "ops": STORED["report"]["ops"][:1]}):
        try:
            report = amp_nb.Report.from_dict(data)
        except amp_nb.AmpError as error:
            assert key.replace("_", " ") in str(error).replace("_", " "), error
            refused += 1
        else:
            json.dumps(report.to_dict(), allow_nan=False)
            draw_every_view(report)
    assert refused > 500


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"key": inner}])
def test_deep_nesting_is_refused_wherever_it_stands(wrap):
    deep = functools.reduce(lambda inner, _: wrap(inner), range(20_000), None)
    for key in STORED["report"]:
        try:
            report = amp_nb.Report.from_dict({**STORED["report"], key: deep})
        except amp_nb.AmpError as error:
            assert len(str(error)) < 300
        else:  # it stood under a key that a later release may have added
            assert '"key"' not in json.dumps(report.to_dict())
    for key in (*STORED["state"], "cures"):
        with pytest.raises(amp_nb.AmpError):
            amp_nb.load_state_dict({**STORED["state"], key: deep})


def test_a_damaged_state_is_refused_or_holds_a_usable_scale():
    for _, state in damaged(STORED["state"]):
        try:
            scale = from_state(state)
        except amp_nb.AmpError:
            continue
        assert scale is None or scale.state_dict() == state


@pytest.mark.parametrize("value", [1e308, 1e-300, 0.0, -4.0])
def test_a_scale_that_fp32_cannot_hold_is_refused(value):
    for state in STORED["state"], torch.amp.GradScaler("cpu").state_dict():
        with pytest.raises(amp_nb.AmpError, match="damaged: its scale of"):
            amp_nb.load_state_dict({**state, "scale": value})


def test_a_gradscalers_state_may_hold_tensors():
    state = {**torch.amp.GradScaler("cpu").state_dict(), "scale": torch.tensor(8.0)}
    assert from_state(state).value == 8
