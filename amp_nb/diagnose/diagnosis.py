"""Finds out why a result is not finite, by replaying its batch: in 16 bits, in fp32, and with each cure."""

import linecache
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from amp_nb.core.context import Context
from amp_nb.core.naming import Names, describe_line, number, users_line
from amp_nb.diagnose.check import options_for
from amp_nb.diagnose.distance import are_finite, sample
from amp_nb.diagnose.examination import Examination, NotFiniteInFp32
from amp_nb.diagnose.fault import (
    DEBUG_ADVICE,
    NOT_PRECISION,
    PRECISION,
    TRY_FP32,
    UNKNOWN,
    Fault,
    describe,
    locate,
)
from amp_nb.diagnose.gradients import TOO_LARGE, LargeGradients, of_a_mean_loss
from amp_nb.diagnose.held_calls import HeldCall, InputsFreed
from amp_nb.diagnose.replay import Call, Replay, why_not
from amp_nb.diagnose.search import Remedy, choices_in, find_cure, roughly, with_siblings
from amp_nb.diagnose.trace import Origin, Trace, kind_of
from amp_nb.precision.rule.frames import Choices
from amp_nb.precision.scaling.gradients import largest
from amp_nb.spec.advice import may_name
from amp_nb.spec.loss_scale import CAUTIOUS_SCALE
from amp_nb.state.containers import HALVES, floats_in, is_readable, short_name

UNNORMALISED = 100.0
HUGE_LOSS = 1e7  # about fp16's limit over the lowest loss scale that is worth trying
CLEAN_THE_DATA = "Clean the data, for example with torch.nan_to_num."
# Replays in a dtype, and returns where that first goes wrong.
Attempt = Callable[[torch.dtype], Origin | None]


def of_forward(replay: Replay, dtype: torch.dtype, explains: bool) -> Fault | None:
    """None if the model's output is sound.

    Unless it `explains`, a fault that has a cure is not traced to its op.
    """

    def attempt(dtype: torch.dtype) -> Origin | None:
        trace = Trace()
        return trace.origin_of(replay.forward(dtype, watcher=trace))

    if dtype not in HALVES:
        return None if are_finite(sample(replay.forward(dtype))) else _not_precision(replay, attempt(dtype))
    try:
        verdict = Examination(replay, dtype).failure()
    except NotFiniteInFp32:
        return _not_precision(replay, attempt(torch.float32))
    if verdict is None:
        return None
    is_traced = (explains or not verdict.remedies) and "not finite" in verdict.fault
    return _precision(replay, verdict.fault, verdict.remedies, attempt if is_traced else None)


def of_backward(replay: Replay) -> Fault | None:
    """For non-finite gradients of a finite loss, or a very low loss scale. None if the model is not at fault."""
    dtype, large = replay.run.dtype, LargeGradients(replay)

    def works(choices: Choices, scale: float = 1.0) -> bool:
        return largest(replay.forward(dtype, choices, then=partial(of_a_mean_loss, scale=scale))) < math.inf

    def attempt(dtype: torch.dtype) -> Origin | None:
        trace = Trace()
        found = replay.forward(dtype, then=of_a_mean_loss, watcher=trace)
        return None if largest(found) < math.inf else trace.origin_of(found) or trace.first_in_backward

    peak = large.look(dtype)
    if peak < (TOO_LARGE if dtype is torch.float16 else math.inf):
        return None
    if dtype not in HALVES or not (exact := large.look(torch.float32)) < math.inf:
        return _not_precision(replay, attempt(torch.float32))
    choices = choices_in(with_siblings(replay.model, large.by_module())) if exact >= TOO_LARGE else {}
    if choices and works(choices, CAUTIOUS_SCALE):
        reason = f"gradients reached {roughly(exact)}"
        fault = f"its {reason}, and at a loss scale that fits those the others underflow"
        return _precision(replay, fault, (Remedy(choices, reason),), None)
    if peak < math.inf:
        return None
    fault = f"its gradients were not finite in {short_name(dtype)}"
    return _precision(replay, fault, find_cure(replay, works, fault, by_range=False), attempt)


def _precision(replay: Replay, fault: str, remedies: tuple[Remedy, ...], attempt: Attempt | None) -> Fault:
    run, call = replay.run, replay.call
    origin = attempt(run.dtype) if attempt else None
    cause, facts = f"{fault[0].upper()}{fault[1:]}.", dict[str, object]()
    if origin is not None and origin.site.op:
        what, facts = describe(run, origin, call.line)
        rounding = "" if origin.overflowed else f" after rounding to {short_name(run.dtype)}"
        cause = f"T{what[1:]}" if what.startswith("the ") else f"The op {what}"
        cause += f"{rounding}; fp32 is clean on this batch."
    # Words follow each option, so that no punctuation is copied with it.
    options = options_for(run, call.module, remedies)
    cures = {options: f"add {options} to the %%amp line"} if options else {}
    if (
        attempt
        and run.dtype is torch.float16
        and may_name(run.plan.runtime, "bf16")
        and not attempt(torch.bfloat16)
    ):
        cures["bf16"] = "use bf16"
    ways = list((cures := cures or {"fp32": "use fp32"}).values())
    if origin is not None and origin.overflowed and largest(floats_in(call.arguments)) > UNNORMALISED:
        ways.append("normalise the input")
    advice = ways[0] if len(ways) == 1 else f"{', '.join(ways[:-1])}, or {ways[-1]}"
    return Fault(PRECISION, cause, f"{advice[0].upper()}{advice[1:]}.", facts, list(cures), remedies)


def _not_precision(replay: Replay, origin: Origin | None) -> Fault | None:
    run, call = replay.run, replay.call
    if origin is None or not origin.site.op:
        return _bad_from_the_start(run, call, origin)
    what, facts = describe(run, origin, call.line)
    cause = f"This is not precision: {what} in fp32{' too' * (run.dtype in HALVES)}."
    return Fault(
        NOT_PRECISION, cause, f"No %%amp option helps. Check what {origin.site.op} is given there.", facts
    )


def _bad_from_the_start(run: Context, call: Call, origin: Origin | None) -> Fault | None:
    label = Names(run, call.module).label(call.module)
    bad = [each for each in floats_in(call.arguments) if kind_of(each) in ("NaN", "inf")]
    facts = locate(run, origin.site, call.line)[1] if origin else {}
    if origin is None or (bad and not origin.is_weight):
        if not bad:
            return None
        if run.dtype in HALVES and any(each.grad_fn or each.dtype in HALVES for each in bad):
            cause = f"The input to {label} already holds {kind_of(bad[0])}, which earlier work computed."
            return Fault(UNKNOWN, cause, TRY_FP32, facts)
        cause = f"This is not precision: the input to {label} already holds {kind_of(bad[0])}."
        return Fault(NOT_PRECISION, cause, CLEAN_THE_DATA, {**facts, "result": kind_of(bad[0])})
    holder = f"{facts['module']} ({facts['type']})" if facts["module"] else label
    # A trace on XLA sees the tensor inside a parameter, and cannot tell the two apart.
    kind = "weight" if origin.is_weight else "weight or buffer" if run.plan.device == "xla" else "buffer"
    advice = "Check the learning rate and any code that writes to it." if run.debug else DEBUG_ADVICE
    cause = f"A {kind} of {holder} already holds {origin.kind}, from an earlier update or an earlier cell."
    return Fault(UNKNOWN, cause, f"Build the model again. {advice}", facts)


def of_loss(run: Context, calls: Sequence[HeldCall]) -> Fault:
    """For a loss that is not finite although every model's output is. That code cannot be replayed."""
    facts = describe_line(run, users_line())
    before = f", before backward() on {facts['where']}" if facts["where"] else ""
    start = f"The model's output is finite, and the fault arises in the loss{before}. " if calls else ""
    if names := _bad_variables(run, calls):
        cause = f"This is not precision: {', '.join(names[:3])} already holds NaN or inf. {start}"
        return Fault(NOT_PRECISION, cause.strip(), CLEAN_THE_DATA, facts)
    mode, name = run.cell_mode, short_name(run.dtype)
    if run.dtype in HALVES and (run.plan.request.outputs == "raw" or (mode is not None and mode.has_lowered)):
        return Fault(UNKNOWN, f"{start}Code outside any module runs in {name} here.", TRY_FP32, facts)
    if run.dtype in HALVES and not calls:
        return Fault(UNKNOWN, "No call of a model that led to it could be replayed.", TRY_FP32, facts)
    if run.dtype in HALVES and (
        fault := next(filter(None, (_saturation(run, each) for each in calls)), None)
    ):
        return fault
    advice = "Check the targets, and any log, division or root in the loss."
    return Fault(NOT_PRECISION, f"This is not precision. {start}That code runs in fp32.", advice, facts)


def _bad_variables(run: Context, calls: Sequence[HeldCall]) -> list[str]:
    """The data tensors that hold NaN or inf, and that the code from the step's first call to its backward() names."""
    lines = [each for each in (*(call.line() for call in calls), users_line()) if each]
    words: set[str] = set()
    for filename in {filename for filename, _ in lines}:
        rows = [row for each, row in lines if each == filename]
        for text in linecache.getlines(filename)[min(rows) - 1 : max(rows)]:
            words.update(re.findall(r"(?<![\w.])\w+", text.partition("#")[0]))
    named = ((name, value) for name, value in list(run.cell.variables().items()) if name in words)
    data = [
        (name, x)
        for name, x in named
        if type(x) is Tensor and not x.requires_grad and x.ndim and is_readable(x)
    ]
    return [name for name, x in data if x.dtype not in HALVES and kind_of(x) in ("NaN", "inf")]


def _saturation(run: Context, held: HeldCall) -> Fault | None:
    """An output that rounding took to 0 or 1, where fp32's stops short: log(1 - p) is then infinite."""

    def ends_reached(dtype: torch.dtype, choices: Choices | None = None) -> list[bool]:
        outputs = floats_in(replay.forward(dtype, choices))
        return [bool(x.abs().max() == 1 or (x.min() == 0 and x.max() <= 1)) for x in outputs]

    replay = Replay(run, held.get())
    exact = ends_reached(torch.float32)
    if ends_reached(run.dtype) == exact:
        return None
    fault = f"its output rounds to exactly 0 or 1 in {short_name(run.dtype)}, and not in fp32"
    remedies = find_cure(replay, lambda choices: ends_reached(run.dtype, choices) == exact, fault, False)
    return _precision(replay, fault, remedies, None)


def of_finite_loss(run: Context, loss: float) -> Fault:
    if run.dtype is torch.float16 and abs(loss) > HUGE_LOSS:
        cause = f"The loss is finite, but at {number(loss)} its gradients are likely beyond fp16's limit."
        return Fault(UNKNOWN, cause, "Normalise the targets.")
    return Fault(
        UNKNOWN, "The loss itself is finite.", "Check any root, norm, power or log in the loss at zero."
    )


def of_late_loss() -> Fault:
    return Fault(UNKNOWN, "The batch and the weights of that step are gone.", DEBUG_ADVICE)


def not_replayed(run: Context, error: BaseException) -> Fault:
    advice = DEBUG_ADVICE if isinstance(error, InputsFreed) and not run.debug else TRY_FP32
    return Fault(UNKNOWN, f"The batch could not be replayed, because {why_not(error)}.", advice)


def cured_too_late(fault: Fault, obstacle: str) -> Fault:
    cause = f"{fault.cause} That is cured from the next call. This one was not repeated, because {obstacle}."
    return replace(fault, cause=cause, advice="Run the cell again.", cures=[])
