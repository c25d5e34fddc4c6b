"""The value of an `--env` variable is a secret, unless it is a flag of torch or XLA."""

import json
import pickle
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

import amp_nb
from amp_nb import views
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import parse
from amp_nb.spec.request import Request
from tests.support import mlp, regression, train

SECRET = "hunter2hunter2"
secrets = st.text(" '\"=$*-\\ab", max_size=4).map(lambda odd: f"{SECRET}{odd}{SECRET}")


@given(secrets, st.sampled_from(["HF_TOKEN", "TORCH_HUB_TOKEN", "xla_flags"]))
def test_a_written_line_hides_it_and_still_means_the_same(secret, name):
    request = Request().updated(env={name: secret, "XLA_FLAGS": "--a b"})
    assert request.arguments() == f"auto --env {name}=*** --env 'XLA_FLAGS=--a b'"
    assert SECRET not in repr(request)
    assert parse(request.arguments()).request(request) == request
    with pytest.raises(AmpError, match="Write that value"):
        parse(request.arguments()).request(Request())


@pytest.mark.parametrize("line", ["{}", "A {}", "A= {}", "A = {}", "A=two {}", "A=a -{}", "A='{}", "1A={}"])
def test_an_error_does_not_quote_it(line):
    with pytest.raises(AmpError) as caught:
        parse(f"--env {line.format(SECRET)}")
    assert SECRET not in str(caught.value)


def test_a_report_does_not_hold_it_even_where_the_error_does():
    with pytest.raises(OSError), amp_nb.amp("bf16", env={"HF_TOKEN": SECRET, "OFFLINE": "1"}) as run:
        train(mlp(), *regression(), 2)
        raise OSError(f"401 for {SECRET}")
    assert run.report.error == "OSError: 401 for ***"
    assert SECRET.encode() not in pickle.dumps(run.report)
    assert SECRET not in amp_nb.history().to_json()


@given(secrets)
def test_a_report_of_an_earlier_release_opens_whole_and_does_not_show_it(secret):
    label = f"bf16 --env {shlex.quote(f'HF_TOKEN={secret}')} --fused"
    stored = json.dumps({"format_version": 1, "precision": "bf16", "device": "cpu", "label": label})
    report = amp_nb.Report.from_dict(json.loads(stored))
    assert report.label == label
    assert "bf16 --env HF_TOKEN=*** --fused" in repr(views.History([report]))
    assert SECRET not in str(views.summary(report).bundle())


def test_no_output_of_a_notebook_holds_it(kernel):
    kernel.ok("from tests.support import mlp, regression, train\nimport os")
    option = f"--env HF_TOKEN={SECRET}"
    cells = [
        f"%%amp fp16 {option}\nassert len(os.environ['HF_TOKEN']) == {len(SECRET)}; 1 / 0",
        f"%%amp compare bf16 --steps 2 {option}\ntrain(mlp(), *regression(), 3)",
        f"%amp on bf16 {option}\n1 / 0",
        *("%amp info", "%amp", "%amp history", "%amp off", "%amp auto"),
    ]
    replies = [kernel.run(cell) for cell in cells]
    assert [reply.error for reply in replies[:3]] == ["ZeroDivisionError", None, "ZeroDivisionError"]
    assert "HF_TOKEN=***" in replies[3].text
    assert [cell for cell, reply in zip(cells, replies, strict=True) if SECRET in repr(reply)] == []
