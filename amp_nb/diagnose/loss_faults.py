"""Explains a non-finite loss that arose outside the model, in code that cannot be replayed."""

import linecache
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from amp_nb.compat import module_state
from amp_nb.compat.autograd import walk
from amp_nb.core.context import Context
from amp_nb.core.naming import Line, Names, describe_line
from amp_nb.diagnose.check.search import choices_for
from amp_nb.diagnose.fault import (
    NOT_PRECISION,
    PRECISION,
    TRY_FP32,
    UNKNOWN,
    Fault,
    describe,
    locate,
    precision_advice,
)
from amp_nb.diagnose.replay import Call, Replay
from amp_nb.diagnose.trace import Origin, Trace, kind_of
from amp_nb.precision.fp32_options import fp32_options
from amp_nb.state.containers import HALVES, floats_in, is_readable, short_name

# Autograd nodes of the ops that are not finite at 0 or 1.
_SINGULAR = re.compile(r"(Log(1p|2|10|it)?|Xlogy|Div|Reciprocal|Rsqrt|Sqrt|Pow|Acos|Asin|Atanh)Backward")
MAX_VARIABLES = 200


def bad_variables(run: Context) -> list[str]:
    """The cell's data tensors that hold NaN or inf."""
    found = []
    for name, value in list(run.cell.variables().items()):
        is_data = type(value) is Tensor and not value.requires_grad and value.ndim > 0
        if is_data and not name.startswith("_") and is_readable(value) and value.dtype not in HALVES:
            found.append((name, value))
    return [name for name, value in found[:MAX_VARIABLES] if kind_of(value) in ("NaN", "inf")]


def lead(names: Sequence[str]) -> str:
    """For variables that may have nothing to do with the loss, such as a table from before its cleaning."""
    return f" If the loss uses {names[0]}, note that it holds NaN or inf." if names else ""


def _words_of_the_loss(calls: Sequence[Call], line: Line | None) -> set[str]:
    """The names in the code from the step's first model call to its backward()."""
    lines = [each for each in (*(call.line for call in calls), line) if each]
    words: set[str] = set()
    for filename in {filename for filename, _ in lines}:
        rows = [row for each, row in lines if each == filename]
        for text in linecache.getlines(filename)[min(rows) - 1 : max(rows)]:
            words.update(re.findall(r"(?<![\w.])\w+", text.partition("#")[0]))
    return words


def explain_outside(run: Context, calls: Sequence[Call], loss: Tensor, line: Line | None) -> Fault:
    """From the loss's graph alone, once every model's output has proved finite."""
    nodes = walk([loss.grad_fn]).nodes if loss.grad_fn else set()
    own = [
        node
        for node in nodes
        if "AccumulateGrad" not in node.name()
        and not any(module_state.node_number(node) in call.nodes for call in calls)
    ]
    facts = describe_line(run, line)
    before = f", before backward() on {facts['where']}" if facts["where"] else ""
    start = f"The model's output is finite, and the fault arises in the loss{before}." if calls else ""
    suspects, words = bad_variables(run), _words_of_the_loss(calls, line)
    if names := [name for name in suspects if name in words]:
        cause = f"This is not precision: {', '.join(names[:3])} already holds NaN or inf. {start}".strip()
        advice = "Clean the data, for example with torch.nan_to_num."
        return Fault(NOT_PRECISION, cause, advice, facts, worth_tracing=True)
    if run.dtype in HALVES and any(_SINGULAR.match(node.name()) for node in own):
        for call in reversed(calls):
            if fault := _saturation(run, call):
                return fault
    if any(dtype in HALVES for node in own for dtype in module_state.result_dtypes(node)):
        cause = f"{start} Code outside any module runs in {short_name(run.dtype)} here.".strip()
        advice = (
            "Add --scope model to the %%amp line to run that code in fp32. "
            "If the loss is still not finite, check its data."
        )
        return Fault(
            UNKNOWN, cause + lead(suspects), advice if calls else TRY_FP32, facts, worth_tracing=True
        )
    cause = f"This is not precision. {start} That code runs in fp32." if calls else "This is not precision."
    advice = "Check the targets, and any log, division or root in the loss."
    return Fault(NOT_PRECISION, cause + lead(suspects), advice, facts, worth_tracing=True)


def _saturation(run: Context, call: Call) -> Fault | None:
    """An output that rounding took to 0 or 1, where fp32's stops short: log(1 - p) is then infinite."""
    replay, trace = Replay(run, call), Trace()
    outputs = floats_in(replay.forward(run.dtype, watcher=trace))
    for low, exact in zip(outputs, floats_in(replay.forward(torch.float32)), strict=False):
        at_one = low.abs().max().item() >= 1 > exact.abs().max().item()
        at_zero = low.min().item() == 0 < exact.min().item()
        site = trace.maker_of(low)
        if (at_one or at_zero) and site and site.modules:
            where, facts = locate(run, site, call.line)
            names = Names(run, call.module)
            culprit = next(each for each in reversed(site.modules) if each in names)
            options = str(fp32_options(names, choices_for([culprit])))
            advice, cures = precision_advice(run, options, bf16_works=False)
            cause = (
                f"The op {where} rounds to exactly {int(at_one)} in {short_name(run.dtype)}, which fp32 stops "
                "short of on this batch, and the loss then takes a log, root or quotient of it."
            )
            return Fault(PRECISION, cause, advice, facts, cures)
    return None


def refine(run: Context, earlier: Fault | None, origin: Origin) -> Fault | None:
    """With the op that a trace of the following step has found."""
    if not origin.site.op:
        return None
    what, facts = describe(run, origin)
    what = f"T{what[1:]}" if what.startswith("the ") else f"The op {what}"
    if origin.overflowed:
        modules = origin.site.modules
        options = "--scope model"
        if modules:
            names = Names(run, modules[0])
            culprit = next(each for each in reversed(modules) if each in names)
            options = str(fp32_options(names, choices_for([culprit])))
        if not modules and not run.models.with_weights():
            options = ""  # nothing would be left to cast
        advice, cures = precision_advice(run, options, bf16_works=run.dtype is torch.float16)
        return Fault(PRECISION, f"{what}; in fp32 that op is clean on this batch.", advice, facts, cures)
    if earlier is not None and earlier.verdict == NOT_PRECISION:
        advice = f"No %%amp option helps. Check what {origin.site.op} is given there."
        return Fault(NOT_PRECISION, f"{what}. This is not precision: it runs in fp32.", advice, facts)
    advice = (
        f"Check what {origin.site.op} is given there. Run the cell in fp32 to see whether precision matters."
    )
    return Fault(UNKNOWN, f"{what}.", advice, facts)
