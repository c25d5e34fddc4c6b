"""What to tell someone whose cell ran out of memory: the line or batch that should fit."""

import math
import traceback
from collections.abc import Iterator
from dataclasses import replace

from amp_nb.compat.dispatch import MODULE_CALL
from amp_nb.compat.out_of_memory import requested_bytes
from amp_nb.core.context import Context
from amp_nb.monitors.memory.estimate import Step, estimate
from amp_nb.monitors.memory.passes import Pass
from amp_nb.spec.advice import may_name, native_16_bits
from amp_nb.spec.policy import POLICIES
from amp_nb.spec.request import Request
from amp_nb.state.small_batches import batch_shape

USABLE = 0.85  # of the room: estimates err, and an allocator leaves gaps
WITHOUT_A_STEP = "Delete the large tensors that you no longer need, or work on smaller pieces."
SETTLED_STEPS = 2
GROWING = (
    "Its first steps took less than half of the room. Unless a later batch was larger, something keeps tensors from "
    "step to step: evaluate under torch.no_grad(), and store results with .item() or .detach()."
)


def advice(run: Context, error: BaseException, step: Step, seen: Pass, other: int, blocks: int) -> str:
    """`other` is the bytes that the device held besides the step's tensors."""
    batch = run.shared(FailedBatch).shape(error) or seen.batch
    growth = math.prod(batch) / math.prod(seen.batch) if seen.batch and all(seen.batch) else 1.0
    scale = growth / seen.progress
    can_recompute = blocks > 0 and seen.trains

    def need(request: Request, share: float = 1.0) -> int:
        recompute = request.recompute and can_recompute
        return estimate(step, POLICIES[request.precision], recompute, scale * share).peak

    ran = replace(run.plan.request, precision=run.plan.precision, recompute=run.recomputes)
    room, needed = _room(run, other), need(ran)
    if needed < room and requested_bytes(error) > needed:  # larger than anything in the step
        return WITHOUT_A_STEP
    if run.steps > SETTLED_STEPS and growth <= 1 and 2 * needed < room < math.inf:
        return GROWING
    room = USABLE * min(needed, room)  # whatever the figures say, this did not fit
    lines = list(_lines(run, ran, can_recompute))
    if fitting := next((each for each in lines if need(each) <= room), None):
        return f"This line should fit: %%amp {fitting.arguments()}"
    rows = batch[0] if batch else 0
    for line in (ran, *lines):
        smaller = (2**power for power in reversed(range(max(rows - 1, 0).bit_length())))
        if fits := next((each for each in smaller if need(line, each / rows) <= room), None):
            under = f", under %%amp {line.arguments()}" if line.recompute or line is not ran else ""
            return f"A batch size of {fits} instead of {rows} should fit{under}."
    if need(ran, 0) > room:
        return (
            "The weights, gradients and optimizer leave no room for any batch. "
            "Train fewer weights, as LoRA does, or use a smaller model."
        )
    return "Use smaller inputs, such as shorter sequences." if rows else WITHOUT_A_STEP


def _room(run: Context, other: int) -> float:
    """The bytes that a step's tensors may take."""
    try:
        capacity, reached = run.backend.memory_capacity(), run.backend.memory()
    except RuntimeError:  # the device is past answering
        return math.inf
    return math.inf if capacity is None else max(capacity, reached or 0) - other


def _lines(run: Context, ran: Request, can_recompute: bool) -> Iterator[Request]:
    """Lines that take less memory, starting with those that change the results least."""
    runtime = run.plan.runtime
    if can_recompute and not ran.recompute:
        ran = replace(ran, recompute=True)
        yield ran
    if not run.plan.autocast and (narrow := native_16_bits(runtime)):
        yield replace(ran, precision=narrow)
    if ran.precision != "bf16-true" and may_name(runtime, "bf16-true"):
        yield replace(ran, precision="bf16-true", loss_scale="dynamic")


class FailedBatch:
    """The batch in the forward pass that failed, which may be larger than the one that was traced."""

    def __init__(self, run: Context) -> None:
        self._shape: tuple[int, ...] = ()

    def shape(self, error: BaseException) -> tuple[int, ...]:
        """From the error's frames, or as it was last found there if they have been emptied since."""
        calls = (
            x.f_locals for x, _ in traceback.walk_tb(error.__traceback__) if x.f_code.co_name == MODULE_CALL
        )
        for call in calls:
            if "self" in call and next(call["self"].parameters(), None) is not None:
                self._shape = batch_shape((call["args"], call["kwargs"]))
                break
        return self._shape
