"""Records the dtype that each module computed, in a model's first call of each kind. Later cells recall them."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import in_backward
from amp_nb.compat.compiler import unwrapped
from amp_nb.compat.modules import children_of, parameters_of
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.monitors.calls import kind_of_call, recallable
from amp_nb.spec.report import ModuleRecord
from amp_nb.state.containers import dtype_name, leading_tensors
from amp_nb.state.models import Model, Place, named_modules

MAX_SAMPLES = 200  # a loop may build a new model in each step


class _Layers(NamedTuple):
    """What one call showed."""

    records: dict[str, ModuleRecord]  # by path, in the model's order
    computed: set[tuple[str, str]]  # devices and dtypes


def _first_float(value: Any) -> Tensor | None:
    if type(value) is Tensor and value.is_floating_point():
        return value
    return next(
        (each for each in leading_tensors(value) if each.is_floating_point() or each.is_complex()), None
    )


@cache
def _name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else dtype_name(dtype)


class Dtypes(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        # By variable, class and whether it has weights. Models that take turns in one variable share an entry.
        self._models: dict[tuple[str, str, bool], dict[str, ModuleRecord]] = {}
        self._owners: dict[tuple[str, str, bool], weakref.ref[nn.Module]] = {}
        self._sampled: set[tuple[int, bool, bool]] = set()  # each model's id, training flag and grad mode
        self._weightless_classes: set[type] = set()
        self._awaited: dict[int, Callable[[], None]] = {}  # what to do as that model's call ends
        self._seen: dict[int, tuple[torch.dtype | None, torch.dtype, torch.device]] = {}  # by module id
        self._samples_left = MAX_SAMPLES
        self._records: tuple[ModuleRecord, ...] | None = ()
        run.events.model.listen(self._new_model)
        run.events.forward.listen(self._forward)
        run.events.repeat.listen(self._forward)
        run.events.cured.listen(self._sampled.clear)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        self._sampled -= {each for each in self._sampled if each[0] == id(module)}  # an id is used again
        if not (model.has_weights or model.is_transform or type(module) in self._weightless_classes):
            self._weightless_classes.add(type(module))
            self._await(module, lambda: self._show(module, self._layers(module), has_weights=False))

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        run, mode = self.run, (id(module), module.training, torch.is_grad_enabled())
        if mode in self._sampled or not self._samples_left:
            return
        self._sampled.add(mode)
        self._samples_left -= 1
        place, learnt = run.models.place(module), recallable(run, module)
        key = "dtypes", place.variable, place.path, kind_of_call(run, args, kwargs)
        if key in learnt and not run.plan.request.compile:  # there the watched call is the one eager call
            self._show(module, learnt[key])
        else:
            self._await(module, lambda: self._show(module, learnt.setdefault(key, self._layers(module))))

    def _await(self, module: nn.Module, then: Callable[[], None]) -> None:
        self._awaited[id(module)] = then
        self.run.events.disturbed()
        self.run.around_every_module.add(self._record, innermost=True)  # before any return to fp32

    def _record(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        if self.run.own_work or in_backward():
            return proceed(module, args, kwargs)
        try:
            output = proceed(module, args, kwargs)
        except Exception as error:
            # A call that ran out of memory may be made again at once. After another error, the next is watched.
            if id(module) in self._awaited and not is_out_of_memory(error):
                self._sampled.clear()
                self._stop_awaiting(module)
            raise
        if id(module) not in self._seen:
            self._note(module, args[0] if args and type(args[0]) is Tensor else (args, kwargs), output)
        if then := self._awaited.get(id(module)):
            then()
            self._stop_awaiting(module)
        return output

    def _stop_awaiting(self, module: nn.Module) -> None:
        self._awaited.pop(id(module), None)
        if not self._awaited:
            self._seen.clear()
            self.run.around_every_module.discard(self._record)

    def _note(self, module: nn.Module, inputs: Any, output: Any) -> None:
        went_in, result = _first_float(inputs), _first_float(output)
        if result is not None or (result := next(leading_tensors(output), None)) is not None:
            self._seen[id(module)] = None if went_in is None else went_in.dtype, result.dtype, result.device

    def _layers(self, model: nn.Module) -> _Layers:
        place, records = self.run.models.place(model), {}
        for path, module in named_modules(model, place.path):
            if id(module) in self._seen:
                (went_in, dtype, _), plain = self._seen[id(module)], unwrapped(module)
                weight = next((each for each in parameters_of(plain).values() if each is not None), None)
                records[path] = ModuleRecord(
                    name=path,
                    type=type(plain).__name__,
                    dtype=dtype_name(dtype),
                    input_dtype=_name(went_in),
                    param_dtype=None if weight is None else _name(weight.dtype),
                    model=place.variable,
                    depth=path.count(".") + 1 if path else 0,
                    leaf=not len(children_of(plain)),
                )
        return _Layers(records, {(at.type, dtype_name(dtype)) for _, dtype, at in set(self._seen.values())})

    def _show(self, module: nn.Module, layers: _Layers, has_weights: bool = True) -> None:
        place = self.run.models.place(module)
        self.run.observed |= layers.computed
        key = place.variable, type(unwrapped(place.owner)).__name__, has_weights or bool(place.path)
        records = layers.records
        self._owners[key] = weakref.ref(place.owner)
        earlier = self._models.get(key, {}) | self._take_parts_of(place.owner)
        if earlier:  # what training showed stands, unless a cure has changed it
            is_newer = torch.is_grad_enabled() or self.run.cures
            records = _in_order(earlier | records if is_newer else records | earlier, place)
        self._models[key], self._records = records, None

    def _take_parts_of(self, whole: nn.Module) -> dict[str, ModuleRecord]:
        """A part that was called first looked like a model of its own, if no variable holds the whole."""
        taken = {}
        for key, ref in list(self._owners.items()):
            if key[2] and (part := ref()) is not None and part is not whole:
                place = self.run.models.place(part)
                for record in self._models.pop(key, {}).values() if place.owner is whole else ():
                    name = f"{place.path}.{record.name}".rstrip(".")
                    taken[name] = replace(record, name=name, model=place.variable, depth=name.count(".") + 1)
        return taken

    def frame(self) -> dict[str, Any]:
        if self._records is None:
            models = list(self._models.items())
            is_lone = sum(has_weights for (_, _, has_weights), _ in models) == 1
            self._records = tuple(
                each if is_lone and has_weights else replace(each, name=f"{variable}.{each.name}".rstrip("."))
                for (variable, _, has_weights), records in models
                for each in records.values()
            )
        return {"modules": self._records}


def _in_order(records: dict[str, ModuleRecord], place: Place) -> dict[str, ModuleRecord]:
    return {path: records[path] for path, _ in named_modules(place.owner) if path in records}
