"""Shows true gradients to the user's hooks, which run in the middle of a scaled backward pass.

For each pass, every hook is swapped for one that unscales its arguments and scales its result. So none of ours is
left behind. A hook on a weight is found through the graph; the others are noted as they are registered.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat import autograd
from amp_nb.compat.compiler import never_compiled
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.compat.patches import Patching, instead_of
from amp_nb.compat.tensors import version
from amp_nb.precision.scaling.gradients import ScaledGradients

Hook = Callable[..., Any]


class GradientHooks(Patching):
    def __init__(self) -> None:
        self.gradients: ScaledGradients | None = None  # those of the pass that is running
        self._muted = False
        self._of_activations: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._retained: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._swapped: dict[tuple[int, int], tuple[autograd.Hooks, Hook]] = {}
        # The last gradient, scaled and true. Hooks in a row get the same tensor object, as they do in fp32.
        self._last: tuple[Tensor, Tensor] | None = None
        self._postponed: dict[tuple[int, int], Callable[[], None]] = {}

    @instead_of(Tensor, "register_hook", traceable=True)
    def _register_hook(self, register: Hook, tensor: Tensor, *args: Any, **kwargs: Any) -> object:
        handle = register(tensor, *args, **kwargs)
        self._hook_registered(tensor)
        return handle

    @never_compiled
    def _hook_registered(self, tensor: Tensor) -> None:
        if not tensor.is_leaf:
            hooks = autograd.gradient_hooks(tensor)
            self._of_activations[id(hooks)] = hooks
            if self.gradients is not None:  # while a checkpoint recomputes
                self._swap(hooks, self._tensor_hook)

    @instead_of(Tensor, "retain_grad", traceable=True)
    def _retain_grad(self, retain: Hook, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        retain(tensor, *args, **kwargs)
        if not tensor.is_leaf:
            self._retained[id(tensor)] = tensor
            if self.gradients is not None and not self._muted:
                self.gradients.add([tensor])

    @instead_of(nn.Module, *autograd.MODULE_BACKWARD_HOOKS, traceable=True)
    def _hooks_of_module(self, fetch: Hook, *args: Any, **kwargs: Any) -> Any:
        return self._translated(fetch(*args, **kwargs))

    def retained(self, graph: autograd.Graph) -> list[Tensor]:
        """The activations in this graph that keep their gradient."""
        return [tensor for tensor in self._retained.values() if tensor.grad_fn in graph.nodes]

    def begin(self, gradients: ScaledGradients, graph: autograd.Graph, muted: bool = False) -> None:
        """A pass starts. If it only chooses the scale, it is `muted`: the user's hooks must not see it."""
        self.gradients, self._muted = gradients, muted
        for hooks in list(self._of_activations.values()):
            self._swap(hooks, self._tensor_hook)
        self.cover(graph)

    def cover(self, graph: autograd.Graph) -> None:
        """Take in the hooks on a graph's leaves. An inner pass brings a graph of its own."""
        for hooks in filter(None, map(autograd.gradient_hooks, graph.leaves)):
            self._swap(hooks, self._tensor_hook)
        for hooks in filter(None, map(autograd.post_accumulate_hooks, graph.leaves)):
            self._swap(hooks, self._postpone)

    @uninterruptible
    def end(self) -> Iterable[Callable[[], None]]:
        """Put the user's hooks back. Returns the calls that had to wait for true gradients."""
        self.gradients, self._muted, self._last = None, False, None
        while self._swapped:
            (_, key), (hooks, hook) = self._swapped.popitem()
            if key in hooks:
                hooks[key] = hook
        postponed, self._postponed = self._postponed, {}
        return postponed.values()

    def _swap(self, hooks: autograd.Hooks | None, translate: Hook) -> None:
        for key, hook in list((hooks or {}).items()):
            # FSDP's own hooks never read the gradient.
            is_fsdps = str(getattr(hook, "__module__", "")).startswith("torch.distributed.")
            if hooks is not None and not is_fsdps and (id(hooks), key) not in self._swapped:
                self._swapped[id(hooks), key] = hooks, hook
                hooks[key] = partial(translate, hook)

    @never_compiled
    def _translated(self, hooks: Any) -> Any:
        """A module's list of backward hooks, or a tuple of such lists, as torch fetches it for a call."""
        if callable(hooks):
            return partial(self._module_hook, hooks)
        return type(hooks)(map(self._translated, hooks))

    def _module_hook(self, hook: Hook, module: nn.Module, *given: Any) -> Any:
        if self._muted:
            return None
        if self.gradients is None:
            return hook(module, *given)
        result = hook(module, *self.gradients.in_true_units(given))
        if result is None:
            return None
        pairs = zip(self.gradients.in_scaled_units(result, given[0]), given[0], strict=True)
        return tuple(new if new is None or old is None else new.to(old.dtype) for new, old in pairs)

    def _tensor_hook(self, hook: Hook, given: Tensor | None) -> Any:
        if self._muted:
            return None
        if given is None or self.gradients is None:
            return hook(given)
        is_same = self._last is not None and self._last[0] is given
        true = self._last[1] if self._last and is_same else self.gradients.in_true_units(given)
        as_given = version(true)
        result = hook(true)
        if result is not None or version(true) != as_given:  # it may change its argument in place
            true = true if result is None else result
            given = self.gradients.in_scaled_units(true, given).to(given.dtype)
        self._last = given, true
        return given

    def _postpone(self, hook: Hook, leaf: Tensor) -> None:
        self._postponed[id(leaf), id(hook)] = partial(torch.no_grad()(hook), leaf)
