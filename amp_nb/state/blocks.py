"""Finds the repeated blocks of a model: the pieces whose activations can be dropped and recomputed."""

import math
from collections import Counter
from inspect import getattr_static
from itertools import pairwise, takewhile

from torch import nn

from amp_nb.compat.compiler import is_compiled
from amp_nb.compat.modules import has_weights, is_leaf

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
MAX_STAGES = 5  # a ResNet or a Swin transformer has four, and an encoder and decoder make two
STAGE_SHARE = 0.75
MIN_LAYERS = 4
BLOCKS_FOR_EACH_SPARED, MAX_SPARED = 6, 2


def _count_weights(module: nn.Module) -> int:
    return sum(1 for _ in module.parameters())


def _shapes(module: nn.Module) -> list[object]:
    return [None if nn.parameter.is_lazy(each) else each.shape for each in module.parameters()]


def _forward_of(module: nn.Module) -> object:
    return getattr_static(type(module), "forward")  # a TorchScript class raises on an ordinary look-up


class Blocks:
    """A model's repeated modules, and its long `Sequential`s of plain layers, which are cut into segments."""

    def __init__(self, model: nn.Module) -> None:
        modules = (each for _, each in model.named_modules(remove_duplicate=False))
        self._copies = Counter(type(each) for each in modules if has_weights(each))
        self.repeated: list[nn.Module] = []
        self.flat: list[nn.Module] = []
        self._search(model)
        self._spare_the_last()

    def groups(self) -> list[list[nn.Module]]:
        """The modules of each piece that is recomputed as one."""
        return [[each] for each in self.repeated] + [part for each in self.flat for part in segments(each)]

    def _spare_the_last(self) -> None:
        """The backward pass starts at the last blocks, so recomputing them takes time and saves least."""
        shapes = [*map(_shapes, self.repeated)]
        alike = sum(1 for _ in takewhile(lambda each: each == shapes[-1], reversed(shapes)))
        del self.repeated[len(self.repeated) - min(alike // BLOCKS_FOR_EACH_SPARED, MAX_SPARED) :]

    def _search(self, module: nn.Module) -> None:
        if is_compiled(module):  # the compiler's graph calls no modules
            return
        if self._is_flat(module):
            self.flat.append(module)
            return
        for child in module.children():
            if self._is_repeated(child, module) and not self._is_stage(child, module):
                self.repeated.append(child)
            else:
                self._search(child)

    def _is_repeated(self, module: nn.Module, parent: nn.Module) -> bool:
        if self._copies[type(module)] < 2 or _forward_of(module) is nn.Module.forward:
            return False
        if is_leaf(module):  # a single layer, unless a stack is made of such
            is_torchs = type(module).__module__.startswith("torch.")
            return not is_torchs and isinstance(parent, CONTAINERS) and has_weights(module)
        return has_weights(module)

    def _is_stage(self, module: nn.Module, parent: nn.Module) -> bool:
        """Whether it is one of a few modules that are little more than stacks of smaller blocks."""
        siblings = sum(type(each) is type(module) for each in parent.children())
        if siblings > MAX_STAGES and type(module) is not nn.Sequential:
            return False
        stacked = {
            id(weight)
            for stack in module.modules()
            if isinstance(stack, CONTAINERS)
            for each in stack.children()
            if self._is_repeated(each, stack)
            for weight in each.parameters()
        }
        is_lone_stack = siblings <= 2 and self._is_flat(module)  # such as VGG's features
        return is_lone_stack or len(stacked) > STAGE_SHARE * _count_weights(module)

    def _is_flat(self, module: nn.Module) -> bool:
        if not isinstance(module, nn.Sequential) or _forward_of(module) is not nn.Sequential.forward:
            return False
        layers = [each for each in module if has_weights(each)]
        is_nested = any(list(each.children()) or self._is_repeated(each, module) for each in layers)
        return len(layers) >= MIN_LAYERS and not is_nested


def segments(stack: nn.Module) -> list[list[nn.Module]]:
    """A Sequential's n layers with weights in about √n runs, which keeps the fewest activations."""
    layers: list[nn.Module] = list(stack)  # type: ignore[call-overload]
    starts = [index for index, layer in enumerate(layers) if has_weights(layer)]
    cuts = [0, *starts[:: max(2, round(math.sqrt(len(starts))))][1:], len(layers)]
    return [layers[start:end] for start, end in pairwise(cuts)]
