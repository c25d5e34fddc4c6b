"""Finds the fewest modules that have to run in fp32. Every answer has been confirmed by a replay."""

import heapq
from collections.abc import Callable
from itertools import count

from torch import nn

from amp_nb.compat.module_hooks import declared_fp32_names
from amp_nb.precision.fp32_modules import Choices, Fp32

Modules = list[nn.Module]


def _is_leaf(module: nn.Module) -> bool:
    """The children of a parametrized layer compute its weight, and MultiheadAttention never calls its own."""
    children = (name for name, _ in module.named_children() if name != "parametrizations")
    return isinstance(module, nn.MultiheadAttention) or next(children, None) is None


def _is_product_layer(module: nn.Module) -> bool:
    return _is_leaf(module) and any(weight.dim() > 1 for weight in module.parameters())


def choices_for(modules: Modules) -> Choices:
    return {module: Fp32.WHOLE if _is_leaf(module) else Fp32.OWN_OPS for module in modules}


def _callable_modules(module: nn.Module) -> Modules:
    own = [] if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList) else [module]
    inner = (
        [] if _is_leaf(module) else [each for child in module.children() for each in _callable_modules(child)]
    )
    return list(dict.fromkeys(own + inner))


def _declared(model: nn.Module) -> Modules:
    found = []
    for owner in model.modules():
        for name in declared_fp32_names(owner):
            found += [each for path, each in owner.named_modules() if f".{name}." in f".{path}."]
    return list(dict.fromkeys(found))


def _halves(modules: Modules) -> tuple[list[Modules], bool]:
    """Split by class while there are several, since the layers of one class tend to share a fault."""
    kinds = list(dict.fromkeys(map(type, modules)))
    if len(kinds) == 1:
        return [modules[len(modules) // 2 :], modules[: len(modules) // 2]], False
    first = kinds[: len(kinds) // 2]
    return [[each for each in modules if (type(each) in first) is side] for side in (True, False)], True


def narrowest_cure(
    model: nn.Module, overflowing: Modules, cures: Callable[[Choices], bool], attempts: int
) -> Choices | None:
    """Starts with everything in fp32, and gives modules back to 16 bits for as long as `cures` says yes.

    The `overflowing` layers stay even if this batch could do without one, as the next batch would not.
    """
    modules = _callable_modules(model)
    overflowing = [each for each in modules if each in overflowing]
    declared = dict.fromkeys(_declared(model), Fp32.WHOLE)
    for guess in (declared, choices_for(overflowing)):
        if guess and cures(guess := {**choices_for(overflowing), **guess}):
            return guess
    kept = dict.fromkeys(modules)
    if not cures(choices_for(modules)):
        return None
    optional = [each for each in modules if each not in overflowing]
    # Product layers go back first, as they hold the speed. A parent goes before its children, being wider.
    groups = (
        [each for each in optional if _is_product_layer(each)],
        [each for each in optional if not _is_leaf(each)],
        [each for each in optional if _is_leaf(each) and not _is_product_layer(each)],
    )
    order = count()
    queue = [(rank, next(order), group) for rank, group in enumerate(groups) if group]
    while queue and (attempts := attempts - 1) >= 0:
        rank, _, group = heapq.heappop(queue)
        rest = [each for each in kept if each not in group]
        if rest and cures(choices_for(rest)):
            kept = dict.fromkeys(rest)
        elif len(group) > 1:
            parts, by_class = _halves(group)
            for part in parts:  # single modules without products are worth little, so they wait
                heapq.heappush(queue, (rank if by_class or not rank else len(groups), next(order), part))
    return choices_for(list(kept))
