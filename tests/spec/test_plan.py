import pytest
from hypothesis import given
from hypothesis import strategies as st

from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import make_plan
from amp_nb.spec.policy import POLICIES
from amp_nb.spec.request import SPELLINGS, Request
from tests.support.runtimes import RUNTIMES

# What runs for each request. "!" comes with a warning, and "-" is an error.
TABLE = """
         auto  fp32  bf16   fp16   16     bf16-true   fp16-master   fp64
avx2     fp32  fp32  bf16!  fp16!  bf16!  bf16-true!  fp16-master!  fp64
avx512   fp32  fp32  bf16!  fp16!  bf16!  bf16-true!  fp16-master!  fp64
amx      bf16  fp32  bf16   fp16   bf16   bf16-true   fp16-master   fp64
graviton bf16  fp32  bf16   fp16!  bf16   bf16-true   fp16-master!  fp64
p100     fp32  fp32  bf16!  fp16!  fp16!  bf16-true!  fp16-master!  fp64
gtx1660  fp32  fp32  bf16!  fp16!  fp16!  bf16-true!  fp16-master!  fp64
t4       fp16  fp32  bf16!  fp16   fp16   bf16-true!  fp16-master   fp64
a100     bf16  fp32  bf16   fp16   fp16   bf16-true   fp16-master   fp64
l4       bf16  fp32  bf16   fp16   fp16   bf16-true   fp16-master   fp64
macos13  fp32  fp32  -      fp16   fp16   -           fp16-master   -
macos14  fp32  fp32  bf16   fp16   fp16   bf16-true   fp16-master   -
tpu      bf16  fp32  bf16   bf16!  bf16   bf16-true   -             -
"""
HEADER, *ROWS = (line.split() for line in TABLE.strip("\n").splitlines())


@pytest.mark.parametrize("row", ROWS, ids=[row[0] for row in ROWS])
def test_precision_by_runtime(row):
    def outcome(asked):
        try:
            plan = make_plan(Request(asked), RUNTIMES[row[0]])
        except AmpError as error:
            assert "Choose from auto, fp32" in str(error)
            return "-"
        return plan.precision + "!" * any(finding.level == "warning" for finding in plan.findings)

    assert [outcome(asked) for asked in HEADER] == row[1:]


@given(
    st.sampled_from(list(RUNTIMES.values())),
    st.builds(
        Request,
        precision=st.sampled_from(list(SPELLINGS)),
        loss_scale=st.sampled_from(["dynamic", "off", 1024.0]),
        emulate=st.booleans(),
        tf32=st.booleans(),
    ),
)
def test_a_plan_is_concrete_runnable_and_explained(runtime, request):
    try:
        plan = make_plan(request, runtime)
    except AmpError:
        assert request.precision not in ("auto", "fp32") or request.emulate
        return
    assert plan.precision in POLICIES
    assert runtime.support(plan.policy.compute) != "unavailable"
    assert plan.precision != "fp8" or plan.emulate or runtime.support("fp8") == "native"
    assert (plan.loss_scale == "off") or plan.dtype == "float16"
    assert plan.precision == request.precision or (plan.reason and "\n" not in plan.reason)
    if request.precision == "auto":
        assert runtime.support(plan.precision) == "native"


def test_slow_hardware_names_emulate():
    (finding,) = make_plan(Request("bf16"), RUNTIMES["avx2"]).findings
    assert "--emulate" in finding.message


@pytest.mark.parametrize(
    ("options", "valid"),
    [
        ({"precision": "fp16-true", "loss_scale": 8}, "valid with fp16 and fp16-master"),
        ({"strategy": "fsdp"}, "Add --nproc"),
    ],
)
def test_an_impossible_combination_lists_what_is_valid(options, valid):
    with pytest.raises(AmpError, match=valid):
        make_plan(Request().updated(**options), RUNTIMES["a100"])
