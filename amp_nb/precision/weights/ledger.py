"""Converts tensors in place, and remembers how to bring each one back.

Bringing back may be cut short at any point and started again: a tensor's own dtype tells whether it is done.
"""

import copy
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.context import Context
from amp_nb.precision.weights.rounding import Remainder, StochasticRounding, merge_into, remainder_in_fp16
from amp_nb.state.containers import HALVES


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

    def exact(self, data: Tensor, in_place: bool) -> Tensor:
        """The values of `data`, with the bits that were lost in converting it."""
        if self.original is not None:
            return merge_into(self.original if in_place else self.original.clone(), data)
        if self.remainder is None:
            return data
        restored = data.to(torch.bfloat16)
        self.remainder.put_into(restored, data)
        return restored


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Not through getattr: a parametrized weight is computed."""
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def match_gradient(tensor: Tensor) -> None:
    gradient = tensor.grad if tensor.is_leaf else None
    if gradient is not None and gradient.shape != tensor.shape:  # the cell has resized the weight
        tensor.grad = None
    elif gradient is not None and (gradient.dtype, gradient.device) != (tensor.dtype, tensor.device):
        tensor.grad = gradient.to(tensor.device, tensor.dtype)


def replace_data(tensor: Tensor, data: Tensor) -> None:
    tensor.data = data
    if not is_lazy(tensor):
        match_gradient(tensor)


def reflatten(modules: Iterable[nn.Module | None]) -> None:
    for module in modules:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


class Ledger:
    def __init__(self, run: Context) -> None:
        self._run, self._dtype = run, run.dtype
        self.converted: dict[int, Converted] = {}  # by tensor id
        self.rounding = StochasticRounding()
        # For each model that is held in the run's dtype, the dtype that it had.
        self._homes: weakref.WeakKeyDictionary[nn.Module, torch.dtype] = weakref.WeakKeyDictionary()

    def entries_of(self, tensors: Iterable[Tensor]) -> list[Converted]:
        return list(filter(None, map(self.converted.get, map(id, tensors))))

    def add(self, module: nn.Module | None, name: str, tensor: Tensor, home: torch.dtype) -> Converted:
        """List a tensor as it is now."""
        key = id(tensor)

        def forget(_: object) -> None:
            # A forward pass may have replaced a buffer, and the new one takes over its entry.
            entry = self.converted.pop(key, None)
            for heir in entry.tensors() if entry else ():
                if entry and id(heir) not in self.converted:
                    self._add_like(entry, entry.owner(), heir)

        owner = None if module is None else weakref.ref(module)
        self.converted[key] = Converted(owner, name, weakref.ref(tensor, forget), home, tensor.data.dtype)
        return self.converted[key]

    def _add_like(self, known: Converted, module: nn.Module | None, tensor: Tensor) -> Converted:
        entry = self.add(module, known.name, tensor, known.home)
        entry.held, entry.original, entry.remainder = known.held, known.original, known.remainder
        return entry

    def hold(
        self, module: nn.Module | None, name: str, tensor: Tensor, dtype: torch.dtype, on_host: bool = True
    ) -> None:
        """Convert a tensor. Where that rounds it, what is lost is kept, by default in the host's memory."""
        if tensor.data.dtype == dtype:
            if id(tensor) not in self.converted:
                self.add(module, name, tensor, dtype)
            return
        self.give_back(self.entries_of([tensor]))
        data = tensor.data
        has_values = not (data.is_meta or is_lazy(tensor))
        is_exact = not has_values or dtype.itemsize > data.dtype.itemsize
        if not is_exact and (data.dtype, dtype) == (torch.bfloat16, torch.float16):
            is_exact = self.hold_in_fp16(module, name, tensor)
            if is_exact:
                return
        original = None if is_exact else data.cpu() if on_host else data
        entry = self.add(module, name, tensor, data.dtype)
        entry.held, entry.original = dtype, original
        replace_data(tensor, data.to(dtype))

    def hold_in_fp16(self, module: nn.Module | None, name: str, tensor: Tensor) -> bool:
        """Convert a bf16 tensor with no second copy. Returns False, and leaves it, if fp16 does not suit it."""
        remainder = remainder_in_fp16(tensor.data)
        if remainder is not None:
            entry = self.add(module, name, tensor, torch.bfloat16)
            entry.held, entry.remainder = torch.float16, remainder
            replace_data(tensor, tensor.data.half())
        return remainder is not None

    def note_home(self, model: nn.Module) -> bool:
        """Remember the dtype that this model's new layers will get. Returns whether it was converted."""
        entries = [each for each in self.entries_of(model.parameters()) if each.held == self._dtype]
        if entries:
            self._homes[model] = entries[0].home
        return bool(entries)

    def note_copy(self, source: Tensor, twin: Tensor, memo: dict[int, Any]) -> None:
        known = self.converted.get(id(source))
        module = memo.get(id(known.module())) if known and known.module else None
        if known is None or module is None or self._run.own_work or is_lazy(source):
            return
        entry = self._add_like(known, module, twin)
        with self._run.working():
            entry.original = copy.deepcopy(known.original)

    def keep_as_they_are(self, model: nn.Module) -> None:
        """The cell has converted this model itself."""
        self._homes.pop(model, None)
        for tensor in tensors_of(model):
            if entry := self.converted.get(id(tensor)):
                entry.home = tensor.dtype

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Take in the layers that the cell has added, if any of these tensors may belong to one."""
        if self._homes and any(x.dtype == self._dtype and id(x) not in self.converted for x in tensors):
            self.adopt_new_layers()

    def adopt_new_layers(self) -> None:
        """A layer that is made from a converted one, such as a new head, starts in the converted dtype."""
        for model, home in list(self._homes.items()):
            for module in model.modules():
                for name, tensor in own_tensors(module).items():
                    if tensor.data.dtype == self._dtype and id(tensor) not in self.converted:
                        self.add(module, name, tensor, home)

    def give_back(self, entries: list[Converted]) -> None:
        """Convert these tensors back, and forget them."""
        self.convert_back(entries)
        for tensor in [each.tensor() for each in entries]:
            self.converted.pop(id(tensor), None)

    def clear(self) -> None:
        self.converted.clear()
        if self._homes:  # emptying a weak dictionary is slow even when it is empty
            self._homes.clear()

    def convert_back(self, entries: list[Converted]) -> None:
        with self._run.working(), torch.inference_mode(False):
            for entry in entries:
                for tensor in entry.tensors():
                    self._convert_back_where_it_fits(tensor, entry)
            reflatten({each.owner() for each in entries})

    def convert_again(self, entries: list[Converted]) -> None:
        """Undo a `convert_back` that ran out of memory. In reverse, each tensor fits where its last copy was."""
        with self._run.working(), torch.inference_mode(False):
            for entry in reversed(entries):
                entry.original = None
                for tensor in entry.tensors():
                    if tensor.is_leaf and tensor.data.dtype in (entry.home, entry.held):
                        replace_data(tensor, tensor.data.to(entry.held))
            reflatten({each.owner() for each in entries})

    def _convert_back_where_it_fits(self, tensor: Tensor, entry: Converted) -> None:
        device = tensor.device
        try:
            return self._convert_back(tensor, entry)
        except RuntimeError as error:
            grows = entry.home.itemsize > entry.held.itemsize
            if grows or device.type != "cuda" or not is_out_of_memory(error):
                raise
        # A cell that ran out of memory leaves the GPU full, but the result fits where the tensor was.
        replace_data(tensor, tensor.data.cpu())
        try:
            self._convert_back(tensor, entry)
        finally:
            replace_data(tensor, tensor.data.to(device))

    def _convert_back(self, tensor: Tensor, entry: Converted) -> None:
        data = tensor.data
        if data.dtype != entry.held or (entry.held == entry.home and entry.original is None):
            if data.dtype == entry.home and not is_lazy(tensor):
                match_gradient(tensor)
        elif not tensor.is_leaf:
            if (module := entry.owner()) is not None:
                setattr(module, entry.name, tensor.to(entry.home))
        else:
            # In place, so that views which were taken before the cell stay live.
            exact = entry.exact(data, in_place=tensor is entry.tensor())
            replace_data(tensor, self._in_home_dtype(exact, entry))

    def _in_home_dtype(self, exact: Tensor, entry: Converted) -> Tensor:
        # Rounding to the nearest value would take back all that a short cell or one decorated step has learnt.
        if entry.is_trained and entry.home in HALVES and exact.dtype != entry.home:
            return self.rounding.copy(torch.empty_like(exact, dtype=entry.home), exact)
        return exact.to(entry.home)
