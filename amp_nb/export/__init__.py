"""Rewrites a cell as plain PyTorch AMP, or refuses.

cell -> names -> effects -> (checks, outputs, scaling, xla, distributed) -> edits -> rewrite
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from amp_nb.spec.advice import choices
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan
from amp_nb.spec.request import flag_for

_BY_HAND = {
    "keep_fp32": "wrap those modules' calls in torch.autocast(..., enabled=False)",
    "fp32_ops": "run those modules' own arithmetic under torch.autocast(..., enabled=False)",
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
    from_default: Container[str] = (),
) -> Export:
    """`source` as plain PyTorch. `namespace` tells what its names are; nothing in it is called or changed.

    `from_default` names the options that the kernel's default has set, and the user has not typed here.
    """
    _check_options(plan, from_default)
    if find_spec("libcst") is None:
        raise AmpError("%%amp export needs libcst, the export extra. Install it with: %pip install libcst")
    from amp_nb.export.pipeline import convert

    code, notes = convert(source, plan, namespace or {}, to_file, first_line)
    # What the hardware here is slow at says nothing of the machine that will run the code.
    told = [finding.message for finding in plan.findings if finding.code != "slow-hardware"]
    return Export(code, (*told, *notes))


def _check_options(plan: Plan, from_default: Container[str]) -> None:
    request = plan.request
    keep = "or keep the option in `with amp_nb.amp(...)`"

    def leave_out(option: str) -> str:
        return (
            "It comes from the kernel's default, which %amp auto resets"
            if option in from_default
            else "Leave it out"
        )

    plain = choices(plan.runtime, "fp32", "bf16", "fp16")
    if plan.policy.fp8_linears:
        raise AmpError(
            f"fp8 cannot be exported. Export {plain}, and call torchao.float8.convert_to_float8_training on the model."
        )
    if plan.casts_weights:
        raise AmpError(
            f"{plan.precision} casts the weights and restores them, which has no plain form. "
            f'Export {plain}, or use `with amp_nb.amp("{plan.precision}"):`.'
        )
    if request.strategy == "deepspeed":
        raise AmpError(
            "DeepSpeed takes over backward and the optimizer, so the loop cannot be exported faithfully. "
            "Export with --strategy fsdp, which shards as ZeRO 3 does."
        )
    if plan.emulate:
        raise AmpError(f"Plain PyTorch has no --emulate. {leave_out('emulate')}, {keep}.")
    if request.scope == "model" and plan.autocast:
        raise AmpError(f"--scope {request.scope} cannot be exported. {leave_out('scope')}, {keep}.")
    for option, by_hand in _BY_HAND.items():
        if getattr(request, option):
            raise AmpError(
                f"{flag_for(option)} cannot be exported. {leave_out(option)}; then {by_hand}, {keep}."
            )
    for option in ("channels_last", "recompute", "compile", "fused", "workers") if request.nproc > 1 else ():
        if getattr(request, option):
            raise AmpError(f"{flag_for(option)} cannot be exported with --nproc. {leave_out(option)}.")
    if request.nproc > 1 and plan.device not in ("cpu", "cuda"):
        raise AmpError(f"--nproc exports a torchrun script for cpu or cuda, not {plan.device}. Leave it out.")
