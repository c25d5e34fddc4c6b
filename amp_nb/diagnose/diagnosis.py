"""Explains a non-finite result by replaying its batch: in 16 bits, in fp32, and with each cure."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import node_of, walk
from amp_nb.core.context import Context
from amp_nb.core.naming import Names
from amp_nb.diagnose.check.search import choices_for, narrowest_cure
from amp_nb.diagnose.fault import (
    DEBUG_ADVICE,
    NOT_PRECISION,
    PRECISION,
    UNKNOWN,
    Fault,
    describe,
    locate,
    precision_advice,
)
from amp_nb.diagnose.replay import Call, Replay
from amp_nb.diagnose.trace import Origin, Trace, kind_of, peak_of
from amp_nb.precision.fp32_modules import Choices, Fp32
from amp_nb.precision.fp32_options import fp32_options
from amp_nb.precision.scaling.discarding import discarding_gradients
from amp_nb.precision.scaling.gradients import peak
from amp_nb.spec.advice import may_name
from amp_nb.state.containers import HALVES, floats_in, short_name

MAX_CURE_ROUNDS = 16
UNNORMALISED = 100.0
_FIND_THE_WRITER = (
    "Check the learning rate and any code that writes to it, or debug the cell that first trains it."
)

# Replays with a dtype and some modules kept in fp32, and returns where that first goes wrong.
Attempt = Callable[[torch.dtype, Choices], Origin | None]


def explain_forward(run: Context, call: Call) -> Fault | None:
    """None if the model's output is sound, or if the fault came in from earlier work."""
    replay = Replay(run, call)

    def attempt(dtype: torch.dtype, keep: Choices) -> Origin | None:
        trace = Trace()
        return trace.origin_of(replay.forward(dtype, keep, watcher=trace))

    origin = attempt(run.dtype, {})
    if origin is not None and not origin.site.op:
        return _bad_from_the_start(run, call, origin)
    fault = _judge(run, replay, origin, attempt) if origin else None
    # A log that makes a mask gives -inf in fp32 too, and harms nothing.
    return None if fault and fault.verdict == NOT_PRECISION and fault.facts["result"] == "-inf" else fault


def explain_backward(run: Context, call: Call) -> Fault | None:
    """For non-finite gradients of a finite loss. None if the model's own backward pass is sound."""
    replay = Replay(run, call)

    def gradients(output: object) -> Sequence[Tensor | None]:
        outputs = [each for each in floats_in(output) if each.requires_grad]
        weights = [each for each in replay.module.parameters() if each.requires_grad]
        if not outputs or not weights:
            return ()
        # Any seed shows a singular derivative. An even one would vanish in a softmax.
        seeds = [torch.linspace(0.5, 1, y.numel()).to(y).view(y.shape) / y.numel() for y in outputs]
        peaks: list[Tensor] = []
        with discarding_gradients(
            walk(map(node_of, outputs)), weights, lambda each: peaks.append(peak(each))
        ):
            return [*torch.autograd.grad(outputs, weights, seeds, allow_unused=True), *peaks]

    def attempt(dtype: torch.dtype, keep: Choices) -> Origin | None:
        trace = Trace()
        found = replay.forward(dtype, keep, then=gradients, watcher=trace)
        broken = any(map(kind_of, floats_in(found)))
        return (trace.origin_of(found) or trace.first_in_backward) if broken else None

    origin = attempt(run.dtype, {})
    return _judge(run, replay, origin, attempt) if origin and origin.site.op else None


def _judge(run: Context, replay: Replay, origin: Origin, attempt: Attempt) -> Fault | None:
    call = replay.call
    in_fp32 = attempt(torch.float32, {}) if run.dtype in HALVES else origin
    if in_fp32 is not None and not in_fp32.site.op:
        return _bad_from_the_start(run, call, in_fp32)
    if in_fp32 is not None and (in_fp32.kind != "-inf" or origin.kind == "-inf"):
        what, facts = describe(run, in_fp32, call.line)
        return Fault(
            NOT_PRECISION,
            f"This is not precision: {what} in fp32{' too' * (run.dtype in HALVES)}.",
            f"No %%amp option helps. Check what {in_fp32.site.op} is given there.",
            facts,
        )

    def cured(dtype: torch.dtype, keep: Choices) -> Origin | None:
        found = attempt(dtype, keep)
        return None if found and in_fp32 and found.kind == "-inf" else found

    what, facts = describe(run, origin, call.line)
    names = Names(run, call.module)
    options = fp32_options(names, _narrowest_choices(run, replay.module, origin, cured, names))
    is_worth_trying = run.dtype is torch.float16 and may_name(run.plan.runtime, "bf16")
    bf16_works = is_worth_trying and cured(torch.bfloat16, {}) is None
    from_input = origin.overflowed and peak_of((call.args, call.kwargs)) > UNNORMALISED
    advice, cures = precision_advice(run, str(options), bf16_works, from_input)
    rounding = "" if origin.overflowed else f" after rounding to {short_name(run.dtype)}"
    return Fault(
        PRECISION, f"{_sentence(what)}{rounding}; fp32 is clean on this batch.", advice, facts, cures
    )


def _sentence(text: str) -> str:
    return "T" + text[1:] if text.startswith("the ") else f"The op {text}"


def _narrowest_choices(
    run: Context, model: nn.Module, first: Origin, attempt: Attempt, names: Names
) -> Choices:
    """Puts each culprit in fp32 in turn, or its parent if that did not help, until the replay is clean."""
    culprits: list[nn.Module] = []
    origin: Origin | None = first
    while origin is not None and len(culprits) < MAX_CURE_ROUNDS:
        around = (each for each in reversed(origin.site.modules) if each in names and each not in culprits)
        if (culprit := next(around, None)) is None:
            break
        culprits.append(culprit)
        origin = attempt(run.dtype, choices_for(culprits))
    if origin is None:
        return choices_for(culprits)
    found = narrowest_cure(model, [], lambda choices: attempt(run.dtype, choices) is None, MAX_CURE_ROUNDS)
    return found or {model: Fp32.WHOLE}


def _bad_from_the_start(run: Context, call: Call, origin: Origin) -> Fault | None:
    label = Names(run, call.module).label(call.module)
    bad = [each for each in floats_in((call.args, call.kwargs)) if kind_of(each) in ("NaN", "inf")]
    _, facts = locate(run, origin.site, call.line)
    if bad and not origin.is_weight:
        if run.dtype in HALVES and any(each.grad_fn or each.dtype in HALVES for each in bad):
            return None
        return Fault(
            NOT_PRECISION,
            f"This is not precision: the input to {label} already holds {kind_of(bad[0])}.",
            "Clean the data, for example with torch.nan_to_num.",
            {**facts, "result": origin.kind},
        )
    holder = f"{facts['module']} ({facts['type']})" if facts["module"] else label
    # A trace on XLA sees the tensor inside a parameter, and cannot tell the two apart.
    kind = "weight" if origin.is_weight else "weight or buffer" if run.plan.device == "xla" else "buffer"
    advice = f"Build the model again. {_FIND_THE_WRITER if run.debug else DEBUG_ADVICE}"
    return Fault(
        UNKNOWN,
        f"A {kind} of {holder} already holds {origin.kind}, from an earlier update or an earlier cell.",
        "Load the model again, and call .float() on it." if run.steps_fp16_weights else advice,
        facts,
    )
