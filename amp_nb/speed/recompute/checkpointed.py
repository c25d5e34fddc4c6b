"""One call of a block under torch's checkpoint, with a second pass that repeats the first and leaves no trace.

torch's checkpoint alone would update BatchNorm's statistics twice, append to a key-value cache twice, and
draw new numbers from Python's and NumPy's generators.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from amp_nb.compat.autograd import version
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.speed.recompute.earlier import Copier, EarlierAttributes, EarlierBuffers, without_history
from amp_nb.speed.recompute.repeating import OwnGenerators, corner_of, warn_if_different
from amp_nb.state.containers import tensors_in
from amp_nb.state.random_state import RandomState

Function = Callable[[Args, Kwargs], Any]


def checkpointed(
    run: Context, modules: Sequence[nn.Module], function: Function, args: Args, kwargs: Kwargs, compares: bool
) -> Any:
    """`function(args, kwargs)`, keeping only its inputs for backward. It may call and change `modules`.

    With `compares`, a second pass that does not give the first one's result is reported.
    """
    __tracebackhide__ = True
    first_input = next(tensors_in((args, kwargs)), None)
    if first_input is None:
        return function(args, kwargs)
    passes = _Passes(run, modules, function, (args, kwargs), first_input, compares)
    with run.working():
        on_device = torch.empty(0, device=first_input.device)  # tells torch whose autocast state to keep
    # torch otherwise ends the second pass as soon as it has what backward needs, before there is a result.
    with set_checkpoint_early_stop(False) if compares else nullcontext():
        return checkpoint(passes, on_device, use_reentrant=False, preserve_rng_state=False)


class _Passes:
    """Called once in the forward pass, and again in each backward pass."""

    def __init__(
        self,
        run: Context,
        modules: Sequence[nn.Module],
        function: Function,
        arguments: tuple[Args, Kwargs],
        first_input: Tensor,
        compares: bool,
    ) -> None:
        self._run, self._function, self._name = run, function, type(modules[0]).__name__
        self._first_arguments: tuple[Args, Kwargs] | None = arguments
        self._cell_repacks = run.repacks_saved_tensors
        self._versions: list[tuple[Tensor, int]] = []
        self._main_input: Tensor | None = None
        self._arguments = Copier(lambda tensor: self._keep(tensor, tensor is first_input))(arguments)
        self._compares = compares
        self._first_result: Tensor | None = None
        self._generators = run.shared(OwnGenerators).for_call(*arguments)
        inside = [each for module in modules for each in module.modules()]
        with run.working():
            self._buffers, self._attributes = EarlierBuffers(inside), EarlierAttributes(inside)
            self._random = RandomState.capture(run.backend, self._generators)

    def _keep(self, tensor: Tensor, is_main_input: bool) -> Tensor:
        # The main input is copied, since code such as `x += block(x)` overwrites it. The others are
        # masks and the like, which all blocks share.
        if is_main_input and _is_dense(tensor):
            self._main_input = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            return self._main_input
        kept = without_history(tensor)
        self._versions.append((kept, version(kept)))
        return kept

    def __call__(self, on_device: Tensor) -> Any:
        __tracebackhide__ = True
        if self._first_arguments is None:
            return self._again()
        (args, kwargs), self._first_arguments = self._first_arguments, None
        self._run.repacks_saved_tensors = self._cell_repacks  # the hooks that are now in place are ours
        output = self._function(args, kwargs)
        self._random = self._random.without_unused_numpy()
        if self._compares:
            with self._run.working():
                self._first_result = corner_of(output)
        return output

    def _again(self) -> None:
        __tracebackhide__ = True
        run, where = self._run, THREAD.where
        if any(version(tensor) != earlier for tensor, earlier in self._versions):
            raise RuntimeError(
                f"An input of {self._name} was changed in place, so its activations cannot be recomputed. "
                "Pass it a clone of that tensor, or use --no-recompute --no-heal."
            )
        present = RandomState.capture(
            run.backend, self._generators, with_numpy=self._random.numpy is not None
        )
        fresh = Copier(lambda tensor: tensor.clone() if tensor is self._main_input else tensor)
        try:
            THREAD.where = INSIDE
            self._random.restore(run.backend)
            with self._attributes.swapped_in(), self._buffers.swapped_in():
                output = self._function(*fresh(self._arguments))
            if self._first_result is not None:
                with run.working():
                    warn_if_different(run, self._name, self._first_result, corner_of(output))
        finally:
            THREAD.where = where
            present.restore(run.backend)


def _is_dense(tensor: Tensor) -> bool:
    """Whether a clone has the same strides, and so goes through the same kernels."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()
