"""Reports the ops that XLA ran on the CPU, explains torch_xla's errors, and lends back names it has removed."""

from collections import Counter
from contextlib import ExitStack

from amp_nb.backends.xla import spawning, torch_xla_api
from amp_nb.backends.xla.backend import LATE_START
from amp_nb.core.context import Context, Part

HARMLESS_CALLS = 2  # as in set-up, outside the loop
DATA_DEPENDENT = ("nonzero", "masked_select", "unique", "bincount", "repeat_interleave")
HINTS = {
    "Cannot set version_counter for inference tensor": (
        "torch.inference_mode() does not work on XLA tensors. Use torch.no_grad()."
    ),
    "module 'torch' has no attribute 'xla'": (
        "torch's checkpoint does not know XLA. Import checkpoint from torch_xla.utils.checkpoint."
    ),
    "device_ready_queues_": LATE_START,
    "Runtime is already initialized": f"This code starts its own XLA processes. Restart the kernel. {spawning.CURE}",
    "Input tensor is not an XLA tensor": (
        "A tensor is still on the CPU. Move the model and every batch with .to(amp_nb.device())."
    ),
}


class Fallbacks(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._calls: Counter[str] = Counter()

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(torch_xla_api.removed_names())
        before = Counter(torch_xla_api.fallbacks())
        stack.callback(lambda: self._calls.update(Counter(torch_xla_api.fallbacks()) - before))

    def conclude(self, error: BaseException | None) -> None:
        findings = self.run.findings
        for op, calls in self._calls.most_common():
            if calls <= HARMLESS_CALLS:
                break
            if any(name in op for name in DATA_DEPENDENT):
                why = "the size of its result depends on the data, as with x[mask]. Use torch.where or a mask"
            else:
                why = "XLA has no kernel for it with these arguments. Use another op"
            findings.warn(
                "xla-fallback",
                f"{op} ran on the CPU {calls} times, which cuts the graph and "
                f"waits for the device. Likely {why}, or move it out of the loop.",
                subject=op,
            )
        for fragment, hint in HINTS.items():
            if error is not None and fragment in str(error):
                findings.warn("error-hint", hint)
