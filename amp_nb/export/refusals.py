"""Refuses what the magic handles at run time, and plain code would get wrong."""

import ast
import re
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import nn

from amp_nb.compat.modules import has_gradient_hooks
from amp_nb.export.source import Source
from amp_nb.spec.advice import choices, wider_range
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan
from amp_nb.spec.request import flag_for
from amp_nb.state.containers import HALVES, short_name

_GRADIENT_HOOKS = re.compile(r"register_(\w*(backward|grad)\w*_)?(pre_?)?hook|retain_grad")
_KEEP = "keep the cell in `with amp_nb.amp(...)`"


def check_options(plan: Plan, from_default: Container[str]) -> None:
    request = plan.request

    def leave_out(option: str) -> str:
        is_default = option in from_default
        return "It comes from the kernel's default, which %amp auto resets" if is_default else "Leave it out"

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
        raise AmpError(f"Plain PyTorch has no --emulate. {leave_out('emulate')}, or {_KEEP}.")
    for option in ("channels_last", "recompute", "compile") if request.nproc > 1 else ():
        if getattr(request, option):
            raise AmpError(f"{flag_for(option)} cannot be exported with --nproc. {leave_out(option)}.")
    if request.nproc > 1 and plan.device not in ("cpu", "cuda"):
        raise AmpError(f"--nproc exports a torchrun script for cpu or cuda, not {plan.device}. Leave it out.")


def check_fits_a_file(source: Source) -> None:
    for number in source.ipython_lines:
        source.refuse(number, "is IPython syntax, which a file cannot hold", "Remove it")
    for waiting in source.all(ast.Await):
        if not source.enclosing(waiting, ast.AsyncFunctionDef):
            source.refuse(waiting.lineno, "is a top-level await, which a file cannot hold", "Leave out -o")


def check_precision(source: Source, plan: Plan, reached: Sequence[tuple[str, Any]], words: set[str]) -> None:
    """`reached` is each object that the cell can reach, with its variable; `words` are those of its code."""
    for call in source.calls_of("GradScaler"):
        source.refuse(call.lineno, "is the cell's own mixed precision", "Use the cell with no export")
    for call in source.calls_of("checkpoint", "checkpoint_sequential"):
        if not source.enclosing(call, ast.ClassDef):
            source.refuse(call.lineno, "would be recomputed in fp32", "Move it into a module's forward")
    is_scaled = plan.loss_scale != "off"
    hooks = sorted(filter(_GRADIENT_HOOKS.fullmatch, words))
    hooks += [
        f"A gradient hook in {name}" for name, value in reached if is_scaled and has_gradient_hooks(value)
    ]
    if is_scaled and hooks:
        raise AmpError(
            f"{hooks[0]} would see scaled gradients. Export {wider_range(plan.runtime)}, which needs no "
            f"scaling, or {_KEEP}."
        )
    narrow = [
        (name, each) for name, each in reached if isinstance(each, nn.Parameter) and each.dtype in HALVES
    ]
    for name, weight in narrow:
        if weight.requires_grad or weight.dtype != getattr(torch, plan.dtype):
            raise AmpError(
                f"{name} has {short_name(weight.dtype)} weights, which the magic converts or backs with "
                f"fp32. Call .float() on the model, or {_KEEP}."
            )
