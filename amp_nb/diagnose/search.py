"""Finds the few modules that have to run in fp32. Every answer has been confirmed by a replay."""

import heapq
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count

from torch import nn

from amp_nb.compat.compiler import is_compiled
from amp_nb.core.naming import number
from amp_nb.diagnose.large_values import Large, LargeValues
from amp_nb.diagnose.replay import Replay
from amp_nb.precision.rule.frames import Choices, Fp32
from amp_nb.precision.scaled_products import is_frozen_matrix, is_quantized_linear

Modules = list[nn.Module]
Works = Callable[[Choices], bool]
ATTEMPTS, XLA_ATTEMPTS = 40, 4  # on XLA each replay compiles a graph
RANGE_ROUNDS = 3
_NOT_SCALED = (nn.Embedding, nn.MultiheadAttention, nn.RNNBase, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Remedy:
    choices: Choices  # with none, it is enough to run the model uncompiled
    reason: str
    measured: nn.Module | None = None  # the one of several siblings that the reason is about


def find_cure(replay: Replay, works: Works, fault: str, by_range: bool) -> tuple[Remedy, ...]:
    is_compiled_code = replay.run.plan.request.compile or any(map(is_compiled, replay.call.module.modules()))
    if is_compiled_code and works({}):
        return (Remedy({}, fault),)
    if by_range and (remedies := cure_by_range(replay, works)):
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


def cure_by_range(replay: Replay, works: Works) -> tuple[Remedy, ...]:
    """One pass is enough, unless a cure leaves a large value in fp32 where another module then casts it."""
    large, choices = LargeValues(replay), dict[nn.Module, Fp32]()
    for _ in range(RANGE_ROUNDS):
        try:
            large.look(choices)
        except (RuntimeError, ValueError, ArithmeticError, AssertionError):  # the model refused its values
            return ()
        remedies = with_siblings(replay.model, large.by_module)
        earlier, choices = choices, choices_in(remedies)
        if choices == earlier:
            break
        if works(choices):
            return remedies
    return ()


def choices_in(remedies: Iterable[Remedy]) -> Choices:
    return {module: level for remedy in remedies for module, level in remedy.choices.items()}


def with_siblings(model: nn.Module, large: dict[nn.Module, Large]) -> tuple[Remedy, ...]:
    """What is large in one repeated block will be so in the others, on another batch."""
    kinds: dict[tuple[str, type], Modules] = {}
    for path, module in model.named_modules():
        is_block = not type(module).__module__.startswith("torch.")  # not just any layer of a Sequential
        pattern = re.sub(r"\b\d+\b" if is_block else r"\b\d+(?=\.)", "*", path)
        kinds.setdefault((pattern, type(module)), []).append(module)
    remedies = []
    for siblings in kinds.values():
        if (
            measured := max(filter(large.__contains__, siblings), key=large.__getitem__, default=None)
        ) is not None:
            worst = large[measured]
            choices = {
                x: Fp32.VALUES if _has_frozen_matrix(x) else y for x, y in choices_for(siblings).items()
            }
            what = f"its {worst.what}" if _is_leaf(siblings[0]) else "a value in it"
            remedies.append(Remedy(choices, f"{what} reached {roughly(worst.value)}", measured))
    return tuple(remedies)


def roughly(value: float) -> str:
    return number(float(f"{value:.2g}"))


def _has_frozen_matrix(module: nn.Module) -> bool:
    weights = [each for each in module.parameters(recurse=False) if each.dim() > 1]
    is_frozen = bool(weights) and all(map(is_frozen_matrix, weights)) and not isinstance(module, _NOT_SCALED)
    return is_frozen or is_quantized_linear(module)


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
