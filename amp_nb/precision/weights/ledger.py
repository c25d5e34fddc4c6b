"""Converts tensors in place, and remembers how to bring each one back.

Bringing back may be cut short at any point and started again: a tensor's own dtype tells whether it is done.
"""

import copy
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from amp_nb.compat.interrupts import uninterruptible
from amp_nb.compat.modules import own_tensors
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.compat.tensors import sole_storage
from amp_nb.core.context import Context
from amp_nb.precision.weights.rounding import Remainder, StochasticRounding, merge_into, remainder_in_fp16
from amp_nb.state.containers import HALVES

Slot = tuple[nn.Module, str, Tensor]  # a parameter or a buffer, after its module and its name there


@dataclass(eq=False)
class Converted:
    """It keeps no model alive: a sweep discards many, and a loop may copy its best one often."""

    module: weakref.ref[nn.Module] | None
    name: str
    tensor: weakref.ref[Tensor]
    home: torch.dtype  # to come back to
    held: torch.dtype  # during the run
    original: Tensor | None = None  # a whole copy with more bits: the values from before, or a master copy
    remainder: Remainder | None = None  # instead of that copy, for bf16 that is held in fp16
    is_trained: bool = False

    def owner(self) -> nn.Module | None:
        return None if self.module is None else self.module()

    def tensors(self) -> list[Tensor]:
        """The listed tensor, and the one that a forward pass or a checkpoint may have put in its place."""
        module, listed = self.owner(), self.tensor()
        current = None if module is None else own_tensors(module).get(self.name)
        return [each for each in (None if current is listed else current, listed) if each is not None]

    def exact(self, tensor: Tensor) -> Tensor:
        """Its values, with the original's further bits. In the original's memory, so that earlier views stay live."""
        if self.original is None:
            return tensor.data
        return merge_into(self.original if tensor is self.tensor() else self.original.clone(), tensor.data)


def slots_of(modules: Iterable[nn.Module]) -> list[Slot]:
    return [(module, name, tensor) for module in modules for name, tensor in own_tensors(module).items()]


def _match_gradient(tensor: Tensor) -> None:
    gradient = tensor.grad if tensor.is_leaf and not is_lazy(tensor) else None
    if gradient is not None and gradient.shape != tensor.shape:  # the cell has resized the weight
        tensor.grad = None
    elif gradient is not None and (gradient.dtype, gradient.device) != (tensor.dtype, tensor.device):
        tensor.grad = gradient.to(tensor.device, tensor.dtype)


def _replace_data(tensor: Tensor, data: Tensor) -> None:
    tensor.data = data
    _match_gradient(tensor)


@uninterruptible
def _recast(tensor: Tensor, dtype: torch.dtype) -> None:
    """Between bf16 and fp16 this needs no memory, so a model that fills the GPU can be converted."""
    fits_in_place = dtype.itemsize == tensor.data.dtype.itemsize and tensor.is_contiguous()
    if fits_in_place and (tensor.is_cuda or tensor.is_cpu) and sole_storage(tensor) is not None:
        tensor.data = tensor.data.view(dtype).copy_(tensor.data)
    else:
        tensor.data = tensor.data.to(dtype)
    _match_gradient(tensor)


class Ledger:
    def __init__(self, run: Context) -> None:
        self._run = run
        self.converted: dict[int, Converted] = {}  # by tensor id
        self.rounding = StochasticRounding()
        self.version = 0  # grows whenever tensors may have changed their dtype
        self.has_converted = False
        # For each model that is held in the run's dtype, the dtype that it had, and that its new layers will get.
        self.homes: weakref.WeakKeyDictionary[nn.Module, torch.dtype] = weakref.WeakKeyDictionary()

    def entries_of(self, tensors: Iterable[Tensor]) -> list[Converted]:
        return list(filter(None, map(self.converted.get, map(id, tensors))))

    @contextmanager
    def changing(self, modules: Iterable[nn.Module | None]) -> Iterator[None]:
        """Around a change to the dtypes of these modules' tensors."""
        self.version += 1
        with self._run.working(), torch.inference_mode(False):
            yield
            for module in {each for each in modules if isinstance(each, nn.RNNBase)}:
                module.flatten_parameters()

    def add(self, module: nn.Module | None, name: str, tensor: Tensor, home: torch.dtype) -> Converted:
        """List a tensor as it is now."""
        key = id(tensor)

        def forget(_: object) -> None:
            # A forward pass may have replaced a buffer, and the new one takes over its entry.
            entry = self.converted.pop(key, None)
            for heir in entry.tensors() if entry else ():
                if entry and id(heir) not in self.converted:
                    self._add_like(entry, entry.owner(), heir, entry.original)

        owner = None if module is None else weakref.ref(module)
        self.converted[key] = Converted(owner, name, weakref.ref(tensor, forget), home, tensor.data.dtype)
        return self.converted[key]

    def _add_like(self, known: Converted, owner: nn.Module | None, tensor: Tensor, original: Any) -> None:
        entry = self.add(owner, known.name, tensor, known.home)
        entry.held, entry.original, entry.remainder = known.held, original, known.remainder

    def note_copy(self, source: Tensor, twin: Tensor, memo: dict[int, Any]) -> None:
        """A copy of a model has all its bits until it is called, since it may be a moving average."""
        known = self.converted.get(id(source))
        module = memo.get(id(known.module())) if known and known.module else None
        if known is None or module is None or self._run.own_work or is_lazy(source):
            return
        with self._run.working():
            if known.home.itemsize > known.held.itemsize and twin.dtype is known.held:
                _replace_data(twin, known.exact(twin).to(known.home))
            else:
                self._add_like(known, module, twin, copy.deepcopy(known.original))

    def adopt_new_layers(self) -> None:
        """A layer that is made from a converted one, such as a new head, starts in the converted dtype."""
        for model, home in list(self.homes.items()):
            for module, name, tensor in slots_of(model.modules()):
                if tensor.data.dtype == self._run.dtype and id(tensor) not in self.converted:
                    self.add(module, name, tensor, home)

    def hold(self, slot: Slot, dtype: torch.dtype, on_host: bool = True) -> None:
        """Convert a tensor. Where that rounds it, what is lost is kept, by default in the host's memory."""
        tensor = slot[2]
        if tensor.data.dtype == dtype:
            if id(tensor) not in self.converted:  # listed, so that it is not taken for a new layer
                self.add(*slot, dtype)
            return
        if known := self.converted.get(id(tensor)):
            self.give_back([known])
        home = tensor.data.dtype
        is_exact = is_lazy(tensor) or tensor.is_meta or dtype.itemsize > home.itemsize or dtype == home
        if not is_exact and (home, dtype) == (torch.bfloat16, torch.float16) and self.hold_in_fp16(slot):
            return
        original = None if is_exact else tensor.data.cpu() if on_host else tensor.data
        entry = self.add(*slot, home)
        entry.held, entry.original, self.has_converted = dtype, original, True
        _replace_data(tensor, tensor.data.to(dtype))

    def hold_in_fp16(self, slot: Slot, piece: int = 0) -> bool:
        """Convert a bf16 tensor with no second copy. Returns False, and leaves it, if fp16 does not suit it."""
        remainder = remainder_in_fp16(slot[2].data, piece)
        if remainder is not None:
            entry = self.add(*slot, torch.bfloat16)
            entry.held, entry.remainder, self.has_converted = torch.float16, remainder, True
            _recast(slot[2], torch.float16)
        return remainder is not None

    def give_back(self, entries: list[Converted]) -> None:
        """Convert these tensors back, and forget them."""
        with self.changing(each.owner() for each in entries):
            for entry in entries:
                for tensor in entry.tensors():
                    self._convert_back_where_it_fits(tensor, entry)
        for entry in entries:
            self.converted.pop(id(entry.tensor()), None)

    def convert_again(self, entries: list[Converted]) -> None:
        """Undo a `give_back` that ran out of memory. In reverse, each tensor fits where its last copy was."""
        with self.changing(each.owner() for each in entries):
            for entry in reversed(entries):
                entry.original = None
                for tensor in entry.tensors():
                    if tensor.is_leaf and tensor.data.dtype in (entry.home, entry.held):
                        _replace_data(tensor, tensor.data.to(entry.held))

    def _convert_back_where_it_fits(self, tensor: Tensor, entry: Converted) -> None:
        device = tensor.device
        try:
            return self._convert_back(tensor, entry)
        except RuntimeError as error:
            grows = entry.home.itemsize > entry.held.itemsize
            if grows or device.type != "cuda" or not is_out_of_memory(error):
                raise
        # A cell that ran out of memory leaves the GPU full, but the result fits where the tensor was.
        _replace_data(tensor, tensor.data.cpu())
        try:
            self._convert_back(tensor, entry)
        finally:
            _replace_data(tensor, tensor.data.to(device))

    def _convert_back(self, tensor: Tensor, entry: Converted) -> None:
        is_due = tensor.data.dtype == entry.held and (entry.held != entry.home or entry.original is not None)
        # Rounding to the nearest value would take back all that a short cell or one decorated step has learnt.
        by_chance = entry.is_trained and entry.home in HALVES and self._run.plan.request.heal
        if is_due and not tensor.is_leaf:
            if (module := entry.owner()) is not None:
                setattr(module, entry.name, tensor.to(entry.home))
        elif is_due and by_chance:
            exact = entry.exact(tensor)
            _replace_data(tensor, self.rounding.copy(torch.empty_like(exact, dtype=entry.home), exact))
        elif is_due and entry.original is not None:
            _replace_data(tensor, entry.exact(tensor).to(entry.home))
        elif is_due:
            _recast(tensor, entry.home)
        if tensor.data.dtype == entry.home:
            _match_gradient(tensor)
            if entry.remainder is not None:
                entry.remainder.put_into(tensor.data)
