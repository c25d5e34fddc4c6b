"""Converts a model's tensors in place, and remembers how to bring each one back."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from amp_nb.engine.containers import HALVES
from amp_nb.engine.context import Context
from amp_nb.engine.patterns import matching_modules
from amp_nb.internals.kernels import NORMALISATION_LAYERS


@dataclass
class Converted:
    module: nn.Module
    name: str
    tensor: Tensor
    original: Tensor  # in fp16-master, the master copy of a parameter
    dtype: torch.dtype  # to come back to


@dataclass
class _Copy:
    """A deep copy of a converted tensor. It keeps nothing alive: a loop may copy its best model often."""

    module: weakref.ref[nn.Module]
    name: str
    tensor: weakref.ref[Tensor]
    original: Tensor
    dtype: torch.dtype


def merged(narrow: Tensor, wide: Tensor) -> Tensor:
    """`wide`, except where `narrow` has changed since it was rounded from it."""
    wide = wide.to(narrow.device)
    if wide.shape != narrow.shape:
        return narrow.to(wide.dtype)
    return torch.where(narrow == wide.to(narrow.dtype), wide, narrow.to(wide.dtype))


def _replace_data(tensor: Tensor, data: Tensor) -> None:
    gradient = tensor.grad
    tensor.grad, tensor.data = None, data
    if gradient is not None and gradient.shape == data.shape:  # the cell may have resized it
        tensor.grad = gradient.to(data.dtype)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Not through getattr: a parametrized weight is computed."""
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def _is_wide_normalisation(module: nn.Module) -> bool:
    return isinstance(module, NORMALISATION_LAYERS) and not any(
        each.dtype in HALVES for each in (*module.parameters(), *module.buffers())
    )


def _reflatten(modules: list[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


class Ledger:
    def __init__(self, run: Context) -> None:
        self._run, self._dtype = run, run.dtype
        self.has_master = run.plan.precision == "fp16-master"
        self.is_repeated = False  # as around a decorated step
        self.converted: dict[int, Converted] = {}  # by tensor id
        self._copies: dict[int, _Copy] = {}
        self._homes: dict[int, tuple[nn.Module, torch.dtype]] = {}  # each model, and the dtype that it had
        self._kept: set[int] = set()  # modules

    def convert(self, model: nn.Module) -> bool:
        """Returns whether the model itself is converted, and not kept in fp32."""
        kept = {id(each) for _, match in matching_modules(self._run, model) for each in match.modules()}
        self._kept |= kept
        self.adopt([*model.parameters(), *model.buffers()])
        modules = [each for each in model.modules() if id(each) not in kept]
        if self.has_master:
            modules = [each for each in modules if not _is_wide_normalisation(each)]
        with self._run.working(), torch.inference_mode(False):
            for module in modules:
                for name, tensor in _own_tensors(module).items():
                    # One that was loaded in this dtype is listed too, so that it is stepped in fp32.
                    is_done = tensor.data.dtype == self._dtype and id(tensor) in self.converted
                    if tensor.data.is_floating_point() and not is_done:
                        self._convert_tensor(module, name, tensor)
            _reflatten(modules)
        if first := next(filter(None, map(self.converted.get, map(id, model.parameters()))), None):
            self._homes[id(model)] = model, first.dtype
            self._run.converted_weights = True
        return id(model) not in kept

    def _convert_tensor(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        # Off the accelerator, as saving its memory is the point. A decorated step would copy on every call.
        stays = self.has_master or self.is_repeated or tensor.data.is_meta
        original = tensor.data if stays or tensor.data.dtype == self._dtype else tensor.data.cpu()
        if is_lazy(tensor):
            original = torch.empty(0, dtype=original.dtype, device=tensor.data.device)
        self.converted[id(tensor)] = Converted(module, name, tensor, original, original.dtype)
        _replace_data(tensor, tensor.data.to(self._dtype))

    def note_copy(self, source: Tensor, twin: Tensor, memo: dict[int, Any]) -> None:
        known: Converted | _Copy | None = self.converted.get(id(source)) or self._copies.get(id(source))
        if known is None or self._run.own_work:
            return
        module = memo.get(id(known.module() if isinstance(known, _Copy) else known.module))
        if module is not None:
            key, copies = id(twin), self._copies
            alive = weakref.ref(twin, lambda _: copies.pop(key, None))
            copies[key] = _Copy(weakref.ref(module), known.name, alive, known.original.clone(), known.dtype)

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Take in those that the cell made from converted ones."""
        unknown = [
            id(each) for each in tensors if each.dtype == self._dtype and id(each) not in self.converted
        ]
        if unknown:
            self._adopt_copies(unknown)
            self._adopt_newcomers()

    def _adopt_copies(self, keys: Iterable[int]) -> None:
        for key in keys:
            copy = self._copies.pop(key, None)
            if copy and (module := copy.module()) is not None and (tensor := copy.tensor()) is not None:
                self.converted[key] = Converted(module, copy.name, tensor, copy.original, copy.dtype)

    def _adopt_newcomers(self) -> None:
        """A layer that is made from a converted one, such as a new head, is born in the converted dtype."""
        for model, home in self._homes.values():
            for module in model.modules():
                for name, tensor in _own_tensors(module).items():
                    self._adopt_copies([id(tensor)])
                    is_known = id(tensor) in self.converted or id(module) in self._kept or is_lazy(tensor)
                    if tensor.dtype == self._dtype and not is_known:
                        self.converted[id(tensor)] = Converted(
                            module, name, tensor, tensor.data.to(home), home
                        )

    def convert_back(self) -> None:
        self._adopt_copies(list(self._copies))
        self._adopt_newcomers()
        modules = list({id(each.module): each.module for each in self.converted.values()}.values())
        with torch.inference_mode(False):
            for key, each in list(self.converted.items()):
                # A forward pass may have replaced a buffer.
                for tensor in (each.tensor, _own_tensors(each.module).get(each.name)):
                    if tensor is not None and tensor.data.dtype == self._dtype != each.dtype:
                        self._restore_tensor(tensor, each, in_place=tensor is each.tensor)
                del self.converted[key]
            _reflatten(modules)
        self._homes.clear()
        self._kept.clear()

    def _restore_tensor(self, tensor: Tensor, each: Converted, in_place: bool) -> None:
        if is_lazy(tensor):
            tensor.data = each.original
            return
        restored = merged(tensor.data, each.original).to(each.dtype)
        same_kind = all(
            getattr(each.original, x) == getattr(restored, x) for x in ("device", "shape", "dtype")
        )
        if not tensor.is_leaf:
            setattr(each.module, each.name, tensor.to(restored.dtype))
        elif in_place and same_kind:
            _replace_data(tensor, each.original.copy_(restored))  # views taken before the cell stay live
        else:
            _replace_data(tensor, restored)
