"""The precisions that convert weights. Parameters keep their identity, and get their dtype back."""

import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from amp_nb.engine.containers import HALVES, map_tensors
from amp_nb.engine.context import Context, Part, Proceed
from amp_nb.engine.optimizer_state import match_state, states_of, weights_of
from amp_nb.engine.patching import Patch
from amp_nb.engine.patterns import matching_modules
from amp_nb.engine.scaling.gradients import any_of, not_finite
from amp_nb.internals.kernels import NORMALISATION_LAYERS

_LOAD_WEIGHTS: Patch["Weights"] = Patch(nn.Module, "load_state_dict")
_LOAD_STATE: Patch["Weights"] = Patch(Optimizer, "load_state_dict")
_COPY_WEIGHT: Patch["Weights"] = Patch(nn.Parameter, "__deepcopy__")
_COPY_BUFFER: Patch["Weights"] = Patch(Tensor, "__deepcopy__")
_AVERAGE: Patch["Weights"] = Patch(AveragedModel, "update_parameters")


def _loaded(patch: Patch["Weights"], *args: Any, **kwargs: Any) -> Any:
    """torch rounds what it loads to the weights' dtype, so a checkpoint goes into the original one."""
    __tracebackhide__ = True
    with patch.owner.unconverted() if patch.owner else nullcontext():
        return patch.original(*args, **kwargs)


@_LOAD_WEIGHTS.stand_in
def load_weights(*args: Any, **kwargs: Any) -> Any:
    return _loaded(_LOAD_WEIGHTS, *args, **kwargs)


@_LOAD_STATE.stand_in
def load_optimizer_state(*args: Any, **kwargs: Any) -> Any:
    return _loaded(_LOAD_STATE, *args, **kwargs)


def _copied(patch: Patch["Weights"], tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    twin = patch.original(tensor, memo)
    if patch.owner:
        patch.owner.note_copy(tensor, twin, memo)
    return twin


@_COPY_WEIGHT.stand_in
def copy_weight(self: Tensor, memo: dict[int, Any]) -> Tensor:
    return _copied(_COPY_WEIGHT, self, memo)


@_COPY_BUFFER.stand_in
def copy_buffer(self: Tensor, memo: dict[int, Any]) -> Tensor:
    return _copied(_COPY_BUFFER, self, memo)


@_AVERAGE.stand_in
def update_average(self: AveragedModel, model: Any) -> None:
    """An average that is never called keeps its dtype, and torch refuses to mix the two."""
    __tracebackhide__ = True

    def matched(kind: str) -> Callable[[], list[Tensor]]:
        pairs = zip(getattr(self.module, kind)(), getattr(source, kind)(), strict=False)
        tensors = [tensor.detach().to(average.dtype) for average, tensor in pairs]
        return lambda: tensors

    source = model
    if _AVERAGE.owner:
        model = SimpleNamespace(parameters=matched("parameters"), buffers=matched("buffers"))
    _AVERAGE.original(self, model)


@dataclass
class _Converted:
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


def _merged(narrow: Tensor, wide: Tensor) -> Tensor:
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


class Weights(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._dtype = run.dtype
        self._has_master = run.plan.precision == "fp16-master"
        self._converted: dict[int, _Converted] = {}
        self._copies: dict[int, _Copy] = {}
        self._ready: dict[int, tuple[nn.Module, bool]] = {}  # each model, and whether its inputs are cast
        self._homes: dict[int, tuple[nn.Module, torch.dtype]] = {}  # each model, and the dtype that it had
        self._kept: set[int] = set()  # modules
        self._optimizers: dict[int, Optimizer] = {}
        self._lent: list[tuple[Optimizer, dict[str, Any], list[Tensor]]] = []
        self._trained: set[int] = set()
        self._started_before = False
        run.events.forward.insert(0, self._forward)
        run.events.update.append(self._update)
        run.events.update_done.insert(0, self._take_back)
        run.around_outermost.add(self._at_the_door)
        run.around_every_module.add(self._match_weight)

    def install(self, stack: ExitStack) -> None:
        for patch in (_LOAD_WEIGHTS, _LOAD_STATE, _COPY_WEIGHT, _COPY_BUFFER, _AVERAGE):
            patch.install(stack, self)
        if not self._started_before and not self._ready:
            # Of several, one may be an average that is never called, and that 16 bits would spoil.
            words = set(re.findall(r"\w+", self.run.cell.source))
            named = [module for name, module in self.run.models.in_variables().items() if name in words]
            models = {id(each): each for each in named if next(each.parameters(), None) is not None}
            if len(models) == 1:
                self._convert(*models.values())

    def note_copy(self, source: Tensor, twin: Tensor, memo: dict[int, Any]) -> None:
        known: _Converted | _Copy | None = self._converted.get(id(source)) or self._copies.get(id(source))
        if known is None or self.run.own_work:
            return
        module = memo.get(id(known.module() if isinstance(known, _Copy) else known.module))
        if module is not None:
            key, copies = id(twin), self._copies
            alive = weakref.ref(twin, lambda _: copies.pop(key, None))
            copies[key] = _Copy(weakref.ref(module), known.name, alive, known.original.clone(), known.dtype)

    def _adopt_copies(self, keys: Iterable[int]) -> None:
        for key in keys:
            copy = self._copies.pop(key, None)
            if copy and (module := copy.module()) is not None and (tensor := copy.tensor()) is not None:
                self._converted[key] = _Converted(module, copy.name, tensor, copy.original, copy.dtype)

    def _adopt_newcomers(self) -> None:
        """A layer that is made from a converted one, such as a new head, is born in the converted dtype."""
        for model, home in self._homes.values():
            for module in model.modules():
                for name, tensor in _own_tensors(module).items():
                    self._adopt_copies([id(tensor)])
                    is_known = id(tensor) in self._converted or id(module) in self._kept or is_lazy(tensor)
                    if tensor.dtype == self._dtype and not is_known:
                        self._converted[id(tensor)] = _Converted(
                            module, name, tensor, tensor.data.to(home), home
                        )

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._take_back()
        if id(module) not in self._ready:
            self._convert(module)

    def _convert(self, model: nn.Module) -> None:
        kept = {id(each) for _, match in matching_modules(self.run, model) for each in match.modules()}
        self._kept |= kept
        self._adopt_newcomers()
        modules = [each for each in model.modules() if id(each) not in kept]
        if self._has_master:
            modules = [each for each in modules if not _is_wide_normalisation(each)]
        with self.run.working(), torch.inference_mode(False):
            for module in modules:
                own = _own_tensors(module).items()
                self._adopt_copies([id(tensor) for _, tensor in own])
                for name, tensor in own:
                    # One that was loaded in this dtype is listed too, so that it is stepped in fp32.
                    is_done = tensor.data.dtype == self._dtype and id(tensor) in self._converted
                    if tensor.data.is_floating_point() and not is_done:
                        self._convert_tensor(module, name, tensor)
            _reflatten(modules)
        self._ready[id(model)] = model, id(model) not in kept
        if first := next(filter(None, map(self._converted.get, map(id, model.parameters()))), None):
            self._homes[id(model)] = model, first.dtype
            self.run.converted_weights = True

    def _convert_tensor(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        # Off the accelerator, as saving its memory is the point. A decorated step would copy on every call.
        stays = self._has_master or self._started_before or tensor.data.is_meta
        original = tensor.data if stays or tensor.data.dtype == self._dtype else tensor.data.cpu()
        if is_lazy(tensor):
            original = torch.empty(0, dtype=original.dtype, device=tensor.data.device)
        self._converted[id(tensor)] = _Converted(module, name, tensor, original, original.dtype)
        _replace_data(tensor, tensor.data.to(self._dtype))

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        return map_tensors(value, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def _at_the_door(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        __tracebackhide__ = True
        if not self._ready.get(id(module), (module, False))[1]:
            return proceed(module, args, kwargs)
        args, kwargs = self._cast((args, kwargs), self._dtype)
        if self._dtype is not torch.float64:
            return proceed(module, args, kwargs)
        default = torch.get_default_dtype()
        try:
            torch.set_default_dtype(torch.float64)  # for the tensors that forward makes itself
            output = proceed(module, args, kwargs)
        finally:
            torch.set_default_dtype(default)
        return self._cast(output, default) if self.run.plan.request.outputs == "fp32" else output

    def _match_weight(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        """Autocast leaves these layers alone, and they refuse an fp32 input with 16-bit weights."""
        __tracebackhide__ = True
        if isinstance(module, NORMALISATION_LAYERS):
            state = getattr(module, "running_mean", None)
            state = getattr(module, "weight", None) if state is None else state
            if id(state) in self._converted:
                args = self._cast(args, self._dtype)
        return proceed(module, args, kwargs)

    def _update(self, optimizer: Optimizer) -> None:
        self._take_back()
        if any(
            each.dtype == self._dtype and id(each) not in self._converted for each in weights_of(optimizer)
        ):
            self._adopt_copies(map(id, weights_of(optimizer)))
            self._adopt_newcomers()
        weights = [weight for weight in weights_of(optimizer) if id(weight) in self._converted]
        self._trained.update(map(id, weights))
        if not weights or self.run.skip_update:
            return
        if self._dtype is not torch.float16 or isinstance(optimizer, torch.optim.LBFGS):
            if id(optimizer) not in self._optimizers:
                self._optimizers[id(optimizer)] = optimizer
                match_state(optimizer, weights)
            return
        if self.run.plan.loss_scale == "off":
            flag = any_of([not_finite(weight.grad) for weight in weights if weight.grad is not None])
            if flag is not None and flag.item():
                self.run.skip_update = True
                return
        # fp16 cannot hold Adam's epsilon or its squared gradients, so the step itself runs in fp32.
        for group in optimizer.param_groups:
            self._lent.append((optimizer, group, group["params"]))
            group["params"] = [self._stand_in(optimizer, weight) for weight in group["params"]]

    def _stand_in(self, optimizer: Optimizer, weight: Tensor) -> Tensor:
        converted = self._converted.get(id(weight))
        if converted is None or weight.grad is None:
            return weight
        wide_dtype = torch.promote_types(converted.dtype, torch.float32)
        if self._has_master:
            converted.original = _merged(weight.data, converted.original.to(wide_dtype))
        wide = converted.original if self._has_master else weight.data.to(wide_dtype)
        stand_in = nn.Parameter(wide)
        stand_in.grad = weight.grad.to(wide.dtype)
        for states in states_of(optimizer):
            states[stand_in] = states[weight]
        if converted.dtype in HALVES:
            self._optimizers[id(optimizer)] = optimizer
            match_state(optimizer, [stand_in])
        return stand_in

    def _take_back(self, *_: Any) -> None:
        while self._lent:
            optimizer, group, weights = self._lent.pop()
            stand_ins, group["params"] = group["params"], weights
            for weight, stand_in in zip(weights, stand_ins, strict=False):
                if stand_in is not weight:
                    weight.detach().copy_(stand_in.detach())
                    for states in states_of(optimizer):
                        if state := states.pop(stand_in, None):
                            states[weight] = state
                        else:
                            states.pop(weight, None)

    @contextmanager
    def unconverted(self) -> Iterator[None]:
        models = [model for model, _ in self._ready.values()]
        try:
            with self.run.working():
                self._convert_back()
            yield
        finally:
            for model in models:
                self._convert(model)

    def restore(self) -> None:
        try:
            may_lose_updates = self._trained or self._has_master
            if may_lose_updates and not self._started_before and self._dtype is not torch.float64:
                self._warn_of_rounded_copies()
        finally:
            self._started_before = True
            self._convert_back()

    def _warn_of_rounded_copies(self) -> None:
        for model, _ in self._ready.values():
            weights = [
                self._converted[id(each)] for each in model.parameters() if id(each) in self._converted
            ]
            if not weights or any(id(each.tensor) in self._trained for each in weights):
                continue
            if self._trained and any(each.tensor.grad is not None for each in weights):
                continue
            now, before = weights[0].tensor.data, weights[0].original
            if not is_lazy(weights[0].tensor) and before.numel() and not torch.equal(now, before.to(now)):
                name = self.run.models.place(model).variable
                cure = f"Add --keep-fp32 {name}" if self._trained else "Use fp16, which needs no master copy"
                self.run.findings.warn(
                    "rounded-copy",
                    f"{name} was changed with no optimizer of torch's while its weights were 16-bit, so small "
                    f"updates, such as an average's, were rounded away. {cure}.",
                    name,
                )

    def _convert_back(self) -> None:
        self._take_back()
        self._adopt_copies(list(self._copies))
        self._adopt_newcomers()
        modules = list({id(each.module): each.module for each in self._converted.values()}.values())
        with torch.inference_mode(False):
            for key, each in list(self._converted.items()):
                tensors = [
                    each.tensor,
                    _own_tensors(each.module).get(each.name),
                ]  # forward may replace a buffer
                for tensor in tensors:
                    if isinstance(tensor, Tensor) and tensor.data.dtype == self._dtype != each.dtype:
                        self._restore_tensor(tensor, each, in_place=tensor is each.tensor)
                del self._converted[key]
            _reflatten(modules)
            while self._optimizers:
                optimizer = self._optimizers.popitem()[1]
                # The state of an fp16 weight stays in fp32, since fp16 cannot hold it.
                match_state(optimizer, (w for w in weights_of(optimizer) if w.dtype is not torch.float16))
        self._ready.clear()
        self._homes.clear()
        self._kept.clear()

    def _restore_tensor(self, tensor: Tensor, each: _Converted, in_place: bool) -> None:
        if is_lazy(tensor):
            tensor.data = each.original
            return
        restored = _merged(tensor.data, each.original).to(each.dtype)
        same_kind = all(
            getattr(each.original, x) == getattr(restored, x) for x in ("device", "shape", "dtype")
        )
        if not tensor.is_leaf:
            setattr(each.module, each.name, tensor.to(restored.dtype))
        elif in_place and same_kind:
            _replace_data(tensor, each.original.copy_(restored))  # views taken before the cell stay live
        else:
            _replace_data(tensor, restored)
