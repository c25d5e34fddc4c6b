"""One thing to try for less memory, chosen by what was measured to take most."""

import math
import traceback
from collections.abc import Mapping

from torch import nn

from amp_nb.compat.modules import MODULE_CALL
from amp_nb.compat.out_of_memory import requested_bytes
from amp_nb.core.context import Context
from amp_nb.monitors.calls import batch_shape, is_batch_first
from amp_nb.monitors.memory.trace import Pass
from amp_nb.state.blocks import Blocks

WITHOUT_A_STEP = "Delete the large tensors that you no longer need, or work on smaller pieces."
GROWING = (
    "Its first steps took less than half of the room. Unless a later batch was larger, something keeps tensors from "
    "step to step: evaluate under torch.no_grad(), and store results with .item() or .detach()."
)
HELD_BEFORE = (
    "Most of it was taken before the model was called. Delete the tensors and models that you no longer need, and "
    "run 1 / 0 if an earlier cell failed, since the last traceback keeps its tensors."
)
SETTLED_STEPS = 2
NEGLIGIBLE = 0.05  # activations below this share of the weights are not worth cutting


def after_failure(
    run: Context, parts: Mapping[str, int], seen: Pass | None, failure: "Failure", room: int
) -> str:
    """`room` is the most that the run was seen to hold."""
    if seen is None:
        return WITHOUT_A_STEP
    step, batch = sum(parts.values()), failure.batch or seen.batch
    growth = math.prod(batch) / (math.prod(seen.batch) or 1)
    if not failure.batch and failure.requested > 2 * step:  # outside the model, and far more than it takes
        return WITHOUT_A_STEP
    if run.steps > SETTLED_STEPS and growth <= 1 and 2 * (step + failure.requested) < room:
        return GROWING
    return to_save_memory(run, {**parts, "activations": int(growth * parts["activations"])}, seen, batch)


def to_save_memory(run: Context, parts: Mapping[str, int], seen: Pass, batch: tuple[int, ...]) -> str:
    activations = parts["activations"]
    if parts["gradients"] + parts["optimizer"] > max(activations, parts["weights"] / 2):
        return "Train fewer weights, as LoRA does, since gradients and optimizer state take the most."
    if activations < NEGLIGIBLE * parts["weights"]:
        return "Load the model quantised, or use a smaller one, since its weights take the most."
    if _recomputing_helps(run, seen):
        return "Add --recompute, which keeps fewer activations."
    rows = batch[0] if batch and is_batch_first(run) else 0
    if rows <= 1:
        return "Use smaller inputs, such as shorter sequences."
    pieces = next(each for each in range(2, rows + 1) if rows % each == 0)
    smaller = f"Use a batch of {rows // pieces} in place of {rows}"
    if not seen.trains:
        return f"{smaller}."
    return f"{smaller}, and accumulate gradients over {pieces} times as many batches, so that a step keeps its size."


def _recomputing_helps(run: Context, seen: Pass) -> bool:
    """Not where it is on already, nor where a model's output, which lies outside its blocks, takes the most."""
    request = run.plan.request
    if (
        not seen.trains
        or seen.checkpoints
        or request.recompute
        or request.compile
        or run.plan.device == "xla"
    ):
        return False
    if any(each["name"] == "logits" and 2 * each["total"] > seen.activations for each in seen.largest):
        return False
    return any(run.models.recalled(model, _has_blocks) for model in run.models.with_weights())


def _has_blocks(model: nn.Module) -> bool:
    blocks = Blocks(model)
    return bool(blocks.repeated or blocks.flat)


class Failure:
    """What an out-of-memory error tells. It is read early, since its frames are emptied before the run ends."""

    def __init__(self, run: Context) -> None:
        self.requested = 0
        self.batch: tuple[int, ...] = ()  # of the model call that failed, which may not be the traced one

    def read(self, error: BaseException) -> None:
        self.requested = requested_bytes(error)
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        for call in (frame.f_locals for frame in frames if frame.f_code.co_name == MODULE_CALL):
            if "self" in call and next(call["self"].parameters(), None) is not None:
                self.batch = batch_shape(call["args"], call["kwargs"])
                return
