"""Applies and reports the cures of a run, and takes them to later cells, other ranks and checkpoints."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch.distributed as dist
from torch import nn

from amp_nb.compat.compiler import is_compiled, unwrapped
from amp_nb.compat.modules import modules_of
from amp_nb.core.context import Context, Part
from amp_nb.core.naming import Names
from amp_nb.precision.fp32_modules import Fp32Modules
from amp_nb.precision.fp32_options import fp32_options, is_whole
from amp_nb.precision.rule.frames import Choices, Fp32
from amp_nb.spec.errors import AmpError
from amp_nb.spec.report import FOR_SIBLINGS, Cure
from amp_nb.state.carried import Fp32Module, carried_by, carry
from amp_nb.state.models import Model, named_modules

Reasons = Mapping[nn.Module, str]
MAX_REPORTED = 1000
CHANGES = {
    Fp32.WHOLE: "runs in fp32",
    Fp32.OWN_OPS: "runs its own ops in fp32",
    Fp32.VALUES: "scales its fp16 products",
}


@dataclass(frozen=True)
class SavedCure:
    """A cure as plain data, for a model that is built again or lives in another process."""

    model: str  # its architecture
    path: str
    whole: bool
    dtype: str
    reason: str
    scaled: bool = False  # its products with frozen weights stay in fp16


def _level_of(cure: SavedCure | Fp32Module) -> Fp32:
    return Fp32.VALUES if cure.scaled else Fp32.WHOLE if cure.whole else Fp32.OWN_OPS


class SavedCures:
    last: ClassVar[list[SavedCure]] = []  # of the running or the last run that called a model
    loaded: ClassVar[list[SavedCure]] = []  # waiting for their model


def with_cures(state: dict[str, Any], cures: Iterable[SavedCure]) -> dict[str, Any]:
    saved = [asdict(each) for each in dict.fromkeys(cures)]
    for each in saved:
        if not each["scaled"]:
            del each["scaled"]
    return {**state, "cures": saved} if saved else state


def cures_in(state: Mapping[str, Any]) -> list[SavedCure]:
    try:
        cures = [SavedCure(**each) for each in state.get("cures", ())]
    except TypeError as error:
        raise AmpError(f"The cures in this state are damaged ({error}). Leave out its 'cures' key.") from None
    if any(tuple(map(type, asdict(each).values())) != (str, str, bool, str, str, bool) for each in cures):
        raise AmpError(
            "The cures in this state are damaged: a value has the wrong type. Leave out its 'cures' key."
        )
    return cures


def without_wrappers(module: nn.Module) -> nn.Module:
    module = unwrapped(module)
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return unwrapped(module.get_submodule("module")) if is_parallel else module


def architecture_of(module: nn.Module) -> str:
    """Equal for models that were built by the same code."""
    model = without_wrappers(module)
    layers = [(path, type(unwrapped(each)).__name__) for path, each in named_modules(model)]
    return f"{layers[0][1]}-{zlib.crc32(repr(layers).encode()):08x}"


def carried_cures(model: nn.Module, precision: str) -> dict[nn.Module, Fp32Module]:
    """The cures that earlier runs in this 16-bit precision found inside a model."""
    cures = ((each, cure) for each in modules_of(model) for cure in carried_by(each).cures)
    return {each: cure for each, cure in cures if cure.dtype == precision}


class Cures:
    """The modules that this run has put into fp32 by itself."""

    def __init__(self, run: Context) -> None:
        self._run, self._precision = run, run.plan.policy.compute
        self.saved: list[SavedCure] = []
        self.has_any = False

    def apply(
        self, called: nn.Module, choices: Choices, reason: str, step: int, own_reasons: Reasons
    ) -> None:
        """A compiled graph calls no module, so the model runs uncompiled. With no choices, that is the whole cure."""
        run, fp32 = self._run, self._run.shared(Fp32Modules)
        new = {each: level for each, level in choices.items() if level > (fp32.level_of(each) or 0)}
        if choices and not new:
            return
        self.has_any = True
        fp32.add(new)
        if called not in fp32.uncompiled and (
            run.plan.request.compile or any(map(is_compiled, called.modules()))
        ):
            fp32.uncompiled.add(called)
            run.cures.append(Cure(Names(run, called).path(called), "runs uncompiled", step, "", reason))
        architecture = architecture_of(called)
        paths = {id(each): path for path, each in named_modules(without_wrappers(called))}
        for module, level in new.items():
            cure = Fp32Module(
                is_whole(module, level), self._precision, own_reasons[module], level is Fp32.VALUES
            )
            others = tuple(each for each in carried_by(module).cures if each.dtype != cure.dtype)
            carry(module, replace(carried_by(module), cures=(*others, cure)))
            saved = SavedCure(
                architecture, paths.get(id(module), ""), cure.whole, cure.dtype, cure.reason, cure.scaled
            )
            self.saved += [saved] * (saved not in self.saved)
        if new and len(run.cures) < MAX_REPORTED:
            names = Names(run, called)
            option = str(fp32_options(names, new))
            run.cures += [
                Cure(names.path(x), CHANGES[level], step, option, own_reasons[x]) for x, level in new.items()
            ]
        run.events.cured()

    def apply_saved(self, called: nn.Module, cures: Iterable[SavedCure], step: int) -> None:
        architecture, modules = architecture_of(called), dict(named_modules(without_wrappers(called)))
        fitting = (
            x for x in cures if (x.model, x.dtype) == (architecture, self._precision) and x.path in modules
        )
        self.apply_known(called, {modules[each.path]: each for each in fitting}, step)

    def exchange(self, step: int, group: Any = None) -> None:
        """Every rank of the process group gets the cures that any of them has found."""
        found: list[list[SavedCure]] = [[] for _ in range(dist.get_world_size(group))]
        with self._run.working():
            dist.all_gather_object(found, self.saved, group)
        if new := [each for saved in found for each in saved if each not in self.saved]:
            for model in self._run.models.with_weights():
                self.apply_saved(model, new, step)

    def apply_known(
        self, called: nn.Module, cures: Mapping[nn.Module, SavedCure | Fp32Module], step: int
    ) -> None:
        by_reason: dict[str, Choices] = {}
        for module, cure in cures.items():
            by_reason.setdefault(cure.reason.removeprefix(FOR_SIBLINGS), {})[module] = _level_of(cure)
        for reason, choices in by_reason.items():
            self.apply(called, choices, reason, step, {each: cures[each].reason for each in choices})


class EarlierCures(Part):
    """Gives a model the cures that an earlier cell found for it, or that `load_state_dict` brought."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._cures = run.shared(Cures)
        self._architectures: set[str] = set()
        run.events.model.listen(self._new_model)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if not model.has_weights:
            return
        SavedCures.last = self._cures.saved
        self._cures.apply_known(
            module, carried_cures(module, self.run.plan.policy.compute), self.run.steps + 1
        )
        if SavedCures.loaded:
            self._architectures.add(architecture_of(module))
            self._cures.apply_saved(module, SavedCures.loaded, self.run.steps + 1)

    def restore(self) -> None:
        if self._architectures:
            SavedCures.loaded = [each for each in SavedCures.loaded if each.model not in self._architectures]
            self._architectures.clear()


def load_cures(state: Mapping[str, Any], running: Context | None) -> None:
    SavedCures.loaded = cures_in(state)
    if running is not None and running.plan.request.heal and running.plan.autocast:
        for model in running.models.with_weights():
            running.shared(Cures).apply_saved(model, SavedCures.loaded, running.steps + 1)
