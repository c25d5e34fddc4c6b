"""Runs the backward of the user's own autograd Functions on true gradients, and so in fp32.

Such code may clamp a gradient or take its sign, which a scaled one would get wrong. A library's Function gets the
scaled gradient, as it does under GradScaler, because its kernels may need fp16.
"""

from collections.abc import Callable
from functools import partial
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from amp_nb.compat import autograd
from amp_nb.compat.tensors import sole_storage
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.precision.rule.branches import users_code
from amp_nb.precision.rule.table import Kind, Op, op_of
from amp_nb.precision.scaling.gradients import ScaledGradients, scaled
from amp_nb.precision.widening import call_in_fp32, operands_of

_INNER_PASSES = (torch.autograd.backward, Tensor.backward, torch.autograd.grad)


def is_users_function(node: Any) -> bool:
    function = autograd.function_class(node)
    return bool(users_code(function.backward) or users_code(function.vjp))


def _needs_fp32(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whatever is computed from a saved fp16 tensor may be about to take a true gradient, which fp16 would round."""
    if op.kind is Kind.IGNORED:  # a library's kernel may need fp16, and refuses only a mixture
        return any(each.dtype is torch.float32 for each in operands_of(args, kwargs))
    is_slice = op.name == "getitem" and not operands_of(args[1:], {})  # a write to a copy would be lost
    return not (op.kind is Kind.VIEW or is_slice) or op.name == "clone"


def _widen_target(op: Op, args: Args, kwargs: Kwargs) -> None:
    """A saved tensor that is overwritten to save memory, as by `saved.mul_(gradient)`."""
    target = args[0] if op.in_place and args else kwargs.get("out")
    if (
        type(target) is Tensor
        and target.dtype is torch.float16
        and op.kind is not Kind.IGNORED
        and sole_storage(target) is not None
    ):
        target.data = target.float()


class UserFunctions(TorchFunctionMode):
    """The Functions of one backward pass. As a mode, it sees the ops of their backward."""

    def __init__(self, gradients: ScaledGradients, device: str) -> None:
        super().__init__()
        self._gradients, self._device = gradients, device
        self._nodes: list[Any] = []
        self._starting: ScaledGradients | None = None  # of an inner pass that one of them is about to run

    def cover(self, graph: autograd.Graph) -> None:
        for node in graph.functions:
            if "apply" not in vars(node) and is_users_function(node):
                self._nodes.append(node)
                node.apply = partial(self._backward, node.apply)

    def end(self) -> None:
        while self._nodes:
            vars(self._nodes.pop()).pop("apply", None)

    def _backward(self, backward: Callable[..., Any], *given: Any) -> Any:
        true = self._gradients.in_true_units(given)
        with self:
            result = backward(*true)
        return self._gradients.in_scaled_units(result, given)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _INNER_PASSES:
            return self._inner_pass(partial(func, *args, **kwargs or {}))
        if THREAD.where == INSIDE:  # a module that is recomputed runs as it did in the forward pass
            return func(*args, **kwargs or {})
        func = Tensor.float if func is Tensor.half else func
        if type(func) is not MethodWrapperType and _needs_fp32(op := op_of(func), args, kwargs or {}):
            _widen_target(op, args, kwargs or {})
            return call_in_fp32(self._device, op, func, args, kwargs or {})
        with autocast_flags(self._device, False):  # `custom_bwd` switches it on
            return func(*args, **kwargs or {})

    def _inner_pass(self, run: Callable[[], Any]) -> Any:
        """A hand-written checkpoint or a reversible layer gives true gradients, and must get true ones back."""
        inputs = self._starting = ScaledGradients(self._gradients.scale, False, stay_wide=(Tensor,))
        try:
            return inputs.in_true_units(run())
        finally:
            self._starting = None
            inputs.unscale()

    def join(self, call: autograd.BackwardCall, leaves: list[Tensor]) -> list[Tensor]:
        """Scale an inner pass, if one of these Functions started it. Returns the leaves left to the outer pass."""
        inputs, self._starting = self._starting, None
        if inputs is None:
            return leaves
        call.seeds = tuple(None if seed is None else scaled(seed, inputs.scale) for seed in call.seeds)
        inputs.add(x for x in leaves if not isinstance(x, nn.Parameter) and x not in self._gradients)
        return [leaf for leaf in leaves if leaf not in inputs]
