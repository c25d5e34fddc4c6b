"""Lists the modules in which the rule has run ops in fp32, and those that it cannot reach."""

import weakref
from collections.abc import Iterable
from dataclasses import replace

from torch import nn

from amp_nb.compat.compiler import is_compiled
from amp_nb.compat.modules import identity, is_replica
from amp_nb.core.context import Context
from amp_nb.core.naming import Names, type_name
from amp_nb.spec.report import Protected
from amp_nb.state.carried import carried_by, carry
from amp_nb.state.models import named_modules

MAX_REASONS = 3


class ProtectedModules:
    def __init__(self, run: Context) -> None:
        self._run = run
        self.has_news = False
        self._reasons: dict[int, dict[str, None]] = {}  # by the id of a module's identity
        self._unnamed: dict[int, tuple[str, dict[str, None]]] = {}  # with the name of its class
        self._named: dict[str, dict[str, None]] = {}
        self._out_of_reach: dict[str, None] = {}

    def note(self, module: nn.Module, reasons: Iterable[str]) -> None:
        known = self._reasons.get(key := id(identity(module)))
        if known is None:
            known = self._reasons[key] = {}
            weakref.finalize(identity(module), self._reasons.pop, key, None)
        if not known.keys() >= set(reasons):
            known.update(dict.fromkeys(reasons))
            # A loss that a forward makes anew in each call has been listed by its class.
            if not self._named.get(type_name(module), {}).keys() >= known.keys():
                self._unnamed[key], self.has_news = (type_name(module), known), True

    def has(self, module: nn.Module) -> bool:
        return id(identity(module)) in self._reasons

    def note_out_of_reach(self, module: nn.Module) -> None:
        self.note_compiled(type_name(module), "torch.compile" if is_compiled(module) else "TorchScript")

    def note_compiled(self, name: str, compiler: str = "torch.compile") -> None:
        self._out_of_reach[f"{name} ({compiler})"] = None

    def name_those_in(self, model: nn.Module) -> None:
        if is_replica(model):  # the call of nn.DataParallel itself ends later
            return
        unnamed, self._unnamed, self.has_news = self._unnamed, {}, False
        names, paths = Names(self._run, model), []
        for path, module in named_modules(model):
            if found := unnamed.pop(id(identity(module)), None):
                self._named.setdefault(names.path(module), {}).update(found[1])
                paths.append(path)
        for kind, reasons in unnamed.values():  # made in a forward, and gone by now
            self._named.setdefault(kind, {}).update(reasons)
        carried = carried_by(model)
        carry(model, replace(carried, protected=tuple(dict.fromkeys([*carried.protected, *paths]))))

    def listed(self) -> tuple[Protected, ...]:
        return tuple(
            Protected(name, ", ".join([*why][:MAX_REASONS])) for name, why in list(self._named.items())
        )

    def conclude(self) -> None:
        if self._out_of_reach:
            self._run.findings.note(
                "rule-out-of-reach",
                f"Plain autocast runs inside {next(iter(self._out_of_reach))}, where amp_nb cannot keep fragile "
                "ops in fp32.",
            )
