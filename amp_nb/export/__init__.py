"""Rewrites a cell as plain PyTorch AMP, or refuses.

cell -> names -> effects -> (checks, outputs, scaling, xla, distributed) -> edits -> rewrite
"""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan
from amp_nb.spec.request import flag_for

_BY_HAND = {
    "keep_fp32": "wrap those modules' calls in torch.autocast(..., enabled=False)",
    "channels_last": "call .to(memory_format=torch.channels_last) on the model and its inputs",
    "fused": "pass fused=True to the optimizer",
    "compile": "call torch.compile on the model",
}


@dataclass(frozen=True)
class Export:
    code: str
    notes: tuple[str, ...] = ()


def export(
    source: str,
    plan: Plan,
    namespace: Mapping[str, Any] | None = None,
    *,
    to_file: bool = False,
    first_line: int = 1,
) -> Export:
    """`source` as plain PyTorch. `namespace` tells what its names are; nothing in it is called or changed."""
    _check_options(plan)
    if find_spec("libcst") is None:
        raise AmpError("%%amp export needs libcst, the export extra. Install it with: %pip install libcst")
    from amp_nb.export.pipeline import convert

    code, notes = convert(source, plan, namespace or {}, to_file, first_line)
    # What the hardware here is slow at says nothing of the machine that will run the code.
    told = [finding.message for finding in plan.findings if finding.code != "slow-hardware"]
    return Export(code, (*told, *notes))


def _check_options(plan: Plan) -> None:
    request = plan.request
    keep = "or keep the option in `with amp_nb.amp(...)`"
    if plan.casts_weights:
        raise AmpError(
            f"{plan.precision} casts the weights and restores them, which has no plain form. "
            f'Export fp32, bf16 or fp16, or use `with amp_nb.amp("{plan.precision}"):`.'
        )
    if request.strategy == "deepspeed":
        raise AmpError(
            "DeepSpeed takes over backward and the optimizer, so the loop cannot be exported faithfully. "
            "Export with --strategy fsdp, which shards as ZeRO 3 does."
        )
    if plan.emulate:
        raise AmpError(f"Plain PyTorch has no --emulate. Leave it out, {keep}.")
    if request.scope != "cell" and plan.autocast:
        raise AmpError(f"--scope {request.scope} cannot be exported. Leave it out, {keep}.")
    for option, by_hand in _BY_HAND.items():
        if getattr(request, option):
            raise AmpError(f"{flag_for(option)} cannot be exported. Leave it out and {by_hand}, {keep}.")
    if request.nproc > 1 and plan.device not in ("cpu", "cuda"):
        raise AmpError(f"--nproc exports a torchrun script for cpu or cuda, not {plan.device}. Leave it out.")
