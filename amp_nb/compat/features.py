"""Which features depend on private torch names, and what happens to each when a release moves one.

Every file in this folder lists the names that it uses in `PRIVATE_NAMES`, under the feature that needs them.
`Class().name` stands for a name that only the class's instances have.
"""

import pkgutil
from collections.abc import Iterator
from enum import Enum
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from amp_nb.compat.releases import refusal, torch_version, way_back
from amp_nb.spec.findings import Finding, Findings, Level

CODE = "feature-off"


class Feature(Enum):
    """A title, and for an optional feature what a run is like without it. The others are essential."""

    CORE = "any cell"
    LOSS_SCALING = "fp16 with loss scaling"
    EMULATION = "--emulate"
    PROCESSES = "training in several processes"
    FSDP = "training under FSDP"
    STANDBY = "%amp on"
    COMPILE = "torch.compile", "Compiled models run eagerly in this cell"
    OP_VIEW = "the view of ops", "%amp ops shows nothing, and %amp memory no activations", "note"
    DIAGNOSIS = "the fp32 check and diagnosis", "Wrong results are neither explained nor cured"
    WORKERS = "--workers", "DataLoaders load as they do without it"
    RECOMPUTE = "recomputation", "Activations are kept, also when memory runs out"
    FRAMEWORKS = "control of a framework's autocast", "Its own precision setting stays in force"
    CPU_PROBE = "the probe of 16-bit CPU instructions", "Outside Linux, the CPU is taken to have none", "note"
    SHORTCUTS = "some shortcuts", "Steps may be slightly slower", "note"

    def __init__(self, title: str, without_it: str | None = None, level: Level = "warning") -> None:
        self.title, self.without_it, self.level = title, without_it, level


class Missing:
    """Takes the place of a name that this torch lacks, so that importing works and any use fails clearly."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise refusal(f"has no {self.__name}, which amp_nb needs here")

    def __getattr__(self, attribute: str) -> "Missing":
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return self


def private(name: str, otherwise: object = None) -> Any:
    """The object with this dotted name. If it has moved: `otherwise`, or else a `Missing`."""
    try:
        return _resolved(name)
    except (AttributeError, ImportError):
        return Missing(name) if otherwise is None else otherwise


def _resolved(name: str) -> Any:
    first, *rest = name.split(".")
    found = import_module(first)
    for part in rest:
        is_submodule = isinstance(found, ModuleType) and not hasattr(found, part)
        found = import_module(f"{found.__name__}.{part}") if is_submodule else getattr(found, part)
    return found


def exists(name: str) -> bool:
    path, _, attribute = name.partition("().")
    found = private(path)
    if isinstance(found, Missing):
        return False
    return not attribute or hasattr(found, attribute) or attribute in _names_in_methods(found)


def _names_in_methods(kind: type) -> Iterator[object]:
    for member in vars(kind).values():
        while hasattr(member, "__wrapped__"):
            member = member.__wrapped__
        if code := getattr(member, "__code__", None):
            yield from (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_consts)


@cache
def declared() -> dict[Feature, tuple[str, ...]]:
    """The private names that each feature needs."""
    names: dict[Feature, set[str]] = {feature: set() for feature in Feature}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        listed = vars(import_module(f"{__package__}.{file.name}")).get("PRIVATE_NAMES", {})
        for feature, needed in listed.items() if isinstance(listed, dict) else ():
            names[feature].update(needed)
    return {feature: tuple(sorted(needed)) for feature, needed in names.items()}


@cache
def moved(feature: Feature) -> tuple[str, ...]:
    """The names that a feature needs and this torch lacks."""
    return tuple(name for name in declared()[feature] if not exists(name))


def require(feature: Feature) -> None:
    if names := moved(feature):
        raise refusal(f"has no {names[0]}, which amp_nb needs for {feature.title}")


def usable(feature: Feature, findings: Findings) -> bool:
    """Whether a feature works on this torch. If not, an optional one adds a finding and an essential one raises."""
    names = moved(feature)
    if not names:
        return True
    if feature.without_it is None:
        require(feature)
    message = (
        f"torch {torch_version()} has no {names[0]}, so amp_nb runs without {feature.title}. "
        f"{feature.without_it}. {way_back()}"
    )
    findings.add(Finding(CODE, message, feature.level), feature.name)
    return False
