"""Shows true gradients to the code that runs inside a scaled backward pass."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from amp_nb.compat import autograd
from amp_nb.compat.compiler import never_compiled, transparent
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.compat.patches import Patch
from amp_nb.precision.scaling.gradients import widened
from amp_nb.state.bytecode import uses_matmul_operator
from amp_nb.state.sources import is_users_file

_REGISTER: Patch["GradientHooks"] = Patch(Tensor, "register_hook")
_RETAIN: Patch["GradientHooks"] = Patch(Tensor, "retain_grad")
_MODULE_HOOKS: Patch["GradientHooks"] = Patch(*autograd.MODULE_BACKWARD_HOOKS)
_MODULE_PRE_HOOKS: Patch["GradientHooks"] = Patch(*autograd.MODULE_BACKWARD_PRE_HOOKS)
_PRODUCT_NAMES = {"mm", "bmm", "addmm", "mv", "matmul", "linear", "einsum", "conv2d_input"}
_LINEAR_NAMES = _PRODUCT_NAMES | {"backward", "autograd"}  # the last two start an inner backward pass


@_REGISTER.stand_in
@transparent
def register_hook(self: Tensor, *args: Any, **kwargs: Any) -> Any:
    handle = _REGISTER.original(self, *args, **kwargs)
    if not is_dynamo_compiling() and _REGISTER.owner is not None and not self.is_leaf:
        _REGISTER.owner.remember_hooks(self)
    return handle


@_RETAIN.stand_in
@transparent
def retain_grad(self: Tensor, *args: Any, **kwargs: Any) -> None:
    _RETAIN.original(self, *args, **kwargs)
    if not is_dynamo_compiling() and _RETAIN.owner is not None and not self.is_leaf:
        _RETAIN.owner.remember_retained(self)


@_MODULE_HOOKS.stand_in
@transparent
def module_backward_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    kinds = _MODULE_HOOKS.original(module, *args, **kwargs)
    if is_dynamo_compiling() or _MODULE_HOOKS.owner is None:
        return kinds
    return tuple([_MODULE_HOOKS.owner.for_module(hook) for hook in hooks] for hooks in kinds)


@_MODULE_PRE_HOOKS.stand_in
@transparent
def module_backward_pre_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    hooks = _MODULE_PRE_HOOKS.original(module, *args, **kwargs)
    if is_dynamo_compiling() or _MODULE_PRE_HOOKS.owner is None:
        return hooks
    return [_MODULE_PRE_HOOKS.owner.for_module(hook) for hook in hooks]


def _each(convert: Callable[..., Any], value: Any, *others: Any) -> Any:
    if isinstance(value, tuple | list):
        partners = [other if isinstance(other, tuple | list) else () for other in others]
        return tuple(
            _each(convert, item, *(p[i] if i < len(p) else None for p in partners))
            for i, item in enumerate(value)
        )
    differentiable = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    return convert(value, *others) if differentiable else value


def _keeping_overflow(scaled: Tensor, before: Any) -> Tensor:
    """A hook that clamps must not hide that its gradient overflowed."""
    if not isinstance(before, Tensor) or before.shape != scaled.shape:
        return scaled
    scaled = scaled.to(before.dtype)
    return torch.where(before.isfinite(), scaled, before) if scaled.layout is torch.strided else scaled


@lru_cache(maxsize=256)
def _may_depend_on_magnitude(code: CodeType) -> bool:
    """Whether a custom backward is the user's own, and no matrix product or checkpoint.

    Those are linear in the gradient, so the scale passes through them, and they need its dtype as it is.
    """
    if not is_users_file(code.co_filename):
        return False
    return not uses_matmul_operator(code) and not _LINEAR_NAMES & set(code.co_names)


class GradientHooks:
    """Swaps the user's hooks for translating ones during each pass, so none of ours is left behind."""

    def __init__(self, on_retained: Callable[[Tensor], None]) -> None:
        self.scale = 0.0  # not zero during a scaled pass
        self.muted = False  # the user's hooks must not see the pass that only chooses the scale
        self._on_retained = on_retained
        self._of_activations: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._retained: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._has_activation_hooks = self._has_retained = False  # asking a weak dictionary is slow
        self._swapped: dict[tuple[int, int], tuple[autograd.Hooks, Callable[..., Any]]] = {}
        self._functions: list[Any] = []
        # The last gradient, scaled and true. Hooks in a row get the same tensor object, as they do in fp32.
        self._last: tuple[Tensor, Tensor] | None = None
        self._postponed: dict[tuple[int, int], Callable[[], None]] = {}

    def install(self, stack: ExitStack) -> None:
        for patch in (_REGISTER, _RETAIN, _MODULE_HOOKS, _MODULE_PRE_HOOKS):
            patch.install(stack, self)

    @never_compiled
    def remember_hooks(self, activation: Tensor) -> None:
        hooks = autograd.gradient_hooks(activation)
        self._of_activations[id(hooks)], self._has_activation_hooks = hooks, True
        if self.scale:  # registered while a checkpoint recomputes
            self._swap(hooks, self._tensor_hook)

    @never_compiled
    def remember_retained(self, activation: Tensor) -> None:
        self._retained[id(activation)], self._has_retained = activation, True
        if self.scale:
            self._on_retained(activation)

    def retained(self, graph: autograd.Graph) -> list[Tensor]:
        if not self._has_retained:
            return []
        return [tensor for tensor in list(self._retained.values()) if tensor.grad_fn in graph.nodes]

    def begin(self, scale: float, graph: autograd.Graph) -> None:
        self.scale = scale
        if self._has_activation_hooks:
            for hooks in list(self._of_activations.values()):
                self._swap(hooks, self._tensor_hook)
        self.cover(graph)

    def cover(self, graph: autograd.Graph) -> None:
        for leaf in filter(autograd.gradient_hooks, graph.leaves):
            self._swap(autograd.gradient_hooks(leaf), self._tensor_hook)
        for leaf in filter(autograd.post_accumulate_hooks, graph.leaves):
            self._swap(autograd.post_accumulate_hooks(leaf), self._postpone)
        for node in graph.functions:
            code = getattr(autograd.function_class(node).backward, "__code__", None)
            if code is not None and "apply" not in vars(node) and _may_depend_on_magnitude(code):
                self._functions.append(node)
                node.apply = partial(self._custom_backward, node.apply)

    @uninterruptible
    def end(self) -> Iterable[Callable[[], None]]:
        """Put the user's hooks back. Returns the calls that had to wait for true gradients."""
        self.scale, self.muted, self._last = 0.0, False, None
        while self._swapped:
            (_, key), (hooks, hook) = self._swapped.popitem()
            if key in hooks:
                hooks[key] = hook
        while self._functions:
            vars(self._functions.pop()).pop("apply", None)
        postponed, self._postponed = self._postponed, {}
        return postponed.values()

    @never_compiled
    def for_module(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def module_hook(module: nn.Module, *gradients: Any) -> Any:
            __tracebackhide__ = True
            if not self.scale or self.muted:
                return None if self.muted else hook(module, *gradients)
            result = hook(module, *self._true(gradients))
            return None if result is None else self._scaled(result, gradients[0])

        return module_hook

    def _swap(self, hooks: autograd.Hooks | None, translate: Callable[..., Any]) -> None:
        for key, hook in list((hooks or {}).items()):
            # FSDP's own hooks never read the gradient.
            is_fsdps = str(getattr(hook, "__module__", "")).startswith("torch.distributed.")
            if hooks is not None and not is_fsdps and (id(hooks), key) not in self._swapped:
                self._swapped[id(hooks), key] = hooks, hook
                hooks[key] = partial(translate, hook)

    def _true(self, gradients: Any) -> Any:
        return _each(lambda gradient: widened(gradient) / self.scale, gradients)

    def _scaled(self, true: Any, before: Any) -> Any:
        return _each(
            lambda gradient, old: _keeping_overflow(widened(gradient) * self.scale, old), true, before
        )

    def _tensor_hook(self, hook: Callable[..., Any], gradient: Tensor | None) -> Any:
        __tracebackhide__ = True
        if self.muted or gradient is None:
            return None if self.muted else hook(gradient)
        last = self._last
        true = last[1] if last and last[0] is gradient else self._true(gradient)
        unchanged = autograd.version(true)
        result = hook(true)
        if result is None and autograd.version(true) != unchanged:
            result = true
        scaled = self._scaled(result, gradient)
        self._last = (gradient, true) if result is None else (scaled, result)
        return scaled

    def _postpone(self, hook: Callable[..., Any], leaf: Tensor) -> None:
        self._postponed[id(leaf), id(hook)] = partial(torch.no_grad()(hook), leaf)

    def _custom_backward(self, backward: Callable[..., Any], *gradients: Any) -> Any:
        __tracebackhide__ = True
        result = backward(*self._true(gradients))
        return self._scaled(result, gradients if isinstance(result, tuple) else gradients[0])
