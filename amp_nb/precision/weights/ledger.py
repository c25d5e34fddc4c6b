"""Converts a model's tensors in place, and remembers how to bring each one back."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from amp_nb.compat.kernels import NORMALISATION_LAYERS
from amp_nb.core.context import Context
from amp_nb.core.patterns import matching_modules
from amp_nb.spec.errors import AmpError
from amp_nb.state.containers import HALVES


@dataclass
class Converted:
    """It keeps no model alive: a sweep discards many, and a loop may copy its best one often."""

    module: weakref.ref[nn.Module]
    name: str
    tensor: weakref.ref[Tensor]
    original: Tensor  # in fp16-master, the master copy of a parameter
    dtype: torch.dtype  # to come back to
    is_trained: bool = False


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
        self.has_master = run.plan.policy.has_master
        self.is_repeated = False  # as around a decorated step
        self.converted: dict[int, Converted] = {}  # by tensor id
        # For each model, the dtype that it had.
        self._homes: weakref.WeakKeyDictionary[nn.Module, torch.dtype] = weakref.WeakKeyDictionary()
        self.kept: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def convert(self, model: nn.Module) -> bool:
        """Returns whether the model itself is converted, and not kept in fp32."""
        self.kept.update(each for _, match in matching_modules(self._run, model) for each in match.modules())
        self._refuse_own_ddp(model)
        self.adopt([*model.parameters(), *model.buffers()])
        modules = [each for each in model.modules() if each not in self.kept]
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
            self._homes[model] = first.dtype
            self._run.converted_weights = True
        return model not in self.kept

    def _refuse_own_ddp(self, model: nn.Module) -> None:
        """Its hooks sit on graph nodes that a change of dtype replaces, so it would stop averaging."""
        for each in model.modules():
            if isinstance(each, DistributedDataParallel) and (
                self._dtype is torch.float16 or next(each.parameters()).dtype != self._dtype
            ):
                raise AmpError(
                    f"{self._run.plan.precision} changes the weights' dtype, which DistributedDataParallel does "
                    "not survive. Use bf16 or fp16, or the plain model with %%amp --nproc."
                )

    def _convert_tensor(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        # Off the accelerator, as saving its memory is the point. A decorated step would copy on every call.
        stays = self.has_master or self.is_repeated or tensor.data.is_meta
        original = tensor.data if stays or tensor.data.dtype == self._dtype else tensor.data.cpu()
        if is_lazy(tensor):
            original = torch.empty(0, dtype=original.dtype, device=tensor.data.device)
        self._list(module, name, tensor, original, original.dtype)
        _replace_data(tensor, tensor.data.to(self._dtype))

    def _list(
        self, module: nn.Module, name: str, tensor: Tensor, original: Tensor, dtype: torch.dtype
    ) -> None:
        key, converted = id(tensor), self.converted

        def forget(_: object) -> None:
            # A forward pass may have replaced a buffer, and the new one takes over its entry.
            entry = converted.pop(key, None)
            if entry is None or (owner := entry.module()) is None:
                return
            if (heir := _own_tensors(owner).get(name)) is not None and id(heir) not in converted:
                self._list(owner, name, heir, entry.original, entry.dtype)

        converted[key] = Converted(weakref.ref(module), name, weakref.ref(tensor, forget), original, dtype)

    def note_copy(self, source: Tensor, twin: Tensor, memo: dict[int, Any]) -> None:
        known = self.converted.get(id(source))
        module = None if known is None else memo.get(id(known.module()))
        if known is None or module is None or self._run.own_work or is_lazy(source):
            return
        with self._run.working():
            original = merged(twin.data, known.original).to(known.original.device)
        self._list(module, known.name, twin, original, known.dtype)

    def keep_as_they_are(self, model: nn.Module) -> None:
        """The cell has converted this model itself."""
        self._homes.pop(model, None)
        for tensor in (*model.parameters(), *model.buffers()):
            if entry := self.converted.get(id(tensor)):
                entry.dtype = tensor.dtype

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Take in those that the cell made from converted ones."""
        if any(each.dtype == self._dtype and id(each) not in self.converted for each in tensors):
            self._adopt_newcomers()

    def _adopt_newcomers(self) -> None:
        """A layer that is made from a converted one, such as a new head, is born in the converted dtype."""
        for model, home in list(self._homes.items()):
            for module in model.modules():
                for name, tensor in _own_tensors(module).items():
                    is_known = id(tensor) in self.converted or module in self.kept or is_lazy(tensor)
                    if tensor.dtype == self._dtype and not is_known:
                        self._list(module, name, tensor, tensor.data.to(home), home)

    def convert_back(self) -> None:
        self._adopt_newcomers()
        modules = {
            id(module): module
            for each in list(self.converted.values())
            if (module := each.module()) is not None
        }
        with torch.inference_mode(False):
            for key, each in list(self.converted.items()):
                module, listed = each.module(), each.tensor()
                # A forward pass may have replaced a buffer that something else still holds.
                for tensor in (listed, None if module is None else _own_tensors(module).get(each.name)):
                    if tensor is not None and tensor.data.dtype == self._dtype != each.dtype:
                        self._restore_tensor(tensor, each, in_place=tensor is listed)
                self.converted.pop(key, None)
            _reflatten(list(modules.values()))
        self.converted.clear()
        self._homes.clear()
        self.kept.clear()

    def _restore_tensor(self, tensor: Tensor, each: Converted, in_place: bool) -> None:
        if is_lazy(tensor):
            tensor.data = each.original
            return
        restored = merged(tensor.data, each.original).to(each.dtype)
        same_kind = all(
            getattr(each.original, x) == getattr(restored, x) for x in ("device", "shape", "dtype")
        )
        if not tensor.is_leaf:
            if (module := each.module()) is not None:
                setattr(module, each.name, tensor.to(restored.dtype))
        elif in_place and same_kind:
            _replace_data(tensor, each.original.copy_(restored))  # views taken before the cell stay live
        else:
            _replace_data(tensor, restored)
