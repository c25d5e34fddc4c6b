"""The modules that a cell calls directly, and the names that its author knows them by."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from amp_nb.compat.compiler import unwrapped, without_wrapper_names
from amp_nb.compat.modules import has_weights, is_replica, modules_of
from amp_nb.state.learnt import Learnt, learnt_of

# Their modules prepare data or compute a metric, so an outermost one runs in fp32 even if it has weights.
EXACT_PACKAGES = ("torchvision.transforms", "torchaudio.transforms", "torchmetrics")


@dataclass(slots=True, eq=False)
class Model:
    """A module that was called outside any other."""

    ref: Callable[[], nn.Module | None]
    has_weights: bool  # a loss or an activation has none
    is_transform: bool  # data preparation or a metric, which runs without autocast
    is_compiled_graph: bool  # a piece of torch.compile's output, whose dtypes must stay as traced
    is_replica: bool = False  # one device's copy inside nn.DataParallel, whose weights are not parameters
    last_mode: tuple[bool, bool] | None = None  # its training flag, and whether grad was enabled
    learnt: dict[tuple[bool, bool], Learnt] = field(default_factory=dict)  # by those two


@dataclass(frozen=True)
class Place:
    """Where a module sits: the variable that holds its model, and its path inside that model."""

    variable: str
    owner: nn.Module
    path: str


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for path, each in module.named_modules(prefix=prefix):
        yield without_wrapper_names(path), each


class Models:
    """Holds no module alive, so `del model` frees it."""

    def __init__(self, variables: Callable[[], Mapping[str, Any]]) -> None:
        self.by_id: dict[int, Model] = {}
        self._variables = variables
        self._paths: dict[int, tuple[str, weakref.ref[nn.Module], str, weakref.ref[nn.Module]]] = {}

    def add(self, module: nn.Module) -> Model:
        key, by_id = id(module), self.by_id
        layers = module if type(module) is nn.Sequential and len(module) else [module]
        is_transform = all(type(each).__module__.startswith(EXACT_PACKAGES) for each in layers)
        is_compiled_graph = isinstance(unwrapped(module), GraphModule) and not has_weights(module)
        ref = weakref.ref(module, lambda _: by_id.pop(key, None))
        by_id[key] = Model(ref, has_weights(module), is_transform, is_compiled_graph, is_replica(module))
        return by_id[key]

    def learnt(self, module: nn.Module) -> Learnt:
        """What earlier runs learnt about a model that is being called. It is walked once for each mode."""
        known, mode = self.by_id[id(module)].learnt, (module.training, torch.is_grad_enabled())
        if mode not in known:
            known[mode] = learnt_of(module)
        return known[mode]

    def recalled(self, module: nn.Module, question: Callable[..., Any], *args: Hashable) -> Any:
        """`question(module, *args)`, which depends only on how the model is built, and so is worked out once."""
        known = self.by_id[id(module)].learnt
        learnt = next(reversed(known.values())) if known else self.learnt(module)
        if (question, args) not in learnt:
            learnt[question, args] = question(module, *args)
        return learnt[question, args]

    def with_weights(self) -> list[nn.Module]:
        modules = (model.ref() for model in list(self.by_id.values()) if model.has_weights)
        return [module for module in modules if module is not None]

    def in_variables(self) -> dict[str, nn.Module]:
        variables = list(self._variables().items())
        # type() rather than isinstance, which would wake a lazy proxy.
        return {n: v for n, v in variables if issubclass(type(v), nn.Module) and not n.startswith("_")}

    def place(self, module: nn.Module) -> Place:
        place = self._known_place(module)
        if place is None and (variable := self._variable_of_whole(module)):
            self._paths[id(module)] = variable, weakref.ref(module), "", weakref.ref(module)
        elif place is None:
            self._index_variables()
        return place or self._known_place(module) or Place(type(unwrapped(module)).__name__, module, "")

    def _variable_of_whole(self, module: nn.Module) -> str | None:
        """The one that holds it, unless it is part of another variable's model. This spares a walk of its own."""
        held = self.in_variables()
        others = (inner for each in held.values() if each is not module for inner in modules_of(each))
        variable = next((name for name, each in held.items() if each is module), None)
        return None if variable is None or id(module) in map(id, others) else variable

    def _known_place(self, module: nn.Module) -> Place | None:
        if id(module) not in self._paths:
            return None
        variable, owner_ref, path, module_ref = self._paths[id(module)]
        owner = owner_ref()
        return Place(variable, owner, path) if owner is not None and module_ref() is module else None

    def _index_variables(self) -> None:
        trees = [(name, owner, list(named_modules(owner))) for name, owner in self.in_variables().items()]
        held = {id(module) for _, _, tree in trees for _, module in tree}
        # A model that no variable holds, such as a pipeline's, goes by the name of its class.
        unheld = (each for each in self.with_weights() if id(each) not in held)
        others = [(type(unwrapped(each)).__name__, each, list(named_modules(each))) for each in unheld]
        self._paths = {}
        for name, owner, tree in (
            x for part in (trees, others) for x in sorted(part, key=lambda x: -len(x[2]))
        ):
            for path, module in tree:
                self._paths.setdefault(id(module), (name, weakref.ref(owner), path, weakref.ref(module)))
