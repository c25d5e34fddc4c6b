"""Reading HLO text, and the view of it. tests/test_xla.py does both on real graphs."""

from amp_nb.spec.report import Report
from amp_nb.views.hlo import hlo
from amp_nb.xla import hlo_text

TEXT = """HloModule IrToHlo.9

%Add.1 (x.2: f32[], y.3: f32[]) -> f32[] {
  ROOT %add.4 = f32[] add(f32[] %x.2, f32[] %y.3)
}

ENTRY %IrToHlo.9 (p0.1: f32[8,4]) -> (bf16[2,2]) {
  %p0.1 = f32[8,4]{1,0} parameter(0), metadata={op_name="xla__device_data"}
  %slice.2 = f32[2,4]{1,0} slice(f32[8,4]{1,0} %p0.1), slice={[0:2], [0:4]}, metadata={op_name="xla__select"}
  %convert.3 = bf16[2,4]{1,0} convert(f32[2,4]{1,0} %slice.2), metadata={op_name="net.1/net.0.2/xla__cast"}
  %dot.4 = bf16[2,2]{1,0} dot(bf16[2,4] %convert.3, bf16[2,4] %convert.3), metadata={op_name="net.1/net.0.2/aten__addmm"}
  %norm.5 = (bf16[2,2]{1,0}, bf16[2]{0}) batch-norm-training(bf16[2,2] %dot.4), metadata={op_name="net.1/net.1.3/aten__native_batch_norm"}
  %dot.6 = f32[2,2]{1,0} dot(f32[2,4] %slice.2, f32[2,4] %slice.2), metadata={op_name="aten__mul.1/aten__mm"}
  ROOT %tuple.7 = (bf16[2,2]{1,0}) tuple(bf16[2,2]{1,0} %dot.4)
}
"""  # noqa: E501


def report(text=TEXT, kind="Layer"):
    summary = hlo_text.summarise(TEXT, {"net", "net.0", "net.1"})
    summary["forward"] = [{**row, "type": kind} for row in summary["forward"]]
    details = {"hlo": {**summary, "trains": True, "autocast": True}}
    return Report("bf16", "xla", hlo=text, compiles=2, details=details)


def test_ops_converts_and_modules_are_counted():
    summary = hlo_text.summarise(TEXT, {"net", "net.0", "net.1"})
    assert {(row["op"], row["dtype"]) for row in summary["ops"]} == {
        ("slice", "float32"),
        ("dot", "bfloat16"),
        ("dot", "float32"),
        ("batch-norm-training", "bfloat16"),
    }
    assert summary["converts"] == [{"from": "float32", "to": "bfloat16", "count": 1}]
    assert summary["forward"] == [
        {"module": "net.0", "op": "addmm", "dtypes": ["bfloat16"], "rule": "bf16"},
        {"module": "net.1", "op": "native_batch_norm", "dtypes": ["bfloat16"], "rule": "fp32"},
    ]


def test_the_view_sets_the_rule_beside_what_ran():
    view = hlo(Report.from_dict(report().to_dict()))
    assert "products in 16 bits 1 of 2" in view.text
    assert "lower to bf16\n" in view.text
    assert "run in fp32, and did not" in view.text
    assert "%dot.4" in view.html.partition("<details>")[2]
    assert "%dot.4" not in view.text


def test_users_text_stays_text():
    assert "<script>" not in hlo(report("<script>", "<script>")).html


def test_a_run_elsewhere_says_what_to_do():
    assert "--device xla" in hlo(Report("bf16", "cpu")).text
