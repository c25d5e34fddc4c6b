"""On a torch release that the tests have not seen, tries a tiny model before the first run is trusted."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from importlib.util import find_spec

import torch
from torch import nn

from amp_nb.compat.releases import is_tested, refusal
from amp_nb.spec.plan import Plan, make_plan
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime

Running = Callable[[Plan], AbstractContextManager[object]]
_CPU = Runtime(native=("bf16", "fp16"))
# fp16 rounds this to zero, so it reaches the weights only if the loss is scaled.
_FAINT = 2.0**-28


def verify_torch(plan: Plan, running: Running) -> None:
    """Raises unless what `plan` relies on works here. `running(plan)` is a run of that plan."""
    if is_tested() or (plan.device != "xla" and find_spec("torch_xla")):
        return  # a backward pass before XLA has started would break XLA for this process
    fault = _fault("fp16", running)
    if fault and plan.loss_scale == "off":
        fault = _fault("bf16" if plan.autocast else "fp32", running)
    if fault:
        raise refusal(f"is a release that amp_nb has not been tested on, and in a trial on it {fault}")


@cache
def _fault(precision: str, running: Running) -> str | None:
    plan = make_plan(Request(precision, outputs="raw", quiet=True, check=False, heal=False), _CPU)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return _trial(plan, running)
    except Exception as error:
        return f"{precision} raised {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def _trial(plan: Plan, running: Running) -> str | None:
    inputs = torch.tensor([[1.0, 2.0]], dtype=torch.float32, device="cpu")
    model = nn.Linear(2, 1, bias=False, device="meta")  # which draws no random number
    model.weight = nn.Parameter(torch.ones_like(inputs))
    seen: list[torch.Tensor] = []
    model.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    with running(plan):
        output = model(inputs)
        (output.float().sum() * _FAINT).backward()
    if output.dtype is not getattr(torch, plan.dtype):
        return f"a layer computed in {output.dtype} instead of {plan.precision}"
    for gradient in (model.weight.grad, seen[-1] if seen else None):
        if gradient is None or not torch.equal(gradient, inputs * _FAINT):
            return f"{plan.precision} gradients came out wrong"
    return None
