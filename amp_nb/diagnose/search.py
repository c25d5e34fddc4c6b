"""Finds the few modules that have to run in fp32. Every answer has been confirmed by a replay."""

import heapq
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.compiler import is_compiled
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.naming import number
from amp_nb.diagnose.replay import Replay
from amp_nb.precision.rule.frames import Choices, Fp32, Frame, Function
from amp_nb.precision.rule.ops import run_op
from amp_nb.precision.rule.table import Kind, Op
from amp_nb.precision.widening import call_in_fp32, operands_of
from amp_nb.state.containers import floats_in, is_readable

Modules = list[nn.Module]
Works = Callable[[Choices], bool]
ATTEMPTS, XLA_ATTEMPTS = 40, 4  # on XLA each replay compiles a graph
RANGE_ROUNDS = 3
NEAR_LIMIT = 2.0**14  # a quarter of fp16's range: another batch may well go beyond it


@dataclass(frozen=True)
class Remedy:
    choices: Choices  # with none, it is enough to run the model uncompiled
    reason: str


def find_cure(replay: Replay, works: Works, fault: str, by_range: bool) -> tuple[Remedy, ...]:
    is_compiled_code = replay.run.plan.request.compile or any(map(is_compiled, replay.call.module.modules()))
    if is_compiled_code and works({}):
        return (Remedy({}, fault),)
    if by_range and (remedies := _by_range(replay, works)):
        return remedies
    choices = narrowest_cure(
        replay.model, works, XLA_ATTEMPTS if replay.run.plan.device == "xla" else ATTEMPTS
    )
    return (Remedy(choices, fault),) if choices else ()


def _is_leaf(module: nn.Module) -> bool:
    """The children of a parametrized layer compute its weight, and MultiheadAttention never calls its own."""
    children = (name for name, _ in module.named_children() if name != "parametrizations")
    return isinstance(module, nn.MultiheadAttention) or next(children, None) is None


def choices_for(modules: Modules) -> Choices:
    return {module: Fp32.WHOLE if _is_leaf(module) else Fp32.OWN_OPS for module in modules}


def _by_range(replay: Replay, works: Works) -> tuple[Remedy, ...]:
    """One pass finds every module whose values come near fp16's limit, and their siblings are cured with them."""
    peaks, choices = _Peaks(), dict[nn.Module, Fp32]()
    for _ in range(RANGE_ROUNDS):
        try:
            replay.forward(torch.float16, choices, run_op=peaks.run_op)
        except (RuntimeError, ValueError, ArithmeticError, AssertionError):  # the model refused its values
            return ()
        remedies = tuple(_with_siblings(replay.model, peaks.by_module))
        earlier, choices = choices, {x: level for each in remedies for x, level in each.choices.items()}
        if choices == earlier:
            break
        if works(choices):
            return remedies
    return ()


def _with_siblings(model: nn.Module, peaks: dict[nn.Module, float]) -> list[Remedy]:
    kinds: dict[tuple[str, type], Modules] = {}
    for path, module in model.named_modules():
        is_block = not type(module).__module__.startswith("torch.")  # not just any layer of a Sequential
        pattern = re.sub(r"\b\d+\b" if is_block else r"\b\d+(?=\.)", "*", path)
        kinds.setdefault((pattern, type(module)), []).append(module)
    remedies = []
    for siblings in kinds.values():
        if peak := max(peaks.get(each, 0.0) for each in siblings):
            choices = {
                x: Fp32.VALUES if _has_frozen_matrix(x) else y for x, y in choices_for(siblings).items()
            }
            what = "its output" if _is_leaf(siblings[0]) else "a value in it"
            remedies.append(Remedy(choices, f"{what} reached {number(float(f'{peak:.2g}'))}"))
    return remedies


def _has_frozen_matrix(module: nn.Module) -> bool:
    weights = [each for each in module.parameters(recurse=False) if each.dim() > 1]
    is_narrow = any(each.dtype is torch.float16 or hasattr(each, "quant_state") for each in weights)
    return (
        is_narrow and not isinstance(module, nn.Embedding) and not any(each.requires_grad for each in weights)
    )


class _Peaks:
    """Computes an op again in fp32 if its fp16 result is too large, so that the pass goes on with sound values."""

    def __init__(self) -> None:
        self.by_module: dict[nn.Module, float] = {}

    def run_op(self, frame: Frame, op: Op, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if op.kind in (Kind.IGNORED, Kind.VIEW, Kind.CONSTANT) or frame.level or frame.module is None:
            return run_op(frame, op, function, args, kwargs)
        overwrites = op.in_place and bool(args) and getattr(args[0], "dtype", None) is torch.float16
        intact = (args[0].float(), *args[1:]) if overwrites else args
        result = run_op(frame, op, function, args, kwargs)
        low = next(iter(floats_in(args[0] if overwrites else result)), None)
        if low is None or low.dtype is not torch.float16 or _peak([low]) < NEAR_LIMIT:
            return result
        given = _peak([*operands_of(intact, kwargs), *intact, *kwargs.values()], finite=True)
        wide = call_in_fp32(frame.treatment.device, op, function, intact, kwargs)
        peak = _peak(floats_in(intact[0] if overwrites else wide)[:1], finite=True)
        is_broken = not low.max() < math.inf
        # A large value that was only passed on, such as a mask's, is no fault of this op.
        if is_broken or (
            peak >= NEAR_LIMIT and (op.kind in (Kind.PRODUCT, Kind.CAST) or peak > 1.01 * given)
        ):
            peak = peak if peak >= NEAR_LIMIT else given
            self.by_module[frame.module] = max(peak, self.by_module.get(frame.module, 0.0))
            return wide
        return result


def _peak(values: list[Any], finite: bool = False) -> float:
    """The largest size among tensors and numbers. Unless only `finite` ones count, NaN counts as infinite."""
    tensors = (each.detach().abs() for each in values if isinstance(each, Tensor) and is_readable(each))
    peaks = [(each.nan_to_num(0, 0) if finite else each).max().item() for each in tensors]
    peaks += [abs(each) for each in values if type(each) is float and math.isfinite(each)]
    return math.inf if any(map(math.isnan, peaks)) else max(peaks, default=0.0)


def _callable_modules(module: nn.Module) -> Modules:
    own = [] if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList) else [module]
    inner = [] if _is_leaf(module) else [x for child in module.children() for x in _callable_modules(child)]
    return list(dict.fromkeys(own + inner))


def _halves(modules: Modules) -> tuple[list[Modules], bool]:
    """Split by class while there are several, since the layers of one class tend to share a fault."""
    kinds = list(dict.fromkeys(map(type, modules)))
    if len(kinds) == 1:
        return [modules[len(modules) // 2 :], modules[: len(modules) // 2]], False
    first = kinds[: len(kinds) // 2]
    return [[each for each in modules if (type(each) in first) is side] for side in (True, False)], True


def narrowest_cure(model: nn.Module, works: Works, attempts: int) -> Choices | None:
    """Starts with everything in fp32, and gives modules back to 16 bits for as long as that `works`."""
    kept = _callable_modules(model)
    if not works(choices_for(kept)):
        return None
    layers = [each for each in kept if _is_leaf(each) and any(x.dim() > 1 for x in each.parameters())]
    # Product layers go back first, as they hold the speed. A parent goes before its children, being wider.
    groups = (
        layers,
        [x for x in kept if not _is_leaf(x)],
        [x for x in kept if _is_leaf(x) and x not in layers],
    )
    order = count()
    queue = [(rank, next(order), group) for rank, group in enumerate(groups) if group]
    while queue and (attempts := attempts - 1) >= 0:
        rank, _, group = heapq.heappop(queue)
        rest = [each for each in kept if each not in group]
        if rest and works(choices_for(rest)):
            kept = rest
        elif len(group) > 1:
            parts, by_class = _halves(group)
            for part in parts:  # single modules without products are worth little, so they wait
                heapq.heappush(queue, (rank if by_class or not rank else len(groups), next(order), part))
    return choices_for(kept)
